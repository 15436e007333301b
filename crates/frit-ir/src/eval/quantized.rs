//! Block-quantized weights.

use super::matmul::matmul;
use super::walk::Clock;
use crate::quant::QuantFormat;
use crate::{DType, Result, Tensor};

pub(super) fn dequantize(format: &QuantFormat, blocks: &Tensor, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let (mut weights, elements) = (vec![0.0; format.block()], out.bytes_mut()?.as_chunks_mut().0);
    for (block, elements) in blocks.bytes().chunks_exact(format.bytes()).zip(elements.chunks_exact_mut(weights.len())) {
        format.decode(block, &mut weights);
        elements.iter_mut().zip(&weights).for_each(|(element, weight)| *element = weight.to_le_bytes());
        clock.tick(weights.len())?;
    }
    Ok(())
}

pub(super) fn quantized_matmul(
    format: &QuantFormat,
    [a, blocks]: [&Tensor; 2],
    grid: Option<[&Tensor; 2]>,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (n, k) = (blocks.shape()[0], a.shape()[a.rank() - 1]);
    let mut b = Tensor::zeros(DType::F32, &[&vec![1; a.rank() - 2][..], &[k, n]].concat(), clock.limits)?;
    let (mut weights, elements) = (vec![0.0; k], b.bytes_mut()?.as_chunks_mut().0);
    for (column, row) in blocks.bytes().chunks_exact(blocks.shape()[1]).enumerate() {
        format.decode(row, &mut weights);
        let mut combine = |parameters: &Tensor, function: fn(f32, f32) -> f32| {
            let groups = parameters.shape()[1];
            for (group, weights) in weights.chunks_exact_mut(k / groups).enumerate() {
                let parameter = parameters.get(column * groups + group).to_f64() as f32;
                weights.iter_mut().for_each(|weight| *weight = function(*weight, parameter));
            }
        };
        if let Some([zero, scale]) = grid {
            combine(zero, |level, zero| level - zero);
            combine(scale, |steps, scale| steps * scale);
        }
        weights.iter().enumerate().for_each(|(row, weight)| elements[row * n + column] = weight.to_le_bytes());
        clock.tick(k)?;
    }
    matmul::<f64>(a, &b, out, clock)
}
