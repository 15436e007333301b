//! Sequences and optionals. Where a sequence's length and the positions in it are known, they cost nothing at run time.

use std::sync::Arc;

use frit_ir::{DType, Dim, Op, Result, Value, bail, ensure, error};
use frit_ops::sequence::{SequenceOp, resolve_position};

use super::Operator;
use super::control::assume;
use super::ragged;
use super::slicing::split_by;
use crate::onnx::context::Context;
use crate::onnx::item::{CommonShape, Item, Ragged};
use crate::onnx::sizes::COMMON_RANKS;
use crate::onnx::subgraph::{Repetition, Step};
use crate::onnx::syntax::Body;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("ConcatFromSequence", concat),
    Operator::items("Optional", optional),
    Operator::items("OptionalGetElement", |cx| Ok(vec![content(cx, 0)?])),
    Operator::one("OptionalHasElement", has_element),
    Operator::one("SequenceAt", element),
    Operator::items("SequenceConstruct", construct),
    Operator::items("SequenceEmpty", |cx| Ok(vec![Item::List(cx.attribute_or("dtype", DType::F32)?, Vec::new())])),
    Operator::items("SequenceErase", erase),
    Operator::items("SequenceInsert", insert),
    Operator::one("SequenceLength", sequence_length),
    Operator::items("SequenceMap", map),
    Operator::items("SplitToSequence", split),
];

/// A longer sequence is packed, since each operator on a list copies it.
const MAX_LISTED: usize = 1024;

fn optional(cx: &mut Context) -> Result<Vec<Item>> {
    let content = cx.item(0).ok().map(Box::new);
    ensure!(!matches!(content.as_deref(), Some(Item::Optional { .. })), Invalid, "an optional can't hold an optional");
    Ok(vec![Item::Optional { present: cx.graph.scalar(content.is_some())?, content }])
}

fn has_element(cx: &mut Context) -> Result<Value> {
    match cx.item(0) {
        Ok(Item::Optional { present, .. }) => Ok(present),
        given => cx.graph.scalar(given.is_ok()),
    }
}

/// An input, taken out of its optional if it is in one.
fn content(cx: &mut Context, index: usize) -> Result<Item> {
    match cx.item(index)? {
        Item::Optional { content: None, .. } => bail!(Input, "the optional is empty"),
        Item::Optional { present, content: Some(content) } => {
            assume(cx, present, true, "the optional is empty").map(|()| *content)
        }
        item => Ok(item),
    }
}

fn element_type(cx: &Context, sequence: &Item) -> Result<DType> {
    match sequence {
        Item::List(dtype, _) => Ok(*dtype),
        Item::Ragged(ragged) => Ok(cx.graph.dtype(ragged.data)),
        _ => bail!(Invalid, "a sequence is needed"),
    }
}

fn length(cx: &Context, sequence: &Item) -> Result<Dim> {
    match sequence {
        Item::List(_, values) => Ok(values.len().into()),
        Item::Ragged(ragged) => Ok(cx.graph.shape(ragged.shapes)[0].clone()),
        _ => bail!(Invalid, "a sequence is needed"),
    }
}

fn sequence_length(cx: &mut Context) -> Result<Value> {
    let sequence = content(cx, 0)?;
    cx.graph.size(&length(cx, &sequence)?)
}

fn list(cx: &Context, dtype: DType, values: Vec<Value>) -> Result<Item> {
    let stray = values.iter().map(|&value| cx.graph.dtype(value)).find(|other| *other != dtype);
    stray
        .map_or(Ok(Item::List(dtype, values)), |other| Err(error!(Invalid, "a sequence of {dtype} can't hold {other}")))
}

fn construct(cx: &mut Context) -> Result<Vec<Item>> {
    let values = cx.inputs()?;
    Ok(vec![list(cx, cx.graph.dtype(values[0]), values)?])
}

