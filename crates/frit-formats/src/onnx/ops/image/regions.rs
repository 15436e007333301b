//! Pools over regions of interest. Every region gets as many samples as the largest one needs, and ignores the rest.

use frit_ir::{Binary, DType, Dim, Graph, Op, Reduction, Result, Scalar, Unary, Value, ensure};

use super::taps::{Filter, Stencil, Taps};
use super::window::per_axis;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::{Compose, clamp, float_type, within};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("MaxRoiPool", max_roi_pool), Operator::one("RoiAlign", roi_align)];

/// Values for each region, bin and sample have the axes `[regions, rows, columns, samples]`.
const RANK: usize = 4;
/// A point whose taps all read zeros.
const OUTSIDE: f64 = -2.0;

/// The largest of some whole floats, and at least 1.
fn most(cx: &mut Context, counts: Value) -> Result<Dim> {
    let counts = cx.graph.cast(counts, DType::I64)?;
    let most = cx.graph.reduce(Reduction::Max, counts, &Vec::from_iter(0..RANK))?;
    let most = cx.graph.with_number(Binary::Max, most, 1.0)?;
    cx.dim(most).and_then(|most| cx.as_length(most))
}

/// One scaled coordinate of every region.
fn coordinate(graph: &mut Graph, regions: Value, column: usize, scale: f64) -> Result<Value> {
    let values = graph.slice(regions, 1, column, 1).and_then(|values| graph.along(values, 0, RANK))?;
    graph.with_number(Binary::Mul, values, scale)
}

/// Pools the images `x` in the bins that `axes` describe. `batch` says which image each region lies on.
fn pool(graph: &mut Graph, x: Value, batch: Value, axes: &[Taps], kind: Reduction) -> Result<Value> {
    let [count, _, height, width] = graph.axes(x, "the input")?;
    let batch =
        graph.apply(Op::CheckIndices(count.clone()), &[batch]).and_then(|batch| graph.along(batch, 0, RANK - 1))?;
    let stencil = Stencil::new(graph, (batch, &count), &[height, width], axes, true)?;
    let images = graph.channels_last(x).and_then(|images| graph.widen(images))?;
    let y = if kind == Reduction::Sum {
        stencil.sum(graph, images)?
    } else {
        let [pixels, weights] = stencil.terms(graph, images)?;
        let best = graph.binary(Binary::Mul, pixels, weights).and_then(|terms| graph.reduce(kind, terms, &[3]))?;
        graph.squeeze(best, &[3])?
    };
    graph.cast(y, graph.dtype(x)).and_then(|y| graph.channels_first(y))
}

