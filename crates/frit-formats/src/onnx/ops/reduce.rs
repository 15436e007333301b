//! Reductions and running totals.

use std::sync::Arc;

use frit_ir::{Binary, DType, Dim, Op, Reduction, Result, Unary, Value, bail, ensure};
use frit_ops::log_cum_sum_exp::LogCumSumExp;

use super::Operator;
use super::arithmetic::working_type;
use super::shape::fixed_ints;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("ArgMax", |cx| arg_reduce(cx, true)),
    Operator::one("ArgMin", |cx| arg_reduce(cx, false)),
    Operator::one("CumProd", |cx| cumulate(cx, Reduction::Product)),
    Operator::one("CumSum", |cx| cumulate(cx, Reduction::Sum)),
    Operator::one("LogCumSumExp", log_cum_sum_exp).note("Runs on the host"),
    Operator::one("ReduceL1", |cx| reduce(cx, l1)),
    Operator::one("ReduceL2", |cx| reduce(cx, l2)),
    Operator::one("ReduceLogSum", |cx| reduce(cx, log_sum)),
    Operator::one("ReduceLogSumExp", |cx| reduce(cx, log_sum_exp)),
    Operator::one("ReduceMax", |cx| reduce(cx, |cx, x, axes| cx.graph.reduce(Reduction::Max, x, axes))),
    Operator::one("ReduceMean", |cx| reduce(cx, |cx, x, axes| cx.graph.reduce(Reduction::Mean, x, axes))),
    Operator::one("ReduceMin", |cx| reduce(cx, |cx, x, axes| cx.graph.reduce(Reduction::Min, x, axes))),
    Operator::one("ReduceProd", |cx| reduce(cx, |cx, x, axes| cx.graph.reduce(Reduction::Product, x, axes))),
    Operator::one("ReduceSum", |cx| reduce(cx, |cx, x, axes| cx.graph.reduce(Reduction::Sum, x, axes))),
    Operator::one("ReduceSumSquare", |cx| reduce(cx, sum_square)),
];

/// Handles the axes and the result's type for `function`, which keeps the rank and may give a wider type.
fn reduce(cx: &mut Context, function: fn(&mut Context, Value, &[usize]) -> Result<Value>) -> Result<Value> {
    let x = cx.input(0)?;
    let (dtype, rank) = (cx.graph.dtype(x), cx.graph.rank(x));
    let given = fixed_ints(cx, "axes", 1)?.unwrap_or_default();
    let mut axes = given.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
    if !cx.attribute_or("noop_with_empty_axes", false)? && axes.is_empty() {
        axes.extend(0..rank);
    }
    axes.sort_unstable();
    axes.dedup();
    let result = function(cx, x, &axes)?;
    let result = cx.graph.cast(result, dtype)?;
    if cx.attribute_or("keepdims", true)? { Ok(result) } else { cx.graph.squeeze(result, &axes) }
}

/// As a float that is wide enough to compute with.
fn as_float(cx: &mut Context, x: Value) -> Result<Value> {
    let dtype = cx.graph.dtype(x);
    cx.graph.cast(x, if dtype.is_float() { working_type(dtype) } else { DType::F64 })
}

fn l1(cx: &mut Context, x: Value, axes: &[usize]) -> Result<Value> {
    let magnitudes = cx.graph.unary(Unary::Abs, x)?;
    cx.graph.reduce(Reduction::Sum, magnitudes, axes)
}

fn sum_square(cx: &mut Context, x: Value, axes: &[usize]) -> Result<Value> {
    let x = cx.graph.cast(x, working_type(cx.graph.dtype(x)))?;
    let squares = cx.graph.map(&[x], |e, args| e.mul(args[0], args[0]))?;
    cx.graph.reduce(Reduction::Sum, squares, axes)
}

fn l2(cx: &mut Context, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_float(cx, x)?;
    let sum = sum_square(cx, x, axes)?;
    cx.graph.unary(Unary::Sqrt, sum)
}

fn log_sum(cx: &mut Context, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_float(cx, x)?;
    let sum = cx.graph.reduce(Reduction::Sum, x, axes)?;
    cx.graph.unary(Unary::Log, sum)
}

fn log_sum_exp(cx: &mut Context, x: Value, axes: &[usize]) -> Result<Value> {
    let x = as_float(cx, x)?;
    let largest = cx.graph.reduce(Reduction::Max, x, axes)?;
    // Taking an infinity from itself would give NaN.
    let shift = cx.graph.map(&[largest], |e, args| {
        let magnitude = e.unary(Unary::Abs, args[0])?;
        let is_finite = e.lt(magnitude, f64::INFINITY)?;
        e.select(is_finite, args[0], 0.0)
    })?;
    let terms = cx.graph.map(&[x, shift], |e, args| e.sub(args[0], args[1]).and_then(|x| e.unary(Unary::Exp, x)))?;
    let log = log_sum(cx, terms, axes)?;
    cx.graph.binary(Binary::Add, log, shift)
}

fn arg_reduce(cx: &mut Context, largest: bool) -> Result<Value> {
    let x = cx.input(0)?;
    let (axis, last) = (cx.axis(0, cx.graph.rank(x))?, cx.attribute_or("select_last_index", false)?);
    let positions = cx.graph.apply(Op::ArgReduce { axis, largest, last }, &[x])?;
    if cx.attribute_or("keepdims", true)? { Ok(positions) } else { cx.graph.squeeze(positions, &[axis]) }
}

fn cumulate(cx: &mut Context, kind: Reduction) -> Result<Value> {
    let mut x = cx.input(0)?;
    let ty = cx.graph.ty(x).clone();
    let [axis] = cx.require_ints(cx.input(1)?, "its axis")?[..] else { bail!(Invalid, "the axis must be one integer") };
    let (axis, backwards) = (resolve_axis(axis, ty.rank())?, cx.attribute_or("reverse", false)?);
    if backwards {
        x = cx.graph.reverse(x, axis)?;
    }
    if cx.attribute_or("exclusive", false)? {
        let first = cx.graph.fill(kind.identity(ty.dtype), &ty.with_axis(axis, 1).shape)?;
        let shifted = cx.graph.concat(&[first, x], axis)?;
        x = cx.graph.slice(shifted, axis, Dim::ZERO, &ty.shape[axis])?;
    }
    let totals = cx.graph.apply(Op::Scan { kind, axis }, &[x])?;
    if backwards { cx.graph.reverse(totals, axis) } else { Ok(totals) }
}

fn log_cum_sum_exp(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let ty = cx.graph.ty(x).clone();
    ensure!(ty.dtype.is_float(), Invalid, "floats are needed");
    let operator = Arc::new(LogCumSumExp { axis: cx.axis(0, ty.rank())? });
    Ok(cx.host(operator, &[x], vec![(ty.dtype, ty.shape.into_iter().map(Some).collect())])?[0])
}
