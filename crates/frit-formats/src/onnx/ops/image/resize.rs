//! Resize and Upsample, one axis at a time. Indices and weights are computed in the graph, from the sizes.

use frit_ir::{Binary, DType, Dim, ExprBuilder, Graph, Op, Reduction, Reg, Result, Tensor, Unary, Value, bail, ensure};

use super::taps::{Filter, Taps, nearest_indices};
use crate::onnx::attributes::resolve_axes;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::{Compose, float_type, within};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("Resize", |cx| if cx.opset() < 11 { upsample(cx) } else { resize(cx) }),
    Operator::one("Upsample", upsample),
];

/// How a position of the result maps to a point of the input.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TfHalfPixelForNn,
    CropAndResize,
}

#[derive(Clone, Copy)]
enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
    /// Before opset 11: down when growing, and up when shrinking.
    ByScale,
}

struct Method {
    coordinates: Coordinates,
    /// Without one, the nearest cell is taken.
    filter: Option<Filter>,
    rounding: Rounding,
    antialias: bool,
    exclude_outside: bool,
    extrapolation: f64,
}

/// One axis that may change.
struct Stretch {
    axis: usize,
    length: Dim,
    /// A float of rank zero.
    scale: Value,
    /// The start and the end of the part that is kept, as fractions of rank zero.
    crop: Option<[Value; 2]>,
}

fn filter(cx: &Context) -> Result<Option<Filter>> {
    let (linear, cubic) = (Some(Filter::Linear), Some(Filter::Cubic(cx.attribute_or("cubic_coeff_a", -0.75)?)));
    cx.choice("mode", &[("nearest", None), ("linear", linear), ("bilinear", linear), ("cubic", cubic)])
}

fn upsample(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0)?;
    let scales = match (cx.attribute::<&[f32]>("scales")?, cx.attribute::<f32>("height_scale")?) {
        (Some(scales), _) => cx.graph.constant(Tensor::vector(scales.to_vec()))?,
        (None, Some(height)) => {
            let width = cx.required("width_scale")?;
            cx.graph.constant(Tensor::vector(vec![1.0, 1.0, height, width]))?
        }
        (None, None) => cx.input(1)?,
    };
    let method = Method {
        coordinates: Coordinates::Asymmetric,
        filter: filter(cx)?,
        rounding: Rounding::ByScale,
        antialias: false,
        exclude_outside: false,
        extrapolation: 0.0,
    };
    let stretches = by_scales(cx, x, &Vec::from_iter(0..cx.graph.rank(x)), scales)?;
    method.apply(cx, x, stretches)
}

fn resize(cx: &mut Context) -> Result<Value> {
    let coordinates = [
        ("half_pixel", Coordinates::HalfPixel),
        ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
        ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
        ("align_corners", Coordinates::AlignCorners),
        ("asymmetric", Coordinates::Asymmetric),
        ("tf_half_pixel_for_nn", Coordinates::TfHalfPixelForNn),
        ("tf_crop_and_resize", Coordinates::CropAndResize),
    ];
    let roundings = [
        ("round_prefer_floor", Rounding::HalfDown),
        ("round_prefer_ceil", Rounding::HalfUp),
        ("floor", Rounding::Floor),
        ("ceil", Rounding::Ceil),
    ];
    let method = Method {
        coordinates: cx.choice("coordinate_transformation_mode", &coordinates)?,
        filter: filter(cx)?,
        rounding: cx.choice("nearest_mode", &roundings)?,
        antialias: cx.attribute_or("antialias", false)?,
        exclude_outside: cx.attribute_or("exclude_outside", false)?,
        extrapolation: cx.attribute_or("extrapolation_value", 0.0)?,
    };
    let x = cx.input(0)?;
    let axes = match cx.attribute::<&[i64]>("axes")? {
        Some(axes) if !axes.is_empty() => resolve_axes(axes, cx.graph.rank(x))?,
        _ => (0..cx.graph.rank(x)).collect(),
    };
    let mut stretches = match (filled(cx, 2)?, filled(cx, 3)?) {
        (Some(scales), None) => by_scales(cx, x, &axes, scales)?,
        (None, Some(sizes)) => by_sizes(cx, x, &axes, sizes)?,
        // Scales whose number is not fixed must then be an empty tensor.
        (Some(scales), Some(sizes)) => {
            cx.graph.require_shape(scales, &[Dim::ZERO], "the scales beside sizes")?;
            by_sizes(cx, x, &axes, sizes)?
        }
        (None, None) => bail!(Invalid, "it needs either scales or sizes"),
    };
    if method.coordinates == Coordinates::CropAndResize {
        let roi = match filled(cx, 1)? {
            Some(roi) => cx.graph.cast(roi, float_type(cx.graph.dtype(x)))?,
            None => bail!(Invalid, "tf_crop_and_resize needs a region of interest"),
        };
        cx.graph.require_shape(roi, &[(2 * axes.len()).into()], "the region of interest")?;
        for (at, stretch) in stretches.iter_mut().enumerate() {
            stretch.crop = Some([cx.graph.part(roi, 0, at)?, cx.graph.part(roi, 0, axes.len() + at)?]);
        }
    }
    method.apply(cx, x, stretches)
}

