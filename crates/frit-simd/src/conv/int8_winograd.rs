//! Winograd's F(4×4, 3×3) on bytes, with exact sums, for AVX2 without VNNI.
//!
//! Such a machine multiplies 16-bit numbers nearly as fast as bytes, and the transforms of bytes fit in 16 bits: they grow an input at
//! most 100 times, and a filter 49 times. The fractions of the usual filter transform move to the output transform as whole factors,
//! which make every result 576 times too large. All of it wraps at 32 bits. Since 576 is 64 times an odd number, that leaves the sum's
//! lowest 26 bits.

use std::arch::x86_64::*;
use std::ops::Range;

use super::Im2col;
use super::geometry::Geometry;
use crate::axes::pieces;
use crate::cache::{LINE_BYTES, LINE_WORDS, l2_bytes};
use crate::kernel::carve;
use crate::microkernel::Region;
use crate::simd::prefetch_far;

/// The outputs along each side of a tile, and the inputs.
const OUTPUTS: usize = 4;
const INPUTS: usize = 6;
const POSITIONS: usize = INPUTS * INPUTS;
const LANES: usize = 8;
/// The columns of a panel of filters.
const NR: usize = 2 * LANES;
/// The most tiles whose sums are in registers together.
const MR: usize = 6;
/// The tiles that pay well for a transform of the filters. The products of more would only crowd the cache.
const MAX_TILES: usize = 64;
/// The inverse of 9, modulo 2³².
const NINTH: i32 = 0x38e3_8e39;

/// The tiles of an image. A *band* is the tiles that are side by side.
#[derive(Clone, Debug)]
pub(crate) struct Int8Winograd {
    /// Its channels are those of one group.
    geometry: Geometry,
    /// The tiles of a band, and the bands of an image.
    pub band: usize,
    bands: usize,
}

/// Some whole bands, whose inputs are transformed.
#[derive(Clone)]
pub(crate) struct Bands<'a> {
    method: &'a Int8Winograd,
    tiles: Range<usize>,
    /// For each position and each tile: the words of the even channels, and then of the odd ones.
    inputs: *mut i32,
    /// For twelve positions: the panel's rows for a block's even channels, and then for its odd ones.
    filters: *mut __m256i,
    /// For each tile and each position, a row of the panel.
    products: *mut __m256i,
}

impl Int8Winograd {
    /// The most that the weights of one sign may add up to in a filter, so that any sum of it has 26 bits.
    pub const MAX_WEIGHT_SUM: u64 = (1 << 25) / 255;

    /// Nothing unless the windows are 3×3 and dense, and it saves work.
    pub fn new(windows: &Im2col) -> Option<Self> {
        let Im2col { geometry: all @ Geometry { axes: [z, y, x], .. }, groups } = *windows;
        let (channels, output_channels) = (all.channels / groups, all.output_channels / groups);
        let geometry = Geometry { channels, output_channels, ..all };
        let is_plain = [y, x].iter().all(|axis| (axis.taps, axis.step, axis.dilation) == (3, 1, 1));
        (is_plain && z.is_unit() && geometry.channel_pitch == 1 && channels % 4 == 0).then_some(())?;
        let method = Self { geometry, band: x.output.div_ceil(OUTPUTS), bands: y.output.div_ceil(OUTPUTS) };

        // Cycles for two channels and eight filters: a tile's products and output transform, and the filters' transform. With few
        // filters, copying its windows is much of the direct method's time.
        let (tiles, pixels) = (method.tiles() as f64, geometry.pixels() as f64);
        let cycles = tiles * (25.0 + 400.0 / channels as f64) + 50.0;
        let direct = pixels * (4.5 + 72.0 / output_channels as f64);
        let fits = method.band.saturating_mul(method.tile_bytes()) <= 16 * l2_bytes();
        (fits && cycles < 0.85 * direct).then_some(method)
    }

    pub fn tiles(&self) -> usize {
        self.geometry.batch * self.bands * self.band
    }

