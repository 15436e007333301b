//! Operators on quantised tensors.

pub(super) mod linear;
pub(super) mod products;
