//! Matrices of bytes, rearranged for the int8 micro-kernels.

use std::sync::OnceLock;

use crate::axes::{Axes, pieces};
use crate::microkernel::{Packing, Region};
use crate::prepack::{LARGE, lies_within};
use crate::simd::MAX_LANES;
use crate::{Buffer, Isa, Layout, OutOfMemory, ThreadPool, dispatch};

/// The columns of the widest panel.
pub(super) const MAX_NR: usize = 4 * MAX_LANES;
/// The bound of weights that have 7 bits, as ONNX Runtime's `reduce_range` makes them.
const SEVEN_BITS: u8 = 64;
/// A panel's depth is padded with zeros to a multiple of this, which is the longest step of a micro-kernel.
const DEPTH_MULTIPLE: usize = 8;

/// A block of a matrix of bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Int8Block {
    pub start: *const u8,
    pub shape: [usize; 2],
    pub strides: [isize; 2],
    /// 0x80 to move every value by 128, from signed to unsigned or back; or else zero.
    pub flip: u8,
}

impl Int8Block {
    /// Writes the block as a panel of signed bytes: the sum of each column as `i32`, and then rows with a word for each column.
    ///
    /// # Safety
    /// The block must be readable and no wider than a panel. `to` must be aligned, with room for [`panel_bytes`].
    pub unsafe fn write_panel(self, isa: Isa, to: *mut u8) {
        let width = isa.nr();
        // SAFETY: the block is readable and no wider than a panel, and `to` is aligned and has room for one.
        dispatch!(isa, |_s| unsafe { self.interleave(width, to) });
    }

    /// # Safety
    /// As for [`Int8Block::write_panel`].
    #[inline(always)]
    unsafe fn interleave(self, width: usize, to: *mut u8) {
        const GROUP: usize = 4;
        let [depth, columns] = self.shape;
        let mut sums = [0i32; MAX_NR];
        for step in 0..depth.next_multiple_of(DEPTH_MULTIPLE) / GROUP {
            // SAFETY: `to` has room for the sums and for every step of a panel.
            let words = unsafe {
                std::slice::from_raw_parts_mut(to.add((4 + step * GROUP) * width).cast::<[u8; GROUP]>(), width)
            };
            if self.strides[0] == 1 && (step + 1) * GROUP <= depth {
                for (column, word) in words[..columns].iter_mut().enumerate() {
                    let from = self.start.wrapping_add(step * GROUP).wrapping_offset(column as isize * self.strides[1]);
                    // SAFETY: the block has these rows of this column, which are neighbors.
                    *word = unsafe { from.cast::<[u8; GROUP]>().read() };
                }
                words[columns..].fill([self.flip; GROUP]);
            } else {
                let mut rows = [[self.flip; MAX_NR]; GROUP];
                for (row, bytes) in (step * GROUP..depth).zip(&mut rows) {
                    // SAFETY: the block has this row and these columns.
                    unsafe { self.read_row(row, 0, &mut bytes[..columns]) };
                }
                for (column, word) in words.iter_mut().enumerate() {
                    *word = [rows[0][column], rows[1][column], rows[2][column], rows[3][column]];
                }
            }
            for (word, sum) in words.iter_mut().zip(&mut sums) {
                let bits = i32::from_ne_bytes(*word) ^ i32::from_ne_bytes([self.flip; GROUP]);
                *word = bits.to_ne_bytes();
                *sum = sum.wrapping_add((bits >> 24) + (bits << 8 >> 24) + (bits << 16 >> 24) + (bits << 24 >> 24));
            }
        }
        // SAFETY: a panel starts with an aligned sum for each of its columns.
        unsafe { to.cast::<i32>().copy_from_nonoverlapping(sums.as_ptr(), width) };
    }

    /// Copies part of a row as it is.
    ///
    /// # Safety
    /// The part must be readable.
    #[inline(always)]
    unsafe fn read_row(self, row: usize, first: usize, to: &mut [u8]) {
        let from = self.start.wrapping_offset(row as isize * self.strides[0] + first as isize * self.strides[1]);
        // SAFETY: this part of the row is readable.
        unsafe {
            if self.strides[1] == 1 {
                return to.as_mut_ptr().copy_from_nonoverlapping(from, to.len());
            }
            for (column, byte) in to.iter_mut().enumerate() {
                *byte = *from.offset(column as isize * self.strides[1]);
            }
        }
    }

