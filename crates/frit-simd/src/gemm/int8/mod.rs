//! What the GEMM driver adds for bytes with zero points, which are summed exactly in `i32`.
//!
//! The micro-kernel multiplies the bytes as they are, and the zero points come in afterwards, as in gemmlowp:
//! `Σ (a - p)(b - q) = Σ ab - p Σ b - q Σ (a - p)`. All of it wraps, as the plain sum would.

#[cfg(target_arch = "x86_64")]
mod outliers;
mod prepack;
#[cfg(test)]
mod tests;
mod work;

use super::blocking::{self, Cell, Grid, Overheads, Sizes};
use super::{Gemm, Panels};
use crate::Layout;
use crate::conv::Im2col;
#[cfg(target_arch = "x86_64")]
use crate::conv::Int8Winograd;
use crate::microkernel::{MicroKernel, Packing};
pub use prepack::PackedInt8;
pub(super) use work::Int8Work;

/// The bytes of each row of results that wait in scratch memory for the epilogue, where they do.
const STAGED_BYTES: usize = 4 * prepack::MAX_NR;

// The positions of the views in `Int8::strides`.
const A_ZERO: usize = 0;
const B_ZERO: usize = 1;
const SCALE: usize = 2;

/// The rest of a GEMM of bytes. The views have C's shape and any strides.
#[derive(Clone, Debug)]
pub struct Int8Spec<'a> {
    /// What multiplies the bytes, unless they are small enough for a [faster](MicroKernel::for_small_bytes) one.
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
    /// Whether B's zero point is sure to be the middle of its type's range.
    pub is_symmetric: bool,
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
    /// What makes A unsigned and B signed: 0x80 or zero, to flip the top bit or not.
    flips: [u8; 2],
    /// The micro-kernels to try first on each block of A.
    faster: Vec<&'static MicroKernel>,
    /// A bound on the magnitudes in B.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    magnitude: u8,
    im2col: Option<Im2col>,
    /// What sums a convolution instead. The grid's rows are then its tiles.
    #[cfg(target_arch = "x86_64")]
    winograd: Option<Int8Winograd>,
}

impl Int8 {
    pub fn new(spec: &Int8Spec<'_>, panels: &Panels, a_zero_stride: isize) -> Self {
        let column_stride = |view: &Layout| view.strides[view.rank() - 1] * size_of::<i32>() as isize;
        Self {
            first_operand: if matches!(panels, Panels::Operand(_)) { 2 } else { 1 },
            has_scale: spec.scale.is_some(),
            strides: [a_zero_stride, column_stride(spec.b_zero), spec.scale.map_or(0, column_stride)],
            flips: [spec.signed[0], !spec.signed[1]].map(|flips| if flips { 0x80 } else { 0 }),
            faster: Vec::new(),
            magnitude: if let Panels::PackedInt8(matrix) = panels { matrix.magnitude } else { 128 },
            im2col: spec.im2col.clone(),
            #[cfg(target_arch = "x86_64")]
            winograd: match (panels, &spec.im2col) {
                (Panels::PackedInt8(matrix), Some(windows))
                    if spec.is_symmetric && spec.kernel.packing == Packing::U16x2 =>
                {
                    let has_avx2 = matches!(matrix.isa, crate::Isa::Avx2(_));
                    Int8Winograd::new(windows)
                        .filter(|_| has_avx2 && matrix.weight_sum() <= Int8Winograd::MAX_WEIGHT_SUM)
                }
                _ => None,
            },
        }
    }

    /// The method, given the GEMM's own micro-kernel.
    pub fn describe(&self, kernel: &MicroKernel) -> String {
        #[cfg(target_arch = "x86_64")]
        if self.winograd.is_some() {
            return format!("{kernel} Winograd F(4x4, 3x3)");
        }
        format!(
            "{} {}",
            self.faster.first().copied().unwrap_or(kernel),
            if self.im2col.is_some() { "im2col GEMM" } else { "GEMM" }
        )
    }

