//! Writing new rows into a KV cache.

use frit_ir::{DType, Dim, Result};

use super::Lowering;
use super::context::Context;
use super::indexing::inner_lanes;
use crate::lang::{Fault, Value};

pub fn cache_update(l: &mut Lowering<'_>, axis: usize, truncates: bool) -> Result<()> {
    let (cache, rows, output) = (&l.step.inputs[0], &l.step.inputs[1], &l.step.outputs[0]);
    let ((lanes, inner), planes) = (inner_lanes(l, output, axis), Dim::product(&output.shape[..axis]));
    let rank = output.rank();
    if cache == output && !truncates {
        return l.for_each("cache update in place", (&Dim::product(&rows.shape), lanes), |cx, at| {
            let [plane, row, column] = cx.split(at, [&planes, &rows.shape[axis], &inner]);
            let position =
                [(0..axis, plane), (axis..axis + 1, first_row(cx, axis, plane) + row), (axis + 1..rank, column)];
            cx.output(lanes).write(&position, &cx.operand(rows, lanes).read_flat(at));
        });
    }
    l.for_each("cache update", (&Dim::product(&output.shape), lanes), |cx, at| {
        let [plane, row, column] = cx.split(at, [&planes, &output.shape[axis], &inner]);
        let position = |row| [(0..axis, plane), (axis..axis + 1, row), (axis + 1..rank, column)];
        let (first, held) = (first_row(cx, axis, plane), cx.size(&cache.shape[axis]));
        let (old, new) = (cx.operand(cache, lanes), cx.operand(rows, lanes));
        let is_kept = row.lt(if truncates { held.min(first) } else { held });
        let values = cx.k.guarded(is_kept, &vec![old.zero(); lanes], || old.read(&position(row)));
        // A row before the first wraps around.
        let is_new = (row - first).lt(cx.size(&rows.shape[axis]));
        cx.output(lanes).write_flat(at, &cx.k.guarded(is_new, &values, || new.read(&position(row - first))));
    })
}

/// Where a plane's new rows go. If they don't fit, the thread records a fault and ends.
fn first_row<'k>(cx: &Context<'k>, axis: usize, plane: Value<'k>) -> Value<'k> {
    let step = cx.lowering.step;
    let (rows, starts, length) = (&step.inputs[1], &step.inputs[2], cx.size(&step.outputs[0].shape[axis]));
    let sequence = match starts.shape[0] == 1 {
        true => cx.k.index(0),
        false => plane / cx.divisor(&Dim::product(&rows.shape[1..axis])),
    };
    let start = cx.operand(starts, 1).get(sequence);
    let [count, bound] = [cx.size(&rows.shape[axis]), length].map(|size| size.cast(DType::I64));
    let culprit = start.lt(0).select(start, start + count - 1);
    cx.require(count.lt(1) | start.ge(0) & (bound - count).ge(start), Fault::Index, culprit, length);
    start.max(0).min(bound).cast(DType::U32)
}
