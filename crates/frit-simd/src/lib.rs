//! Frit's CPU kernels, and the thread pool that runs them.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

pub mod attention;
mod axes;
mod buffer;
pub mod cache;
pub mod conv;
mod epilogue;
mod float_mode;
pub mod gemm;
mod interpreter;
mod isa;
mod kernel;
mod layout;
pub mod linear;
mod map;
pub mod math;
pub mod microkernel;
pub mod moves;
pub mod paged;
#[cfg(target_os = "linux")]
mod pages;
mod plane;
mod pool;
pub mod prepack;
pub mod rows;
mod sequence;
pub mod simd;
pub mod sparse;
#[cfg(test)]
mod strided;
#[cfg(test)]
mod views;

pub use buffer::{Buffer, OutOfMemory};
pub use epilogue::{Block, Epilogue, Head, Rounding, Target};
pub use float_mode::flushing_subnormals;
pub use isa::{Isa, UnknownIsa};
pub use kernel::{Fault, Kernel, Task, chain_prefetches};
pub use layout::Layout;
pub use map::Map;
pub use pool::{Halt, Launch, Lease, ParallelFors, RecordedRound, ThreadPool, default_threads, record_tasks};
pub use sequence::{Sequence, Source};
pub use simd::Simd;
