//! An aggregation that feeds the register tile from the cache, so that its result never reaches memory.
//!
//! Gathering waits for memory and multiplying does not use it, so each block's product prefetches the next block's rows.

use std::sync::Arc;

use frit_ir::{DType, Reduction, Result};

use super::aggregate::{Rows, Walk};
use super::messages::{Lines, MessageSpec, Messages, Use};
use crate::axes::{Split, pieces};
use crate::cache::l2_bytes;
use crate::pack::{MatrixBlock, PackedMatrix};
use crate::tile::{self, Finish, Panel, Strip, TILE_ROWS};
use crate::{Block, Epilogue, Fault, Isa, Kernel, Layout, Task};

/// The rows that are aggregated before they are multiplied.
const BLOCK_ROWS: usize = 8 * TILE_ROWS;

/// The most cache lines that are prefetched for a block: half of the second-level cache.
fn most_lines() -> usize {
    l2_bytes() / 2 / 64
}

/// What the aggregate goes through: an elementwise expression, then a product.
#[derive(Debug)]
pub struct Factor {
    /// Applied to the aggregate, `[rows, depth]`.
    pub finish: Epilogue,
    /// The right side of the product, if it is a weight.
    pub packed: Option<Arc<PackedMatrix>>,
    /// The layout of the right side, `[depth, columns]`.
    pub layout: Layout,
    /// Applied to the product, `[rows, columns]`.
    pub epilogue: Epilogue,
}

/// `out = epilogue(finish(aggregate) × right)`.
#[derive(Debug)]
pub struct AggregateMatMul {
    isa: Isa,
    rows: Rows,
    factor: Factor,
    depth: usize,
    columns: usize,
    out_stride: isize,
}

impl AggregateMatMul {
    /// The operands are the right side unless it is packed, the dense offsets, the message's inputs, the operands of
    /// the finish and of the epilogue, and the `f32` output, whose rows are dense.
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
        Ok(Self { isa, rows, factor, depth, columns, out_stride: out.strides[0] })
    }

    /// The elements between the rows of an aggregated block: an odd number of cache lines.
    fn block_stride(&self) -> usize {
        self.depth.next_multiple_of(16) | 16
    }

    fn block_bytes(&self) -> usize {
        BLOCK_ROWS * self.block_stride() * size_of::<f32>()
    }

    /// The panels that are packed in each run.
    fn copied_panels(&self) -> usize {
        if self.factor.packed.is_some() { 0 } else { self.columns.div_ceil(self.isa.panel_columns()) }
    }

    fn panel(&self, index: usize, shared: *mut u8) -> Panel {
        let width = self.isa.panel_columns();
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
        let (width, strides) = (self.isa.panel_columns(), [0, 1].map(|axis| self.factor.layout.strides[axis]));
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
    unsafe fn multiply(&self, left: Block, operands: &[*mut u8], out: *mut f32, shared: *mut u8, lines: &[*const u8]) {
        let shares = Split::exactly(lines.len(), (self.columns / self.isa.panel_columns()).max(1));
        let (epilogue, stride, width) = (&self.factor.epilogue, self.out_stride, self.isa.panel_columns());
        let (head, out) = (Finish::of_head(epilogue, operands), out.wrapping_offset(left.row as isize * stride));
        let rows = tile::Rows::Strided { start: left.values, stride: left.stride };
        for (index, (column, columns)) in pieces(self.columns, width).enumerate() {
            let lines = if columns == width { &lines[shares.range(index)] } else { &[] };
            let strip =
                Strip::new(left.rows, self.depth, rows, self.panel(index, shared), out.wrapping_add(column), stride);
            // SAFETY: the caller's promise.
            unsafe { tile::multiply_fetching(self.isa, &Strip { finish: head.at(left.row, column), ..strip }, lines) };
        }
        // SAFETY: the caller's promise.
        unsafe { epilogue.apply_tail(operands, Block { values: out, stride, columns: self.columns, ..left }) };
    }
}

impl Kernel for AggregateMatMul {
    fn phases(&self) -> usize {
        2
    }

    fn tasks(&self, phase: usize) -> usize {
        if self.columns == 0 { 0 } else { self.rows.tasks[phase] }
    }

    fn scratch_bytes(&self) -> usize {
        self.rows.messages.scratch_bytes() + self.block_bytes() + most_lines() * size_of::<*const u8>()
    }

    fn shared_bytes(&self) -> usize {
        let panel_bytes = self.depth * self.isa.panel_columns() * size_of::<f32>();
        self.rows.shared_bytes().saturating_add(self.copied_panels().saturating_mul(panel_bytes))
    }

    fn describe(&self) -> String {
        format!("{}, into the tile in blocks of {BLOCK_ROWS} rows", self.rows.describe())
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let Self { rows, factor, .. } = self;
        let (inputs, rest) =
            task.operands[usize::from(factor.packed.is_none())..].split_at(1 + rows.messages.input_count);
        let (finish_operands, rest) = rest.split_at(factor.finish.operand_count());
        let (operands, out) = rest.split_at(rest.len() - 1);
        // SAFETY: the caller vouches for the operands and the memory, and no other task has these rows.
        unsafe {
            let mut walk = Walk::new(rows, inputs, &task);
            if task.phase == 0 {
                self.pack_panels(&task);
                return walk.prepare(task.index);
            }
            let (values, stride) =
                (task.scratch.add(rows.messages.scratch_bytes()).cast(), self.block_stride() as isize);
            let room = task.scratch.add(rows.messages.scratch_bytes() + self.block_bytes()).cast();
            let (share, room) = (walk.share(task.index), std::slice::from_raw_parts_mut(room, most_lines()));
            for (first, count) in pieces(share.len(), BLOCK_ROWS) {
                let block =
                    Block { values, stride, row: share.start + first, column: 0, rows: count, columns: self.depth };
                walk.combine(block.row..block.row + count, values, stride)?;
                factor.finish.apply(finish_operands, block);
                let (next, mut lines) =
                    (block.row + count..share.end.min(block.row + count + BLOCK_ROWS), Lines { room, count: 0 });
                walk.lines_of(next.clone(), &mut lines);
                let results =
                    |row: usize| out[0].cast::<f32>().offset(row as isize * self.out_stride).cast_const().cast();
                lines.add(next, results, self.columns * size_of::<f32>());
                self.multiply(block, operands, out[0].cast(), task.shared, &lines.room[..lines.count]);
            }
        }
        Ok(())
    }
}
