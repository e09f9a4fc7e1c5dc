#!/usr/bin/env bash
# Usage: bundle-indexer.sh [OPTION]...
# Trains the demo model's indexer on texts from Debian 12: Python's documentation and library (PSF licence), and
# Newton's Opticks (public domain), which Go's source package carries.
# Two layers stay dense. Layer 0 attends almost evenly, so no selection keeps its attention. Layer 7, made sparse alone,
# moves the predictions a third as far, by KL divergence, as all layers together.
source "$(dirname "$0")/common.sh"

texts=$PWD/build/indexer-texts
if [[ ! -d $texts/usr ]]; then
  mkdir -p "$texts"
  (cd "$texts" && apt-get download python3.11-doc libpython3.11-stdlib golang-1.19-src) ||
    die "the texts come from Debian 12's packages, which apt-get cannot download here"
  for package in "$texts"/*.deb; do dpkg -x "$package" "$texts"; done
fi
export LC_ALL=C
fulmen train-indexer HuggingFaceTB/SmolLM2-135M-Instruct --out python/fulmen/indexers/smollm2-135m-instruct.safetensors \
  --text "$texts"/usr/share/doc/python3.11/html/_sources/{faq,howto,tutorial}/* "$texts"/usr/lib/python3.11/[a-d]*.py \
  "$texts"/usr/share/go-1.19/src/testdata/Isaac.Newton-Opticks.txt --dense-layers 0 7 "$@"
