//! Attention's two matmuls. They are so shallow that the general tile would spend a fifth of its time between sums.
//!
//! Both work on copies in scratch memory, whose rows of queries are a whole panel wide. Depths count words.

use super::biased;
use super::upcoming::Upcoming;
use crate::Simd;
use crate::microkernel::step::{OwnTile, Step};
use crate::microkernel::tile_vectors;

/// The rows of the register tiles here: keys in one, and columns of the values in the other.
pub(super) const TILE_KEYS: usize = 6;

/// The rows of the lower tile, with which any even number of rows from this one on can be covered.
const LOW_ROWS: usize = 4;

/// The rows of sums that [`Mixture`] takes for values of this width.
pub(super) fn padded_width(width: usize) -> usize {
    width.next_multiple_of(2).max(LOW_ROWS)
}

/// `scores = keys × queries`, biased by what `scores` holds if there is a `mask_level`. It writes whole tiles of rows.
pub(super) struct Scores<'a> {
    pub keys: *const f32,
    pub key_stride: usize,
    pub count: usize,
    pub depth: usize,
    pub queries: *const f32,
    pub scores: *mut f32,
    pub mask_level: Option<f32>,
    pub upcoming: &'a mut Upcoming,
}

/// `sums = shrink * sums + valuesᵀ × weights`, where `shrink` is one row.
pub(super) struct Mixture {
    pub values: *const f32,
    pub value_stride: usize,
    /// As [`padded_width`] gives it.
    pub width: usize,
    pub depth: usize,
    pub weights: *const f32,
    pub shrink: *const f32,
    pub sums: *mut f32,
}

type Tile<S, const ROWS: usize, const VECTORS: usize> = [[<S as Simd>::F32; VECTORS]; ROWS];

/// Adds one word of each left row, times the row at `right`, to `sums`.
///
/// # Safety
/// They must be readable.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn advance<P: Step, const ROWS: usize, const VECTORS: usize>(
    step: P,
    sums: &mut Tile<P::Token, ROWS, VECTORS>,
    left: impl Fn(usize) -> *const f32,
    right: *const f32,
) {
    let s = step.token();
    let mut columns = [s.zero(); VECTORS];
    // SAFETY: each left row has a word, and `right` has `VECTORS` vectors.
    unsafe {
        for v in 0..VECTORS {
            columns[v] = s.load(right.add(v * P::Token::LANES));
        }
        for r in 0..ROWS {
            let factor = s.splat(*left(r));
            for v in 0..VECTORS {
                sums[r][v] = step.mul_add(factor, columns[v], sums[r][v]);
            }
        }
    }
}

/// The position of a vector among rows that are a panel wide.
#[inline(always)]
fn at<S: Simd>(row: usize, vector: usize) -> usize {
    (row * tile_vectors::<S>() + vector) * S::LANES
}

impl OwnTile for Scores<'_> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn run<P: Step, const VECTORS: usize>(self, step: P) {
        let (s, at) = (step.token(), at::<P::Token>);
        let Self { key_stride, count, depth, queries, mask_level, upcoming, .. } = self;
        for first in (0..count).step_by(TILE_KEYS) {
            upcoming.prefetch_some();
            // Beyond the last key, it is taken again.
            let keys: [_; TILE_KEYS] =
                std::array::from_fn(|r| self.keys.wrapping_add((first + r).min(count - 1) * key_stride));
            let (mut sums, scores) = ([[s.zero(); VECTORS]; TILE_KEYS], self.scores.wrapping_add(at(first, 0)));
            // SAFETY: each key has `depth` words and the queries as many rows. The scores have room for a last whole tile.
            unsafe {
                for k in 0..depth {
                    advance(step, &mut sums, |r| keys[r].add(k), queries.add(at(k, 0)));
                }
                if let Some(mask_level) = mask_level {
                    for r in 0..TILE_KEYS {
                        for v in 0..VECTORS {
                            sums[r][v] = biased(s, sums[r][v], s.load(scores.add(at(r, v))), mask_level);
                        }
                    }
                }
                for r in 0..TILE_KEYS {
                    for v in 0..VECTORS {
                        s.store(scores.add(at(r, v)), sums[r][v]);
                    }
                }
            }
        }
    }
}

impl Mixture {
    /// # Safety
    /// As for [`OwnTile::run`], and the sums must have these rows.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn tile<P: Step, const ROWS: usize, const VECTORS: usize>(&self, step: P, first: usize) {
        let (s, at) = (step.token(), at::<P::Token>);
        let (mut sums, out) = ([[s.zero(); VECTORS]; ROWS], self.sums.wrapping_add(at(first, 0)));
        // SAFETY: the values and the weights have `depth` rows, and the values' are padded to the width of the sums.
        unsafe {
            for k in 0..self.depth {
                let values = self.values.add(k * self.value_stride + first);
                advance(step, &mut sums, |r| values.add(r), self.weights.add(at(k, 0)));
            }
            for v in 0..VECTORS {
                let shrink = s.load(self.shrink.add(at(0, v)));
                for r in 0..ROWS {
                    s.store(out.add(at(r, v)), s.mul_add(s.load(out.add(at(r, v))), shrink, sums[r][v]));
                }
            }
        }
    }
}

impl OwnTile for Mixture {
    #[inline(always)]
    unsafe fn run<P: Step, const VECTORS: usize>(self, step: P) {
        let low_tiles = [0, 2, 1][self.width % TILE_KEYS / 2];
        let high_rows = self.width - low_tiles * LOW_ROWS;
        // SAFETY: the tiles cover the rows of the sums exactly.
        unsafe {
            for first in (0..high_rows).step_by(TILE_KEYS) {
                self.tile::<P, TILE_KEYS, VECTORS>(step, first);
            }
            for first in (high_rows..self.width).step_by(LOW_ROWS) {
                self.tile::<P, LOW_ROWS, VECTORS>(step, first);
            }
        }
    }
}
