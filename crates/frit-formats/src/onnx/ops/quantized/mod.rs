//! Operators on quantized tensors.

pub(super) mod gguf;
pub(super) mod linear;
pub(super) mod packing;
pub(super) mod products;
