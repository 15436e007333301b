//! Normalization layers.

use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Unary, Value, Window, ensure};

use frit_nn::norm::{Norm, affine, inverse_deviation, moments};

use super::Operator;
use crate::onnx::attributes::resolve_axes;
use crate::onnx::context::Context;
use frit_nn::compose::{Compose, float_type};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::many("BatchNormalization", batch_normalization),
    Operator::one("GroupNormalization", group_normalization),
    Operator::one("InstanceNormalization", instance_normalization),
    Operator::one("LRN", local_response_normalization),
    Operator::many("LayerNormalization", |cx| layer_normalization(cx, true)),
    Operator::one("LpNormalization", lp_normalization),
    Operator::one("MeanVarianceNormalization", mean_variance_normalization),
    Operator::many("RMSNormalization", |cx| layer_normalization(cx, false)),
    Operator::many("SimplifiedLayerNormalization", |cx| layer_normalization(cx, false))
        .note("ONNX Runtime's name for RMSNormalization"),
];

/// A centered norm, with the node's `epsilon`.
fn read_norm(cx: &Context, first: usize) -> Result<Norm> {
    Ok(Norm { first, epsilon: cx.attribute_or("epsilon", 1e-5)?, center: true })
}

fn layer_normalization(cx: &mut Context, center: bool) -> Result<Vec<Value>> {
    let (x, scale, shift) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?);
    let norm = Norm { center, ..read_norm(cx, cx.axis(-1, cx.graph.rank(x))?)? };
    let stash = cx.attribute_or("stash_type", DType::F32)?;
    let wide = if stash == DType::F64 { cx.graph.cast(x, stash)? } else { x };
    let standard = norm.apply(&mut cx.graph, wide)?;
    let mut outputs = vec![affine(&mut cx.graph, standard, scale, shift)?];
    if cx.output_count() > 1 {
        for statistic in norm.statistics(&mut cx.graph, wide)?.into_iter().skip(usize::from(!center)) {
            outputs.push(cx.graph.cast(statistic, stash)?);
        }
    }
    Ok(outputs)
}

/// A vector with an element for each position of axis 1 of `x`, so that it broadcasts with `x`.
fn per_channel(graph: &mut Graph, x: Value, vector: Value, role: &str) -> Result<Value> {
    graph.require_shape(vector, &[graph.ty(x).axis(1)?.clone()], role)?;
    graph.along(vector, 1, graph.rank(x))
}

/// Scales and shifts each position of axis 1 by the node's second and third input.
fn channel_affine(cx: &mut Context, x: Value) -> Result<Value> {
    let (scale, shift, g) = (cx.input(1)?, cx.input(2)?, &mut cx.graph);
    let (scale, shift) = (per_channel(g, x, scale, "the scale")?, per_channel(g, x, shift, "the bias")?);
    let y = affine(g, x, scale, Some(shift))?;
    g.cast(y, g.dtype(x))
}

fn instance_normalization(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let standard = read_norm(cx, 2)?.apply(&mut cx.graph, x)?;
    channel_affine(cx, standard)
}

/// Standardizes groups of channels, and then applies the node's scale and bias to each channel or each group.
pub(super) fn normalize_groups(cx: &mut Context, x: Value, groups: usize, by_group: bool) -> Result<Value> {
    let (norm, shape) = (read_norm(cx, 2)?, cx.graph.shape(x).to_vec());
    let channels = cx.graph.ty(x).axis(1)?.clone();
    let size = cx.graph.quotient(&channels, groups, "the number of channels")?;
    let grouped = cx.graph.split_axis(x, 1, &[groups.into(), size]).and_then(|x| norm.apply(&mut cx.graph, x))?;
    if by_group {
        channel_affine(cx, grouped).and_then(|y| cx.graph.reshape(y, &shape))
    } else {
        cx.graph.reshape(grouped, &shape).and_then(|y| channel_affine(cx, y))
    }
}

fn group_normalization(cx: &mut Context) -> Result<Value> {
    let (x, groups) = (cx.input(0)?, cx.required::<usize>("num_groups")?);
    // Exporters wrote a scale for each channel before opset 21 made that the rule.
    let by_group = cx.opset() < 21 && cx.graph.shape(cx.input(1)?) == [Dim::from(groups)];
    normalize_groups(cx, x, groups, by_group)
}

/// The factor and the offset are nodes of their own, so that they fold into constants and then into a convolution.
fn batch_normalization(cx: &mut Context) -> Result<Vec<Value>> {
    let input = cx.input(0)?;
    let (epsilon, momentum) = (cx.attribute_or("epsilon", 1e-5)?, cx.attribute_or("momentum", 0.9f64)?);
    let training =
        if cx.opset() < 14 { (1..5).any(|at| cx.wants(at)) } else { cx.attribute_or("training_mode", false)? };
    let by_channel = cx.attribute_or("spatial", true)?;
    let given = [cx.input(1)?, cx.input(2)?, cx.input(3)?, cx.input(4)?];
    let g = &mut cx.graph;
    let x = if g.rank(input) == 1 { g.unsqueeze(input, 1)? } else { input };
    let (dtype, mut parameters) = (float_type(g.dtype(x)), given);
    for (parameter, role) in parameters.iter_mut().zip(["the scale", "the bias", "the mean", "the variance"]) {
        let wide = g.cast(*parameter, dtype)?;
        *parameter = if by_channel { per_channel(g, x, wide, role)? } else { g.raise_rank(wide, g.rank(x))? };
    }
    let [scale, bias, running @ ..] = parameters;
    let over: Vec<_> = (0..g.rank(x)).filter(|&axis| axis == 0 || by_channel && axis != 1).collect();
    let [mean, variance] = if training { moments(g, x, &over, true)? } else { running };
    let factor = inverse_deviation(g, variance, epsilon).and_then(|inverse| g.binary(Binary::Mul, scale, inverse))?;
    // The mean is subtracted first, since that difference may be exact.
    let centered = g.cast(x, dtype).and_then(|wide| g.binary(Binary::Sub, wide, mean))?;
    let y = affine(g, centered, factor, Some(bias)).and_then(|y| g.cast(y, g.dtype(x)))?;
    let mut outputs = vec![g.reshape(y, g.shape(input).to_vec().as_slice())?];
    for at in (0..2).filter(|_| training) {
        let updated = g.map(&[running[at], [mean, variance][at]], |e, args| {
            let (kept, learned) = (e.mul(args[0], momentum)?, e.mul(args[1], 1.0 - momentum)?);
            e.add(kept, learned)
        })?;
        let like = g.ty(given[2 + at]).clone();
        outputs.push(g.reshape(updated, &like.shape).and_then(|updated| g.cast(updated, like.dtype))?);
    }
    Ok(outputs)
}

