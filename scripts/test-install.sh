#!/usr/bin/env bash
# Usage: test-install.sh [wheel]
# Installs fulmen in the three ways that users do, outside the checkout, and runs it there without a network.
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# Each build sees its headers at a new path, so ccache would only keep them from being precompiled.
export TMPDIR=$work
unset PYTHONPATH CMAKE_CXX_COMPILER_LAUNCHER
# `make test` has the optimised build, which takes longer.
export SKBUILD_CMAKE_BUILD_TYPE=None CXXFLAGS=-Og

# check NAME PIP-ARGUMENT...
check() (
  mkdir "$work/$1"
  cd "$work/$1"
  "$python" -m venv --without-pip venv
  "$python" -m pip --python venv/bin/python install --quiet "${@:2}"
  venv/bin/fulmen --version
  HF_HUB_OFFLINE=1 HF_HOME=$PWD/hub HF_HUB_CACHE=$PWD/hub venv/bin/fulmen demo | tee demo.txt
  grep -q UNTRAINED demo.txt || die "$1: the offline demo did not say that its model is untrained"
)

export PATH=$caller_path # so that the builds find no tool in .venv

say "A wheel, built from the source distribution with PyPI's nlohmann-json"
"$python" -m build --outdir "$work/dist" -Cbuild-dir=build/wheel \
  -Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON >"$work/build.log" 2>&1 || {
  cat "$work/build.log"
  die "could not build the wheel"
}
if "$python" -m zipfile --list "$work"/dist/*.whl | grep -E 'libfulmen(\.|_kernels|_engine)|\.(h|pc|cmake) '; then
  die "the wheel holds those files, which are for C and C++ programs"
fi
"$python" -m zipfile --list "$work"/dist/*.whl | grep '^fulmen/_core\.pyi ' >/dev/null || die "the wheel lacks _core.pyi"
"$python" -m zipfile --list "$work"/dist/*.whl | grep '^fulmen/indexers/' >/dev/null || die "the wheel lacks the indexer"
check wheel "$work"/dist/*.whl

[[ ${1:-} != wheel ]] || exit 0

say "The source distribution"
check sdist -Cbuild-dir=build/wheel "$work"/dist/*.tar.gz

say "A git URL of the last commit"
check git -Cbuild-dir=build/wheel "git+$("$python" -c 'import pathlib; print(pathlib.Path.cwd().as_uri())')"
say "All three installs work"
