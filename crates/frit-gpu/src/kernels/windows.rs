//! Convolutions and pools, with channels last. A convolution is a product whose left side is gathered as it is read.

use std::ops::Range;

use frit_compiler::View;
use frit_ir::{Dim, Reduction, Result, Window};

use super::context::Context;
use super::product::Product;
use super::tile::Factor;
use super::unfold::Unfolding;
use super::{Lowering, wide};
use crate::lang::Value;

/// A window of up to this many taps is unrolled.
const UNROLLED_TAPS: usize = 9;

/// Finds the pixels of the input that each pixel of the result is made from.
#[derive(Clone)]
pub struct Sliding {
    window: Window,
    is_transposed: bool,
    pub taps: Vec<Dim>,
    /// The lengths of the input's spatial axes.
    input: Vec<Dim>,
    /// The number of images, and then the lengths of the result's spatial axes.
    output: Vec<Dim>,
}

impl Sliding {
    fn new(l: &Lowering<'_>, window: &Window, taps: Vec<Dim>, is_transposed: bool) -> Self {
        let (x, output, last) = (&l.step.inputs[0], &l.step.outputs[0], taps.len() + 1);
        Self {
            window: window.clone(),
            is_transposed,
            taps,
            input: x.shape[1..last].to_vec(),
            output: output.shape[..last].to_vec(),
        }
    }

    pub fn pixels(&self) -> Dim {
        Dim::product(&self.output)
    }

    /// Whether each pixel is made from the same one of the input alone.
    fn is_pointwise(&self) -> bool {
        self.taps.iter().all(|taps| *taps == 1) && self.window == Window::plain(self.taps.len())
    }

    /// The input's pixel that a tap of a pixel of the result meets, and whether it meets one. Both count row by row.
    pub fn source<'k>(
        &self,
        cx: &Context<'k>,
        pixel: Value<'k>,
        tap: Value<'k>,
    ) -> (Vec<(Range<usize>, Value<'k>)>, Value<'k>) {
        let (pixel, tap) = (cx.unravel(pixel, &self.output), cx.unravel(tap, &self.taps));
        let (mut position, mut is_inside) = (vec![(0..1, pixel[0])], cx.k.constant(true));
        for (axis, length) in self.input.iter().enumerate() {
            let (before, after) = &self.window.pads[axis];
            let [stride, dilation] = [&self.window.strides, &self.window.dilations].map(|steps| Dim::from(steps[axis]));
            let (at, reach) = (pixel[axis + 1], tap[axis] * cx.size(&dilation) - cx.size(before));
            // A position before the start wraps to one far beyond the end.
            let place = if self.is_transposed {
                let (scaled, step) = (at - reach, cx.size(&stride));
                is_inside = is_inside & (scaled % step).eq(0) & scaled.lt(cx.size(&(length * &stride)));
                scaled / step
            } else {
                let place = at * cx.size(&stride) + reach;
                if *before != 0 || *after != 0 {
                    is_inside = is_inside & place.lt(cx.size(length));
                }
                place
            };
            position.push((axis + 1..axis + 2, place));
        }
        (position, is_inside)
    }

    /// Gives each thread a few channels of one pixel, which it combines over the taps that meet the input.
    fn per_channel(&self, l: &mut Lowering<'_>, name: &str, kind: Reduction, filters: Option<&View>) -> Result<()> {
        let (x, output, last) = (&l.step.inputs[0], &l.step.outputs[0], self.output.len());
        let (lanes, taps, dtype) = (l.row_lanes(output), Dim::product(&self.taps), wide(x.dtype));
        l.for_each(name, (&Dim::product(&output.shape), lanes), |cx, at| {
            let (k, [pixel, channel]) = (cx.k, cx.split(at, [&self.pixels(), &output.shape[last]]));
            let (source, filters) = (cx.operand(x, lanes), filters.map(|view| cx.operand_along(view, 0, lanes)));
            let totals: Vec<_> =
                (0..lanes).map(|_| k.variable(k.constant(kind.identity(x.dtype).cast(dtype)))).collect();
            let visit = |tap| {
                let (mut position, is_inside) = self.source(cx, pixel, tap);
                position.push((last..last + 1, channel));
                let values = source.load_or_first(source.locate(&position), is_inside);
                let weights = filters.as_ref().map(|filters| filters.read(&[(0..1, channel), (1..last, tap)]));
                for (lane, (total, value)) in totals.iter().zip(values).enumerate() {
                    let combined = match &weights {
                        Some(weights) => value.cast(dtype).fma(weights[lane].cast(dtype), total.get()),
                        None => total.get().binary(kind.binary(), value.cast(dtype)),
                    };
                    total.set(is_inside.select(combined, total.get()));
                }
            };
            match taps.as_usize().filter(|&taps| taps <= UNROLLED_TAPS) {
                Some(taps) => (0..taps).for_each(|tap| visit(k.index(tap))),
                None => k.repeat(0, cx.size(&taps), 1, visit),
            }
            cx.output(lanes).write_flat(at, &totals.iter().map(|total| total.get().cast(x.dtype)).collect::<Vec<_>>());
        })
    }
}

