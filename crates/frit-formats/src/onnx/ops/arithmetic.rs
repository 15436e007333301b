//! Elementwise arithmetic, comparison and logic.

use frit_ir::{Binary, DType, Dim, ExprBuilder, Reg, Result, Unary, Value, ensure};

use super::Operator;
use super::classical::text::equal_strings;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Abs", |cx| unary(cx, Unary::Abs)),
    Operator::one("Acos", |cx| unary(cx, Unary::Acos)),
    Operator::one("Acosh", |cx| unary(cx, Unary::Acosh)),
    Operator::one("Add", |cx| binary(cx, Binary::Add)),
    Operator::one("And", |cx| binary(cx, Binary::And)),
    Operator::one("Asin", |cx| unary(cx, Unary::Asin)),
    Operator::one("Asinh", |cx| unary(cx, Unary::Asinh)),
    Operator::one("Atan", |cx| unary(cx, Unary::Atan)),
    Operator::one("Atanh", |cx| unary(cx, Unary::Atanh)),
    Operator::one("BitShift", bit_shift),
    Operator::one("BitwiseAnd", |cx| binary(cx, Binary::And)),
    Operator::one("BitwiseNot", |cx| unary(cx, Unary::Not)),
    Operator::one("BitwiseOr", |cx| binary(cx, Binary::Or)),
    Operator::one("BitwiseXor", |cx| binary(cx, Binary::Xor)),
    Operator::one("Ceil", |cx| rounding(cx, Unary::Ceil)),
    Operator::one("Cos", |cx| unary(cx, Unary::Cos)),
    Operator::one("Cosh", |cx| unary(cx, Unary::Cosh)),
    Operator::one("Div", |cx| binary(cx, Binary::Div)),
    Operator::one("Equal", equal),
    Operator::one("Erf", |cx| unary(cx, Unary::Erf)),
    Operator::one("Exp", |cx| unary(cx, Unary::Exp)),
    Operator::one("Expm1", |cx| formula(cx, &[cx.input(0)?], |e, x| exp_minus_one(e, x[0]))),
    Operator::one("Floor", |cx| rounding(cx, Unary::Floor)),
    Operator::one("Greater", |cx| swapped(cx, Binary::Lt)),
    Operator::one("GreaterOrEqual", |cx| swapped(cx, Binary::Le)),
    Operator::one("IsInf", is_inf),
    Operator::one("IsNaN", is_nan),
    Operator::one("Less", |cx| binary(cx, Binary::Lt)),
    Operator::one("LessOrEqual", |cx| binary(cx, Binary::Le)),
    Operator::one("Log", |cx| unary(cx, Unary::Log)),
    Operator::one("Log1p", |cx| formula(cx, &[cx.input(0)?], |e, x| log_one_plus(e, x[0]))),
    Operator::one("Max", |cx| variadic(cx, Binary::Max)),
    Operator::one("Mean", mean),
    Operator::one("Min", |cx| variadic(cx, Binary::Min)),
    Operator::one("Mod", |cx| binary(cx, if cx.attribute_or("fmod", false)? { Binary::Rem } else { Binary::Mod })),
    Operator::one("Mul", |cx| binary(cx, Binary::Mul)),
    Operator::one("Neg", |cx| unary(cx, Unary::Neg)),
    Operator::one("Not", |cx| unary(cx, Unary::Not)),
    Operator::one("Or", |cx| binary(cx, Binary::Or)),
    Operator::one("Pow", pow),
    Operator::one("Reciprocal", |cx| cx.graph.map(&[cx.input(0)?], |e, x| e.div(1.0, x[0]))),
    Operator::one("Round", |cx| rounding(cx, Unary::Round)),
    Operator::one("Sign", |cx| unary(cx, Unary::Sign)),
    Operator::one("Sin", |cx| unary(cx, Unary::Sin)),
    Operator::one("Sinh", |cx| unary(cx, Unary::Sinh)),
    Operator::one("Sqrt", |cx| unary(cx, Unary::Sqrt)),
    Operator::one("Sub", |cx| binary(cx, Binary::Sub)),
    Operator::one("Sum", |cx| variadic(cx, Binary::Add)),
    Operator::one("Tan", |cx| unary(cx, Unary::Tan)),
    Operator::one("Tanh", |cx| unary(cx, Unary::Tanh)),
    Operator::one("Where", |cx| cx.graph.select(cx.input(0)?, cx.input(1)?, cx.input(2)?)),
    Operator::one("Xor", |cx| binary(cx, Binary::Xor)),
];

/// The type to compute in: `f32` for narrower floats, and otherwise the type itself.
pub(super) fn working_type(dtype: DType) -> DType {
    if dtype.is_float() && dtype.bits() < 32 { DType::F32 } else { dtype }
}

/// A function of several steps. It is computed in the [working type](working_type), and rounded once.
pub(super) fn formula(
    cx: &mut Context,
    operands: &[Value],
    body: impl FnOnce(&mut ExprBuilder, &[Reg]) -> Result<Reg>,
) -> Result<Value> {
    cx.graph.map(operands, |e, args| {
        let wide: Vec<_> = args.iter().map(|&arg| e.cast(arg, working_type(e.dtype(arg)))).collect();
        let result = body(e, &wide)?;
        Ok(e.cast(result, e.dtype(args[0])))
    })
}

pub(super) fn unary(cx: &mut Context, function: Unary) -> Result<Value> {
    cx.graph.unary(function, cx.input(0)?)
}

fn rounding(cx: &mut Context, function: Unary) -> Result<Value> {
    let x = cx.input(0)?;
    if cx.graph.dtype(x).is_integer() { Ok(x) } else { cx.graph.unary(function, x) }
}

