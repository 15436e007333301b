//! A model's inputs and outputs, as it declares them.

use std::fmt;

use frit_formats::onnx::{self, ValueType};
use frit_ir::{List, TensorType, bail};

use crate::{DType, Result, TensorView};

/// What a model declares about the length of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// It has this length.
    Fixed(usize),
    /// It has any length, and this name.
    Named(String),
    /// It has any length.
    Unknown,
}

/// An input or an output of a model. It prints as its name and type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port(pub(crate) onnx::Port);

impl Port {
    pub(crate) fn of_graph(name: &str, ty: &TensorType) -> Self {
        let axis = |dim: &frit_ir::Dim| match dim.as_usize() {
            Some(length) => onnx::Axis::Fixed(length),
            None if dim.depends_on_data() => onnx::Axis::Unknown,
            None => onnx::Axis::Named(dim.to_string()),
        };
        let declared = ValueType::Tensor { dtype: ty.dtype, shape: Some(ty.shape.iter().map(axis).collect()) };
        Self(onnx::Port { name: name.to_owned(), declared })
    }

    /// This output, with what `inferred` adds to its declared shape. `inputs` have the names that an axis may take.
    pub(crate) fn refined(&self, inferred: &TensorType, inputs: &[Port]) -> Self {
        let ValueType::Tensor { dtype, shape: declared } = &self.0.declared else { return self.clone() };
        if declared.as_ref().is_some_and(|declared| declared.len() != inferred.shape.len()) {
            return self.clone();
        }
        let is_input_axis =
            |name: &String| inputs.iter().filter_map(Port::shape).any(|axes| axes.contains(&Axis::Named(name.clone())));
        let axis = |(index, length): (usize, &frit_ir::Dim)| match (
            declared.as_ref().map_or(&onnx::Axis::Unknown, |declared| &declared[index]),
            length.as_usize(),
        ) {
            (onnx::Axis::Named(_) | onnx::Axis::Unknown, Some(length)) => onnx::Axis::Fixed(length),
            (onnx::Axis::Unknown, None) => {
                Some(length.to_string()).filter(is_input_axis).map_or(onnx::Axis::Unknown, onnx::Axis::Named)
            }
            (declared, _) => declared.clone(),
        };
        let shape = Some(inferred.shape.iter().enumerate().map(axis).collect());
        Self(onnx::Port { name: self.0.name.clone(), declared: ValueType::Tensor { dtype: *dtype, shape } })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The type of its elements, or of a map's values, unless that is left open or is one that Frit does not have.
    pub fn dtype(&self) -> Option<DType> {
        self.0.declared.dtype().ok()
    }

    /// Its axes, if it is a tensor of a declared rank. An output has whatever shape is computed.
    pub fn shape(&self) -> Option<Vec<Axis>> {
        let ValueType::Tensor { shape, .. } = self.content() else { return None };
        let axis = |axis: &onnx::Axis| match axis {
            onnx::Axis::Fixed(length) => Axis::Fixed(*length),
            onnx::Axis::Named(name) => Axis::Named(name.clone()),
            onnx::Axis::Unknown => Axis::Unknown,
        };
        shape.as_ref().map(|shape| shape.iter().map(axis).collect())
    }

    /// The type of its keys, if it is a map or a sequence of maps.
    pub fn key_dtype(&self) -> Option<DType> {
        self.0.declared.key_dtype()
    }

    /// Whether it is a sequence of tensors or maps.
    pub fn is_sequence(&self) -> bool {
        matches!(self.content(), ValueType::Sequence(_))
    }

    /// Whether it may be absent.
    pub fn is_optional(&self) -> bool {
        matches!(self.0.declared, ValueType::Optional(_))
    }

    fn content(&self) -> &ValueType {
        if let ValueType::Optional(inner) = &self.0.declared { inner } else { &self.0.declared }
    }

    /// Fails unless `tensor` is what this input declares.
    pub(crate) fn check(&self, tensor: TensorView<'_>) -> Result<()> {
        let fits = |(axis, length): (&onnx::Axis, &usize)| !matches!(axis, onnx::Axis::Fixed(fixed) if fixed != length);
        let fits = |axes: &Vec<_>| axes.len() == tensor.shape().len() && axes.iter().zip(tensor.shape()).all(fits);
        let (name, declared) = (self.name(), &self.0.declared);
        match self.content() {
            ValueType::Tensor { dtype, shape } if *dtype == tensor.dtype() && shape.as_ref().is_none_or(fits) => Ok(()),
            _ => bail!(Input, "input {name:?} is {}{}, but must be {declared}", tensor.dtype(), List(tensor.shape())),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name().escape_debug(), self.0.declared)
    }
}

/// The ports' names, for a message.
pub(crate) fn names(ports: &[Port]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> = ports.iter().take(SHOWN).map(|port| format!("{:?}", port.name())).collect();
    match ports.len() {
        0 => "none".to_owned(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}

/// The type that a file declares for `port`.
pub fn declared_type(port: &Port) -> &ValueType {
    &port.0.declared
}
