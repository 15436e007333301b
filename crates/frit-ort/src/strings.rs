//! Tensors of strings.

use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;

use frit::Tensor;
use frit_ort_core::{Code, Error, Result};

use crate::ffi::{Array, Buffer, lock};
use crate::tensor::Shape;
use crate::value::Value;

pub struct Strings {
    shape: Shape,
    /// Callers may write any bytes. They must be UTF-8 only once a model reads them.
    elements: Mutex<Vec<Vec<u8>>>,
}

/// `count` default values, or an error where `vec!` would end the process.
fn filled<T: Clone + Default>(count: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let failure = |_| Error::new(Code::OutOfMemory, format!("there is no memory for {count} elements"));
    values.try_reserve_exact(count).map_err(failure)?;
    values.resize(count, T::default());
    Ok(values)
}

impl Strings {
    pub fn empty(shape: Shape) -> Result<Self> {
        Ok(Self { elements: filled(shape.count)?.into(), shape })
    }

    pub fn of(tensor: &Tensor) -> Result<Self> {
        let elements: Vec<_> = tensor.strings()?.map(Vec::from).collect();
        Ok(Self { shape: Shape::of(tensor.shape()), elements: elements.into() })
    }

    pub fn lengths(&self) -> &[i64] {
        &self.shape.lengths
    }

    pub fn to_tensor(&self) -> Result<Tensor> {
        let elements = lock(&self.elements);
        let texts: Result<Vec<_>, _> = elements.iter().map(|bytes| str::from_utf8(bytes)).collect();
        let texts = texts.map_err(|_| Error::invalid("a string is not UTF-8"))?;
        Ok(Tensor::from_strings(&self.shape.sizes, texts)?)
    }

    /// Overwrites its elements with those of a tensor of the same shape.
    pub fn assign(&self, source: &Self) {
        let elements = lock(&source.elements).clone();
        *lock(&self.elements) = elements;
    }

    fn with_element<T>(&self, index: usize, action: impl FnOnce(&mut Vec<u8>) -> Result<T>) -> Result<T> {
        let outside = || Error::invalid(format!("there is no string {index} in a tensor of {}", self.shape.count));
        action(lock(&self.elements).get_mut(index).ok_or_else(outside)?)
    }

    fn check_count(&self, count: usize) -> Result<()> {
        let wrong = || Error::invalid(format!("the tensor has {} strings, not {count}", self.shape.count));
        (count == self.shape.count).then_some(()).ok_or_else(wrong)
    }
}

pub fn fill(value: &Value, texts: Array<*const c_char>, count: usize) -> Result<()> {
    let strings = value.strings()?;
    strings.check_count(count)?;
    // SAFETY: this is the array's length, and the strings are copied.
    let texts: Vec<&CStr> = unsafe { texts.each(count, "string") }?;
    *lock(&strings.elements) = texts.into_iter().map(|text| text.to_bytes().to_vec()).collect();
    Ok(())
}

pub fn fill_element(value: &Value, text: &CStr, index: usize) -> Result<()> {
    value.strings()?.with_element(index, |element| {
        *element = text.to_bytes().to_vec();
        Ok(())
    })
}

/// Room for the caller to write one string of `length` bytes.
pub fn resize_element(value: &Value, index: usize, length: usize) -> Result<*mut c_char> {
    value.strings()?.with_element(index, |element| {
        // A `std::string` has room for a zero after its end, which callers may write.
        *element = filled(length.saturating_add(1))?;
        element.truncate(length);
        Ok(element.as_mut_ptr().cast())
    })
}

pub fn total_length(value: &Value) -> Result<usize> {
    Ok(lock(&value.strings()?.elements).iter().map(Vec::len).sum())
}

pub fn element_length(value: &Value, index: usize) -> Result<usize> {
    value.strings()?.with_element(index, |element| Ok(element.len()))
}

pub fn read_element(value: &Value, room: usize, index: usize, out: Buffer<c_void>) -> Result<()> {
    // SAFETY: this is the buffer's room, in bytes.
    value.strings()?.with_element(index, |element| unsafe { out.bytes().fill(room, element) })
}

/// Writes all strings end to end, and where each starts.
pub fn read(value: &Value, out: Buffer<c_void>, room: usize, offsets: Buffer<usize>, count: usize) -> Result<()> {
    let strings = value.strings()?;
    strings.check_count(count)?;
    let elements = lock(&strings.elements);
    let start = |end: &mut usize, element: &Vec<u8>| Some(std::mem::replace(end, *end + element.len()));
    let starts: Vec<_> = elements.iter().scan(0, start).collect();
    // SAFETY: these are the buffers' rooms.
    unsafe { out.bytes().fill(room, &elements.concat()).and_then(|()| offsets.fill(count, &starts)) }
}
