//! Imports a model's main graph, and maps its inputs and outputs to tensors.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use frit_ir::{
    Context as _, DType, Dim, ErrorKind, Graph, Limits, List, Result, StringPool, Tensor, TensorType, Value, bail,
    ensure, error,
};
use rustc_hash::FxHashSet;

use super::context::{Binding, Context, Job, MAX_EXPANSION};
use super::form::Form;
use super::item::Item;
use super::shape_inference::Sources;
use super::specialization::guards::{Guards, OpenAxis};
use super::specialization::guesses::{Guesses, backtracking};
use super::syntax::Body;
use super::{Axis, AxisGuards, CustomOperators, Guard, Needs, OnnxModel, OnnxValue, Port, Specialization, ValueType};

/// What an import comes to.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each import")]
pub enum Import {
    /// The graph.
    Ready(Imported),
    /// The graph's structure depends on the inputs. Import again once a [search](OnnxModel::search) has met these needs.
    Needs(Needs),
}

/// A model as a graph of tensors.
#[derive(Clone, Debug)]
pub struct Imported {
    /// The computation.
    pub graph: Graph,
    /// The model's inputs that the graph takes, and the number of tensors in each.
    inputs: Vec<(String, usize)>,
    outputs: Vec<Form>,
    is_plain: bool,
    pub(super) guards: Guards,
    /// The text of its constants.
    strings: Arc<StringPool>,
}

impl Imported {
    /// Whether the graph's inputs and outputs are the model's own: all tensors of numbers, with the same names, in the same order.
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// Calls `run` with the graph's inputs, for a run that fits the pins that it was imported with.
    ///
    /// Their strings are interned in a pool that lasts for the call, so `run` is where to assemble the outputs.
    pub fn with_inputs<T>(
        &self,
        inputs: &[(&str, &OnnxValue)],
        limits: &Limits,
        run: impl FnOnce(&[Tensor]) -> Result<T>,
    ) -> Result<T> {
        let interned = || -> Result<Vec<_>> {
            self.flatten_inputs(inputs)?.iter().map(|tensor| StringPool::intern(tensor, limits)).collect()
        };
        self.strings.child().enter(|| run(&interned()?)).0
    }

    pub(super) fn flatten_inputs(&self, inputs: &[(&str, &OnnxValue)]) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for (name, count) in &self.inputs {
            let given = inputs.iter().find(|input| input.0 == name).map_or(&[][..], |input| input.1.tensors());
            ensure!(given.len() == *count, Input, "input {name:?} holds {} tensors, not {count}", given.len());
            tensors.extend_from_slice(given);
        }
        Ok(tensors)
    }

    /// The model's outputs, in order, from the graph's.
    pub fn assemble_outputs(&self, tensors: Vec<Tensor>, limits: &Limits) -> Result<Vec<OnnxValue>> {
        let mut tensors = tensors.into_iter();
        self.outputs.iter().map(|form| form.assemble(&mut tensors, limits)).collect()
    }
}

impl OnnxModel {
    /// Builds the model's graph for the inputs that fit `pins`. `limits` bound what is computed on the way.
    pub fn import(&self, pins: &Specialization, custom: &CustomOperators, limits: &Limits) -> Result<Import> {
        self.check_operators(custom)?;
        let is_open = |port: &Port| !matches!(port.declared, ValueType::Tensor { shape: Some(_), .. });
        if self.inputs().iter().any(|port| is_open(port) && !pins.inputs.contains_key(&port.name)) {
            return Ok(Import::Needs(Needs::default()));
        }
        // Finding what a loop's values have in common takes a few passes over its body.
        let budget = Cell::new(MAX_EXPANSION + 4 * node_count(&self.body));
        let (needs, open_axes, guesses) = (RefCell::default(), RefCell::default(), Guesses::default());
        let job = Job { model: self, pins, custom, limits, needs, open_axes, guesses, budget };
        let (outcome, strings) = StringPool::default().enter(|| backtracking(&job, &mut || import(&job)));
        let error = match outcome {
            Ok(imported) => return Ok(Import::Ready(Imported { strings: Arc::new(strings), ..imported })),
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => error,
        };
        let mut needs = job.needs.take();
        // A symbolic size also overflows when its spelling grows too long, which that of a number never does.
        let overflows = error.kind() == ErrorKind::Shape && error.to_string().contains("overflow");
        let asked = overflows || needs != Needs::default();
        needs.values.retain(|name| !pins.inputs.get(name).is_some_and(pins_values));
        // The error may lie in a branch that the real lengths never take.
        for guess in job.guesses.made.borrow().iter() {
            needs.add_lengths(&job.open_axes.borrow(), &guess.guard.left, &|_| true);
        }
        if needs.values.is_empty() && needs.lengths.is_empty() {
            if !asked || self.all_lengths_are_known(pins) {
                return Err(error);
            }
            needs.axes = AxisGuards::All;
        }
        Ok(Import::Needs(needs))
    }

