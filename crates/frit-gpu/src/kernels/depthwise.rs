//! Depthwise convolution, and that of narrow groups, where neighboring outputs share the inputs that they load.
//!
//! A thread takes a few channels of a *span* of pixels along a line. Padding is read as zeros, so the filters must be finite.

use frit_ir::{DType, Dim, Result, Window};

use super::{Lowering, dividing};
use crate::lang::Value;

/// The most taps along a line, whose weights are in registers together.
const MOST_TAPS: usize = 15;

/// A window of up to this many lines is unrolled.
const UNROLLED_LINES: usize = 3;

/// The channels of a thread.
const LANES: usize = 4;

/// The lengths of span that are worth timing for the step, the likeliest first. None, if the kernel does not suit it.
pub fn spans(l: &Lowering<'_>, window: &Window) -> Vec<usize> {
    let (filters, output, axis) = (&l.step.inputs[1], &l.step.outputs[0], window.strides.len());
    let taps = filters.shape[axis].as_usize().filter(|taps| (2..=MOST_TAPS).contains(taps));
    if filters.dtype != DType::F32 || taps.is_none_or(|taps| window.strides[axis - 1] > taps) {
        return Vec::new();
    }
    let longest = match output.shape[axis].as_usize() {
        Some(length) if length % 8 != 0 && length % 7 == 0 => 7,
        _ => 8,
    };
    let to_fill = l.capabilities.multiprocessors * 512 * LANES;
    match Dim::product(&output.shape).as_usize().map(|count| count / to_fill) {
        Some(..4) => vec![2, 1],
        Some(4..16) => vec![4, longest, 2],
        Some(_) => vec![longest, 4],
        None => vec![4, 1],
    }
}

pub fn lower(l: &mut Lowering<'_>, window: &Window, groups: usize, span: usize) -> Result<()> {
    let ([x, filters], output) = ([&l.step.inputs[0], &l.step.inputs[1]], &l.step.outputs[0]);
    let (axis, last) = (output.rank() - 2, output.rank() - 1);
    let (inputs, outputs) = (&filters.shape[last], &filters.shape[0].div_floor(groups));
    let is_depthwise = *inputs == 1 && *outputs == 1;
    // The inputs that a thread loads at once, and the times that it does so for each pixel.
    let deep = if is_depthwise { 1 } else { dividing(inputs, LANES) };
    let rounds = inputs.div_floor(deep);
    let (lanes, taps) = (
        dividing(if is_depthwise { &output.shape[last] } else { outputs }, LANES),
        filters.shape[axis].as_usize().unwrap_or(1),
    );
    let (stride, dilation) = (window.strides[axis - 1], window.dilations[axis - 1]);
    let lines = Dim::product(&filters.shape[1..axis]);
    let grid = [&Dim::product(&output.shape[..axis]), &output.shape[axis].div_ceil(span), &output.shape[last]];
    l.for_each(
        &format!("{}, {span} pixels at a time", if is_depthwise { "depthwise" } else { "narrow groups" }),
        (&Dim::product(grid), lanes),
        |cx, at| {
            let (k, [line, block, channel]) = (cx.k, cx.split(at, grid));
            let (source, weights) =
                (cx.operand(x, if is_depthwise { lanes } else { deep }), cx.operand_along(filters, 0, lanes));
            let sums = Vec::from_iter((0..span * lanes).map(|_| k.variable(k.constant(0f32))));
            let (coordinates, first) = (cx.unravel(line, &output.shape[..axis]), block * span);
            // A position before the start wraps to one far beyond the end.
            let start =
                |along: usize, output| output * k.index(window.strides[along - 1]) - cx.size(&window.pads[along - 1].0);

            let add_line = |turn| {
                let [number, round] = cx.split(turn, [&lines, &rounds]);
                let input =
                    if is_depthwise { channel } else { channel / cx.divisor(outputs) * cx.size(inputs) + round * deep };
                let (mut position, mut is_line) =
                    (vec![(0..1, coordinates[0]), (last..last + 1, input)], k.constant(true));
                for (along, tap) in (1..axis).zip(cx.unravel(number, &filters.shape[1..axis])) {
                    let place = start(along, coordinates[along]) + tap * window.dilations[along - 1];
                    is_line = is_line & place.lt(cx.size(&x.shape[along]));
                    position.push((along..along + 1, place));
                }
                let offset = source.locate(&position);
                let mut distances =
                    Vec::from_iter((0..span * taps).map(|at| at / taps * stride + at % taps * dilation));
                distances.sort_unstable();
                distances.dedup();
                let read = |&distance: &usize| -> Vec<Value<'_>> {
                    let place = start(axis, first) + distance;
                    let is_inside = is_line & place.lt(cx.size(&x.shape[axis]));
                    let values = source.load_or_first(offset + source.distance(axis..last, place), is_inside);
                    values.into_iter().map(|value| is_inside.select(value, 0)).collect()
                };
                let (pixels, mut new) =
                    (Vec::from_iter(distances.iter().map(read)), Vec::from_iter(sums.iter().map(|sum| sum.get())));
                for (tap, depth) in (0..taps).flat_map(|tap| (0..deep).map(move |depth| (tap, depth))) {
                    let factors = weights.read(&[
                        (0..1, channel),
                        (1..last, number * taps + tap),
                        (last..last + 1, round * deep + depth),
                    ]);
                    for (pixel, sums) in new.chunks_mut(lanes).enumerate() {
                        let values =
                            &pixels[distances.partition_point(|&distance| distance < pixel * stride + tap * dilation)];
                        sums.iter_mut().enumerate().for_each(|(lane, sum)| {
                            *sum = values[if is_depthwise { lane } else { depth }].fma(factors[lane], *sum)
                        });
                    }
                }
                sums.iter().zip(new).for_each(|(sum, new)| sum.set(new));
            };
            let turns = &lines * &rounds;
            match turns.as_usize().filter(|&count| count <= UNROLLED_LINES && is_depthwise) {
                Some(count) => (0..count).for_each(|number| add_line(k.index(number))),
                None => k.repeat(0, cx.size(&turns), 1, add_line),
            }

            let target = cx.output(lanes);
            for (pixel, sums) in sums.chunks(lanes).enumerate() {
                k.when(cx.is_inside(first + pixel, &output.shape[axis], span), || {
                    let position = [(0..axis, line), (axis..last, first + pixel), (last..last + 1, channel)];
                    target.write(&position, &Vec::from_iter(sums.iter().map(|sum| sum.get())));
                });
            }
        },
    )
}