pub fn pool(l: &mut Lowering<'_>, kind: Reduction, taps: &[usize], window: &Window) -> Result<()> {
    Sliding::new(l, window, taps.iter().map(|&taps| taps.into()).collect(), false).per_channel(l, "pool", kind, None)
}

pub fn convolution(l: &mut Lowering<'_>, window: &Window, groups: usize, is_transposed: bool) -> Result<()> {
    let (x, w, last) = (&l.step.inputs[0], &l.step.inputs[1], l.step.inputs[0].rank() - 1);
    let sliding = Sliding::new(l, window, w.shape[1..last].to_vec(), is_transposed);
    if w.shape[last] == 1 && w.shape[0] == groups as i64 && groups > 1 {
        return sliding.per_channel(l, "depthwise", Reduction::Sum, Some(w));
    }
    let Some(unfolding) = Unfolding::of(l, window).filter(|_| groups == 1 && !is_transposed) else {
        return as_product(l, [x, w], sliding, groups);
    };
    l.candidates(2, |l, index| {
        if index == 1 {
            return as_product(l, [x, w], sliding.clone(), groups);
        }
        let ([x, w], window) = unfolding.lower(l)?;
        let (taps, input) = (w.shape[1..last].to_vec(), x.shape[1..last].to_vec());
        as_product(l, [&x, &w], Sliding { window, taps, input, ..sliding.clone() }, groups)
    })
}

fn as_product(l: &mut Lowering<'_>, [x, w]: [&View; 2], sliding: Sliding, groups: usize) -> Result<()> {
    let last = x.rank() - 1;
    // The filters become `[groups, outputs, taps.., inputs]`.
    let mut order: Vec<_> = (0..last + 2).collect();
    if sliding.is_transposed {
        order.swap(1, last + 1);
    }
    let right = Factor { view: in_groups(w, 0, groups).transpose(&order), line_axes: 1..2, window: None };
    let (x, depth) = (in_groups(x, last, groups), Dim::product(&right.view.shape[2..]));
    let left = if sliding.is_pointwise() {
        let order: Vec<_> = [last].into_iter().chain(0..last).chain([last + 1]).collect();
        Factor { view: x.transpose(&order), line_axes: 1..last + 1, window: None }
    } else {
        Factor { view: x, line_axes: 0..last, window: Some(sliding) }
    };
    Product { left, right, batch: groups.into(), depth, is_grouped: true }.lower(l)
}

/// `view` with one axis split in two: the groups, and the members of each.
fn in_groups(view: &View, axis: usize, groups: usize) -> View {
    let (mut view, members) = (view.clone(), view.shape[axis].div_floor(groups));
    view.strides.insert(axis, &view.strides[axis] * &members);
    view.shape.splice(axis..=axis, [groups.into(), members]);
    view
}
