//! Flash attention in `f16` on cooperative matrices. Their layout is hidden, so scores pass through the board, where two
//! threads take each query. The sums stay in their fragments until some query's weights must be rescaled, which is rare.

use std::f64::consts::LOG2_E;

use frit_ir::{DType, Dim, Result};

use super::ranges::Ranges;
use super::rounds::SLACK;
use super::scalar::current;
use super::softmax::{Score, exp2};
use super::{Attention, Run, Split, Weight};
use crate::kernels::packed::pairs;
use crate::kernels::padded::{CHUNK, Padded};
use crate::kernels::{Lowering, dividing};
use crate::lang::{FRAGMENT, Fragment, Lines, Value, WARP};

/// The largest head.
const MOST_HEAD: usize = 128;

/// The shape of a kernel.
#[derive(Clone, Copy)]
pub struct Plan {
    /// The sizes of a key and of a value, padded to whole fragments.
    heads: [usize; 2],
    /// The queries of a workgroup.
    rows: usize,
    /// The keys of a round.
    tile: usize,
}

/// Those that suit the step and the device.
pub fn plans(l: &Lowering<'_>, attention: &Attention) -> Vec<Plan> {
    let head =
        |size: &Dim| Some(size.as_usize().filter(|size| (1..=MOST_HEAD).contains(size))?.next_multiple_of(FRAGMENT));
    let Some(heads) = head(&attention.depth).zip(head(&attention.columns)).filter(|_| l.uses_fragments()) else {
        return Vec::new();
    };
    let plans = [(64, 32), (128, 32), (64, 64)].map(|(rows, tile)| Plan { heads: heads.into(), rows, tile });
    plans.into_iter().filter(|plan| plan.shared_bytes() <= l.capabilities.shared_bytes).collect()
}

impl Plan {
    /// That of the board's rows.
    fn pitch(self) -> usize {
        self.tile + 4
    }

    fn shared_bytes(self) -> usize {
        let tiles = self.heads.iter().map(|&head| Padded::bytes(self.tile, head)).sum::<usize>();
        tiles + Padded::bytes(self.rows, self.tile) + 4 * self.rows * self.pitch() + 16
    }

    pub fn lower(self, l: &mut Lowering<'_>, attention: &Attention) -> Result<()> {
        let groups = &attention.batch * attention.rows.div_ceil(self.rows);
        let parts = attention.parts_for(2 * l.capabilities.multiprocessors, &groups);
        // A mask may be the lowest float, which could not be brought to base two.
        let unit = if attention.bias.is_some() { LOG2_E } else { 1.0 };
        attention.in_parts(l, (&parts, self.tile), unit, |l, split| self.launch(l, attention, split, unit))
    }

