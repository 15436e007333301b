//! Depthwise convolution where neighboring outputs share the inputs that they load. Bytes in narrow groups take it too.

mod elements;

use std::ops::Range;

use frit_ir::DType;

use super::geometry::{Axis, Geometry};
use super::{Job, Method, Output, Run, lay_out};
use crate::axes::{Split, divide, runs};
use crate::cache::{LINE_BYTES, LINE_WORDS};
use crate::gemm::blocking::threads_keep_rows;
use crate::simd::{MAX_LANES, prefetch_to_write};
use crate::{Block, Isa, Simd, with_token};
use elements::{BLOCK, Bf16, Elements, FirstPairs, Floats, Levels, Pairs};

/// The outputs of a line that are summed together. With seven weights and one input, they fill sixteen registers.
const SPAN: usize = 7;
/// The most taps whose weights are in registers together.
const CHUNK: usize = 7;
const TASK_CHANNELS: usize = 4 * LINE_WORDS;
/// The results that the epilogue's tail waits for: many, but still in the first-level cache.
const TAIL_VALUES: usize = 2048;
/// Only x86's vectors, which have so many lanes, multiply [`Pairs`] in one instruction.
const PAIRS_LANES: usize = 8;

#[derive(Debug)]
pub(super) struct Depthwise {
    isa: Isa,
    geometry: Geometry,
    /// The spans of one line.
    line_spans: usize,
    spans: Split,
    /// The number of pieces that the channels are cut into.
    pieces: usize,
    /// Nothing if each group has one channel.
    first_pairs: Option<FirstPairs>,
    reads_bf16: bool,
}

impl Depthwise {
    /// Given the channels in all and in a group, and the taps, the stride and the dilation along a line.
    pub fn has_loop(isa: Isa, [channels, in_group]: [usize; 2], line: [usize; 3]) -> bool {
        if in_group == 1 {
            return matches!(line.into(), (3 | 5, 2, 1) | (2.., 1, 1)) && channels >= isa.lanes();
        }
        let are_blocks = channels > 0 && channels.is_multiple_of(BLOCK) && BLOCK.is_multiple_of(in_group);
        matches!(line, [3, 1 | 2, 1]) && are_blocks && isa.lanes() >= PAIRS_LANES
    }

    /// Nothing if the window is not one of those that have a loop here.
    pub fn new(isa: Isa, geometry: Geometry, group_channels: usize, threads: usize) -> Option<Self> {
        let x = &geometry.axes[2];
        if !Self::has_loop(isa, [geometry.channels, group_channels], [x.taps, x.step, x.dilation])
            || geometry.transposed
        {
            return None;
        }
        let line_spans = x.output.div_ceil(SPAN);
        let (spans, cost) =
            (geometry.lines() * line_spans, SPAN * (geometry.taps() * group_channels.div_ceil(2)).div_ceil(4));
        let by_pixels = Split::new(spans, cost * geometry.channels, threads);
        // Threads share out the channels where they do so in the product before.
        let rounds = (geometry.channels / TASK_CHANNELS / threads.max(1)).min(2);
        let (spans, pieces) =
            if !threads_keep_rows(isa.mr(), geometry.pixels(), threads) && rounds > 0 && by_pixels.tasks > 1 {
                (Split::new(spans, 0, 1), rounds * threads)
            } else {
                (by_pixels, 1)
            };
        let first_pairs = (group_channels > 1).then(|| FirstPairs::new(group_channels));
        Some(Self { isa, geometry, line_spans, spans, pieces, first_pairs, reads_bf16: false })
    }

    /// The same for an input of `bf16`.
    pub fn of_bf16(self) -> Self {
        Self { reads_bf16: true, ..self }
    }

    /// Where the rows of a window are in scratch memory, and the results that wait for an epilogue that changes their type.
    fn scratch(&self) -> ([usize; 2], usize) {
        let Geometry { axes: [z, y, _], channels, .. } = self.geometry;
        lay_out([z.taps * y.taps * size_of::<Row>(), (TAIL_VALUES + SPAN * channels) * size_of::<f32>()])
    }

