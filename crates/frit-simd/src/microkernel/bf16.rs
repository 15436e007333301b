//! The micro-kernel for bf16 dot products: two numbers to a lane, summed in `f32`: twice the work for each instruction.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::float32x4_t;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use super::Packing;
use super::step::OwnTile;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use super::table::Row;
use super::{MicroKernel, Operands};
use crate::Isa;
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx512, Simd};
#[cfg(target_arch = "aarch64")]
use crate::simd::{Neon, Simd};

/// Proof that the machine multiplies pairs of bf16 numbers faster than it does `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bf16Dot {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Bf16),
    #[cfg(target_arch = "aarch64")]
    Neon(Bfdot),
    #[cfg(test)]
    Emulated,
    #[cfg(any(test, feature = "bf16-model"))]
    Portable,
}

impl Bf16Dot {
    pub fn detect(isa: Isa) -> Option<Self> {
        MicroKernel::find(isa, Operands::Bf16).and(match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(s) => Some(Self::Avx512(Avx512Bf16(s))),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(s) => Some(Self::Neon(Bfdot(s))),
            #[cfg(test)]
            Isa::Emulated(_) => Some(Self::Emulated),
            #[cfg(any(test, feature = "bf16-model"))]
            Isa::Portable(_) => Some(Self::Portable),
            _ => None,
        })
    }

    /// Rounds rows of `count` values to nearest, and writes them as pairs, padded with zeros to a whole vector.
    ///
    /// # Safety
    /// Each is a first row and the elements between rows. They must be valid, and either the same or apart.
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables, unused_unsafe))]
    pub unsafe fn round_rows(self, from: (*const f32, isize), to: (*mut f32, isize), rows: usize, count: usize) {
        // SAFETY: both sets of rows are valid, and `self` proves that the machine has the instruction.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx512(Avx512Bf16(s)) => round_rows_avx512(s, from, to, rows, count),
                #[cfg(target_arch = "aarch64")]
                Self::Neon(_) => portable::round_rows::<{ Neon::LANES }>(from, to, rows, count),
                #[cfg(test)]
                Self::Emulated => portable::round_rows::<16>(from, to, rows, count),
                #[cfg(any(test, feature = "bf16-model"))]
                Self::Portable => portable::round_rows::<4>(from, to, rows, count),
            }
        }
    }

    /// Rounds `count` rows to nearest, and makes row `i` hold the pairs of rows `2 i` and `2 i + 1`, or of an odd last row
    /// and zeros.
    ///
    /// # Safety
    /// The rows, which are `stride` elements apart, must be valid for `columns` rounded up to whole vectors.
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables, unused_unsafe))]
    pub unsafe fn interleave(self, rows: *mut f32, stride: usize, count: usize, columns: usize) {
        // SAFETY: the rows are valid in whole vectors, and `self` proves that the machine has the instruction.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx512(Avx512Bf16(s)) => interleave_avx512(s, rows, stride, count, columns),
                #[cfg(target_arch = "aarch64")]
                Self::Neon(_) => portable::interleave::<{ Neon::LANES }>(rows, stride, count, columns),
                #[cfg(test)]
                Self::Emulated => portable::interleave::<16>(rows, stride, count, columns),
                #[cfg(any(test, feature = "bf16-model"))]
                Self::Portable => portable::interleave::<4>(rows, stride, count, columns),
            }
        }
    }

    /// # Safety
    /// As for [`OwnTile::run`].
    #[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables, unused_unsafe))]
    pub(super) unsafe fn compute(self, tile: impl OwnTile, vectors: usize) {
        // SAFETY: the tile's memory is valid for that many vectors, and `self` proves that the machine has the instruction.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Avx512(step) => tile.compute_with(step, vectors),
                #[cfg(target_arch = "aarch64")]
                Self::Neon(step) => tile.compute_with(step, vectors),
                #[cfg(test)]
                Self::Emulated => tile.compute_with(model::Bf16(crate::simd::Emulated), vectors),
                #[cfg(any(test, feature = "bf16-model"))]
                Self::Portable => tile.compute_with(model::Bf16(crate::simd::Portable), vectors),
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) fn is_amd() -> bool {
    // Asking traps to the hypervisor, so it is done once.
    static IS_AMD: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| __cpuid(0).ebx == u32::from_le_bytes(*b"Auth"));
    *IS_AMD
}

