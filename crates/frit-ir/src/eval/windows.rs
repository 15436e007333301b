//! Convolutions and pools, with channels last.

use super::walk::Clock;
use super::wide::{Reader, Wide, Writer, add_scaled, scratch};
use crate::{DType, Reduction, Result, Sizes, Tensor, Window};

/// One spatial axis of a window. Positions are `i128`, in which no product of two sizes overflows.
struct Axis {
    input: i128,
    taps: i128,
    stride: i128,
    dilation: i128,
    before: i128,
}

/// Finds the pixels of the input that one pixel of the result is made from.
pub(super) struct Taps {
    axes: Vec<Axis>,
    transposed: bool,
}

impl Taps {
    pub fn new(x: &Tensor, taps: &[usize], window: &Window, transposed: bool, sizes: &Sizes) -> Result<Self> {
        let axis = |at: usize| {
            Ok(Axis {
                input: x.shape()[at + 1] as i128,
                taps: taps[at] as i128,
                stride: window.strides[at] as i128,
                dilation: window.dilations[at] as i128,
                before: sizes.value(&window.pads[at].0)?.into(),
            })
        };
        Ok(Self { axes: (0..taps.len()).map(axis).collect::<Result<_>>()?, transposed })
    }

    /// Calls `visit(tap, source)` for each tap that meets the input, for `pixel` of a result of this shape. Taps and
    /// pixels are counted in row-major order.
    fn for_each(&self, pixel: usize, shape: &[usize], visit: &mut dyn FnMut(usize, usize)) {
        let space = &shape[1..shape.len() - 1];
        self.descend(pixel, space, (0, (pixel / space.iter().product::<usize>()) as i128), visit);
    }

    /// Extends a tap and a source pixel by the axes that are left in `space`.
    fn descend(&self, pixel: usize, space: &[usize], so_far: (i128, i128), visit: &mut dyn FnMut(usize, usize)) {
        let [length, inner @ ..] = space else { return visit(so_far.0 as usize, so_far.1 as usize) };
        let Axis { input, taps, stride, dilation, before } = self.axes[self.axes.len() - space.len()];
        let at = (pixel / inner.iter().product::<usize>() % length) as i128;
        let mut meet = |tap, source| {
            self.descend(
                pixel,
                inner,
                (so_far.0.wrapping_mul(taps).wrapping_add(tap), so_far.1 * input + source),
                visit,
            );
        };
        if self.transposed {
            // Either the taps or the inputs may be far more than meet, so the fewer are tried.
            let (position, last_input) = (at + before, input - 1);
            let within = |most: i128, step: i128, count: i128| {
                (position - most + step - 1).div_euclid(step).max(0)..(position.div_euclid(step) + 1).min(count)
            };
            let (by_tap, by_input) =
                (within(last_input * stride, dilation, taps), within((taps - 1) * dilation, stride, input));
            if by_tap.end - by_tap.start <= by_input.end - by_input.start {
                let scaled = by_tap.map(|tap| (tap, position - tap * dilation));
                scaled.filter(|(_, scaled)| scaled % stride == 0).for_each(|(tap, scaled)| meet(tap, scaled / stride));
            } else {
                let scaled = by_input.rev().map(|source| (position - source * stride, source));
                scaled
                    .filter(|(scaled, _)| scaled % dilation == 0)
                    .for_each(|(scaled, source)| meet(scaled / dilation, source));
            }
        } else {
            let start = at * stride - before;
            let first_from = |position: i128| (position - start + dilation - 1).div_euclid(dilation).clamp(0, taps);
            (first_from(0)..first_from(input)).for_each(|tap| meet(tap, start + tap * dilation));
        }
    }
}

pub(super) fn convolve<W: Wide>(
    x: &Tensor,
    w: &Tensor,
    taps: &Taps,
    groups: usize,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    if x.count() == 0 || w.count() == 0 {
        return Ok(());
    }
    let (shape, last) = (out.shape().to_vec(), x.rank() - 1);
    let (inputs, outputs) = (x.shape()[last], shape[last]);
    let (group_inputs, group_outputs) = (inputs / groups, outputs / groups);
    let tap_count: usize = w.shape()[1..last].iter().product();

    // Both kinds of filter become `[taps, inputs, outputs / groups]`.
    let (mut filters, w) = (scratch::<W>(w.count(), clock.limits)?, Reader::new(w));
    for (row, values) in filters.chunks_exact_mut(group_outputs).enumerate() {
        let (tap, input) = (row / inputs, row % inputs);
        let (group, member) = (input / group_inputs, input % group_inputs);
        for (output, value) in values.iter_mut().enumerate() {
            *value = w.get(match taps.transposed {
                true => (input * tap_count + tap) * group_outputs + output,
                false => ((group * group_outputs + output) * tap_count + tap) * group_inputs + member,
            });
        }
    }

    let pixels = out.count() / outputs;
    let (x, mut writer, mut sums) = (Reader::new(x), Writer::new(out)?, scratch::<W>(outputs, clock.limits)?);
    for pixel in 0..pixels {
        sums.fill(W::default());
        taps.for_each(pixel, &shape, &mut |tap, source| {
            for (group, sums) in sums.chunks_exact_mut(group_outputs).enumerate() {
                for input in group * group_inputs..(group + 1) * group_inputs {
                    add_scaled(
                        sums,
                        x.get(source * inputs + input),
                        &filters[(tap * inputs + input) * group_outputs..],
                    );
                }
            }
        });
        writer.set_all(pixel * outputs, &sums);
        clock.tick(filters.len())?;
    }
    Ok(())
}

pub(super) fn convolve_bytes(
    [x, w, x_zero, w_zero]: [&Tensor; 4],
    scale: Option<&Tensor>,
    (taps, groups): (&Taps, usize),
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (limits, shape) = (clock.limits, out.shape().to_vec());
    let centered = |bytes: &Tensor, zeros: &Tensor| {
        let difference = |at| bytes.get(at).to_i128() - zeros.get(at / (bytes.count() / zeros.count())).to_i128();
        Tensor::from_fn(DType::I32, bytes.shape(), limits, |at| Ok((difference(at) as i32).into()))
    };
    let mut sums = Tensor::from_fn(DType::I32, &shape, limits, |_| Ok(0.into()))?;
    convolve::<i128>(&centered(x, x_zero)?, &centered(w, w_zero)?, taps, groups, &mut sums, clock)?;
    *out = match scale {
        Some(scale) => Tensor::from_fn(DType::F32, &shape, limits, |at| {
            Ok((sums.get(at).to_i128() as f32 * scale.get(at % scale.count()).to_f64() as f32).into())
        })?,
        None => sums,
    };
    Ok(())
}

pub(super) fn pool<W: Wide>(
    kind: Reduction,
    x: &Tensor,
    taps: &Taps,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let (shape, count) = (out.shape().to_vec(), out.count());
    let channels = shape[shape.len() - 1];
    let (reader, mut writer, mut totals) = (Reader::new(x), Writer::new(out)?, scratch::<W>(channels, clock.limits)?);
    for pixel in 0..count / channels {
        totals.fill(W::from_scalar(kind.identity(x.dtype())));
        let mut work = channels;
        if x.count() > 0 {
            taps.for_each(pixel, &shape, &mut |_, source| {
                for (total, at) in totals.iter_mut().zip(source * channels..) {
                    *total = total.combine(kind, reader.get(at));
                }
                work += channels;
            });
        }
        writer.set_all(pixel * channels, &totals);
        clock.tick(work)?;
    }
    Ok(())
}
