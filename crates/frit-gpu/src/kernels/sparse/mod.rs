//! Scatters and reductions over the rows of a sparse matrix.
//!
//! Nothing here adds floats atomically. Entries are first grouped by their row, in their own order, and then each row is
//! walked. So a result has the same bits on every run.

mod fold;
mod sort;

use frit_compiler::View;
use frit_ir::{DType, Dim, Expr, Message, Reduction, Result};

use super::context::Context;
use super::indexing::inner_lanes;
use super::ranking::partition_point;
use super::{Lowering, map, stretched, wide};
use crate::lang::{Fault, Value};
use fold::{Fold, Table};
use sort::Groups;

/// A table is worth copying to half its size if its rows are gathered more than this many times.
const OFTEN: usize = 4;

pub fn sort_edges(l: &mut Lowering<'_>, rows: &Dim) -> Result<()> {
    let (targets, outputs) = (&l.step.inputs[0], &l.step.outputs);
    let groups = Groups { offsets: outputs[0].clone(), order: outputs[1].clone() };
    groups.sort(l, |cx, edge| cx.checked_index(cx.operand(targets, 1).get(edge), rows))
}

pub fn scatter(l: &mut Lowering<'_>, axis: usize, combine: Option<Reduction>) -> Result<()> {
    let (x, indices, updates) = (&l.step.inputs[0], &l.step.inputs[1], &l.step.inputs[2]);
    let (length, after) = (&x.shape[axis], axis + indices.rank());
    let groups = Groups::in_scratch(l, Dim::product(&indices.shape), length);
    groups.sort(l, |cx, entry| cx.checked_index(cx.operand(indices, 1).get(entry), length))?;
    let order: Vec<_> = (axis..after).chain(0..axis).chain(after..updates.rank()).collect();
    let (lanes, inner) = inner_lanes(l, x, axis);
    let shape = [&Dim::product(&x.shape[..axis]), length, &inner];
    update(l, "scatter by rows", (&groups, combine), (updates.transpose(&order), indices.rank()), (shape, lanes))
}

pub fn scatter_elements(l: &mut Lowering<'_>, axis: usize, combine: Option<Reduction>) -> Result<()> {
    let (x, indices, updates) = (&l.step.inputs[0], &l.step.inputs[1], &l.step.inputs[2]);
    let count = Dim::product(&x.shape);
    let groups = Groups::in_scratch(l, Dim::product(&indices.shape), &count);
    groups.sort(l, |cx, entry| {
        let mut coordinates = cx.unravel(entry, &indices.shape);
        coordinates[axis] = cx.checked_index(cx.operand(indices, 1).get(entry), &x.shape[axis]);
        coordinates.into_iter().zip(&x.shape).fold(cx.k.index(0), |flat, (at, length)| flat * cx.size(length) + at)
    })?;
    let shape = [&Dim::ONE, &count, &Dim::ONE];
    update(l, "scatter by elements", (&groups, combine), (updates.clone(), updates.rank()), (shape, 1))
}

/// Writes the step's first input, seen as `[outer, rows, inner]`, with each row's updates. The first `axes` axes of those
/// number the entries.
fn update(
    l: &mut Lowering<'_>,
    name: &str,
    (groups, combine): (&Groups, Option<Reduction>),
    (updates, axes): (View, usize),
    (shape, lanes): ([&Dim; 3], usize),
) -> Result<()> {
    let (x, expr) = (&l.step.inputs[0], Expr::identity(updates.dtype));
    let fold = combine.map(|kind| Fold {
        kind,
        expr: &expr,
        tables: vec![Table { view: updates.clone(), axes, indices: Some(groups.order.clone()) }],
        offsets: &groups.offsets,
        entries: groups.order.shape[0].clone(),
        width: shape[0] * shape[2],
        lanes,
    });
    let pieces = fold.as_ref().map_or(Ok(None), |fold| fold.pieces(l))?;
    l.for_each(name, (&Dim::product(shape), lanes), |cx, at| {
        let [outer, row, inner] = cx.split(at, shape);
        let ((start, end), column) = (groups.span(cx, row), outer * cx.size(shape[2]) + inner);
        let old = cx.operand(x, lanes).read_flat(at);
        let new = match &fold {
            Some(fold) => fold.row(cx, pieces.as_ref(), ((start, end), column), Some(old)),
            None => cx.k.guarded(start.lt(end), &old, || {
                let entry = cx.operand(&groups.order, 1).get(end - 1);
                cx.operand(&updates, lanes).read(&[(0..axes, entry), (axes..updates.rank(), column)])
            }),
        };
        cx.output(lanes).write_flat(at, &new);
    })
}

