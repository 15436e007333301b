//! Batched matrix products in `f32`.

pub(crate) mod plan;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use crate::axes::{Axes, pieces};
use crate::cache::l2_bytes;
use crate::epilogue::{Block, Epilogue, Target};
use crate::kernel::carve;
use crate::pack::{MatrixBlock, PackedMatrix};
use crate::tile::{self, Finish, PairDot, Panel, Region, Rows, Storage, Strip, TILE_ROWS};
use crate::{Fault, Isa, Kernel, Layout, Task};
use plan::{Cell, Grid, Overheads, Sizes};

/// Up to this many rows, a panel is used too few times to pay for copying it.
const FEW_ROWS: usize = 4 * TILE_ROWS;
/// The columns that the epilogue's tail waits for, so that its rows are long enough to run at full speed.
const TAIL_COLUMNS: usize = 64;
/// The elements of a cache line.
const LINE: usize = 16;

/// The right side of a [`MatMul`].
#[derive(Clone, Debug)]
pub enum Right {
    /// Weights.
    Packed {
        /// The matrices.
        matrix: Arc<PackedMatrix>,
        /// For each batch axis, the matrices from one position to the next: zero where it broadcasts.
        batch_strides: Vec<isize>,
    },
    /// An operand, as a view of `[batch.., depth, columns]`.
    Operand(Layout),
}

/// Where panels come from.
#[derive(Debug)]
enum Panels {
    Packed(Arc<PackedMatrix>),
    /// The operand's strides along the depth and the columns.
    Operand([isize; 2]),
}

/// `out = epilogue(left × right)`.
#[derive(Debug)]
pub struct MatMul {
    isa: Isa,
    /// The columns of a whole panel.
    width: usize,
    sizes: Sizes,
    /// The batch axes of the left side, the right side and the output.
    batch: Axes,
    left_strides: [isize; 2],
    panels: Panels,
    out_strides: [isize; 2],
    epilogue: Epilogue,
    grid: Grid,
    block_depth: usize,
    /// Whether each block of the left side is copied, to make its rows contiguous.
    copies_left: bool,
    /// If set, each block of the left side is also rounded to bf16, and whole panels are multiplied by this.
    pairs: Option<PairDot>,
    /// Whether each block of a panel is copied, to make it contiguous `f32`.
    copies_panels: bool,
    /// Whether sums are gathered in scratch memory, because the output's columns are not neighbouring `f32`s.
    stages_sums: bool,
    /// Whether to prefetch the left side, because it is long and the right side stays in the cache.
    streams_left: bool,
}

