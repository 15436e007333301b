//! A scalar in a kernel, with Rust's operators.

use std::ops;

use frit_ir::{Binary, DType, Scalar, Unary};

use super::{Builder, Function, Term};

/// One scalar of each thread. Its operators mean what they do in an [`frit_ir::Expr`].
#[derive(Clone, Copy)]
pub struct Value<'k> {
    pub(super) k: &'k Builder,
    pub(super) term: Term,
    pub(super) dtype: DType,
}

/// A [`Value`], or a Rust number that takes the type that is needed.
pub trait Number<'k>: Copy {
    /// Itself, or else a constant of type `dtype`.
    fn into_value(self, k: &'k Builder, dtype: DType) -> Value<'k>;
}

impl<'k> Number<'k> for Value<'k> {
    fn into_value(self, _: &'k Builder, _: DType) -> Value<'k> {
        self
    }
}

macro_rules! numbers {
    ($($type:ty => $convert:ident $wide:ty),*) => {$(
        impl<'k> Number<'k> for $type {
            fn into_value(self, k: &'k Builder, dtype: DType) -> Value<'k> {
                k.constant(Scalar::$convert(dtype, self as $wide))
            }
        }
    )*};
}

numbers!(i32 => from_i128 i128, u32 => from_i128 i128, usize => from_i128 i128, f32 => from_f64 f64, f64 => from_f64 f64);

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),*) => {$(
        impl<'k, T: Number<'k>> ops::$trait<T> for Value<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$function, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, Shl shl Shl, Shr shr Shr);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl ops::Neg for Value<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Value<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

macro_rules! methods {
    ($($method:ident $function:ident),*) => {$(
        #[doc = concat!("[`Binary::", stringify!($function), "`].")]
        #[must_use]
        pub fn $method(self, other: impl Number<'k>) -> Self {
            self.binary(Binary::$function, other)
        }
    )*};
}

impl<'k> Value<'k> {
    /// Its type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The builder that it belongs to.
    pub fn builder(self) -> &'k Builder {
        self.k
    }

    /// Its value, if that is known before the kernel runs.
    pub fn as_constant(self) -> Option<Scalar> {
        if let Term::Constant(value) = self.term { Some(value.cast(self.dtype)) } else { None }
    }

    /// `number` in this value's type.
    #[must_use]
    pub fn like(self, number: impl Number<'k>) -> Self {
        number.into_value(self.k, self.dtype)
    }

    methods!(min Min, max Max, eq Eq, lt Lt, le Le);

    /// Whether it is greater, which is false for NaN.
    #[must_use]
    pub fn gt(self, other: impl Number<'k>) -> Self {
        self.like(other).lt(self)
    }

    /// Whether it is at least as great, which is false for NaN.
    #[must_use]
    pub fn ge(self, other: impl Number<'k>) -> Self {
        self.like(other).le(self)
    }

    /// Whether it is NaN. An integer never is.
    #[must_use]
    pub fn is_nan(self) -> Self {
        if self.dtype.is_float() { self.unary(Unary::IsNan) } else { self.k.constant(false) }
    }

    /// `yes` where this `bool` is true, and `no` elsewhere.
    #[must_use]
    pub fn select(self, yes: Self, no: impl Number<'k>) -> Self {
        let no = yes.like(no);
        self.k.expect(self, DType::Bool, "a condition");
        self.k.expect(no, yes.dtype, "the other side of a selection");
        self.k.apply(Function::Select, yes.dtype, &[self, yes, no])
    }

    /// `self * factor + addend`. For `f32` and `f64` the device may round just once.
    #[must_use]
    pub fn fma(self, factor: impl Number<'k>, addend: impl Number<'k>) -> Self {
        let args = [self, self.like(factor), self.like(addend)];
        if matches!(self.dtype, DType::F32 | DType::F64) && args.iter().all(|arg| arg.dtype == self.dtype) {
            self.k.apply(Function::Fma, self.dtype, &args)
        } else {
            self * factor + addend
        }
    }

    /// `2^self` for an `f32`, within a few units in the last place. A subnormal result may be zero.
    #[must_use]
    pub fn fast_exp2(self) -> Self {
        self.k.expect(self, DType::F32, "an exponent");
        self.k.apply(Function::FastExp2, DType::F32, &[self])
    }

    /// The larger of two values, or either if one is NaN.
    #[must_use]
    pub fn fast_max(self, other: Self) -> Self {
        self.k.expect(other, self.dtype, "the other side of a maximum");
        if self.dtype == DType::Bool { self | other } else { self.raw(Binary::Max, other) }
    }

    /// The value that the thread at `thread ^ mask` has. All threads of the workgroup must come here together, and `mask`
    /// must be below [`Capabilities::subgroup`](crate::Capabilities::subgroup).
    #[must_use]
    pub fn shuffle_xor(self, mask: usize) -> Self {
        self.k.state().kernel.needs.shuffles = true;
        let shuffle = |word| self.k.apply(Function::ShuffleXor, DType::U32, &[word, self.k.index(mask)]);
        Self::from_words(&self.words().into_iter().map(shuffle).collect::<Vec<_>>(), self.dtype)
    }
}