    /// The most tiles of a task: whole bands, whose inputs stay in the second-level cache if they can.
    pub fn task_tiles(&self) -> usize {
        ((l2_bytes() / self.tile_bytes()).min(MAX_TILES) / self.band).max(1) * self.band
    }

    /// The output pixels of whole bands.
    pub fn pixels(&self, tiles: &Range<usize>) -> Range<usize> {
        let [_, y, x] = &self.geometry.axes;
        let start = |tile: usize| {
            (tile / self.band / self.bands * y.output + tile / self.band % self.bands * OUTPUTS) * x.output
        };
        start(tiles.start)..start(tiles.end)
    }

    /// The most pixels of so many tiles.
    pub fn most_pixels(tiles: usize) -> usize {
        tiles * OUTPUTS * OUTPUTS
    }

    /// The words of scratch memory for so many tiles.
    pub fn scratch_words(&self, tiles: usize) -> usize {
        self.scratch_parts(tiles).iter().sum()
    }

    /// The words of the inputs, the filters, the products and one pixel of padding.
    fn scratch_parts(&self, tiles: usize) -> [usize; 4] {
        let filters = 2 * INPUTS * filter_stride(self.block_words(tiles)) * LANES;
        [POSITIONS * self.position_stride(tiles), filters, tiles * POSITIONS * NR, 2 * self.half_words()]
    }

    fn tile_bytes(&self) -> usize {
        POSITIONS * 2 * self.half_words() * 4
    }

    /// The words of a transformed pixel's even channels, in whole vectors.
    fn half_words(&self) -> usize {
        (self.geometry.channels / 4).next_multiple_of(LANES)
    }

    /// An odd number of cache lines, so that the positions of a tile don't evict each other.
    fn position_stride(&self, tiles: usize) -> usize {
        (tiles * 2 * self.half_words()) | LINE_WORDS
    }

    /// The words of channels whose filters are transformed together. Those that are read only once stay in the first-level cache.
    fn block_words(&self, tiles: usize) -> usize {
        (self.geometry.channels / 4).min(if tiles <= MR { 12 } else { 64 })
    }

    /// Transforms one group's inputs for whole bands. `zero` is the zero point, once `flip` has made the bytes unsigned.
    ///
    /// # Safety
    /// The machine must have AVX2, `image` be the input, and `scratch` be aligned and have [`Int8Winograd::scratch_words`].
    #[target_feature(enable = "avx2")]
    pub unsafe fn transform(
        &self,
        (image, group): (*const u8, usize),
        [zero, flip]: [u8; 2],
        tiles: Range<usize>,
        scratch: *mut u8,
    ) -> Bands<'_> {
        let Geometry { axes: [_, y, x], batch_pitch, channels, .. } = &self.geometry;
        let image = image.wrapping_add(group * channels);
        let [inputs, filters, products, padding] = carve(scratch, self.scratch_parts(tiles.len()));
        let (half, position_stride, padding) =
            (self.half_words(), self.position_stride(tiles.len()), padding.cast::<u8>());
        // SAFETY: that part of the scratch memory holds a pixel.
        unsafe { padding.write_bytes(zero ^ flip, *channels) };
        let (flip, low_bytes) = (_mm256_set1_epi8(flip.cast_signed()), _mm256_set1_epi16(0xff));
        // A constant input reaches only one position.
        let offset = _mm256_set1_epi16(36 * i16::from(zero));

