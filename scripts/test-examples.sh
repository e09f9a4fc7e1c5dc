#!/usr/bin/env bash
# Usage: test-examples.sh BUILD-FOLDER
# Installs a finished build, then builds examples/ on it outside the checkout, with CMake and with pkg-config.
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
prefix=$work/prefix
checkout=$PWD
model=$PWD/python/fulmen/tiny_v32

say "The examples, on an installed prefix"
cmake --install "$1" --component fulmen_dev --prefix "$work/installed" >/dev/null
mv "$work/installed" "$prefix" # nothing may depend on where it was installed
cp -R examples "$work/examples"
cd "$work"

# expect WHAT ACTUAL EXPECTED
expect() { diff <(echo "$2") <(echo "$3") >&2 || die "$1: the lines marked < should be those marked >"; }

# The prompt, and what transformers made of it.
reference() { "$python" -c "import json, sys; run = json.load(open(sys.argv[1])); print(*$1)" "$model/reference.json"; }
read -ra prompt <<<"$(reference 'run["prompt"].encode()')"
continuation=$(reference 'run["greedy"]')
settings=(max_total_tokens=1024 dtype=fp32 kv_cache_dtype=fp32 attention_config.indexer_kv_dtype=fp32)

check_programs() {
  expect "$1/select_and_attend" "$("$1/select_and_attend")" $'selected: 200 400 600 800\nmean position: 500.0'
  expect "$1/generate" "$("$1/generate" "$model" "${settings[@]}" "${prompt[@]}")" "$continuation"
}

cmake -S examples -B with-cmake -G Ninja --log-level=WARNING -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
cmake --build with-cmake >build.log || die "$(<build.log)"
check_programs with-cmake

PKG_CONFIG_PATH=$(dirname "$(find "$prefix" -name fulmen.pc)")
export PKG_CONFIG_PATH
libdir=$(pkg-config --variable=libdir fulmen)
strict=(-Wall -Wextra -Wpedantic -Werror)
mkdir with-pkg-config
# shellcheck disable=SC2046,SC2086 # these expand to several words
{
  ${CC:-cc} -std=c99 "${strict[@]}" examples/select_and_attend.c $(pkg-config --cflags --libs fulmen) \
    -Wl,-rpath,"$libdir" -o with-pkg-config/select_and_attend
  ${CXX:-c++} -std=c++20 "${strict[@]}" examples/generate.cpp $(pkg-config --cflags --libs fulmen-engine) \
    -o with-pkg-config/generate
}
check_programs with-pkg-config

# block LANGUAGE NUMBER PAGE: that example of the manual.
block() { awk -v fence='```'"$1" -v number="$2" '/^```$/ { on = 0 } on; $0 == fence && ++seen == number { on = 1 }' "$checkout/docs/$3"; }

cat >manual.c <<END
#include <fulmen/fulmen.h>
#include <stdio.h>
#include <stdlib.h>
static int omp_get_thread_num(void) { return 0; } /* without -fopenmp the loop is serial */
$(block c 2 kernels.md | sed '/^$/,$d')
int main(void) {
  fulmen_context* context;
  float scores[] = {5, 9, 7, 9, 6};
  int32_t selected[3];
  $(block c 2 kernels.md | sed '1,/^$/d')
  $(block c 1 kernels.md)
  printf("%d %d %d\n", selected[0], selected[1], selected[2]);
}
END
# shellcheck disable=SC2046,SC2086
${CC:-cc} manual.c $(pkg-config --cflags --libs fulmen) -Wl,-rpath,"$libdir" -o manual
expect "the C of docs/kernels.md" "$(./manual)" "1 2 3"

for page in kernels.md development.md; do
  mkdir "$page"
  ln -s "$checkout" "$page/fulmen"
  {
    printf 'cmake_minimum_required(VERSION 3.25)\nproject(my_engine C CXX)\nadd_executable(my_engine ../manual.c)\n'
    block cmake 1 "$page"
  } >"$page/CMakeLists.txt"
  FULMEN_CUDA=OFF cmake -S "$page" -B "$page/build" -G Ninja --no-warn-unused-cli -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
done

if [[ $OSTYPE == darwin* ]]; then
  exported=$(nm -gU "$libdir/libfulmen.dylib" | sed 's/.* _//')
else
  exported=$(nm -D --defined-only "$libdir/libfulmen.so" | sed 's/.* //')
fi
declared=$(sed -n 's/^FULMEN_API .* \(fulmen_[a-z_0-9]*\)(.*/\1/p' "$prefix/include/fulmen/fulmen.h")
expect "libfulmen's symbols" "$(sort <<<"$exported")" "$(sort <<<"$declared")"
say "Both builds work, and libfulmen exports only fulmen.h"