/// An input, unless it is left out or empty.
fn filled(cx: &Context, index: usize) -> Result<Option<Value>> {
    Ok(cx.optional(index)?.filter(|&value| cx.graph.ty(value).count() != 0))
}

fn known_number(cx: &mut Context, value: Value) -> Option<f64> {
    Some(cx.constant(value)?.get(0).to_f64())
}

/// The length that `rounding` makes of a float.
fn rounded_length(cx: &mut Context, rounding: Unary, length: Value) -> Result<Dim> {
    let whole = cx.graph.unary(rounding, length).and_then(|whole| cx.graph.cast(whole, DType::I64))?;
    cx.dim(whole).and_then(|length| cx.as_length(length))
}

fn by_scales(cx: &mut Context, x: Value, axes: &[usize], scales: Value) -> Result<Vec<Stretch>> {
    cx.graph.require_shape(scales, &[axes.len().into()], "the scales")?;
    let stretch = |(at, &axis): (usize, &usize)| {
        let scale = cx.graph.part(scales, 0, at).and_then(|scale| cx.graph.cast(scale, DType::F32))?;
        let (known, mut length) = (known_number(cx, scale), cx.graph.shape(x)[axis].clone());
        ensure!(known.is_none_or(|scale| scale > 0.0), Invalid, "the scale of axis {axis} is not positive");
        if known != Some(1.0) {
            let exact =
                cx.graph.number(&length, DType::F32).and_then(|old| cx.graph.binary(Binary::Mul, old, scale))?;
            length = rounded_length(cx, Unary::Floor, exact)?;
        }
        Ok(Stretch { axis, length, scale, crop: None })
    };
    axes.iter().enumerate().map(stretch).collect()
}

fn by_sizes(cx: &mut Context, x: Value, axes: &[usize], sizes: Value) -> Result<Vec<Stretch>> {
    let policies = [("stretch", None), ("not_larger", Some(Binary::Min)), ("not_smaller", Some(Binary::Max))];
    let policy = cx.choice("keep_aspect_ratio_policy", &policies)?;
    cx.graph.require_shape(sizes, &[axes.len().into()], "the sizes")?;
    let (shape, dtype) = (cx.graph.shape(x).to_vec(), float_type(cx.graph.dtype(x)));
    let mut stretches = Vec::new();
    for (&axis, length) in axes.iter().zip(cx.lengths(sizes)?) {
        let (new, old) = if length == shape[axis] { (&Dim::ONE, &Dim::ONE) } else { (&length, &shape[axis]) };
        let (new, old) = (cx.graph.number(new, dtype)?, cx.graph.number(old, dtype)?);
        stretches.push(Stretch { axis, length, scale: cx.graph.binary(Binary::Div, new, old)?, crop: None });
    }
    if let Some((pick, first)) = policy.zip(stretches.first()) {
        let common = stretches.iter().try_fold(first.scale, |scale, next| cx.graph.binary(pick, scale, next.scale))?;
        for stretch in &mut stretches {
            let old = cx.graph.number(&shape[stretch.axis], dtype)?;
            let raised =
                cx.graph.map(&[old, common], |e, args| e.mul(args[0], args[1]).and_then(|new| e.add(new, 0.5)))?;
            (stretch.length, stretch.scale) = (rounded_length(cx, Unary::Floor, raised)?, common);
        }
    }
    Ok(stretches)
}

