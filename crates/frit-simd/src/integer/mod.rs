//! Batched matrix products of bytes with zero points, summed exactly in `i32`.
//!
//! The tile multiplies the bytes as they are, and the zero points come in afterwards:
//! `Σ (a - p)(b - q) = Σ ab - p Σ b - q Σ (a - p)`. All of it wraps, as the plain sum would.

mod dot;
mod pack;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use frit_ir::DType;

pub use dot::ByteDot;
pub use pack::PackedBytes;

use crate::axes::{Axes, pieces};
use crate::kernel::carve;
use crate::matmul::plan::{self, Cell, Grid, Overheads, Sizes};
use crate::tile::{Finish, Panel, Region, Rescale, Rows, Storage, Strip, TILE_ROWS};
use crate::{Block, Epilogue, Fault, Kernel, Layout, Target, Task};
use pack::{ByteBlock, MAX_COLUMNS, panel_bytes};

/// The words of a cache line.
const LINE: usize = 16;

// The positions of the views, in `IntegerMatMul::batch` and `IntegerMatMul::strides`.
const LEFT: usize = 0;
const RIGHT: usize = 1;
const LEFT_ZERO: usize = 2;
const RIGHT_ZERO: usize = 3;
const SCALE: usize = 4;
const OUT: usize = 5;

/// The right side of an [`IntegerMatMul`].
#[derive(Clone, Debug)]
pub enum ByteRight {
    /// Weights.
    Packed {
        /// The matrices.
        matrix: Arc<PackedBytes>,
        /// For each batch axis, the matrices from one position to the next: zero where it broadcasts.
        batch_strides: Vec<isize>,
    },
    /// An operand.
    Operand {
        /// A view of `[batch.., depth, columns]`.
        layout: Layout,
        /// Whether it is `i8`, or else `u8`.
        signed: bool,
    },
}

/// The operands of `(left - left_zero) × (right - right_zero)`. All have the same batch axes, and any strides.
#[derive(Clone, Debug)]
pub struct IntegerSpec<'a> {
    /// `[batch.., rows, depth]`.
    pub left: &'a Layout,
    /// Whether the left side is `i8`, or else `u8`.
    pub left_signed: bool,
    /// The right side.
    pub right: ByteRight,
    /// `i32`, as a view of the output's shape that is the same in every column.
    pub left_zero: &'a Layout,
    /// `i32`, as a view of the output's shape that is the same in every row.
    pub right_zero: &'a Layout,
    /// `f32`, as a view of the output's shape that is the same in every row. With it, the epilogue starts from each
    /// sum as an `f32` times its scale. Without, it starts from the `i32`.
    pub scale: Option<&'a Layout>,
    /// `[batch.., rows, columns]`.
    pub out: &'a Layout,
}

/// `out = epilogue(scale * ((left - left_zero) × (right - right_zero)))`.
#[derive(Debug)]
pub struct IntegerMatMul {
    dot: ByteDot,
    sizes: Sizes,
    batch: Axes,
    /// The bytes between neighbours along the last two axes of each view.
    strides: [[isize; 2]; 6],
    /// The position of each view among the operands. That of the output is the last.
    positions: [Option<usize>; 5],
    /// What makes the left side unsigned and the right side signed: see [`ByteBlock::flip`].
    flips: [u8; 2],
    packed: Option<Arc<PackedBytes>>,
    epilogue: Epilogue,
    grid: Grid,
    /// The words between the rows of a copy of the left side, unless that is read in place.
    left_copy_stride: Option<usize>,
    /// See [`Kernel::precede`].
    next_weights: Vec<Range<usize>>,
}

