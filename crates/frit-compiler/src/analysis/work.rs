//! The cost model: work is arithmetic, memory traffic and steps, and time is their weighted sum.

use std::iter::Sum;
use std::ops::{Add, Mul, Sub};

use frit_ir::{Dim, TensorType};

/// The bytes that any read at a random place costs.
const CACHE_LINE: f64 = 64.0;

/// Work at known sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    /// Arithmetic operations. A multiply-add counts as two.
    pub flops: f64,
    /// Bytes read and written.
    pub bytes: f64,
    /// Steps of the program.
    pub steps: f64,
}

impl Estimate {
    /// The time on a nominal machine: 400 GFLOP/s, 30 GB/s, and a microsecond a step.
    ///
    /// The rates are fixed, so that a model compiles to the same sums on any machine and any number of threads.
    pub fn seconds(&self) -> f64 {
        self.flops / 400e9 + self.bytes / 30e9 + self.steps * 1e-6
    }
}

/// Work at symbolic sizes: a sum of estimates, each times a matmul of lengths.
#[derive(Clone, Debug, Default)]
pub(crate) struct Work {
    known: Estimate,
    symbolic: Vec<(Estimate, Vec<Dim>)>,
}

impl Estimate {
    fn plus(self, other: Self, times: f64) -> Self {
        let Self { flops, bytes, steps } = other;
        Self { flops: self.flops + flops * times, bytes: self.bytes + bytes * times, steps: self.steps + steps * times }
    }
}

impl Work {
    fn each<'a>(unit: Estimate, lengths: impl IntoIterator<Item = &'a Dim>) -> Self {
        let (mut count, mut unknown) = (1.0, Vec::new());
        for length in lengths {
            match length.as_const() {
                Some(length) => count *= length as f64,
                None => unknown.push(length.clone()),
            }
        }
        let known = Estimate::default().plus(unit, count);
        if unknown.is_empty() {
            Self { known, ..Self::default() }
        } else {
            Self { symbolic: vec![(known, unknown)], ..Self::default() }
        }
    }

    pub(crate) fn steps(steps: f64) -> Self {
        Self::each(Estimate { steps, ..Estimate::default() }, [])
    }

    /// This many operations for each position in a shape.
    pub(crate) fn flops<'a>(flops: f64, shape: impl IntoIterator<Item = &'a Dim>) -> Self {
        Self::each(Estimate { flops, ..Estimate::default() }, shape)
    }

    /// This many bytes for each position in a shape.
    pub(crate) fn bytes<'a>(bytes: f64, shape: impl IntoIterator<Item = &'a Dim>) -> Self {
        Self::each(Estimate { bytes, ..Estimate::default() }, shape)
    }

    /// Reading or writing a whole tensor.
    pub(crate) fn touching(ty: &TensorType) -> Self {
        Self::bytes(ty.dtype.size() as f64, &ty.shape)
    }

    /// What a value costs by being the result of a step of its own: it is written, and read again.
    pub(crate) fn storing(ty: &TensorType) -> Self {
        Self::touching(ty) * 2.0 + Self::steps(1.0)
    }

    /// Reading `entries` rows of `width` elements of `size` bytes, each at a random place.
    pub(crate) fn gathering(entries: &Dim, width: &Dim, size: usize) -> Self {
        match width.as_const() {
            Some(width) => Self::bytes(CACHE_LINE.max(width as f64 * size as f64), [entries]),
            None => Self::bytes(size as f64, [entries, width]),
        }
    }

    /// Grouping `entries` edges by row, and bringing their sources into that order.
    pub(crate) fn sorting(entries: &Dim, rows: &Dim) -> Self {
        Self::bytes(CACHE_LINE, [entries]) + Self::bytes(32.0, [rows]) + Self::steps(2.0)
    }

    /// A step that multiplies `[rows, depth]` by `[depth, columns]`, in elements of `size` bytes.
    pub(crate) fn product([rows, depth, columns]: [&Dim; 3], size: usize) -> Self {
        let matrices = [[rows, depth], [depth, columns], [rows, columns]].map(|shape| Self::bytes(size as f64, shape));
        matrices.into_iter().sum::<Self>() + Self::flops(2.0, [rows, depth, columns]) + Self::steps(1.0)
    }

    /// The work when each size has the value that `length` gives, if it has one for each.
    pub(crate) fn at(&self, length: impl Fn(&Dim) -> Option<f64>) -> Option<Estimate> {
        self.symbolic.iter().try_fold(self.known, |sum, (unit, lengths)| {
            Some(sum.plus(*unit, lengths.iter().map(&length).product::<Option<f64>>()?))
        })
    }
}

impl Add for Work {
    type Output = Self;
    fn add(mut self, other: Self) -> Self {
        self.known = self.known.plus(other.known, 1.0);
        self.symbolic.extend(other.symbolic);
        self
    }
}

impl Mul<f64> for Work {
    type Output = Self;
    fn mul(mut self, times: f64) -> Self {
        let units = self.symbolic.iter_mut().map(|(unit, _)| unit).chain([&mut self.known]);
        units.for_each(|unit| *unit = Estimate::default().plus(*unit, times));
        self
    }
}

impl Sub for Work {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.add(other.mul(-1.0))
    }
}

impl Sum for Work {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
