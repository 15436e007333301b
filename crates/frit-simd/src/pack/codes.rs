//! Weights that stay four- or eight-bit codes in memory, and become `(code - zero) * scale` in registers.
//!
//! Products have the same bits as with the weights decoded beforehand, for zero points that are whole numbers.

use std::ops::Range;
use std::sync::Arc;

use super::{PackedMatrix, lies_within};
use crate::simd::prefetch;
use crate::tile::Panel;
use crate::{Buffer, Isa, Layout, OutOfMemory, Simd, Team, dispatch};

/// The vectors of one row's sums that are worked on together: enough to hide the latency of a multiply-add.
const TOGETHER: usize = 4;
/// How many words ahead of one row's product its codes are prefetched.
const AHEAD: usize = 512;

/// A matrix of codes in whole panels. Each 32-bit word has one column's codes for four or eight rows, as signed numbers.
#[derive(Debug)]
pub struct PackedCodes {
    isa: Isa,
    depth: usize,
    columns: usize,
    /// The rows that share a scale and a zero point.
    block: usize,
    /// Four or eight.
    bits: u32,
    /// What was taken from every code to make it fit those bits.
    centre: i32,
    buffer: Buffer,
}

impl PackedCodes {
    /// A block's rows must be a multiple of this.
    pub const BLOCK_UNIT: usize = 8;

    /// Packs the view `[blocks, block, columns]` of `bytes`, whose element zero is at `offset`. Codes that span no more
    /// than sixteen values take four bits.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has another rank or reaches outside its bytes, or a block's length is not a multiple of the unit.
    pub fn new(
        isa: Isa,
        bytes: &[u8],
        offset: usize,
        layout: &Layout,
        signed: bool,
        team: &Team,
    ) -> Result<Self, OutOfMemory> {
        assert!(lies_within(layout, offset, bytes.len()), "a view of weights reaches outside their bytes");
        let (&[blocks, block, columns], &[block_stride, row_stride, column_stride]) =
            (&layout.shape[..], &layout.strides[..])
        else {
            panic!("codes have three axes");
        };
        assert!(block.is_multiple_of(Self::BLOCK_UNIT));
        // Moved by 128, signed codes compare as unsigned ones do.
        let flip = if signed { 0x80 } else { 0 };
        let (low, high) =
            bytes.iter().fold((u8::MAX, 0), |(low, high), byte| (low.min(byte ^ flip), high.max(byte ^ flip)));
        let (bits, middle) = if high.saturating_sub(low) < 16 { (4, i32::from(low) + 8) } else { (8, 128) };
        let (depth, width, per_word) = (blocks.saturating_mul(block), isa.panel_columns(), 32 / bits as usize);
        let panels = columns.div_ceil(width);
        let buffer = Buffer::zeroed((depth / per_word).saturating_mul(panels).saturating_mul(4 * width))?;
        let packed = Self { isa, depth, columns, block, bits, centre: middle - i32::from(flip), buffer };

        team.for_each(if depth == 0 { 0 } else { panels }, &|panel| {
            for row in (0..depth).step_by(per_word) {
                let first =
                    offset as isize + (row / block) as isize * block_stride + (row % block) as isize * row_stride;
                let to = packed.words(panel, row);
                for (lane, column) in (panel * width..columns.min((panel + 1) * width)).enumerate() {
                    let start = first + column as isize * column_stride;
                    let word = if bits == 4 {
                        nibbles(u64::from_le_bytes(read(bytes, start, row_stride)) ^ each_byte(flip), low)
                    } else {
                        u32::from_le_bytes(read(bytes, start, row_stride)) ^ each_byte(flip ^ 0x80) as u32
                    };
                    // SAFETY: the word is in the buffer, and only this task writes this panel.
                    unsafe { to.add(lane).write(word.cast_signed()) };
                }
            }
        });
        Ok(packed)
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The words of a panel that start at `row`.
    #[inline(always)]
    fn words(&self, panel: usize, row: usize) -> *mut i32 {
        let index = (panel * self.depth + row) * self.bits as usize / 32 * self.isa.panel_columns();
        self.buffer.as_ptr().cast::<i32>().wrapping_add(index)
    }
}

/// `N` bytes that are `stride` apart.
#[inline(always)]
fn read<const N: usize>(bytes: &[u8], start: isize, stride: isize) -> [u8; N] {
    match bytes[start as usize..].first_chunk() {
        Some(&neighbours) if stride == 1 => neighbours,
        _ => std::array::from_fn(|i| bytes[(start + i as isize * stride) as usize]),
    }
}

fn each_byte(byte: u8) -> u64 {
    u64::from_ne_bytes([byte; 8])
}

/// Eight bytes from `low` to `low + 15`, as signed nibbles from -8 to 7.
#[inline(always)]
fn nibbles(bytes: u64, low: u8) -> u32 {
    let codes = (bytes - each_byte(low)) ^ each_byte(8);
    let twos = (codes | codes >> 4) & 0x00ff_00ff_00ff_00ff;
    let fours = (twos | twos >> 8) & 0x0000_ffff_0000_ffff;
    (fours | fours >> 16) as u32
}

/// Codes with their zero points and scales.
#[derive(Clone, Debug)]
pub struct CodedMatrix {
    codes: Arc<PackedCodes>,
    zeros: Arc<PackedMatrix>,
    scales: Arc<PackedMatrix>,
}

/// One vector of columns, within one block.
#[derive(Clone, Copy)]
struct Columns<S: Simd> {
    words: *const i32,
    zero: S::F32,
    scale: S::F32,
}

impl<S: Simd> Columns<S> {
    /// The weights that the `i`th codes of `word` stand for.
    #[inline(always)]
    fn decode<const BITS: u32>(self, s: S, word: S::F32, i: u32) -> S::F32 {
        let code = s.shr_i32(s.shl_i32(s.to_bits(word), 32 - BITS * (i + 1)), 32 - BITS);
        s.mul(s.sub(s.to_f32(code), self.zero), self.scale)
    }
}

impl CodedMatrix {
    /// The zero points and the scales are `f32` matrices with a row for each block, or one row for all.
    ///
    /// # Panics
    /// If they don't fit the codes.
    pub fn new(codes: Arc<PackedCodes>, zeros: Arc<PackedMatrix>, scales: Arc<PackedMatrix>) -> Self {
        for grid in [&zeros, &scales] {
            assert!(grid.isa() == codes.isa && grid.storage() == crate::tile::Storage::F32 && grid.batches() == 1);
            assert!(
                grid.columns() == codes.columns && (grid.depth() == 1 || grid.depth() * codes.block == codes.depth)
            );
        }
        Self { codes, zeros, scales }
    }

