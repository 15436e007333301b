//! Flash attention with one key in each lane, for decoding. The method is known as flash decoding.
//!
//! There may be fewer heads than threads, so the keys are cut into chunks whose results a second phase merges. The
//! chunks depend only on the number of keys.

use super::{Head, LINE_WORDS, Problem, Redo, biased, weight, within};
use crate::axes::pieces;
use crate::kernel::carve;
use crate::microkernel::{self, MacroKernel, Rows, Storage};
use crate::{Simd, Task, dispatch};

/// The most keys of a chunk.
const CHUNK_KEYS: usize = 256;

#[derive(Debug)]
pub(super) struct FewQueries {
    /// The chunks of one head: at least one.
    pub chunks: usize,
    pub chunk_keys: usize,
    /// The elements of one query's result for one chunk: its weighted sum of values, padded to whole cache lines
    /// and ending with its largest score and the total of its weights.
    row_len: usize,
    /// The elements of one chunk's result.
    pub partial_len: usize,
    /// The elements for a panel, the scores, the bias, widened queries and one chunk's result.
    pub scratch: [usize; 5],
}

impl FewQueries {
    pub fn new(problem: &Problem) -> Self {
        let Problem { isa, queries, keys, depth, width, .. } = *problem;
        let chunks = keys.div_ceil(CHUNK_KEYS).max(1);
        let chunk_keys = keys.div_ceil(chunks).next_multiple_of(LINE_WORDS);
        let row_len = (width + 2).next_multiple_of(LINE_WORDS);
        let (panel, scores) = (depth.max(chunk_keys) * isa.nr(), queries * chunk_keys);
        let widened = usize::from(problem.storages[0] != Storage::F32) * queries * depth.next_multiple_of(LINE_WORDS);
        let scratch = [panel.next_multiple_of(LINE_WORDS), scores, scores, widened, queries * row_len];
        Self { chunks, chunk_keys, row_len, partial_len: queries * row_len, scratch }
    }

    /// # Safety
    /// As for [`crate::Kernel::run`], and so for all methods here.
    pub unsafe fn run(&self, problem: &Problem, task: Task<'_>, redo: Redo<'_>) {
        let shared = |chunk: usize| task.shared.cast::<f32>().wrapping_add(chunk * self.partial_len);
        let [panel, scores, bias, widened, partial] = carve(task.scratch, self.scratch);
        let head = problem.head(task.operands, if task.phase == 0 { task.index / self.chunks } else { task.index });
        // SAFETY: the head is one of the operands', the scratch memory is cut as `new` sized it, and each task has its own
        // part of the shared memory.
        unsafe {
            if self.chunks == 1 {
                self.attend(problem, &head, 0, [panel, scores, bias, widened], partial);
                self.merge(problem, &head, partial, redo);
            } else if task.phase == 0 {
                self.attend(
                    problem,
                    &head,
                    task.index % self.chunks,
                    [panel, scores, bias, widened],
                    shared(task.index),
                );
            } else {
                self.merge(problem, &head, shared(task.index * self.chunks), redo);
            }
        }
    }

