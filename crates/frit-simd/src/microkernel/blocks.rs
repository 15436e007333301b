//! The micro-kernels for block-quantized weights in [`Panels`], times activations that are rounded to 8 bits.
//!
//! Each group of weights is summed exactly in integers, and then scaled in `f32`. One row reads the quants where they lie.
//! For more rows they are first unpacked to bytes. Both give the same bits, so a row's result never depends on the others.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use frit_ir::quant::{Panels, UNIT};

#[cfg(target_arch = "aarch64")]
use super::int8::Sdot;
#[cfg(test)]
use super::int8::Shifted;
#[cfg(target_arch = "x86_64")]
use super::int8::{MaddUbs, Vnni};
#[cfg(target_arch = "x86_64")]
use super::step::Step;
use super::step::Vector;
use super::table::{Row, token};
use crate::simd::prefetch;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::{Isa, Simd};

/// The vectors of a panel's width.
pub(crate) const VECTORS: usize = 2;

/// The quads of a unit.
pub(crate) const QUADS: usize = UNIT / 4;

/// A unit of a row of activations.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Rounded {
    /// From -127 to 127.
    pub levels: [i8; UNIT],
    pub scale: f32,
    /// The sum of the rounded activations, and those of their two halves.
    pub sums: [f32; 3],
}

/// Some units of one panel, and the rows that they are multiplied by.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub rows: usize,
    pub units: usize,
    /// The first row's first unit, and the bytes between rows.
    pub activations: (*const Rounded, usize),
    /// The quants: as in the panel for [`Routines::row`], and as bytes for [`Routines::tiles`].
    pub quants: *const u32,
    pub levels: [i8; 16],
    /// For each group, a row of scales and then one of offsets: `weight = level * scale + offset`.
    pub factors: *const f32,
    /// What is added to, and the elements between its rows.
    pub sums: (*mut f32, usize),
    /// Quants to prefetch meanwhile.
    pub ahead: *const u8,
}

/// The micro-kernels of one instruction for one kind of quant. They need all that a [`Call`] describes to be valid.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routines {
    pub name: &'static str,
    /// Multiplies one row.
    pub row: unsafe fn(Isa, &Call),
    /// Multiplies a multiple of `tile_rows`.
    pub tiles: unsafe fn(Isa, &Call),
    pub tile_rows: usize,
    /// What they add to each level. The offsets must take it off again.
    pub bias: i32,
}

/// An instruction whose `mul_add` multiplies four small unsigned bytes by four signed ones.
trait Dot: Row {
    /// Whether it goes through sums of two products in 16 bits, and is fastest while it stays in those.
    const IS_NARROW: bool = false;
    /// What [`Dot::mul_add_signed`] adds to each weight.
    const BIAS: i32 = 128;

    /// `sum + weights · a`, in 16 bits if the instruction is narrow.
    #[inline(always)]
    fn add_narrow(self, weights: Vector<Self>, a: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.mul_add(weights, a, sum)
    }

    /// Such a sum, in 32 bits.
    #[inline(always)]
    fn widen(self, sum: Vector<Self>) -> Vector<Self> {
        sum
    }

    /// `sum + weights · a` in 32 bits, for weights of any signed bytes.
    #[inline(always)]
    fn mul_add_signed(self, weights: Vector<Self>, a: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.mul_add(self.token().xor(weights, each_byte(self.token(), 0x80)), a, sum)
    }
}

