//! The logarithm of a running sum of exponentials.

use frit_ir::{CustomOp, Limits, Result, Scalar, Tensor};

/// No one shift keeps all prefixes in range, so this is no composition of a running sum.
pub struct LogCumSumExp {
    /// The axis that the sum runs along.
    pub axis: usize,
}

impl CustomOp for LogCumSumExp {
    fn name(&self) -> &str {
        "log_cum_sum_exp"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let x = &inputs[0];
        let (length, inner) = (x.shape()[self.axis], x.shape()[self.axis + 1..].iter().product::<usize>());
        let mut totals = limits.filled(0.0, inner.min(x.count()), "the running totals")?;
        let next = |index: usize| {
            let (value, total) = (x.get(index).to_f64(), &mut totals[index % inner]);
            *total = match *total - value {
                _ if (index / inner).is_multiple_of(length) || *total == value && value.is_infinite() => value,
                gap if gap > 0.0 => *total + (-gap).exp().ln_1p(),
                gap => value + gap.exp().ln_1p(),
            };
            Ok(Scalar::from(*total))
        };
        Ok(vec![Tensor::from_fn(x.dtype(), x.shape(), limits, next)?])
    }
}
