//! The distinct elements or slices of a tensor.

use std::sync::Arc;

use frit_ir::{DType, Dim, Result, Value};
use frit_ops::unique::DistinctRows;

use super::Operator;
use super::classical::text::sortable;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use frit_nn::compose::Compose;

pub(super) const OPERATORS: &[Operator] = &[Operator::many("Unique", unique).note("runs on the host")];

fn unique(cx: &mut Context) -> Result<Vec<Value>> {
    distinct(cx, cx.attribute_or("sorted", true)?).map(Vec::from)
}

/// The distinct values, where each comes first, which of them each of the input's is, and how often each comes.
pub(super) fn distinct(cx: &mut Context, sorted: bool) -> Result<[Value; 4]> {
    let x = cx.input(0)?;
    let (x, axis) = match cx.attribute("axis")? {
        Some(axis) => (x, resolve_axis(axis, cx.graph.rank(x))?),
        None => (cx.graph.along(x, 0, 1)?, 0),
    };
    let (operator, g) = (Arc::new(DistinctRows { sorted }), &mut cx.graph);
    let (length, rows) = (g.shape(x)[axis].clone(), g.move_axis(x, axis, 0)?);
    let rows = g.reshape(rows, &[length.clone(), Dim::product(&g.shape(rows)[1..])])?;
    let rows = sortable(cx, rows)?;
    let found =
        cx.host(operator, &[rows], vec![(DType::I64, vec![Some(2.into()), None]), (DType::I64, vec![Some(length)])])?;
    let g = &mut cx.graph;
    let (firsts, counts) = (g.part(found[0], 0, 0)?, g.part(found[0], 0, 1)?);
    Ok([g.gather(x, firsts, axis)?, firsts, found[1], counts])
}
