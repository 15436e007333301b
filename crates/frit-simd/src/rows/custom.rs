//! Shares the rows of a [`RowOp`] out among threads.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::Arc;

use frit_ir::{DType, RowOp};

use crate::{Fault, Kernel, Task};

/// The work of one task, in copied elements: enough to be worth handing over, and little enough to cancel between two.
const TASK_COST: usize = 1 << 16;

/// The operands are the input and the output, both dense matrices.
pub struct ByRows {
    operator: Arc<dyn RowOp>,
    dtype: DType,
    rows: usize,
    task_rows: usize,
    /// Of a row of the input, and of the output.
    row_bytes: [usize; 2],
}

impl ByRows {
    /// `dtype` is the input's type.
    pub fn new(operator: Arc<dyn RowOp>, dtype: DType, rows: usize, row_bytes: [usize; 2], threads: usize) -> Self {
        let worthwhile = TASK_COST.div_ceil(operator.row_cost().max(1));
        let task_rows = operator.block_rows().min(rows.div_ceil(threads.max(1))).max(worthwhile);
        Self { operator, dtype, rows, task_rows, row_bytes }
    }
}

// SAFETY: each task has rows of its own, and the operator is safe code that gets only those.
unsafe impl Kernel for ByRows {
    fn tasks(&self, _: usize) -> usize {
        self.rows.div_ceil(self.task_rows)
    }

    fn scratch_bytes(&self) -> usize {
        self.operator.scratch_words(self.rows) * size_of::<u64>()
    }

    fn describe(&self) -> String {
        self.operator.describe()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (first, [read, written]) = (task.index * self.task_rows, self.row_bytes);
        let rows = self.task_rows.min(self.rows - first);
        // SAFETY: both matrices are dense and have these rows, and the scratch memory is aligned and has that many words.
        let (input, output, scratch) = unsafe {
            let input = if read == 0 { &[] } else { from_raw_parts(task.operands[0].add(first * read), rows * read) };
            let output = from_raw_parts_mut(task.operands[1].add(first * written), rows * written);
            (input, output, from_raw_parts_mut(task.scratch.cast(), self.operator.scratch_words(self.rows)))
        };
        self.operator.run_rows(rows, (self.dtype, input), output, scratch);
        Ok(())
    }
}
