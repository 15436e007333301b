//! Partial im2col: makes a convolution of few channels, such as a network's first, fit copies of 16 bytes.
//!
//! The taps along the last spatial axis become more channels, in copies of the image and the filters.

use frit_compiler::View;
use frit_ir::{DType, Dim, Result, Window};

use super::Lowering;

/// A thread writes all the channels of a pixel.
const MOST_CHANNELS: usize = 64;

pub struct Im2col<'a> {
    window: &'a Window,
    dtype: DType,
    /// The taps along the last spatial axis, and the channels, before im2col.
    taps: usize,
    channels: usize,
}

impl<'a> Im2col<'a> {
    /// That of the step's convolution, if it could gain by one.
    pub fn of(l: &Lowering<'_>, window: &'a Window) -> Option<Self> {
        let dtype = l.matrix_type().unwrap_or(if l.uses_fragments() { DType::F16 } else { DType::F32 });
        let (filters, copies_chunks) = (&l.step.inputs[1], l.capabilities.has_matrix_units() || l.uses_fragments());
        let [.., taps, channels] = &filters.shape[1..] else { return None };
        let (taps, channels) = (taps.as_usize()?, channels.as_usize()?);
        let gains =
            (1..=MOST_CHANNELS).contains(&taps.saturating_mul(channels)) && !channels.is_multiple_of(16 / dtype.size());
        (gains && filters.dtype == DType::F32 && copies_chunks).then_some(Self { window, dtype, taps, channels })
    }

    /// The new image and filters, and the window to convolve them with.
    pub fn lower(&self, l: &mut Lowering<'_>) -> Result<([View; 2], Window)> {
        let (step, mut window, axis) = (l.step, self.window.clone(), self.window.strides.len() - 1);
        let [stride, dilation] =
            [&mut window.strides, &mut window.dilations].map(|steps| std::mem::replace(&mut steps[axis], 1));
        let (before, _) = std::mem::replace(&mut window.pads[axis], (Dim::ZERO, Dim::ZERO));
        let image = self.copy(l, &step.inputs[0], &step.outputs[0].shape[axis + 1], [stride, dilation], &before)?;
        let filters = self.copy(l, &step.inputs[1], &Dim::ONE, [1, 1], &Dim::ZERO)?;
        Ok(([image, filters], window))
    }

    /// `source [.., length, channels]` as `[.., windows, taps * channels]`, with zeros up to a multiple of 16 bytes.
    fn copy(
        &self,
        l: &mut Lowering<'_>,
        source: &View,
        windows: &Dim,
        [stride, dilation]: [usize; 2],
        before: &Dim,
    ) -> Result<View> {
        let (axis, lanes) = (source.rank() - 2, 16 / self.dtype.size());
        let (lines, width) = (Dim::product(&source.shape[..axis]), (self.taps * self.channels).next_multiple_of(lanes));
        let copy = l.scratch(self.dtype, &[&source.shape[..axis], &[windows.clone(), width.into()]].concat());
        l.for_each("im2col", (&(&lines * windows), 1), |cx, pixel| {
            let ([line, at], from, mut values) =
                (cx.split(pixel, [&lines, windows]), cx.operand(source, 1), Vec::new());
            for tap in 0..self.taps {
                // A position before the start wraps to one far beyond the end.
                let place = at * cx.size(&stride.into()) + cx.size(&(Dim::from(dilation) * tap - before));
                let is_inside = place.lt(cx.size(&source.shape[axis]));
                for channel in 0..self.channels {
                    let position =
                        [(0..axis, line), (axis..axis + 1, place), (axis + 1..axis + 2, cx.k.index(channel))];
                    values.push(is_inside.select(from.load_or_first(from.locate(&position), is_inside)[0], 0));
                }
            }
            values.resize(width, from.zero());
            let to = cx.memory(&copy, self.dtype, lanes);
            values
                .chunks(lanes)
                .enumerate()
                .for_each(|(chunk, values)| to.store(pixel * (width / lanes) + chunk, values));
        })?;
        Ok(copy)
    }
}
