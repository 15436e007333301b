//! Random numbers. Each node has a stream of its own, which its `seed` starts and which every run continues.

use std::hash::BuildHasher;
use std::sync::Arc;

use frit_ir::{Binary, DType, Dim, Op, Reduction, Result, Scalar, Value, ensure};
use frit_ops::random::{Distribution, Noise};
use rustc_hash::FxBuildHasher;

use super::Operator;
use crate::onnx::context::Context;
use frit_nn::compose::{Compose, float_type};

const NOTE: &str = "draws on the host, and not the same numbers as other runtimes";

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Bernoulli", bernoulli).note(NOTE),
    Operator::many("Dropout", dropout),
    Operator::one("Multinomial", multinomial).note(NOTE),
    Operator::one("RandomNormal", |cx| of_shape(cx, Distribution::Normal)).note(NOTE),
    Operator::one("RandomNormalLike", |cx| like_input(cx, Distribution::Normal)).note(NOTE),
    Operator::one("RandomUniform", |cx| of_shape(cx, Distribution::Uniform)).note(NOTE),
    Operator::one("RandomUniformLike", |cx| like_input(cx, Distribution::Uniform)).note(NOTE),
];

/// New numbers on every run, in the float type for `dtype`.
fn noise(cx: &mut Context, distribution: Distribution, dtype: DType, shape: &[Dim]) -> Result<Value> {
    // Its label tells the node from the others that share the model's seed.
    let shared = cx.job.model.seed.map(|seed| FxBuildHasher.hash_one((seed, &cx.call.label)));
    let operator = Arc::new(Noise::new(distribution, cx.attribute("seed")?.map(f64::to_bits).or(shared)));
    let lengths = cx.graph.sizes(shape)?;
    let noise = cx.host(operator, &[lengths], vec![(DType::F32, shape.iter().cloned().map(Some).collect())])?[0];
    cx.graph.cast(noise, float_type(dtype))
}

fn draw(cx: &mut Context, distribution: Distribution, default_type: DType, shape: &[Dim]) -> Result<Value> {
    let dtype = cx.attribute_or("dtype", default_type)?;
    ensure!(dtype.is_float(), Invalid, "random numbers are floats, not {dtype}");
    let (offset, scale): (f64, f64) = match distribution {
        Distribution::Normal => (cx.attribute_or("mean", 0.0)?, cx.attribute_or("scale", 1.0)?),
        Distribution::Uniform => {
            let low = cx.attribute_or("low", 0.0)?;
            (low, cx.attribute_or("high", 1.0)? - low)
        }
    };
    let noise = noise(cx, distribution, dtype, shape)?;
    let y = cx.graph.map(&[noise], |e, args| e.mul(args[0], scale).and_then(|scaled| e.add(scaled, offset)))?;
    cx.graph.cast(y, dtype)
}

fn of_shape(cx: &mut Context, distribution: Distribution) -> Result<Value> {
    let shape: Vec<_> = cx.required::<Vec<usize>>("shape")?.into_iter().map(Dim::from).collect();
    draw(cx, distribution, DType::F32, &shape)
}

fn like_input(cx: &mut Context, distribution: Distribution) -> Result<Value> {
    let like = cx.graph.ty(cx.input(0)?).clone();
    draw(cx, distribution, like.dtype, &like.shape)
}

fn bernoulli(cx: &mut Context) -> Result<Value> {
    let chances = cx.input(0)?;
    let like = cx.graph.ty(chances).clone();
    let (dtype, noise) =
        (cx.attribute_or("dtype", like.dtype)?, noise(cx, Distribution::Uniform, like.dtype, &like.shape)?);
    let g = &mut cx.graph;
    let hits = g.widen(chances).and_then(|chances| g.binary(Binary::Lt, noise, chances))?;
    g.cast(hits, dtype)
}

/// A sample is the number of classes whose cumulative share a uniform number reaches.
fn multinomial(cx: &mut Context) -> Result<Value> {
    let (logits, samples) = (cx.input(0)?, cx.attribute_or("sample_size", 1usize)?);
    let ([batch, classes], dtype) = (cx.graph.axes(logits, "the input")?, cx.attribute_or("dtype", DType::I32)?);
    let noise = noise(cx, Distribution::Uniform, cx.graph.dtype(logits), &[batch, samples.into(), Dim::ONE])?;
    let g = &mut cx.graph;
    let shares = g.widen(logits).and_then(|logits| g.softmax(logits, 1)).and_then(|shares| g.unsqueeze(shares, 1))?;
    let cumulative = g.apply(Op::Scan { kind: Reduction::Sum, axis: 2 }, &[shares])?;
    let total = g.slice(cumulative, 2, classes - 1, 1)?;
    let reached = g.map(&[cumulative, total, noise], |e, args| {
        let is_reached = e.div(args[0], args[1]).and_then(|share| e.le(share, args[2]))?;
        Ok(e.cast(is_reached, dtype))
    })?;
    g.reduce(Reduction::Sum, reached, &[2]).and_then(|counts| g.squeeze(counts, &[2]))
}

fn dropout(cx: &mut Context) -> Result<Vec<Value>> {
    let x = cx.input(0)?;
    let like = cx.graph.ty(x).clone();
    let is_off =
        |cx: &mut Context, training| cx.constant(training).is_some_and(|on| on.scalars().all(|on| on.bits() == 0));
    let Some(training) = cx.optional(2)?.filter(|&training| !is_off(cx, training)) else {
        let mask_type = if cx.opset() < 10 { like.dtype } else { DType::Bool };
        return Ok(vec![x, cx.graph.fill(Scalar::from_i128(mask_type, 1), &like.shape)?]);
    };
    let ratio = cx.optional(1)?.map_or_else(|| Ok(None), |ratio| cx.single(ratio).map(Some))?;
    let (training, noise) = (cx.single(training)?, noise(cx, Distribution::Uniform, like.dtype, &like.shape)?);
    let g = &mut cx.graph;
    let ratio = ratio.map_or_else(|| g.scalar(0.5f32), Ok).and_then(|ratio| g.cast(ratio, g.dtype(noise)))?;
    let ratio = g.map(&[training, ratio], |e, args| e.select(args[0], args[1], 0.0))?;
    let (kept, wide) = (g.binary(Binary::Le, ratio, noise)?, g.widen(x)?);
    let y = g.map(&[wide, ratio, kept], |e, args| {
        let scaled = e.sub(1.0, args[1]).and_then(|share| e.div(args[0], share))?;
        e.select(args[2], scaled, 0.0)
    })?;
    Ok(vec![g.cast(y, like.dtype)?, kept])
}
