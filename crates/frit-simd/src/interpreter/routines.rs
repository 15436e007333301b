//! The loops that a vectorized elementwise program is made of, and the tables that choose among them.

use frit_ir::{Binary, DType, Unary};
use half::f16;

use super::{CHUNK, Call, Routine};
use crate::axes::pieces;
use crate::math::{Arithmetic, Pair};
use crate::plane::{Plane, narrow_to_bf16};
use crate::rows::{load, store};
use crate::{Fault, Simd, dispatch, math};

/// A type that routines compute in. A `bool` is the `f32` zero or one, which vectors compare and select by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    F32,
    F64,
    I32,
    I64,
}

impl Lane {
    /// The lane type that holds `dtype`. Types with no arithmetic are held as their bits, and so is `u64`.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool | DType::F16 | DType::BF16 | DType::F32 => Self::F32,
            DType::F64 => Self::F64,
            DType::U32 | DType::I64 | DType::U64 => Self::I64,
            _ => Self::I32,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::I32 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    pub fn size(self) -> usize {
        self.dtype().size()
    }
}

/// A function of `N` vectors of four-byte lanes.
trait Function<const N: usize> {
    fn apply<S: Arithmetic>(s: S, inputs: [S::F32; N]) -> S::F32;
}

#[inline(always)]
unsafe fn each_vector<S: Simd, F: Function<N>, const N: usize>(s: S, call: &Call<'_>) {
    // Without real vectors, four at a time would only make more code.
    let in_fours = const { S::LANES > 4 || S::REGISTERS > 16 };
    let (rows, columns, output) = (call.rows, call.columns, *call.output);
    let inputs: [Plane; N] = std::array::from_fn(|at| *call.inputs[at]);
    let mut top = 0;
    while top < rows {
        // The four vectors lie side by side, unless rows would then have some left over.
        let downwards = in_fours && rows - top >= 4 && columns % (4 * S::LANES) != 0;
        let (height, width) = if downwards { (4, S::LANES) } else { (1, 4 * S::LANES) };
        let gap = |plane: &Plane| if downwards { plane.row } else { plane.column * S::LANES as isize };
        let mut done = 0;
        // SAFETY: each row has `columns` lanes, or a chunk where its stride is zero.
        unsafe {
            while in_fours && done + width <= columns {
                let mut fours = [[[Simd::zero(s); 2]; 2]; N];
                for (four, input) in fours.iter_mut().zip(&inputs) {
                    for way in 0..4 {
                        four[way / 2][way % 2] = s.load(input.at(top, done).offset(way as isize * gap(input)).cast());
                    }
                }
                let four = F::apply(Pair(Pair(s)), fours);
                for way in 0..4 {
                    s.store(output.at(top, done).offset(way as isize * gap(&output)).cast(), four[way / 2][way % 2]);
                }
                done += width;
            }
            for row in (top..top + height).take_while(|_| done < columns) {
                for (column, lanes) in pieces(columns - done, S::LANES) {
                    let mut vectors = [Simd::zero(s); N];
                    for (vector, input) in vectors.iter_mut().zip(&inputs) {
                        *vector = load(s, input.at(row, done + column).cast(), lanes);
                    }
                    store(s, output.at(row, done + column).cast(), F::apply(s, vectors), lanes);
                }
            }
        }
        top += height;
    }
}

/// Applies `function` to lanes of any types. It reads a chunk before it writes it, so the compiler can use vectors.
#[inline(always)]
unsafe fn each_lane<A: Copy, B: Copy, C: Copy, R: Copy + Default>(call: &Call<'_>, function: impl Fn(A, B, C) -> R) {
    #[inline(always)]
    unsafe fn apply<const N: usize, A: Copy, B: Copy, C: Copy, R: Copy + Default>(
        [a, b, c, to]: [*mut u8; 4],
        function: &impl Fn(A, B, C) -> R,
    ) {
        let mut results = [R::default(); N];
        // SAFETY: each has `N` lanes here.
        unsafe {
            let (a, b, c) = (a.cast::<A>(), b.cast::<B>(), c.cast::<C>());
            for (at, result) in results.iter_mut().enumerate() {
                *result = function(a.add(at).read_unaligned(), b.add(at).read_unaligned(), c.add(at).read_unaligned());
            }
            to.cast::<[R; N]>().write_unaligned(results);
        }
    }
    let &Call { rows, columns, inputs: [&a, &b, &c], output: &output, .. } = call;
    for row in 0..rows {
        let at = |column| [a.at(row, column), b.at(row, column), c.at(row, column), output.at(row, column)];
        // SAFETY: each row has these lanes, or a chunk where its stride is zero.
        unsafe {
            for chunk in 0..columns / CHUNK {
                apply::<CHUNK, _, _, _, _>(at(chunk * CHUNK), &function);
            }
            for column in columns - columns % CHUNK..columns {
                apply::<1, _, _, _, _>(at(column), &function);
            }
        }
    }
}

