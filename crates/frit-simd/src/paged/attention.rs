//! Attention to a paged cache. The queries that share a head of the cache read each of its pages together.
//!
//! The keys are cut into *segments* at fixed multiples of their numbers. Each segment's softmax is taken by itself, and
//! the segments are merged in order. So a query's result has the same bits whatever other tokens are in the run, and whether
//! or not threads share out its segments, as they do for a few tokens (flash decoding).

use std::f32::consts::LOG2_E;
use std::ops::Range;

use frit_ir::{HeadTransform, PAGE};

use super::{Cache, Heads, Transform, checked};
use crate::cache::LINE_WORDS;
use crate::kernel::carve;
use crate::math::exp2_nonpositive_each;
use crate::microkernel::Storage;
use crate::microkernel::wide::{COLUMNS, Wide};
use crate::{Fault, Isa, Kernel, Layout, Simd, Task, dispatch};

/// The keys of a segment.
const SEGMENT: usize = 8 * PAGE;
/// The elements between rows of scores: an odd number of cache lines.
const SCORES: usize = SEGMENT + LINE_WORDS;
/// About how many queries go through the keys together.
const TILE_ROWS: usize = 48;

const _: () = assert!(PAGE == COLUMNS, "a page's keys are the columns of one micro-kernel");

/// An [`Op::PagedAttention`](frit_ir::Op::PagedAttention) at one set of sizes.
#[derive(Debug)]
pub struct PagedAttention {
    isa: Isa,
    cache: Cache,
    tokens: usize,
    /// The keys that the table lists.
    keys: usize,
    /// The heads of queries for each of the cache's.
    group: usize,
    queries: Heads,
    out: Heads,
    transform: Transform,
    /// With `log2(e)`, so that weights are powers of two.
    scale: f32,
    /// The tokens of a task.
    tile: usize,
    /// The tasks that share the segments of one token's head.
    parts: usize,
    /// The elements of a *partial result*: weighted sums of values padded to [`COLUMNS`], and then the largest score and the
    /// total of the weights.
    partial: usize,
}

/// One task, with its pointers resolved.
struct Work<'a> {
    kernel: &'a PagedAttention,
    operands: &'a [*mut u8],
    head: usize,
    queries: *mut f32,
    scores: *mut f32,
}

/// The part of `range` that lies in the `length` keys from `start` on, counted from there.
fn within(range: &Range<usize>, start: usize, length: usize) -> Range<usize> {
    range.start.clamp(start, start + length) - start..range.end.clamp(start, start + length) - start
}

impl PagedAttention {
    /// The operands are the primitive's inputs, which have these `layouts`, and then the output. All have contiguous last
    /// axes, and the cache is dense.
    pub fn new(
        isa: Isa,
        (scale, settings): (f32, HeadTransform),
        storage: Storage,
        (layouts, out): (&[Layout], &Layout),
        threads: usize,
    ) -> Self {
        let (cache, tokens, keys) = (Cache::new(&layouts[0], storage), out.shape[0], layouts[2].shape[0] * PAGE);
        let (group, tasks_each) = (out.shape[1] / cache.heads, tokens * cache.heads / (4 * threads));
        Self {
            isa,
            cache,
            tokens,
            keys,
            group,
            queries: Heads::of(&layouts[1]),
            out: Heads::of(out),
            transform: Transform::new(settings, layouts),
            scale: scale * LOG2_E,
            tile: tasks_each.min(TILE_ROWS / group).max(1),
            parts: if tasks_each == 0 && threads > 1 { keys.div_ceil(SEGMENT).max(1) } else { 1 },
            partial: cache.width.next_multiple_of(COLUMNS) + LINE_WORDS,
        }
    }

    /// The elements for the queries, their scores, a segment's partial results, and the merged ones.
    fn scratch_parts(&self) -> [usize; 4] {
        [self.partial, SCORES, self.partial, self.partial].map(|row| row * self.tile * self.group)
    }
}