    /// Writes one chunk's result to `partial`.
    unsafe fn attend(&self, problem: &Problem, head: &Head, chunk: usize, scratch: [*mut f32; 4], partial: *mut f32) {
        let Problem { isa, queries, depth, width, .. } = *problem;
        let ([copy, scores, bias, widened], stride) = (scratch, self.chunk_keys);
        let [start, end] = [chunk, chunk + 1].map(|chunk| problem.keys.min(chunk * stride));
        let statistics_of = |query: usize| partial.wrapping_add((query + 1) * self.row_len - 2).cast::<[f32; 2]>();
        // SAFETY: the keys are rows of the head and no more than a chunk's, for which the scratch memory was sized.
        unsafe {
            let seen = within(&problem.span(head, 0..queries).any, &(start..end));
            let (first_key, keys) = (start + seen.start, seen.len());
            if keys == 0 {
                partial.write_bytes(0, self.partial_len);
                return (0..queries).for_each(|query| statistics_of(query).write([f32::MIN, 0.0]));
            }
            let (left, a_step) = if head.query.storage == Storage::F32 {
                (Rows::of_f32(head.query.start, head.query.strides[0]), head.query.strides[1])
            } else {
                let row = depth.next_multiple_of(LINE_WORDS);
                head.query.block([0, 0], [queries, depth]).copy_to(isa, widened, row);
                (Rows::of_f32(widened, row as isize), 1)
            };
            for (key, count) in pieces(keys, isa.nr()) {
                let panel = head.key.transposed().block([0, first_key + key], [depth, count]).to_panel(isa, copy);
                let plain = MacroKernel::new(queries, depth, left, panel, scores.add(key), stride as isize);
                microkernel::multiply(isa, &MacroKernel { a_step, ..plain });
            }
            match head.bias {
                Some(source) => source.block([0, first_key], [queries, keys]).copy_to(isa, bias, stride),
                None => bias.write_bytes(0, queries * stride),
            }
            for query in 0..queries {
                let (scores, bias) = (scores.add(query * stride), bias.add(query * stride));
                let own = within(&problem.keys_of(head, query), &(first_key..first_key + keys));
                (0..own.start).chain(own.end..keys).for_each(|key| bias.add(key).write(f32::NEG_INFINITY));
                statistics_of(query).write(dispatch!(isa, |s| weigh(s, problem, scores, bias, keys)));
            }
            let weights = Rows::of_f32(scores, stride as isize);
            for (column, count) in pieces(width, isa.nr()) {
                let panel = head.value.block([first_key, column], [keys, count]).to_panel(isa, copy);
                let sums = partial.add(column);
                microkernel::multiply(
                    isa,
                    &MacroKernel::new(queries, keys, weights, panel, sums, self.row_len as isize),
                );
            }
        }
    }

    /// Combines the results of a head's chunks in the first one, and writes them out.
    unsafe fn merge(&self, problem: &Problem, head: &Head, partials: *mut f32, redo: Redo<'_>) {
        // SAFETY: the results of all the head's chunks are written, and only this task uses them now.
        let partials = unsafe { std::slice::from_raw_parts_mut(partials, self.chunks * self.partial_len) };
        let (first, others) = partials.split_at_mut(self.partial_len);
        let (largest_at, total_at) = (self.row_len - 2, self.row_len - 1);
        for (query, row) in first.chunks_exact_mut(self.row_len).enumerate() {
            for other in others.chunks_exact(self.row_len).skip(query).step_by(problem.queries) {
                if other[total_at] == 0.0 {
                    continue;
                }
                let largest = row[largest_at].max(other[largest_at]);
                let (own, theirs) = ((row[largest_at] - largest).exp(), (other[largest_at] - largest).exp());
                for (sum, addend) in row[..problem.width].iter_mut().zip(other) {
                    *sum = *sum * own + addend * theirs;
                }
                (row[largest_at], row[total_at]) = (largest, row[total_at] * own + other[total_at] * theirs);
            }
            let (total, mut is_sound) = (row[total_at], row[largest_at] > problem.least_score());
            for (column, sum) in row[..problem.width].iter().enumerate() {
                is_sound &= (sum / total).is_finite();
                // SAFETY: this is an element of the output that only this task writes.
                unsafe { head.out.write(query, column, sum / total) };
            }
            if !is_sound {
                redo(head, query);
            }
        }
    }
}

/// Turns one query's matmuls into weights. Returns the largest score, and the total of the weights.
///
/// # Safety
/// Both rows must have `keys` elements, padded to whole vectors.
#[inline(always)]
unsafe fn weigh<S: Simd>(s: S, problem: &Problem, scores: *mut f32, bias: *const f32, keys: usize) -> [f32; 2] {
    let (mut largest, mut total) = (s.splat(f32::MIN), s.zero());
    // SAFETY: both rows have whole vectors up to the last key.
    unsafe {
        for key in (0..keys).step_by(S::LANES) {
            let product = s.mul(s.load(scores.add(key)), s.splat(problem.scale));
            let score = biased(s, product, s.load(bias.add(key)), problem.mask_level);
            let score = s.select(s.first_lanes(keys - key), score, s.splat(f32::NEG_INFINITY));
            s.store(scores.add(key), score);
            largest = s.max(largest, score);
        }
        let largest = s.max_lanes(largest);
        for key in (0..keys).step_by(S::LANES) {
            let weight = weight::<S, false>(s, s.load(scores.add(key)), s.splat(largest));
            s.store(scores.add(key), weight);
            total = s.add(total, weight);
        }
        [largest, s.sum_lanes(total)]
    }
}
