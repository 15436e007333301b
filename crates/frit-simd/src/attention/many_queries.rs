//! Flash attention with one query in each lane.
//!
//! Everything is transposed: scores are `key × queryᵀ` and results are `valueᵀ × weights`. So both matmuls have a
//! panel of queries on their right, and the softmax needs no sum or maximum across lanes.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::amx::{self, Amx};
use super::tiles::{Mixture, Scores, TILE_KEYS, padded_width};
use super::upcoming::Upcoming;
use super::{Head, LINE_WORDS, Matrix, Problem, Redo, Span, weight, weights, within};
use crate::cache::l2_bytes;
use crate::kernel::carve;
use crate::microkernel::step::OwnTile;
use crate::microkernel::{self, Storage};
use crate::plane::{Plane, narrow_to_bf16};
use crate::prepack::MatrixBlock;
use crate::{Simd, Task, dispatch};

/// About how many scores exist at a time: half of a first-level cache.
const BLOCK_SCORES: usize = 6 << 10;
/// The keys of a block under a narrow panel, which uses each of them too briefly to wait for the second-level cache.
const NARROW_KEYS: usize = 64;
/// The vectors whose exponentials are computed side by side.
const TOGETHER: usize = 4;
/// A bias this far below a query's largest score masks a key out, whatever their product is.
const MASK_MARGIN: f32 = 1e30;

#[derive(Debug)]
pub(super) struct ManyQueries {
    /// The tasks of one head.
    pub groups: usize,
    /// The most panels of queries in a task.
    pub group_panels: usize,
    pub block_keys: usize,
    /// The elements between the rows of a copied block of keys, and of values: odd numbers of cache lines.
    copy_strides: [usize; 2],
    /// The elements of one panel's [`State`].
    state_len: usize,
    /// The elements for the panels' states, the scores, the copies of keys and of values, and the parts of [`Amx`].
    pub scratch: [usize; 6],
}

/// A block of keys, with the copies of them and of their values.
struct Keys {
    range: Range<usize>,
    key: Matrix,
    value: Matrix,
    amx: Option<Amx>,
}

/// One panel of queries, part of the way through the keys. Every row is a whole panel wide.
#[derive(Clone, Copy)]
struct State {
    first_query: usize,
    queries: usize,
    /// The elements from one row to the next.
    stride: usize,
    /// `depth` rows: the queries times the scale.
    scaled: *mut f32,
    /// [`padded_width`] rows: the weighted sums of values.
    sums: *mut f32,
    /// One row: the largest scores, which the weights are relative to.
    largest: *mut f32,
    /// One row: the sums of the weights.
    totals: *mut f32,
    /// One row: what the latest block's largest scores make of the earlier weights.
    shrink: *mut f32,
    /// Two rows of `i32`: the starts and the ends of the key ranges, if there are any.
    bounds: [*mut f32; 2],
    /// The keys that the panel sees.
    span: *mut Span,
}

impl ManyQueries {
    pub fn new(problem: &Problem, threads: usize) -> Self {
        let Problem { isa, queries, keys, depth, width, .. } = *problem;
        let (columns, threads) = (isa.nr(), threads.max(1));
        let usual_keys = if columns > LINE_WORDS { BLOCK_SCORES / columns } else { NARROW_KEYS };
        let blocks = ((keys + usual_keys / 2) / usual_keys).max(1);
        let unit = if problem.tiles.is_some() { amx::DEPTH } else { TILE_KEYS };
        let block_keys = keys.div_ceil(blocks).next_multiple_of(unit).max(1);

        // Copying keys and values costs about as much as eight more queries, and a thread may idle for part of a task.
        let panels = queries.div_ceil(columns);
        let time = |groups: usize| {
            let rounds = (problem.heads.count() * groups).div_ceil(threads) as f64;
            (rounds + if threads > 1 { 0.25 } else { 0.0 }) * (queries as f64 / groups as f64 + 8.0)
        };
        // A task's queries and their sums stay in the second-level cache while the keys pass by.
        let most_queries = (l2_bytes() / 4 / size_of::<f32>() / (depth + width).max(1)).max(columns);
        let fewest = queries.div_ceil(most_queries);
        let choices = fewest..=panels.min(fewest + 4 * threads);
        let groups = choices.min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(fewest);
        let group_panels = panels.div_ceil(groups);

        let copy_strides = [depth, width].map(|row| row.next_multiple_of(LINE_WORDS) | LINE_WORDS);
        let state_len = LINE_WORDS + ((depth + padded_width(width) + 5) * columns).next_multiple_of(LINE_WORDS);
        // The scores' memory has room for a last whole tile, and also stages the results on their way out.
        let scores = ((block_keys + TILE_KEYS).max(copy_strides[1]) * columns).next_multiple_of(LINE_WORDS);
        let [keys, values] = copy_strides.map(|stride| block_keys * stride);
        let [products, transposed] = Amx::scratch(problem, block_keys);
        let scratch = [group_panels * state_len, scores, keys, values, products, transposed];
        Self { groups, group_panels, block_keys, copy_strides, state_len, scratch }
    }

