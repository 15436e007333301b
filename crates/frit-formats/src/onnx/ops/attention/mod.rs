//! Attention, and what surrounds it in a transformer. Heads have the axes `[batch, heads, tokens, width]`.

use frit_ir::{Binary, DType, Dim, Graph, Op, Result, Value, bail, ensure};

use frit_nn::attention::{Band, Heads, Mask, Weighing};
use frit_nn::attention::{join_heads, positions_from, split_heads, write_cache};
use frit_nn::rope::Rotation;

use super::Operator;
use super::image::window::flat_index;
use crate::onnx::context::Context;
use crate::onnx::item::Item;
use crate::onnx::syntax::Body;
use frit_nn::compose::{Compose, float_type};

pub(super) const OPERATORS: &[Operator] = &[
    Operator::many("Attention", attention),
    Operator::one("FlexAttention", flex_attention).domain("ai.onnx.preview"),
    Operator::one("RotaryEmbedding", rotary_embedding),
    Operator::one("TensorScatter", tensor_scatter),
];

/// An attribute that is 0 or 1. Runtimes disagree on what any other number means.
pub(super) fn flag(cx: &Context, name: &str, default: bool) -> Result<bool> {
    let value = cx.attribute_or(name, i64::from(default))?;
    ensure!(matches!(value, 0 | 1), Invalid, "attribute {name:?} is {value}, but must be 0 or 1");
    Ok(value == 1)
}

/// Two inputs of the node that come together or not at all.
pub(super) fn pair(cx: &Context, first: usize, role: &str) -> Result<Option<[Value; 2]>> {
    match (cx.optional(first)?, cx.optional(first + 1)?) {
        (Some(a), Some(b)) => Ok(Some([a, b])),
        (None, None) => Ok(None),
        _ => bail!(Invalid, "{role} must be given together"),
    }
}

/// `cache` with `update` written along `axis`, at `i64` positions that broadcast to `[batch, tokens]`.
fn scatter_rows(graph: &mut Graph, cache: Value, update: Value, positions: Value, axis: usize) -> Result<Value> {
    let (ty, tokens) = (graph.ty(cache).clone(), graph.ty(update).axis(axis)?.clone());
    let (room, inner) = (ty.axis(axis)?, Dim::product(&ty.shape[1..axis]));
    graph.require_shape(update, &ty.with_axis(axis, &tokens).shape, "the update")?;
    let positions = graph.apply(Op::CheckIndices(room.clone()), &[positions]).and_then(|at| graph.unsqueeze(at, 1))?;
    let (batch, planes) = (graph.iota(&ty.shape[0], 0, 3)?, graph.iota(&inner, 1, 3)?);
    let rows = flat_index(graph, [(batch, Dim::ONE), (planes, inner), (positions, room.clone())])?;
    let operands =
        [graph.merge_axes(cache, 0..axis + 1)?, graph.merge_axes(rows, 0..3)?, graph.merge_axes(update, 0..axis + 1)?];
    graph.apply(Op::Scatter { axis: 0, combine: None }, &operands).and_then(|written| graph.reshape(written, &ty.shape))
}

fn tensor_scatter(cx: &mut Context) -> Result<Value> {
    let (cache, update, starts) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?);
    let (axis, wraps) =
        (cx.axis(-2, cx.graph.rank(cache))?, cx.choice("mode", &[("linear", false), ("circular", true)])?);
    ensure!(axis > 0, Invalid, "the axis must not be that of the batch");
    let g = &mut cx.graph;
    let (starts, tokens) = (starts.map_or_else(|| g.scalar(0i64), Ok)?, g.ty(update).axis(axis)?.clone());
    if !wraps {
        return write_cache(g, cache, update, starts, axis);
    }
    let (positions, length) = (positions_from(g, starts, &tokens)?, g.size(&g.shape(cache)[axis].clone())?);
    g.binary(Binary::Mod, positions, length).and_then(|positions| scatter_rows(g, cache, update, positions, axis))
}

/// Turns the node's first input, as its attributes say.
pub(super) fn rotate_input(rotation: Rotation, cx: &mut Context) -> Result<Value> {
    let (x, neighbors) = (cx.input(0)?, flag(cx, "interleaved", false)?);
    let (heads, turned) = (cx.attribute_or("num_heads", 0usize)?, cx.attribute_or("rotary_embedding_dim", 0usize)?);
    let g = &mut cx.graph;
    let is_joined = g.rank(x) == 3;
    ensure!(!is_joined || heads > 0 || turned == 0, Invalid, "attribute \"num_heads\" is missing");
    let split = match heads {
        _ if !is_joined => x,
        0 => g
            .quotient(&g.width(x)?, g.width(rotation.0[0])? * 2, "the hidden size")
            .and_then(|heads| split_heads(g, x, heads))?,
        _ => split_heads(g, x, heads)?,
    };
    let pairs = g.quotient(&if turned > 0 { turned.into() } else { g.width(split)? }, 2, "the rotated width")?;
    let y = rotation.apply(g, split, &pairs, neighbors)?;
    if is_joined { join_heads(g, y) } else { Ok(y) }
}

