//! Sixteen lanes in plain Rust, so that tests meet AVX-512's tile shapes on machines without it.
//!
//! Operations are deliberately not inlined: speed does not matter here, and compile time does.

use std::array::from_fn;

use half::f16;

use super::{MAX_LANES, Simd};

type Floats = [f32; MAX_LANES];
type Integers = [i32; MAX_LANES];
type Truths = [bool; MAX_LANES];

/// A stand-in for AVX-512, with its lanes, its registers and its rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Emulated;

/// Defines methods by what they do to one lane of each argument.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|i| {
                $(let $argument = $argument[i];)*
                $body
            })
        }
    )*};
}

/// Defines methods that work on whole vectors.
macro_rules! whole {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

/// Defines methods that read or write through a pointer.
macro_rules! accesses {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(never)]
        unsafe fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: a whole vector is valid there.
            unsafe { $body }
        }
    )*};
}

// SAFETY: plain Rust runs on any machine, and its vectors have `LANES` lanes.
unsafe impl Simd for Emulated {
    const NAME: &'static str = "emulated";
    const LANES: usize = MAX_LANES;
    const REGISTERS: usize = 32;

    type F32 = Floats;
    type I32 = Integers;
    type Mask = Truths;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    accesses! {
        fn load(from: *const f32) -> Floats = from.cast::<Floats>().read_unaligned();
        fn load_partial(from: *const f32, count: usize) -> Floats = {
            assert!(count <= MAX_LANES);
            from_fn(|i| if i < count { from.add(i).read_unaligned() } else { 0.0 })
        };
        fn load_bf16(from: *const u16) -> Floats =
            from_fn(|i| f32::from_bits(u32::from(from.add(i).read_unaligned()) << 16));
        fn load_f16(from: *const u16) -> Floats = from_fn(|i| f16::from_bits(from.add(i).read_unaligned()).to_f32());
        fn store_u8(to: *mut u8, value: Floats, codes: [u8; 2], count: usize) =
            (0..count).for_each(|i| *to.add(i) = (value[i].round_ties_even() + f32::from(codes[0])) as u8 ^ codes[1]);
        fn store(to: *mut f32, value: Floats) = to.cast::<Floats>().write_unaligned(value);
        fn store_partial(to: *mut f32, value: Floats, count: usize) =
            to.cast::<u8>().copy_from_nonoverlapping(value.as_ptr().cast(), size_of_val(&value[..count]));
        fn store_f16(to: *mut u16, value: Floats) =
            to.cast::<[f16; MAX_LANES]>().write_unaligned(value.map(f16::from_f32));
        fn store_bf16(to: *mut u16, value: Floats) =
            to.cast::<[u16; MAX_LANES]>().write_unaligned(value.map(|lane| (lane.to_bits() >> 16) as u16));
    }

    lanewise! {
        fn add(a: Floats, b: Floats) -> Floats = a + b;
        fn sub(a: Floats, b: Floats) -> Floats = a - b;
        fn mul(a: Floats, b: Floats) -> Floats = a * b;
        fn div(a: Floats, b: Floats) -> Floats = a / b;
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = a.mul_add(b, c);
        fn neg_mul_add(a: Floats, b: Floats, c: Floats) -> Floats = (-a).mul_add(b, c);
        fn min(a: Floats, b: Floats) -> Floats = if a < b { a } else { b };
        fn max(a: Floats, b: Floats) -> Floats = if a > b { a } else { b };
        fn sqrt(a: Floats) -> Floats = a.sqrt();
        fn round(a: Floats) -> Floats = a.round_ties_even();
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
        fn to_i32(a: Floats) -> Integers =
            if a.abs() < -(i32::MIN as f32) { a.round_ties_even() as i32 } else { i32::MIN };
        fn to_f32(a: Integers) -> Floats = a as f32;
        fn to_bits(a: Floats) -> Integers = a.to_bits().cast_signed();
        fn with_bits(a: Integers) -> Floats = f32::from_bits(a.cast_unsigned());
    }

    whole! {
        fn splat(value: f32) -> Floats = [value; MAX_LANES];
        fn splat_i32(value: i32) -> Integers = [value; MAX_LANES];
        fn shl_i32(a: Integers, count: u32) -> Integers = a.map(|lane| lane << count);
        fn shr_i32(a: Integers, count: u32) -> Integers = a.map(|lane| lane >> count);
        fn any(mask: Truths) -> bool = mask.contains(&true);
        fn sum_lanes(a: Floats) -> f32 = a.iter().sum();
        fn max_lanes(a: Floats) -> f32 = a.into_iter().fold(a[0], |a, b| if a > b { a } else { b });
        fn transpose(rows: &mut [Floats; MAX_LANES]) -> () = *rows = from_fn(|i| from_fn(|j| rows[j][i]));
    }
}
