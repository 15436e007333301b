//! What a tile does in one step along the depth, for each kind of number.

use super::{PairDot, Scattered, Storage, TILE_ROWS, tile_vectors};
use crate::{Isa, Simd, with_token};

/// One step multiplies a 32-bit word of each left row with one row of a panel.
///
/// A word holds one `f32`, or a few narrower numbers that neighbour each other along the depth. Words and sums travel
/// as the bits of `f32` vectors whatever they are, so that one loop serves every kind.
pub(crate) trait Step: Copy {
    type Token: Simd;
    /// Whether panels are always whole.
    const WHOLE: bool = true;
    /// Whether the sums are `i32`.
    const INTEGER: bool = false;
    /// The most rows whose sums fit in the registers beside what a step needs.
    const MOST_ROWS: usize = TILE_ROWS;

    fn token(self) -> Self::Token;

    /// Like [`Simd::enter`], with any further instructions that the step needs.
    #[inline(always)]
    fn enter(self, body: impl FnOnce()) {
        self.token().enter(body);
    }

    /// The steps between two calls of [`Step::between_bursts`], if it does anything.
    #[inline(always)]
    fn burst_depth(self) -> Option<usize> {
        None
    }

    /// Called before each burst of steps.
    #[inline(always)]
    fn between_bursts(self) {}

    /// The vector that starts at `column` of a panel's row.
    ///
    /// # Safety
    /// It must be readable.
    #[inline(always)]
    unsafe fn right(self, row: *const u8, column: usize) -> Vector<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.token().load(row.cast::<f32>().add(column)) }
    }

    /// `sum + left · right`.
    fn mul_add(self, left: Vector<Self>, right: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}

pub(crate) type Vector<P> = <<P as Step>::Token as Simd>::F32;

/// A loop of steps with a tile of its own.
pub(crate) trait Product: Sized {
    /// Runs it on `VECTORS` vectors of columns. This must be `#[inline(always)]`.
    ///
    /// # Safety
    /// The memory that it describes must be valid for them.
    unsafe fn run<P: Step, const VECTORS: usize>(self, step: P);

    /// Runs it on `vectors` vectors, at most a panel's: with words that are pairs if there is a `dot`, or else `f32`.
    ///
    /// # Safety
    /// As for [`Product::run`].
    unsafe fn compute(self, isa: Isa, dot: Option<PairDot>, vectors: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match dot {
                Some(dot) => dot.compute(self, vectors),
                None => with_token!(isa, |s| self.compute_with(Floats::<_, F32>(s), vectors)),
            }
        }
    }

    /// # Safety
    /// As for [`Product::run`].
    unsafe fn compute_with<P: Step>(self, step: P, vectors: usize) {
        unsafe fn enter<P: Step, const VECTORS: usize>(product: impl Product, step: P) {
            step.enter(
                #[inline(always)]
                // SAFETY: the caller's promise.
                move || unsafe { product.run::<P, VECTORS>(step) },
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            if const { tile_vectors::<P::Token>() == 4 } {
                match vectors {
                    3 => return enter::<P, 3>(self, step),
                    4 => return enter::<P, 4>(self, step),
                    _ => {}
                }
            }
            if vectors == 1 { enter::<P, 1>(self, step) } else { enter::<P, 2>(self, step) }
        }
    }
}

pub(super) const F32: u8 = Storage::F32 as u8;
pub(super) const BF16: u8 = Storage::Bf16 as u8;
pub(super) const F16: u8 = Storage::F16 as u8;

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
    unsafe fn right(self, row: *const u8, column: usize) -> S::F32 {
        // SAFETY: the caller's promise.
        unsafe {
            match STORAGE {
                BF16 => self.0.load_bf16(row.cast::<u16>().add(column)),
                F16 => self.0.load_f16(row.cast::<u16>().add(column)),
                _ => self.0.load(row.cast::<f32>().add(column)),
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, left: S::F32, right: S::F32, sum: S::F32) -> S::F32 {
        self.0.mul_add(left, right, sum)
    }
}

/// `f32` arithmetic on a whole `f32` panel, which meanwhile prefetches rows that lie anywhere.
#[derive(Clone, Copy)]
pub(super) struct Fetching<'a, S> {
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
    fn mul_add(self, left: S::F32, right: S::F32, sum: S::F32) -> S::F32 {
        self.token.mul_add(left, right, sum)
    }
}
