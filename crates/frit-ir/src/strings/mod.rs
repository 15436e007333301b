//! Tensors of strings, by string interning.
//!
//! An element of type [`DType::String`] is a 32-bit number. Outside a graph it is a position in a [`StringList`] that
//! the tensor carries. Inside a graph it is a *handle* in the [`StringPool`] of the run, where equal strings have equal
//! handles. Every device can therefore move and compare strings as it does integers, and only a
//! [`CustomOp`](crate::CustomOp) sees their text.

mod pool;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::pool::StringPool;
pub(crate) use self::pool::run_with_text;
use crate::{Bytes, DType, Limits, List, Result, Storage, Tensor, ensure, error};

/// Strings that lie end to end in one allocation.
#[derive(Clone, Debug, Default)]
pub struct StringList {
    text: String,
    ends: Vec<usize>,
}

impl StringList {
    fn len(&self) -> usize {
        self.ends.len()
    }

    fn bytes(&self) -> usize {
        self.text.len() + size_of_val(self.ends.as_slice())
    }

    fn get(&self, position: usize) -> &str {
        &self.text[position.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[position]]
    }

    /// Adds the string that `parts` make together. `held` more bytes count toward the memory limit.
    fn push(&mut self, parts: &[&str], held: usize, limits: &Limits) -> Result<()> {
        let length = parts.iter().map(|part| part.len()).sum();
        let total = held + self.bytes() + length;
        limits.check_memory(total, "the text of the strings")?;
        ensure!(self.len() < i32::MAX as usize, Unsupported, "there are more than {} strings", i32::MAX);
        self.text.try_reserve(length).and_then(|()| self.ends.try_reserve(1)).map_err(|_| out_of_memory(total))?;
        self.text.extend(parts.iter().copied());
        self.ends.push(self.text.len());
        if self.len().is_multiple_of(4096) { limits.check_time() } else { Ok(()) }
    }
}

fn out_of_memory(bytes: usize) -> crate::Error {
    error!(Memory, "out of memory: the text of the strings needs {}", Bytes(bytes))
}

/// The elements of a tensor, each of which is a position in the list.
struct Listed {
    positions: Tensor,
    list: StringList,
}

impl Storage for Listed {
    fn bytes(&self) -> &[u8] {
        self.positions.bytes()
    }

    fn strings(&self) -> Option<&StringList> {
        Some(&self.list)
    }
}

impl Listed {
    fn into_tensor(self) -> Result<Tensor> {
        let shape = self.positions.shape().to_vec();
        Tensor::from_storage(DType::String, &shape, Arc::new(self), 0)
    }
}

/// Makes a tensor of strings, one element at a time in row-major order.
pub struct StringsBuilder<'a> {
    listed: Listed,
    count: usize,
    limits: &'a Limits,
}

impl<'a> StringsBuilder<'a> {
    /// No elements yet.
    pub fn new(shape: &[usize], limits: &'a Limits) -> Result<Self> {
        let positions = Tensor::zeros(DType::String, shape, limits)?;
        Ok(Self { listed: Listed { positions, list: StringList::default() }, count: 0, limits })
    }

    /// Adds one element, which is `parts` joined.
    pub fn push(&mut self, parts: &[&str]) -> Result<()> {
        let Listed { positions, list } = &mut self.listed;
        let wanted = positions.count();
        ensure!(self.count < wanted, Shape, "shape {} holds only {wanted} values", List(positions.shape()));
        // Padding and broadcasting repeat a string many times in a row.
        if list.len().checked_sub(1).is_none_or(|last| parts != [list.get(last)]) {
            list.push(parts, positions.bytes().len(), self.limits)?;
        }
        positions.bytes_mut()?.as_chunks_mut().0[self.count] = (list.len() as u32 - 1).to_le_bytes();
        self.count += 1;
        Ok(())
    }

    /// The tensor, once it has all its elements.
    pub fn finish(self) -> Result<Tensor> {
        let (shape, wanted) = (self.listed.positions.shape(), self.listed.positions.count());
        ensure!(self.count == wanted, Shape, "shape {} holds {wanted} values, not {}", List(shape), self.count);
        self.listed.into_tensor()
    }
}

fn numbers(tensor: &Tensor) -> impl ExactSizeIterator<Item = usize> + Clone {
    tensor.bytes().as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize)
}

/// The same shape, with each element's number replaced.
fn renumbered(tensor: &Tensor, limits: &Limits, mut new: impl FnMut(usize) -> Result<usize>) -> Result<Tensor> {
    let mut result = Tensor::zeros(DType::String, tensor.shape(), limits)?;
    for (element, old) in result.bytes_mut()?.as_chunks_mut().0.iter_mut().zip(numbers(tensor)) {
        *element = (new(old)? as u32).to_le_bytes();
    }
    Ok(result)
}

impl Tensor {
    /// A tensor with a copy of each string.
    pub fn from_strings(
        shape: &[usize],
        strings: impl IntoIterator<Item: AsRef<str>>,
        limits: &Limits,
    ) -> Result<Self> {
        let mut builder = StringsBuilder::new(shape, limits)?;
        strings.into_iter().try_for_each(|string| builder.push(&[string.as_ref()]))?;
        builder.finish()
    }

    /// Its strings in row-major order.
    pub fn strings(&self) -> Result<impl ExactSizeIterator<Item = &str> + Clone> {
        ensure!(self.dtype() == DType::String, Input, "the tensor holds {}, not strings", self.dtype());
        let list = self.string_list();
        // Zero bits are the empty string in every pool.
        let is_readable = list.is_some() || numbers(self).all(|handle| handle == 0);
        ensure!(is_readable, Unsupported, "strings can only be read while their ONNX model runs");
        Ok(numbers(self).map(move |position| list.map_or("", |list| list.get(position))))
    }
}
