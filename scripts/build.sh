#!/usr/bin/env bash
# Usage: build.sh NAME [PIP-OPTION]...
# Builds what has changed in build/NAME, and makes that build the one that .venv runs.
source "$(dirname "$0")/common.sh"

folder=build/$1
log=$folder/build.log
mkdir -p "$folder"
export CXX=${CXX:-c++} # the one that setup.sh checked, not the one that built Python

show_progress() {
  local step rest
  while read -r step rest; do
    [[ $step == \[*/*\] ]] || continue
    if [[ -t 2 ]]; then printf '    %s\r' "$step"; else echo "    $step $rest"; fi >&2
  done
}

say "Building in $folder"
# An isolated build would see its headers at a new path each time, and compile everything again.
if ! "$python" -m pip install --verbose --no-build-isolation --no-deps --editable . -Cbuild-dir="$folder" "${@:2}" 2>&1 |
  tee "$log" | show_progress; then
  cat "$log" >&2
  die "the build failed; the output above is also in $log"
fi
