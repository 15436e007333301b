//! Sequences and maps.

use std::ffi::c_int;

use frit::{DType, Data, Tensor};
use frit_ort_core::{Code, Error, Result};
use ort_sys::{ONNXType, OrtValue};

use crate::allocator::Allocator;
use crate::ffi::Array;
use crate::value::{Contents, Value};

/// The elements of a sequence, or 2 for a map's keys and values.
pub fn count(value: &Value) -> Result<usize> {
    match value.contents() {
        Contents::Other(Data::Sequence(tensors)) => Ok(tensors.len()),
        Contents::Other(Data::Map { .. }) => Ok(2),
        Contents::Other(Data::Maps { values, .. }) => Ok(values.shape()[0]),
        _ => Err(Error::invalid("the value is neither a sequence nor a map")),
    }
}

/// A copy of one of those. Frit allocates it, which a caller can't tell.
pub fn part(value: &Value, index: usize, _: Allocator) -> Result<Box<Value>> {
    let count = count(value)?;
    let part = match value.contents() {
        Contents::Other(Data::Sequence(tensors)) if index < count => Data::Tensor(tensors[index].clone()),
        Contents::Other(Data::Map { keys, values }) if index < count => Data::Tensor([keys, values][index].clone()),
        Contents::Other(Data::Maps { keys, values }) if index < count => {
            Data::Map { keys: keys.clone(), values: row(values, index)? }
        }
        _ => return Err(Error::invalid(format!("there is no element {index} among {count}"))),
    };
    Value::of_data(part).map(Box::new)
}

fn row(matrix: &Tensor, index: usize) -> Result<Tensor> {
    let (dtype, columns) = (matrix.dtype(), matrix.shape()[1]);
    Ok(match dtype {
        DType::String => Tensor::from_strings(&[columns], matrix.strings()?.skip(index * columns).take(columns))?,
        _ => {
            let bytes = columns * dtype.size();
            Tensor::from_bytes(dtype, &[columns], &matrix.bytes()[index * bytes..][..bytes])?
        }
    })
}

pub fn create(parts: Array<*const OrtValue>, count: usize, kind: c_int) -> Result<Box<Value>> {
    // SAFETY: this is the array's length, and the values are copied.
    let parts: Vec<&Value> = unsafe { parts.each(count, "value") }?;
    let parts = parts.into_iter().map(Value::to_data).collect::<Result<Vec<_>>>()?;
    let data = match kind {
        kind if kind == ONNXType::ONNX_TYPE_MAP as c_int => map(&parts)?,
        kind if kind == ONNXType::ONNX_TYPE_SEQUENCE as c_int => sequence(&parts)?,
        _ => return Err(Error::invalid("only a sequence or a map can be made of other values")),
    };
    Value::of_data(data).map(Box::new)
}

fn map(parts: &[Data]) -> Result<Data> {
    let [Data::Tensor(keys), Data::Tensor(values)] = parts else {
        return Err(Error::invalid("a map is made of two tensors: its keys and its values"));
    };
    if !matches!(keys.dtype(), DType::I64 | DType::String) {
        return Err(Error::invalid(format!("a map's keys are i64 or strings, not {}", keys.dtype())));
    }
    let [count, value_count] = [keys, values].map(|tensor| tensor.shape().iter().product());
    if count != value_count {
        return Err(Error::invalid(format!("a map has {count} keys, but {value_count} values")));
    }
    Ok(Data::Map { keys: keys.reshape(&[count])?, values: values.reshape(&[count])? })
}

fn sequence(parts: &[Data]) -> Result<Data> {
    let mixed = || Error::invalid("a sequence is made of tensors or of maps, all of one type");
    match parts.first() {
        Some(Data::Tensor(first)) => {
            let tensor = |part: &Data| match part {
                Data::Tensor(tensor) if tensor.dtype() == first.dtype() => Ok(tensor.clone()),
                _ => Err(mixed()),
            };
            parts.iter().map(tensor).collect::<Result<_>>().map(Data::Sequence)
        }
        Some(Data::Map { keys, values: first }) => {
            let mut rows = Vec::new();
            for part in parts {
                match part {
                    Data::Map { values, .. } if values.dtype() != first.dtype() => return Err(mixed()),
                    Data::Map { keys: own, values } if own == keys && values.dtype() != DType::String => {
                        rows.extend_from_slice(values.bytes());
                    }
                    Data::Map { .. } => {
                        let message = "Frit needs the maps of a sequence to have the same keys, and numbers as values";
                        return Err(Error::new(Code::NotImplemented, message));
                    }
                    _ => return Err(mixed()),
                }
            }
            let values = Tensor::from_bytes(first.dtype(), &[parts.len(), first.shape()[0]], &rows)?;
            Ok(Data::Maps { keys: keys.clone(), values })
        }
        _ => Err(mixed()),
    }
}