#[cfg(target_arch = "x86_64")]
macro_rules! x86_dots {
    ($token:ty, $vector:ty, $maddubs:ident, $madd:ident, $add:ident, $abs:ident, |$a:ident, $w:ident| $sign:expr) => {
        impl Dot for Vnni<$token> {}

        impl Dot for MaddUbs<$token> {
            const IS_NARROW: bool = true;
            const BIAS: i32 = 0;

            #[inline(always)]
            fn add_narrow(self, weights: $vector, a: $vector, sum: $vector) -> $vector {
                let s = self.token();
                // SAFETY: the token proves that the machine has these instructions.
                s.with_bits(unsafe { $add(s.to_bits(sum), $maddubs(s.to_bits(weights), s.to_bits(a))) })
            }

            #[inline(always)]
            fn widen(self, sum: $vector) -> $vector {
                let s = self.token();
                // SAFETY: the token proves that the machine has this instruction.
                s.with_bits(unsafe { $madd(s.to_bits(sum), s.splat_i32(0x0001_0001)) })
            }

            // A weight's sign moves to its activation, which is never -128. Two products then fit in 16 bits.
            #[inline(always)]
            fn mul_add_signed(self, weights: $vector, a: $vector, sum: $vector) -> $vector {
                let s = self.token();
                let ($a, $w) = (s.to_bits(a), s.to_bits(weights));
                // SAFETY: the token proves that the machine has these instructions.
                let (sizes, signed) = unsafe { ($abs($w), $sign) };
                self.mul_add(s.with_bits(sizes), s.with_bits(signed), sum)
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
x86_dots!(Avx2, __m256, _mm256_maddubs_epi16, _mm256_madd_epi16, _mm256_add_epi16, _mm256_abs_epi8, |a, w| {
    _mm256_sign_epi8(a, w)
});
#[cfg(target_arch = "x86_64")]
x86_dots!(Avx512, __m512, _mm512_maddubs_epi16, _mm512_madd_epi16, _mm512_add_epi16, _mm512_abs_epi8, |a, w| {
    _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), _mm512_setzero_si512(), a)
});

#[cfg(target_arch = "aarch64")]
impl Dot for Sdot {
    const BIAS: i32 = 0;

    #[inline(always)]
    fn add_narrow(self, weights: Vector<Self>, a: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.signed(weights, a, sum)
    }

    #[inline(always)]
    fn mul_add_signed(self, weights: Vector<Self>, a: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.signed(weights, a, sum)
    }
}

#[cfg(test)]
impl Dot for Shifted<crate::simd::Emulated> {}

/// Runs `$body` with constants for the bits of a layout's quants, and for whether their levels are signed.
macro_rules! with_quants {
    ($layout:expr, |$bits:ident, $signed:ident| $body:expr) => {
        match ($layout.bits, $layout.levels) {
            (2, _) => with_quants!(@ $bits = 2, $signed = false, $body),
            (3, _) => with_quants!(@ $bits = 3, $signed = false, $body),
            (4, None) => with_quants!(@ $bits = 4, $signed = false, $body),
            (4, Some(_)) => with_quants!(@ $bits = 4, $signed = true, $body),
            (5, _) => with_quants!(@ $bits = 5, $signed = false, $body),
            (6, _) => with_quants!(@ $bits = 6, $signed = false, $body),
            _ => with_quants!(@ $bits = 8, $signed = true, $body),
        }
    };
    (@ $bits:ident = $count:literal, $signed:ident = $flag:literal, $body:expr) => {{
        const $bits: usize = $count;
        const $signed: bool = $flag;
        $body
    }};
}
pub(crate) use with_quants;

impl Routines {
    /// Those for the fastest dot product of bytes that the machine has with the vectors of `isa`, if it has one.
    pub fn find(isa: Isa, layout: &Panels) -> Option<Self> {
        Some(match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) if is_x86_feature_detected!("avx512vnni") => Self::of::<Vnni<Avx512>>("vnni", layout),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => Self::of::<MaddUbs<Avx512>>("maddubs", layout),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) if is_x86_feature_detected!("avxvnni") => Self::of::<Vnni<Avx2>>("vnni", layout),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => Self::of::<MaddUbs<Avx2>>("maddubs", layout),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) if Sdot::is_available() => Self::of::<Sdot>("sdot", layout),
            #[cfg(test)]
            Isa::Emulated(_) => Self::of::<Shifted<crate::simd::Emulated>>("mul32", layout),
            _ => return None,
        })
    }

    /// The machine must have `D`'s instructions.
    fn of<D: Dot>(name: &'static str, layout: &Panels) -> Self {
        /// # Safety
        /// The machine must have `D`'s instructions, and all that `call` describes must be valid.
        unsafe fn entry<D: Dot, const BITS: usize, const SIGNED: bool, const ROWS: usize>(isa: Isa, call: &Call) {
            // SAFETY: the machine has the instructions, and the call has whole tiles of rows.
            unsafe {
                let dot = D::new(token(isa));
                dot.enter(
                    #[inline(always)]
                    || {
                        for first in (0..call.rows).step_by(ROWS) {
                            multiply::<D, BITS, SIGNED, ROWS>(dot, call, first);
                        }
                    },
                );
            }
        }
        let tile_rows = if D::Token::REGISTERS < 32 { 4 } else { 8 };
        with_quants!(layout, |BITS, SIGNED| {
            // As bytes, some kinds are summed alike.
            const UNPACKED: usize = if SIGNED { 8 } else { BITS + (BITS == 2) as usize };
            let tiles = match const { D::Token::REGISTERS < 32 } {
                true => entry::<D, UNPACKED, SIGNED, 4>,
                false => entry::<D, UNPACKED, SIGNED, 8>,
            };
            Self { name, row: entry::<D, BITS, SIGNED, 1>, tiles, tile_rows, bias: if SIGNED { D::BIAS } else { 0 } }
        })
    }
}

#[inline(always)]
fn each_byte<S: Simd>(s: S, byte: u8) -> S::F32 {
    s.with_bits(s.splat_i32(i32::from_ne_bytes([byte; 4])))
}

