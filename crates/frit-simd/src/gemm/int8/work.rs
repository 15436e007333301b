//! The loops of one task of a GEMM of bytes.

use std::ops::Range;
use std::ptr;

#[cfg(target_arch = "x86_64")]
use super::outliers::{self, Outlier, Split};
use super::prepack::{Int8Block, MAX_NR};
use super::{A_ZERO, B_ZERO, Int8, SCALE, STAGED_BYTES};
use crate::axes::pieces;
#[cfg(target_arch = "x86_64")]
use crate::conv::Bands;
use crate::gemm::blocking::TAIL_VALUES;
use crate::gemm::work::{Sums, Work};
use crate::gemm::{Gemm, Panels};
use crate::microkernel::{Finish, MacroKernel, MicroKernel, Panel, Rescale, Rows, Storage};
use crate::plane::Plane;

/// A task's rows of A, and the micro-kernel that takes them as they are.
struct Words<'a> {
    kernel: &'a MicroKernel,
    rows: Rows,
    /// What has been taken off each byte.
    shift: u8,
    #[cfg(target_arch = "x86_64")]
    outliers: &'a [Outlier],
    /// Winograd's transform of the rows. It gives the sums, which the micro-kernel only finishes.
    #[cfg(target_arch = "x86_64")]
    bands: Option<Bands<'a>>,
}

impl<'a> Words<'a> {
    fn new(kernel: &'a MicroKernel, start: *const u8, stride: isize) -> Self {
        Self {
            kernel,
            rows: Rows::Strided { start: start.cast(), stride },
            shift: 0,
            #[cfg(target_arch = "x86_64")]
            outliers: &[],
            #[cfg(target_arch = "x86_64")]
            bands: None,
        }
    }
}

/// A task of a GEMM of bytes. Its unsafe methods need what those of [`Work`] do.
pub(in crate::gemm) struct Int8Work<'a> {
    work: &'a Work<'a>,
    int8: &'a Int8,
    /// Each of [`Int8::strides`]'s views at the task's batch and first row.
    parameters: [*const u8; 3],
    /// The task's rows of A, where they lie or as im2col has copied them.
    bytes: Int8Block,
    has_row_sums: bool,
    /// Whether the partial sums are zero, but for rows with outliers.
    has_zeros: bool,
}

impl<'a> Int8Work<'a> {
    pub fn new(work: &'a Work<'a>, int8: &'a Int8) -> Self {
        let Work { gemm, cell, task, .. } = work;
        let [_, _, _, a_zero, b_zero, scale] = gemm.batch.offsets(cell.batch);
        let offsets = [a_zero + cell.rows.start as isize * int8.strides[A_ZERO], b_zero, scale];
        let parameters =
            std::array::from_fn(|at| task.operands[int8.first_operand + at].wrapping_offset(offsets[at]).cast_const());
        let start = if gemm.copies_a { work.a_copy.cast_const().cast() } else { work.a };
        let bytes =
            Int8Block { start, shape: [cell.rows.len(), gemm.sizes.k], strides: gemm.a_strides, flip: int8.flips[0] };
        Self { work, int8, parameters, bytes, has_row_sums: false, has_zeros: false }
    }

    /// # Safety
    /// See [`Work`].
    pub unsafe fn run(mut self) {
        let (work, Gemm { kernel, sizes, stages_sums, epilogue, c_strides, .. }) = (self.work, self.work.gemm);
        let (nr, panels, codes) = (kernel.nr, &work.cell.panels, epilogue.codes());
        let size = if codes.is_some() { 1 } else { size_of::<f32>() };
        let width = if *stages_sums { STAGED_BYTES / size } else { TAIL_VALUES.div_ceil(work.cell.rows.len()) };
        let head = Finish::of_head(epilogue, work.epilogue_operands);
        // SAFETY: the panels are those of the task's cell, and the scratch memory has rows of that width.
        unsafe {
            let a = self.words();
            for (first, count) in pieces(panels.len(), width.div_ceil(nr)) {
                let columns = (panels.start + first) * nr..sizes.n.min((panels.start + first + count) * nr);
                let sums: Sums = match stages_sums {
                    true => (work.staging, columns.len() as isize),
                    false => (work.target(columns.start).start.cast(), c_strides[0]),
                };
                for at in 0..count {
                    let (index, out) = (panels.start + first + at, sums.0.wrapping_byte_add(at * nr * size));
                    self.multiply(&a, index, (out, sums.1), head.at(work.first_row(), index * nr));
                }
                let (block, target) = (work.block(sums, &columns), work.target(columns.start));
                match codes {
                    Some(_) => epilogue.apply_after_codes(work.epilogue_operands, block, target),
                    None => epilogue.apply_tail_into(work.epilogue_operands, block, target),
                }
            }
        }
    }

