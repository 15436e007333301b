//! Reductions, normalisation and softmax. The axes that they span count as a row, and a team of threads takes each.

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result, Scalar, Unary};

use super::context::Context;
use super::operand::{Operand, Output};
use super::team::{Team, Teams};
use super::{Lowering, THREADS, wide};
use crate::lang::Value;

/// The most elements of its row that a thread keeps in registers between passes.
const KEPT: usize = 32;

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
    /// The elements that the team takes in one step.
    stride: usize,
    /// For each step, its column, whether that is in the row, and its elements. Empty if the row is read each time.
    kept: Vec<(Value<'k>, Value<'k>, Vec<Value<'k>>)>,
}

fn launch(
    l: &mut Lowering<'_>,
    name: &str,
    axes: &[usize],
    write: impl for<'a, 'k> FnOnce(&Row<'a, 'k>),
) -> Result<()> {
    let x = &l.step.inputs[0];
    let mut order: Vec<_> = (0..x.rank()).collect();
    order.sort_by_key(|axis| (axes.contains(axis), x.strides[*axis] == 1));
    let (x, split) = (x.transpose(&order), x.rank() - axes.len());
    let (rows, length) = (Dim::product(&x.shape[..split]), Dim::product(&x.shape[split..]));
    let is_across = x.strides[..split].last().is_some_and(|stride| *stride == 1);
    let lanes = if is_across || axes.is_empty() { 1 } else { l.row_lanes(&x) };
    let teams = Teams::new(&rows, &length.div_floor(lanes), !is_across, l.capabilities.processors);
    l.launch(&format!("{name}, {} threads for each row", teams.size), THREADS, |cx| {
        let (team, x, stride) = (teams.join(cx, &rows), cx.operand(&x, lanes), teams.size * lanes);
        let mut row = Row { cx, team, x, split, order: &order, length, stride, kept: Vec::new() };
        if let Some(length) = row.length.as_usize().filter(|length| length.div_ceil(teams.size) <= KEPT) {
            for start in (0..length).step_by(stride) {
                let column = row.team.member * lanes + start;
                let is_inside = if start + stride <= length { cx.k.constant(true) } else { column.lt(length) };
                row.kept.push((column, is_inside, row.read(is_inside.select(column, 0))));
            }
        }
        write(&row);
        teams.groups(&rows)
    })
}

impl<'a, 'k> Row<'a, 'k> {
    fn dtype(&self) -> DType {
        wide(self.x.view.dtype)
    }

    fn position(&self, column: Value<'k>) -> [(std::ops::Range<usize>, Value<'k>); 2] {
        [(0..self.split, self.team.row), (self.split..self.order.len(), column)]
    }

    fn read(&self, column: Value<'k>) -> Vec<Value<'k>> {
        self.x.read(&self.position(column)).into_iter().map(|value| value.cast(self.dtype())).collect()
    }

    /// Calls `visit` with each of this thread's accesses, and its first column.
    fn for_each(&self, visit: impl Fn(Value<'k>, &[Value<'k>])) {
        let k = self.cx.k;
        if self.kept.is_empty() {
            let first = self.team.member * self.x.lanes;
            k.repeat(first, self.cx.size(&self.length), self.stride, |column| visit(column, &self.read(column)));
        }
        self.kept.iter().for_each(|(column, is_inside, values)| k.when(*is_inside, || visit(*column, values)));
    }

    /// The whole row's terms, combined.
    fn fold(&self, kind: Reduction, term: impl Fn(Value<'k>) -> Value<'k>) -> Value<'k> {
        let combine = |a: Value<'k>, b| a.binary(kind.binary(), b);
        let total = self.cx.k.variable(self.cx.k.constant(kind.identity(self.x.view.dtype).cast(self.dtype())));
        self.for_each(|_, values| total.set(values.iter().map(|&value| term(value)).fold(total.get(), combine)));
        let total = self.team.exchange.reduce(vec![total.get()], combine)[0];
        if kind != Reduction::Mean {
            return total;
        }
        total
            / if total.dtype().is_float() { self.cx.size(&self.length) } else { self.cx.divisor(&self.length) }
                .cast(total.dtype())
    }

    fn output(&self, lanes: usize) -> Output<'a, 'k> {
        self.cx.rearranged_output(lanes, |view: &View| view.transpose(self.order))
    }

    /// Writes a result of the row's own length.
    fn write_each(&self, result: impl Fn(Value<'k>) -> Value<'k>) {
        let output = self.output(self.x.lanes);
        self.cx.k.return_if(!self.team.is_needed);
        self.for_each(|column, values| {
            output.write(&self.position(column), &values.iter().map(|&value| result(value)).collect::<Vec<_>>());
        });
    }

    /// Writes a result of length 1.
    fn write_one(&self, value: Value<'k>) {
        self.cx.k.when(self.team.is_leader(), || self.output(1).write(&[(0..self.split, self.team.row)], &[value]));
    }
}

pub fn reduce(l: &mut Lowering<'_>, kind: Reduction, axes: &[usize]) -> Result<()> {
    launch(l, "reduction", axes, |row| row.write_one(row.fold(kind, |x| x).cast(row.x.view.dtype)))
}

pub fn normalize(l: &mut Lowering<'_>, axes: &[usize], epsilon: Scalar, center: bool) -> Result<()> {
    launch(l, "normalisation", axes, |row| {
        let mean = center.then(|| row.fold(Reduction::Mean, |x| x));
        let centered = |x| mean.map_or(x, |mean| x - mean);
        let variance = row.fold(Reduction::Mean, |x| centered(x) * centered(x));
        let scale = variance.like(1.0) / (variance + epsilon.to_f64()).unary(Unary::Sqrt);
        row.write_each(|x| centered(x) * scale);
    })
}

pub fn softmax(l: &mut Lowering<'_>, axis: usize, log: bool) -> Result<()> {
    launch(l, "softmax", &[axis], |row| {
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
    launch(l, "search", &[axis], |row| {
        let k = row.cx.k;
        let best = [row.read(k.index(0))[0], k.index(0)].map(|start| k.variable(start));
        row.for_each(|column, values| {
            let candidates = values.iter().enumerate().map(|(lane, &value)| [value, column + lane]);
            let found =
                candidates.fold(best.map(|part| part.get()).to_vec(), |old, new| better(&old, &new, largest, last));
            best.iter().zip(found).for_each(|(part, value)| part.set(value));
        });
        let own = best.map(|part| part.get()).to_vec();
        row.write_one(row.team.exchange.reduce_jointly(own, |old, new| better(old, new, largest, last))[1]);
    })
}
