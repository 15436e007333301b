#!/usr/bin/env bash
# Runs the tests of the CPU's kernels and back end under AddressSanitizer.
#
# usage: scripts/checks/sanitize.sh [FILTER...]
set -euo pipefail
cd "$(dirname "$0")/../.."

# The sanitizer ships with stable Rust, but its flag is unstable. Naming the target keeps it out of build scripts.
export RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zsanitizer=address"
# Some tests ask for more memory than there is, and expect an error.
export ASAN_OPTIONS=allocator_may_return_null=1
cargo test -p frit-simd -p frit-cpu --lib --target "$(rustc --print host-tuple)" \
    --config profile.dev.package.frit-simd.opt-level=1 -- "$@"
