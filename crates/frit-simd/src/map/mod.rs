//! One elementwise expression over strided operands. This is also the kernel that copies, transposes, casts and fills.

#[cfg(test)]
mod tests;

use frit_ir::{Expr, Result};

use crate::axes::{Axes, Axis, Split, pieces, runs};
use crate::cache::LINE_WORDS;
use crate::interpreter::{Program, sized_operands};
use crate::plane::{self, Plane};
use crate::{Fault, Isa, Kernel, Layout, Task};

/// The elements from which a plane's dispatch costs little.
const FULL_PLANE: usize = 512;
/// The elements in a block that is only copied, and so needs no registers.
const COPY_BLOCK: usize = 4096;

/// Computes `output = expr(inputs)` for every element.
#[derive(Debug)]
pub struct Map {
    isa: Isa,
    program: Program,
    size: usize,
    /// Strides are those of the inputs, then the output's.
    outer: Axes,
    rows: Axis,
    columns: Axis,
    height: usize,
    width: usize,
    /// How many blocks lie side by side, and how many such strips make a plane.
    blocks_per_strip: usize,
    strips_per_plane: usize,
    split: Split,
    /// A recurrent layer runs such maps so often that finding the block would show.
    is_one_block: bool,
}

impl Map {
    /// Whether the expression keeps few enough values alive.
    pub fn accepts(expr: &Expr) -> bool {
        Program::fits(expr)
    }

    /// The operands are `inputs`, which all have the output's shape, and then the output. The output may be exactly one
    /// of the inputs, with the same layout and element size.
    ///
    /// # Errors
    /// When the expression keeps too many values alive, or does not fit the inputs.
    pub fn new(isa: Isa, expr: &Expr, inputs: &[Layout], output: &Layout, threads: usize) -> Result<Self> {
        let (program, size) = (Program::new(isa, expr)?, expr.dtype().size());
        let mut operands = sized_operands(expr, 0, &output.shape, inputs)?;
        operands.push((output, size));
        let mut outer = Axes::new(&output.shape, &operands, |_| true).in_memory_order_of(inputs.len());
        let columns = outer.take(None);

        // An input that is contiguous along another axis than the output is read in squares.
        let is_across = |axis: &Axis, at: usize| {
            let size = operands[at].1;
            axis.strides[at].unsigned_abs() == size && columns.strides[at].unsigned_abs() > size && axis.len >= 4
        };
        let axes = outer.as_slice();
        let across = axes.iter().rposition(|axis| (0..inputs.len()).any(|at| is_across(axis, at)));
        // Planes of a few elements would spend their time on dispatch. The innermost axis that fills one keeps it compact.
        let fills = |axis: &Axis| axis.len.saturating_mul(columns.len) >= FULL_PLANE;
        let longer = axes.iter().rposition(fills).or((0..axes.len()).max_by_key(|&at| axes[at].len));
        let is_small = axes.last().is_some_and(|rows| rows.len * columns.len <= FULL_PLANE / 4);
        let rows = outer.take(across.or(longer.filter(|_| is_small)));

        let lanes = if program.copied_operand().is_some() { COPY_BLOCK } else { program.lanes() };
        let widest = if across.is_some() { lanes / LINE_WORDS } else { lanes };
        // Equal blocks leave no sliver at the end of a row.
        let width = columns.len.div_ceil(columns.len.div_ceil(widest).max(1)).next_multiple_of(LINE_WORDS);
        let width = width.min(widest).min(columns.len).max(1);
        let height = match lanes / width {
            height if height > LINE_WORDS => height - height % LINE_WORDS,
            height => height,
        };
        let (blocks_per_strip, strips_per_plane) = (columns.len.div_ceil(width), rows.len.div_ceil(height));
        let blocks = outer.count() * strips_per_plane * blocks_per_strip;
        let cost = program.cost() + if across.is_some() { 2 } else { 0 };
        let split = Split::new(blocks, height.min(rows.len) * width * cost, threads);
        Ok(Self {
            isa,
            program,
            size,
            outer,
            rows,
            columns,
            height,
            width,
            blocks_per_strip,
            strips_per_plane,
            split,
            is_one_block: blocks == 1,
        })
    }

    /// # Safety
    /// Every operand must have the block, and nothing else use the output's.
    #[inline(always)]
    unsafe fn compute(
        &self,
        operand: impl Fn(usize) -> Plane,
        output: usize,
        rows: usize,
        columns: usize,
    ) -> Result<(), Fault> {
        let to = operand(output);
        // SAFETY: the block lies within every operand, and the output is one of them or apart from all.
        unsafe {
            match self.program.copied_operand().map(&operand) {
                Some(from) if from.start == to.start => {}
                Some(from) => plane::copy(self.isa, self.size, from, to, rows, columns),
                None => self.program.run(operand, to, rows, columns)?,
            }
        }
        Ok(())
    }
}

// SAFETY: each task has its own part of the output.
unsafe impl Kernel for Map {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        let verb = if self.program.copied_operand().is_some() { "copy" } else { "vectorized elementwise program" };
        format!("{verb} in blocks of {}x{}", self.height.min(self.rows.len), self.width)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let output = self.columns.strides.len() - 1;
        if self.is_one_block {
            let (rows, columns) = (self.rows.len, self.columns.len);
            let operand = |at: usize| Plane {
                start: task.operands[at],
                row: self.rows.strides[at],
                column: self.columns.strides[at],
            };
            // SAFETY: the block is the whole of every operand, and there is no other task.
            return unsafe { self.compute(operand, output, rows, columns) };
        }
        for (call, first, count) in runs(self.split.range(task.index), self.blocks_per_strip) {
            let (plane, row) = crate::axes::divide(call, self.strips_per_plane);
            let (row, first) = (row * self.height, first * self.width);
            let rows = self.height.min(self.rows.len - row);
            for (column, columns) in pieces((count * self.width).min(self.columns.len - first), self.width) {
                let operand = |at: usize| {
                    let start = task.operands[at].wrapping_offset(self.outer.offset(at, plane));
                    Plane { start, row: self.rows.strides[at], column: self.columns.strides[at] }
                        .shifted(row, first + column)
                };
                // SAFETY: the block lies within every operand, and no other task has it.
                unsafe { self.compute(operand, output, rows, columns) }?;
            }
        }
        Ok(())
    }
}