/// Applies a function that no vector would speed up, and that gives nothing for a divisor of zero.
#[inline(never)]
unsafe fn one_by_one<T: Copy>(call: &Call<'_>, function: fn(T, T) -> Option<T>) -> Result<(), Fault> {
    for row in 0..call.rows {
        for column in 0..call.columns {
            // SAFETY: each plane has these rows and columns.
            unsafe {
                let [a, b] = [0, 1].map(|input| call.inputs[input].at(row, column).cast::<T>().read_unaligned());
                call.output.at(row, column).cast::<T>().write_unaligned(function(a, b).ok_or(Fault::DivisionByZero)?);
            }
        }
    }
    Ok(())
}

/// A routine from the body of its function.
macro_rules! routine {
    (|$call:ident| $body:expr) => {{
        unsafe fn routine($call: &Call<'_>) -> Result<(), Fault> {
            // SAFETY: whoever runs a routine vouches for its planes.
            unsafe { $body }
        }
        routine as Routine
    }};
}

/// A routine from what it does to vectors.
macro_rules! vectors {
    (|$s:ident, $($input:ident),+| $body:expr) => {{
        const INPUTS: usize = [$(stringify!($input)),+].len();
        struct Body;
        impl Function<INPUTS> for Body {
            #[inline(always)]
            fn apply<S: Arithmetic>($s: S, [$($input),+]: [S::F32; INPUTS]) -> S::F32 {
                $body
            }
        }
        routine!(|call| {
            dispatch!(call.isa, |s| each_vector::<_, Body, INPUTS>(s, call));
            Ok(())
        })
    }};
}

