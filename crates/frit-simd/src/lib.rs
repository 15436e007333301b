//! Frit's CPU kernels, and the team of threads that runs them.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

pub mod attention;
mod axes;
mod buffer;
pub mod cache;
pub mod conv;
mod epilogue;
pub mod integer;
mod isa;
mod kernel;
mod lanes;
mod layout;
mod map;
pub mod math;
pub mod matmul;
pub mod moves;
pub mod pack;
#[cfg(target_os = "linux")]
mod pages;
mod plane;
pub mod rows;
mod sequence;
pub mod simd;
pub mod sparse;
#[cfg(test)]
mod strided;
mod team;
pub mod tile;
#[cfg(test)]
mod views;

pub use buffer::{Buffer, OutOfMemory};
pub use epilogue::{Block, Epilogue, Head, Target};
pub use isa::{Isa, UnknownIsa};
pub use kernel::{Fault, Kernel, Task, chain_prefetches};
pub use layout::Layout;
pub use map::Map;
pub use sequence::{Sequence, Source};
pub use simd::Simd;
pub use team::{Halt, Launch, Lease, Rounds, Team, default_threads};
