//! Tensors in host memory, owned and borrowed.

use std::borrow::Cow;
use std::fmt;

use frit_compiler::TensorRef;
use frit_ir::{Limits, List, byte_size, ensure};

use crate::{DType, Element, Result};

/// A row-major array. Cloning is cheap, as clones share their elements.
///
/// Two tensors are equal when their types, shapes and bits are.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor(pub(crate) frit_ir::Tensor);

impl Tensor {
    /// Takes `values` without copying them.
    ///
    /// # Errors
    /// When their number is not the product of `shape`.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self> {
        frit_ir::Tensor::new(shape, values).map(Self)
    }

    /// A tensor of rank zero.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self(frit_ir::Tensor::scalar(value))
    }

    /// A tensor whose bits are all zero.
    ///
    /// # Errors
    /// When there is no memory for it.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        frit_ir::Tensor::zeros(dtype, shape, &Limits::default()).map(Self)
    }

    /// A copy of little-endian elements of any type.
    ///
    /// # Errors
    /// When there are too few or too many bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        frit_ir::Tensor::from_bytes(dtype, shape, bytes).map(Self)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Its elements' bytes.
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// Its elements. They are borrowed, unless they lie unaligned in a file.
    ///
    /// # Errors
    /// When they are not of type `T`.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        self.0.values()
    }

    /// The same elements in another shape.
    ///
    /// # Errors
    /// When that holds another number of elements.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        self.0.reshaped(shape).map(Self)
    }

    /// Its elements in another type. Floats round to nearest, or truncate and saturate to integers; integers wrap.
    ///
    /// # Errors
    /// When there is no memory for the result.
    pub fn cast(&self, to: DType) -> Result<Self> {
        self.0.cast(to, &Limits::default()).map(Self)
    }

    /// Borrows it.
    pub fn view(&self) -> TensorView<'_> {
        TensorView((&self.0).into())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A row-major array in the caller's memory, which a run reads in place.
#[derive(Clone, Copy)]
pub struct TensorView<'a>(pub(crate) TensorRef<'a>);

impl<'a> TensorView<'a> {
    /// Borrows `values`.
    ///
    /// # Errors
    /// When their number is not the product of `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self> {
        let wanted = byte_size(T::DTYPE, shape)? / size_of::<T>();
        ensure!(values.len() == wanted, Shape, "shape {} holds {wanted} values, not {}", List(shape), values.len());
        Ok(Self(TensorRef { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice(values) }))
    }

    /// Borrows little-endian elements of any type. One that is narrower than a byte takes the low bits of a whole one.
    ///
    /// # Errors
    /// When there are too few or too many bytes, or one has bits beyond a narrow type's.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        let (wanted, found) = (byte_size(dtype, shape)?, bytes.len());
        ensure!(found == wanted, Shape, "a tensor of {dtype}{} takes {wanted} bytes, not {found}", List(shape));
        let in_range = dtype.bits() >= 8 || bytes.iter().all(|byte| byte >> dtype.bits() == 0);
        ensure!(in_range, Input, "a byte is not a value of type {dtype}");
        Ok(Self(TensorRef { dtype, shape, bytes }))
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.0.dtype
    }

    /// The length of each axis.
    pub fn shape(self) -> &'a [usize] {
        self.0.shape
    }

    /// Its elements' bytes.
    pub fn bytes(self) -> &'a [u8] {
        self.0.bytes
    }

    /// A copy.
    ///
    /// # Errors
    /// When there is no memory for it.
    pub fn to_tensor(self) -> Result<Tensor> {
        Tensor::from_bytes(self.0.dtype, self.0.shape, self.0.bytes)
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0.dtype, List(self.0.shape))
    }
}

/// The public form of a tensor.
pub fn from_ir(tensor: frit_ir::Tensor) -> Tensor {
    Tensor(tensor)
}

/// The internal form of a tensor.
pub fn to_ir(tensor: &Tensor) -> &frit_ir::Tensor {
    &tensor.0
}
