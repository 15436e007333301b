//! Attention, one query at a time.

use super::matmul::{Matrices, load, row_product};
use super::reductions::softmax_in_place;
use super::walk::Clock;
use super::wide::{Writer, add_scaled, scratch};
use crate::{Attention, AttentionOperands, DType, Result, Tensor, ZeroRows};

pub(super) fn attention(settings: &Attention, inputs: &[Tensor], out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let (batch, is_double) = (out.shape()[..out.rank() - 2].to_vec(), out.dtype() == DType::F64);
    let AttentionOperands { q, k, v, bias, starts, ends } = settings.operands(inputs.iter().map(Matrices::new))?;
    let ([before, after], mask_level) = (settings.factors().map(f64::from), settings.mask_level.to_f64());
    // Scores overflow where the model's own would.
    let rounded = |x: f64| if is_double { x } else { f64::from(x as f32) };
    let bounded = |x: f64| if rounded(x).is_finite() { x } else { rounded(x) };

    let (mut writer, buffer) = (Writer::new(out)?, |count| scratch::<f64>(count, clock.limits));
    let (mut keys, mut values) = (buffer(k.rows * k.columns)?, buffer(v.rows * v.columns)?);
    let (mut query, mut scores, mut sums) = (buffer(q.columns)?, buffer(k.rows)?, buffer(v.columns)?);
    for position in 0..batch.iter().product() {
        let (queries, key) = (q.matrix::<f64>(position, &batch), k.matrix(position, &batch));
        let bias = bias.as_ref().map(|bias| bias.matrix::<f64>(position, &batch));
        let [starts, ends] = [&starts, &ends].map(|bounds| Some(bounds.as_ref()?.matrix::<i128>(position, &batch)));
        load(&mut keys, k.rows, |row, column| key(column, row));
        load(&mut values, v.columns, v.matrix(position, &batch));
        for row in 0..q.rows {
            let end = ends.as_ref().map_or(k.rows, |ends| ends(row, 0).clamp(0, k.rows as i128) as usize);
            let seen = starts.as_ref().map_or(0, |starts| starts(row, 0).clamp(0, end as i128) as usize)..end;
            let own_bias = |key| bias.as_ref().map_or(0.0, |bias| bias(row, key));
            let bias = |key| if seen.contains(&key) { own_bias(key) } else { settings.outside.to_f64() };
            let is_masked = |key| bias(key) <= mask_level;

            load(&mut query, q.columns, |_, column| bounded(queries(row, column) * before));
            row_product(&mut scores, &query, &keys);
            let weights = &mut scores[..];
            for (key, score) in weights.iter_mut().enumerate() {
                *score = if is_masked(key) { bias(key) } else { bounded(bounded(bounded(*score) * after) + bias(key)) };
            }
            softmax_in_place(weights, false);
            let is_zeroed = match settings.zero_rows {
                ZeroRows::None => false,
                ZeroRows::Masked => (0..k.rows).all(|key| bias(key) == f64::NEG_INFINITY),
                ZeroRows::Nan => weights.iter().any(|weight| weight.is_nan()),
            };
            if is_zeroed {
                weights.fill(0.0);
            }

            sums.fill(0.0);
            for (key, &weight) in weights.iter().enumerate() {
                if !is_masked(key) || rounded(weight) != 0.0 {
                    add_scaled(&mut sums, weight, &values[key * v.columns..][..v.columns]);
                }
            }
            writer.set_all((position * q.rows + row) * v.columns, &sums);
            clock.tick(keys.len() + values.len())?;
        }
    }
    Ok(())
}
