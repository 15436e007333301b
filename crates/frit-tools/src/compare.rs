//! Decides whether an output is the expected one.

use std::fmt;

use frit_ir::{DType, List, Scalar, Tensor};

use crate::Value;
use crate::outputs::type_of;

/// How far a float may be from the expected one. Everything else must be equal.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    /// Each element is within `absolute + relative * |expected|`.
    ///
    /// By default they are 1e-5 and 1e-3, or both 1e-2 for types of 16 bits and fewer.
    Elementwise {
        /// Replaces the default for every type.
        relative: Option<f64>,
        /// Replaces the default for every type.
        absolute: Option<f64>,
    },
    /// The L2 norm of the difference is at most this share of the expected tensor's.
    Norm(f64),
}

impl fmt::Display for Tolerance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = |bound: &Option<f64>| bound.map_or_else(|| "the usual".to_owned(), |bound| format!("{bound:e}"));
        match self {
            Self::Elementwise { relative, absolute } => {
                write!(f, "{} rtol and {} atol", bound(relative), bound(absolute))
            }
            Self::Norm(share) => write!(f, "an L2 error of {share:e}"),
        }
    }
}

/// Says how `got` differs from `expected`, unless it is within the tolerance. NaNs and infinities must match.
pub fn difference(got: &Value, expected: &Value, tolerance: Tolerance) -> Option<String> {
    match (got, expected) {
        (Value::Tensor(a), Value::Tensor(b)) if a.dtype() == b.dtype() && a.shape() == b.shape() => {
            tensor_difference(a, b, tolerance)
        }
        (Value::Sequence(a), Value::Sequence(b)) if a.len() == b.len() => {
            a.iter().zip(b).enumerate().find_map(|(position, (a, b))| {
                let found = difference(&a.clone().into(), &b.clone().into(), tolerance)?;
                Some(format!("element {position}: {found}"))
            })
        }
        // A sequence of no maps has no keys to compare.
        (Value::Map([_, a]), Value::Map([_, b]))
            if a.rank() == 2 && b.rank() == 2 && a.shape()[0] + b.shape()[0] == 0 =>
        {
            None
        }
        (Value::Map(a), Value::Map(b)) => ["keys", "values"].iter().zip(a.iter().zip(b)).find_map(|(part, (a, b))| {
            Some(format!("its {part}: {}", difference(&a.clone().into(), &b.clone().into(), tolerance)?))
        }),
        (Value::Optional(Some(a)), Value::Optional(Some(b))) => difference(a, b, tolerance),
        (Value::Optional(None), Value::Optional(None)) => None,
        _ => Some(format!("it is {}, not {}", type_of(got), type_of(expected))),
    }
}

fn tensor_difference(got: &Tensor, expected: &Tensor, tolerance: Tolerance) -> Option<String> {
    if let (Ok(strings), Ok(others)) = (got.strings(), expected.strings()) {
        let mut wrong = strings.zip(others).enumerate().filter(|(_, (a, b))| a != b);
        let (position, (a, b)) = wrong.next()?;
        let (count, place) = (wrong.count() + 1, index_of(position, got.shape()));
        return Some(format!("{count} of {} strings differ; at {} it is {a:?}, not {b:?}", got.count(), List(&place)));
    }
    let pairs = || got.scalars().zip(expected.scalars());
    let error = relative_error(pairs());
    let mut wrong = pairs().enumerate().filter(|&(_, (a, b))| !is_close(a, b, tolerance));
    let Some((position, (a, b))) = wrong.next() else {
        return match tolerance {
            Tolerance::Norm(bound) if error > bound => Some(format!("the L2 error is {error:.1e}, over {bound:e}")),
            _ => None,
        };
    };
    let (count, place) = (wrong.count() + 1, index_of(position, got.shape()));
    let has_norm = got.dtype().is_float() && a.to_f64().is_finite() && b.to_f64().is_finite();
    let norm = if has_norm { format!(" (L2 error {error:.1e})") } else { String::new() };
    Some(format!("{count} of {} values differ{norm}; at {} it is {a}, not {b}", got.count(), List(&place)))
}