impl MatMul {
    /// A product of `left`, `[batch.., rows, depth]`, and `right` into `out`, `[batch.., rows, columns]`.
    ///
    /// All have the same batch axes, with strides of zero to broadcast. The epilogue is over `out`'s shape. The
    /// operands are the left side, the right side unless it is packed, those of the epilogue, and the output.
    ///
    /// # Panics
    /// If the shapes do not agree, or the weights were packed for another instruction set.
    pub fn new(isa: Isa, left: &Layout, right: Right, out: &Layout, epilogue: Epilogue, threads: usize) -> Self {
        let rank = out.rank();
        assert!(rank >= 2 && left.rank() == rank && left.shape[..rank - 1] == out.shape[..rank - 1]);
        let (depth, columns) = (left.shape[rank - 1], out.shape[rank - 1]);
        let (panels, mut right_strides, right_size) = match right {
            Right::Packed { matrix, batch_strides } => {
                assert_eq!((matrix.isa(), matrix.depth(), matrix.columns()), (isa, depth, columns));
                (Panels::Packed(matrix), batch_strides, 1)
            }
            Right::Operand(Layout { shape, mut strides }) => {
                assert!(shape[..rank - 2] == out.shape[..rank - 2] && shape[rank - 2..] == [depth, columns]);
                let inner = strides.split_off(rank - 2);
                (Panels::Operand([inner[0], if columns == 1 { 1 } else { inner[1] }]), strides, size_of::<f32>())
            }
        };
        assert_eq!(right_strides.len(), rank - 2);

        // The rows are one more axis along which the right side stays put, and take in the batch axes that continue it.
        right_strides.push(0);
        let right = Layout { shape: out.shape[..rank - 1].to_vec(), strides: right_strides };
        let out_size = epilogue.output_type().size();
        let operands = [(left, size_of::<f32>()), (&right, right_size), (out, out_size)];
        let mut batch = Axes::new(&right.shape, &operands, |_| true);
        let (rows, left_stride, out_stride) = if batch.as_slice().last().is_some_and(|axis| axis.strides[1] == 0) {
            let axis = batch.take(None);
            (axis.len, axis.strides[0] / size_of::<f32>() as isize, axis.strides[2] / out_size as isize)
        } else {
            (1, 0, 0)
        };
        let left_strides = [left_stride, if depth == 1 { 1 } else { left.strides[rank - 1] }];
        let out_strides = [out_stride, if columns == 1 { 1 } else { out.strides[rank - 1] }];
        let sizes = Sizes { batches: batch.count(), rows, depth, columns };

        let width = isa.panel_columns();
        let pairs = if let Panels::Packed(matrix) = &panels { matrix.pairs() } else { None };
        let per_word = if pairs.is_some() { 2 } else { 1 };
        let copies_left = left_strides[1] != 1 && (pairs.is_some() || rows > 1 && columns > 2 * width);
        let mut block_depth = plan::block_depth(isa, depth / per_word) * per_word;
        let copies_panels = match &panels {
            Panels::Packed(matrix) => matrix.storage() != Storage::F32 && pairs.is_none() && rows > FEW_ROWS,
            Panels::Operand([stride, 1]) if rows <= FEW_ROWS || stride.unsigned_abs() <= width => {
                // A few long rows at a time are streams that the processor prefetches. A whole column is not.
                if stride.unsigned_abs() > 16 * LINE {
                    block_depth = 32;
                }
                false
            }
            Panels::Operand(_) => true,
        };
        let overheads = Overheads {
            rows: if copies_panels { 12 } else { 4 },
            columns: if copies_left { 2 * isa.lanes() } else { per_word * per_word * isa.lanes() / 4 },
        };
        let most_rows = plan::most_rows(block_depth / per_word * size_of::<f32>());
        let grid = Grid::new(isa, sizes, most_rows, overheads, threads);
        let stages_sums = out_strides[1] != 1 || epilogue.output_type() != frit_ir::DType::F32;
        let streams_left = left_strides == [depth as isize, 1]
            && rows > most_rows
            && depth.saturating_mul(columns) <= l2_bytes() / 4 / size_of::<f32>();
        Self {
            isa,
            width,
            sizes,
            batch,
            left_strides,
            panels,
            out_strides,
            epilogue,
            grid,
            block_depth,
            copies_left,
            pairs,
            copies_panels,
            stages_sums,
            streams_left,
        }
    }

    /// The elements between the rows of a copied block of the left side: an odd number of cache lines.
    fn left_copy_stride(&self) -> usize {
        self.block_depth | LINE
    }

    /// The same for a block that is rounded to pairs.
    fn left_pairs_stride(&self) -> usize {
        (self.block_depth / 2) | LINE
    }

    /// The elements of scratch memory for a block of a panel, a block of the left side, its pairs, and a task's sums.
    fn scratch_parts(&self) -> [usize; 4] {
        let (rows, columns) = (self.grid.block_rows, self.grid.group_panels * self.width);
        let may_copy_panels = self.copies_panels || matches!(self.panels, Panels::Operand(_));
        [
            usize::from(may_copy_panels) * self.block_depth * self.width,
            usize::from(self.copies_left) * rows * self.left_copy_stride(),
            usize::from(self.pairs.is_some()) * rows * self.left_pairs_stride(),
            usize::from(self.stages_sums) * rows * columns,
        ]
    }
}

