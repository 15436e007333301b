//! Convolutions. The primitives have channels last, and the compiler cancels the transposes between layers.

use frit_ir::{Dim, List, Op, Result, Unary, Value, Window, ensure};

use super::window::{AutoPad, Sliding, explicit_window, per_axis, space};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::many("CausalConvWithState", causal_conv_with_state),
    Operator::one("Conv", conv),
    Operator::one("ConvTranspose", conv_transpose),
];

/// The attribute `group`.
pub(in crate::onnx::ops) fn groups(cx: &Context) -> Result<usize> {
    let groups = cx.attribute_or("group", 1usize)?;
    ensure!(groups > 0, Invalid, "attribute \"group\" is 0");
    Ok(groups)
}

/// The taps of filters with channels last, which `kernel_shape` may repeat.
fn filter_taps(cx: &mut Context, w: Value) -> Result<Vec<Dim>> {
    let taps = space(&cx.graph, w)?;
    if let Some(declared) = cx.attribute::<&[i64]>("kernel_shape")?.filter(|declared| !declared.is_empty()) {
        let wrong =
            format_args!("attribute \"kernel_shape\" is {}, but the filters are {}", List(declared), List(&taps));
        ensure!(declared.len() == taps.len(), Invalid, "{wrong}");
        for (&declared, taps) in declared.iter().zip(&taps) {
            cx.graph.require_equal(&declared.into(), taps, wrong)?;
        }
    }
    Ok(taps)
}

/// How the node's attributes lay the filters `w` on `x`. Both have channels last.
pub(in crate::onnx::ops) fn filter_window(cx: &mut Context, x: Value, w: Value) -> Result<Sliding> {
    let taps = filter_taps(cx, w)?;
    Sliding::read(cx, space(&cx.graph, x)?, taps)
}

/// The convolution of the node's first three inputs, with channels last.
pub(in crate::onnx::ops) fn convolve(cx: &mut Context) -> Result<Value> {
    let (x, w, bias) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?);
    let (x, w) = (cx.graph.channels_last(x)?, cx.graph.channels_last(w)?);
    let op = Op::Conv { window: filter_window(cx, x, w)?.window, groups: groups(cx)? };
    let y = cx.graph.apply(op, &[x, w])?;
    cx.graph.plus_bias(y, bias)
}

fn conv(cx: &mut Context) -> Result<Value> {
    let y = convolve(cx)?;
    cx.graph.channels_first(y)
}

fn conv_transpose(cx: &mut Context) -> Result<Value> {
    let (x, w, bias) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?);
    let (x, w) = (cx.graph.channels_last(x)?, cx.graph.channels_last(w)?);
    let (space, taps) = (space(&cx.graph, x)?, filter_taps(cx, w)?);
    let (rank, auto_pad) = (space.len(), AutoPad::read(cx)?);
    ensure!(taps.len() == rank, Invalid, "the filters have {} spatial axes, but the input has {rank}", taps.len());
    let (mut window, extra) = (explicit_window(cx, rank)?, per_axis(cx, "output_padding", rank, 0)?);
    let wanted: Vec<usize> = cx.attribute_or("output_shape", Vec::new())?;
    let fits = [0, rank, rank + 2].contains(&wanted.len());
    ensure!(fits, Invalid, "attribute \"output_shape\" has {} values, but must have {rank}", wanted.len());
    for axis in 0..rank {
        let stride = window.strides[axis];
        let full = (&space[axis] - 1) * stride + (&taps[axis] - 1) * window.dilations[axis] + 1 + extra[axis];
        let total = match auto_pad {
            _ if !wanted.is_empty() => Some(full - wanted[wanted.len() - rank + axis]),
            AutoPad::Explicit => None,
            AutoPad::Valid => Some(Dim::ZERO),
            AutoPad::SameUpper | AutoPad::SameLower => Some(full - &space[axis] * stride),
        };
        let (before, after) = &mut window.pads[axis];
        if let Some(total) = total {
            // A result that is longer than the windows reach grows at its end.
            *before = auto_pad.before(&total.maximum(0));
            *after = total - &*before;
        }
        *after = &*after - extra[axis];
    }
    let op = Op::ConvTranspose { window, groups: groups(cx)? };
    let y = cx.graph.apply(op, &[x, w])?;
    let y = cx.graph.plus_bias(y, bias)?;
    cx.graph.channels_first(y)
}

pub(in crate::onnx::ops) fn causal_conv_with_state(cx: &mut Context) -> Result<Vec<Value>> {
    let (x, w, bias, past) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?, cx.optional(3)?);
    let activation =
        cx.choice("activation", &[("none", None), ("silu", Some(Unary::Silu)), ("swish", Some(Unary::Silu))])?;
    let dilation = cx.attribute_or("dilation", 1usize)?;
    let [batch, channels, length] = cx.graph.axes(x, "the input")?;
    let groups = cx.require_length(&channels, "the number of channels")?;
    let g = &mut cx.graph;
    let [_, _, taps] = g.axes(w, "the filters")?;
    let (dtype, remembered) = (g.dtype(x), (taps - 1) * dilation);
    let state = [batch, channels, remembered.clone()];
    let past = past.map_or_else(|| g.zeros(dtype, &state), Ok)?;
    g.require_shape(past, &state, "the past state")?;
    let history = g.concat(&[past, x], 2)?;
    let mut operands = [history, w];
    for operand in &mut operands {
        *operand = g.channels_last(*operand).and_then(|operand| g.widen(operand))?;
    }
    // One tap has no neighbor to be distant from.
    let dilations = vec![if remembered == 0 && dilation > 0 { 1 } else { dilation }];
    let y = g.apply(Op::Conv { window: Window { dilations, ..Window::plain(1) }, groups }, &operands)?;
    let bias = bias.map(|bias| g.widen(bias)).transpose()?;
    let y = g.plus_bias(y, bias)?;
    let y = activation.map_or(Ok(y), |function| g.unary(function, y))?;
    let y = g.cast(y, dtype)?;
    Ok(vec![g.channels_first(y)?, g.slice(history, 2, length, remembered)?])
}
