//! What the kernels for a few rows share: reading each weight once, well before it is needed.
//!
//! The weights don't depend on earlier launches, so a thread fetches its first ones into registers while those still run.

use frit_ir::{DType, Unary};

use super::Layer;
use super::weights::{COLUMNS, Reader, Source};
use crate::kernels::context::Context;
use crate::lang::{Fault, Value, Variable};

/// The registers that a thread fills with weights ahead.
const AHEAD: usize = 64;

/// A thread's way along the depth of one panel.
pub struct Walk<'k> {
    pub panel: Value<'k>,
    /// The row whose expert it takes.
    pub row: Value<'k>,
    /// Its place among the `members` that share the depth.
    pub member: Value<'k>,
    pub members: usize,
    /// The most steps that are fetched ahead. Each is a copy of the code that multiplies.
    pub most_ahead: usize,
}

/// The columns of the result that some threads have.
#[derive(Clone, Copy)]
pub struct Columns<'k> {
    pub first: Value<'k>,
    /// The end of their matrix.
    pub end: Value<'k>,
}

impl Layer<'_> {
    /// The workgroups of one block of rows, if each takes this many panels.
    pub(super) fn groups(&self, panels: usize) -> usize {
        self.passes().map(|sources| sources[0].panel_count().div_ceil(panels)).sum()
    }

    /// Calls `multiply` with the matrices of a workgroup that takes so many `panels`, and with the thread's `own` among
    /// those. Gives the workgroup's columns.
    pub(super) fn with_own_panel<'k>(
        &self,
        (group, panels): (Value<'k>, usize),
        own: Value<'k>,
        multiply: impl Fn(&[Source<'_>], Value<'k>),
    ) -> Columns<'k> {
        let k = group.builder();
        let ([first, end], mut first_group, mut first_column) = ([0; 2].map(|_| k.variable(k.index(0))), 0, 0);
        for sources in self.passes() {
            let count = sources[0].panel_count().div_ceil(panels);
            let is_own = if count == self.groups(panels) { k.constant(true) } else { (group - first_group).lt(count) };
            k.when(is_own, || {
                let panel = (group - first_group) * panels;
                first.set(panel * COLUMNS + first_column);
                end.set(first_column + sources[0].columns);
                multiply(sources, (panel + own).min(sources[0].panel_count() - 1));
            });
            (first_group, first_column) = (first_group + count, first_column + sources[0].columns);
        }
        Columns { first: first.get(), end: end.get() }
    }

    /// Calls `add` with each depth of the walk, and with what each matrix's reader has fetched there.
    ///
    /// It also gets what `prepare` has given for that depth, and for whether the depth exists. Loads return in their order, so
    /// those of `prepare` all start before a round's weights do. Otherwise each would wait for the furthest fetch ahead.
    pub(super) fn stream<'k, T>(
        &self,
        cx: &Context<'k>,
        sources: &[Source<'_>],
        walk: Walk<'k>,
        prepare: impl Fn(Value<'k>, Value<'k>) -> T,
        add: impl Fn(Value<'k>, &[(&Reader<'_, 'k>, Vec<Value<'k>>)], T),
    ) {
        let (k, &Source { depth, lanes, .. }) = (cx.k, &sources[0]);
        let readers: Vec<Reader<'_, '_>> = sources.iter().map(|source| source.reader(cx)).collect();
        let expert = self.experts.map_or(k.index(0), |experts| {
            cx.await_earlier_launches();
            let (index, count) = (cx.operand(experts, 1).get(walk.row), &sources[0].view().shape[0]);
            let (expert, is_valid) = cx.wrapped_index(index, count);
            k.when(!is_valid, || k.fault(Fault::Index, index, cx.size(count)));
            is_valid.select(expert, 0)
        });
        let fetch = |at| Vec::from_iter(readers.iter().map(|reader| reader.fetch(expert, walk.panel, at)));
        let is_inside = |at: Value<'k>, run| if depth.is_multiple_of(run) { k.constant(true) } else { at.lt(depth) };

        // Each round takes a few steps, and fetches those of the next round before it multiplies.
        let (first, stride) = (walk.member * lanes, walk.members * lanes);
        let mut ahead: Vec<Vec<Vec<Variable<'k>>>> = Vec::new();
        for step in 0..depth.div_ceil(stride).clamp(1, walk.most_ahead) {
            if ahead.iter().flatten().map(Vec::len).sum::<usize>() >= AHEAD {
                break;
            }
            let at = first + step * stride;
            let kept = |words: Vec<Value<'k>>| Vec::from_iter(words.into_iter().map(|word| k.variable(word)));
            ahead.push(fetch(is_inside(at, stride).select(at, 0)).into_iter().map(kept).collect());
        }
        if self.experts.is_none() {
            cx.await_earlier_launches();
        }
        let length = ahead.len() * stride;
        let round = |start: Value<'k>| {
            let depths = (0..ahead.len()).map(|step| start + step * stride);
            let prepared = depths.map(|at| (at, prepare(is_inside(at, length).select(at, 0), is_inside(at, length))));
            for ((at, prepared), kept) in Vec::from_iter(prepared).into_iter().zip(&ahead) {
                let words = kept.iter().map(|words| words.iter().map(|word| word.get()).collect());
                let fetched = Vec::from_iter(readers.iter().zip(words));
                if length < depth {
                    k.when((at + length).lt(depth), || {
                        kept.iter().flatten().zip(fetch(at + length).concat()).for_each(|(kept, word)| kept.set(word));
                    });
                }
                k.when(is_inside(at, length), || add(at, &fetched, prepared));
            }
        };
        if length < depth { k.repeat(first, depth, length, round) } else { round(first) }
    }

    /// A row's activations from the depth `at` on, times the norm's gain. Adds their squares to `squares` if there is a norm.
    pub(super) fn activations<'a, 'k>(
        &'a self,
        cx: &'a Context<'k>,
    ) -> impl Fn([Value<'k>; 2], Option<&Variable<'k>>) -> Vec<Value<'k>> + use<'a, 'k> {
        let lanes = self.sources[0].lanes;
        let (x, gain) = (cx.operand(self.x, lanes), self.gain.map(|gain| cx.operand(gain, lanes)));
        let last_row = cx.divisor(self.rows()) - 1;
        move |[row, at], squares| {
            let values = x.read(&[(0..1, row.min(last_row)), (1..2, at)]);
            let Some((gain, squares)) = gain.as_ref().zip(squares) else { return values };
            squares.set(values.iter().fold(squares.get(), |sum, x| x.fma(*x, sum)));
            values.into_iter().zip(gain.read_flat(at)).map(|(x, gain)| x * gain).collect()
        }
    }

    /// Writes one result, from the sum for each matrix of a gate and then, if there is a norm, that of the row's squares.
    pub(super) fn write<'k>(&self, cx: &Context<'k>, [row, column]: [Value<'k>; 2], mut totals: Vec<Value<'k>>) {
        if let Some((epsilon, squares)) = self.settings.norm.and_then(|epsilon| Some((epsilon, totals.pop()?))) {
            let size = (squares / self.sources[0].depth + epsilon.to_f64()).unary(Unary::Sqrt);
            totals.iter_mut().for_each(|total| *total = *total / size);
        }
        let result = self.settings.gate.as_ref().map_or(totals[0], |gate| cx.k.expression(gate, |at| totals[at]));
        cx.output(1).write(&[(0..1, row), (1..2, column)], &[result.cast(DType::F32)]);
    }
}
