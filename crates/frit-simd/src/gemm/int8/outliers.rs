//! Exact sums from an instruction that saturates, on x86 without VNNI.
//!
//! `vpmaddubsw` takes twice the products of `vpmaddwd`, but sums them in 16 bits. Those sums fit if the bytes of A that meet in one
//! are small, and nearly all are: a tensor's range is set by its few extremes. So a block of A is split in two. Its small words,
//! less a common shift, go to the fast micro-kernel. The others are listed, and multiplied in 16 bits one by one.

use std::arch::x86_64::*;

use super::prepack::Int8Block;
use crate::axes::pieces;
use crate::microkernel::{MicroKernel, Panel};

/// A word of A that the micro-kernel sees as zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Outlier {
    row: u32,
    word: u32,
    /// Its even and its odd bytes less the shift, as pairs of `i16`.
    even: i32,
    odd: i32,
}

/// How to split a block for one micro-kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Split {
    /// What is taken off every byte, so that those around the zero point are small.
    pub shift: u8,
    /// The most that the bytes of one 16-bit sum may add up to.
    limit: u16,
    /// Whether two neighboring words share their sums.
    is_merged: bool,
}

/// Outliers are worth listing up to one in so many words: where words have sums of their own, and where two share them.
const RARITY: [usize; 2] = [12, 28];
/// So many more are put up with, since a block's first rows may be unlike the rest.
const ALLOWANCE: usize = 32;
/// The bytes of one vector.
const VECTOR: usize = size_of::<__m256i>();

impl Split {
    /// For codes around `zero`, and weights of at most that `magnitude`.
    pub fn new(kernel: &MicroKernel, zero: i32, magnitude: u8) -> Self {
        // Only a negative weight can have a magnitude of 128, and a sum may reach -32768.
        let limit = if magnitude == 128 { 256 } else { i16::MAX as u16 / u16::from(magnitude) };
        // The zero point lands a little above an even share of the limit, since each byte must stay above zero by itself.
        let (is_merged, room) = (kernel.k_group == 8, i32::from(limit));
        let level = if is_merged { room * 3 / 16 } else { room * 9 / 32 };
        let shift = if !is_merged && limit >= 2 * 255 { 0 } else { zero.saturating_sub(level).clamp(0, 255) as u8 };
        Self { shift, limit, is_merged }
    }

    /// The words of memory that the list of a block of so many words needs.
    pub fn list_words(words: usize) -> usize {
        (words / RARITY[0] + ALLOWANCE) * size_of::<Outlier>() / 4
    }

    /// Writes the small words to rows that are at most `stride` words apart, and lists the others. Gives the rows' stride and the
    /// number of outliers, unless those are too many.
    ///
    /// # Safety
    /// The machine must have AVX2. The block's rows must be contiguous and readable in whole words, the target rows have room
    /// for whole vectors, and the list for [`Split::list_words`].
    pub unsafe fn write(
        self,
        block: Int8Block,
        (to, stride): (*mut u32, usize),
        list: *mut Outlier,
    ) -> Option<(usize, usize)> {
        let write = if self.is_merged { Self::write_rows::<true> } else { Self::write_rows::<false> };
        let [rows, depth] = block.shape;
        // Short rows that follow each other are taken as one, or most lanes would be idle.
        if depth > 8 * VECTOR || depth % 8 != 0 || block.strides[0] != depth as isize {
            // SAFETY: it asks for just what this function does.
            return unsafe { write(self, block, (to, stride), list) }.map(|count| (stride, count));
        }
        // SAFETY: the one row has the same bytes and takes no more room, and the list then has `count` entries.
        unsafe {
            let count = write(self, Int8Block { shape: [1, rows * depth], ..block }, (to, 0), list)?;
            for outlier in std::slice::from_raw_parts_mut(list, count) {
                (outlier.row, outlier.word) = (outlier.word / (depth / 4) as u32, outlier.word % (depth / 4) as u32);
            }
            Some((depth / 4, count))
        }
    }

