//! Scatters and reductions over the rows of a sparse matrix.
//!
//! Nothing here adds floats atomically. Entries are first grouped by their row, in their own order, and then one thread
//! walks each row for its few columns. So a result has the same bits on every run.

use frit_compiler::View;
use frit_ir::{DType, Dim, Expr, Message, Reduction, Result};

use super::context::Context;
use super::indexing::inner_lanes;
use super::{Lowering, map, scan, stretched, wide};
use crate::lang::{Atomic, Fault, Value};

/// Entries grouped by row, in scratch `u32`s. Row `r` has `order[offsets[r]..offsets[r + 1]]`, in rising order.
struct Groups {
    offsets: View,
    order: View,
}

/// A counting sort. `row_of` checks and gives an entry's row.
///
/// Atomics hand out each row's places in no fixed order, so each entry then counts the earlier ones in its row. That
/// takes time with the square of a row's length.
fn group(
    l: &mut Lowering<'_>,
    (entries, rows): (&Dim, &Dim),
    row_of: impl for<'k> Fn(&Context<'k>, Value<'k>) -> Value<'k>,
) -> Result<Groups> {
    let [counts, offsets] = [(); 2].map(|()| l.scratch(DType::U32, &[rows + 1]));
    let [tickets, unordered, order] = [(); 3].map(|()| l.scratch(DType::U32, std::slice::from_ref(entries)));
    let name = "counting sort";
    l.for_each(name, (&(rows + 1), 1), |cx, row| cx.operand(&counts, 1).write_flat(row, &[cx.k.index(0)]))?;
    l.for_each(name, (entries, 1), |cx, entry| {
        let row = row_of(cx, entry);
        let ticket = cx.memory(&counts, DType::U32, 1).atomic(Atomic::Add, row + 1, 1);
        cx.operand(&tickets, 1).write_flat(entry, &[ticket]);
    })?;
    scan::scan(l, Reduction::Sum, &counts, &offsets, 0)?;
    l.for_each(name, (entries, 1), |cx, entry| {
        let row = row_of(cx, entry);
        let place = cx.operand(&offsets, 1).get(row) + cx.operand(&tickets, 1).get(entry);
        cx.operand(&unordered, 1).write_flat(place, &[entry]);
    })?;
    l.for_each(name, (entries, 1), |cx, entry| {
        let (k, row) = (cx.k, row_of(cx, entry));
        let (offsets, unordered) = (cx.operand(&offsets, 1), cx.operand(&unordered, 1));
        let place = k.variable(offsets.get(row));
        k.repeat(place.get(), offsets.get(row + 1), 1, |at| {
            place.set(place.get() + unordered.get(at).lt(entry).cast(DType::U32));
        });
        cx.operand(&order, 1).write_flat(place.get(), &[entry]);
    })?;
    Ok(Groups { offsets, order })
}

pub fn sort_edges(l: &mut Lowering<'_>, rows: &Dim) -> Result<()> {
    let (step, targets) = (l.step, &l.step.inputs[0]);
    let groups =
        group(l, (&targets.shape[0], rows), |cx, edge| cx.checked_index(cx.operand(targets, 1).get(edge), rows))?;
    let widen = Expr::build(&[DType::U32], |e, args| Ok(e.cast(args[0], DType::I64)))?;
    [groups.offsets, groups.order]
        .into_iter()
        .zip(&step.outputs)
        .try_for_each(|(from, to)| map::map(l, &widen, &[from], to))
}

impl Groups {
    /// `values` after the updates of `row`.
    fn apply<'k>(
        &self,
        cx: &Context<'k>,
        (row, combine): (Value<'k>, Option<Reduction>),
        values: Vec<Value<'k>>,
        update: impl Fn(Value<'k>) -> Vec<Value<'k>>,
    ) -> Vec<Value<'k>> {
        let (k, offsets, order) = (cx.k, cx.operand(&self.offsets, 1), cx.operand(&self.order, 1));
        let (start, end) = (offsets.get(row), offsets.get(row + 1));
        let Some(kind) = combine else { return k.guarded(start.lt(end), &values, || update(order.get(end - 1))) };
        fold(cx, kind, values, (start, end), |at| update(order.get(at)))
    }
}

/// `initial` combined with the terms from `start` to `end`, in that order.
fn fold<'k>(
    cx: &Context<'k>,
    kind: Reduction,
    initial: Vec<Value<'k>>,
    (start, end): (Value<'k>, Value<'k>),
    term: impl Fn(Value<'k>) -> Vec<Value<'k>>,
) -> Vec<Value<'k>> {
    let totals: Vec<_> = initial.into_iter().map(|value| cx.k.variable(value.cast(wide(value.dtype())))).collect();
    cx.k.repeat(start, end, 1, |at| {
        for (total, value) in totals.iter().zip(term(at)) {
            total.set(total.get().binary(kind.binary(), value.cast(wide(value.dtype()))));
        }
    });
    totals.iter().map(|total| total.get()).collect()
}

pub fn scatter(l: &mut Lowering<'_>, axis: usize, combine: Option<Reduction>) -> Result<()> {
    let (x, indices, updates) = (&l.step.inputs[0], &l.step.inputs[1], &l.step.inputs[2]);
    let (length, after) = (&x.shape[axis], axis + indices.rank());
    let groups = group(l, (&Dim::product(&indices.shape), length), |cx, entry| {
        cx.checked_index(cx.operand(indices, 1).get(entry), length)
    })?;
    let (lanes, inner) = inner_lanes(l, x, axis);
    l.for_each("scatter by rows", (&Dim::product(&x.shape), lanes), |cx, at| {
        let [outer, row, inner] = cx.split(at, [&Dim::product(&x.shape[..axis]), length, &inner]);
        let source = cx.operand(updates, lanes);
        let update = |entry| source.read(&[(0..axis, outer), (axis..after, entry), (after..updates.rank(), inner)]);
        let values = groups.apply(cx, (row, combine), cx.operand(x, lanes).read_flat(at), update);
        cx.output(lanes).write_flat(at, &values);
    })
}

