//! Operators that cut, join and pad along axes.

use frit_ir::{Dim, List, Op, PadMode, Result, Scalar, Value, ensure, error};

use super::Operator;
use super::shape::{fixed_ints, if_negative, varying_ints};
use crate::onnx::attributes::resolve_axes;
use crate::onnx::context::Context;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Concat", concat),
    Operator::one("Pad", pad),
    Operator::one("Slice", slice),
    Operator::many("Split", split),
];

/// A slice's bound of this magnitude or more is taken to mean "the end", under a check.
const FAR: u64 = 1_000_000_000;
/// A slice's bound of this magnitude or less is taken to lie inside the axis, under a check. That makes the length of
/// `x[-1:]` the number 1, which broadcasts, and only the few shortest inputs fail it.
const NEAR: u64 = 4;

fn concat(cx: &mut Context) -> Result<Value> {
    let mut parts = cx.inputs()?;
    if cx.opset() >= 4 {
        cx.required::<i64>("axis")?;
    }
    let axis = cx.axis(1, parts.iter().map(|&part| cx.graph.rank(part)).fold(0, usize::max))?;
    // A part that adds nothing may have any other lengths, as an empty cache often has, or be PyTorch's empty vector.
    let adds =
        |&part: &Value| cx.graph.shape(part) != [Dim::ZERO] && cx.graph.shape(part).get(axis) != Some(&Dim::ZERO);
    if parts.iter().any(adds) {
        parts.retain(adds);
    }
    cx.graph.concat(&parts, axis)
}

fn split(cx: &mut Context) -> Result<Vec<Value>> {
    let (x, count) = (cx.input(0)?, cx.output_count());
    let axis = cx.axis(0, cx.graph.rank(x))?;
    let whole = cx.graph.shape(x)[axis].clone();
    let lengths = match varying_ints(cx, "split", 1)?.filter(|lengths| !lengths.is_empty()) {
        Some(lengths) => lengths,
        None if cx.opset() < 18 => vec![whole.div_floor(count); count],
        None => {
            let parts: usize = cx.attribute_or("num_outputs", count)?;
            ensure!(parts == count, Invalid, "num_outputs is {parts}, but there are {count} outputs");
            let end = |part: usize| if part == count { whole.clone() } else { whole.div_ceil(count) * part };
            (0..count).map(|part| end(part + 1) - end(part)).collect()
        }
    };
    ensure!(lengths.len() == count, Invalid, "there are {} lengths for {count} outputs", lengths.len());
    split_by(cx, x, axis, lengths)
}

/// The parts of these lengths, which must add up to the axis.
pub(super) fn split_by(cx: &mut Context, x: Value, axis: usize, lengths: Vec<Dim>) -> Result<Vec<Value>> {
    let lengths = cx.as_lengths(lengths)?;
    let (total, whole) = (lengths.iter().fold(Dim::ZERO, |sum, length| sum + length), cx.graph.shape(x)[axis].clone());
    cx.graph.require_equal(&total, &whole, format_args!("the parts {} don't add up to axis {axis}", List(&lengths)))?;
    let mut end = Dim::ZERO;
    let part = |length: Dim| {
        let start = end.clone();
        end = &end + &length;
        cx.graph.slice(x, axis, start, length)
    };
    lengths.into_iter().map(part).collect()
}

pub(super) fn slice(cx: &mut Context) -> Result<Value> {
    let mut x = cx.input(0)?;
    let missing = || error!(Invalid, "the starts or the ends are missing");
    let (axes, steps) = (fixed_ints(cx, "axes", 3)?, fixed_ints(cx, "steps", 4)?);
    let starts = varying_ints(cx, "starts", 1)?.ok_or_else(missing)?;
    let ends = varying_ints(cx, "ends", 2)?.ok_or_else(missing)?;
    let count = starts.len();
    let axes = axes.filter(|axes| !axes.is_empty()).unwrap_or_else(|| (0..count as i64).collect());
    let steps = steps.filter(|steps| !steps.is_empty()).unwrap_or_else(|| vec![1; count]);
    let agree = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(agree, Invalid, "the starts, ends, axes and steps differ in number");
    for (index, axis) in resolve_axes(&axes, cx.graph.rank(x))?.into_iter().enumerate() {
        // No axis is longer, so a longer step takes the same elements.
        let step = steps[index].clamp(-1 << 48, 1 << 48);
        ensure!(step != 0, Invalid, "a step is zero");
        let length = cx.graph.shape(x)[axis].clone();
        let is_one_position = step == 1 && starts[index].as_const().is_none() && &ends[index] - &starts[index] == 1;
        if is_one_position && !cx.job.pins.is_cautious && cx.is_negative(&starts[index])? != Some(true) {
            // `x[i:i + 1]` is taken to lie inside the axis, under the slice's own checks, so that its length is 1.
            x = cx.graph.slice(x, axis, &starts[index], 1)?;
            continue;
        }
        let last = if step > 0 { length.clone() } else { &length - 1 };
        let start = position(cx, &starts[index], &length, 0, &last)?;
        let end = position(cx, &ends[index], &length, step.signum().min(0), &last)?;
        let distance = (end - &start) * step.signum();
        let distance = if cx.is_negative(&distance)? == Some(false) { distance } else { distance.maximum(0) };
        let len = cx.as_length(distance.div_ceil(step.abs()))?;
        x = match step {
            1 => cx.graph.slice(x, axis, start, len)?,
            _ => cx.graph.apply(Op::Slice { axis, start, len, step }, &[x])?,
        };
    }
    Ok(x)
}

