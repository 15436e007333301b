//! An SpMM that feeds the GEMM micro-kernel from the cache, so that its result never reaches memory.
//!
//! Gathering waits for memory and multiplying does not use it, so each block's matmul prefetches the next block's rows.

use std::sync::Arc;

use frit_ir::{DType, Reduction, Result};

use super::aggregate::{Rows, Walk};
use super::messages::{MessageSpec, Messages, Use};
use crate::axes::pieces;
use crate::cache::l2_bytes;
use crate::microkernel::{self, Finish, MacroKernel, Panel, Scattered};
use crate::prepack::{MatrixBlock, PackedMatrix};
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Task};

/// The fewest and the most rows that are aggregated before they are multiplied.
const BLOCK_ROWS: [usize; 2] = [12, 48];

/// The most rows, or pieces of long ones, that are prefetched for a block.
const MOST_PREFETCHED: usize = 1 << 10;

/// What the aggregate goes through: an elementwise expression, then a matmul.
#[derive(Debug)]
pub struct Factor {
    /// Applied to the aggregate.
    pub finish: Epilogue,
    /// The layout of a matrix that is put to the right of the aggregate. Together they are `[rows, depth]`.
    pub beside: Option<Layout>,
    /// The right side of the matmul, if it is a weight.
    pub packed: Option<Arc<PackedMatrix>>,
    /// The layout of the right side, `[depth, columns]`.
    pub layout: Layout,
    /// Applied to the matmul, `[rows, columns]`.
    pub epilogue: Epilogue,
}

/// `out = epilogue([finish(aggregate), beside] × right)`.
#[derive(Debug)]
pub struct AggregateMatMul {
    isa: Isa,
    rows: Rows,
    factor: Factor,
    depth: usize,
    columns: usize,
    out_stride: isize,
    block_rows: usize,
}

impl AggregateMatMul {
    /// The operands are the right side unless it is packed, the dense offsets, the message's inputs, the operands of
    /// the finish, any matrix beside the aggregate, the operands of the epilogue, and the `f32` output, whose rows are
    /// dense.
    ///
    /// # Errors
    /// As for [`Aggregate::new`](super::Aggregate::new).
    pub fn new(
        isa: Isa,
        kind: Reduction,
        offsets: DType,
        message: MessageSpec<'_>,
        factor: Factor,
        out: &Layout,
        threads: usize,
    ) -> Result<Self> {
        let (depth, columns) = (factor.layout.shape[0], out.shape[1]);
        // The tile does about this many multiply-adds in the time that an element takes to gather.
        let product_cost = depth.saturating_mul(columns) / (2 * isa.lanes());
        let rows =
            Rows::new(Messages::new(isa, message, Use::Scaled)?, kind, offsets, out.shape[0], product_cost, threads)?;
        // What one block reads and writes shares the cache with the next block's, and with the weights.
        let gathered = rows.messages.entries.div_ceil(out.shape[0].max(1)).saturating_mul(rows.messages.width());
        let row_bytes = gathered.saturating_add(depth + columns).saturating_mul(size_of::<f32>()).max(1);
        let block_rows = (l2_bytes() / 4 / row_bytes).next_multiple_of(isa.mr()).clamp(BLOCK_ROWS[0], BLOCK_ROWS[1]);
        Ok(Self { isa, rows, factor, depth, columns, out_stride: out.strides[0], block_rows })
    }

    /// The elements between the rows of an aggregated block: an odd number of cache lines, with room for the padding
    /// that the copied rows get.
    fn block_stride(&self) -> usize {
        let width = self.rows.messages.width();
        (width.next_multiple_of(16) + (self.depth - width).next_multiple_of(16)) | 16
    }

    fn block_bytes(&self) -> usize {
        self.block_rows * self.block_stride() * size_of::<f32>()
    }

    /// The panels that are packed in each run.
    fn copied_panels(&self) -> usize {
        if self.factor.packed.is_some() { 0 } else { self.columns.div_ceil(self.isa.nr()) }
    }

    fn panel(&self, index: usize, shared: *mut u8) -> Panel {
        let width = self.isa.nr();
        match &self.factor.packed {
            Some(matrix) => matrix.panel(0, index),
            None => {
                let start = shared
                    .wrapping_add(self.rows.shared_bytes())
                    .cast::<f32>()
                    .wrapping_add(index * self.depth * width);
                Panel::of_f32(start, width as isize, width.min(self.columns - index * width))
            }
        }
    }

    /// # Safety
    /// As for [`Kernel::run`], in the first phase.
    unsafe fn pack_panels(&self, task: &Task<'_>) {
        let (width, strides) = (self.isa.nr(), [0, 1].map(|axis| self.factor.layout.strides[axis]));
        for index in (task.index..self.copied_panels()).step_by(self.rows.tasks[0]) {
            let start = task.operands[0].cast::<f32>().wrapping_offset((index * width) as isize * strides[1]);
            let panel = self.panel(index, task.shared);
            let block = MatrixBlock::of_f32(start, [self.depth, panel.columns], strides);
            // SAFETY: the block lies within the right side, and the shared memory has this panel's place.
            unsafe { block.copy_to(self.isa, panel.start.cast_mut().cast(), width) };
        }
    }

