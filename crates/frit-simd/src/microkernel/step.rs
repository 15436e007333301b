//! What a micro-kernel does in one step along K.

use super::fma::{F32, Floats};
use super::registers::MR;
use super::{Bf16Dot, Word, tile_vectors};
use crate::{Isa, Simd, with_token};

/// One step multiplies a 32-bit word of each row of A with one row of a panel.
///
/// A word holds one `f32`, or a few narrower numbers that neighbor each other along K. Words and sums travel
/// as the bits of `f32` vectors whatever they are, so that one loop serves every kind.
pub(crate) trait Step: Copy {
    type Token: Simd;
    /// Whether the sums are `i32`.
    const INTEGER: bool = false;
    /// Whether words are pairs of `bf16` numbers. Residuals and results may then be `bf16` too.
    const PAIRS: bool = false;
    /// Whether panels are always whole.
    const WHOLE: bool = !Self::INTEGER && !Self::PAIRS;
    /// Whether it takes [partial sums](super::MacroKernel::partial_sums).
    const RESUMES: bool = Self::INTEGER;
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

    /// [`Simd::store_nearest_bf16`], for which a step may have an instruction.
    ///
    /// # Safety
    /// `count` values must be writable.
    #[inline(always)]
    unsafe fn store_nearest_bf16(self, to: *mut u16, value: Vector<Self>, count: usize) {
        // SAFETY: they are.
        unsafe { self.token().store_nearest_bf16(to, value, count) }
    }

    /// `sum + a · b`.
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self>;

    /// Takes one step: `a` has each row's word, and `b` the row of the panel, and of any others `panel_stride` bytes on.
    ///
    /// # Safety
    /// What the step takes of both must be readable.
    #[inline(always)]
    unsafe fn advance<const ROWS: usize, const VECTORS: usize>(
        self,
        sums: &mut [[Vector<Self>; VECTORS]; ROWS],
        a: Words<'_, ROWS>,
        (b, panel_stride): (*const u8, isize),
    ) {
        // SAFETY: a word of each row of A is readable, and so are the vectors of B.
        unsafe { outer_product(self, sums, a, (b, panel_stride)) }
    }
}

/// One word in each of a tile's rows: where the rows start, and the position along them.
#[derive(Clone, Copy)]
pub(crate) struct Words<'a, const ROWS: usize>(pub &'a [*const Word; ROWS], pub isize);

impl<const ROWS: usize> Words<'_, ROWS> {
    /// # Safety
    /// The word of that row must be readable.
    #[inline(always)]
    pub unsafe fn splat<S: Simd>(self, s: S, row: usize) -> S::F32 {
        // SAFETY: the word is readable.
        s.splat(unsafe { self.0[row].wrapping_offset(self.1).cast::<f32>().read_unaligned() })
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0, self.1 + 1)
    }
}

/// [`Step::advance`] for one word of each row.
///
/// # Safety
/// The words and the vectors must be readable.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
pub(super) unsafe fn outer_product<P: Step, const ROWS: usize, const VECTORS: usize>(
    step: P,
    sums: &mut [[Vector<P>; VECTORS]; ROWS],
    a: Words<'_, ROWS>,
    (b, panel_stride): (*const u8, isize),
) {
    let (s, panel_vectors) = (step.token(), tile_vectors::<P::Token>());
    let mut columns = [s.zero(); VECTORS];
    // SAFETY: the words and the vectors are readable.
    unsafe {
        for v in 0..VECTORS {
            let panel = b.wrapping_offset((v / panel_vectors) as isize * panel_stride);
            columns[v] = step.load_b(panel, v % panel_vectors * P::Token::LANES);
        }
        for r in 0..ROWS {
            let factor = a.splat(s, r);
            for v in 0..VECTORS {
                sums[r][v] = step.mul_add(factor, columns[v], sums[r][v]);
            }
        }
    }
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

/// The rest of a [`Step`] that holds a NEON token, and is one instruction of a further feature. Its intrinsic is not stable yet.
#[cfg(target_arch = "aarch64")]
macro_rules! neon_dot {
    ($feature:literal, $instruction:literal) => {
        type Token = Neon;

        with_features!(Neon, $feature);

        #[inline(always)]
        fn mul_add(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
            #[inline]
            #[target_feature(enable = $feature)]
            fn dot(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
                // SAFETY: the instruction touches only these registers.
                unsafe {
                    std::arch::asm!($instruction, inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack, preserves_flags));
                }
                sum
            }
            // SAFETY: the step is only made where the machine has this instruction.
            unsafe { dot(a, b, sum) }
        }
    };
}
#[cfg(target_arch = "aarch64")]
pub(super) use neon_dot;