    /// The instruction set, the depth and the columns.
    pub(crate) fn geometry(&self) -> (Isa, usize, usize) {
        (self.codes.isa, self.codes.depth, self.codes.columns)
    }

    pub(crate) fn bits(&self) -> u32 {
        self.codes.bits
    }

    /// The memory of the rows `depths` of a panel's codes.
    pub(crate) fn region(&self, panel: usize, depths: Range<usize>) -> crate::tile::Region {
        let (start, end) = (self.codes.words(panel, depths.start), self.codes.words(panel, depths.end));
        crate::tile::Region { start: start.cast(), bytes: end.addr() - start.addr() }
    }

    /// `depths`, which must start and end on whole words, cut where blocks end.
    #[inline(always)]
    fn blocks(&self, depths: &Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> + use<> {
        crate::axes::runs(depths.clone(), self.codes.block)
    }

    /// The vector that starts at `lane` of `panel`, from row `start` of `block`.
    ///
    /// # Safety
    /// They must all be in the matrix.
    #[inline(always)]
    unsafe fn columns<S: Simd>(&self, s: S, panel: usize, lane: usize, block: usize, start: usize) -> Columns<S> {
        let row = |grid: &PackedMatrix| {
            grid.panel(0, panel).skip(block.min(grid.depth() - 1)).start.cast::<f32>().wrapping_add(lane)
        };
        // SAFETY: the caller's promise, and panels are padded to whole vectors.
        let (zero, scale) = unsafe { (s.load(row(&self.zeros)), s.load(row(&self.scales))) };
        let words = self.codes.words(panel, block * self.codes.block + start).wrapping_add(lane);
        Columns { words, zero: s.sub(zero, s.splat(self.codes.centre as f32)), scale }
    }

    /// Writes the rows `depths` of a panel as `f32`.
    ///
    /// # Safety
    /// They must be in the matrix, start and end on whole words, and have room at `to`.
    pub(crate) unsafe fn decode_panel(&self, panel: usize, depths: &Range<usize>, to: *mut f32) -> Panel {
        let width = self.codes.isa.panel_columns();
        let shape = Panel::of_f32(to, width as isize, width.min(self.codes.columns - panel * width));
        // SAFETY: the caller's promise.
        dispatch!(self.codes.isa, |s| unsafe {
            match self.codes.bits {
                4 => self.decode_rows::<_, 4>(s, panel, depths, [shape.columns, width], to),
                _ => self.decode_rows::<_, 8>(s, panel, depths, [shape.columns, width], to),
            }
        });
        shape
    }

    /// # Safety
    /// As for [`CodedMatrix::decode_panel`].
    #[inline(always)]
    unsafe fn decode_rows<S: Simd, const BITS: u32>(
        &self,
        s: S,
        panel: usize,
        depths: &Range<usize>,
        [columns, width]: [usize; 2],
        mut to: *mut f32,
    ) {
        let per_word = 32 / BITS as usize;
        for (block, start, rows) in self.blocks(depths) {
            for lane in (0..columns).step_by(S::LANES) {
                // SAFETY: the caller's promise.
                unsafe {
                    let vector = self.columns(s, panel, lane, block, start);
                    for step in 0..rows / per_word {
                        let word = s.load(vector.words.add(step * width).cast());
                        for i in 0..per_word {
                            s.store(
                                to.add((step * per_word + i) * width + lane),
                                vector.decode::<BITS>(s, word, i as u32),
                            );
                        }
                    }
                }
            }
            to = to.wrapping_add(rows * width);
        }
    }

    /// Adds to `sums` the product of one row with the rows `depths` of some whole panels.
    ///
    /// # Safety
    /// As for [`CodedMatrix::decode_panel`]. `left` is the row's value at the first depth and the step to the next.
    /// The panels must be [`Isa::row_panels`] in number, and `sums` valid for all their columns.
    pub(crate) unsafe fn add_row_product(
        &self,
        panels: Range<usize>,
        depths: &Range<usize>,
        left: (*const f32, isize),
        sums: *mut f32,
    ) {
        let (isa, width) = (self.codes.isa, self.codes.isa.panel_columns());
        for column in (0..panels.len() * width).step_by(TOGETHER * isa.lanes()) {
            let (first, sums) = ([panels.start + column / width, width], sums.wrapping_add(column));
            // SAFETY: the caller's promise.
            dispatch!(isa, |s| unsafe {
                match self.codes.bits {
                    4 => self.add_vectors::<_, 4>(s, first, depths, left, sums),
                    _ => self.add_vectors::<_, 8>(s, first, depths, left, sums),
                }
            });
        }
    }

    /// # Safety
    /// As for [`CodedMatrix::add_row_product`], for the [`TOGETHER`] vectors that start with `panel`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn add_vectors<S: Simd, const BITS: u32>(
        &self,
        s: S,
        [panel, width]: [usize; 2],
        depths: &Range<usize>,
        (mut left, left_step): (*const f32, isize),
        to: *mut f32,
    ) {
        let (per_word, per_panel) = (32 / BITS, crate::tile::tile_vectors::<S>());
        let mut sums = [s.zero(); TOGETHER];
        // SAFETY: the caller's promise.
        unsafe {
            for v in 0..TOGETHER {
                sums[v] = s.load(to.add(v * S::LANES));
            }
            for (block, start, rows) in self.blocks(depths) {
                let mut vectors = [self.columns(s, panel, 0, block, start); TOGETHER];
                for v in 1..TOGETHER {
                    vectors[v] = self.columns(s, panel + v / per_panel, v % per_panel * S::LANES, block, start);
                }
                for step in 0..rows / per_word as usize {
                    let mut words = [s.zero(); TOGETHER];
                    for v in 0..TOGETHER {
                        words[v] = s.load(vectors[v].words.add(step * width).cast());
                        prefetch(vectors[v].words.wrapping_add(step * width + AHEAD));
                    }
                    for i in 0..per_word {
                        let factor = s.splat(left.read_unaligned());
                        for v in 0..TOGETHER {
                            sums[v] = s.mul_add(factor, vectors[v].decode::<BITS>(s, words[v], i), sums[v]);
                        }
                        left = left.wrapping_offset(left_step);
                    }
                }
            }
            for v in 0..TOGETHER {
                s.store(to.add(v * S::LANES), sums[v]);
            }
        }
    }
}