impl Work<'_> {
    /// The keys that a token sees. Whatever its bounds hold, the table lists them.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and so for all methods here. Tokens are the kernel's, and no more at once than a tile.
    unsafe fn keys_of(&self, token: usize) -> Range<usize> {
        // SAFETY: both have an `i32` for each token.
        let [start, end] = [3, 4].map(|at| unsafe { *self.operands[at].cast::<i32>().add(token) }.max(0) as usize);
        start.min(end).min(self.kernel.keys)..end.min(self.kernel.keys)
    }

    /// The head's values in the page that holds `key`.
    unsafe fn page(&self, key: usize) -> Result<*const u8, Fault> {
        let cache = self.kernel.cache;
        // SAFETY: the table lists the key.
        let page = checked(unsafe { *self.operands[2].cast::<i32>().add(key / PAGE) }, cache.pages)?;
        Ok(self.operands[0].wrapping_add(cache.start(page, self.head)))
    }

    unsafe fn load_queries(&self, tokens: &Range<usize>) {
        let PagedAttention { isa, cache, group, queries, transform, scale, partial, .. } = *self.kernel;
        // SAFETY: the heads exist, and the scratch memory has a row for each.
        dispatch!(isa, |_s| unsafe {
            for row in 0..tokens.len() * group {
                let (token, head) = (tokens.start + row / group, self.head * group + row % group);
                let query = std::slice::from_raw_parts_mut(self.queries.add(row * partial), cache.width);
                transform.apply(&self.operands[5..], token, queries.at(self.operands[1], token, head), query);
                query.iter_mut().for_each(|element| *element *= scale);
            }
        });
    }

    /// Calls `visit` with each page of a segment that any token sees, and each run of rows that see the same keys of it.
    ///
    /// `visit` gets the page's values, its first key in the segment, those keys, the rows, and the next page's values.
    #[inline(always)]
    unsafe fn for_each_run(
        &self,
        ranges: &[Range<usize>],
        segment: usize,
        mut visit: impl FnMut(*const u8, usize, Range<usize>, Range<usize>, *const u8),
    ) -> Result<(), Fault> {
        for first in (0..SEGMENT).step_by(PAGE) {
            let (start, mut row) = (segment * SEGMENT + first, 0);
            for run in ranges.chunk_by(|a, b| within(a, start, PAGE) == within(b, start, PAGE)) {
                let (keys, rows) = (within(&run[0], start, PAGE), row..row + run.len() * self.kernel.group);
                row = rows.end;
                if !keys.is_empty() {
                    // SAFETY: a token sees both keys, so the table lists them.
                    let [page, next] = unsafe { [self.page(start)?, self.page((start + PAGE).min(run[0].end - 1))?] };
                    visit(page, first, keys, rows, next);
                }
            }
        }
        Ok(())
    }

    /// Writes one segment's partial result for each query of the tokens that have these `ranges`.
    unsafe fn attend(&self, ranges: &[Range<usize>], segment: usize, partials: *mut f32) -> Result<(), Fault> {
        let PagedAttention { isa, cache, group, partial, .. } = *self.kernel;
        let (Cache { width, storage, .. }, half) = (cache, cache.half());
        // SAFETY: each page is checked, and the scratch memory has a row for each query. Values that are narrower than the
        // micro-kernel are followed by the page's keys, and the columns that come from there are never used.
        unsafe {
            self.for_each_run(ranges, segment, |page, first, _, rows, next| {
                let (a, b) = ((self.queries.add(rows.start * partial).cast_const(), partial), (page.add(half), PAGE));
                let (sums, ahead) = ((self.scores.add(rows.start * SCORES + first), SCORES), next.add(half));
                Wide { rows: rows.len(), depth: width, a, b, storage, sums, accumulate: false, ahead }.run(isa);
            })?;
            partials.write_bytes(0, ranges.len() * group * partial);
            dispatch!(isa, |s| for row in 0..ranges.len() * group {
                let keys = within(&ranges[row / group], segment * SEGMENT, SEGMENT);
                let statistics = weigh(s, self.scores.add(row * SCORES), keys);
                partials.add((row + 1) * partial - 2).cast::<[f32; 2]>().write(statistics);
            });
            self.for_each_run(ranges, segment, |page, first, keys, rows, next| {
                let a = (self.scores.add(rows.start * SCORES + first + keys.start).cast_const(), SCORES);
                for column in (0..width).step_by(COLUMNS) {
                    let offset = (keys.start * width + column) * storage.size();
                    let (b, sums) = ((page.add(offset), width), (partials.add(rows.start * partial + column), partial));
                    let ahead = next.wrapping_add(offset);
                    Wide { rows: rows.len(), depth: keys.len(), a, b, storage, sums, accumulate: true, ahead }.run(isa);
                }
            })
        }
    }

    /// Gives `rows` partial results no keys.
    unsafe fn clear(&self, merged: *mut f32, rows: usize) {
        let partial = self.kernel.partial;
        // SAFETY: there is room for these rows.
        let merged = unsafe { std::slice::from_raw_parts_mut(merged, rows * partial) };
        merged.fill(0.0);
        merged.chunks_exact_mut(partial).for_each(|row| row[partial - 2] = f32::MIN);
    }

    /// Merges `rows` partial results into others.
    unsafe fn merge(&self, merged: *mut f32, partials: *const f32, rows: usize) {
        let PagedAttention { isa, cache, partial, .. } = *self.kernel;
        // SAFETY: both have these rows, and are apart.
        let (merged, partials) = unsafe {
            (
                std::slice::from_raw_parts_mut(merged, rows * partial),
                std::slice::from_raw_parts(partials, rows * partial),
            )
        };
        dispatch!(isa, |_s| for (row, other) in merged.chunks_exact_mut(partial).zip(partials.chunks_exact(partial)) {
            if other[partial - 1] != 0.0 {
                let largest = row[partial - 2].max(other[partial - 2]);
                let (own, theirs) = ((row[partial - 2] - largest).exp2(), (other[partial - 2] - largest).exp2());
                row[..cache.width].iter_mut().zip(other).for_each(|(sum, term)| *sum = *sum * own + term * theirs);
                (row[partial - 2], row[partial - 1]) = (largest, row[partial - 1] * own + other[partial - 1] * theirs);
            }
        });
    }

    unsafe fn finish(&self, tokens: &Range<usize>, merged: *const f32) {
        let PagedAttention { cache, group, out, partial, .. } = *self.kernel;
        for row in 0..tokens.len() * group {
            let (token, head) = (tokens.start + row / group, self.head * group + row % group);
            // SAFETY: the row has been merged, and only this task writes this head of the output.
            unsafe {
                let to = out.at(self.operands[self.operands.len() - 1], token, head);
                let sums = std::slice::from_raw_parts(merged.add(row * partial), partial);
                let factor = if self.keys_of(token).is_empty() { 0.0 } else { sums[partial - 1].recip() };
                std::slice::from_raw_parts_mut(to, cache.width)
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(to, sum)| *to = sum * factor);
            }
        }
    }
}

