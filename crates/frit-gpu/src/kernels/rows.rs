//! Reductions, normalisation and softmax. The axes that they span count as a row, and a team of threads takes each.
//!
//! A few long rows would leave the device idle, so they are cut into parts with a team for each. The same template then
//! writes several launches: each takes the earlier folds from memory, and does the next one for its own part.

use std::cell::Cell;

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result, Scalar, Unary};

use super::context::Context;
use super::operand::{Operand, Output};
use super::team::{Team, Teams};
use super::{Lowering, THREADS, wide};
use crate::lang::Value;

/// The most elements of its row that a thread keeps in registers between passes.
const KEPT: usize = 32;

/// The fewest accesses of a thread in a part of a row.
const LEAST_STEPS: usize = 8;

/// Fewer parts than this save less than their launches cost.
const LEAST_PARTS: usize = 4;

/// The launch that is being written, of those for rows in parts.
struct Phase<'a> {
    /// The fold that it does. The last launch does none, and writes the results.
    fold: usize,
    /// The elements of each part but the last.
    length: &'a Dim,
    /// For each fold, `[rows, parts]` of its values and of their positions.
    partial: &'a [[View; 2]],
}

/// One thread's share of a row.
struct Row<'a, 'k> {
    cx: &'a Context<'k>,
    team: Team<'a, 'k>,
    /// With the spanned axes last.
    x: Operand<'a, 'k>,
    /// The first of those.
    split: usize,
    order: &'a [usize],
    length: Dim,
    number: Value<'k>,
    part: Value<'k>,
    phase: Option<Phase<'a>>,
    /// The folds so far.
    folds: Cell<usize>,
    /// The elements that the team takes in one step.
    stride: usize,
    /// For each step, its column, whether that is in the row, and its elements. Empty if the row is read each time.
    kept: Vec<(Value<'k>, Value<'k>, Vec<Value<'k>>)>,
}

/// Adds the launches of `write`, which does this many `folds` of a row and then writes its result.
fn launch(
    l: &mut Lowering<'_>,
    name: &str,
    (axes, folds): (&[usize], usize),
    write: impl for<'a, 'k> Fn(&Row<'a, 'k>),
) -> Result<()> {
    let x = &l.step.inputs[0];
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.sort_by_key(|axis| (axes.contains(axis), x.strides[*axis] == 1));
    let is_reduced = l.step.outputs[0].shape != x.shape;
    let (x, split) = (x.transpose(&order), x.rank() - axes.len());
    let (rows, length) = (Dim::product(&x.shape[..split]), Dim::product(&x.shape[split..]));
    let is_across = x.strides[..split].last().is_some_and(|stride| *stride == 1);
    let lanes = if is_across || axes.is_empty() { 1 } else { l.row_lanes(&x) };
    let teams = Teams::new(&rows, &length.div_floor(lanes), !is_across, l.capabilities.processors);
    let stride = teams.size * lanes;
    let add = |l: &mut Lowering<'_>, parts: &Dim, phase: Option<Phase<'_>>| {
        let name = format!("{name}, {} threads for each {}", teams.size, if phase.is_some() { "part" } else { "row" });
        l.launch(&name, THREADS, |cx| {
            let (team, x, length) = (teams.join(cx, &(parts * &rows)), cx.operand(&x, lanes), length.clone());
            let [part, number] =
                if *parts == 1 { [cx.k.index(0), team.row] } else { cx.split(team.row, [parts, &rows]) };
            let (folds, kept) = Default::default();
            let mut row = Row { cx, team, x, split, order: &order, length, number, part, phase, folds, stride, kept };
            row.keep(teams.size);
            write(&row);
            teams.groups(&(parts * &rows))
        })
    };
    let to_fill = Dim::from(4 * l.capabilities.processors * THREADS / teams.size).div_floor(rows.maximum(1));
    let wanted = to_fill.minimum(length.div_floor(stride * LEAST_STEPS));
    l.choose(&wanted, LEAST_PARTS - 1, |l, is_whole| {
        if is_whole {
            return add(l, &Dim::ONE, None);
        }
        let own = length.div_ceil(stride).div_ceil(wanted.maximum(1)).maximum(1) * stride;
        let parts = length.div_ceil(&own);
        let mut scratch = |dtype| l.scratch(dtype, &[rows.clone(), parts.clone()]);
        let partial: Vec<_> = (0..folds).map(|_| [wide(x.dtype), DType::U32].map(&mut scratch)).collect();
        (0..=folds).try_for_each(|fold| {
            let parts = if fold == folds && is_reduced { &Dim::ONE } else { &parts };
            add(l, parts, Some(Phase { fold, length: &own, partial: &partial }))
        })
    })
}

impl<'a, 'k> Row<'a, 'k> {
    fn dtype(&self) -> DType {
        wide(self.x.view.dtype)
    }

