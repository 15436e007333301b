//! Reading a table at indices.

use super::Indexing;
use super::indices::{IndexReader, Picks};
use crate::axes::{Split, pieces, runs};
use crate::cache::LINE_BYTES;
use crate::cache::l2_bytes;
use crate::plane::{self, Plane};
use crate::simd::prefetch;
use crate::{Fault, Isa, Kernel, Layout, Task};

/// How many rows ahead to fetch. The hardware can't guess where an index will point.
const LONG_AHEAD: usize = 8;
/// The same for rows of at most a line.
const SHORT_AHEAD: usize = 32;
/// The longest row of a table that is fetched whole.
const MOST_LINES: usize = 128;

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

    /// Whether the indices reach more of the table than stays in the cache.
    fn is_far(&self) -> bool {
        self.picks.reader.bound.saturating_mul(self.picks.stride.unsigned_abs()) > l2_bytes() / 2
    }

    /// Calls `copy(from, to)` for each of `rows` rows, with the place that its index picks and its place in the output.
    #[inline(always)]
    unsafe fn for_each_pick(
        &self,
        [table, indices, output]: [Plane; 3],
        rows: usize,
        bytes: usize,
        copy: impl Fn(*mut u8, *mut u8),
    ) -> Result<(), Fault> {
        let Picks { reader, stride, .. } = self.picks;
        let ahead = if bytes > LINE_BYTES { LONG_AHEAD } else { SHORT_AHEAD };
        let prefetched = if self.is_far() { rows.saturating_sub(ahead) } else { 0 };
        let source = |row| {
            // SAFETY: there is a readable index for each row.
            let position = unsafe { reader.read(indices.at(row, 0)) }?;
            Ok(table.at(row, 0).wrapping_offset(position as isize * stride))
        };
        for row in 0..prefetched {
            if let Ok(next) = source(row + ahead) {
                pieces(bytes.min(4 * LINE_BYTES), LINE_BYTES).for_each(|(byte, _)| prefetch(next.wrapping_add(byte)));
            }
            copy(source(row)?, output.at(row, 0));
        }
        for row in prefetched..rows {
            copy(source(row)?, output.at(row, 0));
        }
        Ok(())
    }

    /// Picks single elements of `N` bytes from a table in the cache, where all three operands are contiguous.
    unsafe fn copy_elements<const N: usize>(
        &self,
        [table, indices, output]: [Plane; 3],
        count: usize,
    ) -> Result<(), Fault> {
        let reader = self.picks.reader;
        // SAFETY: the table has `bound` elements, and there are `count` indices of 64 bits and as many results.
        unsafe {
            let indices = std::slice::from_raw_parts(indices.start.cast::<[u8; 8]>(), count);
            for (at, index) in indices.iter().enumerate() {
                let plain = u64::from_ne_bytes(*index);
                let position = if plain < reader.bound as u64 { plain as usize } else { unusual(reader, index)? };
                output.start.cast::<[u8; N]>().add(at).write(table.start.cast::<[u8; N]>().add(position).read());
            }
        }
        Ok(())
    }

    /// Copies contiguous rows of `bytes`: exactly `N`, or up to twice as many as two moves that overlap.
    #[inline(never)]
    unsafe fn copy_short<const N: usize>(&self, planes: [Plane; 3], rows: usize, bytes: usize) -> Result<(), Fault> {
        // SAFETY: both sides have these rows, and each move lies within one.
        unsafe {
            let is_dense = planes.map(|plane| plane.row) == [0, size_of::<i64>() as isize, N as isize];
            if bytes == N && is_dense && self.picks.stride == N as isize && self.picks.reader.wide && !self.is_far() {
                return self.copy_elements::<N>(planes, rows);
            }
            if bytes == N {
                return self.for_each_pick(planes, rows, N, |from, to| to.copy_from_nonoverlapping(from, N));
            }
            self.for_each_pick(planes, rows, bytes, |from, to| {
                to.copy_from_nonoverlapping(from, N);
                to.add(bytes - N).copy_from_nonoverlapping(from.add(bytes - N), N);
            })
        }
    }

    /// Fetches a row of the table, if `count` picks from it will touch most of it. They come in no order that the hardware follows.
    fn prefetch_row(&self, table: Plane, count: usize) {
        let bytes = self.picks.reader.bound.saturating_mul(self.picks.size);
        if self.picks.stride == self.picks.size as isize && bytes <= count.min(MOST_LINES) * LINE_BYTES {
            pieces(bytes, LINE_BYTES).for_each(|(byte, _)| prefetch(table.start.wrapping_add(byte)));
        }
    }

    /// Copies rows that have one index each.
    unsafe fn copy_rows(&self, planes: [Plane; 3], rows: usize, columns: usize) -> Result<(), Fault> {
        let ([table, _, output], size) = (planes, self.picks.size);
        let is_contiguous = columns == 1 || [table.column, output.column] == [size as isize; 2];
        // SAFETY: both sides have these rows.
        unsafe {
            match columns * size {
                bytes @ 1 => self.copy_short::<1>(planes, rows, bytes),
                bytes @ 2..4 if is_contiguous => self.copy_short::<2>(planes, rows, bytes),
                bytes @ 4..8 if is_contiguous => self.copy_short::<4>(planes, rows, bytes),
                bytes @ 8..16 if is_contiguous => self.copy_short::<8>(planes, rows, bytes),
                bytes @ 16..32 if is_contiguous => self.copy_short::<16>(planes, rows, bytes),
                bytes @ 32..=64 if is_contiguous => self.copy_short::<32>(planes, rows, bytes),
                bytes => self.for_each_pick(planes, rows, bytes, |from, to| {
                    let (from, to) = (Plane { start: from, ..table }, Plane { start: to, ..output });
                    plane::copy(self.isa, size, from, to, 1, columns);
                }),
            }
        }
    }
}

/// The position for an index of 64 bits that is negative or out of range.
#[cold]
fn unusual(reader: IndexReader, index: &[u8; 8]) -> Result<usize, Fault> {
    // SAFETY: these bytes hold an index of either width.
    unsafe { reader.read(index.as_ptr()) }
}

// SAFETY: each task has its own part of the output, and checks its indices.
unsafe impl Kernel for Gather {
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
            // SAFETY: the operands have this kernel's layouts, and no other task has this part of the output.
            unsafe {
                if picks.picks_rows() {
                    self.copy_rows(planes, rows, columns.len())?;
                    continue;
                }
                // Elements with an index each are rows of one.
                for row in 0..rows {
                    if row + 1 < rows {
                        self.prefetch_row(planes[0].shifted(row + 1, 0), columns.len());
                    }
                    self.copy_rows(planes.map(|plane| plane.shifted(row, 0).transposed()), columns.len(), 1)?;
                }
            }
        }
        Ok(())
    }
}
