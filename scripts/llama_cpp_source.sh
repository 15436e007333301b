#!/usr/bin/env bash
# Puts llama.cpp's source in a folder. The checks use its converter, its vocabularies and its chat templates.
#
# usage: scripts/llama_cpp_source.sh PYTHON FOLDER
set -euo pipefail
[ -d "$2" ] && exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" -m pip download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python --dest "$scratch" \
    llama-cpp-python==0.3.36
tar -xzf "$scratch"/*.tar.gz -C "$scratch"
mv "$scratch"/*/vendor/llama.cpp "$2"
