//! Tensors of numbers, over the caller's memory or over Frit's.

use std::ffi::{c_int, c_void};
use std::ptr;

use frit::gpu::DeviceTensor;
use frit::{DType, Tensor, TensorView};
use frit_ort_core::{Code, Error, Result};
use ort_sys::ONNXTensorElementDataType;

use crate::allocator::Allocator;
use crate::ffi::{Array, Out};
use crate::memory_info::{self, MemoryInfo};
use crate::strings::Strings;
use crate::type_info::{code_of, dtype_of};
use crate::value::{Contents, Value};
use crate::{gpu, slot};

/// A shape in the interface's type and in Frit's.
pub struct Shape {
    pub lengths: Vec<i64>,
    pub sizes: Vec<usize>,
    pub count: usize,
}

impl Shape {
    fn new(lengths: &[i64]) -> Result<Self> {
        let sizes: Option<Vec<_>> = lengths.iter().map(|&length| usize::try_from(length).ok()).collect();
        let sizes = sizes.ok_or_else(|| Error::invalid(format!("the shape {lengths:?} has a negative length")))?;
        // Eight bytes for each must still be a size.
        let count = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size).filter(|&n| n < 1 << 60));
        let count = count.ok_or_else(|| Error::invalid(format!("the shape {lengths:?} has too many elements")))?;
        Ok(Self { lengths: lengths.to_vec(), sizes, count })
    }

    pub fn of(sizes: &[usize]) -> Self {
        let lengths = sizes.iter().map(|&size| size as i64).collect();
        Self { lengths, sizes: sizes.to_vec(), count: if sizes.contains(&0) { 0 } else { sizes.iter().product() } }
    }
}

pub struct Numbers {
    dtype: DType,
    shape: Shape,
    /// The elements, which the caller may write between calls. It may be null if there are none.
    start: *mut c_void,
    info: MemoryInfo,
    owner: Owner,
}

/// What keeps the elements alive.
enum Owner {
    Caller,
    Allocator(Allocator),
    Host { _tensor: Tensor },
    Gpu(DeviceTensor),
}

// SAFETY: the interface has callers keep threads from writing elements that others use, and allocators serve any thread.
unsafe impl Send for Numbers {}
// SAFETY: the same.
unsafe impl Sync for Numbers {}

fn element_bytes(dtype: DType) -> Result<usize> {
    match dtype {
        DType::String => Err(Error::invalid("a tensor of strings can't lie in the caller's memory")),
        // ONNX Runtime packs these, and Frit gives each a byte.
        DType::I4 | DType::U4 | DType::I2 | DType::U2 | DType::F4E2M1 => {
            Err(Error::new(Code::NotImplemented, format!("Frit's C library can't pass tensors of {dtype}")))
        }
        _ => Ok(dtype.size()),
    }
}

impl Numbers {
    /// Takes a tensor's elements. They are copied only if something else shares them, as a weight does.
    pub fn of(mut tensor: Tensor) -> Result<Self> {
        let (dtype, shape) = (tensor.dtype(), Shape::of(tensor.shape()));
        element_bytes(dtype)?;
        // The elements stay in place when a tensor moves.
        let start = tensor.bytes_mut()?.as_mut_ptr().cast();
        Ok(Self { dtype, shape, start, info: memory_info::CPU.clone(), owner: Owner::Host { _tensor: tensor } })
    }

    /// Takes a tensor on the CUDA device with this number.
    pub fn on_gpu(tensor: DeviceTensor, number: usize) -> Result<Self> {
        let (dtype, shape) = (tensor.dtype(), Shape::of(tensor.shape()));
        element_bytes(dtype)?;
        let start = if shape.count == 0 { ptr::null_mut() } else { gpu::address(&tensor)? };
        Ok(Self { dtype, shape, start, info: MemoryInfo::cuda(number), owner: Owner::Gpu(tensor) })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape.sizes
    }

    pub fn lengths(&self) -> &[i64] {
        &self.shape.lengths
    }

    pub fn start(&self) -> *mut c_void {
        self.start
    }

    pub fn info(&self) -> &MemoryInfo {
        &self.info
    }

    fn bytes(&self) -> usize {
        self.shape.count * self.dtype.size()
    }

    /// Its elements, if they are on the host.
    pub fn view(&self) -> Result<TensorView<'_>> {
        let bytes = match self.bytes() {
            _ if self.info.gpu().is_some() => return Err(Error::invalid("the tensor is on a GPU")),
            0 => &[][..],
            // SAFETY: this many bytes were allocated or promised, and the interface has nothing write them during a call.
            bytes => unsafe { std::slice::from_raw_parts(self.start.cast(), bytes) },
        };
        Ok(TensorView::from_bytes(self.dtype, self.shape(), bytes)?)
    }

    /// A copy on the host.
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.info.gpu().map_or_else(|| Ok(self.view()?.to_tensor()?), |number| gpu::download(self, number))
    }

    /// Overwrites its elements with those of a new tensor of the same type and shape.
    pub fn assign(&self, source: &Self) -> Result<()> {
        let downloaded = source.info.gpu().map(|_| source.to_tensor()).transpose()?;
        let source = downloaded.as_ref().map_or_else(|| source.view(), |tensor| Ok(tensor.view()))?;
        assert_eq!(source.bytes().len(), self.bytes());
        match self.info.gpu() {
            _ if self.bytes() == 0 => {}
            Some(number) => gpu::write(self, number, source)?,
            // SAFETY: both have this many bytes, and the caller has set these aside to be written.
            None => unsafe { self.start.cast::<u8>().copy_from(source.bytes().as_ptr(), self.bytes()) },
        }
        Ok(())
    }
}

