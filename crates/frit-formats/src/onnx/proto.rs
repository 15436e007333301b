//! The parts of ONNX's protobuf messages that Frit reads.
//!
//! Every `Bytes` field points into the file, so weights are never copied. Text is `Bytes` too, because files in the
//! wild hold names that are not UTF-8. Nested messages are mostly left [`Encoded`] and decoded one at a time, which
//! bounds the memory and the stack that a malformed file can claim.

use std::sync::Arc;

use bytes::Bytes;
use frit_ir::{Result, Storage, error};
use prost::Message;

/// A message that has not been decoded yet.
pub type Encoded = Bytes;

/// Decodes a message, which is called `what` if that fails.
pub fn decode<M: Message + Default>(bytes: &Encoded, what: &str) -> Result<M> {
    M::decode(bytes.clone()).map_err(|cause| error!(Invalid, "the file is damaged: {what} is malformed ({cause})"))
}

/// A text field. Bytes that are not UTF-8 are escaped, so that different names stay different.
pub fn text(bytes: &[u8]) -> String {
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
}

/// All of `storage`, without a copy.
pub fn share(storage: &Arc<dyn Storage>) -> Encoded {
    struct Owner(Arc<dyn Storage>);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            self.0.bytes()
        }
    }
    Bytes::from_owner(Owner(storage.clone()))
}

#[derive(Clone, PartialEq, Message)]
pub struct ModelProto {
    #[prost(int64, tag = "1")]
    pub ir_version: i64,
    #[prost(bytes = "bytes", tag = "2")]
    pub producer_name: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub producer_version: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub domain: Bytes,
    #[prost(int64, tag = "5")]
    pub model_version: i64,
    #[prost(bytes = "bytes", tag = "6")]
    pub doc_string: Bytes,
    #[prost(bytes = "bytes", optional, tag = "7")]
    pub graph: Option<Encoded>,
    #[prost(message, repeated, tag = "8")]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(message, repeated, tag = "14")]
    pub metadata_props: Vec<Entry>,
    #[prost(bytes = "bytes", repeated, tag = "25")]
    pub functions: Vec<Encoded>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OperatorSetIdProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub domain: Bytes,
    #[prost(int64, tag = "2")]
    pub version: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(bytes = "bytes", tag = "1")]
    pub key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub value: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct GraphProto {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub node: Vec<Encoded>,
    #[prost(bytes = "bytes", tag = "2")]
    pub name: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub initializer: Vec<Encoded>,
    #[prost(bytes = "bytes", tag = "10")]
    pub doc_string: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub input: Vec<Encoded>,
    #[prost(bytes = "bytes", repeated, tag = "12")]
    pub output: Vec<Encoded>,
    #[prost(bytes = "bytes", repeated, tag = "15")]
    pub sparse_initializer: Vec<Encoded>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FunctionProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    pub input: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub output: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub node: Vec<Encoded>,
    #[prost(message, repeated, tag = "9")]
    pub opset_import: Vec<OperatorSetIdProto>,
    #[prost(bytes = "bytes", tag = "10")]
    pub domain: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub attribute_proto: Vec<Encoded>,
    #[prost(bytes = "bytes", tag = "13")]
    pub overload: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeProto {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub input: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub output: Vec<Bytes>,
    #[prost(bytes = "bytes", tag = "3")]
    pub name: Bytes,
    #[prost(bytes = "bytes", tag = "4")]
    pub op_type: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    pub attribute: Vec<Encoded>,
    #[prost(bytes = "bytes", tag = "7")]
    pub domain: Bytes,
    #[prost(bytes = "bytes", tag = "8")]
    pub overload: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct AttributeProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(float, optional, tag = "2")]
    pub f: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    pub i: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub s: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub t: Option<Encoded>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub g: Option<Encoded>,
    #[prost(float, repeated, tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub strings: Vec<Bytes>,
    #[prost(int32, tag = "20")]
    pub kind: i32,
    #[prost(bytes = "bytes", tag = "21")]
    pub ref_attr_name: Bytes,
    #[prost(bytes = "bytes", optional, tag = "22")]
    pub sparse_tensor: Option<Encoded>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ValueInfoProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(message, optional, tag = "2")]
    pub declared: Option<TypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TypeProto {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, optional, boxed, tag = "4")]
    pub sequence: Option<Box<ElementType>>,
    #[prost(message, optional, boxed, tag = "5")]
    pub map: Option<Box<MapType>>,
    #[prost(bytes = "bytes", optional, tag = "8")]
    pub sparse_tensor: Option<Encoded>,
    #[prost(message, optional, boxed, tag = "9")]
    pub optional: Option<Box<ElementType>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub elem_type: i32,
    #[prost(message, optional, tag = "2")]
    pub shape: Option<ShapeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ElementType {
    #[prost(message, optional, tag = "1")]
    pub elem_type: Option<TypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MapType {
    #[prost(int32, tag = "1")]
    pub key_type: i32,
    #[prost(message, optional, tag = "2")]
    pub value_type: Option<TypeProto>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ShapeProto {
    #[prost(message, repeated, tag = "1")]
    pub dim: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dimension {
    #[prost(int64, optional, tag = "1")]
    pub dim_value: Option<i64>,
    #[prost(bytes = "bytes", tag = "2")]
    pub dim_param: Bytes,
    #[prost(bytes = "bytes", tag = "3")]
    pub denotation: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    pub dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    #[prost(float, repeated, tag = "4")]
    pub float_data: Vec<f32>,
    #[prost(int32, repeated, tag = "5")]
    pub int32_data: Vec<i32>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub string_data: Vec<Bytes>,
    #[prost(int64, repeated, tag = "7")]
    pub int64_data: Vec<i64>,
    #[prost(bytes = "bytes", tag = "8")]
    pub name: Bytes,
    #[prost(bytes = "bytes", optional, tag = "9")]
    pub raw_data: Option<Bytes>,
    #[prost(double, repeated, tag = "10")]
    pub double_data: Vec<f64>,
    #[prost(uint64, repeated, tag = "11")]
    pub uint64_data: Vec<u64>,
    #[prost(message, repeated, tag = "13")]
    pub external_data: Vec<Entry>,
    #[prost(int32, tag = "14")]
    pub data_location: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct SparseTensorProto {
    #[prost(bytes = "bytes", optional, tag = "1")]
    pub values: Option<Encoded>,
    #[prost(bytes = "bytes", optional, tag = "2")]
    pub indices: Option<Encoded>,
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct SequenceProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(int32, tag = "2")]
    pub elem_type: i32,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    pub tensor_values: Vec<Encoded>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub map_values: Vec<Encoded>,
}

#[derive(Clone, PartialEq, Message)]
pub struct MapProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(int32, tag = "2")]
    pub key_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub keys: Vec<i64>,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    pub string_keys: Vec<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub values: Option<Encoded>,
}

#[derive(Clone, PartialEq, Message)]
pub struct OptionalProto {
    #[prost(bytes = "bytes", tag = "1")]
    pub name: Bytes,
    #[prost(int32, tag = "2")]
    pub elem_type: i32,
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub tensor_value: Option<Encoded>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub sequence_value: Option<Encoded>,
}
