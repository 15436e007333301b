//! Moves views after the work that follows them.
//!
//! Each operator then works in the layout that its input was computed in. The transpositions around channels-last
//! convolutions meet and cancel, and a map comes to stand right after the matmul that it can be the epilogue of.

use frit_ir::{Binary, Dim, Instr, Node, Op, PadMode, Result, Value, Window};

use super::range::Ranges;
use super::rewriter::{Pass, Rewriter};
use crate::regroup::{inverse, permuted, regroup, reshape_operand};

/// The most channels that are resampled plane by plane.
const FEW_CHANNELS: usize = 15;

/// A cast, a zero point and a scale.
const DEQUANTIZING_MAPS: usize = 3;

/// A matmul of depth 1 sums nothing, and is a map. It then keeps its precision, as rotary embeddings' angles need.
pub fn outer_products(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    match (op, inputs) {
        (Op::MatMul, &[x, w]) if r.graph.dtype(x).is_float() && r.graph.shape(x).last() == Some(&Dim::ONE) => {
            r.binary(Binary::Mul, x, w).map(Some)
        }
        _ => Ok(None),
    }
}

/// Makes plain matmuls of those with one right-hand matrix, and of pointwise convolutions.
pub fn flatten_matmuls(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let &[x, w, ref parameters @ ..] = inputs else { return Ok(None) };
    let (shape, filters) = (r.shape(x), r.shape(w));
    let ones = |dims: &[Dim]| dims.iter().all(|dim| *dim == 1);
    let matrix = match op {
        Op::MatMul | Op::Int8MatMul
            if parameters.is_empty() && shape.len() > 2 && ones(&filters[..filters.len() - 2]) =>
        {
            r.reshape(w, &filters[filters.len() - 2..])?
        }
        Op::Conv { window, groups: 1 } | Op::Int8Conv { window, groups: 1 }
            if ones(&filters[1..filters.len() - 1]) && *window == Window::plain(shape.len() - 2) =>
        {
            let rows = r.reshape(w, &[filters[0].clone(), filters[filters.len() - 1].clone()])?;
            r.transpose(rows, &[1, 0])?
        }
        Op::Conv { window, groups } => return absorb_padding(r, x, w, window, *groups),
        _ => return Ok(None),
    };
    let (leading, depth) = shape.split_at(shape.len() - 1);
    let mut operands = vec![r.reshape(x, &[Dim::product(leading), depth[0].clone()])?, matrix];
    for &parameter in parameters {
        let row = [Dim::ONE, r.graph.ty(parameter).count()];
        operands.push(r.reshape(parameter, &row)?);
    }
    let product =
        r.emit(if matches!(op, Op::MatMul | Op::Conv { .. }) { Op::MatMul } else { Op::Int8MatMul }, &operands)?;
    let columns = r.shape(matrix).split_off(1);
    r.reshape(product, &[leading, &columns].concat()).map(Some)
}

/// [`flatten_matmuls`] for convolutions of floats alone.
pub fn flatten_convolutions(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let applies = matches!(op, Op::Conv { .. }) && r.graph.dtype(inputs[0]).is_float();
    if applies { flatten_matmuls(r, op, inputs) } else { Ok(None) }
}

/// Zeros that are added around an image become the convolution's own padding. Kernels may skip that, so the filters must
/// be finite.
fn absorb_padding(r: &mut Rewriter<'_>, x: Value, w: Value, window: &Window, groups: usize) -> Result<Option<Value>> {
    let node = r.graph.producer(x);
    let (Op::Pad { pads, mode: PadMode::Constant }, &[source, fill]) = (&node.op, &node.inputs[..]) else {
        return Ok(None);
    };
    let none = (Dim::ZERO, Dim::ZERO);
    if pads[0] != none
        || pads[pads.len() - 1] != none
        || r.graph.as_constant(fill).is_none_or(|fill| fill.get(0).bits() != 0)
        || Ranges::new(&r.graph).of(w).infinite
    {
        return Ok(None);
    }
    let pads = window.pads.iter().zip(&pads[1..]).map(|(own, more)| (&own.0 + &more.0, &own.1 + &more.1)).collect();
    r.emit(Op::Conv { window: Window { pads, ..window.clone() }, groups }, &[source, w]).map(Some)
}

