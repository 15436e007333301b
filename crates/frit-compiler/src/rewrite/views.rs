//! Brings chains of views to one order: reshapes and slices first, then a transposition, then a broadcast.

use frit_ir::{Dim, Op, Result, Value};

use super::rewriter::Rewriter;
use crate::regroup::{permuted, regroup, reshape_operand};

/// The input of the broadcast that gives `value`, if all that it does is repeat axes whose length is the number 1.
pub fn unbroadcast(r: &Rewriter<'_>, value: Value) -> Option<Value> {
    let node = r.graph.producer(value);
    let Op::Broadcast(shape) = &node.op else { return None };
    r.graph.shape(node.inputs[0]).iter().zip(shape).all(|(from, to)| *from == 1 || from == to).then_some(node.inputs[0])
}

pub fn simplify(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    match (op, inputs) {
        (Op::Reshape(shape) | Op::Broadcast(shape), &[x]) if r.graph.shape(x) == shape => Ok(Some(x)),
        (Op::Reshape(shape), &[x]) => reshape(r, x, shape),
        (Op::Transpose(order), &[x]) => transpose(r, x, order),
        (Op::Broadcast(shape), &[x]) => unbroadcast(r, x).map(|source| r.broadcast(source, shape)).transpose(),
        (Op::Slice { axis, start, len, step }, &[x]) => slice(r, x, *axis, start, len, *step),
        (&Op::Gather(axis), &[x, indices]) => gather_one(r, x, indices, axis),
        (&Op::GatherElements(axis), &[x, indices]) => gather_rows(r, x, indices, axis),
        (Op::Pad { pads, .. }, &[x, ..]) => {
            Ok(pads.iter().all(|(before, after)| *before == 0 && *after == 0).then_some(x))
        }
        (&Op::Concat(axis), _) => {
            let parts: Vec<_> = inputs.iter().copied().filter(|&part| r.graph.shape(part)[axis] != 0).collect();
            match parts[..] {
                [] => Ok(inputs.first().copied()),
                [only] => Ok(Some(only)),
                _ if parts.len() < inputs.len() => r.emit(op.clone(), &parts).map(Some),
                _ => Ok(None),
            }
        }
        _ => Ok(None),
    }
}

fn reshape(r: &mut Rewriter<'_>, x: Value, shape: &[Dim]) -> Result<Option<Value>> {
    if let Some(source) = unbroadcast(r, x) {
        let Some(small) = reshape_operand(r.graph.shape(source), r.graph.shape(x), shape) else { return Ok(None) };
        let reshaped = r.reshape(source, &small)?;
        return r.broadcast(reshaped, shape).map(Some);
    }
    match r.as_view(x) {
        Some((Op::Reshape(_), source)) => r.reshape(source, shape).map(Some),
        Some((Op::Transpose(order), source)) => reshape_before_transpose(r, source, &order, shape),
        _ => Ok(None),
    }
}

/// Swaps a transposition and the reshape after it, if that merges only axes which were neighbors before.
fn reshape_before_transpose(
    r: &mut Rewriter<'_>,
    source: Value,
    order: &[usize],
    shape: &[Dim],
) -> Result<Option<Value>> {
    let before = r.shape(source);
    // Each axis's rank among those of the source that are longer than 1.
    let place = |axis: usize| before[..order[axis]].iter().filter(|dim| **dim != 1).count();
    let mut groups = Vec::new();
    for group in regroup(&permuted(&before, order), shape) {
        let places: Vec<_> = group.from.filter(|&axis| before[order[axis]] != 1).map(place).collect();
        if places.windows(2).any(|pair| pair[0] + 1 != pair[1]) {
            return Ok(None);
        }
        groups.push((places.first().copied(), group.to));
    }
    groups.sort_by_key(|(place, _)| *place);
    let axes: Vec<usize> = groups.into_iter().flat_map(|(_, axes)| axes).collect();
    let reshaped = r.reshape(source, &permuted(shape, &axes))?;
    r.transpose(reshaped, &crate::regroup::inverse(&axes)).map(Some)
}

fn transpose(r: &mut Rewriter<'_>, x: Value, order: &[usize]) -> Result<Option<Value>> {
    let shape = r.shape(x);
    if let Some((Op::Transpose(first), source)) = r.as_view(x) {
        return r.transpose(source, &permuted(&first, order)).map(Some);
    }
    if order.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
        return r.reshape(x, &permuted(&shape, order)).map(Some);
    }
    let Some(source) = unbroadcast(r, x) else { return Ok(None) };
    let transposed = r.transpose(source, order)?;
    r.broadcast(transposed, &permuted(&shape, order)).map(Some)
}

fn slice(r: &mut Rewriter<'_>, x: Value, axis: usize, start: &Dim, len: &Dim, step: i64) -> Result<Option<Value>> {
    let along = |axis| Op::Slice { axis, start: start.clone(), len: len.clone(), step };
    let mut shape = r.shape(x);
    if *start == 0 && *len == shape[axis] && (step == 1 || *len == 1) {
        return Ok(Some(x));
    }
    if let Some((Op::Transpose(order), source)) = r.as_view(x) {
        let sliced = r.emit(along(order[axis]), &[source])?;
        return r.transpose(sliced, &order).map(Some);
    }
    let Some(source) = unbroadcast(r, x) else { return Ok(None) };
    let sliced = if r.graph.shape(source)[axis] == 1 { source } else { r.emit(along(axis), &[source])? };
    shape[axis] = len.clone();
    r.broadcast(sliced, &shape).map(Some)
}

/// A gather of elements whose indices are the same across all other axes takes whole rows.
fn gather_rows(r: &mut Rewriter<'_>, x: Value, indices: Value, axis: usize) -> Result<Option<Value>> {
    let Some(source) = unbroadcast(r, indices) else { return Ok(None) };
    let (table, spread, own) = (r.shape(x), r.shape(indices), r.shape(source));
    let fits = |at: usize| if at == axis { own[at] == spread[at] } else { own[at] == 1 && spread[at] == table[at] };
    if !(0..table.len()).all(fits) {
        return Ok(None);
    }
    let rows = r.reshape(source, &own[axis..=axis])?;
    r.emit(Op::Gather(axis), &[x, rows]).map(Some)
}

/// A gather of one known position is a slice.
fn gather_one(r: &mut Rewriter<'_>, x: Value, indices: Value, axis: usize) -> Result<Option<Value>> {
    let Some(index) = r.graph.as_constant(indices).filter(|tensor| tensor.count() == 1) else { return Ok(None) };
    let (index, length) = (index.get(0).to_i128() as i64, &r.graph.shape(x)[axis]);
    if length.as_const().is_some_and(|length| !(-length..length).contains(&index))
        || index.unsigned_abs() > u32::MAX.into()
    {
        return Ok(None);
    }
    let start = if index < 0 { length + index } else { index.into() };
    let shape = r.result_type(&Op::Gather(axis), &[x, indices])?.shape;
    let row = r.emit(Op::Slice { axis, start, len: Dim::ONE, step: 1 }, &[x])?;
    r.reshape(row, &shape).map(Some)
}
