//! The positions of the extremes along an axis.

use frit_ir::{DType, Result, byte_size};

use super::cast;
use super::fold::total_type;
use super::lines::Lines;
use crate::axes::{Split, pieces};
use crate::interpreter::Program;
use crate::plane::Plane;
use crate::{Fault, Isa, Kernel, Layout, Task};

/// The values that are tested together for whether any is a candidate.
const STRETCH: usize = 16;

/// A value's key and its position. The best candidate is the least.
type Candidate = (i64, i64);

/// One line's selection so far. Its candidates follow those of the line before.
#[derive(Clone, Copy)]
struct Selection {
    count: usize,
    /// No candidate that is greater can be among the best.
    bar: Candidate,
}

/// Finds the `i64` positions of the best few elements of each line, best first.
#[derive(Debug)]
pub struct Rank {
    /// Gives the values as `total`.
    widen: Program,
    total: DType,
    k: usize,
    /// The candidates that a line collects before it drops all but the best `k`.
    capacity: usize,
    /// All ones to prefer large values, and likewise late positions. These flip the bits of a candidate.
    flips: Candidate,
    nan_key: i64,
    lines: Lines,
    height: usize,
    width: usize,
    split: Split,
}

impl Rank {
    /// As many extremes as the output's `axis` is long. Ties go to the lower position, and NaN is larger than any number.
    /// The operands are the input and the output.
    ///
    /// # Errors
    /// When the candidates would not fit in any memory.
    pub fn top(
        isa: Isa,
        axis: usize,
        largest: bool,
        dtype: DType,
        input: &Layout,
        output: &Layout,
        threads: usize,
    ) -> Result<Self> {
        let (total, k) = (total_type(dtype), output.shape[axis]);
        let widen = Program::new(isa, &cast(dtype, total)?)?;
        let lines = Lines::new(axis, [(input, dtype.size()), (output, 8)]);
        let capacity = if k == 1 { 1 } else { k.saturating_mul(2).max(32).min(lines.len) };
        let (height, width) = lines.block_shape(widen.lanes());
        byte_size(DType::I64, &[height, capacity, 4])?;
        let split = Split::new(if k == 0 { 0 } else { lines.count() }, lines.len.saturating_mul(8), threads);
        let (flips, nan_key) = if largest { ((!0, 0), i64::MIN) } else { ((0, 0), i64::MAX) };
        Ok(Self { widen, total, k, capacity, flips, nan_key, lines, height, width, split })
    }

    /// Makes NaN the best value, whether the largest or the smallest is wanted, and gives ties to the `last` or first.
    #[must_use]
    pub fn preferring_nan(self, last: bool) -> Self {
        Self { nan_key: i64::MIN, flips: (self.flips.0, -i64::from(last)), ..self }
    }

    /// An integer that is less for better values.
    #[inline(always)]
    fn key(&self, bits: i64) -> i64 {
        let magnitude = bits & i64::MAX;
        let rising = match self.total {
            DType::F64 if f64::from_bits(bits as u64).is_nan() => return self.nan_key,
            DType::F64 if bits < 0 => -magnitude,
            DType::U64 => bits ^ i64::MIN,
            _ => bits,
        };
        rising ^ self.flips.0
    }

    /// Whether the values are floats that are all worse than the bar, as nearly all of a long line are. It uses vectors.
    fn are_worse(&self, bar: i64, values: &[i64]) -> bool {
        let rising = bar ^ self.flips.0;
        let bound = f64::from_bits(rising.unsigned_abs()).copysign(rising as f64);
        let floats = values.iter().map(|&bits| f64::from_bits(bits as u64));
        let sign = if self.flips.0 == 0 { -1.0 } else { 1.0 };
        self.total == DType::F64
            && bar != i64::MAX
            && floats.fold(true, |all, value| all & (sign * value < sign * bound))
    }

    /// Offers a stretch of a line that starts at position `first`.
    fn offer(&self, selection: &mut Selection, candidates: &mut [Candidate], values: &[i64], first: usize) {
        for (values, first) in values.chunks(STRETCH).zip((first..).step_by(STRETCH)) {
            if !self.are_worse(selection.bar.0, values) {
                self.offer_each(selection, candidates, values, first);
            }
        }
    }

    fn offer_each(&self, selection: &mut Selection, candidates: &mut [Candidate], values: &[i64], first: usize) {
        let offers =
            values.iter().zip(first as i64..).map(|(&bits, position)| (self.key(bits), position ^ self.flips.1));
        if self.k == 1 {
            for offer in offers {
                if offer.0 <= selection.bar.0 {
                    selection.bar = selection.bar.min(offer);
                }
            }
            (selection.count, candidates[0]) = (1, selection.bar);
            return;
        }
        for offer in offers {
            if offer < selection.bar {
                if selection.count == self.capacity {
                    *selection = Selection { count: self.k, bar: *candidates.select_nth_unstable(self.k - 1).1 };
                }
                candidates[selection.count] = offer;
                selection.count += 1;
            }
        }
    }
}

// SAFETY: each task has lines of its own.
unsafe impl Kernel for Rank {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.height * (self.width * 8 + size_of::<Selection>() + self.capacity * size_of::<Candidate>())
    }

    fn describe(&self) -> String {
        format!("select {} in one pass", self.k)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        // SAFETY: the scratch holds a block, a selection for each row, and their candidates. Any bits are valid in them.
        let (selections, candidates) = unsafe {
            let selections = task.scratch.add(self.height * self.width * 8).cast::<Selection>();
            let candidates = selections.add(self.height).cast::<Candidate>();
            (
                std::slice::from_raw_parts_mut(selections, self.height),
                std::slice::from_raw_parts_mut(candidates, self.height * self.capacity),
            )
        };
        for group in self.lines.groups([task.operands[0], task.operands[1]], self.split.range(task.index), self.height)
        {
            let selections = &mut selections[..group.rows];
            selections.fill(Selection { count: 0, bar: (i64::MAX, i64::MAX) });
            for (column, columns) in pieces(self.lines.len, self.width) {
                let block = Plane::packed(task.scratch, columns, 8);
                // SAFETY: the block lies within the input, and the scratch holds it.
                let values = unsafe {
                    self.widen.run(|_| group.input.shifted(0, column), block, group.rows, columns)?;
                    std::slice::from_raw_parts(task.scratch.cast::<i64>(), group.rows * columns)
                };
                let lines = selections.iter_mut().zip(candidates.chunks_exact_mut(self.capacity));
                for ((selection, candidates), values) in lines.zip(values.chunks_exact(columns)) {
                    self.offer(selection, candidates, values, column);
                }
            }
            for (row, (selection, candidates)) in
                selections.iter().zip(candidates.chunks_exact_mut(self.capacity)).enumerate()
            {
                candidates[..selection.count].sort_unstable();
                for (place, (_, position)) in candidates[..self.k].iter().enumerate() {
                    // SAFETY: each line of the output has `k` places.
                    unsafe { group.output.at(row, place).cast::<i64>().write_unaligned(position ^ self.flips.1) };
                }
            }
        }
        Ok(())
    }
}
