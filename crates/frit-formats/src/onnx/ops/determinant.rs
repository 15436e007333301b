//! Determinants and inverses.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Result, Value, bail};
use frit_ops::linalg::{Determinant, Inverse};

use super::Operator;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[Operator::one("Det", det).note("runs on the host, in f64")];

fn det(cx: &mut Context) -> Result<Value> {
    on_matrices(cx, Arc::new(Determinant), 0)
}

pub(super) fn inverse(cx: &mut Context) -> Result<Value> {
    on_matrices(cx, Arc::new(Inverse), 2)
}

/// Applies `operator` to the square matrices in the last two axes, of which its result keeps `kept_axes`.
fn on_matrices(cx: &mut Context, operator: Arc<dyn CustomOp>, kept_axes: usize) -> Result<Value> {
    let (x, g) = (cx.input(0)?, &mut cx.graph);
    let ty = g.ty(x).clone();
    let Some((batch, [rows, columns])) = ty.shape.split_last_chunk() else {
        bail!(Invalid, "{ty} is not a matrix");
    };
    g.require_equal(rows, columns, "the matrices must be square")?;
    let shape: Vec<Option<Dim>> = ty.shape[..batch.len() + kept_axes].iter().cloned().map(Some).collect();
    let wide = g.cast(x, DType::F64)?;
    let y = cx.host(operator, &[wide], vec![(DType::F64, shape)])?[0];
    cx.graph.cast(y, ty.dtype)
}
