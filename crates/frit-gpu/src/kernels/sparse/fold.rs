//! Combines the terms of a row's entries, in an order that depends on the offsets alone.
//!
//! A thread walks one row for a few columns. So that a long row does not hold up the rest, an earlier launch combines
//! each *piece* of the entries that lies inside one, and the row's threads then take whole pieces at a time.

use frit_compiler::View;
use frit_ir::{DType, Dim, Expr, Reduction, Result};

use crate::kernels::Lowering;
use crate::kernels::context::Context;
use crate::kernels::operand::Operand;
use crate::kernels::ranking::partition_point;
use crate::kernels::reducer::Reducer;
use crate::lang::{Fault, Value, Variable};

/// The entries of a piece, which starts at a multiple of this.
const PIECE: usize = 256;

/// A row with more entries than this is long.
const LONG: usize = 2 * PIECE;

/// The terms whose loads are under way together. Two and eight are both slower.
const BATCH: usize = 4;

/// One argument of the terms.
pub struct Table {
    /// Its first `axes` axes number its rows, and the rest its columns.
    pub view: View,
    pub axes: usize,
    /// Which row each entry reads, if not its own.
    pub indices: Option<View>,
}

pub struct Fold<'a> {
    pub kind: Reduction,
    /// An entry's term, from its rows of the tables.
    pub expr: &'a Expr,
    pub tables: Vec<Table>,
    pub offsets: &'a View,
    pub entries: Dim,
    /// The columns of a row, and those of a thread.
    pub width: Dim,
    pub lanes: usize,
}

/// The totals of one thread's columns.
struct Totals<'k> {
    reducer: Reducer,
    lanes: Vec<Variable<'k>>,
}

