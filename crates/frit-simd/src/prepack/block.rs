//! Copying a block of a strided matrix into the rows of a panel.

use crate::microkernel::{Panel, Storage};
use crate::simd::MAX_LANES;
use crate::{Isa, Simd, dispatch};

/// A block of a matrix, at any address and with any strides.
#[derive(Clone, Copy, Debug)]
pub struct MatrixBlock {
    /// The first element.
    pub start: *const u8,
    /// The type of the elements.
    pub storage: Storage,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub columns: usize,
    /// The elements from one row to the next.
    pub row_stride: isize,
    /// The elements from one column to the next.
    pub column_stride: isize,
}

impl MatrixBlock {
    /// A block of `f32`, from its `[rows, columns]` and their strides.
    pub fn of_f32(start: *const f32, [rows, columns]: [usize; 2], [row_stride, column_stride]: [isize; 2]) -> Self {
        Self { start: start.cast(), storage: Storage::F32, rows, columns, row_stride, column_stride }
    }

    #[inline(always)]
    pub(super) fn address(&self, row: usize, column: usize) -> *const u8 {
        let elements = row as isize * self.row_stride + column as isize * self.column_stride;
        self.start.wrapping_offset(elements * self.storage.size() as isize)
    }

    /// Writes the block as rows of `f32` that are `stride` elements apart, each padded with zeros to whole vectors.
    ///
    /// # Safety
    /// The block must be readable, and the padded rows writable.
    pub unsafe fn copy_to(&self, isa: Isa, to: *mut f32, stride: usize) {
        // SAFETY: the block is readable, and its padded rows are writable in their own order.
        unsafe { self.scatter_to(isa, to, stride, None) }
    }

    /// The block, no wider than a panel, as one: in place if its rows are whole vectors of `f32`, or else in `copy`.
    ///
    /// # Safety
    /// The block must be readable, and `copy` must have room for as many rows of a whole panel.
    pub unsafe fn to_panel(&self, isa: Isa, copy: *mut f32) -> Panel {
        if self.storage == Storage::F32 && self.column_stride == 1 && self.columns.is_multiple_of(isa.lanes()) {
            return Panel::of_f32(self.start.cast(), self.row_stride, self.columns);
        }
        // SAFETY: the block is readable, and `copy` has room for its rows at a panel's width.
        unsafe { self.copy_to(isa, copy, isa.nr()) };
        Panel::of_f32(copy, isa.nr() as isize, self.columns)
    }

    /// Like [`MatrixBlock::copy_to`], but row `r` becomes row `places[r]`.
    ///
    /// # Safety
    /// As there, and `places` must have an entry for each row.
    pub(super) unsafe fn scatter_to(&self, isa: Isa, to: *mut f32, stride: usize, places: Option<&[usize]>) {
        let to = Destination { start: to, stride, places };
        // SAFETY: the block is readable, its padded rows are writable, and any places name one for each row.
        unsafe {
            // Each loop is a function of its own, which leaves it registers for its addresses.
            if self.column_stride != 1 && self.row_stride == 1 {
                dispatch!(isa, |s| self.transpose(s, to));
            } else {
                dispatch!(isa, |s| self.copy_rows(s, to));
            }
        }
    }

    /// # Safety
    /// As for [`MatrixBlock::scatter_to`].
    #[inline(always)]
    unsafe fn copy_rows<S: Simd>(self, s: S, to: Destination<'_>) {
        let contiguous = if self.column_stride == 1 { self.columns - self.columns % S::LANES } else { 0 };
        let size = self.storage.size();
        for row in 0..self.rows {
            // SAFETY: these are the block's elements, and the row's padded place.
            unsafe {
                let (from, to) = (self.address(row, 0), to.row(row));
                let mut column = 0;
                while column < contiguous {
                    s.store(to.add(column), load_whole(s, self.storage, from.add(column * size)));
                    column += S::LANES;
                }
                while column < self.columns {
                    let count = S::LANES.min(self.columns - column);
                    s.store(to.add(column), self.load_some(s, self.address(row, column), self.column_stride, count));
                    column += S::LANES;
                }
            }
        }
    }

    /// # Safety
    /// As for [`MatrixBlock::scatter_to`], and the row stride must be one.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the square in registers")]
    unsafe fn transpose<S: Simd>(self, s: S, to: Destination<'_>) {
        let step = self.column_stride * self.storage.size() as isize;
        let is_plain = self.storage == Storage::F32 && to.places.is_none();
        for column in (0..self.columns).step_by(S::LANES) {
            let (columns, mut row) = (S::LANES.min(self.columns - column), 0);
            // SAFETY: these are the block's elements, and their rows' padded places.
            unsafe {
                let (mut from, mut place) = (self.address(0, column), to.start.wrapping_add(column));
                while is_plain && columns == S::LANES && row + S::LANES <= self.rows {
                    let mut square = [s.zero(); MAX_LANES];
                    for i in 0..S::LANES {
                        square[i] = s.load(from.wrapping_offset(i as isize * step).cast());
                    }
                    s.transpose(&mut square);
                    for i in 0..S::LANES {
                        s.store(place, square[i]);
                        place = place.wrapping_add(to.stride);
                    }
                    (from, row) = (from.wrapping_add(S::LANES * size_of::<f32>()), row + S::LANES);
                }
                for row in (row..self.rows).step_by(S::LANES) {
                    let (rows, mut square) = (S::LANES.min(self.rows - row), [s.zero(); MAX_LANES]);
                    for i in 0..columns {
                        square[i] = self.load_some(s, self.address(row, column + i), 1, rows);
                    }
                    s.transpose(&mut square);
                    for i in 0..rows {
                        s.store(to.row(row + i).add(column), square[i]);
                    }
                }
            }
        }
    }

