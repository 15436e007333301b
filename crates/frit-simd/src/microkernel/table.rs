//! The table of micro-kernels. The GEMM driver and the indirect convolution choose from it, and the tests and the benchmark
//! go through all of it.
//!
//! To add one, write its [`Step`] in a file beside this one, and give it a row.

use std::any::Any;
use std::fmt;

use frit_ir::DType;

#[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
use super::amx;
#[cfg(any(test, feature = "bf16-model", target_arch = "x86_64", target_arch = "aarch64"))]
use super::bf16;
use super::step::Step;
use super::{MacroKernel, fma, int8, nr, registers};
#[cfg(test)]
use crate::simd::Emulated;
#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
use crate::simd::Portable;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::{Isa, Simd, with_token};

/// For each instruction set and kind of operands, the fastest comes first.
static TABLE: &[MicroKernel] = &[
    #[cfg(target_arch = "x86_64")]
    MicroKernel::fma::<Avx512>(),
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    MicroKernel::tiles::<amx::hardware::Amx, bf16::Avx512Bf16>("amx-bf16").given(amx::hardware::is_enabled),
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    MicroKernel::tiles::<amx::hardware::Amx, int8::Vnni<Avx512>>("amx-int8").given(amx::hardware::is_enabled),
    // Intel's cores have the instruction too, but at no more than half the rate of their multiply-adds.
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<bf16::Avx512Bf16>("bf16").given(|| is_x86_feature_detected!("avx512bf16") && bf16::is_amd()),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::Vnni<Avx512>>("vnni").given(|| is_x86_feature_detected!("avx512vnni")),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::MaddUbs<Avx512>>("maddubs"),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::Madd<Avx512>>("madd"),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::fma::<Avx2>(),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::Vnni<Avx2>>("vnni").given(|| is_x86_feature_detected!("avxvnni")),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::MergedMaddUbs>("maddubs2"),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::MaddUbs<Avx2>>("maddubs"),
    #[cfg(target_arch = "x86_64")]
    MicroKernel::of::<int8::Madd<Avx2>>("madd"),
    #[cfg(target_arch = "aarch64")]
    MicroKernel::fma::<Neon>(),
    #[cfg(target_arch = "aarch64")]
    MicroKernel::of::<bf16::Bfdot>("bfdot").given(|| std::arch::is_aarch64_feature_detected!("bf16")),
    #[cfg(target_arch = "aarch64")]
    MicroKernel::of::<int8::Usdot>("usdot").given(|| std::arch::is_aarch64_feature_detected!("i8mm")),
    #[cfg(target_arch = "aarch64")]
    MicroKernel::of::<int8::Sdot>("sdot").given(int8::Sdot::is_available),
    #[cfg(target_arch = "aarch64")]
    MicroKernel::of::<int8::Shifted<Neon>>("mul32"),
    MicroKernel::fma::<Portable>(),
    #[cfg(any(test, feature = "bf16-model"))]
    MicroKernel::of::<bf16::model::Bf16<Portable>>("bf16"),
    MicroKernel::of::<int8::Shifted<Portable>>("mul32"),
    #[cfg(test)]
    MicroKernel::fma::<Emulated>(),
    #[cfg(test)]
    MicroKernel::tiles::<amx::Model, bf16::model::Bf16<Emulated>>("amx-bf16"),
    #[cfg(test)]
    MicroKernel::tiles::<amx::Model, int8::Shifted<Emulated>>("amx-int8"),
    #[cfg(test)]
    MicroKernel::of::<bf16::model::Bf16<Emulated>>("bf16"),
    #[cfg(test)]
    MicroKernel::of::<int8::Shifted<Emulated>>("mul32"),
];

/// What a micro-kernel multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operands {
    /// `f32`. B may be stored in 16 bits, and is then widened.
    F32,
    /// `bf16`, summed in `f32`.
    Bf16,
    /// `u8` in A and `i8` in B, summed exactly in `i32`.
    Int8,
    /// The same, summed in 16 bits within a step: the first two bytes of each of its words together, and the last two.
    SmallInt8,
}

/// What a 32-bit word of A holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// One `f32`.
    F32,
    /// Two `bf16`.
    Bf16x2,
    /// Four `u8`.
    U8x4,
    /// Two `u8`, each widened to 16 bits. Of four, one word has the first and the third, and the next word the others.
    U16x2,
}

impl Packing {
    /// How many numbers a word holds.
    pub const fn numbers(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16x2 | Self::U16x2 => 2,
            Self::U8x4 => 4,
        }
    }
}

/// A loop that sums an MR × NR block of a matmul in registers.
pub struct MicroKernel {
    /// Its main instruction.
    pub name: &'static str,
    /// The name of the instruction set whose vectors it uses.
    pub isa: &'static str,
    /// What it multiplies.
    pub operands: Operands,
    /// What it sums in.
    pub accumulator: DType,
    /// The rows of its block.
    pub mr: usize,
    /// The columns of its block, and so of a panel of B.
    pub nr: usize,
    /// How many positions along K one step takes.
    pub k_group: usize,
    /// How it takes A.
    pub packing: Packing,
    /// Whether it multiplies whole tiles, and so is many times as fast as any loop over vectors.
    pub has_tiles: bool,
    /// Whether the machine has what it needs beyond its instruction set.
    is_available: fn() -> bool,
    entry: unsafe fn(Isa, &MacroKernel<'_>),
}

/// A [`Step`] that is a row of the table.
pub(super) trait Row: Step {
    const OPERANDS: Operands;
    const PACKING: Packing;
    /// The words of each row of A that a step takes.
    const WORDS: usize = 1;

