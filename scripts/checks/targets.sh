#!/usr/bin/env bash
# Checks that `frit` with its GPU devices compiles for macOS and Windows, with the oldest Rust that it supports.
#
# usage: scripts/checks/targets.sh FOLDER
#
# The toolchain goes in FOLDER, from conda-forge. Without micromamba, rustup installs it. Nothing is linked or run.
set -euo pipefail
folder=$(realpath -m "$1")
cd "$(dirname "$0")/../.."

version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
targets=(aarch64-apple-darwin x86_64-pc-windows-msvc aarch64-unknown-linux-gnu)
if command -v micromamba >/dev/null; then
    packages=("${targets[@]/#/rust-std-}" rust)
    [ -x "$folder/bin/cargo" ] ||
        micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "${packages[@]/%/=$version}"
    export PATH=$folder/bin:$PATH
else
    rustup toolchain install "$version" --profile minimal "${targets[@]/#/--target=}"
    export RUSTUP_TOOLCHAIN=$version
fi

export CARGO_TARGET_DIR=$folder/target
cargo check -p frit --features cuda,wgpu --target aarch64-apple-darwin --target x86_64-pc-windows-msvc