    /// Multiplies a block of aggregated rows, and applies the epilogue.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the block's rows must be the task's.
    unsafe fn multiply(
        &self,
        left: Block,
        operands: &[*mut u8],
        out: *mut f32,
        shared: *mut u8,
        mut next: Scattered<'_>,
    ) {
        let (epilogue, stride, width) = (&self.factor.epilogue, self.out_stride, self.isa.nr());
        let (head, out) = (Finish::of_head(epilogue, operands), out.wrapping_offset(left.row as isize * stride));
        let tiles = left.rows / self.isa.mr() * (self.columns / width);
        let burst_depth = self.depth.div_ceil(next.close().div_ceil(tiles.max(1)).max(1));
        let rows = microkernel::Rows::of_f32(left.values, left.stride);
        for (index, column) in (0..self.columns).step_by(width).enumerate() {
            let call = MacroKernel::new(
                left.rows,
                self.depth,
                rows,
                self.panel(index, shared),
                out.wrapping_add(column),
                stride,
            );
            // SAFETY: the block's rows are readable, the panel is one of the weights', and those rows of the output are the task's.
            unsafe {
                microkernel::multiply_fetching(
                    self.isa,
                    &MacroKernel { finish: head.at(left.row, column), ..call },
                    &next,
                    burst_depth,
                )
            };
        }
        // SAFETY: this task has just written these rows of the output.
        unsafe { epilogue.apply_tail(operands, Block { values: out, stride, columns: self.columns, ..left }) };
    }
}

/// The matrix beside the aggregate.
#[derive(Clone, Copy)]
struct Beside {
    start: *const f32,
    columns: usize,
    strides: [isize; 2],
}

impl Beside {
    fn new(start: *mut u8, layout: &Layout) -> Self {
        Self { start: start.cast(), columns: layout.shape[1], strides: [layout.strides[0], layout.strides[1]] }
    }

    fn row(self, row: usize) -> *const f32 {
        self.start.wrapping_offset(row as isize * self.strides[0])
    }
}

// SAFETY: each task has rows of its own, and checks its offsets and indices.
unsafe impl Kernel for AggregateMatMul {
    fn phases(&self) -> usize {
        2
    }

    fn tasks(&self, phase: usize) -> usize {
        if self.columns == 0 { 0 } else { self.rows.tasks[phase] }
    }

    fn scratch_bytes(&self) -> usize {
        self.rows.messages.scratch_bytes() + self.block_bytes() + MOST_PREFETCHED * size_of::<*const u8>()
    }

    fn shared_bytes(&self) -> usize {
        let panel_bytes = self.depth * self.isa.nr() * size_of::<f32>();
        self.rows.shared_bytes().saturating_add(self.copied_panels().saturating_mul(panel_bytes))
    }

    fn describe(&self) -> String {
        format!("{}, into the tile in blocks of {} rows", self.rows.describe(), self.block_rows)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let Self { rows, factor, .. } = self;
        let (inputs, rest) =
            task.operands[usize::from(factor.packed.is_none())..].split_at(1 + rows.messages.input_count);
        let (finish_operands, rest) = rest.split_at(factor.finish.operand_count());
        let (beside, rest) = rest.split_at(usize::from(factor.beside.is_some()));
        let beside = beside.first().zip(factor.beside.as_ref()).map(|(&start, layout)| Beside::new(start, layout));
        let (operands, out) = rest.split_at(rest.len() - 1);
        // SAFETY: the operands have this kernel's layouts, the memory has its sizes, and no other task has these rows.
        unsafe {
            let mut walk = Walk::new(rows, inputs, &task);
            if task.phase == 0 {
                self.pack_panels(&task);
                return walk.prepare(task.index);
            }
            let (values, stride) =
                (task.scratch.add(rows.messages.scratch_bytes()).cast(), self.block_stride() as isize);
            let room = task.scratch.add(rows.messages.scratch_bytes() + self.block_bytes()).cast();
            let (share, room) = (walk.share(task.index), std::slice::from_raw_parts_mut(room, MOST_PREFETCHED));
            // What is prefetched takes at most half of the cache.
            let row_bytes = rows.messages.columns * size_of::<f32>();
            let room = &mut room[..(l2_bytes() / 2 / row_bytes.clamp(1, Scattered::LONGEST)).min(MOST_PREFETCHED)];
            for (first, count) in pieces(share.len(), self.block_rows) {
                let (row, width) = (share.start + first, rows.messages.width());
                let block = Block { values, stride, row, column: 0, rows: count, columns: width };
                walk.combine(row..row + count, values, stride)?;
                factor.finish.apply(finish_operands, block);
                // Beyond its own rows, this thread most likely takes the next task too.
                let next = row + count..rows.count().min(row + count + self.block_rows);
                let mut list = Scattered::new(room, row_bytes);
                walk.list_gathered(next.clone(), &mut list);
                if let Some(beside) = beside {
                    let own = MatrixBlock::of_f32(beside.row(row), [count, beside.columns], beside.strides);
                    own.copy_to(self.isa, values.add(width), stride as usize);
                    if beside.strides[1] == 1 {
                        list.add(next.clone().map(|row| beside.row(row).cast()), beside.columns * size_of::<f32>());
                    }
                }
                let results =
                    |row: usize| out[0].cast::<f32>().offset(row as isize * self.out_stride).cast_const().cast();
                list.add(next.map(results), self.columns * size_of::<f32>());
                self.multiply(block, operands, out[0].cast(), task.shared, list);
            }
        }
        Ok(())
    }
}
