//! Reductions, normalization and softmax. The axes that they span count as a row, and a team of threads takes each.
//!
//! A few long rows would leave the device idle, so they are cut into parts with a team for each. The same template then
//! writes several launches: each takes the earlier folds from memory, and does the next one for its own part.

use std::cell::Cell;

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result, Scalar, Unary};

use super::context::Context;
use super::operand::{Ahead, Operand, Output};
use super::reducer::Reducer;
use super::team::{Team, Teams};
use super::{Lowering, THREADS, wide};
use crate::Language;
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
    parts: &'a Dim,
    /// The elements of each part but the last.
    length: &'a Dim,
    /// For each fold, `[rows, parts]` of each of its totals.
    partial: &'a [Vec<View>],
}

/// The step's input, as rows.
struct Rows<'a> {
    name: &'a str,
    /// With the spanned axes last.
    x: View,
    /// The first of those.
    split: usize,
    order: Vec<usize>,
    count: Dim,
    length: Dim,
    lanes: usize,
    /// Whether a row's result has length 1.
    is_reduced: bool,
}

/// An access that a thread keeps in registers.
struct Kept<'k> {
    column: Value<'k>,
    is_inside: Value<'k>,
    /// The epilogue's operands that are the same in every row.
    ahead: Ahead<'k>,
}

/// One thread's share of a row.
struct Row<'a, 'k> {
    cx: &'a Context<'k>,
    rows: &'a Rows<'a>,
    x: &'a Operand<'a, 'k>,
    output: &'a Output<'a, 'k>,
    team: Team<'a, 'k>,
    /// The threads of the team.
    size: usize,
    number: Value<'k>,
    part: Value<'k>,
    phase: Option<&'a Phase<'a>>,
    /// The folds so far.
    folds: Cell<usize>,
    /// Each access with its elements. Empty if the row is read each time.
    kept: Vec<(&'a Kept<'k>, Vec<Value<'k>>)>,
}

/// Adds the launches of `write`, which does `folds` of a row, with totals of these types, and then writes its result.
fn launch(
    l: &mut Lowering<'_>,
    name: &str,
    (axes, folds): (&[usize], &[&[DType]]),
    write: impl for<'a, 'k> Fn(&Row<'a, 'k>),
) -> Result<()> {
    let (x, multiprocessors) = (&l.step.inputs[0], l.capabilities.multiprocessors);
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.sort_by_key(|axis| (axes.contains(axis), x.strides[*axis] == 1));
    let is_reduced = l.step.outputs[0].shape != x.shape;
    let (x, split) = (x.transpose(&order), x.rank() - axes.len());
    let (count, length) = (Dim::product(&x.shape[..split]), Dim::product(&x.shape[split..]));
    let is_across = x.strides[..split].last().is_some_and(|stride| *stride == 1);
    let lanes = if is_across || axes.is_empty() { 1 } else { l.row_lanes(&x) };
    let teams = Teams::new(&count, &length.div_floor(lanes), !is_across, multiprocessors);
    let rows = Rows { name, x, split, order, count, length, lanes, is_reduced };

    let stride = teams.size * lanes;
    let to_fill = Dim::from(4 * multiprocessors * THREADS / teams.size).div_floor(rows.count.maximum(1));
    let wanted = to_fill.minimum(rows.length.div_floor(stride * LEAST_STEPS));
    l.choose(&wanted, LEAST_PARTS - 1, |l, is_whole| {
        if is_whole {
            // Weights that are read ahead shorten a brief launch, and take registers that a long one needs for more rows.
            let groups = teams.groups(&rows.count);
            return l
                .choose(&groups, 2 * multiprocessors, |l, is_brief| rows.launch(l, (teams, is_brief), None, &write));
        }
        let length = rows.length.div_ceil(stride).div_ceil(wanted.maximum(1)).maximum(1) * stride;
        let parts = rows.length.div_ceil(&length);
        let mut scratch = |&dtype: &DType| l.scratch(dtype, &[rows.count.clone(), parts.clone()]);
        let partial: Vec<_> = folds.iter().map(|totals| totals.iter().map(&mut scratch).collect()).collect();
        (0..=folds.len()).try_for_each(|fold| {
            let parts = if fold == folds.len() && is_reduced { &Dim::ONE } else { &parts };
            rows.launch(l, (teams, false), Some(&Phase { fold, parts, length: &length, partial: &partial }), &write)
        })
    })
}

impl Rows<'_> {
    fn launch(
        &self,
        l: &mut Lowering<'_>,
        (teams, reads_ahead): (Teams, bool),
        phase: Option<&Phase<'_>>,
        write: &impl for<'a, 'k> Fn(&Row<'a, 'k>),
    ) -> Result<()> {
        let (parts, size) = (phase.map_or(&Dim::ONE, |phase| phase.parts), teams.size);
        let (count, share) = (parts * &self.count, if phase.is_some() { "part" } else { "row" });
        l.launch(&format!("{}, {size} threads for each {share}", self.name), THREADS, |cx| {
            let (x, team) = (&cx.operand(&self.x, self.lanes), teams.join(cx, &count));
            let lanes = if self.is_reduced { 1 } else { self.lanes };
            let output = &cx.rearranged_output(lanes, |view| view.transpose(&self.order));
            let kept =
                if phase.is_some() { Vec::new() } else { self.kept(cx, (output, reads_ahead), (team.member, size)) };
            cx.await_earlier_launches();
            let [part, number] =
                if *parts == 1 { [cx.k.index(0), team.row] } else { cx.split(team.row, [parts, &self.count]) };
            let folds = Cell::new(0);
            let mut row = Row { cx, rows: self, x, output, team, size, number, part, phase, folds, kept: Vec::new() };
            row.kept = kept.iter().map(|kept| (kept, row.read(kept.is_inside.select(kept.column, 0)))).collect();
            write(&row);
            teams.groups(&count)
        })
    }

