//! The micro-kernels for int8 GEMM, which sum products of bytes exactly.
//!
//! x86's `vpmaddubsw` saturates at 16 bits, which large bytes reach. The GEMM driver keeps those from it.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::float32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::step::Step;
#[cfg(target_arch = "x86_64")]
use super::step::{Words, outer_product};
use super::table::Row;
use super::{Operands, Packing};
use crate::Simd;
#[cfg(target_arch = "aarch64")]
use crate::simd::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};

/// VNNI's step on any instruction set: each byte is shifted out of its word and multiplied in 32 bits.
#[derive(Clone, Copy)]
pub(super) struct Shifted<S>(S);

impl<S: Simd> Row for Shifted<S> {
    const OPERANDS: Operands = Operands::Int8;
    const PACKING: Packing = Packing::U8x4;

    unsafe fn new(token: S) -> Self {
        Self(token)
    }
}

impl<S: Simd> Step for Shifted<S> {
    type Token = S;
    const INTEGER: bool = true;

    #[inline(always)]
    fn token(self) -> S {
        self.0
    }

    // Inlined for the emulated token, this would dominate the tests' compile time.
    #[cfg_attr(not(test), inline(always))]
    #[cfg_attr(test, inline(never))]
    fn mul_add(self, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
        let s = self.0;
        let (low_byte, mut sum) = (s.with_bits(s.splat_i32(0xff)), s.to_bits(sum));
        for shift in [0, 8, 16, 24] {
            let unsigned = s.to_bits(s.and(s.with_bits(s.shr_i32(s.to_bits(a), shift)), low_byte));
            let signed = s.shr_i32(s.shl_i32(s.to_bits(b), 24 - shift), 24);
            sum = s.add_i32(sum, s.mul_i32(unsigned, signed));
        }
        s.with_bits(sum)
    }
}

/// `vpdpbusd`: four products of bytes in each lane. It must only be made where the machine has the instruction.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Vnni<S>(S);

/// `vpmaddubsw`, then `vpmaddwd` by ones: VNNI's step in three instructions, for small bytes.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct MaddUbs<S>(S);

/// `vpmaddwd`: two products of 16 bits in each lane. A step takes a word's even bytes and then its odd ones, and the byte
/// before the panel must be readable.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Madd<S>(S);