/// A slice's bound, counted from the front and held between `first` and `last`.
fn position(cx: &mut Context, bound: &Dim, length: &Dim, first: i64, last: &Dim) -> Result<Dim> {
    let may_assume = length.as_const().is_none() && !length.depends_on_data();
    match bound.as_const() {
        Some(number) if number.unsigned_abs() >= FAR && length.as_const().is_none() => {
            let reach = Dim::from(number.saturating_abs() - 1);
            cx.graph.require_at_most(length, &reach, "an axis is longer than a slice's bound for its end")?;
            Ok(if number > 0 { last.clone() } else { last.minimum(first) })
        }
        Some(number) if number.unsigned_abs() <= NEAR && may_assume => {
            let position = if number < 0 { length + number } else { bound.clone() };
            let (low, high) = if number < 0 { (&Dim::ZERO, &position) } else { (&position, last) };
            cx.graph.require_at_most(low, high, "an axis is shorter than a slice of it")?;
            Ok(position)
        }
        _ => {
            let from_front = match cx.is_negative(bound)? {
                Some(false) => return Ok(bound.minimum(last)),
                Some(true) => bound + length,
                None => {
                    let modest = bound.maximum(-1i64 << 50).minimum(1i64 << 50);
                    if_negative(&modest) * length + modest
                }
            };
            Ok(from_front.maximum(first).minimum(last))
        }
    }
}

pub(super) fn pad(cx: &mut Context) -> Result<Value> {
    const MODES: [(&str, PadMode); 4] = [
        ("constant", PadMode::Constant),
        ("reflect", PadMode::Reflect),
        ("edge", PadMode::Edge),
        ("wrap", PadMode::Wrap),
    ];
    let (x, mode) = (cx.input(0)?, cx.choice("mode", &MODES)?);
    let (dtype, rank) = (cx.graph.dtype(x), cx.graph.rank(x));
    let axes = match fixed_ints(cx, "axes", 3)? {
        Some(axes) => resolve_axes(&axes, rank)?,
        None => (0..rank).collect(),
    };
    let name = if cx.opset() < 2 { "paddings" } else { "pads" };
    let amounts = varying_ints(cx, name, 1)?.ok_or_else(|| error!(Invalid, "the pads are missing"))?;
    ensure!(amounts.len() == 2 * axes.len(), Invalid, "there are {} pads for {} axes", amounts.len(), axes.len());

    // A negative amount cuts instead. The other modes take their elements from what is left after that.
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); rank];
    let mut cuts = pads.clone();
    for (index, &axis) in axes.iter().enumerate() {
        (pads[axis].0, cuts[axis].0) = by_sign(cx, &amounts[index])?;
        (pads[axis].1, cuts[axis].1) = by_sign(cx, &amounts[index + axes.len()])?;
    }
    if mode != PadMode::Constant {
        let x = cut(cx, x, &cuts)?;
        return grow(cx, &[x], pads, mode);
    }
    let fill = match cx.optional(2)?.filter(|&fill| cx.graph.ty(fill).count() != 0) {
        Some(fill) => cx.single(fill)?,
        None => cx.graph.scalar(Scalar::from_f64(dtype, cx.attribute_or("value", 0.0)?))?,
    };
    let padded = grow(cx, &[x, fill], pads, mode)?;
    cut(cx, padded, &cuts)
}

/// What a pad adds, and what it removes.
fn by_sign(cx: &mut Context, amount: &Dim) -> Result<(Dim, Dim)> {
    Ok(match cx.is_negative(amount)? {
        Some(false) => (amount.clone(), Dim::ZERO),
        Some(true) => (Dim::ZERO, -amount),
        None => (amount.maximum(0), (-amount).maximum(0)),
    })
}

fn grow(cx: &mut Context, inputs: &[Value], mut pads: Vec<(Dim, Dim)>, mode: PadMode) -> Result<Value> {
    if pads.iter().all(|(before, after)| *before == 0 && *after == 0) {
        return Ok(inputs[0]);
    }
    // The pads after are spelled so that each new length comes out in its short form.
    let shape = cx.graph.shape(inputs[0]).to_vec();
    let grown =
        cx.as_lengths(shape.iter().zip(&pads).map(|(length, (before, after))| length + before + after).collect())?;
    for (((before, after), length), grown) in pads.iter_mut().zip(&shape).zip(grown) {
        *after = grown - length - &*before;
    }
    cx.graph.apply(Op::Pad { pads, mode }, inputs)
}

fn cut(cx: &mut Context, x: Value, cuts: &[(Dim, Dim)]) -> Result<Value> {
    let kept = cx.graph.shape(x).iter().zip(cuts).map(|(length, (before, after))| length - before - after).collect();
    let kept = cx.as_lengths(kept)?;
    kept.into_iter().enumerate().try_fold(x, |x, (axis, length)| cx.graph.slice(x, axis, &cuts[axis].0, length))
}
