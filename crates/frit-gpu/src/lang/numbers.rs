//! Gives every element type and scalar function its exact meaning, from the few that devices agree on.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use frit_ir::{Binary, DType, Expr, Instr, Result, Scalar, Unary, error};

use super::quantization::Quantization;
use super::{Builder, Fault, Function, Number, Value};

/// The type that holds a `dtype` in a register. It holds only values of `dtype`.
pub(super) fn register_type(dtype: DType) -> Option<DType> {
    match dtype {
        DType::Bool | DType::I64 | DType::U64 | DType::F64 => Some(dtype),
        DType::F16 | DType::BF16 | DType::F32 => Some(DType::F32),
        _ if dtype.is_float() => None,
        _ => Some(if dtype.is_signed_integer() { DType::I32 } else { DType::U32 }),
    }
}

impl Builder {
    /// The result of `expr`, with `arg` giving each argument that it reads.
    pub fn expression<'k>(&'k self, expr: &Expr, arg: impl Fn(usize) -> Value<'k>) -> Value<'k> {
        self.expression_with(expr, arg, |_, _| None)
    }

    /// [`Builder::expression`], where `special` may give an instruction's value from those of the earlier ones.
    pub(crate) fn expression_with<'k>(
        &'k self,
        expr: &Expr,
        arg: impl Fn(usize) -> Value<'k>,
        special: impl Fn((Instr, DType), &[Value<'k>]) -> Option<Value<'k>>,
    ) -> Value<'k> {
        let mut values: Vec<Value<'k>> = Vec::with_capacity(expr.instrs().len());
        for &(instr, dtype) in expr.instrs() {
            let given = special((instr, dtype), &values);
            if let Some(value) = given.or_else(|| Quantization::shortcut(expr, (instr, dtype), &values)) {
                values.push(value);
                continue;
            }
            values.push(match instr {
                Instr::Arg(position) => arg(position),
                Instr::Const(value) => self.constant(value),
                Instr::Unary(function, a) => values[a.index()].unary(function),
                Instr::Binary(function, a, b) => values[a.index()].checked_binary(function, values[b.index()], true),
                Instr::Select(test, yes, no) => values[test.index()].select(values[yes.index()], values[no.index()]),
                Instr::Cast(a) => values[a.index()].cast(dtype),
                Instr::Bitcast(a) => values[a.index()].bitcast(dtype),
            });
        }
        values[expr.result().index()]
    }
}

