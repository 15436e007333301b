//! What the GEMM driver adds for bytes with zero points, which are summed exactly in `i32`.
//!
//! The micro-kernel multiplies the bytes as they are, and the zero points come in afterwards, as in gemmlowp:
//! `Σ (a - p)(b - q) = Σ ab - p Σ b - q Σ (a - p)`. All of it wraps, as the plain sum would.

mod prepack;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::blocking::{self, Grid, Overheads, Sizes};
use super::work::{Sums, Work};
use super::{Gemm, Panels};
use crate::Layout;
use crate::conv::Im2col;
use crate::microkernel::{Finish, MacroKernel, MicroKernel, Packing, Panel, Rescale, Rows, Storage};
use crate::plane::Plane;
use prepack::Int8Block;
pub use prepack::PackedInt8;
pub(super) use prepack::{MAX_NR, panel_bytes};

// The positions of the views in `Int8::strides`.
const A_ZERO: usize = 0;
const B_ZERO: usize = 1;
const SCALE: usize = 2;

/// The rest of a GEMM of bytes. The views have C's shape and any strides.
#[derive(Clone, Debug)]
pub struct Int8Spec<'a> {
    /// What multiplies a B that is an operand.
    pub kernel: &'static MicroKernel,
    /// Whether A, and B, is `i8` or else `u8`.
    pub signed: [bool; 2],
    /// `i32`, the same in every column.
    pub a_zero: &'a Layout,
    /// `i32`, the same in every row.
    pub b_zero: &'a Layout,
    /// `f32`, the same in every row. With it, the epilogue starts from each sum as an `f32` times its scale. Without, it
    /// starts from the `i32`.
    pub scale: Option<&'a Layout>,
    /// What makes A's rows of an image, in a convolution. A is then its [view](Im2col::view), and has one zero point.
    pub im2col: Option<Im2col>,
}

impl<'a> Int8Spec<'a> {
    pub(super) fn views(&self, c: &Layout) -> [&'a Layout; 3] {
        let views = [self.a_zero, self.b_zero, self.scale.unwrap_or(self.b_zero)];
        assert!(views.iter().all(|view| view.shape == c.shape));
        views
    }
}

#[derive(Debug)]
pub(super) struct Int8 {
    /// The position of A's zero point among the operands. The others follow it.
    first_operand: usize,
    has_scale: bool,
    /// The bytes between the rows of A's zero point, and between the columns of B's and of the scale.
    strides: [isize; 3],
    /// What makes A unsigned and B signed: see [`Int8Block::flip`].
    flips: [u8; 2],
    pub im2col: Option<Im2col>,
}

impl Int8 {
    pub fn new(spec: &Int8Spec<'_>, panels: &Panels, a_zero_stride: isize) -> Self {
        let column_stride = |view: &Layout| view.strides[view.rank() - 1] * size_of::<i32>() as isize;
        Self {
            first_operand: if matches!(panels, Panels::Operand(_)) { 2 } else { 1 },
            has_scale: spec.scale.is_some(),
            strides: [a_zero_stride, column_stride(spec.b_zero), spec.scale.map_or(0, column_stride)],
            flips: [spec.signed[0], !spec.signed[1]].map(|flips| if flips { 0x80 } else { 0 }),
            im2col: spec.im2col.clone(),
        }
    }

    /// How many operands the zero points and the scale are.
    pub fn operands(&self) -> usize {
        2 + usize::from(self.has_scale)
    }
}

impl Gemm {
    /// Bytes take a quarter of the cache that floats do, so K is one block.
    pub(super) fn block_int8(&mut self, threads: usize) {
        self.copies_a = self.int8.as_ref().is_some_and(|int8| int8.im2col.is_some());
        if self.copies_a {
            self.a_strides = [4 * self.a_copy_stride(4) as isize, 1];
        }
        let Self { isa, kernel, sizes, a_strides, .. } = *self;
        let is_unsigned = self.int8.as_ref().is_some_and(|int8| int8.flips[0] == 0);
        let has_whole_words = a_strides[1] == 1 && (sizes.k % 4 == 0 || self.copies_a) && a_strides[0] % 4 == 0;
        self.packs_a = !(kernel.packing == Packing::U8x4 && is_unsigned && has_whole_words);
        self.packs_b = matches!(self.panels, Panels::Operand(_));
        let overheads = Overheads {
            rows: if self.packs_b { 24 } else { 4 },
            columns: isa.lanes() / 4 * (1 + usize::from(self.packs_a) + 2 * usize::from(self.copies_a)),
        };
        let steps = sizes.k.div_ceil(kernel.k_group);
        let mc = blocking::mc(kernel.mr, 4 * steps);
        self.grid = Grid::new(isa, kernel.mr, Sizes { k: steps, ..sizes }, mc, overheads, threads);
    }
}

