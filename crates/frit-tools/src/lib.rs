//! What Frit's front ends share: reading inputs, writing outputs, timing, verifying and reporting.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod bench;
pub mod compare;
mod convert;
pub mod explain;
pub mod feed;
mod fusions;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "gpu")]
pub mod kernels;
pub mod made_up;
pub mod outputs;
pub mod runner;
pub mod verify;

use std::path::{Path, PathBuf};

pub use frit_formats::onnx::{Axis, OnnxValue as Value, Port, ValueType};
pub use frit_ir::{Error, Result};

/// The file that a `MODEL` argument names: itself, or the cached download of `hf:OWNER/REPO[/FILE]`.
pub fn locate(model: &Path) -> Result<PathBuf> {
    match model.to_str().and_then(|text| text.strip_prefix("hf:")) {
        None => Ok(model.to_owned()),
        #[cfg(feature = "hub")]
        Some(name) => hub::fetch_model(name).map_err(|error| error.context(model.display())),
        #[cfg(not(feature = "hub"))]
        Some(_) => Err(frit_ir::error!(Unsupported, "{}: this build lacks the feature \"hub\"", model.display())),
    }
}
