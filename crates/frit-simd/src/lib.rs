//! Frit's CPU kernels, and the team of threads that runs them.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod buffer;
mod kernel;
mod layout;
mod team;

pub use buffer::{Buffer, OutOfMemory};
pub use kernel::{Fault, Kernel, Task};
pub use layout::Layout;
pub use team::{Halt, Launch, Rounds, Team, default_threads};
