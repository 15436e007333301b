//! Copies between two-dimensional strided blocks: the data movement under every other kernel.

use crate::simd::MAX_LANES;
use crate::{Isa, Simd, dispatch};

/// Where the elements of a block are. Strides are in bytes, and no address need be aligned.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plane {
    pub start: *mut u8,
    pub row: isize,
    pub column: isize,
}

impl Plane {
    /// Rows of `columns` elements of `size` bytes, with no gaps.
    #[inline]
    pub fn packed(start: *mut u8, columns: usize, size: usize) -> Self {
        Self { start, row: (columns * size) as isize, column: size as isize }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut u8 {
        self.start.wrapping_offset(row as isize * self.row + column as isize * self.column)
    }

    /// The part that begins at this row and column.
    #[inline(always)]
    pub fn shifted(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }

    /// The same memory, with its first row or column standing for all of them.
    #[inline(always)]
    pub fn repeating(self, row: bool, column: bool) -> Self {
        Self { start: self.start, row: if row { 0 } else { self.row }, column: if column { 0 } else { self.column } }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { start: self.start, row: self.column, column: self.row }
    }
}

/// Evaluates an expression with the name of an integer type of `$size` bytes: one, two, four or eight.
macro_rules! with_word {
    ($size:expr, |$word:ident| $body:expr) => {
        $crate::plane::with_word!($size, $word, $body, 1 => u8, 2 => u16, 4 => u32, _ => u64)
    };
    ($size:expr, $word:ident, $body:expr, $($bytes:pat => $type:ty),*) => {
        match $size {$(
            $bytes => {
                type $word = $type;
                $body
            }
        )*}
    };
}
pub(crate) use with_word;

/// Copies `rows` by `columns` elements of `size` bytes.
///
/// # Safety
/// Both blocks must be valid, and must not overlap.
#[inline(always)]
pub(crate) unsafe fn copy(isa: Isa, size: usize, from: Plane, to: Plane, rows: usize, columns: usize) {
    // SAFETY: both blocks have these rows and columns, and they are apart.
    unsafe {
        match rows == 1 && from.column == size as isize && to.column == size as isize {
            true => to.start.copy_from_nonoverlapping(from.start, columns * size),
            false => copy_block(isa, size, from, to, rows, columns),
        }
    }
}

unsafe fn copy_block(isa: Isa, size: usize, mut from: Plane, mut to: Plane, mut rows: usize, mut columns: usize) {
    let unit = size as isize;
    if columns == 1 || (rows > 1 && to.column != unit && to.row == unit) {
        (from, to, rows, columns) = (from.transposed(), to.transposed(), columns, rows);
    }
    // SAFETY: each of these touches the elements of the two blocks, and no others.
    unsafe {
        if to.column == unit && from.column == unit {
            copy_rows(from, to, rows, columns * size);
        } else if to.column == unit && from.column == 0 && columns >= 8 {
            with_word!(size, |Word| fill_rows::<Word>(from, to, rows, columns));
        } else if size == 4 && to.column == 4 && from.row == 4 && rows.min(columns) >= isa.lanes() {
            dispatch!(isa, |s| transpose(s, from, to, rows, columns));
        } else if size == 4
            && (2..=4).contains(&columns)
            && [from.row, to.column, to.row] == [4, 4, 4 * columns as isize]
        {
            [interleave::<2>, interleave::<3>, interleave::<4>][columns - 2](from, to, rows);
        } else if columns < 8 && rows > columns {
            // The inner loop should be the long one, but its rows must stay in the cache until all columns are done.
            for (row, rows) in crate::axes::pieces(rows, 128) {
                let (from, to) = (from.shifted(row, 0).transposed(), to.shifted(row, 0).transposed());
                with_word!(size, |Word| copy_each::<Word>(from, to, columns, rows));
            }
        } else {
            with_word!(size, |Word| copy_each::<Word>(from, to, rows, columns));
        }
    }
}

/// Copies contiguous rows of `bytes`.
unsafe fn copy_rows(from: Plane, to: Plane, rows: usize, bytes: usize) {
    /// Covers a row of `N` to `2 N` bytes with two moves, which costs much less than a call.
    unsafe fn both_ends<const N: usize>(from: Plane, to: Plane, rows: usize, bytes: usize) {
        for row in 0..rows {
            let (from, to) = (from.at(row, 0), to.at(row, 0));
            // SAFETY: both moves lie within the row.
            unsafe {
                to.copy_from_nonoverlapping(from, N);
                to.add(bytes - N).copy_from_nonoverlapping(from.add(bytes - N), N);
            }
        }
    }
    // SAFETY: both blocks have this row.
    unsafe {
        match bytes {
            _ if from.row == bytes as isize && to.row == from.row => {
                to.start.copy_from_nonoverlapping(from.start, rows * bytes);
            }
            4..8 => both_ends::<4>(from, to, rows, bytes),
            8 => copy_each::<u64>(from.transposed(), to.transposed(), 1, rows),
            9..16 => both_ends::<8>(from, to, rows, bytes),
            16..=32 => both_ends::<16>(from, to, rows, bytes),
            33..=64 => both_ends::<32>(from, to, rows, bytes),
            _ => (0..rows).for_each(|row| to.at(row, 0).copy_from_nonoverlapping(from.at(row, 0), bytes)),
        }
    }
}

/// Fills contiguous rows, each with its one value in `from`.
#[inline]
pub(crate) unsafe fn fill_rows<T: Copy>(from: Plane, to: Plane, rows: usize, columns: usize) {
    for row in 0..rows {
        // SAFETY: both blocks have this row.
        unsafe {
            let (value, to) = (from.at(row, 0).cast::<T>().read_unaligned(), to.at(row, 0).cast::<T>());
            (0..columns).for_each(|column| to.add(column).write_unaligned(value));
        }
    }
}

unsafe fn copy_each<T: Copy>(from: Plane, to: Plane, rows: usize, columns: usize) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: both blocks have this element.
            unsafe { to.at(row, column).cast::<T>().write_unaligned(from.at(row, column).cast::<T>().read_unaligned()) }
        }
    }
}

