//! A short way to write ONNX models. Words are separated by white space.
//!
//! ```text
//! x:f32[n,4] c:bool[] -> y {
//!     a b = Split x [1,3] axis=1 ;
//!     y = If c then_branch= -> a { } else_branch= -> b { } ;
//! }
//! ```
//!
//! A number, a list or a truth value among a node's inputs is an initializer, and `_` is an input that is left out.
//! `name=@other` refers to a function's attribute. Each `function NAME GRAPH` after the graph defines one.

use std::iter::Peekable;
use std::str::SplitWhitespace;

use bytes::Bytes;
use frit_ir::{DType, Tensor};
use prost::Message;

use crate::onnx::proto::*;
use crate::onnx::types::code_of;
use crate::onnx::write_tensor;

type Words<'a> = Peekable<SplitWhitespace<'a>>;

pub fn bytes(text: &str) -> Bytes {
    text.to_owned().into()
}

/// The file for a model in the notation.
pub fn encode(text: &str) -> Vec<u8> {
    let words = &mut text.split_whitespace().peekable();
    let (main, mut functions) = (graph(words), Vec::new());
    while words.next() == Some("function") {
        let (name, body) = (bytes(words.next().unwrap()), graph(words));
        let names = |ports: Vec<Encoded>| ports.into_iter().map(|p| ValueInfoProto::decode(p).unwrap().name).collect();
        let (input, output) = (names(body.input), names(body.output));
        functions
            .push(FunctionProto { name, input, output, node: body.node, ..Default::default() }.encode_to_vec().into());
    }
    wrap(&main, functions)
}

/// The file for a graph at opset 21.
pub fn wrap(graph: &GraphProto, functions: Vec<Encoded>) -> Vec<u8> {
    let (graph, opset_import) =
        (graph.encode_to_vec().into(), vec![OperatorSetIdProto { domain: bytes(""), version: 21 }]);
    ModelProto { ir_version: 10, graph: Some(graph), opset_import, functions, ..Default::default() }.encode_to_vec()
}

pub fn graph(words: &mut Words) -> GraphProto {
    let mut graph = GraphProto {
        input: words.take_while(|word| *word != "->").map(port).collect(),
        output: words.take_while(|word| *word != "{").map(port).collect(),
        ..Default::default()
    };
    while words.next_if_eq(&"}").is_none() {
        let output = words.take_while(|word| *word != "=").map(bytes).collect();
        let operator = words.next().unwrap();
        let (domain, name) = operator.rsplit_once('.').unwrap_or(("", operator));
        let mut node = NodeProto { output, domain: bytes(domain), op_type: bytes(name), ..Default::default() };
        while let Some(word) = words.next().filter(|word| *word != ";") {
            match word.split_once('=') {
                Some((name, value)) => node.attribute.push(attribute(name, value, words)),
                None => {
                    graph.initializer.extend(literal(word).map(|tensor| write_tensor(word, &tensor).into()));
                    node.input.push(bytes(if word == "_" { "" } else { word }));
                }
            }
        }
        graph.node.push(node.encode_to_vec().into());
    }
    graph
}

fn list(word: &str) -> Option<impl Iterator<Item = &str>> {
    Some(word.strip_prefix('[')?.strip_suffix(']')?.split_terminator(','))
}

fn ints(word: &str) -> Option<Vec<i64>> {
    list(word)?.map(|number| number.parse().ok()).collect()
}

fn literal(word: &str) -> Option<Tensor> {
    let number = word.parse::<i64>().map(Tensor::scalar).or_else(|_| word.parse::<f32>().map(Tensor::scalar));
    number.ok().or_else(|| word.parse::<bool>().ok().map(Tensor::scalar)).or_else(|| ints(word).map(Tensor::vector))
}

fn attribute(name: &str, value: &str, words: &mut Words) -> Encoded {
    let mut attribute = AttributeProto { name: bytes(name), ..Default::default() };
    match (value.strip_prefix('@'), value.parse(), ints(value)) {
        _ if value.is_empty() => attribute.g = Some(graph(words).encode_to_vec().into()),
        (Some(outer), ..) => attribute.ref_attr_name = bytes(outer),
        (_, Ok(number), _) => attribute.i = Some(number),
        (.., Some(numbers)) => attribute.ints = numbers,
        _ => attribute.s = Some(bytes(value)),
    }
    attribute.encode_to_vec().into()
}

fn port(word: &str) -> Encoded {
    let (name, declared) = word.split_once(':').map_or((word, None), |(name, text)| (name, Some(value_type(text))));
    ValueInfoProto { name: bytes(name), declared }.encode_to_vec().into()
}

fn value_type(text: &str) -> TypeProto {
    let inner =
        |prefix| text.strip_prefix(prefix).map(|rest| Box::new(ElementType { elem_type: Some(value_type(rest)) }));
    let (name, shape) = text.split_at(text.find('[').unwrap_or(text.len()));
    let axis = |text: &str| Dimension { dim_value: text.parse().ok(), dim_param: bytes(text), ..Default::default() };
    let shape = list(shape).map(|axes| ShapeProto { dim: axes.map(axis).collect() });
    let code = DType::ALL.iter().find(|dtype| dtype.name() == name).map(|&dtype| code_of(dtype));
    let tensor = code
        .or((name == "string").then_some(8))
        .or((name == "complex").then_some(14))
        .map(|elem_type| TensorType { elem_type, shape });
    TypeProto { tensor, sequence: inner("sequence:"), optional: inner("optional:"), ..Default::default() }
}