/// `vdpbf16ps`.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Avx512Bf16(Avx512);

#[cfg(target_arch = "x86_64")]
impl Row for Avx512Bf16 {
    const OPERANDS: Operands = Operands::Bf16;
    const PACKING: Packing = Packing::Bf16x2;

    unsafe fn new(token: Avx512) -> Self {
        Self(token)
    }
}

#[cfg(target_arch = "x86_64")]
impl super::step::Step for Avx512Bf16 {
    type Token = Avx512;
    const PAIRS: bool = true;
    const RESUMES: bool = true;

    with_features!(Avx512, "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2");

    #[inline(always)]
    unsafe fn store_nearest_bf16(self, to: *mut u16, value: __m512, count: usize) {
        // SAFETY: the step is only made where the machine has the instruction, and a masked store touches only `count` values.
        unsafe {
            let halves = std::mem::transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(value));
            _mm256_mask_storeu_epi16(to.cast(), self.0.first_lanes(count), halves);
        }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, sum: __m512) -> __m512 {
        use std::mem::transmute;
        // SAFETY: the step is only made where the machine has the instruction, and any bits are a vector of either type.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }
}

/// # Safety
/// As for [`Bf16Dot::round_rows`], on a machine with these features.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2")]
unsafe fn round_rows_avx512(s: Avx512, from: (*const f32, isize), to: (*mut f32, isize), rows: usize, count: usize) {
    const LANES: usize = Avx512::LANES;
    let (whole, rest) = (count / (2 * LANES), count % (2 * LANES));
    for row in 0..rows as isize {
        // SAFETY: each row has `count` values and room for their pairs. A masked load touches none of the lanes that it leaves out.
        unsafe {
            let (from, to) = (from.0.offset(row * from.1), to.0.offset(row * to.1).cast::<__m512bh>());
            for vector in 0..whole {
                let (first, second) =
                    (s.load(from.add(2 * vector * LANES)), s.load(from.add((2 * vector + 1) * LANES)));
                // The instruction's second operand becomes the lower half.
                to.add(vector).write_unaligned(_mm512_cvtne2ps_pbh(second, first));
            }
            if rest > 0 {
                let from = from.add(2 * whole * LANES);
                let first = s.load_partial(from, rest.min(LANES));
                let second = s.load_partial(from.wrapping_add(LANES), rest.saturating_sub(LANES));
                to.add(whole).write_unaligned(_mm512_cvtne2ps_pbh(second, first));
            }
        }
    }
}

/// # Safety
/// As for [`Bf16Dot::interleave`], on a machine with these features.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2")]
unsafe fn interleave_avx512(s: Avx512, rows: *mut f32, stride: usize, count: usize, columns: usize) {
    let sources: [u16; 32] = std::array::from_fn(|at| (at / 2 + at % 2 * Avx512::LANES) as u16);
    // SAFETY: the rows are valid in whole vectors, and any bits are a vector of any type.
    unsafe {
        let sources = _mm512_loadu_si512(sources.as_ptr().cast());
        for row in (0..count).step_by(2) {
            for column in (0..columns).step_by(Avx512::LANES) {
                let from = rows.add(row * stride + column);
                let second = if row + 1 < count { s.load(from.add(stride)) } else { s.zero() };
                let halves = std::mem::transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, s.load(from)));
                s.store(rows.add(row / 2 * stride + column), s.with_bits(_mm512_permutexvar_epi16(sources, halves)));
            }
        }
    }
}

