//! The GPU back end against the reference interpreter, on every device that this machine has.
//!
//! Each case's kernels are also translated to MSL, and compiled with NVRTC. A test that found no device to run on is
//! reported as ignored. It fails instead if `FRIT_TEST_REQUIRE` names what is missing (`cuda`, `wgpu`, `nvrtc`).

// Its `#[test]` takes the place of the built-in one.
#[macro_use]
extern crate frit_test_attribute;

mod attention;
mod bulk_copies;
mod bytes;
mod control;
#[path = "../support/decoders.rs"]
mod decoders;
mod elementwise;
mod fp8;
mod gemm;
mod harness;
mod indexing;
mod kernels;
mod language;
mod layers;
mod library;
mod non_finite;
mod paged;
mod quantized;
mod rows;
mod sessions;
mod tensor_cores;

use std::cell::Cell;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

struct Test {
    path: &'static str,
    run: fn(),
}

inventory::collect!(Test);

thread_local! {
    /// What the test on this thread has looked for in vain.
    static MISSING: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Has the current test reported as ignored, unless it fails in what it can still check.
fn skip(reason: &'static str) {
    MISSING.set(Some(reason));
}

fn main() -> ExitCode {
    let trial = |test: &'static Test| {
        Trial::ignorable_test(test.path.trim_start_matches("gpu::"), || {
            MISSING.set(None);
            (test.run)();
            Ok(MISSING.get().map_or(Completion::Completed, Completion::ignored_with))
        })
    };
    let mut trials: Vec<_> = inventory::iter::<Test>().map(trial).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
