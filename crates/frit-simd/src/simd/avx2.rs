//! Eight lanes, on x86-64.

use std::arch::x86_64::*;

use super::{ByteTable, MAX_LANES, Simd};

/// Proof that the machine has AVX2, FMA, F16C and BMI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2");
        present.then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "avx")]
fn opaque(mut value: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// The nearest integers plus `zero`, saturated to 16 bits. What is too low for an `i32`, and NaN, become the lowest one.
#[inline]
#[target_feature(enable = "avx2")]
fn levels([a, b]: [__m256; 2], zero: u8) -> __m256i {
    let whole = |value| _mm256_cvtps_epi32(_mm256_min_ps(_mm256_set1_ps(256.0), value));
    _mm256_adds_epi16(_mm256_packs_epi32(whole(a), whole(b)), _mm256_set1_epi16(zero.into()))
}

/// A shuffle looks up sixteen entries, and gives zero where the top bit is set. Each row of sixteen takes a turn, after which the
/// positions drop by sixteen. So a position meets the rows of its half up to its own, whose differences add up to its entry.
#[inline]
#[target_feature(enable = "avx2")]
fn translate(table: &ByteTable, positions: [u8; 32]) -> [u8; 32] {
    let (positions, rows) = (bytemuck::cast::<_, __m256i>(positions), table.differences.as_chunks::<16>().0);
    let (mut left, mut halves) = (_mm256_and_si256(positions, _mm256_set1_epi8(0x7f)), [_mm256_setzero_si256(); 2]);
    for row in 0..8 {
        for (half, found) in halves.iter_mut().enumerate() {
            let row = _mm256_broadcastsi128_si256(bytemuck::cast(rows[8 * half + row]));
            *found = _mm256_xor_si256(*found, _mm256_shuffle_epi8(row, left));
        }
        left = _mm256_sub_epi8(left, _mm256_set1_epi8(16));
    }
    bytemuck::cast(_mm256_blendv_epi8(halves[0], halves[1], positions))
}

// SAFETY: only `detect` makes the token, and its vectors have `LANES` lanes.
unsafe impl Simd for Avx2 {
    const NAME: &'static str = "avx2";
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    type F32 = __m256;
    type I32 = __m256i;
    type Mask = __m256;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the machine has these features.
        unsafe { call(body) }
    }

    accesses! {
        fn load(self, from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        fn load_partial(self, from: *const f32, count: usize) -> __m256 =
            _mm256_maskload_ps(from, self.to_bits(self.first_lanes(count)));
        fn load_bf16(self, from: *const u16) -> __m256 =
            self.with_bits(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast()))));
        fn load_f16(self, from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn load_i8(self, from: *const i8) -> __m256 = self.to_f32(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())));
        fn load_u8(self, from: *const u8, count: usize) -> __m256i = {
            let mut bytes = 0i64;
            from.copy_to_nonoverlapping((&raw mut bytes).cast(), count);
            _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes))
        };
        // What is too low for an `i32`, and NaN, become the lowest one.
        fn store_u8(self, to: *mut u8, value: __m256, codes: [u8; 2], count: usize) = {
            let whole = self.to_i32(self.min(self.splat(256.0), value));
            let halves = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
            let halves = _mm_adds_epi16(halves, _mm_set1_epi16(codes[0].into()));
            let bytes = _mm_xor_si128(_mm_packus_epi16(halves, halves), _mm_set1_epi8(codes[1].cast_signed()));
            to.copy_from_nonoverlapping(_mm_cvtsi128_si64(bytes).to_le_bytes().as_ptr(), count);
        };
        fn store(self, to: *mut f32, value: __m256) = _mm256_storeu_ps(to, value);
        // A masked store takes AMD's cores a dozen cycles or more.
        fn store_partial(self, to: *mut f32, value: __m256, count: usize) = {
            let (mut to, mut rest) = (to, _mm256_castps256_ps128(value));
            if count == 8 {
                return self.store(to, value);
            }
            if count & 4 != 0 {
                _mm_storeu_ps(to, rest);
                (to, rest) = (to.add(4), _mm256_extractf128_ps::<1>(value));
            }
            if count & 2 != 0 {
                _mm_storeu_si64(to.cast(), _mm_castps_si128(rest));
                (to, rest) = (to.add(2), _mm_movehl_ps(rest, rest));
            }
            if count & 1 != 0 {
                to.write_unaligned(_mm_cvtss_f32(rest));
            }
        };
        fn store_f16(self, to: *mut u16, value: __m256) =
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value));
        fn store_bf16(self, to: *mut u16, value: __m256) = {
            let upper = _mm256_srli_epi32::<16>(self.to_bits(value));
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(upper), _mm256_extracti128_si256::<1>(upper));
            _mm_storeu_si128(to.cast(), packed);
        };
    }

    intrinsics! {
        fn splat(self, value: f32) -> __m256 = _mm256_set1_ps(value);
        fn translate(self, table: &ByteTable, positions: [u8; 32]) -> [u8; 32] = translate(table, positions);
        fn in_turn(self, a: __m256) -> __m256 = opaque(a);
        fn add(self, a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(self, a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(self, a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(self, a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn neg_mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fnmadd_ps(a, b, c);
        fn min(self, a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn max(self, a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn sqrt(self, a: __m256) -> __m256 = _mm256_sqrt_ps(a);
        fn round(self, a: __m256) -> __m256 = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        fn floor(self, a: __m256) -> __m256 = _mm256_floor_ps(a);
        fn ceil(self, a: __m256) -> __m256 = _mm256_ceil_ps(a);
        fn and(self, a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn or(self, a: __m256, b: __m256) -> __m256 = _mm256_or_ps(a, b);
        fn xor(self, a: __m256, b: __m256) -> __m256 = _mm256_xor_ps(a, b);
        fn eq(self, a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        fn lt(self, a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        fn le(self, a: __m256, b: __m256) -> __m256 = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        fn select(self, mask: __m256, yes: __m256, no: __m256) -> __m256 = _mm256_blendv_ps(no, yes, mask);
        fn mask_and(self, a: __m256, b: __m256) -> __m256 = _mm256_and_ps(a, b);
        fn mask_or(self, a: __m256, b: __m256) -> __m256 = _mm256_or_ps(a, b);
        fn mask_not(self, a: __m256) -> __m256 = _mm256_xor_ps(a, self.with_bits(self.splat_i32(-1)));
        fn any(self, mask: __m256) -> bool = _mm256_movemask_ps(mask) != 0;
        fn splat_i32(self, value: i32) -> __m256i = _mm256_set1_epi32(value);
        fn add_i32(self, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        fn sub_i32(self, a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi32(a, b);
        fn mul_i32(self, a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        fn sub_pairs(self, a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi16(a, b);
        fn dot_pairs(self, a: __m256i, b: __m256i) -> __m256i = _mm256_madd_epi16(a, b);
        fn shl_i32(self, a: __m256i, count: u32) -> __m256i = _mm256_sllv_epi32(a, self.splat_i32(count as i32));
        fn shr_i32(self, a: __m256i, count: u32) -> __m256i = _mm256_srav_epi32(a, self.splat_i32(count as i32));
        fn to_i32(self, a: __m256) -> __m256i = _mm256_cvtps_epi32(a);
        fn to_f32(self, a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        fn to_bits(self, a: __m256) -> __m256i = _mm256_castps_si256(a);
        fn with_bits(self, a: __m256i) -> __m256 = _mm256_castsi256_ps(a);
        fn permute(self, a: __m256, positions: __m256i) -> __m256 = _mm256_permutevar8x32_ps(a, positions);
        fn look_up_bytes(self, table: &[i8; 16], positions: __m256) -> __m256 =
            self.with_bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(*table)), self.to_bits(positions)));
        fn sum_lanes(self, a: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn max_lanes(self, a: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
    }

    #[inline(always)]
    unsafe fn store_four_u8<const IN_PAIRS: bool>(self, to: [*mut u8; 4], [a, b, c, d]: [__m256; 4], codes: [u8; 2]) {
        // SAFETY: the token proves that the machine has these instructions, and the caller vouches for the places.
        unsafe {
            let bytes = _mm256_packus_epi16(levels([a, b], codes[0]), levels([c, d], codes[0]));
            let bytes = _mm256_xor_si256(bytes, _mm256_set1_epi8(codes[1].cast_signed()));
            // Packing works within each half of a vector, which has left four bytes of every value in either.
            let (low, high) = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
            for (first, pair) in [(0, _mm_unpacklo_epi32(low, high)), (2, _mm_unpackhi_epi32(low, high))] {
                if IN_PAIRS {
                    _mm_storeu_si128(to[first].cast(), pair);
                } else {
                    _mm_storeu_si64(to[first], pair);
                    _mm_storeu_si64(to[first + 1], _mm_unpackhi_epi64(pair, pair));
                }
            }
        }
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [__m256; MAX_LANES]) {
        let mut mixed = *rows;
        // SAFETY: the token proves that the machine has these instructions.
        unsafe {
            // First the 4×4 squares within each half of a vector, then the halves themselves.
            for i in [0, 4] {
                let low = [_mm256_unpacklo_ps(rows[i], rows[i + 1]), _mm256_unpacklo_ps(rows[i + 2], rows[i + 3])];
                let high = [_mm256_unpackhi_ps(rows[i], rows[i + 1]), _mm256_unpackhi_ps(rows[i + 2], rows[i + 3])];
                mixed[i] = _mm256_shuffle_ps::<0x44>(low[0], low[1]);
                mixed[i + 1] = _mm256_shuffle_ps::<0xee>(low[0], low[1]);
                mixed[i + 2] = _mm256_shuffle_ps::<0x44>(high[0], high[1]);
                mixed[i + 3] = _mm256_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for i in 0..4 {
                rows[i] = _mm256_permute2f128_ps::<0x20>(mixed[i], mixed[i + 4]);
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(mixed[i], mixed[i + 4]);
            }
        }
    }
}
