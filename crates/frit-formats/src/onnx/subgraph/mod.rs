//! Builds the graphs inside branches and loops.

pub(super) mod branch;
pub(super) mod ranks;

use frit_ir::{DType, Dim, ErrorKind, Op, Result, Symbol, TensorType, Value, bail, ensure};
use rustc_hash::FxHashMap;

use super::context::{Binding, Context, Scope};
use super::form::Form;
use super::item::Item;
use super::shape_inference::Sources;
use super::syntax::Body;

/// The most iterations that a loop is written out for.
pub(super) const MAX_UNROLLED: usize = 4096;

/// A graph that is being built inside another.
pub(super) struct Inner<'m> {
    pub cx: Context<'m>,
    /// The outer values that its last inputs stand for.
    pub captured: Vec<Value>,
    copies: FxHashMap<Value, Value>,
    /// Symbols with this number or a later one are unknown outside.
    first_symbol: u32,
}

fn number(symbol: &Symbol) -> Option<u32> {
    if let Symbol::Count(id) | Symbol::Integer(id) = symbol { Some(*id) } else { None }
}

impl<'m> Inner<'m> {
    pub fn new(outer: &mut Context<'m>) -> Self {
        outer.catch_up();
        let mut graph = outer.graph.child();
        graph.set_origin(outer.call.label.clone());
        let first_symbol = number(&graph.fresh_count()).unwrap_or_default();
        let (known, scope, call) = (outer.known.child(), Scope::beside(&outer.scope), outer.call.without_inputs());
        let cx = Context { graph, known, job: outer.job, scope, call };
        Self { cx, captured: Vec::new(), copies: FxHashMap::default(), first_symbol }
    }

    fn input(&mut self, ty: TensorType, sources: Sources) -> Result<Value> {
        let value = self.cx.graph.input(self.cx.graph.inputs().len().to_string(), ty)?;
        self.cx.catch_up();
        self.cx.known.set_sources(value, sources);
        Ok(value)
    }

    /// An outer item, as it is seen inside. Constants and sizes are made again, so that they stay known.
    pub fn capture(&mut self, outer: &mut Context, item: &Item) -> Result<Item> {
        item.map_values(&mut |value| {
            if let Some(&copy) = self.copies.get(&value) {
                return Ok(copy);
            }
            let ty = outer.graph.ty(value).clone();
            let copy = if let Some(tensor) = outer.constant(value) {
                self.cx.graph.constant(tensor)?
            } else if let Some(dims) = outer.known_dims(value) {
                self.cx.tensor_of(&dims, ty.dtype, &ty.shape)?
            } else {
                self.captured.push(value);
                self.input(ty, outer.known.sources(value))?
            };
            self.copies.insert(value, copy);
            Ok(copy)
        })
    }

    /// Captures what these names stand for outside.
    pub fn capture_names(&mut self, outer: &mut Context<'m>, names: &[&'m str]) -> Result<()> {
        for (name, binding) in outer.visible(names) {
            let binding = match binding {
                Binding::Item(item) => Binding::Item(self.capture(outer, &item)?),
                weight => weight,
            };
            self.cx.scope.names.insert(name, binding);
        }
        Ok(())
    }

    /// The form that an inner item has outside.
    pub fn form(&self, item: &Item) -> Form {
        let is_inner = |symbol: &Symbol| number(symbol).is_some_and(|id| id >= self.first_symbol);
        Form::of(&self.cx.graph, item, &|dim| !dim.any_symbol(is_inner))
    }

    pub fn output(&mut self, form: &Form, item: &Item) -> Result<()> {
        for value in form.flatten(&mut self.cx, item)? {
            self.cx.graph.output(self.cx.graph.outputs().len().to_string(), value);
        }
        Ok(())
    }
}

/// The results of one iteration.
pub(super) struct Step {
    /// A `bool` of rank zero, or nothing to go on in any case.
    pub proceed: Option<Value>,
    pub carried: Vec<Item>,
    pub rows: Vec<Value>,
}

/// Adds one iteration, given its number, the carried items and the unchanging ones.
pub(super) type Iterate<'a, 'm> = &'a dyn Fn(&mut Context<'m>, Value, Vec<Item>, &[Item]) -> Result<Step>;

/// What Loop, Scan and SequenceMap have in common.
pub(super) struct Repetition<'a, 'm> {
    /// The graph that each iteration inlines.
    pub body: &'m Body,
    /// The most iterations, as an `i64` of rank zero.
    pub trips: Value,
    /// Whether to start at all.
    pub proceed: Option<Value>,
    pub carried: Vec<Item>,
    pub unchanging: Vec<Item>,
    pub iterate: Iterate<'a, 'm>,
}

