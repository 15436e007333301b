//! Depthwise convolution where neighboring outputs share the inputs that they load.

use std::ops::Range;

use super::geometry::{Axis, Geometry};
use super::{Job, Method, Run};
use crate::axes::{Split, divide, pieces, runs};
use crate::cache::LINE_WORDS;
use crate::gemm::blocking::threads_keep_rows;
use crate::simd::prefetch_to_write;
use crate::{Isa, Simd, with_token};

/// The outputs of a line that are summed together. With seven weights and one input, they fill sixteen registers.
const SPAN: usize = 7;
/// The most taps whose weights are in registers together.
const CHUNK: usize = 7;
const TASK_CHANNELS: usize = 4 * LINE_WORDS;
/// The results that the epilogue's tail waits for: many, but still in the first-level cache.
const TAIL_VALUES: usize = 2048;

#[derive(Debug)]
pub(super) struct Depthwise {
    isa: Isa,
    geometry: Geometry,
    /// The spans of one line.
    line_spans: usize,
    spans: Split,
    /// The number of pieces that the channels are cut into.
    pieces: usize,
}

impl Depthwise {
    /// Nothing if the window is not one of those that have a loop here.
    pub fn new(isa: Isa, geometry: Geometry, threads: usize) -> Option<Self> {
        let x = &geometry.axes[2];
        let has_loop = matches!((x.taps, x.step, x.dilation), (3 | 5, 2, 1) | (2.., 1, 1));
        if !has_loop || geometry.transposed || geometry.channels < isa.lanes() {
            return None;
        }
        let line_spans = x.output.div_ceil(SPAN);
        let (spans, cost) = (geometry.lines() * line_spans, SPAN * geometry.taps().div_ceil(4));
        let by_pixels = Split::new(spans, cost * geometry.channels, threads);
        // Threads share out the channels where they do so in the product before.
        let rounds = (geometry.channels / TASK_CHANNELS / threads.max(1)).min(2);
        let (spans, pieces) =
            if !threads_keep_rows(isa.mr(), geometry.pixels(), threads) && rounds > 0 && by_pixels.tasks > 1 {
                (Split::new(spans, 0, 1), rounds * threads)
            } else {
                (by_pixels, 1)
            };
        Some(Self { isa, geometry, line_spans, spans, pieces })
    }

    /// # Safety
    /// As for [`Method::run`].
    unsafe fn run_with<S: Simd>(&self, s: S, job: &Job<'_>) {
        let Geometry { axes: [z, y, x], batch_pitch, channels, .. } = &self.geometry;
        let compute = match (x.taps, x.step) {
            (3, 1) => sum_span::<S, 3, 1>,
            (3, _) => sum_span::<S, 3, 2>,
            (5, 1) => sum_span::<S, 5, 1>,
            (5, _) => sum_span::<S, 5, 2>,
            (7, _) => sum_span::<S, 7, 1>,
            _ => sum_wide_span::<S>,
        };
        let (spans, piece) = divide(job.index, self.pieces);
        let edge = |piece: usize| {
            if piece == self.pieces { *channels } else { channels / LINE_WORDS * piece / self.pieces * LINE_WORDS }
        };
        let channels = edge(piece)..edge(piece + 1);

        let mut unfinished: Option<Range<usize>> = None;
        for (line, first, count) in runs(self.spans.range(spans), self.line_spans) {
            let (image, [plane, row]) = self.geometry.locate(line);
            let start = job.input.wrapping_offset(image as isize * batch_pitch);
            let (rows, mut row_count) = (job.scratch.cast::<Row>(), 0);
            for (z_tap, plane) in z.inside(plane) {
                for (y_tap, row) in y.inside(row) {
                    let inputs = start.wrapping_offset(plane * z.pitch + row * y.pitch);
                    let weights = job.filters.row((z_tap * y.taps + y_tap) * x.taps);
                    // SAFETY: scratch memory has room for all rows of a window.
                    unsafe { rows.add(row_count).write(Row { inputs, weights }) };
                    row_count += 1;
                }
            }
            // SAFETY: they have just been written.
            let rows = unsafe { std::slice::from_raw_parts(rows, row_count) };
            for (at, pixels) in pieces((count * SPAN).min(x.output - first * SPAN), SPAN) {
                let position = first * SPAN + at;
                let column = (position * x.step) as isize - x.before;
                let span = Span {
                    rows,
                    column,
                    axis: x,
                    run: Run { first: line * x.output + position, step: 1, count: pixels },
                };
                let pending =
                    unfinished.take().map_or(span.run.first, |pending| pending.start)..span.run.first + pixels;
                // SAFETY: the job has this geometry. The span leaves out the padding, and its pixels are this task's.
                unsafe {
                    compute(s, job, &span, channels.clone());
                    if pending.len() * channels.len() >= TAIL_VALUES {
                        job.output.apply_tail(pending, channels.clone());
                    } else {
                        unfinished = Some(pending);
                    }
                }
            }
        }
        if let Some(pending) = unfinished {
            // SAFETY: this task has just written these pixels and channels.
            unsafe { job.output.apply_tail(pending, channels) };
        }
    }
}

