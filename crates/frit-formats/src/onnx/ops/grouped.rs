//! Computations in which each row chooses its weights.

use frit_ir::{Binary, Dim, Op, Result, Value, ensure};

use super::Operator;
use crate::onnx::context::Context;
use frit_nn::compose::Compose;

pub(super) const OPERATORS: &[Operator] = &[Operator::one("GroupedMatMul", grouped_matmul)];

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
