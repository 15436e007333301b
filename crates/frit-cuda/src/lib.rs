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
mod probe;
mod tensor_map;

pub use context::devices;
pub use driver::Cuda;
pub use libraries::set_python_path;
pub use nvrtc::Nvrtc;
pub use probe::is_usable;
