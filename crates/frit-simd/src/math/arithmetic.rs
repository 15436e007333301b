//! The operations that vector math is written in, on one vector or on several at once.

use crate::Simd;

/// Two vectors that are treated as one.
///
/// A function such as GELU is one long chain of dependent instructions, and a core looks too few instructions ahead to
/// overlap enough of those chains by itself. Running it on pairs, or pairs of pairs, interleaves them in the code.
#[derive(Clone, Copy, Debug)]
pub struct Pair<A>(pub A);

/// Declares the operations, with arguments that are vectors before the semicolon and numbers after it.
macro_rules! operations {
    ($(fn $name:ident($($vector:ident: $kind:ident),*; $($number:ident: $type:ty),*) -> $result:ident;)*) => {
        /// The part of [`Simd`] that works lane by lane, which a [`Pair`] has too.
        pub trait Arithmetic: Copy {
            /// A vector of `f32`.
            type F32: Copy;
            /// A vector of `i32`.
            type I32: Copy;
            /// One truth value for each lane.
            type Mask: Copy;
            $(
                #[doc = concat!("[`Simd::", stringify!($name), "`].")]
                fn $name(self, $($vector: Self::$kind,)* $($number: $type),*) -> Self::$result;
            )*
            /// `function(x)` in the lanes where `rare` is true, one by one, and `usual` in the others.
            fn patch(self, rare: Self::Mask, function: fn(f32) -> f32, x: Self::F32, usual: Self::F32) -> Self::F32;
        }

        impl<S: Simd> Arithmetic for S {
            type F32 = S::F32;
            type I32 = S::I32;
            type Mask = S::Mask;
            $(
                #[inline(always)]
                fn $name(self, $($vector: S::$kind,)* $($number: $type),*) -> S::$result {
                    Simd::$name(self, $($vector,)* $($number),*)
                }
            )*
            #[inline(always)]
            fn patch(self, rare: S::Mask, function: fn(f32) -> f32, x: S::F32, usual: S::F32) -> S::F32 {
                #[cold]
                fn apply(function: fn(f32) -> f32, lanes: &mut [f32]) {
                    lanes.iter_mut().for_each(|lane| *lane = function(*lane));
                }
                if !self.any(rare) {
                    return usual;
                }
                let mut lanes = self.to_array(x);
                apply(function, &mut lanes[..S::LANES]);
                // SAFETY: `lanes` holds any vector.
                Simd::select(self, rare, unsafe { self.load(lanes.as_ptr()) }, usual)
            }
        }

        impl<A: Arithmetic> Arithmetic for Pair<A> {
            type F32 = [A::F32; 2];
            type I32 = [A::I32; 2];
            type Mask = [A::Mask; 2];
            $(
                #[inline(always)]
                fn $name(self, $($vector: Self::$kind,)* $($number: $type),*) -> Self::$result {
                    [self.0.$name($($vector[0],)* $($number),*), self.0.$name($($vector[1],)* $($number),*)]
                }
            )*
            #[inline(always)]
            fn patch(self, rare: Self::Mask, function: fn(f32) -> f32, x: Self::F32, usual: Self::F32) -> Self::F32 {
                [self.0.patch(rare[0], function, x[0], usual[0]), self.0.patch(rare[1], function, x[1], usual[1])]
            }
        }
    };
}

operations! {
    fn splat(; value: f32) -> F32;
    fn zero(;) -> F32;
    fn in_turn(a: F32;) -> F32;
    fn add(a: F32, b: F32;) -> F32;
    fn sub(a: F32, b: F32;) -> F32;
    fn mul(a: F32, b: F32;) -> F32;
    fn div(a: F32, b: F32;) -> F32;
    fn mul_add(a: F32, b: F32, c: F32;) -> F32;
    fn neg_mul_add(a: F32, b: F32, c: F32;) -> F32;
    fn min(a: F32, b: F32;) -> F32;
    fn max(a: F32, b: F32;) -> F32;
    fn sqrt(a: F32;) -> F32;
    fn neg(a: F32;) -> F32;
    fn abs(a: F32;) -> F32;
    fn round(a: F32;) -> F32;
    fn floor(a: F32;) -> F32;
    fn ceil(a: F32;) -> F32;
    fn scale_by_pow2(a: F32, n: F32;) -> F32;
    fn and(a: F32, b: F32;) -> F32;
    fn or(a: F32, b: F32;) -> F32;
    fn xor(a: F32, b: F32;) -> F32;
    fn eq(a: F32, b: F32;) -> Mask;
    fn lt(a: F32, b: F32;) -> Mask;
    fn le(a: F32, b: F32;) -> Mask;
    fn select(mask: Mask, yes: F32, no: F32;) -> F32;
    fn splat_i32(; value: i32) -> I32;
    fn sub_i32(a: I32, b: I32;) -> I32;
    fn shl_i32(a: I32; count: u32) -> I32;
    fn shr_i32(a: I32; count: u32) -> I32;
    fn to_i32(a: F32;) -> I32;
    fn to_f32(a: I32;) -> F32;
    fn to_bits(a: F32;) -> I32;
    fn with_bits(a: I32;) -> F32;
}
