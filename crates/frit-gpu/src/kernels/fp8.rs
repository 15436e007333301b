//! Conversions to and from E4M3 and E5M2, the two 8-bit floats that tensor cores multiply. Kernels hold those as `u8`s.

use frit_ir::{Binary, DType, Expr, Instr, Reg, Scalar, Unary, error};

use super::context::Context;
use super::operand::held_as;
use crate::lang::{ORDINARY_SCALES, Value, with_number};

#[derive(Clone, Copy)]
struct Format {
    dtype: DType,
    mantissa_bits: u32,
    bias: u32,
    /// The bits of the largest finite value. What follows them is infinity, or else NaN.
    largest: u32,
}

impl Format {
    fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F8E4M3Fn => Some(Self { dtype, mantissa_bits: 3, bias: 7, largest: 0x7e }),
            DType::F8E5M2 => Some(Self { dtype, mantissa_bits: 2, bias: 15, largest: 0x7b }),
            _ => None,
        }
    }

    /// Either format is an `f16` with fewer bits, once its exponent is moved into place.
    fn decode(self, code: Value<'_>) -> Value<'_> {
        let code = code.cast(DType::U32);
        let half = (code & 0x80) << 8 | (code & 0x7f) << (10 - self.mantissa_bits);
        let x = half.cast(DType::U16).bitcast(DType::F16).cast(DType::F32);
        match self.dtype {
            DType::F8E5M2 => x,
            _ => (code & 0x7f).gt(self.largest).select(x.like(f64::NAN), x * f64::from(1 << (15 - self.bias))),
        }
    }

    /// Rounds an `f32` to nearest, with ties to even.
    fn encode(self, x: Value<'_>) -> Value<'_> {
        let (bits, dropped) = (x.bitcast(DType::U32), 23 - self.mantissa_bits);
        let (size, least_normal) = (bits & 0x7fff_ffff, (128 - self.bias) << 23);
        let normal =
            (size - ((127 - self.bias) << 23) + ((1u32 << (dropped - 1)) - 1) + (size >> dropped & 1)) >> dropped;
        // In a sum with this power of two, the last bit is that of a subnormal.
        let pivot = least_normal + (dropped << 23);
        let small = size.min(least_normal).bitcast(DType::F32);
        let subnormal = (small + f64::from(f32::from_bits(pivot))).bitcast(DType::U32) - pivot;
        let magnitude = size.lt(least_normal).select(subnormal, normal.min(self.largest + 1));
        (bits >> 24 & 0x80 | x.is_nan().select(bits.like(0x7f), magnitude)).cast(DType::U8)
    }

    /// Whether a cast's operand has been kept within the finite values. If so, gives what it was before.
    fn unbounded(self, expr: &Expr, bounded: Reg) -> Option<Reg> {
        let largest = Scalar::from_bits(self.dtype, self.largest.into()).to_f64();
        let (below, _) = with_number(expr, bounded, Binary::Max, |bound| bound == -largest)?;
        with_number(expr, below, Binary::Min, |bound| bound == largest).map(|(x, _)| x)
    }
}

/// An element of `dtype` as it is held, cast to a type that has arithmetic.
pub fn cast<'k>(cx: &Context<'k>, held: Value<'k>, dtype: DType, to: DType) -> Value<'k> {
    let is_native = cx.lowering.capabilities.has_warpgroups();
    let widened = |format: Format| if is_native { cx.k.widen_fp8(held, dtype) } else { format.decode(held) };
    Format::of(dtype).map_or(held, widened).cast(to)
}

/// The value of an instruction that reads or gives a float of a byte or less.
pub fn instruction<'k>(
    cx: &Context<'k>,
    expr: &Expr,
    (instr, dtype): (Instr, DType),
    values: &[Value<'k>],
) -> Option<Value<'k>> {
    let type_of = |reg: Reg| expr.instrs()[reg.index()].1;
    let narrow = instr.operands().map(type_of).chain([dtype]).find(|&dtype| held_as(dtype) != dtype)?;
    let is_known = |dtype| held_as(dtype) == dtype || Format::of(dtype).is_some();
    match instr {
        Instr::Arg(_) | Instr::Select(..) => None,
        Instr::Const(number) => Some(cx.k.constant(number.bits() as u8)),
        Instr::Bitcast(x) if dtype.bits() == 8 => Some(values[x.index()].bitcast(held_as(dtype))),
        // An `f64` would be rounded twice.
        Instr::Cast(x) if is_known(dtype) && is_known(type_of(x)) && type_of(x) != DType::F64 => {
            let Some(format) = Format::of(dtype) else { return Some(cast(cx, values[x.index()], type_of(x), dtype)) };
            let is_native = cx.lowering.capabilities.has_warpgroups() && type_of(x) == DType::F32;
            Some(match format.unbounded(expr, x).filter(|_| is_native) {
                Some(steps) => cx.k.saturate_to_fp8(quotient(expr, steps, values), dtype),
                None => format.encode(cast(cx, values[x.index()], type_of(x), DType::F32)),
            })
        }
        _ => {
            cx.k.fail(error!(Unsupported, "kernels do not compute with {narrow}"));
            Some(cx.k.index(0).cast(held_as(dtype)))
        }
    }
}

/// The value of `steps`. Where that divides by a scale, it does so without the branch that a division has.
fn quotient<'k>(expr: &Expr, steps: Reg, values: &[Value<'k>]) -> Value<'k> {
    if let Some((x, zero)) = with_number(expr, steps, Binary::Add, |zero| zero == 0.0) {
        return quotient(expr, x, values) + values[zero.index()];
    }
    let Some((x, scale)) = with_number(expr, steps, Binary::Div, |scale| ORDINARY_SCALES.contains(&scale)) else {
        return values[steps.index()];
    };
    let (x, scale) = (values[x.index()], values[scale.index()]);
    let reciprocal = x.like(1.0) / scale;
    // One correction by the exact remainder rounds the estimate as a division would (Markstein).
    let estimate = x * reciprocal;
    let corrected = (-estimate.fma(scale, -x)).fma(reciprocal, estimate);
    estimate.unary(Unary::Abs).lt(1e10).select(corrected, estimate)
}
