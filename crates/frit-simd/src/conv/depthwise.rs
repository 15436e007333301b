//! Depthwise convolution where neighboring outputs share the inputs that they load.

use std::ops::Range;

use frit_ir::DType;

use super::geometry::{Axis, Geometry};
use super::{Bytes, Job, Method, Output, Run, lay_out};
use crate::axes::{Split, divide, pieces, runs};
use crate::cache::{LINE_BYTES, LINE_WORDS};
use crate::gemm::blocking::threads_keep_rows;
use crate::math::centered;
use crate::simd::{MAX_LANES, prefetch_to_write};
use crate::{Block, Isa, Rounding, Simd, Target, with_token};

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
    /// Given the taps, the stride and the dilation along a line.
    pub fn has_loop(isa: Isa, channels: usize, line: [usize; 3]) -> bool {
        matches!(line.into(), (3 | 5, 2, 1) | (2.., 1, 1)) && channels >= isa.lanes()
    }

    /// Nothing if the window is not one of those that have a loop here.
    pub fn new(isa: Isa, geometry: Geometry, threads: usize) -> Option<Self> {
        let x = &geometry.axes[2];
        if !Self::has_loop(isa, geometry.channels, [x.taps, x.step, x.dilation]) || geometry.transposed {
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

    /// Where the rows of a window are in scratch memory, and the results that wait for an epilogue that changes their type.
    fn scratch(&self) -> ([usize; 2], usize) {
        let Geometry { axes: [z, y, _], channels, .. } = self.geometry;
        lay_out([z.taps * y.taps * size_of::<Row>(), (TAIL_VALUES + SPAN * channels) * size_of::<f32>()])
    }

    /// # Safety
    /// As for [`Method::run`], with an input of such elements.
    unsafe fn run_with<S: Simd, E: Elements>(&self, s: S, elements: E, job: &Job<'_>) {
        let Geometry { axes: [z, y, x], batch_pitch, channels, .. } = &self.geometry;
        let compute = match (x.taps, x.step) {
            (3, 1) => sum_span::<S, E, 3, 1>,
            (3, _) => sum_span::<S, E, 3, 2>,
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
        let (rows, codes) = (rows.cast::<Row>(), elements.rounding(&job.output));
        let (size, stages) = match codes {
            Some(_) => (1, !epilogue.ends_with_codes()),
            None => (size_of::<f32>(), epilogue.output_type() != DType::F32),
        };
        // Where the results go, while those of the pixels from `first` on wait for the rest of the epilogue.
        let results = |first: usize| match stages {
            true => {
                let start = staged.wrapping_sub((first * channels.len() + channels.start) * size).cast();
                Output { start, pitch: channels.len() as isize, ..job.output }
            }
            false => job.output,
        };
        let finish = |pixels: Range<usize>| {
            let offset =
                (pixels.start as isize * pitch + channels.start as isize) * epilogue.output_type().size() as isize;
            let target = Target {
                start: job.output.start.wrapping_byte_offset(offset).cast(),
                row_stride: pitch,
                column_stride: 1,
            };
            let (values, stride) = if stages { (staged, channels.len() as isize) } else { (target.start, pitch) };
            let block = Block { values: values.cast(), stride, ..job.output.block(pixels, channels.clone()) };
            // SAFETY: it is called for pixels whose results this task has just written, and the target is their part of the output.
            unsafe {
                match codes {
                    Some(_) => epilogue.apply_after_codes(operands, block, target),
                    None => epilogue.apply_tail_into(operands, block, target),
                }
            }
        };

        let mut unfinished: Option<Range<usize>> = None;
        for (line, first, count) in runs(self.spans.range(spans), self.line_spans) {
            let (image, [plane, row]) = self.geometry.locate(line);
            let start = job.input.cast::<u8>().wrapping_offset(image as isize * batch_pitch * E::SIZE);
            let mut row_count = 0;
            for (z_tap, plane) in z.inside(plane) {
                for (y_tap, row) in y.inside(row) {
                    let inputs = start.wrapping_offset((plane * z.pitch + row * y.pitch) * E::SIZE);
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
                    compute(s, elements, &Job { output: results(pending.start), ..*job }, &span, channels.clone())
                };
                if pending.len() * channels.len() >= TAIL_VALUES {
                    finish(pending);
                } else {
                    unfinished = Some(pending);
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
        format!("{} depthwise, {SPAN} pixels at a time", self.isa)
    }

    unsafe fn run(&self, job: &Job<'_>) {
        // SAFETY: the job's input, filters and output have the geometry that this was built from.
        with_token!(self.isa, |s| unsafe {
            match job.bytes {
                Some(bytes) => self.run_with(s, bytes, job),
                None => self.run_with(s, Floats, job),
            }
        });
    }
}

/// What an input holds.
trait Elements: Copy {
    const SIZE: isize;

    /// # Safety
    /// A vector's elements must be readable.
    unsafe fn load<S: Simd>(self, s: S, from: *const u8) -> S::F32;

    /// The results for the sums of the vector that starts at `channel`.
    ///
    /// # Safety
    /// The output must have those channels.
    #[inline(always)]
    unsafe fn scale<S: Simd>(self, _: S, _sums: &mut [S::F32; SPAN], _channel: usize) {}

    /// What makes bytes of the results while they are in registers.
    #[inline(always)]
    fn rounding(self, _: &Output<'_>) -> Option<Rounding> {
        None
    }
}

#[derive(Clone, Copy)]
struct Floats;

impl Elements for Floats {
    const SIZE: isize = 4;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, from: *const u8) -> S::F32 {
        // SAFETY: a vector of `f32` is readable.
        unsafe { s.load(from.cast()) }
    }
}

impl Elements for Bytes {
    const SIZE: isize = 1;

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, from: *const u8) -> S::F32 {
        // SAFETY: a vector's bytes are readable.
        centered(s, unsafe { s.load_u8(from, S::LANES) }, self.zero as f32, self.codes.are_signed)
    }

    #[inline(always)]
    unsafe fn scale<S: Simd>(self, s: S, sums: &mut [S::F32; SPAN], channel: usize) {
        // SAFETY: there is one scale, or one for each channel.
        let scales = unsafe {
            if self.codes.scale_stride == 0 { s.splat(*self.scales) } else { s.load(self.scales.add(channel)) }
        };
        for sum in sums {
            *sum = s.mul(*sum, scales);
        }
    }

    #[inline(always)]
    fn rounding(self, output: &Output<'_>) -> Option<Rounding> {
        output.epilogue.codes()
    }
}

/// An input line that a window covers, and the weights of the first tap along it.
struct Row {
    inputs: *const u8,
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
unsafe fn add_taps<S: Simd, E: Elements, const TAPS: usize, const STEP: usize>(
    (s, elements): (S, E),
    sums: &mut [S::F32; SPAN],
    (inputs, columns): (*const u8, Columns),
    (weights, tap_pitch): (*const f32, usize),
) {
    const { assert!((SPAN - 1) * STEP + TAPS <= 17) };
    let (line, mut factors) = (inputs.wrapping_offset(columns.offset.wrapping_mul(E::SIZE)), [s.zero(); TAPS]);
    // SAFETY: only these weights, and taps inside the input, are read.
    unsafe {
        for tap in 0..TAPS {
            factors[tap] = s.load(weights.add(tap * tap_pitch));
        }
        for_each_constant!(COLUMN in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16] {
            if const { (SPAN - 1) * STEP + TAPS > COLUMN } && columns.inside & (1 << COLUMN) != 0 {
                let value = elements.load(s, line.wrapping_offset(columns.pitch.wrapping_mul(COLUMN as isize * E::SIZE)));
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
    (s, elements): (S, impl Elements),
    job: &Job<'_>,
    run: Run,
    channels: Range<usize>,
    add: impl Fn(&mut [S::F32; SPAN], usize),
) {
    let (output, codes) = (job.output, elements.rounding(&job.output));
    s.enter(
        #[inline(always)]
        move || {
            let mut unused = [0u8; MAX_LANES];
            let (unused, size) = (unused.as_mut_ptr(), if codes.is_some() { 1 } else { size_of::<f32>() });
            let first = output.start.cast::<u8>().wrapping_offset(run.first as isize * output.pitch * size as isize);
            let place = |pixel: usize, channel: usize| {
                first.wrapping_offset((pixel as isize * output.pitch + channel as isize) * size as isize)
            };
            // The last vector overlaps the one before, instead of being partial.
            for channel in channels.clone().step_by(S::LANES).map(|channel| channel.min(channels.end - S::LANES)) {
                let mut sums = [s.zero(); SPAN];
                if channel * size % LINE_BYTES < S::LANES * size {
                    // The next span's lines may have to come from another core.
                    for pixel in SPAN..2 * SPAN {
                        prefetch_to_write(place(pixel, channel));
                    }
                }
                add(&mut sums, channel);
                // SAFETY: the run's outputs are writable, and so is the vector that takes the rest of a span.
                unsafe {
                    elements.scale(s, &mut sums, channel);
                    let Some(codes) = codes else {
                        output.finish(s, run, channel, S::LANES, sums);
                        continue;
                    };
                    output.apply_head(s, run, channel, S::LANES, &mut sums);
                    let [a, b, c, d, e, f, g] = sums;
                    let place = |pixel| if pixel < run.count { place(pixel, channel) } else { unused };
                    codes.store(s, [[a], [b], [c], [d], [e], [f], [g]], S::LANES, place);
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
    let (rows, columns, tap_pitch) = (span.rows, span.columns(0), job.filters.padded);
    // SAFETY: the rows and their weights have these channels.
    unsafe {
        for_each_vector(
            (s, elements),
            job,
            span.run,
            channels,
            #[inline(always)]
            move |sums, channel| {
                for row in rows {
                    let inputs = (row.inputs.wrapping_add(channel * E::SIZE as usize), columns);
                    add_taps::<S, E, TAPS, STEP>((s, elements), sums, inputs, (row.weights.add(channel), tap_pitch));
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
    let (span, tap_pitch) = (*span, job.filters.padded);
    let within = |tap: isize| tap.clamp(0, span.axis.taps as isize).unsigned_abs();
    let taps = within(1 - SPAN as isize - span.column)..within(span.axis.input as isize - span.column);
    // SAFETY: the rows and their weights have these channels and taps.
    unsafe {
        for_each_vector(
            (s, elements),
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
                                let inputs = (row.inputs.wrapping_add(channel * E::SIZE as usize), columns);
                                add_taps::<S, E, $width, 1>((s, elements), sums, inputs, (row.weights.add(first), tap_pitch));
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
