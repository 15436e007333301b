//! The meaning of each scalar function. Floats are computed in `f64`, and rounded once.

use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::wide::Wide;
use crate::{Binary, DType, Reduction, Result, Scalar, Unary, bail, ensure};

/// `function(x)`, or an error if it does not take the type.
pub fn unary(function: Unary, x: Scalar) -> Result<Scalar> {
    function.result(x.dtype())?;
    Ok(typed_unary(function, x))
}

/// `function(a, b)`, or an error if it does not take the types, or divides an integer by zero.
pub fn binary(function: Binary, a: Scalar, b: Scalar) -> Result<Scalar> {
    function.result(a.dtype(), b.dtype())?;
    typed_binary(function, a, b)
}

/// [`unary`] for an operand whose type is known to fit.
pub(super) fn typed_unary(function: Unary, x: Scalar) -> Scalar {
    let dtype = x.dtype();
    match function {
        Unary::Not => Scalar::from_bits(dtype, !x.bits()),
        Unary::IsNan => x.to_f64().is_nan().into(),
        Unary::Neg if dtype.is_integer() => Scalar::from_i128(dtype, -x.to_i128()),
        Unary::Abs if dtype.is_integer() => Scalar::from_i128(dtype, x.to_i128().abs()),
        Unary::Sign if dtype.is_integer() => Scalar::from_i128(dtype, x.to_i128().signum()),
        _ => Scalar::from_f64(dtype, float_unary(function, x.to_f64())),
    }
}

// `libm` gives the same bits on every platform, so folded constants do too.
fn float_unary(function: Unary, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + libm::exp(-x));
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Exp => libm::exp(x),
        Unary::Log => libm::log(x),
        Unary::Sin => libm::sin(x),
        Unary::Cos => libm::cos(x),
        Unary::Tan => libm::tan(x),
        Unary::Asin => libm::asin(x),
        Unary::Acos => libm::acos(x),
        Unary::Atan => libm::atan(x),
        Unary::Sinh => libm::sinh(x),
        Unary::Cosh => libm::cosh(x),
        Unary::Tanh => libm::tanh(x),
        Unary::Asinh => libm::asinh(x),
        // `libm` gives a number for some that are far below zero.
        Unary::Acosh if x < 1.0 => f64::NAN,
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Erf => libm::erf(x),
        Unary::Sigmoid => sigmoid(x),
        Unary::Softplus => x.max(0.0) + libm::log1p(libm::exp(-x.abs())),
        Unary::Silu => x * sigmoid(x),
        // These two forms don't cancel where `x` is far below zero.
        Unary::Gelu => x * (0.5 * libm::erfc(-x * FRAC_1_SQRT_2)),
        Unary::GeluTanh => x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)),
        Unary::Not => f64::from(x == 0.0),
        Unary::IsNan => f64::from(x.is_nan()),
    }
}

/// [`binary`] for operands whose types are known to fit.
pub(super) fn typed_binary(function: Binary, a: Scalar, b: Scalar) -> Result<Scalar> {
    let dtype = a.dtype();
    let order =
        || if dtype.is_float() { a.to_f64().partial_cmp(&b.to_f64()) } else { Some(a.to_i128().cmp(&b.to_i128())) };
    Ok(match function {
        Binary::Eq => order().is_some_and(Ordering::is_eq).into(),
        Binary::Lt => order().is_some_and(Ordering::is_lt).into(),
        Binary::Le => order().is_some_and(Ordering::is_le).into(),
        _ if dtype.is_float() => Scalar::from_f64(dtype, float_binary(function, a.to_f64(), b.to_f64())?),
        _ => Scalar::from_i128(dtype, integer_binary(function, dtype, a.to_i128(), b.to_i128())?),
    })
}

fn float_binary(function: Binary, a: f64, b: f64) -> Result<f64> {
    Ok(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Mod => match a % b {
            0.0 => 0f64.copysign(b),
            rest if (rest < 0.0) != (b < 0.0) => rest + b,
            rest => rest,
        },
        Binary::Pow => libm::pow(a, b),
        Binary::Min => a.combine(Reduction::Min, b),
        Binary::Max => a.combine(Reduction::Max, b),
        _ => bail!(Invalid, "{} does not take floats", function.name()),
    })
}

/// A value that is the exact result modulo 2^64.
fn integer_binary(function: Binary, dtype: DType, a: i128, b: i128) -> Result<i128> {
    if matches!(function, Binary::Div | Binary::Rem | Binary::Mod) {
        ensure!(b != 0, Input, "integer division by zero");
    }
    let shift = || if (0..dtype.bits().into()).contains(&b) { b as u32 } else { 64 };
    Ok(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Mod => (a % b + b) % b,
        Binary::Pow => integer_power(a, b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Shl => a << shift(),
        Binary::Shr => a >> shift(),
        Binary::Eq => (a == b).into(),
        Binary::Lt => (a < b).into(),
        Binary::Le => (a <= b).into(),
    })
}

fn integer_power(mut base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut power, mut exponent) = (1i128, exponent.unsigned_abs());
    while exponent > 0 {
        if exponent % 2 == 1 {
            power = power.wrapping_mul(base);
        }
        (base, exponent) = (base.wrapping_mul(base), exponent / 2);
    }
    power
}