        for (at, tile) in tiles.clone().enumerate() {
            let (band, left) = (tile / self.band, tile % self.band * OUTPUTS);
            let (image, top) =
                (image.wrapping_offset((band / self.bands) as isize * batch_pitch), band % self.bands * OUTPUTS);
            let mut pixels = [[padding.cast_const(); INPUTS]; INPUTS];
            for (row, pixels) in (y.source(top, 0)..).zip(&mut pixels).filter(|&(row, _)| y.holds(row)) {
                for (column, pixel) in (x.source(left, 0)..).zip(pixels).filter(|&(column, _)| x.holds(column)) {
                    *pixel = image.wrapping_offset(row * y.pitch + column * x.pitch);
                }
            }
            for (first, count) in pieces(channels / 4, LANES) {
                let lanes =
                    _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
                let mut halves = [[[_mm256_setzero_si256(); INPUTS]; INPUTS]; 2];
                for (row, pixels) in pixels.iter().enumerate() {
                    let (mut even, mut odd) = ([flip; INPUTS], [flip; INPUTS]);
                    for column in 0..INPUTS {
                        // SAFETY: the pixel has these words.
                        let bytes = unsafe { _mm256_maskload_epi32(pixels[column].add(4 * first).cast(), lanes) };
                        let bytes = _mm256_xor_si256(bytes, flip);
                        (even[column], odd[column]) =
                            (_mm256_and_si256(bytes, low_bytes), _mm256_srli_epi16::<8>(bytes));
                    }
                    (halves[0][row], halves[1][row]) = (transform_input(even), transform_input(odd));
                }
                for (which, rows) in halves.iter().enumerate() {
                    for column in 0..INPUTS {
                        let mut values = transform_input(column_of(rows, column));
                        if column == 1 {
                            values[1] = _mm256_sub_epi16(values[1], offset);
                        }
                        for (row, value) in values.into_iter().enumerate() {
                            let word = (row * INPUTS + column) * position_stride + (2 * at + which) * half + first;
                            // SAFETY: the inputs have whole vectors for this position of this tile.
                            unsafe { inputs.add(word).cast::<__m256i>().write(value) };
                        }
                    }
                }
            }
        }
        Bands { method: self, tiles, inputs: inputs.cast(), filters: filters.cast(), products: products.cast() }
    }
}