impl IntegerMatMul {
    /// The operands are the left side, the right side unless it is packed, both zero points, the scale if there is
    /// one, those of the epilogue, and the output. The epilogue is over the output's shape.
    ///
    /// # Panics
    /// If the shapes do not agree, or the weights were packed for another instruction set.
    pub fn new(mut dot: ByteDot, spec: IntegerSpec<'_>, epilogue: Epilogue, threads: usize) -> Self {
        let IntegerSpec { left, left_zero, right_zero, scale, out, .. } = spec;
        let last = out.rank() - 1;
        let (depth, columns) = (left.shape[last], out.shape[last]);
        let right_shape = [&out.shape[..last - 1], &[depth, columns]].concat();
        let (packed, mut right, right_signed) = match spec.right {
            ByteRight::Packed { matrix, batch_strides } => {
                assert_eq!((matrix.dot.isa(), matrix.shape), (dot.isa(), [depth, columns]));
                dot = matrix.dot;
                let (strides, signed) = ([&batch_strides[..], &[0, 0]].concat(), matrix.signed);
                (Some(matrix), Layout { shape: right_shape.clone(), strides }, signed)
            }
            ByteRight::Operand { layout, signed } => (None, layout, signed),
        };
        assert!(left.shape[..last] == out.shape[..last] && right.shape == right_shape);
        assert!([Some(left_zero), Some(right_zero), scale].iter().flatten().all(|view| view.shape == out.shape));
        let depth_stride = std::mem::take(&mut right.strides[last - 1]);

        // The rows take in the batch axes that continue them, where everything about the columns stays put.
        let views = [
            (left, 1),
            (&right, 1),
            (left_zero, 4),
            (right_zero, 4),
            (scale.unwrap_or(right_zero), 4),
            (out, epilogue.output_type().size()),
        ];
        let mut batch = Axes::new(&out.shape[..last], &views, |_| true);
        let are_rows = |strides: &[isize]| [RIGHT, RIGHT_ZERO, SCALE].iter().all(|&view| strides[view] == 0);
        let rows = batch.as_slice().last().is_some_and(|axis| are_rows(&axis.strides)).then(|| batch.take(None));
        let mut strides = views.map(|(layout, size)| [0, layout.strides[last] * size as isize]);
        for (strides, &row_stride) in strides.iter_mut().zip(rows.iter().flat_map(|axis| &axis.strides)) {
            strides[0] = row_stride;
        }
        strides[RIGHT][0] = depth_stride;
        let sizes = Sizes { batches: batch.count(), rows: rows.map_or(1, |axis| axis.len), depth, columns };

        let mut next = 0..;
        let positions =
            [true, packed.is_none(), true, true, scale.is_some()].map(|there| there.then(|| next.next()).flatten());
        let flips = [spec.left_signed, !right_signed].map(|flips| if flips { 0x80 } else { 0 });
        let steps = depth.div_ceil(dot.group());
        let in_place =
            dot.group() == 4 && flips[0] == 0 && strides[LEFT][1] == 1 && depth % 4 == 0 && strides[LEFT][0] % 4 == 0;
        let left_copy_stride = (!in_place).then(|| steps.next_multiple_of(LINE) | LINE);
        let lanes = dot.isa().lanes();
        let overheads = Overheads {
            rows: if packed.is_some() { 4 } else { 24 },
            columns: if in_place { lanes / 4 } else { lanes / 2 },
        };
        let grid =
            Grid::new(dot.isa(), Sizes { depth: steps, ..sizes }, plan::most_rows(4 * steps), overheads, threads);
        Self {
            dot,
            sizes,
            batch,
            strides,
            positions,
            flips,
            packed,
            epilogue,
            grid,
            left_copy_stride,
            next_weights: Vec::new(),
        }
    }

    /// The words of scratch memory for staged sums, the left side's row sums, its copy, and a panel.
    fn scratch_parts(&self) -> [usize; 4] {
        let rows = self.grid.block_rows;
        let panel = if self.packed.is_some() { 0 } else { panel_bytes(self.dot, self.sizes.depth) / 4 };
        [rows * MAX_COLUMNS, rows.next_multiple_of(LINE), rows * self.left_copy_stride.unwrap_or(0), panel]
    }
}

impl Kernel for IntegerMatMul {
    fn tasks(&self, _: usize) -> usize {
        self.grid.tasks()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * 4
    }

    fn first_weights(&self, thread: usize, threads: usize) -> Option<Range<usize>> {
        let packed = self.packed.as_ref().filter(|_| self.grid.tasks() > 0)?;
        let cell = self.grid.first_cell(thread, threads);
        let start = packed.panel(self.batch.offsets::<2>(cell.batch)[RIGHT] as usize, cell.panels.start);
        Some(Region { start, bytes: panel_bytes(self.dot, self.sizes.depth) }.addresses())
    }

    fn precede(&mut self, weights: Vec<Range<usize>>) {
        self.next_weights = weights;
    }

    fn describe(&self) -> String {
        let (isa, name) = (self.dot.isa(), self.dot.name());
        let (width, right) = (isa.panel_columns(), if self.packed.is_some() { "packed" } else { "packed on the fly" });
        let (rows, columns) = (self.grid.block_rows, self.sizes.columns.min(self.grid.group_panels * width));
        format!("{isa} {TILE_ROWS}x{width} int8 tile ({name}), blocks of {rows}x{columns}, right side {right}")
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { Work::new(self, task).run() };
        Ok(())
    }
}

/// One task, with its pointers resolved.
struct Work<'a> {
    kernel: &'a IntegerMatMul,
    index: usize,
    cell: Cell,
    /// Each view at the task's batch and first row.
    starts: [*mut u8; 6],
    /// Which packed matrix to use.
    matrix: usize,
    epilogue_operands: &'a [*mut u8],
    scratch: [*mut f32; 4],
    has_row_sums: bool,
}