impl Method for Depthwise {
    fn tasks(&self, _: usize) -> usize {
        self.spans.tasks * self.pieces
    }

    fn scratch_bytes(&self) -> usize {
        self.geometry.axes[0].taps * self.geometry.axes[1].taps * size_of::<Row>()
    }

    fn describe(&self) -> String {
        format!("{} depthwise, {SPAN} pixels at a time", self.isa)
    }

    unsafe fn run(&self, job: &Job<'_>) {
        // SAFETY: the job's input, filters and output have the geometry that this was built from.
        with_token!(self.isa, |s| unsafe { self.run_with(s, job) });
    }
}

/// An input line that a window covers, and the weights of the first tap along it.
struct Row {
    inputs: *const f32,
    weights: *const f32,
}

/// Up to [`SPAN`] neighboring outputs of a line.
#[derive(Clone, Copy)]
struct Span<'a> {
    rows: &'a [Row],
    /// Where the first window starts along a row, which may be in the padding.
    column: isize,
    axis: &'a Axis,
    run: Run,
}

/// The pixels of a row that some neighboring taps of a span read.
#[derive(Clone, Copy)]
struct Columns {
    /// The elements from the start of the row to the first.
    offset: isize,
    pitch: isize,
    /// A bit for each, which is set unless it is padding.
    inside: u32,
}

impl Span<'_> {
    #[inline(always)]
    fn columns(&self, first_tap: usize) -> Columns {
        let (column, pitch) = (self.column + first_tap as isize, self.axis.pitch);
        let below = |limit: isize| (1u32 << (limit - column).clamp(0, 31)) - 1;
        Columns { offset: column.wrapping_mul(pitch), pitch, inside: below(self.axis.input as isize) & !below(0) }
    }
}

/// Repeats a statement with a constant, because the optimizer does not unroll loops this long by itself.
macro_rules! for_each_constant {
    ($name:ident in [$($value:literal)*] $body:block) => {$({
        const $name: usize = $value;
        $body
    })*};
}

/// Adds `TAPS` neighboring taps of one row to the sums. `inputs` and `weights` are at the vector's channels.
///
/// # Safety
/// The row's pixels that are inside must be readable, and so must the weights, which are `tap_pitch` apart.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn add_taps<S: Simd, const TAPS: usize, const STEP: usize>(
    s: S,
    sums: &mut [S::F32; SPAN],
    (inputs, columns): (*const f32, Columns),
    (weights, tap_pitch): (*const f32, usize),
) {
    const { assert!((SPAN - 1) * STEP + TAPS <= 17) };
    let (line, mut factors) = (inputs.wrapping_offset(columns.offset), [s.zero(); TAPS]);
    // SAFETY: only these weights, and taps inside the input, are read.
    unsafe {
        for tap in 0..TAPS {
            factors[tap] = s.load(weights.add(tap * tap_pitch));
        }
        for_each_constant!(COLUMN in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16] {
            if const { (SPAN - 1) * STEP + TAPS > COLUMN } && columns.inside & (1 << COLUMN) != 0 {
                let value = s.load(line.wrapping_offset(columns.pitch.wrapping_mul(COLUMN as isize)));
                for pixel in 0..SPAN {
                    let tap = COLUMN.wrapping_sub(pixel * STEP);
                    if tap < TAPS {
                        sums[pixel] = s.mul_add(value, factors[tap], sums[pixel]);
                    }
                }
            }
        });
    }
}

