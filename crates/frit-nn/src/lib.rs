//! The layers of neural networks, as plain functions that add primitives to a graph.
//!
//! The ONNX importer and the public graph builder both build on these, so each layer is written once and reaches the
//! compiler in one form.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

pub mod attention;
pub mod compose;
pub mod gnn;
pub mod linear;
pub mod moe;
pub mod norm;
pub mod rope;
pub mod sparse;
