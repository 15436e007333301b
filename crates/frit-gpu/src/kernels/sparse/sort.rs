//! Groups entries by their rows, in their own order.
//!
//! It is a counting sort whose atomics hand out each row's places in no fixed order. [Ranking](crate::kernels::ranking)
//! then sorts each row, and its later passes return at once unless a row is long enough to need them.

use frit_compiler::View;
use frit_ir::{DType, Dim, Reduction, Result};

use crate::kernels::context::Context;
use crate::kernels::ranking::{FIRST_RUN, MERGED, Merge, passes, turn};
use crate::kernels::{Lowering, scan};
use crate::lang::{Atomic, Value};

const NAME: &str = "counting sort";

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
        // `rows` has the row of each place. The entries' tickets are spent before their buffer's turn comes.
        let [rows, tickets, unordered] = [(); 3].map(|()| l.scratch(DType::U32, &self.order.shape));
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
            cx.operand(&unordered, 1).write_flat(start + ticket, &[entry]);
            cx.operand(&rows, 1).write_flat(start + ticket, &[row]);
            cx.k.when(ticket.eq(FIRST_RUN), || {
                _ = cx.memory(&longest, DType::U32, 1).atomic(Atomic::Max, 0, end - start)
            });
        })?;

        let turns = [tickets, unordered];
        passes(l, (entries, 1), &|l, run, _| {
            l.for_each(if run == 1 { NAME } else { "merging long rows" }, (entries, 1), |cx, place| {
                let (k, source) = (cx.k, cx.operand(&turns[1 - turn(run)], 1));
                let run_length = if run == 1 { k.index(0) } else { cx.parameter(&run.into()) };
                if run > 1 {
                    k.return_if(cx.operand(&longest, 1).read(&[])[0].le(run_length));
                }
                // Entries with bad indices have no places, which leaves the last ones unwritten.
                k.return_if(place.ge(cx.operand(&self.offsets, 1).get(cx.size(&(bounds - 1))).cast(DType::U32)));
                let ((start, end), entry) = (self.span(cx, cx.operand(&rows, 1).get(place)), source.get(place));
                let (length, is_before) = (end - start, |other| source.get(start + other).lt(entry));
                k.return_if(length.le(run_length));
                let ((first, rank), is_done) = if run == 1 {
                    let (first, rank) = ((place - start) / FIRST_RUN * FIRST_RUN, k.variable(k.index(0)));
                    k.repeat(first, (first + FIRST_RUN).min(length), 1, |other| {
                        rank.set(rank.get() + is_before(other).cast(DType::U32));
                    });
                    ((first, rank.get()), length.le(FIRST_RUN))
                } else {
                    let merge = Merge { length, run: run_length, kept: run_length };
                    (merge.rank(place - start, is_before), ((length - 1) / MERGED).lt(run_length))
                };
                for (is_target, target) in [(is_done, &self.order), (!is_done, &turns[turn(run)])] {
                    k.when(is_target, || cx.operand(target, 1).write_flat(start + first + rank, &[entry]));
                }
            })
        })
    }
}