    /// The accesses of a member of a team of this size, if they are few enough to stay in registers.
    fn kept<'k>(
        &self,
        cx: &Context<'k>,
        (output, reads_ahead): (&Output<'_, 'k>, bool),
        (member, size): (Value<'k>, usize),
    ) -> Vec<Kept<'k>> {
        let length = self.length.as_usize().filter(|length| length.div_ceil(size) <= KEPT).unwrap_or(0);
        let is_shared = |view: &View| {
            let is_weight = cx.lowering.program.weight(view).is_some();
            reads_ahead && is_weight && !self.is_reduced && view.strides[..self.split].iter().all(|stride| *stride == 0)
        };
        let access = |start: usize| {
            let column = member * self.lanes + start;
            let is_inside = if start + size * self.lanes <= length { cx.k.constant(true) } else { column.lt(length) };
            let ahead = output.read_ahead(&[(self.split..self.order.len(), is_inside.select(column, 0))], is_shared);
            Kept { column, is_inside, ahead }
        };
        (0..length).step_by(size * self.lanes).map(access).collect()
    }
}

impl<'k> Row<'_, 'k> {
    fn dtype(&self) -> DType {
        wide(self.x.view.dtype)
    }

    fn position(&self, column: Value<'k>) -> [(std::ops::Range<usize>, Value<'k>); 2] {
        [(0..self.rows.split, self.number), (self.rows.split..self.rows.order.len(), column)]
    }

    fn read(&self, column: Value<'k>) -> Vec<Value<'k>> {
        self.x.read(&self.position(column)).into_iter().map(|value| value.cast(self.dtype())).collect()
    }

    /// Calls `visit` with the first column of each of this thread's accesses, its elements, and what has been read ahead.
    fn for_each(&self, visit: impl Fn(Value<'k>, &[Value<'k>], &Ahead<'k>)) {
        let (k, length) = (self.cx.k, self.cx.size(&self.rows.length));
        if self.kept.is_empty() {
            let own = self.phase.map_or(length, |phase| self.cx.size(phase.length));
            let (first, end) = (self.part * own + self.team.member * self.x.lanes, (self.part * own + own).min(length));
            k.repeat(first, end, self.size * self.x.lanes, |column| visit(column, &self.read(column), &Vec::new()));
        }
        self.kept.iter().for_each(|(kept, values)| k.when(kept.is_inside, || visit(kept.column, values, &kept.ahead)));
    }

    /// The totals that `add` makes of `initial` with each element and its column. `combine` joins those of two parts of the row.
    fn join(
        &self,
        initial: Vec<Value<'k>>,
        add: impl Fn(&[Value<'k>], Value<'k>, Value<'k>) -> Vec<Value<'k>>,
        combine: impl Fn(&[Value<'k>], &[Value<'k>]) -> Vec<Value<'k>>,
    ) -> Vec<Value<'k>> {
        let (cx, fold) = (self.cx, self.folds.replace(self.folds.get() + 1));
        if self.phase.is_some_and(|phase| phase.fold < fold) {
            return initial;
        }
        let totals: Vec<_> = initial.iter().map(|&value| cx.k.variable(value)).collect();
        let current = || totals.iter().map(|total| total.get()).collect::<Vec<_>>();
        let set = |new: Vec<_>| totals.iter().zip(new).for_each(|(total, new)| total.set(new));
        match self.phase.filter(|phase| phase.fold > fold).map(|phase| &phase.partial[fold]) {
            Some(partial) => {
                cx.k.repeat(self.team.member, cx.size(&partial[0].shape[1]), self.size, |part| {
                    let read = |view| cx.operand(view, 1).read(&[(0..1, self.number), (1..2, part)]);
                    set(combine(&current(), &Vec::from_iter(partial.iter().flat_map(read))));
                });
            }
            None => self.for_each(|column, values, _| {
                values.iter().enumerate().for_each(|(lane, &value)| set(add(&current(), value, column + lane)));
            }),
        }
        let joined = self.team.exchange.reduce_jointly(current(), &combine);
        if let Some(phase) = self.phase.filter(|phase| phase.fold == fold) {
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
        let reducer = Reducer::new(kind, self.x.view.dtype);
        let total = self.join(
            vec![reducer.identity(self.cx.k)],
            |total, value, _| vec![reducer.combine(total[0], reducer.total_of(term(value)))],
            |a, b| vec![reducer.combine(a[0], b[0])],
        )[0];
        if kind == Reduction::Mean { self.mean(total) } else { reducer.result(total) }
    }

    /// A sum over the row's length.
    fn mean(&self, sum: Value<'k>) -> Value<'k> {
        let length = &self.rows.length;
        sum / if sum.dtype().is_float() { self.cx.size(length) } else { self.cx.divisor(length) }.cast(sum.dtype())
    }

    /// Runs `write` where `condition` holds, if this is the launch that writes the results.
    fn when_writing(&self, condition: Value<'k>, write: impl FnOnce()) {
        if self.phase.is_none_or(|phase| phase.fold == phase.partial.len()) {
            self.cx.k.when(condition, write);
        }
    }

    /// Writes a result of the row's own length.
    fn write_each(&self, result: impl Fn(Value<'k>) -> Value<'k>) {
        self.when_writing(self.team.is_needed, || {
            self.for_each(|column, values, ahead| {
                let results: Vec<_> = values.iter().map(|&value| result(value)).collect();
                self.output.write_with(&self.position(column), &results, ahead);
            });
        });
    }

    /// Writes a result of length 1.
    fn write_one(&self, value: Value<'k>) {
        self.when_writing(self.team.is_leader(), || self.output.write(&[(0..self.rows.split, self.number)], &[value]));
    }
}

pub fn reduce(l: &mut Lowering<'_>, kind: Reduction, axes: &[usize]) -> Result<()> {
    let total = Reducer::new(kind, l.step.inputs[0].dtype).dtype();
    launch(l, "reduction", (axes, &[&[total]]), |row| row.write_one(row.fold(kind, |x| x).cast(row.x.view.dtype)))
}

/// Centering takes the corrected two-pass algorithm of Chan, Golub and LeVeque. The first pass sums differences from the
/// row's first element, so a constant row gives exactly 0. The second also measures the error of that mean.
pub fn normalize(l: &mut Lowering<'_>, axes: &[usize], epsilon: Scalar, center: bool) -> Result<()> {
    fn scale(variance: Value<'_>, epsilon: Scalar) -> Value<'_> {
        variance.like(1.0) / (variance + epsilon.to_f64()).unary(Unary::Sqrt)
    }
    let dtype = wide(l.step.inputs[0].dtype);
    if !center {
        return launch(l, "normalization", (axes, &[&[dtype]]), |row| {
            let scale = scale(row.fold(Reduction::Mean, |x| x * x), epsilon);
            row.write_each(|x| x * scale);
        });
    }
    launch(l, "normalization", (axes, &[&[dtype], &[dtype; 2]]), |row| {
        let first = row.read(row.cx.k.index(0))[0];
        let share = row.mean(first.like(1.0));
        let rough = first + row.fold(Reduction::Sum, |x| x - first) * share;
        let sums = row.join(
            vec![first.like(0.0); 2],
            |sums, x, _| vec![sums[0] + (x - rough), (x - rough).fma(x - rough, sums[1])],
            |a, b| vec![a[0] + b[0], a[1] + b[1]],
        );
        let error = sums[0] * share;
        let scale = scale((sums[1] * share - error * error).max(0.0), epsilon);
        row.write_each(|x| (x - rough - error) * scale);
    })
}

pub fn softmax(l: &mut Lowering<'_>, axis: usize, log: bool) -> Result<()> {
    let (dtype, trusts_infinities) = (l.step.inputs[0].dtype, l.capabilities.language == Language::Cuda);
    let totals =
        [if trusts_infinities { wide(dtype) } else { Reducer::new(Reduction::Max, dtype).dtype() }, wide(dtype)];
    launch(l, "softmax", (&[axis], &[&totals[..1], &totals[1..]]), |row| {
        let largest = if trusts_infinities {
            // A NaN that the maximum drops still spoils the sum.
            let lowest = vec![row.cx.k.constant(Reduction::Max.identity(wide(dtype)))];
            row.join(lowest, |most, x, _| vec![most[0].fast_max(x)], |a, b| vec![a[0].fast_max(b[0])])[0]
        } else {
            row.fold(Reduction::Max, |x| x)
        };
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
    let totals = [wide(l.step.inputs[0].dtype), DType::U32];
    launch(l, "search", (&[axis], &[&totals]), |row| {
        let first = row.cx.k.index(0);
        let add = |best: &[_], value, at| better(best, &[value, at], largest, last);
        let best = row.join(vec![row.read(first)[0], first], add, |a, b| better(a, b, largest, last));
        row.write_one(best[1]);
    })
}
