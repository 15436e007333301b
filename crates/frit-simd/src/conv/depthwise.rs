//! Depthwise convolution with a common width and stride, where neighbouring outputs share the inputs that they load.

use std::ops::Range;

use super::geometry::{Axis, Geometry};
use super::{Job, Method};
use crate::axes::{Split, divide, pieces, runs};
use crate::{Isa, Simd, with_token};

/// The outputs of a line that are summed together. With seven weights and one input, they fill sixteen registers.
const SPAN: usize = 7;
/// The channels of the smallest piece that a pixel is cut into, when there are too few pixels to share out.
const PIECE: usize = 64;
/// The results that the epilogue's tail waits for: many, but still in the first-level cache.
const TAIL_VALUES: usize = 2048;

#[derive(Debug)]
pub(super) struct Depthwise {
    isa: Isa,
    geometry: Geometry,
    /// The spans of one line.
    line_spans: usize,
    spans: Split,
    /// Pieces of the channels. The last takes the remainder too.
    pieces: Split,
}

impl Depthwise {
    /// Nothing if the window is not one of those that have a loop here.
    pub fn new(isa: Isa, geometry: Geometry, threads: usize) -> Option<Self> {
        let x = &geometry.axes[2];
        let has_loop = matches!((x.taps, x.step, x.dilation), (3 | 5, 1 | 2, 1) | (7, 1, 1));
        if !has_loop || geometry.transposed || geometry.channels < isa.lanes() {
            return None;
        }
        let line_spans = x.output.div_ceil(SPAN);
        let (spans, cost) = (geometry.lines() * line_spans, SPAN * geometry.taps().div_ceil(4));
        let pieces = (geometry.channels / PIECE).max(1);
        let (spans, pieces) = if spans < 4 * threads && pieces >= 2 * threads {
            (Split::new(spans, 0, 1), Split::new(pieces, spans * cost * PIECE, threads))
        } else {
            (Split::new(spans, cost * geometry.channels, threads), Split::new(pieces, 0, 1))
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
            _ => sum_span::<S, 7, 1>,
        };
        let (spans, piece) = divide(job.index, self.pieces.tasks);
        let end = if piece + 1 == self.pieces.tasks { *channels } else { self.pieces.range(piece).end * PIECE };
        let channels = self.pieces.range(piece).start * PIECE..end;

        let mut unfinished: Option<Range<usize>> = None;
        for (line, first, count) in runs(self.spans.range(spans), self.line_spans) {
            let (image, [plane, row]) = self.geometry.locate(line);
            let [(plane, planes), (row, rows)] = [inside(z, plane), inside(y, row)];
            let offset = (image as isize * batch_pitch).wrapping_add(plane.wrapping_mul(z.pitch));
            let start = job.input.wrapping_offset(offset.wrapping_add(row.wrapping_mul(y.pitch)));
            for (at, pixels) in pieces((count * SPAN).min(x.output - first * SPAN), SPAN) {
                let position = first * SPAN + at;
                let column = (position * x.step) as isize - x.before;
                let below = |limit: isize| (1u32 << (limit - column).clamp(0, 31)) - 1;
                let span = Span {
                    start: start.wrapping_offset(column.wrapping_mul(x.pitch)),
                    planes: planes.clone(),
                    rows: rows.clone(),
                    columns: below(x.input as isize) & !below(0),
                    pixel: line * x.output + position,
                    pixels,
                };
                let pending = unfinished.take().map_or(span.pixel, |pending| pending.start)..span.pixel + pixels;
                // SAFETY: the caller's promise. The span leaves out the padding, and its pixels are this task's.
                unsafe {
                    compute(s, &self.geometry, job, &span, channels.clone());
                    if pending.len() * channels.len() >= TAIL_VALUES {
                        job.output.apply_tail(pending, channels.clone());
                    } else {
                        unfinished = Some(pending);
                    }
                }
            }
        }
        if let Some(pending) = unfinished {
            // SAFETY: as above.
            unsafe { job.output.apply_tail(pending, channels) };
        }
    }
}

