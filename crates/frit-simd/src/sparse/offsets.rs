//! The row offsets of a compressed sparse matrix.

use std::ops::Range;

use frit_ir::DType;

use crate::axes::Split;
use crate::{Fault, Kernel, Task};

/// Reads a dense vector of `rows + 1` offsets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Offsets {
    wide: bool,
    pub rows: usize,
    pub entries: usize,
}

impl Offsets {
    pub fn new(dtype: DType, rows: usize, entries: usize) -> Self {
        Self { wide: dtype == DType::I64, rows, entries }
    }

    /// # Safety
    /// `start` must point at the offsets, and `position` be at most the number of rows.
    #[inline(always)]
    unsafe fn raw(self, start: *const u8, position: usize) -> i64 {
        // SAFETY: `start` points at the offsets, of which there is one more than rows.
        unsafe {
            match self.wide {
                true => start.cast::<i64>().add(position).read_unaligned(),
                false => start.cast::<i32>().add(position).read_unaligned().into(),
            }
        }
    }

    /// The offset at `position`. Even if the offsets are broken, it is at most the number of entries.
    ///
    /// # Safety
    /// As for [`Offsets::raw`].
    #[inline(always)]
    pub unsafe fn get(self, start: *const u8, position: usize) -> usize {
        // SAFETY: `start` points at the offsets, and the position is at most the number of rows.
        (unsafe { self.raw(start, position) } as u64).min(self.entries as u64) as usize
    }

    /// Checks that the offsets at these positions are part of a rise from zero to the number of entries.
    ///
    /// # Safety
    /// As for [`Offsets::raw`], with each position.
    pub unsafe fn check(self, start: *const u8, positions: Range<usize>) -> Result<(), Fault> {
        // SAFETY: `start` points at the offsets, and each position is at most the number of rows.
        let read = |position| unsafe { self.raw(start, position) };
        let entries = self.entries as i64;
        for position in positions {
            let (offset, previous) = (read(position), position.checked_sub(1).map_or(0, read));
            let lowest = if position == self.rows { entries } else { previous };
            if offset < lowest || offset > if position == 0 { 0 } else { entries } {
                return Err(Fault::BrokenOffsets { position, offset, entries: self.entries });
            }
        }
        Ok(())
    }

    /// The first row for which `reached(row, its first entry)`, or else the number of rows.
    ///
    /// # Safety
    /// `start` must point at the offsets.
    pub unsafe fn search(self, start: *const u8, reached: impl Fn(usize, usize) -> bool) -> usize {
        let (mut low, mut high) = (0, self.rows);
        while low < high {
            let middle = low + (high - low) / 2;
            // SAFETY: the position is below the number of rows.
            match reached(middle, unsafe { self.get(start, middle) }) {
                true => high = middle,
                false => low = middle + 1,
            }
        }
        low
    }
}

/// Writes the row of each entry.
#[derive(Debug)]
pub struct EntryRows {
    offsets: Offsets,
    checks: Split,
    fills: Split,
}

impl EntryRows {
    /// The operands are `rows + 1` dense offsets, and the dense `i64` output.
    pub fn new(dtype: DType, rows: usize, entries: usize, threads: usize) -> Self {
        let (checks, fills) = (Split::new(rows + 1, 2, threads), Split::new(entries, 4, threads));
        Self { offsets: Offsets::new(dtype, rows, entries), checks, fills }
    }
}

// SAFETY: each task has entries of its own, and checks its offsets.
unsafe impl Kernel for EntryRows {
    fn phases(&self) -> usize {
        2
    }

    fn tasks(&self, phase: usize) -> usize {
        [self.checks, self.fills][phase].tasks
    }

    fn describe(&self) -> String {
        "check, then fill".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (offsets, start, out) = (self.offsets, task.operands[0], task.operands[1].cast::<i64>());
        // SAFETY: the operands have this kernel's layouts, and each task writes its own entries.
        unsafe {
            if task.phase == 0 {
                return offsets.check(start, self.checks.range(task.index));
            }
            let mut entries = self.fills.range(task.index);
            let first = offsets.search(start, |_, offset| offset > entries.start).saturating_sub(1);
            for row in first..offsets.rows {
                let end = offsets.get(start, row + 1).clamp(entries.start, entries.end);
                (entries.start..end).for_each(|entry| out.add(entry).write_unaligned(row as i64));
                entries.start = end;
                if entries.is_empty() {
                    break;
                }
            }
        }
        Ok(())
    }
}
