//! The loops of one task of a GEMM.

use std::ops::Range;

use super::blocking::{Cell, Sizes, TAIL_VALUES};
use super::{Gemm, Int8, Panels};
use crate::axes::pieces;
use crate::kernel::carve;
use crate::microkernel::{self, Finish, MacroKernel, Panel, Region, Rows, Storage};
use crate::plane::{self, Plane};
use crate::prepack::MatrixBlock;
use crate::{Block, Target, Task};

/// One task, with its pointers resolved.
///
/// Its unsafe methods all need the same: the task's operands have the layouts that the GEMM was built from, its scratch
/// memory has the parts that were asked for, and no other task has its cell.
pub(super) struct Work<'a> {
    pub gemm: &'a Gemm,
    pub task: Task<'a>,
    pub cell: Cell,
    /// The task's first row of A.
    pub a: *const u8,
    /// Its matrix of B, if that is an operand.
    pub b: *const u8,
    /// Which packed matrix to use.
    pub matrix: usize,
    /// The task's first row of C.
    c: *mut u8,
    pub epilogue_operands: &'a [*mut u8],
    pub panel_copy: *mut f32,
    pub a_copy: *mut f32,
    pub a_words: *mut f32,
    pub staging: *mut f32,
    pub partial_sums: *mut f32,
    pub row_sums: *mut i32,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    pub outliers: *mut f32,
}

/// A block of A.
#[derive(Clone, Copy)]
struct BlockOfA {
    /// As `f32`, unless it lies in pairs already: the first element, and the strides.
    floats: (*const f32, [isize; 2]),
    /// As the micro-kernel takes it.
    words: Rows,
}

/// Where some sums are: the first, and the words between rows.
pub(super) type Sums = (*mut f32, isize);

impl<'a> Work<'a> {
    pub fn new(gemm: &'a Gemm, task: Task<'a>) -> Self {
        let cell = gemm.grid.cell(task.index);
        let cell = if let Some(int8) = &gemm.int8 { int8.results(cell) } else { cell };
        let [a, b, c] = gemm.batch.offsets(cell.batch);
        let (matrices, last) = (if matches!(gemm.panels, Panels::Operand(_)) { 2 } else { 1 }, task.operands.len() - 1);
        let (a_size, inputs) = (gemm.a_size as isize, matrices + gemm.int8.as_ref().map_or(0, Int8::operands));
        let (row, c_size) = (cell.rows.start as isize, gemm.epilogue.output_type().size() as isize);
        let [panel_copy, a_copy, a_words, staging, partial_sums, row_sums, outliers] =
            carve(task.scratch, gemm.scratch_parts());
        Self {
            gemm,
            task,
            cell,
            a: task.operands[0].wrapping_offset(a + row * gemm.a_strides[0] * a_size),
            b: task.operands[matrices - 1].wrapping_offset(b),
            matrix: b as usize,
            c: task.operands[last].wrapping_offset(c + row * gemm.c_strides[0] * c_size),
            epilogue_operands: &task.operands[inputs..last],
            panel_copy,
            a_copy,
            a_words,
            staging,
            partial_sums,
            row_sums: row_sums.cast(),
            outliers,
        }
    }

    /// The task's first row among all rows of all batches, which is how the epilogue counts them.
    pub fn first_row(&self) -> usize {
        self.cell.batch * self.gemm.sizes.m + self.cell.rows.start
    }

    /// The sums from `column` on.
    fn sums(&self, column: usize) -> Sums {
        let Gemm { kernel, stages_sums, c_strides, grid, .. } = *self.gemm;
        if !stages_sums {
            return (self.target(column).start.cast(), c_strides[0]);
        }
        let first = self.cell.panels.start * kernel.nr;
        (self.staging.wrapping_add(column - first), (grid.group_panels * kernel.nr) as isize)
    }

