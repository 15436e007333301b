//! The distinct elements or slices of a tensor.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Limits, Result, Scalar, Tensor, Value, byte_size};

use super::Operator;
use super::compose::Compose;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[Operator::many("Unique", unique).note("runs on the host")];

fn unique(cx: &mut Context) -> Result<Vec<Value>> {
    let x = cx.input(0)?;
    let (x, axis) = match cx.attribute("axis")? {
        Some(axis) => (x, resolve_axis(axis, cx.graph.rank(x))?),
        None => (cx.graph.along(x, 0, 1)?, 0),
    };
    let (operator, g) = (Arc::new(DistinctRows { sorted: cx.attribute_or("sorted", true)? }), &mut cx.graph);
    let (length, rows) = (g.shape(x)[axis].clone(), g.move_axis(x, axis, 0)?);
    let rows = g.reshape(rows, &[length.clone(), Dim::product(&g.shape(rows)[1..])])?;
    let found =
        cx.host(operator, &[rows], vec![(DType::I64, vec![Some(2.into()), None]), (DType::I64, vec![Some(length)])])?;
    let g = &mut cx.graph;
    let (firsts, counts) = (g.part(found[0], 0, 0)?, g.part(found[0], 0, 1)?);
    Ok(vec![g.gather(x, firsts, axis)?, firsts, found[1], counts])
}

/// Takes a matrix. Gives each distinct row's first position over its count, and which of them each row is.
struct DistinctRows {
    /// In rising order, or else in the order of their first positions.
    sorted: bool,
}

/// An integer that sorts as the element does. All NaNs are equal and come last, and the two zeros are equal.
fn sort_key(element: Scalar) -> i128 {
    match element.dtype().is_float().then(|| element.to_f64()) {
        None => element.to_i128(),
        Some(number) if number.is_nan() => i128::MAX,
        Some(number) => i128::from(number.abs().to_bits()) * if number < 0.0 { -1 } else { 1 },
    }
}

impl CustomOp for DistinctRows {
    fn name(&self) -> &str {
        "Unique"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (rows, width) = (inputs[0].shape()[0], inputs[0].shape()[1]);
        limits.check_memory(byte_size(DType::I64, &[rows, 2 * width + 6])?, "finding distinct elements")?;
        let keys: Vec<_> = inputs[0].scalars().map(sort_key).collect();
        let row = |at: usize| &keys[at * width..][..width];
        let mut order: Vec<_> = (0..rows).collect();
        order.sort_by_key(|&at| row(at));
        let mut groups: Vec<_> = order.chunk_by(|&a, &b| row(a) == row(b)).collect();
        if !self.sorted {
            groups.sort_unstable_by_key(|group| group[0]);
        }
        let mut inverse = vec![0; rows];
        for (number, group) in groups.iter().enumerate() {
            group.iter().for_each(|&at| inverse[at] = number as i64);
        }
        let summary = groups.iter().map(|group| group[0] as i64).chain(groups.iter().map(|group| group.len() as i64));
        Ok(vec![Tensor::new(&[2, groups.len()], summary.collect())?, Tensor::vector(inverse)])
    }
}