    /// # Safety
    /// As for [`Split::write`].
    #[target_feature(enable = "avx2,bmi1")]
    unsafe fn write_rows<const MERGED: bool>(
        self,
        block: Int8Block,
        to: (*mut u32, usize),
        list: *mut Outlier,
    ) -> Option<usize> {
        let ([rows, depth], mut count) = (block.shape, 0);
        let (flip, shift) = (_mm256_set1_epi8(block.flip.cast_signed()), _mm256_set1_epi8(self.shift.cast_signed()));
        let (whole, words, limit) = (depth / VECTOR, depth.div_ceil(4), _mm256_set1_epi16(self.limit.cast_signed()));
        let positions = bytemuck::cast::<[u8; VECTOR], _>(std::array::from_fn(|at| at as u8));
        for row in 0..rows {
            let (from, to) =
                (block.start.wrapping_offset(row as isize * block.strides[0]), to.0.wrapping_add(row * to.1));
            let load = |vector: usize| {
                let from = from.wrapping_add(vector * VECTOR);
                if vector < whole {
                    // SAFETY: the row has these bytes.
                    return _mm256_xor_si256(unsafe { _mm256_loadu_si256(from.cast()) }, flip);
                }
                let first_bytes = |count: usize| _mm256_cmpgt_epi8(_mm256_set1_epi8(count as i8), positions);
                // SAFETY: the row has these bytes, up to a whole word.
                let bytes = unsafe { _mm256_maskload_epi32(from.cast(), first_bytes(4 * words - whole * VECTOR)) };
                _mm256_blendv_epi8(shift, _mm256_xor_si256(bytes, flip), first_bytes(depth % VECTOR))
            };
            // The outliers of 64 words are marked first, so that the loop has no branch that depends on them.
            for (first, length) in pieces(depth.div_ceil(VECTOR), 8) {
                let mut small_words = 0u64;
                for vector in first..first + length {
                    let bytes = load(vector);
                    let (small, below) = (_mm256_subs_epu8(bytes, shift), _mm256_subs_epu8(shift, bytes));
                    let mut sums = _mm256_maddubs_epi16(small, _mm256_set1_epi8(1));
                    if MERGED {
                        // Where two words are too large together, the first leaves. The second is judged by itself.
                        sums = _mm256_add_epi16(sums, _mm256_srli_epi64::<32>(sums));
                    }
                    let excess = _mm256_or_si256(_mm256_subs_epu16(sums, limit), below);
                    let fits = _mm256_cmpeq_epi32(excess, _mm256_setzero_si256());
                    // SAFETY: the target row has room for whole vectors.
                    unsafe { _mm256_storeu_si256(to.add(8 * vector).cast(), _mm256_and_si256(small, fits)) };
                    small_words = small_words >> 8 | (_mm256_movemask_ps(_mm256_castsi256_ps(fits)) as u64) << 56;
                }
                let mut marks = !small_words >> (64 - 8 * length);
                while marks != 0 {
                    let word = 8 * first + marks.trailing_zeros() as usize;
                    if count >= ALLOWANCE + (row * words + word) / RARITY[usize::from(MERGED)] {
                        return None;
                    }
                    // SAFETY: only words of the row are marked, and the list is within its share of the words.
                    unsafe {
                        let bytes = from.add(4 * word).cast::<[u8; 4]>().read();
                        let [a, b, c, d] = bytes.map(|byte| i16::from(byte ^ block.flip) - i16::from(self.shift));
                        let [even, odd] = bytemuck::cast([a, c, b, d]);
                        list.add(count).write(Outlier { row: row as u32, word: word as u32, even, odd });
                    }
                    (count, marks) = (count + 1, marks & (marks - 1));
                }
            }
        }
        Some(count)
    }
}

/// Adds the products of `outliers` and a panel to `sums`, whose rows are as wide as a whole panel of `nr` columns. With `replaces`,
/// the rows that have outliers start from zero.
///
/// # Safety
/// The machine must have AVX2. The panel must have the outliers' words and one readable byte before it, and `sums` their rows.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn add_products(outliers: &[Outlier], panel: Panel, nr: usize, sums: *mut i32, replaces: bool) {
    // Two vectors of columns at a time, which is all of AVX2's panel: a loop in the loop would cost as much as the products.
    for first in (0..panel.columns).step_by(2 * VECTOR / 4) {
        let mut previous = u32::MAX;
        for &Outlier { row, word, even, odd } in outliers {
            let kept = _mm256_set1_epi32(-i32::from(!replaces | (row == std::mem::replace(&mut previous, row))));
            let (even, odd) = (_mm256_set1_epi32(even), _mm256_set1_epi32(odd));
            for column in [first, first + VECTOR / 4] {
                // SAFETY: a panel is padded to its whole width, and has this word of these columns and a byte before them. `sums`
                // has them in this row.
                unsafe {
                    let (weights, sum) =
                        (panel.start.add(4 * (word as usize * nr + column)), sums.add(row as usize * nr + column));
                    let upper_bytes = |from: *const u8| _mm256_srai_epi16::<8>(_mm256_loadu_si256(from.cast()));
                    let products = _mm256_add_epi32(
                        _mm256_madd_epi16(upper_bytes(weights.sub(1)), even),
                        _mm256_madd_epi16(upper_bytes(weights), odd),
                    );
                    let earlier = _mm256_and_si256(_mm256_loadu_si256(sum.cast()), kept);
                    _mm256_storeu_si256(sum.cast(), _mm256_add_epi32(earlier, products));
                }
            }
        }
    }
}