fn rotary_embedding(cx: &mut Context) -> Result<Value> {
    let tables = [cx.input(1)?, cx.input(2)?];
    let rotation = match cx.optional(3)? {
        Some(positions) => Rotation::at(&mut cx.graph, tables, positions)?,
        None => Rotation(tables),
    };
    rotate_input(rotation, cx)
}

/// A bound of a sliding window, where -1 is none.
fn reach(cx: &Context, name: &str) -> Result<Option<usize>> {
    if cx.attribute_or(name, -1i64)? == -1 { Ok(None) } else { cx.attribute(name) }
}

fn attention(cx: &mut Context) -> Result<Vec<Value>> {
    let is_joined = cx.graph.rank(cx.input(0)?) == 3;
    let mut read = |index: usize, count: &str| match cx.input(index)? {
        x if is_joined => cx.required::<usize>(count).and_then(|heads| split_heads(&mut cx.graph, x, heads)),
        x => cx.graph.axes::<4>(x, "queries, keys and values").map(|_| x),
    };
    let mut heads = Heads { q: read(0, "q_num_heads")?, k: read(1, "kv_num_heads")?, v: read(2, "kv_num_heads")? };
    let (given, past, lengths) = (cx.optional(3)?, pair(cx, 4, "the past keys and values")?, cx.optional(6)?);
    ensure!(past.is_none() || lengths.is_none(), Invalid, "a past state and nonpad_kv_seqlen exclude each other");
    let ahead = reach(cx, "right_window_size")?;
    let ahead = if flag(cx, "is_causal", false)? { Some(0) } else { ahead };
    let band = Band { behind: reach(cx, "left_window_size")?, ahead };
    let (scale, softcap) = (cx.attribute("scale")?, cx.attribute_or("softcap", 0.0)?);
    let (precision, stage) = (cx.attribute("softmax_precision")?, cx.attribute_or("qk_matmul_output_mode", 0usize)?);
    ensure!(stage < 4, Invalid, "attribute \"qk_matmul_output_mode\" is {stage}, but must be less than 4");

    let (shows_scores, g) = (cx.wants(3), &mut cx.graph);
    let seen = heads.recall(g, past)?;
    let mut mask = Mask::new(g, heads)?;
    if let Some(given) = given {
        let is_boolean = g.dtype(given) == DType::Bool;
        let given = if is_boolean { given } else { g.cast(given, g.dtype(heads.q))? };
        g.require_at_most(&g.width(given)?, &mask.keys, "the mask is longer than the keys")?;
        let given =
            g.fit_axis(given, g.rank(given) - 1, &mask.keys, if is_boolean { 0.0 } else { f64::NEG_INFINITY })?;
        if is_boolean { mask.allow(g, given)? } else { mask.add(g, given)? }
    }
    let mut first_query = g.size(&seen)?;
    if let Some(lengths) = lengths {
        mask.end_at(g, lengths)?;
        first_query = g.size(&mask.queries).and_then(|queries| g.binary(Binary::Sub, lengths, queries))?;
    }
    mask.confine(g, band, first_query)?;
    let weighing = Weighing { scale, softcap, masking: mask.finish(g)?, precision, sinks: None };
    let (y, stages) = weighing.attend(g, heads, shows_scores)?;
    let y = if is_joined { join_heads(g, y)? } else { y };
    Ok([y, heads.k, heads.v].into_iter().chain(stages.map(|stages| stages[stage])).collect())
}

fn flex_attention(cx: &mut Context) -> Result<Value> {
    let heads = Heads { q: cx.input(0)?, k: cx.input(1)?, v: cx.input(2)? };
    let (scale, precision) = (cx.attribute("scale")?, cx.attribute("softmax_precision")?);
    if cx.attribute::<&Body>("score_mod")?.or(cx.attribute("prob_mod")?).is_none() {
        return Ok(Weighing { scale, precision, ..Weighing::default() }.attend(&mut cx.graph, heads, false)?.0);
    }
    let modify = |cx: &mut Context, name: &str, x: Value| {
        let Some(body) = cx.attribute(name)? else { return Ok(x) };
        let [Item::Tensor(y)] = cx.inline(body, vec![Item::Tensor(x)])?[..] else {
            bail!(Invalid, "a modifier must give one tensor");
        };
        let shape = cx.graph.shape(x).to_vec();
        cx.graph.require_shape(y, &shape, "a modifier's result").map(|()| y)
    };
    let precision = precision.unwrap_or(float_type(cx.graph.dtype(heads.q)));
    let scores = heads.scores(&mut cx.graph, scale).and_then(|scores| cx.graph.cast(scores, precision))?;
    let weights = modify(cx, "score_mod", scores).and_then(|scores| cx.graph.softmax(scores, 3))?;
    let weights = modify(cx, "prob_mod", weights)?;
    heads.mix(&mut cx.graph, weights).and_then(|y| cx.graph.cast(y, cx.graph.dtype(heads.v)))
}
