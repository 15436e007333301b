//! Quantization in few instructions. Spelled out, its conversions would take longer than the matmul whose epilogue it is.

use std::ops::Range;

use frit_ir::{Binary, DType, Expr, Instr, Reg, Scalar, Unary};

use super::{Function, Value};

/// `round(x / divisor) + zero`, cast to a short integer.
pub struct Quantization {
    dtype: DType,
    x: Reg,
    divisor: Option<Reg>,
    zero: Option<Reg>,
}

/// The operands of `reg`, if it is this function of a value and a number that `suits`.
pub fn with_number(expr: &Expr, reg: Reg, wanted: Binary, suits: impl Fn(f64) -> bool) -> Option<(Reg, Reg)> {
    let Instr::Binary(function, x, number) = expr.instrs()[reg.index()].0 else { return None };
    let Instr::Const(value) = expr.instrs()[number.index()].0 else { return None };
    (function == wanted && suits(value.to_f64())).then_some((x, number))
}

/// A quotient by one of these neither overflows nor loses bits on its way to a code.
pub const ORDINARY_SCALES: Range<f64> = 1e-20..1e20;

impl Quantization {
    fn of(expr: &Expr, (instr, dtype): (Instr, DType)) -> Option<Self> {
        let Instr::Cast(level) = instr else { return None };
        (dtype.is_integer() && dtype.bits() <= 16 && expr.instrs()[level.index()].1 == DType::F32).then_some(())?;
        let is_code = |zero: f64| Scalar::from_f64(dtype, zero).to_f64() == zero;
        let (whole, zero) =
            with_number(expr, level, Binary::Add, is_code).map_or((level, None), |(x, zero)| (x, Some(zero)));
        let Instr::Unary(Unary::Round, steps) = expr.instrs()[whole.index()].0 else { return None };
        let (x, divisor) = with_number(expr, steps, Binary::Div, |scale| ORDINARY_SCALES.contains(&scale))
            .map_or((steps, None), |(x, scale)| (x, Some(scale)));
        Some(Self { dtype, x, divisor, zero })
    }

    /// The value of an instruction that quantizes, or that makes a float of what was just quantized.
    pub fn shortcut<'k>(expr: &Expr, instruction: (Instr, DType), values: &[Value<'k>]) -> Option<Value<'k>> {
        let widened = |instruction| match instruction {
            (Instr::Cast(code), DType::F32) => Self::of(expr, expr.instrs()[code.index()]),
            _ => None,
        };
        let as_float = |own: &Self| {
            let (x, divisor, zero) = own.operands(values);
            x.steps(own.dtype, divisor, zero).call(Function::ConvertShort, DType::F32)
        };
        if let (Instr::Binary(Binary::Sub, level, zero), _) = instruction {
            return widened(expr.instrs()[level.index()])
                .filter(|own| own.zero == Some(zero))
                .map(|own| as_float(&own));
        }
        if let Some(own) = widened(instruction) {
            return Some(own.zero.map_or(as_float(&own), |zero| as_float(&own) + values[zero.index()]));
        }
        let own = Self::of(expr, instruction)?;
        let (x, divisor, zero) = own.operands(values);
        Some(x.quantized(own.dtype, divisor, zero))
    }

    fn operands<'k>(&self, values: &[Value<'k>]) -> (Value<'k>, Option<Value<'k>>, Option<Value<'k>>) {
        let value = |reg: Reg| values[reg.index()];
        (value(self.x), self.divisor.map(value), self.zero.map(value))
    }
}

impl Value<'_> {
    /// `round(self / divisor) + zero`, cast to a short integer. The divisor must be [ordinary](ORDINARY_SCALES), and the zero point
    /// a code in `f32`.
    #[must_use]
    pub(crate) fn quantized(self, dtype: DType, divisor: Option<Self>, zero: Option<Self>) -> Self {
        let steps = self.steps(dtype, divisor, zero);
        let code = zero.map_or(steps, |zero| steps + zero.call(Function::Convert, DType::I32));
        code.call(Function::Bitcast, self.k.register(dtype)).retyped(dtype)
    }

    /// That code less the zero point, as an `i32`.
    fn steps(self, dtype: DType, divisor: Option<Self>, zero: Option<Self>) -> Self {
        let zero = zero.unwrap_or(self.like(0.0));
        let [low, high] = [Scalar::lowest(dtype), Scalar::highest(dtype)].map(|code| self.like(code.to_f64()) - zero);
        // NaN becomes the code 0, which is the lowest only without a sign.
        let nothing = divisor.map_or(-zero, |divisor| -zero * divisor);
        let x = if dtype.is_signed_integer() { self.is_nan().select(nothing, self) } else { self };
        let scales = divisor.into_iter().flat_map(|divisor| [divisor, x.like(1.0) / divisor]);
        x.k.apply(Function::Quantize, DType::I32, &Vec::from_iter([x, low, high].into_iter().chain(scales)))
    }
}