    /// Writes the block as rows of words that are `stride` words apart.
    ///
    /// # Safety
    /// The block must be readable, and the rows aligned and writable for whole steps. What follows the last byte meets zeros
    /// in the panel.
    pub unsafe fn write_words(self, isa: Isa, packing: Packing, to: *mut u32, stride: usize) {
        #[inline(always)]
        unsafe fn rows<T>(block: Int8Block, to: *mut u32, stride: usize, pack: impl Fn(u32) -> T) {
            let ([rows, depth], flip) = (block.shape, u32::from_ne_bytes([block.flip; 4]));
            let whole = if block.strides[1] == 1 { depth / 4 } else { 0 };
            for row in 0..rows {
                // SAFETY: the block has this row, and `to` has room for its words.
                unsafe {
                    let (from, to) =
                        (block.start.offset(row as isize * block.strides[0]), to.add(row * stride).cast::<T>());
                    // Rows are often too short for the loop that the optimizer would make.
                    for word in (0..whole - whole % 8).step_by(8) {
                        let words = from.cast::<u32>().add(word).cast::<[u32; 8]>().read_unaligned();
                        for (at, bytes) in words.into_iter().enumerate() {
                            to.add(word + at).write(pack(bytes ^ flip));
                        }
                    }
                    for word in whole - whole % 8..whole {
                        to.add(word).write(pack(from.cast::<u32>().add(word).read_unaligned() ^ flip));
                    }
                    for word in whole..depth.div_ceil(4) {
                        let byte = |at: usize| *from.offset((4 * word + at).min(depth - 1) as isize * block.strides[1]);
                        to.add(word).write(pack(u32::from_ne_bytes([byte(0), byte(1), byte(2), byte(3)]) ^ flip));
                    }
                }
            }
        }
        // SAFETY: the block is readable, and the rows of words are aligned and writable.
        dispatch!(isa, |_s| unsafe {
            match packing {
                Packing::U16x2 => rows(self, to, stride, |word| [word & 0x00ff_00ff, word >> 8 & 0x00ff_00ff]),
                _ => rows(self, to, stride, |word| word),
            }
        });
    }

    /// Whether no signed value's magnitude is above `bound`, which is below 128.
    ///
    /// # Safety
    /// The block must be readable.
    unsafe fn is_within(mut self, bound: u8) -> bool {
        if self.strides[0] == 1 {
            self.shape.reverse();
            self.strides.reverse();
        }
        let mut bytes = [0; 512];
        (0..self.shape[0]).all(|row| {
            pieces(self.shape[1], bytes.len()).all(|(first, count)| {
                // SAFETY: this piece lies in the block, which is readable.
                unsafe { self.read_row(row, first, &mut bytes[..count]) };
                bytes[..count].iter().fold(0, |most, &byte| (byte ^ self.flip).wrapping_add(bound).max(most))
                    <= 2 * bound
            })
        })
    }

    /// The sum of each row's unsigned values, which wraps.
    ///
    /// # Safety
    /// The block must be readable.
    pub unsafe fn row_sums(self, sums: &mut [i32]) {
        let mut bytes = [0; 256];
        for (row, sum) in sums.iter_mut().enumerate() {
            *sum = 0;
            for (first, count) in pieces(self.shape[1], bytes.len()) {
                // SAFETY: this piece lies in the block, which is readable.
                unsafe { self.read_row(row, first, &mut bytes[..count]) };
                *sum = sum.wrapping_add(bytes[..count].iter().map(|&byte| i32::from(byte ^ self.flip)).sum());
            }
        }
    }
}

/// The bytes of one panel, which are whole cache lines.
pub(super) fn panel_bytes(isa: Isa, depth: usize) -> usize {
    (depth.div_ceil(DEPTH_MULTIPLE).saturating_add(1)).saturating_mul(DEPTH_MULTIPLE * isa.nr())
}

