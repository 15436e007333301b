//! Fourier transforms, and the windows and filter banks that go with them.

use std::f64::consts::TAU;
use std::sync::Arc;

use frit_ir::{Binary, DType, Dim, Result, Scalar, Unary, Value, ensure};
use frit_ops::fft::Fourier;

use super::Operator;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use frit_nn::compose::{Compose, float_type};

const NOTE: &str = "runs on the host, in f64";

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("BlackmanWindow", |cx| cosine_window(cx, &[0.42, -0.5, 0.08])),
    Operator::one("DFT", dft).note(NOTE),
    Operator::one("HammingWindow", hamming_window),
    Operator::one("HannWindow", |cx| cosine_window(cx, &[0.5, -0.5])),
    Operator::one("MelWeightMatrix", mel_weight_matrix),
    Operator::one("STFT", stft).note(NOTE),
];

/// The length in an input of one element.
fn length_input(cx: &mut Context, index: usize) -> Result<Option<Dim>> {
    cx.optional(index)?.map(|value| cx.dim(value).and_then(|length| cx.as_length(length))).transpose()
}

/// The sum of `cos(k * angle)` times the `k`th weight, as the angle goes once around.
fn cosine_window(cx: &mut Context, weights: &[f64]) -> Result<Value> {
    let (dtype, is_periodic) = (cx.attribute_or("output_datatype", DType::F32)?, cx.attribute_or("periodic", true)?);
    let size = cx.input(0).and_then(|size| cx.dim(size)).and_then(|size| cx.as_length(size))?;
    let (g, wide) = (&mut cx.graph, float_type(dtype));
    let operands = [g.ramp(&size, 0, 1, wide)?, g.number(&(&size - i64::from(!is_periodic)), wide)?];
    g.map(&operands, |e, args| {
        let (turns, mut sum) = (e.div(args[0], args[1])?, e.constant(Scalar::from_f64(wide, weights[0])));
        for (k, &weight) in weights.iter().enumerate().skip(1) {
            let cosine = e.mul(turns, TAU * k as f64).and_then(|angle| e.unary(Unary::Cos, angle))?;
            sum = e.mul(cosine, weight).and_then(|term| e.add(sum, term))?;
        }
        Ok(e.cast(sum, dtype))
    })
}

fn hamming_window(cx: &mut Context) -> Result<Value> {
    let (alpha, beta): (f64, f64) = match cx.opset() {
        ..29 => (25.0 / 46.0, 21.0 / 46.0),
        _ => (cx.attribute_or("alpha", 0.54)?, cx.attribute_or("beta", 0.46)?),
    };
    cosine_window(cx, &[alpha, -beta])
}

fn mel_weight_matrix(cx: &mut Context) -> Result<Value> {
    let dtype = cx.attribute_or("output_datatype", DType::F32)?;
    let mut lengths = Vec::new();
    for index in 0..2 {
        lengths.push(cx.input(index).and_then(|value| cx.dim(value)).and_then(|length| cx.as_length(length))?);
    }
    let (bands, points) = (&lengths[0], &lengths[0] + 2);
    let mut operands = vec![cx.graph.ramp(&points, 1, 2, DType::F64)?, cx.graph.number(&points, DType::F64)?];
    for index in 1..5 {
        operands.push(
            cx.input(index).and_then(|value| cx.single(value)).and_then(|value| cx.graph.cast(value, DType::F64))?,
        );
    }
    let g = &mut cx.graph;
    // The bins where the triangles have their corners. Even steps in mels multiply `700 + hertz` by one factor.
    let corners = g.map(&operands, |e, args| {
        let [point, points, transform, rate, low, high] = [args[0], args[1], args[2], args[3], args[4], args[5]];
        let (low, high, share) = (e.add(low, 700.0)?, e.add(high, 700.0)?, e.div(point, points)?);
        let growth = e.div(high, low).and_then(|ratio| e.binary(Binary::Pow, ratio, share))?;
        let hertz = e.mul(low, growth).and_then(|raised| e.sub(raised, 700.0))?;
        let bin = e.add(transform, 1.0).and_then(|bins| e.mul(bins, hertz)).and_then(|scaled| e.div(scaled, rate))?;
        e.unary(Unary::Floor, bin)
    })?;
    let mut operands = vec![g.ramp(&(lengths[1].div_floor(2) + 1), 0, 2, DType::F64)?];
    for first in 0..3 {
        operands.push(g.slice(corners, 1, first, bands)?);
    }
    g.map(&operands, |e, args| {
        let (bin, peak) = (args[0], args[2]);
        let foot = e.lt(bin, peak).and_then(|is_rising| e.select(is_rising, args[1], args[3]))?;
        let (climbed, height) = (e.sub(bin, foot)?, e.sub(peak, foot)?);
        let (slope, is_flat) = (e.div(climbed, height).and_then(|share| e.max(share, 0.0))?, e.eq(height, 0.0)?);
        let (weight, is_peak) = (e.select(is_flat, 0.0, slope)?, e.eq(bin, peak)?);
        e.select(is_peak, 1.0, weight).map(|weight| e.cast(weight, dtype))
    })
}

