//! Quantization in few instructions. Spelled out, its conversions would take longer than the matmul whose epilogue it is.

use frit_ir::{Binary, DType, Expr, Instr, Reg, Scalar, Unary};

use super::{Function, Value};

/// `round(x / divisor) + zero`, cast to a short integer.
pub struct Quantization {
    dtype: DType,
    x: Reg,
    divisor: Option<Reg>,
    zero: Option<Reg>,
}

impl Quantization {
    fn of(expr: &Expr, (instr, dtype): (Instr, DType)) -> Option<Self> {
        let Instr::Cast(level) = instr else { return None };
        (dtype.is_integer() && dtype.bits() <= 16 && expr.instrs()[level.index()].1 == DType::F32).then_some(())?;
        let with_number = |reg: Reg, wanted: Binary, suits: &dyn Fn(f64) -> bool| match expr.instrs()[reg.index()].0 {
            Instr::Binary(function, x, number) if function == wanted => match expr.instrs()[number.index()].0 {
                Instr::Const(value) if suits(value.to_f64()) => Some((x, Some(number))),
                _ => None,
            },
            _ => None,
        };
        let is_code = |zero: f64| Scalar::from_f64(dtype, zero).to_f64() == zero;
        let (whole, zero) = with_number(level, Binary::Add, &is_code).unwrap_or((level, None));
        let Instr::Unary(Unary::Round, steps) = expr.instrs()[whole.index()].0 else { return None };
        let (x, divisor) =
            with_number(steps, Binary::Div, &|divisor| (1e-20..1e20).contains(&divisor)).unwrap_or((steps, None));
        Some(Self { dtype, x, divisor, zero })
    }

    /// The value of an instruction that quantizes, or that makes a float of what was just quantized.
    pub fn shortcut<'k>(expr: &Expr, instruction: (Instr, DType), values: &[Value<'k>]) -> Option<Value<'k>> {
        let widened = |instruction| match instruction {
            (Instr::Cast(code), DType::F32) => Self::of(expr, expr.instrs()[code.index()]),
            _ => None,
        };
        let as_float = |own: &Self| own.steps(values).call(Function::ConvertShort, DType::F32);
        if let (Instr::Binary(Binary::Sub, level, zero), _) = instruction {
            return widened(expr.instrs()[level.index()])
                .filter(|own| own.zero == Some(zero))
                .map(|own| as_float(&own));
        }
        if let Some(own) = widened(instruction) {
            return Some(own.zero.map_or(as_float(&own), |zero| as_float(&own) + values[zero.index()]));
        }
        let own = Self::of(expr, instruction)?;
        let steps = own.steps(values);
        let code = own.zero.map_or(steps, |zero| steps + values[zero.index()].call(Function::Convert, DType::I32));
        Some(code.call(Function::Bitcast, steps.k.register(own.dtype)).retyped(own.dtype))
    }

    /// The code less the zero point, as an `i32`.
    fn steps<'k>(&self, values: &[Value<'k>]) -> Value<'k> {
        let (x, divisor) = (values[self.x.index()], self.divisor.map(|divisor| values[divisor.index()]));
        let zero = self.zero.map_or(x.like(0.0), |zero| values[zero.index()]);
        let [low, high] =
            [Scalar::lowest(self.dtype), Scalar::highest(self.dtype)].map(|code| x.like(code.to_f64()) - zero);
        // NaN becomes the code 0, which is the lowest only without a sign.
        let nothing = divisor.map_or(-zero, |divisor| -zero * divisor);
        let x = if self.dtype.is_signed_integer() { x.is_nan().select(nothing, x) } else { x };
        let scales = divisor.into_iter().flat_map(|divisor| [divisor, x.like(1.0) / divisor]);
        x.k.apply(Function::Quantize, DType::I32, &Vec::from_iter([x, low, high].into_iter().chain(scales)))
    }
}