#[cfg(target_arch = "x86_64")]
macro_rules! x86_steps {
    ($token:ty, $vector:ty, $features:literal,
     $dpbusd:ident, $maddubs:ident, $madd:ident, $shift:ident) => {
        impl Row for Vnni<$token> {
            const OPERANDS: Operands = Operands::Int8;
            const PACKING: Packing = Packing::U8x4;

            unsafe fn new(token: $token) -> Self {
                Self(token)
            }
        }

        impl Step for Vnni<$token> {
            type Token = $token;
            const INTEGER: bool = true;

            with_features!($token, $features);

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: the step is only made where the machine has this instruction.
                s.with_bits(unsafe { $dpbusd(s.to_bits(sum), s.to_bits(a), s.to_bits(b)) })
            }
        }

        impl Row for MaddUbs<$token> {
            const OPERANDS: Operands = Operands::SmallInt8;
            const PACKING: Packing = Packing::U8x4;

            unsafe fn new(token: $token) -> Self {
                Self(token)
            }
        }

        impl Step for MaddUbs<$token> {
            type Token = $token;
            const INTEGER: bool = true;
            const MR: usize = super::registers::MR - 1;

            #[inline(always)]
            fn token(self) -> $token {
                self.0
            }

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: the token proves that the machine has these instructions.
                let fours = unsafe { $madd($maddubs(s.to_bits(a), s.to_bits(b)), s.splat_i32(0x0001_0001)) };
                s.with_bits(s.add_i32(s.to_bits(sum), fours))
            }
        }

        impl Row for Madd<$token> {
            const OPERANDS: Operands = Operands::Int8;
            const PACKING: Packing = Packing::U16x2;
            const WORDS: usize = 2;

            unsafe fn new(token: $token) -> Self {
                Self(token)
            }
        }

        impl Step for Madd<$token> {
            type Token = $token;
            const INTEGER: bool = true;

            #[inline(always)]
            fn token(self) -> $token {
                self.0
            }

            #[inline(always)]
            unsafe fn load_b(self, row: *const u8, column: usize) -> $vector {
                // SAFETY: the token proves that the machine has these instructions, and the caller vouches for the row.
                self.0.with_bits(unsafe { $shift::<8>(self.0.to_bits(self.0.load(row.cast::<f32>().add(column)))) })
            }

            #[inline(always)]
            unsafe fn advance<const ROWS: usize, const VECTORS: usize>(
                self,
                sums: &mut [[$vector; VECTORS]; ROWS],
                a: Words<'_, ROWS>,
                (b, _): (*const u8, isize),
            ) {
                // SAFETY: two words of each row are readable, and so are the panel's row and the byte before it.
                unsafe {
                    outer_product(self, sums, a, (b.sub(1), 0));
                    outer_product(self, sums, a.next(), (b, 0));
                }
            }

            #[inline(always)]
            fn mul_add(self, a: $vector, b: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: the token proves that the machine has this instruction.
                s.with_bits(s.add_i32(s.to_bits(sum), unsafe { $madd(s.to_bits(a), s.to_bits(b)) }))
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86_steps!(
    Avx512,
    __m512,
    "avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2",
    _mm512_dpbusd_epi32,
    _mm512_maddubs_epi16,
    _mm512_madd_epi16,
    _mm512_srai_epi16
);
#[cfg(target_arch = "x86_64")]
x86_steps!(
    Avx2,
    __m256,
    "avxvnni,avx2,fma,f16c,bmi1,bmi2",
    _mm256_dpbusd_avx_epi32,
    _mm256_maddubs_epi16,
    _mm256_madd_epi16,
    _mm256_srai_epi16
);

/// [`MaddUbs`] on two words, whose products are widened together: five instructions instead of six, for smaller bytes.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct MergedMaddUbs(Avx2);

#[cfg(target_arch = "x86_64")]
impl Row for MergedMaddUbs {
    const OPERANDS: Operands = Operands::SmallInt8;
    const PACKING: Packing = Packing::U8x4;
    const WORDS: usize = 2;

    unsafe fn new(token: Avx2) -> Self {
        Self(token)
    }
}

#[cfg(target_arch = "x86_64")]
impl Step for MergedMaddUbs {
    type Token = Avx2;
    const INTEGER: bool = true;
    const MR: usize = 4;

    #[inline(always)]
    fn token(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, sum: __m256) -> __m256 {
        MaddUbs(self.0).mul_add(a, b, sum)
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
    unsafe fn advance<const ROWS: usize, const VECTORS: usize>(
        self,
        sums: &mut [[__m256; VECTORS]; ROWS],
        a: Words<'_, ROWS>,
        (b, _): (*const u8, isize),
    ) {
        // SAFETY: any bits are a vector.
        static ONES: __m256i = unsafe { std::mem::transmute([1i16; 16]) };
        let s = self.0;
        let mut columns = [[s.splat_i32(0); 2]; VECTORS];
        // SAFETY: the token proves that the machine has these instructions. Two words of each row are readable, and two rows of
        // the panel.
        unsafe {
            for v in 0..VECTORS {
                for word in 0..2 {
                    columns[v][word] = s.to_bits(self.load_b(b, word * super::nr::<Avx2>() + v * Avx2::LANES));
                }
            }
            for r in 0..ROWS {
                let words = [s.to_bits(a.splat(s, r)), s.to_bits(a.next().splat(s, r))];
                for v in 0..VECTORS {
                    let first = _mm256_maddubs_epi16(words[0], columns[v][0]);
                    let fours = _mm256_add_epi16(first, _mm256_maddubs_epi16(words[1], columns[v][1]));
                    // No register is left for the ones, so they are read each time.
                    let eights = _mm256_madd_epi16(fours, (&raw const ONES).read_volatile());
                    sums[r][v] = s.in_turn(s.with_bits(s.add_i32(s.to_bits(sums[r][v]), eights)));
                }
            }
        }
    }
}

/// Arm's `sdot`: four products of signed bytes in each lane. It must only be made where the machine has the instruction.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
pub(super) struct Sdot(Neon);

#[cfg(target_arch = "aarch64")]
impl Sdot {
    pub fn is_available() -> bool {
        std::arch::is_aarch64_feature_detected!("dotprod")
    }

    /// `sum + a · b`, where both are signed.
    #[inline(always)]
    pub fn signed(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        // The intrinsic is not stable yet.
        #[inline]
        #[target_feature(enable = "dotprod")]
        fn sdot(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
            // SAFETY: the instruction touches only these registers.
            unsafe {
                std::arch::asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags));
            }
            sum
        }
        // SAFETY: the step is only made where the machine has this instruction.
        unsafe { sdot(a, b, sum) }
    }
}

#[cfg(target_arch = "aarch64")]
impl Row for Sdot {
    const OPERANDS: Operands = Operands::Int8;
    const PACKING: Packing = Packing::U8x4;

    unsafe fn new(token: Neon) -> Self {
        Self(token)
    }
}

#[cfg(target_arch = "aarch64")]
impl Step for Sdot {
    type Token = Neon;
    const INTEGER: bool = true;

    with_features!(Neon, "dotprod");

    // An unsigned byte is its signed self, once the top bit is flipped, plus 128.
    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        let s = self.0;
        let lowest = s.with_bits(s.splat_i32(i32::from_ne_bytes([0x80; 4])));
        let (sum, excess) = (self.signed(s.xor(a, lowest), b, sum), self.signed(lowest, b, s.zero()));
        s.with_bits(s.sub_i32(s.to_bits(sum), s.to_bits(excess)))
    }
}

/// `usdot`, of Arm's i8mm: four products of unsigned and signed bytes in each lane. It must only be made where the machine has it.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy)]
pub(super) struct Usdot(Neon);

#[cfg(target_arch = "aarch64")]
impl Row for Usdot {
    const OPERANDS: Operands = Operands::Int8;
    const PACKING: Packing = Packing::U8x4;

    unsafe fn new(token: Neon) -> Self {
        Self(token)
    }
}

#[cfg(target_arch = "aarch64")]
impl Step for Usdot {
    const INTEGER: bool = true;

    super::step::neon_dot!("i8mm", "usdot {:v}.4s, {:v}.16b, {:v}.16b");
}