impl<'k> Value<'k> {
    /// The same register, standing for another type.
    pub(super) fn retyped(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    fn widened(self) -> Self {
        self.retyped(self.k.register(self.dtype))
    }

    /// A value in a register's own type, rounded or wrapped to `dtype`.
    fn narrowed(self, dtype: DType) -> Self {
        match dtype {
            _ if dtype == self.dtype => self,
            _ if dtype.is_float() && self.as_constant().is_some() => self.cast(dtype),
            _ => self.encode(dtype).decode(dtype),
        }
    }

    pub(super) fn call(self, function: Function, dtype: DType) -> Self {
        if self.dtype == dtype && matches!(function, Function::Convert | Function::Bitcast) {
            return self;
        }
        self.k.apply(function, dtype, &[self])
    }

    pub(super) fn raw(self, function: Binary, other: impl Number<'k>) -> Self {
        let dtype = if matches!(function, Binary::Eq | Binary::Lt | Binary::Le) { DType::Bool } else { self.dtype };
        let is_shift = matches!(function, Binary::Shl | Binary::Shr);
        let other = other.into_value(self.k, if is_shift { DType::U32 } else { self.dtype });
        self.k.apply(Function::Binary(function), dtype, &[self, other])
    }

    /// Whether the type rule allows the function. If not, the kernel fails.
    fn allowed(self, rule: Result<DType>) -> bool {
        rule.map_err(|error| self.k.fail(error.context("in a kernel"))).is_ok()
    }

    /// A function of one value.
    #[must_use]
    pub fn unary(self, function: Unary) -> Self {
        if !self.allowed(function.result(self.dtype)) {
            return self;
        }
        let x = self.widened();
        let over_one_plus_exp =
            |top: Self, exponent: Self| self.k.apply(Function::OverOnePlusExp, x.dtype, &[top, exponent]);
        let result = match function {
            Unary::IsNan => return x.call(Function::Unary(function), DType::Bool),
            Unary::Neg if x.dtype.is_integer() => x.like(0) - x,
            Unary::Abs if x.dtype.is_signed_integer() => x.lt(0).select(-x, x),
            Unary::Abs if x.dtype.is_integer() => x,
            Unary::Sign => x.is_nan().select(x, x.gt(0).cast(x.dtype) - x.lt(0).cast(x.dtype)),
            Unary::Sigmoid => over_one_plus_exp(x.like(1.0), -x),
            Unary::Silu => over_one_plus_exp(x, -x),
            Unary::Softplus => x.max(0.0) + (-x.unary(Unary::Abs)).unary(Unary::Exp).call(Function::Log1p, x.dtype),
            Unary::Gelu if x.dtype == DType::F32 => x * x.normal_distribution(),
            Unary::Gelu => x * (x * FRAC_1_SQRT_2).unary(Unary::Erf).fma(0.5, 0.5),
            Unary::GeluTanh => over_one_plus_exp(x, (x * x).fma(0.044715, 1.0) * x * (-2.0 * FRAC_2_PI.sqrt())),
            _ => x.call(Function::Unary(function), x.dtype),
        };
        result.narrowed(self.dtype)
    }

    /// Whether this float is neither infinite nor NaN, by its bits.
    #[must_use]
    pub fn is_finite(self) -> Self {
        let (x, infinity) = (self.widened(), self.widened().like(f64::INFINITY));
        (x.encode(x.dtype) << 1).lt(infinity.encode(x.dtype) << 1)
    }

    /// The share of a standard normal distribution that lies below this `f32`, in half the work of an error function.
    fn normal_distribution(self) -> Self {
        // A minimax fit to the tail's base-2 logarithm. It falls without end, and moves a GELU by less than 2e-8.
        const FIT: [f64; 8] = [
            -2.05023889e-6,
            3.00660504e-5,
            -1.42455407e-4,
            -2.40918918e-4,
            7.19629228e-3,
            -5.25850132e-2,
            -0.459180683,
            -1.15110803,
        ];
        let size = self.unary(Unary::Abs);
        let tail =
            FIT[1..].iter().fold(self.like(FIT[0]), |sum, &term| sum.fma(size, term)).fma(size, -1.0).fast_exp2();
        self.lt(0).select(tail, self.like(1.0) - tail)
    }

    /// A function of two values. In an unchecked kernel, a `u32` divisor is trusted not to be zero.
    #[must_use]
    pub fn binary(self, function: Binary, other: impl Number<'k>) -> Self {
        self.checked_binary(function, self.like(other), self.dtype != DType::U32 || self.k.is_checked())
    }

    fn checked_binary(self, function: Binary, other: Self, checks_divisor: bool) -> Self {
        if !self.allowed(function.result(self.dtype, other.dtype)) {
            return self;
        }
        let (a, b, dtype) = (self.widened(), other.widened(), self.dtype);
        let result = match function {
            Binary::Lt | Binary::Le if dtype == DType::Bool => {
                return a.cast(DType::U32).raw(function, b.cast(DType::U32));
            }
            Binary::Eq | Binary::Lt | Binary::Le => return a.raw(function, b),
            Binary::Min if dtype == DType::Bool => a & b,
            Binary::Max if dtype == DType::Bool => a | b,
            Binary::Min | Binary::Max if dtype.is_float() => {
                // With the constant second, the test for NaN folds away.
                let (a, b) = if a.as_constant().is_some() { (b, a) } else { (a, b) };
                let beaten = if function == Binary::Min { b.lt(a) } else { a.lt(b) };
                return (beaten | b.is_nan()).select(b, a).retyped(dtype);
            }
            Binary::Mod => {
                let rest = a.checked_binary(Binary::Rem, b, checks_divisor);
                let moved = (rest.lt(0) ^ b.lt(0)).select(rest + b, rest);
                rest.eq(0).select(b.lt(0).select(b.like(-0.0), 0), moved)
            }
            Binary::Div | Binary::Rem if dtype.is_integer() && checks_divisor => a.integer_division(function, b),
            Binary::Pow if dtype.is_integer() => a.integer_power(b),
            Binary::Shl | Binary::Shr => {
                let fits = b.ge(0) & b.lt(dtype.bits());
                let emptied = if function == Binary::Shr { a.lt(0).select(a.like(-1), 0) } else { a.like(0) };
                fits.select(a.raw(function, fits.select(b, 0).cast(DType::U32)), emptied)
            }
            _ => a.raw(function, b),
        };
        result.narrowed(dtype)
    }

    fn integer_division(self, function: Binary, divisor: Self) -> Self {
        let (k, is_zero) = (self.k, divisor.eq(0));
        k.when(is_zero, || k.fault(Fault::Division, k.index(0), k.index(0)));
        // The lowest integer over -1 overflows, which devices leave undefined.
        let negates = if self.dtype.is_signed_integer() { divisor.eq(-1) } else { k.constant(false) };
        let result = self.raw(function, (is_zero | negates).select(self.like(1), divisor));
        if function == Binary::Div { negates.select(-self, result) } else { result }
    }

    fn integer_power(self, exponent: Self) -> Self {
        let k = self.k;
        let [power, base, rest] = [self.like(1), self, exponent.unary(Unary::Abs)].map(|value| k.variable(value));
        k.repeat(0, self.dtype.bits(), 1, |_| {
            k.break_if(rest.get().eq(0));
            power.set((rest.get() & 1).eq(1).select(power.get() * base.get(), power.get()));
            base.set(base.get() * base.get());
            rest.set(rest.get() >> 1);
        });
        (exponent.lt(0) & !self.unary(Unary::Abs).eq(1)).select(self.like(0), power.get())
    }

    /// The value in another type, as [`Scalar::cast`] converts it.
    #[must_use]
    pub fn cast(self, to: DType) -> Self {
        if let Some(value) = self.as_constant() {
            return self.k.constant(value.cast(to));
        }
        let (x, register) = (self.widened(), self.k.register(to));
        match (self.dtype, to) {
            (from, to) if from == to => self,
            (_, DType::Bool) => !x.eq(0),
            (DType::Bool, _) => x.select(1.into_value(self.k, to), 0),
            (from, to) if from.is_float() && to.is_integer() => {
                let (lowest, highest) = (Scalar::lowest(to), Scalar::highest(to));
                let (below, above) = (x.le(lowest.to_f64()), x.ge((highest.to_i128() + 1) as f64));
                let inside = (below | above | x.is_nan()).select(x.like(0), x).call(Function::Convert, register);
                below.select(self.k.constant(lowest), above.select(self.k.constant(highest), inside.retyped(to)))
            }
            (from, DType::F32) if from.is_integer() && from.bits() <= 16 => x.call(Function::ConvertShort, to),
            _ => x.call(Function::Convert, register).narrowed(to),
        }
    }

    /// The same bits in another type of the same width.
    #[must_use]
    pub fn bitcast(self, to: DType) -> Self {
        if self.dtype.bits() != to.bits() {
            self.k.fail(error!(Invalid, "the bits of {} are not as many as those of {to}", self.dtype));
            return self;
        }
        self.encode(self.dtype).decode(to)
    }

    /// The bits of this value as a `dtype`, in a `u32` or a `u64`. Both types share a register type.
    pub(super) fn encode(self, dtype: DType) -> Self {
        let x = self.widened();
        match dtype {
            DType::Bool => x.cast(DType::U32),
            DType::F16 => x.pack_halves(x.like(0.0)),
            DType::BF16 => {
                let bits = x.call(Function::Bitcast, DType::U32);
                x.is_nan().select(bits | 0x40_0000, bits + 0x7fff + (bits >> 16 & 1)) >> 16
            }
            _ if dtype.bits() == 64 => x.call(Function::Bitcast, DType::U64),
            _ if dtype.bits() == 32 => x.call(Function::Bitcast, DType::U32),
            _ => x.call(Function::Bitcast, DType::U32) & ((1u32 << dtype.bits()) - 1),
        }
    }

    /// The `dtype` in the low bits of this `u32` or `u64`. Higher bits are ignored.
    pub(super) fn decode(self, dtype: DType) -> Self {
        let (register, spare) = (self.k.register(dtype), 32u32.saturating_sub(dtype.bits()));
        let value = match dtype {
            DType::Bool => (self & 1).eq(1),
            DType::F16 => self.call(Function::UnpackHalf, register),
            _ if spare == 0 || dtype.is_float() => self.raw(Binary::Shl, spare).call(Function::Bitcast, register),
            _ => self.raw(Binary::Shl, spare).call(Function::Bitcast, register).raw(Binary::Shr, spare),
        };
        value.retyped(dtype)
    }

    /// This `f32` and `high`, rounded to `f16`, as the two halves of a `u32`.
    #[must_use]
    pub fn pack_halves(self, high: Self) -> Self {
        [self, high].into_iter().for_each(|half| self.k.expect(half.widened(), DType::F32, "what is packed"));
        self.k.apply(Function::PackHalves, DType::U32, &[self, high])
    }

    /// Its bits as one or two `u32`s, the low one first.
    pub(super) fn words(self) -> Vec<Self> {
        let bits = self.encode(self.dtype);
        if bits.dtype == DType::U64 { vec![bits.cast(DType::U32), (bits >> 32).cast(DType::U32)] } else { vec![bits] }
    }

    /// The inverse of [`Value::words`].
    pub(super) fn from_words(words: &[Self], dtype: DType) -> Self {
        match *words {
            [low, high] => (low.cast(DType::U64) | high.cast(DType::U64) << 32).decode(dtype),
            _ => words[0].decode(dtype),
        }
    }
}
