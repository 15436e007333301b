//! Moves blocks of pixels.

use frit_ir::{Dim, Op, Reduction, Result, Scalar, Value, ensure};

use super::window::Sliding;
use crate::onnx::attributes::resolve_axes;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("CenterCropPad", center_crop_pad),
    Operator::one("Col2Im", col2im),
    Operator::one("DepthToSpace", depth_to_space),
    Operator::one("SpaceToDepth", space_to_depth),
];

/// The side of a block, and whether the channels vary faster than the cells of a block.
fn block(cx: &Context) -> Result<(Dim, bool)> {
    Ok((cx.required::<usize>("blocksize")?.into(), cx.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(cx: &mut Context) -> Result<Value> {
    let (x, (side, channels_inside), g) = (cx.input(0)?, block(cx)?, &mut cx.graph);
    let [batch, depth, height, width] = g.axes(x, "the input")?;
    let channels = g.quotient(&depth, &side * &side, "the number of channels")?;
    let (parts, order) = match channels_inside {
        true => ([side.clone(), side.clone(), channels.clone()], [0, 3, 4, 1, 5, 2]),
        false => ([channels.clone(), side.clone(), side.clone()], [0, 1, 4, 2, 5, 3]),
    };
    let y = g.split_axis(x, 1, &parts).and_then(|x| g.transpose(x, &order))?;
    g.reshape(y, &[batch, channels, height * &side, width * side])
}

fn space_to_depth(cx: &mut Context) -> Result<Value> {
    let (x, (side, channels_inside), g) = (cx.input(0)?, block(cx)?, &mut cx.graph);
    let [batch, channels, height, width] = g.axes(x, "the input")?;
    let (rows, columns) = (g.quotient(&height, &side, "the height")?, g.quotient(&width, &side, "the width")?);
    let x = g.reshape(x, &[batch, channels, rows, side.clone(), columns, side])?;
    let y = g.transpose(x, if channels_inside { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?;
    g.merge_axes(y, 1..4)
}

fn col2im(cx: &mut Context) -> Result<Value> {
    let (x, space, taps) = (cx.input(0)?, cx.input(1)?, cx.input(2)?);
    let (space, taps) = (cx.lengths(space)?, cx.lengths(taps)?);
    ensure!(!space.is_empty(), Invalid, "the image has no axes");
    let (sliding, g) = (Sliding::read(cx, space, taps)?, &mut cx.graph);
    let ([batch, depth, blocks], taps) = (g.axes(x, "the input")?, Dim::product(&sliding.taps));
    let channels = g.quotient(&depth, &taps, "the length of the columns")?;
    g.require_equal(&blocks, &Dim::product(&sliding.places()), "the number of blocks does not fit the image")?;
    let positions = sliding.flat_positions(g).and_then(|table| g.flip_matrices(table))?;
    let columns = g.split_axis(x, 1, &[channels.clone(), taps])?;
    let empty = g.zeros(g.dtype(x), &[batch, channels, Dim::product(&sliding.padded())])?;
    let sums = g.apply(Op::Scatter { axis: 2, combine: Some(Reduction::Sum) }, &[empty, positions, columns])?;
    let mut image = g.split_axis(sums, 2, &sliding.padded())?;
    for (axis, length) in sliding.space.iter().enumerate() {
        image = g.slice(image, axis + 2, &sliding.window.pads[axis].0, length)?;
    }
    Ok(image)
}

fn center_crop_pad(cx: &mut Context) -> Result<Value> {
    let (mut x, lengths) = (cx.input(0)?, cx.input(1)?);
    let rank = cx.graph.rank(x);
    let axes = cx.attribute("axes")?.map_or_else(|| Ok((0..rank).collect()), |axes| resolve_axes(axes, rank))?;
    cx.graph.require_shape(lengths, &[axes.len().into()], "the shape")?;
    let (lengths, g) = (cx.lengths(lengths)?, &mut cx.graph);
    let mut pads = vec![(Dim::ZERO, Dim::ZERO); rank];
    for (axis, new) in axes.into_iter().zip(lengths) {
        let old = g.shape(x)[axis].clone();
        let kept = old.minimum(&new);
        let (cut, added) = (old - &kept, new - &kept);
        x = g.slice(x, axis, cut.div_floor(2), kept)?;
        pads[axis] = (added.div_floor(2), &added - added.div_floor(2));
    }
    let zero = g.scalar(Scalar::from_i128(g.dtype(x), 0))?;
    g.pad(x, 0, &pads, zero)
}