impl Bands<'_> {
    /// Writes each pixel's sums with one panel of filters, as a row of `sums`. Meanwhile it prefetches `ahead`.
    ///
    /// # Safety
    /// The machine must have AVX2. `panel` must be the words of a whole panel of the filters, and `sums` have
    /// an aligned row of its width for each of the bands' pixels.
    #[target_feature(enable = "avx2")]
    pub unsafe fn multiply(&self, panel: *const u8, ahead: Region, sums: *mut i32) {
        let (method, tiles) = (self.method, self.tiles.len());
        let (words, block) = (method.geometry.channels / 4, method.block_words(tiles));
        let share = ahead.bytes.div_ceil(POSITIONS * words.div_ceil(block) * LINE_BYTES);
        let mut lines = (0..ahead.bytes).step_by(LINE_BYTES);
        for (first, count) in pieces(words, block) {
            for rows in [[0, 5], [1, 2], [3, 4]] {
                // SAFETY: the panel has these words of each tap, and the scratch memory their transforms and these positions.
                unsafe {
                    match rows[0] {
                        0 => self.transform_filters::<0>(panel, first..first + count),
                        1 => self.transform_filters::<1>(panel, first..first + count),
                        _ => self.transform_filters::<3>(panel, first..first + count),
                    }
                    for at in 0..2 * INPUTS {
                        lines.by_ref().take(share).for_each(|line| prefetch_far(ahead.start.wrapping_add(line)));
                        let position = rows[at / INPUTS] * INPUTS + at % INPUTS;
                        self.multiply_position(
                            position,
                            self.filters.add(at * filter_stride(count)),
                            first..first + count,
                        );
                    }
                }
            }
        }
        // SAFETY: all products have been written, and `sums` has the pixels.
        unsafe { self.transform_outputs(sums.cast()) };
    }

    /// Two of the six rows of the transformed filters, of which the first is `ROW`. Each pair shares most of its terms.
    ///
    /// # Safety
    /// As for [`Bands::multiply`]. The words must be one block.
    #[target_feature(enable = "avx2")]
    unsafe fn transform_filters<const ROW: usize>(&self, panel: *const u8, words: Range<usize>) {
        let tap_bytes = self.method.geometry.channels * NR;
        let stride = filter_stride(words.len());
        for vector in 0..2 * words.len() {
            let start = panel.wrapping_add((words.start * NR + vector * LANES) * 4);
            let mut rows = [[[_mm256_setzero_si256(); 3]; 2]; 2];
            for column in 0..3 {
                // SAFETY: the panel has this word of each tap.
                let tap = |row: usize| unsafe { _mm256_loadu_si256(start.add((3 * row + column) * tap_bytes).cast()) };
                let [a, b, c] = [tap(0), tap(1), tap(2)];
                for (rows, pick) in rows.iter_mut().zip([0x0001, 0x0100]) {
                    // One instruction widens the even bytes, or the odd ones.
                    let widen = |bytes| _mm256_maddubs_epi16(_mm256_set1_epi16(pick), bytes);
                    let all = transform_filter([widen(a), widen(b), widen(c)]);
                    (rows[0][column], rows[1][column]) = (all[ROW], all[if ROW == 0 { 5 } else { ROW + 1 }]);
                }
            }
            for (which, rows) in rows.into_iter().enumerate() {
                for (row, taps) in rows.into_iter().enumerate() {
                    for (column, value) in transform_filter(taps).into_iter().enumerate() {
                        let place = (row * INPUTS + column) * stride + which * 2 * words.len() + vector;
                        // SAFETY: the scratch memory has twelve positions of a block.
                        unsafe { self.filters.add(place).write(value) };
                    }
                }
            }
        }
    }

    /// Adds the products over a block of `words` at one position, for all tiles.
    ///
    /// # Safety
    /// As for [`Bands::multiply`]. `filters` must be that block's at that position.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn multiply_position(&self, position: usize, filters: *const __m256i, words: Range<usize>) {
        let (tiles, half) = (self.tiles.len(), self.method.half_words());
        let inputs = self.inputs.wrapping_add(position * self.method.position_stride(tiles));
        let mut done = 0;
        for left in (1..=tiles.div_ceil(MR)).rev() {
            let rows = (tiles - done).div_ceil(left);
            let tile =
                [multiply::<1>, multiply::<2>, multiply::<3>, multiply::<4>, multiply::<5>, multiply::<MR>][rows - 1];
            // SAFETY: the inputs and the products have these tiles.
            unsafe {
                let products = self.products.add((done * POSITIONS + position) * 2);
                tile((inputs.add(done * 2 * half), half), filters, words.clone(), products);
            }
            done += rows;
        }
    }

    /// # Safety
    /// As for [`Bands::multiply`], once all products are there.
    #[target_feature(enable = "avx2")]
    unsafe fn transform_outputs(&self, sums: *mut __m256i) {
        let (method, [_, y, x]) = (self.method, &self.method.geometry.axes);
        let (mut products, mut line) = (self.products.cast::<[[[__m256i; 2]; INPUTS]; INPUTS]>(), sums);
        for band in self.tiles.start / method.band..self.tiles.end / method.band {
            let height = (y.output - band % method.bands * OUTPUTS).min(OUTPUTS);
            for (left, width) in pieces(x.output, OUTPUTS) {
                for vector in 0..2 {
                    let mut rows = [[_mm256_setzero_si256(); OUTPUTS]; INPUTS];
                    // SAFETY: the tile's products have been written.
                    for (row, products) in rows.iter_mut().zip(unsafe { &*products }) {
                        *row = transform_output(column_of(products, vector));
                    }
                    for column in 0..width {
                        for (row, scaled) in transform_output(column_of(&rows, column)).into_iter().enumerate() {
                            if row < height {
                                let sum = _mm256_srai_epi32::<6>(_mm256_mullo_epi32(scaled, _mm256_set1_epi32(NINTH)));
                                // SAFETY: the band has this pixel.
                                unsafe { line.add((row * x.output + left + column) * 2 + vector).write(sum) };
                            }
                        }
                    }
                }
                products = products.wrapping_add(1);
            }
            line = line.wrapping_add(height * x.output * 2);
        }
    }
}

