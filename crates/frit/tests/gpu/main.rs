//! The GPU back end against the plain evaluator, on every device that this machine has.
//!
//! Each case's kernels are also translated to MSL, and compiled with NVRTC. What is missing is skipped with a note,
//! unless `FRIT_TEST_REQUIRE` names it (`cuda`, `wgpu`, `nvrtc`).

mod attention;
mod control;
mod elementwise;
mod harness;
mod indexing;
mod kernels;
mod language;
mod layers;
mod library;
mod products;
mod rows;
mod sessions;
mod tensor_cores;
