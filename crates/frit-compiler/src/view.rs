//! Where a tensor's elements lie in a buffer.

use std::fmt;

use frit_ir::{DType, Dim, List, Op, Symbol, TensorType};

use crate::BufferId;
use crate::regroup::{permuted, regroup};

/// A strided window on a buffer. The offset and the strides count elements.
///
/// An axis whose length is the number 1 has a stride of zero, so that equal views compare equal and broadcast as they are.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The buffer.
    pub buffer: BufferId,
    /// The type of the elements.
    pub dtype: DType,
    /// Where the first element is.
    pub offset: Dim,
    /// The length of each axis.
    pub shape: Vec<Dim>,
    /// The distance between neighbors along each axis.
    pub strides: Vec<Dim>,
}

impl View {
    /// All of a buffer, in row-major order.
    pub fn dense(buffer: BufferId, ty: &TensorType) -> Self {
        let strides = row_major(&ty.shape, Dim::ONE);
        Self { buffer, dtype: ty.dtype, offset: Dim::ZERO, shape: ty.shape.clone(), strides }.normalized()
    }

    fn normalized(mut self) -> Self {
        self.strides
            .iter_mut()
            .zip(&self.shape)
            .filter(|(_, dim)| **dim == 1)
            .for_each(|(stride, _)| *stride = Dim::ZERO);
        self
    }

    fn with(&self, shape: Vec<Dim>, strides: Vec<Dim>) -> Self {
        Self { buffer: self.buffer, dtype: self.dtype, offset: self.offset.clone(), shape, strides }.normalized()
    }

    /// The type of the tensor that it shows.
    pub fn ty(&self) -> TensorType {
        TensorType { dtype: self.dtype, shape: self.shape.clone() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Whether neighbors along `axis` are neighbors in memory.
    pub fn is_dense_along(&self, axis: usize) -> bool {
        self.shape[axis] == 1 || self.strides[axis] == 1
    }

    /// Whether neighbors along the last axis are neighbors in memory.
    pub fn has_dense_rows(&self) -> bool {
        self.rank() == 0 || self.is_dense_along(self.rank() - 1)
    }

    /// Whether its rows are dense and evenly spaced, so that it is a matrix with a row stride.
    pub fn is_matrix(&self) -> bool {
        self.has_dense_rows() && self.merged_stride(0..self.rank().saturating_sub(1)).is_some()
    }

    /// Whether it is row-major with no gaps.
    pub fn is_dense(&self) -> bool {
        self.shape.iter().all(|dim| *dim == 1) || self.merged_stride(0..self.rank()) == Some(Dim::ONE)
    }

    /// The stride that `axes` would have as a single axis.
    fn merged_stride(&self, axes: std::ops::Range<usize>) -> Option<Dim> {
        let axes: Vec<_> = axes.filter(|&axis| self.shape[axis] != 1).collect();
        let adjacent = |pair: &[usize]| self.strides[pair[0]] == &self.strides[pair[1]] * &self.shape[pair[1]];
        axes.windows(2).all(adjacent).then(|| axes.last().map_or(Dim::ZERO, |&axis| self.strides[axis].clone()))
    }

    /// The same elements in another shape, unless strides can't describe that.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        let mut strides = Vec::with_capacity(shape.len());
        for group in regroup(&self.shape, shape) {
            strides.extend(row_major(&shape[group.to], self.merged_stride(group.from)?));
        }
        Some(self.with(shape.to_vec(), strides))
    }

    /// With its axes in another order.
    #[must_use]
    pub fn transpose(&self, order: &[usize]) -> Self {
        self.with(permuted(&self.shape, order), permuted(&self.strides, order))
    }

    /// `len` positions along an axis.
    #[must_use]
    pub fn slice(&self, axis: usize, start: &Dim, len: &Dim, step: i64) -> Self {
        let mut view = self.clone();
        view.offset = &self.offset + start * &self.strides[axis];
        view.shape[axis] = len.clone();
        // A step that leaves the axis is never taken, and may be too large to multiply.
        view.strides[axis] = if len.is_at_most(&Dim::ONE) { Dim::ZERO } else { &self.strides[axis] * step };
        view.normalized()
    }

    /// Repeated to `shape`. An axis whose length may turn out to be 1 then gets a stride of zero.
    #[must_use]
    pub fn broadcast(&self, shape: &[Dim]) -> Self {
        let stride = |axis: usize| match &self.shape[axis] {
            length if *length == shape[axis] => self.strides[axis].clone(),
            length => &self.strides[axis] * (length - 1).maximum(0).minimum(1),
        };
        self.with(shape.to_vec(), (0..self.rank()).map(stride).collect())
    }

    /// The result of `op`, if that is a view and needs no copy.
    pub fn apply(&self, op: &Op) -> Option<Self> {
        let view = match op {
            Op::Reshape(shape) => self.reshape(shape)?,
            Op::Transpose(order) => self.transpose(order),
            Op::Broadcast(shape) => self.broadcast(shape),
            Op::Slice { axis, start, len, step } => self.slice(*axis, start, len, *step),
            _ => return None,
        };
        Some(view)
    }

    /// Calls `visit` with every symbol that it mentions.
    pub fn for_each_symbol(&self, visit: &mut dyn FnMut(&Symbol)) {
        self.shape.iter().chain(&self.strides).chain([&self.offset]).for_each(|dim| dim.for_each_symbol(visit));
    }
}

fn row_major(shape: &[Dim], innermost: Dim) -> Vec<Dim> {
    let mut strides = vec![innermost; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = &strides[axis] * &shape[axis];
    }
    strides
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.buffer, List(&self.shape))?;
        if self.offset != 0 {
            write!(f, "+{}", self.offset)?;
        }
        if self.is_dense() { Ok(()) } else { write!(f, "*{}", List(&self.strides)) }
    }
}