    /// The part of C that a cell of the grid is.
    pub fn results(&self, cell: Cell) -> Cell {
        #[cfg(target_arch = "x86_64")]
        if let Some(winograd) = &self.winograd {
            return Cell { rows: winograd.pixels(&cell.rows), ..cell };
        }
        cell
    }

    /// How many operands the zero points and the scale are.
    pub fn operands(&self) -> usize {
        2 + usize::from(self.has_scale)
    }
}

impl Gemm {
    /// Bytes take a quarter of the cache that floats do, so K is one block.
    pub(super) fn block_int8(&mut self, threads: usize) {
        let Self { isa, kernel, sizes, .. } = *self;
        if self.epilogue.codes().is_some() {
            self.stages_sums = self.c_strides[1] != 1 || !self.epilogue.ends_with_codes();
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(winograd) = self.int8.as_ref().and_then(|int8| int8.winograd.as_ref()) {
            // A tile takes four times the taps of a pixel, two to a word. The overheads are the filters' and the inputs' transforms.
            let (tiles, overheads) =
                (Sizes { m: winograd.tiles(), k: 2 * sizes.k, ..sizes }, Overheads { rows: 4, columns: 10 });
            self.grid = Grid::new(isa, winograd.band, tiles, winograd.task_tiles(), overheads, threads);
            return;
        }
        self.copies_a = self.int8.as_ref().is_some_and(|int8| int8.im2col.is_some());
        if self.copies_a {
            self.a_strides = [4 * self.a_copy_stride(4) as isize, 1];
        }
        let has_whole_words =
            self.a_strides[1] == 1 && (sizes.k % 4 == 0 || self.copies_a) && self.a_strides[0] % 4 == 0;
        let int8 = self.int8.as_mut().expect("a GEMM of bytes");
        int8.faster.extend(kernel.for_small_bytes(isa).filter(|_| has_whole_words));
        let splits_a = !int8.faster.is_empty();
        self.packs_a = !(kernel.packing == Packing::U8x4 && int8.flips[0] == 0 && has_whole_words);
        self.packs_b = matches!(self.panels, Panels::Operand(_));
        // Tuned on two threads, which gain from fewer tasks than the instructions alone would suggest.
        let overheads = Overheads {
            rows: if self.packs_b { 24 } else { 10 },
            columns: isa.lanes() / 2
                * (1 + 2 * [self.packs_a, self.copies_a, splits_a].map(usize::from).iter().sum::<usize>()),
        };
        let words = sizes.k.div_ceil(4);
        let mc = blocking::mc(kernel.mr, 4 * words * (1 + usize::from(self.packs_a)));
        self.grid = Grid::new(isa, kernel.mr, Sizes { k: words, ..sizes }, mc, overheads, threads);
    }

    /// See [`Gemm::scratch_parts`].
    pub(super) fn int8_scratch_parts(&self) -> [usize; 7] {
        let (rows, kernel) = (self.grid.block_rows, self.kernel);
        #[cfg(target_arch = "x86_64")]
        if let Some(winograd) = self.int8.as_ref().and_then(|int8| int8.winograd.as_ref()) {
            let pixels = Int8Winograd::most_pixels(rows);
            let staged = usize::from(self.stages_sums) * pixels * STAGED_BYTES / 4;
            return [0, 0, winograd.scratch_words(rows), staged, pixels * kernel.nr, 0, 0];
        }
        #[cfg(target_arch = "x86_64")]
        let outliers = outliers::Split::list_words(rows * self.sizes.k.div_ceil(4));
        #[cfg(not(target_arch = "x86_64"))]
        let outliers = 0;
        [
            usize::from(self.packs_b) * prepack::panel_bytes(self.isa, self.sizes.k) / 4,
            usize::from(self.copies_a) * rows * self.a_copy_stride(4),
            usize::from(self.packs_a) * rows * self.a_copy_stride(kernel.packing.numbers()),
            usize::from(self.stages_sums) * rows * STAGED_BYTES / 4,
            rows * kernel.nr,
            rows,
            usize::from(self.packs_a) * outliers,
        ]
    }
}