/// A group normalization is spelled on `[batch, groups, ..]` with channels first. If its input lies with them last, it is
/// done there, on `[batch, space.., groups, members]`.
pub fn groups_in_place(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let (Op::Normalize { axes, epsilon, center }, &[x]) = (op, inputs) else { return Ok(None) };
    let Some((Op::Reshape(shape), planar)) = r.as_view(x) else { return Ok(None) };
    let Some((Op::Transpose(order), source)) = r.as_view(planar) else { return Ok(None) };
    let (mut split, last) = (r.shape(source), order.len() - 1);
    let is_turned = order.iter().copied().eq([0, last].into_iter().chain(1..last));
    let is_by_group = shape.len() > 2 && axes.iter().copied().eq(2..shape.len()) && shape[0] == split[0];
    let counts = split[last].as_usize().zip(shape.get(1).and_then(Dim::as_usize));
    let Some((channels, groups @ 1..)) = counts.filter(|_| is_turned && is_by_group) else { return Ok(None) };
    if !channels.is_multiple_of(groups) {
        return Ok(None);
    }
    split.splice(last.., [groups.into(), (channels / groups).into()]);
    let (split, axes) = (r.reshape(source, &split)?, (1..last).chain([last + 1]).collect());
    let normalized = r.add(Op::Normalize { axes, epsilon: *epsilon, center: *center }, &[split])?.output();
    let planar = r.transpose(normalized, &Vec::from_iter([0, last, last + 1].into_iter().chain(1..last)))?;
    r.reshape(planar, &shape).map(Some)
}

pub fn sink_views(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    match op {
        Op::Map(_) => sink_below_map(r, op, inputs),
        &Op::Concat(axis) => sink_below_concat(r, axis, inputs),
        _ => match inputs.first().and_then(|&x| r.as_view(x).filter(|_| !r.graph.is_constant(x))) {
            Some((Op::Transpose(order), source)) => sink_transpose(r, op, source, &order, &inputs[1..]),
            Some((Op::Reshape(shape), source)) => sink_reshape(r, op, source, &shape),
            _ => Ok(None),
        },
    }
}

fn sink_below_map(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    if inputs.iter().all(|&input| r.as_view(input).is_none()) {
        return Ok(None);
    }
    let shape = r.result_type(op, inputs)?.shape;
    // The full-sized operand that was computed last sets the layout, as only it can take the map as its epilogue.
    let computed = |value: Value| {
        let sources = std::iter::successors(Some(value), |&value| r.as_view(value).map(|(_, source)| source));
        sources.take(4).last()
    };
    let full = inputs.iter().copied().filter(|&input| r.graph.shape(input) == shape && !r.graph.is_constant(input));
    let Some((view, source)) = full.max_by_key(|&input| computed(input)).and_then(|lead| r.as_view(lead)) else {
        return Ok(None);
    };
    let operands: Vec<_> = match &view {
        Op::Transpose(order) => {
            inputs.iter().map(|&input| r.transpose(input, &inverse(order))).collect::<Result<_>>()?
        }
        Op::Reshape(_) => {
            let before = r.shape(source);
            let shapes = inputs.iter().map(|&input| free_reshape(r, input, &shape, &before));
            let Some(shapes) = shapes.collect::<Option<Vec<_>>>() else { return Ok(None) };
            inputs.iter().zip(shapes).map(|(&input, shape)| reshape_codes(r, input, &shape)).collect::<Result<_>>()?
        }
        _ => return Ok(None),
    };
    let result = r.emit(op.clone(), &operands)?;
    r.emit(view, &[result]).map(Some)
}

/// `x` in another shape. If it is dequantized bytes, those are reshaped instead, so that its reader can widen them itself.
fn reshape_codes(r: &mut Rewriter<'_>, x: Value, shape: &[Dim]) -> Result<Value> {
    // Other readers keep their own, so it may be done twice.
    let is_cheap = |instr: &Instr| {
        matches!(instr, Instr::Arg(_) | Instr::Const(_) | Instr::Cast(_) | Instr::Binary(Binary::Sub | Binary::Mul, ..))
    };
    let source = |value: &Value| {
        let node = r.graph.producer(*value);
        let is_link = matches!(&node.op, Op::Map(expr) if expr.instrs().iter().all(|(instr, _)| is_cheap(instr)));
        let is_link = is_link && node.inputs.len() == 1 && r.graph.dtype(*value).size() > 1;
        is_link.then(|| node.inputs[0])
    };
    let mut chain = Vec::from_iter(std::iter::successors(Some(x), source).take(DEQUANTIZING_MAPS + 1));
    let Some(codes) = chain.pop().filter(|&codes| r.graph.dtype(codes).size() == 1 && !r.graph.is_constant(codes))
    else {
        return r.reshape(x, shape);
    };
    let codes = r.reshape(codes, shape)?;
    chain.into_iter().try_rfold(codes, |value, link| Ok(r.add(r.graph.producer(link).op.clone(), &[value])?.output()))
}