impl Kernel for MatMul {
    fn tasks(&self, _: usize) -> usize {
        self.grid.tasks()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn describe(&self) -> String {
        let right = match &self.panels {
            Panels::Packed(_) if self.pairs.is_some() => "packed bf16, multiplied in bf16".to_owned(),
            Panels::Packed(matrix) => format!("packed {}", matrix.storage().name()),
            Panels::Operand(_) if self.copies_panels => "packed on the fly".to_owned(),
            Panels::Operand(_) => "read in place".to_owned(),
        };
        let (rows, columns) = (self.grid.block_rows, (self.grid.group_panels * self.width).min(self.sizes.columns));
        let depth = self.block_depth.min(self.sizes.depth);
        format!("{} {TILE_ROWS}x{} tile, blocks of {rows}x{depth}x{columns}, right side {right}", self.isa, self.width)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { Work::new(self, task).run() };
        Ok(())
    }
}

/// One task, with its pointers resolved.
struct Work<'a> {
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
    fn new(kernel: &'a MatMul, task: Task<'a>) -> Self {
        let cell = kernel.grid.cell(task.index);
        let [left, right, out] = kernel.batch.offsets(cell.batch);
        let inputs = if matches!(kernel.panels, Panels::Packed(_)) { 1 } else { 2 };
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
    /// As for [`Kernel::run`].
    unsafe fn run(&self) {
        let MatMul { isa, width, sizes, block_depth, pairs, .. } = *self.kernel;
        let (rows, panels) = (self.cell.rows.len(), self.cell.panels.clone());
        let head = Finish::of_head(&self.kernel.epilogue, self.epilogue_operands);
        let row_panels = if rows == 1 && !self.kernel.copies_panels && pairs.is_none() { isa.row_panels() } else { 1 };
        let whole_panels = panels.end.min(sizes.columns / width);

        // A depth of zero still takes one pass, to write the results.
        for (start, length) in pieces(sizes.depth.max(1), block_depth) {
            let depths = start..sizes.depth.min(start + length);
            let is_last = depths.end == sizes.depth;
            // SAFETY: every block lies within the operands, and the scratch memory has room for its copy.
            unsafe {
                let (first, [stride, left_step]) = self.left_block(&depths);
                let left = Rows::Strided { start: first, stride };
                let pairs_stride = self.kernel.left_pairs_stride() as isize;
                if let Some(dot) = pairs {
                    dot.round_rows((first, stride), (self.left_pairs, pairs_stride), rows, depths.len());
                }
                let (mut index, mut finished) = (panels.start, panels.start * width);
                while index < panels.end {
                    let count = if index + row_panels <= whole_panels { row_panels } else { 1 };
                    let (column, panel) = (index * width, self.panel_block(index, &depths));
                    let strip = Strip {
                        left_step,
                        accumulate: start > 0,
                        finish: if is_last { head.at(self.first_row(), column) } else { Finish::NONE },
                        ahead: self.ahead(index, &depths),
                        ..Strip::new(rows, depths.len(), left, panel, self.sums.0.wrapping_add(column), self.sums.1)
                    };
                    match (&self.kernel.panels, pairs.filter(|_| index < whole_panels)) {
                        (_, Some(dot)) => {
                            let left = Rows::Strided { start: self.left_pairs, stride: pairs_stride };
                            let panel = Panel { step: 2 * panel.step, ..panel };
                            dot.multiply(&Strip { depth: strip.depth / 2, left, panel, ..strip });
                        }
                        _ if count == 1 => tile::multiply(isa, &strip),
                        (Panels::Packed(matrix), _) => tile::multiply_row(isa, &strip, matrix.panel_stride() as isize),
                        (Panels::Operand(_), _) => tile::multiply_row(isa, &strip, (width * size_of::<f32>()) as isize),
                    }
                    index += count;
                    let summed = sizes.columns.min(index * width);
                    if is_last && (index == panels.end || (rows > TILE_ROWS && summed - finished >= TAIL_COLUMNS)) {
                        self.apply_tail(finished..summed);
                        finished = summed;
                    }
                }
            }
        }
    }

    /// The task's rows of the left side at `depths`: the first element, and the strides.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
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
    /// As for [`Kernel::run`].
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
        let MatMul { sizes, block_depth, grid, .. } = self.kernel;
        let Cell { rows, panels, .. } = &self.cell;
        if self.kernel.streams_left && (rows.start > 0 || matches!(self.kernel.panels, Panels::Operand(_))) {
            // Each strip brings in its share of the next block of rows.
            let share = (rows.len() * depths.len()).div_ceil(sizes.columns.div_ceil(self.kernel.width));
            let start = self.left.wrapping_add(rows.len() * (sizes.depth + depths.start) + index * share);
            return Region { start: start.cast(), bytes: share * size_of::<f32>() };
        }
        let Panels::Packed(matrix) = &self.kernel.panels else { return Region::NONE };
        if rows.len() == 1 {
            return Region::NONE;
        }
        let (next, start) = if index + 1 < panels.end {
            (index + 1, depths.start)
        } else if depths.end < sizes.depth {
            (panels.start, depths.end)
        } else if self.index + 1 < grid.tasks() {
            // This thread most likely takes the next task too.
            (if panels.end < matrix.panels() { panels.end } else { 0 }, 0)
        } else {
            return Region::NONE;
        };
        matrix.panel(self.matrix, next).skip(start).region((sizes.depth - start).min(*block_depth))
    }

    /// Applies what the tile left of the epilogue to some columns of finished sums.
    ///
    /// # Safety
    /// As for [`Kernel::run`].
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

impl Finish {
    /// The head of an epilogue, at row zero and column zero.
    pub fn of_head(epilogue: &Epilogue, operands: &[*mut u8]) -> Self {
        let head = epilogue.head();
        let pointer =
            |index: Option<usize>| index.map_or(std::ptr::null(), |index| operands[index].cast_const().cast());
        Self {
            bias: pointer(head.bias),
            residual: pointer(head.residual.map(|(index, _)| index)),
            residual_stride: head.residual.map_or(0, |(_, stride)| stride),
            clamp: head.clamp,
        }
    }
}
