//! Operators that read, write or find elements by their positions.

use frit_ir::{Binary, DType, Dim, List, Op, Reduction, Result, Scalar, Tensor, Value, bail, ensure, error};

use super::Operator;
use super::arithmetic::working_type;
use super::shape::varying_ints;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Compress", compress),
    Operator::one("Gather", gather),
    Operator::one("GatherElements", gather_elements),
    Operator::one("GatherND", gather_nd),
    Operator::one("NonZero", non_zero),
    Operator::one("ReverseSequence", reverse_sequence),
    Operator::one("Scatter", scatter_elements),
    Operator::one("ScatterElements", scatter_elements),
    Operator::one("ScatterND", scatter_nd),
    Operator::many("TopK", top_k),
];

fn gather(cx: &mut Context) -> Result<Value> {
    let (x, indices) = (cx.input(0)?, cx.input(1)?);
    let axis = cx.axis(0, cx.graph.rank(x))?;
    let is_one = cx.graph.rank(indices) == 0 && cx.graph.dtype(indices).is_signed_integer();
    let Some(index) = cx.constant(indices).filter(|_| is_one).map(|index| index.get(0).to_i128() as i64) else {
        return cx.graph.gather(x, indices, axis);
    };
    // One known position is a view.
    let length = cx.graph.shape(x)[axis].clone();
    let least = Dim::from(if index < 0 { index.saturating_neg() } else { index.saturating_add(1) });
    let wrong = format_args!("index {index} is out of range for axis {axis} of length {length}");
    cx.graph.require_at_most(&least, &length, wrong)?;
    let part = cx.graph.slice(x, axis, if index < 0 { length + index } else { index.into() }, 1)?;
    cx.graph.squeeze(part, &[axis])
}

fn gather_elements(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    cx.graph.apply(Op::GatherElements(cx.axis(0, cx.graph.rank(x))?), &[x, cx.input(1)?])
}

/// Merges the axes of `x` that the tuples in `indices` address, and gives it with each tuple as one position there.
fn linearize(cx: &mut Context, x: Value, indices: Value, batch_axes: usize) -> Result<(Value, Value)> {
    let (shape, tuples) = (cx.graph.shape(x).to_vec(), cx.graph.shape(indices).to_vec());
    let Some((width, outer)) = tuples.split_last() else { bail!(Invalid, "the indices have rank zero") };
    let addressed = batch_axes.saturating_add(cx.require_length(width, "the length of an index tuple")?);
    let wrong = format!("indices {} with {batch_axes} batch axes don't fit {}", List(&tuples), List(&shape));
    ensure!(batch_axes <= outer.len() && addressed <= shape.len(), Invalid, "{wrong}");
    let mut positions = None;
    for (axis, length) in shape[..addressed].iter().enumerate() {
        let along = if axis < batch_axes {
            if *length == 1 {
                continue;
            }
            cx.graph.require_equal(length, &outer[axis], &wrong)?;
            cx.graph.iota(&outer[axis], axis, outer.len())?
        } else {
            let column = cx.graph.slice(indices, outer.len(), axis - batch_axes, 1)?;
            let column = cx.graph.reshape(column, outer)?;
            if addressed == 1 { column } else { cx.graph.apply(Op::CheckIndices(length.clone()), &[column])? }
        };
        positions = Some(match positions {
            None => along,
            Some(before) => {
                let length = cx.graph.size(length)?;
                cx.graph.map(&[before, length, along], |e, a| e.mul(a[0], a[1]).and_then(|start| e.add(start, a[2])))?
            }
        });
    }
    let positions = positions.map_or_else(|| cx.graph.scalar(0i64), Ok)?;
    let merged = [&[Dim::product(&shape[..addressed])], &shape[addressed..]].concat();
    Ok((cx.graph.reshape(x, &merged)?, cx.graph.broadcast(positions, outer)?))
}

pub(super) fn gather_nd(cx: &mut Context) -> Result<Value> {
    let (rows, positions) = linearize(cx, cx.input(0)?, cx.input(1)?, cx.attribute_or("batch_dims", 0)?)?;
    cx.graph.gather(rows, positions, 0)
}

fn scatter_nd(cx: &mut Context) -> Result<Value> {
    let shape = cx.graph.shape(cx.input(0)?).to_vec();
    let (rows, positions) = linearize(cx, cx.input(0)?, cx.input(1)?, 0)?;
    let result = scatter(cx, rows, positions, &|combine| Op::Scatter { axis: 0, combine })?;
    cx.graph.reshape(result, &shape)
}

fn scatter_elements(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let axis = cx.axis(0, cx.graph.rank(x))?;
    scatter(cx, x, cx.input(1)?, &|combine| Op::ScatterElements { axis, combine })
}