    /// The panels of queries in one of a head's tasks.
    fn panels(&self, problem: &Problem, group: usize) -> Range<usize> {
        let boundary = |group: usize| group * problem.queries.div_ceil(problem.isa.nr()) / self.groups;
        boundary(group)..boundary(group + 1)
    }

    /// What a task touches next, when it has the keys `left` to go. Its thread most likely takes the next task too.
    fn upcoming(
        &self,
        problem: &Problem,
        task: &Task<'_>,
        head: &Head,
        left: Range<usize>,
    ) -> [Option<MatrixBlock>; 4] {
        let Problem { queries, keys, depth, width, .. } = *problem;
        let keys_of = |matrix: Matrix, first: usize, columns| {
            Some(matrix.block([first, 0], [self.block_keys.min(keys - first), columns]))
        };
        let queries_of = |matrix: Matrix, index: usize, columns| {
            let panels = self.panels(problem, index % self.groups);
            let [first, end] = [panels.start, panels.end].map(|panel| queries.min(panel * problem.isa.nr()));
            Some(matrix.block([first, 0], [end - first, columns]))
        };
        if !left.is_empty() {
            return [keys_of(head.key, left.start, depth), keys_of(head.value, left.start, width), None, None];
        }
        let (out, index) = (queries_of(head.out, task.index, width), task.index + 1);
        if index == self.groups * problem.heads.count() {
            return [out, None, None, None];
        }
        let next = problem.head(task.operands, index / self.groups);
        [out, queries_of(next.query, index, depth), keys_of(next.key, 0, depth), keys_of(next.value, 0, width)]
    }

    /// # Safety
    /// As for [`crate::Kernel::run`].
    pub unsafe fn run(&self, problem: &Problem, task: Task<'_>, redo: Redo<'_>) {
        let Problem { isa, queries, depth, width, .. } = *problem;
        let (head, group) = (problem.head(task.operands, task.index / self.groups), task.index % self.groups);
        let [states, scores, key_copy, value_copy, products, transposed] = carve(task.scratch, self.scratch);
        let (stride, amx) = (isa.nr(), Amx::new(problem, self.block_keys, [products, transposed]));
        let panels = self.panels(problem, group);
        let states = panels.clone().enumerate().map(|(slot, panel)| {
            let span = states.wrapping_add(slot * self.state_len);
            let [scaled, sums, largest, totals, shrink, starts, ends] = carve(
                span.wrapping_add(LINE_WORDS).cast(),
                [depth, padded_width(width), 1, 1, 1, 1, 1].map(|rows| rows * stride),
            );
            let first_query = panel * stride;
            State {
                first_query,
                queries: stride.min(queries - first_query),
                stride,
                scaled,
                sums,
                largest,
                totals,
                shrink,
                bounds: [starts, ends],
                span: span.cast(),
            }
        });
        let key_copy = Matrix { start: key_copy, storage: Storage::F32, strides: [self.copy_strides[0] as isize, 1] };
        let value_copy =
            Matrix { start: value_copy, storage: Storage::F32, strides: [self.copy_strides[1] as isize, 1] };

        // SAFETY: every block lies within the operands, and the scratch memory was sized for its copy.
        unsafe {
            states.clone().for_each(|state| state.start(problem, &head));
            let seen = problem.span(&head, panels.start * stride..queries.min(panels.end * stride)).any;
            // Blocks start at the same keys for any task, so that the order of a sum does not depend on the threads.
            for first_key in (seen.start - seen.start % self.block_keys..seen.end).step_by(self.block_keys) {
                let count = self.block_keys.min(seen.end - first_key);
                // Rows of a merged projection are often a multiple of 1 kB apart, and would evict each other.
                head.key.block([first_key, 0], [count, depth]).copy_to(isa, key_copy.start, self.copy_strides[0]);
                head.value.block([first_key, 0], [count, width]).copy_to(isa, value_copy.start, self.copy_strides[1]);
                if let Some(dot) = problem.pairs {
                    dot.round_rows(
                        (key_copy.start, key_copy.strides[0]),
                        (key_copy.start, key_copy.strides[0]),
                        count,
                        depth,
                    );
                    dot.interleave(value_copy.start, self.copy_strides[1], count, width);
                }
                if let Some(amx) = amx {
                    amx.take_values(value_copy, count.div_ceil(2), width);
                }
                let blocks = self.upcoming(problem, &task, &head, first_key + count..seen.end);
                let upcoming = &mut Upcoming::new(blocks, panels.len() * count.div_ceil(TILE_KEYS));
                for state in states.clone() {
                    let bias = head.bias.map(|bias| Matrix { start: bias.at(state.first_query, first_key), ..bias });
                    let block = Keys { range: first_key..first_key + count, key: key_copy, value: value_copy, amx };
                    state.attend(problem, block, bias, scores, upcoming);
                }
            }
            states.for_each(|state| state.finish(problem, &head, scores, redo));
        }
    }
}