/// The shape of a map's operand when the map's goes from `from` to `to`, unless the operand might have to be copied.
fn free_reshape(r: &Rewriter<'_>, operand: Value, from: &[Dim], to: &[Dim]) -> Option<Vec<Dim>> {
    let own = r.graph.shape(operand);
    let strided =
        r.as_view(operand).is_some_and(|(view, _)| !matches!(view, Op::Reshape(_))) && !r.graph.is_constant(operand);
    let merges =
        || regroup(from, to).into_iter().any(|group| own[group.from].iter().filter(|dim| **dim != 1).count() > 1);
    reshape_operand(own, from, to).filter(|_| !(strided && merges()))
}

/// A dynamic quantization does not depend on the order of its elements.
pub fn sink_below_quantization(pass: &mut Pass<'_>, node: &Node) -> Result<Option<Value>> {
    let Some((Op::Transpose(order), source)) = pass.as_view(pass.moved(node.inputs[0])?) else { return Ok(None) };
    let results = Vec::from_iter(pass.add(Op::DynamicQuantize, &[source])?.outputs());
    node.outputs().zip(&results).skip(1).for_each(|(old, &new)| pass.replace(old, new));
    pass.transpose(results[0], &order).map(Some)
}

fn sink_below_concat(r: &mut Rewriter<'_>, axis: usize, parts: &[Value]) -> Result<Option<Value>> {
    let computed: Vec<_> =
        parts.iter().filter(|&&part| !r.graph.is_constant(part)).map(|&part| r.as_view(part)).collect();
    let mut orders =
        computed.into_iter().map(|view| if let Some((Op::Transpose(order), _)) = view { Some(order) } else { None });
    let Some(order) = orders.next().flatten().filter(|_| orders.all(|order| order.is_some())) else { return Ok(None) };
    let parts: Vec<_> = parts.iter().map(|&part| r.transpose(part, &inverse(&order))).collect::<Result<_>>()?;
    let joined = r.emit(Op::Concat(order[axis]), &parts)?;
    r.transpose(joined, &order).map(Some)
}

fn sink_transpose(
    r: &mut Rewriter<'_>,
    op: &Op,
    source: Value,
    order: &[usize],
    rest: &[Value],
) -> Result<Option<Value>> {
    let mut moved = op.clone();
    match &mut moved {
        Op::Reduce { axes, .. } | Op::Normalize { axes, .. } => {
            *axes = permuted(order, axes);
            axes.sort_unstable();
        }
        Op::Gather(_) if r.graph.rank(rest[0]) != 1 => return Ok(None),
        // Weighted sums of whole pixels pay for transposing an image, but not along one of its axes at a time.
        Op::Resample(0) if order == [1, 0] && !r.graph.shape(source)[0].is_at_most(&Dim::from(FEW_CHANNELS)) => {
            return Ok(None);
        }
        Op::Gather(axis)
        | Op::Resample(axis)
        | Op::Softmax { axis, .. }
        | Op::ArgReduce { axis, .. }
        | Op::Scan { axis, .. } => {
            *axis = order[*axis];
        }
        Op::Pad { pads, .. } => *pads = permuted(pads, &inverse(order)),
        _ => return Ok(None),
    }
    let result = r.emit(moved, &[&[source], rest].concat())?;
    r.transpose(result, order).map(Some)
}

/// A normalization of rows stays in the shape of the matmul before it, so that a whole block keeps one shape.
fn sink_reshape(r: &mut Rewriter<'_>, op: &Op, source: Value, shape: &[Dim]) -> Result<Option<Value>> {
    let Op::Normalize { axes, epsilon, center } = op else { return Ok(None) };
    let before = r.graph.shape(source);
    if before.is_empty() || before.last() != shape.last() || axes[..] != [shape.len() - 1] {
        return Ok(None);
    }
    let rows = r.emit(Op::Normalize { axes: vec![before.len() - 1], epsilon: *epsilon, center: *center }, &[source])?;
    r.reshape(rows, shape).map(Some)
}