pub fn scatter_elements(l: &mut Lowering<'_>, axis: usize, combine: Option<Reduction>) -> Result<()> {
    let (x, indices, updates) = (&l.step.inputs[0], &l.step.inputs[1], &l.step.inputs[2]);
    let count = Dim::product(&x.shape);
    let groups = group(l, (&Dim::product(&indices.shape), &count), |cx, entry| {
        let mut coordinates = cx.unravel(entry, &indices.shape);
        coordinates[axis] = cx.checked_index(cx.operand(indices, 1).get(entry), &x.shape[axis]);
        coordinates.into_iter().zip(&x.shape).fold(cx.k.index(0), |flat, (at, length)| flat * cx.size(length) + at)
    })?;
    l.for_each("scatter by elements", (&count, 1), |cx, at| {
        let source = cx.operand(updates, 1);
        let values = groups.apply(cx, (at, combine), cx.operand(x, 1).read_flat(at), |entry| source.read_flat(entry));
        cx.output(1).write_flat(at, &values);
    })
}

pub fn segment_reduce(l: &mut Lowering<'_>, kind: Reduction) -> Result<()> {
    let (x, offsets) = (&l.step.inputs[0], &l.step.inputs[1]);
    segments(l, kind, (offsets, &x.shape[0], x.dtype), |cx, entry, column, lanes| {
        cx.operand(x, lanes).read(&[(0..1, entry), (1..x.rank(), column)])
    })
}

pub fn aggregate(l: &mut Lowering<'_>, kind: Reduction, message: &Message) -> Result<()> {
    let (offsets, inputs, output) = (&l.step.inputs[0], &l.step.inputs[1..], &l.step.outputs[0]);
    let mut lengths = message.operands().map(|(position, indices)| &inputs[indices.unwrap_or(position)].shape[0]);
    let entries = lengths.find(|length| **length != 1).cloned().unwrap_or(Dim::ONE);
    segments(l, kind, (offsets, &entries, message.expr.dtype()), |cx, entry, column, lanes| {
        let read = |(position, indices): (usize, Option<usize>)| {
            let table = &inputs[position];
            let row =
                indices.map_or(entry, |at| cx.checked_index(cx.operand(&inputs[at], 1).get(entry), &table.shape[0]));
            let table = stretched(table, &[&table.shape[..1], &output.shape[1..]].concat());
            cx.operand(&table, lanes).read(&[(0..1, row), (1..table.rank(), column)])
        };
        cx.evaluate(&message.expr, &message.operands().map(read).collect::<Vec<_>>(), lanes)
    })
}

pub fn entry_rows(l: &mut Lowering<'_>, entries: &Dim) -> Result<()> {
    let offsets = &l.step.inputs[0];
    // With no rows there is still one thread, since the single offset cannot be both zero and the number of entries.
    l.for_each("rows of entries", (&(&offsets.shape[0] - 1).maximum(1), 1), |cx, row| {
        cx.require(cx.size(&offsets.shape[0]).gt(1), Fault::Offsets, row, cx.size(entries));
        let ((start, end), output) = (span(cx, offsets, row, entries), cx.output(1));
        cx.k.repeat(start, end, 1, |entry| output.write_flat(entry, &[row]));
    })
}

/// Combines `term(entry, column, lanes)` over the entries of each row.
fn segments(
    l: &mut Lowering<'_>,
    kind: Reduction,
    (offsets, entries, dtype): (&View, &Dim, DType),
    term: impl for<'k> Fn(&Context<'k>, Value<'k>, Value<'k>, usize) -> Vec<Value<'k>>,
) -> Result<()> {
    let output = &l.step.outputs[0];
    let (lanes, inner) = inner_lanes(l, output, 0);
    l.for_each("segment reduction", (&Dim::product(&output.shape), lanes), |cx, at| {
        let [row, column] = cx.split(at, [&output.shape[0], &inner]);
        let (start, end) = span(cx, offsets, row, entries);
        let identity = vec![cx.k.constant(kind.identity(dtype)); lanes];
        let totals = fold(cx, kind, identity, (start, end), |entry| term(cx, entry, column, lanes));
        let count = (end - start).max(1).cast(wide(dtype));
        let totals = totals.into_iter().map(|total| if kind == Reduction::Mean { total / count } else { total });
        cx.output(lanes).write_flat(at, &totals.map(|total| total.cast(dtype)).collect::<Vec<_>>());
    })
}

/// Where a row's entries start and end, checked.
fn span<'k>(cx: &Context<'k>, offsets: &View, row: Value<'k>, entries: &Dim) -> (Value<'k>, Value<'k>) {
    let (source, bound) = (cx.operand(offsets, 1), cx.size(entries));
    let (start, end, limit) = (source.get(row), source.get(row + 1), bound.cast(offsets.dtype));
    let is_last = (row + 2).eq(cx.size(&offsets.shape[0]));
    cx.require(row.eq(0).select(start.eq(0), start.ge(0)), Fault::Offsets, start, bound);
    cx.require(start.le(end) & is_last.select(end.eq(limit), end.le(limit)), Fault::Offsets, end, bound);
    (start.cast(DType::U32), end.cast(DType::U32))
}
