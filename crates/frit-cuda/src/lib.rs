//! Frit's driver for NVIDIA GPUs.
//!
//! It loads the CUDA driver and NVRTC when a device is opened, so it builds and starts without either. It uses
//! cuBLASLt too, where that is installed.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod blas;
mod context;
mod driver;
mod graph;
mod launch;
mod libraries;
mod memory;
mod nvrtc;
mod order;
mod overlap;

pub use context::devices;
pub use driver::Cuda;
pub use libraries::set_python_path;
pub use nvrtc::Nvrtc;

/// Whether there is a GPU, and an NVRTC that suits its driver. This makes no context.
pub fn is_usable() -> bool {
    devices().is_ok_and(|found| !found.is_empty())
        && context::start().is_ok_and(|version| Nvrtc::find(version / 1000).is_ok())
}
