//! Quantized weights times activations in `f32`: each level becomes its exact weight, and is then multiplied.

use crate::microkernel::blocks::unrolled;
use crate::microkernel::wide::COLUMNS;
use crate::simd::prefetch;
use crate::{Isa, Simd, dispatch};

/// Some groups of a panel that is [`COLUMNS`] wide.
#[derive(Clone, Copy)]
pub(super) struct Unpacked {
    /// `[quads, COLUMNS]` words of signed bytes.
    pub levels: *const u32,
    /// For each group, a row of scales and then one of offsets.
    pub factors: *const f32,
    pub groups: usize,
    pub group_quads: usize,
    /// What to prefetch meanwhile, and how many of its bytes for each quad.
    pub ahead: (*const u8, usize),
}

impl Unpacked {
    /// Gives `take` each vector of weights, with its position along K and its number in the row.
    ///
    /// # Safety
    /// The levels and the factors must be readable.
    #[inline(always)]
    unsafe fn for_each<S: Simd>(self, s: S, mut take: impl FnMut(usize, usize, S::F32)) {
        for group in 0..self.groups {
            for quad in group * self.group_quads..(group + 1) * self.group_quads {
                [0, 64].into_iter().for_each(|line| prefetch(self.ahead.0.wrapping_add(quad * self.ahead.1 + line)));
                for vector in 0..COLUMNS / S::LANES {
                    let (lane, factors) = (vector * S::LANES, self.factors.wrapping_add(group * 2 * COLUMNS));
                    // SAFETY: the quad has a word for each column, and its group a scale and an offset.
                    let [word, scale, offset] = unsafe {
                        let word = s.load(self.levels.add(quad * COLUMNS + lane).cast());
                        [word, s.load(factors.add(lane)), s.load(factors.add(COLUMNS + lane))]
                    };
                    unrolled!(byte in [0, 1, 2, 3] {
                        let level = s.shr_i32(s.shl_i32(s.to_bits(word), 24 - 8 * byte as u32), 24);
                        take(4 * quad + byte, vector, s.mul_add(s.to_f32(level), scale, offset));
                    });
                }
            }
        }
    }

    /// Writes the weights as `[depth, COLUMNS]`.
    ///
    /// # Safety
    /// The levels and the factors must be readable, and `to` have room.
    pub unsafe fn decode(self, isa: Isa, to: *mut f32) {
        // SAFETY: the levels and the factors are readable, and `to` has a row for each position.
        dispatch!(isa, |s| unsafe { self.decode_with(s, to) });
    }

    #[inline(always)]
    unsafe fn decode_with<S: Simd>(self, s: S, to: *mut f32) {
        // SAFETY: the levels and the factors are readable, and `to` has a row for each position.
        unsafe {
            self.for_each(
                s,
                #[inline(always)]
                |position, vector, weights| s.store(to.add(position * COLUMNS + vector * S::LANES), weights),
            );
        }
    }

    /// Adds the product of one row to `sums`.
    ///
    /// # Safety
    /// The levels and the factors must be readable, `row` have a value for each position, and `sums` one for each column.
    pub unsafe fn add_row_product(self, isa: Isa, row: *const f32, sums: *mut f32) {
        // SAFETY: all are as the caller vouches.
        dispatch!(isa, |s| unsafe { self.add_with(s, row, sums) });
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn add_with<S: Simd>(self, s: S, row: *const f32, to: *mut f32) {
        let mut sums = [s.zero(); COLUMNS / 4];
        // SAFETY: the levels and the factors are readable, `row` has every position, and `to` every column.
        unsafe {
            for vector in 0..COLUMNS / S::LANES {
                sums[vector] = s.load(to.add(vector * S::LANES));
            }
            self.for_each(
                s,
                #[inline(always)]
                |position, vector, weights| {
                    sums[vector] = s.mul_add(s.splat(*row.add(position)), weights, sums[vector])
                },
            );
            for vector in 0..COLUMNS / S::LANES {
                s.store(to.add(vector * S::LANES), sums[vector]);
            }
        }
    }
}
