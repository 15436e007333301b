//! General operators on tensors. Converters wrote most of them before the standard had its own.

use frit_ir::{Binary, DType, Dim, Result, Unary, Value, bail, ensure};

use super::{accept, many, one};
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use crate::onnx::ops::arithmetic::formula;
use crate::onnx::ops::image::regions::crop_and_resize;
use crate::onnx::ops::{Operator, determinant, generate, indexing, slicing, unique};
use frit_nn::compose::Compose;
use frit_nn::norm::Norm;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("CropAndResize", crop_and_resize),
    one("ExpandDims", expand_dims),
    one("GatedAdd", gated_add).note("without gate_weight"),
    one("GatedRMSNorm", gated_rms_norm),
    one("GatherND", indexing::gather_nd),
    one("Inverse", determinant::inverse).note("runs on the host, in f64"),
    one("MatMulInteger16", matmul_integer_16),
    one("Pad", slicing::pad),
    one("Range", generate::range),
    one("ScaledSiLU", scaled_silu),
    one("Trilu", generate::trilu),
    one("UnfoldTensor", unfold),
    many("Unique", |cx| unique::distinct(cx, false).map(|[values, _, inverse, counts]| vec![values, inverse, counts]))
        .note("runs on the host"),
];

fn expand_dims(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let [axis] = cx.require_ints(cx.input(1)?, "its axis")?[..] else { bail!(Invalid, "the axis must be one integer") };
    cx.graph.unsqueeze(x, resolve_axis(axis, cx.graph.rank(x) + 1)?)
}

fn matmul_integer_16(cx: &mut Context) -> Result<Value> {
    let (a, b, g) = (cx.input(0)?, cx.input(1)?, &mut cx.graph);
    let dtype = if g.dtype(a) == DType::U16 && g.dtype(b) == DType::U16 { DType::U32 } else { DType::I32 };
    let (a, b) = (g.cast(a, dtype)?, g.cast(b, dtype)?);
    g.matmul(a, b)
}

/// PyTorch's `Tensor.unfold`: windows along an axis, each of which lies along a new last axis.
fn unfold(cx: &mut Context) -> Result<Value> {
    let (x, size, step) = (cx.input(0)?, cx.required::<usize>("size")?, cx.attribute_or("step", 1usize)?);
    ensure!(step > 0, Invalid, "attribute \"step\" is 0");
    let (axis, g) = (resolve_axis(cx.attribute_or("dim", -1)?, cx.graph.rank(x))?, &mut cx.graph);
    let length = g.shape(x)[axis].clone();
    g.require_at_most(&size.into(), &length, "the window is longer than the axis")?;
    let windows = (length - size).div_floor(step) + 1;
    let operands = [g.iota(&windows, 0, 2)?, g.size(&step.into())?, g.iota(&size.into(), 1, 2)?];
    let positions = g.map(&operands, |e, args| e.mul(args[0], args[1]).and_then(|start| e.add(start, args[2])))?;
    let y = g.gather(x, positions, axis)?;
    g.move_axis(y, axis + 1, g.rank(x))
}

fn gated_add(cx: &mut Context) -> Result<Value> {
    accept(cx, 3, &[])?;
    let gated = cx.graph.binary(Binary::Mul, cx.input(1)?, cx.input(2)?)?;
    cx.graph.binary(Binary::Add, cx.input(0)?, gated)
}

fn scaled_silu(cx: &mut Context) -> Result<Value> {
    let (x, alpha) = (cx.input(0)?, cx.attribute_or("alpha", 1f32)?);
    let scale = match cx.optional(1)? {
        Some(scale) => cx.single(scale)?,
        None => cx.graph.scalar(alpha)?,
    };
    let scaled = formula(cx, &[x, scale], |e, args| {
        let scale = e.cast(args[1], e.dtype(args[0]));
        e.mul(args[0], scale)
    })?;
    cx.graph.unary(Unary::Silu, scaled)
}

/// Normalizes each group of as many elements as the scale has.
fn gated_rms_norm(cx: &mut Context) -> Result<Value> {
    let (x, scale, gate) = (cx.input(0)?, cx.input(1)?, cx.input(2)?);
    let function =
        cx.choice("activation", &[("silu", Unary::Silu), ("swish", Unary::Silu), ("sigmoid", Unary::Sigmoid)])?;
    let (epsilon, g) = (cx.attribute_or("epsilon", 1e-5)?, &mut cx.graph);
    let (ty, [width]): (_, [Dim; 1]) = (g.ty(x).clone(), g.axes(scale, "the scale")?);
    g.require_shape(gate, &ty.shape, "the gate")?;
    let groups = g.quotient(&g.width(x)?, &width, "the last axis")?;
    let (wide, scale, gate) = (g.widen(x)?, g.widen(scale)?, g.widen(gate)?);
    let grouped = g.split_axis(wide, ty.rank() - 1, &[groups, width])?;
    let standard = Norm { first: ty.rank(), epsilon, center: false }.apply(g, grouped)?;
    let scaled = g.binary(Binary::Mul, standard, scale)?;
    let (scaled, opening) = (g.reshape(scaled, &ty.shape)?, g.unary(function, gate)?);
    let y = g.binary(Binary::Mul, scaled, opening)?;
    g.cast(y, ty.dtype)
}