/// Calls `add` with the sums of each vector of `channels`, and then stores them.
///
/// # Safety
/// As for [`Method::run`]. There must be at least a vector of channels.
#[inline(always)]
unsafe fn for_each_vector<S: Simd>(
    s: S,
    job: &Job<'_>,
    run: Run,
    channels: Range<usize>,
    add: impl Fn(&mut [S::F32; SPAN], usize),
) {
    let output = job.output;
    s.enter(
        #[inline(always)]
        move || {
            // The last vector overlaps the one before, instead of being partial.
            for channel in channels.clone().step_by(S::LANES).map(|channel| channel.min(channels.end - S::LANES)) {
                let mut sums = [s.zero(); SPAN];
                if channel % LINE_WORDS < S::LANES {
                    // The next span's lines may have to come from another core.
                    for pixel in SPAN..2 * SPAN {
                        prefetch_to_write(output.at(run.first + pixel, channel));
                    }
                }
                add(&mut sums, channel);
                // SAFETY: the outputs are writable.
                unsafe { output.finish(s, run, channel, S::LANES, sums) };
            }
        },
    );
}

/// # Safety
/// As for [`for_each_vector`], with filters that are `TAPS` wide.
unsafe fn sum_span<S: Simd, const TAPS: usize, const STEP: usize>(
    s: S,
    job: &Job<'_>,
    span: &Span<'_>,
    channels: Range<usize>,
) {
    let (rows, columns, tap_pitch) = (span.rows, span.columns(0), job.filters.padded);
    // SAFETY: the rows and their weights have these channels.
    unsafe {
        for_each_vector(
            s,
            job,
            span.run,
            channels,
            #[inline(always)]
            move |sums, channel| {
                for row in rows {
                    let inputs = (row.inputs.wrapping_add(channel), columns);
                    add_taps::<S, TAPS, STEP>(s, sums, inputs, (row.weights.add(channel), tap_pitch));
                }
            },
        );
    }
}

/// As [`sum_span`], for any width at a stride of one, which it takes in chunks.
///
/// # Safety
/// As for [`for_each_vector`].
unsafe fn sum_wide_span<S: Simd>(s: S, job: &Job<'_>, span: &Span<'_>, channels: Range<usize>) {
    let (span, tap_pitch) = (*span, job.filters.padded);
    let within = |tap: isize| tap.clamp(0, span.axis.taps as isize).unsigned_abs();
    let taps = within(1 - SPAN as isize - span.column)..within(span.axis.input as isize - span.column);
    // SAFETY: the rows and their weights have these channels and taps.
    unsafe {
        for_each_vector(
            s,
            job,
            span.run,
            channels,
            #[inline(always)]
            move |sums, channel| {
                let mut tap = taps.start;
                macro_rules! chunks_of {
                    ($($width:expr),*) => {$(
                        for _ in 0..(tap..taps.end).len() / $width {
                            let (columns, first) = (span.columns(tap), tap * tap_pitch + channel);
                            for row in span.rows {
                                let inputs = (row.inputs.wrapping_add(channel), columns);
                                add_taps::<S, $width, 1>(s, sums, inputs, (row.weights.add(first), tap_pitch));
                            }
                            tap += $width;
                        }
                    )*};
                }
                chunks_of!(CHUNK, 4, 2, 1);
            },
        );
    }
}