impl Method for Depthwise {
    fn tasks(&self, _: usize) -> usize {
        self.spans.tasks * self.pieces.tasks
    }

    fn describe(&self) -> String {
        format!("{} depthwise, {SPAN} pixels at a time", self.isa)
    }

    unsafe fn run(&self, job: &Job<'_>) {
        // SAFETY: the caller's promise.
        with_token!(self.isa, |s| unsafe { self.run_with(s, job) });
    }
}

/// Where the window of `output` starts, and those of its taps that are not padding.
fn inside(axis: &Axis, output: usize) -> (isize, Range<usize>) {
    let start = (output * axis.step) as isize - axis.before;
    let taps_below = |limit: isize| {
        let distance = (limit - start).max(0).unsigned_abs();
        axis.taps.min(if axis.dilation == 1 { distance } else { distance.div_ceil(axis.dilation) })
    };
    (start, taps_below(0)..taps_below(axis.input as isize))
}

/// Up to [`SPAN`] neighbouring outputs of a line.
struct Span {
    /// Where the first one's window starts, which may be in the padding.
    start: *const f32,
    /// The taps along the first two axes that are not padding.
    planes: Range<usize>,
    rows: Range<usize>,
    /// A bit for each column from `start` on, which is set unless it is padding.
    columns: u32,
    pixel: usize,
    pixels: usize,
}

/// Repeats a statement with a constant, because the optimiser does not unroll loops this long by itself.
macro_rules! for_each_constant {
    ($name:ident in [$($value:literal)*] $body:block) => {$({
        const $name: usize = $value;
        $body
    })*};
}

/// # Safety
/// As for [`Method::run`]. There must be at least a vector of channels.
#[expect(clippy::needless_range_loop, reason = "constant indices are what keeps the sums in registers")]
unsafe fn sum_span<S: Simd, const TAPS: usize, const STEP: usize>(
    s: S,
    geometry: &Geometry,
    job: &Job<'_>,
    span: &Span,
    channels: Range<usize>,
) {
    const { assert!((SPAN - 1) * STEP + TAPS <= 17) };
    let ([z, y, x], filters, output) = (geometry.axes, job.filters, job.output);
    let (plane_pitch, row_pitch) =
        (z.pitch.wrapping_mul(z.dilation as isize), y.pitch.wrapping_mul(y.dilation as isize));
    s.enter(
        #[inline(always)]
        move || {
            // The last vector overlaps the one before, instead of being partial.
            for channel in channels.clone().step_by(S::LANES).map(|channel| channel.min(channels.end - S::LANES)) {
                let mut sums = [s.zero(); SPAN];
                // SAFETY: the caller's promise, and only taps inside the input are read.
                unsafe {
                    for plane in span.planes.clone() {
                        for row in span.rows.clone() {
                            let mut weights = [s.zero(); TAPS];
                            for tap in 0..TAPS {
                                weights[tap] = s.load(filters.row((plane * y.taps + row) * TAPS + tap).add(channel));
                            }
                            let offset = (plane as isize).wrapping_mul(plane_pitch);
                            let offset = offset.wrapping_add((row as isize).wrapping_mul(row_pitch));
                            let line = span.start.wrapping_offset(offset).wrapping_add(channel);
                            for_each_constant!(COLUMN in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16] {
                                if const { (SPAN - 1) * STEP + TAPS > COLUMN } && span.columns >> COLUMN & 1 != 0 {
                                    let value = s.load(line.wrapping_offset(x.pitch.wrapping_mul(COLUMN as isize)));
                                    for pixel in 0..SPAN {
                                        let tap = COLUMN.wrapping_sub(pixel * STEP);
                                        if tap < TAPS {
                                            sums[pixel] = s.mul_add(value, weights[tap], sums[pixel]);
                                        }
                                    }
                                }
                            });
                        }
                    }
                    for_each_constant!(PIXEL in [0 1 2 3 4 5 6] {
                        if span.pixels > PIXEL {
                            output.finish(s, span.pixel + PIXEL, channel, S::LANES, sums[PIXEL]);
                        }
                    });
                }
            }
        },
    );
}
