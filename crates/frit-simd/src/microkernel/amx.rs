//! The micro-kernels for Intel's AMX, whose instructions multiply whole tiles of 16 rows by 16 words.
//!
//! Sixteen rows of a panel are a tile as they lie, and so are sixteen evenly spaced rows of A. The tiles sum as much of K as
//! they can, and hand their sums to a vector micro-kernel, which adds the rest and finishes them.

use std::mem::MaybeUninit;

use super::step::Step;
use super::{MacroKernel, Region, Rows, Word, registers};
use crate::axes::pieces;
use crate::cache::LINE_BYTES;
use crate::simd::prefetch_far;

/// The rows of a tile, and its words in each.
const TILE: usize = 16;
/// The rows of the micro-kernel. Two tiles of A and two of B make four of sums, which are all eight registers.
pub(super) const MR: usize = 2 * TILE;
const NR: usize = 4 * TILE;
/// The words of each row that are gathered at a time, where A's rows are not tiles as they lie.
const GATHERED: usize = 8 * TILE;

/// Rows of words: the first, and the bytes between them.
type Words = (*const u8, isize);

/// The tile registers, in one thread.
pub(super) trait Tiles: Sized {
    /// Shapes all eight tiles.
    ///
    /// # Safety
    /// The machine must have them, and the thread must not be using them.
    unsafe fn configure() -> Self;

    /// # Safety
    /// A tile's rows must be readable.
    unsafe fn load<const T: usize>(&mut self, from: Words);

    /// # Safety
    /// A tile's rows must be writable.
    unsafe fn store<const T: usize>(&mut self, to: Words);

    fn zero<const T: usize>(&mut self);

    /// `C += A × B`, where words are four bytes if `is_integer`, and otherwise two `bf16`.
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, is_integer: bool);
}

#[repr(align(64))]
struct Aligned<T>(T);

/// # Safety
/// As for [`MicroKernel::run`](super::MicroKernel::run) with `step`, whose vectors have sixteen lanes. The machine must have `T`.
pub(super) unsafe fn multiply<T: Tiles, P: Step>(step: P, call: &MacroKernel<'_>) {
    let rest = call.k % TILE;
    if call.k < TILE || call.rows == 0 || call.batch.is_empty() {
        // SAFETY: the call is valid for the step.
        return unsafe { registers::one_panel(step, call) };
    }
    let mut sums = MaybeUninit::<Aligned<[[f32; NR]; MR]>>::uninit();
    let sums = sums.as_mut_ptr().cast::<f32>();
    let share = call.ahead.bytes.div_ceil(call.rows.div_ceil(MR) * LINE_BYTES);
    let mut lines = (0..call.ahead.bytes).step_by(LINE_BYTES);
    // SAFETY: the machine has the tiles. Each block is a part of the call, and `sums` has a whole panel for each of its rows.
    unsafe {
        let mut tiles = T::configure();
        for (first, rows) in pieces(call.rows, MR) {
            lines.by_ref().take(share).for_each(|line| prefetch_far(call.ahead.start.wrapping_add(line)));
            let block = rows_of(call, first, rows);
            let resumes = block.accumulate || !block.partial_sums.is_null();
            if resumes {
                sums.write_bytes(0, MR * NR);
            }
            if !block.partial_sums.is_null() {
                sums.copy_from_nonoverlapping(block.partial_sums, rows * NR);
            } else if block.accumulate {
                for row in 0..rows {
                    let earlier = block.out.offset(row as isize * block.out_stride);
                    sums.add(row * NR).copy_from_nonoverlapping(earlier, call.panel.columns);
                }
            }
            add_block(&mut tiles, &block, rest, sums, Pass { resumes, is_integer: P::INTEGER });
            let last = MacroKernel { k: rest, accumulate: false, partial_sums: sums, ahead: Region::NONE, ..block };
            registers::one_panel(step, &last);
        }
    }
}

/// The part of a call that has `rows` rows from `first` on.
fn rows_of<'a>(call: &MacroKernel<'a>, first: usize, rows: usize) -> MacroKernel<'a> {
    let a = match call.a {
        Rows::Strided { start, stride } => {
            Rows::Strided { start: start.wrapping_offset(first as isize * stride), stride }
        }
        Rows::Indirect { table, entry_stride } => Rows::Indirect { table: table.wrapping_add(first), entry_stride },
    };
    let size = match call.rescale.codes {
        Some(_) => 1,
        None if call.narrows => 2,
        None => 4,
    };
    let out = call.out.wrapping_byte_offset(first as isize * call.out_stride * size);
    let partial_sums = call.partial_sums.wrapping_add(if call.partial_sums.is_null() { 0 } else { first * NR });
    MacroKernel { rows, a, out, partial_sums, finish: call.finish.at(first, 0), ..*call }
}

/// # Safety
/// The batch must have that entry, and that row.
unsafe fn start_of(rows: Rows, entry: usize, row: usize) -> *const Word {
    match rows {
        Rows::Strided { start, stride } => start.wrapping_offset(row as isize * stride),
        // SAFETY: the table has that row of that entry.
        Rows::Indirect { table, entry_stride } => unsafe { *table.add(entry * entry_stride + row) },
    }
}