impl<'a> Work<'a> {
    fn new(kernel: &'a IntegerMatMul, task: Task<'a>) -> Self {
        let cell = kernel.grid.cell(task.index);
        let (offsets, last): ([isize; 6], _) = (kernel.batch.offsets(cell.batch), task.operands.len() - 1);
        let starts = std::array::from_fn(|view| {
            let row = if view == RIGHT { 0 } else { cell.rows.start as isize * kernel.strides[view][0] };
            let position = if view == OUT { Some(last) } else { kernel.positions[view] };
            position
                .map_or(std::ptr::null_mut(), |position| task.operands[position].wrapping_offset(offsets[view] + row))
        });
        let epilogue_operands = &task.operands[kernel.positions.iter().flatten().count()..last];
        let scratch = carve(task.scratch, kernel.scratch_parts());
        Self {
            kernel,
            index: task.index,
            cell,
            starts,
            matrix: offsets[RIGHT] as usize,
            epilogue_operands,
            scratch,
            has_row_sums: false,
        }
    }

    fn at<T>(&self, view: usize, row: usize, column: usize) -> *mut T {
        let [row_stride, column_stride] = self.kernel.strides[view];
        self.starts[view].wrapping_offset(row as isize * row_stride + column as isize * column_stride).cast()
    }

    fn left(&self) -> ByteBlock {
        let IntegerMatMul { sizes, strides, flips, .. } = self.kernel;
        let shape = [self.cell.rows.len(), sizes.depth];
        ByteBlock { start: self.starts[LEFT], shape, strides: strides[LEFT], flip: flips[0] }
    }

    /// # Safety
    /// As for [`Kernel::run`], and so for all methods below.
    unsafe fn run(&mut self) {
        let IntegerMatMul { dot, sizes, strides, ref epilogue, .. } = *self.kernel;
        let (width, rows) = (dot.isa().panel_columns(), self.cell.rows.len());
        let [staging, _, left_copy, _] = self.scratch;
        let row = self.cell.batch * sizes.rows + self.cell.rows.start;
        let head = Finish::of_head(epilogue, self.epilogue_operands);
        let size = epilogue.output_type().size() as isize;
        let (row_stride, column_stride) = (strides[OUT][0] / size, strides[OUT][1] / size);
        let writes_in_place = column_stride == 1 && matches!(epilogue.output_type(), DType::F32 | DType::I32);
        let first = self.cell.panels.start * width;

        // SAFETY: every block lies within the operands, and the scratch memory has room for its copy.
        unsafe {
            let left = match self.kernel.left_copy_stride {
                Some(stride) => {
                    self.left().write_words(dot, left_copy.cast(), stride);
                    Rows::Strided { start: left_copy, stride: stride as isize }
                }
                None => Rows::Strided { start: self.starts[LEFT].cast(), stride: strides[LEFT][0] / 4 },
            };
            // The tile writes whole panels, so a narrower one goes through scratch memory.
            let end = sizes.columns.min(self.cell.panels.end * width);
            let staged = if writes_in_place { end - end % width } else { first };
            let block = |values, stride, column, columns| Block { values, stride, row, column, rows, columns };
            for (offset, columns) in pieces(staged - first, (plan::TAIL_VALUES / rows).max(1).next_multiple_of(width)) {
                let (start, out) = (first + offset, self.at::<f32>(OUT, 0, first + offset));
                for column in (start..start + columns).step_by(width) {
                    self.multiply(
                        left,
                        column..column + width,
                        out.add(column - start),
                        row_stride,
                        head.at(row, column),
                    );
                }
                epilogue.apply_tail(self.epilogue_operands, block(out, row_stride, start, columns));
            }
            for (offset, columns) in pieces(end - staged, MAX_COLUMNS) {
                let (start, stride) = (staged + offset, MAX_COLUMNS as isize);
                for (at, count) in pieces(columns, width) {
                    self.multiply(left, start + at..start + at + count, staging.add(at), stride, Finish::NONE);
                }
                let target = Target { start: self.at(OUT, 0, start), row_stride, column_stride };
                epilogue.apply_into(self.epilogue_operands, block(staging, stride, start, columns), target);
            }
        }
    }

