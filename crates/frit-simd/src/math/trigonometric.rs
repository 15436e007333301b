//! The tangent, the inverse trigonometric functions, and the hyperbolic ones.

use std::f32::consts::{FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E, PI};

use super::{Arithmetic, exp_near_zero, log, or_when_huge, polynomial, subtract_ln2, subtract_pi, with_sign_of};

/// What `π / 2` has beyond its `f32`.
const FRAC_PI_2_REST: f32 = -4.371_139e-8;
/// From here on, adding one to a number or to its square changes nothing.
const LARGE: f32 = 1e9;

/// `x + x³ P(x²)`, given `x²`.
#[inline(always)]
fn odd<S: Arithmetic, const N: usize>(s: S, x: S::F32, square: S::F32, curve: [f32; N]) -> S::F32 {
    s.mul_add(s.mul(polynomial(s, square, curve), square), x, x)
}

/// `π / 2 - x`.
#[inline(always)]
fn complement<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    s.sub(s.splat(FRAC_PI_2), s.sub(x, s.splat(FRAC_PI_2_REST)))
}

/// The tangent.
#[inline(always)]
pub fn tan<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    const CURVE: [f32; 6] = [0.333_331_4, 0.133_392_04, 0.053_377_34, 0.024_552_999, 0.002_920_257_9, 0.009_505_008];
    let turns = s.mul(s.round(s.mul(x, s.splat(FRAC_2_PI))), s.splat(0.5));
    let r = subtract_pi(s, x, turns);
    let near = odd(s, r, s.mul(r, r), CURVE);
    let tangent = s.select(s.eq(turns, s.floor(turns)), near, s.div(s.splat(-1.0), near));
    or_when_huge(s, x, s.select(s.eq(x, s.zero()), x, tangent), f32::tan)
}

/// The inverse tangent.
#[inline(always)]
pub fn atan<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    const CURVE: [f32; 8] = [
        -0.333_331_53,
        0.199_937_73,
        -0.142_110_56,
        0.106_660_03,
        -0.075_522_1,
        0.043_211_814,
        -0.016_367_9,
        0.002_920_684_6,
    ];
    let (a, one) = (s.abs(x), s.splat(1.0));
    let is_steep = s.lt(one, a);
    let r = s.select(is_steep, s.div(one, a), a);
    let angle = odd(s, r, s.mul(r, r), CURVE);
    with_sign_of(s, s.select(is_steep, complement(s, angle), angle), x)
}

/// Whether `|x|` is above a half. Then `acos |x|`, and otherwise `asin |x|`.
#[inline(always)]
fn nearer_angle<S: Arithmetic>(s: S, x: S::F32) -> (S::Mask, S::F32) {
    const CURVE: [f32; 5] = [0.166_667_52, 0.074_952_975, 0.045_470_38, 0.024_179_501, 0.042_166_334];
    let (a, half) = (s.abs(x), s.splat(0.5));
    // acos a = 2 asin √((1 - a) / 2)
    let is_far = s.lt(half, a);
    let square = s.select(is_far, s.neg_mul_add(a, half, half), s.mul(a, a));
    let root = s.sqrt(square);
    (is_far, odd(s, s.select(is_far, s.add(root, root), a), square, CURVE))
}

/// The inverse sine.
#[inline(always)]
pub fn asin<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let (is_far, angle) = nearer_angle(s, x);
    with_sign_of(s, s.select(is_far, complement(s, angle), angle), x)
}

/// The inverse cosine.
#[inline(always)]
pub fn acos<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let (is_far, angle) = nearer_angle(s, x);
    let far = s.select(s.lt(x, s.zero()), s.sub(s.splat(PI), angle), angle);
    s.select(is_far, far, complement(s, with_sign_of(s, angle, x)))
}

/// `e^|x| / 2`, which is finite a little further than `e^|x|` is, and `e^-|x| / 2`.
#[inline(always)]
fn half_exponentials<S: Arithmetic>(s: S, x: S::F32) -> (S::F32, S::F32) {
    let a = s.min(s.splat(90.0), s.abs(x));
    let n = s.round(s.mul(a, s.splat(LOG2_E)));
    let rising = s.scale_by_pow2(exp_near_zero(s, subtract_ln2(s, a, n)), s.sub(n, s.splat(1.0)));
    (rising, s.div(s.splat(0.25), s.min(s.splat(LARGE), rising)))
}

/// The hyperbolic sine.
#[inline(always)]
pub fn sinh<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    const CURVE: [f32; 5] = [0.166_666_67, 0.008_333_32, 1.984_286e-4, 2.747_485_7e-6, 2.696_652_3e-8];
    let (a, (rising, falling)) = (s.abs(x), half_exponentials(s, x));
    with_sign_of(s, s.select(s.lt(a, s.splat(2.0)), odd(s, a, s.mul(a, a), CURVE), s.sub(rising, falling)), x)
}

/// The hyperbolic cosine.
#[inline(always)]
pub fn cosh<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let (rising, falling) = half_exponentials(s, x);
    s.add(rising, falling)
}

/// `ln(1 + x)`, with a first-order correction for what the sum rounds away.
#[inline(always)]
fn log_1p<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let (one, sum) = (s.splat(1.0), s.add(x, s.splat(1.0)));
    s.add(log(s, sum), s.select(s.lt(x, s.splat(LARGE)), s.div(s.sub(x, s.sub(sum, one)), sum), s.zero()))
}

/// `ln(1 + rest)`, or `ln 2a` where `a` is so large that `rest` may have overflowed.
#[inline(always)]
fn log_1p_or_of_twice<S: Arithmetic>(s: S, rest: S::F32, a: S::F32) -> S::F32 {
    let is_large = s.lt(s.splat(LARGE), a);
    s.add(log_1p(s, s.select(is_large, a, rest)), s.select(is_large, s.splat(LN_2), s.zero()))
}

/// The inverse hyperbolic sine.
#[inline(always)]
pub fn asinh<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let (a, one) = (s.abs(x), s.splat(1.0));
    let rest = s.mul_add(a, s.div(a, s.add(one, s.sqrt(s.mul_add(a, a, one)))), a);
    with_sign_of(s, log_1p_or_of_twice(s, rest, a), x)
}

/// The inverse hyperbolic cosine.
#[inline(always)]
pub fn acosh<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let above = s.sub(x, s.splat(1.0));
    let rest = s.add(above, s.sqrt(s.mul_add(above, above, s.add(above, above))));
    s.select(s.lt(above, s.zero()), s.splat(f32::NAN), log_1p_or_of_twice(s, rest, x))
}

/// The inverse hyperbolic tangent.
#[inline(always)]
pub fn atanh<S: Arithmetic>(s: S, x: S::F32) -> S::F32 {
    let a = s.abs(x);
    with_sign_of(s, s.mul(log_1p(s, s.div(s.add(a, a), s.sub(s.splat(1.0), a))), s.splat(0.5)), x)
}
