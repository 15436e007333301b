//! What a depthwise loop's input holds, and how it is multiplied.

use std::array::from_fn;

use super::SPAN;
use crate::conv::{Bytes, Output};
use crate::math::centered;
use crate::simd::MAX_LANES;
use crate::{Rounding, Simd};

/// The channels that [`Pairs`] looks its inputs up in.
pub const BLOCK: usize = 16;

pub trait Elements: Copy {
    const SIZE: isize;
    /// Whether it has loops for filters that are not three taps wide.
    const TAKES_ANY_WIDTH: bool = true;

    /// How many vectors of weights a vector of outputs has for each tap.
    #[inline(always)]
    fn parts(self) -> usize {
        1
    }

    /// What gives, from the start of a pixel, the inputs for one part of the weights of the vector at `channel`.
    ///
    /// # Safety
    /// It must only be given readable pixels, which have that vector.
    unsafe fn reader<S: Simd>(self, s: S, channel: usize, part: usize) -> impl Fn(*const u8) -> S::F32;

    #[inline(always)]
    fn mul_add<S: Simd>(self, s: S, inputs: S::F32, weights: S::F32, sums: S::F32) -> S::F32 {
        s.mul_add(inputs, weights, sums)
    }

    /// The results for the sums of the vector that starts at `channel`.
    ///
    /// # Safety
    /// The output must have those channels.
    #[inline(always)]
    unsafe fn scale<S: Simd>(self, _: S, _sums: &mut [S::F32; SPAN], _channel: usize) {}

    /// What makes bytes of the results while they are in registers.
    #[inline(always)]
    fn rounding(self, output: &Output<'_>) -> Option<Rounding> {
        output.epilogue.codes().filter(|_| Self::SIZE == 1)
    }

    /// Whether the results are rounded to `bf16` there, which is then all that they wait for.
    #[inline(always)]
    fn narrows(self, output: &Output<'_>) -> bool {
        Self::SIZE == 2 && output.epilogue.only_narrows()
    }
}

#[derive(Clone, Copy)]
pub struct Floats;

impl Elements for Floats {
    const SIZE: isize = 4;

    #[inline(always)]
    unsafe fn reader<S: Simd>(self, s: S, channel: usize, _: usize) -> impl Fn(*const u8) -> S::F32 {
        #[inline(always)]
        // SAFETY: the pixel has this vector of `f32`.
        move |pixel| unsafe { s.load(pixel.cast::<f32>().add(channel)) }
    }
}

#[derive(Clone, Copy)]
pub struct Bf16;

impl Elements for Bf16 {
    const SIZE: isize = 2;

    #[inline(always)]
    unsafe fn reader<S: Simd>(self, s: S, channel: usize, _: usize) -> impl Fn(*const u8) -> S::F32 {
        #[inline(always)]
        // SAFETY: the pixel has this vector of `bf16`.
        move |pixel| unsafe { s.load_bf16(pixel.cast::<u16>().add(channel)) }
    }
}

/// Bytes. Unless they are `SHIFTED` by a zero point or a sign, as they never need be after a ReLU, a load takes an instruction less.
#[derive(Clone, Copy)]
pub struct Levels<const SHIFTED: bool>(pub Bytes);

impl<const SHIFTED: bool> Elements for Levels<SHIFTED> {
    const SIZE: isize = 1;

    #[inline(always)]
    unsafe fn reader<S: Simd>(self, s: S, channel: usize, _: usize) -> impl Fn(*const u8) -> S::F32 {
        #[inline(always)]
        move |pixel| {
            // SAFETY: the pixel has this vector's bytes.
            let bytes = unsafe { s.load_u8(pixel.add(channel), S::LANES) };
            if SHIFTED { centered(s, bytes, self.0.zero as f32, self.0.codes.are_signed) } else { s.to_f32(bytes) }
        }
    }

    #[inline(always)]
    unsafe fn scale<S: Simd>(self, s: S, sums: &mut [S::F32; SPAN], channel: usize) {
        let Bytes { codes, scales, .. } = self.0;
        // SAFETY: there is one scale, or one for each channel.
        let scales = unsafe { if codes.scale_stride == 0 { s.splat(*scales) } else { s.load(scales.add(channel)) } };
        for sum in sums {
            *sum = s.mul(*sum, scales);
        }
    }
}

/// Bytes in narrow groups. Each lane takes its own group's inputs two at a time, as `i16`, and sums in `i32`.
#[derive(Clone, Copy)]
pub struct Pairs<'a, const SHIFTED: bool> {
    pub bytes: Bytes,
    pub first_pairs: &'a FirstPairs,
}

/// For each output of a [`BLOCK`], the byte shuffle that widens the first two inputs of its group.
#[derive(Debug)]
pub struct FirstPairs([u32; BLOCK]);

impl FirstPairs {
    pub fn new(group_channels: usize) -> Self {
        let first = |output: usize| (output - output % group_channels) as u8;
        Self(from_fn(|output| u32::from_le_bytes([first(output), 0x80, first(output) + 1, 0x80])))
    }
}

impl<const SHIFTED: bool> Elements for Pairs<'_, SHIFTED> {
    const SIZE: isize = 1;
    const TAKES_ANY_WIDTH: bool = false;

    #[inline(always)]
    fn parts(self) -> usize {
        self.bytes.codes.group_channels / 2
    }

    #[inline(always)]
    unsafe fn reader<S: Simd>(self, s: S, channel: usize, part: usize) -> impl Fn(*const u8) -> S::F32 {
        const { assert!(BLOCK.is_multiple_of(MAX_LANES)) };
        let (both, flip) =
            (|half: i32| s.splat_i32(half * 0x1_0001), if self.bytes.codes.are_signed { 0x80 } else { 0 });
        // SAFETY: the channels are whole blocks, so each vector lies in one.
        let first_pairs = unsafe { s.load(self.first_pairs.0.as_ptr().add(channel % BLOCK).cast()) };
        let positions = s.with_bits(s.add_i32(s.to_bits(first_pairs), both(2 * part as i32)));
        let (flip, zero) = (s.with_bits(both(flip)), both(self.bytes.zero + flip));
        #[inline(always)]
        move |pixel| {
            // SAFETY: the pixel has the vector's whole block.
            let pairs = s.look_up_bytes(unsafe { &*pixel.add(channel - channel % BLOCK).cast() }, positions);
            if SHIFTED { s.with_bits(s.sub_pairs(s.to_bits(s.xor(pairs, flip)), zero)) } else { pairs }
        }
    }

    #[inline(always)]
    fn mul_add<S: Simd>(self, s: S, inputs: S::F32, weights: S::F32, sums: S::F32) -> S::F32 {
        let products = s.dot_pairs(s.to_bits(inputs), s.to_bits(weights));
        s.in_turn(s.with_bits(s.add_i32(s.to_bits(sums), products)))
    }

    #[inline(always)]
    unsafe fn scale<S: Simd>(self, s: S, sums: &mut [S::F32; SPAN], channel: usize) {
        for sum in &mut *sums {
            *sum = s.to_f32(s.to_bits(*sum));
        }
        // SAFETY: the output has those channels.
        unsafe { Levels::<SHIFTED>(self.bytes).scale(s, sums, channel) }
    }
}
