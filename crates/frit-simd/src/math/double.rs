//! The commonest functions of `f64`, within four units in the last place.
//!
//! They have no branches or calls, so the compiler turns a loop over them into vectors. The series are Taylor's.

use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Adding this rounds a small number to a whole `n`, and leaves the biased exponent of `2^n` in the low bits.
const ROUND_TO_EXPONENT: f64 = 6_755_399_441_055_744.0 + 1023.0;
/// The leading bits of ln 2, few enough that its products with exponents are exact, and the rest.
const LN_2_PARTS: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
const MANTISSA_BITS: u32 = f64::MANTISSA_DIGITS - 1;

/// Even and odd powers are summed apart, which halves the chain of dependent instructions.
#[inline(always)]
fn polynomial<const N: usize>(x: f64, pairs: [[f64; 2]; N]) -> f64 {
    let (square, [mut even, mut odd]) = (x * x, pairs[N - 1]);
    for power in (0..N - 1).rev() {
        (even, odd) = (even * square + pairs[power][0], odd * square + pairs[power][1]);
    }
    even + odd * x
}

/// `x` rounded to a whole `n`, and `2^n`.
#[inline(always)]
fn nearest_power(x: f64) -> (f64, f64) {
    let rounded = x + ROUND_TO_EXPONENT;
    (rounded - ROUND_TO_EXPONENT, f64::from_bits(rounded.to_bits() << MANTISSA_BITS))
}

/// `e^(x - n ln 2) - 1`, where that exponent is at most `ln(2) / 2` in size.
#[inline(always)]
fn reduced_exp_m1(x: f64, n: f64) -> f64 {
    const INVERSE_FACTORIALS: [[f64; 2]; 6] = {
        let (mut terms, mut factorial, mut at) = ([[0.0; 2]; 6], 1.0, 0);
        while at < 12 {
            factorial *= (at + 2) as f64;
            terms[at / 2][at % 2] = 1.0 / factorial;
            at += 1;
        }
        terms
    };
    let r = x - n * LN_2_PARTS[0] - n * LN_2_PARTS[1];
    r + r * r * polynomial(r, INVERSE_FACTORIALS)
}

/// `e^x`.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let x = x.clamp(-746.0, 710.0);
    let (n, _) = nearest_power(x * LOG2_E);
    // Two steps keep each factor a normal number.
    let (half, first) = nearest_power(0.5 * n);
    (1.0 + reduced_exp_m1(x, n)) * first * nearest_power(n - half).1
}

/// `1 / (1 + e^-x)`.
#[inline(always)]
pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + exp(-x))
}

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh(x: f64) -> f64 {
    let exponent = -2.0 * x.abs().clamp(0.0, 20.0);
    let (n, power) = nearest_power(exponent * LOG2_E);
    let exp_m1 = reduced_exp_m1(exponent, n) * power + (power - 1.0);
    (exp_m1 / (exp_m1 + 2.0)).copysign(x)
}

/// The natural logarithm, as `ln(1 + m) = 2 atanh(m / (2 + m))`.
#[inline(always)]
pub fn log(x: f64) -> f64 {
    const SCALE: f64 = (1u64 << MANTISSA_BITS) as f64;
    const SERIES: [[f64; 2]; 5] = [
        [2.0 / 3.0, 2.0 / 5.0],
        [2.0 / 7.0, 2.0 / 9.0],
        [2.0 / 11.0, 2.0 / 13.0],
        [2.0 / 15.0, 2.0 / 17.0],
        [2.0 / 19.0, 2.0 / 21.0],
    ];
    let (normal, bias) = if x < f64::MIN_POSITIVE { (x * SCALE, 1023.0 + 52.0) } else { (x, 1023.0) };
    // x = 2^n (1 + m), with 1 + m between the square roots of one half and two.
    let shifted = normal.to_bits().wrapping_add(1f64.to_bits() - FRAC_1_SQRT_2.to_bits());
    let n = f64::from_bits(SCALE.to_bits() | shifted >> MANTISSA_BITS) - (SCALE + bias);
    let m = f64::from_bits((shifted & ((1 << MANTISSA_BITS) - 1)) + FRAC_1_SQRT_2.to_bits()) - 1.0;
    let (ratio, half_square) = (m / (2.0 + m), 0.5 * m * m);
    let small = ratio * (half_square + ratio * ratio * polynomial(ratio * ratio, SERIES)) + n * LN_2_PARTS[1];
    let finite = n * LN_2_PARTS[0] + (m - (half_square - small));
    let otherwise = if x == 0.0 { f64::NEG_INFINITY } else { f64::NAN };
    let positive = if x == f64::INFINITY { x } else { finite };
    if x > 0.0 { positive } else { otherwise }
}

/// `base` to the power of `exponent`, with the special cases of C's `powf`. It is the nearest `f32`, but for ties.
#[inline(always)]
pub fn pow(base: f32, exponent: f32) -> f32 {
    let size = exp(f64::from(exponent) * log(base.abs().into())) as f32;
    let is_whole = |x: f32| x.trunc() == x;
    let is_negative = base.is_sign_negative() & is_whole(exponent) & !is_whole(0.5 * exponent);
    let is_complex = (base < 0.0) & base.is_finite() & !is_whole(exponent);
    let size = if (exponent == 0.0) | (base.abs() == 1.0) { 1.0 } else { size };
    let signed = if is_negative { -size } else { size };
    if is_complex { f32::NAN } else { signed }
}

#[cfg(test)]
mod tests {
    #[test]
    fn powers_are_those_of_the_c_library() {
        let special = [0.0, 0.5, 1.0, 2.0, 3.0, 1e-45, 8_388_609.0, 16_777_218.0, f32::MAX, f32::INFINITY, f32::NAN];
        let spread = (0..0x7f80_0000).step_by(0x61_c3d1).map(f32::from_bits);
        let numbers = Vec::from_iter(special.into_iter().chain(spread).flat_map(|x| [x, -x]));
        for (&base, &exponent) in numbers.iter().flat_map(|base| std::iter::repeat(base).zip(&numbers)) {
            let (actual, expected) = (super::pow(base, exponent), libm::pow(base.into(), exponent.into()) as f32);
            let is_same = actual.to_bits() == expected.to_bits() || actual.is_nan() && expected.is_nan();
            assert!(is_same, "{base:e} to the {exponent:e} is {actual:e}, not {expected:e}");
        }
    }

    #[test]
    fn each_is_within_four_units_in_the_last_place() {
        type Function = fn(f64) -> f64;
        let special = [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, f64::MAX, f64::MIN, 1.0, 5e-324];
        let dense = [3.7e-5, 0.0191].into_iter().flat_map(|step| (-40_000..40_000).map(move |i| f64::from(i) * step));
        let sparse = (0..u64::MAX).step_by(0x5a17_c3d1_9e37).map(f64::from_bits);
        let functions: [(Function, Function); 4] = [
            (super::exp, libm::exp),
            (super::log, libm::log),
            (super::tanh, libm::tanh),
            (super::sigmoid, |x| 1.0 / (1.0 + libm::exp(-x))),
        ];
        for x in special.into_iter().chain(dense).chain(sparse) {
            for (number, (actual, expected)) in functions.map(|(own, exact)| (own(x), exact(x))).into_iter().enumerate()
            {
                let is_close =
                    actual.to_bits().abs_diff(expected.to_bits()) <= 4 && actual.is_finite() == expected.is_finite();
                assert!(
                    is_close || actual.is_nan() && expected.is_nan(),
                    "function {number} of {x:e} is {actual:e}, not {expected:e}"
                );
            }
        }
    }
}
