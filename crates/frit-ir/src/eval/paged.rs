//! The paged KV cache.

use super::reductions::softmax_in_place;
use super::walk::Clock;
use super::wide::{Reader, Writer, scratch};
use crate::{HeadOperands, HeadTransform, PAGE, Result, Tensor, ensure};

/// Where the parts of a cache lie.
struct Pages {
    count: usize,
    heads: usize,
    width: usize,
}

impl Pages {
    fn of(cache: &Tensor) -> Self {
        Self { count: cache.shape()[0], heads: cache.shape()[1], width: cache.shape()[3] / PAGE }
    }

    /// The positions of one element of a slot's value, and of its key.
    fn locate(&self, slot: usize, head: usize, element: usize) -> [usize; 2] {
        let (start, row) = ((slot / PAGE * self.heads + head) * 2 * PAGE * self.width, slot % PAGE);
        [start + row * self.width + element, start + (self.width + element) * PAGE + row]
    }
}

fn checked(indices: &Tensor, position: usize, bound: usize) -> Result<usize> {
    let index = indices.get(position).to_i128();
    ensure!((0..bound as i128).contains(&index), Input, "index {index} is out of range for an axis of length {bound}");
    Ok(index as usize)
}

/// The head at this row-major position in `x`, after the transform.
fn transformed(transform: HeadTransform, operands: HeadOperands<&Tensor>, x: &Tensor, position: usize) -> Vec<f64> {
    let (token, width) = (position / x.shape()[1], x.shape()[2]);
    let mut head: Vec<f64> = (0..width).map(|at| Reader::new(x).get(position * width + at)).collect();
    if let Some((epsilon, gain)) = transform.norm.zip(operands.gain) {
        let size = (head.iter().map(|x| x * x).sum::<f64>() / width as f64 + epsilon.to_f64()).sqrt();
        head.iter_mut().zip(gain.scalars()).for_each(|(x, gain)| *x = *x / size * gain.to_f64());
    }
    if let Some((pairing, angles)) = transform.rotation.zip(operands.angles) {
        let pairs = angles[0].shape()[1];
        for pair in 0..pairs {
            let [cosine, sine] = angles.map(|table| table.get(token * pairs + pair).to_f64());
            let [a, b] = pairing.elements(pair, pairs);
            (head[a], head[b]) = (head[a] * cosine - head[b] * sine, head[b] * cosine + head[a] * sine);
        }
    }
    head
}

pub(super) fn write(transform: HeadTransform, inputs: &[Tensor], out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let ([cache, keys, values, slots], operands) = transform.operands(inputs)?;
    out.bytes_mut()?.copy_from_slice(cache.bytes());
    let (pages, mut writer) = (Pages::of(cache), Writer::new(out)?);
    for position in 0..slots.count() * pages.heads {
        let slot = checked(slots, position / pages.heads, pages.count * PAGE)?;
        for (element, key) in transformed(transform, operands, keys, position).into_iter().enumerate() {
            let [value_at, key_at] = pages.locate(slot, position % pages.heads, element);
            writer.set(value_at, Reader::new(values).get::<f64>(position * pages.width + element));
            writer.set(key_at, key);
        }
        clock.tick(pages.width)?;
    }
    Ok(())
}

pub(super) fn attend(
    (scale, transform): (f64, HeadTransform),
    inputs: &[Tensor],
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let ([cache, queries, table, starts, ends], operands) = transform.operands(inputs)?;
    let (pages, heads, held, mut writer) =
        (Pages::of(cache), queries.shape()[1], Reader::new(cache), Writer::new(out)?);
    for token in 0..starts.count() {
        let end = ends.get(token).to_i128().clamp(0, (table.count() * PAGE) as i128);
        let keys = starts.get(token).to_i128().clamp(0, end) as usize..end as usize;
        let slots = keys.map(|key| Ok(checked(table, key / PAGE, pages.count)? * PAGE + key % PAGE));
        let slots = slots.collect::<Result<Vec<_>>>()?;
        let mut weights = scratch::<f64>(slots.len(), clock.limits)?;
        for head in 0..heads {
            let query = transformed(transform, operands, queries, token * heads + head);
            let read =
                |slot, element| pages.locate(slot, head * pages.heads / heads, element).map(|at| held.get::<f64>(at));
            for (score, &slot) in weights.iter_mut().zip(&slots) {
                *score = scale * query.iter().enumerate().map(|(at, x)| x * read(slot, at)[1]).sum::<f64>();
            }
            softmax_in_place(&mut weights, false);
            for element in 0..pages.width {
                let terms = weights.iter().zip(&slots).map(|(weight, &slot)| weight * read(slot, element)[0]);
                writer.set((token * heads + head) * pages.width + element, terms.fold(0.0, |sum, term| sum + term));
            }
            clock.tick(slots.len() * pages.width)?;
        }
    }
    Ok(())
}
