//! Frit's CPU kernels, and the team of threads that runs them.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod buffer;
mod isa;
mod kernel;
mod layout;
pub mod math;
pub mod pack;
pub mod simd;
mod team;
pub mod tile;

pub use buffer::{Buffer, OutOfMemory};
pub use isa::{Isa, UnknownIsa};
pub use kernel::{Fault, Kernel, Task};
pub use layout::Layout;
pub use simd::Simd;
pub use team::{Halt, Launch, Rounds, Team, default_threads};
