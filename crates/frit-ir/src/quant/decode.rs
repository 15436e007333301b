//! The decoder of every format, over any arithmetic.
//!
//! It unpacks four neighboring quants at a time into the four bytes of a word. Everything is inlined, as the CPU's
//! vectors require, and nothing branches on a position, which on a GPU differs between threads.

use std::ops::{Add, BitAnd, Mul, Shr};

use super::{Factor, Integers, Plane, QuantFormat};

/// A word with 1 in each byte.
const EACH_BYTE: u32 = 0x0101_0101;

/// One block of weights, or several side by side, and the arithmetic to decode it with.
pub trait Decoder {
    /// A position in the block.
    type Index: Copy
        + Add<Self::Index, Output = Self::Index>
        + Mul<usize, Output = Self::Index>
        + Shr<usize, Output = Self::Index>
        + BitAnd<usize, Output = Self::Index>;
    /// A `u32`.
    type Word: Copy;
    /// An `f32`.
    type Float: Copy;

    /// A word whose lowest 1, 2 or 4 `bytes` are those at `offset` in the block. Its other bits are arbitrary.
    ///
    /// With [`QuantFormat::alignment_padding`] added, `offset` is a multiple of `bytes`.
    fn load(&self, offset: Self::Index, bytes: usize) -> Self::Word;

