//! Reads images at points that come from data.

use frit_ir::{Binary, Dim, ExprBuilder, Graph, Reg, Result, Scalar, Unary, Value, ensure};

use super::conv::{filter_window, groups};
use super::taps::{Filter, Stencil, Taps};
use super::window::space;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::{Compose, clamp, float_type};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("AffineGrid", affine_grid),
    Operator::one("DeformConv", deform_conv),
    Operator::one("GridSample", grid_sample),
];

fn affine_grid(cx: &mut Context) -> Result<Value> {
    let (theta, size, aligned) = (cx.input(0)?, cx.input(1)?, cx.attribute_or("align_corners", false)?);
    let size = cx.lengths(size)?;
    ensure!(matches!(size.len(), 4 | 5), Invalid, "the size must have 4 or 5 lengths, not {}", size.len());
    let (g, space) = (&mut cx.graph, &size[2..]);
    let (rank, dtype) = (space.len(), float_type(g.dtype(theta)));
    g.require_shape(theta, &[size[0].clone(), rank.into(), (rank + 1).into()], "theta")?;
    let columns =
        g.widen(theta).and_then(|theta| g.split_axis(theta, 0, &[&size[..1], &vec![Dim::ONE; rank]].concat()))?;
    let mut grid = g.part(columns, rank + 2, rank)?;
    for (axis, length) in space.iter().enumerate() {
        // Cell centers, counted in half cells from the middle.
        let (cells, last) = (g.ramp(length, axis + 1, rank + 2, dtype)?, g.number(&(length - 1), dtype)?);
        let extent = g.number(&if aligned { (length - 1).maximum(1) } else { length.clone() }, dtype)?;
        let column = g.part(columns, rank + 2, rank - 1 - axis)?;
        grid = g.map(&[cells, last, extent, column, grid], |e, args| {
            let halves = e.add(args[0], args[0]).and_then(|twice| e.sub(twice, args[1]))?;
            let term = e.div(halves, args[2]).and_then(|point| e.mul(point, args[3]))?;
            e.add(args[4], term)
        })?;
    }
    g.cast(grid, g.dtype(theta))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// How GridSample reads one axis.
#[derive(Clone, Copy)]
struct Sampler {
    /// Without one, the nearest cell is taken.
    filter: Option<Filter>,
    outside: Outside,
    /// Whether -1 and 1 are the centers of the outer cells, or else their edges.
    aligned: bool,
}

impl Sampler {
    /// Brings a point or a cell into an axis, unless zeros lie outside.
    fn confine(self, e: &mut ExprBuilder, point: Reg, length: Reg) -> Result<Reg> {
        let last = e.sub(length, 1.0)?;
        let point = match self.outside {
            Outside::Zeros => return Ok(point),
            Outside::Border => point,
            Outside::Reflection => {
                let (margin, extent) = if self.aligned { (0.0, e.max(last, 1.0)?) } else { (0.5, length) };
                let (from_edge, period) = (e.add(point, margin)?, e.add(extent, extent)?);
                let forth = e.binary(Binary::Mod, from_edge, period)?;
                let folded = e.sub(period, forth).and_then(|back| e.min(forth, back))?;
                e.sub(folded, margin)?
            }
        };
        clamp(e, point, 0.0, last)
    }

    fn taps(self, graph: &mut Graph, coordinates: Value, length: &Dim) -> Result<Taps> {
        let dtype = graph.dtype(coordinates);
        let size = graph.number(length, dtype)?;
        let points = graph.map(&[coordinates, size], |e, args| {
            let extent = if self.aligned { e.sub(args[1], 1.0)? } else { args[1] };
            let twice = e.add(args[0], 1.0).and_then(|shifted| e.mul(shifted, extent))?;
            let twice = if self.aligned { twice } else { e.sub(twice, 1.0)? };
            let point = e.mul(twice, 0.5)?;
            if self.filter.is_some() { Ok(point) } else { e.unary(Unary::Round, point) }
        })?;
        let mut taps = match self.filter {
            Some(filter) => Taps::around(graph, points, filter)?,
            None => {
                let cells = graph.unsqueeze(points, graph.rank(points))?;
                Taps {
                    cells,
                    weights: graph.fill(Scalar::from_f64(dtype, 1.0), graph.shape(cells).to_vec().as_slice())?,
                }
            }
        };
        taps.cells = graph.map(&[taps.cells, size], |e, args| self.confine(e, args[0], args[1]))?;
        if self.outside == Outside::Zeros { taps.inside(graph, length) } else { Ok(taps) }
    }
}

pub(in crate::onnx::ops) fn grid_sample(cx: &mut Context) -> Result<Value> {
    let (linear, cubic) = (Some(Filter::Linear), Some(Filter::Cubic(-0.75)));
    let modes = [("linear", linear), ("bilinear", linear), ("cubic", cubic), ("bicubic", cubic), ("nearest", None)];
    let outside = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
    let sampler = Sampler {
        filter: cx.choice("mode", &modes)?,
        outside: cx.choice("padding_mode", &outside)?,
        aligned: cx.attribute_or("align_corners", false)?,
    };
    let (x, grid, g) = (cx.input(0)?, cx.input(1)?, &mut cx.graph);
    let images = g.channels_last(x)?;
    let (places, space, batch) = (space(g, grid)?, space(g, images)?, g.shape(x)[0].clone());
    let rank = space.len();
    ensure!(places.len() == rank, Invalid, "the input and the grid differ in rank");
    g.require_shape(grid, &[&[batch.clone()][..], &places, &[rank.into()]].concat(), "the grid")?;
    let grid = g.cast(grid, float_type(g.dtype(x)))?;
    let mut axes = Vec::new();
    for (axis, length) in space.iter().enumerate() {
        let coordinates = g.part(grid, rank + 1, rank - 1 - axis)?;
        axes.push(sampler.taps(g, coordinates, length)?);
    }
    let batch = (g.iota(&batch, 0, rank + 1)?, &batch);
    let stencil = Stencil::new(g, batch, &space, &axes, sampler.filter.is_some() && sampler.outside == Outside::Zeros)?;
    let y = if sampler.filter.is_some() {
        let sums = g.widen(images).and_then(|images| stencil.sum(g, images))?;
        g.cast(sums, g.dtype(x))?
    } else {
        let terms = stencil.terms(g, images)?;
        let pixels = g.map(&terms, |e, args| e.lt(0.0, args[1]).and_then(|inside| e.select(inside, args[0], 0.0)))?;
        g.squeeze(pixels, &[rank + 1])?
    };
    g.channels_first(y)
}

/// Samples every tap of every window, and multiplies those columns by the filters.
fn deform_conv(cx: &mut Context) -> Result<Value> {
    let (x, w, offsets, bias, mask) = (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.optional(3)?, cx.optional(4)?);
    let (images, filters) = (cx.graph.channels_last(x)?, cx.graph.channels_last(w)?);
    let sliding = filter_window(cx, images, filters)?;
    let (groups, sets) = (Dim::from(groups(cx)?), Dim::from(cx.attribute_or("offset_group", 1usize)?));
    let g = &mut cx.graph;
    let (batch, channels, dtype) = (g.shape(x)[0].clone(), g.shape(x)[1].clone(), float_type(g.dtype(x)));
    let (rank, places, taps) = (sliding.space.len(), sliding.places(), Dim::product(&sliding.taps));

    // From `[batch, sets * taps * each, places..]` to `[batch * sets, places, taps, each]`.
    let per_tap = |g: &mut Graph, x: Value, each: usize, role: &str| {
        g.require_shape(x, &[&[batch.clone(), &sets * &taps * each], &places[..]].concat(), role)?;
        let x = g.reshape(x, &[&batch * &sets, taps.clone(), each.into(), Dim::product(&places)])?;
        g.move_axis(x, 3, 1).and_then(|x| g.cast(x, dtype))
    };
    let (offsets, mut axes) = (per_tap(g, offsets, rank, "the offsets")?, Vec::new());
    for (axis, length) in sliding.space.iter().enumerate() {
        let (padded, before) = (sliding.positions(g, axis)?, g.size(&sliding.window.pads[axis].0)?);
        let regular = g.binary(Binary::Sub, padded, before).and_then(|regular| g.cast(regular, dtype))?;
        let regular = g.broadcast(regular, &[&places[..], &sliding.taps].concat())?;
        let (regular, offsets) = (sliding.as_table(g, regular)?, g.part(offsets, 3, axis)?);
        let points = g.binary(Binary::Add, regular, offsets)?;
        axes.push(Taps::around(g, points, Filter::Linear)?.inside(g, length)?);
    }
    let count = &batch * &sets;
    let planes = (g.iota(&count, 0, 3)?, &count);
    let mut stencil = Stencil::new(g, planes, &sliding.space, &axes, true)?;
    if let Some(mask) = mask {
        let mask = per_tap(g, mask, 1, "the mask")?;
        stencil.weights = g.binary(Binary::Mul, stencil.weights, mask)?;
    }
    let in_set = g.quotient(&channels, &sets, "the number of channels")?;
    let images = g.widen(images).and_then(|images| g.split_axis(images, rank + 1, &[sets.clone(), in_set]))?;
    let columns = g.move_axis(images, rank + 1, 1).and_then(|images| stencil.sum(g, images))?;

    // From `[batch, sets, places, taps, in set]` to `[groups, batch * places, taps * in group]`.
    let in_group = g.quotient(&channels, &groups, "the number of channels")?;
    let columns = g.split_axis(columns, 0, &[batch.clone(), sets]).and_then(|columns| g.move_axis(columns, 1, 3))?;
    let (rows, depth) = (&batch * Dim::product(&places), &taps * &in_group);
    let columns = g.reshape(columns, &[rows, taps, groups.clone(), in_group])?;
    let columns = g.move_axis(columns, 2, 0).and_then(|columns| g.merge_axes(columns, 2..4))?;
    let made = g.shape(w)[0].clone();
    let made_in_group = g.quotient(&made, &groups, "the number of filters")?;
    let filters = g.widen(filters).and_then(|filters| g.reshape(filters, &[groups, made_in_group, depth]))?;
    let y = g.flip_matrices(filters).and_then(|filters| g.matmul(columns, filters))?;
    let y = g.move_axis(y, 0, 1).and_then(|y| g.reshape(y, &[&[batch][..], &places, &[made]].concat()))?;
    let y = g.cast(y, g.dtype(x)).and_then(|y| g.plus_bias(y, bias))?;
    g.channels_first(y)
}
