//! Operators that left the standard after opset 9, and that ONNX Runtime still runs. Core ML's converter wrote them.

use frit_ir::{Binary, Dim, Result, Tensor, Value, bail};

use super::Operator;
use super::arithmetic::formula;
use super::recurrent::activation::Activation;
use super::slicing::slice;
use crate::onnx::context::Context;
use frit_nn::compose::Compose;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Affine", |cx| {
        activate(cx, Activation::Affine(cx.attribute_or("alpha", 1.0)?, cx.attribute_or("beta", 0.0)?))
    }),
    Operator::one("Crop", crop),
    Operator::one("DynamicSlice", slice),
    Operator::one("ImageScaler", image_scaler),
    Operator::one("MemcpyFromHost", |cx| cx.input(0)),
    Operator::one("MemcpyToHost", |cx| cx.input(0)),
    Operator::one("ParametricSoftplus", |cx| {
        activate(cx, Activation::ParametricSoftplus(cx.required("alpha")?, cx.required("beta")?))
    }),
    Operator::one("Scale", scale),
    Operator::one("ScaledTanh", |cx| activate(cx, Activation::ScaledTanh(cx.required("alpha")?, cx.required("beta")?))),
];

fn activate(cx: &mut Context, function: Activation) -> Result<Value> {
    formula(cx, &[cx.input(0)?], |e, args| function.apply(e, args[0]))
}

fn scale(cx: &mut Context) -> Result<Value> {
    cx.graph.with_number(Binary::Mul, cx.input(0)?, cx.attribute_or("scale", 1.0)?)
}

fn image_scaler(cx: &mut Context) -> Result<Value> {
    let (scaled, biases, g) = (scale(cx)?, cx.attribute_or::<&[f32]>("bias", &[])?, &mut cx.graph);
    let [_, channels, _, _] = g.axes(scaled, "the input")?;
    if biases.is_empty() {
        return Ok(scaled);
    }
    g.require_equal(&channels, &biases.len().into(), "there must be a bias for each channel")?;
    let biases = g.constant(Tensor::new(&[biases.len(), 1, 1], biases.to_vec())?)?;
    let biases = g.cast(biases, g.dtype(scaled))?;
    g.binary(Binary::Add, scaled, biases)
}

/// `scale` is the result's height and width. Without it, the right and bottom borders say where the result ends.
fn crop(cx: &mut Context) -> Result<Value> {
    let (x, size) = (cx.input(0)?, cx.attribute_or::<Vec<usize>>("scale", Vec::new())?);
    let [_, _, height, width] = cx.graph.axes(x, "the input")?;
    let [left, top, right, bottom] = cx.required::<Vec<usize>>("border")?[..] else {
        bail!(Invalid, "attribute \"border\" must have 4 values");
    };
    let kept = match size[..] {
        [] => vec![height - top - bottom, width - left - right],
        [rows, columns] => vec![Dim::from(rows), Dim::from(columns)],
        _ => bail!(Invalid, "attribute \"scale\" must have 2 values"),
    };
    let kept = cx.as_lengths(kept)?;
    let rows = cx.graph.slice(x, 2, top, &kept[0])?;
    cx.graph.slice(rows, 3, left, &kept[1])
}
