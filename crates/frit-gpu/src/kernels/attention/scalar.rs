//! Attention with plain multiply-adds, for heads of any size. Scores and weights are tiled products.

use std::f64::consts::LOG2_E;

use frit_ir::{DType, Dim, Result};

use super::{Attention, Split, Weight};
use crate::kernels::team::Exchange;
use crate::kernels::tile::{Factor, Share, Stage, multiply, pitch};
use crate::kernels::{Lowering, THREADS, dividing};
use crate::lang::{Value, Variable};

/// The queries and the keys of a tile of scores.
const TILE: usize = 64;

/// The rows and the columns of it that one thread has.
const OWN: usize = 4;

/// With no more shared elements than this, a processor runs several groups at once, and they hide each other's waits.
const SHARED_ELEMENTS: usize = 18 << 10;

pub fn current<'k>(variables: &[Variable<'k>]) -> Vec<Value<'k>> {
    variables.iter().map(|variable| variable.get()).collect()
}

pub fn update<'k>(variables: &[Variable<'k>], values: &[Value<'k>]) {
    variables.iter().zip(values).for_each(|(variable, &value)| variable.set(value));
}

/// `exp(score - shift)`.
pub fn exp<'k>(score: Value<'k>, shift: Value<'k>) -> Value<'k> {
    ((score - shift) * LOG2_E).fast_exp2()
}

pub fn lower(l: &mut Lowering<'_>, attention: &Attention) -> Result<()> {
    let groups = &attention.batch * attention.rows.div_ceil(TILE);
    let parts = attention.parts_for(2 * l.capabilities.processors, &groups);
    attention.in_parts(l, (&parts, TILE), LOG2_E, |l, split| launch(l, attention, split))
}

