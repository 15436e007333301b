//! One layout that every format with integer levels is repacked into, so that a kernel need only know the bits of a quant.
//!
//! A *panel* is a few rows of weights, which are columns of the result. Their 32-bit words take turns, so one load gives the
//! same word of all. A *unit* is [`UNIT`] weights of a row, as eight *quads* of four neighbors, and takes one word for each
//! bit of a quant. Byte `j` of a word belongs to weight `j` of some quads:
//!
//! | Bits | The unit's words, and the quads in each from its lowest bits on |
//! |---|---|
//! | 8 | One quad each, in two's complement |
//! | 4 | Two quads each |
//! | 5, 6 | Four words as for 4 bits. Then the top bit of eight quads in a word, or the top two bits of four in each of two |
//! | 2 | Four quads each |
//! | 3 | Two words as for 2 bits. Then the top bit of eight quads in a word |
//!
//! The quants of all panels come first. Each kind of factor follows in an array `[panels, spans, width]` of its own.

use std::array::from_fn;
use std::ops::Range;

use half::{bf16, f16};

use super::{Decoder, Factor, QuantFormat};
use crate::DType;

/// The weights of a unit.
pub const UNIT: usize = 32;

/// What the arrays are aligned to, in bytes.
const ALIGNMENT: usize = 64;

/// The bytes of the largest block of any format, with its padding.
const MOST_BYTES: usize = 296;

/// One number for each few weights of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Factors {
    /// `f32`, `f16`, `bf16` or `i8`.
    pub dtype: DType,
    /// The neighboring weights that share one: a power of two.
    pub span: usize,
    /// The byte where the array starts.
    pub start: usize,
}

/// The layout of some matrices: `weight = (level - zero) * scales[0] * scales[1] + offsets[0] * offsets[1]`.
#[derive(Clone, Debug)]
pub struct Panels {
    format: &'static QuantFormat,
    /// The bits of a quant: 2, 3, 4, 5, 6 or 8.
    pub bits: usize,
    /// What each quant of four bits stands for, if not for itself.
    pub levels: Option<[i8; 16]>,
    /// What is subtracted from each level.
    pub zero: i32,
    /// The rows of a panel: 4, 8, 16 or 32.
    pub width: usize,
    /// The number of panels.
    pub count: usize,
    /// The weights of a row.
    pub depth: usize,
    /// The float of each block, and the integer of each group. One that is missing is 1.
    pub scales: [Option<Factors>; 2],
    /// The same. Without the first there is no offset.
    pub offsets: [Option<Factors>; 2],
    /// The size of it all.
    pub bytes: usize,
}

impl Factor {
    pub(super) fn is_integer(&self) -> bool {
        matches!(self, Self::Integer(_) | Self::SixBits(..))
    }
}

impl Panels {
    /// The layout of `count` panels, unless the format or the depth does not suit it.
    pub fn new(format: &'static QuantFormat, width: usize, count: usize, depth: usize) -> Option<Self> {
        let bits = format.quants.planes.iter().map(|plane| plane.bits).sum();
        let suits = format.dot == DType::I8 && depth.is_multiple_of(UNIT.max(format.block));
        (suits && (format.is_bare() || format.group >= Self::least_group(bits))).then_some(())?;
        let mut bytes = count.checked_mul(width)?.checked_mul(depth)? / 8 * bits;
        let mut array = |dtype: DType, span: usize| {
            let start = bytes.next_multiple_of(ALIGNMENT);
            bytes = start + count * width * (depth / span) * dtype.size();
            Factors { dtype, span, start }
        };
        let [scales, offsets] = [format.scale, format.offset].map(|factors| {
            let dtype = factors.iter().find_map(|factor| match factor {
                Factor::F16(_) => Some(DType::F16),
                Factor::E8M0(_) => Some(DType::BF16),
                Factor::F32(_) => Some(DType::F32),
                _ => None,
            });
            let block = dtype.map(|dtype| array(dtype, format.block));
            [block, factors.iter().any(Factor::is_integer).then(|| array(DType::I8, format.group))]
        });
        let levels = format.levels.map(|levels| levels.map(|level| level as i8));
        let zero = i32::from(format.quants.zero) - if bits == 8 { 128 } else { 0 };
        Some(Self { format, bits, levels, zero, width, count, depth, scales, offsets, bytes })
    }

    /// The fewest weights that kernels let share their factors, for quants of these bits.
    pub const fn least_group(bits: usize) -> usize {
        if matches!(bits, 2 | 3 | 6) { UNIT / 2 } else { UNIT }
    }

    /// How the bits of a quant are parted between a unit's first words and its last.
    pub const fn planes(bits: usize) -> [usize; 2] {
        let low = if bits == 8 { 8 } else { 2 + bits / 4 * 2 };
        [low, bits - low]
    }

