//! Prefetching rows that lie anywhere, as a graph's edges gather them.

use std::cell::Cell;

use crate::cache::LINE_BYTES;
use crate::simd::prefetch_far;

/// The pieces whose lines are prefetched together. A prefetch holds the core up until its page is found, and the core
/// looks for several pages at once only if their prefetches are neighbors.
const GROUP: usize = 8;

/// A list of pieces of memory, all of one length, and how far prefetching them has come.
pub(crate) struct Scattered<'a> {
    starts: &'a mut [*const u8],
    count: usize,
    /// The bytes of a piece, in whole lines.
    length: usize,
    /// The bytes to prefetch of each: a line more, if any piece reaches into one.
    reach: usize,
    /// The first piece of the present group, and the offset of its next line.
    next: Cell<[usize; 2]>,
}

impl<'a> Scattered<'a> {
    /// The most bytes of a piece.
    pub const LONGEST: usize = 8 * LINE_BYTES;

    /// An empty list in `room`, for rows that mostly have `row_bytes`.
    pub fn new(room: &'a mut [*const u8], row_bytes: usize) -> Self {
        let length =
            row_bytes.div_ceil(row_bytes.div_ceil(Self::LONGEST).max(1)).next_multiple_of(LINE_BYTES).max(LINE_BYTES);
        Self { starts: room, count: 0, length, reach: length, next: Cell::new([0; 2]) }
    }

    /// Adds `bytes` from each of `rows` on, which may be any addresses, as far as they fit.
    #[inline]
    pub fn add(&mut self, rows: impl Iterator<Item = *const u8> + Clone, bytes: usize) {
        for offset in (0..bytes).step_by(self.length) {
            let (mut misalignment, mut added) = (0, 0);
            for (start, row) in self.starts[self.count..].iter_mut().zip(rows.clone()) {
                *start = row.wrapping_add(offset);
                (misalignment, added) = (misalignment | start.addr(), added + 1);
            }
            self.count += added;
            self.reach = self.reach.max(misalignment % LINE_BYTES + self.length.min(bytes - offset));
        }
    }

    /// Fills up the last group, and gives the calls of [`Scattered::prefetch_some`] that the list takes.
    pub fn close(&mut self) -> usize {
        let end = self.count.next_multiple_of(GROUP).min(self.starts.len());
        if let Some((&mut last, _)) = self.starts[..self.count].split_last_mut() {
            self.starts[self.count..end].fill(last);
        }
        self.count = end - end % GROUP;
        self.count / GROUP * self.reach.div_ceil(LINE_BYTES)
    }

    /// Prefetches one line of each piece in a group.
    #[inline(always)]
    pub(super) fn prefetch_some(&self) {
        let [first, offset] = self.next.get();
        if let Some(group) = self.starts.get(first..first + GROUP).filter(|_| first < self.count) {
            group.iter().for_each(|start| prefetch_far(start.wrapping_add(offset)));
            self.next.set(if offset + LINE_BYTES < self.reach {
                [first, offset + LINE_BYTES]
            } else {
                [first + GROUP, 0]
            });
        }
    }
}