/// The two inputs. Before opset 7, an attribute could line the second up with any axis of the first.
fn operands(cx: &mut Context) -> Result<(Value, Value)> {
    let (a, b) = (cx.input(0)?, cx.input(1)?);
    if cx.opset() >= 7 || cx.attribute::<i64>("axis")?.is_none() {
        return Ok((a, b));
    }
    let rank = cx.graph.rank(a);
    let mut shape = cx.graph.shape(b).to_vec();
    let length = rank - cx.axis(0, rank)?;
    ensure!(shape.len() <= length, Invalid, "the second input does not fit the first from that axis on");
    shape.resize(length, Dim::ONE);
    Ok((a, cx.graph.reshape(b, &shape)?))
}

fn binary(cx: &mut Context, function: Binary) -> Result<Value> {
    let (a, b) = operands(cx)?;
    cx.graph.binary(function, a, b)
}

fn equal(cx: &mut Context) -> Result<Value> {
    if cx.graph.dtype(cx.input(0)?) == DType::String { equal_strings(cx) } else { binary(cx, Binary::Eq) }
}

fn swapped(cx: &mut Context, function: Binary) -> Result<Value> {
    let (a, b) = operands(cx)?;
    cx.graph.binary(function, b, a)
}

fn variadic(cx: &mut Context, function: Binary) -> Result<Value> {
    let inputs = cx.inputs()?;
    inputs[1..].iter().try_fold(inputs[0], |so_far, &next| cx.graph.binary(function, so_far, next))
}

fn mean(cx: &mut Context) -> Result<Value> {
    let inputs = cx.inputs()?;
    let dtype = cx.graph.dtype(inputs[0]);
    let mut sum = cx.graph.cast(inputs[0], working_type(dtype))?;
    for &next in &inputs[1..] {
        let next = cx.graph.cast(next, working_type(cx.graph.dtype(next)))?;
        sum = cx.graph.binary(Binary::Add, sum, next)?;
    }
    cx.graph.map(&[sum], |e, x| e.div(x[0], inputs.len() as f64).map(|mean| e.cast(mean, dtype)))
}

fn bit_shift(cx: &mut Context) -> Result<Value> {
    cx.required::<&str>("direction")?;
    binary(cx, cx.choice("direction", &[("LEFT", Binary::Shl), ("RIGHT", Binary::Shr)])?)
}

/// The exponent may be of any type, and the result has the base's.
fn pow(cx: &mut Context) -> Result<Value> {
    let (base, exponent) = operands(cx)?;
    let (dtype, other) = (cx.graph.dtype(base), cx.graph.dtype(exponent));
    let common = match dtype {
        _ if dtype == other => dtype,
        _ if other == DType::F64 || dtype.is_integer() && other.is_float() => DType::F64,
        _ => working_type(dtype),
    };
    let base = cx.graph.cast(base, common)?;
    let exponent = cx.graph.cast(exponent, common)?;
    let exponent = cx.folded(exponent)?;
    let power = cx.graph.binary(Binary::Pow, base, exponent)?;
    cx.graph.cast(power, dtype)
}

/// Floats of 8 bits have no arithmetic of their own.
fn comparable(e: &mut ExprBuilder, x: Reg) -> Reg {
    if e.dtype(x).has_arithmetic() { x } else { e.cast(x, DType::F32) }
}

fn is_nan(cx: &mut Context) -> Result<Value> {
    cx.graph.map(&[cx.input(0)?], |e, args| {
        let x = comparable(e, args[0]);
        e.unary(Unary::IsNan, x)
    })
}

fn is_inf(cx: &mut Context) -> Result<Value> {
    let signs = (cx.attribute_or("detect_negative", true)?, cx.attribute_or("detect_positive", true)?);
    cx.graph.map(&[cx.input(0)?], |e, args| {
        let x = comparable(e, args[0]);
        match signs {
            (true, true) => e.unary(Unary::Abs, x).and_then(|magnitude| e.eq(magnitude, f64::INFINITY)),
            (true, false) => e.eq(x, f64::NEG_INFINITY),
            (false, true) => e.eq(x, f64::INFINITY),
            (false, false) => Ok(e.constant(false)),
        }
    })
}

/// `exp(x) - 1`. Near zero it goes through `tanh`, which does not cancel there.
fn exp_minus_one(e: &mut ExprBuilder, x: Reg) -> Result<Reg> {
    let exp = e.unary(Unary::Exp, x)?;
    let far = e.sub(exp, 1.0)?;
    let half = e.mul(x, 0.5)?;
    let tanh = e.unary(Unary::Tanh, half)?;
    let (twice, rest) = (e.add(tanh, tanh)?, e.sub(1.0, tanh)?);
    let near = e.div(twice, rest)?;
    let magnitude = e.unary(Unary::Abs, x)?;
    let (is_tiny, is_near) = (e.lt(magnitude, 1e-20)?, e.lt(magnitude, 0.5)?);
    let result = e.select(is_near, near, far)?;
    e.select(is_tiny, x, result)
}

/// `log(1 + x)`, corrected by the ratio of `x` to what is left of it in the rounded sum.
fn log_one_plus(e: &mut ExprBuilder, x: Reg) -> Result<Reg> {
    let sum = e.add(x, 1.0)?;
    let (log, kept) = (e.unary(Unary::Log, sum)?, e.sub(sum, 1.0)?);
    let ratio = e.div(x, kept)?;
    let corrected = e.mul(log, ratio)?;
    let (is_exact, is_lost) = (e.eq(kept, x)?, e.eq(kept, 0.0)?);
    let result = e.select(is_exact, log, corrected)?;
    e.select(is_lost, x, result)
}
