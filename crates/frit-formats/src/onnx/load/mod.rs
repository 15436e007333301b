//! Turns the bytes of a model file into its [syntax](super::syntax).

mod external;
mod flatbuffer;
mod options;
mod order;
mod ort_format;
mod sniff;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use frit_ir::{Context, ErrorKind, List, MAX_RANK, Result, Storage, Tensor, bail, ensure, error};
use rustc_hash::FxHashSet;

pub(super) use self::external::ExternalData;
pub use self::options::LoadOptions;
pub(super) use self::sniff::check_head;
use super::proto::{self, AttributeProto, Encoded, decode, text};
use super::syntax::{Attribute, Body, Function, Node, OperatorName, Opsets, SparseWeight, Weight};
use super::tensor::{from_inline, shape_of};
use super::types::{Port, ValueType, dtype_from_code};
use super::{Files, MAX_NESTING, Metadata, OnnxModel};
use crate::file::InMemory;

/// Reads the model in `storage`.
pub(super) fn load(storage: Arc<dyn Storage>, external: ExternalData<'_>, options: &LoadOptions) -> Result<OnnxModel> {
    let storage = match ort_format::is_ort(storage.bytes()) {
        true => InMemory::share(ort_format::to_onnx(storage.bytes()).context(|| "the .ort file")?),
        false => storage,
    };
    sniff::check_outline(storage.bytes())?;
    let model: proto::ModelProto = decode(&proto::share(&storage), "the model")?;
    let Some(graph) = &model.graph else {
        bail!(Invalid, "the file holds no graph: it is truncated, or not an ONNX model");
    };
    let opsets = opsets(&model.opset_import);
    ensure!(!opsets.is_empty(), Invalid, "the model names no opset: the file is truncated, or older than ONNX 1.0");
    let graph: proto::GraphProto = decode(graph, "the graph")?;

    let mut loader = Loader { storage, external, options, depth: 0 };
    let mut body = loader.graph(&graph)?;
    check_closed(&body)?;
    let mut functions = BTreeMap::new();
    for function in &model.functions {
        let function: proto::FunctionProto = decode(function, "a function")?;
        let name = operator_name(&function.domain, &function.name, &function.overload);
        let loaded = loader.function(&function, &opsets).context(|| format!("function {name}"))?;
        functions.insert(name, loaded);
    }

    let weights: FxHashSet<&str> = body.weights.iter().map(|(name, _)| name.as_str()).collect();
    if let Some(name) = options.initializers.keys().find(|name| !weights.contains(name.as_str())) {
        bail!(Input, "the model has no initializer {name:?} to replace");
    }
    let (overridable, inputs) = body.inputs.drain(..).partition(|port| weights.contains(port.name.as_str()));
    body.inputs = inputs;
    let metadata = Metadata {
        producer_name: text(&model.producer_name),
        producer_version: text(&model.producer_version),
        domain: text(&model.domain),
        model_version: model.model_version,
        description: text(&model.doc_string),
        graph_name: text(&graph.name),
        graph_description: text(&graph.doc_string),
        custom: model.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value))).collect(),
    };
    let files = Files { model: loader.storage, external: loader.external.files };
    Ok(OnnxModel { body, overridable, functions, opsets, metadata, files, seed: options.seed })
}

fn domain(name: &[u8]) -> String {
    if name == b"ai.onnx" { String::new() } else { text(name) }
}

fn operator_name(domain_name: &[u8], name: &[u8], overload: &[u8]) -> OperatorName {
    OperatorName { domain: domain(domain_name), name: text(name), overload: text(overload) }
}

fn opsets(imports: &[proto::OperatorSetIdProto]) -> Opsets {
    imports.iter().map(|import| (domain(&import.domain), import.version)).collect()
}

/// Checks that a graph with nothing around it defines every name that it reads.
fn check_closed(body: &Body) -> Result<()> {
    let Some(name) = body.captures.first() else { return Ok(()) };
    match body.nodes.iter().find(|node| node.reads().any(|read| read == name)) {
        Some(node) => bail!(Invalid, "{} reads {name:?}, which no node, input or initializer defines", node.label),
        None => bail!(Invalid, "no node, input or initializer defines the output {name:?}"),
    }
}

struct Loader<'a> {
    storage: Arc<dyn Storage>,
    external: ExternalData<'a>,
    options: &'a LoadOptions,
    /// The number of graphs around the one that is being read.
    depth: usize,
}