/// Copies four-byte elements from `N` contiguous columns to rows with no gaps, as from the planes of an image to its pixels.
unsafe fn interleave<const N: usize>(from: Plane, to: Plane, rows: usize) {
    let columns: [*const u32; N] = std::array::from_fn(|column| from.at(0, column).cast_const().cast());
    for row in 0..rows {
        // SAFETY: both blocks have this row.
        unsafe {
            to.start.cast::<[u32; N]>().add(row).write_unaligned(columns.map(|column| column.add(row).read_unaligned()))
        };
    }
}

/// Copies four-byte elements from contiguous columns to contiguous rows. Both sides must fill a vector.
#[inline(always)]
unsafe fn transpose<S: Simd>(s: S, from: Plane, to: Plane, rows: usize, columns: usize) {
    // The last square in each direction overlaps the one before, instead of being partial.
    for row in (0..rows).step_by(S::LANES).map(|row| row.min(rows - S::LANES)) {
        for column in (0..columns).step_by(S::LANES).map(|column| column.min(columns - S::LANES)) {
            let (from, to) = (from.shifted(row, column), to.shifted(row, column));
            let mut square = [s.zero(); MAX_LANES];
            for (lane, vector) in square[..S::LANES].iter_mut().enumerate() {
                // SAFETY: the square lies within the block.
                *vector = unsafe { s.load(from.at(0, lane).cast()) };
            }
            s.transpose(&mut square);
            for (lane, vector) in square[..S::LANES].iter().enumerate() {
                // SAFETY: the target has a vector's worth of columns in each of these rows.
                unsafe { s.store(to.at(lane, 0).cast(), *vector) };
            }
        }
    }
}

/// Writes `rows` rows of `columns` neighboring `f32` as the nearest `bf16` numbers, which are neighbors too.
///
/// # Safety
/// The one block must be readable, and the other writable and apart from it. A row of the first may instead be one vector,
/// with a stride of zero.
pub(crate) unsafe fn narrow_to_bf16(isa: Isa, from: Plane, to: Plane, rows: usize, columns: usize) {
    #[inline(always)]
    unsafe fn narrow<S: Simd>(s: S, from: Plane, to: Plane, rows: usize, columns: usize) {
        let (whole, rest) = (columns - columns % S::LANES, columns % S::LANES);
        for row in 0..rows {
            let (from, to) = (|column| from.at(row, column).cast::<f32>(), to.at(row, 0).cast::<u16>());
            // SAFETY: both rows have these columns, or the first a vector where its stride is zero.
            unsafe {
                for column in (0..whole).step_by(S::LANES) {
                    s.store_nearest_bf16(to.add(column), s.load(from(column)), S::LANES);
                }
                if rest > 0 {
                    s.store_nearest_bf16(to.add(whole), s.load_partial(from(whole), rest), rest);
                }
            }
        }
    }
    // SAFETY: the one block is readable, and the other writable.
    dispatch!(isa, |s| unsafe { narrow(s, from, to, rows, columns) });
}