fn roi_align(cx: &mut Context) -> Result<Value> {
    let (x, regions, batch) = (cx.input(0)?, cx.input(1)?, cx.input(2)?);
    let kind = cx.choice("mode", &[("avg", Reduction::Sum), ("max", Reduction::Max)])?;
    let shifts = [("half_pixel", true), ("output_half_pixel", false)];
    let shifted = cx.opset() >= 16 && cx.choice("coordinate_transformation_mode", &shifts)?;
    let (scale, ratio) = (cx.attribute_or("spatial_scale", 1.0)?, cx.attribute_or("sampling_ratio", 0usize)?);
    let ([_, _, height, width], [count]) = (cx.graph.axes(x, "the input")?, cx.graph.axes(batch, "the batch indices")?);
    cx.graph.require_shape(regions, &[count, 4.into()], "the regions")?;
    let dtype = float_type(cx.graph.dtype(x));
    let (regions, mut axes) = (cx.graph.cast(regions, dtype)?, Vec::new());
    for (axis, (name, length)) in [("output_height", height), ("output_width", width)].into_iter().enumerate() {
        let (bins, g) = (cx.attribute_or(name, 1usize)?, &mut cx.graph);
        let mut ends = [coordinate(g, regions, 1 - axis, scale)?, coordinate(g, regions, 3 - axis, scale)?];
        for end in ends.iter_mut().filter(|_| shifted) {
            *end = g.with_number(Binary::Sub, *end, 0.5)?;
        }
        let bin = g.map(&ends, |e, args| {
            let extent = e.sub(args[1], args[0])?;
            let extent = if shifted { extent } else { e.max(extent, 1.0)? };
            e.div(extent, bins as f64)
        })?;
        let needed = if ratio > 0 { g.number(&ratio.into(), dtype)? } else { g.unary(Unary::Ceil, bin)? };
        let samples = if ratio > 0 { ratio.into() } else { most(cx, needed)? };
        let g = &mut cx.graph;
        let (bins, samples) = (g.ramp(&bins.into(), axis + 1, RANK, dtype)?, g.ramp(&samples, RANK - 1, RANK, dtype)?);
        let points = g.map(&[ends[0], bin, bins, samples, needed], |e, args| {
            // Spare samples repeat the last one, which leaves a maximum as it is.
            let sample = e.sub(args[4], 1.0).and_then(|last| clamp(e, args[3], 0.0, last))?;
            let (offset, count) = (e.add(sample, 0.5).and_then(|center| e.mul(center, args[1]))?, e.max(args[4], 1.0)?);
            let (offset, start) = (e.div(offset, count)?, e.mul(args[2], args[1]).and_then(|at| e.add(args[0], at))?);
            e.add(start, offset)
        })?;
        let (size, last) = (g.number(&length, dtype)?, g.number(&(&length - 1), dtype)?);
        let shares = g.map(&[points, size, samples, needed], |e, args| {
            let (counts, share) = match kind {
                Reduction::Sum => (e.lt(args[2], args[3])?, e.div(1.0, args[3])?),
                _ => (e.lt(0.0, args[3])?, e.constant(Scalar::from_f64(dtype, 1.0))),
            };
            let counts = within(e, args[0], -1.0, args[1]).and_then(|near| e.binary(Binary::And, near, counts))?;
            e.select(counts, share, 0.0)
        })?;
        let points = g.map(&[points, last, shares], |e, args| {
            let (point, counts) = (clamp(e, args[0], 0.0, args[1])?, e.lt(0.0, args[2])?);
            e.select(counts, point, OUTSIDE)
        })?;
        let (taps, shares) = (Taps::around(g, points, Filter::Linear)?, g.unsqueeze(shares, RANK)?);
        let weights = g.binary(Binary::Mul, taps.weights, shares)?;
        let merged = RANK - 1..RANK + 1;
        axes.push(Taps { cells: g.merge_axes(taps.cells, merged.clone())?, weights: g.merge_axes(weights, merged)? });
    }
    pool(&mut cx.graph, x, batch, &axes, kind)
}

fn max_roi_pool(cx: &mut Context) -> Result<Value> {
    let (x, regions, scale) = (cx.input(0)?, cx.input(1)?, cx.attribute_or("spatial_scale", 1.0)?);
    ensure!(cx.attribute::<&[i64]>("pooled_shape")?.is_some(), Invalid, "attribute \"pooled_shape\" is missing");
    let ([_, _, height, width], [count, _]) = (cx.graph.axes(x, "the input")?, cx.graph.axes(regions, "the regions")?);
    cx.graph.require_shape(regions, &[count, 5.into()], "the regions")?;
    let dtype = float_type(cx.graph.dtype(x));
    let (regions, mut axes) = (cx.graph.cast(regions, dtype)?, Vec::new());
    for (axis, (bins, length)) in per_axis(cx, "pooled_shape", 2, 1)?.into_iter().zip([height, width]).enumerate() {
        let g = &mut cx.graph;
        let (start, end) = (coordinate(g, regions, 2 - axis, scale)?, coordinate(g, regions, 4 - axis, scale)?);
        let operands = [start, end, g.ramp(&bins.into(), axis + 1, RANK, dtype)?, g.number(&length, dtype)?];
        let mut edge = |next: f64, rounding: Unary| {
            g.map(&operands, |e, args| {
                let mut round = |x| e.add(x, 0.5).and_then(|raised| e.unary(Unary::Floor, raised));
                let (start, end) = (round(args[0])?, round(args[1])?);
                let extent = e.sub(end, start).and_then(|between| e.add(between, 1.0))?;
                let (bin, position) =
                    (e.max(extent, 1.0).and_then(|all| e.div(all, bins as f64))?, e.add(args[2], next)?);
                let edge = e.mul(position, bin).and_then(|offset| e.unary(rounding, offset))?;
                e.add(start, edge).and_then(|edge| clamp(e, edge, 0.0, args[3]))
            })
        };
        let (first, end) = (edge(0.0, Unary::Floor)?, edge(1.0, Unary::Ceil)?);
        let needed = g.binary(Binary::Sub, end, first)?;
        let samples = most(cx, needed)?;
        let g = &mut cx.graph;
        let samples = g.ramp(&samples, RANK - 1, RANK, dtype)?;
        let cells = g.map(&[first, samples, end], |e, args| {
            let (cell, last) = (e.add(args[0], args[1])?, e.sub(args[2], 1.0)?);
            let (cell, is_filled) = (e.min(cell, last)?, e.lt(args[0], args[2])?);
            e.select(is_filled, cell, OUTSIDE)
        })?;
        // An empty bin gives zero.
        let weights = g.map(&[needed], |e, args| clamp(e, args[0], 0.0, 1.0))?;
        axes.push(Taps { cells, weights });
    }
    let batch = cx.graph.part(regions, 1, 0).and_then(|batch| cx.graph.cast(batch, DType::I64))?;
    pool(&mut cx.graph, x, batch, &axes, Reduction::Max)
}