    fn all_lengths_are_known(&self, pins: &Specialization) -> bool {
        fn is_known(declared: &[Axis], pin: Option<&Guard>) -> bool {
            let is_fixed = |axis: usize| matches!(declared.get(axis), Some(Axis::Fixed(_)));
            match pin {
                None => (0..declared.len()).all(is_fixed),
                Some(Guard::Axes(axes)) => axes.iter().enumerate().all(|(axis, pin)| pin.is_some() || is_fixed(axis)),
                Some(Guard::Sequence(pins)) => pins.iter().all(|pin| is_known(&[], Some(pin))),
                Some(Guard::Value(_) | Guard::Absent) => true,
            }
        }
        self.given_inputs(pins).all(|(_, port)| is_known(port.declared.axes(), pins.inputs.get(&port.name)))
    }

    /// The inputs that a run with these pins gives, each with its number among all inputs.
    fn given_inputs(&self, pins: &Specialization) -> impl Iterator<Item = (usize, &Port)> {
        let all = self.inputs().iter().chain(&self.overridable).enumerate();
        all.filter(|(index, port)| *index < self.inputs().len() || pins.inputs.contains_key(&port.name))
    }
}

fn node_count(body: &Body) -> usize {
    body.nodes.iter().map(|node| 1 + node.bodies().map(node_count).sum::<usize>()).sum()
}

fn pins_values(pin: &Guard) -> bool {
    match pin {
        Guard::Axes(_) => false,
        Guard::Value(_) | Guard::Absent => true,
        Guard::Sequence(pins) => pins.iter().all(pins_values),
    }
}

fn import<'m>(job: &'m Job<'m>) -> Result<Imported> {
    let (model, mut cx) = (job.model, Context::new(job));
    job.open_axes.take();
    let mut is_plain = true;
    let mut inputs = Vec::new();
    for (index, port) in model.given_inputs(job.pins) {
        let before = cx.graph.inputs().len();
        let item = input(&mut cx, &port.name, &port.declared, job.pins.inputs.get(&port.name), Sources::input(index))
            .context(|| format!("input {:?}", port.name))?;
        is_plain &= matches!(item, Item::Tensor(_));
        inputs.push((port.name.clone(), cx.graph.inputs().len() - before));
        cx.scope.names.insert(&port.name, Binding::Item(item));
    }
    let items = cx.run(&model.body)?;
    cx.graph.set_origin(None);
    let (mut outputs, mut names) = (Vec::new(), FxHashSet::default());
    for (port, item) in model.outputs().iter().zip(items) {
        let item = match (&port.declared, item) {
            (ValueType::Optional(_), item @ Item::Optional { .. }) => item,
            (ValueType::Optional(_), item) => {
                Item::Optional { present: cx.graph.scalar(true)?, content: Some(item.into()) }
            }
            (ValueType::Tensor { .. } | ValueType::Sequence(_), Item::Optional { content: Some(item), .. }) => *item,
            (_, item) => item,
        };
        let form = Form::of(&cx.graph, &item, &|_| true);
        for value in form.flatten(&mut cx, &item)? {
            // A file may list an output twice, but a graph's outputs have different names.
            let mut name = port.name.clone();
            let mut is_free = matches!(item, Item::Tensor(_));
            while !(is_free && names.insert(name.clone())) {
                (name, is_free, is_plain) = (format!("{name}[{}]", names.len()), true, false);
            }
            cx.graph.output(name, value);
        }
        is_plain &= matches!(item, Item::Tensor(_));
        outputs.push(form);
    }
    let guards = Guards::new(&cx.graph, job.open_axes.take(), job.guesses.made.borrow().clone());
    is_plain &= !cx.graph.has_strings();
    Ok(Imported { graph: cx.graph, inputs, outputs, is_plain, guards, strings: Arc::default() })
}

