//! Converts arrays whose type is one of NumPy's defaults, and so probably an accident.

use frit_ir::{DType, Limits, Result, Tensor, ensure};

/// `tensor` in the type that an input wants, if nothing but float rounding is lost.
pub(crate) fn convert(name: &str, tensor: &Tensor, wanted: DType, limits: &Limits) -> Result<Tensor> {
    let found = tensor.dtype();
    let mismatch = format!("input {name:?} is {found}, but must be {wanted}");
    let accident = matches!(found, DType::F64 | DType::I32) || found == DType::I64 && wanted.is_integer();
    ensure!(accident && (wanted.has_arithmetic() || wanted == DType::Bool), Input, "{mismatch}");
    Tensor::from_fn(wanted, tensor.shape(), limits, |at| {
        let value = tensor.get(at);
        let converted = value.cast(wanted);
        let kept = match wanted.is_float() {
            true => converted.to_f64().is_finite() == value.to_f64().is_finite(),
            false => converted.to_i128() == value.to_i128() && value.to_f64().fract() == 0.0,
        };
        ensure!(kept, Input, "{mismatch}, which can't hold its value {value}");
        Ok(converted)
    })
}

#[cfg(test)]
mod tests {
    use frit_ir::Scalar;

    use super::*;

    #[test]
    fn only_float_rounding_may_be_lost() {
        let cases: [(Scalar, DType, Option<Scalar>); 11] = [
            (0.1f64.into(), DType::F32, Some(0.1f32.into())),
            (f64::NEG_INFINITY.into(), DType::F32, Some(f32::NEG_INFINITY.into())),
            (1e300.into(), DType::F32, None),
            (3.0f64.into(), DType::I64, Some(3i64.into())),
            (3.5f64.into(), DType::I64, None),
            (f64::NAN.into(), DType::I64, None),
            (2f64.powi(63).into(), DType::I64, None),
            ((-7i32).into(), DType::I64, Some((-7i64).into())),
            ((-7i32).into(), DType::U8, None),
            (2i32.into(), DType::Bool, None),
            (3f32.into(), DType::I64, None),
        ];
        for (value, dtype, wanted) in cases {
            let converted = convert("x", &Tensor::scalar(value), dtype, &Limits::default());
            assert_eq!(converted.ok(), wanted.map(Tensor::scalar), "{value:?} to {dtype}");
        }
    }
}
