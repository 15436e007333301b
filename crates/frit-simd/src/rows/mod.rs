//! Kernels that combine or compare the elements along some axes.
//!
//! Every layout may have any strides. An output has its input's rank, and overlaps nothing unless a kernel says so.

mod arg;
mod custom;
mod dynamic_quantize;
mod fold;
mod lines;
mod moments;
mod normalize;
mod rank;
mod reduce;
mod scan;
mod softmax;
#[cfg(test)]
mod tests;

pub use arg::ArgAcross;
pub use custom::ByRows;
pub use dynamic_quantize::DynamicQuantize;
pub(crate) use fold::{load, store};
pub use normalize::{Normalization, normalize};
pub use rank::Rank;
pub use reduce::Reduce;
pub use scan::Scan;
pub use softmax::softmax;

use frit_ir::{DType, Expr, Result};

use crate::Layout;

/// The expression that converts its one argument.
fn cast(from: DType, to: DType) -> Result<Expr> {
    Expr::build(&[from], |builder, args| Ok(builder.cast(args[0], to)))
}

/// The type that statistics of `dtype` are taken in.
fn at_least_f32(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F64 } else { DType::F32 }
}

/// One value for each position outside `axes`: as a dense tensor, and repeated to `shape`.
fn statistic_layouts(shape: &[usize], axes: &[usize]) -> (Layout, Layout) {
    let mut kept = shape.to_vec();
    axes.iter().for_each(|&axis| kept[axis] = 1);
    let dense = Layout::dense(&kept);
    let mut repeated = Layout { shape: shape.to_vec(), strides: dense.strides.clone() };
    axes.iter().for_each(|&axis| repeated.strides[axis] = 0);
    (dense, repeated)
}
