//! What goes into a run, and what comes out.

use std::ops::Index;
use std::sync::Arc;

use frit_formats::onnx::OnnxValue;
use frit_ir::error;

use crate::port::names;
use crate::{Port, Result, Tensor, TensorView};

/// The value of an input or an output. Nearly all are tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Data {
    /// A tensor.
    Tensor(Tensor),
    /// Tensors of one element type and any shapes.
    Sequence(Vec<Tensor>),
    /// A dictionary, as scikit-learn's `DictVectorizer` takes it.
    Map {
        /// A vector of `i64`s or strings.
        keys: Tensor,
        /// A vector with one for each key.
        values: Tensor,
    },
    /// A sequence of dictionaries with the same keys, as a classifier gives for its classes' probabilities.
    Maps {
        /// A vector of `i64`s or strings.
        keys: Tensor,
        /// A matrix with a row for each dictionary, and a column for each key.
        values: Tensor,
    },
    /// An optional that holds nothing, or an output that the session keeps as state.
    Absent,
}

impl From<Tensor> for Data {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

pub(crate) mod sealed {
    use crate::{Tensor, TensorView};

    #[derive(Clone, Copy)]
    pub enum Input<'a> {
        Tensor(TensorView<'a>),
        Sequence(&'a [Tensor]),
        Map([&'a Tensor; 2]),
        Absent,
    }

    pub trait Sealed {
        fn as_input(&self) -> Input<'_>;
    }
}

use sealed::{Input, Sealed};

/// What a session takes as an input: a [`TensorView`], a [`Tensor`], a [`Data`], or a reference to one.
pub trait AsInput: Sealed {}

impl<T: Sealed> AsInput for T {}

impl Sealed for TensorView<'_> {
    fn as_input(&self) -> Input<'_> {
        Input::Tensor(*self)
    }
}

impl Sealed for Tensor {
    fn as_input(&self) -> Input<'_> {
        Input::Tensor(self.view())
    }
}

impl Sealed for Data {
    fn as_input(&self) -> Input<'_> {
        match self {
            Self::Tensor(tensor) => tensor.as_input(),
            Self::Sequence(tensors) => Input::Sequence(tensors),
            Self::Map { keys, values } | Self::Maps { keys, values } => Input::Map([keys, values]),
            Self::Absent => Input::Absent,
        }
    }
}

impl<T: Sealed> Sealed for &T {
    fn as_input(&self) -> Input<'_> {
        (**self).as_input()
    }
}

impl Input<'_> {
    pub(crate) fn to_onnx(self) -> Result<OnnxValue> {
        Ok(match self {
            Self::Tensor(view) => OnnxValue::Tensor(view.to_tensor()?.0),
            Self::Sequence(tensors) => OnnxValue::Sequence(tensors.iter().map(|tensor| tensor.0.clone()).collect()),
            Self::Map(parts) => OnnxValue::Map(parts.map(|tensor| tensor.0.clone())),
            Self::Absent => OnnxValue::Optional(None),
        })
    }
}

/// The public form of a value. An optional that holds something is that thing.
pub fn from_onnx(value: OnnxValue) -> Data {
    match value {
        OnnxValue::Tensor(tensor) => Data::Tensor(Tensor(tensor)),
        OnnxValue::Sequence(tensors) => Data::Sequence(tensors.into_iter().map(Tensor).collect()),
        OnnxValue::Map([keys, values]) if values.rank() == 2 => {
            Data::Maps { keys: Tensor(keys), values: Tensor(values) }
        }
        OnnxValue::Map([keys, values]) => Data::Map { keys: Tensor(keys), values: Tensor(values) },
        OnnxValue::Optional(inner) => inner.map_or(Data::Absent, |inner| from_onnx(*inner)),
    }
}

/// The value of `port`, as a file stores it.
pub fn to_onnx(data: &Data, port: &Port) -> OnnxValue {
    let inner = match data {
        Data::Tensor(tensor) => OnnxValue::Tensor(tensor.0.clone()),
        Data::Sequence(tensors) => OnnxValue::Sequence(tensors.iter().map(|tensor| tensor.0.clone()).collect()),
        Data::Map { keys, values } | Data::Maps { keys, values } => OnnxValue::Map([keys.0.clone(), values.0.clone()]),
        Data::Absent => return OnnxValue::Optional(None),
    };
    if port.is_optional() { OnnxValue::Optional(Some(Box::new(inner))) } else { inner }
}

/// The outputs of a run, in the model's order.
///
/// Passing the same ones to [`Session::run_into`](crate::Session::run_into) again reuses their memory. A tensor that was
/// cloned out of them is never overwritten.
#[derive(Clone, Debug, Default)]
pub struct Outputs {
    pub(crate) ports: Arc<[Port]>,
    pub(crate) values: Vec<Data>,
}

impl Outputs {
    /// The tensor called `name`.
    ///
    /// # Errors
    /// When there is no such output, or it is no tensor.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        match self.iter().find(|(known, _)| *known == name) {
            Some((_, Data::Tensor(tensor))) => Ok(tensor),
            Some((_, Data::Sequence(_))) => Err(error!(Input, "output {name:?} is a sequence")),
            Some((_, Data::Map { .. } | Data::Maps { .. })) => Err(error!(Input, "output {name:?} holds maps")),
            Some((_, Data::Absent)) => Err(error!(Input, "output {name:?} is absent, or kept as state")),
            None => Err(error!(Input, "the model has no output {name:?}; its outputs are {}", names(&self.ports))),
        }
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Data)> {
        self.ports.iter().map(Port::name).zip(&self.values)
    }

    /// The values alone.
    pub fn into_vec(self) -> Vec<Data> {
        self.values
    }
}

/// Panics where [`Outputs::get`] fails.
impl Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|error| panic!("{error}"))
    }
}
