//! Arg-max and arg-min with one line in each lane, for lines that are short or that run across memory, as classes do
//! across a segmenter's channels.

use super::fold::{for_each_vector, load};
use super::lines::{Group, Lines};
use crate::axes::Split;
use crate::kernel::carve;
use crate::plane::{self, Plane};
use crate::simd::MAX_LANES;
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

/// The lines that are searched together.
const HEIGHT: usize = 32 * MAX_LANES;
/// Lines up to this long are worth transposing.
const SHORT: usize = 16;

/// Finds the `i64` position of each line's extreme, which a NaN is. The operands are the input, of `f32`, and the output.
#[derive(Debug)]
pub struct ArgAcross {
    isa: Isa,
    largest: bool,
    last: bool,
    lines: Lines,
    split: Split,
}

impl ArgAcross {
    /// Nothing if the lines are better searched one by one. Of equal extremes, it takes the `last` or else the first.
    pub fn new(
        isa: Isa,
        axis: usize,
        [largest, last]: [bool; 2],
        [input, output]: [&Layout; 2],
        threads: usize,
    ) -> Option<Self> {
        let lines = Lines::new(axis, [(input, 4), (output, 8)]);
        let (count, stride) = lines.across();
        // Positions are counted in `f32`.
        let suits = count >= isa.lanes() && (lines.len <= SHORT || stride == 4 && lines.len <= 1 << 24);
        let split = Split::new(lines.count(), lines.len + 4, threads);
        suits.then_some(Self { isa, largest, last, lines, split })
    }

    /// # Safety
    /// The group must lie within the operands, and each part of scratch memory have room for [`HEIGHT`] values.
    #[inline(always)]
    unsafe fn search<S: Simd>(
        &self,
        s: S,
        Group { input, output, rows, .. }: Group,
        [best, places, copy]: [*mut f32; 3],
    ) {
        let sign = s.splat(if self.largest { 0.0 } else { -0.0 });
        // SAFETY: each line has these positions, and the scratch memory has whole vectors.
        unsafe {
            for position in 0..self.lines.len {
                let mut values = input.at(0, position).cast::<f32>();
                if input.row != 4 {
                    let from = input.shifted(0, position).transposed();
                    plane::copy(self.isa, 4, from, Plane::packed(copy.cast(), rows, 4), 1, rows);
                    values = copy;
                }
                for_each_vector(
                    s,
                    rows,
                    #[inline(always)]
                    |at, lanes| {
                        let (value, old) = (s.xor(load(s, values.add(at), lanes), sign), s.load(best.add(at)));
                        let stays = match (position, self.last) {
                            (0, _) => s.first_lanes(0),
                            (_, true) => s.mask_and(s.eq(value, value), s.mask_not(s.le(old, value))),
                            (_, false) => s.mask_or(s.mask_not(s.eq(old, old)), s.le(value, old)),
                        };
                        s.store(best.add(at), s.select(stays, old, value));
                        s.store(places.add(at), s.select(stays, s.load(places.add(at)), s.splat(position as f32)));
                    },
                );
            }
            for row in 0..rows {
                output.at(row, 0).cast::<i64>().write_unaligned((*places.add(row)).to_int_unchecked());
            }
        }
    }
}

// SAFETY: each task has lines of its own.
unsafe impl Kernel for ArgAcross {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        3 * HEIGHT * size_of::<f32>()
    }

    fn describe(&self) -> String {
        format!("{} search, one line in each lane", self.isa)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        for group in self.lines.groups([task.operands[0], task.operands[1]], self.split.range(task.index), HEIGHT) {
            // SAFETY: the lines are the task's, and the scratch memory has these parts.
            dispatch!(self.isa, |s| unsafe { self.search(s, group, carve(task.scratch, [HEIGHT; 3])) });
        }
        Ok(())
    }
}
