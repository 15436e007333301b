#!/usr/bin/env bash
# Runs the kernels' tests as Arm code, with NEON, under QEMU's user mode. It says nothing about speed.
#
# usage: scripts/checks/neon.sh FOLDER [FILTER...]
#
# It needs the toolchain that `scripts/checks/targets.sh FOLDER` installs, and Debian's qemu-user,
# gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
set -euo pipefail
folder=$(realpath -m "$1")
shift
cd "$(dirname "$0")/../.."

if [ -x "$folder/bin/cargo" ]; then
    export PATH=$folder/bin:$PATH
else
    RUSTUP_TOOLCHAIN=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    export RUSTUP_TOOLCHAIN
fi

export CARGO_TARGET_DIR=$folder/target
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu cortex-a72 -L /usr/aarch64-linux-gnu"
# QEMU 7.2 itself aborts when a forked child starts a thread.
cargo test -p frit-simd --lib --target aarch64-unknown-linux-gnu -- --skip a_forked_child "$@"
# That core has none of the dot products of bytes and of bf16.
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max,sve=off,pauth=off -L /usr/aarch64-linux-gnu"
cargo test -p frit-simd --lib --target aarch64-unknown-linux-gnu -- int8 linear:: bf16 pairs
