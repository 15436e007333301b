//! Reading a table at indices.

use super::Indexing;
use super::indices::Picks;
use crate::axes::{Split, runs};
use crate::cache::l2_bytes;
use crate::plane::{self, Plane, with_word};
use crate::simd::prefetch;
use crate::{Fault, Isa, Kernel, Layout, Task};

/// How many rows ahead to fetch. The hardware can't guess where an index will point.
const LOOK_AHEAD: usize = 8;
/// The same for single elements.
const ELEMENTS_AHEAD: usize = 32;

/// Copies the slices or elements that indices pick.
#[derive(Debug)]
pub struct Gather {
    isa: Isa,
    picks: Picks,
    /// Whether the units of work are the columns of the only row.
    splits_columns: bool,
    split: Split,
}

impl Gather {
    /// The operands are the table, the indices and the output.
    pub fn new(isa: Isa, indexing: &Indexing<'_>, output: &Layout, threads: usize) -> Self {
        let picks = Picks::new(indexing, output, false);
        let (cost, splits_columns) = (if picks.picks_rows() { 1 } else { 8 }, picks.row_count() == 1);
        let split = match splits_columns {
            true => Split::new(picks.columns.len, cost, threads),
            false => Split::new(picks.row_count(), picks.columns.len.saturating_mul(cost).saturating_add(32), threads),
        };
        Self { isa, picks, splits_columns, split }
    }

    unsafe fn copy_rows(&self, [table, indices, output]: [Plane; 3], rows: usize, columns: usize) -> Result<(), Fault> {
        let Picks { reader, stride, size, .. } = self.picks;
        // SAFETY: the rows lie within the operands, and each position is checked.
        unsafe {
            let source =
                |row| reader.read(indices.at(row, 0)).map(|at| table.at(row, 0).wrapping_offset(at as isize * stride));
            for row in 0..rows {
                if row + LOOK_AHEAD < rows
                    && let Ok(ahead) = source(row + LOOK_AHEAD)
                {
                    (0..(columns * size).min(256)).step_by(64).for_each(|byte| prefetch(ahead.wrapping_add(byte)));
                }
                plane::copy(self.isa, size, Plane { start: source(row)?, ..table }, output.shifted(row, 0), 1, columns);
            }
        }
        Ok(())
    }

    unsafe fn copy_elements<T>(
        &self,
        [table, indices, output]: [Plane; 3],
        rows: usize,
        columns: usize,
    ) -> Result<(), Fault> {
        let Picks { reader, stride, .. } = self.picks;
        let is_far = reader.bound.saturating_mul(stride.unsigned_abs()) > l2_bytes() / 2;
        let prefetched = if is_far { columns.saturating_sub(ELEMENTS_AHEAD) } else { 0 };
        for row in 0..rows {
            for column in 0..columns {
                // SAFETY: the element lies within the operands, and its position is checked.
                unsafe {
                    if column < prefetched
                        && let Ok(at) = reader.read(indices.at(row, column + ELEMENTS_AHEAD))
                    {
                        prefetch(table.at(row, column + ELEMENTS_AHEAD).wrapping_offset(at as isize * stride));
                    }
                    let from =
                        table.at(row, column).wrapping_offset(reader.read(indices.at(row, column))? as isize * stride);
                    output.at(row, column).cast::<T>().write_unaligned(from.cast::<T>().read_unaligned());
                }
            }
        }
        Ok(())
    }
}

impl Kernel for Gather {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        if self.picks.picks_rows() { format!("rows of {}", self.picks.columns.len) } else { "elements".into() }
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (picks, range) = (&self.picks, self.split.range(task.index));
        let (rows, columns) = if self.splits_columns { (0..1, range) } else { (range, 0..picks.columns.len) };
        for (plane, row, rows) in runs(rows, picks.rows.len) {
            let planes =
                picks.planes([0, 1, 2].map(|at| task.operands[at]), plane).map(|at| at.shifted(row, columns.start));
            // SAFETY: the caller vouches for the operands, and no other task has this part of the output.
            unsafe {
                match picks.picks_rows() && columns.len() >= 8 {
                    true => self.copy_rows(planes, rows, columns.len())?,
                    false => with_word!(picks.size, |Word| self.copy_elements::<Word>(planes, rows, columns.len())?),
                }
            }
        }
        Ok(())
    }
}
