//! Operators that are written in Rust.

use std::fmt;
use std::sync::Arc;

use frit_formats::onnx::{self, AttributeValue, CustomKernel};
use frit_ir::{CustomOp, Limits};

use crate::{DType, Dim, Result, Tensor};

type Compute = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// A computation on the host, with the types of its outputs.
///
/// Use it in a [`Graph`](crate::Graph::custom), or for the nodes of an [ONNX model](crate::Model::register_operator).
#[derive(Clone)]
pub struct Operator {
    name: String,
    compute: Arc<Compute>,
    is_pure: bool,
    pub(crate) outputs: Vec<(DType, Vec<Option<frit_ir::Dim>>)>,
}

impl Operator {
    /// An operator with no outputs yet. What `compute` gives is checked against those that are added.
    pub fn new(name: &str, compute: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static) -> Self {
        Self { name: name.to_owned(), compute: Arc::new(compute), is_pure: true, outputs: Vec::new() }
    }

    /// With one more output. Each length is a [`Dim`], or `None` if it is only known once the operator has run.
    #[must_use]
    pub fn with_output(mut self, dtype: DType, shape: impl IntoIterator<Item: Into<Option<Dim>>>) -> Self {
        self.outputs.push((dtype, shape.into_iter().map(|length| length.into().map(|dim| dim.0)).collect()));
        self
    }

    /// Says that equal inputs may give different outputs, so it is never computed ahead or merged with its twin.
    #[must_use]
    pub fn impure(self) -> Self {
        Self { is_pure: false, ..self }
    }

    pub(crate) fn into_kernel(self) -> CustomKernel {
        CustomKernel { outputs: self.outputs.clone(), operator: Arc::new(Host(self)) }
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operator").field("name", &self.name).field("outputs", &self.outputs).finish_non_exhaustive()
    }
}

struct Host(Operator);

impl CustomOp for Host {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn run(&self, inputs: &[frit_ir::Tensor], _: &Limits) -> Result<Vec<frit_ir::Tensor>> {
        let outputs = (self.0.compute)(&inputs.iter().cloned().map(Tensor).collect::<Vec<_>>())?;
        Ok(outputs.into_iter().map(|tensor| tensor.0).collect())
    }

    fn is_pure(&self) -> bool {
        self.0.is_pure
    }
}

/// The value of an ONNX node's attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Attribute {
    /// An integer.
    Int(i64),
    /// A float.
    Float(f32),
    /// A string.
    Text(String),
    /// Integers.
    Ints(Vec<i64>),
    /// Floats.
    Floats(Vec<f32>),
    /// Strings.
    Texts(Vec<String>),
    /// A tensor.
    Tensor(Tensor),
}

/// A node of an ONNX model that an [`Operator`] is wanted for.
#[derive(Clone, Copy, Debug)]
pub struct CustomNode<'a>(pub(crate) &'a onnx::CustomNode);

impl CustomNode<'_> {
    /// The version of its domain that the model asks for.
    pub fn version(self) -> i64 {
        self.0.version
    }

    /// The element type and shape of an input, unless it is left out. The operator gets those that are there, in order.
    pub fn input(self, position: usize) -> Option<(DType, Vec<Dim>)> {
        self.0.inputs.get(position)?.as_ref().map(|ty| (ty.dtype, Dim::wrap_all(&ty.shape)))
    }

    /// The number of its inputs, counting those that are left out.
    pub fn input_count(self) -> usize {
        self.0.inputs.len()
    }

    /// The number of outputs that it names.
    pub fn output_count(self) -> usize {
        self.0.output_count
    }

    /// The attribute called `name`, if it has one.
    pub fn attribute(self, name: &str) -> Option<Attribute> {
        Some(match self.0.attributes.get(name)?.clone() {
            AttributeValue::Int(value) => Attribute::Int(value),
            AttributeValue::Float(value) => Attribute::Float(value),
            AttributeValue::Text(value) => Attribute::Text(value),
            AttributeValue::Ints(values) => Attribute::Ints(values),
            AttributeValue::Floats(values) => Attribute::Floats(values),
            AttributeValue::Texts(values) => Attribute::Texts(values),
            AttributeValue::Tensor(tensor) => Attribute::Tensor(Tensor(tensor)),
        })
    }
}