    /// # Safety
    /// The machine must have the instructions that the step uses beyond its token's.
    unsafe fn new(token: Self::Token) -> Self;
}

/// The token that `isa` holds, if that is an `S`.
pub(super) fn token<S: Simd>(isa: Isa) -> S {
    with_token!(isa, |s| (&s as &dyn Any).downcast_ref().copied()).expect("a micro-kernel of another instruction set")
}

impl MicroKernel {
    const fn fma<S: Simd>() -> Self {
        /// # Safety
        /// As for [`MicroKernel::run`].
        unsafe fn entry<S: Simd>(isa: Isa, call: &MacroKernel<'_>) {
            // SAFETY: all that `call` describes is valid, and its results are apart from what it reads.
            unsafe { fma::multiply(token::<S>(isa), call) }
        }
        Self {
            name: "fma",
            isa: S::NAME,
            operands: Operands::F32,
            accumulator: DType::F32,
            mr: registers::MR,
            nr: nr::<S>(),
            k_group: 1,
            packing: Packing::F32,
            has_tiles: false,
            is_available: || true,
            entry: entry::<S>,
        }
    }

    const fn of<P: Row>(name: &'static str) -> Self {
        /// # Safety
        /// As for [`MicroKernel::run`].
        unsafe fn entry<P: Row>(isa: Isa, call: &MacroKernel<'_>) {
            // SAFETY: a row is only handed out where it is available. All that `call` describes is valid, and both
            // sides are packed as the row says.
            unsafe { registers::one_panel(P::new(token(isa)), call) }
        }
        Self {
            name,
            isa: P::Token::NAME,
            operands: P::OPERANDS,
            accumulator: if P::INTEGER { DType::I32 } else { DType::F32 },
            mr: P::MR,
            nr: nr::<P::Token>(),
            k_group: P::WORDS * P::PACKING.numbers(),
            packing: P::PACKING,
            has_tiles: false,
            is_available: || true,
            entry: entry::<P>,
        }
    }

    /// The tile registers `T`, which leave the end of each sum to `P`.
    #[cfg(any(test, all(target_arch = "x86_64", target_os = "linux")))]
    const fn tiles<T: amx::Tiles, P: Row>(name: &'static str) -> Self {
        /// # Safety
        /// As for [`MicroKernel::run`].
        unsafe fn entry<T: amx::Tiles, P: Row>(isa: Isa, call: &MacroKernel<'_>) {
            // SAFETY: a row is only handed out where both are available, and all that `call` describes is valid for the step.
            unsafe { amx::multiply::<T, P>(P::new(token(isa)), call) }
        }
        Self { mr: amx::MR, has_tiles: true, entry: entry::<T, P>, ..Self::of::<P>(name) }
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    const fn given(self, is_available: fn() -> bool) -> Self {
        Self { is_available, ..self }
    }

    /// Those that this machine can run with the vectors of `isa`.
    pub fn all(isa: Isa) -> impl Iterator<Item = &'static Self> {
        TABLE.iter().filter(move |kernel| kernel.isa == isa.name() && (kernel.is_available)())
    }

    /// The fastest for these operands, if there is one.
    pub fn find(isa: Isa, operands: Operands) -> Option<&'static Self> {
        Self::all(isa).find(|kernel| kernel.operands == operands)
    }

    /// The fastest for operands that every instruction set multiplies.
    ///
    /// # Panics
    /// If they are not [`Operands::F32`] or [`Operands::Int8`], and `isa` has none for them.
    pub fn best(isa: Isa, operands: Operands) -> &'static Self {
        Self::find(isa, operands).expect("every instruction set multiplies f32 and int8")
    }

    /// Those for [`Operands::SmallInt8`] that are faster than this one, the fastest first.
    pub fn for_small_bytes(&self, isa: Isa) -> impl Iterator<Item = &'static Self> {
        let faster = Self::all(isa).take_while(move |kernel| *kernel != self);
        faster.filter(|kernel| kernel.operands == Operands::SmallInt8)
    }

    /// Runs a macro-kernel with it.
    ///
    /// # Safety
    /// As for [`multiply`](super::multiply). Both sides must be packed as this row says, with K counted in steps.
    /// Integer sums need a [`Rescale`](super::Rescale), strided rows and a batch of one.
    ///
    /// # Panics
    /// If it is for another instruction set.
    #[inline]
    pub unsafe fn run(&self, isa: Isa, call: &MacroKernel<'_>) {
        // SAFETY: an entry point asks for just what this function does.
        unsafe { (self.entry)(isa, call) }
    }
}

impl PartialEq for MicroKernel {
    fn eq(&self, other: &Self) -> bool {
        (self.isa, self.name) == (other.isa, other.name)
    }
}

impl fmt::Display for MicroKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}x{}", self.isa, self.name, self.mr, self.nr)
    }
}

impl fmt::Debug for MicroKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