impl<'m> Repetition<'_, 'm> {
    /// Adds the loop, and gives the last carried items, then the stacked rows.
    pub fn add_to(&self, cx: &mut Context<'m>) -> Result<Vec<Item>> {
        match self.rolled(cx) {
            // Where the body's structure differs between iterations, each needs its own nodes.
            Err(error) if error.kind() == ErrorKind::Unsupported => self.unrolled(cx).map_err(|_| error),
            result => result,
        }
    }

    /// Imports the body for carried items of these forms.
    fn attempt(&self, cx: &mut Context<'m>, forms: &[Form]) -> Result<(Inner<'m>, Step)> {
        let mut inner = Inner::new(cx);
        inner.cx.scope.in_loop = true;
        let iteration = inner.input(TensorType::scalar(DType::I64), Sources::RUN)?;
        let types = inner.cx.declare(forms.iter().flat_map(Form::outlines).collect()).types;
        let mut inputs =
            types.into_iter().map(|ty| inner.input(ty, Sources::RUN)).collect::<Result<Vec<_>>>()?.into_iter();
        let carried = forms.iter().map(|form| form.unflatten(&mut inner.cx, &mut inputs)).collect::<Result<_>>()?;
        let unchanging: Vec<_> = self.unchanging.iter().map(|item| inner.capture(cx, item)).collect::<Result<_>>()?;
        inner.capture_names(cx, &self.body.captured_names())?;
        let step = (self.iterate)(&mut inner.cx, iteration, carried, &unchanging)?;
        Ok((inner, step))
    }

    fn rolled(&self, cx: &mut Context<'m>) -> Result<Vec<Item>> {
        // Start from the first iteration's shapes, and give up each length that the body changes.
        let mut forms: Vec<_> = self.carried.iter().map(|item| Form::of(&cx.graph, item, &|_| true)).collect();
        let (mut inner, step) = loop {
            let (inner, step) = self.attempt(cx, &forms)?;
            let joined = forms.iter().zip(&step.carried).map(|(form, item)| form.join(&inner.form(item)));
            let joined = joined.collect::<Result<Vec<_>>>()?;
            if joined == forms {
                break (inner, step);
            }
            forms = joined;
        };

        let always = |cx: &mut Context, flag: Option<Value>| {
            flag.is_none_or(|flag| cx.constant(flag).is_some_and(|flag| flag.get(0).bits() != 0))
        };
        let runs_to_the_end = always(cx, self.proceed) && always(&mut inner.cx, step.proceed);
        let count = cx.known_dims(self.trips).filter(|_| runs_to_the_end).map(|trips| trips[0].maximum(0));
        let count = count.filter(|count| count.as_const().is_none_or(|count| count <= i32::MAX.into()));

        let proceed = Item::Tensor(step.proceed.map_or_else(|| inner.cx.graph.scalar(true), Ok)?);
        inner.output(&inner.form(&proceed), &proceed)?;
        let mut inputs = vec![self.trips, self.proceed.map_or_else(|| cx.graph.scalar(true), Ok)?];
        for ((form, first), next) in forms.iter().zip(&self.carried).zip(&step.carried) {
            inputs.extend(form.flatten(cx, first)?);
            inner.output(form, next)?;
        }
        let mut outlines: Vec<_> = forms.iter().flat_map(Form::outlines).collect();
        let carried = outlines.len();
        let counted = count.is_none().then(|| cx.graph.fresh_count());
        let count = count.or_else(|| counted.clone().map(Dim::from));
        for row in step.rows.iter().copied().map(Item::Tensor) {
            let form = inner.form(&row);
            inner.output(&form, &row)?;
            let stacks =
                form.outlines().into_iter().map(|(dtype, shape)| (dtype, [vec![count.clone()], shape].concat()));
            outlines.extend(stacks);
        }
        let mut results = cx.declare(outlines);
        results.defines.extend(counted.filter(|_| !step.rows.is_empty()));
        inputs.extend(inner.captured);
        let mut outputs = cx.graph.add(Op::Loop { body: inner.cx.graph.into(), carried, results }, &inputs)?.outputs();
        let last: Vec<_> = forms.iter().map(|form| form.unflatten(cx, &mut outputs)).collect::<Result<_>>()?;
        Ok(last.into_iter().chain(outputs.map(Item::Tensor)).collect())
    }

    /// As [`Repetition::add_to`], with the nodes of each iteration written out.
    pub fn unrolled(&self, cx: &mut Context<'m>) -> Result<Vec<Item>> {
        let trips = cx.require_ints(self.trips, "the trip count")?[0];
        let (mut proceed, mut carried, mut stacks) = (self.proceed, self.carried.clone(), Vec::new());
        let site = cx.call.site;
        for iteration in 0..trips {
            cx.call.site = site.inside(iteration);
            if let Some(flag) = proceed
                && cx.require_constant(flag, "the condition")?.get(0).bits() == 0
            {
                break;
            }
            ensure!(iteration < MAX_UNROLLED as i64, Unsupported, "there are too many iterations to write out");
            let iteration = cx.graph.scalar(iteration)?;
            let step = (self.iterate)(cx, iteration, carried, &self.unchanging)?;
            stacks.resize(step.rows.len(), Vec::new());
            for (stack, row) in stacks.iter_mut().zip(step.rows) {
                stack.push(cx.graph.unsqueeze(row, 0)?);
            }
            (proceed, carried) = (step.proceed, step.carried);
        }
        if carried.len() + stacks.len() < cx.output_count() {
            bail!(Unsupported, "the rows of a loop that never runs have no shape");
        }
        let stacked = stacks.iter().map(|rows| cx.graph.concat(rows, 0).map(Item::Tensor));
        carried.into_iter().map(Ok).chain(stacked).collect()
    }
}
