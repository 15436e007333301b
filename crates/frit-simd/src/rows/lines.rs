//! The lines of a tensor along one axis, and the lines of a result that go with them.

use std::ops::Range;

use crate::Layout;
use crate::axes::{Axes, Axis, runs};
use crate::plane::Plane;

#[derive(Debug)]
pub(super) struct Lines {
    /// Strides are the input's, then the output's.
    outer: Axes,
    across: Axis,
    along: [isize; 2],
    /// The bytes of an element.
    sizes: [isize; 2],
    /// The length of an input line.
    pub len: usize,
}

/// Evenly spaced lines, as the rows of two planes.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub input: Plane,
    pub output: Plane,
    /// The number of the first line, in the order of the tensor's axes.
    pub first: usize,
    pub rows: usize,
}

impl Lines {
    /// `operands` are the input and the output, with their element sizes.
    pub fn new(axis: usize, operands: [(&Layout, usize); 2]) -> Self {
        let shape = &operands[0].0.shape;
        let mut outer = Axes::new(shape, &operands, |other| other != axis);
        let across = outer.take(None);
        let stride = |(layout, size): (&Layout, usize)| match layout.shape[axis] {
            0 | 1 => size as isize,
            _ => layout.strides[axis] * size as isize,
        };
        Self {
            outer,
            across,
            along: operands.map(stride),
            sizes: operands.map(|(_, size)| size as isize),
            len: shape[axis],
        }
    }

    /// The number of lines that have any elements.
    pub fn count(&self) -> usize {
        if self.len == 0 { 0 } else { self.outer.count() * self.across.len }
    }

    /// How many lines are evenly spaced, and the bytes between them in the input.
    pub fn across(&self) -> (usize, isize) {
        (self.across.len, self.across.strides[0])
    }

    /// Whether the elements of every line are neighbors.
    pub fn are_contiguous(&self) -> bool {
        self.along == self.sizes
    }

    /// The shape of blocks of at most `lanes` that use whole cache lines of the input.
    pub fn block_shape(&self, lanes: usize) -> (usize, usize) {
        let runs_across = self.across.len > 1 && self.across.strides[0].unsigned_abs() < self.along[0].unsigned_abs();
        let width = self.len.clamp(1, if runs_across { lanes / 16 } else { lanes });
        ((lanes / width).min(self.across.len.max(1)), width)
    }

    /// The lines in `range`, at most `height` at a time.
    #[inline]
    pub fn groups(&self, operands: [*mut u8; 2], range: Range<usize>, height: usize) -> impl Iterator<Item = Group> {
        runs(range, self.across.len).flat_map(move |(outer, start, count)| {
            let offsets = self.outer.offsets::<2>(outer);
            let plane = move |at: usize| Plane {
                start: operands[at].wrapping_offset(offsets[at]),
                row: self.across.strides[at],
                column: self.along[at],
            };
            crate::axes::pieces(count, height).map(move |(row, rows)| Group {
                input: plane(0).shifted(start + row, 0),
                output: plane(1).shifted(start + row, 0),
                first: outer * self.across.len + start + row,
                rows,
            })
        })
    }
}
