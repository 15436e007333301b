//! Functions of single elements. Chains of them are fused, with each other and into the layer before.

use frit_ir::{Binary, Scalar, Unary};

use crate::{DType, Dim, Element, Graph, Result, Value};

macro_rules! unary {
    ($($(#[$doc:meta])* $method:ident $function:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(&mut self, x: Value) -> Result<Value> {
            self.build([x], |g, [x]| g.unary(Unary::$function, x))
        }
    )*};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $method:ident $function:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(&mut self, a: Value, b: Value) -> Result<Value> {
            self.build([a, b], |g, [a, b]| g.binary(Binary::$function, a, b))
        }
    )*};
}

/// Elementwise functions. The operands of each have one element type.
impl Graph {
    /// A constant of rank zero.
    pub fn scalar<T: Element>(&mut self, value: T) -> Result<Value> {
        self.build([], |g, []| g.scalar(value))
    }

    unary! {
        /// `-x`.
        neg Neg,
        /// `|x|`.
        abs Abs,
        /// -1, 0 or 1.
        sign Sign,
        /// The opposite of a `bool`, or every bit of an integer flipped.
        not Not,
        /// Whether it is NaN.
        is_nan IsNan,
        /// Rounded down.
        floor Floor,
        /// Rounded up.
        ceil Ceil,
        /// Rounded to nearest, with ties to even.
        round Round,
        /// The square root.
        sqrt Sqrt,
        /// `e` to the power of `x`.
        exp Exp,
        /// The natural logarithm.
        log Log,
        /// The sine.
        sin Sin,
        /// The cosine.
        cos Cos,
        /// The hyperbolic tangent.
        tanh Tanh,
        /// The error function.
        erf Erf,
        /// `1 / (1 + exp(-x))`.
        sigmoid Sigmoid,
        /// `log(1 + exp(x))`.
        softplus Softplus,
        /// `x * sigmoid(x)`.
        silu Silu,
        /// GELU, through the error function.
        gelu Gelu,
        /// GELU, by its approximation through `tanh`.
        gelu_tanh GeluTanh,
    }

    binary! {
        /// `a + b`. Integers wrap, here and below.
        add Add,
        /// `a - b`.
        sub Sub,
        /// `a * b`.
        mul Mul,
        /// `a / b`. Integers truncate, and a divisor of zero fails the run.
        div Div,
        /// The remainder of `a / b`, with the sign of `a`.
        rem Rem,
        /// `a` to the power of `b`.
        pow Pow,
        /// The smaller, or NaN if either is.
        minimum Min,
        /// The larger, or NaN if either is.
        maximum Max,
        /// Of `bool`s, or of the bits of integers.
        and And,
        /// Of `bool`s, or of the bits of integers.
        or Or,
        /// Of `bool`s, or of the bits of integers.
        xor Xor,
        /// `a == b`.
        equal Eq,
        /// `a < b`.
        less Lt,
        /// `a <= b`.
        less_equal Le,
    }

    /// `a > b`.
    pub fn greater(&mut self, a: Value, b: Value) -> Result<Value> {
        self.less(b, a)
    }

    /// `a >= b`.
    pub fn greater_equal(&mut self, a: Value, b: Value) -> Result<Value> {
        self.less_equal(b, a)
    }

    /// `max(x, 0)`.
    pub fn relu(&mut self, x: Value) -> Result<Value> {
        self.build([x], |g, [x]| g.map(&[x], |e, args| e.max(args[0], 0.0)))
    }

    /// `x`, but no less than `low` and no more than `high`.
    pub fn clamp(&mut self, x: Value, low: f64, high: f64) -> Result<Value> {
        self.build([x], |g, [x]| g.map(&[x], |e, args| e.max(args[0], low).and_then(|x| e.min(x, high))))
    }

    /// `x * factor + offset`, with both numbers cast to the type of `x`.
    pub fn affine(&mut self, x: Value, factor: f64, offset: f64) -> Result<Value> {
        self.build([x], |g, [x]| g.map(&[x], |e, args| e.mul(args[0], factor).and_then(|x| e.add(x, offset))))
    }

    /// `yes` where `condition` is true, and `no` elsewhere.
    pub fn select(&mut self, condition: Value, yes: Value, no: Value) -> Result<Value> {
        self.build([condition, yes, no], |g, [condition, yes, no]| g.select(condition, yes, no))
    }

    /// The elements in another type, converted as [`Tensor::cast`](crate::Tensor::cast) does.
    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        self.build([x], |g, [x]| g.cast(x, to))
    }

    /// One value, repeated to `shape`. It takes no memory.
    pub fn fill<T: Element>(&mut self, value: T, shape: impl AsRef<[Dim]>) -> Result<Value> {
        self.build([], |g, []| g.fill(Scalar::from(value), &Dim::unwrap_all(shape)))
    }
}
