//! One query's attention in the model's own order of operations, for when flash attention's result is not finite.
//!
//! Flash attention moves the scale, divides by the weights' total last, and multiplies masked values by zero. Any of
//! those can give a NaN or an infinity that the model does not, but none can hide one. So only such rows come here,
//! and those whose scores are so low that the keys outside their ranges count.

use frit_ir::ZeroRows;

use super::{Head, LINE_WORDS, Problem};

/// The elements of scratch memory for a query, a key or a value, the sums, and the scores.
pub(super) fn scratch(problem: &Problem) -> [usize; 4] {
    let Problem { keys, depth, width, .. } = *problem;
    [depth, depth.max(width), width, keys].map(|elements| elements.next_multiple_of(LINE_WORDS))
}

/// Computes a row of the output again.
///
/// # Safety
/// `head` must have the sizes of `problem`, with `query` among its rows. `memory` must be the task's own, cut to the
/// sizes that [`scratch`] gives.
#[cold]
pub(super) unsafe fn attend(problem: &Problem, head: &Head, query: usize, memory: [*mut f32; 4]) {
    let Problem { isa, depth, width, mask_level, settings, .. } = *problem;
    let ([before, after], [own, row, sums, scores]) = (settings.factors(), memory);
    // SAFETY: the keys that a query sees are rows of the head, and each copy goes to a part that was sized for it. The
    // parts don't overlap, and each is written before a slice of it is made.
    unsafe {
        let (range, outside) = (problem.keys_of(head, query), settings.outside.to_f64() as f32);
        let seen = if outside.is_finite() { 0..problem.keys } else { range.clone() };
        let own_bias = |key| head.bias.map_or(0.0, |bias| bias.at(query, key).read_unaligned());
        let bias = |key| if range.contains(&key) { own_bias(key) } else { outside };
        head.query.block([query, 0], [1, depth]).copy_to(isa, own, 0);
        let own = std::slice::from_raw_parts_mut(own, depth);
        own.iter_mut().for_each(|element| *element *= before);

        let mut largest = f32::NEG_INFINITY;
        for key in seen.clone() {
            let mut score = bias(key);
            if score > mask_level {
                head.key.block([key, 0], [1, depth]).copy_to(isa, row, 0);
                score += dot(own, std::slice::from_raw_parts(row, depth)) * after;
            }
            scores.add(key).write(score);
            largest = if score.is_nan() { score } else { largest.max(score) };
            if largest.is_nan() {
                break;
            }
        }

        let is_zeroed = match settings.zero_rows {
            _ if largest.is_finite() => false,
            ZeroRows::None => problem.keys == 0,
            ZeroRows::Masked => seen.clone().all(|key| bias(key) == f32::NEG_INFINITY),
            ZeroRows::Nan => true,
        };
        sums.write_bytes(0, width);
        let sums = std::slice::from_raw_parts_mut(sums, width);
        if largest.is_finite() || is_zeroed {
            let power = |key: usize| if is_zeroed { 0.0 } else { (*scores.add(key) - largest).exp() };
            let total = seen.clone().map(|key| f64::from(power(key))).sum::<f64>().max(1.0) as f32;
            for key in seen {
                let (weight, is_masked) = (power(key) / total, bias(key) <= mask_level);
                if !is_masked || weight != 0.0 {
                    head.value.block([key, 0], [1, width]).copy_to(isa, row, 0);
                    let values = std::slice::from_raw_parts(row, width);
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        } else {
            sums.fill(f32::NAN);
        }
        sums.iter().enumerate().for_each(|(column, &sum)| head.out.write(query, column, sum));
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LINE_WORDS];
    for (a, b) in a.chunks(LINE_WORDS).zip(b.chunks(LINE_WORDS)) {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    sums.iter().sum()
}
