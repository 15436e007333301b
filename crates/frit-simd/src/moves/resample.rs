//! Weighted sums of positions along an axis: one pass of a separable resize.

use frit_ir::DType;

use super::indices::IndexReader;
use crate::axes::{Axes, Axis, Split, pieces, runs};
use crate::cache::l2_bytes;
use crate::plane::Plane;
use crate::rows::{load, store};
use crate::simd::{MAX_LANES, prefetch};
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

/// The taps that are summed in registers before the sum is stored.
const TAPS_AT_ONCE: usize = 8;
/// Where rows share their taps but are not vectors, so many are summed for each reading of them.
const HEIGHT: usize = 8;
/// The columns of a unit of work where there are no vectors.
const WIDTH: usize = 1024;
/// How many columns ahead to fetch from a long axis. The hardware can't guess where an index will point.
const AHEAD: usize = 8;
/// What a tap beyond the end of the axis reads.
const ZEROS: Plane = Plane { start: [0.0f32; MAX_LANES].as_ptr().cast_mut().cast(), row: 0, column: 0 };

/// Replaces an axis of `f32` values by weighted sums of its positions.
#[derive(Debug)]
pub struct Resample {
    isa: Isa,
    reader: IndexReader,
    taps: usize,
    /// The bytes between positions of the input, between a sum's indices, and between its weights.
    steps: [isize; 3],
    /// Strides are those of the four operands.
    outer: Axes,
    rows: Axis,
    columns: Axis,
    /// The rows and the columns of a unit of work.
    unit: [usize; 2],
    split: Split,
}

impl Resample {
    /// The operands are the input, the indices and the weights, which have a row for each sum, and the output.
    pub fn new(isa: Isa, axis: usize, index_type: DType, operands: [&Layout; 4], threads: usize) -> Self {
        let [input, indices, weights, output] = operands;
        let view = |mut strides: Vec<isize>, stride: isize| {
            strides[axis] = stride;
            Layout { shape: output.shape.clone(), strides }
        };
        let per_sum = |matrix: &Layout| view(vec![0; output.rank()], matrix.strides[0]);
        let views = [view(input.strides.clone(), 0), per_sum(indices), per_sum(weights)];
        let sized = [(&views[0], 4), (&views[1], index_type.size()), (&views[2], 4), (output, 4)];
        let mut outer = Axes::new(&output.shape, &sized, |_| true).in_memory_order_of(3);
        let (columns, rows, taps) = (outer.take(None), outer.take(None), indices.shape[1]);
        let steps = [(input, axis, 4), (indices, 1, index_type.size() as isize), (weights, 1, 4)]
            .map(|(layout, axis, size)| layout.strides[axis].wrapping_mul(size));
        let reader = IndexReader::new(index_type, input.shape[axis]);
        let unit = match Self::has_vectors(&columns, taps) {
            true => [1, columns.len.max(1)],
            false => [if rows.strides[1..3] == [0, 0] { HEIGHT } else { 1 }, WIDTH],
        };
        let units = outer.count() * rows.len.div_ceil(unit[0]) * columns.len.div_ceil(unit[1]);
        let split =
            Split::new(units, (unit[0].min(rows.len) * unit[1].min(columns.len)).saturating_mul(taps + 1), threads);
        Self { isa, reader, taps, steps, outer, rows, columns, unit, split }
    }

    /// Whether the elements of a row share their taps, and are contiguous.
    fn has_vectors(columns: &Axis, taps: usize) -> bool {
        columns.strides == [4, 0, 0, 4] && taps > 0
    }

    /// What one tap of the sum at this column reads, from that column on, and its weight.
    #[inline(always)]
    unsafe fn tap(&self, planes: &[Plane; 4], column: usize, tap: usize) -> Result<(Plane, f32), Fault> {
        let at = |operand: usize| planes[operand].at(0, column).wrapping_offset(tap as isize * self.steps[operand]);
        // SAFETY: the sum has an index and a weight for each tap.
        let (position, weight) = unsafe { (self.reader.read(at(1)), at(2).cast::<f32>().read_unaligned()) };
        match position {
            Ok(position) => {
                let start = planes[0].at(0, column).wrapping_offset(position as isize * self.steps[0]);
                Ok((Plane { start, ..planes[0] }, weight))
            }
            Err(Fault::IndexOutOfRange { index, bound }) if index == bound as i64 => Ok((ZEROS, weight)),
            Err(fault) => Err(fault),
        }
    }