    /// # Safety
    /// As for [`Method::run`].
    unsafe fn run_on<S: Simd>(&self, s: S, job: &Job<'_>) {
        // SAFETY: these are the elements that the job's input has.
        unsafe {
            let bytes = match job.bytes {
                Some(bytes) => bytes,
                None if self.reads_bf16 => return self.run_with(s, Bf16, job),
                None => return self.run_with(s, Floats, job),
            };
            match (&self.first_pairs, bytes.zero != 0 || bytes.codes.are_signed) {
                (None, false) => self.run_with(s, Levels::<false>(bytes), job),
                (None, true) => self.run_with(s, Levels::<true>(bytes), job),
                _ if const { S::LANES < PAIRS_LANES } => unreachable!("there is no such loop"),
                (Some(first_pairs), false) => self.run_with(s, Pairs::<false> { bytes, first_pairs }, job),
                (Some(first_pairs), true) => self.run_with(s, Pairs::<true> { bytes, first_pairs }, job),
            }
        }
    }

    /// # Safety
    /// As for [`Method::run`], with an input of such elements.
    unsafe fn run_with<S: Simd, E: Elements>(&self, s: S, elements: E, job: &Job<'_>) {
        let Geometry { axes: [z, y, x], batch_pitch, channels, .. } = &self.geometry;
        let compute = match (x.taps, x.step) {
            (3, 1) => sum_span::<S, E, 3, 1>,
            (3, _) => sum_span::<S, E, 3, 2>,
            _ if const { !E::TAKES_ANY_WIDTH } => unreachable!("there is no such loop"),
            (5, 1) => sum_span::<S, E, 5, 1>,
            (5, _) => sum_span::<S, E, 5, 2>,
            (7, _) => sum_span::<S, E, 7, 1>,
            _ => sum_wide_span::<S, E>,
        };
        let (spans, piece) = divide(job.index, self.pieces);
        let edge = |piece: usize| {
            if piece == self.pieces { *channels } else { channels / LINE_WORDS * piece / self.pieces * LINE_WORDS }
        };
        let channels = edge(piece)..edge(piece + 1);

        let [rows, staged] = self.scratch().0.map(|offset| job.scratch.wrapping_add(offset));
        let Output { epilogue, operands, pitch, .. } = job.output;
        let (rows, codes, narrows) =
            (rows.cast::<Row>(), elements.rounding(&job.output), elements.narrows(&job.output));
        let (size, stages) = match codes {
            Some(_) => (1, !epilogue.ends_with_codes()),
            None if narrows => (2, false),
            None => (size_of::<f32>(), epilogue.output_type() != DType::F32),
        };
        // Where the results go, while those of the pixels from `first` on wait for the rest of the epilogue.
        let results = |first: usize| match stages {
            true => job.output.staged_in(staged, size, first, &channels),
            false => job.output,
        };
        let finish = |pixels: Range<usize>| {
            let target = job.output.target(pixels.start, channels.start);
            let (values, stride) = if stages { (staged, channels.len() as isize) } else { (target.start, pitch) };
            let block = Block { values: values.cast(), stride, ..job.output.block(pixels, channels.clone()) };
            // SAFETY: it is called for pixels whose results this task has just written, and the target is their part of the output.
            unsafe {
                match codes {
                    Some(_) => epilogue.apply_after_codes(operands, block, target),
                    None if narrows => {}
                    None => epilogue.apply_tail_into(operands, block, target),
                }
            }
        };

        let (tail_pixels, mut unfinished) = (TAIL_VALUES.div_ceil(channels.len()), None::<Range<usize>>);
        for (line, first, count) in runs(self.spans.range(spans), self.line_spans) {
            let (image, [plane, row]) = self.geometry.locate(line);
            let start = job.input.cast::<u8>().wrapping_offset(image as isize * batch_pitch * E::SIZE);
            let mut row_count = 0;
            for (z_tap, plane) in z.inside(plane) {
                for (y_tap, row) in y.inside(row) {
                    let inputs = start.wrapping_offset((plane * z.pitch + row * y.pitch) * E::SIZE);
                    let weights = job.filters.row((z_tap * y.taps + y_tap) * x.taps * elements.parts());
                    // SAFETY: scratch memory has room for all rows of a window.
                    unsafe { rows.add(row_count).write(Row { inputs, weights }) };
                    row_count += 1;
                }
            }
            // SAFETY: they have just been written.
            let rows = unsafe { std::slice::from_raw_parts(rows, row_count) };
            let (mut position, end) = (first * SPAN, x.output.min((first + count) * SPAN));
            while position < end {
                let pixel = line * x.output + position;
                let start = unfinished.take().map_or(pixel, |pending| pending.start);
                let count = (tail_pixels - (pixel - start)).next_multiple_of(SPAN).min(end - position);
                let column = (position * x.step) as isize - x.before;
                let span = Span { rows, column, axis: x, run: Run { first: pixel, step: 1, count } };
                // SAFETY: the job has this geometry. The span leaves out the padding, and its pixels are this task's.
                unsafe { compute(s, elements, &Job { output: results(start), ..*job }, &span, channels.clone()) };
                position += count;
                if pixel + count - start >= tail_pixels {
                    finish(start..pixel + count);
                } else {
                    unfinished = Some(start..pixel + count);
                }
            }
        }
        unfinished.into_iter().for_each(finish);
    }
}

