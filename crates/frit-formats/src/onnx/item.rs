//! What a name in an ONNX graph stands for. Frit's graph has only tensors, so the other kinds are made of those.

use frit_ir::{DType, Dim, Result, Value, error};

#[derive(Clone, Debug)]
pub(crate) enum Item {
    Tensor(Value),
    /// A tensor whose rank differs between the iterations of a loop, or depends on how often one ran.
    AnyRank(AnyRank),
    /// A sequence whose length is known.
    List(DType, Vec<Value>),
    /// A sequence whose length is found at run time.
    Ragged(Ragged),
    /// A vector of keys, and a vector of their values. A matrix of values stands for a sequence of maps, one in each row.
    Map {
        keys: Value,
        values: Value,
    },
    /// `present` is a `bool` of rank zero. There is no content if it is known to be false.
    Optional {
        present: Value,
        content: Option<Box<Item>>,
    },
}

/// A tensor of one of several ranks. No operator sees one: see [`ranks`](super::subgraph::ranks).
#[derive(Clone, Debug)]
pub(crate) struct AnyRank {
    /// An `i64` of rank zero.
    pub rank: Value,
    /// One for each rank, the highest first. All but the real one hold zeros.
    pub tensors: Vec<Value>,
}

/// Any number of tensors, packed into two.
#[derive(Clone, Debug)]
pub(crate) struct Ragged {
    /// A vector of all their elements, one tensor after another.
    pub data: Value,
    /// An `i64` row for each tensor: its rank, its lengths, then zeros.
    pub shapes: Value,
    pub common: CommonShape,
}

/// What all the tensors of a sequence have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum CommonShape {
    /// There are no tensors.
    Any,
    /// Their rank, and those lengths that are given.
    Axes(Vec<Option<Dim>>),
    /// Nothing.
    Mixed,
}

impl Item {
    pub fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::AnyRank(_) => Err(error!(Unsupported, "its rank depends on data")),
            Self::List(..) | Self::Ragged(_) => Err(error!(Invalid, "it is a sequence, but must be a tensor")),
            Self::Map { .. } => Err(error!(Invalid, "it is a map, but must be a tensor")),
            Self::Optional { .. } => Err(error!(Invalid, "it is an optional, but must be a tensor")),
        }
    }

    /// The same item, with each of the tensors that it is made of replaced.
    pub fn map_values(&self, map: &mut dyn FnMut(Value) -> Result<Value>) -> Result<Self> {
        Ok(match self {
            Self::Tensor(value) => Self::Tensor(map(*value)?),
            Self::AnyRank(AnyRank { rank, tensors }) => Self::AnyRank(AnyRank {
                rank: map(*rank)?,
                tensors: tensors.iter().copied().map(map).collect::<Result<_>>()?,
            }),
            Self::List(dtype, values) => Self::List(*dtype, values.iter().copied().map(map).collect::<Result<_>>()?),
            Self::Ragged(Ragged { data, shapes, common }) => {
                Self::Ragged(Ragged { data: map(*data)?, shapes: map(*shapes)?, common: common.clone() })
            }
            Self::Map { keys, values } => Self::Map { keys: map(*keys)?, values: map(*values)? },
            Self::Optional { present, content } => Self::Optional {
                present: map(*present)?,
                content: content.as_ref().map(|content| content.map_values(map).map(Box::new)).transpose()?,
            },
        })
    }
}

impl CommonShape {
    pub fn of(shape: &[Dim]) -> Self {
        Self::Axes(shape.iter().cloned().map(Some).collect())
    }

    /// What is still common once `other`'s tensors are added.
    pub fn join(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Any, only) | (only, Self::Any) => only.clone(),
            (Self::Axes(a), Self::Axes(b)) if a.len() == b.len() => {
                Self::Axes(a.iter().zip(b).map(|(a, b)| a.clone().filter(|_| a == b)).collect())
            }
            _ => Self::Mixed,
        }
    }
}
