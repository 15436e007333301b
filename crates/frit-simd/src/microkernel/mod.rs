//! The GEMM micro-kernels: the inner loops of matmuls and convolutions.
//!
//! The terms are those of BLIS (Van Zee and van de Geijn, 2015). A *micro-kernel* sums an MR × NR block of C in registers.
//! The *macro-kernel* takes it down any number of A's rows, against one [`Panel`] of B. It sums a batch of such products,
//! which makes it a batch-reduce GEMM (Georganas et al., 2019), so that a convolution's taps are one call.
//!
//! A is read where it lies, one word at a time, so it may have any strides. Each result is one chain of multiply-adds in the
//! order of K, so its bits depend neither on the blocking nor on how the panel is stored. AMX has an order of its own, which
//! depends on K alone.

/// `Step::token` and `Step::enter` for a step that wraps its token, and needs further features of the processor.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! with_features {
    ($token:ty, $features:literal) => {
        #[inline(always)]
        fn token(self) -> $token {
            self.0
        }

        #[inline(always)]
        fn enter(self, body: impl FnOnce()) {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn call(body: impl FnOnce()) {
                body();
            }
            // SAFETY: the step is only made where the machine has these features.
            unsafe { call(body) }
        }
    };
}

#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
mod amx;
mod bf16;
pub(crate) mod blocks;
mod fma;
mod int8;
mod registers;
mod scattered;
pub(crate) mod step;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod wide;

use std::ops::Range;
use std::ptr;

pub(crate) use bf16::Bf16Dot;
pub(crate) use scattered::Scattered;
pub use table::{MicroKernel, Operands, Packing};

use crate::{Isa, Rounding, Simd, with_token};

/// The vectors of columns that [`multiply_row`] sums at once: enough to hide the latency of a multiply-add.
const ROW_VECTORS: usize = 8;

/// The vectors in one row of a whole tile, which leave registers for one row of the panel and one broadcast.
pub(crate) const fn tile_vectors<S: Simd>() -> usize {
    if S::REGISTERS >= 32 { 4 } else { 2 }
}

const fn nr<S: Simd>() -> usize {
    tile_vectors::<S>() * S::LANES
}

/// Whether tiles widen 16-bit panels. Without an instruction for it, that costs more than it saves.
const fn widens<S: Simd>() -> bool {
    S::LANES >= 8 || S::REGISTERS >= 32
}

impl Isa {
    /// The rows of the micro-kernel for `f32`. Blocks of rows are best a multiple of this.
    pub fn mr(self) -> usize {
        registers::MR
    }

    /// The columns of its micro-kernels, and so of a whole [`Panel`].
    pub fn nr(self) -> usize {
        fn columns<S: Simd>(_: S) -> usize {
            nr::<S>()
        }
        with_token!(self, |s| columns(s))
    }

    /// The number of neighboring panels that [`multiply_row`] takes.
    pub fn row_panels(self) -> usize {
        ROW_VECTORS * self.lanes() / self.nr()
    }

    /// Whether a tile loses next to nothing by widening a panel each time that it reads it. AMD's cores convert in units
    /// that don't multiply.
    pub(crate) fn widens_for_free(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) | Self::Avx2(_) => bf16::is_amd(),
            _ => false,
        }
    }

    /// Whether a [`Panel`] may be stored in 16 bits.
    pub fn widens_panels(self) -> bool {
        fn ask<S: Simd>(_: S) -> bool {
            widens::<S>()
        }
        with_token!(self, |s| ask(s))
    }
}

/// How the numbers of a matrix are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// IEEE single precision.
    F32,
    /// The upper half of an `f32`.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Storage {
    /// The bytes of one number.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// The type's usual name.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
        }
    }
}

/// A panel of B: a few neighboring columns, with each row's values next to each other.
///
/// Rows are read in whole vectors, so the last vector must be readable beyond `columns`.
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    /// The first row.
    pub start: *const u8,
    /// The bytes from one row to the next.
    pub step: isize,
    /// From one to [`Isa::nr`].
    pub columns: usize,
    /// For the `f32` micro-kernel, only a whole panel may have 16 bits, and only if [`Isa::widens_panels`].
    pub storage: Storage,
}

