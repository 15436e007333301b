//! Turns a strided transposed convolution with few outputs into a sub-pixel convolution (Shi et al., 2016): an ordinary one
//! with an output channel for each phase of the stride, and then a shuffle of those into space.
//!
//! An inverse STFT with a hop of 256 then has 256 columns for the GEMM, where it had one.

use frit_ir::{Dim, Op, PadMode, Result, Scalar, Tensor, Value, Window};

use super::rewriter::Rewriter;

/// From this many outputs on, each phase fills vectors by itself.
const MANY_OUTPUTS: usize = 8;

pub fn transposed_to_subpixel(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let (Op::ConvTranspose { window, groups: 1 }, &[x, w]) = (op, inputs) else { return Ok(None) };
    let Some(shape) = r.shape(w).iter().map(Dim::as_usize).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let (&[inputs, ref taps @ .., outputs], strides) = (&shape[..], &window.strides) else { return Ok(None) };
    let is_plain = window.dilations.iter().all(|&dilation| dilation == 1) && r.graph.dtype(x).is_float();
    let only_cuts = window.pads.iter().flat_map(|(before, after)| [before, after]).all(|pad| Dim::ZERO.is_at_most(pad));
    let has_no_gaps = taps.iter().zip(strides).all(|(taps, stride)| taps >= stride);
    let pays = (1..MANY_OUTPUTS).contains(&outputs) && taps.len() <= 2 && strides.iter().any(|&stride| stride > 1);
    if !(is_plain && only_cuts && has_no_gaps && pays) {
        return Ok(None);
    }

    let result = r.result_type(op, &[x, w])?.shape;
    // `[inputs, taps of a phase, phases, .., outputs]`. The zeros that make the phases equally long are never read.
    let ends =
        taps.iter().zip(strides).map(|(&taps, &stride)| (Dim::ZERO, (taps.next_multiple_of(stride) - taps).into()));
    let none = || [(Dim::ZERO, Dim::ZERO)];
    let (pads, zero) =
        (none().into_iter().chain(ends).chain(none()).collect(), Scalar::from_f64(r.graph.dtype(w), 0.0));
    let is_whole = taps.iter().zip(strides).all(|(taps, &stride)| taps.is_multiple_of(stride));
    let zero = r.constant(Tensor::scalar(zero))?;
    let w = if is_whole { w } else { r.emit(Op::Pad { pads, mode: PadMode::Constant }, &[w, zero])? };
    let split = taps.iter().zip(strides).flat_map(|(taps, &stride)| [taps.div_ceil(stride), stride]);
    let w = r.reshape(w, &[inputs].into_iter().chain(split).chain([outputs]).map(Dim::from).collect::<Vec<_>>())?;
    let phases = Phases { x, taps, strides }.convolve(r, w, 0)?;

    let rank = taps.len();
    let order: Vec<_> =
        [0].into_iter().chain((1..=rank).flat_map(|axis| [axis, rank + axis])).chain([2 * rank + 1]).collect();
    let mut whole = result.clone();
    (1..=rank).for_each(|axis| whole[axis] = &r.graph.shape(phases)[axis] * strides[axis - 1]);
    let mut y = r.transpose(phases, &order).and_then(|y| r.reshape(y, &whole))?;
    for (axis, (before, _)) in (1..).zip(&window.pads) {
        y = r.emit(Op::Slice { axis, start: before.clone(), len: result[axis].clone(), step: 1 }, &[y])?;
    }
    Ok(Some(y))
}

struct Phases<'a> {
    x: Value,
    taps: &'a [usize],
    strides: &'a [usize],
}

impl Phases<'_> {
    /// `[batch, space.., phases.., outputs]`, for filters whose phases along the axes before `axis` have equally many taps.
    ///
    /// Phases that have one tap less get a convolution of their own, since a tap of zero would spread a NaN.
    fn convolve(&self, r: &mut Rewriter<'_>, w: Value, axis: usize) -> Result<Value> {
        let rank = self.taps.len();
        if axis == rank {
            return self.convolve_equal(r, w);
        }
        let (taps, stride) = (self.taps[axis], self.strides[axis]);
        let mut parts = Vec::new();
        for (taps, phases) in [(taps / stride + 1, 0..taps % stride), (taps / stride, taps % stride..stride)] {
            if !phases.is_empty() {
                let reversed = Op::Slice { axis: 1 + 2 * axis, start: (taps - 1).into(), len: taps.into(), step: -1 };
                let chosen =
                    Op::Slice { axis: 2 + 2 * axis, start: phases.start.into(), len: phases.len().into(), step: 1 };
                let part = r.emit(reversed, &[w]).and_then(|w| r.emit(chosen, &[w]))?;
                parts.push(self.convolve(r, part, axis + 1)?);
            }
        }
        if let [only] = parts[..] { Ok(only) } else { r.emit(Op::Concat(1 + rank + axis), &parts) }
    }

    fn convolve_equal(&self, r: &mut Rewriter<'_>, w: Value) -> Result<Value> {
        let rank = self.taps.len();
        let [tap_axes, phase_axes] = [1, 2].map(|first| (0..rank).map(move |axis| first + 2 * axis));
        let w = r.transpose(w, &phase_axes.chain([2 * rank + 1]).chain(tap_axes).chain([0]).collect::<Vec<_>>())?;
        let shape = r.shape(w);
        let (channels, rest) = shape.split_at(rank + 1);
        let filters = r.reshape(w, &[&[Dim::product(channels)], rest].concat())?;
        let pads = (0..rank).map(|axis| (&rest[axis] - 1, (self.taps[axis].div_ceil(self.strides[axis]) - 1).into()));
        let y = r.emit(
            Op::Conv { window: Window { pads: pads.collect(), ..Window::plain(rank) }, groups: 1 },
            &[self.x, filters],
        )?;
        let shape = [&r.graph.shape(y)[..=rank], channels].concat();
        r.reshape(y, &shape)
    }
}
