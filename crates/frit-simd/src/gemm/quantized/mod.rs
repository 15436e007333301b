//! Block-quantized weights, which stay in their format and are decoded in registers.
//!
//! Prepacking knows nothing of a format but its size. It pads each block to whole 32-bit words, and interleaves the words
//! of a panel's columns, so that one load gives the same word of a vector of columns. Each lane then decodes its own
//! column by the shared decoder of [`frit_ir::quant`]. Plain integers, as MatMulNBits has,
//! have a shorter loop of their own.
//!
//! Results have the same bits as with the weights decoded beforehand.

mod decoder;

use std::ops::Range;
use std::sync::Arc;

use frit_ir::quant::{Affine, GROUP_UNIT, QuantFormat};

use self::decoder::BlockDecoder;
use crate::microkernel::{Panel, Region};
use crate::simd::prefetch;
use crate::{Buffer, Isa, OutOfMemory, Simd, ThreadPool, dispatch};

/// The vectors of one row's sums that are worked on together: enough to hide the latency of a multiply-add.
const TOGETHER: usize = 4;
/// How many words ahead of one row's product its weights are prefetched.
const AHEAD: usize = 512;

/// For each column of a matrix, a sequence of 32-bit words. Those of a panel's columns take turns.
#[derive(Debug)]
pub struct InterleavedWords {
    /// The columns of a panel.
    width: usize,
    columns: usize,
    /// The words of each column.
    length: usize,
    buffer: Buffer,
}

impl InterleavedWords {
    /// Packs `columns` rows of blocks in `format`, which make up all of `bytes`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn of_blocks(
        isa: Isa,
        bytes: &[u8],
        columns: usize,
        format: &QuantFormat,
        pool: &ThreadPool,
    ) -> Result<Self, OutOfMemory> {
        Self::new(isa, bytes, columns, [format.alignment_padding(), format.bytes()], pool)
    }

    /// Packs `columns` rows of `f32`s, which make up all of `bytes`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    pub fn of_floats(isa: Isa, bytes: &[u8], columns: usize, pool: &ThreadPool) -> Result<Self, OutOfMemory> {
        Self::new(isa, bytes, columns, [0, size_of::<f32>()], pool)
    }

    /// Each `size` bytes get `padding` in front of them, and as much behind as completes a word.
    fn new(
        isa: Isa,
        bytes: &[u8],
        columns: usize,
        [padding, size]: [usize; 2],
        pool: &ThreadPool,
    ) -> Result<Self, OutOfMemory> {
        let (row, padded) = (bytes.len() / columns.max(1), (padding + size).next_multiple_of(4));
        assert!(row * columns == bytes.len() && row.is_multiple_of(size), "rows are whole blocks");
        let (width, length) = (isa.nr(), row / size * (padded / 4));
        let panels = columns.div_ceil(width);
        let buffer = Buffer::zeroed(length.saturating_mul(panels).saturating_mul(4 * width))?;
        let packed = Self { width, columns, length, buffer };

        pool.for_each(if length == 0 { 0 } else { panels }, &|panel| {
            let mut spaced = vec![0; if padded == size { 0 } else { 4 * length }];
            for (lane, source) in bytes.chunks_exact(row).skip(panel * width).take(width).enumerate() {
                for (to, block) in spaced.chunks_exact_mut(padded).zip(source.chunks_exact(size)) {
                    to[padding..padding + size].copy_from_slice(block);
                }
                let words = if padded == size { source } else { &spaced[..] }.as_chunks::<4>().0;
                for (index, &word) in words.iter().enumerate() {
                    // SAFETY: a column has `length` words, which are in the buffer. Only this task writes this panel.
                    unsafe { packed.at(panel, index).add(lane).cast::<[u8; 4]>().write(word) };
                }
            }
        });
        Ok(packed)
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Word `index` of a panel's first column.
    #[inline(always)]
    fn at(&self, panel: usize, index: usize) -> *mut f32 {
        self.buffer.as_ptr().cast::<f32>().wrapping_add((panel * self.length + index) * self.width)
    }
}

/// The B matrix of a GEMM, in a quantized format.
#[derive(Clone, Debug)]
pub struct QuantizedMatrix {
    isa: Isa,
    format: &'static QuantFormat,
    blocks: Arc<InterleavedWords>,
    /// The zero points and the scales, if the blocks have none.
    grid: Option<[Arc<InterleavedWords>; 2]>,
    depth: usize,
    /// The rows that share a scale.
    group: usize,
    /// The words of a padded block.
    block_words: usize,
}

/// Runs `$body` with `$bits` as a constant: the bits of plain quants that have a grid, or zero for any other format.
macro_rules! with_plain_bits {
    ($matrix:expr, $depths:expr, |$bits:ident| $body:expr) => {
        match $matrix.grid.as_ref().and($matrix.format.plain_bits()) {
            // The short loop takes whole words, which here hold more than a `GROUP_UNIT`.
            Some(2) if ($matrix.group | $depths.start | $depths.end) % 16 == 0 => {
                with_plain_bits!(@ $bits = 2, $body)
            }
            Some(4) => with_plain_bits!(@ $bits = 4, $body),
            Some(8) => with_plain_bits!(@ $bits = 8, $body),
            _ => with_plain_bits!(@ $bits = 0, $body),
        }
    };
    (@ $bits:ident = $value:literal, $body:expr) => {{
        const $bits: usize = $value;
        $body
    }};
}