    /// Runs a task of floats.
    ///
    /// # Safety
    /// See [`Work`].
    pub unsafe fn run(&self) {
        let Gemm { isa, kernel, sizes, kc, bf16, packs_b, .. } = *self.gemm;
        let (rows, nr, panels) = (self.cell.rows.len(), kernel.nr, &self.cell.panels);
        let head = Finish::of_head(&self.gemm.epilogue, self.epilogue_operands);
        let reads_directly = !packs_b || matches!(self.gemm.panels, Panels::Quantized(_));
        let row_panels = if rows == 1 && reads_directly && bf16.is_none() { isa.row_panels() } else { 1 };
        let whole_panels = panels.end.min(sizes.n / nr);

        // A K of zero still takes one pass, to write the results.
        for (start, length) in pieces(sizes.k.max(1), kc) {
            let ks = start..sizes.k.min(start + length);
            let is_last = ks.end == sizes.k;
            // SAFETY: the blocks of K and the panels are those of the task's cell.
            unsafe {
                let a = self.block_of_a(&ks);
                let (mut index, mut finished) = (panels.start, panels.start * nr);
                while index < panels.end {
                    let count = if index + row_panels <= whole_panels { row_panels } else { 1 };
                    let finish = if is_last { head.at(self.first_row(), index * nr) } else { Finish::NONE };
                    self.multiply_floats(a, index..index + count, &ks, self.sums(index * nr), finish);
                    index += count;
                    let summed = sizes.n.min(index * nr);
                    if is_last && (index == panels.end || rows * (summed - finished) >= TAIL_VALUES) {
                        self.apply_tail(finished..summed);
                        finished = summed;
                    }
                }
            }
        }
    }

    /// Runs a task of a few columns as `Cᵀ = Bᵀ × Aᵀ`, unless it has too few rows for that.
    ///
    /// # Safety
    /// See [`Work`]. B must be one narrow panel, and K one block.
    pub unsafe fn run_transposed(&self) {
        let (Sizes { k, n, .. }, sums) = (self.gemm.sizes, self.sums(0));
        // SAFETY: the panel and the block of K are the task's, and so are the sums and their part of C.
        unsafe {
            if self.cell.rows.len() < self.gemm.kernel.nr {
                self.multiply_floats(self.block_of_a(&(0..k)), 0..1, &(0..k), sums, Finish::NONE);
            } else {
                self.multiply_transposed(sums);
            }
            self.gemm.epilogue.apply_into(self.epilogue_operands, self.block(sums, &(0..n)), self.target(0));
        }
    }

    /// Writes the task's sums, with neighboring rows of A as the panels and B's columns as the rows.
    ///
    /// # Safety
    /// As for [`Work::run_transposed`], and the task must have at least a panel's width of rows.
    unsafe fn multiply_transposed(&self, (sums, sums_stride): Sums) {
        let Gemm { isa, kernel, sizes: Sizes { k, n, .. }, a_strides: [_, stride], .. } = *self.gemm;
        let (rows, nr) = (self.cell.rows.len(), kernel.nr);
        // SAFETY: each call has whole vectors of the task's rows, and the scratch memory has room for their sums.
        unsafe {
            let b = self.panel_block(0, &(0..k));
            let (columns, a_step) = (Rows::of_f32(b.start.cast(), 1), b.step / size_of::<f32>() as isize);
            // The last panel overlaps the one before, instead of being partial.
            for row in (0..rows).step_by(nr).map(|row| row.min(rows - nr)) {
                let panel = Panel::of_f32(self.a.cast::<f32>().add(row), stride, nr);
                let call = MacroKernel::new(n, k, columns, panel, self.partial_sums.add(row), rows as isize);
                microkernel::multiply(isa, &MacroKernel { a_step, ..call });
            }
            let from = Plane::packed(self.partial_sums.cast(), rows, 4).transposed();
            plane::copy(isa, 4, from, Plane { start: sums.cast(), row: 4 * sums_stride, column: 4 }, rows, n);
        }
    }