/// Adds the graph inputs that make up one of the model's.
fn input(cx: &mut Context, name: &str, declared: &ValueType, pin: Option<&Guard>, sources: Sources) -> Result<Item> {
    let dtype = declared.dtype()?;
    Ok(match (declared, pin) {
        (ValueType::Optional(_), Some(Guard::Absent)) => {
            Item::Optional { present: cx.graph.scalar(false)?, content: None }
        }
        (ValueType::Optional(inner), _) => {
            let content = Some(Box::new(input(cx, name, inner, pin, sources)?));
            Item::Optional { present: cx.graph.scalar(true)?, content }
        }
        (_, Some(Guard::Sequence(pins))) if pins.len() == 2 && declared.key_dtype().is_some() => Item::Map {
            keys: tensor_input(
                cx,
                &format!("{name}[0]"),
                declared.key_dtype().unwrap_or(dtype),
                None,
                pins.first(),
                sources,
            )?,
            values: tensor_input(cx, &format!("{name}[1]"), dtype, None, pins.last(), sources)?,
        },
        (ValueType::Sequence(_), Some(Guard::Sequence(pins))) => {
            let tensor = |(index, pin)| tensor_input(cx, &format!("{name}[{index}]"), dtype, None, Some(pin), sources);
            Item::List(dtype, pins.iter().enumerate().map(tensor).collect::<Result<_>>()?)
        }
        (ValueType::Tensor { shape, .. }, _) => {
            Item::Tensor(tensor_input(cx, name, dtype, shape.as_deref(), pin, sources)?)
        }
        _ => bail!(Input, "its pin does not fit {declared}"),
    })
}

fn tensor_input(
    cx: &mut Context,
    name: &str,
    dtype: DType,
    declared: Option<&[Axis]>,
    pin: Option<&Guard>,
    sources: Sources,
) -> Result<Value> {
    let pinned = match pin {
        None => vec![None; declared.map_or(0, <[Axis]>::len)],
        Some(Guard::Axes(axes)) => axes.clone(),
        Some(Guard::Value(tensor)) if tensor.dtype() == dtype => tensor.shape().iter().copied().map(Some).collect(),
        Some(_) => bail!(Input, "its pin does not fit a tensor of {dtype}"),
    };
    let axes = declared.map_or_else(|| vec![Axis::Unknown; pinned.len()], <[Axis]>::to_vec);
    ensure!(axes.len() == pinned.len(), Input, "it has rank {}, but must be {dtype}{}", pinned.len(), List(&axes));
    let length = |(index, (axis, pinned)): (usize, (&Axis, Option<usize>))| match (axis, pinned) {
        (&Axis::Fixed(fixed), Some(length)) if length != fixed => {
            Err(error!(Input, "axis {index} has length {length}, but the shape must be {}", List(&axes)))
        }
        (&Axis::Fixed(length), _) | (_, Some(length)) => Ok(Dim::from(length)),
        (Axis::Named(symbol), None) if !cx.job.pins.separate_axes => Ok(symbol.as_str().into()),
        (_, None) => Ok(format!("{name}.{index}").as_str().into()),
    };
    let shape: Vec<Dim> = axes.iter().zip(pinned).enumerate().map(length).collect::<Result<_>>()?;
    let open = |(axis, length): (usize, &Dim)| {
        Some(OpenAxis {
            symbol: length.as_symbol()?.clone(),
            input: cx.graph.inputs().len(),
            place: (name.into(), axis),
        })
    };
    cx.job.open_axes.borrow_mut().extend(shape.iter().enumerate().filter_map(open));
    let value = cx.graph.input(name, TensorType { dtype, shape })?;
    cx.catch_up();
    cx.known.set_sources(value, sources);
    if let Some(Guard::Value(tensor)) = pin { cx.graph.constant(tensor.clone()) } else { Ok(value) }
}