impl Drop for Numbers {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.owner, Owner::Caller) {
            // SAFETY: the elements came from this allocator, which the interface has outlive them.
            Owner::Allocator(allocator) => unsafe { allocator.free(self.start) },
            Owner::Gpu(tensor) => gpu::free(Some(tensor), &self.info).unwrap_or_else(slot::Failure::failure),
            Owner::Caller | Owner::Host { .. } => {}
        }
    }
}

pub fn create(allocator: Allocator, lengths: Array<i64>, rank: usize, element: c_int) -> Result<Box<Value>> {
    // SAFETY: this is the array's length.
    let (shape, dtype) = (Shape::new(unsafe { lengths.slice(rank) }?)?, dtype_of(element)?);
    if dtype == DType::String {
        return Ok(Box::new(Value::new(Contents::Strings(Strings::empty(shape)?))));
    }
    let (info, bytes) = (allocator.info()?.usable()?.clone(), shape.count * element_bytes(dtype)?);
    let start = allocator.allocate(bytes)?;
    if bytes > 0 && info.gpu().is_none() {
        // SAFETY: these bytes were just allocated. A run may read them before the caller writes any.
        unsafe { start.write_bytes(0, bytes) };
    }
    let numbers = Numbers { dtype, shape, start, info, owner: Owner::Allocator(allocator) };
    Ok(Box::new(Value::new(Contents::Numbers(numbers))))
}

fn over(info: &MemoryInfo, start: *mut c_void, bytes: usize, lengths: &[i64], element: c_int) -> Result<Numbers> {
    let (shape, dtype) = (Shape::new(lengths)?, dtype_of(element)?);
    let (needed, given) = (shape.count * element_bytes(dtype)?, if start.is_null() { 0 } else { bytes });
    if given < needed {
        return Err(Error::invalid(format!("a tensor of {dtype}{lengths:?} takes {needed} bytes, not {given}")));
    }
    Ok(Numbers { dtype, shape, start, info: info.usable()?.clone(), owner: Owner::Caller })
}

pub fn create_over(
    info: &MemoryInfo,
    start: *mut c_void,
    bytes: usize,
    lengths: Array<i64>,
    rank: usize,
    element: c_int,
) -> Result<Box<Value>> {
    // SAFETY: this is the array's length.
    let numbers = over(info, start, bytes, unsafe { lengths.slice(rank) }?, element)?;
    Ok(Box::new(Value::new(Contents::Numbers(numbers))))
}

/// As [`create_over`], but `deleter` frees the memory with the tensor.
pub fn create_owning(
    deleter: Allocator,
    start: *mut c_void,
    bytes: usize,
    lengths: Array<i64>,
    rank: usize,
    element: c_int,
) -> Result<Box<Value>> {
    // SAFETY: this is the array's length.
    let mut numbers = over(deleter.info()?, start, bytes, unsafe { lengths.slice(rank) }?, element)?;
    numbers.owner = Owner::Allocator(deleter);
    Ok(Box::new(Value::new(Contents::Numbers(numbers))))
}

pub fn data(value: &Value) -> Result<*mut c_void> {
    Ok(value.numbers()?.start)
}

pub fn size_in_bytes(value: &Value) -> Result<usize> {
    Ok(value.numbers()?.bytes())
}

pub fn memory_info(value: &Value) -> Result<&MemoryInfo> {
    value.outline()?;
    Ok(value.numbers().map_or(&memory_info::CPU, Numbers::info))
}

/// Gives the rank, and puts the element type and the lengths in their places.
pub fn outline(value: &Value, element: Out<ONNXTensorElementDataType>, lengths: Out<*const i64>) -> Result<usize> {
    let (dtype, shape) = value.outline()?;
    element.set(code_of(dtype));
    lengths.set(if shape.is_empty() { ptr::null() } else { shape.as_ptr() });
    Ok(shape.len())
}

/// The address of one element.
pub fn element_at(value: &Value, position: Array<i64>, rank: usize) -> Result<*mut c_void> {
    // SAFETY: this is the array's length.
    let (numbers, position) = (value.numbers()?, unsafe { position.slice(rank) }?);
    let axes = || position.iter().zip(numbers.lengths());
    if rank != numbers.lengths().len() || axes().any(|(index, &length)| !(0..length).contains(index)) {
        return Err(Error::invalid(format!("{position:?} is outside a tensor of shape {:?}", numbers.lengths())));
    }
    let offset = axes().fold(0, |offset, (index, length)| offset * length + index);
    Ok(numbers.start.wrapping_byte_add(offset as usize * numbers.dtype.size()))
}
