//! What Frit's front ends share: reading inputs, writing outputs, timing, verifying and reporting.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod bench;
pub mod compare;
mod convert;
pub mod explain;
pub mod feed;
pub mod made_up;
pub mod outputs;
pub mod runner;
pub mod verify;

pub use frit_formats::onnx::{Axis, OnnxValue as Value, Port, ValueType};
pub use frit_ir::{Error, Result};