impl State {
    /// # Safety
    /// As for [`crate::Kernel::run`], and so for all methods here.
    unsafe fn start(self, problem: &Problem, head: &Head) {
        let queries = head.query.transposed().block([0, self.first_query], [problem.depth, self.queries]);
        let scale = problem.scale * unit(problem);
        // SAFETY: the queries are rows of the head, and the state has a lane in each row for each, and room for a span.
        unsafe {
            self.span.write(problem.span(head, self.first_query..self.first_query + self.queries));
            for lane in (0..self.stride).filter(|_| problem.has_ranges()) {
                let keys = problem.keys_of(head, self.first_query + lane.min(self.queries - 1));
                for (row, bound) in self.bounds.into_iter().zip([keys.start, keys.end]) {
                    row.add(lane).cast::<i32>().write(bound as i32);
                }
            }
            queries.copy_to(problem.isa, self.scaled, self.stride);
            self.sums.write_bytes(0, padded_width(problem.width) * self.stride);
            dispatch!(problem.isa, |s| for lane in (0..self.queries).step_by(lanes(s)) {
                for row in 0..problem.depth {
                    let at = self.scaled.add(row * self.stride + lane);
                    s.store(at, s.mul(s.load(at), s.splat(scale)));
                }
                s.store(self.largest.add(lane), s.splat(f32::MIN));
                s.store(self.totals.add(lane), s.zero());
            });
            if let Some(dot) = problem.pairs {
                dot.interleave(self.scaled, self.stride, problem.depth, self.queries);
            }
        }
    }

    /// Takes in a block of keys and their values.
    unsafe fn attend(
        self,
        problem: &Problem,
        Keys { range: block, key, value, amx }: Keys,
        bias: Option<Matrix>,
        scores: *mut f32,
        upcoming: &mut Upcoming,
    ) {
        let Problem { isa, depth, width, pairs, .. } = *problem;
        let (vectors, per_word) = (self.queries.div_ceil(isa.lanes()), if pairs.is_some() { 2 } else { 1 });
        // SAFETY: the copies and `scores` have a row for each key of the block, and the bias a column. The padding lanes of
        // every row hold numbers, and are never written out.
        unsafe {
            let span = self.span.read();
            let mut live = within(&span.any, &block);
            if let Some(bias) = bias.filter(|_| !live.is_empty()) {
                if bias.strides[0] != 0 {
                    bias.transposed().block([0, 0], [live.end, self.queries]).copy_to(isa, scores, self.stride);
                }
                live = dispatch!(isa, |s| self.unmasked_keys(s, bias, live.clone(), scores));
            }
            if live.is_empty() {
                return;
            }
            let first = live.start - live.start % per_word;
            let (scores, count) = (scores.add(first * self.stride), live.end - first);
            let (keys, key_stride, depth) = (key.at(first, 0), key.strides[0] as usize, depth.div_ceil(per_word));
            let (queries, mask_level) = (self.scaled, bias.map(|_| problem.mask_level));
            let product = Scores { keys, key_stride, count, depth, queries, scores, mask_level, upcoming };
            match amx {
                Some(amx) => amx.score(product, vectors),
                None => product.compute(isa, pairs, vectors),
            }
            let scored = block.start + first..block.start + live.end;
            if scored.start < span.all.start || scored.end > span.all.end {
                dispatch!(isa, |s| self.mask_ranges(s, scored.clone(), scores));
            }

            match bias {
                Some(_) => dispatch!(isa, |s| self.weigh_all::<_, false>(s, scores, count)),
                None => dispatch!(isa, |s| self.weigh_all::<_, true>(s, scores, count)),
            }
            if let Some(dot) = pairs {
                dot.interleave(scores, self.stride, count, self.queries);
            }

            let (values, value_stride) = (value.at(first / per_word, 0), value.strides[0] as usize);
            let (width, depth, Self { shrink, sums, .. }) = (padded_width(width), count.div_ceil(per_word), self);
            let mixture = Mixture { values, value_stride, width, depth, weights: scores, shrink, sums };
            match amx {
                Some(amx) => amx.mix(&Mixture { width: problem.width, ..mixture }, first / per_word, vectors),
                None => mixture.compute(isa, pairs, vectors),
            }
        }
    }

