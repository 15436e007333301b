//! Vectors of `f32`, written once and compiled for each instruction set.

/// Defines methods that each wrap a few intrinsics which touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($token:ident $(, $argument:ident: $type:ty)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name($token, $($argument: $type),*) -> $result {
            // SAFETY: the token proves that the machine has these instructions.
            unsafe { $body }
        }
    )*};
}

/// Defines methods that each wrap a few intrinsics which read or write through a pointer.
macro_rules! accesses {
    ($(fn $name:ident($token:ident $(, $argument:ident: $type:ty)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($token, $($argument: $type),*) $(-> $result)? {
            // SAFETY: the token proves that the machine has these instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(test)]
mod emulated;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
#[cfg(test)]
pub use emulated::Emulated;
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// The most lanes that any instruction set's vector has.
pub const MAX_LANES: usize = 16;

/// A function from a byte to a byte.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ByteTable {
    entries: [u8; 256],
    /// Each entry xor the one sixteen before it, if that is in the same half of the table.
    differences: [u8; 256],
}

// SAFETY: it is bytes alone.
unsafe impl bytemuck::Zeroable for ByteTable {}
// SAFETY: the same.
unsafe impl bytemuck::Pod for ByteTable {}

impl ByteTable {
    /// From the result for each byte.
    pub fn new(entries: [u8; 256]) -> Self {
        let differences = std::array::from_fn(|at| entries[at] ^ if at % 128 < 16 { 0 } else { entries[at - 16] });
        Self { entries, differences }
    }

    /// The result for one byte.
    #[inline(always)]
    pub fn get(&self, byte: u8) -> u8 {
        self.entries[usize::from(byte)]
    }
}

/// Proof that the machine has an instruction set, and the operations on its vectors.
///
/// Code that is generic over this trait must be `#[inline(always)]` all the way up to a [`dispatch!`](crate::dispatch)
/// or [`Simd::enter`]. Otherwise it is still right, but every operation becomes a call.
///
/// No load or store needs an aligned address, not even to the size of an element.
///
/// # Safety
/// A value of the type may exist only on a machine that has its instructions. Kernels size their loads and stores by
/// [`Simd::LANES`], so one must touch exactly that many lanes, or as many as it is told.
pub unsafe trait Simd: Copy + Send + Sync + 'static {
    /// The name that `FRIT_ISA` knows this instruction set by.
    const NAME: &'static str;
    /// The number of 32-bit lanes in a vector.
    const LANES: usize;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// A vector of `f32`.
    type F32: Copy;
    /// A vector of `i32`.
    type I32: Copy;
    /// One truth value for each lane.
    type Mask: Copy;

    /// Calls `body`, an `#[inline(always)]` closure, in a function of its own that has this instruction set.
    fn enter<R>(self, body: impl FnOnce() -> R) -> R;

    /// Reads a whole vector.
    ///
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(self, from: *const f32) -> Self::F32;
    /// Reads the first `count` lanes, and makes the others zero.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many values must be readable.
    #[inline(always)]
    unsafe fn load_partial(self, from: *const f32, count: usize) -> Self::F32 {
        let mut lanes = [0.0f32; MAX_LANES];
        // SAFETY: `count` values are readable, and `lanes` holds any vector.
        unsafe {
            from.cast::<u8>().copy_to_nonoverlapping(lanes.as_mut_ptr().cast(), count * size_of::<f32>());
            self.load(lanes.as_ptr())
        }
    }
    /// Reads a vector of bf16 values, and widens them.
    ///
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_bf16(self, from: *const u16) -> Self::F32;
    /// Reads a vector of f16 values, and widens them.
    ///
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_f16(self, from: *const u16) -> Self::F32;
    /// Reads a vector of signed bytes, as floats.
    ///
    /// # Safety
    /// `LANES` bytes must be readable.
    #[inline(always)]
    unsafe fn load_i8(self, from: *const i8) -> Self::F32 {
        let mut lanes = [0.0f32; MAX_LANES];
        // SAFETY: `LANES` bytes are readable, and `lanes` holds any vector.
        unsafe {
            lanes
                .iter_mut()
                .zip(std::slice::from_raw_parts(from, Self::LANES))
                .for_each(|(to, &byte)| *to = byte.into());
            self.load(lanes.as_ptr())
        }
    }
    /// Reads `count` unsigned bytes. The other lanes are zero.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many bytes must be readable.
    #[inline(always)]
    unsafe fn load_u8(self, from: *const u8, count: usize) -> Self::I32 {
        let mut lanes = [0i32; MAX_LANES];
        // SAFETY: `count` bytes are readable, and `lanes` holds any vector.
        unsafe {
            lanes.iter_mut().zip(std::slice::from_raw_parts(from, count)).for_each(|(to, &byte)| *to = byte.into());
            self.to_bits(self.load(lanes.as_ptr().cast()))
        }
    }
    /// Writes `count` lanes as bytes: the nearest integer plus `zero`, held to 0..=255, and then xor `flip`. NaN counts as
    /// the lowest number.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many bytes must be writable.
    #[inline(always)]
    unsafe fn store_u8(self, to: *mut u8, value: Self::F32, [zero, flip]: [u8; 2], count: usize) {
        let levels = self.to_array(self.add(self.round(value), self.splat(zero.into())));
        // SAFETY: `count` bytes are writable.
        let bytes = unsafe { std::slice::from_raw_parts_mut(to, count) };
        bytes.iter_mut().zip(levels).for_each(|(byte, level)| *byte = level as u8 ^ flip);
    }
    /// [`Simd::store_u8`] for four whole vectors, which share the work of narrowing. A place may be given twice for one value.
    ///
    /// # Safety
    /// `LANES` bytes must be writable at each place. If `IN_PAIRS`, the second and the fourth must follow the one before them.
    #[inline(always)]
    unsafe fn store_four_u8<const IN_PAIRS: bool>(self, to: [*mut u8; 4], values: [Self::F32; 4], codes: [u8; 2]) {
        for at in 0..4 {
            // SAFETY: a vector's bytes are writable there.
            unsafe { self.store_u8(to[at], values[at], codes, Self::LANES) };
        }
    }
    /// Writes a whole vector.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32, value: Self::F32);
    /// Writes the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most `LANES`, and that many values must be writable.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, value: Self::F32, count: usize) {
        let lanes = self.to_array(value);
        // SAFETY: `count` values are writable, and `lanes` holds any vector.
        unsafe { to.cast::<u8>().copy_from_nonoverlapping(lanes.as_ptr().cast(), count * size_of::<f32>()) }
    }
    /// Writes a vector as f16 values, rounded to nearest.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_f16(self, to: *mut u16, value: Self::F32);
    /// Writes the upper half of each lane: its bf16 value, rounded toward zero.
    ///
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store_bf16(self, to: *mut u16, value: Self::F32);
    /// Lanes whose upper halves are the nearest bf16 numbers, with ties to even. NaN stays NaN.
    #[inline(always)]
    fn round_to_upper_half(self, value: Self::F32) -> Self::F32 {
        let bits = self.to_bits(value);
        let odd = self.and(self.with_bits(self.shr_i32(bits, 16)), self.with_bits(self.splat_i32(1)));
        let rounded = self.add_i32(self.add_i32(bits, self.splat_i32(0x7fff)), self.to_bits(odd));
        let quiet = self.or(value, self.with_bits(self.splat_i32(1 << 22)));
        self.select(self.eq(value, value), self.with_bits(rounded), quiet)
    }
    /// Reads `count` bf16 values, at most a vector's, and makes the other lanes zero.
    ///
    /// # Safety
    /// They must be readable.
    #[inline(always)]
    unsafe fn load_some_bf16(self, from: *const u16, count: usize) -> Self::F32 {
        // SAFETY: `count` values are readable, and `lanes` holds any vector.
        unsafe {
            if count == Self::LANES {
                return self.load_bf16(from);
            }
            let mut lanes = [0u16; MAX_LANES];
            from.cast::<u8>().copy_to_nonoverlapping(lanes.as_mut_ptr().cast(), 2 * count);
            self.load_bf16(lanes.as_ptr())
        }
    }
    /// Writes the first `count` lanes as the nearest bf16 numbers.
    ///
    /// # Safety
    /// `count` values must be writable.
    #[inline(always)]
    unsafe fn store_nearest_bf16(self, to: *mut u16, value: Self::F32, count: usize) {
        let rounded = self.round_to_upper_half(value);
        // SAFETY: `count` values are writable, and `lanes` holds any vector.
        unsafe {
            if count == Self::LANES {
                return self.store_bf16(to, rounded);
            }
            let mut lanes = [0u16; MAX_LANES];
            self.store_bf16(lanes.as_mut_ptr(), rounded);
            to.cast::<u8>().copy_from_nonoverlapping(lanes.as_ptr().cast(), 2 * count);
        }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self, value: Self::F32) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `lanes` holds any vector.
        unsafe { self.store(lanes.as_mut_ptr(), value) };
        lanes
    }
    /// `value` in every lane.
    fn splat(self, value: f32) -> Self::F32;
    /// Zero in every lane.
    #[inline(always)]
    fn zero(self) -> Self::F32 {
        self.splat(0.0)
    }

    /// `a`, which the compiler must have computed by here, and not before any earlier call's. Left to itself, it would
    /// undo the interleaving of several chains of instructions to save registers.
    #[inline(always)]
    fn in_turn(self, a: Self::F32) -> Self::F32 {
        a
    }

    /// `a + b`.
    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a - b`.
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b`.
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a / b`.
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b + c`, rounded once, except on [`Portable`], which rounds the product too.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// `c - a * b`, rounded like [`Simd::mul_add`].
    fn neg_mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// The smaller. A NaN in `b` comes through; a NaN in `a` gives either NaN or `b`.
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The larger. A NaN in `b` comes through; a NaN in `a` gives either NaN or `b`.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The square root.
    fn sqrt(self, a: Self::F32) -> Self::F32;
    /// `-a`.
    #[inline(always)]
    fn neg(self, a: Self::F32) -> Self::F32 {
        self.xor(a, self.splat(-0.0))
    }
    /// `|a|`.
    #[inline(always)]
    fn abs(self, a: Self::F32) -> Self::F32 {
        self.and(a, self.splat(f32::from_bits(0x7fff_ffff)))
    }
    /// The nearest integer, with ties to even.
    fn round(self, a: Self::F32) -> Self::F32;
    /// The largest integer that is not above `a`.
    fn floor(self, a: Self::F32) -> Self::F32;
    /// The smallest integer that is not below `a`.
    fn ceil(self, a: Self::F32) -> Self::F32;
    /// `a * 2^n`, for `a` near one and whole `n` within ±250. Overflows and underflows as a product would.
    #[inline(always)]
    fn scale_by_pow2(self, a: Self::F32, n: Self::F32) -> Self::F32 {
        // Two steps keep each factor a normal number.
        let biased = self.add_i32(self.to_i32(n), self.splat_i32(254));
        let first = self.shr_i32(biased, 1);
        let second = self.sub_i32(biased, first);
        self.mul(self.mul(a, self.with_bits(self.shl_i32(first, 23))), self.with_bits(self.shl_i32(second, 23)))
    }

    /// The bits that are set in both.
    fn and(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The bits that are set in either.
    fn or(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// The bits that differ.
    fn xor(self, a: Self::F32, b: Self::F32) -> Self::F32;

    /// `a == b`, which is false for NaN.
    fn eq(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// `a < b`, which is false for NaN.
    fn lt(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// `a <= b`, which is false for NaN.
    fn le(self, a: Self::F32, b: Self::F32) -> Self::Mask;
    /// `yes` where `mask` is true, and `no` elsewhere.
    fn select(self, mask: Self::Mask, yes: Self::F32, no: Self::F32) -> Self::F32;
    /// True where both are.
    fn mask_and(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// True where either is.
    fn mask_or(self, a: Self::Mask, b: Self::Mask) -> Self::Mask;
    /// True where `a` is false.
    fn mask_not(self, a: Self::Mask) -> Self::Mask;
    /// Whether any lane is true.
    fn any(self, mask: Self::Mask) -> bool;
    /// Whether every lane is true.
    #[inline(always)]
    fn all(self, mask: Self::Mask) -> bool {
        !self.any(self.mask_not(mask))
    }
    /// True in the first `count` lanes.
    #[inline(always)]
    fn first_lanes(self, count: usize) -> Self::Mask {
        const POSITIONS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        // SAFETY: the array holds any vector.
        self.lt(unsafe { self.load(POSITIONS.as_ptr()) }, self.splat(count as f32))
    }

    /// `value` in every lane.
    fn splat_i32(self, value: i32) -> Self::I32;
    /// `a + b`, wrapping.
    fn add_i32(self, a: Self::I32, b: Self::I32) -> Self::I32;
    /// `a - b`, wrapping.
    fn sub_i32(self, a: Self::I32, b: Self::I32) -> Self::I32;
    /// `a * b`, wrapping.
    fn mul_i32(self, a: Self::I32, b: Self::I32) -> Self::I32;
    /// `a - b` on both `i16` of each lane, wrapping.
    #[inline(always)]
    fn sub_pairs(self, a: Self::I32, b: Self::I32) -> Self::I32 {
        let low = self.and(self.with_bits(self.sub_i32(a, b)), self.with_bits(self.splat_i32(0xffff)));
        let high = self.shl_i32(self.sub_i32(self.shr_i32(a, 16), self.shr_i32(b, 16)), 16);
        self.add_i32(self.to_bits(low), high)
    }
    /// The sum of the products of both `i16` of each lane, wrapping.
    #[inline(always)]
    fn dot_pairs(self, a: Self::I32, b: Self::I32) -> Self::I32 {
        let high = |a, b| self.mul_i32(self.shr_i32(a, 16), self.shr_i32(b, 16));
        self.add_i32(high(a, b), high(self.shl_i32(a, 16), self.shl_i32(b, 16)))
    }
    /// `a << count`, for a count under 32.
    fn shl_i32(self, a: Self::I32, count: u32) -> Self::I32;
    /// `a >> count`, copying the sign, for a count under 32.
    fn shr_i32(self, a: Self::I32, count: u32) -> Self::I32;
    /// The nearest integer, with ties to even. Out of range, and for NaN, the result is arbitrary.
    fn to_i32(self, a: Self::F32) -> Self::I32;
    /// The nearest `f32`.
    fn to_f32(self, a: Self::I32) -> Self::F32;
    /// The same bits as integers.
    fn to_bits(self, a: Self::F32) -> Self::I32;
    /// The same bits as floats.
    fn with_bits(self, a: Self::I32) -> Self::F32;

    /// The sum of the lanes, in a fixed order.
    fn sum_lanes(self, a: Self::F32) -> f32;
    /// The largest lane. A NaN may or may not come through.
    fn max_lanes(self, a: Self::F32) -> f32;
    /// For each lane of `positions`, which must be below `LANES`, the lane of `a` at that position.
    #[inline(always)]
    fn permute(self, a: Self::F32, positions: Self::I32) -> Self::F32 {
        let (lanes, positions) = (self.to_array(a), self.to_array(self.to_f32(positions)));
        let chosen = positions.map(|position| lanes[position as usize % MAX_LANES]);
        // SAFETY: the array holds any vector.
        unsafe { self.load(chosen.as_ptr()) }
    }
    /// For each byte of `positions`, the byte of `table` at that position. It must be below 16, or from 128 on, which gives zero.
    #[inline(always)]
    fn look_up_bytes(self, table: &[i8; 16], positions: Self::F32) -> Self::F32 {
        let byte = |at: u8| table.get(usize::from(at)).map_or(0, |byte| byte.cast_unsigned());
        let look_up = |word: f32| f32::from_ne_bytes(word.to_ne_bytes().map(byte));
        // SAFETY: the array holds any vector.
        unsafe { self.load(self.to_array(positions).map(look_up).as_ptr()) }
    }
    /// For each of 32 bytes, the byte of `table` at that position.
    #[inline(always)]
    fn translate(self, table: &ByteTable, positions: [u8; 32]) -> [u8; 32] {
        positions.map(|position| table.get(position))
    }
    /// Transposes the square that the first `LANES` vectors make.
    fn transpose(self, rows: &mut [Self::F32; MAX_LANES]);
}

/// Asks for the cache line at `address` to be brought into the first-level cache. Any address will do.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    prefetch_into::<true>(address.cast());
}

/// Asks for the cache line at `address` to be brought into the second-level cache. Any address will do.
#[inline(always)]
pub fn prefetch_far<T>(address: *const T) {
    prefetch_into::<false>(address.cast());
}

/// Asks for the cache line at `address` with the right to write it, which another core may have to give up. Any address
/// will do.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    // SAFETY: a prefetch never faults, and changes no register. x86-64 machines without this one skip it.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

#[inline(always)]
fn prefetch_into<const FIRST_LEVEL: bool>(address: *const i8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 machine has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FIRST_LEVEL { _mm_prefetch::<_MM_HINT_T0>(address) } else { _mm_prefetch::<_MM_HINT_T1>(address) }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no register.
    unsafe {
        if FIRST_LEVEL {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}
