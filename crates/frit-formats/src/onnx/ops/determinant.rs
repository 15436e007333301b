//! Determinants.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Limits, Result, Tensor, Value, bail};

use super::Operator;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[Operator::one("Det", det).note("runs on the host, in f64")];

fn det(cx: &mut Context) -> Result<Value> {
    let (x, g) = (cx.input(0)?, &mut cx.graph);
    let ty = g.ty(x).clone();
    let Some((batch, [rows, columns])) = ty.shape.split_last_chunk() else {
        bail!(Invalid, "{ty} is not a matrix");
    };
    g.require_equal(rows, columns, "the matrices must be square")?;
    let (wide, shape) = (g.cast(x, DType::F64)?, batch.iter().cloned().map(Some).collect::<Vec<Option<Dim>>>());
    let y = cx.host(Arc::new(Determinant), &[wide], vec![(DType::F64, shape)])?[0];
    cx.graph.cast(y, ty.dtype)
}

struct Determinant;

/// Gaussian elimination with partial pivoting, which overwrites the matrix.
fn eliminate(matrix: &mut [f64], size: usize, limits: &Limits) -> Result<f64> {
    let mut product = 1.0;
    for step in 0..size {
        limits.check_time()?;
        let magnitude = |row: usize| matrix[row * size + step].abs();
        let best = (step..size).max_by(|&a, &b| magnitude(a).total_cmp(&magnitude(b))).unwrap_or(step);
        let (pivots, below) = matrix[step * size..].split_at_mut(size);
        if best != step {
            pivots.swap_with_slice(&mut below[(best - step - 1) * size..][..size]);
            product = -product;
        }
        if pivots[step] == 0.0 {
            return Ok(0.0);
        }
        product *= pivots[step];
        for row in below.chunks_exact_mut(size) {
            let factor = row[step] / pivots[step];
            row.iter_mut().zip(&*pivots).skip(step).for_each(|(element, pivot)| *element -= factor * pivot);
        }
    }
    Ok(product)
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
            eliminate(&mut matrix, size, limits).map(Into::into)
        };
        Ok(vec![Tensor::from_fn(DType::F64, batch, limits, determinant)?])
    }
}