    fn position(&self, column: Value<'k>) -> [(std::ops::Range<usize>, Value<'k>); 2] {
        [(0..self.split, self.number), (self.split..self.order.len(), column)]
    }

    fn read(&self, column: Value<'k>) -> Vec<Value<'k>> {
        self.x.read(&self.position(column)).into_iter().map(|value| value.cast(self.dtype())).collect()
    }

    /// Reads this thread's share into registers, if it is short enough in a team of this size.
    fn keep(&mut self, size: usize) {
        let is_short = |length: &usize| length.div_ceil(size) <= KEPT && self.phase.is_none();
        let length = self.length.as_usize().filter(is_short).unwrap_or(0);
        for start in (0..length).step_by(self.stride) {
            let column = self.team.member * self.x.lanes + start;
            let is_inside = if start + self.stride <= length { self.cx.k.constant(true) } else { column.lt(length) };
            self.kept.push((column, is_inside, self.read(is_inside.select(column, 0))));
        }
    }

    /// Calls `visit` with each of this thread's accesses, and its first column.
    fn for_each(&self, visit: impl Fn(Value<'k>, &[Value<'k>])) {
        let (k, length) = (self.cx.k, self.cx.size(&self.length));
        if self.kept.is_empty() {
            let own = self.phase.as_ref().map_or(length, |phase| self.cx.size(phase.length));
            let (first, end) = (self.part * own + self.team.member * self.x.lanes, (self.part * own + own).min(length));
            k.repeat(first, end, self.stride, |column| visit(column, &self.read(column)));
        }
        self.kept.iter().for_each(|(column, is_inside, values)| k.when(*is_inside, || visit(*column, values)));
    }

    /// `initial` joined with the `term` of each element and its column. Those have a value, and may have a position.
    fn join(
        &self,
        initial: Vec<Value<'k>>,
        term: impl Fn(Value<'k>, Value<'k>) -> Vec<Value<'k>>,
        combine: impl Fn(&[Value<'k>], &[Value<'k>]) -> Vec<Value<'k>>,
    ) -> Vec<Value<'k>> {
        let (cx, fold) = (self.cx, self.folds.replace(self.folds.get() + 1));
        if self.phase.as_ref().is_some_and(|phase| phase.fold < fold) {
            return initial;
        }
        let totals: Vec<_> = initial.iter().map(|&value| cx.k.variable(value)).collect();
        let current = || totals.iter().map(|total| total.get()).collect::<Vec<_>>();
        let add = |term: Vec<_>| totals.iter().zip(combine(&current(), &term)).for_each(|(total, new)| total.set(new));
        match self.phase.as_ref().filter(|phase| phase.fold > fold).map(|phase| &phase.partial[fold][..totals.len()]) {
            Some(partial) => {
                cx.k.repeat(self.team.member, cx.size(&partial[0].shape[1]), self.stride / self.x.lanes, |part| {
                    add(partial
                        .iter()
                        .flat_map(|view| cx.operand(view, 1).read(&[(0..1, self.number), (1..2, part)]))
                        .collect());
                });
            }
            None => self.for_each(|column, values| {
                values.iter().enumerate().for_each(|(lane, &value)| add(term(value, column + lane)));
            }),
        }
        let joined = self.team.exchange.reduce_jointly(current(), &combine);
        if let Some(phase) = self.phase.as_ref().filter(|phase| phase.fold == fold) {
            cx.k.when(self.team.is_leader(), || {
                for (&value, view) in joined.iter().zip(&phase.partial[fold]) {
                    cx.operand(view, 1).write(&[(0..1, self.number), (1..2, self.part)], &[value]);
                }
            });
        }
        joined
    }

    /// The whole row's terms, combined.
    fn fold(&self, kind: Reduction, term: impl Fn(Value<'k>) -> Value<'k>) -> Value<'k> {
        let identity = self.cx.k.constant(kind.identity(self.x.view.dtype).cast(self.dtype()));
        let total =
            self.join(vec![identity], |value, _| vec![term(value)], |a, b| vec![a[0].binary(kind.binary(), b[0])])[0];
        if kind != Reduction::Mean {
            return total;
        }
        total
            / if total.dtype().is_float() { self.cx.size(&self.length) } else { self.cx.divisor(&self.length) }
                .cast(total.dtype())
    }

    /// Whether this launch is the one that writes the results.
    fn is_last(&self) -> bool {
        self.phase.as_ref().is_none_or(|phase| phase.fold == phase.partial.len())
    }

    fn output(&self, lanes: usize) -> Output<'a, 'k> {
        self.cx.rearranged_output(lanes, |view: &View| view.transpose(self.order))
    }

    /// Writes a result of the row's own length.
    fn write_each(&self, result: impl Fn(Value<'k>) -> Value<'k>) {
        if !self.is_last() {
            return;
        }
        let output = self.output(self.x.lanes);
        self.cx.k.return_if(!self.team.is_needed);
        self.for_each(|column, values| {
            output.write(&self.position(column), &values.iter().map(|&value| result(value)).collect::<Vec<_>>());
        });
    }

    /// Writes a result of length 1.
    fn write_one(&self, value: Value<'k>) {
        if self.is_last() {
            self.cx.k.when(self.team.is_leader(), || self.output(1).write(&[(0..self.split, self.number)], &[value]));
        }
    }
}

