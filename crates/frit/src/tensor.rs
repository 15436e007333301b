//! Tensors in host memory, owned and borrowed.

use std::borrow::Cow;
use std::fmt;

use frit_compiler::TensorRef;
use frit_ir::{Limits, List, byte_size, ensure};

use crate::{DType, Element, Result};

/// A row-major array. Cloning is cheap, as clones share their elements.
///
/// Two tensors are equal when their types, shapes and bits are. Strings are compared by their text.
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
    /// When there are too few or too many bytes, or the type is [`DType::String`].
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        refuse_strings(dtype)?;
        frit_ir::Tensor::from_bytes(dtype, shape, bytes).map(Self)
    }

    /// A copy of `strings`, in row-major order.
    ///
    /// # Errors
    /// When their number is not the product of `shape`.
    pub fn from_strings(shape: &[usize], strings: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        frit_ir::Tensor::from_strings(shape, strings, &Limits::default()).map(Self)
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

    /// The same for writing. They are copied first if a clone or a model shares them.
    ///
    /// # Errors
    /// When it holds strings, or there is no memory for the copy.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        refuse_strings(self.dtype()).and_then(|()| self.0.bytes_mut())
    }

    /// Its elements. They are borrowed, unless they lie unaligned in a file.
    ///
    /// # Errors
    /// When they are not of type `T`.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        self.0.values()
    }

    /// Its strings, in row-major order.
    ///
    /// # Errors
    /// When it holds numbers.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str> + Clone> {
        self.0.strings()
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
    /// When there is no memory for the result, or only one of the types is [`DType::String`].
    pub fn cast(&self, to: DType) -> Result<Self> {
        self.0.cast(to, &Limits::default()).map(Self)
    }

    /// Borrows it.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::of(&self.0)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A row-major array in the caller's memory, which a run reads in place.
#[derive(Clone, Copy)]
pub struct TensorView<'a>(
    pub(crate) TensorRef<'a>,
    /// What has the text, if the elements are strings.
    Option<&'a frit_ir::Tensor>,
);

fn refuse_strings(dtype: DType) -> Result<()> {
    ensure!(dtype != DType::String, Input, "strings can't be made of bytes: use Tensor::from_strings");
    Ok(())
}

impl<'a> TensorView<'a> {
    pub(crate) fn of(tensor: &'a frit_ir::Tensor) -> Self {
        Self(tensor.into(), Some(tensor).filter(|_| tensor.dtype() == DType::String))
    }

    pub(crate) fn of_numbers(tensor: TensorRef<'a>) -> Self {
        Self(tensor, None)
    }

    /// Borrows `values`.
    ///
    /// # Errors
    /// When their number is not the product of `shape`.
    pub fn new<T: Element>(shape: &'a [usize], values: &'a [T]) -> Result<Self> {
        let wanted = byte_size(T::DTYPE, shape)? / size_of::<T>();
        ensure!(values.len() == wanted, Shape, "shape {} holds {wanted} values, not {}", List(shape), values.len());
        Ok(Self::of_numbers(TensorRef { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice(values) }))
    }

    /// Borrows little-endian elements of any type. One that is narrower than a byte takes the low bits of a whole one.
    ///
    /// # Errors
    /// When there are too few or too many bytes, one has bits beyond a narrow type's, or the type is [`DType::String`].
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        refuse_strings(dtype)?;
        let (wanted, found) = (byte_size(dtype, shape)?, bytes.len());
        ensure!(found == wanted, Shape, "a tensor of {dtype}{} takes {wanted} bytes, not {found}", List(shape));
        let in_range = dtype.bits() >= 8 || bytes.iter().all(|byte| byte >> dtype.bits() == 0);
        ensure!(in_range, Input, "a byte is not a value of type {dtype}");
        Ok(Self::of_numbers(TensorRef { dtype, shape, bytes }))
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
        self.1.cloned().map(Tensor).map_or_else(|| Tensor::from_bytes(self.0.dtype, self.0.shape, self.0.bytes), Ok)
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