pub fn segment_reduce(l: &mut Lowering<'_>, kind: Reduction) -> Result<()> {
    let (x, offsets) = (&l.step.inputs[0], &l.step.inputs[1]);
    let tables = vec![Table { view: x.clone(), axes: 1, indices: None }];
    segments(l, kind, (offsets, x.shape[0].clone()), &Expr::identity(x.dtype), (tables, None))
}

pub fn aggregate(l: &mut Lowering<'_>, kind: Reduction, message: &Message) -> Result<()> {
    let (offsets, inputs, output) = (&l.step.inputs[0], &l.step.inputs[1..], &l.step.outputs[0]);
    let mut lengths = message.operands().map(|(position, indices)| &inputs[indices.unwrap_or(position)].shape[0]);
    let entries = lengths.find(|length| **length != 1).cloned().unwrap_or(Dim::ONE);
    let table = |(position, indices): (usize, Option<usize>)| Table {
        view: stretched(&inputs[position], &[&inputs[position].shape[..1], &output.shape[1..]].concat()),
        axes: 1,
        indices: indices.map(|at| inputs[at].clone()),
    };
    let tables = || message.operands().map(table).collect::<Vec<_>>();
    let (narrow, x) = (l.storage(output), &inputs[0]);
    let is_plain =
        message.gathered == [true] && message.expr == Expr::identity(DType::F32) && kind != Reduction::Product;
    if !is_plain || narrow.size() >= l.storage(x).size() {
        return segments(l, kind, (offsets, entries), &message.expr, (tables(), None));
    }
    // The result is stored in 16 bits, but the table is not. A copy that is pays if each row is gathered often.
    l.choose(&entries, &x.shape[0] * OFTEN, |l, is_rare| {
        let (mut tables, originals) = (tables(), (!is_rare).then(tables));
        if !is_rare {
            let copy = View { dtype: DType::F32, ..l.scratch(narrow, &x.shape) };
            map::map(l, &message.expr, std::slice::from_ref(x), &copy)?;
            tables[0].view = copy;
        }
        segments(l, kind, (offsets, entries.clone()), &message.expr, (tables, originals))
    })
}

pub fn entry_rows(l: &mut Lowering<'_>, entries: &Dim) -> Result<()> {
    let offsets = &l.step.inputs[0];
    let rows = &offsets.shape[0] - 1;
    // With no rows there is still one thread, since the single offset cannot be both zero and the number of entries.
    l.for_each("rows of entries", (&rows.maximum(entries).maximum(1), 1), |cx, at| {
        let (k, source) = (cx.k, cx.operand(offsets, 1));
        cx.require(cx.size(&rows).gt(0), Fault::Offsets, at, cx.size(entries));
        k.when(at.lt(cx.size(&rows)), || _ = span(cx, offsets, at, entries));
        k.return_if(at.ge(cx.size(entries)));
        let next_row = partition_point(k, (k.index(1), cx.size(&rows)), |row| source.get(row).cast(DType::U32).le(at));
        cx.output(1).write_flat(at, &[next_row - 1]);
    })
}

/// Combines `expr` of the tables over the entries of each row.
///
/// Tables that are 16-bit copies come with their originals. An element may have overflowed in its copy, so a total that
/// is not finite is found again from those.
fn segments(
    l: &mut Lowering<'_>,
    kind: Reduction,
    (offsets, entries): (&View, Dim),
    expr: &Expr,
    (tables, originals): (Vec<Table>, Option<Vec<Table>>),
) -> Result<()> {
    let (output, dtype) = (&l.step.outputs[0], expr.dtype());
    let (lanes, width) = inner_lanes(l, output, 0);
    let fold = Fold { kind, expr, tables, offsets, entries, width, lanes };
    let pieces = fold.pieces(l)?;
    let exact =
        originals.map(|tables| Fold { tables, entries: fold.entries.clone(), width: fold.width.clone(), ..fold });
    l.for_each("segment reduction", (&Dim::product(&output.shape), lanes), |cx, at| {
        let [row, column] = cx.split(at, [&output.shape[0], &fold.width]);
        let (start, end) = span(cx, offsets, row, &fold.entries);
        let (target, position) = (cx.output(lanes), [(0..1, row), (1..output.rank(), column)]);
        let ahead = target.read_ahead(&position, |view| view.strides.last().is_some_and(|stride| *stride == 0));
        let mut totals = fold.row(cx, pieces.as_ref(), ((start, end), column), None);
        if let Some(exact) = &exact {
            let are_finite = totals.iter().fold(cx.k.constant(true), |all, total| all & total.is_finite());
            totals = cx.k.guarded(!are_finite, &totals, || exact.row(cx, None, ((start, end), column), None));
        }
        let count = (end - start).max(1).cast(wide(dtype));
        let totals = totals.into_iter().map(|total| if kind == Reduction::Mean { total / count } else { total });
        target.write_with(&position, &totals.map(|total| total.cast(dtype)).collect::<Vec<_>>(), &ahead);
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