/// How tiles go through some of K.
#[derive(Clone, Copy)]
struct Pass {
    /// Whether the sums continue from what their memory holds, rather than from zero.
    resumes: bool,
    is_integer: bool,
}

/// Adds the products of a call of at most [`MR`] rows to `sums`, but for the first `skipped` steps of each batch entry.
///
/// # Safety
/// The call must be valid, and the steps that are left be whole tiles. `sums` must have `MR` rows of a whole panel.
unsafe fn add_block<T: Tiles>(tiles: &mut T, call: &MacroKernel<'_>, skipped: usize, sums: *mut f32, mut pass: Pass) {
    let mut gathered = MaybeUninit::<Aligned<[[Word; GATHERED]; MR]>>::uninit();
    let (gathered, is_tall) = (gathered.as_mut_ptr().cast::<Word>(), call.rows > TILE);
    for (index, entry) in call.batch.iter().enumerate() {
        let in_place = match call.a {
            Rows::Strided { start, stride } if call.a_step == 1 && call.rows.is_multiple_of(TILE) => {
                Some((start, stride))
            }
            _ => None,
        };
        for (first, count) in pieces(call.k - skipped, if in_place.is_some() { usize::MAX } else { GATHERED }) {
            let (position, b) = (
                entry.a_offset + (skipped + first) as isize * call.a_step,
                call.panel.skip(entry.panel_row + skipped + first),
            );
            // SAFETY: the call has these rows and these steps. The panel's vectors are readable, and `sums` has its width.
            unsafe {
                let (a, stride) =
                    in_place.map(|(start, stride)| (start.wrapping_offset(position), stride)).unwrap_or_else(|| {
                        for row in 0..call.rows.next_multiple_of(TILE) {
                            // Rows beyond the last repeat it, and nobody reads their sums.
                            let (from, to) = (
                                start_of(call.a, index, row.min(call.rows - 1)).wrapping_offset(position),
                                gathered.add(row * GATHERED),
                            );
                            match call.a_step {
                                1 => to.cast::<u8>().copy_from_nonoverlapping(from.cast(), 4 * count),
                                step => (0..count)
                                    .for_each(|k| to.add(k).write(from.offset(k as isize * step).read_unaligned())),
                            }
                        }
                        (gathered.cast_const(), GATHERED as isize)
                    });
                for column in (0..call.panel.columns).step_by(2 * TILE) {
                    let (a, b) = ((a.cast(), 4 * stride), (b.start.add(4 * column), b.step));
                    let (c, is_wide) =
                        ((sums.add(column).cast_const().cast(), 4 * NR as isize), column + TILE < call.panel.columns);
                    add_square(tiles, [a, b, c], count, [is_tall, is_wide], pass);
                }
            }
            pass.resumes = true;
        }
    }
}

/// Adds `steps` steps to a tile of sums, to the one beside it if `is_wide`, and to those below them if `is_tall`.
///
/// # Safety
/// A and B must be valid for those tiles and steps, and the sums for all four tiles.
#[inline(always)]
unsafe fn add_square<T: Tiles>(
    tiles: &mut T,
    [a, b, c]: [Words; 3],
    steps: usize,
    [is_tall, is_wide]: [bool; 2],
    Pass { resumes, is_integer }: Pass,
) {
    let at = |(start, stride): Words, row: usize, word: usize| {
        (start.wrapping_offset(row as isize * stride).wrapping_add(4 * word), stride)
    };
    // SAFETY: all three are valid for these tiles.
    unsafe {
        if resumes {
            tiles.load::<0>(c);
            tiles.load::<1>(at(c, 0, TILE));
            tiles.load::<2>(at(c, TILE, 0));
            tiles.load::<3>(at(c, TILE, TILE));
        } else {
            tiles.zero::<0>();
            tiles.zero::<1>();
            tiles.zero::<2>();
            tiles.zero::<3>();
        }
        // Tiles are not renamed, so each is loaded as late as it can be, under the others' products.
        for step in (0..steps).step_by(TILE) {
            tiles.load::<4>(at(a, 0, step));
            tiles.load::<6>(at(b, step, 0));
            tiles.multiply::<0, 4, 6>(is_integer);
            if is_wide {
                tiles.load::<7>(at(b, step, TILE));
                tiles.multiply::<1, 4, 7>(is_integer);
            }
            if is_tall {
                tiles.load::<5>(at(a, TILE, step));
                tiles.multiply::<2, 5, 6>(is_integer);
                if is_wide {
                    tiles.multiply::<3, 5, 7>(is_integer);
                }
            }
        }
        tiles.store::<0>(c);
        tiles.store::<1>(at(c, 0, TILE));
        tiles.store::<2>(at(c, TILE, 0));
        tiles.store::<3>(at(c, TILE, TILE));
    }
}

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
pub(super) mod hardware {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;
    use std::sync::LazyLock;

    use super::{Aligned, TILE, Tiles, Words};