    /// Adds the products over `ks` to the sums of one panel, or of several if the task has one row.
    ///
    /// # Safety
    /// See [`Work`]. `a` must be the block for `ks`, and `sums` have room for the panels.
    unsafe fn multiply_floats(&self, a: BlockOfA, panels: Range<usize>, ks: &Range<usize>, sums: Sums, finish: Finish) {
        let Gemm { isa, kernel, bf16, narrows, .. } = *self.gemm;
        let (start, [stride, a_step]) = a.floats;
        let call = |panel| MacroKernel {
            a_step,
            accumulate: ks.start > 0,
            finish,
            ahead: self.ahead(panels.start, ks),
            ..MacroKernel::new(self.cell.rows.len(), ks.len(), Rows::of_f32(start, stride), panel, sums.0, sums.1)
        };
        // SAFETY: each call describes the task's rows, a block of a panel and its sums, and several panels are whole.
        unsafe {
            if let (Panels::Quantized(matrix), 2..) = (&self.gemm.panels, panels.len()) {
                if ks.start == 0 {
                    sums.0.write_bytes(0, panels.len() * kernel.nr);
                }
                matrix.add_row_product(panels.clone(), ks, (start, a_step), sums.0);
                // A call with a K of zero is left to finish the sums.
                let nothing = call(Panel::of_f32(sums.0, 0, kernel.nr));
                return microkernel::multiply_row(isa, &MacroKernel { k: 0, accumulate: true, ..nothing }, 0);
            }
            let call = call(self.panel_block(panels.start, ks));
            match &self.gemm.panels {
                _ if bf16.is_some() => {
                    let panel = Panel { step: kernel.k_group as isize * call.panel.step, ..call.panel };
                    kernel.run(isa, &MacroKernel { k: call.k / kernel.k_group, a: a.words, panel, narrows, ..call });
                }
                _ if panels.len() == 1 => microkernel::multiply(isa, &call),
                Panels::Packed(matrix) => microkernel::multiply_row(isa, &call, matrix.panel_stride() as isize),
                _ => microkernel::multiply_row(isa, &call, (kernel.nr * size_of::<f32>()) as isize),
            }
        }
    }

    /// The task's rows of A at `ks`, copied and packed as need be.
    ///
    /// # Safety
    /// See [`Work`]. `ks` must be a block of K.
    unsafe fn block_of_a(&self, ks: &Range<usize>) -> BlockOfA {
        let Gemm { isa, kernel, a_strides, a_size, copies_a, packs_a, bf16, .. } = *self.gemm;
        let (rows, packed_stride) = (self.cell.rows.len(), self.gemm.a_copy_stride(kernel.k_group) as isize);
        let start = self.a.wrapping_offset(ks.start as isize * a_strides[1] * a_size as isize);
        let mut floats = (start.cast::<f32>(), a_strides);
        if bf16.is_some() && !packs_a {
            return BlockOfA { floats, words: Rows::Strided { start: start.cast(), stride: a_strides[0] / 2 } };
        }
        // SAFETY: the block lies in A, and each copy has its part of the scratch memory.
        unsafe {
            if copies_a {
                let stride = self.gemm.a_copy_stride(1);
                let storage = if a_size == size_of::<f32>() { Storage::F32 } else { Storage::Bf16 };
                let block = MatrixBlock { storage, ..MatrixBlock::of_f32(floats.0, [rows, ks.len()], a_strides) };
                block.copy_to(isa, self.a_copy, stride);
                floats = (self.a_copy, [stride as isize, 1]);
            }
            if let Some(dot) = bf16 {
                dot.round_rows((floats.0, floats.1[0]), (self.a_words, packed_stride), rows, ks.len());
            }
        }
        BlockOfA { floats, words: Rows::Strided { start: self.a_words.cast(), stride: packed_stride } }
    }

