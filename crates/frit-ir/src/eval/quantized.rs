//! Quantized tensors, and weights that stay as they are stored.

use super::evaluate_op;
use super::walk::Clock;
use super::wide::{Reader, Writer, scratch};
use crate::quant::{ByteGrid, QuantFormat};
use crate::{DType, Limits, Linear, LinearOperands, Matrix, Op, Result, Sizes, Tensor};

pub(super) fn dynamic_quantize(x: &Tensor, limits: &Limits) -> Result<Vec<Tensor>> {
    let values = || x.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    let grid = ByteGrid::spanning(values().fold([0.0; 2], |extremes, x| ByteGrid::widen(extremes, [x; 2])));
    let mut codes = Tensor::zeros(DType::U8, x.shape(), limits)?;
    codes.bytes_mut()?.iter_mut().zip(values()).for_each(|(code, x)| *code = grid.code(x));
    Ok(vec![codes, Tensor::scalar(grid.scale), Tensor::scalar(grid.zero)])
}

pub(super) fn dequantize(format: &QuantFormat, blocks: &Tensor, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let (mut weights, elements) = (vec![0.0; format.block()], out.bytes_mut()?.as_chunks_mut().0);
    for (block, elements) in blocks.bytes().chunks_exact(format.bytes()).zip(elements.chunks_exact_mut(weights.len())) {
        format.decode(block, &mut weights);
        elements.iter_mut().zip(&weights).for_each(|(element, weight)| *element = weight.to_le_bytes());
        clock.tick(weights.len())?;
    }
    Ok(())
}

/// One row of a matrix, counted through all its experts.
fn read_row(Matrix { encoding, weights, grid }: &Matrix<&Tensor>, row: usize, decoded: &mut [f32]) {
    let depth = decoded.len();
    let Some(format) = encoding.format() else {
        let read = |(at, weight): (usize, &mut f32)| *weight = Reader::new(weights).get::<f64>(row * depth + at) as f32;
        return decoded.iter_mut().enumerate().for_each(read);
    };
    let bytes = weights.shape()[weights.rank() - 1];
    format.decode(&weights.bytes()[row * bytes..][..bytes], decoded);
    let functions: [fn(f32, f32) -> f32; 2] = [|level, zero| level - zero, |steps, scale| steps * scale];
    for (parameters, function) in grid.iter().flatten().zip(functions) {
        let groups = parameters.shape()[1];
        for (group, weights) in decoded.chunks_exact_mut(depth / groups).enumerate() {
            let parameter = parameters.get(row * groups + group).to_f64() as f32;
            weights.iter_mut().for_each(|weight| *weight = function(*weight, parameter));
        }
    }
}

pub(super) fn linear(settings: &Linear, inputs: &[Tensor], out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let LinearOperands { x, matrices, gain, experts } = settings.operands(inputs)?;
    let ([rows, depth], limits, sizes) = ([x.shape()[0], x.shape()[1]], clock.limits, &mut Sizes::default());
    let mut factors = scratch::<f64>(x.count(), limits)?;
    factors.iter_mut().enumerate().for_each(|(at, factor)| *factor = Reader::new(x).get(at));
    if let Some((epsilon, gain)) = settings.norm.zip(gain) {
        for row in factors.chunks_exact_mut(depth) {
            let size = (row.iter().map(|x| x * x).sum::<f64>() / depth as f64 + epsilon.to_f64()).sqrt();
            row.iter_mut().zip(gain.scalars()).for_each(|(x, gain)| *x = *x / size * gain.to_f64());
        }
    }
    let count = if settings.has_experts { matrices[0].weights.shape()[0] } else { 1 };
    let mut members = vec![Vec::new(); count];
    match experts {
        None => members[0].extend(0..rows),
        Some(experts) => {
            let checked = evaluate_op(&Op::CheckIndices(count.into()), std::slice::from_ref(experts), sizes, limits)?;
            checked[0].values::<i64>()?.iter().zip(0..).for_each(|(&expert, row)| members[expert as usize].push(row));
        }
    }

    let (mut results, mut weights) = (Vec::new(), scratch::<f32>(depth, limits)?);
    for matrix in &matrices {
        let columns = matrix.weights.shape()[matrix.weights.rank() - 2];
        let mut result = Tensor::zeros(x.dtype(), &[rows, columns], limits)?;
        let mut writer = Writer::new(&mut result)?;
        for (expert, rows) in members.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            for column in 0..columns {
                read_row(matrix, expert * columns + column, &mut weights);
                for row in rows {
                    let terms = factors[row * depth..].iter().zip(&weights).map(|(x, &weight)| x * f64::from(weight));
                    writer.set(row * columns + column, terms.fold(0.0, |sum, term| sum + term));
                }
                clock.tick(depth * rows.len())?;
            }
        }
        results.push(result);
    }
    *out = evaluate_op(&settings.gate.clone().map_or(Op::Concat(1), Op::Map), &results, sizes, limits)?.swap_remove(0);
    Ok(())
}
