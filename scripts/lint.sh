#!/usr/bin/env bash
# Usage: lint.sh [--format]
source "$(dirname "$0")/common.sh"

clang_format() { find include src bench bindings examples tests \( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' \) -exec clang-format "$@" {} +; }

clang_tidy() {
  configure build/lint -DFULMEN_PYTHON=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null || return
  # Taken from the build, which leaves out other architectures' kernels, and joins files so that headers are read once.
  "$python" -c 'import json, os
for unit in json.load(open("build/lint/compile_commands.json")):
    print(os.path.relpath(unit["file"]))' | grep -E '^(src|bench|bindings|tests|build/lint)/' | sort -u |
    xargs -n 1 -P "$(getconf _NPROCESSORS_ONLN)" clang-tidy -p build/lint --quiet
}

# mypy reads the extension's stub, which the build writes. After `make test` there is nothing left to compile.
type_check() { scripts/build.sh test -Ccmake.define.FULMEN_WERROR=ON -Cbuild.targets=core_stub && mypy; }

if [[ ${1:-} == --format ]]; then
  clang_format -i
  ruff check --quiet --select I --fix
  ruff format
  exit
fi

failed=
check() {
  say "$1"
  "${@:2}" || failed+="${failed:+, }$1"
}

check clang-format clang_format --dry-run --Werror
check "ruff format" ruff format --check
check "ruff check" ruff check
check shellcheck shellcheck --external-sources --source-path=SCRIPTDIR .ci/run scripts/*.sh
check mypy type_check
check clang-tidy clang_tidy
[[ -z $failed ]] || die "findings from $failed"
say "No findings"
