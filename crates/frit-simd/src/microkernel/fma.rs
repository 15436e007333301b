//! The micro-kernel for `f32`: fused multiply-adds, on panels of any width that may be stored in 16 bits.

use super::registers::{MR, Progress, all_rows, tiles};
use super::step::Step;
use super::{MacroKernel, ROW_VECTORS, Scattered, Storage, tile_vectors, widens};
use crate::Simd;

pub(super) const F32: u8 = Storage::F32 as u8;
const BF16: u8 = Storage::Bf16 as u8;
const F16: u8 = Storage::F16 as u8;

/// `f32` arithmetic, on a panel that is stored as `STORAGE`.
#[derive(Clone, Copy)]
pub(super) struct Floats<S, const STORAGE: u8>(pub S);

impl<S: Simd, const STORAGE: u8> Step for Floats<S, STORAGE> {
    type Token = S;
    const WHOLE: bool = STORAGE != F32;

    #[inline(always)]
    fn token(self) -> S {
        self.0
    }

    #[inline(always)]
    unsafe fn load_b(self, row: *const u8, column: usize) -> S::F32 {
        // SAFETY: a whole vector is readable there, in the panel's storage.
        unsafe {
            match STORAGE {
                BF16 => self.0.load_bf16(row.cast::<u16>().add(column)),
                F16 => self.0.load_f16(row.cast::<u16>().add(column)),
                _ => self.0.load(row.cast::<f32>().add(column)),
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        self.0.mul_add(a, b, sum)
    }
}

/// `f32` arithmetic on a whole `f32` panel, which meanwhile prefetches rows that lie anywhere.
#[derive(Clone, Copy)]
struct Fetching<'a, S> {
    pub token: S,
    pub rows: &'a Scattered<'a>,
    pub burst_depth: usize,
}

impl<S: Simd> Step for Fetching<'_, S> {
    type Token = S;

    #[inline(always)]
    fn token(self) -> S {
        self.token
    }

    #[inline(always)]
    fn burst_depth(self) -> Option<usize> {
        Some(self.burst_depth)
    }

    #[inline(always)]
    fn between_bursts(self) {
        self.rows.prefetch_some();
    }

    #[inline(always)]
    fn mul_add(self, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        self.token.mul_add(a, b, sum)
    }
}

/// # Safety
/// As for [`super::multiply`].
pub(super) unsafe fn multiply<S: Simd>(s: S, call: &MacroKernel<'_>) {
    let (vectors, progress) = (call.panel.columns.div_ceil(S::LANES), &mut Progress::new(call, 0));
    debug_assert!((1..=tile_vectors::<S>()).contains(&vectors));
    debug_assert!(call.panel.storage == Storage::F32 || (widens::<S>() && vectors == tile_vectors::<S>()));
    // The `const` conditions keep shapes that an instruction set never uses from being compiled for it.
    // SAFETY: all that the call describes is valid, and the shape matches the panel.
    unsafe {
        if const { tile_vectors::<S>() == 4 } {
            match (call.panel.storage, vectors) {
                (Storage::F32, 3) => return all_rows::<_, 3>(Floats::<S, F32>(s), call, progress),
                (Storage::F32, 4) => return all_rows::<_, 4>(Floats::<S, F32>(s), call, progress),
                (Storage::Bf16, _) => return all_rows::<_, 4>(Floats::<S, BF16>(s), call, progress),
                (Storage::F16, _) => return all_rows::<_, 4>(Floats::<S, F16>(s), call, progress),
                (Storage::F32, _) => {}
            }
        } else if const { widens::<S>() } {
            match call.panel.storage {
                Storage::Bf16 => return all_rows::<_, 2>(Floats::<S, BF16>(s), call, progress),
                Storage::F16 => return all_rows::<_, 2>(Floats::<S, F16>(s), call, progress),
                Storage::F32 => {}
            }
        }
        if vectors == 1 {
            all_rows::<_, 1>(Floats::<S, F32>(s), call, progress)
        } else {
            all_rows::<_, 2>(Floats::<S, F32>(s), call, progress)
        }
    }
}

/// # Safety
/// As for [`super::multiply_row`].
pub(super) unsafe fn row<S: Simd>(s: S, call: &MacroKernel<'_>, panel_stride: isize) {
    let progress = &mut Progress::new(call, panel_stride);
    // SAFETY: the call has one row, and as many whole panels as these vectors span.
    unsafe {
        if const { widens::<S>() } {
            match call.panel.storage {
                Storage::Bf16 => return tiles::<_, 1, ROW_VECTORS>(Floats::<S, BF16>(s), call, progress, 1),
                Storage::F16 => return tiles::<_, 1, ROW_VECTORS>(Floats::<S, F16>(s), call, progress, 1),
                Storage::F32 => {}
            }
        }
        tiles::<_, 1, ROW_VECTORS>(Floats::<S, F32>(s), call, progress, 1);
    }
}

/// # Safety
/// As for [`super::multiply`], with a whole `f32` panel and rows that make whole tiles.
pub(super) unsafe fn fetching<S: Simd>(token: S, call: &MacroKernel<'_>, rows: &Scattered<'_>, burst_depth: usize) {
    let (count, progress) = (call.rows / MR, &mut Progress::new(call, 0));
    let step = Fetching { token, rows, burst_depth };
    // SAFETY: all that the call describes is valid, its panel is whole `f32`, and its rows make `count` tiles.
    unsafe {
        if const { tile_vectors::<S>() == 4 } {
            tiles::<_, MR, 4>(step, call, progress, count);
        } else {
            tiles::<_, MR, 2>(step, call, progress, count);
        }
    }
}