    /// Computes the task's rows of one panel, which has these `columns`.
    unsafe fn multiply(&mut self, left: Rows, columns: Range<usize>, out: *mut f32, out_stride: isize, finish: Finish) {
        let IntegerMatMul { dot, sizes, strides, flips, .. } = *self.kernel;
        let (width, rows) = (dot.isa().panel_columns(), self.cell.rows.len());
        let has_scale = !self.starts[SCALE].is_null();
        // SAFETY: the caller's promise.
        unsafe {
            let (panel, ahead) = self.panel(&columns);
            let column_sums = std::slice::from_raw_parts(panel.cast::<i32>(), width);
            let (mut right_zeros, mut scales) = ([0; MAX_COLUMNS], [0.0; MAX_COLUMNS]);
            self.read_columns(RIGHT_ZERO, &columns, &mut right_zeros);
            right_zeros[..columns.len()]
                .iter_mut()
                .for_each(|zero: &mut i32| *zero = zero.wrapping_sub(flips[1].into()));
            if has_scale {
                self.read_columns(SCALE, &columns, &mut scales);
            }

            // Symmetric weights and one zero point for all rows are the rule, and need only an offset for each column.
            let mut offsets = [0; MAX_COLUMNS];
            let is_general = strides[LEFT_ZERO][0] != 0 || right_zeros.iter().fold(0, |any, zero| any | zero) != 0;
            if is_general {
                self.write_corrections(column_sums, &right_zeros, out.cast(), out_stride);
            } else {
                let factor = self.left_zero(0).wrapping_neg();
                offsets.iter_mut().zip(column_sums).for_each(|(offset, sum)| *offset = sum.wrapping_mul(factor));
            }

            let step = (dot.group() * width) as isize;
            let panel = Panel { start: panel.add(4 * width), step, columns: width, storage: Storage::F32 };
            let plain = Strip::new(rows, sizes.depth.div_ceil(dot.group()), left, panel, out, out_stride);
            let scales = if has_scale { scales.as_ptr() } else { std::ptr::null() };
            let strip = Strip { accumulate: is_general, finish, ahead, ..plain };
            dot.multiply(&strip, Rescale { offsets: offsets.as_ptr(), scales });
        }
    }

    /// The panel that has these `columns`, and what to prefetch meanwhile.
    unsafe fn panel(&self, columns: &Range<usize>) -> (*const u8, Region) {
        let IntegerMatMul { dot, sizes, strides, flips, .. } = *self.kernel;
        let Some(matrix) = &self.kernel.packed else {
            let (start, shape) = (self.at(RIGHT, 0, columns.start), [sizes.depth, columns.len()]);
            let copy = self.scratch[3].cast();
            // SAFETY: the caller's promise.
            unsafe { ByteBlock { start, shape, strides: strides[RIGHT], flip: flips[1] }.write_panel(dot, copy) };
            return (copy, Region::NONE);
        };
        let index = columns.start / dot.isa().panel_columns();
        let next = matrix.panel(self.matrix, if columns.end < sizes.columns { index + 1 } else { 0 });
        let handover = (index + 1 == self.cell.panels.end)
            .then(|| self.kernel.grid.handover(self.index, &self.kernel.next_weights));
        let ahead = handover.flatten().unwrap_or(Region { start: next, bytes: panel_bytes(dot, sizes.depth) });
        (matrix.panel(self.matrix, index), ahead)
    }

    unsafe fn read_columns<T>(&self, view: usize, columns: &Range<usize>, to: &mut [T; MAX_COLUMNS]) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.kernel.strides[view][1] == size_of::<T>() as isize {
                let bytes = size_of_val(&to[..columns.len()]);
                return to.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(self.at(view, 0, columns.start), bytes);
            }
            for (to, column) in to.iter_mut().zip(columns.clone()) {
                *to = self.at::<T>(view, 0, column).read_unaligned();
            }
        }
    }

    /// The zero point of a row, once that is unsigned.
    unsafe fn left_zero(&self, row: usize) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { self.at::<i32>(LEFT_ZERO, row, 0).read_unaligned() }.wrapping_add(self.kernel.flips[0].into())
    }

    /// Writes what the zero points add to each result of one panel.
    unsafe fn write_corrections(&mut self, column_sums: &[i32], right_zeros: &[i32], out: *mut i32, stride: isize) {
        // SAFETY: the caller's promise.
        unsafe {
            let row_sums = std::slice::from_raw_parts_mut(self.scratch[1].cast::<i32>(), self.cell.rows.len());
            if !std::mem::replace(&mut self.has_row_sums, true) {
                self.left().row_sums(row_sums);
            }
            crate::dispatch!(self.kernel.dot.isa(), |_s| for (row, row_sum) in row_sums.iter().enumerate() {
                let zero = self.left_zero(row);
                let centred = row_sum.wrapping_sub(zero.wrapping_mul(self.kernel.sizes.depth as i32));
                let out = std::slice::from_raw_parts_mut(out.offset(row as isize * stride), column_sums.len());
                for ((out, sum), right_zero) in out.iter_mut().zip(column_sums).zip(right_zeros) {
                    *out = zero.wrapping_mul(*sum).wrapping_add(right_zero.wrapping_mul(centred)).wrapping_neg();
                }
            });
        }
    }
}
