//! Operators that combine or rank the elements along some axes.

use std::cmp::Ordering;

use super::walk::{Around, Clock, Rows, offset_of, strides};
use super::wide::{Reader, Wide, Writer, scratch};
use crate::{Reduction, Result, Tensor};

/// The groups of a tensor's elements that differ only along some axes, in the row-major order of the other axes.
struct Groups {
    kept_shape: Vec<usize>,
    strides: Vec<isize>,
    members: Rows,
    /// The number of elements in a group.
    size: usize,
}

impl Groups {
    fn new(shape: &[usize], axes: &[usize]) -> Self {
        let only = |inside: bool| -> Vec<usize> {
            (0..shape.len()).map(|axis| if axes.contains(&axis) == inside { shape[axis] } else { 1 }).collect()
        };
        let (strides, spanned) = (strides(shape), only(true));
        let members = Rows::new(&spanned, std::slice::from_ref(&strides));
        Self { kept_shape: only(false), strides, members, size: spanned.iter().product() }
    }

    fn count(&self) -> usize {
        self.kept_shape.iter().product()
    }

    /// Calls `visit` with the position of each member of a group.
    fn for_each(&self, group: usize, clock: &mut Clock, mut visit: impl FnMut(usize)) -> Result<()> {
        if self.size == 0 {
            return clock.tick(0);
        }
        let (start, step) = (offset_of(group, &self.kept_shape, &self.strides), self.members.steps[0] as usize);
        self.members.for_each(&mut |_, offsets| {
            (0..self.members.length).for_each(|at| visit(start + offsets[0] as usize + at * step));
            clock.tick(self.members.length)
        })
    }
}

pub(super) fn reduce<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    axes: &[usize],
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (groups, reader, mut writer) = (Groups::new(x.shape(), axes), Reader::new(x), Writer::new(out)?);
    for group in 0..groups.count() {
        let mut total = W::from_scalar(kind.identity(x.dtype()));
        groups.for_each(group, clock, |at| total = total.combine(kind, reader.get(at)))?;
        writer.set(group, if kind == Reduction::Mean { total.mean(groups.size) } else { total });
    }
    Ok(())
}

pub(super) fn normalize(
    x: &Tensor,
    axes: &[usize],
    epsilon: f64,
    center: bool,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (groups, reader, mut writer) = (Groups::new(x.shape(), axes), Reader::new(x), Writer::new(out)?);
    for group in 0..groups.count() {
        let (mut sum, mut rest, mut squares) = (0.0, 0.0, 0.0);
        if center {
            groups.for_each(group, clock, |at| sum += reader.get::<f64>(at))?;
            // What the mean lost to rounding, without which a constant group of `f64` would not become zeros.
            groups.for_each(group, clock, |at| rest += reader.get::<f64>(at) - sum.mean(groups.size))?;
        }
        let centered = |at| reader.get::<f64>(at) - sum.mean(groups.size) - rest.mean(groups.size);
        groups.for_each(group, clock, |at| squares += centered(at) * centered(at))?;
        let deviation = (squares.mean(groups.size) + epsilon).sqrt();
        groups.for_each(group, clock, |at| writer.set(at, centered(at) / deviation))?;
    }
    Ok(())
}

pub(super) fn scan<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    axis: usize,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (around, reader, mut writer) = (Around::new(x.shape(), axis), Reader::new(x), Writer::new(out)?);
    for line in 0..around.lines() {
        let mut total = W::from_scalar(kind.identity(x.dtype()));
        for at in around.line(line) {
            total = total.combine(kind, reader.get(at));
            writer.set(at, total);
        }
        clock.tick(around.length)?;
    }
    Ok(())
}

pub(super) fn softmax(x: &Tensor, axis: usize, log: bool, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let (around, reader, mut writer) = (Around::new(x.shape(), axis), Reader::new(x), Writer::new(out)?);
    let mut values = scratch(around.length, clock.limits)?;
    for line in 0..around.lines() {
        values.iter_mut().zip(around.line(line)).for_each(|(value, at)| *value = reader.get(at));
        softmax_in_place(&mut values, log);
        values.iter().zip(around.line(line)).for_each(|(&value, at)| writer.set(at, value));
        clock.tick(around.length)?;
    }
    Ok(())
}

pub(super) fn softmax_in_place(values: &mut [f64], log: bool) {
    let largest = values.iter().fold(f64::NEG_INFINITY, |largest, &value| largest.combine(Reduction::Max, value));
    let mut sum = 0.0;
    for value in values.iter_mut() {
        let power = libm::exp(*value - largest);
        sum += power;
        *value = if log { *value - largest } else { power };
    }
    let log_sum = libm::log(sum);
    values.iter_mut().for_each(|value| *value = if log { *value - log_sum } else { *value / sum });
}

/// The usual order, with NaN above every number.
fn nan_last<W: Wide>(a: W, b: W) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn arg_reduce<W: Wide>(
    x: &Tensor,
    axis: usize,
    largest: bool,
    last: bool,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (around, reader, mut writer) = (Around::new(x.shape(), axis), Reader::new(x), Writer::new(out)?);
    let replaces = |new: W, old: W| {
        let order = if largest || new.is_nan() || old.is_nan() { nan_last(new, old) } else { nan_last(old, new) };
        order.is_gt() || last && order.is_eq()
    };
    for line in 0..around.lines() {
        let values = around.line(line).map(|at| reader.get::<W>(at)).enumerate();
        let best = values.reduce(|old, new| if replaces(new.1, old.1) { new } else { old });
        writer.set_bits(line, best.map_or(0, |(position, _)| position as u64));
        clock.tick(around.length)?;
    }
    Ok(())
}

pub(super) fn top_k<W: Wide>(
    x: &Tensor,
    axis: usize,
    largest: bool,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (around, kept) = (Around::new(x.shape(), axis), Around::new(out.shape(), axis));
    let (reader, mut writer) = (Reader::new(x), Writer::new(out)?);
    let mut ranked: Vec<(W, usize)> = scratch(around.length, clock.limits)?;
    let best_first = |a: &(W, usize), b: &(W, usize)| {
        if largest { nan_last(b.0, a.0) } else { nan_last(a.0, b.0) }.then(a.1.cmp(&b.1))
    };
    for line in 0..around.lines() {
        around.line(line).enumerate().for_each(|(position, at)| ranked[position] = (reader.get(at), position));
        ranked.sort_unstable_by(best_first);
        kept.line(line).zip(&ranked).for_each(|(at, &(_, position))| writer.set_bits(at, position as u64));
        clock.tick(around.length)?;
    }
    Ok(())
}

pub(super) fn segments<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    offsets: &Tensor,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (Around { length: entries, inner, .. }, rows) = (Around::new(x.shape(), 0), offsets.count() - 1);
    super::sparse::check_offsets(offsets, entries)?;
    let offset = |row: usize| offsets.get(row).to_i128() as usize;
    let (reader, mut writer) = (Reader::new(x), Writer::new(out)?);
    for row in 0..rows {
        let span = offset(row)..offset(row + 1);
        for column in 0..inner {
            let values = span.clone().map(|entry| reader.get(entry * inner + column));
            let total = values.fold(W::from_scalar(kind.identity(x.dtype())), |a, b| a.combine(kind, b));
            let count = if kind == Reduction::Mean { span.len().max(1) } else { 1 };
            writer.set(row * inner + column, total.mean(count));
            clock.tick(span.len())?;
        }
    }
    Ok(())
}