impl Method {
    fn apply(&self, cx: &mut Context, x: Value, mut stretches: Vec<Stretch>) -> Result<Value> {
        let dtype = cx.graph.dtype(x);
        let is_whole = |cx: &mut Context, [start, end]: [Value; 2]| {
            known_number(cx, start) == Some(0.0) && known_number(cx, end) == Some(1.0)
        };
        stretches.retain(|stretch| {
            known_number(cx, stretch.scale) != Some(1.0) || stretch.crop.is_some_and(|crop| !is_whole(cx, crop))
        });
        if stretches.is_empty() {
            return Ok(x);
        }
        // An inner axis costs the most for each element, so it goes while the tensor is small: last to shrink, and first to grow.
        stretches.sort_by_key(|stretch| match stretch.length.is_at_most(&cx.graph.shape(x)[stretch.axis]) {
            true => (0, stretch.axis as isize),
            false => (1, -(stretch.axis as isize)),
        });
        let mut y = if self.filter.is_some() { cx.graph.widen(x)? } else { x };
        let mut crops = Vec::new();
        for stretch in &stretches {
            let (old, scale) =
                (cx.graph.shape(y)[stretch.axis].clone(), cx.graph.cast(stretch.scale, float_type(dtype))?);
            let points = self.points(&mut cx.graph, stretch, &old, scale)?;
            y = match self.filter {
                Some(filter) => self.interpolate(cx, filter, y, stretch.axis, points, scale)?,
                None => {
                    let cells = cx.graph.map(&[points, scale], |e, args| self.round(e, args[0], args[1]))?;
                    let indices = nearest_indices(&mut cx.graph, cells, &old)?;
                    cx.graph.gather(y, indices, stretch.axis)?
                }
            };
            crops.extend(stretch.crop.map(|_| (stretch.axis, points, old)));
        }
        let g = &mut cx.graph;
        for (axis, points, old) in crops {
            let (points, last) = (g.along(points, axis, g.rank(y))?, g.number(&(old - 1), g.dtype(points))?);
            y = g.map(&[points, last, y], |e, args| {
                within(e, args[0], 0.0, args[1]).and_then(|inside| e.select(inside, args[2], self.extrapolation))
            })?;
        }
        let y = if g.dtype(y).is_float() && !dtype.is_float() { g.unary(Unary::Round, y)? } else { y };
        g.cast(y, dtype)
    }

