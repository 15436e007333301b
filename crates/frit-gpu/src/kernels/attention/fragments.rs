//! Flash attention in `f16` on cooperative matrices. Their layout is hidden, so scores and sums pass through shared memory,
//! where two threads take each query.

use std::f64::consts::LOG2_E;

use frit_ir::{DType, Dim, Result};

use super::ranges::Ranges;
use super::scalar::current;
use super::softmax::{Score, exp2};
use super::{Attention, Run, Split, Weight};
use crate::kernels::fragments::{CHUNK, Padded};
use crate::kernels::packed::pairs;
use crate::kernels::{Lowering, dividing};
use crate::lang::{FRAGMENT, Lines, Value, WARP};

/// The queries of a workgroup, and the keys of a round.
const TILE: usize = 64;

/// That of the board's rows.
const PITCH: usize = TILE + 4;

/// The sizes of a key and of a value, padded to whole fragments. Nothing if the kernel does not suit.
pub fn heads(l: &Lowering<'_>, attention: &Attention) -> Option<[usize; 2]> {
    let head = |size: &Dim| Some(size.as_usize().filter(|size| (1..=TILE).contains(size))?.next_multiple_of(FRAGMENT));
    let heads = [head(&attention.depth)?, head(&attention.columns)?];
    let bytes =
        heads.iter().chain(&[TILE]).map(|&length| Padded::bytes(TILE, length)).sum::<usize>() + 4 * TILE * PITCH;
    (l.uses_fragments() && bytes <= l.capabilities.shared_bytes).then_some(heads)
}

pub fn lower(l: &mut Lowering<'_>, attention: &Attention, heads: [usize; 2]) -> Result<()> {
    let parts =
        attention.parts_for(2 * l.capabilities.multiprocessors, &(&attention.batch * attention.rows.div_ceil(TILE)));
    // A mask may be the lowest float, which could not be brought to base two.
    let unit = if attention.bias.is_some() { LOG2_E } else { 1.0 };
    attention.in_parts(l, (&parts, TILE), unit, |l, split| launch(l, attention, split, heads, unit))
}

