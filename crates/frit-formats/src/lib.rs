//! Reads ONNX models into Frit's graph, and reads and writes tensor files.
//!
//! Nothing about a file format leaves this crate: the rest of Frit knows no opset and no operator name.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

pub mod file;
pub mod matrix_market;
pub mod onnx;
#[cfg(feature = "tensor-files")]
pub mod tensors;
