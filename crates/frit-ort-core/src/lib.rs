//! How ONNX Runtime behaves, on Frit's public API: what its options mean, which execution provider runs a model, what
//! a run accepts, and which error each failure is.
//!
//! The Python package and the C library are both front ends of this crate. They convert values and decide nothing.

#![forbid(unsafe_code)]

mod error;
mod options;
mod profiler;
mod provider;
mod session;

pub use error::{Code, Error, Result};
pub use options::{RunOptions, SessionOptions, Source, set_seed};
pub use provider::{CPU, CUDA, Placement, Provider, WEBGPU, available_providers};
pub use session::{Loaded, Session};

/// The release of ONNX Runtime whose interface Frit follows.
pub const VERSION: &str = "1.32.0";

/// What `GetBuildInfoString` and `get_build_info` say.
pub fn build_info() -> String {
    format!("Frit {}, with the interface of ONNX Runtime {VERSION}", env!("CARGO_PKG_VERSION"))
}
