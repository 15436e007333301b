//! Branches and loops.

use frit_ir::{DType, Dim, Error, ErrorKind, Op, Result, Value, bail, ensure};

use super::Operator;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use crate::onnx::form::Form;
use crate::onnx::item::Item;
use crate::onnx::sizes::sample;
use crate::onnx::subgraph::{Inner, Repetition, Step};
use crate::onnx::syntax::Body;
use crate::onnx::{Port, ValueType};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::items("If", branch),
    Operator::items("Loop", repeat).note("A carried value that changes its rank needs a trip count that can be pinned"),
    Operator::items("Scan", scan).note("Opset 8 without `sequence_lens`"),
];

/// The length that is taken for every axis, to guess which branch ordinary inputs take.
const ORDINARY_LENGTH: i64 = 3840;

fn condition(cx: &mut Context, value: Value) -> Result<Value> {
    ensure!(cx.graph.dtype(value) == DType::Bool, Invalid, "a condition must be a bool, not {}", cx.graph.ty(value));
    cx.single(value)
}

/// Goes on as if the `bool` `flag` were `expected`, under a check.
pub(super) fn assume(cx: &mut Context, flag: Value, expected: bool, otherwise: &str) -> Result<()> {
    let number = cx.graph.cast(flag, DType::I64)?;
    let number = cx.dim(number)?;
    cx.graph.require_equal(&number, &i64::from(expected).into(), otherwise).map(drop)
}

fn branch<'m>(cx: &mut Context<'m>) -> Result<Vec<Item>> {
    let test = condition(cx, cx.input(0)?)?;
    // These are indexed by the condition.
    let bodies: [&Body; 2] = [cx.required("else_branch")?, cx.required("then_branch")?];
    if let Some(known) = cx.constant(test) {
        return cx.inline(bodies[usize::from(known.get(0).bits() != 0)], Vec::new());
    }
    let mut import = |body: &'m Body| {
        let mut inner = Inner::new(cx);
        bodies.iter().try_for_each(|body| inner.capture_for(cx, body))?;
        inner.cx.inline(body, Vec::new()).map(|items| (inner, items))
    };
    // A branch is often there because the other can't work for some sizes, and then only taking that one is an error.
    let is_misfit = |error: &Error| matches!(error.kind(), ErrorKind::Shape | ErrorKind::Input | ErrorKind::Invalid);
    let (taken, reason) = match (import(bodies[1]), import(bodies[0])) {
        (Ok(then), Ok(otherwise)) => match joint_forms(&then, &otherwise) {
            Ok(forms) => return add_if(cx, test, &forms, [then, otherwise]),
            Err(error) if error.kind() == ErrorKind::Unsupported => (guess(cx, test), error),
            Err(error) => return Err(error),
        },
        (Ok(_), Err(error)) if is_misfit(&error) => (true, error),
        (Err(error), Ok(_)) if is_misfit(&error) => (false, error),
        (Err(error), _) | (_, Err(error)) if error.kind() != ErrorKind::Unsupported => return Err(error),
        // With its condition pinned, the branch that is taken may do without what the other lacks.
        (Err(error), _) | (_, Err(error)) if cx.known_dims(test).is_none() => {
            cx.need(cx.known.sources(test), "the condition");
            return Err(error);
        }
        (Err(error), _) | (_, Err(error)) => (guess(cx, test), error),
    };
    assume(cx, test, taken, &format!("this run takes a branch that can't be run: {reason}"))?;
    cx.inline(bodies[usize::from(taken)], Vec::new())
}

/// The branch to take where a graph can't have both. That is the one for ordinary sizes, if sizes decide.
fn guess(cx: &mut Context, test: Value) -> bool {
    let known = cx.known_dims(test).map(|mut dims| dims.swap_remove(0));
    let usual = known.as_ref().is_none_or(|test| sample(test, ORDINARY_LENGTH) == Some(1));
    usual != (known.is_none_or(|test| test.depends_on_data()) && cx.guess_is_reversed())
}

type Branch<'m> = (Inner<'m>, Vec<Item>);

fn joint_forms((then, first): &Branch, (otherwise, second): &Branch) -> Result<Vec<Form>> {
    ensure!(first.len() == second.len(), Invalid, "the branches give {} and {} outputs", first.len(), second.len());
    first.iter().zip(second).map(|(a, b)| then.form(a).join(&otherwise.form(b))).collect()
}

fn add_if(cx: &mut Context, test: Value, forms: &[Form], mut branches: [Branch; 2]) -> Result<Vec<Item>> {
    for (inner, items) in &mut branches {
        forms.iter().zip(items).try_for_each(|(form, item)| inner.output(form, item))?;
    }
    let [(then, _), (otherwise, _)] = branches;
    let inputs = [vec![test], then.captured].concat();
    let results = cx.declare(forms.iter().flat_map(Form::outlines).collect());
    let op = Op::If { then: then.cx.graph.into(), otherwise: otherwise.cx.graph.into(), results };
    let mut outputs = cx.graph.add(op, &inputs)?.outputs();
    forms.iter().map(|form| form.unflatten(cx, &mut outputs)).collect()
}

/// Splits a body's outputs into `carried` items and rows.
fn step(proceed: Option<Value>, mut outputs: Vec<Item>, carried: usize) -> Result<Step> {
    ensure!(outputs.len() >= carried, Invalid, "the body gives {} of its {carried} carried values", outputs.len());
    let rows = outputs.split_off(carried).iter().map(Item::tensor).collect::<Result<_>>()?;
    Ok(Step { proceed, carried: outputs, rows })
}

