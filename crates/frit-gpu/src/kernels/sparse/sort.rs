//! Groups entries by their rows, in their own order.
//!
//! It is a counting sort whose atomics hand out each row's places in no fixed order. [Ranking](crate::kernels::ranking)
//! then sorts each row, and its later passes return at once unless a row is long enough to need them.

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result};

use crate::kernels::context::Context;
use crate::kernels::ranking::{FIRST_RUN, MERGED, Merge, passes, turn};
use crate::kernels::{Lowering, THREADS, scan};
use crate::lang::{Atomic, Value};

const NAME: &str = "counting sort";

/// The groups for each SM in a pass that merges.
const MERGING_GROUPS: usize = 6;

/// Row `r` has the entries `order[offsets[r]..offsets[r + 1]]`, in rising order.
pub struct Groups {
    pub offsets: View,
    pub order: View,
}

impl Groups {
    pub fn in_scratch(l: &mut Lowering<'_>, entries: Dim, rows: &Dim) -> Self {
        Self { offsets: l.scratch(DType::U32, &[rows + 1]), order: l.scratch(DType::U32, &[entries]) }
    }

    /// Where a row starts and ends in the order.
    pub fn span<'k>(&self, cx: &Context<'k>, row: Value<'k>) -> (Value<'k>, Value<'k>) {
        let offsets = cx.operand(&self.offsets, 1);
        (offsets.get(row).cast(DType::U32), offsets.get(row + 1).cast(DType::U32))
    }

    /// Fills both. `row_of` checks and gives an entry's row.
    pub fn sort(
        &self,
        l: &mut Lowering<'_>,
        row_of: impl for<'k> Fn(&Context<'k>, Value<'k>) -> Value<'k>,
    ) -> Result<()> {
        let (entries, bounds) = (&self.order.shape[0], &self.offsets.shape[0]);
        let (counts, longest) = (l.scratch(DType::U32, &self.offsets.shape), l.scratch(DType::U32, &[]));
        // Each place gets its entry and its row, in one write.
        let (tickets, placed) =
            (l.scratch(DType::U32, &self.order.shape), l.scratch(DType::U32, &[entries.clone(), 2.into()]));
        let [unordered, rows] = [0, 1].map(|column| placed.slice(1, &column.into(), &Dim::ONE, 1));
        l.for_each(NAME, (bounds, 1), |cx, row| {
            cx.operand(&counts, 1).write_flat(row, &[cx.k.index(0)]);
            cx.k.when(row.eq(0), || cx.operand(&longest, 1).write(&[], &[row]));
        })?;
        l.for_each(NAME, (entries, 1), |cx, entry| {
            let ticket = cx.memory(&counts, DType::U32, 1).atomic(Atomic::Add, row_of(cx, entry) + 1, 1);
            cx.operand(&tickets, 1).write_flat(entry, &[ticket]);
        })?;
        scan::scan(l, Reduction::Sum, &counts, &self.offsets, 0)?;
        l.for_each(NAME, (entries, 1), |cx, entry| {
            let row = row_of(cx, entry);
            let ((start, end), ticket) = (self.span(cx, row), cx.operand(&tickets, 1).get(entry));
            cx.operand(&placed, 2).write(&[(0..1, start + ticket)], &[entry, row]);
            cx.k.when(ticket.eq(FIRST_RUN), || {
                _ = cx.memory(&longest, DType::U32, 1).atomic(Atomic::Max, 0, end - start)
            });
        })?;

        // The tickets are spent before their buffer's turn comes.
        let turns = [tickets, unordered];
        passes(l, (entries, 1), &|l, run, _| {
            let groups = entries.div_ceil(THREADS);
            // A pass that has nothing to do takes as long as its groups do to start.
            let groups =
                if run == 1 { groups } else { groups.minimum(MERGING_GROUPS * l.capabilities.multiprocessors) };
            l.launch(if run == 1 { NAME } else { "merging long rows" }, THREADS, |cx| {
                let (k, run_length) = (cx.k, (run > 1).then(|| cx.parameter(&run.into())));
                if let Some(run_length) = run_length {
                    k.return_if(cx.operand(&longest, 1).read(&[])[0].le(run_length));
                }
                // Entries with bad indices have no places, which leaves the last ones unwritten.
                let places = cx.operand(&self.offsets, 1).get(cx.size(&(bounds - 1))).cast(DType::U32);
                k.repeat(k.group() * THREADS + k.thread(), places, cx.size(&groups) * THREADS, |place| {
                    let span = self.span(cx, cx.operand(&rows, 1).get(place));
                    k.when((span.1 - span.0).gt(run_length.unwrap_or(k.index(0))), || {
                        self.rank(cx, [&turns[1 - turn(run)], &turns[turn(run)]], (place, span), run_length);
                    });
                });
                groups
            })
        })
    }

    /// Moves the entry at `place` to its rank among runs of this length, or else in its first run. If that finishes its
    /// row, it goes to the order, and otherwise to the next pass.
    fn rank<'k>(
        &self,
        cx: &Context<'k>,
        [source, next]: [&View; 2],
        (place, (start, end)): (Value<'k>, (Value<'k>, Value<'k>)),
        run: Option<Value<'k>>,
    ) {
        let (k, source, length) = (cx.k, cx.operand(source, 1), end - start);
        let entry = source.get(place);
        let is_before = |other| source.get(start + other).lt(entry);
        let ((first, rank), is_done) = if let Some(run) = run {
            (Merge { length, run, kept: run }.rank(place - start, is_before), ((length - 1) / MERGED).lt(run))
        } else {
            let (first, rank) = ((place - start) / FIRST_RUN * FIRST_RUN, k.variable(k.index(0)));
            k.repeat(first, (first + FIRST_RUN).min(length), 1, |other| {
                rank.set(rank.get() + is_before(other).cast(DType::U32));
            });
            ((first, rank.get()), length.le(FIRST_RUN))
        };
        for (is_target, target) in [(is_done, &self.order), (!is_done, next)] {
            k.when(is_target, || cx.operand(target, 1).write_flat(start + first + rank, &[entry]));
        }
    }
}