impl QuantizedMatrix {
    /// The zero points and the scales in `grid` each have a number for every group of a column, or one for all.
    ///
    /// # Panics
    /// If the parts don't fit each other, or were packed for another instruction set.
    pub fn new(
        isa: Isa,
        format: &'static QuantFormat,
        blocks: Arc<InterleavedWords>,
        grid: Option<[Arc<InterleavedWords>; 2]>,
    ) -> Self {
        let block_words = (format.alignment_padding() + format.bytes()).div_ceil(4);
        let depth = blocks.length / block_words * format.block();
        let groups = grid.iter().flatten().map(|parameters| parameters.length).max();
        let group = match groups {
            Some(groups) => depth / groups.max(1),
            None if format.is_bare() => depth,
            None => format.group(),
        };
        assert!(blocks.width == isa.nr() && blocks.length.is_multiple_of(block_words));
        assert!(group > 0 && group.is_multiple_of(GROUP_UNIT) && depth.is_multiple_of(group));
        for parameters in grid.iter().flatten() {
            assert!(format.is_bare() && (parameters.width, parameters.columns) == (blocks.width, blocks.columns));
            assert!(parameters.length == 1 || parameters.length == depth / group);
        }
        Self { isa, format, blocks, grid, depth, group, block_words }
    }

    /// The instruction set, the depth and the columns.
    pub(crate) fn geometry(&self) -> (Isa, usize, usize) {
        (self.isa, self.depth, self.blocks.columns)
    }

