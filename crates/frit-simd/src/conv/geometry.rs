//! Which input pixels each output pixel reads.

use std::ops::Range;

use frit_ir::{Result, ensure};

use super::Sliding;
use crate::axes::Axes;

/// Positions stay far enough below `isize::MAX` that sums and small multiples of them can't overflow.
const MAX_POSITION: u128 = isize::MAX as u128 >> 6;
/// Scratch memory holds a few entries for each tap.
const MAX_TAPS: usize = 1 << 22;

/// How a window moves along one spatial axis.
///
/// In a convolution or a pool, tap `t` of output `o` reads input `o * stride + t * dilation - before`. In a transposed
/// convolution, the input and the output change places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    /// The number of taps.
    pub taps: usize,
    /// The distance between windows.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding at the start. That at the end follows from the output's length.
    pub before: isize,
}

/// A [`Slide`] at known sizes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub taps: usize,
    pub dilation: usize,
    pub before: isize,
    /// The inputs from one window to the next: the stride, or one if transposed.
    pub step: usize,
    /// The outputs from one that has some set of taps to the next that has it: one, or the stride if transposed.
    pub period: usize,
    pub input: usize,
    pub output: usize,
    /// The elements between neighboring inputs.
    pub pitch: isize,
}

impl Axis {
    const UNIT: Self = Self { taps: 1, dilation: 1, before: 0, step: 1, period: 1, input: 1, output: 1, pitch: 0 };

    pub fn is_unit(&self) -> bool {
        (self.taps, self.before, self.input, self.output) == (1, 0, 1, 1)
    }

    /// Whether `position` is an input rather than padding.
    #[inline(always)]
    pub fn holds(&self, position: isize) -> bool {
        (position as usize) < self.input
    }

    /// The length of the padded input that a convolution's windows cover.
    pub fn span(&self) -> usize {
        self.output.saturating_sub(1) * self.step + (self.taps - 1) * self.dilation + 1
    }

    /// The outputs of a convolution for which `tap` reads an input rather than padding.
    pub fn reached_by(&self, tap: usize) -> Range<usize> {
        let first_from = |position: isize| usize::try_from(position).map_or(0, |at| at.div_ceil(self.step));
        let start = self.before - (tap * self.dilation) as isize;
        first_from(start).min(self.output)..first_from(start + self.input as isize).min(self.output)
    }

    /// The position that `tap` of a convolution's `output` reads.
    #[inline(always)]
    pub fn source(&self, output: usize, tap: usize) -> isize {
        (output * self.step + tap * self.dilation) as isize - self.before
    }

    /// A range that includes every tap that reads an input for one of `outputs`, of which there must be some.
    #[inline]
    pub fn taps_reaching(&self, outputs: &Range<usize>, transposed: bool) -> Range<usize> {
        let [first, last, last_input] = [outputs.start as isize, outputs.end as isize - 1, self.input as isize - 1];
        let (nearest, farthest) = match transposed {
            true => (first - last_input * self.period as isize, last),
            false => (-last * self.step as isize, last_input - first * self.step as isize),
        };
        let first_from = |reach: isize| match (self.before + reach).max(0).unsigned_abs() {
            distance if self.dilation == 1 => distance.min(self.taps),
            distance => distance.div_ceil(self.dilation).min(self.taps),
        };
        first_from(nearest)..first_from(farthest + 1)
    }

    /// The taps of a convolution's `output` that are not padding, each with the position that it reads.
    #[inline]
    pub fn inside(self, output: usize) -> impl Iterator<Item = (usize, isize)> + Clone {
        self.taps_reaching(&(output..output + 1), false).map(move |tap| (tap, self.source(output, tap)))
    }

    /// Whether some window of a convolution may hold nothing but padding.
    pub fn has_empty_windows(&self) -> bool {
        let skips_the_input = self.taps > 1 && self.dilation > self.input;
        let last = self.source(self.output.saturating_sub(1), 0);
        self.input == 0 || skips_the_input || self.source(0, self.taps - 1) < 0 || last >= self.input as isize
    }