impl Work<'_> {
    /// Each of [`Int8::strides`]'s views at the task's batch and first row.
    fn parameters(&self, int8: &Int8) -> [*const u8; 3] {
        let [_, _, _, a_zero, b_zero, scale] = self.gemm.batch.offsets(self.cell.batch);
        let offsets = [a_zero + self.cell.rows.start as isize * int8.strides[A_ZERO], b_zero, scale];
        std::array::from_fn(|view| {
            self.task.operands[int8.first_operand + view].wrapping_offset(offsets[view]).cast_const()
        })
    }

    fn bytes_of_a(&self, int8: &Int8) -> Int8Block {
        let shape = [self.cell.rows.len(), self.gemm.sizes.k];
        let start = if self.gemm.copies_a { self.a_copy.cast_const().cast() } else { self.a };
        Int8Block { start, shape, strides: self.gemm.a_strides, flip: int8.flips[0] }
    }

    /// The task's rows of A, as the micro-kernel takes them.
    ///
    /// # Safety
    /// See [`Work`].
    pub(super) unsafe fn int8_words(&self, int8: &Int8) -> Rows {
        let Gemm { isa, kernel, packs_a, a_strides, .. } = *self.gemm;
        if let Some(im2col) = &int8.im2col {
            let ([offset], rows) = (self.gemm.batch.offsets(self.cell.batch), &self.cell.rows);
            let to = Plane { start: self.a_copy.cast(), row: a_strides[0], column: 1 };
            // SAFETY: the view's offsets count rows, the zero point is an `i32`, and the scratch memory has room for the rows.
            unsafe {
                let padding = self.parameters(int8)[A_ZERO].cast::<i32>().read_unaligned() as u8;
                im2col.write(isa, self.task.operands[0], offset as usize + rows.start, rows.len(), padding, to);
            }
        }
        if !packs_a {
            return Rows::Strided { start: self.bytes_of_a(int8).start.cast(), stride: a_strides[0] / 4 };
        }
        let stride = self.gemm.a_copy_stride(kernel.k_group);
        // SAFETY: the block lies in A, and the scratch memory has room for its words.
        unsafe { self.bytes_of_a(int8).write_words(isa, kernel, self.a_words.cast(), stride) };
        Rows::Strided { start: self.a_words.cast(), stride: stride as isize }
    }

    /// Computes the task's rows of panel `index`.
    ///
    /// # Safety
    /// See [`Work`]. The panel must be the task's, and `sums` have room for a whole one.
    pub(super) unsafe fn multiply_int8(&self, int8: &Int8, a: Rows, index: usize, sums: Sums, finish: Finish) {
        let Gemm { isa, kernel, sizes, .. } = *self.gemm;
        let (nr, columns) = (kernel.nr, index * kernel.nr..sizes.n.min((index + 1) * kernel.nr));
        let parameters = self.parameters(int8);
        // SAFETY: the columns lie in B, its zero point and the scale. A panel starts with its columns' sums.
        unsafe {
            let panel = match self.gemm.panels {
                Panels::Operand(strides) => {
                    let (start, copy) = (self.b.wrapping_offset(columns.start as isize * strides[1]), self.panel_copy);
                    let block = Int8Block { start, shape: [sizes.k, columns.len()], strides, flip: int8.flips[1] };
                    block.write_panel(isa, kernel, copy.cast());
                    copy.cast_const().cast()
                }
                Panels::PackedInt8(ref matrix) => matrix.region(self.matrix, index).start,
                _ => unreachable!("the constructors keep floats and bytes apart"),
            };
            let column_sums = std::slice::from_raw_parts(panel.cast::<i32>(), nr);
            let (mut b_zeros, mut scales) = ([0i32; MAX_NR], [0.0; MAX_NR]);
            read_columns(parameters[B_ZERO], int8.strides[B_ZERO], &columns, &mut b_zeros);
            b_zeros[..columns.len()].iter_mut().for_each(|zero| *zero = zero.wrapping_sub(int8.flips[1].into()));
            if int8.has_scale {
                read_columns(parameters[SCALE], int8.strides[SCALE], &columns, &mut scales);
            }

            // Symmetric weights and one zero point for all rows are the rule, and need only an offset for each column.
            let mut offsets = [0; MAX_NR];
            let is_general = int8.strides[A_ZERO] != 0 || b_zeros.iter().fold(0, |any, zero| any | zero) != 0;
            if is_general {
                self.write_corrections(int8, parameters[A_ZERO], [column_sums, &b_zeros], sums);
            } else {
                let factor = a_zero(int8, parameters[A_ZERO], 0).wrapping_neg();
                offsets.iter_mut().zip(column_sums).for_each(|(offset, sum)| *offset = sum.wrapping_mul(factor));
            }

            let step = (kernel.k_group * nr) as isize;
            let panel = Panel { start: panel.add(4 * nr), step, columns: nr, storage: Storage::F32 };
            let plain =
                MacroKernel::new(self.cell.rows.len(), sizes.k.div_ceil(kernel.k_group), a, panel, sums.0, sums.1);
            let scales = if int8.has_scale { scales.as_ptr() } else { std::ptr::null() };
            let (rescale, ahead) = (Rescale { offsets: offsets.as_ptr(), scales }, self.ahead(index, &(0..sizes.k)));
            kernel.run(isa, &MacroKernel { accumulate: is_general, rescale, finish, ahead, ..plain });
        }
    }

    /// Writes what the zero points add to each result of one panel.
    ///
    /// # Safety
    /// See [`Work`]. `zeros` must be A's zero point, and `sums` have room for a whole panel.
    unsafe fn write_corrections(&self, int8: &Int8, zeros: *const u8, [column_sums, b_zeros]: [&[i32]; 2], sums: Sums) {
        // SAFETY: the scratch memory has a sum for each of the task's rows, and A and its zero point have those rows.
        unsafe {
            let row_sums = std::slice::from_raw_parts_mut(self.row_sums, self.cell.rows.len());
            if !self.has_row_sums.replace(true) {
                self.bytes_of_a(int8).row_sums(row_sums);
            }
            crate::dispatch!(self.gemm.isa, |_s| for (row, row_sum) in row_sums.iter().enumerate() {
                let zero = a_zero(int8, zeros, row);
                let centered = row_sum.wrapping_sub(zero.wrapping_mul(self.gemm.sizes.k as i32));
                let out = sums.0.cast::<i32>().offset(row as isize * sums.1);
                let out = std::slice::from_raw_parts_mut(out, column_sums.len());
                for ((out, sum), b_zero) in out.iter_mut().zip(column_sums).zip(b_zeros) {
                    *out = zero.wrapping_mul(*sum).wrapping_add(b_zero.wrapping_mul(centered)).wrapping_neg();
                }
            });
        }
    }
}

/// The zero point of a row of A, once that is unsigned.
///
/// # Safety
/// `zeros` must have that row.
#[inline(always)]
unsafe fn a_zero(int8: &Int8, zeros: *const u8, row: usize) -> i32 {
    // SAFETY: the row exists, and holds an `i32`.
    let zero = unsafe { zeros.offset(row as isize * int8.strides[A_ZERO]).cast::<i32>().read_unaligned() };
    zero.wrapping_add(int8.flips[0].into())
}

/// # Safety
/// Those columns must be readable as `T`, `stride` bytes apart.
unsafe fn read_columns<T>(start: *const u8, stride: isize, columns: &Range<usize>, to: &mut [T; MAX_NR]) {
    let at = |column: usize| start.wrapping_offset(column as isize * stride);
    // SAFETY: only those columns are read, and indexing `to` has proved that they fit.
    unsafe {
        if stride == size_of::<T>() as isize {
            let bytes = size_of_val(&to[..columns.len()]);
            return to.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(at(columns.start), bytes);
        }
        to.iter_mut().zip(columns.clone()).for_each(|(to, column)| *to = at(column).cast::<T>().read_unaligned());
    }
}
