//! The types and values that a model's inputs and outputs have.

use std::fmt;

use frit_ir::{DType, Result, Tensor, error};

use super::proto::{self, TypeProto};

/// `TensorProto.DataType`'s number for each element type.
const CODES: [(i64, DType); 24] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (8, DType::String),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
    (17, DType::F8E4M3Fn),
    (18, DType::F8E4M3Fnuz),
    (19, DType::F8E5M2),
    (20, DType::F8E5M2Fnuz),
    (21, DType::U4),
    (22, DType::I4),
    (23, DType::F4E2M1),
    (24, DType::F8E8M0),
    (25, DType::U2),
    (26, DType::I2),
];

fn unsupported_type_name(code: i64) -> String {
    match code {
        0 => "untyped tensors".into(),
        14 => "complex64 tensors".into(),
        15 => "complex128 tensors".into(),
        27 => "float6e2m3 tensors".into(),
        28 => "float6e3m2 tensors".into(),
        _ => format!("tensors of element type {code}"),
    }
}

/// The element type that ONNX gives this number.
pub(crate) fn dtype_from_code(code: i64) -> Result<DType> {
    let found = CODES.iter().find(|row| row.0 == code).map(|row| row.1);
    found.ok_or_else(|| error!(Unsupported, "{} are not supported", unsupported_type_name(code)))
}

/// ONNX's number for an element type.
pub(crate) fn code_of(dtype: DType) -> i32 {
    CODES.iter().find(|row| row.1 == dtype).map_or(0, |row| row.0 as i32)
}

/// What a file declares about the length of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    /// It has this length.
    Fixed(usize),
    /// It has any length, and this name.
    Named(String),
    /// It has any length.
    Unknown,
}

/// The declared type of an input or output.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ValueType {
    /// A tensor.
    Tensor {
        /// The type of its elements.
        dtype: DType,
        /// Its axes, unless even their number is left open.
        shape: Option<Vec<Axis>>,
    },
    /// A list of any length.
    Sequence(Box<ValueType>),
    /// A value that may be absent.
    Optional(Box<ValueType>),
    /// A dictionary of single values.
    Map {
        /// `i64` or `string`.
        key: DType,
        /// The type of its values.
        value: DType,
    },
    /// Something that Frit does not have, in the plural: `sparse tensors`.
    Unsupported(String),
}

impl ValueType {
    pub(crate) fn from_proto(declared: Option<&TypeProto>) -> Self {
        let inner = |element: &proto::ElementType| Box::new(Self::from_proto(element.elem_type.as_ref()));
        let axis = |dim: &proto::Dimension| match dim.dim_value.map(usize::try_from) {
            Some(Ok(length)) => Axis::Fixed(length),
            // Exporters also write -1 and "?" for a length that they do not know.
            _ if matches!(&dim.dim_param[..], b"" | b"?" | b"-1" | b"None") => Axis::Unknown,
            _ => Axis::Named(proto::text(&dim.dim_param)),
        };
        match declared {
            Some(TypeProto { tensor: Some(tensor), .. }) => match dtype_from_code(tensor.elem_type.into()) {
                Ok(dtype) => {
                    Self::Tensor { dtype, shape: tensor.shape.as_ref().map(|s| s.dim.iter().map(axis).collect()) }
                }
                Err(_) => Self::Unsupported(unsupported_type_name(tensor.elem_type.into())),
            },
            Some(TypeProto { sequence: Some(element), .. }) => Self::Sequence(inner(element)),
            Some(TypeProto { optional: Some(element), .. }) => Self::Optional(inner(element)),
            Some(TypeProto { map: Some(map), .. }) => {
                match (dtype_from_code(map.key_type.into()), Self::from_proto(map.value_type.as_ref())) {
                    (Ok(key @ (DType::I64 | DType::String)), Self::Tensor { dtype, .. }) => {
                        Self::Map { key, value: dtype }
                    }
                    _ => Self::Unsupported("maps other than from i64 or strings to single values".into()),
                }
            }
            Some(TypeProto { sparse_tensor: Some(_), .. }) => Self::Unsupported("sparse tensors".into()),
            _ => Self::Unsupported("values with no declared type".into()),
        }
    }

    /// The declared axes of a tensor, or of an optional one.
    pub(crate) fn axes(&self) -> &[Axis] {
        match self {
            Self::Tensor { shape: Some(shape), .. } => shape,
            Self::Optional(inner) => inner.axes(),
            _ => &[],
        }
    }

    /// The type of the keys of a map, or of a sequence of maps.
    pub fn key_dtype(&self) -> Option<DType> {
        match self {
            Self::Map { key, .. } => Some(*key),
            Self::Sequence(inner) | Self::Optional(inner) => inner.key_dtype(),
            _ => None,
        }
    }

    /// The element type of the tensors or values in it, or an error that names what Frit does not have.
    pub fn dtype(&self) -> Result<DType> {
        match self {
            Self::Tensor { dtype, .. } | Self::Map { value: dtype, .. } => Ok(*dtype),
            Self::Sequence(inner) if matches!(**inner, Self::Sequence(_) | Self::Optional(_)) => {
                Err(error!(Unsupported, "sequences of anything but tensors or maps are not supported"))
            }
            Self::Sequence(inner) | Self::Optional(inner) => inner.dtype(),
            Self::Unsupported(what) => Err(error!(Unsupported, "{what} are not supported")),
        }
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(length) => write!(f, "{length}"),
            Self::Named(name) => write!(f, "{}", name.escape_debug()),
            Self::Unknown => f.write_str("?"),
        }
    }
}

impl fmt::Display for ValueType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor { dtype, shape: Some(shape) } => write!(f, "{dtype}{}", frit_ir::List(shape)),
            Self::Tensor { dtype, shape: None } => write!(f, "{dtype}[...]"),
            Self::Sequence(inner) => write!(f, "sequence of {inner}"),
            Self::Optional(inner) => write!(f, "optional {inner}"),
            Self::Map { key, value } => write!(f, "map from {key} to {value}"),
            Self::Unsupported(what) => f.write_str(what),
        }
    }
}

/// An input or output of a model, as its file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its type. Only an input's is binding: an output has whatever shape is computed.
    pub declared: ValueType,
}

/// What a model takes or gives at run time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OnnxValue {
    /// A tensor.
    Tensor(Tensor),
    /// Tensors of one element type and any shapes.
    Sequence(Vec<Tensor>),
    /// A vector of keys, and a vector of their values. A matrix of values stands for a sequence of maps, one in each row.
    Map([Tensor; 2]),
    /// A tensor, a sequence or nothing.
    Optional(Option<Box<OnnxValue>>),
}

impl OnnxValue {
    /// The tensors in it, in order.
    pub fn tensors(&self) -> &[Tensor] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
            Self::Map(parts) => parts,
            Self::Optional(inner) => inner.as_ref().map_or(&[], |inner| inner.tensors()),
        }
    }
}

impl From<Tensor> for OnnxValue {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}
