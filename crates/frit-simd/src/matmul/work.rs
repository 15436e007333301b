//! The loops of one task of a matrix product.

use std::ops::Range;

use super::plan::{Cell, TAIL_VALUES};
use super::{MatMul, Panels};
use crate::axes::pieces;
use crate::kernel::carve;
use crate::pack::MatrixBlock;
use crate::tile::{self, Finish, Panel, Region, Rows, Storage, Strip};
use crate::{Block, Target, Task};

/// One task, with its pointers resolved.
pub(super) struct Work<'a> {
    kernel: &'a MatMul,
    index: usize,
    cell: Cell,
    /// The task's first row of the left side.
    left: *const f32,
    /// The right operand's matrix.
    right: *const f32,
    /// Which packed matrix to use.
    matrix: usize,
    /// The task's first row of the output.
    out: *mut u8,
    epilogue_operands: &'a [*mut u8],
    panel_copy: *mut f32,
    left_copy: *mut f32,
    left_pairs: *mut f32,
    /// Where column zero of the first row's sums is, or would be, and the elements between rows.
    sums: (*mut f32, isize),
}

impl<'a> Work<'a> {
    pub fn new(kernel: &'a MatMul, task: Task<'a>) -> Self {
        let cell = kernel.grid.cell(task.index);
        let [left, right, out] = kernel.batch.offsets(cell.batch);
        let inputs = if matches!(kernel.panels, Panels::Operand(_)) { 2 } else { 1 };
        let last = task.operands.len() - 1;
        let row = cell.rows.start as isize;
        let out_size = kernel.epilogue.output_type().size() as isize;
        let out = task.operands[last].wrapping_offset(out + row * kernel.out_strides[0] * out_size);
        let [panel_copy, left_copy, left_pairs, staging] = carve(task.scratch, kernel.scratch_parts());
        let sums = if kernel.stages_sums {
            let start = staging.wrapping_sub(cell.panels.start * kernel.width);
            (start, (kernel.grid.group_panels * kernel.width) as isize)
        } else {
            (out.cast(), kernel.out_strides[0])
        };
        Self {
            kernel,
            index: task.index,
            cell,
            left: task.operands[0].wrapping_offset(left).cast::<f32>().wrapping_offset(row * kernel.left_strides[0]),
            right: task.operands[inputs - 1].wrapping_offset(right).cast(),
            matrix: right as usize,
            out,
            epilogue_operands: &task.operands[inputs..last],
            panel_copy,
            left_copy,
            left_pairs,
            sums,
        }
    }

    /// The task's first row among all rows of all batches, which is how the epilogue counts them.
    fn first_row(&self) -> usize {
        self.cell.batch * self.kernel.sizes.rows + self.cell.rows.start
    }

    /// # Safety
    /// As for [`crate::Kernel::run`].
    pub unsafe fn run(&self) {
        let MatMul { isa, width, sizes, block_depth, pairs, .. } = *self.kernel;
        let (rows, panels) = (self.cell.rows.len(), self.cell.panels.clone());
        let head = Finish::of_head(&self.kernel.epilogue, self.epilogue_operands);
        let reads_directly = !self.kernel.copies_panels || matches!(self.kernel.panels, Panels::Quantized(_));
        let row_panels = if rows == 1 && reads_directly && pairs.is_none() { isa.row_panels() } else { 1 };
        let whole_panels = panels.end.min(sizes.columns / width);

        // A depth of zero still takes one pass, to write the results.
        for (start, length) in pieces(sizes.depth.max(1), block_depth) {
            let depths = start..sizes.depth.min(start + length);
            let is_last = depths.end == sizes.depth;
            // SAFETY: every block lies within the operands, and the scratch memory has room for its copy.
            unsafe {
                let left = self.left_block(&depths);
                if let Some(dot) = pairs {
                    let to = (self.left_pairs, self.kernel.left_pairs_stride() as isize);
                    dot.round_rows((left.0, left.1[0]), to, rows, depths.len());
                }
                let (mut index, mut finished) = (panels.start, panels.start * width);
                while index < panels.end {
                    let count = if index + row_panels <= whole_panels { row_panels } else { 1 };
                    let finish = if is_last { head.at(self.first_row(), index * width) } else { Finish::NONE };
                    self.multiply(left, index..index + count, &depths, finish);
                    index += count;
                    let summed = sizes.columns.min(index * width);
                    if is_last && (index == panels.end || rows * (summed - finished) >= TAIL_VALUES) {
                        self.apply_tail(finished..summed);
                        finished = summed;
                    }
                }
            }
        }
    }

