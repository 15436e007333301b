//! The type of a value in a graph.

use std::fmt;

use crate::text::List;
use crate::{DType, Dim, Result, Tensor, error};

/// An element type and a symbolic shape.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: Vec<Dim>,
}

impl TensorType {
    /// A type from anything that converts to sizes.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// A type of rank zero.
    pub fn scalar(dtype: DType) -> Self {
        Self { dtype, shape: Vec::new() }
    }

    /// The type of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self::new(tensor.dtype(), tensor.shape().iter().copied())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        Dim::product(&self.shape)
    }

    /// The shape, if all of it is numbers.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::as_usize).collect()
    }

    /// The length of `axis`, or an error if there is no such axis.
    pub fn axis(&self, axis: usize) -> Result<&Dim> {
        self.shape.get(axis).ok_or_else(|| error!(Invalid, "{self} has no axis {axis}"))
    }

    /// The same shape, of other elements.
    #[must_use]
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }

    /// The same elements, in another shape.
    #[must_use]
    pub fn with_shape(&self, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// The same type, but for the length of one axis.
    #[must_use]
    pub fn with_axis(&self, axis: usize, length: impl Into<Dim>) -> Self {
        let mut ty = self.clone();
        ty.shape[axis] = length.into();
        ty
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, List(&self.shape))
    }
}

impl fmt::Debug for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
