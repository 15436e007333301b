//! Sixteen lanes, on x86-64.

use std::arch::x86_64::*;

use super::{Avx2, ByteTable, MAX_LANES, Simd};

/// Proof that the machine has AVX-512 F, BW, DQ and VL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(());

impl Avx512 {
    pub(crate) fn detect() -> Option<Self> {
        let present = Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        present.then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut value: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// The nearest integers plus `zero`, saturated to 16 bits. What is too low for an `i32`, and NaN, become the lowest one.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn levels([a, b]: [__m512; 2], zero: u8) -> __m512i {
    let whole = |value| _mm512_cvtps_epi32(_mm512_min_ps(_mm512_set1_ps(256.0), value));
    _mm512_adds_epi16(_mm512_packs_epi32(whole(a), whole(b)), _mm512_set1_epi16(zero.into()))
}

/// Only later processors permute bytes, so each position finds the word that holds its entry, in one half of the table or the other.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn translate(table: &ByteTable, positions: [u8; 32]) -> [u8; 32] {
    // SAFETY: any bytes are vectors.
    let [a, b, c, d] = unsafe { std::mem::transmute::<[u8; 256], [__m512i; 4]>(table.entries) };
    let positions = _mm512_cvtepu8_epi16(bytemuck::cast(positions));
    let (words, has) =
        (_mm512_srli_epi16::<1>(positions), |bit| _mm512_test_epi16_mask(positions, _mm512_set1_epi16(bit)));
    let (lower, upper) = (_mm512_permutex2var_epi16(a, words, b), _mm512_permutex2var_epi16(c, words, d));
    let pairs = _mm512_mask_blend_epi16(has(0x80), lower, upper);
    bytemuck::cast(_mm512_cvtepi16_epi8(_mm512_mask_srli_epi16::<8>(pairs, has(1), pairs)))
}