/// A scalar, as a vector of one where `port` is declared so.
fn as_declared(cx: &mut Context, value: Value, port: Option<&Port>) -> Result<Item> {
    let declared = port.map(|port| &port.declared);
    let is_vector = matches!(declared, Some(ValueType::Tensor { shape: Some(shape), .. }) if shape.len() == 1);
    cx.graph.raise_rank(value, is_vector.into()).map(Item::Tensor)
}

fn repeat<'m>(cx: &mut Context<'m>) -> Result<Vec<Item>> {
    let body: &Body = cx.required("body")?;
    let trips = match cx.optional(0)? {
        Some(trips) => cx.single(trips)?,
        None => cx.graph.scalar(i64::MAX)?,
    };
    ensure!(cx.graph.dtype(trips) == DType::I64, Invalid, "the trip count must be an i64");
    let proceed = cx.optional(1)?.map(|flag| condition(cx, flag)).transpose()?;
    let carried = (2..cx.input_count()).map(|index| cx.item(index)).collect::<Result<_>>()?;
    let iterate = &|cx: &mut Context<'m>, iteration, carried: Vec<Item>, _: &[Item]| {
        let (running, count) = (cx.graph.scalar(true)?, carried.len());
        let counters =
            [as_declared(cx, iteration, body.inputs.first())?, as_declared(cx, running, body.inputs.get(1))?];
        let mut outputs = cx.inline(body, counters.into_iter().chain(carried).collect())?.into_iter();
        let Some(proceed) = outputs.next() else { bail!(Invalid, "the body gives no condition") };
        step(Some(condition(cx, proceed.tensor()?)?), outputs.collect(), count)
    };
    Repetition { body, trips, proceed, carried, unchanging: Vec::new(), iterate }.add_to(cx)
}

/// The axis of each scanned tensor, and whether it is walked backwards.
#[derive(Clone, Copy)]
struct Walks<'m> {
    axes: &'m [i64],
    directions: &'m [i64],
}

impl Walks<'_> {
    fn get(self, index: usize, rank: usize) -> Result<(usize, bool)> {
        let axis = resolve_axis(self.axes.get(index).copied().unwrap_or(0), rank)?;
        Ok((axis, self.directions.get(index).is_some_and(|&direction| direction != 0)))
    }
}

fn scan<'m>(cx: &mut Context<'m>) -> Result<Vec<Item>> {
    let (body, is_batched): (&Body, _) = (cx.required("body")?, cx.opset() < 9);
    let list = |name: &str| cx.attribute_or::<&[i64]>(name, &[]);
    let directions = list(if is_batched { "directions" } else { "scan_input_directions" })?;
    let reads = Walks { axes: list("scan_input_axes")?, directions };
    let writes = Walks { axes: list("scan_output_axes")?, directions: list("scan_output_directions")? };
    let inputs: Vec<_> =
        (usize::from(is_batched)..cx.input_count()).map(|index| cx.input(index)).collect::<Result<_>>()?;
    let scanned: usize = cx.required("num_scan_inputs")?;
    ensure!((1..=inputs.len()).contains(&scanned), Invalid, "{scanned} of {} inputs can't be scanned", inputs.len());
    let states = inputs.len() - scanned;

    let scan_one = |cx: &mut Context<'m>, inputs: Vec<Value>| {
        let mut tensors = Vec::new();
        for (index, &x) in inputs[states..].iter().enumerate() {
            let (axis, backwards) = reads.get(index, cx.graph.rank(x))?;
            let x = cx.graph.move_axis(x, axis, 0)?;
            tensors.push(if backwards { cx.graph.reverse(x, 0)? } else { x });
        }
        let mut outputs = for_each_row(cx, body, &inputs[..states], &tensors, &|cx, states, rows| {
            let count = states.len();
            step(None, cx.inline(body, states.into_iter().chain(rows.into_iter().map(Item::Tensor)).collect())?, count)
        })?;
        for (index, output) in outputs[states..].iter_mut().enumerate() {
            let stack = output.tensor()?;
            let (axis, backwards) = writes.get(index, cx.graph.rank(stack))?;
            let stack = if backwards { cx.graph.reverse(stack, 0)? } else { stack };
            *output = Item::Tensor(cx.graph.move_axis(stack, 0, axis)?);
        }
        Ok(outputs)
    };
    if !is_batched {
        return scan_one(cx, inputs);
    }
    ensure!(cx.optional(0)?.is_none(), Unsupported, "sequence_lens is not supported");
    for_each_row(cx, body, &[], &inputs, &|cx, _, rows| step(None, scan_one(cx, rows)?, 0))
}

type Visit<'a, 'm> = &'a dyn Fn(&mut Context<'m>, Vec<Item>, Vec<Value>) -> Result<Step>;

/// A loop over the first axis of `tensors`. `visit` gets the states, and a row of each tensor.
fn for_each_row<'m>(
    cx: &mut Context<'m>,
    body: &'m Body,
    states: &[Value],
    tensors: &[Value],
    visit: Visit<'_, 'm>,
) -> Result<Vec<Item>> {
    let lengths: Vec<Dim> = tensors.iter().map(|&x| cx.graph.ty(x).axis(0).cloned()).collect::<Result<_>>()?;
    for length in &lengths[1..] {
        cx.graph.require_equal(&lengths[0], length, "the scanned inputs differ in length")?;
    }
    let items = |values: &[Value]| values.iter().copied().map(Item::Tensor).collect();
    let iterate = &|cx: &mut Context<'m>, iteration, states, tensors: &[Item]| {
        let rows = tensors.iter().map(|x| cx.graph.gather(x.tensor()?, iteration, 0)).collect::<Result<_>>()?;
        visit(cx, states, rows)
    };
    let trips = cx.graph.size(&lengths[0])?;
    Repetition { body, trips, proceed: None, carried: items(states), unchanging: items(tensors), iterate }.add_to(cx)
}
