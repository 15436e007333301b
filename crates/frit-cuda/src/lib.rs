//! Frit's driver for NVIDIA GPUs.
//!
//! It loads the CUDA driver and NVRTC when a device is opened, so it builds and starts without either.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod context;
mod driver;
mod nvrtc;

pub use context::devices;
pub use driver::Cuda;
pub use nvrtc::Nvrtc;
