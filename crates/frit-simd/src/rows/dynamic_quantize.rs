//! Quantization by a tensor's own range: one pass finds the extremes, and a second writes the codes.

use std::array::from_fn;

use frit_ir::quant::ByteGrid;

use crate::axes::Split;
use crate::cache::LINE_BYTES;
use crate::{Fault, Isa, Kernel, Simd, Task, dispatch};

/// Tasks get whole multiples of this many elements, so that no two write one cache line.
const UNIT: usize = LINE_BYTES;

/// The operands are dense: the `f32` input, its codes, their scale and their zero point.
#[derive(Debug)]
pub struct DynamicQuantize {
    isa: Isa,
    count: usize,
    split: Split,
}

impl DynamicQuantize {
    /// For so many elements.
    pub fn new(isa: Isa, count: usize, threads: usize) -> Self {
        Self { isa, count, split: Split::new(count.div_ceil(UNIT).max(1), UNIT, threads) }
    }
}

/// The least and the greatest of zero and `values`. If one is NaN, so is the greatest.
#[inline(always)]
fn extremes<S: Simd>(s: S, values: &[f32]) -> [f32; 2] {
    let (mut low, mut high, mut are_numbers) = ([s.zero(); 4], [s.zero(); 4], s.eq(s.zero(), s.zero()));
    let fours = values.chunks_exact(4 * S::LANES);
    let rest = fours.remainder();
    for four in fours {
        for way in 0..4 {
            // SAFETY: the chunk has four vectors.
            let x = unsafe { s.load(four.as_ptr().add(way * S::LANES)) };
            (low[way], high[way], are_numbers) =
                (s.min(low[way], x), s.max(high[way], x), s.mask_and(are_numbers, s.eq(x, x)));
        }
    }
    let greatest = |[a, b, c, d]: [S::F32; 4]| s.max_lanes(s.max(s.max(a, b), s.max(c, d)));
    let whole = [-greatest(low.map(|low| s.neg(low))), if s.all(are_numbers) { greatest(high) } else { f32::NAN }];
    rest.iter().fold(whole, |extremes, &x| ByteGrid::widen(extremes, [x; 2]))
}

#[inline(always)]
fn encode<S: Simd>(s: S, grid: ByteGrid, values: &[f32], codes: &mut [u8]) {
    let (scale, whole) = (s.splat(grid.scale), values.len() - values.len() % (4 * S::LANES));
    for (four, codes) in values.chunks_exact(4 * S::LANES).zip(codes.chunks_exact_mut(4 * S::LANES)) {
        // SAFETY: both chunks have four vectors' elements.
        unsafe {
            let steps = from_fn(|way| s.div(s.load(four.as_ptr().add(way * S::LANES)), scale));
            let start = codes.as_mut_ptr();
            s.store_four_u8::<true>(from_fn(|way| start.add(way * S::LANES)), steps, [grid.zero, 0]);
        }
    }
    codes[whole..].iter_mut().zip(&values[whole..]).for_each(|(code, &x)| *code = grid.code(x));
}

// SAFETY: each task has codes of its own, and a place for its extremes. The first alone writes the grid.
unsafe impl Kernel for DynamicQuantize {
    fn phases(&self) -> usize {
        2
    }

    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn shared_bytes(&self) -> usize {
        self.split.tasks * size_of::<[f32; 2]>()
    }

    fn describe(&self) -> String {
        format!("{} extremes, and then codes", self.isa)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (units, found) = (self.split.range(task.index), task.shared.cast::<[f32; 2]>());
        let [start, end] = [units.start, units.end].map(|unit| self.count.min(unit * UNIT));
        // SAFETY: the input and the codes have `count` elements, and the first phase has written each task's extremes.
        unsafe {
            let values = std::slice::from_raw_parts(task.operands[0].cast::<f32>().add(start), end - start);
            if task.phase == 0 {
                found.add(task.index).write(dispatch!(self.isa, |s| extremes(s, values)));
                return Ok(());
            }
            let found = std::slice::from_raw_parts(found, self.split.tasks).iter().copied();
            let grid = ByteGrid::spanning(found.fold([0.0; 2], ByteGrid::widen));
            let codes = std::slice::from_raw_parts_mut(task.operands[1].add(start), end - start);
            dispatch!(self.isa, |s| encode(s, grid, values, codes));
            if task.index == 0 {
                task.operands[2].cast::<f32>().write_unaligned(grid.scale);
                task.operands[3].write(grid.zero);
            }
        }
        Ok(())
    }
}