/// The input that says where, as an integer of rank zero.
fn position(cx: &mut Context, index: usize) -> Result<Option<Value>> {
    let Some(position) = cx.optional(index)? else { return Ok(None) };
    ensure!(cx.graph.dtype(position).is_integer(), Invalid, "the position must be an integer");
    cx.single(position).map(Some)
}

fn known_position(cx: &mut Context, position: Value) -> Option<i128> {
    cx.constant(position).map(|position| position.get(0).to_i128())
}

/// The lengths that the tensors share.
fn common_axes(common: &CommonShape) -> Result<Vec<Option<Dim>>> {
    match common {
        CommonShape::Axes(axes) => Ok(axes.clone()),
        CommonShape::Any => bail!(Input, "the sequence is empty"),
        CommonShape::Mixed => bail!(Unsupported, "the sequence's tensors differ in rank"),
    }
}

/// The tensors along a new first axis, if they are known to have one shape.
fn stacked(cx: &mut Context, ragged: &Ragged) -> Result<Option<Value>> {
    let count = Some(cx.graph.shape(ragged.shapes)[0].clone());
    let shape: Option<Vec<_>> = [count].into_iter().chain(common_axes(&ragged.common)?).collect();
    shape.map(|shape| cx.graph.reshape(ragged.data, &shape)).transpose()
}

fn at(cx: &mut Context, sequence: &Item, position: Value) -> Result<Value> {
    if let (Item::List(_, values), Some(position)) = (sequence, known_position(cx, position)) {
        return Ok(values[resolve_position(position, values.len(), 0)?]);
    }
    let ragged = ragged::pack(cx, sequence)?;
    let (dtype, operands) = (cx.graph.dtype(ragged.data), [ragged.data, ragged.shapes, position]);
    if ragged.common == CommonShape::Mixed && !cx.scope.in_loop {
        let rank = rank_at(cx, sequence, &ragged, position)?;
        return Ok(cx.host(Arc::new(SequenceOp::At), &operands, vec![(dtype, vec![None; rank])])?[0]);
    }
    if ragged.common == CommonShape::Mixed && matches!(sequence, Item::List(..)) {
        cx.require_constant(position, "the position in a sequence of different ranks")?;
    }
    if let Some(stack) = stacked(cx, &ragged)? {
        return cx.graph.gather(stack, position, 0);
    }
    Ok(cx.host(Arc::new(SequenceOp::At), &operands, vec![(dtype, common_axes(&ragged.common)?)])?[0])
}

/// A guess at the rank of the tensor at `position`.
fn rank_at(cx: &mut Context, sequence: &Item, ragged: &Ragged, position: Value) -> Result<usize> {
    let mut candidates = COMMON_RANKS.to_vec();
    if let Item::List(_, values) = sequence {
        candidates = values.iter().map(|&value| cx.graph.rank(value) as i64).collect();
        candidates.sort_unstable();
        candidates.dedup();
    }
    let ranks = cx.graph.slice(ragged.shapes, 1, 0, 1)?;
    let rank = cx.graph.gather(ranks, position, 0)?;
    let rank = cx.dim(rank)?;
    Ok(cx.guess(0, &rank, &candidates, "the sequence's tensors differ in rank") as usize)
}

fn element(cx: &mut Context) -> Result<Value> {
    let (sequence, position) = (content(cx, 0)?, position(cx, 1)?);
    at(cx, &sequence, position.ok_or_else(|| error!(Invalid, "the position is missing"))?)
}

/// The sequence that a host operator gives.
fn on_host(cx: &mut Context, operator: SequenceOp, inputs: &[Value], common: CommonShape) -> Result<Item> {
    let packed = cx.host(Arc::new(operator), inputs, ragged::outlines(cx.graph.dtype(inputs[0])))?;
    Ok(Item::Ragged(Ragged { data: packed[0], shapes: packed[1], common }))
}