    /// The task's rows of A, for the fastest micro-kernel that is exact on them.
    ///
    /// # Safety
    /// See [`Work`].
    unsafe fn words(&self) -> Words<'a> {
        let (Work { gemm, cell, task, a_words, .. }, bytes) = (self.work, self.bytes);
        let Gemm { isa, kernel, packs_a, .. } = **gemm;
        // SAFETY: the view's offsets count rows, the zero point is an `i32`, and the scratch memory has room for the rows, for
        // their words and for the outliers. Winograd's method and the micro-kernels for small bytes are only chosen with AVX2,
        // and for rows of whole words.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if let Some(winograd) = &self.int8.winograd {
                let (codes, tiles) = ([self.a_zero(0) as u8, bytes.flip], gemm.grid.cell(task.index).rows);
                let bands = Some(winograd.transform((task.operands[0], cell.batch), codes, tiles, a_words.cast()));
                return Words { shift: codes[0], bands, ..Words::new(kernel, ptr::null(), 0) };
            }
            if let Some(im2col) = &self.int8.im2col {
                let ([offset], padding) = (gemm.batch.offsets(cell.batch), self.a_zero(0) as u8 ^ bytes.flip);
                let to = Plane { start: bytes.start.cast_mut(), row: bytes.strides[0], column: 1 };
                im2col.write(isa, task.operands[0], offset as usize + cell.rows.start, cell.rows.len(), padding, to);
            }
            if !packs_a {
                return Words::new(kernel, bytes.start, bytes.strides[0] / 4);
            }
            #[cfg(target_arch = "x86_64")]
            for &kernel in &self.int8.faster {
                let (split, list) =
                    (Split::new(kernel, self.a_zero(0), self.int8.magnitude), self.work.outliers.cast());
                if let Some((stride, count)) = split.write(bytes, (a_words.cast(), gemm.a_copy_stride(4)), list) {
                    let (shift, outliers) = (split.shift, std::slice::from_raw_parts(list, count));
                    return Words { shift, outliers, ..Words::new(kernel, a_words.cast(), stride as isize) };
                }
            }
            let stride = gemm.a_copy_stride(kernel.packing.numbers());
            // A copy has room for whole vectors, and whatever lies there meets zeros in the panel or is never read.
            let depth = if gemm.copies_a { gemm.sizes.k.next_multiple_of(32) } else { gemm.sizes.k };
            Int8Block { shape: [cell.rows.len(), depth], ..bytes }.write_words(
                isa,
                kernel.packing,
                a_words.cast(),
                stride,
            );
            Words::new(kernel, a_words.cast(), stride as isize)
        }
    }

    /// Computes the task's rows of panel `index`.
    ///
    /// # Safety
    /// See [`Work`]. The panel must be the task's, and `out` have room for its results.
    unsafe fn multiply(&mut self, a: &Words<'_>, index: usize, out: Sums, finish: Finish) {
        let (work, int8, kernel) = (self.work, self.int8, a.kernel);
        let (&Gemm { isa, sizes, ref epilogue, .. }, rows) = (work.gemm, work.cell.rows.len());
        let (nr, columns) = (kernel.nr, index * kernel.nr..sizes.n.min((index + 1) * kernel.nr));
        // SAFETY: the columns lie in B, its zero point and the scale. A panel starts with its columns' sums, and the scratch
        // memory has partial sums for the task's rows of one.
        unsafe {
            let start = match work.gemm.panels {
                Panels::Operand(strides) => {
                    let (start, copy) = (work.b.wrapping_offset(columns.start as isize * strides[1]), work.panel_copy);
                    let block = Int8Block { start, shape: [sizes.k, columns.len()], strides, flip: int8.flips[1] };
                    block.write_panel(isa, copy.cast());
                    copy.cast_const().cast()
                }
                Panels::PackedInt8(ref matrix) => matrix.region(work.matrix, index).start,
                _ => unreachable!("the constructors keep floats and bytes apart"),
            };
            let (column_sums, step) =
                (std::slice::from_raw_parts(start.cast::<i32>(), nr), (kernel.k_group * nr) as isize);
            let panel = Panel { start: start.add(4 * nr), step, columns: columns.len(), storage: Storage::F32 };
            let (mut b_zeros, mut scales, mut offsets) = ([0i32; MAX_NR], [0.0; MAX_NR], [0; MAX_NR]);
            read_columns(self.parameters[B_ZERO], int8.strides[B_ZERO], &columns, &mut b_zeros);
            b_zeros[..columns.len()].iter_mut().for_each(|zero| *zero = zero.wrapping_sub(int8.flips[1].into()));
            if int8.has_scale {
                read_columns(self.parameters[SCALE], int8.strides[SCALE], &columns, &mut scales);
            }

            // Symmetric weights and one zero point for all rows are the rule, and need only an offset for each column.
            let is_general = int8.strides[A_ZERO] != 0 || b_zeros[..nr].iter().fold(0, |any, zero| any | zero) != 0;
            let factor = i32::from(a.shift).wrapping_sub(if is_general { 0 } else { self.a_zero(0) });
            offsets.iter_mut().zip(column_sums).for_each(|(offset, sum)| *offset = sum.wrapping_mul(factor));
            let mut partial_sums = ptr::null();
            let (k, ahead) = (sizes.k.div_ceil(kernel.k_group), work.ahead(index, &(0..sizes.k)));
            if is_general {
                self.write_corrections(column_sums, &b_zeros);
                (partial_sums, self.has_zeros) = (work.partial_sums, false);
            }
            #[cfg(target_arch = "x86_64")]
            if !a.outliers.is_empty() {
                // Each panel has its outliers in the same rows, so the others stay zero.
                if !is_general && !std::mem::replace(&mut self.has_zeros, true) {
                    work.partial_sums.write_bytes(0, rows * nr);
                }
                outliers::add_products(a.outliers, panel, nr, work.partial_sums.cast(), !is_general);
                partial_sums = work.partial_sums;
            }
            #[cfg(target_arch = "x86_64")]
            let (k, ahead) = match &a.bands {
                Some(bands) => {
                    bands.multiply(panel.start, ahead, work.partial_sums.cast());
                    partial_sums = work.partial_sums;
                    (0, crate::microkernel::Region::NONE)
                }
                None => (k, ahead),
            };

            let scales = if int8.has_scale { scales.as_ptr() } else { ptr::null() };
            let call = MacroKernel {
                a_step: (kernel.k_group / kernel.packing.numbers()) as isize,
                partial_sums,
                rescale: Rescale { offsets: offsets.as_ptr(), scales, codes: epilogue.codes() },
                finish,
                ahead,
                ..MacroKernel::new(rows, k, a.rows, panel, out.0, out.1)
            };
            kernel.run(isa, &call);
        }
    }

    /// Writes what the zero points add to each result of one panel, as partial sums.
    ///
    /// # Safety
    /// See [`Work`].
    unsafe fn write_corrections(&mut self, column_sums: &[i32], b_zeros: &[i32]) {
        let Work { gemm, cell, row_sums, partial_sums, .. } = self.work;
        // SAFETY: the scratch memory has a sum and a row of a panel for each of the task's rows, which A and its zero point have.
        unsafe {
            let row_sums = std::slice::from_raw_parts_mut(*row_sums, cell.rows.len());
            if !std::mem::replace(&mut self.has_row_sums, true) {
                self.bytes.row_sums(row_sums);
            }
            crate::dispatch!(gemm.isa, |_s| for (row, row_sum) in row_sums.iter().enumerate() {
                let zero = self.a_zero(row);
                let centered = row_sum.wrapping_sub(zero.wrapping_mul(gemm.sizes.k as i32));
                let out = partial_sums.cast::<i32>().add(row * column_sums.len());
                let out = std::slice::from_raw_parts_mut(out, column_sums.len());
                for ((out, sum), b_zero) in out.iter_mut().zip(column_sums).zip(b_zeros) {
                    *out = zero.wrapping_mul(*sum).wrapping_add(b_zero.wrapping_mul(centered)).wrapping_neg();
                }
            });
        }
    }

    /// The zero point of one of the task's rows, once A is unsigned.
    ///
    /// # Safety
    /// See [`Work`]. The task must have that row.
    #[inline(always)]
    unsafe fn a_zero(&self, row: usize) -> i32 {
        let at = self.parameters[A_ZERO].wrapping_offset(row as isize * self.int8.strides[A_ZERO]);
        // SAFETY: the row exists, and holds an `i32`.
        unsafe { at.cast::<i32>().read_unaligned() }.wrapping_add(self.int8.flips[0].into())
    }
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
