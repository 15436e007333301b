//! Growing a tensor at the ends of its axes.

use std::cmp::Reverse;
use std::ops::Range;

use frit_ir::{DType, PadMode};

use crate::axes::{Split, runs};
use crate::plane::{self, Plane};
use crate::{Fault, Isa, Kernel, Layout, Task};

/// One axis of the output. Strides are in bytes.
#[derive(Clone, Copy, Debug)]
struct PaddedAxis {
    before: usize,
    inside: usize,
    len: usize,
    from: isize,
    to: isize,
}

/// Neighboring positions of the output that are evenly spaced in the input.
struct Stretch {
    start: usize,
    len: usize,
    /// The first one's offset and the distance between them, unless they take the fill value.
    source: Option<(isize, isize)>,
}

impl PaddedAxis {
    const SINGLE: Self = Self { before: 0, inside: 1, len: 1, from: 0, to: 0 };

    /// The longest stretch from `range.start` on.
    fn stretch(&self, mode: PadMode, range: Range<usize>) -> Stretch {
        let (at, inside) = (range.start as isize - self.before as isize, self.inside as isize);
        let (source, len) = match mode {
            _ if (0..inside).contains(&at) => (Some((at, 1)), inside - at),
            PadMode::Constant => (None, if at < 0 { -at } else { isize::MAX }),
            PadMode::Wrap if inside > 1 => (Some((at.rem_euclid(inside), 1)), inside - at.rem_euclid(inside)),
            PadMode::Reflect if inside > 1 => match (at.rem_euclid(2 * (inside - 1)), 2 * (inside - 1)) {
                (phase, _) if phase < inside - 1 => (Some((phase, 1)), inside - phase),
                (phase, period) => (Some((period - phase, -1)), period - phase),
            },
            _ if at < 0 => (Some((0, 0)), -at),
            _ => (Some((inside - 1, 0)), isize::MAX),
        };
        let source = source.map(|(position, step)| (position * self.from, step * self.from));
        Stretch { start: range.start, len: range.len().min(len as usize), source }
    }

    fn stretches(&self, mode: PadMode, mut range: Range<usize>) -> impl Iterator<Item = Stretch> {
        std::iter::from_fn(move || {
            let stretch = (!range.is_empty()).then(|| self.stretch(mode, range.clone()))?;
            range.start += stretch.len;
            Some(stretch)
        })
    }
}

/// Copies a tensor into the middle of a larger one, and fills the rest.
#[derive(Debug)]
pub struct Pad {
    isa: Isa,
    mode: PadMode,
    size: usize,
    /// Innermost first.
    outer: Vec<PaddedAxis>,
    rows: PaddedAxis,
    columns: PaddedAxis,
    split: Split,
}

impl Pad {
    /// `before` is the padding at the start of each axis, and the output's shape gives the rest. Only a constant may pad
    /// an empty axis. The operands are the input, the fill value if the mode has one, and the output.
    pub fn new(
        isa: Isa,
        mode: PadMode,
        before: &[usize],
        dtype: DType,
        input: &Layout,
        output: &Layout,
        threads: usize,
    ) -> Self {
        let size = dtype.size();
        let axis = |axis: usize| PaddedAxis {
            before: before[axis],
            inside: input.shape[axis],
            len: output.shape[axis],
            from: input.strides[axis].wrapping_mul(size as isize),
            to: output.strides[axis].wrapping_mul(size as isize),
        };
        let mut axes: Vec<_> = (0..output.rank()).map(axis).filter(|axis| (axis.inside, axis.len) != (1, 1)).collect();
        axes.sort_by_key(|axis| Reverse(axis.to.unsigned_abs()));
        axes.dedup_by(|inner, outer| {
            let span = |stride: isize| stride.wrapping_mul(inner.len as isize);
            let joins = [&inner, &outer].iter().all(|axis| axis.len == axis.inside)
                && (outer.from, outer.to) == (span(inner.from), span(inner.to));
            if joins {
                *outer = PaddedAxis { inside: outer.len * inner.len, len: outer.len * inner.len, ..*inner };
            }
            joins
        });
        let [columns, rows] = [(); 2].map(|()| axes.pop().unwrap_or(PaddedAxis::SINGLE));
        axes.reverse();
        let split = Split::new(output.count().checked_div(columns.len).unwrap_or(0), columns.len, threads);
        Self { isa, mode, size, outer: axes, rows, columns, split }
    }
}

// SAFETY: each task has rows of its own.
unsafe impl Kernel for Pad {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        format!("rows of {}", self.columns.len)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let fill = Plane { start: task.operands[1], row: 0, column: 0 };
        let output = task.operands[if self.mode == PadMode::Constant { 2 } else { 1 }];
        for (mut plane, first, count) in runs(self.split.range(task.index), self.rows.len) {
            let (mut from, mut to) = (Some(0), Plane { start: output, row: self.rows.to, column: self.columns.to });
            for axis in &self.outer {
                let at = plane % axis.len;
                plane /= axis.len;
                from = from.zip(axis.stretch(self.mode, at..at + 1).source).map(|(from, (offset, _))| from + offset);
                to.start = to.start.wrapping_offset(at as isize * axis.to);
            }
            for rows in self.rows.stretches(self.mode, first..first + count) {
                for columns in self.columns.stretches(self.mode, 0..self.columns.len) {
                    let from = match (from, rows.source, columns.source) {
                        (Some(plane), Some((down, row)), Some((across, column))) => {
                            Plane { start: task.operands[0].wrapping_offset(plane + down + across), row, column }
                        }
                        _ => fill,
                    };
                    // SAFETY: stretches lie within both tensors, and no other task has these rows.
                    unsafe {
                        plane::copy(
                            self.isa,
                            self.size,
                            from,
                            to.shifted(rows.start, columns.start),
                            rows.len,
                            columns.len,
                        )
                    };
                }
            }
        }
        Ok(())
    }
}
