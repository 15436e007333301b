//! Specialization: the facts about a run's inputs that a graph is imported for. A guard tests each before the graph runs.
//!
//! Most models import with no pins, and one graph serves all their runs. The others are imported again for each
//! different set of pins, which is what lets any file load.

pub(super) mod guards;
pub(super) mod guesses;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};

use frit_ir::{Context, DType, List, MAX_RANK, Result, Tensor, bail, ensure, error};

use self::guesses::Site;
use super::{Axis, OnnxModel, OnnxValue, Port, ValueType};

/// The most elements that an input may have for its value to be pinned.
pub(super) const MAX_PINNED_ELEMENTS: usize = super::shape_inference::MAX_FOLDED;

/// What is fixed about one input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// A tensor of this rank, with these lengths where they are given.
    Axes(Vec<Option<usize>>),
    /// This very tensor.
    Value(Tensor),
    /// A sequence with one tensor for each of these, or a map's keys and values.
    Sequence(Vec<Guard>),
    /// An optional that holds nothing.
    Absent,
}

impl Hash for Guard {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Axes(axes) => axes.hash(state),
            // Equal strings need not have equal bytes.
            Self::Value(tensor) if tensor.dtype() == DType::String => tensor.shape().hash(state),
            Self::Value(tensor) => (tensor.shape(), tensor.bytes()).hash(state),
            Self::Sequence(pins) => pins.hash(state),
            Self::Absent => {}
        }
    }
}

/// What is fixed about a model's inputs. Equal pins give equal graphs, so they serve as a cache key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Specialization {
    pub(super) inputs: BTreeMap<String, Guard>,
    pub(super) separate_axes: bool,
    pub(super) is_cautious: bool,
    pub(super) outcomes: BTreeMap<Site, i64>,
}

impl Specialization {
    /// Specialization the input called `name`.
    pub fn set(&mut self, name: impl Into<String>, pin: Guard) {
        self.inputs.insert(name.into(), pin);
    }
}

/// Which of the inputs' symbolic axes to pin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AxisGuards {
    /// None.
    #[default]
    None,
    /// Those of length 1, which may broadcast, and those of length 0.
    Ones,
    /// All.
    All,
}

/// Which facts about the inputs to pin, beyond what the file leaves open: a rank, a sequence's length, or whether an
/// optional is there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Needs {
    /// Single lengths, each by the name of a tensor and the number of an axis.
    pub lengths: BTreeSet<(String, usize)>,
    /// Which other lengths.
    pub axes: AxisGuards,
    /// The inputs whose values matter.
    pub values: BTreeSet<String>,
    /// Whether axes of one name may differ in length.
    pub separate_axes: bool,
    /// Whether to assume nothing about sizes that depend on data, such as that they are not a 1 that broadcasts.
    pub is_cautious: bool,
    /// Whether the values of all small inputs of integers or truth values matter.
    pub small_values: bool,
    /// What runs have shown in place of the importer's guesses.
    pub(super) outcomes: BTreeMap<Site, i64>,
}

impl Needs {
    /// Adds `other`'s needs, and says whether any is new.
    pub(super) fn merge(&mut self, other: &Self) -> bool {
        let before = self.clone();
        self.lengths.extend(other.lengths.iter().cloned());
        self.axes = self.axes.max(other.axes);
        self.values.extend(other.values.iter().cloned());
        self.separate_axes |= other.separate_axes;
        self.is_cautious |= other.is_cautious;
        self.small_values |= other.small_values;
        self.outcomes.extend(&other.outcomes);
        *self != before
    }

    /// Gives up the next kind of assumption as a whole, for a failure that no guard explains. False if none is left.
    pub(super) fn escalate(&mut self) -> bool {
        match self.axes {
            AxisGuards::None => self.axes = AxisGuards::Ones,
            AxisGuards::Ones => self.axes = AxisGuards::All,
            AxisGuards::All if !self.is_cautious => self.is_cautious = true,
            AxisGuards::All if !self.small_values => self.small_values = true,
            AxisGuards::All => return false,
        }
        true
    }
}