/// Sums `ROWS` tiles at one position. The sums start from zero at the first word, and otherwise from what `products` holds.
///
/// # Safety
/// The machine must have AVX2, and all three must be valid for those tiles and words.
#[target_feature(enable = "avx2")]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn multiply<const ROWS: usize>(
    (inputs, half): (*const i32, usize),
    mut filters: *const __m256i,
    words: Range<usize>,
    products: *mut __m256i,
) {
    let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
    let place = |r: usize| products.wrapping_add(r * POSITIONS * 2).cast::<[__m256i; 2]>();
    // SAFETY: only those tiles and words are touched.
    unsafe {
        if words.start > 0 {
            for r in 0..ROWS {
                sums[r] = *place(r);
            }
        }
        for which in 0..2 {
            let mut rows = [inputs; ROWS];
            for r in 0..ROWS {
                rows[r] = inputs.add((2 * r + which) * half);
            }
            // Left to itself, the optimizer would find each row from the one before in every step.
            let rows = std::hint::black_box(rows);
            for word in words.clone() {
                let columns = [*filters, *filters.add(1)];
                for r in 0..ROWS {
                    let pair = _mm256_set1_epi32(*rows[r].add(word));
                    for v in 0..2 {
                        sums[r][v] = _mm256_add_epi32(sums[r][v], _mm256_madd_epi16(pair, columns[v]));
                    }
                }
                filters = filters.add(2);
            }
        }
        for r in 0..ROWS {
            *place(r) = sums[r];
        }
    }
}

/// The vectors from one position's filters to the next one's, for a block of so many words: an odd number of cache lines.
fn filter_stride(words: usize) -> usize {
    4 * words + 2
}

#[inline(always)]
fn column_of<const N: usize>(rows: &[[__m256i; N]; INPUTS], at: usize) -> [__m256i; INPUTS] {
    [rows[0][at], rows[1][at], rows[2][at], rows[3][at], rows[4][at], rows[5][at]]
}

/// Bᵀ for the points 0, 1, -1, 2, -2 and ∞, in 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_input([a, b, c, d, e, f]: [__m256i; INPUTS]) -> [__m256i; INPUTS] {
    use {_mm256_add_epi16 as add, _mm256_slli_epi16 as shift, _mm256_sub_epi16 as sub};
    let (even, odd) = (sub(e, shift::<2>(c)), sub(d, shift::<2>(b)));
    let (near, far) = (sub(e, c), sub(d, b));
    let (first, last) = (add(shift::<2>(sub(a, c)), near), sub(sub(f, d), shift::<2>(far)));
    [first, add(even, odd), sub(even, odd), add(near, add(far, far)), sub(near, add(far, far)), last]
}

/// The values of the filter's polynomial at those points, in 16 bits.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_filter([a, b, c]: [__m256i; 3]) -> [__m256i; INPUTS] {
    use {_mm256_add_epi16 as add, _mm256_slli_epi16 as shift, _mm256_sub_epi16 as sub};
    let (near, far, twice) = (add(a, c), add(a, shift::<2>(c)), add(b, b));
    [a, add(near, b), sub(near, b), add(far, twice), sub(far, twice), c]
}

/// Aᵀ, with its columns times 6, -4, -4, 1, 1 and 24: what the filter's transform has left out, times 24.
#[inline]
#[target_feature(enable = "avx2")]
fn transform_output([a, b, c, d, e, f]: [__m256i; INPUTS]) -> [__m256i; OUTPUTS] {
    use {_mm256_add_epi32 as add, _mm256_slli_epi32 as shift, _mm256_sub_epi32 as sub};
    let (near_even, near_odd, far_even, far_odd) = (add(b, c), shift::<2>(sub(b, c)), add(d, e), sub(d, e));
    let (thrice_a, thrice_f) = (add(add(a, a), a), add(add(f, f), f));
    [
        add(sub(add(thrice_a, thrice_a), shift::<2>(near_even)), far_even),
        sub(add(far_odd, far_odd), near_odd),
        shift::<2>(sub(far_even, near_even)),
        sub(shift::<3>(add(far_odd, thrice_f)), near_odd),
    ]
}
