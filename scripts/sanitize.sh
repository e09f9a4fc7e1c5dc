#!/usr/bin/env bash
source "$(dirname "$0")/common.sh"

# -Og gives the shortest sum of compile time and run time.
configure build/sanitize -DFULMEN_SANITIZE=ON -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-Og
cmake --build build/sanitize
export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
run_ctest build/sanitize