/// With `tensor` at `position`, or at the end.
fn inserted(cx: &mut Context, sequence: &Item, tensor: Value, position: Option<Value>) -> Result<Item> {
    let single = list(cx, element_type(cx, sequence)?, vec![tensor])?;
    if let Item::List(dtype, values) = sequence
        && values.len() < MAX_LISTED
        && let Some(position) = position.map_or(Some(values.len() as i128), |position| known_position(cx, position))
    {
        let mut values = values.clone();
        values.insert(resolve_position(position, values.len(), 1)?, tensor);
        return Ok(Item::List(*dtype, values));
    }
    let (old, new) = (ragged::pack(cx, sequence)?, ragged::pack(cx, &single)?);
    let common = old.common.join(&new.common);
    if let Some(position) = position {
        return on_host(cx, SequenceOp::Insert, &[old.data, old.shapes, position, tensor], common);
    }
    let (data, shapes) = (cx.graph.concat(&[old.data, new.data], 0)?, cx.graph.concat(&[old.shapes, new.shapes], 0)?);
    Ok(Item::Ragged(Ragged { data, shapes, common }))
}

fn insert(cx: &mut Context) -> Result<Vec<Item>> {
    let (sequence, position) = (content(cx, 0)?, position(cx, 2)?);
    Ok(vec![inserted(cx, &sequence, cx.input(1)?, position)?])
}

fn erase(cx: &mut Context) -> Result<Vec<Item>> {
    let (mut sequence, position) = (content(cx, 0)?, position(cx, 1)?);
    let position = position.map_or_else(|| cx.graph.scalar(-1i64), Ok)?;
    if let (Item::List(_, values), Some(position)) = (&mut sequence, known_position(cx, position)) {
        values.remove(resolve_position(position, values.len(), 0)?);
        return Ok(vec![sequence]);
    }
    let Ragged { data, shapes, common } = ragged::pack(cx, &sequence)?;
    Ok(vec![on_host(cx, SequenceOp::Erase, &[data, shapes, position], common)?])
}

fn concat(cx: &mut Context) -> Result<Value> {
    let (sequence, is_new) = (content(cx, 0)?, cx.attribute_or("new_axis", false)?);
    cx.required::<i64>("axis")?;
    if let Item::List(_, values) = &sequence {
        let first = values.first().ok_or_else(|| error!(Input, "the sequence is empty"))?;
        let axis = cx.axis(0, cx.graph.rank(*first) + usize::from(is_new))?;
        let part = |&value: &Value| if is_new { cx.graph.unsqueeze(value, axis) } else { Ok(value) };
        let parts: Vec<_> = values.iter().map(part).collect::<Result<_>>()?;
        return cx.graph.concat(&parts, axis);
    }
    let ragged = ragged::pack(cx, &sequence)?;
    let (mut axes, count) = (common_axes(&ragged.common)?, length(cx, &sequence)?);
    let axis = cx.axis(0, axes.len() + usize::from(is_new))?;
    match is_new {
        true => axes.insert(axis, Some(count)),
        false => axes[axis] = axes[axis].as_ref().map(|length| length * count),
    }
    if let Some(stack) = stacked(cx, &ragged)? {
        let ordered = cx.graph.move_axis(stack, 0, axis)?;
        return cx.graph.reshape(ordered, &axes.into_iter().flatten().collect::<Vec<_>>());
    }
    let outline = (cx.graph.dtype(ragged.data), axes);
    Ok(cx.host(Arc::new(SequenceOp::Concat { axis, is_new }), &[ragged.data, ragged.shapes], vec![outline])?[0])
}

