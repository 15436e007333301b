//! Writing to a table at indices.

use std::ops::Range;

use frit_ir::{Binary, DType, Expr, Reduction, Result, ensure};

use super::Indexing;
use super::indices::Picks;
use crate::axes::{Split, pieces, runs};
use crate::interpreter::Program;
use crate::plane::{self, Plane, with_word};
use crate::sequence::{Sequence, Source};
use crate::{Fault, Isa, Kernel, Layout, Map, Task};

/// Whether the type is wide enough to keep its own running sums or products.
pub fn can_scatter(dtype: DType, combine: Option<Reduction>) -> bool {
    !matches!((dtype, combine), (DType::F16 | DType::BF16, Some(Reduction::Sum | Reduction::Product)))
}

/// A copy of the table, with `updates` written or combined at the places that the indices pick, in row-major order.
///
/// The operands are the table, the indices, the updates and the output, which may be exactly the table.
///
/// # Errors
/// When the type has no such combination, or is too narrow to keep its sums in.
pub fn scatter(
    isa: Isa,
    indexing: &Indexing<'_>,
    combine: Option<Reduction>,
    updates: &Layout,
    output: &Layout,
    threads: usize,
) -> Result<Box<dyn Kernel>> {
    let dtype = indexing.dtype;
    ensure!(can_scatter(dtype, combine), Unsupported, "combining {dtype} in place would round at every update");
    let join = match combine.map(Reduction::binary) {
        None => None,
        Some(function) => {
            let expr = Expr::build(&[dtype; 2], |builder, args| builder.binary(function, args[0], args[1]))?;
            Some((function, Program::new(isa, &expr)?))
        }
    };
    let picks = Picks::new(&Indexing { table: output, ..*indexing }, updates, true);
    // Every task reads every index, which pays only when each moves a row.
    let shareable = picks.picks_rows() && picks.columns.len >= 16;
    let tasks =
        Split::new(picks.row_count(), picks.columns.len, if shareable { threads } else { 1 }).tasks.min(threads);
    let owners = Split::exactly(picks.reader.bound, tasks);

    let mut stages = Sequence::default();
    let copy = Map::new(isa, &Expr::identity(dtype), std::slice::from_ref(indexing.table), output, threads)?;
    stages.push(copy, &[0, 3].map(Source::Operand))?;
    stages.push(Update { isa, dtype, join, picks, owners }, &[3, 1, 2].map(Source::Operand))?;
    Ok(Box::new(stages))
}

/// Updates a table in place. Each task owns some positions along the indexed axis, so no update is ever reordered.
struct Update {
    isa: Isa,
    dtype: DType,
    join: Option<(Binary, Program)>,
    picks: Picks,
    owners: Split,
}

impl Update {
    /// Joins a row of updates to a row of the table.
    unsafe fn join_row(&self, place: Plane, update: Plane, columns: usize) -> Result<(), Fault> {
        // SAFETY: both rows have these elements.
        unsafe {
            let Some((_, program)) = &self.join else {
                plane::copy(self.isa, self.picks.size, update, place, 1, columns);
                return Ok(());
            };
            pieces(columns, program.lanes()).try_for_each(|(column, columns)| {
                let operands = [place.shifted(0, column), update.shifted(0, column)];
                program.run(|at| operands[at], operands[0], 1, columns)
            })
        }
    }

    /// Calls `join` with the place and the update of every element in the rows of one plane.
    #[inline(always)]
    unsafe fn join_each(
        &self,
        [table, indices, updates]: [Plane; 3],
        join: impl Fn(*mut u8, *mut u8) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Picks { reader, stride, .. } = self.picks;
        for row in 0..self.picks.rows.len {
            for column in 0..self.picks.columns.len {
                // SAFETY: there is a readable index for each update.
                let position = unsafe { reader.read(indices.at(row, column))? };
                join(table.at(row, column).wrapping_offset(position as isize * stride), updates.at(row, column))?;
            }
        }
        Ok(())
    }

    unsafe fn join_values<T>(&self, planes: [Plane; 3], join: impl Fn(T, T) -> T) -> Result<(), Fault> {
        // SAFETY: the planes have these rows and columns, and each position is checked.
        unsafe {
            self.join_each(planes, |place, update| {
                place
                    .cast::<T>()
                    .write_unaligned(join(place.cast::<T>().read_unaligned(), update.cast::<T>().read_unaligned()));
                Ok(())
            })
        }
    }

    unsafe fn join_plane(&self, planes: [Plane; 3], owned: Range<usize>) -> Result<(), Fault> {
        let (picks, [table, indices, updates]) = (&self.picks, planes);
        // SAFETY: the planes have these rows and columns, and each position is checked.
        unsafe {
            match (&self.join, self.dtype) {
                _ if picks.picks_rows() && picks.columns.len >= 16 => (0..picks.rows.len).try_for_each(|row| {
                    let position = picks.reader.read(indices.at(row, 0))?;
                    if !owned.contains(&position) {
                        return Ok(());
                    }
                    let start = table.at(row, 0).wrapping_offset(position as isize * picks.stride);
                    self.join_row(Plane { start, ..table }, updates.shifted(row, 0), picks.columns.len)
                }),
                (None, _) => with_word!(picks.size, |Word| self.join_values::<Word>(planes, |_, update| update)),
                (Some((Binary::Add, _)), DType::F32) => self.join_values::<f32>(planes, |a, b| a + b),
                (Some((Binary::Add, _)), DType::I64) => self.join_values(planes, i64::wrapping_add),
                _ => self.join_each(planes, |place, update| {
                    self.join_row(Plane::packed(place, 1, picks.size), Plane::packed(update, 1, picks.size), 1)
                }),
            }
        }
    }
}

// SAFETY: each task has positions of its own, and checks its indices.
unsafe impl Kernel for Update {
    fn tasks(&self, _: usize) -> usize {
        self.owners.tasks
    }

    fn describe(&self) -> String {
        if self.picks.picks_rows() { format!("rows of {}", self.picks.columns.len) } else { "elements".into() }
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        for (plane, ..) in runs(0..self.picks.row_count(), self.picks.rows.len) {
            let planes = self.picks.planes([0, 1, 2].map(|at| task.operands[at]), plane);
            // SAFETY: the operands have this kernel's layouts, and no other task has these positions.
            unsafe { self.join_plane(planes, self.owners.range(task.index))? };
        }
        Ok(())
    }
}