    /// Reads `count` elements that are `stride` apart, and makes the other lanes zero.
    ///
    /// # Safety
    /// The elements must be readable, and no more than a vector holds.
    #[inline(always)]
    unsafe fn load_some<S: Simd>(&self, s: S, from: *const u8, stride: isize, count: usize) -> S::F32 {
        // SAFETY: these elements lie in the block, and each array holds any vector.
        unsafe {
            if stride == 1 && count == S::LANES {
                load_whole(s, self.storage, from)
            } else if self.storage != Storage::F32 {
                load_whole(s, self.storage, gather::<u16>(from.cast(), stride, count).as_ptr().cast())
            } else if stride == 1 {
                s.load_partial(from.cast(), count)
            } else {
                s.load(gather::<f32>(from.cast(), stride, count).as_ptr())
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Destination<'a> {
    start: *mut f32,
    stride: usize,
    places: Option<&'a [usize]>,
}

impl Destination<'_> {
    #[inline(always)]
    fn row(self, row: usize) -> *mut f32 {
        self.start.wrapping_add(self.places.map_or(row, |places| places[row]) * self.stride)
    }
}

/// # Safety
/// A vector's worth of elements must be readable.
#[inline(always)]
unsafe fn load_whole<S: Simd>(s: S, storage: Storage, from: *const u8) -> S::F32 {
    // SAFETY: a vector's worth of elements is readable, in this storage.
    unsafe {
        match storage {
            Storage::F32 => s.load(from.cast()),
            Storage::Bf16 => s.load_bf16(from.cast()),
            Storage::F16 => s.load_f16(from.cast()),
        }
    }
}

/// # Safety
/// `count` elements, `stride` apart, must be readable.
#[inline(always)]
unsafe fn gather<T: Copy + Default>(from: *const T, stride: isize, count: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    for (i, lane) in lanes[..count].iter_mut().enumerate() {
        // SAFETY: `count` elements are readable at this stride.
        *lane = unsafe { from.offset(i as isize * stride).read_unaligned() };
    }
    lanes
}

/// Writes `values`, a whole number of vectors, in 16 bits. Returns whether every one kept its value.
///
/// # Safety
/// As many 16-bit values must be writable.
pub(super) unsafe fn narrow(isa: Isa, values: &[f32], storage: Storage, to: *mut u16) -> bool {
    #[inline(always)]
    unsafe fn all<S: Simd>(s: S, values: &[f32], storage: Storage, to: *mut u16) -> bool {
        let mut exact = s.first_lanes(S::LANES);
        for (index, vector) in values.chunks_exact(S::LANES).enumerate() {
            // SAFETY: `to` has room for a 16-bit number for each value.
            unsafe {
                let (value, to) = (s.load(vector.as_ptr()), to.add(index * S::LANES));
                if storage == Storage::Bf16 {
                    s.store_bf16(to, value)
                } else {
                    s.store_f16(to, value)
                }
                exact = s.mask_and(exact, s.eq(value, load_whole(s, storage, to.cast())));
            }
        }
        s.all(exact)
    }
    // SAFETY: `to` has room for a 16-bit number for each value.
    dispatch!(isa, |s| unsafe { all(s, values, storage, to) })
}

/// Writes rows of `width` values, a whole number of vectors, as the nearest bf16 numbers. If `paired`, each two rows
/// become one whose lanes hold a value of both.
///
/// # Safety
/// As many 16-bit values must be writable, and pairs need an even number of rows.
pub(super) unsafe fn round_to_bf16(isa: Isa, values: &[f32], width: usize, paired: bool, to: *mut u16) {
    #[inline(always)]
    unsafe fn all<S: Simd>(s: S, values: &[f32], width: usize, paired: bool, to: *mut u16) {
        for row in (0..values.len()).step_by(if paired { 2 * width } else { width }) {
            for column in (0..width).step_by(S::LANES) {
                // SAFETY: the values are whole vectors, in pairs of rows if need be, and `to` has room for them in 16 bits.
                unsafe {
                    let first = s.round_to_upper_half(s.load(values.as_ptr().add(row + column)));
                    if !paired {
                        s.store_bf16(to.add(row + column), first);
                        continue;
                    }
                    let second = s.round_to_upper_half(s.load(values.as_ptr().add(row + width + column)));
                    let upper = s.and(second, s.with_bits(s.splat_i32(!0xffff)));
                    let lower = s.and(s.with_bits(s.shr_i32(s.to_bits(first), 16)), s.with_bits(s.splat_i32(0xffff)));
                    s.store(to.add(row + 2 * column).cast(), s.or(lower, upper));
                }
            }
        }
    }
    // SAFETY: `to` has room for a 16-bit number for each value, and paired rows are even in number.
    dispatch!(isa, |s| unsafe { all(s, values, width, paired, to) });
}
