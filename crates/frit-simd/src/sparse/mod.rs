//! Sparse matrices and graphs: grouping edges by row, and combining each row's messages.
//!
//! Offsets and indices are `i32` or `i64`, and every one is checked before it is followed.

mod aggregate;
mod fold;
mod messages;
mod offsets;
mod sort;
mod spmm_gemm;
mod sums;
#[cfg(test)]
mod tests;

pub use aggregate::Aggregate;
pub use messages::MessageSpec;
pub use offsets::EntryRows;
pub use sort::SortEdges;
pub use spmm_gemm::{AggregateMatMul, Factor};
pub use sums::MessageSums;
