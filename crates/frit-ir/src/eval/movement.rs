//! Operators that move elements without reading their values.

use super::walk::{Around, Clock, Rows, repeating_strides, strides};
use super::wide::{Reader, Writer};
use crate::{PadMode, Result, Tensor};

pub(super) fn transpose(x: &Tensor, order: &[usize], out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let strides = strides(x.shape());
    copy_view(x, 0, order.iter().map(|&axis| strides[axis]).collect(), out, clock)
}

pub(super) fn broadcast(x: &Tensor, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    copy_view(x, 0, repeating_strides(x.shape()), out, clock)
}

pub(super) fn slice(
    x: &Tensor,
    axis: usize,
    start: usize,
    step: i64,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let mut strides = strides(x.shape());
    let first = start as isize * strides[axis];
    // A step that is never taken may be of any size.
    strides[axis] *= if out.shape()[axis] > 1 { step as isize } else { 0 };
    copy_view(x, first, strides, out, clock)
}

/// Fills `out` with the view of `x` that starts at element `first` and has these strides.
fn copy_view(x: &Tensor, first: isize, strides: Vec<isize>, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let rows = Rows::new(out.shape(), &[strides]);
    let copy = match x.dtype().size() {
        1 => copy_rows::<1>,
        2 => copy_rows::<2>,
        4 => copy_rows::<4>,
        _ => copy_rows::<8>,
    };
    copy(x.bytes(), first, &rows, out.bytes_mut()?, clock)
}

fn copy_rows<const SIZE: usize>(x: &[u8], first: isize, rows: &Rows, out: &mut [u8], clock: &mut Clock) -> Result<()> {
    let (x, out) = (x.as_chunks::<SIZE>().0, out.as_chunks_mut::<SIZE>().0);
    let step = rows.steps[0];
    // A transpose goes by bands of columns, so that the cache lines read for one row also serve the next.
    let band = if step.abs() > 1 { 64 } else { 1 << 16 };
    (0..rows.length).step_by(band).try_for_each(|column| {
        let count = band.min(rows.length - column);
        rows.for_each(&mut |row, offsets| {
            let from = first + offsets[0] + column as isize * step;
            let to = &mut out[row * rows.length + column..][..count];
            match step {
                1 => to.copy_from_slice(&x[from as usize..][..count]),
                _ => to.iter_mut().zip(0..).for_each(|(to, at)| *to = x[(from + at * step) as usize]),
            }
            clock.tick(count)
        })
    })
}

pub(super) fn concat(parts: &[Tensor], axis: usize, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    let outer = Around::new(out.shape(), axis).outer;
    let out = out.bytes_mut()?;
    let (row_bytes, mut start) = (out.len() / outer, 0);
    for part in parts.iter().map(Tensor::bytes).filter(|part| !part.is_empty()) {
        let width = part.len() / outer;
        for (row, piece) in out.chunks_exact_mut(row_bytes).zip(part.chunks_exact(width)) {
            row[start..start + width].copy_from_slice(piece);
            clock.tick(width)?;
        }
        start += width;
    }
    Ok(())
}

pub(super) fn pad(
    x: &Tensor,
    before: &[usize],
    mode: PadMode,
    fill: Option<&Tensor>,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (shape, count, strides) = (out.shape().to_vec(), out.count(), strides(x.shape()));
    let (reader, mut writer) = (Reader::new(x), Writer::new(out)?);
    let fill = fill.map_or(0, |fill| fill.get(0).bits());
    for position in 0..count {
        let mut rest = position;
        let source = (0..shape.len()).rev().try_fold(0, |offset, axis| {
            let at = (rest % shape[axis]) as isize - before[axis] as isize;
            rest /= shape[axis];
            Some(offset + padded_source(at, x.shape()[axis] as isize, mode)? * strides[axis])
        });
        writer.set_bits(position, source.map_or(fill, |source| reader.bits(source as usize)));
        clock.tick(shape.len())?;
    }
    Ok(())
}

/// The position on an axis of this length that stands in for `at`, unless the fill value does.
fn padded_source(at: isize, length: isize, mode: PadMode) -> Option<isize> {
    match mode {
        _ if (0..length).contains(&at) => Some(at),
        PadMode::Constant => None,
        PadMode::Edge => Some(at.clamp(0, length - 1)),
        PadMode::Wrap => Some(at.rem_euclid(length)),
        PadMode::Reflect => {
            let period = (2 * (length - 1)).max(1);
            let phase = at.rem_euclid(period);
            Some(phase.min(period - phase))
        }
    }
}
