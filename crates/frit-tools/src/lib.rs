//! What Frit's front ends share: reading inputs, writing outputs, timing, verifying and reporting.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod bench;
pub mod bisect;
mod checkpoint;
pub mod compare;
mod convert;
pub mod dummy_inputs;
pub mod explain;
pub mod feed;
mod fusions;
pub mod generation;
pub mod html;
#[cfg(feature = "hub")]
pub mod hub;
#[cfg(feature = "gpu")]
pub mod kernels;
pub mod outputs;
pub mod roofline;
pub mod runner;
#[cfg(feature = "segment")]
pub mod segment;
pub mod stream;
pub mod verify;

use std::path::{Path, PathBuf};

pub use frit_formats::file::text as decode_text;
pub use frit_formats::onnx::{Axis, OnnxValue as Value, Port, ValueType};
pub use frit_ir::parse_size;
pub use frit_ir::{Error, Result};

/// The file or folder that a `MODEL` argument names: itself, or the cached download of `hf:OWNER/REPO[@REVISION][/FILE]`.
pub fn locate(model: &Path) -> Result<PathBuf> {
    locate_with(model, hub::fetch_model)
}

/// As [`locate`], for a SAM 3 checkpoint with its tokenizer.
pub fn locate_checkpoint(model: &Path) -> Result<PathBuf> {
    locate_with(model, hub::fetch_checkpoint)
}

/// What is wanted of a repository on the hub.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// A language model's tokenizer.
    Tokenizer,
    /// A language model.
    LanguageModel,
    /// A language model, a text encoder, or else what [`locate`] takes.
    Any,
}

/// As [`locate`], but a repository's name alone stands for its safetensors, or else its GGUF file.
pub fn locate_text(model: &Path, wanted: Wanted) -> Result<PathBuf> {
    locate_with(model, |name| hub::fetch_text(name, wanted))
}

/// The text in a file.
pub fn read_text(path: &Path) -> Result<String> {
    Ok(decode_text(frit_formats::file::open(path)?.bytes()).into_owned())
}

fn locate_with(model: &Path, fetch: impl Fn(&str) -> Result<PathBuf>) -> Result<PathBuf> {
    match model.to_str().and_then(|text| text.strip_prefix("hf:")) {
        None => Ok(model.to_owned()),
        Some(name) => fetch(name).map_err(|error| error.context(model.display())),
    }
}

#[cfg(not(feature = "hub"))]
mod hub {
    pub use self::fetch_model as fetch_checkpoint;

    pub fn fetch_text(name: &str, _: crate::Wanted) -> crate::Result<std::path::PathBuf> {
        fetch_model(name)
    }

    pub fn fetch_model(_: &str) -> crate::Result<std::path::PathBuf> {
        Err(frit_ir::error!(Unsupported, "this build lacks the feature \"hub\""))
    }
}
