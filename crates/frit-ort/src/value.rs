//! `OrtValue`: a tensor, a sequence, a map, or an empty optional.

use std::ffi::c_int;
use std::sync::Arc;

use frit::{DType, Data, Tensor};
use frit_ort_core::{Error, Result};

use crate::ffi::handles;
use crate::strings::Strings;
use crate::tensor::Numbers;
use crate::type_info::{self, TensorInfo, TypeInfo};

/// Clones share their contents, so a binding keeps a value alive that the caller has released.
#[derive(Clone)]
pub struct Value(Arc<Contents>);

handles!(Value => OrtValue);

pub enum Contents {
    Numbers(Numbers),
    Strings(Strings),
    /// Anything but a tensor. Callers only get copies of its parts.
    Other(Data),
}

impl Value {
    pub fn new(contents: Contents) -> Self {
        Self(Arc::new(contents))
    }

    pub fn of_tensor(tensor: Tensor) -> Result<Self> {
        Ok(Self::new(match tensor.dtype() {
            DType::String => Contents::Strings(Strings::of(&tensor)?),
            _ => Contents::Numbers(Numbers::of(tensor)?),
        }))
    }

    pub fn of_data(data: Data) -> Result<Self> {
        match data {
            Data::Tensor(tensor) => Self::of_tensor(tensor),
            other => Ok(Self::new(Contents::Other(other))),
        }
    }

    pub fn contents(&self) -> &Contents {
        &self.0
    }

    pub fn numbers(&self) -> Result<&Numbers> {
        match self.contents() {
            Contents::Numbers(numbers) => Ok(numbers),
            _ => Err(Error::invalid("the value is not a tensor of numbers")),
        }
    }

    pub fn strings(&self) -> Result<&Strings> {
        match self.contents() {
            Contents::Strings(strings) => Ok(strings),
            _ => Err(Error::invalid("the value is not a tensor of strings")),
        }
    }

    /// A tensor's element type and shape.
    pub fn outline(&self) -> Result<(DType, &[i64])> {
        match self.contents() {
            Contents::Numbers(numbers) => Ok((numbers.dtype(), numbers.lengths())),
            Contents::Strings(strings) => Ok((DType::String, strings.lengths())),
            Contents::Other(_) => Err(Error::invalid("the value is not a tensor")),
        }
    }

    /// A copy on the host.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self.contents() {
            Contents::Numbers(numbers) => numbers.to_tensor(),
            Contents::Strings(strings) => strings.to_tensor(),
            Contents::Other(_) => Err(Error::invalid("the value is not a tensor")),
        }
    }

    /// A copy on the host.
    pub fn to_data(&self) -> Result<Data> {
        if let Contents::Other(data) = self.contents() { Ok(data.clone()) } else { self.to_tensor().map(Data::Tensor) }
    }

    /// Overwrites a tensor with one of the same type and shape.
    pub fn assign(&self, source: &Self) -> Result<()> {
        let ((dtype, shape), (given, given_shape)) = (self.outline()?, source.outline()?);
        if (dtype, shape) != (given, given_shape) {
            let message =
                format!("a tensor of {given}{given_shape:?} does not fit the place of one of {dtype}{shape:?}");
            return Err(Error::invalid(message));
        }
        match self.contents() {
            Contents::Strings(strings) => source.strings().map(|source| strings.assign(source)),
            _ => self.numbers()?.assign(source.numbers()?),
        }
    }
}

pub fn is_tensor(value: &Value) -> Result<bool> {
    Ok(!matches!(value.contents(), Contents::Other(_)))
}

pub fn is_sparse(_: &Value) -> Result<bool> {
    Ok(false)
}

pub fn has_value(value: &Value) -> Result<bool> {
    Ok(!matches!(value.contents(), Contents::Other(Data::Absent)))
}

pub fn tensor_info(value: &Value) -> Result<Box<TensorInfo>> {
    value.outline().map(|(dtype, shape)| Box::new(TensorInfo::new(dtype, Some(shape.to_vec()))))
}

pub fn info(value: &Value) -> Result<Box<TypeInfo>> {
    let element = |tensor: &Tensor| TypeInfo::Tensor(TensorInfo::new(tensor.dtype(), None));
    Ok(Box::new(match value.contents() {
        Contents::Numbers(_) | Contents::Strings(_) => TypeInfo::Tensor(*tensor_info(value)?),
        Contents::Other(Data::Sequence(tensors)) => {
            TypeInfo::sequence(tensors.first().map_or(TypeInfo::Unknown, element))
        }
        Contents::Other(Data::Map { keys, values }) => TypeInfo::map(keys.dtype(), values.dtype()),
        Contents::Other(Data::Maps { keys, values }) => TypeInfo::sequence(TypeInfo::map(keys.dtype(), values.dtype())),
        Contents::Other(_) => TypeInfo::Unknown,
    }))
}

pub fn kind(value: &Value) -> Result<c_int> {
    type_info::kind(&*info(value)?)
}