pub fn reduce(l: &mut Lowering<'_>, kind: Reduction, axes: &[usize]) -> Result<()> {
    launch(l, "reduction", (axes, 1), |row| row.write_one(row.fold(kind, |x| x).cast(row.x.view.dtype)))
}

pub fn normalize(l: &mut Lowering<'_>, axes: &[usize], epsilon: Scalar, center: bool) -> Result<()> {
    launch(l, "normalisation", (axes, 1 + usize::from(center)), |row| {
        let mean = center.then(|| row.fold(Reduction::Mean, |x| x));
        let centered = |x| mean.map_or(x, |mean| x - mean);
        let variance = row.fold(Reduction::Mean, |x| centered(x) * centered(x));
        let scale = variance.like(1.0) / (variance + epsilon.to_f64()).unary(Unary::Sqrt);
        row.write_each(|x| centered(x) * scale);
    })
}

pub fn softmax(l: &mut Lowering<'_>, axis: usize, log: bool) -> Result<()> {
    launch(l, "softmax", (&[axis], 2), |row| {
        let largest = row.fold(Reduction::Max, |x| x);
        let sum = row.fold(Reduction::Sum, |x| (x - largest).unary(Unary::Exp));
        let (shift, scale) = (sum.unary(Unary::Log), sum.like(1.0) / sum);
        row.write_each(|x| if log { x - largest - shift } else { (x - largest).unary(Unary::Exp) * scale });
    })
}

/// Whether `a` is above `b`, and whether they are level, in the order where NaN is above every number.
pub fn compare<'k>(a: Value<'k>, b: Value<'k>) -> (Value<'k>, Value<'k>) {
    let (are_numbers, are_nan) = (!a.is_nan() & !b.is_nan(), a.is_nan() & b.is_nan());
    (are_numbers & a.gt(b) | a.is_nan() & !b.is_nan(), are_numbers & a.eq(b) | are_nan)
}

pub fn arg_reduce(l: &mut Lowering<'_>, axis: usize, largest: bool, last: bool) -> Result<()> {
    /// The better of two pairs of a value and its position.
    fn better<'k>(old: &[Value<'k>], new: &[Value<'k>], largest: bool, last: bool) -> Vec<Value<'k>> {
        let (is_above, is_level) = compare(new[0], old[0]);
        let is_beyond = if largest { is_above } else { !old[0].is_nan() & (new[0].is_nan() | new[0].lt(old[0])) };
        let wins = is_beyond | is_level & if last { new[1].gt(old[1]) } else { new[1].lt(old[1]) };
        vec![wins.select(new[0], old[0]), wins.select(new[1], old[1])]
    }
    launch(l, "search", (&[axis], 1), |row| {
        let first = row.cx.k.index(0);
        let best =
            row.join(vec![row.read(first)[0], first], |value, at| vec![value, at], |a, b| better(a, b, largest, last));
        row.write_one(best[1]);
    })
}