/// Arm's `bfdot`.
#[cfg(target_arch = "aarch64")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bfdot(Neon);

#[cfg(target_arch = "aarch64")]
impl Row for Bfdot {
    const OPERANDS: Operands = Operands::Bf16;
    const PACKING: Packing = Packing::Bf16x2;

    unsafe fn new(token: Neon) -> Self {
        Self(token)
    }
}

#[cfg(target_arch = "aarch64")]
impl super::step::Step for Bfdot {
    const PAIRS: bool = true;

    super::step::neon_dot!("bf16", "bfdot {:v}.4s, {:v}.8h, {:v}.8h");
}

/// Rounding in loops that the compiler vectorizes, for vectors of `LANES` words.
#[cfg(any(test, feature = "bf16-model", target_arch = "aarch64"))]
mod portable {
    /// The nearest `bf16`, with ties to even.
    #[inline(always)]
    fn round(x: f32) -> u16 {
        let bits = x.to_bits();
        (if x.is_nan() { bits | 1 << 22 } else { bits + 0x7fff + (bits >> 16 & 1) } >> 16) as u16
    }

    /// # Safety
    /// As for [`Bf16Dot::interleave`](super::Bf16Dot::interleave).
    pub unsafe fn interleave<const LANES: usize>(rows: *mut f32, stride: usize, count: usize, columns: usize) {
        for row in (0..count).step_by(2) {
            for column in (0..columns).step_by(LANES) {
                let at = |row: usize| rows.wrapping_add(row * stride + column).cast::<[f32; LANES]>();
                // SAFETY: the rows are valid for their columns, rounded up to whole vectors.
                unsafe {
                    let (first, second) = (*at(row), if row + 1 < count { *at(row + 1) } else { [0.0; LANES] });
                    *at(row / 2) =
                        std::array::from_fn(|lane| bytemuck::cast([round(first[lane]), round(second[lane])]));
                }
            }
        }
    }

    /// # Safety
    /// As for [`Bf16Dot::round_rows`](super::Bf16Dot::round_rows).
    pub unsafe fn round_rows<const LANES: usize>(
        from: (*const f32, isize),
        to: (*mut f32, isize),
        rows: usize,
        count: usize,
    ) {
        for row in 0..rows as isize {
            // SAFETY: each source row has `count` values, and each target row room for whole vectors of pairs.
            unsafe {
                let (from, to) = (from.0.offset(row * from.1), to.0.offset(row * to.1).cast::<u16>());
                (0..count).for_each(|k| *to.add(k) = round(*from.add(k)));
                to.add(count).write_bytes(0, count.next_multiple_of(2 * LANES) - count);
            }
        }
    }
}

/// The dot product in software, so that everything around these instructions is tested on any machine.
#[cfg(any(test, feature = "bf16-model"))]
pub(super) mod model {
    use crate::Simd;
    use crate::microkernel::step::Step;
    use crate::microkernel::table::Row;
    use crate::microkernel::{Operands, Packing};

    #[derive(Clone, Copy)]
    pub struct Bf16<S>(pub S);

    impl<S: Simd> Row for Bf16<S> {
        const OPERANDS: Operands = Operands::Bf16;
        const PACKING: Packing = Packing::Bf16x2;

        unsafe fn new(token: S) -> Self {
            Self(token)
        }
    }

    impl<S: Simd> Step for Bf16<S> {
        type Token = S;
        const PAIRS: bool = true;
        const RESUMES: bool = true;

        fn token(self) -> S {
            self.0
        }

        #[inline(never)]
        fn mul_add(self, a: S::F32, b: S::F32, sum: S::F32) -> S::F32 {
            let s = self.0;
            let lower = |word| s.with_bits(s.shl_i32(s.to_bits(word), 16));
            let upper = |word| s.and(word, s.with_bits(s.splat_i32(!0xffff)));
            s.mul_add(lower(a), lower(b), s.mul_add(upper(a), upper(b), sum))
        }
    }
}
