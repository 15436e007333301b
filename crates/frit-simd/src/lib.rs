//! Frit's CPU kernels, and the team of threads that runs them.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod kernel;
mod layout;

pub use kernel::{Fault, Kernel, Task};
pub use layout::Layout;