    /// The rows `ks` of the float panel `index`.
    ///
    /// # Safety
    /// See [`Work`]. Both must be of the task's cell.
    unsafe fn panel_block(&self, index: usize, ks: &Range<usize>) -> Panel {
        let Gemm { isa, kernel, sizes, packs_b, .. } = *self.gemm;
        let (nr, columns) = (kernel.nr, kernel.nr.min(sizes.n - index * kernel.nr));
        let block = match &self.gemm.panels {
            Panels::Packed(matrix) => {
                let panel = matrix.panel(self.matrix, index).skip(ks.start);
                if !packs_b || panel.storage == Storage::F32 {
                    return panel;
                }
                let shape = MatrixBlock::of_f32(panel.start.cast(), [ks.len(), columns], [nr as isize, 1]);
                MatrixBlock { storage: panel.storage, ..shape }
            }
            // SAFETY: the scratch memory has room for a block of a panel, and blocks of K are whole words of the format.
            Panels::Quantized(matrix) => return unsafe { matrix.decode_panel(index, ks, self.panel_copy) },
            &Panels::Operand(strides) => {
                let offset = ks.start as isize * strides[0] + (index * nr) as isize * strides[1];
                let start = self.b.cast::<f32>().wrapping_offset(offset);
                if !packs_b && columns.is_multiple_of(isa.lanes()) {
                    return Panel::of_f32(start, strides[0], columns);
                }
                MatrixBlock::of_f32(start, [ks.len(), columns], strides)
            }
            Panels::PackedInt8(_) => unreachable!("the constructors keep floats and bytes apart"),
        };
        // SAFETY: the block lies in B, and the scratch memory has room for a block of a panel.
        unsafe { block.copy_to(isa, self.panel_copy, nr) };
        Panel::of_f32(self.panel_copy, nr as isize, columns)
    }

    /// What to prefetch while working on the rows `ks` of panel `index`.
    pub fn ahead(&self, index: usize, ks: &Range<usize>) -> Region {
        let Gemm { kernel, sizes, grid, a_size, next_weights, .. } = self.gemm;
        let (Cell { rows, panels, .. }, task) = (&self.cell, self.task.index);
        if self.gemm.streams_a && (rows.start > 0 || matches!(self.gemm.panels, Panels::Operand(_))) {
            // Each call brings in its share of the next block of rows.
            let share = (rows.len() * ks.len()).div_ceil(sizes.n.div_ceil(kernel.nr));
            let start = self.a.wrapping_add((rows.len() * (sizes.k + ks.start) + index * share) * a_size);
            return Region { start, bytes: share * a_size };
        }
        if rows.len() == 1 && self.gemm.int8.is_none() {
            return Region::NONE;
        }
        let (next, start) = if index + 1 < panels.end {
            (index + 1, ks.start)
        } else if ks.end < sizes.k {
            (panels.start, ks.end)
        } else if let Some(region) = grid.handover(task, next_weights) {
            return region;
        } else if task + 1 < grid.tasks() {
            // This thread most likely takes the next task too.
            (if panels.end * kernel.nr < sizes.n { panels.end } else { 0 }, 0)
        } else {
            return Region::NONE;
        };
        self.gemm.weights(self.matrix, next, start).unwrap_or(Region::NONE)
    }

    pub fn block(&self, (values, stride): Sums, columns: &Range<usize>) -> Block {
        let (row, rows) = (self.first_row(), self.cell.rows.len());
        Block { values, stride, row, column: columns.start, rows, columns: columns.len() }
    }

    /// The task's rows of C, from `column` on.
    pub fn target(&self, column: usize) -> Target {
        let Gemm { ref epilogue, c_strides: [row_stride, column_stride], .. } = *self.gemm;
        let offset = column as isize * column_stride * epilogue.output_type().size() as isize;
        Target { start: self.c.wrapping_offset(offset), row_stride, column_stride }
    }

    /// Applies what the micro-kernel has left of the epilogue to some columns of finished sums.
    ///
    /// # Safety
    /// See [`Work`]. The columns must be the task's.
    unsafe fn apply_tail(&self, columns: Range<usize>) {
        let (epilogue, block) = (&self.gemm.epilogue, self.block(self.sums(columns.start), &columns));
        // SAFETY: the block holds this task's sums, and the target is its part of C.
        unsafe {
            if self.gemm.stages_sums {
                epilogue.apply_tail_into(self.epilogue_operands, block, self.target(columns.start));
            } else if epilogue.has_tail() && !self.gemm.narrows {
                epilogue.apply_tail(self.epilogue_operands, block);
            }
        }
    }
}