fn split(cx: &mut Context) -> Result<Vec<Item>> {
    let x = cx.input(0)?;
    let ty = cx.graph.ty(x).clone();
    let axis = cx.axis(0, ty.rank())?;
    let whole = &ty.shape[axis];
    let Some(given) = cx.optional(1)? else { return Ok(vec![unstack(cx, x, axis)?]) };
    let mut lengths = cx.graph.cast(given, DType::I64)?;
    if cx.graph.rank(lengths) == 0 {
        let chunk = cx.dim(lengths)?;
        cx.graph.require_at_most(&Dim::ONE, &chunk, "the parts' length must be positive")?;
        let count = cx.as_length(whole.div_ceil(&chunk))?;
        let operands = [cx.graph.apply(Op::Iota(count), &[])?, lengths, cx.graph.size(whole)?];
        lengths = cx.graph.map(&operands, |e, args| {
            let start = e.mul(args[0], args[1])?;
            let rest = e.sub(args[2], start)?;
            e.min(rest, args[1])
        })?;
    }
    ensure!(cx.graph.rank(lengths) == 1, Invalid, "the parts' lengths must be a scalar or a vector");
    if cx.graph.shape(lengths)[0].as_usize().is_some_and(|count| count <= MAX_LISTED) {
        let lengths = cx.dims(lengths)?;
        return Ok(vec![Item::List(ty.dtype, split_by(cx, x, axis, lengths)?)]);
    }
    let common = ty.shape.iter().enumerate().map(|(at, length)| (at != axis).then(|| length.clone())).collect();
    Ok(vec![on_host(cx, SequenceOp::Split(axis), &[x, lengths], CommonShape::Axes(common))?])
}

/// One tensor for each position along `axis`.
fn unstack(cx: &mut Context, x: Value, axis: usize) -> Result<Item> {
    let ty = cx.graph.ty(x).clone();
    let mut shape = ty.with_axis(axis, 1).shape;
    if !cx.attribute_or("keepdims", true)? {
        shape.remove(axis);
    }
    if let Some(count) = ty.shape[axis].as_usize().filter(|&count| count <= MAX_LISTED) {
        let part = |position| cx.graph.slice(x, axis, position, 1).and_then(|part| cx.graph.reshape(part, &shape));
        return Ok(Item::List(ty.dtype, (0..count).map(part).collect::<Result<_>>()?));
    }
    let ordered = cx.graph.move_axis(x, axis, 0)?;
    ragged::uniform(cx, ordered, &shape).map(Item::Ragged)
}

fn map<'m>(cx: &mut Context<'m>) -> Result<Vec<Item>> {
    let body: &Body = cx.required("body")?;
    let inputs: Vec<_> = (0..cx.input_count().max(1)).map(|index| content(cx, index)).collect::<Result<_>>()?;
    let count = length(cx, &inputs[0])?;
    for sequence in inputs.iter().filter(|item| !matches!(item, Item::Tensor(_))) {
        cx.graph.require_equal(&count, &length(cx, sequence)?, "the sequences differ in length")?;
    }
    let iterate = &|cx: &mut Context<'m>, position, results: Vec<Item>, inputs: &[Item]| {
        let argument = |item: &Item| match item {
            Item::Tensor(_) => Ok(item.clone()),
            _ => at(cx, item, position).map(Item::Tensor),
        };
        let arguments = inputs.iter().map(argument).collect::<Result<_>>()?;
        let outputs = cx.inline(body, arguments)?;
        let longer = results.iter().zip(outputs).enumerate().map(|(part, (result, output))| {
            cx.one_rank(part + 1, &output).and_then(|tensor| inserted(cx, result, tensor, None))
        });
        Ok(Step { proceed: None, carried: longer.collect::<Result<_>>()?, rows: Vec::new() })
    };
    let empty = body.outputs.iter().map(|port| Ok(Item::List(port.declared.dtype()?, Vec::new())));
    let (carried, trips) = (empty.collect::<Result<_>>()?, cx.graph.size(&count)?);
    let repetition = Repetition { body, trips, proceed: None, carried, unchanging: inputs, iterate };
    if matches!(repetition.unchanging[0], Item::List(..)) { repetition.unrolled(cx) } else { repetition.add_to(cx) }
}