impl Panel {
    /// A panel of `f32` whose rows are `stride` elements apart.
    pub fn of_f32(start: *const f32, stride: isize, columns: usize) -> Self {
        Self { start: start.cast(), step: stride * size_of::<f32>() as isize, columns, storage: Storage::F32 }
    }

    /// The same columns without their first `rows` rows.
    #[must_use]
    pub fn skip(self, rows: usize) -> Self {
        Self { start: self.start.wrapping_offset(rows as isize * self.step), ..self }
    }

    /// The memory of the first `rows` rows of a packed panel.
    pub fn region(self, rows: usize) -> Region {
        Region { start: self.start, bytes: rows * self.step.unsigned_abs() }
    }
}

/// Thirty-two bits of a row of A, which hold what the micro-kernel's [`Packing`] says.
#[repr(transparent)]
pub struct Word(u32);

/// Where the rows of A start.
#[derive(Clone, Copy, Debug)]
pub enum Rows {
    /// Evenly spaced.
    Strided {
        /// The first row.
        start: *const Word,
        /// The words from one row to the next.
        stride: isize,
    },
    /// Anywhere: row `r` of batch entry `e` starts at `table[e * entry_stride + r]`.
    Indirect {
        /// The table of pointers.
        table: *const *const Word,
        /// The pointers from one batch entry to the next, or zero if all have the same rows.
        entry_stride: usize,
    },
}

impl Rows {
    /// Rows of `f32` that are `stride` elements apart.
    pub fn of_f32(start: *const f32, stride: isize) -> Self {
        Self::Strided { start: start.cast(), stride }
    }
}

/// One of the block products that a [`MacroKernel`] sums, such as one tap of a convolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchEntry {
    /// The words to add to the start of each row of A.
    pub a_offset: isize,
    /// The row of the panel that it starts at.
    pub panel_row: usize,
}

/// What is done to the sums before they leave the registers: `clamp((sum + bias) + residual)`.
#[derive(Clone, Copy, Debug)]
pub struct Finish {
    /// Null, or one value for each of the call's columns.
    pub bias: *const f32,
    /// Null, or one value for each of the call's results, with neighboring columns next to each other.
    pub residual: *const f32,
    /// The elements from one row of the residual to the next.
    pub residual_stride: isize,
    /// `F32`, or `Bf16` if there is such a residual. Only a micro-kernel for [`Operands::Bf16`] takes one.
    pub residual_storage: Storage,
    /// The lowest and the highest result. NaN comes through.
    pub clamp: Option<(f32, f32)>,
}

impl Finish {
    /// Stores the sums as they are.
    pub const NONE: Self = Self {
        bias: ptr::null(),
        residual: ptr::null(),
        residual_stride: 0,
        residual_storage: Storage::F32,
        clamp: None,
    };

    /// The same for a call that starts `row` rows further down and `column` columns further right.
    #[must_use]
    pub fn at(self, row: usize, column: usize) -> Self {
        let moved = |start: *const f32, by: isize, storage: Storage| {
            if start.is_null() { start } else { start.wrapping_byte_offset(by * storage.size() as isize) }
        };
        let residual =
            moved(self.residual, row as isize * self.residual_stride + column as isize, self.residual_storage);
        Self { bias: moved(self.bias, column as isize, Storage::F32), residual, ..self }
    }
}

/// What is done to integer sums around the [`Finish`]. Each pointer has one value for each column of a whole panel.
#[derive(Clone, Copy, Debug)]
pub struct Rescale {
    /// What to add.
    pub offsets: *const i32,
    /// What to multiply by, as `f32`; or null to leave the sums integers.
    pub scales: *const f32,
    /// With these, the finished results are stored as bytes, and the strides between them count bytes.
    pub codes: Option<Rounding>,
}

impl Rescale {
    /// For sums that are not integers.
    pub const NONE: Self = Self { offsets: ptr::null(), scales: ptr::null(), codes: None };
}

/// Bytes that will be read soon. They are only prefetched, so any address will do.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    /// The first byte.
    pub start: *const u8,
    /// The number of bytes.
    pub bytes: usize,
}

impl Region {
    /// Nothing to prefetch.
    pub const NONE: Self = Self { start: ptr::null(), bytes: 0 };

    /// Its addresses, which threads can share.
    pub(crate) fn addresses(self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.bytes
    }

