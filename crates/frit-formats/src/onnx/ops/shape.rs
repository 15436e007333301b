//! Operators that read a shape, or give the same elements another one.

use frit_ir::{DType, Dim, List, MAX_RANK, Op, Result, Symbol, Value, ensure, error};

use super::Operator;
use crate::onnx::attributes::{resolve_axes, resolve_axis};
use crate::onnx::context::Context;
use crate::onnx::item::Item;
use crate::onnx::subgraph::branch::Branch;
use crate::onnx::subgraph::ranks::MAX_RANKS;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::one("Expand", expand),
    Operator::one("Flatten", flatten),
    Operator::items("Identity", |cx| Ok(vec![cx.item(0)?])),
    Operator::one("Reshape", reshape),
    Operator::one("Shape", shape),
    Operator::one("Size", |cx| cx.graph.size(&cx.graph.ty(cx.input(0)?).count())),
    Operator::items("Squeeze", squeeze),
    Operator::one("Tile", tile),
    Operator::one("Transpose", transpose),
    Operator::one("Unsqueeze", unsqueeze),
];

/// Integers that the graph's structure depends on. Old opsets give them as an attribute, and new ones as an input.
pub(super) fn fixed_ints(cx: &mut Context, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
    match cx.attribute::<&[i64]>(name)? {
        Some(ints) => Ok(Some(ints.to_vec())),
        None => cx.optional(index)?.map(|value| cx.require_ints(value, &format!("its {name}"))).transpose(),
    }
}

/// As [`fixed_ints`], for integers that may vary between runs.
pub(super) fn varying_ints(cx: &mut Context, name: &str, index: usize) -> Result<Option<Vec<Dim>>> {
    match cx.attribute::<&[i64]>(name)? {
        Some(ints) => Ok(Some(ints.iter().copied().map(Dim::from).collect())),
        None => cx.optional(index)?.map(|value| cx.dims(value)).transpose(),
    }
}

/// 1 where `dim` is negative, and otherwise 0.
pub(super) fn if_negative(dim: &Dim) -> Dim {
    (-dim).minimum(1).maximum(0)
}

fn shape(cx: &mut Context) -> Result<Value> {
    let shape = cx.graph.shape(cx.input(0)?).to_vec();
    let rank = shape.len() as i64;
    let position = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let (start, end) = (position(cx.attribute_or("start", 0)?), position(cx.attribute_or("end", rank)?));
    cx.graph.sizes(shape.get(start..end).unwrap_or_default())
}

fn reshape(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let from = cx.graph.shape(x).to_vec();
    let target = varying_ints(cx, "shape", 1)?.ok_or_else(|| error!(Invalid, "the new shape is missing"))?;
    ensure!(target.len() <= MAX_RANK, Unsupported, "a shape has rank {}, over the limit of {MAX_RANK}", target.len());
    let copies_zeros = !cx.attribute_or("allowzero", false)?;
    let wrong = format!("cannot reshape {} to {}", List(&from), List(&target));

    // Each entry's length, taking 1 for a -1, and whether it is a -1.
    let (mut lengths, mut is_open) = (Vec::new(), Vec::new());
    for (axis, entry) in target.iter().enumerate() {
        let copied = from.get(axis).filter(|_| copies_zeros);
        let is_read = entry.any_symbol(|symbol| matches!(symbol, Symbol::Integer(_)));
        cx.graph.require_at_most(&Dim::from(if is_read || *entry == -1 { -1 } else { 0 }), entry, &wrong)?;
        is_open.push(if is_read || *entry == -1 { if_negative(entry) } else { Dim::ZERO });
        lengths.push(match copied {
            _ if *entry == -1 => Dim::ONE,
            Some(copied) if *entry == 0 => copied.clone(),
            // Where the entry is 0, so is the length that it would copy.
            Some(copied) if !is_read && copied.div_exact(entry).is_some() => entry.clone(),
            _ if is_read || entry.depends_on_data() && cx.job.pins.is_cautious => {
                let magnitude = entry.maximum(-entry);
                (Dim::ONE - magnitude.minimum(1)) * copied.unwrap_or(&Dim::ZERO) + magnitude
            }
            Some(copied) if entry.as_const().is_none() => {
                cx.graph.require_at_most(&copied.minimum(1), entry, format_args!("{wrong}: a 0 copies a length"))?;
                entry.clone()
            }
            _ => entry.clone(),
        });
    }
    ensure!(is_open.iter().filter(|flag| **flag == 1).count() <= 1, Invalid, "{wrong}: only one length may be -1");
    let mut lengths = cx.as_lengths(lengths)?;
    if is_open.iter().any(|flag| *flag != 0) {
        let inferred = remaining_length(&from, &lengths);
        lengths.iter_mut().zip(&is_open).for_each(|(length, flag)| *length = &*length + flag * (&inferred - 1));
        lengths = cx.as_lengths(lengths)?;
    }
    cx.graph.require_equal(&Dim::product(&from), &Dim::product(&lengths), &wrong)?;
    cx.graph.reshape(x, &lengths)
}

/// What `given` must be multiplied by to hold the elements of `from`. Lengths that they share cancel, even zeros.
fn remaining_length(from: &[Dim], given: &[Dim]) -> Dim {
    let (mut rest, mut divisor) = (from.to_vec(), Dim::ONE);
    for length in given {
        match rest.iter().position(|candidate| candidate == length) {
            Some(position) => drop(rest.swap_remove(position)),
            None => divisor = divisor * length,
        }
    }
    let count = Dim::product(&rest);
    let may_divide_by_zero = divisor == 0 || divisor.depends_on_data() && count.div_exact(&divisor).is_none();
    count.div_floor(if may_divide_by_zero { divisor.maximum(1) } else { divisor })
}

