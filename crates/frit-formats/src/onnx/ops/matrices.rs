//! Determinants, and products with matrices that each row chooses.

use std::sync::Arc;

use frit_ir::{Binary, CustomOp, DType, Dim, Limits, Op, Result, Tensor, Value, bail, ensure};

use super::Operator;
use super::compose::Compose;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] =
    &[Operator::one("Det", det).note("runs on the host, in f64"), Operator::one("GroupedMatMul", grouped_matmul)];

/// Each group is a product of its own, so the graph grows with their number.
const MAX_GROUPS: usize = 4096;

/// Runs `compute` for each group, on only those rows of `x` whose `choices [rows, each]` name it.
///
/// It gives `columns` values for each of them, and the result is `[rows, each, columns]`.
pub(super) fn by_group(
    cx: &mut Context,
    x: Value,
    choices: Value,
    groups: &Dim,
    columns: Dim,
    mut compute: impl FnMut(&mut Context, usize, Value) -> Result<Value>,
) -> Result<Value> {
    let (count, g) = (cx.require_length(groups, "the number of groups")?, &mut cx.graph);
    ensure!(count <= MAX_GROUPS, Unsupported, "there are {count} groups, over the limit of {MAX_GROUPS}");
    let [rows, each] = g.axes(choices, "the indices")?;
    g.require_shape(x, &[rows.clone(), g.width(x)?], "the input")?;
    let choices = g.apply(Op::CheckIndices(groups.clone()), &[choices]).and_then(|choices| g.along(choices, 0, 1))?;
    let (per_row, mut y) = (g.size(&each.maximum(1))?, g.zeros(g.dtype(x), &[&rows * &each, columns])?);
    for group in 0..count {
        let g = &mut cx.graph;
        let is_chosen = g.with_number(Binary::Eq, choices, group as f64)?;
        let places = g.apply(Op::NonZero(g.fresh_count()), &[is_chosen])?;
        let inputs = g.binary(Binary::Div, places, per_row).and_then(|rows| g.gather(x, rows, 0))?;
        let results = compute(cx, group, inputs)?;
        y = cx.graph.apply(Op::Scatter { axis: 0, combine: None }, &[y, places, results])?;
    }
    cx.graph.split_axis(y, 0, &[rows, each])
}

fn grouped_matmul(cx: &mut Context) -> Result<Value> {
    let (x, weights, choices, biases) = (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.optional(3)?);
    let weights = if cx.attribute_or("transB", false)? { cx.graph.flip_matrices(weights)? } else { weights };
    let [groups, _, columns] = cx.graph.axes(weights, "the weights")?;
    biases.map(|biases| cx.graph.require_shape(biases, &[groups.clone(), columns.clone()], "the bias")).transpose()?;
    by_group(cx, x, choices, &groups, columns, |cx, group, rows| {
        let g = &mut cx.graph;
        let (matrix, bias) = (g.part(weights, 0, group)?, biases.map(|biases| g.part(biases, 0, group)).transpose()?);
        g.matmul(rows, matrix).and_then(|products| g.plus(products, bias))
    })
}

fn det(cx: &mut Context) -> Result<Value> {
    let (x, g) = (cx.input(0)?, &mut cx.graph);
    let ty = g.ty(x).clone();
    let Some((batch, [rows, columns])) = ty.shape.split_last_chunk() else {
        bail!(Invalid, "{ty} is not a matrix");
    };
    g.require_equal(rows, columns, "the matrices must be square")?;
    let (wide, shape) = (g.cast(x, DType::F64)?, batch.iter().cloned().map(Some).collect::<Vec<Option<Dim>>>());
    let y = cx.host(Arc::new(Determinant), &[wide], vec![(DType::F64, shape)])?[0];
    cx.graph.cast(y, ty.dtype)
}

struct Determinant;

/// Gaussian elimination with partial pivoting, which overwrites the matrix.
fn eliminate(matrix: &mut [f64], size: usize, limits: &Limits) -> Result<f64> {
    let mut product = 1.0;
    for step in 0..size {
        limits.check_time()?;
        let magnitude = |row: usize| matrix[row * size + step].abs();
        let best = (step..size).max_by(|&a, &b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(step);
        let (pivots, below) = matrix[step * size..].split_at_mut(size);
        if best != step {
            pivots.swap_with_slice(&mut below[(best - step - 1) * size..][..size]);
            product = -product;
        }
        if pivots[step] == 0.0 {
            return Ok(0.0);
        }
        product *= pivots[step];
        for row in below.chunks_exact_mut(size) {
            let factor = row[step] / pivots[step];
            row.iter_mut().zip(&*pivots).skip(step).for_each(|(element, pivot)| *element -= factor * pivot);
        }
    }
    Ok(product)
}

impl CustomOp for Determinant {
    fn name(&self) -> &str {
        "Det"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (batch, matrix) = inputs[0].shape().split_at(inputs[0].rank() - 2);
        let (size, mut values) = (matrix[0], inputs[0].values::<f64>()?.into_owned());
        let determinant =
            |at: usize| eliminate(&mut values[at * size * size..][..size * size], size, limits).map(Into::into);
        Ok(vec![Tensor::from_fn(DType::F64, batch, limits, determinant)?])
    }
}