    /// The point of the input that each position of the result stands for.
    fn points(&self, graph: &mut Graph, stretch: &Stretch, old: &Dim, scale: Value) -> Result<Value> {
        let dtype = graph.dtype(scale);
        let mut operands = vec![graph.ramp(&stretch.length, 0, 1, dtype)?, scale];
        operands.extend([graph.number(old, dtype)?, graph.number(&stretch.length, dtype)?]);
        operands.extend(stretch.crop.into_iter().flatten());
        graph.map(&operands, |e, args| {
            let [position, scale, old, new] = [args[0], args[1], args[2], args[3]];
            let (old_last, new_last, is_single) = (e.sub(old, 1.0)?, e.sub(new, 1.0)?, e.le(new, 1.0)?);
            let center = e.add(position, 0.5).and_then(|center| e.div(center, scale))?;
            let half_pixel = e.sub(center, 0.5)?;
            let point = match self.coordinates {
                Coordinates::HalfPixel => half_pixel,
                Coordinates::HalfPixelSymmetric => {
                    let cut = e.div(new, scale).and_then(|covered| e.sub(old, covered))?;
                    e.mul(cut, 0.5).and_then(|offset| e.add(offset, half_pixel))?
                }
                Coordinates::PytorchHalfPixel => e.select(is_single, 0.0, half_pixel)?,
                Coordinates::AlignCorners => {
                    let point = e.mul(position, old_last).and_then(|product| e.div(product, new_last))?;
                    e.select(is_single, 0.0, point)?
                }
                Coordinates::Asymmetric => e.div(position, scale)?,
                Coordinates::TfHalfPixelForNn => center,
                Coordinates::CropAndResize => {
                    let (extent, start) = (e.sub(args[5], args[4])?, e.mul(args[4], old_last)?);
                    let (steps, count) = (e.select(is_single, 1.0, position)?, e.select(is_single, 2.0, new_last)?);
                    let offset = e.mul(steps, extent).and_then(|part| e.mul(part, old_last))?;
                    return e.div(offset, count).and_then(|offset| e.add(start, offset));
                }
            };
            e.eq(scale, 1.0).and_then(|stays| e.select(stays, position, point))
        })
    }

    fn round(&self, e: &mut ExprBuilder, point: Reg, scale: Reg) -> Result<Reg> {
        let (floor, ceil) = (e.unary(Unary::Floor, point)?, e.unary(Unary::Ceil, point)?);
        let fraction = e.sub(point, floor)?;
        let goes_down = match self.rounding {
            Rounding::Floor => return Ok(floor),
            Rounding::Ceil => return Ok(ceil),
            Rounding::HalfDown => e.le(fraction, 0.5)?,
            Rounding::HalfUp => e.lt(fraction, 0.5)?,
            Rounding::ByScale => e.le(1.0, scale)?,
        };
        e.select(goes_down, floor, ceil)
    }

    fn interpolate(
        &self,
        cx: &mut Context,
        filter: Filter,
        x: Value,
        axis: usize,
        points: Value,
        scale: Value,
    ) -> Result<Value> {
        let mut taps = if self.antialias {
            let shrink = cx.graph.with_number(Binary::Min, scale, 1.0)?;
            let reach = cx.graph.map(&[shrink], |e, args| {
                // An empty result has a scale of zero, and needs no more taps than any other.
                let (reach, is_empty) = (e.div(filter.radius() as f64, args[0])?, e.eq(args[0], 0.0)?);
                e.select(is_empty, 1.0, reach)
            })?;
            let reach = rounded_length(cx, Unary::Ceil, reach)?;
            let taps = Taps::stretched(&mut cx.graph, points, filter, &reach, shrink)?;
            // Every window has as many taps as the widest. Its spare ones must not read a NaN from outside it.
            let points = cx.graph.unsqueeze(points, 1)?;
            let cells = cx.graph.map(&[taps.cells, taps.weights, points], |e, args| {
                let (is_spare, inside) = (e.eq(args[1], 0.0)?, e.unary(Unary::Floor, args[2])?);
                e.select(is_spare, inside, args[0])
            })?;
            Taps { cells, ..taps }
        } else {
            Taps::around(&mut cx.graph, points, filter)?
        };
        let g = &mut cx.graph;
        let length = g.shape(x)[axis].clone();
        if self.exclude_outside {
            taps = taps.inside(g, &length)?;
        }
        if self.antialias || self.exclude_outside {
            let totals = g.reduce(Reduction::Sum, taps.weights, &[1])?;
            taps.weights = g.map(&[taps.weights, totals], |e, args| {
                let (share, is_nothing) = (e.div(args[0], args[1])?, e.eq(args[1], 0.0)?);
                e.select(is_nothing, 0.0, share)
            })?;
        }
        let indices = nearest_indices(g, taps.cells, &length)?;
        g.apply(Op::Resample(axis), &[x, indices, taps.weights])
    }
}
