//! The matrices of a batched matmul whose operands are all read where they lie.

use std::ops::Range;

use crate::Layout;
use crate::axes::{Axes, runs};
use crate::plane::Plane;

#[derive(Debug)]
pub(super) struct Batch {
    axes: Axes,
    m: usize,
    pub k: usize,
    pub n: usize,
    /// For A, B and C, the bytes between rows and between columns.
    strides: [[isize; 2]; 3],
}

impl Batch {
    /// A, B and C have the same batch axes, and elements of these sizes.
    pub fn new(layouts @ [a, b, c]: [&Layout; 3], sizes: [usize; 3]) -> Self {
        let last = c.rank() - 1;
        assert!(a.shape[..last] == c.shape[..last] && b.shape[..last - 1] == c.shape[..last - 1]);
        assert!(b.shape[last - 1..] == [a.shape[last], c.shape[last]]);
        let operands = [0, 1, 2].map(|at| (layouts[at], sizes[at]));
        let strides = operands.map(|(layout, size)| [last - 1, last].map(|axis| layout.strides[axis] * size as isize));
        let axes = Axes::new(&c.shape[..last - 1], &operands, |_| true);
        Self { axes, m: c.shape[last - 1], k: a.shape[last], n: c.shape[last], strides }
    }

    /// The rows of all matrices of C.
    pub fn rows(&self) -> usize {
        self.axes.count() * self.m
    }

    /// Cuts some of those rows where a matrix ends. Each block is its first row, its height, and its parts of the operands.
    pub fn blocks(
        &self,
        operands: [*mut u8; 3],
        rows: Range<usize>,
    ) -> impl Iterator<Item = (usize, usize, [Plane; 3])> {
        runs(rows, self.m).map(move |(matrix, first, count)| {
            let offsets = self.axes.offsets::<3>(matrix);
            let [a, b, c] = [0, 1, 2].map(|at| {
                let [row, column] = self.strides[at];
                Plane { start: operands[at].wrapping_offset(offsets[at]), row, column }
            });
            (matrix * self.m + first, count, [a.shifted(first, 0), b, c.shifted(first, 0)])
        })
    }
}
