//! What a language model is built from: weights that stay as they are stored, and a paged KV cache.
//!
//! The `frit-text` crate builds its models from these. Use them for an architecture of your own. They need the
//! `checkpoint` feature.

mod cache;
mod matrix;

pub use cache::{HeadTransform, PAGE, Pairing};
pub use matrix::Matrix;