    /// The real registers. They are released when this is dropped, so that switching threads need not save them.
    pub struct Amx(());

    /// Whether `FRIT_ISA` asks for AMX, the machine has it for bytes and for `bf16`, and Linux lets this process use it.
    pub fn is_enabled() -> bool {
        static IS_ENABLED: LazyLock<bool> = LazyLock::new(|| {
            const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
            const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
            const XFEATURE_XTILEDATA: libc::c_long = 18;
            std::env::var_os("FRIT_ISA").is_some_and(|name| name == "amx")
                && is_x86_feature_detected!("avx512vnni")
                && is_x86_feature_detected!("avx512bf16")
                && __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
                // SAFETY: the request passes no memory.
                && unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) } == 0
        });
        *IS_ENABLED
    }

    impl Tiles for Amx {
        #[inline(always)]
        unsafe fn configure() -> Self {
            // The palette, then each tile's bytes in a row as `u16`, and then its rows.
            static SHAPES: Aligned<[u8; 64]> = {
                let (mut shapes, mut tile) = ([0; 64], 0);
                shapes[0] = 1;
                while tile < 8 {
                    (shapes[16 + 2 * tile], shapes[48 + tile]) = (4 * TILE as u8, TILE as u8);
                    tile += 1;
                }
                Aligned(shapes)
            };
            // SAFETY: the machine has the instruction, which reads these 64 bytes. No compiled code uses the tiles.
            unsafe { asm!("ldtilecfg [{}]", in(reg) SHAPES.0.as_ptr(), options(nostack, readonly, preserves_flags)) };
            Self(())
        }

        #[inline(always)]
        unsafe fn load<const T: usize>(&mut self, (start, stride): Words) {
            // SAFETY: the tiles are configured, and the rows are readable.
            unsafe {
                asm!("tileloadd tmm{}, [{} + {}]", const T, in(reg) start, in(reg) stride, options(nostack, readonly, preserves_flags));
            }
        }

        #[inline(always)]
        unsafe fn store<const T: usize>(&mut self, (start, stride): Words) {
            // SAFETY: the tiles are configured, and the rows are writable.
            unsafe {
                asm!("tilestored [{} + {}], tmm{}", in(reg) start, in(reg) stride, const T, options(nostack, preserves_flags))
            };
        }

        #[inline(always)]
        fn zero<const T: usize>(&mut self) {
            // SAFETY: the tiles are configured, and the instruction touches nothing else.
            unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem, preserves_flags)) };
        }

        #[inline(always)]
        fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, is_integer: bool) {
            // SAFETY: the tiles are configured, and the instructions touch nothing else.
            unsafe {
                if is_integer {
                    asm!("tdpbusd tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags));
                } else {
                    asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem, preserves_flags));
                }
            }
        }
    }

    impl Drop for Amx {
        fn drop(&mut self) {
            // SAFETY: the machine has the instruction, which touches only the tiles.
            unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
        }
    }
}

/// The instructions as Intel's manual defines them, so that everything around them is tested on any machine.
#[cfg(test)]
pub(super) struct Model([[[u32; TILE]; TILE]; 8]);

#[cfg(test)]
impl Tiles for Model {
    unsafe fn configure() -> Self {
        Self([[[0; TILE]; TILE]; 8])
    }

    unsafe fn load<const T: usize>(&mut self, (start, stride): Words) {
        // SAFETY: the rows are readable.
        self.0[T] = std::array::from_fn(|row| unsafe {
            start.offset(row as isize * stride).cast::<[u32; TILE]>().read_unaligned()
        });
    }

    unsafe fn store<const T: usize>(&mut self, (start, stride): Words) {
        for (row, &words) in self.0[T].iter().enumerate() {
            // SAFETY: the rows are writable.
            unsafe { start.offset(row as isize * stride).cast_mut().cast::<[u32; TILE]>().write_unaligned(words) };
        }
    }

    fn zero<const T: usize>(&mut self) {
        self.0[T] = [[0; TILE]; TILE];
    }

    #[inline(never)]
    fn multiply<const C: usize, const A: usize, const B: usize>(&mut self, is_integer: bool) {
        let (a, b) = (self.0[A], self.0[B]);
        for (sums, a) in self.0[C].iter_mut().zip(a) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let words = a.iter().zip(&b).map(|(&a, b)| (a, b[column]));
                *sum = if is_integer {
                    let bytes = words.flat_map(|(a, b)| a.to_le_bytes().into_iter().zip(b.to_le_bytes()));
                    bytes.fold(*sum, |sum, (a, b)| sum.wrapping_add_signed(i32::from(a) * i32::from(b.cast_signed())))
                } else {
                    // The even and the odd products have sums of their own.
                    let half = |shift: u32| {
                        let number = |word: u32| f32::from_bits(word >> shift << 16);
                        words.clone().fold(0.0, |sum, (a, b)| number(a).mul_add(number(b), sum))
                    };
                    (f32::from_bits(*sum) + (half(0) + half(16))).to_bits()
                };
            }
        }
    }
}