    /// A constant position.
    fn index(&self, value: usize) -> Self::Index;
    /// A constant word.
    fn word(&self, value: u32) -> Self::Word;
    /// `a & b`.
    fn and(&self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// `a | b`.
    fn or(&self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// `a ^ b`.
    fn xor(&self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// `a + b`, which does not overflow.
    fn add(&self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// `a << count`.
    fn shl(&self, a: Self::Word, count: usize) -> Self::Word;
    /// `a >> count`. If the top bit of `a` is set, the bits that come in are arbitrary.
    fn shr(&self, a: Self::Word, count: Self::Index) -> Self::Word;

    /// A word of at most 24 bits, as a number.
    fn to_float(&self, a: Self::Word) -> Self::Float;
    /// The `f32` with these bits.
    fn bits_to_f32(&self, a: Self::Word) -> Self::Float;
    /// The `f16` in the lower half of a word.
    fn bits_to_f16(&self, a: Self::Word) -> Self::Float;
    /// `table[a]`.
    fn look_up(&self, a: Self::Word, table: &'static [f32; 16]) -> Self::Float;
    /// `a - b`.
    fn sub(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b`.
    fn mul(&self, a: Self::Float, b: Self::Float) -> Self::Float;
    /// `a * b + c`. Where a format has an offset its products are exact, so this may round once or twice.
    fn mul_add(&self, a: Self::Float, b: Self::Float, c: Self::Float) -> Self::Float;
}

/// What turns the levels of one group into weights: `(level - zero) * scale + offset`.
#[derive(Clone, Copy)]
pub struct Affine<F> {
    /// The level that stands for the offset.
    pub zero: F,
    /// The distance between levels.
    pub scale: F,
    /// Negative zero if there is none, which leaves every number as it is.
    pub offset: F,
}

#[inline(always)]
fn number<D: Decoder>(d: &D, value: f32) -> D::Float {
    d.bits_to_f32(d.word(value.to_bits()))
}

/// `word >> shift & mask`.
#[inline(always)]
fn extract<D: Decoder>(d: &D, word: D::Word, shift: D::Index, mask: u32) -> D::Word {
    d.and(d.shr(word, shift), d.word(mask))
}

/// The exponent of a power of two.
#[inline(always)]
fn log2(power: usize) -> usize {
    power.trailing_zeros() as usize
}

impl Plane {
    #[inline(always)]
    pub(super) fn mask(self) -> u32 {
        (1 << self.bits) - 1
    }

    /// The byte that holds a field, and the field's first bit there.
    #[inline(always)]
    pub(super) fn locate<D: Decoder>(self, d: &D, field: D::Index) -> (D::Index, D::Index) {
        let field = field + d.index(self.skipped);
        let bit = (field >> log2(self.run)) * self.bits;
        ((bit >> 3) * self.run + (field & (self.run - 1)) + d.index(self.offset), bit & 7)
    }

    /// The four fields from `first` on, one in each byte.
    #[inline(always)]
    fn four<D: Decoder>(self, d: &D, first: D::Index) -> D::Word {
        if self.run > 1 {
            let (byte, shift) = self.locate(d, first);
            return extract(d, d.load(byte, 4), shift, self.mask() * EACH_BYTE);
        }
        // They are neighbors. Move the upper two to the upper half of the word, and then every second one up a byte.
        let (bit, pair) = ((first + d.index(self.skipped)) * self.bits, (1 << (2 * self.bits)) - 1);
        let word = d.load((bit >> 5) * 4 + d.index(self.offset), 4);
        let fields = extract(d, word, bit & 31, (1 << (4 * self.bits)) - 1);
        let pairs = d.and(d.or(fields, d.shl(fields, 16 - 2 * self.bits)), d.word(pair * 0x0001_0001));
        d.and(d.or(pairs, d.shl(pairs, 8 - self.bits)), d.word(self.mask() * EACH_BYTE))
    }
}

impl Integers {
    #[inline(always)]
    fn get<D: Decoder>(self, d: &D, position: D::Index) -> D::Float {
        let (mut value, mut bits) = (d.word(if self.is_signed { 0x80 } else { 0 }), 0);
        for plane in self.planes {
            let (byte, shift) = plane.locate(d, position);
            value = d.xor(value, d.shl(extract(d, d.load(byte, 1), shift, plane.mask()), bits));
            bits += plane.bits;
        }
        d.sub(d.to_float(value), number(d, self.zero.into()))
    }
}

impl Factor {
    #[inline(always)]
    pub(super) fn get<D: Decoder>(self, d: &D, group: D::Index) -> D::Float {
        match self {
            Self::Negate => number(d, -1.0),
            Self::F16(offset) => d.bits_to_f16(d.load(d.index(offset), 2)),
            Self::F32(offset) => d.bits_to_f32(d.load(d.index(offset), 4)),
            Self::E8M0(offset) => {
                // The product of two powers that are both normal numbers, with half of the exponent each.
                let byte = d.and(d.load(d.index(offset), 1), d.word(0xff));
                let (lower, upper) = (d.shr(byte, d.index(1)), d.shr(d.add(byte, d.word(1)), d.index(1)));
                let (lower, upper) = (d.add(lower, d.word(127 - 64)), d.add(upper, d.word(127 - 64)));
                d.mul(d.bits_to_f32(d.shl(lower, 23)), d.bits_to_f32(d.shl(upper, 23)))
            }
            Self::Integer(integers) => integers.get(d, group),
            Self::SixBits(offset, array) => {
                // The first four are the low six bits of the array's four bytes. The last four have their top two bits
                // above those, and their low four in the last four bytes, which the arrays share.
                let (is_late, own) = (group >> 2, (group & 3) + d.index(offset + 4 * array));
                let low = extract(d, d.load(own + is_late * (8 - 4 * array), 1), is_late * (4 * array), 15);
                let high = extract(d, d.load(own, 1), is_late * 2 + d.index(4), 3);
                d.to_float(d.or(low, d.shl(high, 4)))
            }
        }
    }

    /// The product of `factors`, or `otherwise` if there are none.
    #[inline(always)]
    fn product<D: Decoder>(factors: &[Self], d: &D, group: D::Index, otherwise: f32) -> D::Float {
        let mut product = number(d, if factors.is_empty() { otherwise } else { 1.0 });
        for factor in factors {
            product = d.mul(product, factor.get(d, group));
        }
        product
    }
}

impl QuantFormat {
    /// That of the group which holds the weight at `position` in the block.
    #[inline(always)]
    pub fn affine<D: Decoder>(&self, d: &D, position: D::Index) -> Affine<D::Float> {
        let group = position >> log2(self.group);
        Affine {
            zero: number(d, self.quants.zero.into()),
            scale: Factor::product(self.scale, d, group, 1.0),
            offset: Factor::product(self.offset, d, group, -0.0),
        }
    }

    /// Four quants as unsigned bytes, from a position in the block that is a multiple of four.
    #[inline(always)]
    pub fn quants<D: Decoder>(&self, d: &D, first: D::Index) -> D::Word {
        let planes = self.quants.planes;
        let (mut quants, mut bits) = (planes[0].four(d, first), planes[0].bits);
        for plane in &planes[1..] {
            quants = d.or(quants, d.shl(plane.four(d, first), bits));
            bits += plane.bits;
        }
        if self.quants.is_signed { d.xor(quants, d.word(0x80 * EACH_BYTE)) } else { quants }
    }

    /// The weight that one `byte` of [`QuantFormat::quants`] stands for.
    #[inline(always)]
    pub fn weight<D: Decoder>(&self, d: &D, quants: D::Word, byte: usize, affine: &Affine<D::Float>) -> D::Float {
        let quant = extract(d, quants, d.index(8 * byte), 0xff);
        let level = match self.levels {
            Some(levels) => d.look_up(quant, levels),
            None => d.to_float(quant),
        };
        d.mul_add(d.sub(level, affine.zero), affine.scale, affine.offset)
    }

    /// Decodes whole `blocks` into `weights`, as many as both have.
    #[inline]
    pub fn decode(&self, blocks: &[u8], weights: &mut [f32]) {
        for (block, weights) in blocks.chunks_exact(self.bytes).zip(weights.chunks_exact_mut(self.block)) {
            let d = &Block(block);
            for (group, weights) in weights.chunks_exact_mut(self.group).enumerate() {
                let affine = self.affine(d, group * self.group);
                for (index, four) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let quants = self.quants(d, group * self.group + 4 * index);
                    *four = [0, 1, 2, 3].map(|byte| self.weight(d, quants, byte, &affine));
                }
            }
        }
    }
}

/// One block, in plain arithmetic.
pub(super) struct Block<'a>(pub &'a [u8]);

macro_rules! arithmetic {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

impl Decoder for Block<'_> {
    type Index = usize;
    type Word = u32;
    type Float = f32;

    #[inline(always)]
    fn load(&self, offset: usize, bytes: usize) -> u32 {
        let mut word = [0; 4];
        word[..bytes].copy_from_slice(&self.0[offset..offset + bytes]);
        u32::from_le_bytes(word)
    }

    arithmetic! {
        index(value: usize) -> usize = value;
        word(value: u32) -> u32 = value;
        and(a: u32, b: u32) -> u32 = a & b;
        or(a: u32, b: u32) -> u32 = a | b;
        xor(a: u32, b: u32) -> u32 = a ^ b;
        add(a: u32, b: u32) -> u32 = a + b;
        shl(a: u32, count: usize) -> u32 = a << count;
        shr(a: u32, count: usize) -> u32 = a >> count;
        to_float(a: u32) -> f32 = a as f32;
        bits_to_f32(a: u32) -> f32 = f32::from_bits(a);
        bits_to_f16(a: u32) -> f32 = half::f16::from_bits(a as u16).to_f32();
        look_up(a: u32, table: &'static [f32; 16]) -> f32 = table[a as usize % 16];
        sub(a: f32, b: f32) -> f32 = a - b;
        mul(a: f32, b: f32) -> f32 = a * b;
        mul_add(a: f32, b: f32, c: f32) -> f32 = a * b + c;
    }
}