    /// Adds the product over `depths` to the sums of one panel, or of several if the task has one row.
    ///
    /// # Safety
    /// As for [`crate::Kernel::run`].
    unsafe fn multiply(
        &self,
        left: (*const f32, [isize; 2]),
        panels: Range<usize>,
        depths: &Range<usize>,
        finish: Finish,
    ) {
        let MatMul { isa, width, pairs, .. } = *self.kernel;
        let ((start, [stride, left_step]), sums) = (left, self.sums.0.wrapping_add(panels.start * width));
        let strip = |panel| Strip {
            left_step,
            accumulate: depths.start > 0,
            finish,
            ahead: self.ahead(panels.start, depths),
            ..Strip::new(self.cell.rows.len(), depths.len(), Rows::Strided { start, stride }, panel, sums, self.sums.1)
        };
        // SAFETY: the caller's promise.
        unsafe {
            if let (Panels::Quantized(matrix), 2..) = (&self.kernel.panels, panels.len()) {
                if depths.start == 0 {
                    sums.write_bytes(0, panels.len() * width);
                }
                matrix.add_row_product(panels.clone(), depths, (start, left_step), sums);
                // A strip of no depth is left to finish the sums.
                let nothing = strip(Panel::of_f32(sums, 0, width));
                return tile::multiply_row(isa, &Strip { depth: 0, accumulate: true, ..nothing }, 0);
            }
            let strip = strip(self.panel_block(panels.start, depths));
            match (&self.kernel.panels, pairs.filter(|_| strip.panel.columns == width)) {
                (_, Some(dot)) => {
                    let left =
                        Rows::Strided { start: self.left_pairs, stride: self.kernel.left_pairs_stride() as isize };
                    let panel = Panel { step: 2 * strip.panel.step, ..strip.panel };
                    dot.multiply(&Strip { depth: strip.depth / 2, left, panel, ..strip });
                }
                _ if panels.len() == 1 => tile::multiply(isa, &strip),
                (Panels::Packed(matrix), _) => tile::multiply_row(isa, &strip, matrix.panel_stride() as isize),
                _ => tile::multiply_row(isa, &strip, (width * size_of::<f32>()) as isize),
            }
        }
    }

    /// The task's rows of the left side at `depths`: the first element, and the strides.
    ///
    /// # Safety
    /// As for [`crate::Kernel::run`].
    unsafe fn left_block(&self, depths: &Range<usize>) -> (*const f32, [isize; 2]) {
        let MatMul { isa, left_strides, .. } = *self.kernel;
        let start = self.left.wrapping_offset(depths.start as isize * left_strides[1]);
        if !self.kernel.copies_left {
            return (start, left_strides);
        }
        let stride = self.kernel.left_copy_stride();
        let block = MatrixBlock::of_f32(start, [self.cell.rows.len(), depths.len()], left_strides);
        // SAFETY: the caller's promise.
        unsafe { block.copy_to(isa, self.left_copy, stride) };
        (self.left_copy, [stride as isize, 1])
    }