impl OnnxModel {
    /// The pins that meet `needs` for a run on `inputs`, whose names, types and declared lengths are checked.
    pub(super) fn pins(&self, needs: &Needs, inputs: &[(&str, &OnnxValue)]) -> Result<Specialization> {
        let Needs { separate_axes, is_cautious, .. } = *needs;
        let mut pins =
            Specialization { inputs: BTreeMap::new(), separate_axes, is_cautious, outcomes: needs.outcomes.clone() };
        let names = || self.inputs().iter().map(|port| format!("{:?}", port.name)).collect::<Vec<_>>().join(", ");
        for &(name, value) in inputs {
            let find = |ports: &[Port]| ports.iter().position(|port| port.name == name);
            let (port, overrides) = match (find(self.inputs()), find(&self.overridable)) {
                (Some(index), _) => (&self.inputs()[index], false),
                (None, Some(index)) => (&self.overridable[index], true),
                (None, None) => bail!(Input, "the model has no input {name:?}; its inputs are {}", names()),
            };
            let is_small = |tensor: &Tensor| {
                (tensor.dtype().is_integer() || tensor.dtype() == DType::Bool) && tensor.count() <= MAX_RANK
            };
            let by_value = needs.values.contains(name) || needs.small_values && value.tensors().iter().all(is_small);
            let pin = pin(name, &port.declared, value, needs, by_value).context(|| format!("input {name:?}"))?;
            let says_nothing = matches!(
                (&port.declared, &pin),
                (ValueType::Tensor { shape: Some(_), .. }, Guard::Axes(axes)) if axes.iter().all(Option::is_none)
            );
            if overrides || !says_nothing {
                pins.set(name, pin);
            }
        }
        for port in self.inputs().iter().filter(|port| inputs.iter().all(|(name, _)| *name != port.name)) {
            ensure!(matches!(port.declared, ValueType::Optional(_)), Input, "input {:?} is missing", port.name);
            pins.set(&port.name, Guard::Absent);
        }
        Ok(pins)
    }
}

fn pin(name: &str, declared: &ValueType, value: &OnnxValue, needs: &Needs, by_value: bool) -> Result<Guard> {
    let dtype = declared.dtype()?;
    let pin_tensor = |name: &str, tensor: &Tensor, dtype: DType, shape: Option<&Vec<Axis>>| {
        let wrong = || format!("it is {}{}, but must be {declared}", tensor.dtype(), List(tensor.shape()));
        ensure!(tensor.dtype() == dtype, Input, "{}", wrong());
        let shape = shape.cloned().unwrap_or_else(|| vec![Axis::Unknown; tensor.rank()]);
        let fits = |(axis, length): (&Axis, &usize)| !matches!(axis, Axis::Fixed(fixed) if fixed != length);
        ensure!(shape.len() == tensor.rank() && shape.iter().zip(tensor.shape()).all(fits), Input, "{}", wrong());
        if by_value {
            ensure!(
                tensor.count() <= MAX_PINNED_ELEMENTS,
                Unsupported,
                "the model's structure depends on its values, and it has more than {MAX_PINNED_ELEMENTS}"
            );
            return Ok(Guard::Value(match dtype {
                DType::String => tensor.clone(),
                _ => Tensor::from_bytes(dtype, tensor.shape(), tensor.bytes())?,
            }));
        }
        let pinned = |(axis, &length): (usize, &usize)| {
            let is_wanted = match needs.axes {
                AxisGuards::All => true,
                AxisGuards::Ones if length <= 1 => true,
                _ => needs.lengths.iter().any(|place| place.0 == name && place.1 == axis),
            };
            (is_wanted && !matches!(shape[axis], Axis::Fixed(_))).then_some(length)
        };
        Ok(Guard::Axes(tensor.shape().iter().enumerate().map(pinned).collect()))
    };
    match (declared, value) {
        (ValueType::Optional(_), OnnxValue::Optional(None)) => Ok(Guard::Absent),
        (_, OnnxValue::Optional(Some(inner))) => pin(name, declared, inner, needs, by_value),
        (ValueType::Optional(inner), _) => pin(name, inner, value, needs, by_value),
        (ValueType::Tensor { shape, .. }, OnnxValue::Tensor(tensor)) => pin_tensor(name, tensor, dtype, shape.as_ref()),
        (_, OnnxValue::Map([keys, values])) => {
            let (key, value) = (keys.dtype(), values.dtype());
            let rank = 1 + usize::from(matches!(declared, ValueType::Sequence(_)));
            let fits = declared.key_dtype() == Some(key) && value == dtype;
            ensure!(fits, Input, "it is a map from {key} to {value}, but must be {declared}");
            let fits = values.rank() == rank && keys.shape() == &values.shape()[rank - 1..];
            ensure!(fits, Input, "its keys have shape {}, but its values {}", List(keys.shape()), List(values.shape()));
            let keys = pin_tensor(&format!("{name}[0]"), keys, key, None)?;
            Ok(Guard::Sequence(vec![keys, pin_tensor(&format!("{name}[1]"), values, value, None)?]))
        }
        // The shape declared for a sequence's tensors is often that of only one of them.
        (ValueType::Sequence(_), OnnxValue::Sequence(tensors)) if declared.key_dtype().is_none() => {
            let element = |(index, tensor)| pin_tensor(&format!("{name}[{index}]"), tensor, dtype, None);
            tensors.iter().enumerate().map(element).collect::<Result<_>>().map(Guard::Sequence)
        }
        (_, OnnxValue::Tensor(_)) => Err(error!(Input, "it is a tensor, but must be {declared}")),
        (_, OnnxValue::Sequence(_)) => Err(error!(Input, "it is a sequence of tensors, but must be {declared}")),
        (_, OnnxValue::Optional(None)) => Err(error!(Input, "it is absent, but must be {declared}")),
    }
}