    /// The format that it holds.
    pub fn format(&self) -> &'static QuantFormat {
        self.format
    }

    fn arrays(&self) -> [Option<Factors>; 4] {
        [self.scales[0], self.scales[1], self.offsets[0], self.offsets[1]]
    }

    /// The bytes of a panel's quants, and then of its scales and its offsets. They rise, and don't meet.
    pub fn parts(&self, panel: usize) -> [Range<usize>; 5] {
        let share = |start: usize, bytes: usize| start + panel * bytes..start + (panel + 1) * bytes;
        let mut parts = [(); 5].map(|()| share(0, self.width * self.depth / 8 * self.bits));
        for (at, array) in self.arrays().into_iter().enumerate() {
            parts[at + 1] = array.map_or(parts[at].end..parts[at].end, |Factors { dtype, span, start }| {
                share(start, self.width * (self.depth / span) * dtype.size())
            });
        }
        parts
    }

    /// Fills the [parts](Panels::parts) of a panel from up to `width` rows of blocks. A missing row repeats the last.
    ///
    /// # Panics
    /// If there is no row, or the parts have other sizes.
    pub fn pack(&self, rows: &[u8], parts: [&mut [u8]; 5]) {
        match self.width {
            4 => self.pack_lanes::<4>(rows, parts),
            8 => self.pack_lanes::<8>(rows, parts),
            16 => self.pack_lanes::<16>(rows, parts),
            _ => self.pack_lanes::<32>(rows, parts),
        }
    }

    fn pack_lanes<const W: usize>(&self, rows: &[u8], [quants, mut arrays @ ..]: [&mut [u8]; 5]) {
        let (format, [low, high]) = (self.format, Self::planes(self.bits));
        let (row_bytes, padding) = (self.depth / format.block * format.bytes, format.alignment_padding());
        let mut words = quants.as_chunks_mut::<4>().0.as_chunks_mut::<W>().0.iter_mut();
        let mut block = Lanes { words: [[0; W]; MOST_BYTES / 4], padding };
        let (mut padded, mut quads) = ([0; MOST_BYTES], [[0; W]; UNIT / 4]);
        for index in 0..self.depth / format.block {
            for lane in 0..W {
                let start = (lane * row_bytes).min(rows.len() - row_bytes) + index * format.bytes;
                padded[padding..][..format.bytes].copy_from_slice(&rows[start..][..format.bytes]);
                let source = &padded.as_chunks().0[..(padding + format.bytes).div_ceil(4)];
                block.words.iter_mut().zip(source).for_each(|(words, &word)| words[lane] = u32::from_le_bytes(word));
            }
            self.pack_factors(&block, &mut arrays);
            for first in (0..format.block).step_by(4) {
                let quad = (index * format.block + first) % UNIT / 4;
                quads[quad] = format.quants(&block, first);
                if quad + 1 < quads.len() {
                    continue;
                }
                for (bits, skipped) in [(low, 0), (high, low)].into_iter().filter(|&(bits, _)| bits > 0) {
                    let mask = ((1 << bits) - 1) * 0x0101_0101;
                    for (quads, target) in quads.chunks(8 / bits).zip(&mut words) {
                        let mut word = [if bits == 8 { 0x8080_8080u32 } else { 0 }; W];
                        for (place, quad) in quads.iter().enumerate() {
                            word = from_fn(|lane| word[lane] ^ (quad[lane] >> skipped & mask) << (place * bits));
                        }
                        *target = word.map(u32::to_le_bytes);
                    }
                }
            }
        }
    }

    /// Writes a block's factors at the starts of their arrays, and moves those on.
    fn pack_factors<const W: usize>(&self, block: &Lanes<W>, targets: &mut [&mut [u8]; 4]) {
        for (at, (array, target)) in self.arrays().into_iter().zip(targets).enumerate() {
            let Some(Factors { dtype, span, .. }) = array else { continue };
            let factors = [self.format.scale, self.format.offset][at / 2].iter();
            let factors = factors.filter(|factor| factor.is_integer() == (dtype == DType::I8));
            for group in 0..self.format.block / span {
                let values =
                    factors.clone().fold([1.0; W], |product, factor| block.mul(product, factor.get(block, group)));
                let bytes = target.split_off_mut(..W * dtype.size()).expect("the part has room for every block");
                for (bytes, value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
                    match dtype {
                        DType::I8 => bytes[0] = value as i8 as u8,
                        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                        _ => bytes.copy_from_slice(&value.to_le_bytes()),
                    }
                }
            }
        }
    }
}

/// The same block of `W` rows, with their words taking turns.
struct Lanes<const W: usize> {
    words: [[u32; W]; MOST_BYTES / 4],
    /// The bytes in front of the block in its first word.
    padding: usize,
}

/// Defines methods that apply an expression to each lane of the arguments in brackets.
macro_rules! lanewise {
    ($($name:ident[$($lanes:ident: $from:ty),*]($($scalar:ident: $type:ty),*) -> $to:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(&self, $($lanes: [$from; W],)* $($scalar: $type),*) -> [$to; W] {
            from_fn(|_lane| {
                $(let $lanes = $lanes[_lane];)*
                $body
            })
        }
    )*};
}

impl<const W: usize> Decoder for Lanes<W> {
    type Index = usize;
    type Word = [u32; W];
    type Float = [f32; W];

    #[inline(always)]
    fn load(&self, offset: usize, _: usize) -> [u32; W] {
        self.shr(self.words[(offset + self.padding) / 4], (offset + self.padding) % 4 * 8)
    }

    #[inline(always)]
    fn index(&self, value: usize) -> usize {
        value
    }

    lanewise! {
        word[](value: u32) -> u32 = value;
        and[a: u32, b: u32]() -> u32 = a & b;
        or[a: u32, b: u32]() -> u32 = a | b;
        xor[a: u32, b: u32]() -> u32 = a ^ b;
        add[a: u32, b: u32]() -> u32 = a + b;
        shl[a: u32](count: usize) -> u32 = a << count;
        shr[a: u32](count: usize) -> u32 = a >> count;
        to_float[a: u32]() -> f32 = a as i32 as f32;
        bits_to_f32[a: u32]() -> f32 = f32::from_bits(a);
        bits_to_f16[a: u32]() -> f32 = f16::from_bits(a as u16).to_f32();
        look_up[a: u32](table: &'static [f32; 16]) -> f32 = table[a as usize % 16];
        sub[a: f32, b: f32]() -> f32 = a - b;
        mul[a: f32, b: f32]() -> f32 = a * b;
        mul_add[a: f32, b: f32, c: f32]() -> f32 = a * b + c;
    }
}
