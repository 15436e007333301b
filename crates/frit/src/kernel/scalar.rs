//! The values that kernels compute with.

use std::{fmt, ops};

use frit_ir::{Binary, Unary};

use super::trace::{Literal, Operation, Trace};
use crate::DType;

/// One element in a kernel that is being written. What is done to it becomes the kernel's code.
///
/// It has Rust's arithmetic and bit operators. Both operands must have one element type, and a Rust number takes that
/// of the other operand. A number on the left must be an `f64` or an `i32`. Integers wrap, and a divisor of zero fails
/// the run. `&`, `|`, `^` and `!` also serve the `bool`s that comparisons give.
///
/// Kernels share code as plain functions:
///
/// ```
/// use frit::kernel::{Kernel, Scalar};
///
/// fn leaky_relu(x: Scalar<'_>) -> Scalar<'_> {
///     x.gt(0).select(x, 0.01 * x)
/// }
/// let gated = Kernel::map("gated", |[x, gate]| leaky_relu(x) * gate.sigmoid());
/// ```
#[derive(Clone, Copy)]
pub struct Scalar<'k>(pub(super) Repr<'k>);

#[derive(Clone, Copy)]
pub(super) enum Repr<'k> {
    /// A position in an elementwise kernel.
    Traced(&'k Trace, usize),
    /// A value in a general kernel.
    #[cfg(feature = "gpu")]
    Typed(frit_gpu::lang::Value<'k>),
}

/// A [`Scalar`], or a Rust number that takes the element type that is needed. An integer type must hold it exactly.
pub trait Number<'k>: sealed::Number<'k> {}

pub(super) mod sealed {
    pub trait Number<'k>: Copy {
        fn into_scalar(self) -> Result<super::Scalar<'k>, super::Literal>;
    }
}

impl<'k> Number<'k> for Scalar<'k> {}
impl<'k> sealed::Number<'k> for Scalar<'k> {
    fn into_scalar(self) -> Result<Self, Literal> {
        Ok(self)
    }
}

macro_rules! numbers {
    ($variant:ident $wide:ty: $($type:ty),*) => {$(
        impl Number<'_> for $type {}
        impl<'k> sealed::Number<'k> for $type {
            fn into_scalar(self) -> Result<Scalar<'k>, Literal> {
                Err(Literal::$variant(self as $wide))
            }
        }
    )*};
}

numbers!(Integer i128: i32, u32, i64, u64, usize);
numbers!(Float f64: f32, f64);

macro_rules! operators {
    ($($trait:ident $method:ident $assign_trait:ident $assign:ident $function:ident [$($left:ty),*],)*) => {$(
        impl<'k, T: Number<'k>> ops::$trait<T> for Scalar<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$function, other)
            }
        }

        impl<'k, T: Number<'k>> ops::$assign_trait<T> for Scalar<'k> {
            fn $assign(&mut self, other: T) {
                *self = self.binary(Binary::$function, other);
            }
        }

        // With a second float or integer type here, Rust could not infer what `(1.0 + x).exp()` is called on.
        $(impl<'k> ops::$trait<Scalar<'k>> for $left {
            type Output = Scalar<'k>;
            fn $method(self, other: Scalar<'k>) -> Scalar<'k> {
                other.like(self).binary(Binary::$function, other)
            }
        })*
    )*};
}

operators! {
    Add add AddAssign add_assign Add [f64, i32],
    Sub sub SubAssign sub_assign Sub [f64, i32],
    Mul mul MulAssign mul_assign Mul [f64, i32],
    Div div DivAssign div_assign Div [f64, i32],
    Rem rem RemAssign rem_assign Rem [f64, i32],
    Shl shl ShlAssign shl_assign Shl [i32],
    Shr shr ShrAssign shr_assign Shr [i32],
    BitAnd bitand BitAndAssign bitand_assign And [i32],
    BitOr bitor BitOrAssign bitor_assign Or [i32],
    BitXor bitxor BitXorAssign bitxor_assign Xor [i32],
}

impl ops::Neg for Scalar<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Operation::Unary(Unary::Neg, self))
    }
}

impl ops::Not for Scalar<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.apply(Operation::Unary(Unary::Not, self))
    }
}

