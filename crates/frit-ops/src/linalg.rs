//! Determinants and inverses, by Gaussian elimination with partial pivoting.

use frit_ir::{CustomOp, DType, Limits, Result, Tensor};

/// Takes square `f64` matrices, and gives the determinant of each.
pub struct Determinant;

/// Takes square `f64` matrices, and gives the inverse of each.
pub struct Inverse;

/// Clears what lies below the diagonal of `size` rows of `width` columns, and gives the determinant.
fn eliminate(matrix: &mut [f64], size: usize, width: usize, limits: &Limits) -> Result<f64> {
    let mut product = 1.0;
    for step in 0..size {
        limits.check_time()?;
        let magnitude = |row: usize| matrix[row * width + step].abs();
        let best = (step..size).max_by(|&a, &b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(step);
        let (pivots, below) = matrix[step * width..].split_at_mut(width);
        if best != step {
            pivots.swap_with_slice(&mut below[(best - step - 1) * width..][..width]);
            product = -product;
        }
        if pivots[step] == 0.0 {
            return Ok(0.0);
        }
        product *= pivots[step];
        for row in below.chunks_exact_mut(width) {
            let factor = row[step] / pivots[step];
            row.iter_mut().zip(&*pivots).skip(step).for_each(|(element, pivot)| *element -= factor * pivot);
        }
    }
    Ok(product)
}

impl CustomOp for Inverse {
    fn name(&self) -> &str {
        "Inverse"
    }

    /// A singular matrix divides by zero, and so gives infinities and NaNs, as in ONNX Runtime.
    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (x, size) = (&inputs[0], inputs[0].shape()[inputs[0].rank() - 1]);
        let (values, mut inverses) = (x.values::<f64>()?, Tensor::zeros(DType::F64, x.shape(), limits)?);
        if values.is_empty() {
            return Ok(vec![inverses]);
        }
        // Each matrix with the identity beside it.
        let width = 2 * size;
        let mut both = limits.holding(x.bytes().len()).filled(0.0, size * width, "a copy of the matrix")?;
        let results = inverses.bytes_mut()?.as_chunks_mut().0.chunks_exact_mut(size * size);
        for (matrix, result) in values.chunks_exact(size * size).zip(results) {
            both.fill(0.0);
            for (at, (row, given)) in both.chunks_exact_mut(width).zip(matrix.chunks_exact(size)).enumerate() {
                row[..size].copy_from_slice(given);
                row[size + at] = 1.0;
            }
            eliminate(&mut both, size, width, limits)?;
            for step in (0..size).rev() {
                limits.check_time()?;
                let (above, row) = both[..(step + 1) * width].split_at_mut(step * width);
                let (pivot, solved) = (row[step], &mut row[size..]);
                solved.iter_mut().for_each(|element| *element /= pivot);
                for other in above.chunks_exact_mut(width) {
                    let factor = other[step];
                    other[size..].iter_mut().zip(&*solved).for_each(|(element, known)| *element -= factor * known);
                }
            }
            let solved = both.chunks_exact(width).flat_map(|row| &row[size..]);
            result.iter_mut().zip(solved).for_each(|(bytes, element)| *bytes = element.to_le_bytes());
        }
        Ok(vec![inverses])
    }
}

impl CustomOp for Determinant {
    fn name(&self) -> &str {
        "Det"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (batch, matrix) = inputs[0].shape().split_at(inputs[0].rank() - 2);
        let (size, values) = (matrix[0], inputs[0].values::<f64>()?);
        let mut matrix = limits.filled(0.0, values.len().min(size * size), "a copy of the matrix")?;
        let determinant = |at: usize| {
            matrix.copy_from_slice(&values[at * size * size..][..size * size]);
            eliminate(&mut matrix, size, size, limits).map(Into::into)
        };
        Ok(vec![Tensor::from_fn(DType::F64, batch, limits, determinant)?])
    }
}