/// A routine from what it does to one lane. After `wide`, it is compiled for each instruction set.
macro_rules! lanes {
    (wide |$a:ident: $type:ty| $body:expr) => {
        lanes!(wide |$a: $type, _b: (), _c: ()| $body)
    };
    (wide |$($input:ident: $type:ty),+| $body:expr) => {
        routine!(|call| {
            dispatch!(call.isa, |_s| each_lane(call, #[inline(always)] |$($input: $type),+| $body));
            Ok(())
        })
    };
    (|$a:ident: $type:ty| $body:expr) => {
        lanes!(|$a: $type, _b: (), _c: ()| $body)
    };
    (|$a:ident, $b:ident: $type:ty| $body:expr) => {
        lanes!(|$a: $type, $b: $type, _c: ()| $body)
    };
    (|$($input:ident: $type:ty),+| $body:expr) => {
        routine!(|call| {
            each_lane(call, |$($input: $type),+| $body);
            Ok(())
        })
    };
}

#[inline(always)]
fn truths<S: Arithmetic>(s: S, mask: S::Mask) -> S::F32 {
    s.select(mask, s.splat(1.0), s.zero())
}

#[inline(always)]
fn truth(value: bool) -> f32 {
    if value { 1.0 } else { 0.0 }
}

/// `outer(inner(a, b), c)`, for the commonest pairs.
pub(super) fn nested(outer: Binary, inner: Binary) -> Option<Routine> {
    Some(match (outer, inner) {
        (Binary::Add, Binary::Add) => vectors!(|s, a, b, c| s.add(s.add(a, b), c)),
        (Binary::Add, Binary::Mul) => vectors!(|s, a, b, c| s.add(s.mul(a, b), c)),
        (Binary::Mul, Binary::Add) => vectors!(|s, a, b, c| s.mul(s.add(a, b), c)),
        (Binary::Mul, Binary::Sub) => vectors!(|s, a, b, c| s.mul(s.sub(a, b), c)),
        _ => return None,
    })
}

/// A leaky ReLU.
pub(super) const SCALE_BELOW: Routine = vectors!(|s, x, limit, slope| s.select(s.lt(x, limit), s.mul(x, slope), x));

pub(super) const HARD_SWISH: Routine =
    vectors!(|s, x, slope, offset| s.mul(x, math::clamp(s, s.add(s.mul(x, slope), offset), 0.0, 1.0)));

/// `round(x / scale) + zero`, or the same with no `zero`, as a `u8` or an `i8`.
pub(super) fn quantize(dtype: DType, has_zero: bool) -> Routine {
    /// `as` would do the same, but one lane at a time.
    #[inline(always)]
    fn saturate(x: f32, low: f32) -> u8 {
        let (x, high) = (if low < 0.0 && x.is_nan() { 0.0 } else { x }, low + 255.0);
        let x = if x > low { x } else { low };
        // SAFETY: the value lies between the bounds.
        unsafe { (if x < high { x } else { high }).to_int_unchecked::<i32>() as u8 }
    }
    #[inline(always)]
    fn level(x: f32, scale: f32) -> f32 {
        (x / scale).round_ties_even()
    }
    match (dtype, has_zero) {
        (DType::U8, true) => lanes!(wide |x: f32, scale: f32, zero: f32| saturate(level(x, scale) + zero, 0.0)),
        (DType::U8, false) => lanes!(wide |x: f32, scale: f32, _c: ()| saturate(level(x, scale), 0.0)),
        (_, true) => lanes!(wide |x: f32, scale: f32, zero: f32| saturate(level(x, scale) + zero, -128.0)),
        (_, false) => lanes!(wide |x: f32, scale: f32, _c: ()| saturate(level(x, scale), -128.0)),
    }
}

/// A value held between two bounds that are not NaN.
pub(super) const CLAMP: Routine = vectors!(|s, x, low, high| s.min(high, s.max(low, x)));

/// A float as an integer between two bounds.
pub(super) const TRUNCATE: Routine = vectors!(|s, x, low, high| {
    let x = s.min(high, s.max(low, s.select(s.eq(x, x), x, s.zero())));
    let whole = s.with_bits(s.to_i32(s.select(s.lt(x, s.zero()), s.ceil(x), s.floor(x))));
    s.select(s.lt(x, s.splat(i32::MAX as f32)), whole, s.with_bits(s.splat_i32(i32::MAX)))
});

pub(super) fn small_power(exponent: f64) -> Option<Routine> {
    Some(match exponent {
        2.0 => vectors!(|s, x| s.mul(x, x)),
        3.0 => vectors!(|s, x| s.mul(s.mul(x, x), x)),
        _ => return None,
    })
}

pub(super) fn select(lane: Lane) -> Routine {
    match lane {
        Lane::F32 | Lane::I32 => vectors!(|s, test, yes, no| s.select(s.eq(test, s.zero()), no, yes)),
        Lane::F64 | Lane::I64 => lanes!(|test: f32, yes: u64, no: u64| if test == 0.0 { no } else { yes }),
    }
}

pub(super) fn unary(function: Unary, dtype: DType) -> Option<Routine> {
    macro_rules! integers {
        ($type:ty) => {
            match function {
                Unary::Neg => lanes!(|a: $type| a.wrapping_neg()),
                Unary::Not => lanes!(|a: $type| !a),
                _ if dtype == DType::U64 => return None,
                Unary::Abs => lanes!(|a: $type| a.wrapping_abs()),
                Unary::Sign => lanes!(|a: $type| a.signum()),
                _ => return None,
            }
        };
    }
    Some(match Lane::of(dtype) {
        Lane::F32 => unary_f32(function),
        Lane::F64 => return unary_f64(function),
        Lane::I32 => integers!(i32),
        Lane::I64 => integers!(i64),
    })
}

fn unary_f32(function: Unary) -> Routine {
    match function {
        Unary::Neg => vectors!(|s, x| s.neg(x)),
        Unary::Abs => vectors!(|s, x| s.abs(x)),
        Unary::Sign => {
            vectors!(|s, x| s.select(s.lt(s.zero(), s.abs(x)), s.or(s.and(x, s.splat(-0.0)), s.splat(1.0)), x))
        }
        Unary::Not => vectors!(|s, x| s.sub(s.splat(1.0), x)),
        Unary::IsNan => vectors!(|s, x| s.select(s.eq(x, x), s.zero(), s.splat(1.0))),
        Unary::Floor => vectors!(|s, x| s.floor(x)),
        Unary::Ceil => vectors!(|s, x| s.ceil(x)),
        Unary::Round => vectors!(|s, x| s.round(x)),
        Unary::Sqrt => vectors!(|s, x| s.sqrt(x)),
        Unary::Exp => vectors!(|s, x| math::exp(s, x)),
        Unary::Log => vectors!(|s, x| math::log(s, x)),
        Unary::Sin => vectors!(|s, x| math::sin(s, x)),
        Unary::Cos => vectors!(|s, x| math::cos(s, x)),
        Unary::Tan => vectors!(|s, x| math::tan(s, x)),
        Unary::Asin => vectors!(|s, x| math::asin(s, x)),
        Unary::Acos => vectors!(|s, x| math::acos(s, x)),
        Unary::Atan => vectors!(|s, x| math::atan(s, x)),
        Unary::Sinh => vectors!(|s, x| math::sinh(s, x)),
        Unary::Cosh => vectors!(|s, x| math::cosh(s, x)),
        Unary::Asinh => vectors!(|s, x| math::asinh(s, x)),
        Unary::Acosh => vectors!(|s, x| math::acosh(s, x)),
        Unary::Atanh => vectors!(|s, x| math::atanh(s, x)),
        Unary::Tanh => vectors!(|s, x| math::tanh(s, x)),
        Unary::Erf => vectors!(|s, x| math::erf(s, x)),
        Unary::Sigmoid => vectors!(|s, x| math::sigmoid(s, x)),
        Unary::Softplus => vectors!(|s, x| math::softplus(s, x)),
        Unary::Silu => vectors!(|s, x| math::silu(s, x)),
        Unary::Gelu => vectors!(|s, x| math::gelu(s, x)),
        Unary::GeluTanh => vectors!(|s, x| math::gelu_tanh(s, x)),
    }
}

fn unary_f64(function: Unary) -> Option<Routine> {
    macro_rules! scalar {
        ($function:expr) => {
            routine!(|call| one_by_one::<f64>(call, |a, _| Some($function(a))))
        };
    }
    Some(match function {
        Unary::Neg => lanes!(|a: f64| -a),
        Unary::Abs => lanes!(|a: f64| a.abs()),
        Unary::IsNan => lanes!(|a: f64| truth(a.is_nan())),
        Unary::Sqrt => lanes!(wide |a: f64| a.sqrt()),
        Unary::Floor => lanes!(wide |a: f64| a.floor()),
        Unary::Ceil => lanes!(wide |a: f64| a.ceil()),
        Unary::Round => lanes!(wide |a: f64| a.round_ties_even()),
        Unary::Exp => lanes!(wide |a: f64| math::double::exp(a)),
        Unary::Log => lanes!(wide |a: f64| math::double::log(a)),
        Unary::Tanh => lanes!(wide |a: f64| math::double::tanh(a)),
        Unary::Sigmoid => lanes!(wide |a: f64| math::double::sigmoid(a)),
        Unary::Sin => scalar!(libm::sin),
        Unary::Cos => scalar!(libm::cos),
        Unary::Tan => scalar!(libm::tan),
        Unary::Atan => scalar!(libm::atan),
        Unary::Erf => scalar!(libm::erf),
        _ => return None,
    })
}

pub(super) fn binary(function: Binary, dtype: DType) -> Option<Routine> {
    macro_rules! integers {
        ($type:ty) => {{
            fn modulo(a: $type, b: $type) -> Option<$type> {
                let rest = (b != 0).then(|| a.wrapping_rem(b))?;
                Some(if rest != 0 && (rest < 0) != (b < 0) { rest + b } else { rest })
            }
            const BITS: $type = <$type>::BITS as $type;
            match function {
                Binary::Add => lanes!(|a, b: $type| a.wrapping_add(b)),
                Binary::Sub => lanes!(|a, b: $type| a.wrapping_sub(b)),
                Binary::Mul => lanes!(|a, b: $type| a.wrapping_mul(b)),
                Binary::And => lanes!(|a, b: $type| a & b),
                Binary::Or => lanes!(|a, b: $type| a | b),
                Binary::Xor => lanes!(|a, b: $type| a ^ b),
                Binary::Eq => lanes!(wide |a: $type, b: $type, _c: ()| truth(a == b)),
                Binary::Shl => lanes!(|a, b: $type| if (0..BITS).contains(&b) { a << b } else { 0 }),
                // The rest would take the highest bit for a sign.
                _ if dtype == DType::U64 => return None,
                Binary::Shr => lanes!(|a, b: $type| a >> if (0..BITS).contains(&b) { b } else { BITS - 1 }),
                Binary::Min => lanes!(|a, b: $type| a.min(b)),
                Binary::Max => lanes!(|a, b: $type| a.max(b)),
                Binary::Lt => lanes!(|a, b: $type| truth(a < b)),
                Binary::Le => lanes!(|a, b: $type| truth(a <= b)),
                Binary::Div => routine!(|call| one_by_one::<$type>(call, |a, b| (b != 0).then(|| a.wrapping_div(b)))),
                Binary::Rem => routine!(|call| one_by_one::<$type>(call, |a, b| (b != 0).then(|| a.wrapping_rem(b)))),
                Binary::Mod => routine!(|call| one_by_one(call, modulo)),
                Binary::Pow => return None,
            }
        }};
    }
    Some(match Lane::of(dtype) {
        Lane::F32 => match function {
            Binary::Add => vectors!(|s, a, b| s.add(a, b)),
            Binary::Sub => vectors!(|s, a, b| s.sub(a, b)),
            Binary::Mul | Binary::And => vectors!(|s, a, b| s.mul(a, b)),
            Binary::Div => vectors!(|s, a, b| s.div(a, b)),
            Binary::Min => vectors!(|s, a, b| s.select(s.eq(a, a), s.min(a, b), a)),
            Binary::Max | Binary::Or => vectors!(|s, a, b| s.select(s.eq(a, a), s.max(a, b), a)),
            Binary::Xor => vectors!(|s, a, b| s.xor(a, b)),
            Binary::Eq => vectors!(|s, a, b| truths(s, s.eq(a, b))),
            Binary::Lt => vectors!(|s, a, b| truths(s, s.lt(a, b))),
            Binary::Le => vectors!(|s, a, b| truths(s, s.le(a, b))),
            Binary::Pow => lanes!(wide |a: f32, b: f32, _c: ()| math::double::pow(a, b)),
            Binary::Rem => routine!(|call| one_by_one::<f32>(call, |a, b| Some(a % b))),
            _ => return None,
        },
        Lane::F64 => match function {
            Binary::Add => lanes!(|a, b: f64| a + b),
            Binary::Sub => lanes!(|a, b: f64| a - b),
            Binary::Mul => lanes!(|a, b: f64| a * b),
            Binary::Div => lanes!(|a, b: f64| a / b),
            Binary::Min => lanes!(|a, b: f64| if a < b || a.is_nan() { a } else { b }),
            Binary::Max => lanes!(|a, b: f64| if a > b || a.is_nan() { a } else { b }),
            Binary::Eq => lanes!(|a, b: f64| truth(a == b)),
            Binary::Lt => lanes!(|a, b: f64| truth(a < b)),
            Binary::Le => lanes!(|a, b: f64| truth(a <= b)),
            Binary::Pow => routine!(|call| one_by_one::<f64>(call, |a, b| Some(libm::pow(a, b)))),
            Binary::Rem => routine!(|call| one_by_one::<f64>(call, |a, b| Some(a % b))),
            _ => return None,
        },
        Lane::I32 => integers!(i32),
        Lane::I64 => integers!(i64),
    })
}

pub(super) fn is_nonzero(lane: Lane) -> Routine {
    match lane {
        Lane::F32 => lanes!(|a: f32| truth(a != 0.0)),
        Lane::F64 => lanes!(|a: f64| truth(a != 0.0)),
        Lane::I32 => lanes!(|a: i32| truth(a != 0)),
        Lane::I64 => lanes!(|a: i64| truth(a != 0)),
    }
}

/// Rust's `as` between lane types, unless they are the same.
pub(super) fn convert(from: Lane, to: Lane) -> Option<Routine> {
    Some(match (from, to) {
        (Lane::F32, Lane::F64) => lanes!(wide |a: f32| f64::from(a)),
        (Lane::F32, Lane::I32) => lanes!(|a: f32| a as i32),
        (Lane::F32, Lane::I64) => lanes!(|a: f32| a as i64),
        (Lane::F64, Lane::F32) => lanes!(wide |a: f64| a as f32),
        (Lane::F64, Lane::I32) => lanes!(|a: f64| a as i32),
        (Lane::F64, Lane::I64) => lanes!(|a: f64| a as i64),
        (Lane::I32, Lane::F32) => vectors!(|s, a| s.to_f32(s.to_bits(a))),
        (Lane::I32, Lane::F64) => lanes!(|a: i32| f64::from(a)),
        (Lane::I32, Lane::I64) => lanes!(|a: i32| i64::from(a)),
        (Lane::I64, Lane::F32) => lanes!(|a: i64| a as f32),
        (Lane::I64, Lane::F64) => lanes!(|a: i64| a as f64),
        (Lane::I64, Lane::I32) => lanes!(|a: i64| a as i32),
        _ => return None,
    })
}

/// From `dtype` to its lane type, unless that has the same bits.
pub(super) fn widen(dtype: DType) -> Option<Routine> {
    Some(match dtype {
        DType::Bool => lanes!(wide |a: u8| truth(a != 0)),
        DType::I8 => lanes!(wide |a: i8| i32::from(a)),
        DType::I16 => lanes!(|a: i16| i32::from(a)),
        DType::U16 => lanes!(|a: u16| i32::from(a)),
        DType::U32 => lanes!(|a: u32| i64::from(a)),
        DType::BF16 => lanes!(wide |a: u16| u32::from(a) << 16),
        DType::F16 => routine!(|call| {
            dispatch!(call.isa, |s| convert_f16::<_, true>(s, call));
            Ok(())
        }),
        _ if dtype.size() == 1 => lanes!(wide |a: u8| i32::from(a)),
        _ => return None,
    })
}

/// From the lane type of `dtype` to `dtype`, unless that has the same bits.
pub(super) fn narrow(dtype: DType) -> Option<Routine> {
    Some(match dtype {
        DType::Bool => lanes!(wide |a: f32| u8::from(a != 0.0)),
        DType::I16 | DType::U16 => lanes!(|a: i32| a as u16),
        DType::U32 => lanes!(|a: i64| a as u32),
        DType::BF16 => routine!(|call| {
            let &Call { rows, columns, inputs: [&input, ..], output: &output, .. } = call;
            narrow_to_bf16(call.isa, input, output, rows, columns);
            Ok(())
        }),
        DType::F16 => routine!(|call| {
            dispatch!(call.isa, |s| convert_f16::<_, false>(s, call));
            Ok(())
        }),
        _ if dtype.size() == 1 => lanes!(wide |a: i32| a as u8),
        _ => return None,
    })
}

#[inline(always)]
unsafe fn convert_f16<S: Simd, const WIDEN: bool>(s: S, call: &Call<'_>) {
    let &Call { rows, columns, inputs: [&input, ..], output: &output, .. } = call;
    for row in 0..rows {
        // SAFETY: each row has these lanes, or a chunk where its stride is zero.
        unsafe {
            for column in (0..columns / S::LANES).map(|vector| vector * S::LANES) {
                let (from, to) = (input.at(row, column), output.at(row, column));
                if WIDEN {
                    s.store(to.cast(), s.load_f16(from.cast()))
                } else {
                    s.store_f16(to.cast(), s.load(from.cast()))
                }
            }
            for column in columns - columns % S::LANES..columns {
                let (from, to) = (input.at(row, column), output.at(row, column));
                match WIDEN {
                    true => to.cast::<f32>().write_unaligned(from.cast::<f16>().read_unaligned().to_f32()),
                    false => to.cast::<f16>().write_unaligned(f16::from_f32(from.cast::<f32>().read_unaligned())),
                }
            }
        }
    }
}
