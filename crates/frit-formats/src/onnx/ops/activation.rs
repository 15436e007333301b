//! Activation functions.

use frit_ir::{Binary, DType, ExprBuilder, Op, Reg, Result, Scalar, Unary, Value};

use super::Operator;
use super::arithmetic::{formula, unary};
use super::shape::flatten_at;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Celu", celu),
    Operator::one("Clip", clip),
    Operator::one("Elu", |cx| exponential_unit(cx, cx.attribute_or("alpha", 1.0)?, 1.0)),
    Operator::one("GeGLU", geglu),
    Operator::one("Gelu", |cx| unary(cx, gelu(cx)?)),
    Operator::one("HardSigmoid", hard_sigmoid),
    Operator::one("HardSwish", hard_swish),
    Operator::one("Hardmax", |cx| along_axis(cx, hardmax)),
    Operator::one("LeakyRelu", leaky_relu),
    Operator::one("LogSoftmax", |cx| {
        along_axis(cx, |cx, x, axis| cx.graph.apply(Op::Softmax { axis, log: true }, &[x]))
    }),
    Operator::one("Mish", mish),
    Operator::one("PRelu", prelu),
    Operator::one("Relu", |cx| cx.graph.map(&[cx.input(0)?], |e, x| e.max(x[0], 0.0))),
    Operator::one("Selu", selu),
    Operator::one("Shrink", shrink),
    Operator::one("Sigmoid", |cx| unary(cx, Unary::Sigmoid)),
    Operator::one("Softmax", |cx| along_axis(cx, |cx, x, axis| cx.graph.softmax(x, axis))),
    Operator::one("Softplus", |cx| unary(cx, Unary::Softplus)),
    Operator::one("Softsign", softsign),
    Operator::one("SwiGLU", swiglu),
    Operator::one("Swish", swish),
    Operator::one("ThresholdedRelu", thresholded_relu),
];

fn of_input(cx: &mut Context, body: impl FnOnce(&mut ExprBuilder, Reg) -> Result<Reg>) -> Result<Value> {
    formula(cx, &[cx.input(0)?], |e, args| body(e, args[0]))
}

fn scaled(e: &mut ExprBuilder, x: Reg, factor: f64) -> Result<Reg> {
    if factor == 1.0 { Ok(x) } else { e.mul(x, factor) }
}

/// `below` where `x` is negative, and `x` elsewhere.
fn if_negative(e: &mut ExprBuilder, x: Reg, below: Reg) -> Result<Reg> {
    let is_negative = e.lt(x, 0.0)?;
    e.select(is_negative, below, x)
}

fn exponential_unit(cx: &mut Context, alpha: f64, gamma: f64) -> Result<Value> {
    of_input(cx, |e, x| {
        let exp = e.unary(Unary::Exp, x)?;
        let shifted = e.sub(exp, 1.0)?;
        let below = scaled(e, shifted, alpha)?;
        let unit = if_negative(e, x, below)?;
        scaled(e, unit, gamma)
    })
}

fn selu(cx: &mut Context) -> Result<Value> {
    exponential_unit(
        cx,
        cx.attribute_or("alpha", 1.673_263_192_176_819)?,
        cx.attribute_or("gamma", 1.050_701_022_148_132)?,
    )
}

fn celu(cx: &mut Context) -> Result<Value> {
    let alpha: f64 = cx.attribute_or("alpha", 1.0)?;
    of_input(cx, |e, x| {
        let ratio = e.div(x, alpha)?;
        let exp = e.unary(Unary::Exp, ratio)?;
        let shifted = e.sub(exp, 1.0)?;
        let below = scaled(e, shifted, alpha)?;
        if_negative(e, x, below)
    })
}

fn clip(cx: &mut Context) -> Result<Value> {
    let mut x = cx.input(0)?;
    for (index, name, function) in [(1, "min", Binary::Max), (2, "max", Binary::Min)] {
        let bound = match cx.attribute::<f64>(name)? {
            Some(number) => Some(cx.graph.scalar(Scalar::from_f64(cx.graph.dtype(x), number))?),
            None => cx.optional(index)?,
        };
        if let Some(bound) = bound {
            let bound = cx.single(bound)?;
            x = cx.graph.binary(function, x, bound)?;
        }
    }
    Ok(x)
}

fn gelu(cx: &Context) -> Result<Unary> {
    cx.choice("approximate", &[("none", Unary::Gelu), ("tanh", Unary::GeluTanh)])
}

fn geglu(cx: &mut Context) -> Result<Value> {
    let function = gelu(cx)?;
    formula(cx, &[cx.input(0)?, cx.input(1)?], |e, args| {
        e.unary(function, args[0]).and_then(|gate| e.mul(gate, args[1]))
    })
}

/// `alpha * x + beta`, held between 0 and 1.
fn ramp(e: &mut ExprBuilder, x: Reg, alpha: f64, beta: f64) -> Result<Reg> {
    let product = e.mul(x, alpha)?;
    let line = e.add(product, beta)?;
    let above = e.max(line, 0.0)?;
    e.min(above, 1.0)
}

