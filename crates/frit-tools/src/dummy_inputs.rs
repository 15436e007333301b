//! Dummy inputs, for those that a benchmark or a report was not given.

use frit_ir::{Context, DType, Limits, List, Result, Scalar, Tensor, bail, ensure};

use crate::feed::Feed;
use crate::runner::Runner;
use crate::{Axis, Port, Value, ValueType};

/// The length of an axis that nothing more is known about.
const USUAL_LENGTH: usize = 128;

/// Gives every input of `model` that `feed` lacks a value, and notes its shape. `chosen` sets the lengths of named axes.
///
/// An axis with no name goes by `INPUT.AXIS`, such as `image.2`.
pub fn complete(feed: &mut Feed, model: &Runner, chosen: &[(String, usize)]) -> Result<()> {
    let mut lengths = Lengths { nodes: node_count(feed, model), ..Lengths::default() };
    let mut names = Vec::new();
    for port in model.inputs() {
        let given = feed.get(&port.name).and_then(|value| value.tensors().first()).map_or(&[][..], Tensor::shape);
        for (position, axis) in axes(&port.declared).into_iter().flatten().enumerate() {
            let Some(name) = axis_name(port, position, axis) else { continue };
            if let Some(&length) = given.get(position) {
                lengths.known.push((name.clone(), length));
            }
            if !names.contains(&name) {
                names.push(name);
            }
        }
    }
    for (name, length) in chosen.iter().rev() {
        let quoted: Vec<_> = names.iter().map(|name| format!("{name:?}")).collect();
        ensure!(names.contains(name), Input, "the model has no size called {name:?}: it has {}", List(&quoted));
        let clash = lengths.known.iter().find(|known| known.0 == *name && known.1 != *length);
        if let Some((_, other)) = clash {
            bail!(Input, "the size {name:?} can't be {length}: it is already {other}");
        }
        lengths.known.push((name.clone(), *length));
    }

    let mut made = Vec::new();
    for port in model.inputs() {
        if feed.get(&port.name).is_none() {
            let value = lengths.value(port, &port.declared, &model.limits());
            let value = value.context(|| format!("cannot make up input {:?}", port.name))?;
            made.push(format!("{:?}: {}", port.name, crate::outputs::type_of(&value)));
            feed.values.push((port.name.clone(), value));
        }
    }
    if !made.is_empty() {
        const SHOWN: usize = 6;
        let more = if made.len() > SHOWN { format!(" and {} more", made.len() - SHOWN) } else { String::new() };
        made.truncate(SHOWN);
        feed.notes.push(format!("made up {}{more}", made.join(", ")));
    }
    if !lengths.used.is_empty() {
        feed.notes.push(format!("sizes: {} (set one with --dim NAME=N)", lengths.used.join(", ")));
    }
    Ok(())
}

pub(crate) fn axes(declared: &ValueType) -> Option<&[Axis]> {
    match declared {
        ValueType::Tensor { shape, .. } => shape.as_deref(),
        ValueType::Sequence(inner) | ValueType::Optional(inner) => axes(inner),
        ValueType::Map { .. } | ValueType::Unsupported(_) => None,
    }
}

pub(crate) fn axis_name(port: &Port, position: usize, axis: &Axis) -> Option<String> {
    match axis {
        Axis::Fixed(_) => None,
        Axis::Named(name) => Some(name.clone()),
        Axis::Unknown => Some(format!("{}.{position}", port.name)),
    }
}

/// If the model takes an edge list, enough nodes for any that was given.
fn node_count(feed: &Feed, model: &Runner) -> Option<usize> {
    let is_edge_list = |port: &&Port| {
        matches!(axes(&port.declared), Some([Axis::Fixed(2), Axis::Named(_) | Axis::Unknown]))
            && port.declared.dtype().is_ok_and(DType::is_integer)
    };
    let reach = |port: &Port| {
        let ends = feed.get(&port.name).into_iter().flat_map(Value::tensors).flat_map(Tensor::scalars);
        ends.filter_map(|end| usize::try_from(end.to_i128() + 1).ok()).fold(USUAL_LENGTH, usize::max)
    };
    model.inputs().iter().filter(is_edge_list).map(reach).max()
}

/// A length that suits most models where this axis of this input has this name.
fn usual_length(input: &str, name: &str, position: usize, nodes: Option<usize>) -> usize {
    let name = name.to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match position {
        _ if says(&["batch"]) => 1,
        _ if says(&["channel"]) => 3,
        _ if says(&["height", "width"]) => 224,
        // With an empty cache, a mask over the past and the new tokens is as long as the new tokens.
        _ if says(&["past_seq"]) && !says(&["+"]) => 0,
        1.. if input.starts_with("past_key") => 0,
        0 if !says(&["seq", "len", "edge"]) => nodes.unwrap_or(if says(&["node"]) { USUAL_LENGTH } else { 1 }),
        _ => USUAL_LENGTH,
    }
}

#[derive(Default)]
struct Lengths {
    known: Vec<(String, usize)>,
    /// `NAME=N` for each that a made-up input has.
    used: Vec<String>,
    /// See [`node_count`].
    nodes: Option<usize>,
}

impl Lengths {
    fn value(&mut self, port: &Port, declared: &ValueType, limits: &Limits) -> Result<Value> {
        let dtype = declared.dtype()?;
        if matches!(declared, ValueType::Optional(_)) {
            return Ok(Value::Optional(None));
        }
        if let &ValueType::Map { key, .. } = declared {
            return Ok(Value::Map([filled(key, &[1], limits)?, filled(dtype, &[1], limits)?]));
        }
        let Some(axes) = axes(declared) else {
            bail!(Input, "the model does not declare its rank, so it must be given")
        };
        let shape: Vec<_> = axes.iter().enumerate().map(|(position, axis)| self.length(port, position, axis)).collect();
        let tensor = filled(dtype, &shape, limits)?;
        Ok(if matches!(declared, ValueType::Sequence(_)) { Value::Sequence(vec![tensor]) } else { tensor.into() })
    }

    fn length(&mut self, port: &Port, position: usize, axis: &Axis) -> usize {
        let name = match axis {
            &Axis::Fixed(length) => return length,
            _ => axis_name(port, position, axis).unwrap_or_default(),
        };
        let known = self.known.iter().find(|known| known.0 == name).map(|known| known.1);
        let length = known.unwrap_or_else(|| usual_length(&port.name, &name, position, self.nodes));
        let entry = format!("{}={length}", name.escape_debug());
        if !self.used.contains(&entry) {
            self.used.push(entry);
            self.known.push((name, length));
        }
        length
    }
}

/// Strings are empty.
fn filled(dtype: DType, shape: &[usize], limits: &Limits) -> Result<Tensor> {
    match dtype {
        DType::String => Tensor::zeros(dtype, shape, limits),
        _ => Tensor::from_fn(dtype, shape, limits, |at| Ok(element(dtype, at))),
    }
}

/// Floats are spread evenly over (0, 1). Integers are 1, which is a valid token, mask, length and index.
fn element(dtype: DType, position: usize) -> Scalar {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    if dtype.is_float() { ((position + 1) as f64 * GOLDEN_RATIO).fract().into() } else { 1.into() }
}
