//! Takes the zero points and the scale out of products of bytes, for a device that multiplies the bytes as they are.
//!
//! `Σ (x - a)(w - b)` is `Σ x w - b Σ x - a Σ (w - b)`, in integers that wrap. The last sum is a constant, and `b` is mostly
//! zero, so what remains fits the product's epilogue.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, PadMode, Reduction, Result, Scalar, Value};

use super::elementwise::number;
use super::int8_matmul::uncast;
use super::rewriter::{Pass, rebuild};
use crate::Options;

pub fn expand(graph: &Graph, options: &Options) -> Result<Graph> {
    rebuild(graph, &[], options, |pass, node| {
        let applies = matches!(node.op, Op::Int8MatMul | Op::Int8Conv { .. }) && node.inputs.len() > 2;
        applies.then(|| expanded(pass, node)).transpose()
    })
}

pub fn is_zero(graph: &Graph, value: Value) -> bool {
    let node = graph.producer(value);
    match uncast(graph, value).or_else(|| node.op.is_view().then(|| node.inputs[0])) {
        Some(source) => is_zero(graph, source),
        None => graph.as_constant(value).is_some_and(|tensor| tensor.bytes().iter().all(|&byte| byte == 0)),
    }
}

fn expanded(pass: &mut Pass<'_>, node: &Node) -> Result<Value> {
    let (inputs, mut op) = (pass.inputs(node)?, node.op.clone());
    let ([mut x, w, x_zero, w_zero], rank) = ([0, 1, 2, 3].map(|at| inputs[at]), pass.graph.rank(inputs[0]));
    let [is_x_shifted, is_w_shifted] = [2, 3].map(|at| !is_zero(pass.old, node.inputs[at]));
    let (depth, column_axis) = if op == Op::Int8MatMul { (vec![rank - 2], rank - 1) } else { ((1..rank).collect(), 0) };
    if let (Op::Int8Conv { window, .. }, true) = (&mut op, is_x_shifted) {
        // The padding stands for zero, whose code is the zero point.
        let none = [(Dim::ZERO, Dim::ZERO)];
        let pads = [&none[..], &std::mem::replace(&mut window.pads, vec![none[0].clone(); rank - 2]), &none].concat();
        let dtype = pass.graph.dtype(x);
        let fill = pass.cast(x_zero, dtype).and_then(|fill| pass.reshape(fill, &[]))?;
        x = pass.emit(Op::Pad { pads, mode: PadMode::Constant }, &[x, fill])?;
    }

    let (mut sums, mut shape) = (pass.emit(op.clone(), &[x, w])?, pass.shape(w));
    if is_w_shifted {
        shape[column_axis] = Dim::ONE;
        let ones = number(pass, Scalar::from_i128(DType::U8, 1), rank).and_then(|one| pass.broadcast(one, &shape))?;
        let shift = pass.emit(op.clone(), &[x, ones]).and_then(|totals| pass.binary(Binary::Mul, totals, w_zero))?;
        sums = pass.binary(Binary::Sub, sums, shift)?;
    }
    if is_x_shifted {
        let turned = |pass: &mut Pass<'_>, row: Value| {
            let mut shape = pass.shape(row);
            shape.swap(column_axis, rank - 1);
            pass.reshape(row, &shape)
        };
        let (wide, zero) = (pass.cast(w, DType::I32)?, turned(pass, w_zero)?);
        let centered = pass.binary(Binary::Sub, wide, zero)?;
        let totals = pass.emit(Op::Reduce { kind: Reduction::Sum, axes: depth }, &[centered])?;
        let shift = turned(pass, totals).and_then(|totals| pass.binary(Binary::Mul, totals, x_zero))?;
        sums = pass.binary(Binary::Sub, sums, shift)?;
    }
    let Some(&scale) = inputs.get(4) else { return Ok(sums) };
    pass.cast(sums, DType::F32).and_then(|sums| pass.binary(Binary::Mul, sums, scale))
}