macro_rules! unary {
    ($($(#[$doc:meta])* $method:ident $function:ident,)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $method(self) -> Self {
            self.apply(Operation::Unary(Unary::$function, self))
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident $function:ident,)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $method(self, other: impl Number<'k>) -> Self {
            self.binary(Binary::$function, other)
        }
    )*};
}

impl<'k> Scalar<'k> {
    /// Adds `operation` to this scalar's kernel.
    fn apply(self, operation: Operation<Self>) -> Self {
        match self.0 {
            Repr::Traced(trace, _) => trace.push(operation),
            #[cfg(feature = "gpu")]
            Repr::Typed(value) => super::builder::apply(value.builder(), operation),
        }
    }

    fn binary(self, function: Binary, other: impl Number<'k>) -> Self {
        self.apply(Operation::Binary(function, self, self.like(other)))
    }

    /// `number` in this scalar's element type. A scalar stays as it is.
    #[must_use]
    pub fn like(self, number: impl Number<'k>) -> Self {
        number.into_scalar().unwrap_or_else(|literal| self.apply(Operation::Like(self, literal)))
    }

    /// Itself in another element type, converted as [`Tensor::cast`](crate::Tensor::cast) does.
    #[must_use]
    pub fn cast(self, to: DType) -> Self {
        self.apply(Operation::Cast(self, to))
    }

    /// Its bits, as another type of the same width.
    #[must_use]
    pub fn bitcast(self, to: DType) -> Self {
        self.apply(Operation::Bitcast(self, to))
    }

    /// `yes` where this `bool` is true, and `no` elsewhere. Both are computed.
    #[must_use]
    pub fn select(self, yes: Self, no: impl Number<'k>) -> Self {
        self.apply(Operation::Select(self, yes, yes.like(no)))
    }

    unary! {
        /// `|self|`.
        abs Abs,
        /// -1, 0 or 1.
        sign Sign,
        /// Whether this float is NaN.
        is_nan IsNan,
        /// Rounded down.
        floor Floor,
        /// Rounded up.
        ceil Ceil,
        /// Rounded to nearest, with ties to even.
        round Round,
        /// The square root.
        sqrt Sqrt,
        /// `e` to the power of `self`.
        exp Exp,
        /// The natural logarithm.
        log Log,
        /// The sine.
        sin Sin,
        /// The cosine.
        cos Cos,
        /// The tangent.
        tan Tan,
        /// The inverse sine.
        asin Asin,
        /// The inverse cosine.
        acos Acos,
        /// The inverse tangent.
        atan Atan,
        /// The hyperbolic sine.
        sinh Sinh,
        /// The hyperbolic cosine.
        cosh Cosh,
        /// The hyperbolic tangent.
        tanh Tanh,
        /// The error function.
        erf Erf,
        /// `1 / (1 + exp(-self))`.
        sigmoid Sigmoid,
        /// `log(1 + exp(self))`.
        softplus Softplus,
        /// `self * sigmoid(self)`.
        silu Silu,
        /// GELU, through the error function.
        gelu Gelu,
        /// GELU, by its approximation through `tanh`.
        gelu_tanh GeluTanh,
    }

    binary! {
        /// `self` to the power of `other`.
        pow Pow,
        /// The smaller, or NaN if either is.
        min Min,
        /// The larger, or NaN if either is.
        max Max,
        /// `self == other`.
        eq Eq,
        /// `self < other`.
        lt Lt,
        /// `self <= other`.
        le Le,
    }

    /// `self != other`.
    #[must_use]
    pub fn ne(self, other: impl Number<'k>) -> Self {
        !self.eq(other)
    }

    /// `self > other`.
    #[must_use]
    pub fn gt(self, other: impl Number<'k>) -> Self {
        self.like(other).lt(self)
    }

    /// `self >= other`.
    #[must_use]
    pub fn ge(self, other: impl Number<'k>) -> Self {
        self.like(other).le(self)
    }

    /// Itself, but no less than `low` and no more than `high`.
    #[must_use]
    pub fn clamp(self, low: impl Number<'k>, high: impl Number<'k>) -> Self {
        self.max(low).min(high)
    }
}

impl fmt::Debug for Scalar<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scalar").finish_non_exhaustive()
    }
}
