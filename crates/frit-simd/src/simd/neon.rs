//! Four lanes, on 64-bit Arm.

use std::arch::aarch64::*;
use std::arch::asm;

use super::{MAX_LANES, Simd};

/// Proof that the machine has Arm's Advanced SIMD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

// SAFETY: only `detect` makes the token, and its vectors have `LANES` lanes.
unsafe impl Simd for Neon {
    const NAME: &'static str = "neon";
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    type F32 = float32x4_t;
    type I32 = int32x4_t;
    type Mask = uint32x4_t;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    accesses! {
        fn load(self, from: *const f32) -> float32x4_t = from.cast::<float32x4_t>().read_unaligned();
        fn load_bf16(self, from: *const u16) -> float32x4_t =
            vreinterpretq_f32_u32(vshll_n_u16::<16>(from.cast::<uint16x4_t>().read_unaligned()));
        fn load_f16(self, from: *const u16) -> float32x4_t = {
            let narrow = from.cast::<uint16x4_t>().read_unaligned();
            let wide: float32x4_t;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
            wide
        };
        fn store(self, to: *mut f32, value: float32x4_t) = to.cast::<float32x4_t>().write_unaligned(value);
        fn store_f16(self, to: *mut u16, value: float32x4_t) = {
            let narrow: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) value, options(pure, nomem, nostack));
            to.cast::<uint16x4_t>().write_unaligned(narrow);
        };
        fn store_bf16(self, to: *mut u16, value: float32x4_t) =
            to.cast::<uint16x4_t>().write_unaligned(vshrn_n_u32::<16>(vreinterpretq_u32_f32(value)));
    }

    intrinsics! {
        fn splat(self, value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn add(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vaddq_f32(a, b);
        fn sub(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vsubq_f32(a, b);
        fn mul(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vmulq_f32(a, b);
        fn div(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vdivq_f32(a, b);
        fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
        fn neg_mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmsq_f32(c, a, b);
        fn min(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vminq_f32(a, b);
        fn max(self, a: float32x4_t, b: float32x4_t) -> float32x4_t = vmaxq_f32(a, b);
        fn sqrt(self, a: float32x4_t) -> float32x4_t = vsqrtq_f32(a);
        fn round(self, a: float32x4_t) -> float32x4_t = vrndnq_f32(a);
        fn floor(self, a: float32x4_t) -> float32x4_t = vrndmq_f32(a);
        fn ceil(self, a: float32x4_t) -> float32x4_t = vrndpq_f32(a);
        fn and(self, a: float32x4_t, b: float32x4_t) -> float32x4_t =
            self.with_bits(vandq_s32(self.to_bits(a), self.to_bits(b)));
        fn or(self, a: float32x4_t, b: float32x4_t) -> float32x4_t =
            self.with_bits(vorrq_s32(self.to_bits(a), self.to_bits(b)));
        fn xor(self, a: float32x4_t, b: float32x4_t) -> float32x4_t =
            self.with_bits(veorq_s32(self.to_bits(a), self.to_bits(b)));
        fn eq(self, a: float32x4_t, b: float32x4_t) -> uint32x4_t = vceqq_f32(a, b);
        fn lt(self, a: float32x4_t, b: float32x4_t) -> uint32x4_t = vcltq_f32(a, b);
        fn le(self, a: float32x4_t, b: float32x4_t) -> uint32x4_t = vcleq_f32(a, b);
        fn select(self, mask: uint32x4_t, yes: float32x4_t, no: float32x4_t) -> float32x4_t = vbslq_f32(mask, yes, no);
        fn mask_and(self, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vandq_u32(a, b);
        fn mask_or(self, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t = vorrq_u32(a, b);
        fn mask_not(self, a: uint32x4_t) -> uint32x4_t = vmvnq_u32(a);
        fn any(self, mask: uint32x4_t) -> bool = vmaxvq_u32(mask) != 0;
        fn splat_i32(self, value: i32) -> int32x4_t = vdupq_n_s32(value);
        fn add_i32(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vaddq_s32(a, b);
        fn sub_i32(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vsubq_s32(a, b);
        fn mul_i32(self, a: int32x4_t, b: int32x4_t) -> int32x4_t = vmulq_s32(a, b);
        fn shl_i32(self, a: int32x4_t, count: u32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(count as i32));
        fn shr_i32(self, a: int32x4_t, count: u32) -> int32x4_t = vshlq_s32(a, vdupq_n_s32(-(count as i32)));
        fn to_i32(self, a: float32x4_t) -> int32x4_t = vcvtnq_s32_f32(a);
        fn to_f32(self, a: int32x4_t) -> float32x4_t = vcvtq_f32_s32(a);
        fn to_bits(self, a: float32x4_t) -> int32x4_t = vreinterpretq_s32_f32(a);
        fn with_bits(self, a: int32x4_t) -> float32x4_t = vreinterpretq_f32_s32(a);
        fn look_up_bytes(self, table: &[i8; 16], positions: float32x4_t) -> float32x4_t =
            vreinterpretq_f32_s8(vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_f32(positions)));
        fn sum_lanes(self, a: float32x4_t) -> f32 = vaddvq_f32(a);
        fn max_lanes(self, a: float32x4_t) -> f32 = vmaxvq_f32(a);
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [float32x4_t; MAX_LANES]) {
        // SAFETY: the token proves that the machine has these instructions.
        unsafe {
            let low = [vzip1q_f32(rows[0], rows[2]), vzip1q_f32(rows[1], rows[3])];
            let high = [vzip2q_f32(rows[0], rows[2]), vzip2q_f32(rows[1], rows[3])];
            rows[0] = vzip1q_f32(low[0], low[1]);
            rows[1] = vzip2q_f32(low[0], low[1]);
            rows[2] = vzip1q_f32(high[0], high[1]);
            rows[3] = vzip2q_f32(high[0], high[1]);
        }
    }
}