// SAFETY: only `detect` makes the token, and its vectors have `LANES` lanes.
unsafe impl Simd for Avx512 {
    const NAME: &'static str = "avx512";
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    type F32 = __m512;
    type I32 = __m512i;
    type Mask = __mmask16;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the machine has these features.
        unsafe { call(body) }
    }

    accesses! {
        fn load(self, from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        fn load_partial(self, from: *const f32, count: usize) -> __m512 =
            _mm512_maskz_loadu_ps(self.first_lanes(count), from);
        fn load_bf16(self, from: *const u16) -> __m512 =
            self.with_bits(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))));
        fn load_f16(self, from: *const u16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        fn load_i8(self, from: *const i8) -> __m512 = self.to_f32(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast())));
        fn load_u8(self, from: *const u8, count: usize) -> __m512i =
            _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(self.first_lanes(count), from.cast()));
        // What is too low for an `i32`, and NaN, become the lowest one.
        fn store_u8(self, to: *mut u8, value: __m512, codes: [u8; 2], count: usize) = {
            let levels = self.add_i32(self.to_i32(self.min(self.splat(256.0), value)), self.splat_i32(codes[0].into()));
            let bytes = _mm512_cvtusepi32_epi8(_mm512_max_epi32(levels, _mm512_setzero_si512()));
            let bytes = _mm_xor_si128(bytes, _mm_set1_epi8(codes[1].cast_signed()));
            _mm_mask_storeu_epi8(to.cast(), self.first_lanes(count), bytes);
        };
        fn store(self, to: *mut f32, value: __m512) = _mm512_storeu_ps(to, value);
        fn store_partial(self, to: *mut f32, value: __m512, count: usize) =
            _mm512_mask_storeu_ps(to, self.first_lanes(count), value);
        fn store_f16(self, to: *mut u16, value: __m512) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn store_bf16(self, to: *mut u16, value: __m512) =
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(self.to_bits(value))));
        fn load_some_bf16(self, from: *const u16, count: usize) -> __m512 = {
            let halves = _mm256_maskz_loadu_epi16(self.first_lanes(count), from.cast());
            self.with_bits(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves)))
        };
        fn store_nearest_bf16(self, to: *mut u16, value: __m512, count: usize) = {
            let upper = _mm512_srli_epi32::<16>(self.to_bits(self.round_to_upper_half(value)));
            _mm256_mask_storeu_epi16(to.cast(), self.first_lanes(count), _mm512_cvtepi32_epi16(upper));
        };
    }

    intrinsics! {
        fn splat(self, value: f32) -> __m512 = _mm512_set1_ps(value);
        fn translate(self, table: &ByteTable, positions: [u8; 32]) -> [u8; 32] = translate(table, positions);
        fn in_turn(self, a: __m512) -> __m512 = opaque(a);
        fn add(self, a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(self, a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(self, a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(self, a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn neg_mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fnmadd_ps(a, b, c);
        fn min(self, a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn max(self, a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn sqrt(self, a: __m512) -> __m512 = _mm512_sqrt_ps(a);
        fn round(self, a: __m512) -> __m512 =
            _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        fn floor(self, a: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a);
        fn ceil(self, a: __m512) -> __m512 = _mm512_roundscale_ps::<{ _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC }>(a);
        fn scale_by_pow2(self, a: __m512, n: __m512) -> __m512 = _mm512_scalef_ps(a, n);
        fn and(self, a: __m512, b: __m512) -> __m512 = _mm512_and_ps(a, b);
        fn or(self, a: __m512, b: __m512) -> __m512 = _mm512_or_ps(a, b);
        fn xor(self, a: __m512, b: __m512) -> __m512 = _mm512_xor_ps(a, b);
        fn eq(self, a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b);
        fn lt(self, a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b);
        fn le(self, a: __m512, b: __m512) -> __mmask16 = _mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b);
        fn select(self, mask: __mmask16, yes: __m512, no: __m512) -> __m512 = _mm512_mask_blend_ps(mask, no, yes);
        fn mask_and(self, a: __mmask16, b: __mmask16) -> __mmask16 = _kand_mask16(a, b);
        fn mask_or(self, a: __mmask16, b: __mmask16) -> __mmask16 = _kor_mask16(a, b);
        fn mask_not(self, a: __mmask16) -> __mmask16 = _knot_mask16(a);
        fn any(self, mask: __mmask16) -> bool = _cvtmask16_u32(mask) != 0;
        fn first_lanes(self, count: usize) -> __mmask16 = _bzhi_u32(0xffff, count.min(16) as u32) as __mmask16;
        fn splat_i32(self, value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn add_i32(self, a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        fn sub_i32(self, a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi32(a, b);
        fn mul_i32(self, a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        fn sub_pairs(self, a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi16(a, b);
        fn dot_pairs(self, a: __m512i, b: __m512i) -> __m512i = _mm512_madd_epi16(a, b);
        fn shl_i32(self, a: __m512i, count: u32) -> __m512i = _mm512_sllv_epi32(a, self.splat_i32(count as i32));
        fn shr_i32(self, a: __m512i, count: u32) -> __m512i = _mm512_srav_epi32(a, self.splat_i32(count as i32));
        fn to_i32(self, a: __m512) -> __m512i = _mm512_cvtps_epi32(a);
        fn to_f32(self, a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        fn to_bits(self, a: __m512) -> __m512i = _mm512_castps_si512(a);
        fn with_bits(self, a: __m512i) -> __m512 = _mm512_castsi512_ps(a);
        fn permute(self, a: __m512, positions: __m512i) -> __m512 = _mm512_permutexvar_ps(positions, a);
        fn look_up_bytes(self, table: &[i8; 16], positions: __m512) -> __m512 =
            self.with_bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytemuck::cast(*table)), self.to_bits(positions)));
        fn sum_lanes(self, a: __m512) -> f32 = _mm512_reduce_add_ps(a);
        fn max_lanes(self, a: __m512) -> f32 = _mm512_reduce_max_ps(a);
    }

    #[inline(always)]
    unsafe fn store_four_u8<const IN_PAIRS: bool>(self, to: [*mut u8; 4], [a, b, c, d]: [__m512; 4], codes: [u8; 2]) {
        // SAFETY: the token proves that the machine has these instructions, and the caller vouches for the places.
        unsafe {
            let bytes = _mm512_packus_epi16(levels([a, b], codes[0]), levels([c, d], codes[0]));
            let bytes = _mm512_xor_si512(bytes, _mm512_set1_epi8(codes[1].cast_signed()));
            // Packing works within each quarter of a vector, which has left four bytes of every value in each.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            let bytes = _mm512_permutexvar_epi32(order, bytes);
            for (first, pair) in [(0, _mm512_castsi512_si256(bytes)), (2, _mm512_extracti64x4_epi64::<1>(bytes))] {
                if IN_PAIRS {
                    _mm256_storeu_si256(to[first].cast(), pair);
                } else {
                    _mm256_storeu2_m128i(to[first + 1].cast(), to[first].cast(), pair);
                }
            }
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m512; MAX_LANES]) {
        let mut mixed = *rows;
        // SAFETY: the token proves that the machine has these instructions.
        unsafe {
            // First the 4×4 squares within each quarter of a vector, then the quarters themselves.
            for i in [0, 4, 8, 12] {
                let low = [_mm512_unpacklo_ps(rows[i], rows[i + 1]), _mm512_unpacklo_ps(rows[i + 2], rows[i + 3])];
                let high = [_mm512_unpackhi_ps(rows[i], rows[i + 1]), _mm512_unpackhi_ps(rows[i + 2], rows[i + 3])];
                mixed[i] = _mm512_shuffle_ps::<0x44>(low[0], low[1]);
                mixed[i + 1] = _mm512_shuffle_ps::<0xee>(low[0], low[1]);
                mixed[i + 2] = _mm512_shuffle_ps::<0x44>(high[0], high[1]);
                mixed[i + 3] = _mm512_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for i in 0..4 {
                let (a, b, c, d) = (mixed[i], mixed[i + 4], mixed[i + 8], mixed[i + 12]);
                let even = [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)];
                let odd = [_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d)];
                rows[i] = _mm512_shuffle_f32x4::<0x88>(even[0], even[1]);
                rows[i + 4] = _mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]);
                rows[i + 8] = _mm512_shuffle_f32x4::<0xdd>(even[0], even[1]);
                rows[i + 12] = _mm512_shuffle_f32x4::<0xdd>(odd[0], odd[1]);
            }
        }
    }
}
