//! Branches and loops.

use frit_ir::{DType, Dim, Result, Value, bail, ensure};

use super::Operator;
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use crate::onnx::item::Item;
use crate::onnx::subgraph::branch::Branch;
use crate::onnx::subgraph::{Repetition, Step};
use crate::onnx::syntax::Body;
use crate::onnx::{Port, ValueType};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::items("If", branch),
    Operator::items("Loop", repeat),
    Operator::items("Scan", scan).note("Opset 8 without `sequence_lens`"),
];

/// Goes on as if the `bool` `flag` were `expected`, under a check.
pub(super) fn assume(cx: &mut Context, flag: Value, expected: bool, otherwise: &str) -> Result<()> {
    let number = cx.graph.cast(flag, DType::I64)?;
    let number = cx.dim(number)?;
    cx.graph.require_equal(&number, &i64::from(expected).into(), otherwise).map(drop)
}

fn branch<'m>(cx: &mut Context<'m>) -> Result<Vec<Item>> {
    let test = cx.condition(&cx.item(0)?)?;
    // These are indexed by the condition.
    let bodies: [&Body; 2] = [cx.required("else_branch")?, cx.required("then_branch")?];
    let side = &|cx: &mut Context<'m>, taken: bool, _: &[Item]| cx.inline(bodies[usize::from(taken)], Vec::new());
    Branch { test, names: bodies.map(Body::captured_names).concat(), operands: Vec::new(), side }.add_to(cx)
}

/// Splits a body's outputs into `carried` items and rows.
fn step(cx: &mut Context, proceed: Option<Value>, mut outputs: Vec<Item>, carried: usize) -> Result<Step> {
    ensure!(outputs.len() >= carried, Invalid, "the body gives {} of its {carried} carried values", outputs.len());
    let stacked = outputs.split_off(carried);
    // The node's own outputs have the parts before these.
    let rows =
        stacked.iter().zip(cx.output_count()..).map(|(row, part)| cx.one_rank(part, row)).collect::<Result<_>>()?;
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
    let proceed = cx.optional(1)?.map(|flag| cx.condition(&Item::Tensor(flag))).transpose()?;
    let carried = (2..cx.input_count()).map(|index| cx.item(index)).collect::<Result<_>>()?;
    let iterate = &|cx: &mut Context<'m>, iteration, carried: Vec<Item>, _: &[Item]| {
        let (running, count) = (cx.graph.scalar(true)?, carried.len());
        let counters =
            [as_declared(cx, iteration, body.inputs.first())?, as_declared(cx, running, body.inputs.get(1))?];
        let mut outputs = cx.inline(body, counters.into_iter().chain(carried).collect())?.into_iter();
        let Some(proceed) = outputs.next() else { bail!(Invalid, "the body gives no condition") };
        let proceed = cx.condition(&proceed)?;
        step(cx, Some(proceed), outputs.collect(), count)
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
            let outputs = cx.inline(body, states.into_iter().chain(rows.into_iter().map(Item::Tensor)).collect())?;
            step(cx, None, outputs, count)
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
    for_each_row(cx, body, &[], &inputs, &|cx, _, rows| {
        scan_one(cx, rows).and_then(|outputs| step(cx, None, outputs, 0))
    })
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