impl Loader<'_> {
    fn graph(&mut self, graph: &proto::GraphProto) -> Result<Body> {
        let mut weights = Vec::new();
        for message in &graph.initializer {
            weights.push(self.initializer(message)?);
        }
        for message in &graph.sparse_initializer {
            weights.push(self.sparse_weight(message)?);
        }
        let ports =
            |list: &[Encoded]| list.iter().map(|message| port(message, self.options)).collect::<Result<Vec<_>>>();
        let (inputs, outputs) = (ports(&graph.input)?, ports(&graph.output)?);
        self.body(Body { inputs, outputs, weights, nodes: Vec::new(), captures: Vec::new() }, &graph.node)
    }

    fn function(&mut self, function: &proto::FunctionProto, model_opsets: &Opsets) -> Result<Function> {
        let ports = |names: &[Encoded]| {
            names.iter().map(|name| Port { name: text(name), declared: ValueType::from_proto(None) }).collect()
        };
        let (inputs, outputs) = (ports(&function.input), ports(&function.output));
        let outline = Body { inputs, outputs, weights: Vec::new(), nodes: Vec::new(), captures: Vec::new() };
        let body = self.body(outline, &function.node)?;
        check_closed(&body)?;
        let defaults = function.attribute_proto.iter().map(|message| self.attribute(message)).collect::<Result<_>>()?;
        let opsets = model_opsets.clone().into_iter().chain(opsets(&function.opset_import)).collect();
        Ok(Function { body, defaults, opsets })
    }

    fn body(&mut self, mut body: Body, nodes: &[Encoded]) -> Result<Body> {
        let mut names = FxHashSet::default();
        if let Some(port) = body.inputs.iter().find(|port| !names.insert(&port.name)) {
            bail!(Invalid, "two inputs are called {:?}", port.name);
        }
        for message in nodes {
            body.nodes.push(self.node(message)?);
        }
        order::arrange(&mut body)?;
        Ok(body)
    }

    fn node(&mut self, message: &Encoded) -> Result<Node> {
        let node: proto::NodeProto = decode(message, "a node")?;
        ensure!(!node.op_type.is_empty(), Invalid, "the file is damaged: a node has no operator");
        let operator = operator_name(&node.domain, &node.op_type, &node.overload);
        let names = |list: &[Encoded]| list.iter().map(|name| text(name)).collect::<Vec<_>>();
        let (inputs, outputs) = (names(&node.input), names(&node.output));
        let name = if node.name.is_empty() { outputs.first().cloned().unwrap_or_default() } else { text(&node.name) };
        let label: Arc<str> = format!("{} {name:?}", operator.name.escape_debug()).into();
        let attributes = node.attribute.iter().map(|message| self.attribute(message)).collect::<Result<_>>();
        // Naming every enclosing node would bury the cause.
        let attributes = if self.depth < 3 { attributes.context(|| &label)? } else { attributes? };
        Ok(Node { label, operator, inputs, outputs, attributes, is_needed: true })
    }

    fn attribute(&mut self, message: &Encoded) -> Result<(String, Attribute)> {
        let message: AttributeProto = decode(message, "an attribute")?;
        let name = text(&message.name);
        ensure!(!name.is_empty(), Invalid, "the file is damaged: an attribute has no name");
        // The field that is set says more than `kind`, which the oldest files lack. A default value may be left out.
        let value = match message {
            AttributeProto { ref_attr_name: name, .. } if !name.is_empty() => Attribute::Reference(text(&name)),
            AttributeProto { g: Some(graph), kind: 0 | 5, .. } => Attribute::Body(Box::new(self.subgraph(&graph)?)),
            AttributeProto { t: Some(tensor), kind: 0 | 4, .. } => Attribute::Tensor(Box::new(self.weight(&tensor)?.1)),
            AttributeProto { sparse_tensor: Some(t), .. } => Attribute::Tensor(Box::new(self.sparse_weight(&t)?.1)),
            AttributeProto { f, kind: 1, .. } | AttributeProto { f: f @ Some(_), kind: 0, .. } => {
                Attribute::Float(f.unwrap_or_default())
            }
            AttributeProto { i, kind: 2, .. } | AttributeProto { i: i @ Some(_), kind: 0, .. } => {
                Attribute::Int(i.unwrap_or_default())
            }
            AttributeProto { s, kind: 3, .. } | AttributeProto { s: s @ Some(_), kind: 0, .. } => {
                Attribute::Text(text(&s.unwrap_or_default()))
            }
            AttributeProto { floats, kind, .. } if kind == 6 || !floats.is_empty() => Attribute::Floats(floats),
            AttributeProto { ints, kind, .. } if kind == 7 || !ints.is_empty() => Attribute::Ints(ints),
            AttributeProto { strings, kind, .. } if kind == 8 || !strings.is_empty() => {
                Attribute::Texts(strings.iter().map(|bytes| text(bytes)).collect())
            }
            _ => Attribute::Other,
        };
        Ok((name, value))
    }

    fn subgraph(&mut self, message: &Encoded) -> Result<Body> {
        ensure!(self.depth < MAX_NESTING, Unsupported, "graphs are nested deeper than the limit of {MAX_NESTING}");
        self.depth += 1;
        let body = self.graph(&decode(message, "a graph")?);
        self.depth -= 1;
        body
    }

    fn tensor(&mut self, message: proto::TensorProto) -> Result<Tensor> {
        if message.data_location == 0 { from_inline(message, &self.storage) } else { self.external.tensor(&message) }
    }

    fn initializer(&mut self, message: &Encoded) -> Result<(String, Weight)> {
        if self.depth == 0 && !self.options.initializers.is_empty() {
            let stored: proto::TensorProto = decode(message, "a tensor")?;
            let name = text(&stored.name);
            if let Some(given) = self.options.initializers.get(&name) {
                let dtype = dtype_from_code(stored.data_type.into())?;
                let shape = shape_of(dtype, &stored.dims)?;
                ensure!(
                    given.dtype() == dtype && given.shape() == shape,
                    Input,
                    "initializer {name:?} is {dtype}{}, so {}{} can't replace it",
                    List(&shape),
                    given.dtype(),
                    List(given.shape())
                );
                return Ok((name, Weight::Dense(given.clone())));
            }
        }
        self.weight(message)
    }

    fn weight(&mut self, message: &Encoded) -> Result<(String, Weight)> {
        let message: proto::TensorProto = decode(message, "a tensor")?;
        let name = text(&message.name);
        ensure!(message.data_type != 0, Invalid, "the file is damaged: tensor {name:?} has no element type");
        let weight = match self.tensor(message).context(|| format!("tensor {name:?}")) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Weight::Refused(error),
            tensor => Weight::Dense(tensor?),
        };
        Ok((name, weight))
    }

    fn sparse_weight(&mut self, message: &Encoded) -> Result<(String, Weight)> {
        let message: proto::SparseTensorProto = decode(message, "a sparse tensor")?;
        let part = |part: &Option<Encoded>| {
            let part = part.as_ref().ok_or_else(|| error!(Invalid, "a sparse tensor lacks its values or indices"))?;
            decode::<proto::TensorProto>(part, "a sparse tensor")
        };
        let values = part(&message.values)?;
        let name = text(&values.name);
        let place = || format!("sparse tensor {name:?}");
        let values = self.tensor(values).context(place)?;
        let positions = self.tensor(part(&message.indices)?).context(place)?;
        let shape = shape_of(values.dtype(), &message.dims).context(place)?;
        let sparse = SparseWeight { values, positions, shape, dense: OnceLock::new(), offsets: OnceLock::new() };
        Ok((name, Weight::Sparse(Box::new(sparse))))
    }
}

fn port(message: &Encoded, options: &LoadOptions) -> Result<Port> {
    let mut info: proto::ValueInfoProto = decode(message, "an input or output")?;
    let shape = info.declared.as_mut().and_then(|declared| declared.tensor.as_mut()?.shape.as_mut());
    shape.into_iter().flat_map(|shape| &mut shape.dim).for_each(|axis| options.fix(axis));
    let (name, declared) = (text(&info.name), ValueType::from_proto(info.declared.as_ref()));
    ensure!(!name.is_empty(), Invalid, "the file is damaged: an input or output has no name");
    if let ValueType::Tensor { shape: Some(shape), .. } = &declared {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, Unsupported, "{name:?} has rank {rank}, over the limit of {MAX_RANK}");
    }
    Ok(Port { name, declared })
}