    /// The rows `depths` of panel `index`.
    ///
    /// # Safety
    /// As for [`crate::Kernel::run`].
    unsafe fn panel_block(&self, index: usize, depths: &Range<usize>) -> Panel {
        let MatMul { isa, width, sizes, copies_panels, .. } = *self.kernel;
        let columns = width.min(sizes.columns - index * width);
        let block = match &self.kernel.panels {
            Panels::Packed(matrix) => {
                let panel = matrix.panel(self.matrix, index).skip(depths.start);
                if !copies_panels || panel.storage == Storage::F32 {
                    return panel;
                }
                let shape = MatrixBlock::of_f32(panel.start.cast(), [depths.len(), columns], [width as isize, 1]);
                MatrixBlock { storage: panel.storage, ..shape }
            }
            // SAFETY: the caller's promise. Blocks of the depth are whole words of codes.
            Panels::Quantized(matrix) => return unsafe { matrix.decode_panel(index, depths, self.panel_copy) },
            &Panels::Operand(strides) => {
                let offset = depths.start as isize * strides[0] + (index * width) as isize * strides[1];
                let start = self.right.wrapping_offset(offset);
                if !copies_panels && columns.is_multiple_of(isa.lanes()) {
                    return Panel::of_f32(start, strides[0], columns);
                }
                MatrixBlock::of_f32(start, [depths.len(), columns], strides)
            }
        };
        // SAFETY: the caller's promise.
        unsafe { block.copy_to(isa, self.panel_copy, width) };
        Panel::of_f32(self.panel_copy, width as isize, columns)
    }

    /// What to prefetch while working on the rows `depths` of panel `index`.
    fn ahead(&self, index: usize, depths: &Range<usize>) -> Region {
        let MatMul { sizes, grid, next_weights, .. } = self.kernel;
        let Cell { rows, panels, .. } = &self.cell;
        if self.kernel.streams_left && (rows.start > 0 || matches!(self.kernel.panels, Panels::Operand(_))) {
            // Each strip brings in its share of the next block of rows.
            let share = (rows.len() * depths.len()).div_ceil(sizes.columns.div_ceil(self.kernel.width));
            let start = self.left.wrapping_add(rows.len() * (sizes.depth + depths.start) + index * share);
            return Region { start: start.cast(), bytes: share * size_of::<f32>() };
        }
        if rows.len() == 1 {
            return Region::NONE;
        }
        let (next, start) = if index + 1 < panels.end {
            (index + 1, depths.start)
        } else if depths.end < sizes.depth {
            (panels.start, depths.end)
        } else if let Some(region) = grid.handover(self.index, next_weights) {
            return region;
        } else if self.index + 1 < grid.tasks() {
            // This thread most likely takes the next task too.
            (if panels.end * self.kernel.width < sizes.columns { panels.end } else { 0 }, 0)
        } else {
            return Region::NONE;
        };
        self.kernel.weights(self.matrix, next, start).unwrap_or(Region::NONE)
    }

    /// Applies what the tile left of the epilogue to some columns of finished sums.
    ///
    /// # Safety
    /// As for [`crate::Kernel::run`].
    unsafe fn apply_tail(&self, columns: Range<usize>) {
        let MatMul { epilogue, out_strides: [row_stride, column_stride], .. } = self.kernel;
        let block = Block {
            values: self.sums.0.wrapping_add(columns.start),
            stride: self.sums.1,
            row: self.first_row(),
            column: columns.start,
            rows: self.cell.rows.len(),
            columns: columns.len(),
        };
        // SAFETY: the caller's promise, and the block is this task's.
        unsafe {
            if self.kernel.stages_sums {
                let offset = columns.start as isize * column_stride * epilogue.output_type().size() as isize;
                let (start, row_stride, column_stride) = (self.out.offset(offset), *row_stride, *column_stride);
                epilogue.apply_tail_into(self.epilogue_operands, block, Target { start, row_stride, column_stride });
            } else if epilogue.has_tail() {
                epilogue.apply_tail(self.epilogue_operands, block);
            }
        }
    }
}
