//! Prefetching the rows of heads, which lie too far apart for the processor to guess them.

use super::LINE_WORDS;
use crate::prepack::MatrixBlock;
use crate::simd::prefetch_far;

/// Some rows of one matrix.
#[derive(Clone, Copy)]
struct Rows {
    next: *const f32,
    /// In bytes.
    stride: isize,
    /// The length of a row, in four-byte words.
    words: usize,
    count: usize,
}

/// What will be read or written after the present block of keys, and is prefetched a few rows at a time during it.
pub(super) struct Upcoming {
    matrices: [Rows; 4],
    /// The first matrix that may have rows left.
    current: usize,
    /// The rows of one turn.
    pace: usize,
}

impl Upcoming {
    /// Deals out the rows of `blocks` over `turns` calls of [`Upcoming::prefetch_some`].
    pub fn new(blocks: [Option<MatrixBlock>; 4], turns: usize) -> Self {
        let matrices = blocks.map(|block| match block.filter(|block| block.column_stride == 1) {
            Some(MatrixBlock { start, storage, rows, columns, row_stride, .. }) => {
                let (stride, words) = (row_stride * storage.size() as isize, columns * storage.size() / 4);
                Rows { next: start.cast(), stride, words, count: rows }
            }
            None => Rows { next: std::ptr::null(), stride: 0, words: 0, count: 0 },
        });
        let pace = matrices.iter().map(|rows| rows.count).sum::<usize>().div_ceil(turns.max(1));
        Self { matrices, current: 0, pace }
    }

    #[inline(always)]
    pub fn prefetch_some(&mut self) {
        let mut left = self.pace;
        while let (1.., Some(rows)) = (left, self.matrices.get_mut(self.current)) {
            if rows.count == 0 {
                self.current += 1;
                continue;
            }
            (0..rows.words).step_by(LINE_WORDS).for_each(|word| prefetch_far(rows.next.wrapping_add(word)));
            (rows.next, rows.count, left) = (rows.next.wrapping_byte_offset(rows.stride), rows.count - 1, left - 1);
        }
    }
}