impl Method for Depthwise {
    fn tasks(&self, _: usize) -> usize {
        self.spans.tasks * self.pieces
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch().1
    }

    fn describe(&self) -> String {
        let method = if self.first_pairs.is_some() { "narrow groups" } else { "depthwise" };
        format!("{} {method}, {SPAN} pixels at a time", self.isa)
    }

    unsafe fn run(&self, job: &Job<'_>) {
        // SAFETY: the job's input, filters and output have the geometry that this was built from.
        with_token!(self.isa, |s| unsafe { self.run_on(s, job) });
    }
}

/// An input line that a window covers, and the weights of the first tap along it.
struct Row {
    inputs: *const u8,
    weights: *const f32,
}

/// Neighboring outputs of a line, of which [`SPAN`] are summed at a time.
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
    /// Up to [`SPAN`] of its outputs, from the one at `first` on.
    #[inline(always)]
    fn part(&self, first: usize) -> Self {
        let run = Run { first: self.run.first + first, step: 1, count: SPAN.min(self.run.count - first) };
        Self { column: self.column + (first * self.axis.step) as isize, run, ..*self }
    }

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

/// Adds `TAPS` neighboring taps of each row, from the `first` on, to the sums of the vector at `channel`.
///
/// If `IS_WHOLE`, only the columns at both ends are tested for padding.
///
/// # Safety
/// The rows' pixels that are inside must be readable, and so must the weights, whose rows are `pitch` apart. If `IS_WHOLE`, the
/// [middle](middle_columns) must be inside.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn add_taps<S: Simd, E: Elements, const TAPS: usize, const STEP: usize, const IS_WHOLE: bool>(
    (s, elements): (S, E),
    sums: &mut [S::F32; SPAN],
    (rows, columns): (&[Row], Columns),
    [channel, first, pitch]: [usize; 3],
) {
    const { assert!((SPAN - 1) * STEP + TAPS <= 17) };
    for part in 0..elements.parts() {
        // SAFETY: it is only given pixels inside the input, which have this vector.
        let read = unsafe { elements.reader(s, channel, part) };
        for row in rows {
            let (line, mut factors) =
                (row.inputs.wrapping_offset(columns.offset.wrapping_mul(E::SIZE)), [s.zero(); TAPS]);
            for tap in 0..TAPS {
                // SAFETY: the row has these weights.
                factors[tap] =
                    unsafe { s.load(row.weights.add(((first + tap) * elements.parts() + part) * pitch + channel)) };
            }
            for_each_constant!(COLUMN in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16] {
                let is_known = const { IS_WHOLE && middle_columns(TAPS, STEP) & (1 << COLUMN) != 0 };
                if const { (SPAN - 1) * STEP + TAPS > COLUMN } && (is_known || columns.inside & (1 << COLUMN) != 0) {
                    let value = read(line.wrapping_offset(columns.pitch.wrapping_mul(COLUMN as isize * E::SIZE)));
                    for pixel in 0..SPAN {
                        let tap = COLUMN.wrapping_sub(pixel * STEP);
                        if tap < TAPS {
                            sums[pixel] = elements.mul_add(s, value, factors[tap], sums[pixel]);
                        }
                    }
                }
            });
        }
    }
}

/// A bit for each column of a span, but for those that the usual padding may cover.
const fn middle_columns(taps: usize, step: usize) -> u32 {
    (1 << ((SPAN - 1) * step + taps - taps / 2)) - (1 << (taps / 2))
}

