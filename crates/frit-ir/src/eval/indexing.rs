//! Operators that take positions from a tensor, or give them.

use super::walk::{Around, Clock, offset_of, strides};
use super::wide::{Reader, Wide, Writer, scratch};
use crate::{DType, Limits, Reduction, Result, Tensor, ensure};

/// The index at position `at`, checked against an axis of this length and made non-negative.
fn index(indices: Reader, at: usize, length: usize) -> Result<usize> {
    let index: i128 = indices.get(at);
    let position = if index < 0 { index + length as i128 } else { index };
    let in_range = (0..length as i128).contains(&position);
    ensure!(in_range, Input, "index {index} is out of range for an axis of length {length}");
    Ok(position as usize)
}

/// What one index picks.
#[derive(Clone, Copy)]
pub(super) enum Form {
    /// Everything at that position on the axis.
    Slices,
    /// One element.
    Elements,
}

/// The elements of a tensor of this shape that a gather reads, or a scatter writes.
pub(super) struct Places<'a> {
    pub shape: &'a [usize],
    pub indices: &'a Tensor,
    pub axis: usize,
    pub form: Form,
}

impl Places<'_> {
    /// Calls `visit(place, position, count)` for each run: `count` elements from `place` on in the indexed tensor
    /// match those from `position` on in the gathered one.
    fn for_each(&self, clock: &mut Clock, visit: &mut dyn FnMut(usize, usize, usize)) -> Result<()> {
        let Around { outer, length, inner } = Around::new(self.shape, self.axis);
        let (indices, count) = (Reader::new(self.indices), self.indices.count());
        match self.form {
            Form::Slices => (0..outer * count).try_for_each(|run| {
                visit((run / count * length + index(indices, run % count, length)?) * inner, run * inner, inner);
                clock.tick(inner)
            }),
            Form::Elements => {
                let mut others = strides(self.shape);
                others[self.axis] = 0;
                (0..count).try_for_each(|at| {
                    visit(offset_of(at, self.indices.shape(), &others) + index(indices, at, length)? * inner, at, 1);
                    clock.tick(others.len())
                })
            }
        }
    }
}

pub(super) fn gather(
    x: &Tensor,
    indices: &Tensor,
    axis: usize,
    form: Form,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (size, from, to) = (x.dtype().size(), x.bytes(), out.bytes_mut()?);
    Places { shape: x.shape(), indices, axis, form }.for_each(clock, &mut |place, position, count| {
        to[position * size..][..count * size].copy_from_slice(&from[place * size..][..count * size]);
    })
}

pub(super) fn scatter(
    x: &Tensor,
    places: &Places,
    updates: &Tensor,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (size, from, to) = (x.dtype().size(), updates.bytes(), out.bytes_mut()?);
    to.copy_from_slice(x.bytes());
    places.for_each(clock, &mut |place, position, count| {
        to[place * size..][..count * size].copy_from_slice(&from[position * size..][..count * size]);
    })
}

pub(super) fn scatter_combining<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    places: &Places,
    updates: &Tensor,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let mut totals: Vec<W> = scratch(x.count(), clock.limits)?;
    let (x, updates) = (Reader::new(x), Reader::new(updates));
    totals.iter_mut().enumerate().for_each(|(at, total)| *total = x.get(at));
    places.for_each(clock, &mut |place, position, count| {
        for (total, at) in totals[place..][..count].iter_mut().zip(position..) {
            *total = total.combine(kind, updates.get(at));
        }
    })?;
    Writer::new(out)?.set_all(0, &totals);
    Ok(())
}

pub(super) fn cache_update(
    [cache, rows, starts]: [&Tensor; 3],
    axis: usize,
    truncates: bool,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let Around { outer, length, inner } = Around::new(out.shape(), axis);
    let ([held, count], row) = ([cache, rows].map(|x| x.shape()[axis]), inner * out.dtype().size());
    let bytes = out.bytes_mut()?;
    for (plane, to) in bytes.chunks_exact_mut((length * row).max(1)).enumerate() {
        let start = starts.get(plane / (outer / starts.count())).to_i128();
        let index = if start < 0 { start } else { start + count as i128 - 1 };
        let fits = count == 0 || (0..length as i128).contains(&index);
        ensure!(fits, Input, "index {index} is out of range for an axis of length {length}");
        let start = start.clamp(0, length as i128) as usize;
        let kept = if truncates { held.min(start) } else { held } * row;
        to[..kept].copy_from_slice(&cache.bytes()[plane * held * row..][..kept]);
        to[kept..].fill(0);
        to[start * row..][..count * row].copy_from_slice(&rows.bytes()[plane * count * row..][..count * row]);
        clock.tick(length * inner)?;
    }
    Ok(())
}

pub(super) fn check_indices(indices: &Tensor, length: usize, out: &mut Tensor) -> Result<()> {
    let (reader, mut writer) = (Reader::new(indices), Writer::new(out)?);
    (0..indices.count()).try_for_each(|at| index(reader, at, length).map(|index| writer.set_bits(at, index as u64)))
}

pub(super) fn resample(
    x: &Tensor,
    indices: &Tensor,
    weights: &Tensor,
    axis: usize,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let Around { outer, length, inner } = Around::new(x.shape(), axis);
    let (rows, taps) = (indices.shape()[0], indices.shape()[1]);
    let ([x, indices, weights], mut writer) = ([x, indices, weights].map(Reader::new), Writer::new(out)?);
    let mut sums: Vec<f64> = scratch(inner, clock.limits)?;
    for run in 0..outer * rows {
        sums.fill(0.0);
        for tap in (0..taps).map(|tap| run % rows * taps + tap) {
            let weight = weights.get::<f64>(tap);
            if indices.get::<i128>(tap) == length as i128 {
                sums.iter_mut().for_each(|sum| *sum += weight * 0.0);
                continue;
            }
            let start = (run / rows * length + index(indices, tap, length)?) * inner;
            sums.iter_mut().zip(start..).for_each(|(sum, at)| *sum += weight * x.get::<f64>(at));
        }
        writer.set_all(run * inner, &sums);
        clock.tick(taps.saturating_mul(inner))?;
    }
    Ok(())
}

pub(super) fn non_zero(mask: &Tensor, limits: &Limits) -> Result<Tensor> {
    let count = mask.bytes().iter().filter(|&&byte| byte != 0).count();
    let mut out = Tensor::zeros(DType::I64, &[count], limits)?;
    let positions = mask.bytes().iter().zip(0i64..).filter(|&(&byte, _)| byte != 0);
    for (element, (_, position)) in out.bytes_mut()?.as_chunks_mut().0.iter_mut().zip(positions) {
        *element = position.to_le_bytes();
    }
    Ok(out)
}

/// A counting sort.
pub(super) fn sort_edges(targets: &Tensor, rows: usize, limits: &Limits) -> Result<Vec<Tensor>> {
    let (edges, targets) = (targets.count(), Reader::new(targets));
    let mut offsets: Vec<i64> = scratch(rows + 1, limits)?;
    for edge in 0..edges {
        offsets[index(targets, edge, rows)?] += 1;
    }
    (0..rows).for_each(|row| offsets[row + 1] += offsets[row]);
    // Each row's offset is now its end. Filling the rows backwards moves it to the start.
    let mut order: Vec<i64> = scratch(edges, &limits.holding(size_of_val(&offsets[..])))?;
    for edge in (0..edges).rev() {
        let offset = &mut offsets[index(targets, edge, rows)?];
        *offset -= 1;
        order[*offset as usize] = edge as i64;
    }
    Ok(vec![Tensor::vector(offsets), Tensor::vector(order)])
}