fn dft(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let rank = cx.graph.rank(x);
    let axis = match cx.optional(2)? {
        Some(axis) => cx.single(axis).and_then(|axis| cx.require_ints(axis, "the axis"))?[0],
        None => cx.attribute_or("axis", if cx.opset() < 20 { 1 } else { -2 })?,
    };
    let axis = resolve_axis(axis, rank)?;
    ensure!(axis + 1 < rank, Invalid, "the last axis holds the parts of each number, and can't be transformed");
    let (inverse, onesided) = (cx.attribute_or("inverse", false)?, cx.attribute_or("onesided", false)?);
    let given = cx.graph.shape(x)[axis].clone();
    let length = length_input(cx, 1)?.unwrap_or(if inverse && onesided { (given - 1) * 2 } else { given });
    let x = cx.graph.move_axis(x, axis, rank - 2)?;
    let y = transform(cx, x, &length, inverse, onesided)?;
    cx.graph.move_axis(y, rank - 2, axis)
}

fn stft(cx: &mut Context) -> Result<Value> {
    let (x, window, onesided) = (cx.input(0)?, cx.optional(2)?, cx.attribute_or("onesided", true)?);
    let x = if cx.graph.rank(x) == 2 { cx.graph.unsqueeze(x, 2)? } else { x };
    let ([_, samples, _], step) = (cx.graph.axes(x, "the signal")?, cx.input(1)?);
    let (step, length) = (cx.dim(step).and_then(|step| cx.as_length(step))?, length_input(cx, 3)?);
    let g = &mut cx.graph;
    let length = length.or(window.map(|window| g.ty(window).count())).unwrap_or(samples.clone());
    g.require_at_most(&Dim::ONE, &step, "the frame step must be positive")?;
    g.require_at_most(&length, &samples, "a frame is longer than the signal")?;
    let frames = (samples - &length).div_floor(&step) + 1;
    let operands = [g.iota(&frames, 0, 2)?, g.size(&step)?, g.iota(&length, 1, 2)?];
    let positions = g.map(&operands, |e, args| e.mul(args[0], args[1]).and_then(|start| e.add(start, args[2])))?;
    let mut frames = g.gather(x, positions, 1)?;
    if let Some(window) = window {
        g.require_shape(window, std::slice::from_ref(&length), "the window")?;
        frames = g.along(window, 2, 4).and_then(|window| g.binary(Binary::Mul, frames, window))?;
    }
    transform(cx, frames, &length, false, onesided)
}

/// Transforms `x [.., points, parts]`, whose numbers are real with one part and complex with two.
fn transform(cx: &mut Context, x: Value, length: &Dim, inverse: bool, onesided: bool) -> Result<Value> {
    let (rank, g) = (cx.graph.rank(x), &mut cx.graph);
    let (dtype, parts) = (g.dtype(x), g.width(x)?);
    ensure!(dtype.is_float(), Invalid, "the signal must hold floats, not {dtype}");
    g.require_at_most(&Dim::ONE, &parts, "the last axis must have length 1 or 2")?;
    g.require_at_most(&parts, &2.into(), "the last axis must have length 1 or 2")?;
    g.require_at_most(&Dim::ONE, length, "the transform's length must be positive")?;
    let mut shape = g.shape(x)[..rank - 2].to_vec();
    shape.extend(match (inverse, onesided) {
        (false, true) => [length.div_floor(2) + 1, 2.into()],
        (true, true) => [length.clone(), Dim::ONE],
        (_, false) => [length.clone(), 2.into()],
    });
    // By way of `f32`, a 16-bit result would be rounded twice.
    let wide = if dtype == DType::F32 { dtype } else { DType::F64 };
    let inputs = [g.cast(x, wide)?, g.size(length)?, g.sizes(&shape)?];
    let operator = Arc::new(Fourier::new(inverse, onesided));
    let y = cx.host(operator, &inputs, vec![(wide, shape.into_iter().map(Some).collect())])?[0];
    cx.graph.cast(y, dtype)
}