    pub(crate) fn at(addresses: &Range<usize>) -> Self {
        Self { start: ptr::without_provenance(addresses.start), bytes: addresses.len() }
    }
}

/// `out[r][c] = finish(Σ over the batch, Σ over i < k, a[r][i] * panel[i][c])`.
#[derive(Clone, Copy, Debug)]
pub struct MacroKernel<'a> {
    /// The number of rows, which may be anything.
    pub rows: usize,
    /// The steps of each block product.
    pub k: usize,
    /// The block products to sum, in order.
    pub batch: &'a [BatchEntry],
    /// The rows of A.
    pub a: Rows,
    /// The words between neighbors in a row of A.
    pub a_step: isize,
    /// The columns of B.
    pub panel: Panel,
    /// The first result. Neighboring columns are next to each other.
    pub out: *mut f32,
    /// The elements from one row of results to the next.
    pub out_stride: isize,
    /// Whether the results are stored as `bf16`. Only a micro-kernel for [`Operands::Bf16`] can, unless it must `accumulate`.
    pub narrows: bool,
    /// Whether the sums continue from what `out` holds, rather than from zero.
    pub accumulate: bool,
    /// Null, or what they continue from instead: rows as wide as a whole panel. The micro-kernel for `f32` takes none.
    pub partial_sums: *const f32,
    /// What to do to integer sums.
    pub rescale: Rescale,
    /// What to do to the sums.
    pub finish: Finish,
    /// Memory to bring into the second-level cache, at an even pace over the call's work: usually the next panel.
    pub ahead: Region,
}

impl MacroKernel<'_> {
    /// A batch of one. Change other fields with `MacroKernel { accumulate: true, ..MacroKernel::new(..) }`.
    pub fn new(rows: usize, k: usize, a: Rows, panel: Panel, out: *mut f32, out_stride: isize) -> Self {
        let batch = &[BatchEntry { a_offset: 0, panel_row: 0 }];
        let (partial_sums, rescale, finish, ahead) = (ptr::null(), Rescale::NONE, Finish::NONE, Region::NONE);
        Self {
            rows,
            k,
            batch,
            a,
            rescale,
            a_step: 1,
            panel,
            out,
            out_stride,
            narrows: false,
            accumulate: false,
            partial_sums,
            finish,
            ahead,
        }
    }
}

/// Runs a macro-kernel in `f32`. This is an ordinary call: it needs no `dispatch!` around it.
///
/// # Safety
/// Everything that `call` describes must be readable, and its results writable. No result may overlap A,
/// the panel, the bias or another result's residual.
pub unsafe fn multiply(isa: Isa, call: &MacroKernel<'_>) {
    // SAFETY: all that the call describes is valid, and its results are apart from what it reads.
    with_token!(isa, |s| unsafe { fma::multiply(s, call) });
}

/// As [`multiply`], while it brings some of `rows` into the second-level cache after every `burst_depth` steps.
///
/// Only whole tiles of `f32` prefetch.
///
/// # Safety
/// As for [`multiply`].
pub(crate) unsafe fn multiply_fetching(isa: Isa, call: &MacroKernel<'_>, rows: &Scattered<'_>, burst_depth: usize) {
    let is_whole = call.rows.is_multiple_of(isa.mr()) && call.panel.columns == isa.nr();
    // SAFETY: all that the call describes is valid, and only whole tiles of `f32` take the prefetching loop.
    unsafe {
        match is_whole && call.panel.storage == Storage::F32 {
            true => with_token!(isa, |s| fma::fetching(s, call, rows, burst_depth.max(1))),
            false => multiply(isa, call),
        }
    }
}

/// Computes a call of one row across [`Isa::row_panels`] whole panels, each `panel_stride` bytes after the last.
///
/// One row of one panel has too few independent sums to keep a core busy. The results have the same bits as those
/// of [`multiply`].
///
/// # Safety
/// As for [`multiply`], for all the panels' columns.
pub unsafe fn multiply_row(isa: Isa, call: &MacroKernel<'_>, panel_stride: isize) {
    debug_assert!(call.rows == 1 && call.panel.columns == isa.nr());
    // SAFETY: all that the call describes is valid for each of the panels.
    with_token!(isa, |s| unsafe { fma::row(s, call, panel_stride) });
}
