//! Counts n-grams and skip-grams of integer tokens.

use frit_ir::{CustomOp, DType, Limits, Result, Tensor};
use rustc_hash::FxHashMap;

/// Takes `i64[rows, tokens]`, and gives `f32[rows, width]`.
pub struct NgramCounter {
    /// The column of each n-gram that is counted.
    pub columns: FxHashMap<Vec<i64>, usize>,
    /// The number of columns.
    pub width: usize,
    /// The lengths that those n-grams have.
    pub lengths: Vec<usize>,
    /// The most tokens that may lie between two of an n-gram.
    pub skip: usize,
}

impl CustomOp for NgramCounter {
    fn name(&self) -> &str {
        "CountNgrams"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (tokens, rows, count) = (inputs[0].values::<i64>()?, inputs[0].shape()[0], inputs[0].shape()[1]);
        let (mut result, mut gram) = (Tensor::zeros(DType::F32, &[rows, self.width], limits)?, Vec::new());
        let counts = result.bytes_mut()?.as_chunks_mut().0;
        for (row, tokens) in tokens.chunks_exact(count.max(1)).enumerate() {
            for &length in &self.lengths {
                for step in 1..=if length == 1 { 1 } else { self.skip.min(count) + 1 } {
                    limits.check_time()?;
                    for span in tokens.windows((length - 1) * step + 1) {
                        gram.clear();
                        gram.extend(span.iter().step_by(step));
                        if let Some(column) = self.columns.get(&gram) {
                            let bytes = &mut counts[row * self.width + column];
                            *bytes = (f32::from_le_bytes(*bytes) + 1.0).to_le_bytes();
                        }
                    }
                }
            }
        }
        Ok(vec![result])
    }
}
