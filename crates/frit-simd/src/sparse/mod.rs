//! Sparse matrices and graphs: grouping edges by row, and combining each row's messages.
//!
//! Offsets and indices are `i32` or `i64`, and every one is checked before it is followed.

mod aggregate;
mod fold;
mod messages;
mod offsets;
mod product;
mod sort;
mod sums;
#[cfg(test)]
mod tests;

pub use aggregate::Aggregate;
pub use messages::MessageSpec;
pub use offsets::EntryRows;
pub use product::{AggregateMatMul, Factor};
pub use sort::SortEdges;
pub use sums::MessageSums;