    pub(crate) fn format(&self) -> &'static QuantFormat {
        self.format
    }

    /// The memory of the rows `depths` of a panel.
    pub(crate) fn region(&self, panel: usize, depths: Range<usize>) -> Region {
        let (first, last) = (depths.start / self.format.block(), depths.end.div_ceil(self.format.block()));
        let start = self.blocks.at(panel, first * self.block_words).cast();
        Region { start, bytes: (last - first) * self.block_words * self.blocks.width * size_of::<f32>() }
    }

    /// Gives `take` the weights of `N` vectors of columns, row by row. Each vector is a panel and its first lane there.
    /// The rows are `count` from `start` on in group number `group`.
    ///
    /// # Safety
    /// The vectors and the rows must be in the matrix, and `start` and `count` multiples of [`GROUP_UNIT`]. Unless
    /// `BITS` is zero, they and the group's length must also be whole words.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the vectors in registers")]
    unsafe fn decode<S: Simd, const N: usize, const BITS: usize>(
        &self,
        s: S,
        vectors: [[usize; 2]; N],
        (group, start, count): (usize, usize, usize),
        mut take: impl FnMut([S::F32; N]),
    ) {
        let (format, width, first) = (self.format, self.blocks.width, group * self.group + start);
        let mut columns = [std::ptr::null::<f32>(); N];
        let (mut zero, mut scale) = ([s.zero(); N], [s.zero(); N]);
        for v in 0..N {
            let [panel, lane] = vectors[v];
            columns[v] = self.blocks.at(panel, 0).wrapping_add(lane);
            if let Some([zeros, scales]) = &self.grid {
                // SAFETY: `new` checked that each has this group or only one, and panels are padded to whole vectors.
                unsafe {
                    zero[v] = s.load(zeros.at(panel, group.min(zeros.length - 1)).add(lane));
                    scale[v] = s.load(scales.at(panel, group.min(scales.length - 1)).add(lane));
                }
            }
        }

        if let Some(per_word) = 32usize.checked_div(BITS) {
            let mask = s.with_bits(s.splat_i32((1 << BITS) - 1));
            for step in 0..count / per_word {
                let mut words = [s.zero(); N];
                for v in 0..N {
                    let address = columns[v].wrapping_add((first / per_word + step) * width);
                    // SAFETY: the word holds rows and columns of the matrix.
                    words[v] = unsafe { s.load(address) };
                    if N > 1 {
                        prefetch(address.wrapping_add(AHEAD));
                    }
                }
                for field in 0..per_word {
                    let mut weights = words;
                    for v in 0..N {
                        let quant = s.and(s.with_bits(s.shr_i32(s.to_bits(words[v]), (field * BITS) as u32)), mask);
                        weights[v] = s.mul(s.sub(s.to_f32(s.to_bits(quant)), zero[v]), scale[v]);
                    }
                    take(weights);
                }
            }
            return;
        }

        let (shift, padding) = (format.block().trailing_zeros(), format.alignment_padding());
        // SAFETY: the row is in the matrix, so the block that holds it is, with all its words `width` apart.
        let block_of = |row: usize| unsafe {
            BlockDecoder::new(s, columns, (row >> shift) * self.block_words * width, width, padding)
        };
        let mut affine = format.affine(&block_of(first), first & (format.block() - 1));
        if self.grid.is_some() {
            affine = Affine { zero, scale, ..affine };
        }
        for row in (first..first + count).step_by(4) {
            let decoder = block_of(row);
            let quants = format.quants(&decoder, row & (format.block() - 1));
            if N > 1 {
                // A block's words are read in any order, so stay a whole block ahead.
                let ahead = (((row * self.block_words) >> shift) + self.block_words) * width + AHEAD;
                for v in 0..N {
                    prefetch(columns[v].wrapping_add(ahead));
                }
            }
            for byte in 0..4 {
                take(format.weight(&decoder, quants, byte, &affine));
            }
        }
    }

    /// Writes the rows `depths` of a panel as `f32`.
    ///
    /// # Safety
    /// They must be in the matrix, start and end on multiples of [`GROUP_UNIT`], and have room at `to`.
    pub(crate) unsafe fn decode_panel(&self, panel: usize, depths: &Range<usize>, to: *mut f32) -> Panel {
        let width = self.blocks.width;
        let columns = width.min(self.blocks.columns - panel * width);
        // SAFETY: the rows are in the matrix and start and end on whole units, and `to` has room for them.
        with_plain_bits!(self, depths, |BITS| dispatch!(self.isa, |s| unsafe {
            self.decode_rows::<_, BITS>(s, panel, depths, columns, to);
        }));
        Panel::of_f32(to, width as isize, columns)
    }

    /// # Safety
    /// As for [`QuantizedMatrix::decode_panel`].
    #[inline(always)]
    unsafe fn decode_rows<S: Simd, const BITS: usize>(
        &self,
        s: S,
        panel: usize,
        depths: &Range<usize>,
        columns: usize,
        mut to: *mut f32,
    ) {
        let width = self.blocks.width;
        for rows in crate::axes::runs(depths.clone(), self.group) {
            for lane in (0..columns).step_by(S::LANES) {
                let mut next = to.wrapping_add(lane);
                // SAFETY: groups cut `depths` at whole units, and `to` has room for a whole panel's width of each row.
                unsafe {
                    self.decode::<S, 1, BITS>(
                        s,
                        [[panel, lane]],
                        rows,
                        #[inline(always)]
                        |[weights]| {
                            s.store(next, weights);
                            next = next.wrapping_add(width);
                        },
                    );
                }
            }
            to = to.wrapping_add(rows.2 * width);
        }
    }

    /// Adds to `sums` the product of one row with the rows `depths` of some whole panels.
    ///
    /// # Safety
    /// As for [`QuantizedMatrix::decode_panel`]. `left` is the row's value at the first depth and the step to the next.
    /// The panels must be [`Isa::row_panels`] in number, and `sums` valid for all their columns.
    pub(crate) unsafe fn add_row_product(
        &self,
        panels: Range<usize>,
        depths: &Range<usize>,
        left: (*const f32, isize),
        sums: *mut f32,
    ) {
        let width = self.blocks.width;
        for column in (0..panels.len() * width).step_by(TOGETHER * self.isa.lanes()) {
            let (panel, sums) = (panels.start + column / width, sums.wrapping_add(column));
            // SAFETY: the panels of one row hold a multiple of `TOGETHER` vectors, and `sums` is valid for all of them.
            with_plain_bits!(self, depths, |BITS| dispatch!(self.isa, |s| unsafe {
                self.add_vectors::<_, BITS>(s, panel, depths, left, sums);
            }));
        }
    }

    /// # Safety
    /// As for [`QuantizedMatrix::add_row_product`], for the [`TOGETHER`] vectors that start with `panel`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn add_vectors<S: Simd, const BITS: usize>(
        &self,
        s: S,
        panel: usize,
        depths: &Range<usize>,
        (mut left, a_step): (*const f32, isize),
        to: *mut f32,
    ) {
        let per_panel = crate::microkernel::tile_vectors::<S>();
        let (mut vectors, mut sums) = ([[0; 2]; TOGETHER], [s.zero(); TOGETHER]);
        // SAFETY: `to` is valid for these vectors, `left` for a value at each of `depths`, and those are in the matrix.
        unsafe {
            for v in 0..TOGETHER {
                vectors[v] = [panel + v / per_panel, v % per_panel * S::LANES];
                sums[v] = s.load(to.add(v * S::LANES));
            }
            for rows in crate::axes::runs(depths.clone(), self.group) {
                self.decode::<S, TOGETHER, BITS>(
                    s,
                    vectors,
                    rows,
                    #[inline(always)]
                    |weights| {
                        let factor = s.splat(left.read_unaligned());
                        for v in 0..TOGETHER {
                            sums[v] = s.mul_add(factor, weights[v], sums[v]);
                        }
                        left = left.wrapping_offset(a_step);
                    },
                );
            }
            for v in 0..TOGETHER {
                s.store(to.add(v * S::LANES), sums[v]);
            }
        }
    }
}
