//! Weighted sums of positions along an axis: one pass of a separable resize.

use frit_ir::DType;

use super::indices::IndexReader;
use crate::axes::{Axes, Axis, Split, pieces, runs};
use crate::plane::Plane;
use crate::rows::{load, store};
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

/// The taps that are summed in registers before the sum is stored.
const TAPS_AT_ONCE: usize = 8;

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
        let lines = if columns.len == 0 { 0 } else { outer.count() * rows.len };
        let split = Split::new(lines, columns.len.saturating_mul(taps + 1), threads);
        Self { isa, reader: IndexReader::new(index_type, input.shape[axis]), taps, steps, outer, rows, columns, split }
    }

    /// Whether the elements of a row share their taps, and are contiguous.
    fn in_vectors(&self) -> bool {
        self.columns.strides == [4, 0, 0, 4] && self.taps > 0
    }

    /// The offset in the input and the weight of one tap of the sum at this row and column.
    #[inline(always)]
    unsafe fn tap(&self, planes: &[Plane; 4], row: usize, column: usize, tap: usize) -> Result<(isize, f32), Fault> {
        let at = |operand: usize| planes[operand].at(row, column).wrapping_offset(tap as isize * self.steps[operand]);
        // SAFETY: the sum has an index and a weight for each tap.
        unsafe { Ok((self.reader.read(at(1))? as isize * self.steps[0], at(2).cast::<f32>().read_unaligned())) }
    }

    #[inline(always)]
    unsafe fn sum_rows<S: Simd>(&self, s: S, planes: &[Plane; 4], rows: usize) -> Result<(), Fault> {
        let mut taps = [(0, 0.0); TAPS_AT_ONCE];
        for row in 0..rows {
            let (from, to) = (planes[0].at(row, 0).cast::<f32>(), planes[3].at(row, 0).cast::<f32>());
            for (first, count) in pieces(self.taps, TAPS_AT_ONCE) {
                // SAFETY: the row lies within the operands, and each position is checked.
                unsafe {
                    for (at, tap) in taps[..count].iter_mut().enumerate() {
                        *tap = self.tap(planes, row, 0, first + at)?;
                    }
                    for (column, lanes) in pieces(self.columns.len, S::LANES) {
                        let mut sum = if first == 0 { s.zero() } else { load(s, to.add(column), lanes) };
                        for &(offset, weight) in &taps[..count] {
                            sum = s.mul_add(
                                load(s, from.wrapping_byte_offset(offset).add(column), lanes),
                                s.splat(weight),
                                sum,
                            );
                        }
                        store(s, to.add(column), sum, lanes);
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn sum_elements(&self, planes: &[Plane; 4], rows: usize) -> Result<(), Fault> {
        /// Where rows share their taps, several are summed for each reading of them.
        const HEIGHT: usize = 8;
        let height = if planes[1].row == 0 && planes[2].row == 0 { HEIGHT } else { 1 };
        for (row, rows) in pieces(rows, height) {
            for column in 0..self.columns.len {
                let mut sums = [0.0; HEIGHT];
                // SAFETY: the rows lie within the operands, and each position is checked. The last stands in for any that
                // are missing, so that the sums stay in registers.
                unsafe {
                    for tap in 0..self.taps {
                        let (offset, weight) = self.tap(planes, row, column, tap)?;
                        for (at, sum) in sums.iter_mut().enumerate() {
                            let from = planes[0].at(row + at.min(rows - 1), column).wrapping_offset(offset);
                            *sum += weight * from.cast::<f32>().read_unaligned();
                        }
                    }
                    for (at, &sum) in sums.iter().enumerate().take(rows) {
                        planes[3].at(row + at, column).cast::<f32>().write_unaligned(sum);
                    }
                }
            }
        }
        Ok(())
    }
}

// SAFETY: each task has rows of its own, and checks its indices.
unsafe impl Kernel for Resample {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        format!("{} taps on {}", self.taps, if self.in_vectors() { "vectors" } else { "elements" })
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        for (plane, row, rows) in runs(self.split.range(task.index), self.rows.len) {
            let offsets = self.outer.offsets::<4>(plane);
            let planes = [0, 1, 2, 3].map(|at| {
                let start = task.operands[at].wrapping_offset(offsets[at]);
                Plane { start, row: self.rows.strides[at], column: self.columns.strides[at] }.shifted(row, 0)
            });
            // SAFETY: the operands have this kernel's layouts, and no other task has these rows.
            unsafe {
                match self.in_vectors() {
                    true => dispatch!(self.isa, |s| self.sum_rows(s, &planes, rows))?,
                    false => self.sum_elements(&planes, rows)?,
                }
            }
        }
        Ok(())
    }
}