/// Calls `add` with each part of `span`, the columns of its first taps and the sums of each vector of `channels`, and then stores those.
///
/// # Safety
/// As for [`Method::run`]. There must be at least a vector of channels.
#[inline(always)]
unsafe fn for_each_vector<S: Simd>(
    (s, elements): (S, impl Elements),
    job: &Job<'_>,
    span: &Span<'_>,
    channels: Range<usize>,
    add: impl Fn(&Span<'_>, Columns, &mut [S::F32; SPAN], usize),
) {
    let (span, output, codes) = (*span, job.output, elements.rounding(&job.output));
    s.enter(
        #[inline(always)]
        move || {
            let narrows = elements.narrows(&output);
            let size = match codes {
                Some(_) => 1,
                None if narrows => 2,
                None => size_of::<f32>(),
            };
            for part in (0..span.run.count).step_by(SPAN).map(|first| span.part(first)) {
                let (run, columns, pitch) = (part.run, part.columns(0), output.pitch * size as isize);
                let first = output.start.cast::<u8>().wrapping_offset(run.first as isize * pitch);
                // The last vector overlaps the one before, instead of being partial.
                for channel in channels.clone().step_by(S::LANES).map(|channel| channel.min(channels.end - S::LANES)) {
                    let place =
                        |pixel: usize| first.wrapping_add(channel * size).wrapping_offset(pixel as isize * pitch);
                    let mut sums = [s.zero(); SPAN];
                    if channel * size % LINE_BYTES < S::LANES * size {
                        // The next part's lines may have to come from another core.
                        (SPAN..2 * SPAN).for_each(|pixel| prefetch_to_write(place(pixel)));
                    }
                    add(&part, columns, &mut sums, channel);
                    // SAFETY: the run's outputs are writable, and so is the vector that takes the rest of a part.
                    unsafe {
                        elements.scale(s, &mut sums, channel);
                        if narrows {
                            output.apply_head(s, run, channel, S::LANES, &mut sums);
                            for_each_constant!(PIXEL in [0 1 2 3 4 5 6] {
                                if PIXEL < run.count {
                                    s.store_nearest_bf16(place(PIXEL).cast(), sums[PIXEL], S::LANES);
                                }
                            });
                            continue;
                        }
                        let Some(codes) = codes else {
                            output.finish(s, run, channel, S::LANES, sums);
                            continue;
                        };
                        output.apply_head(s, run, channel, S::LANES, &mut sums);
                        let [a, b, c, d, e, f, g] = sums;
                        let rows = [[a], [b], [c], [d], [e], [f], [g]];
                        if run.count == SPAN {
                            codes.store(s, rows, S::LANES, place);
                        } else {
                            let mut unused = [0u8; MAX_LANES];
                            let unused = unused.as_mut_ptr();
                            codes.store(
                                s,
                                rows,
                                S::LANES,
                                |pixel| if pixel < run.count { place(pixel) } else { unused },
                            );
                        }
                    }
                }
            }
        },
    );
}

/// # Safety
/// As for [`for_each_vector`], with filters that are `TAPS` wide.
unsafe fn sum_span<S: Simd, E: Elements, const TAPS: usize, const STEP: usize>(
    s: S,
    elements: E,
    job: &Job<'_>,
    span: &Span<'_>,
    channels: Range<usize>,
) {
    let pitch = job.filters.padded;
    // SAFETY: the rows and their weights have these channels.
    unsafe {
        for_each_vector(
            (s, elements),
            job,
            span,
            channels,
            #[inline(always)]
            move |part, columns, sums, channel| {
                let (inputs, weights) = ((part.rows, columns), [channel, 0, pitch]);
                match !columns.inside & middle_columns(TAPS, STEP) {
                    0 => add_taps::<S, E, TAPS, STEP, true>((s, elements), sums, inputs, weights),
                    _ => add_taps::<S, E, TAPS, STEP, false>((s, elements), sums, inputs, weights),
                }
            },
        );
    }
}

/// As [`sum_span`], for any width at a stride of one, which it takes in chunks.
///
/// # Safety
/// As for [`for_each_vector`].
unsafe fn sum_wide_span<S: Simd, E: Elements>(
    s: S,
    elements: E,
    job: &Job<'_>,
    span: &Span<'_>,
    channels: Range<usize>,
) {
    let pitch = job.filters.padded;
    // SAFETY: the rows and their weights have these channels and taps.
    unsafe {
        for_each_vector(
            (s, elements),
            job,
            span,
            channels,
            #[inline(always)]
            move |part, _, sums, channel| {
                let within = |tap: isize| tap.clamp(0, part.axis.taps as isize).unsigned_abs();
                let taps = within(1 - SPAN as isize - part.column)..within(part.axis.input as isize - part.column);
                let mut tap = taps.start;
                macro_rules! chunks_of {
                    ($($width:expr),*) => {$(
                        for _ in 0..(tap..taps.end).len() / $width {
                            let (inputs, weights) = ((part.rows, part.columns(tap)), [channel, tap, pitch]);
                            add_taps::<S, E, $width, 1, false>((s, elements), sums, inputs, weights);
                            tap += $width;
                        }
                    )*};
                }
                chunks_of!(CHUNK, 4, 2, 1);
            },
        );
    }
}