    /// Makes a score negative infinity where its key is outside its query's range. `rows` has a row for each key.
    #[inline(always)]
    unsafe fn mask_ranges<S: Simd>(self, s: S, keys: Range<usize>, rows: *mut f32) {
        for lane in (0..self.queries).step_by(S::LANES) {
            // SAFETY: each row of bounds and of scores is a whole panel wide.
            unsafe {
                // Counted from the first key, a bound that matters is small enough to be exact as a float.
                let first = s.splat_i32(keys.start as i32);
                let start = s.to_f32(s.sub_i32(s.to_bits(s.load(self.bounds[0].add(lane))), first));
                let end = s.to_f32(s.sub_i32(s.to_bits(s.load(self.bounds[1].add(lane))), first));
                for row in 0..keys.len() {
                    let (key, at) = (s.splat(row as f32), rows.add(row * self.stride + lane));
                    let is_seen = s.mask_and(s.le(start, key), s.lt(key, end));
                    s.store(at, s.select(is_seen, s.load(at), s.splat(f32::NEG_INFINITY)));
                }
            }
        }
    }

    /// The keys of `live` from the first to the last that some query attends to. `rows` has a row of bias for each key, or
    /// is given one here if all queries have the same bias.
    #[inline(always)]
    unsafe fn unmasked_keys<S: Simd>(self, s: S, bias: Matrix, mut live: Range<usize>, rows: *mut f32) -> Range<usize> {
        // SAFETY: up to the end of `live`, the bias has a column and `rows` a panel-wide row for each key.
        unsafe {
            if bias.strides[0] == 0 {
                for key in 0..live.end {
                    let value = s.splat(bias.at(0, key).read_unaligned());
                    for lane in (0..self.stride).step_by(S::LANES) {
                        s.store(rows.add(key * self.stride + lane), value);
                    }
                }
            }
            while !live.is_empty() && self.is_masked(s, rows.add((live.end - 1) * self.stride)) {
                live.end -= 1;
            }
            while !live.is_empty() && self.is_masked(s, rows.add(live.start * self.stride)) {
                live.start += 1;
            }
            live
        }
    }

    #[inline(always)]
    unsafe fn is_masked<S: Simd>(self, s: S, bias: *const f32) -> bool {
        for lane in (0..self.queries).step_by(S::LANES) {
            // SAFETY: both rows are a whole panel wide.
            let (bias, largest) = unsafe { (s.load(bias.add(lane)), s.load(self.largest.add(lane))) };
            let counts = s.mask_not(s.lt(bias, s.sub(largest, s.splat(MASK_MARGIN))));
            if s.any(s.mask_and(counts, s.first_lanes(self.queries - lane))) {
                return false;
            }
        }
        true
    }

    /// Turns `keys` rows of scores into weights, and finds what the earlier sums must shrink by to match.
    #[inline(always)]
    unsafe fn weigh_all<S: Simd, const BINARY: bool>(self, s: S, scores: *mut f32, keys: usize) {
        let mut lane = 0;
        // SAFETY: each call's vectors start at lanes that have queries, and so lie within the panel.
        unsafe {
            while lane + S::LANES < self.queries {
                self.weigh::<S, 2, BINARY>(s, lane, scores, keys);
                lane += 2 * S::LANES;
            }
            if lane < self.queries {
                self.weigh::<S, 1, BINARY>(s, lane, scores, keys);
            }
        }
    }