fn lp_normalization(cx: &mut Context) -> Result<Value> {
    let (x, p) = (cx.input(0)?, cx.attribute_or("p", 2i64)?);
    ensure!(p == 1 || p == 2, Invalid, "attribute \"p\" is {p}, but must be 1 or 2");
    let (axis, g) = (cx.axis(-1, cx.graph.rank(x))?, &mut cx.graph);
    let wide = g.widen(x)?;
    let norms = vector_norms(g, wide, axis, p == 2)?;
    divide_unless_zero(g, wide, norms).and_then(|y| g.cast(y, g.dtype(x)))
}

/// The Euclidean lengths along an axis, or else the sums of magnitudes.
pub(super) fn vector_norms(graph: &mut Graph, x: Value, axis: usize, euclidean: bool) -> Result<Value> {
    let powers = if euclidean { graph.binary(Binary::Mul, x, x)? } else { graph.unary(Unary::Abs, x)? };
    let sums = graph.reduce(Reduction::Sum, powers, &[axis])?;
    if euclidean { graph.unary(Unary::Sqrt, sums) } else { Ok(sums) }
}

/// `x / norms`, or `x` itself where its norm is zero.
pub(super) fn divide_unless_zero(graph: &mut Graph, x: Value, norms: Value) -> Result<Value> {
    let divisors =
        graph.map(&[norms], |e, args| e.eq(args[0], 0.0).and_then(|is_zero| e.select(is_zero, 1.0, args[0])))?;
    graph.binary(Binary::Div, x, divisors)
}

fn mean_variance_normalization(cx: &mut Context) -> Result<Value> {
    let (x, epsilon) = (cx.input(0)?, cx.attribute_or("epsilon", 1e-9)?);
    // Before opset 9, `across_channels` stood in place of `axes`, and scaling was optional.
    let is_scaled = cx.attribute_or("normalize_variance", true)?;
    let axes: &[i64] = match cx.attribute("axes")? {
        Some(axes) => axes,
        None if cx.attribute_or("across_channels", false)? => &[],
        None => &[0, 2, 3],
    };
    let axes = match axes {
        [] => (0..cx.graph.rank(x)).collect(),
        axes => resolve_axes(axes, cx.graph.rank(x))?,
    };
    let g = &mut cx.graph;
    let ([mean, variance], wide) = (moments(g, x, &axes, true)?, g.widen(x)?);
    if !is_scaled {
        return g.binary(Binary::Sub, wide, mean).and_then(|y| g.cast(y, g.dtype(x)));
    }
    let y = g.map(&[wide, mean, variance], |e, args| {
        let deviation = e.unary(Unary::Sqrt, args[2]).and_then(|deviation| e.add(deviation, epsilon))?;
        e.sub(args[0], args[1]).and_then(|centered| e.div(centered, deviation))
    })?;
    g.cast(y, g.dtype(x))
}

fn local_response_normalization(cx: &mut Context) -> Result<Value> {
    let (x, size) = (cx.input(0)?, cx.required::<usize>("size")?);
    ensure!(size > 0, Invalid, "attribute \"size\" is 0");
    let (alpha, beta) = (cx.attribute_or("alpha", 1e-4f64)?, cx.attribute_or("beta", 0.75f64)?);
    let (bias, g) = (cx.attribute_or("bias", 1.0f64)?, &mut cx.graph);
    let (channels, shape, wide) = (g.ty(x).axis(1)?.clone(), g.shape(x).to_vec(), g.widen(x)?);
    // A pool along the channels, with the pixels in the place of its channels.
    let squares = g.binary(Binary::Mul, wide, wide)?;
    let squares = g.reshape(squares, &[shape[0].clone(), channels, Dim::product(&shape[2..])])?;
    let window = Window { pads: vec![(((size - 1) / 2).into(), (size / 2).into())], ..Window::plain(1) };
    let sums = g.apply(Op::Pool { kind: Reduction::Sum, taps: vec![size], window }, &[squares])?;
    let sums = g.reshape(sums, &shape)?;
    let y = g.map(&[wide, sums], |e, args| {
        let energy = e.mul(args[1], alpha / size as f64).and_then(|mean| e.add(mean, bias))?;
        e.binary(Binary::Pow, energy, beta).and_then(|divisor| e.div(args[0], divisor))
    })?;
    g.cast(y, g.dtype(x))
}
