//! Running totals along one axis.

use frit_compiler::View;
use frit_ir::{Dim, Reduction, Result};

use super::reducer::Reducer;
use super::team::Exchange;
use super::{Lowering, THREADS};

/// The elements that a thread takes in a long line.
const RUN: usize = 8;

/// A line of up to this length is one thread's work.
const SHORT: usize = 128;

pub fn with_axis_last(view: &View, axis: usize) -> View {
    view.transpose(&(0..view.rank()).filter(|&other| other != axis).chain([axis]).collect::<Vec<_>>())
}

pub fn scan(l: &mut Lowering<'_>, kind: Reduction, x: &View, output: &View, axis: usize) -> Result<()> {
    let (x, output, last) = (with_axis_last(x, axis), with_axis_last(output, axis), x.rank() - 1);
    l.choose(&x.shape[last], SHORT, |l, is_short| {
        if !is_short {
            return in_blocks(l, kind, &x, &output);
        }
        l.for_each("scan, a thread for each line", (&Dim::product(&x.shape[..last]), 1), |cx, line| {
            let (source, target, reducer) = (cx.operand(&x, 1), cx.operand(&output, 1), Reducer::new(kind, x.dtype));
            let total = cx.k.variable(reducer.identity(cx.k));
            cx.k.repeat(0, cx.size(&x.shape[last]), 1, |at| {
                let position = [(0..last, line), (last..last + 1, at)];
                total.set(reducer.combine(total.get(), reducer.total_of(source.read(&position)[0])));
                target.write(&position, &[reducer.result(total.get())]);
            });
        })
    })
}

/// A workgroup takes each block of a line. One pass finds the blocks' totals, and the next starts each from those before it.
fn in_blocks(l: &mut Lowering<'_>, kind: Reduction, x: &View, output: &View) -> Result<()> {
    let reducer = Reducer::new(kind, x.dtype);
    let (last, dtype, function) = (x.rank() - 1, reducer.dtype(), kind.binary());
    let (lines, length) = (Dim::product(&x.shape[..last]), &x.shape[last]);
    let blocks = length.div_ceil(THREADS * RUN);
    let totals = l.scratch(dtype, &[&lines * &blocks]);
    [false, true].into_iter().try_for_each(|is_final| {
        l.launch("scan in blocks", THREADS, |cx| {
            let (k, [line, block]) = (cx.k, cx.split(cx.k.group(), [&lines, &blocks]));
            let (source, totals, team) = (cx.operand(x, 1), cx.operand(&totals, 1), Exchange::new(cx, THREADS, 1));
            let identity = reducer.identity(k);
            let place = |step: usize| {
                let at = (block * THREADS + k.thread()) * RUN + step;
                (at.lt(cx.size(length)), [(0..last, line), (last..last + 1, at)])
            };
            let mut running = vec![identity];
            for (is_inside, position) in (0..RUN).map(place) {
                let value = k.guarded(is_inside, &[identity], || vec![reducer.total_of(source.read(&position)[0])])[0];
                running.push(running[running.len() - 1].binary(function, value));
            }
            if !is_final {
                let total = team.reduce(vec![running[RUN]], |a, b| a.binary(function, b));
                k.when(k.thread().eq(0), || totals.write_flat(k.group(), &total));
                return &lines * &blocks;
            }

            let earlier = k.variable(identity);
            k.repeat(k.thread(), block, THREADS, |other| {
                earlier.set(earlier.get().binary(function, totals.get(k.group() - block + other)));
            });
            let earlier = team.reduce(vec![earlier.get()], |a, b| a.binary(function, b))[0];
            // Each round doubles the number of threads that `inclusive` spans.
            let (board, mut inclusive) = (k.shared(dtype, THREADS), running[RUN]);
            let from_below = |value, distance: usize| {
                k.barrier();
                board.set(k.thread(), value);
                k.barrier();
                k.thread().ge(distance).select(board.get((k.thread() - distance) % THREADS), identity)
            };
            for distance in (0..THREADS.ilog2()).map(|round| 1 << round) {
                inclusive = from_below(inclusive, distance).binary(function, inclusive);
            }
            let (before, target) = (earlier.binary(function, from_below(inclusive, 1)), cx.operand(output, 1));
            for (step, (is_inside, position)) in (0..RUN).map(place).enumerate() {
                k.when(is_inside, || {
                    target.write(&position, &[reducer.result(before.binary(function, running[step + 1]))])
                });
            }
            &lines * &blocks
        })
    })
}