    /// The same for the `N` vectors of each row that start at `lane`.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the vectors in registers")]
    unsafe fn weigh<S: Simd, const N: usize, const BINARY: bool>(
        self,
        s: S,
        lane: usize,
        scores: *mut f32,
        keys: usize,
    ) {
        let stride = microkernel::tile_vectors::<S>() * S::LANES;
        let at = |rows: *mut f32, row: usize, v: usize| rows.wrapping_add(row * stride + lane + v * S::LANES);
        // SAFETY: `scores` has `keys` rows, at least one, and they and the state's rows have `N` vectors from `lane` on.
        unsafe {
            let mut before = [s.zero(); N];
            for v in 0..N {
                before[v] = s.load(at(self.largest, 0, v));
            }
            let mut largest = before;
            for pair in 0..keys / 2 {
                for v in 0..N {
                    let larger = s.max(s.load(at(scores, 2 * pair, v)), s.load(at(scores, 2 * pair + 1, v)));
                    largest[v] = s.max(largest[v], larger);
                }
            }
            for v in 0..N {
                largest[v] = s.max(largest[v], s.load(at(scores, keys - 1, v)));
            }
            let (mut totals, step) = ([s.zero(); N], TOGETHER / N);
            for key in (0..keys - keys % step).step_by(step) {
                let mut gaps = [s.zero(); TOGETHER];
                for i in 0..TOGETHER {
                    gaps[i] = s.sub(s.load(at(scores, key + i / N, i % N)), largest[i % N]);
                }
                let weights = weights::<S, TOGETHER, BINARY>(s, gaps);
                for i in 0..TOGETHER {
                    s.store(at(scores, key + i / N, i % N), weights[i]);
                    totals[i % N] = s.add(totals[i % N], weights[i]);
                }
            }
            for key in keys - keys % step..keys {
                for v in 0..N {
                    let weight = weight::<S, BINARY>(s, s.load(at(scores, key, v)), largest[v]);
                    s.store(at(scores, key, v), weight);
                    totals[v] = s.add(totals[v], weight);
                }
            }
            for v in 0..N {
                let (shrink, earlier) = (weight::<S, BINARY>(s, before[v], largest[v]), s.load(at(self.totals, 0, v)));
                s.store(at(self.largest, 0, v), largest[v]);
                s.store(at(self.totals, 0, v), s.mul_add(earlier, shrink, totals[v]));
                s.store(at(self.shrink, 0, v), shrink);
            }
        }
    }

    /// Divides the sums by the weights' totals, and writes them out. A query whose result is in doubt is done again.
    unsafe fn finish(self, problem: &Problem, head: &Head, staging: *mut f32, redo: Redo<'_>) {
        let (&Problem { isa, width, .. }, doubts) = (problem, self.shrink);
        let results = MatrixBlock::of_f32(self.sums, [self.queries, width], [1, self.stride as isize]);
        let least = problem.least_score();
        // The queries were scaled first here. If the model scales last, its matmuls overflow at scores of about this.
        let most = f32::MAX / 2.0 * (problem.settings.factors()[1].abs() * unit(problem)).min(1.0);
        // SAFETY: the state's rows are a whole panel wide, `staging` has room for its results, and only this task
        // writes these rows of the output.
        unsafe {
            dispatch!(isa, |s| for lane in (0..self.queries).step_by(lanes(s)) {
                let factor = s.div(s.splat(1.0), s.load(self.totals.add(lane)));
                let largest = s.load(self.largest.add(lane));
                let mut is_sound = s.mask_and(s.lt(s.splat(least), largest), s.lt(largest, s.splat(most)));
                for row in 0..width {
                    let at = self.sums.add(row * self.stride + lane);
                    let result = s.mul(s.load(at), factor);
                    is_sound = s.mask_and(is_sound, s.le(s.abs(result), s.splat(f32::MAX)));
                    s.store(at, result);
                }
                s.store(doubts.add(lane), s.select(is_sound, s.zero(), s.splat(1.0)));
            });
            let (out, stride) =
                (Matrix { start: head.out.at(self.first_query, 0), ..head.out }, width.next_multiple_of(LINE_WORDS));
            match (out.storage, out.strides) {
                (Storage::F32, [row, 1]) if row >= 0 && width % isa.lanes() == 0 => {
                    results.copy_to(isa, out.start, row.unsigned_abs())
                }
                (Storage::Bf16, [row, 1]) => {
                    results.copy_to(isa, staging, stride);
                    let to = Plane { start: out.start.cast(), row: 2 * row, column: 2 };
                    narrow_to_bf16(isa, Plane::packed(staging.cast(), stride, 4), to, self.queries, width);
                }
                _ => {
                    results.copy_to(isa, staging, stride);
                    for query in 0..self.queries {
                        (0..width).for_each(|column| out.write(query, column, *staging.add(query * stride + column)));
                    }
                }
            }
            (0..self.queries)
                .filter(|&lane| *doubts.add(lane) != 0.0)
                .for_each(|lane| redo(head, self.first_query + lane));
        }
    }
}

/// What scores are multiplied by. A bias can't be brought to base two: the mask `f32::MIN` would become minus infinity.
fn unit(problem: &Problem) -> f32 {
    if problem.settings.has_bias { 1.0 } else { LOG2_E }
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}