impl<'k> Totals<'k> {
    fn get(&self) -> Vec<Value<'k>> {
        self.lanes.iter().map(|total| total.get()).collect()
    }

    fn results(&self) -> Vec<Value<'k>> {
        self.lanes.iter().map(|total| self.reducer.result(total.get())).collect()
    }

    /// Adds the totals that `terms` gives for the positions from `start` to `end`, which it gets several at a time.
    fn add(&self, (start, end): (Value<'k>, Value<'k>), terms: impl FnOnce(&[Value<'k>]) -> Vec<Vec<Value<'k>>>) {
        start.builder().repeat(start, end, BATCH, |first| {
            let positions: Vec<_> = (0..BATCH).map(|step| (first + step).min(end - 1)).collect();
            for (step, terms) in terms(&positions).into_iter().enumerate() {
                for (total, term) in self.lanes.iter().zip(terms) {
                    let old = total.get();
                    let new = self.reducer.combine(old, term);
                    total.set(if step == 0 { new } else { (first + step).lt(end).select(new, old) });
                }
            }
        });
    }
}

impl Fold<'_> {
    fn reducer(&self) -> Reducer {
        Reducer::new(self.kind, self.expr.dtype())
    }

    fn totals<'k>(&self, cx: &Context<'k>, initial: Option<Vec<Value<'k>>>) -> Totals<'k> {
        let reducer = self.reducer();
        let start = |lane: usize| initial.as_ref().map_or(reducer.identity(cx.k), |all| reducer.total_of(all[lane]));
        Totals { reducer, lanes: (0..self.lanes).map(|lane| cx.k.variable(start(lane))).collect() }
    }

    /// The terms of some entries, as totals. No branch parts their loads: bad indices are reported after all of them.
    fn terms<'k>(&self, cx: &Context<'k>, entries: &[Value<'k>], column: Value<'k>) -> Vec<Vec<Value<'k>>> {
        let (mut args, mut checks) = (vec![Vec::new(); entries.len()], Vec::new());
        for Table { view, axes, indices } in &self.tables {
            let (source, length) = (cx.operand(view, self.lanes), Dim::product(&view.shape[..*axes]));
            let indices: Option<Operand<'_, 'k>> = indices.as_ref().map(|view| cx.operand(view, 1));
            for (&entry, args) in entries.iter().zip(&mut args) {
                let (row, is_valid) = indices.as_ref().map_or((entry, cx.k.constant(true)), |indices| {
                    let index = indices.get(entry);
                    let (row, is_valid) = cx.wrapped_index(index, &length);
                    checks.push((is_valid, index, cx.size(&length)));
                    (row, is_valid)
                });
                let offset = source.locate(&[(0..*axes, row), (*axes..view.rank(), column)]);
                args.push(source.load_or_first(offset, is_valid));
            }
        }
        let are_valid = checks.iter().fold(cx.k.constant(true), |all, &(is_valid, ..)| all & is_valid);
        cx.k.when(!are_valid, || {
            checks.into_iter().for_each(|(is_valid, index, bound)| cx.require(is_valid, Fault::Index, index, bound));
        });
        let total_of = |term| self.reducer().total_of(term);
        args.iter().map(|args| cx.evaluate(self.expr, args, self.lanes).into_iter().map(total_of).collect()).collect()
    }

    /// Adds the launch that combines the pieces of long rows, and gives their totals. There may be too few entries for any.
    pub fn pieces(&self, l: &mut Lowering<'_>) -> Result<Option<View>> {
        if self.entries.is_at_most(&LONG.into()) {
            return Ok(None);
        }
        let shape = [self.entries.div_floor(PIECE).maximum(1), self.width.clone()];
        let pieces = l.scratch(self.reducer().dtype(), &shape);
        l.choose(&self.entries, LONG, |l, are_few| {
            let count = if are_few { return Ok(()) } else { Dim::product(&shape) };
            l.for_each("pieces of long rows", (&count, self.lanes), |cx, at| {
                let (k, [piece, column], offsets) =
                    (cx.k, cx.split(at, [&shape[0], &shape[1]]), cx.operand(self.offsets, 1));
                let (offset, first) = (|row| offsets.get(row).cast(DType::U32), piece * PIECE);
                let last_bound = cx.size(&(&self.offsets.shape[0] - 1));
                let next_row = partition_point(k, (k.index(1), last_bound), |row| offset(row).le(first));
                let (start, end) = (offset(next_row - 1), offset(next_row));
                k.return_if(end.lt(first + PIECE) | (end - start).le(LONG));
                let totals = self.totals(cx, None);
                totals.add((first, first + PIECE), |entries| self.terms(cx, entries, column));
                cx.operand(&pieces, self.lanes).write_flat(at, &totals.get());
            })
        })?;
        Ok(Some(pieces))
    }

    /// `initial`, or else the identity, combined with the terms of the row that has this span of the entries.
    pub fn row<'k>(
        &self,
        cx: &Context<'k>,
        pieces: Option<&View>,
        ((start, end), column): ((Value<'k>, Value<'k>), Value<'k>),
        initial: Option<Vec<Value<'k>>>,
    ) -> Vec<Value<'k>> {
        let (k, totals) = (cx.k, self.totals(cx, initial));
        let walk = |span| totals.add(span, |entries| self.terms(cx, entries, column));
        let Some(pieces) = pieces else {
            walk((start, end));
            return totals.results();
        };
        let (is_long, first, last) = ((end - start).gt(LONG), (start + (PIECE - 1)) / PIECE, end / PIECE);
        // A long row goes round twice: for the entries before its pieces, and for those after them.
        k.repeat(0, is_long.select(k.index(2), 1), 1, |round| {
            let is_head = is_long & round.eq(0);
            walk((round.eq(0).select(start, last * PIECE), is_head.select(first * PIECE, end)));
            k.when(is_head, || {
                let source = cx.operand(pieces, self.lanes);
                totals.add((first, last), |all| {
                    all.iter().map(|&piece| source.read(&[(0..1, piece), (1..2, column)])).collect()
                });
            });
        });
        totals.results()
    }
}
