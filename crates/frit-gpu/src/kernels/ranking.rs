//! Sorting by ranks, where each element works out its own place.
//!
//! The first pass counts within short *runs*. Each later one merges many runs into one: an element's place is the sum of
//! the places that it would have in each, which a binary search finds.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result};

use super::Lowering;
use super::rows::compare;
use super::scan::with_axis_last;
use crate::lang::{Builder, Value};

/// The length of the first runs.
pub const FIRST_RUN: usize = 256;

/// The runs that a pass merges.
pub const MERGED: usize = 32;

/// The first of the positions from `start` to `end` where `is_before` is false, if it is true at all earlier ones.
pub fn partition_point<'k>(
    k: &'k Builder,
    (start, end): (Value<'k>, Value<'k>),
    is_before: impl FnOnce(Value<'k>) -> Value<'k>,
) -> Value<'k> {
    let [low, high] = [start, end].map(|bound| k.variable(bound));
    k.repeat(0, u32::BITS, 1, |_| {
        let (start, end) = (low.get(), high.get());
        k.break_if(start.ge(end));
        let middle = (start + end) / 2;
        let goes_up = is_before(middle);
        low.set(goes_up.select(middle + 1, start));
        high.set(goes_up.select(end, middle));
    });
    low.get()
}

/// One pass over a line of `length` places. Only the first `kept` of each run of `run` places hold elements.
pub struct Merge<'k> {
    pub length: Value<'k>,
    pub run: Value<'k>,
    pub kept: Value<'k>,
}

impl<'k> Merge<'k> {
    /// For the element at `own`: where its merged run starts, and its rank there. `is_before` tells if the element at
    /// another place comes before it.
    pub fn rank(&self, own: Value<'k>, is_before: impl FnOnce(Value<'k>) -> Value<'k>) -> (Value<'k>, Value<'k>) {
        let (k, first) = (own.builder(), own / self.run / MERGED * MERGED);
        let rank = k.variable(k.index(0));
        k.repeat(first, (first + MERGED).min((self.length - 1) / self.run + 1), 1, |other| {
            let start = other * self.run;
            let end = start + self.kept.min(self.length - start);
            rank.set(rank.get() + partition_point(k, (start, end), is_before) - start);
        });
        (first * self.run, rank.get())
    }
}

/// Calls `pass` for each pass that a line of `length` needs, with the length of the runs that it merges and whether it is
/// the last. The first pass has runs of 1.
pub fn passes(
    l: &mut Lowering<'_>,
    (length, run): (&Dim, usize),
    pass: &impl Fn(&mut Lowering<'_>, usize, bool) -> Result<()>,
) -> Result<()> {
    let next = if run == 1 { FIRST_RUN } else { run.saturating_mul(MERGED) };
    if i32::try_from(next).is_err() {
        return pass(l, run, true);
    }
    l.choose(length, next, |l, is_last| {
        pass(l, run, is_last)?;
        if is_last { Ok(()) } else { passes(l, (length, next), pass) }
    })
}

/// Of two buffers that take turns, the one that the pass over runs of this length writes. It reads the other.
pub fn turn(run: usize) -> usize {
    (run * MERGED / FIRST_RUN).checked_ilog(MERGED).map_or(0, |pass| pass as usize % 2)
}

/// Only the best `count` of a run go on to the next pass.
pub fn top_k(l: &mut Lowering<'_>, axis: usize, count: &Dim, largest: bool) -> Result<()> {
    let (x, output) = (with_axis_last(&l.step.inputs[0], axis), with_axis_last(&l.step.outputs[0], axis));
    let (last, length) = (x.rank() - 1, &x.shape[x.rank() - 1]);
    let lines = Dim::product(&x.shape[..last]);
    let turns: [View; 2] = [(); 2].map(|()| l.scratch(DType::U32, &x.shape));
    passes(l, (length, 1), &|l, run, is_last| {
        let (kept, name) = (count.minimum(run), if run == 1 { "ranking by counting" } else { "merging runs" });
        let grid = [&lines, &length.div_ceil(run), if run == 1 { &Dim::ONE } else { &kept }];
        l.for_each(name, (&Dim::product(grid), 1), |cx, at| {
            let (k, [line, own_run, own], length) = (cx.k, cx.split(at, grid), cx.size(length));
            let (source, position) = (cx.operand(&x, 1), |at| [(0..last, line), (last..last + 1, at)]);
            let is_before = |other, own, value| {
                let rival = source.read(&position(other))[0];
                let (is_better, is_level) = if largest { compare(rival, value) } else { compare(value, rival) };
                is_better | is_level & Value::lt(other, own)
            };
            let (element, (start, rank)) = if run == 1 {
                let (start, rank) = (own_run / FIRST_RUN * FIRST_RUN, k.variable(k.index(0)));
                let value = source.read(&position(own_run))[0];
                k.repeat(start, (start + FIRST_RUN).min(length), 1, |other| {
                    rank.set(rank.get() + is_before(other, own_run, value).cast(DType::U32));
                });
                (own_run, (start, rank.get()))
            } else {
                // With these as parameters, all the passes are one kernel.
                let merge = Merge { length, run: cx.parameter(&run.into()), kept: cx.parameter(&kept) };
                let (ranked, own) = (cx.operand(&turns[1 - turn(run)], 1), own_run * merge.run + own);
                k.return_if(own.ge(length));
                let element = ranked.read(&position(own))[0];
                let value = source.read(&position(element))[0];
                (element, merge.rank(own, |other| is_before(ranked.read(&position(other))[0], element, value)))
            };
            let target = cx.operand(if is_last { &output } else { &turns[turn(run)] }, 1);
            k.when(rank.lt(cx.size(count)), || target.write(&position(start + rank), &[element]));
        })
    })
}
