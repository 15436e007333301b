//! Loop nests over several strided operands, and their division into tasks.

use std::cmp::Reverse;
use std::ops::Range;

use crate::Layout;

/// One loop of a nest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub len: usize,
    /// How far each operand moves in one step, in bytes.
    pub strides: Vec<isize>,
}

/// A loop nest, outermost axis first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Axes {
    axes: Vec<Axis>,
    operands: usize,
}

impl Axes {
    /// The axes of `shape` that `keep` accepts, in order and merged. An operand is a layout and an element size.
    pub fn new(shape: &[usize], operands: &[(&Layout, usize)], keep: impl Fn(usize) -> bool) -> Self {
        let axis = |axis: usize| Axis {
            len: shape[axis],
            strides: operands.iter().map(|(layout, size)| layout.strides[axis].wrapping_mul(*size as isize)).collect(),
        };
        let axes = (0..shape.len()).filter(|&axis| shape[axis] != 1 && keep(axis)).map(axis).collect();
        Self { axes, operands: operands.len() }.merged()
    }

    /// Joins neighboring axes that every operand walks as one.
    fn merged(mut self) -> Self {
        self.axes.dedup_by(|inner, outer| {
            let continues = |(&inner_stride, &outer_stride): (&isize, &isize)| {
                inner_stride.checked_mul(inner.len as isize) == Some(outer_stride)
            };
            let joins = inner.strides.iter().zip(&outer.strides).all(continues);
            if joins {
                outer.len = outer.len.saturating_mul(inner.len);
                std::mem::swap(&mut outer.strides, &mut inner.strides);
            }
            joins
        });
        self
    }

    /// Reorders the axes so that `operand` is walked in the order of its memory.
    pub fn in_memory_order_of(mut self, operand: usize) -> Self {
        self.axes.sort_by_key(|axis| Reverse(axis.strides[operand].unsigned_abs()));
        self.merged()
    }

    pub fn as_slice(&self) -> &[Axis] {
        &self.axes
    }

    /// The number of positions.
    pub fn count(&self) -> usize {
        self.axes.iter().fold(1, |count, axis| count.saturating_mul(axis.len))
    }

    /// Takes out the axis at `position`, or else the innermost, or else one of length one.
    pub fn take(&mut self, position: Option<usize>) -> Axis {
        let axis = match position {
            Some(position) => Some(self.axes.remove(position)),
            None => self.axes.pop(),
        };
        axis.unwrap_or_else(|| Axis { len: 1, strides: vec![0; self.operands] })
    }

    /// Calls `visit` with every axis and its coordinate at the position numbered `index`.
    #[inline]
    fn locate(&self, mut index: usize, mut visit: impl FnMut(&Axis, isize)) {
        let Some((outermost, others)) = self.axes.split_first() else { return };
        for axis in others.iter().rev() {
            visit(axis, (index % axis.len) as isize);
            index /= axis.len;
        }
        visit(outermost, index as isize);
    }

    /// The byte offsets of the first `N` operands at the position numbered `index`.
    #[inline]
    pub fn offsets<const N: usize>(&self, index: usize) -> [isize; N] {
        let mut offsets = [0; N];
        self.locate(index, |axis, at| {
            offsets.iter_mut().zip(&axis.strides[..N]).for_each(|(offset, stride)| *offset += at * stride);
        });
        offsets
    }

    /// The byte offset of one operand at the position numbered `index`.
    #[inline]
    pub fn offset(&self, operand: usize, index: usize) -> isize {
        let mut offset = 0;
        self.locate(index, |axis, at| offset += at * axis.strides[operand]);
        offset
    }
}

/// Equal units of work, dealt to tasks in contiguous runs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    units: usize,
    pub tasks: usize,
}

impl Split {
    /// The work that pays for handing a task to another thread, in copied elements: about a microsecond.
    const GRAIN: usize = 8 << 10;
    /// Spare tasks let the other threads help one that is late.
    const TASKS_PER_THREAD: usize = 4;

    /// Divides `units` that each cost about as much as copying `cost` elements.
    pub fn new(units: usize, cost: usize, threads: usize) -> Self {
        let worthwhile = units.saturating_mul(cost) / Self::GRAIN;
        let tasks = match worthwhile.min(units) {
            _ if threads <= 1 => 1,
            tasks if tasks < threads => tasks.max(1),
            tasks => (tasks / threads).min(Self::TASKS_PER_THREAD) * threads,
        };
        Self { units, tasks: tasks.min(units) }
    }

    /// Divides `units` among this many tasks, even if some get none.
    pub fn exactly(units: usize, tasks: usize) -> Self {
        Self { units, tasks }
    }

    /// The units of one task.
    #[inline]
    pub fn range(&self, task: usize) -> Range<usize> {
        if self.tasks == 1 {
            return 0..self.units;
        }
        let (each, extra) = (self.units / self.tasks, self.units % self.tasks);
        let start = |task: usize| task * each + task.min(extra);
        start(task)..start(task + 1)
    }
}

/// The quotient and remainder, without a division where the quotient is zero, as it is in small kernels.
#[inline]
pub(crate) fn divide(index: usize, len: usize) -> (usize, usize) {
    if index < len { (0, index) } else { (index / len, index % len) }
}

/// Cuts a range of positions into runs that stay within one line of `len`, as (line, start within it, length).
#[inline]
pub(crate) fn runs(mut range: Range<usize>, len: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let (mut line, mut start) = if range.is_empty() { (0, 0) } else { divide(range.start, len) };
    std::iter::from_fn(move || {
        let run = (!range.is_empty()).then(|| (line, start, range.len().min(len - start)))?;
        (line, start, range.start) = (line + 1, 0, range.start + run.2);
        Some(run)
    })
}

/// Cuts `0..len` into pieces of at most `size`, as (start, length).
#[inline]
pub(crate) fn pieces(len: usize, size: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let piece = (next < len).then(|| (next, size.min(len - next)))?;
        next += piece.1;
        Some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_merge_only_where_every_operand_allows() {
        let dense = Layout::dense(&[2, 3, 1, 5]);
        let bias = Layout { shape: dense.shape.clone(), strides: vec![0, 0, 0, 1] };
        let axes = Axes::new(&dense.shape, &[(&dense, 4), (&bias, 2)], |_| true);
        assert_eq!(axes.as_slice(), [Axis { len: 6, strides: vec![20, 0] }, Axis { len: 5, strides: vec![4, 2] }]);
        assert_eq!(axes.offsets(13), [52, 6]);
    }

    #[test]
    fn tasks_cover_every_unit_once() {
        for (units, cost, threads) in [(0, 1, 2), (1, 1 << 20, 4), (37, 1 << 20, 3), (1000, 1, 8), (1000, 30, 8)] {
            let split = Split::new(units, cost, threads);
            assert!((0..split.tasks).flat_map(|task| split.range(task)).eq(0..units));
        }
    }

    #[test]
    fn runs_end_with_their_line() {
        assert!(runs(7..16, 5).eq([(1, 2, 3), (2, 0, 5), (3, 0, 1)]));
        assert_eq!(runs(0..0, 0).count(), 0);
    }
}