    #[inline(always)]
    unsafe fn sum_row<S: Simd>(&self, s: S, planes: &[Plane; 4]) -> Result<(), Fault> {
        let (mut taps, to) = ([(ZEROS, 0.0); TAPS_AT_ONCE], planes[3].start.cast::<f32>());
        for (first, count) in pieces(self.taps, TAPS_AT_ONCE) {
            // SAFETY: the row lies within the operands, and each position is checked.
            unsafe {
                for (at, tap) in taps[..count].iter_mut().enumerate() {
                    *tap = self.tap(planes, 0, first + at)?;
                }
                for (column, lanes) in pieces(self.columns.len, S::LANES) {
                    let mut sum = if first == 0 { s.zero() } else { load(s, to.add(column), lanes) };
                    for (from, weight) in &taps[..count] {
                        sum = s.mul_add(load(s, from.at(0, column).cast(), lanes), s.splat(*weight), sum);
                    }
                    store(s, to.add(column), sum, lanes);
                }
            }
        }
        Ok(())
    }

    /// Sums `ROWS` rows that share their taps.
    unsafe fn sum_elements<const ROWS: usize>(&self, planes: &[Plane; 4], columns: usize) -> Result<(), Fault> {
        let is_far = self.reader.bound.saturating_mul(ROWS * size_of::<f32>()) > l2_bytes();
        for column in 0..columns {
            for tap in (0..self.taps).take_while(|_| is_far && column + AHEAD < columns) {
                // SAFETY: that column lies within the operands.
                if let Ok((from, _)) = unsafe { self.tap(planes, column + AHEAD, tap) } {
                    (0..ROWS).for_each(|row| prefetch(from.at(row, 0)));
                }
            }
            let mut sums = [0.0; ROWS];
            // SAFETY: the rows lie within the operands, and each position is checked.
            unsafe {
                for tap in 0..self.taps {
                    let (from, weight) = self.tap(planes, column, tap)?;
                    for (row, sum) in sums.iter_mut().enumerate() {
                        *sum += weight * from.at(row, 0).cast::<f32>().read_unaligned();
                    }
                }
                for (row, &sum) in sums.iter().enumerate() {
                    planes[3].at(row, column).cast::<f32>().write_unaligned(sum);
                }
            }
        }
        Ok(())
    }
}

// SAFETY: each task has results of its own, and checks its indices.
unsafe impl Kernel for Resample {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        format!(
            "{} taps on {}",
            self.taps,
            if Self::has_vectors(&self.columns, self.taps) { "vectors" } else { "elements" }
        )
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let ([height, width], in_vectors) = (self.unit, Self::has_vectors(&self.columns, self.taps));
        let across = self.columns.len.div_ceil(width);
        for (plane, first, count) in runs(self.split.range(task.index), self.rows.len.div_ceil(height) * across) {
            let offsets = self.outer.offsets::<4>(plane);
            let planes = [0, 1, 2, 3].map(|at| {
                let start = task.operands[at].wrapping_offset(offsets[at]);
                Plane { start, row: self.rows.strides[at], column: self.columns.strides[at] }
            });
            let shifted = |row, column| planes.map(|plane| plane.shifted(row, column));
            // SAFETY: the operands have this kernel's layouts, and no other task has these units.
            unsafe {
                if in_vectors {
                    dispatch!(self.isa, |s| {
                        for row in first..first + count {
                            self.sum_row(s, &shifted(row, 0))?;
                        }
                        Ok(())
                    })?;
                    continue;
                }
                for unit in first..first + count {
                    let (row, column) = (unit / across * height, unit % across * width);
                    let (rows, columns) = (height.min(self.rows.len - row), width.min(self.columns.len - column));
                    for (done, rows) in pieces(rows, if rows == HEIGHT { HEIGHT } else { 4 }) {
                        let sum = match rows {
                            1 => Self::sum_elements::<1>,
                            2 => Self::sum_elements::<2>,
                            3 => Self::sum_elements::<3>,
                            4 => Self::sum_elements::<4>,
                            _ => Self::sum_elements::<HEIGHT>,
                        };
                        sum(self, &shifted(row + done, column), columns)?;
                    }
                }
            }
        }
        Ok(())
    }
}