fn is_close(got: Scalar, expected: Scalar, tolerance: Tolerance) -> bool {
    if !got.dtype().is_float() {
        return got == expected;
    }
    let (a, b) = (got.to_f64(), expected.to_f64());
    match tolerance {
        _ if !a.is_finite() || !b.is_finite() => a == b || a.is_nan() && b.is_nan(),
        Tolerance::Norm(_) => true,
        Tolerance::Elementwise { relative, absolute } => {
            let usual = if matches!(got.dtype(), DType::F32 | DType::F64) { (1e-3, 1e-5) } else { (1e-2, 1e-2) };
            (a - b).abs() <= absolute.unwrap_or(usual.1) + relative.unwrap_or(usual.0) * b.abs()
        }
    }
}

/// The L2 norm of the difference over that of the expected values, where both are finite.
pub(crate) fn relative_error(pairs: impl Iterator<Item = (Scalar, Scalar)>) -> f64 {
    let finite = pairs.map(|(a, b)| (a.to_f64(), b.to_f64())).filter(|(a, b)| a.is_finite() && b.is_finite());
    let (error, norm) = finite.fold((0f64, 0f64), |(error, norm), (a, b)| (error.hypot(a - b), norm.hypot(b)));
    if error == 0.0 { 0.0 } else { error / norm }
}

fn index_of(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = vec![0; shape.len()];
    for (at, length) in index.iter_mut().zip(shape).rev() {
        (*at, position) = (position % length, position / length);
    }
    index
}

#[cfg(test)]
mod tests {
    use super::*;

    const USUAL: Tolerance = Tolerance::Elementwise { relative: None, absolute: None };

    fn differs(got: impl Into<Scalar>, expected: impl Into<Scalar>, tolerance: Tolerance) -> bool {
        difference(&Tensor::scalar(got).into(), &Tensor::scalar(expected).into(), tolerance).is_some()
    }

    #[test]
    fn the_tolerance_depends_on_the_type() {
        assert!(!differs(1.0009f32, 1f32, USUAL) && differs(1.002f32, 1f32, USUAL));
        let half = |value| Scalar::from_f64(DType::F16, value);
        assert!(!differs(half(1.015), half(1.0), USUAL) && differs(half(1.03), half(1.0), USUAL));
        assert!(differs(i64::MAX, i64::MAX - 1, Tolerance::Norm(1.0)) && differs(1f32, 1f64, USUAL));
    }

    #[test]
    fn nans_and_infinities_must_match() {
        for tolerance in [USUAL, Tolerance::Norm(1.0)] {
            assert!(!differs(f32::NAN, f32::NAN, tolerance) && !differs(f32::INFINITY, f32::INFINITY, tolerance));
            assert!(differs(f32::NAN, 1f32, tolerance) && differs(1f32, f32::INFINITY, tolerance));
        }
    }

    #[test]
    fn strings_and_keys_are_compared_by_their_text() {
        let map = |keys| {
            Value::Map([
                Tensor::from_strings(&[2], keys, &Default::default()).unwrap(),
                Tensor::vector(vec![1f32, 2.0]),
            ])
        };
        assert_eq!(difference(&map(["a", "b"]), &map(["a", "b"]), USUAL), None);
        let report = difference(&map(["a", "b"]), &map(["a", "c"]), USUAL).unwrap();
        assert_eq!(report, r#"its keys: 1 of 2 strings differ; at [1] it is "b", not "c""#);
    }

    #[test]
    fn a_difference_says_where_and_how_much() {
        let matrix = |values: [f32; 4]| Tensor::new(&[2, 2], values.to_vec()).unwrap().into();
        let (got, expected) = (matrix([3.0, 4.0, 0.5, 0.0]), matrix([3.0, 4.0, 0.0, 0.0]));
        let report = |tolerance| difference(&got, &expected, tolerance);
        assert_eq!(report(USUAL).unwrap(), "1 of 4 values differ (L2 error 1.0e-1); at [1, 0] it is 0.5, not 0.0");
        assert_eq!(report(Tolerance::Norm(0.05)).unwrap(), "the L2 error is 1.0e-1, over 5e-2");
        assert_eq!(report(Tolerance::Norm(0.2)), None);
    }
}
