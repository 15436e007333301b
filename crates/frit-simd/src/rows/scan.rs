//! Running sums, products and extremes.

use frit_ir::{DType, Reduction, Result};

use super::cast;
use super::fold::{Total, total_type, with_total};
use super::lines::Lines;
use crate::axes::{Split, pieces};
use crate::interpreter::Program;
use crate::plane::Plane;
use crate::{Fault, Isa, Kernel, Layout, Task};

/// Combines each element with all before it along an axis, in 64 bits.
#[derive(Debug)]
pub struct Scan {
    kind: Reduction,
    total: DType,
    identity: u64,
    widen: Program,
    narrow: Program,
    lines: Lines,
    height: usize,
    width: usize,
    split: Split,
}

impl Scan {
    /// The operands are the input and the output, which may be exactly the same.
    ///
    /// # Errors
    /// When `dtype` can't be converted.
    pub fn new(
        isa: Isa,
        kind: Reduction,
        axis: usize,
        dtype: DType,
        input: &Layout,
        output: &Layout,
        threads: usize,
    ) -> Result<Self> {
        let total = total_type(dtype);
        let (widen, narrow) = (Program::new(isa, &cast(dtype, total)?)?, Program::new(isa, &cast(total, dtype)?)?);
        let lines = Lines::new(axis, [(input, dtype.size()), (output, dtype.size())]);
        let (height, width) = lines.block_shape(widen.lanes().min(narrow.lanes()));
        let split = Split::new(lines.count(), lines.len.saturating_mul(8), threads);
        let identity = kind.identity(dtype).cast(total).bits();
        Ok(Self { kind, total, identity, widen, narrow, lines, height, width, split })
    }

    unsafe fn run_with<T: Total>(&self, task: Task<'_>) -> Result<(), Fault> {
        let totals = task.scratch.cast::<T>().wrapping_add(self.height * self.width);
        for group in self.lines.groups([task.operands[0], task.operands[1]], self.split.range(task.index), self.height)
        {
            for (column, columns) in pieces(self.lines.len, self.width) {
                let block = Plane::packed(task.scratch, columns, 8);
                // SAFETY: the block lies within both operands, and the scratch holds it and a total for each row.
                unsafe {
                    self.widen.run(|_| group.input.shifted(0, column), block, group.rows, columns)?;
                    for row in 0..group.rows {
                        let mut total = if column == 0 { T::from_bits(self.identity) } else { totals.add(row).read() };
                        for value in std::slice::from_raw_parts_mut(block.at(row, 0).cast::<T>(), columns) {
                            total = total.combine(self.kind, *value);
                            *value = total;
                        }
                        totals.add(row).write(total);
                    }
                    self.narrow.run(|_| block, group.output.shifted(0, column), group.rows, columns)?;
                }
            }
        }
        Ok(())
    }
}

// SAFETY: each task has lines of its own.
unsafe impl Kernel for Scan {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.height * (self.width + 1) * 8
    }

    fn describe(&self) -> String {
        format!("scan in {}", self.total)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the operands have the layouts that this was built from, and no other task has these lines.
        with_total!(self.total, |T| unsafe { self.run_with::<T>(task) })
    }
}
