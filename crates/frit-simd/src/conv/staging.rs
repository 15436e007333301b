//! A copy of an input that the methods can't read where it lies, such as a planar image or one that is to be rounded.

use frit_ir::{Result, ensure};

use super::geometry::Geometry;
use crate::Isa;
use crate::axes::{Split, runs};
use crate::microkernel::Bf16Dot;
use crate::plane::{self, Plane};

const SIZE: usize = size_of::<f32>();

/// Copies an input into dense lines with channels last.
#[derive(Debug)]
pub(super) struct Staging {
    isa: Isa,
    source: Geometry,
    /// The times that each channel is repeated.
    copies: usize,
    /// The zero pixels at the start of each line.
    margin: usize,
    /// The pixels of a line, with the zeros at both ends.
    width: usize,
    /// What rounds each two channels to one word, if anything does.
    pairs: Option<Bf16Dot>,
    /// The words from one pixel to the next.
    pitch: usize,
    elements: usize,
    split: Split,
}

impl Staging {
    /// Plans a copy if one is needed, and then makes `geometry` describe that copy.
    ///
    /// If `joins_taps`, lines get their padding as zeros, so that [`Geometry::join_taps`] succeeds. With `pairs`, which
    /// goes with neither that nor `copies`, the geometry's channels become words.
    pub fn if_needed(
        isa: Isa,
        geometry: &mut Geometry,
        copies: usize,
        joins_taps: bool,
        pairs: Option<Bf16Dot>,
        threads: usize,
    ) -> Result<Option<Self>> {
        let source = *geometry;
        let [z, y, x] = source.axes;
        let margin = x.before.max(0).unsigned_abs();
        let padded = (margin + x.input).max(x.span().saturating_add_signed(-x.before.min(0)));
        // A file may ask for any amount of padding, which must not become memory.
        let pads = joins_taps && padded <= 2 * (x.input + x.taps);
        let is_needed = source.channel_pitch != 1 || copies > 1 || pairs.is_some() || (pads && !source.can_join_taps());
        if !is_needed || source.pixels() == 0 {
            return Ok(None);
        }
        let (margin, width) = if pads { (margin, padded) } else { (0, x.input) };
        let channels = if pairs.is_some() { source.channels / 2 } else { source.channels * copies };
        let words = if pairs.is_some() { channels.next_multiple_of(isa.lanes()) } else { channels };
        let lengths = [words, width, y.input, z.input, source.batch];
        let most = lengths.iter().fold(SIZE, |bytes, &length| bytes.saturating_mul(length.max(1)));
        ensure!(most < isize::MAX as usize / 2, Unsupported, "a window's input is too large to copy");

        (geometry.channels, geometry.channel_pitch) = (channels, 1);
        (geometry.axes[2].input, geometry.axes[2].before) = (width, x.before - margin as isize);
        let mut pitch = words;
        for axis in geometry.axes.iter_mut().rev() {
            axis.pitch = pitch as isize;
            pitch *= axis.input;
        }
        geometry.batch_pitch = pitch as isize;
        let split = Split::new(lengths[1..].iter().product(), 2 * words, threads);
        Ok(Some(Self {
            isa,
            source,
            copies,
            margin,
            width,
            pairs,
            pitch: words,
            elements: pitch * source.batch,
            split,
        }))
    }

    pub fn describe(&self) -> &'static str {
        if self.pairs.is_some() { ", multiplied in bf16" } else { ", input staged" }
    }

    pub fn tasks(&self) -> usize {
        self.split.tasks
    }

    /// Room for one pixel, where its channels must be brought together before they are rounded.
    pub fn scratch_bytes(&self) -> usize {
        usize::from(self.pairs.is_some()) * self.source.channels * SIZE
    }

    pub fn bytes(&self) -> usize {
        self.elements * SIZE
    }

    /// # Safety
    /// `input` must be the tensor that the plan was made for, and `staged` and `scratch` must have room for
    /// [`Staging::bytes`] and [`Staging::scratch_bytes`].
    pub unsafe fn run(&self, task: usize, input: *mut u8, staged: *mut u8, scratch: *mut u8) {
        let Geometry { batch_pitch, axes: [z, y, x], channels, channel_pitch, .. } = self.source;
        let (pixel_bytes, size) = (self.pitch * SIZE, SIZE as isize);
        for (line, first, count) in runs(self.split.range(task), self.width) {
            let (image, plane, row) = (line / y.input / z.input, line / y.input % z.input, line % y.input);
            let offset = image as isize * batch_pitch + plane as isize * z.pitch + row as isize * y.pitch;
            let from = Plane {
                start: input.wrapping_offset(offset * size),
                row: x.pitch * size,
                column: channel_pitch * size,
            };
            let start = staged.wrapping_add(line * self.width * pixel_bytes);
            let to = Plane { start, row: pixel_bytes as isize, column: self.copies as isize * size };
            if let Some(dot) = self.pairs {
                let place = |pixel| (to.at(pixel, 0).cast(), self.pitch as isize);
                // SAFETY: these are the task's pixels of the input, and of the copy, which has room for the padding.
                unsafe {
                    if channel_pitch == 1 {
                        dot.round_rows((from.at(first, 0).cast(), x.pitch), place(first), count, channels);
                        continue;
                    }
                    for pixel in first..first + count {
                        plane::copy(
                            self.isa,
                            SIZE,
                            from.shifted(pixel, 0),
                            Plane::packed(scratch, channels, SIZE),
                            1,
                            channels,
                        );
                        dot.round_rows((scratch.cast(), 0), place(pixel), 1, channels);
                    }
                }
                continue;
            }
            let [begin, end] = [self.margin, self.margin + x.input].map(|edge| edge.clamp(first, first + count));
            // SAFETY: these are the task's pixels of the copy, and those of the input that they stand for.
            unsafe {
                to.at(first, 0).write_bytes(0, (begin - first) * pixel_bytes);
                to.at(end, 0).write_bytes(0, (first + count - end) * pixel_bytes);
                for copy in (0..self.copies).filter(|_| begin < end) {
                    let to = Plane { start: to.at(begin, 0).add(copy * SIZE), ..to };
                    plane::copy(self.isa, SIZE, from.shifted(begin - self.margin, 0), to, end - begin, channels);
                }
            }
        }
    }
}
