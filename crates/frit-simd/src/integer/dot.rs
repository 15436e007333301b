//! The instructions that multiply bytes and sum the products exactly.
//!
//! x86's `vpmaddubsw` saturates at 16 bits, which full-range weights reach. It serves only weights that can't.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
#[cfg(target_arch = "x86_64")]
use crate::tile::TILE_ROWS;
use crate::tile::steps::Step;
use crate::tile::{Rescale, Strip, multiply_whole};
use crate::{Isa, Simd, with_token};

/// A way to multiply unsigned bytes on the left with signed bytes on the right, which this machine has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteDot {
    isa: Isa,
    method: Method,
}

/// Each is the step of that name below.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
enum Method {
    Vnni,
    Bounded,
    Pairs,
    Shifted,
}

impl ByteDot {
    /// The largest magnitude of a weight of which two products with bytes always fit in 16 bits.
    pub(super) const BOUND: u8 = 64;

    /// The fastest way for any bytes, with the vectors of `isa`.
    pub fn best(isa: Isa) -> Self {
        let method = match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) if is_x86_feature_detected!("avx512vnni") => Method::Vnni,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) if is_x86_feature_detected!("avxvnni") => Method::Vnni,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) | Isa::Avx2(_) => Method::Pairs,
            _ => Method::Shifted,
        };
        Self { isa, method }
    }

    /// A faster way, if there is one, for a right side within [`ByteDot::BOUND`].
    pub(super) fn for_bounded(self) -> Option<Self> {
        (self.method == Method::Pairs).then_some(Self { method: Method::Bounded, ..self })
    }

    /// Every way for any bytes that tests can run.
    #[cfg(test)]
    pub(super) fn for_tests() -> Vec<Self> {
        let best = Isa::for_tests().into_iter().map(Self::best);
        let older = |dot: Self| (dot.method == Method::Vnni).then_some(Self { method: Method::Pairs, ..dot });
        best.flat_map(|dot| older(dot).into_iter().chain([dot])).collect()
    }

    pub(super) fn isa(self) -> Isa {
        self.isa
    }

    /// The products in one step: four of bytes, or two where the left side is widened to 16 bits.
    pub(super) fn group(self) -> usize {
        if self.method == Method::Pairs { 2 } else { 4 }
    }

    pub(super) fn name(self) -> &'static str {
        match self.method {
            Method::Vnni => "vnni",
            Method::Bounded => "7-bit weights",
            Method::Pairs => "16-bit products",
            Method::Shifted => "32-bit products",
        }
    }

    /// # Safety
    /// As for [`multiply_whole`], with words and panels of [`ByteDot::group`] numbers.
    pub(super) unsafe fn multiply(self, strip: &Strip<'_>, rescale: Rescale) {
        // SAFETY: the caller's promise, and the method is only VNNI where the machine has it.
        unsafe {
            match (self.isa, self.method) {
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512(s), Method::Vnni) => multiply_whole(Vnni(s), strip, rescale),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512(s), Method::Bounded) => multiply_whole(Bounded(s), strip, rescale),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx512(s), _) => multiply_whole(Pairs(s), strip, rescale),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2(s), Method::Vnni) => multiply_whole(Vnni(s), strip, rescale),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2(s), Method::Bounded) => multiply_whole(Bounded(s), strip, rescale),
                #[cfg(target_arch = "x86_64")]
                (Isa::Avx2(s), _) => multiply_whole(Pairs(s), strip, rescale),
                (isa, _) => with_token!(isa, |s| shifted(s, strip, rescale)),
            }
        }
    }
}

/// # Safety
/// As for [`ByteDot::multiply`].
unsafe fn shifted<S: Simd>(s: S, strip: &Strip<'_>, rescale: Rescale) {
    // Not compiled for x86's tokens, which never come here.
    if const { !matches!(S::NAME.as_bytes(), b"avx512" | b"avx2") } {
        // SAFETY: the caller's promise.
        unsafe { multiply_whole(Shifted(s), strip, rescale) }
    }
}

/// VNNI's step on any instruction set: each byte is shifted out of its word and multiplied in 32 bits.
#[derive(Clone, Copy)]
struct Shifted<S>(S);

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
    fn mul_add(self, left: S::F32, right: S::F32, sum: S::F32) -> S::F32 {
        let s = self.0;
        let (low_byte, mut sum) = (s.with_bits(s.splat_i32(0xff)), s.to_bits(sum));
        for shift in [0, 8, 16, 24] {
            let unsigned = s.to_bits(s.and(s.with_bits(s.shr_i32(s.to_bits(left), shift)), low_byte));
            let signed = s.shr_i32(s.shl_i32(s.to_bits(right), 24 - shift), 24);
            sum = s.add_i32(sum, s.mul_i32(unsigned, signed));
        }
        s.with_bits(sum)
    }
}

/// `vpdpbusd`: four products of bytes in each lane. It must only be made where the machine has the instruction.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Vnni<S>(S);

/// `vpmaddubsw`, then `vpmaddwd` by ones: VNNI's step in three instructions, for weights within [`ByteDot::BOUND`].
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Bounded<S>(S);

/// `vpmaddwd`: two products of 16 bits in each lane. The panel's bytes are widened as they are read.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Pairs<S>(S);

#[cfg(target_arch = "x86_64")]
macro_rules! x86_steps {
    ($token:ty, $vector:ty, $features:literal,
     $dpbusd:ident, $maddubs:ident, $madd:ident, $widen:ident, $load_half:ident) => {
        impl Step for Vnni<$token> {
            type Token = $token;
            const INTEGER: bool = true;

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

            #[inline(always)]
            fn mul_add(self, left: $vector, right: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: as above.
                s.with_bits(unsafe { $dpbusd(s.to_bits(sum), s.to_bits(left), s.to_bits(right)) })
            }
        }

        impl Step for Bounded<$token> {
            type Token = $token;
            const INTEGER: bool = true;
            const MOST_ROWS: usize = TILE_ROWS - 1;

            #[inline(always)]
            fn token(self) -> $token {
                self.0
            }

            #[inline(always)]
            fn mul_add(self, left: $vector, right: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: the token proves that the machine has these instructions.
                let fours = unsafe { $madd($maddubs(s.to_bits(left), s.to_bits(right)), s.splat_i32(0x0001_0001)) };
                s.with_bits(s.add_i32(s.to_bits(sum), fours))
            }
        }

        impl Step for Pairs<$token> {
            type Token = $token;
            const INTEGER: bool = true;

            #[inline(always)]
            fn token(self) -> $token {
                self.0
            }

            #[inline(always)]
            unsafe fn right(self, row: *const u8, column: usize) -> $vector {
                // SAFETY: the token proves that the machine has these instructions, and the caller vouches for the row.
                self.0.with_bits(unsafe { $widen($load_half(row.add(2 * column).cast())) })
            }

            #[inline(always)]
            fn mul_add(self, left: $vector, right: $vector, sum: $vector) -> $vector {
                let s = self.0;
                // SAFETY: the token proves that the machine has this instruction.
                s.with_bits(s.add_i32(s.to_bits(sum), unsafe { $madd(s.to_bits(left), s.to_bits(right)) }))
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
    _mm512_cvtepi8_epi16,
    _mm256_loadu_si256
);
#[cfg(target_arch = "x86_64")]
x86_steps!(
    Avx2,
    __m256,
    "avxvnni,avx2,fma,f16c,bmi1,bmi2",
    _mm256_dpbusd_avx_epi32,
    _mm256_maddubs_epi16,
    _mm256_madd_epi16,
    _mm256_cvtepi8_epi16,
    _mm_loadu_si128
);