/// The levels of quad `quad` of a unit, for a vector of columns.
///
/// # Safety
/// A vector must be readable at each of the unit's words, which are `width` apart from `unit` on.
#[inline(always)]
pub(crate) unsafe fn levels<S: Simd, const BITS: usize, const SIGNED: bool>(
    s: S,
    (unit, width): (*const u32, usize),
    quad: usize,
    table: &[i8; 16],
) -> S::F32 {
    let [low, high] = Panels::planes(BITS);
    // SAFETY: a quad's bits lie in the unit's words.
    let mut quants = unsafe { s.load(unit.add(quad * low / 8 * width).cast()) };
    if low < 8 {
        quants =
            s.and(s.with_bits(s.shr_i32(s.to_bits(quants), (quad * low % 8) as u32)), each_byte(s, (1 << low) - 1));
    }
    if high > 0 {
        // SAFETY: a quad's bits lie in the unit's words.
        let word = s.to_bits(unsafe { s.load(unit.add((low + quad * high / 8) * width).cast()) });
        let moved = match quad * high % 8 {
            place if place < low => s.shl_i32(word, (low - place) as u32),
            place => s.shr_i32(word, (place - low) as u32),
        };
        quants = s.or(quants, s.and(s.with_bits(moved), each_byte(s, ((1 << high) - 1) << low)));
    }
    if SIGNED && BITS < 8 { s.look_up_bytes(table, quants) } else { quants }
}

/// Runs `$body` with each of some constants, in code of its own. A loop might not be unrolled.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}
pub(crate) use unrolled;

/// # Safety
/// All that `call` describes must be valid, with `ROWS` rows from `first` on.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn multiply<D: Dot, const BITS: usize, const SIGNED: bool, const ROWS: usize>(
    dot: D,
    call: &Call,
    first: usize,
) {
    let (s, lanes) = (dot.token(), D::Token::LANES);
    let (width, groups) = (VECTORS * lanes, UNIT / Panels::least_group(BITS));
    // Sixteen bits hold the products of eight quads of four bits, of four quads of five, and of two quads of six.
    let in_halves = groups == 2 || D::IS_NARROW && BITS == 5;
    let in_twos = D::IS_NARROW && BITS == 6;
    let Call { units, activations: (rows, stride), mut quants, levels: table, mut factors, mut ahead, .. } = *call;
    let (mut rows, (sums, sums_stride)) = (rows.wrapping_byte_add(first * stride), call.sums);
    let sum_at = |row: usize, vector: usize| sums.wrapping_add((first + row) * sums_stride + vector * lanes);
    // SAFETY: the rows, the quants and the factors have `units` units, and each row of sums is a panel wide.
    unsafe {
        // Those of a tile stay in memory, as the registers are taken by its integers.
        let mut kept = [s.load(sum_at(0, 0)), s.load(sum_at(0, 1))];
        for _ in 0..units {
            for line in 0..(BITS * width * 4).div_ceil(64) {
                prefetch(ahead.wrapping_add(64 * line));
            }
            let (mut dots, mut weights) = ([[s.zero(); VECTORS]; ROWS], [s.zero(); VECTORS]);
            unrolled!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                let earlier = weights;
                for v in 0..VECTORS {
                    weights[v] = match ROWS {
                        1 => levels::<_, BITS, SIGNED>(s, (quants.add(v * lanes), width), quad, &table),
                        _ => s.load(quants.add(quad * width + v * lanes).cast()),
                    };
                }
                for r in 0..if in_twos && quad.is_multiple_of(2) { 0 } else { ROWS } {
                    let words = rows.byte_add(r * stride).cast::<f32>();
                    let a = s.splat(words.add(quad).read());
                    for v in 0..VECTORS {
                        dots[r][v] = s.in_turn(if SIGNED {
                            dot.mul_add_signed(weights[v], a, dots[r][v])
                        } else if in_twos {
                            let one = dot.add_narrow(earlier[v], s.splat(words.add(quad - quad % 2).read()), s.zero());
                            let two = s.to_bits(dot.widen(dot.add_narrow(weights[v], a, one)));
                            s.with_bits(s.add_i32(s.to_bits(dots[r][v]), two))
                        } else {
                            dot.add_narrow(weights[v], a, dots[r][v])
                        });
                    }
                }

                if quad == 7 || in_halves && quad == 3 {
                    let group = factors.add(quad / 4 % groups * 2 * width);
                    for r in 0..ROWS {
                        let row = &*rows.byte_add(r * stride);
                        let (scale, total) = (s.splat(row.scale), s.splat(row.sums[usize::from(in_halves) * (1 + quad / 4)]));
                        for v in 0..VECTORS {
                            let exact = std::mem::replace(&mut dots[r][v], s.zero());
                            let exact = s.to_f32(s.to_bits(if SIGNED || in_twos { exact } else { dot.widen(exact) }));
                            let sum = if ROWS == 1 { kept[v] } else { s.load(sum_at(r, v)) };
                            let sum = s.mul_add(s.load(group.add(width + v * lanes)), total, sum);
                            kept[v] = s.mul_add(exact, s.mul(s.load(group.add(v * lanes)), scale), sum);
                            if ROWS > 1 {
                                s.store(sum_at(r, v), kept[v]);
                            }
                        }
                    }
                }
            });
            quants = quants.add(if ROWS == 1 { BITS } else { QUADS } * width);
            (rows, factors, ahead) =
                (rows.add(1), factors.add(groups * 2 * width), ahead.wrapping_add(BITS * width * 4));
        }
        if ROWS == 1 {
            (0..VECTORS).for_each(
                #[inline(always)]
                |v| s.store(sum_at(0, v), kept[v]),
            );
        }
    }
}