/// Turns the scores of some keys into weights. Gives the largest score, and the total of the weights.
///
/// # Safety
/// `scores` must have a row of a segment.
#[inline(always)]
unsafe fn weigh<S: Simd>(s: S, scores: *mut f32, keys: Range<usize>) -> [f32; 2] {
    const TOGETHER: usize = 2;
    if keys.is_empty() {
        return [f32::MIN, 0.0];
    }
    let pages = keys.start / PAGE * PAGE..keys.end.next_multiple_of(PAGE);
    let (mut largest, mut total) = ([s.splat(f32::MIN); TOGETHER], s.zero());
    // SAFETY: the row has whole pages.
    unsafe {
        (pages.start..keys.start).chain(keys.end..pages.end).for_each(|key| *scores.add(key) = f32::NEG_INFINITY);
        for key in pages.clone().step_by(TOGETHER * S::LANES) {
            largest =
                [s.max(largest[0], s.load(scores.add(key))), s.max(largest[1], s.load(scores.add(key + S::LANES)))];
        }
        let largest = s.max_lanes(s.max(largest[0], largest[1]));
        for key in pages.step_by(TOGETHER * S::LANES) {
            let (first, second, top) = (scores.add(key), scores.add(key + S::LANES), s.splat(largest));
            let weights = exp2_nonpositive_each(s, [s.sub(s.load(first), top), s.sub(s.load(second), top)]);
            s.store(first, weights[0]);
            s.store(second, weights[1]);
            total = s.add(total, s.add(weights[0], weights[1]));
        }
        [largest, s.sum_lanes(total)]
    }
}

