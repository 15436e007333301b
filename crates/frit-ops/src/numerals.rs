//! Numbers as text, and back.

use frit_ir::{CustomOp, DType, Limits, Result, Scalar, Tensor, error};

use super::text::excerpt;

/// Takes numbers, and gives strings.
pub struct FormatNumbers;

/// As C's `%.8g` prints it, which is how ONNX Runtime does.
fn format_float(number: f64) -> String {
    const DIGITS: i32 = 8;
    if !number.is_finite() {
        return if number.is_nan() { "NaN".into() } else { number.to_string().to_uppercase() };
    }
    let trimmed = |digits: &str| match digits.contains('.') {
        true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => digits.to_owned(),
    };
    let scientific = format!("{number:.*e}", DIGITS as usize - 1);
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    match exponent.parse::<i32>().unwrap_or_default() {
        exponent @ -4..DIGITS => trimmed(&format!("{number:.*}", (DIGITS - 1 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trimmed(mantissa)),
    }
}

impl CustomOp for FormatNumbers {
    fn name(&self) -> &str {
        "FormatNumbers"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let is_float = inputs[0].dtype().is_float();
        let format = |x: Scalar| if is_float { format_float(x.to_f64()) } else { x.to_i128().to_string() };
        Ok(vec![Tensor::from_strings(inputs[0].shape(), inputs[0].scalars().map(format), limits)?])
    }
}

/// Takes strings, and gives numbers of this type. An integer type drops a fraction.
pub struct ParseNumbers(pub DType);

impl CustomOp for ParseNumbers {
    fn name(&self) -> &str {
        "ParseNumbers"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let mut strings = inputs[0].strings()?;
        let parse = |_| {
            let text = strings.next().unwrap_or_default().trim();
            match (text.parse::<i128>(), text.parse::<f64>()) {
                (Ok(whole), _) if !self.0.is_float() => Ok(Scalar::from_i128(self.0, whole)),
                (_, Ok(number)) => Ok(number.into()),
                _ => Err(error!(Input, "the string {:?} is not a number", excerpt(text))),
            }
        };
        Ok(vec![Tensor::from_fn(self.0, inputs[0].shape(), limits, parse)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn floats_print_with_eight_digits() {
        let numbers = [0.0, -2.5, 100.0, 0.1f32.into(), 1e-4, 1.5e-5, 12345678.0, 99999999.9, f64::NEG_INFINITY];
        assert_eq!(numbers.map(format_float).join(" "), "0 -2.5 100 0.1 0.0001 1.5e-05 12345678 1e+08 -INF");
    }
}