/// As a matrix, whose columns are the axes from `axis` on.
pub(super) fn flatten_at(cx: &mut Context, x: Value, axis: usize) -> Result<Value> {
    let (rows, columns) = cx.graph.shape(x).split_at(axis);
    cx.graph.reshape(x, &[Dim::product(rows), Dim::product(columns)])
}

fn flatten(cx: &mut Context) -> Result<Value> {
    let (x, axis) = (cx.input(0)?, cx.attribute_or("axis", 1)?);
    let rank = cx.graph.rank(x);
    flatten_at(cx, x, if axis == rank as i64 { rank } else { resolve_axis(axis, rank)? })
}

fn squeeze(cx: &mut Context) -> Result<Vec<Item>> {
    let x = cx.input(0)?;
    let rank = cx.graph.rank(x);
    let Some(axes) = fixed_ints(cx, "axes", 1)?.filter(|axes| !axes.is_empty() || cx.opset() >= 13) else {
        return squeeze_ones(cx, x, rank);
    };
    let axes: Vec<_> = axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<_>>()?;
    Ok(vec![Item::Tensor(cx.graph.squeeze(x, &axes)?)])
}

/// Without those of the first `count` axes whose length is 1.
fn squeeze_ones<'m>(cx: &mut Context<'m>, x: Value, count: usize) -> Result<Vec<Item>> {
    let Some(axis) = count.checked_sub(1) else { return Ok(vec![Item::Tensor(x)]) };
    let length = cx.graph.shape(x)[axis].clone();
    let is_kept = (&length - 1).maximum(Dim::ONE - &length).minimum(1);
    let side = &|cx: &mut Context<'m>, is_kept: bool, operands: &[Item]| {
        let x = cx.graph.squeeze(operands[0].tensor()?, if is_kept { &[] } else { std::slice::from_ref(&axis) })?;
        squeeze_ones(cx, x, axis)
    };
    let operands = vec![Item::Tensor(x)];
    let varying = cx.graph.shape(x)[..count].iter().filter(|length| length.depends_on_data()).count();
    if cx.scope.in_loop && length.depends_on_data() && varying < MAX_RANKS {
        let test = cx.tensor_of(&[is_kept], DType::Bool, &[])?;
        return Branch { test, names: Vec::new(), operands, side }.add_to(cx);
    }
    let is_kept = cx.guess(axis, &is_kept, &[1, 0], "the result's rank depends on whether an axis has length 1");
    side(cx, is_kept != 0, &operands)
}

fn unsqueeze(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let axes = fixed_ints(cx, "axes", 1)?.ok_or_else(|| error!(Invalid, "the axes are missing"))?;
    let mut shape = cx.graph.shape(x).to_vec();
    let rank = shape.len() + axes.len();
    ensure!(rank <= MAX_RANK, Unsupported, "the result has rank {rank}, over the limit of {MAX_RANK}");
    let mut axes = resolve_axes(&axes, rank)?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    cx.graph.reshape(x, &shape)
}

fn transpose(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let rank = cx.graph.rank(x);
    let order = match cx.attribute("perm")? {
        Some(order) => resolve_axes(order, rank)?,
        None => (0..rank).rev().collect(),
    };
    cx.graph.transpose(x, &order)
}

/// Both the input and the shape broadcast, so a 1 in the shape keeps the input's length.
fn expand(cx: &mut Context) -> Result<Value> {
    let target = cx.lengths(cx.input(1)?)?;
    let x = cx.graph.raise_rank(cx.input(0)?, target.len())?;
    let mut shape = cx.graph.shape(x).to_vec();
    let wrong = format!("cannot broadcast {} with {}", List(&shape), List(&target));
    for (length, wanted) in shape.iter_mut().rev().zip(target.iter().rev()) {
        if *length == 1 {
            *length = wanted.clone();
        } else if *wanted == 1 || wanted == length {
        } else if length.depends_on_data() || wanted.depends_on_data() {
            // No pin can tell whether one of these is 1.
            let joint = match (length.as_const(), wanted.as_const()) {
                (Some(_), _) => length.clone(),
                (_, Some(_)) => wanted.clone(),
                _ => cx.as_length(length.maximum(wanted) * length.minimum(wanted).minimum(1))?,
            };
            cx.graph.require_equal(&((wanted - 1) * (wanted - &joint)), &Dim::ZERO, &wrong)?;
            *length = joint;
        } else {
            *length = cx.graph.require_equal(length, wanted, &wrong)?;
        }
    }
    if cx.graph.shape(x) == shape { Ok(x) } else { cx.graph.apply(Op::Broadcast(shape), &[x]) }
}

fn tile(cx: &mut Context) -> Result<Value> {
    ensure!(cx.input_count() == 2, Unsupported, "only the form of opset 6 and later is supported");
    let (x, repeats) = (cx.input(0)?, cx.lengths(cx.input(1)?)?);
    let shape = cx.graph.shape(x).to_vec();
    ensure!(repeats.len() == shape.len(), Invalid, "there are {} repeats for {} axes", repeats.len(), shape.len());
    // Each axis that repeats gets another in front of it, along which it is broadcast.
    let (mut spread, mut repeated) = (Vec::new(), Vec::new());
    for (length, times) in shape.iter().zip(&repeats) {
        if *times != 1 && *length != 1 {
            spread.push(Dim::ONE);
            repeated.push(times.clone());
        }
        spread.push(length.clone());
        repeated.push(if *length == 1 { times } else { length }.clone());
    }
    let x = cx.graph.reshape(x, &spread)?;
    let x = cx.graph.broadcast(x, &repeated)?;
    cx.graph.reshape(x, &shape.iter().zip(&repeats).map(|(length, times)| length * times).collect::<Vec<_>>())
}