// SAFETY: each task has heads of some tokens, or one segment of those, to itself. It checks the pages that it reads.
unsafe impl Kernel for PagedAttention {
    fn phases(&self) -> usize {
        1 + usize::from(self.parts > 1)
    }

    fn tasks(&self, phase: usize) -> usize {
        self.cache.heads * self.tokens.div_ceil(self.tile) * if phase == 0 { self.parts } else { 1 }
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_parts().iter().sum::<usize>() * size_of::<f32>()
    }

    fn shared_bytes(&self) -> usize {
        usize::from(self.parts > 1) * self.tasks(0) * self.group * self.partial * size_of::<f32>()
    }

    fn describe(&self) -> String {
        let split = if self.parts > 1 { ", keys split" } else { "" };
        format!("{} paged attention, tiles of {} queries{split}", self.isa, self.tile * self.group)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (parts, tiles) = (if task.phase == 0 { self.parts } else { 1 }, self.tokens.div_ceil(self.tile));
        let (cell, [queries, scores, partials, merged]) =
            (task.index / parts, carve(task.scratch, self.scratch_parts()));
        let work = Work { kernel: self, operands: task.operands, head: cell / tiles, queries, scores };
        let tokens = cell % tiles * self.tile..self.tokens.min((cell % tiles + 1) * self.tile);
        let shared =
            |segment| task.shared.cast::<f32>().wrapping_add((cell * self.parts + segment) * self.group * self.partial);
        let segments = |keys: &Range<usize>| keys.start / SEGMENT..keys.end.div_ceil(SEGMENT);
        let (mut ranges, rows) = ([const { 0..0 }; TILE_ROWS], tokens.len() * self.group);
        // SAFETY: the operands have the layouts that this was built from. With several parts a tile is one token, whose
        // segments each have their place in the shared memory.
        unsafe {
            ranges.iter_mut().zip(tokens.clone()).for_each(|(range, token)| *range = work.keys_of(token));
            let ranges = &ranges[..tokens.len()];
            if parts > 1 {
                if segments(&ranges[0]).contains(&(task.index % parts)) {
                    work.load_queries(&tokens);
                    work.attend(ranges, task.index % parts, shared(task.index % parts))?;
                }
                return Ok(());
            }
            work.clear(merged, rows);
            if task.phase == 1 {
                segments(&ranges[0]).for_each(|segment| work.merge(merged, shared(segment), rows));
            } else {
                work.load_queries(&tokens);
                let mut next = 0;
                let later = |next: usize| {
                    ranges.iter().map(segments).filter(|own| own.end > next).map(|own| own.start.max(next)).min()
                };
                while let Some(segment) = later(next) {
                    work.attend(ranges, segment, partials)?;
                    work.merge(merged, partials, rows);
                    next = segment + 1;
                }
            }
            work.finish(&tokens, merged);
        }
        Ok(())
    }
}
