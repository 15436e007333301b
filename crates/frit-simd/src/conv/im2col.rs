//! im2col for bytes: each output pixel's window becomes a row of a matmul. A task copies only its own rows, which stay in its
//! cache, and the int8 GEMM does the rest.

use std::ops::Range;

use frit_ir::Result;

use super::Sliding;
use super::geometry::Geometry;
use crate::axes::runs;
use crate::plane::{self, Plane};
use crate::{Isa, Layout};

/// The windows of an image of bytes.
#[derive(Clone, Debug)]
pub struct Im2col {
    pub(super) geometry: Geometry,
    pub(super) groups: usize,
}

impl Im2col {
    /// For channels in so many groups.
    ///
    /// # Errors
    /// As for [`Convolution::new`](super::Convolution::new).
    pub fn new(sliding: Sliding<'_>, groups: usize) -> Result<Self> {
        Ok(Self { geometry: Geometry::new(sliding, false)?, groups })
    }

    /// The rows as `[groups, pixels.., taps × channels of a group]`, given the output's axes of pixels. They are nowhere in
    /// memory, so the strides count rows.
    pub fn view(&self, pixels: &[usize]) -> Layout {
        let mut view = Layout::dense(&[&[self.groups], pixels].concat());
        view.shape.push(self.geometry.taps() * self.geometry.channels / self.groups);
        view.strides.push(1);
        view
    }

    /// Writes `count` rows of one group, from row `first` of the [view](Im2col::view) on.
    ///
    /// # Safety
    /// `input` must be the image, and `to` have room for the rows.
    pub(crate) unsafe fn write(&self, isa: Isa, input: *mut u8, first: usize, count: usize, padding: u8, to: Plane) {
        let geometry @ Geometry { axes: [z, y, x], channel_pitch, .. } = &self.geometry;
        let (group, first, channels) =
            (first / geometry.pixels(), first % geometry.pixels(), geometry.channels / self.groups);
        let input = input.wrapping_offset((group * channels) as isize * channel_pitch);
        let line_bytes = x.taps * channels;
        // The outputs whose taps along a line are one run of the input.
        let are_joined = x.dilation == 1 && x.pitch == channels as isize * channel_pitch;
        let joined = if are_joined { x.reached_by(0).start..x.reached_by(x.taps - 1).end } else { 0..0 };

        for (line, start, length) in runs(first..first + count, x.output) {
            let ((image, [plane, row]), outputs) = (geometry.locate(line), start..start + length);
            let within = |range: &Range<usize>, outer: &Range<usize>| {
                let start = range.start.clamp(outer.start, outer.end);
                start..range.end.clamp(start, outer.end)
            };
            let middle = within(&joined, &outputs);
            for tap_line in 0..z.taps * y.taps {
                let (plane, row) = (z.source(plane, tap_line / y.taps), y.source(row, tap_line % y.taps));
                let offset = [(image as isize, geometry.batch_pitch), (plane, z.pitch), (row, y.pitch)];
                let source =
                    offset.iter().fold(input, |at, (index, pitch)| at.wrapping_offset(index.wrapping_mul(*pitch)));
                let place = |output: usize, tap: usize| {
                    to.shifted(line * x.output + output - first, tap_line * line_bytes + tap * channels)
                };
                // SAFETY: `to` has these rows, and each gets a part of its own window.
                let pad = |outputs: Range<usize>, tap: usize, bytes: usize| unsafe {
                    outputs.for_each(|output| place(output, tap).start.write_bytes(padding, bytes));
                };
                let copy = |outputs: &Range<usize>, tap: usize, bytes: usize| {
                    let start = source.wrapping_offset(x.source(outputs.start, tap).wrapping_mul(x.pitch));
                    let from = Plane { start, row: x.pitch.wrapping_mul(x.step as isize), column: *channel_pitch };
                    if !outputs.is_empty() {
                        // SAFETY: it is called only for taps that meet the input, and `to` has these rows.
                        unsafe { plane::copy(isa, 1, from, place(outputs.start, tap), outputs.len(), bytes) };
                    }
                };
                if !z.holds(plane) || !y.holds(row) {
                    pad(outputs.clone(), 0, line_bytes);
                    continue;
                }
                copy(&middle, 0, line_bytes);
                for edge in
                    [outputs.start..middle.start, middle.end..outputs.end].iter().filter(|edge| !edge.is_empty())
                {
                    for tap in 0..x.taps {
                        let inside = within(&x.reached_by(tap), edge);
                        pad(edge.start..inside.start, tap, channels);
                        copy(&inside, tap, channels);
                        pad(inside.end..edge.end, tap, channels);
                    }
                }
            }
        }
    }
}
