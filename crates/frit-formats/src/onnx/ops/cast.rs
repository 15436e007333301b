//! Conversions between element types.

use frit_ir::{Binary, DType, ExprBuilder, Reg, Result, Scalar, Unary, Value, ensure};

use super::Operator;
use super::classical::text::cast_strings;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("BitCast", bit_cast),
    Operator::one("Cast", |cx| cast(cx, cx.required("to")?)).note("Not to or from 6-bit floats"),
    Operator::one("CastLike", |cx| cast(cx, cx.graph.dtype(cx.input(1)?))),
];

fn bit_cast(cx: &mut Context) -> Result<Value> {
    let (x, to): (_, DType) = (cx.input(0)?, cx.required("to")?);
    ensure!(to != DType::String && cx.graph.dtype(x) != DType::String, Invalid, "strings have no bits to cast");
    // A `bool` takes a byte in ONNX, and a bit here.
    let stored = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    cx.graph.map(&[x], |e, args| {
        let bits = e.cast(args[0], stored(e.dtype(args[0])));
        let bits = e.bitcast(bits, stored(to))?;
        Ok(e.cast(bits, to))
    })
}

#[derive(Clone, Copy)]
enum Rounding {
    Up,
    Down,
    Nearest,
}

fn cast(cx: &mut Context, to: DType) -> Result<Value> {
    let (x, saturate) = (cx.input(0)?, cx.attribute_or("saturate", true)?);
    let rounding =
        cx.choice("round_mode", &[("up", Rounding::Up), ("down", Rounding::Down), ("nearest", Rounding::Nearest)])?;
    if cx.graph.dtype(x) == to {
        return Ok(x);
    }
    if to == DType::String || cx.graph.dtype(x) == DType::String {
        return cast_strings(cx, x, to);
    }
    cx.graph.map(&[x], |e, args| match to {
        DType::F8E8M0 => to_power_of_two(e, args[0], rounding, saturate),
        // ONNX leaves a float that is out of range open, and its reference gives zero.
        _ if to.is_integer() && to.bits() < 8 && e.dtype(args[0]).is_float() => {
            let whole = e.cast(args[0], DType::I32);
            let narrow = e.cast(whole, to);
            let kept = e.cast(narrow, DType::I32);
            let fits = e.eq(kept, whole)?;
            e.select(fits, whole, 0.0).map(|whole| e.cast(whole, to))
        }
        _ if saturate => saturating_cast(e, args[0], to),
        _ => Ok(e.cast(args[0], to)),
    })
}

/// Casts `x`. Where `to` is an 8-bit float, what is too large for it becomes its largest finite value.
pub(super) fn saturating_cast(e: &mut ExprBuilder, x: Reg, to: DType) -> Result<Reg> {
    let Some(largest) = to.largest_finite().filter(|_| to.bits() == 8) else { return Ok(e.cast(x, to)) };
    let wide = if e.dtype(x) == DType::F64 { x } else { e.cast(x, DType::F32) };
    let below = e.min(wide, largest)?;
    let within = e.max(below, -largest)?;
    Ok(e.cast(within, to))
}

/// Rounds the magnitude of `x` to a power of two, by the exponent in its bits.
fn to_power_of_two(e: &mut ExprBuilder, x: Reg, rounding: Rounding, saturate: bool) -> Result<Reg> {
    const NAN: f64 = 255.0;
    let wide = e.cast(x, DType::F64);
    let magnitude = e.unary(Unary::Abs, wide)?;
    let bits = e.bitcast(magnitude, DType::I64)?;
    let carry = e.constant(Scalar::from(match rounding {
        Rounding::Up => (1i64 << 52) - 1,
        Rounding::Down => 0,
        Rounding::Nearest => 1 << 51,
    }));
    let rounded = e.add(bits, carry)?;
    let exponent = e.binary(Binary::Shr, rounded, 52.0)?;
    let code = e.sub(exponent, 1023.0 - 127.0)?;
    let above = e.max(code, 0.0)?;
    let clamped = e.min(above, NAN - 1.0)?;
    let is_valid = if saturate { e.eq(wide, wide)? } else { e.eq(code, clamped)? };
    let code = e.select(is_valid, clamped, NAN)?;
    let byte = e.cast(code, DType::U8);
    e.bitcast(byte, DType::F8E8M0)
}