fn launch(l: &mut Lowering<'_>, attention: &Attention, split: &Split) -> Result<()> {
    let Attention { rows, columns, key_count, depth, bias, scale, .. } = attention;
    let [queries, keys] = [&attention.queries, &attention.keys].map(|view| Factor::rows_of(view.clone()));
    let factors = [queries, keys, Factor::columns_of(&attention.values)];

    // A result wider than this is cut into strips, and each computes the scores for itself.
    let width = columns.as_usize().map_or(TILE, |columns| columns.clamp(32, 128).next_power_of_two());
    // A row's threads compare their scores through shared memory if shuffles do not reach across it.
    let exchanged = if l.capabilities.subgroup < TILE / OWN { OWN * THREADS } else { 0 };
    let elements = |step: usize| step * (pitch(TILE) + pitch(width.max(TILE))) + TILE * pitch(TILE) + exchanged;
    let deepest = depth.as_usize().map_or(32, |depth| depth.min(TILE).next_power_of_two());
    let fits = |&step: &usize| step <= deepest && elements(step) <= SHARED_ELEMENTS && l.can_share(elements(step));
    let step = [64, 32, 16].into_iter().find(fits).unwrap_or(8);
    let grid = [&split.parts, &attention.batch, &rows.div_ceil(TILE), &columns.div_ceil(width)];

    l.launch(&format!("{TILE} x {TILE} tiles of scores{}", split.suffix()), THREADS, |cx| {
        let (k, [part, batch, tile_row, strip]) = (cx.k, cx.split(cx.k.group(), grid));
        let (first_row, first_column, zero) = (tile_row * TILE, strip * width, k.index(0));
        let stages =
            [(0, TILE), (1, TILE), (2, width)].map(|(side, lines)| Stage::new(cx, &factors[side], lines, step));
        // Keys and values take turns in `right`.
        let [left, right, weights] = [step * pitch(TILE), step * pitch(width.max(TILE)), TILE * pitch(TILE)]
            .map(|count| k.shared(DType::F32, count));
        let scoring = Share::both(k, [(TILE, OWN), (TILE, OWN)]);
        let summing = Share::both(k, [(TILE, OWN), (width, width * OWN / TILE)]);
        let (row_team, bias) =
            (Exchange::new(cx, TILE / OWN, 1), bias.as_ref().map(|bias| cx.operand(bias, dividing(key_count, OWN))));
        let variables = |count, value: f32| (0..count).map(|_| k.variable(k.constant(value))).collect::<Vec<_>>();
        let (largest, totals, sums) =
            (variables(OWN, f32::NEG_INFINITY), variables(OWN, 0.0), variables(OWN * summing[1].own, 0.0));

        let queries_stay = depth.is_at_most(&step.into());
        let stage_queries =
            |start| stages[0].put(stages[0].fetch([batch, first_row, start], cx.size(depth)), left, zero);
        if queries_stay {
            stage_queries(zero);
        }
        let span = split.span(cx, part, key_count);
        k.repeat(span.0, span.1, TILE, |first_key| {
            let scores = variables(OWN * OWN, 0.0);
            k.repeat(0, cx.size(depth), step, |start| {
                let fetched = stages[1].fetch([batch, first_key, start], cx.size(depth));
                k.barrier();
                if !queries_stay {
                    stage_queries(start);
                }
                stages[1].put(fetched, right, zero);
                k.barrier();
                let mut block = current(&scores);
                multiply(&mut block, scoring, [(left, zero), (right, zero)], step);
                update(&scores, &block);
            });

            let mut scores: Vec<_> = current(&scores).into_iter().map(|score| score * *scale).collect();
            let lanes = bias.as_ref().map_or(1, |bias| bias.lanes);
            for (at, scores) in scores.chunks_mut(lanes).enumerate() {
                let (row, key) =
                    (first_row + scoring[0].line(at * lanes / OWN), first_key + scoring[1].line(at * lanes % OWN));
                let is_key = cx.is_inside(key, key_count, TILE);
                if let Some(bias) = &bias {
                    let offset = bias.locate(&attention.position([batch, row, key]));
                    let terms = bias.load_or_first(offset, is_key & cx.is_inside(row, rows, TILE));
                    scores.iter_mut().zip(terms).for_each(|(score, term)| *score = *score + term);
                }
                scores.iter_mut().for_each(|score| *score = is_key.select(*score, f32::NEG_INFINITY));
            }

            let (old, mut block) = (current(&largest), current(&sums));
            let own =
                scores.chunks(OWN).zip(&old).map(|(scores, &old)| scores.iter().copied().fold(old, Value::fast_max));
            let new = row_team.reduce(own.collect(), Value::fast_max);
            update(&largest, &new);
            for row in 0..OWN {
                // While every score is negative infinity, subtracting the largest would give NaN.
                let shift = new[row].max(f32::MIN);
                let weight = |score| exp(score, shift);
                let (decay, scores) = (weight(old[row]), &mut scores[row * OWN..][..OWN]);
                scores.iter_mut().for_each(|score| *score = weight(*score));
                totals[row].set(scores.iter().fold(totals[row].get() * decay, |total, &score| total + score));
                block[row * summing[1].own..][..summing[1].own].iter_mut().for_each(|sum| *sum = *sum * decay);
            }
            update(&sums, &block);
            if !Dim::ONE.is_at_most(depth) {
                // With no depth, no barrier has passed since the last tile's weights were read.
                k.barrier();
            }
            for key in 0..OWN {
                let column: Vec<_> = scores[key..].iter().step_by(OWN).copied().collect();
                weights.with_lanes(OWN).store(scoring[1].line(key) * (pitch(TILE) / OWN) + scoring[0].thread, &column);
            }

            k.repeat(0, (cx.size(key_count) - first_key).min(TILE), step, |start| {
                let fetched = stages[2].fetch([batch, first_column, first_key + start], cx.size(key_count));
                k.barrier();
                stages[2].put(fetched, right, zero);
                k.barrier();
                let mut block = current(&sums);
                multiply(&mut block, summing, [(weights, start * pitch(TILE)), (right, zero)], step);
                update(&sums, &block);
            });
        });

        let (totals, lanes) = (row_team.reduce(current(&totals), |a, b| a + b), dividing(columns, summing[1].run()));
        let (sink, largest) = (split.sink(cx, lanes), current(&largest));
        for (at, sums) in current(&sums).chunks(lanes).enumerate() {
            let (own_row, own_column) = (at * lanes / summing[1].own, at * lanes % summing[1].own);
            let (row, column) = (first_row + summing[0].line(own_row), first_column + summing[1].line(own_column));
            let weight = Weight { largest: largest[own_row], total: totals[own_row] };
            k.when(cx.is_inside(row, rows, TILE) & cx.is_inside(column, columns, width), || {
                attention.write(cx, &sink, (part, [batch, row, column]), (sums, weight));
            });
        }
        Dim::product(grid)
    })
}