/// A batch of Bs of bytes, in panels that are padded with zeros to their whole width.
#[derive(Debug)]
pub struct PackedInt8 {
    pub(in crate::gemm) isa: Isa,
    /// A bound on their magnitudes.
    pub(super) magnitude: u8,
    /// K and N.
    pub(in crate::gemm) shape: [usize; 2],
    buffer: Buffer,
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    weight_sum: OnceLock<u64>,
}

impl PackedInt8 {
    /// Packs the view `[batch.., depth, columns]` of `bytes`, whose element zero is at `offset`.
    ///
    /// # Errors
    /// When the memory can't be allocated.
    ///
    /// # Panics
    /// If the view has fewer than two axes, or reaches outside its bytes.
    pub fn new(
        isa: Isa,
        bytes: &[u8],
        offset: usize,
        layout: &Layout,
        signed: bool,
        pool: &ThreadPool,
    ) -> Result<Self, OutOfMemory> {
        assert!(lies_within(layout, offset, bytes.len()), "a view of weights reaches outside their bytes");
        let last = layout.rank() - 1;
        let (depth, columns, width) = (layout.shape[last - 1], layout.shape[last], isa.nr());
        let (batch, panels) = (Axes::new(&layout.shape[..last - 1], &[(layout, 1)], |_| true), columns.div_ceil(width));
        let count = batch.count().saturating_mul(panels);
        let (strides, flip) = ([layout.strides[last - 1], layout.strides[last]], if signed { 0 } else { 0x80 });
        let block = |matrix: usize, column: usize, columns: usize| {
            let position = offset as isize + batch.offset(0, matrix) + column as isize * strides[1];
            Int8Block { start: bytes.as_ptr().wrapping_offset(position), shape: [depth, columns], strides, flip }
        };
        // SAFETY: the view's extent was checked above.
        let is_bounded = |matrix| unsafe { block(matrix, 0, columns).is_within(SEVEN_BITS) };
        let magnitude = if count > 0 && (0..batch.count()).all(is_bounded) { SEVEN_BITS } else { 128 };
        let buffer = Buffer::zeroed(count.saturating_mul(panel_bytes(isa, depth)))?;
        let packed = Self { isa, magnitude, shape: [depth, columns], buffer, weight_sum: OnceLock::new() };

        let task = |index: usize| {
            let column = index % panels * width;
            let block = block(index / panels, column, width.min(columns - column));
            // SAFETY: the view's extent was checked above, and only this task writes this panel.
            unsafe { block.write_panel(isa, packed.region(0, index).start.cast_mut()) };
        };
        if packed.bytes() < LARGE {
            (0..count).for_each(task)
        } else {
            pool.for_each(count, &task)
        }
        Ok(packed)
    }

    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// The most that the weights of one sign add up to in a column.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn weight_sum(&self) -> u64 {
        *self.weight_sum.get_or_init(|| {
            let (width, bytes) = (4 * self.isa.nr(), panel_bytes(self.isa, self.shape[0]));
            let mut most = 0;
            for index in 0..self.buffer.len() / bytes {
                // SAFETY: the buffer has this panel, which is never written again.
                let panel = unsafe { std::slice::from_raw_parts(self.region(0, index).start.cast::<i8>(), bytes) };
                let mut sums = [[0u32; 4 * MAX_NR]; 2];
                dispatch!(self.isa, |_s| for row in panel[width..].chunks_exact(width) {
                    let [positive, negative] = &mut sums;
                    for ((positive, negative), &weight) in positive.iter_mut().zip(negative).zip(row) {
                        *positive = positive.saturating_add(weight.max(0).unsigned_abs().into());
                        *negative = negative.saturating_add(weight.min(0).unsigned_abs().into());
                    }
                });
                let columns = sums.as_flattened().chunks_exact(4).map(|word| word.iter().copied().map(u64::from).sum());
                most = columns.fold(most, u64::max);
            }
            most
        })
    }

    /// A panel, as [`Int8Block::write_panel`] wrote it.
    pub(in crate::gemm) fn region(&self, batch: usize, index: usize) -> Region {
        let (panels, bytes) = (self.shape[1].div_ceil(self.isa.nr()), panel_bytes(self.isa, self.shape[0]));
        Region { start: self.buffer.as_ptr().wrapping_add((batch * panels + index) * bytes), bytes }
    }
}