fn hard_sigmoid(cx: &mut Context) -> Result<Value> {
    let (alpha, beta) = (cx.attribute_or("alpha", 0.2)?, cx.attribute_or("beta", 0.5)?);
    of_input(cx, |e, x| ramp(e, x, alpha, beta))
}

fn hard_swish(cx: &mut Context) -> Result<Value> {
    of_input(cx, |e, x| ramp(e, x, 1.0 / 6.0, 0.5).and_then(|gate| e.mul(x, gate)))
}

fn leaky_relu(cx: &mut Context) -> Result<Value> {
    let alpha: f64 = cx.attribute_or("alpha", 0.01)?;
    of_input(cx, |e, x| e.mul(x, alpha).and_then(|below| if_negative(e, x, below)))
}

fn prelu(cx: &mut Context) -> Result<Value> {
    let (x, mut slope) = (cx.input(0)?, cx.input(1)?);
    // Before opset 7, a vector holds one slope for each channel.
    while cx.opset() < 7 && cx.graph.rank(cx.input(1)?) == 1 && cx.graph.rank(slope) + 1 < cx.graph.rank(x) {
        slope = cx.graph.unsqueeze(slope, 1)?;
    }
    cx.graph.map(&[x, slope], |e, args| e.mul(args[0], args[1]).and_then(|below| if_negative(e, args[0], below)))
}

fn mish(cx: &mut Context) -> Result<Value> {
    of_input(cx, |e, x| {
        let softplus = e.unary(Unary::Softplus, x)?;
        let gate = e.unary(Unary::Tanh, softplus)?;
        e.mul(x, gate)
    })
}

fn shrink(cx: &mut Context) -> Result<Value> {
    let (bias, threshold): (f64, f64) = (cx.attribute_or("bias", 0.0)?, cx.attribute_or("lambd", 0.5)?);
    of_input(cx, |e, x| {
        let x = if e.dtype(x).is_integer() { e.cast(x, DType::F64) } else { x };
        let (is_below, raised) = (e.lt(x, -threshold)?, e.add(x, bias)?);
        let (is_above, lowered) = (e.lt(threshold, x)?, e.sub(x, bias)?);
        let otherwise = e.select(is_above, lowered, 0.0)?;
        e.select(is_below, raised, otherwise)
    })
}

fn softsign(cx: &mut Context) -> Result<Value> {
    of_input(cx, |e, x| {
        let magnitude = e.unary(Unary::Abs, x)?;
        let divisor = e.add(magnitude, 1.0)?;
        e.div(x, divisor)
    })
}

fn self_gated(e: &mut ExprBuilder, x: Reg, alpha: f64) -> Result<Reg> {
    if alpha == 1.0 {
        return e.unary(Unary::Silu, x);
    }
    let product = e.mul(x, alpha)?;
    let gate = e.unary(Unary::Sigmoid, product)?;
    e.mul(x, gate)
}

fn swish(cx: &mut Context) -> Result<Value> {
    let alpha = cx.attribute_or("alpha", 1.0)?;
    of_input(cx, |e, x| self_gated(e, x, alpha))
}

fn swiglu(cx: &mut Context) -> Result<Value> {
    let alpha = cx.attribute_or("alpha", 1.0)?;
    formula(cx, &[cx.input(0)?, cx.input(1)?], |e, args| {
        self_gated(e, args[0], alpha).and_then(|gate| e.mul(gate, args[1]))
    })
}

fn thresholded_relu(cx: &mut Context) -> Result<Value> {
    let alpha: f64 = cx.attribute_or("alpha", 1.0)?;
    of_input(cx, |e, x| e.lt(alpha, x).and_then(|is_above| e.select(is_above, x, 0.0)))
}

/// Applies a function along `axis`, which before opset 13 stands for all the axes from there on.
fn along_axis(cx: &mut Context, function: fn(&mut Context, Value, usize) -> Result<Value>) -> Result<Value> {
    let x = cx.input(0)?;
    let shape = cx.graph.shape(x).to_vec();
    let axis = cx.axis(if cx.opset() < 13 && shape.len() > 1 { 1 } else { -1 }, shape.len())?;
    if cx.opset() >= 13 || shape[axis + 1..].iter().all(|length| *length == 1) {
        return function(cx, x, axis);
    }
    let rows = flatten_at(cx, x, axis)?;
    let result = function(cx, rows, 1)?;
    cx.graph.reshape(result, &shape)
}

fn hardmax(cx: &mut Context, x: Value, axis: usize) -> Result<Value> {
    let ty = cx.graph.ty(x).clone();
    let best = cx.graph.apply(Op::ArgReduce { axis, largest: true, last: false }, &[x])?;
    let positions = cx.graph.iota(&ty.shape[axis], axis, ty.rank())?;
    cx.graph.map(&[positions, best], |e, args| e.eq(args[0], args[1]).map(|is_best| e.cast(is_best, ty.dtype)))
}
