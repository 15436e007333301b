//! The arithmetic of the quantized formats' decoder, with one column's block in each lane.

use frit_ir::quant::Decoder;

use crate::Simd;

/// The same block of `N` vectors of columns. Words are held as the bits of floats.
pub(super) struct BlockDecoder<S, const N: usize> {
    s: S,
    columns: [*const f32; N],
    /// The elements from each of `columns` to the block's first word.
    start: usize,
    /// The elements between the block's words.
    stride: usize,
    /// The bytes in front of the block in its first word.
    padding: usize,
}

impl<S: Simd, const N: usize> BlockDecoder<S, N> {
    /// # Safety
    /// While it lives, a vector must be readable at each word of the padded block. It may only decode positions within
    /// a block of the format that was packed there.
    #[inline(always)]
    pub unsafe fn new(s: S, columns: [*const f32; N], start: usize, stride: usize, padding: usize) -> Self {
        Self { s, columns, start, stride, padding }
    }
}

/// Defines methods that apply an expression to each vector of the arguments in brackets.
macro_rules! lanewise {
    ($s:ident; $($name:ident[$($vectors:ident),*]($($scalar:ident: $type:ty),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($vectors: [S::F32; N],)* $($scalar: $type),*) -> [S::F32; N] {
            let $s = self.s;
            let mut results = [$s.zero(); N];
            for (_v, result) in results.iter_mut().enumerate() {
                $(let $vectors = $vectors[_v];)*
                *result = $body;
            }
            results
        }
    )*};
}

impl<S: Simd, const N: usize> Decoder for BlockDecoder<S, N> {
    type Index = usize;
    type Word = [S::F32; N];
    type Float = [S::F32; N];

    #[inline(always)]
    fn load(&self, offset: usize, bytes: usize) -> [S::F32; N] {
        let (offset, mut words) = (offset + self.padding, [self.s.zero(); N]);
        for (word, column) in words.iter_mut().zip(&self.columns) {
            // SAFETY: the decoder only asks for bytes of the block, whose words `new` was promised to be readable.
            *word = unsafe { self.s.load(column.add(self.start + offset / 4 * self.stride)) };
        }
        if bytes == 4 { words } else { self.shr(words, offset % 4 * 8) }
    }

    #[inline(always)]
    fn index(&self, value: usize) -> usize {
        value
    }

    #[inline(always)]
    fn word(&self, value: u32) -> [S::F32; N] {
        [word(self.s, value); N]
    }

    lanewise! { s;
        and[a, b]() = s.and(a, b);
        or[a, b]() = s.or(a, b);
        xor[a, b]() = s.xor(a, b);
        add[a, b]() = s.with_bits(s.add_i32(s.to_bits(a), s.to_bits(b)));
        shl[a](count: usize) = s.with_bits(s.shl_i32(s.to_bits(a), count as u32));
        shr[a](count: usize) = s.with_bits(s.shr_i32(s.to_bits(a), count as u32));
        to_float[a]() = s.to_f32(s.to_bits(a));
        bits_to_f32[a]() = a;
        bits_to_f16[a]() = widen_f16(s, a);
        look_up[a](table: &'static [f32; 16]) = look_up(s, a, table);
        sub[a, b]() = s.sub(a, b);
        mul[a, b]() = s.mul(a, b);
        mul_add[a, b, c]() = s.mul_add(a, b, c);
    }
}

#[inline(always)]
fn word<S: Simd>(s: S, bits: u32) -> S::F32 {
    s.with_bits(s.splat_i32(bits.cast_signed()))
}

/// The `f16` in the lower half of each lane. Small scales are often subnormal, so no step takes a subnormal `f32`.
#[inline(always)]
fn widen_f16<S: Simd>(s: S, bits: S::F32) -> S::F32 {
    let magnitude = s.to_bits(s.and(bits, word(s, 0x7fff)));
    let (count, moved) = (s.to_f32(magnitude), s.shl_i32(magnitude, 13));
    let normal = s.with_bits(s.add_i32(moved, s.splat_i32((127 - 15) << 23)));
    let finite = s.select(s.lt(count, s.splat(1024.0)), s.mul(count, s.splat(1.0 / 16_777_216.0)), normal);
    let size = s.select(s.lt(count, s.splat(31744.0)), finite, s.or(s.with_bits(moved), s.splat(f32::INFINITY)));
    s.or(size, s.and(s.with_bits(s.shl_i32(s.to_bits(bits), 16)), s.splat(-0.0)))
}

/// `table[quant]`, from one permutation for each vector that the table fills.
#[inline(always)]
fn look_up<S: Simd>(s: S, quants: S::F32, table: &[f32; 16]) -> S::F32 {
    let (lanes, number) = (s.to_bits(s.and(quants, word(s, S::LANES as u32 - 1))), s.to_f32(s.to_bits(quants)));
    let mut levels = s.zero();
    for part in 0..table.len() / S::LANES {
        // SAFETY: the table has this many whole vectors.
        let found = s.permute(unsafe { s.load(table.as_ptr().add(part * S::LANES)) }, lanes);
        levels =
            if part == 0 { found } else { s.select(s.lt(number, s.splat((part * S::LANES) as f32)), levels, found) };
    }
    levels
}
