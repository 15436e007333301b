//! Orders in which to visit a tensor's elements, and the clock that long loops look at.

use crate::{Limits, Result};

/// Checks the deadline after every so much work.
pub(super) struct Clock<'a> {
    pub limits: &'a Limits,
    work: usize,
}

impl<'a> Clock<'a> {
    const WORK_BETWEEN_CHECKS: usize = 1 << 16;

    pub fn new(limits: &'a Limits) -> Self {
        Self { limits, work: 0 }
    }

    /// Counts a step that touched about `elements` elements.
    #[inline]
    pub fn tick(&mut self, elements: usize) -> Result<()> {
        self.work = self.work.saturating_add(elements).saturating_add(1);
        if self.work < Self::WORK_BETWEEN_CHECKS {
            return Ok(());
        }
        self.work = 0;
        self.limits.check_time()
    }
}

/// The distance between neighbors on each axis of a row-major tensor.
pub(super) fn strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

/// As [`strides`], but zero where an axis of length 1 repeats.
pub(super) fn repeating_strides(shape: &[usize]) -> Vec<isize> {
    strides(shape).into_iter().zip(shape).map(|(stride, &length)| if length == 1 { 0 } else { stride }).collect()
}

/// The offset under `strides` of the element at row-major `position` in `shape`.
pub(super) fn offset_of(mut position: usize, shape: &[usize], strides: &[isize]) -> usize {
    let mut offset = 0;
    for (&length, &stride) in shape.iter().zip(strides).rev() {
        offset += (position % length) as isize * stride;
        position /= length;
    }
    offset as usize
}

/// A shape seen as `[outer, length, inner]` around one axis.
#[derive(Clone, Copy)]
pub(super) struct Around {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl Around {
    pub fn new(shape: &[usize], axis: usize) -> Self {
        Self { outer: shape[..axis].iter().product(), length: shape[axis], inner: shape[axis + 1..].iter().product() }
    }

    /// The number of lines along the axis.
    pub fn lines(self) -> usize {
        self.outer * self.inner
    }

    /// The positions of one line's elements.
    pub fn line(self, line: usize) -> impl Iterator<Item = usize> + Clone {
        let start = line / self.inner * self.length * self.inner + line % self.inner;
        (0..self.length).map(move |at| start + at * self.inner)
    }
}

/// Several strided views of one shape that is not empty, visited together a row at a time.
///
/// Neighboring axes are merged where every view allows it, so that rows are as long as they can be.
pub(super) struct Rows {
    /// The number of elements in a row.
    pub length: usize,
    /// For each view, the distance between a row's elements.
    pub steps: Vec<isize>,
    /// The other axes, innermost first: the length, and each view's stride.
    outer: Vec<(usize, Vec<isize>)>,
}

impl Rows {
    pub fn new(shape: &[usize], views: &[Vec<isize>]) -> Self {
        let mut axes: Vec<(usize, Vec<isize>)> = Vec::new();
        for (axis, &length) in shape.iter().enumerate().rev().filter(|&(_, &length)| length != 1) {
            let strides: Vec<_> = views.iter().map(|view| view[axis]).collect();
            match axes.last_mut() {
                Some((inner, steps)) if steps.iter().zip(&strides).all(|(a, &b)| a * *inner as isize == b) => {
                    *inner *= length;
                }
                _ => axes.push((length, strides)),
            }
        }
        let (length, steps) = if axes.is_empty() { (1, vec![0; views.len()]) } else { axes.remove(0) };
        Self { length, steps, outer: axes }
    }

    /// Calls `visit` with each row's number, and the offset of its start in each view.
    pub fn for_each(&self, visit: &mut dyn FnMut(usize, &[isize]) -> Result<()>) -> Result<()> {
        let (mut index, mut offsets) = (vec![0; self.outer.len()], vec![0; self.steps.len()]);
        for row in 0..self.outer.iter().map(|(length, _)| length).product() {
            visit(row, &offsets)?;
            for (at, (length, strides)) in index.iter_mut().zip(&self.outer) {
                let next = if *at + 1 == *length { 0 } else { *at + 1 };
                let moved = next as isize - std::mem::replace(at, next) as isize;
                offsets.iter_mut().zip(strides).for_each(|(offset, stride)| *offset += moved * stride);
                if next != 0 {
                    break;
                }
            }
        }
        Ok(())
    }
}
