//! What a micro-kernel does in one step along K.

use super::fma::{F32, Floats};
use super::registers::MR;
use super::{Bf16Dot, tile_vectors};
use crate::{Isa, Simd, with_token};

/// One step multiplies a 32-bit word of each row of A with one row of a panel.
///
/// A word holds one `f32`, or a few narrower numbers that neighbor each other along K. Words and sums travel
/// as the bits of `f32` vectors whatever they are, so that one loop serves every kind.
pub(crate) trait Step: Copy {
    type Token: Simd;
    /// Whether panels are always whole.
    const WHOLE: bool = true;
    /// Whether the sums are `i32`.
    const INTEGER: bool = false;
    /// The most rows whose sums fit in the registers beside what a step needs.
    const MR: usize = MR;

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
    unsafe fn load_b(self, row: *const u8, column: usize) -> Vector<Self> {
        // SAFETY: a whole vector of words is readable there.
        unsafe { self.token().load(row.cast::<f32>().add(column)) }
    }

    /// `sum + a · b`.
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;
}

pub(crate) type Vector<P> = <<P as Step>::Token as Simd>::F32;

/// A loop of steps with a register tile of its own, as attention has.
pub(crate) trait OwnTile: Sized {
    /// Runs it on `VECTORS` vectors of columns. This must be `#[inline(always)]`.
    ///
    /// # Safety
    /// The memory that it describes must be valid for them.
    unsafe fn run<P: Step, const VECTORS: usize>(self, step: P);

    /// Runs it on `vectors` vectors, at most a panel's: with words that are pairs if there is a `dot`, or else `f32`.
    ///
    /// # Safety
    /// As for [`OwnTile::run`].
    unsafe fn compute(self, isa: Isa, dot: Option<Bf16Dot>, vectors: usize) {
        // SAFETY: the tile's memory is valid for that many vectors.
        unsafe {
            match dot {
                Some(dot) => dot.compute(self, vectors),
                None => with_token!(isa, |s| self.compute_with(Floats::<_, F32>(s), vectors)),
            }
        }
    }

    /// # Safety
    /// As for [`OwnTile::run`].
    unsafe fn compute_with<P: Step>(self, step: P, vectors: usize) {
        unsafe fn enter<P: Step, const VECTORS: usize>(tile: impl OwnTile, step: P) {
            step.enter(
                #[inline(always)]
                // SAFETY: the tile's memory is valid for `VECTORS` vectors.
                move || unsafe { tile.run::<P, VECTORS>(step) },
            );
        }
        // SAFETY: the tile's memory is valid for `vectors` vectors, which is the number that is chosen.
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
