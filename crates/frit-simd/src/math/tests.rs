use std::f64::consts::{FRAC_2_PI, SQRT_2};

use crate::{Isa, Simd, dispatch};

/// Special values, a dense sweep of where functions bend, and a sparse one of all bit patterns.
fn arguments() -> Vec<f32> {
    let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN, 1.0];
    let dense = (-40_000..40_000).map(|i| i as f32 * 3.7e-4).chain((-11_000..11_000).map(|i| i as f32 * 0.012));
    let roots = (0..6000).map(|i| (f64::from(i) * std::f64::consts::FRAC_PI_2) as f32);
    let sparse = (0..u32::MAX).step_by(40_009).map(f32::from_bits);
    let mut all: Vec<_> = special.into_iter().chain(dense).chain(roots).chain(sparse).collect();
    all.resize(all.len().next_multiple_of(16), 0.5);
    all
}

/// Asserts that `actual` is within four units in the last place of `expected`, or within `absolute`.
fn assert_close(name: &str, x: f32, actual: f32, expected: f64, absolute: f64) {
    let rounded = expected as f32;
    let unit = f64::from(rounded.abs().next_up() - rounded.abs());
    let close = match rounded {
        _ if rounded.is_nan() => actual.is_nan(),
        _ if expected == 0.0 && absolute == 0.0 => actual.to_bits() == rounded.to_bits(),
        _ => actual == rounded || (f64::from(actual) - expected).abs() <= absolute.max(4.0 * unit),
    };
    assert!(close, "{name}({x:e}) is {actual:e}, not {expected:e}");
}

macro_rules! accuracy {
    ($($name:ident($x:ident) = $expected:expr, if $domain:expr, or within $absolute:expr;)*) => {$(
        #[test]
        fn $name() {
            let arguments = arguments();
            for isa in Isa::for_tests() {
                let mut results = arguments.clone();
                for lanes in results.chunks_exact_mut(isa.lanes()) {
                    // SAFETY: the chunk is one vector long.
                    dispatch!(isa, |s| unsafe { s.store(lanes.as_mut_ptr(), super::$name(s, s.load(lanes.as_ptr()))) });
                }
                let name = format!("{isa} {}", stringify!($name));
                for (&argument, &actual) in arguments.iter().zip(&results) {
                    let $x = f64::from(argument);
                    if $domain || $x.is_nan() {
                        assert_close(&name, argument, actual, $expected, $absolute);
                    }
                }
            }
        }
    )*};
}

accuracy! {
    exp(x) = x.exp(), if true, or within 0.0;
    exp_nonpositive(x) = x.exp(), if x <= 88.0, or within 1e-38;
    exp2_nonpositive(x) = x.exp2(), if x <= 127.0, or within 1e-38;
    exp_m1_nonpositive(x) = x.exp_m1(), if x <= 88.0, or within 1e-45;
    log(x) = x.ln(), if true, or within 0.0;
    tanh(x) = x.tanh(), if true, or within 0.0;
    sigmoid(x) = 1.0 / (1.0 + (-x).exp()), if true, or within 1e-38;
    silu(x) = x / (1.0 + (-x).exp()), if true, or within 1e-36;
    softplus(x) = x.max(0.0) + (-x.abs()).exp().ln_1p(), if true, or within 1e-38;
    erf(x) = libm::erf(x), if true, or within 0.0;
    gelu(x) = x * 0.5 * libm::erfc(-x / SQRT_2), if true, or within (4e-6 * x.abs()).min(3e-7) + 1e-45;
    gelu_tanh(x) = x * 0.5 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()), if true,
        or within if x < -0.5 { 1e-7 } else { 0.0 };
    sin(x) = x.sin(), if true, or within 0.0;
    cos(x) = x.cos(), if true, or within 0.0;
    tan(x) = libm::tan(x), if true, or within 0.0;
    asin(x) = libm::asin(x), if true, or within 0.0;
    acos(x) = libm::acos(x), if true, or within 0.0;
    atan(x) = libm::atan(x), if true, or within 0.0;
    sinh(x) = libm::sinh(x), if true, or within 0.0;
    cosh(x) = libm::cosh(x), if true, or within 0.0;
    asinh(x) = libm::asinh(x), if true, or within 0.0;
    acosh(x) = if x < 1.0 { f64::NAN } else { libm::acosh(x) }, if true, or within 0.0;
    atanh(x) = libm::atanh(x), if true, or within 0.0;
}
