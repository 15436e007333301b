//! What happens to a row on its way into a linear layer. These are plain loops, which the compiler vectorizes.

use frit_ir::quant::UNIT;

use crate::cache::LINE_WORDS;
use crate::microkernel::blocks::Rounded;

/// Adding this leaves a small number's nearest integer in the lowest bits.
const ROUNDER: f32 = 12_582_912.0;

/// Writes `row / sqrt(mean(row²) + epsilon) * gain`.
#[inline(always)]
pub(crate) fn normalize(row: &[f32], gain: &[f32], epsilon: f32, to: &mut [f32]) {
    let ((lines, rest), mut squares) = (row.as_chunks::<LINE_WORDS>(), [0.0; LINE_WORDS]);
    for line in lines {
        (0..LINE_WORDS).for_each(|lane| squares[lane] += line[lane] * line[lane]);
    }
    let total = squares.iter().sum::<f32>() + rest.iter().map(|x| x * x).sum::<f32>();
    let mut factor = (total / row.len() as f32 + epsilon).sqrt().recip();
    if total == f32::INFINITY {
        let total: f64 = row.iter().map(|&x| f64::from(x).powi(2)).sum();
        factor = (total / row.len() as f64).sqrt().recip() as f32;
    }
    to.iter_mut().zip(row.iter().zip(gain)).for_each(|(to, (x, gain))| *to = x * factor * gain);
}

/// Rounds each unit to 8 bits. One with an infinity or a NaN gets a scale of NaN.
#[inline(always)]
pub(super) fn round(row: &[f32], to: &mut [Rounded]) {
    for (unit, to) in row.as_chunks::<UNIT>().0.iter().zip(to) {
        let largest = f32::from_bits(unit.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
        let inverse = (127.0 / largest).min(1e37);
        let (mut levels, mut halves) = ([0; UNIT], [0; 2]);
        for (level, x) in levels.iter_mut().zip(unit) {
            *level = (x * inverse + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        }
        for (half, levels) in halves.iter_mut().zip(levels.as_chunks::<{ UNIT / 2 }>().0) {
            *half = levels.iter().fold(0, |sum: i32, &level| sum.wrapping_add(level));
        }
        to.levels.iter_mut().zip(&levels).for_each(|(to, &level)| *to = level as i8);
        to.scale = if largest.is_finite() { inverse.recip() } else { f32::NAN };
        let [first, second] = [halves[0] as f32, halves[1] as f32];
        to.sums = [(first + second) * to.scale, first * to.scale, second * to.scale];
    }
}