fn launch(l: &mut Lowering<'_>, attention: &Attention, split: &Split, heads: [usize; 2], unit: f64) -> Result<()> {
    let Attention { rows, key_count, depth, columns, scale, mask_level, .. } = attention;
    let grid = [&split.parts, &attention.batch, &rows.div_ceil(TILE)];
    let name = format!("{TILE} x {TILE} tiles of scores on cooperative matrices{}", split.suffix());
    l.launch(&name, TILE / FRAGMENT * WARP, |cx| {
        let (k, [part, batch, tile_row], ranges) = (cx.k, cx.split(cx.k.group(), grid), Ranges::new(cx, attention));
        let (top, half) = (k.thread() / WARP * FRAGMENT, k.thread() % WARP / FRAGMENT);
        let (line, first_row) = (top + k.thread() % FRAGMENT, tile_row * TILE);
        let (row, [keys, values, weights]) =
            (first_row + line, [heads[0], heads[1], TILE].map(|length| Padded::new(cx, TILE, length)));
        let (is_row, seen) = (cx.is_inside(row, rows, TILE), ranges.of_query(batch, row));
        let share = split.share(cx, attention, part, ranges.of_tile(batch, first_row, TILE, WARP).any);
        k.reserve_board(TILE * PITCH);

        let sources = [(&attention.queries, depth), (&attention.keys, depth), (&attention.values, columns)]
            .map(|(view, head)| (cx.operand(view, dividing(head, CHUNK)), head));
        let fetch = |which: usize, [first, end]: [_; 2]| {
            let (source, head) = &sources[which];
            (if which == 2 { values } else { keys }).fetch(source, |[line, at]| {
                let offset = source.locate(&attention.position([batch, line + first, at]));
                (offset, Value::lt(line + first, end) & cx.is_inside(at, head, FRAGMENT))
            })
        };
        // The thread has half of each fragment's row. Gives the column of each of its elements.
        let own = |length: usize| (0..length / 2).map(move |at| half * CHUNK + (at / CHUNK * FRAGMENT + at % CHUNK));
        // Multiplies the warp's rows by a matrix of so many columns, and gives the thread's elements.
        let multiply = |left: &[_], right: &dyn Fn(usize, usize) -> _, length: usize| {
            for column in (0..length).step_by(FRAGMENT) {
                let sums = k.zero_fragment();
                left.iter()
                    .enumerate()
                    .for_each(|(at, &left)| k.multiply_fragments(sums, [left, right(at * FRAGMENT, column)]));
                k.post(sums, top * PITCH + column, PITCH);
            }
            k.barrier();
            Vec::from_iter(own(length).map(|column| k.read_board(line * PITCH + column)))
        };
        let own_rows = |tile, length| {
            Vec::from_iter((0..length).step_by(FRAGMENT).map(|at| Padded::fragment(tile, top, at, Lines::LeftRows)))
        };

        keys.put(fetch(0, [first_row, cx.size(rows)]));
        k.barrier();
        let queries = own_rows(keys, heads[0]);
        k.barrier();
        keys.put(fetch(1, [share.start, share.end]));
        let bias = attention.bias.as_ref().map(|bias| cx.operand(bias, dividing(key_count, 4)));
        let [largest, total] = [f32::MIN, 0.0].map(|initial| k.variable(k.constant(initial)));
        let sums = Vec::from_iter(own(heads[1]).map(|_| k.variable(k.constant(0f32))));
        k.barrier();
        k.repeat(share.start, share.end, TILE, |first_key| {
            let fetched = [fetch(1, [first_key + TILE, share.end]), fetch(2, [first_key, share.end])];
            let products = multiply(&queries, &|at, key| keys.fragment(k.index(key), at, Lines::RightColumns), TILE);
            let numbers = Vec::from_iter(own(TILE).map(|at| first_key + at));
            let biases = bias.as_ref().map(|bias| {
                let read = |&key| {
                    bias.load_or_first(
                        bias.locate(&attention.position([batch, row, key])),
                        is_row & cx.is_inside(key, key_count, TILE),
                    )
                };
                Vec::from_iter(numbers.iter().step_by(bias.lanes).flat_map(read))
            });
            let scores = Vec::from_iter(products.iter().zip(&numbers).enumerate().map(|(at, (&product, &key))| {
                let score = Score::new(
                    product * (scale * LOG2_E / unit),
                    biases.as_ref().map(|biases| biases[at]),
                    *mask_level,
                );
                score.only_if(if attention.has_ranges() {
                    seen.contains(key)
                } else {
                    cx.is_inside(key, key_count, TILE)
                })
            }));
            let best = scores.iter().fold(largest.get(), |best, score| score.raise(best));
            let best = best.fast_max(best.shuffle_xor(FRAGMENT));
            let weight = |score| match bias {
                Some(_) => Score::weight(score, best),
                None => score.counts.select((score.value - best).fast_exp2(), 0.0),
            };
            let (powers, decay) = (Vec::from_iter(scores.into_iter().map(weight)), exp2(largest.get() - best, unit));
            largest.set(best);
            total.set(powers.iter().fold(total.get() * decay, |total, &power| total + power));
            for (at, powers) in powers.chunks(CHUNK).enumerate() {
                weights.store([line, half + 2 * at], &pairs(powers, DType::F16));
            }
            [keys, values].into_iter().zip(fetched).for_each(|(tile, fetched)| tile.put(fetched));
            k.barrier();
            let terms = multiply(
                &own_rows(weights, TILE),
                &|key, at| values.fragment(k.index(key), at, Lines::RightRows),
                heads[1],
            );
            sums.iter().zip(terms).for_each(|(sum, term)| sum.set(sum.get().fma(decay, term)));
            k.barrier();
        });

        let (lanes, total) = (dividing(columns, CHUNK), total.get() + total.get().shuffle_xor(FRAGMENT));
        let sums = current(&sums);
        let run = |(column, sums): (_, &[_])| Run {
            column,
            is_inside: cx.is_inside(column, columns, FRAGMENT),
            sums: sums.to_vec(),
        };
        let runs = Vec::from_iter(own(heads[1]).step_by(lanes).zip(sums.chunks(lanes)).map(run));
        let (sink, weight) = (split.sink(cx, attention, part, lanes), Weight { largest: largest.get(), total });
        k.when(is_row, || attention.write_row((&sink, &ranges), [batch, row], &runs, weight));
        Dim::product(grid)
    })
}
