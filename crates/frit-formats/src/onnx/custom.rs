//! Operators that users register by domain and name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Graph, Result, Tensor, TensorType, Value, bail, ensure};

use super::context::Context;
use super::syntax::{Attribute, OperatorName};

/// The value of a node's attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum AttributeValue {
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

/// One use of a custom operator in a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CustomNode {
    /// The version of the operator's domain that the model asks for.
    pub version: i64,
    /// The type of each input, or `None` where it is left out. The kernel gets those that are there.
    pub inputs: Vec<Option<TensorType>>,
    /// The number of outputs that it names.
    pub output_count: usize,
    /// Its attributes.
    pub attributes: BTreeMap<String, AttributeValue>,
}

/// What runs in place of a [`CustomNode`].
pub struct CustomKernel {
    /// The computation.
    pub operator: Arc<dyn CustomOp>,
    /// Each output's element type and shape, with `None` for a length that is only known once it has run.
    pub outputs: Vec<(DType, Vec<Option<Dim>>)>,
}

pub(super) type Factory = dyn Fn(&mut Context, &CustomNode, &[Value]) -> Result<Vec<Value>> + Send + Sync;

/// Custom operators. They take the place of a built-in operator or a model's function of the same name.
#[derive(Clone, Default)]
pub struct CustomOperators(BTreeMap<String, BTreeMap<String, Arc<Factory>>>);

impl CustomOperators {
    /// Has `factory` make the kernel for each node of this domain and name.
    pub fn register(
        &mut self,
        domain: &str,
        name: &str,
        factory: impl Fn(&CustomNode) -> Result<CustomKernel> + Send + Sync + 'static,
    ) {
        let host = move |cx: &mut Context, node: &CustomNode, inputs: &[Value]| {
            factory(node).and_then(|kernel| cx.host(kernel.operator, inputs, kernel.outputs))
        };
        self.insert(domain, name, Arc::new(host));
    }

    /// Has `expand` add to the graph what each node of this domain and name computes from the inputs that are there.
    pub fn register_expansion(
        &mut self,
        domain: &str,
        name: &str,
        expand: impl Fn(&CustomNode, &mut Graph, &[Value]) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) {
        self.insert(domain, name, Arc::new(move |cx, node, inputs| expand(node, &mut cx.graph, inputs)));
    }

    fn insert(&mut self, domain: &str, name: &str, factory: Arc<Factory>) {
        let domain = if domain == "ai.onnx" { "" } else { domain };
        self.0.entry(domain.to_owned()).or_default().insert(name.to_owned(), factory);
    }

    pub(super) fn find(&self, operator: &OperatorName) -> Option<&Factory> {
        self.0.get(&operator.domain)?.get(&operator.name).map(|factory| &**factory)
    }
}

impl fmt::Debug for CustomOperators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().flat_map(|(domain, names)| names.keys().map(move |name| (domain, name)));
        f.debug_set().entries(names).finish()
    }
}

/// Imports the current node as what `factory` makes for it.
pub(super) fn import(cx: &mut Context, factory: &Factory) -> Result<Vec<Value>> {
    let mut attributes = BTreeMap::new();
    for &(name, attribute) in &cx.call.attributes {
        let value = match attribute {
            Attribute::Int(value) => AttributeValue::Int(*value),
            Attribute::Float(value) => AttributeValue::Float(*value),
            Attribute::Text(value) => AttributeValue::Text(value.clone()),
            Attribute::Ints(values) => AttributeValue::Ints(values.clone()),
            Attribute::Floats(values) => AttributeValue::Floats(values.clone()),
            Attribute::Texts(values) => AttributeValue::Texts(values.clone()),
            Attribute::Tensor(weight) => AttributeValue::Tensor(weight.tensor(cx.limits())?.clone()),
            _ => bail!(Unsupported, "attribute {name:?} is of a kind that a custom operator can't take"),
        };
        attributes.insert(name.to_owned(), value);
    }
    let inputs = (0..cx.input_count()).map(|index| cx.optional(index)).collect::<Result<Vec<_>>>()?;
    let types = inputs.iter().map(|input| input.map(|value| cx.graph.ty(value).clone())).collect();
    let wanted = cx.output_count();
    let node = CustomNode { version: cx.opset(), inputs: types, output_count: wanted, attributes };
    let outputs = factory(cx, &node, &inputs.into_iter().flatten().collect::<Vec<_>>())?;
    let found = outputs.len();
    ensure!(found >= wanted, Invalid, "the custom operator gives {found} outputs, but the node names {wanted}");
    Ok(outputs)
}
