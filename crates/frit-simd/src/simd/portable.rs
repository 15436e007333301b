//! Four lanes in plain Rust, which the compiler maps to whatever vectors the target always has.

use half::{bf16, f16};

use super::{MAX_LANES, Simd};

type Floats = [f32; 4];
type Integers = [i32; 4];
type Truths = [bool; 4];

/// The instruction set that every machine has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

/// Defines methods by what they do to one lane of each argument.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            let lane = |i: usize| {
                $(let $argument = $argument[i];)*
                $body
            };
            [lane(0), lane(1), lane(2), lane(3)]
        }
    )*};
}

// SAFETY: plain Rust runs on any machine, and its vectors have `LANES` lanes.
unsafe impl Simd for Portable {
    const NAME: &'static str = "portable";
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    type F32 = Floats;
    type I32 = Integers;
    type Mask = Truths;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    accesses! {
        fn load(self, from: *const f32) -> Floats = from.cast::<Floats>().read_unaligned();
        fn load_bf16(self, from: *const u16) -> Floats =
            from.cast::<[u16; 4]>().read_unaligned().map(|bits| f32::from_bits(u32::from(bits) << 16));
        fn load_f16(self, from: *const u16) -> Floats = from.cast::<[f16; 4]>().read_unaligned().map(f16::to_f32);
        fn store(self, to: *mut f32, value: Floats) = to.cast::<Floats>().write_unaligned(value);
        fn store_f16(self, to: *mut u16, value: Floats) =
            to.cast::<[f16; 4]>().write_unaligned(value.map(f16::from_f32));
        fn store_bf16(self, to: *mut u16, value: Floats) =
            to.cast::<[bf16; 4]>().write_unaligned(value.map(|lane| bf16::from_bits((lane.to_bits() >> 16) as u16)));
    }

    lanewise! {
        fn add(a: Floats, b: Floats) -> Floats = a + b;
        fn sub(a: Floats, b: Floats) -> Floats = a - b;
        fn mul(a: Floats, b: Floats) -> Floats = a * b;
        fn div(a: Floats, b: Floats) -> Floats = a / b;
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = a * b + c;
        fn neg_mul_add(a: Floats, b: Floats, c: Floats) -> Floats = c - a * b;
        fn min(a: Floats, b: Floats) -> Floats = if a < b { a } else { b };
        fn max(a: Floats, b: Floats) -> Floats = if a > b { a } else { b };
        fn sqrt(a: Floats) -> Floats = a.sqrt();
        fn round(a: Floats) -> Floats = round(a);
        fn floor(a: Floats) -> Floats = a.floor();
        fn ceil(a: Floats) -> Floats = a.ceil();
        fn and(a: Floats, b: Floats) -> Floats = f32::from_bits(a.to_bits() & b.to_bits());
        fn or(a: Floats, b: Floats) -> Floats = f32::from_bits(a.to_bits() | b.to_bits());
        fn xor(a: Floats, b: Floats) -> Floats = f32::from_bits(a.to_bits() ^ b.to_bits());
        fn eq(a: Floats, b: Floats) -> Truths = a == b;
        fn lt(a: Floats, b: Floats) -> Truths = a < b;
        fn le(a: Floats, b: Floats) -> Truths = a <= b;
        fn select(mask: Truths, yes: Floats, no: Floats) -> Floats = if mask { yes } else { no };
        fn mask_and(a: Truths, b: Truths) -> Truths = a & b;
        fn mask_or(a: Truths, b: Truths) -> Truths = a | b;
        fn mask_not(a: Truths) -> Truths = !a;
        fn add_i32(a: Integers, b: Integers) -> Integers = a.wrapping_add(b);
        fn sub_i32(a: Integers, b: Integers) -> Integers = a.wrapping_sub(b);
        fn mul_i32(a: Integers, b: Integers) -> Integers = a.wrapping_mul(b);
        fn to_i32(a: Floats) -> Integers = round(a) as i32;
        fn to_f32(a: Integers) -> Floats = a as f32;
        fn to_bits(a: Floats) -> Integers = a.to_bits().cast_signed();
        fn with_bits(a: Integers) -> Floats = f32::from_bits(a.cast_unsigned());
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; 4]
    }

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Integers {
        [value; 4]
    }

    #[inline(always)]
    fn shl_i32(self, a: Integers, count: u32) -> Integers {
        a.map(|lane| lane << count)
    }

    #[inline(always)]
    fn shr_i32(self, a: Integers, count: u32) -> Integers {
        a.map(|lane| lane >> count)
    }

    #[inline(always)]
    fn any(self, mask: Truths) -> bool {
        mask != [false; 4]
    }

    #[inline(always)]
    fn sum_lanes(self, a: Floats) -> f32 {
        (a[0] + a[2]) + (a[1] + a[3])
    }

    #[inline(always)]
    fn max_lanes(self, a: Floats) -> f32 {
        a[0].max(a[2]).max(a[1].max(a[3]))
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [Floats; MAX_LANES]) {
        let [a, b, c, d, ..] = *rows;
        for i in 0..4 {
            rows[i] = [a[i], b[i], c[i], d[i]];
        }
    }
}

/// Rounds to even without the library call that `round_ties_even` is on baseline x86-64.
#[inline(always)]
fn round(a: f32) -> f32 {
    // From here up, every `f32` is a whole number.
    const WHOLE: f32 = 8_388_608.0;
    if a.abs() < WHOLE { ((a.abs() + WHOLE) - WHOLE).copysign(a) } else { a }
}
