//! Small fusions, which are taken apart so that the compiler can make its own.

use frit_ir::{Binary, Graph, Op, Result, Unary, Value, ensure};

use super::{WINDOW, accept, one};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::image::conv::{convolve, filter_window, groups};
use crate::onnx::ops::recurrent::activation::Activation;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("BiasAdd", bias_add),
    one("BiasGelu", |cx| biased(cx, Unary::Gelu)),
    one("BiasSplitGelu", bias_split_gelu),
    one("FastGelu", |cx| biased(cx, Unary::GeluTanh)),
    one("FusedConv", fused_conv),
    one("FusedGemm", fused_gemm),
    one("FusedMatMul", fused_matmul),
    one("Gelu", |cx| biased(cx, Unary::Gelu)),
    one("NhwcConv", nhwc_conv),
    one("QuickGelu", quick_gelu),
    one("TransposeMatMul", fused_matmul),
];

/// The first input plus the second, if there is one.
fn with_bias(cx: &mut Context) -> Result<Value> {
    let (x, bias) = (cx.input(0)?, cx.optional(1)?);
    cx.graph.plus_bias(x, bias)
}

fn biased(cx: &mut Context, function: Unary) -> Result<Value> {
    accept(cx, 2, &[])?;
    with_bias(cx).and_then(|x| cx.graph.unary(function, x))
}

fn bias_add(cx: &mut Context) -> Result<Value> {
    accept(cx, 3, &[])?;
    let (x, skip) = (with_bias(cx)?, cx.input(2)?);
    cx.graph.binary(Binary::Add, x, skip)
}

fn bias_split_gelu(cx: &mut Context) -> Result<Value> {
    accept(cx, 2, &[])?;
    let (x, g) = (with_bias(cx)?, &mut cx.graph);
    let (half, last) = (g.quotient(&g.width(x)?, 2, "the last axis")?, g.rank(x) - 1);
    let halves = [g.slice(x, last, 0, &half)?, g.slice(x, last, &half, &half)?];
    g.map(&halves, |e, args| e.unary(Unary::Gelu, args[1]).and_then(|gate| e.mul(args[0], gate)))
}

fn quick_gelu(cx: &mut Context) -> Result<Value> {
    accept(cx, 1, &["alpha"])?;
    let (x, alpha) = (cx.input(0)?, cx.attribute_or("alpha", 1.702f64)?);
    cx.graph.map(&[x], |e, args| match alpha {
        1.0 => e.unary(Unary::Silu, args[0]),
        _ => e.mul(args[0], alpha).and_then(|x| e.unary(Unary::Sigmoid, x)).and_then(|gate| e.mul(args[0], gate)),
    })
}

/// `x` times an attribute whose default is 1.
pub(super) fn scaled(cx: &mut Context, x: Value, name: &str) -> Result<Value> {
    match cx.attribute_or(name, 1.0f64)? {
        1.0 => Ok(x),
        factor => cx.graph.with_number(Binary::Mul, x, factor),
    }
}

/// The operand at this input, transposed as the attributes that end in `side` say.
pub(super) fn operand(cx: &mut Context, index: usize, side: char) -> Result<Value> {
    let mut x = cx.input(index)?;
    let rank = cx.graph.rank(x);
    if cx.attribute_or(&format!("transBatch{side}"), false)? {
        ensure!(rank >= 3, Invalid, "operand {side} has no batch axes to transpose");
        x = cx.graph.move_axis(x, 0, rank - 2)?;
    }
    if cx.attribute_or(&format!("trans{side}"), false)? && rank > 1 { cx.graph.flip_matrices(x) } else { Ok(x) }
}

fn product(cx: &mut Context) -> Result<Value> {
    let (a, b) = (operand(cx, 0, 'A')?, operand(cx, 1, 'B')?);
    cx.graph.matmul(a, b).and_then(|y| scaled(cx, y, "alpha"))
}

fn fused_matmul(cx: &mut Context) -> Result<Value> {
    accept(cx, 2, &["alpha", "transA", "transB", "transBatchA", "transBatchB"])?;
    product(cx)
}

fn activate(graph: &mut Graph, x: Value, name: Option<&str>, mut alphas: &[f32], mut betas: &[f32]) -> Result<Value> {
    let Some(name) = name else { return Ok(x) };
    let activation = Activation::named(name, &mut alphas, &mut betas)?;
    graph.map(&[x], |e, args| activation.apply(e, args[0]))
}

fn fused_gemm(cx: &mut Context) -> Result<Value> {
    accept(
        cx,
        3,
        &["activation", "activation_alpha", "activation_beta", "activation_gamma", "alpha", "beta", "transA", "transB"],
    )?;
    // As in Gemm, a `beta` of 0 leaves the addend out, with any NaN in it.
    let (y, is_added) = (product(cx)?, cx.attribute_or("beta", 1.0f64)? != 0.0);
    let addend = cx.optional(2)?.filter(|_| is_added).map(|addend| scaled(cx, addend, "beta")).transpose()?;
    // Only Selu has a gamma, and it has no beta.
    let beta = cx.attribute("activation_beta")?.or(cx.attribute("activation_gamma")?);
    let (name, alpha) = (cx.attribute("activation")?, cx.attribute("activation_alpha")?);
    cx.graph
        .plus(y, addend)
        .and_then(|y| activate(&mut cx.graph, y, name, Option::as_slice(&alpha), Option::as_slice(&beta)))
}

fn fused_conv(cx: &mut Context) -> Result<Value> {
    accept(cx, 4, &[&WINDOW[..], &["activation", "activation_params", "group"]].concat())?;
    let (name, parameters) = (cx.attribute("activation")?, cx.attribute_or::<&[f32]>("activation_params", &[])?);
    let (y, residual, g) = (convolve(cx)?, cx.optional(3)?, &mut cx.graph);
    let y = g.channels_first(y).and_then(|y| g.plus(y, residual))?;
    activate(g, y, name, parameters, parameters.get(1..).unwrap_or_default())
}

fn nhwc_conv(cx: &mut Context) -> Result<Value> {
    accept(cx, 3, &[&WINDOW[..], &["group"]].concat())?;
    let (x, w, bias) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?);
    let op = Op::Conv { window: filter_window(cx, x, w)?.window, groups: groups(cx)? };
    cx.graph.apply(op, &[x, w]).and_then(|y| cx.graph.plus_bias(y, bias))
}
