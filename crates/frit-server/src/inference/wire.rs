//! Tensors as the protocol carries them.

use std::fmt;

use frit::{DType, Element, Tensor};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, IntoDeserializer, SeqAccess, Visitor};
use serde_json::value::{RawValue, to_raw_value};

use crate::failure::{Answer, Failure, require};

const TYPES: [(&str, DType); 14] = [
    ("BOOL", DType::Bool),
    ("UINT8", DType::U8),
    ("UINT16", DType::U16),
    ("UINT32", DType::U32),
    ("UINT64", DType::U64),
    ("INT8", DType::I8),
    ("INT16", DType::I16),
    ("INT32", DType::I32),
    ("INT64", DType::I64),
    ("FP16", DType::F16),
    ("BF16", DType::BF16),
    ("FP32", DType::F32),
    ("FP64", DType::F64),
    ("BYTES", DType::String),
];

pub fn name_of(dtype: DType) -> Option<&'static str> {
    TYPES.iter().find(|row| row.1 == dtype).map(|row| row.0)
}

fn dtype_of(name: &str) -> Answer<DType> {
    TYPES
        .iter()
        .find(|row| row.0 == name)
        .map(|row| row.1)
        .ok_or_else(|| Failure::bad(format_args!("there is no datatype {name:?}")))
}

/// Checks a shape against its elements before anything of its size is made.
fn check_count(shape: &[usize], found: usize) -> Answer<()> {
    let count = shape.iter().try_fold(1usize, |count, &length| count.checked_mul(length));
    require(count == Some(found), format_args!("it has {found} elements, which do not fill the shape {shape:?}"))
}

/// Little-endian elements. Each string has its length before it, in four bytes.
pub fn from_binary(datatype: &str, shape: &[usize], mut bytes: &[u8]) -> Answer<Tensor> {
    let (dtype, mut strings) = (dtype_of(datatype)?, Vec::new());
    if dtype != DType::String {
        check_count(shape, bytes.len() / dtype.size())?;
        return Ok(Tensor::from_bytes(dtype, shape, bytes)?);
    }
    while !bytes.is_empty() {
        let string = bytes
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
        let (string, rest) = string.ok_or_else(|| Failure::bad("a string is longer than its tensor's bytes"))?;
        strings.push(str::from_utf8(string).map_err(|_| Failure::bad("a string is not UTF-8"))?);
        bytes = rest;
    }
    check_count(shape, strings.len()).and_then(|()| Ok(Tensor::from_strings(shape, strings)?))
}

/// Appends a tensor's elements, and gives their size.
pub fn to_binary(tensor: &Tensor, bytes: &mut Vec<u8>) -> Answer<usize> {
    let start = bytes.len();
    match tensor.dtype() {
        DType::String => tensor
            .strings()?
            .for_each(|string| bytes.extend((string.len() as u32).to_le_bytes().iter().chain(string.as_bytes()))),
        _ => bytes.extend_from_slice(tensor.bytes()),
    }
    Ok(bytes.len() - start)
}

/// Elements in lists, which may be flat or nested.
pub fn from_json(datatype: &str, shape: &[usize], json: &str) -> Answer<Tensor> {
    fn elements<T: DeserializeOwned>(shape: &[usize], json: &str) -> Answer<Vec<T>> {
        let mut elements = Vec::new();
        Flattening(&mut elements).deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(Failure::bad)?;
        check_count(shape, elements.len()).map(|()| elements)
    }
    fn numbers<T: DeserializeOwned + Element>(shape: &[usize], json: &str) -> Answer<Tensor> {
        Ok(Tensor::new(shape, elements::<T>(shape, json)?)?)
    }
    let dtype = dtype_of(datatype)?;
    let wide = match dtype {
        DType::String => return Ok(Tensor::from_strings(shape, elements::<String>(shape, json)?)?),
        DType::Bool => numbers::<bool>(shape, json)?,
        DType::U64 => numbers::<u64>(shape, json)?,
        _ if dtype.is_float() => return Ok(numbers::<f64>(shape, json)?.cast(dtype)?),
        _ => numbers::<i64>(shape, json)?,
    };
    let narrow = wide.cast(dtype)?;
    require(narrow.cast(wide.dtype())? == wide, format_args!("an element does not fit {datatype}")).map(|()| narrow)
}

/// One flat list. A float that is not finite becomes `null`.
pub fn to_json(tensor: &Tensor) -> Answer<Box<RawValue>> {
    let written = match tensor.dtype() {
        DType::String => to_raw_value(&Vec::from_iter(tensor.strings()?)),
        DType::Bool => to_raw_value(&tensor.values::<bool>()?),
        DType::U64 => to_raw_value(&tensor.values::<u64>()?),
        DType::F64 => to_raw_value(&tensor.values::<f64>()?),
        dtype if dtype.is_float() => to_raw_value(&tensor.cast(DType::F32)?.values::<f32>()?),
        _ => to_raw_value(&tensor.cast(DType::I64)?.values::<i64>()?),
    };
    written.map_err(|_| Failure::lost())
}

struct Flattening<'a, T>(&'a mut Vec<T>);

impl<'de, T: DeserializeOwned> DeserializeSeed<'de> for Flattening<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        reader.deserialize_any(self)
    }
}

macro_rules! elements {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, element: $type) -> Result<(), E> {
            T::deserialize(element.into_deserializer()).map(|element| self.0.push(element))
        }
    )*};
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Flattening<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of elements")
    }

    elements!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Flattening(self.0))?.is_some() {}
        Ok(())
    }
}