    fn launch(self, l: &mut Lowering<'_>, attention: &Attention, split: &Split, unit: f64) -> Result<()> {
        let (Attention { rows, key_count, depth, columns, scale, mask_level, .. }, Self { heads, tile, .. }) =
            (attention, self);
        let (grid, pitch) = ([&split.parts, &attention.batch, &rows.div_ceil(self.rows)], self.pitch());
        let name = format!("{} x {tile} tiles of scores on cooperative matrices{}", self.rows, split.suffix());
        l.launch(&name, self.rows / FRAGMENT * WARP, |cx| {
            let (k, [part, batch, tile_row]) = (cx.k, cx.split(cx.k.group(), grid));
            let (top, half) = (k.thread() / WARP * FRAGMENT, k.thread() % WARP / FRAGMENT);
            let (line, first_row) = (top + k.thread() % FRAGMENT, tile_row * self.rows);
            let (row, ranges) = (first_row + line, Ranges::new(cx, attention));
            let (is_row, seen) = (cx.is_inside(row, rows, self.rows), ranges.of_query(batch, row));
            let share = split.share(cx, attention, part, ranges.of_tile(batch, first_row, self.rows, WARP).any);
            let ([keys, values], weights) =
                (heads.map(|head| Padded::new(cx, tile, head)), Padded::new(cx, self.rows, tile));
            // The first key of the latest round in which a query's largest score has moved.
            let moved = k.shared(DType::U32, 1);
            k.reserve_board(self.rows * pitch);

            let sources = [(&attention.queries, depth), (&attention.keys, depth), (&attention.values, columns)]
                .map(|(view, head)| (cx.operand(view, dividing(head, CHUNK)), head));
            let fetch = |which: usize, [first, end]: [_; 2], left: usize| {
                let ((source, head), target) = (&sources[which], [weights, keys, values][which]);
                target.fetch(source, |[line, at]| {
                    let offset = source.locate(&attention.position([batch, line + first, at + left]));
                    let is_column = cx.is_inside(at + left, head, if which == 0 { tile } else { FRAGMENT });
                    (offset, Value::lt(line + first, end) & is_column)
                })
            };
            let own_rows = |length| {
                Vec::from_iter((0..length).step_by(FRAGMENT).map(|at| weights.fragment(top, at, Lines::LeftRows)))
            };
            // The thread has half of each fragment's row. Gives the column of each of its elements.
            let own =
                |length: usize| (0..length / 2).map(move |at| half * CHUNK + (at / CHUNK * FRAGMENT + at % CHUNK));
            let cross_board = |fragments: &[Fragment]| {
                fragments.iter().enumerate().for_each(|(at, &own)| k.post(own, top * pitch + at * FRAGMENT, pitch));
                k.barrier();
                Vec::from_iter(own(fragments.len() * FRAGMENT).map(|column| k.read_board(line * pitch + column)))
            };

            let pieces = (0..heads[0]).step_by(tile).map(|left| (left, fetch(0, [first_row, cx.size(rows)], left)));
            let (pieces, mut queries) = (Vec::from_iter(pieces), Vec::new());
            keys.put(fetch(1, [share.start, share.end], 0));
            moved.set(0, share.start);
            for (left, piece) in pieces {
                weights.put(piece);
                k.barrier();
                queries.extend(own_rows(tile.min(heads[0] - left)));
                k.barrier();
            }

            let bias = attention.bias.as_ref().map(|bias| cx.operand(bias, dividing(key_count, 4)));
            let [largest, total, decay] = [f32::MIN, 0.0, 1.0].map(|initial| k.variable(k.constant(initial)));
            let sums = Vec::from_iter(own(heads[1]).map(|_| k.variable(k.constant(0f32))));
            let recent = Vec::from_iter((0..heads[1] / FRAGMENT).map(|_| k.zero_fragment()));
            let collect = |factor: Value<'_>| {
                for (fragments, sums) in recent.chunks(tile / FRAGMENT).zip(sums.chunks(tile / 2)) {
                    sums.iter()
                        .zip(cross_board(fragments))
                        .for_each(|(sum, term)| sum.set((sum.get() + term) * factor));
                    fragments.iter().for_each(|&own| k.clear_fragment(own));
                    k.barrier();
                }
            };
            // Adds the values of the round before the one at `first_key`, if there was one.
            let add_values = |first_key: Value<'_>| {
                k.when(first_key.gt(share.start), || {
                    let earlier = first_key - tile;
                    k.when(moved.get(0).eq(earlier) & earlier.gt(share.start), || collect(decay.get()));
                    for (at, left) in own_rows(tile).into_iter().enumerate() {
                        for (column, &sums) in recent.iter().enumerate() {
                            let right = values.fragment(k.index(at * FRAGMENT), column * FRAGMENT, Lines::RightRows);
                            k.multiply_fragments(sums, [left, right]);
                        }
                    }
                });
            };

            let last = k.variable(share.start);
            k.repeat(share.start, share.end, tile, |first_key| {
                let fetched = [fetch(1, [first_key + tile, share.end], 0), fetch(2, [first_key, share.end], 0)];
                let numbers = Vec::from_iter(own(tile).map(|at| first_key + at));
                let biases = bias.as_ref().map(|bias| {
                    let read = |&key| {
                        let offset = bias.locate(&attention.position([batch, row, key]));
                        bias.load_or_first(offset, is_row & cx.is_inside(key, key_count, tile))
                    };
                    Vec::from_iter(numbers.iter().step_by(bias.lanes).flat_map(read))
                });
                add_values(first_key);
                let products = Vec::from_iter((0..tile).step_by(FRAGMENT).map(|key| {
                    let sums = k.zero_fragment();
                    for (at, &left) in queries.iter().enumerate() {
                        k.multiply_fragments(
                            sums,
                            [left, keys.fragment(k.index(key), at * FRAGMENT, Lines::RightColumns)],
                        );
                    }
                    sums
                }));
                let scores = Vec::from_iter(cross_board(&products).into_iter().enumerate().map(|(at, product)| {
                    let (bias, key) = (biases.as_ref().map(|biases| biases[at]), numbers[at]);
                    let is_seen =
                        if attention.has_ranges() { seen.contains(key) } else { cx.is_inside(key, key_count, tile) };
                    Score::new(product * (scale * LOG2_E / unit), bias, *mask_level).only_if(is_seen)
                }));

                let (old, best) = (largest.get(), scores.iter().fold(largest.get(), |best, score| score.raise(best)));
                let best = best.fast_max(best.shuffle_xor(FRAGMENT));
                decay.set(1.0);
                k.when((old + SLACK - best).lt(0.0), || {
                    decay.set(exp2(old - best, unit));
                    largest.set(best);
                    moved.set(0, first_key);
                });
                let weight = |score| match bias {
                    Some(_) => Score::weight(score, largest.get()),
                    None => score.counts.select((score.value - largest.get()).fast_exp2(), 0.0),
                };
                let powers = Vec::from_iter(scores.into_iter().map(weight));
                total.set(powers.iter().fold(total.get() * decay.get(), |total, &power| total + power));
                for (at, powers) in powers.chunks(CHUNK).enumerate() {
                    weights.store([line, half + 2 * at], &pairs(powers, DType::F16));
                }
                [keys, values].into_iter().zip(fetched).for_each(|(tile, fetched)| tile.put(fetched));
                last.set(first_key + tile);
                k.barrier();
            });
            add_values(last.get());
            collect(k.constant(1f32));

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
}
