//! An `f32` micro-kernel of few rows and 32 columns, for a B that is read only a few times: a page of a KV cache, or an
//! expert's weights. Each sum is one chain of multiply-adds along K, however many rows there are.

use super::Storage;
use crate::simd::prefetch;
use crate::{Isa, Simd, dispatch};

/// The columns of B and of the sums.
pub(crate) const COLUMNS: usize = 32;

/// The most vectors that they take.
const VECTORS: usize = COLUMNS / 4;

/// `sums = a × b`, or `sums += a × b`. Each matrix is its first element and the elements between its rows.
#[derive(Clone, Copy)]
pub(crate) struct Wide {
    pub rows: usize,
    pub depth: usize,
    pub a: (*const f32, usize),
    pub b: (*const u8, usize),
    pub storage: Storage,
    pub sums: (*mut f32, usize),
    pub accumulate: bool,
    /// Memory that is laid out as B is, and is prefetched meanwhile.
    pub ahead: *const u8,
}

impl Wide {
    /// # Safety
    /// The matrices must have these sizes, and the sums be writable and apart from the others.
    pub unsafe fn run(&self, isa: Isa) {
        // SAFETY: the matrices are as described, and `load` is that of their storage.
        unsafe {
            match self.storage {
                Storage::F32 => dispatch!(isa, |s| self.tiles::<_, 0>(s)),
                Storage::Bf16 => dispatch!(isa, |s| self.tiles::<_, 1>(s)),
                Storage::F16 => dispatch!(isa, |s| self.tiles::<_, 2>(s)),
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<S: Simd, const STORAGE: u8>(&self, s: S) {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: each tile's rows exist.
            row += unsafe {
                match self.rows - row {
                    6.. if S::LANES == 16 => self.tile::<S, 6, STORAGE>(s, row),
                    1 => self.tile::<S, 1, STORAGE>(s, row),
                    2 | 4 => self.tile::<S, 2, STORAGE>(s, row),
                    _ => self.tile::<S, 3, STORAGE>(s, row),
                }
            };
        }
    }

    /// Computes `ROWS` rows from `first` on, and gives that number.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn tile<S: Simd, const ROWS: usize, const STORAGE: u8>(&self, s: S, first: usize) -> usize {
        let (vectors, size) = (COLUMNS / S::LANES, if STORAGE == 0 { 4 } else { 2 });
        let (a, mut sums) = (self.a.0.wrapping_add(first * self.a.1), [[s.zero(); VECTORS]; ROWS]);
        let sum = |row: usize, vector: usize| self.sums.0.wrapping_add((first + row) * self.sums.1 + vector * S::LANES);
        // SAFETY: these rows exist, and B has `depth` rows of `COLUMNS`.
        unsafe {
            if self.accumulate {
                for r in 0..ROWS {
                    for v in 0..vectors {
                        sums[r][v] = s.load(sum(r, v));
                    }
                }
            }
            for k in 0..self.depth {
                let (offset, mut factors) = (k * self.b.1 * size, [s.zero(); ROWS]);
                for line in 0..COLUMNS * size / 64 {
                    prefetch(self.ahead.wrapping_add(offset + 64 * line));
                }
                for r in 0..ROWS {
                    factors[r] = s.splat(*a.add(r * self.a.1 + k));
                }
                for v in 0..vectors {
                    let from = self.b.0.add(offset + v * S::LANES * size);
                    let b = match STORAGE {
                        0 => s.load(from.cast()),
                        1 => s.load_bf16(from.cast()),
                        _ => s.load_f16(from.cast()),
                    };
                    for r in 0..ROWS {
                        sums[r][v] = s.mul_add(factors[r], b, sums[r][v]);
                    }
                }
            }
            for r in 0..ROWS {
                for v in 0..vectors {
                    s.store(sum(r, v), sums[r][v]);
                }
            }
        }
        ROWS
    }
}