/// Writes the node's updates as its attribute `reduction` says.
fn scatter(cx: &mut Context, x: Value, indices: Value, op: &dyn Fn(Option<Reduction>) -> Op) -> Result<Value> {
    const REDUCTIONS: [(&str, Option<Reduction>); 6] = [
        ("none", None),
        ("add", Some(Reduction::Sum)),
        ("mul", Some(Reduction::Product)),
        ("max", Some(Reduction::Max)),
        ("min", Some(Reduction::Min)),
        ("mean", Some(Reduction::Mean)),
    ];
    let (updates, dtype) = (cx.input(2)?, cx.graph.dtype(x));
    let combine = match cx.choice("reduction", &REDUCTIONS)? {
        Some(Reduction::Sum) if dtype == DType::Bool => Some(Reduction::Max),
        Some(Reduction::Product) if dtype == DType::Bool => Some(Reduction::Min),
        other => other,
    };
    if combine != Some(Reduction::Mean) {
        return cx.graph.apply(op(combine), &[x, indices, updates]);
    }
    let wide = if dtype.is_integer() && dtype.bits() < 64 { DType::I64 } else { working_type(dtype) };
    let mut ones = |like: Value| cx.graph.fill(Scalar::from_i128(wide, 1), &cx.graph.ty(like).shape.clone());
    let counted = [ones(x)?, indices, ones(updates)?];
    let summed = [cx.graph.cast(x, wide)?, indices, cx.graph.cast(updates, wide)?];
    let sums = cx.graph.apply(op(Some(Reduction::Sum)), &summed)?;
    let counts = cx.graph.apply(op(Some(Reduction::Sum)), &counted)?;
    cx.graph.map(&[sums, counts], |e, args| {
        // Integers round toward negative infinity.
        let excess = e.binary(Binary::Mod, args[0], args[1])?;
        let sum = if wide.is_integer() { e.sub(args[0], excess)? } else { args[0] };
        e.div(sum, args[1]).map(|mean| e.cast(mean, dtype))
    })
}

/// The row-major positions of the elements of `x` that are not zero.
fn positions_of_true(cx: &mut Context, x: Value) -> Result<Value> {
    let count = cx.graph.ty(x).count();
    if let Some(known) = cx.constant(x).filter(|known| known.count() <= 1 << 20) {
        let positions = (0i64..).zip(known.scalars()).filter(|(_, value)| value.to_f64() != 0.0);
        return cx.graph.constant(Tensor::vector(positions.map(|(position, _)| position).collect()));
    }
    // Before Range existed, exporters found the positions of a tensor of ones.
    let producer = cx.graph.producer(x);
    let repeated = matches!(producer.op, Op::Broadcast(_)).then(|| producer.inputs[0]);
    let filler = repeated.and_then(|value| cx.constant(value)).filter(|filler| filler.count() == 1);
    if filler.is_some_and(|filler| filler.get(0).to_f64() != 0.0) {
        return cx.graph.apply(Op::Iota(count), &[]);
    }
    let flat = cx.graph.reshape(x, &[count])?;
    let mask = cx.graph.cast(flat, DType::Bool)?;
    cx.graph.apply(Op::NonZero(cx.graph.fresh_count()), &[mask])
}

fn non_zero(cx: &mut Context) -> Result<Value> {
    let shape = cx.graph.shape(cx.input(0)?).to_vec();
    let positions = positions_of_true(cx, cx.input(0)?)?;
    let positions = cx.graph.unsqueeze(positions, 0)?;
    if shape.len() == 1 {
        return Ok(positions);
    }
    let strides: Vec<_> = (0..shape.len()).map(|axis| Dim::product(&shape[axis + 1..]).maximum(1)).collect();
    let lengths: Vec<_> = shape.iter().map(|length| length.maximum(1)).collect();
    let mut column = |dims: &[Dim]| cx.tensor_of(dims, DType::I64, &[dims.len().into(), Dim::ONE]);
    let operands = [positions, column(&strides)?, column(&lengths)?];
    cx.graph.map(&operands, |e, args| e.div(args[0], args[1]).and_then(|steps| e.binary(Binary::Rem, steps, args[2])))
}

fn compress(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let (x, axis) = match cx.attribute("axis")? {
        Some(axis) => (x, resolve_axis(axis, cx.graph.rank(x))?),
        None => (cx.graph.reshape(x, &[cx.graph.ty(x).count()])?, 0),
    };
    let positions = positions_of_true(cx, cx.input(1)?)?;
    cx.graph.gather(x, positions, axis)
}

fn top_k(cx: &mut Context) -> Result<Vec<Value>> {
    let x = cx.input(0)?;
    let (axis, largest) = (cx.axis(-1, cx.graph.rank(x))?, cx.attribute_or("largest", true)?);
    let k =
        varying_ints(cx, "k", 1)?.filter(|k| k.len() == 1).ok_or_else(|| error!(Invalid, "k must be one integer"))?;
    let k = cx.as_lengths(k)?.swap_remove(0);
    let indices = cx.graph.apply(Op::TopK { axis, k, largest }, &[x])?;
    Ok(vec![cx.graph.apply(Op::GatherElements(axis), &[x, indices])?, indices])
}

fn reverse_sequence(cx: &mut Context) -> Result<Value> {
    let (x, time, batch) =
        (cx.input(0)?, cx.attribute_or("time_axis", 0usize)?, cx.attribute_or("batch_axis", 1usize)?);
    let shape = cx.graph.shape(x).to_vec();
    let is_valid = shape.len() >= 2 && matches!((time, batch), (0, 1) | (1, 0));
    ensure!(is_valid, Invalid, "the time and batch axes must be the input's first two");
    let mut per_sequence = vec![Dim::ONE; shape.len()];
    per_sequence[batch] = shape[batch].clone();
    let lengths = cx.graph.reshape(cx.input(1)?, &per_sequence)?;
    let steps = cx.graph.iota(&shape[time], time, shape.len())?;
    let sources = cx.graph.map(&[steps, lengths], |e, args| {
        let length = e.cast(args[1], DType::I64);
        let last = e.sub(length, 1.0)?;
        let (is_inside, mirrored) = (e.lt(args[0], length)?, e.sub(last, args[0])?);
        e.select(is_inside, mirrored, args[0])
    })?;
    let sources = cx.graph.broadcast(sources, &shape)?;
    cx.graph.apply(Op::GatherElements(time), &[x, sources])
}