    /// The distance between the taps that reach the same outputs, which is one unless transposed.
    pub fn tap_step(&self) -> usize {
        let (mut divisor, mut rest) = (self.period, self.dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        self.period / divisor
    }

    /// The taps of an average window of a convolution that are not padding.
    pub fn mean_taps_inside(&self) -> f64 {
        (0..self.taps).map(|tap| self.reached_by(tap).len() as f64).sum::<f64>() / self.output.max(1) as f64
    }

    /// Whether a convolution reads padding.
    pub fn is_padded(&self) -> bool {
        self.before > 0 || self.span() as isize - self.before > self.input as isize
    }
}

/// A window's tensors, as three spatial axes. A *line* is the pixels that differ only on the last.
#[derive(Clone, Copy, Debug)]
pub(super) struct Geometry {
    pub batch: usize,
    pub batch_pitch: isize,
    pub axes: [Axis; 3],
    pub channels: usize,
    pub channel_pitch: isize,
    pub output_channels: usize,
    /// The elements between neighboring output pixels.
    pub output_pitch: isize,
    pub transposed: bool,
}

impl Geometry {
    pub fn new(sliding: Sliding<'_>, transposed: bool) -> Result<Self> {
        let Sliding { input, output, slides } = sliding;
        let last = slides.len() + 1;
        assert!(input.rank() == last + 1 && output.rank() == last + 1 && input.shape[0] == output.shape[0]);

        let mut axes = Vec::new();
        for (index, &Slide { taps, stride, dilation, before }) in slides.iter().enumerate() {
            ensure!(taps.min(stride).min(dilation) > 0, Unsupported, "a window's taps, stride or dilation is zero");
            let (pitch, input, output) = (input.strides[index + 1], input.shape[index + 1], output.shape[index + 1]);
            let windows = input.max(output).max(1) as u128 * stride as u128;
            let reach = windows.max(taps as u128 * dilation as u128).max(before.unsigned_abs() as u128);
            ensure!(reach <= MAX_POSITION, Unsupported, "a window reaches too far");
            let (step, period) = if transposed { (1, stride) } else { (stride, 1) };
            axes.push(Axis { taps, dilation, before, step, period, input, output, pitch });
        }
        // A signal that is stored as an image of width one then has long lines too.
        axes.retain(|axis| !axis.is_unit());
        ensure!(axes.len() <= 3, Unsupported, "a window has more than three axes");
        let taps = axes.iter().fold(1usize, |taps, axis| taps.saturating_mul(axis.taps));
        ensure!(taps <= MAX_TAPS, Unsupported, "a window has too many taps");
        let mut padded = [Axis::UNIT; 3];
        padded[3 - axes.len()..].copy_from_slice(&axes);

        let mut pixels = Axes::new(&output.shape, &[(output, 1)], |axis| axis < last);
        let output_pitch = pixels.take(None).strides[0];
        let is_matrix = pixels.as_slice().is_empty() && (output.shape[last] == 1 || output.strides[last] == 1);
        ensure!(is_matrix || output.shape.contains(&0), Unsupported, "a window's output must have its channels last");
        Ok(Self {
            batch: input.shape[0],
            batch_pitch: input.strides[0],
            axes: padded,
            channels: input.shape[last],
            channel_pitch: if input.shape[last] <= 1 { 1 } else { input.strides[last] },
            output_channels: output.shape[last],
            output_pitch,
            transposed,
        })
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The number of lines that there is something to write in.
    pub fn lines(&self) -> usize {
        let [z, y, x] = &self.axes;
        let is_empty = [self.batch, z.output, y.output, x.output, self.output_channels].contains(&0);
        if is_empty { 0 } else { self.batch * z.output * y.output }
    }

    /// The number of pixels that there is something to write in.
    pub fn pixels(&self) -> usize {
        self.lines() * self.axes[2].output
    }

    /// The image of an output line, and its position on the first two axes.
    #[inline]
    pub fn locate(&self, line: usize) -> (usize, [usize; 2]) {
        let (plane, y) = crate::axes::divide(line, self.axes[1].output);
        let (image, z) = crate::axes::divide(plane, self.axes[0].output);
        (image, [z, y])
    }

    /// For each axis, positions that include those of all `pixels`, of which there must be some.
    pub fn bounds(&self, pixels: &Range<usize>) -> [Range<usize>; 3] {
        let (mut bounds, mut ends) = (self.axes.map(|axis| 0..axis.output), [pixels.start, pixels.end - 1]);
        for (axis, bound) in self.axes.iter().zip(&mut bounds).rev() {
            let [first, last] = ends.map(|end| end % axis.output);
            ends = ends.map(|end| end / axis.output);
            if ends[0] == ends[1] {
                *bound = first..last + 1;
            }
        }
        bounds
    }

    /// Whether any tap of any output may have no input to read.
    pub fn is_padded(&self) -> bool {
        self.transposed || self.axes.iter().any(Axis::is_padded)
    }

    /// The same for an input of 16-bit numbers, with each two channels as one. Nothing unless they lie in such words.
    pub fn in_pairs(mut self) -> Option<Self> {
        let pitches = self.axes.iter_mut().filter(|axis| axis.input > 1).map(|axis| &mut axis.pitch);
        let mut are_words = self.channel_pitch == 1 && self.channels.is_multiple_of(2);
        for pitch in pitches.chain((self.batch > 1).then_some(&mut self.batch_pitch)) {
            are_words &= *pitch % 2 == 0;
            *pitch /= 2;
        }
        are_words.then_some(Self { channels: self.channels / 2, ..self })
    }

    /// Whether a window's taps along a line are neighbors, and not nearly all in the padding.
    pub fn could_join_taps(&self) -> bool {
        let x = &self.axes[2];
        !self.transposed && x.dilation == 1 && (2..=2 * x.input + 16).contains(&x.taps)
    }

    /// Whether the taps along a line always read one contiguous run of the input.
    pub fn can_join_taps(&self) -> bool {
        let x = &self.axes[2];
        self.could_join_taps() && !x.is_padded() && self.channel_pitch == 1 && x.pitch == self.channels as isize
    }

    /// Where it can, makes the taps along a line one tap with all their channels. Returns how many became one.
    pub fn join_taps(&mut self) -> usize {
        let joined = if self.can_join_taps() { std::mem::replace(&mut self.axes[2].taps, 1) } else { 1 };
        self.channels *= joined;
        joined
    }
}
