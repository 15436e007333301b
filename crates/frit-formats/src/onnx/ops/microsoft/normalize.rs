//! Normalization layers that are fused with what comes before them.

use frit_ir::{Binary, DType, Dim, Reduction, Result, Unary, Value, ensure};

use super::{accept, many, one};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::normalize::normalize_groups;
use crate::onnx::ops::quantized::linear::Grid;
use frit_nn::compose::Compose;
use frit_nn::norm::{Norm, affine};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    many("EmbedLayerNormalization", |cx| embed_layer_normalization(cx, false)),
    one("GroupNorm", |cx| accept(cx, 3, &GROUP_ATTRIBUTES).and_then(|()| group_norm(cx, cx.input(0)?))),
    many("QEmbedLayerNormalization", |cx| embed_layer_normalization(cx, true)),
    many("SkipGroupNorm", skip_group_norm),
    many("SkipLayerNormalization", |cx| skip_layer_normalization(cx, true)),
    many("SkipSimplifiedLayerNormalization", |cx| skip_layer_normalization(cx, false)),
];

const GROUP_ATTRIBUTES: [&str; 4] = ["activation", "channels_last", "epsilon", "groups"];

fn last_axis_norm(cx: &Context, x: Value, center: bool) -> Result<Norm> {
    Ok(Norm { first: cx.graph.rank(x).saturating_sub(1), epsilon: cx.attribute_or("epsilon", 1e-12)?, center })
}

fn skip_layer_normalization(cx: &mut Context, center: bool) -> Result<Vec<Value>> {
    accept(cx, if center { 5 } else { 4 }, &["epsilon"])?;
    let (x, skip, scale) = (cx.input(0)?, cx.input(1)?, cx.input(2)?);
    let (shift, bias) = if center { (cx.optional(3)?, cx.optional(4)?) } else { (None, cx.optional(3)?) };
    let (norm, g) = (last_axis_norm(cx, x, center)?, &mut cx.graph);
    // The bias goes first, where it can join the product that usually makes `x`.
    let sum = g.plus_bias(x, bias).and_then(|x| g.binary(Binary::Add, x, skip))?;
    g.require_shape(sum, g.shape(x).to_vec().as_slice(), "the sum")?;
    let y = norm.apply(g, sum).and_then(|standard| affine(g, standard, scale, shift))?;
    let [mean, inverse_deviation] = norm.statistics(g, sum)?;
    Ok(vec![y, mean, inverse_deviation, sum])
}

fn embed_layer_normalization(cx: &mut Context, is_quantized: bool) -> Result<Vec<Value>> {
    accept(cx, if is_quantized { 18 } else { 9 }, &["epsilon", "mask_index_type"])?;
    let (words, segments, mask) = (cx.input(0)?, cx.optional(1)?, cx.optional(7)?);
    let [batch, tokens] = cx.graph.axes(words, "the word numbers")?;
    let positions = match cx.optional(8)?.filter(|_| !is_quantized) {
        Some(positions) => positions,
        None => {
            let room = cx.graph.ty(cx.input(3)?).axis(0)?.clone();
            cx.graph.require_at_most(&tokens, &room, "the text is longer than the table of positions")?;
            cx.graph.iota(&tokens, 1, 2)?
        }
    };
    // Some rows of the table at this input, or all of it.
    let look_up = |cx: &mut Context, index: usize, rows: Option<Value>| {
        let table = cx.input(index)?;
        let found = rows.map_or(Ok(table), |rows| cx.graph.gather(table, rows, 0))?;
        if !is_quantized {
            return Ok(found);
        }
        let (scale, zero) = (cx.input(index + 6)?, cx.input(index + 11)?);
        let grid = Grid { scale: cx.single(scale)?, zero: Some(cx.single(zero)?) };
        grid.dequantize(&mut cx.graph, found, DType::F32)
    };
    let (of_words, of_positions) = (look_up(cx, 2, Some(words))?, look_up(cx, 3, Some(positions))?);
    let of_segments = segments.map(|segments| look_up(cx, 4, Some(segments))).transpose()?;
    let (scale, shift) = (look_up(cx, 5, None)?, look_up(cx, 6, None)?);
    let (norm, g) = (last_axis_norm(cx, of_words, true)?, &mut cx.graph);
    let sum = g.binary(Binary::Add, of_words, of_positions).and_then(|sum| g.plus(sum, of_segments))?;
    let y = norm.apply(g, sum).and_then(|standard| affine(g, standard, scale, Some(shift)))?;
    let lengths = match mask {
        Some(mask) => {
            let ones = g.map(&[mask], |e, args| e.eq(args[0], 1.0).map(|is_one| e.cast(is_one, DType::I32)))?;
            g.reduce(Reduction::Sum, ones, &[1]).and_then(|lengths| g.reshape(lengths, &[batch]))?
        }
        None => g.zeros(DType::I32, &[batch])?,
    };
    Ok(vec![y, lengths, sum])
}

fn group_norm(cx: &mut Context, x: Value) -> Result<Value> {
    let (is_turned, activation) = (cx.attribute_or("channels_last", true)?, cx.required::<i64>("activation")?);
    ensure!(matches!(activation, 0 | 1), Unsupported, "attribute \"activation\" is {activation}, but must be 0 or 1");
    let x = if is_turned { cx.graph.channels_first(x)? } else { x };
    let y = normalize_groups(cx, x, cx.required("groups")?, false)?;
    let y = if activation == 1 { cx.graph.unary(Unary::Silu, y)? } else { y };
    if is_turned { cx.graph.channels_last(y) } else { Ok(y) }
}

fn skip_group_norm(cx: &mut Context) -> Result<Vec<Value>> {
    accept(cx, 5, &GROUP_ATTRIBUTES)?;
    ensure!(cx.attribute_or("channels_last", true)?, Unsupported, "attribute \"channels_last\" must be 1");
    let (x, skip, bias, g) = (cx.input(0)?, cx.input(3)?, cx.optional(4)?, &mut cx.graph);
    let [batch, _, _, channels] = g.axes(x, "the input")?;
    let skip = if g.rank(skip) == 2 { g.reshape(skip, &[batch, Dim::ONE, Dim::ONE, channels])? } else { skip };
    let sum = g.plus_bias(x, bias).and_then(|x| g.binary(Binary::Add, x, skip))?;
    Ok(vec![group_norm(cx, sum)?, sum])
}
