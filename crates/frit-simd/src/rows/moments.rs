//! The mean and variance of the groups that sums in `f32` get wrong, by the shifted-data algorithm in `f64`.
//!
//! A mean that is off by one rounding turns a constant group into noise, which a small epsilon then amplifies to one. So
//! the kernels check each group's statistics, and take them again here if the mean dwarfs the deviation, or if the squares
//! overflow or vanish. See Chan, Golub and LeVeque, "Algorithms for Computing the Sample Variance" (1983).

use frit_ir::{DType, Scalar};

use super::at_least_f32;
use crate::axes::{Axes, Axis, Split};
use crate::{Fault, Kernel, Layout, Task};

/// Whether statistics that were summed in `f32` are as good as their rounding.
#[inline(always)]
pub(super) fn are_accurate(mean: f64, variance: f64, epsilon: f32) -> bool {
    mean * mean <= 64.0 * variance && (1e-30..1e30).contains(&(variance + f64::from(epsilon)))
}

/// Sums of some values' distances from a pivot, and of their squares.
#[derive(Clone, Copy)]
pub(super) struct Moments {
    pivot: f64,
    center: bool,
    count: usize,
    sums: [[f64; Self::WAYS]; 2],
}

impl Moments {
    /// Independent sums, which the compiler makes vectors of.
    const WAYS: usize = 8;

    /// The pivot is the rough `mean`, or the `first` value if that overflowed. Unless `center`, the mean is taken as zero.
    #[inline(always)]
    pub fn new(center: bool, mean: f64, first: f64) -> Self {
        let pivot = if mean.is_finite() { mean } else { first };
        Self { pivot: if center { pivot } else { 0.0 }, center, count: 0, sums: [[0.0; Self::WAYS]; 2] }
    }

    #[inline(always)]
    pub fn add(&mut self, count: usize, value: impl Fn(usize) -> f64) {
        let [mut sums, mut squares] = self.sums;
        let mut add = |way: usize, at: usize| {
            let distance = value(at) - self.pivot;
            (sums[way], squares[way]) = (sums[way] + distance, squares[way] + distance * distance);
        };
        let whole = count - count % Self::WAYS;
        (0..whole).step_by(Self::WAYS).for_each(|first| (0..Self::WAYS).for_each(|way| add(way, first + way)));
        (whole..count).for_each(|at| add(0, at));
        (self.sums, self.count) = ([sums, squares], self.count + count);
    }

    /// The mean as the sum of two parts, the larger first, and the inverse of the deviation.
    #[inline(always)]
    pub fn finish(self, epsilon: f32) -> ([f64; 2], f64) {
        let [shift, square] = self.sums.map(|sums| sums.iter().sum::<f64>() / self.count as f64);
        let shift = if self.center { shift } else { 0.0 };
        let variance = square - shift * shift;
        // Rounding may leave it just below zero. A NaN stays.
        let variance = if variance < 0.0 { 0.0 } else { variance };
        ([self.pivot, shift], (variance + f64::from(epsilon)).sqrt().recip())
    }
}

/// Turns each group's rough mean and variance into an accurate mean, in two parts, and the inverse of the deviation.
///
/// The operands are the input and three dense statistics: the mean, its second part, and the variance, which is replaced.
pub(super) struct Refine {
    dtype: DType,
    epsilon: f32,
    center: bool,
    groups: Axes,
    /// A group's axes: the outer ones, and the innermost.
    lines: (Axes, Axis),
    split: Split,
}

impl Refine {
    pub fn new(job: &super::Normalization<'_>, threads: usize) -> Self {
        let (input, dtype): (&Layout, _) = (job.input, job.dtype);
        let axes = |reduced| Axes::new(&input.shape, &[(input, dtype.size())], |at| job.axes.contains(&at) == reduced);
        let (groups, mut lines) = (axes(false), axes(true).in_memory_order_of(0));
        let split = Split::new(if lines.count() == 0 { 0 } else { groups.count() }, 16 + lines.count() / 16, threads);
        let line = lines.take(None);
        Self { dtype, epsilon: job.epsilon, center: job.center, groups, lines: (lines, line), split }
    }
}

/// # Safety
/// A float of this type must be readable.
#[inline(always)]
unsafe fn read(dtype: DType, from: *const u8) -> f64 {
    // SAFETY: each arm reads one value of `dtype`.
    unsafe {
        match dtype {
            DType::F32 => from.cast::<f32>().read_unaligned().into(),
            DType::F64 => from.cast::<f64>().read_unaligned(),
            _ => Scalar::read(dtype, std::slice::from_raw_parts(from, dtype.size())).to_f64(),
        }
    }
}

// SAFETY: each task has groups of its own.
unsafe impl Kernel for Refine {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn describe(&self) -> String {
        "check the statistics".into()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (wide, (lines, line)) = (at_least_f32(self.dtype), &self.lines);
        for group in self.split.range(task.index) {
            let start = task.operands[0].wrapping_offset(self.groups.offset(0, group));
            let places = [1, 2, 3].map(|at| task.operands[at].wrapping_add(group * wide.size()));
            // SAFETY: the group lies within the input, and each statistic has a place for it, which is this task's.
            unsafe {
                let (mean, variance) = (if self.center { read(wide, places[0]) } else { 0.0 }, read(wide, places[2]));
                let mut results = [mean, 0.0, (variance + f64::from(self.epsilon)).sqrt().recip()];
                if !are_accurate(mean, variance, self.epsilon) {
                    let mut moments = Moments::new(self.center, mean, read(self.dtype, start));
                    for start in (0..lines.count()).map(|index| start.offset(lines.offset(0, index))) {
                        moments.add(line.len, |at| read(self.dtype, start.offset(at as isize * line.strides[0])));
                    }
                    let ([pivot, shift], scale) = moments.finish(self.epsilon);
                    let mean = if wide == DType::F32 { f64::from((pivot + shift) as f32) } else { pivot + shift };
                    results = [mean, (pivot - mean) + shift, scale];
                }
                for (place, result) in places.into_iter().zip(results) {
                    match wide {
                        DType::F32 => place.cast::<f32>().write(result as f32),
                        _ => place.cast::<f64>().write(result),
                    }
                }
            }
        }
        Ok(())
    }
}