/// TensorFlow's operator: each region's corners, as fractions of the image, become the corners of its result.
pub(in crate::onnx::ops) fn crop_and_resize(cx: &mut Context) -> Result<Value> {
    let (x, regions, batch, size) = (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.lengths(cx.input(3)?)?);
    let is_nearest = cx.choice("mode", &[("bilinear", false), ("nearest", true)])?;
    let (fill, g) = (cx.attribute_or("extrapolation_value", 0.0f64)?, &mut cx.graph);
    let ([_, _, height, width], [count]) = (g.axes(x, "the input")?, g.axes(batch, "the batch indices")?);
    ensure!(size.len() == 2, Invalid, "the crop's size must have 2 lengths, not {}", size.len());
    g.require_shape(regions, &[count, 4.into()], "the regions")?;
    let dtype = float_type(g.dtype(x));
    let (regions, mut axes, mut insides) = (g.cast(regions, dtype)?, Vec::new(), Vec::new());
    for (axis, (bins, length)) in size.iter().zip([height, width]).enumerate() {
        let (last, last_bin) = (g.number(&(length - 1), dtype)?, g.number(&(bins - 1), dtype)?);
        let [start, end] = [coordinate(g, regions, axis, 1.0)?, coordinate(g, regions, axis + 2, 1.0)?];
        let operands = [start, end, g.ramp(bins, axis + 1, RANK, dtype)?, last_bin, last];
        let points = g.map(&operands, |e, args| {
            let (from, to) = (e.mul(args[0], args[4])?, e.mul(args[1], args[4])?);
            let extent = e.sub(args[1], args[0]).and_then(|part| e.mul(part, args[4]))?;
            let offset = e.div(extent, args[3]).and_then(|step| e.mul(step, args[2]))?;
            let (point, is_last) = (e.add(from, offset)?, e.eq(args[2], args[3])?);
            let middle = e.add(from, to).and_then(|sum| e.mul(sum, 0.5))?;
            let (point, is_single) = (e.select(is_last, to, point)?, e.eq(args[3], 0.0)?);
            e.select(is_single, middle, point)
        })?;
        let inside = g.map(&[points, last], |e, args| within(e, args[0], 0.0, args[1]))?;
        insides.push(g.channels_first(inside)?);
        axes.push(if is_nearest {
            let cells =
                g.map(&[points], |e, args| e.add(args[0], 0.5).and_then(|raised| e.unary(Unary::Floor, raised)))?;
            Taps { cells, weights: g.cast(inside, dtype)? }
        } else {
            let points = g.squeeze(points, &[RANK - 1])?;
            Taps::around(g, points, Filter::Linear)?
        });
    }
    let y = pool(g, x, batch, &axes, Reduction::Sum)?;
    g.map(&[y, insides[0], insides[1]], |e, args| {
        e.binary(Binary::And, args[1], args[2]).and_then(|inside| e.select(inside, args[0], fill))
    })
}
