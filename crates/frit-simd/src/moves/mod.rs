//! Kernels that move elements to places that indices or padding choose.
//!
//! Every layout may have any strides. An index is an `i32` or an `i64`, counts from the end if it is negative, and is
//! checked before it is used.

mod cache_update;
mod gather;
mod indices;
mod pad;
mod resample;
mod scatter;
#[cfg(test)]
mod tests;

pub use cache_update::{CacheUpdate, CacheUpdateSpec};
pub use gather::Gather;
pub(crate) use indices::IndexReader;
pub use indices::{CheckIndices, Indexing, Iota};
pub use pad::Pad;
pub use resample::Resample;
pub use scatter::{can_scatter, scatter};
