//! Attention as in BERT and GPT-2, with or without its input projection.

use frit_ir::{Binary, Dim, Graph, Result, Unary, Value, bail, ensure};

use super::{accept, many, one, refuse_flags, refuse_inputs};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::attention::mask::{Band, Bias};
use crate::onnx::ops::attention::rotary::Rotation;
use crate::onnx::ops::attention::scores::{Heads, Weighing};
use crate::onnx::ops::attention::{flag, join_heads, pair, positions_from, split_heads};
use crate::onnx::ops::compose::Compose;
use crate::onnx::ops::quantized::linear::Grid;
use crate::onnx::ops::quantized::products::multiply_to_float;

const NOTE: &str = "without do_rotary and past_present_share_buffer";

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    many("Attention", attention).note(NOTE),
    many("MultiHeadAttention", multi_head_attention).note("without past_sequence_length, cache_indirection and qk"),
    many("QAttention", quantized_attention).note(NOTE),
    one("RotaryEmbedding", rotary_embedding).note("without is_packed_batching"),
];

const ATTRIBUTES: [&str; 4] = ["mask_filter_value", "num_heads", "scale", "unidirectional"];
const REFUSED: [&str; 2] = ["do_rotary", "past_present_share_buffer"];

/// The attribute `scale`, where 0 is the default.
pub(super) fn scale(cx: &Context) -> Result<Option<f32>> {
    Ok(cx.attribute("scale")?.filter(|&scale| scale != 0.0))
}

/// Which keys take part, from a mask of ones and zeros or from each sequence's bounds.
fn allowed_keys(g: &mut Graph, mask: Value, bias: &Bias, batch: &Dim, seen: &Dim) -> Result<Value> {
    let ones = match g.shape(mask) {
        [length] if length == batch => return bias.keys_before(g, mask),
        [_] => return bounded_keys(g, mask, bias, batch),
        [_, _] => g.unsqueeze(mask, 1).and_then(|mask| g.unsqueeze(mask, 1))?,
        [_, _, _] => g.unsqueeze(mask, 1)?,
        // One square for the longest sequence.
        [_, _, _, _] => g.slice(mask, 2, seen, &bias.queries).and_then(|mask| g.slice(mask, 3, 0, &bias.keys))?,
        _ => bail!(Invalid, "the mask must have 1 to 4 axes"),
    };
    g.map(&[ones], |e, args| e.lt(0.0, args[0]))
}

/// The keys between the ends in `bounds` and the starts that may follow those.
fn bounded_keys(g: &mut Graph, bounds: Value, bias: &Bias, batch: &Dim) -> Result<Value> {
    let count = g.width(bounds)?;
    g.require_equal(
        &((&count - batch) * (&count - batch * 2)),
        &Dim::ZERO,
        "a mask vector needs one or two bounds for each sequence",
    )?;
    let both = g.fit_axis(bounds, 0, &(batch * 2), 0.0)?;
    let (ends, starts) = (g.slice(both, 0, 0, batch)?, g.slice(both, 0, batch, batch)?);
    let (before_end, before_start) = (bias.keys_before(g, ends)?, bias.keys_before(g, starts)?);
    g.unary(Unary::Not, before_start).and_then(|begun| g.binary(Binary::And, begun, before_end))
}

/// The optional inputs that all these operators have.
struct Extras {
    mask: Option<Value>,
    addend: Option<Value>,
    past: Option<[Value; 2]>,
}

/// The joined result, and the heads with all their keys and values.
fn attend(cx: &mut Context, mut heads: Heads, extras: Extras) -> Result<(Value, Heads)> {
    let seen = heads.recall(&mut cx.graph, extras.past)?;
    let (mut bias, batch) = (Bias::new(&cx.graph, heads)?, cx.graph.shape(heads.q)[0].clone());
    if let Some(mask) = extras.mask {
        let (allowed, penalty) =
            (allowed_keys(&mut cx.graph, mask, &bias, &batch, &seen)?, cx.attribute_or("mask_filter_value", -10000.0)?);
        bias.discourage(&mut cx.graph, allowed, penalty)?;
    }
    let (is_causal, scale, g) = (flag(cx, "unidirectional", false)?, scale(cx)?, &mut cx.graph);
    extras.addend.map(|addend| bias.add(g, addend)).transpose()?;
    if is_causal {
        // One query is the newest token, whether the keys before it come as a past state or not.
        let is_several = (&bias.queries - 1).minimum(1);
        let first = g.size(&(&bias.keys - 1 + (seen + 1 - &bias.keys) * is_several))?;
        bias.confine(g, Band::CAUSAL, first)?;
    }
    let (y, _) = Weighing { scale, bias: bias.finish(g)?, ..Weighing::default() }.attend(g, heads, false)?;
    Ok((join_heads(g, y)?, heads))
}

/// Attends within queries, keys and values that lie side by side. The past state and the present one are stacked pairs.
fn attend_packed(
    cx: &mut Context,
    qkv: Value,
    mask: Option<Value>,
    past: Option<Value>,
    addend: Option<Value>,
) -> Result<Vec<Value>> {
    refuse_flags(cx, &REFUSED)?;
    let (count, sizes) =
        (cx.required::<usize>("num_heads")?, cx.attribute_or::<Vec<usize>>("qkv_hidden_sizes", Vec::new())?);
    let g = &mut cx.graph;
    let [_, _, width] = g.axes(qkv, "the input")?;
    let sizes = match sizes[..] {
        [] => [(); 3].map(|()| width.div_floor(3)),
        [q, k, v] => [q, k, v].map(Dim::from),
        _ => bail!(Invalid, "attribute \"qkv_hidden_sizes\" must have 3 values"),
    };
    g.require_equal(&(&sizes[0] + &sizes[1] + &sizes[2]), &width, "the weights don't hold queries, keys and values")?;
    let mut part = |start: Dim, width: &Dim| g.slice(qkv, 2, start, width).and_then(|part| split_heads(g, part, count));
    let heads = Heads {
        q: part(Dim::ZERO, &sizes[0])?,
        k: part(sizes[0].clone(), &sizes[1])?,
        v: part(width - &sizes[2], &sizes[2])?,
    };
    let past = past.map(|past| Result::<_>::Ok([g.part(past, 0, 0)?, g.part(past, 0, 1)?])).transpose()?;
    let (y, heads) = attend(cx, heads, Extras { mask, addend, past })?;
    Ok(if cx.wants(1) { vec![y, cx.graph.stack(&[heads.k, heads.v], 0)?] } else { vec![y] })
}

fn attention(cx: &mut Context) -> Result<Vec<Value>> {
    refuse_inputs(cx, &[(6, "past_sequence_length")])?;
    accept(cx, 6, &[&ATTRIBUTES[..], &REFUSED, &["qkv_hidden_sizes", "rotary_embedding_dim"]].concat())?;
    let (x, weights, bias, g) = (cx.input(0)?, cx.input(1)?, cx.optional(2)?, &mut cx.graph);
    let qkv = g.matmul(x, weights).and_then(|qkv| g.plus_bias(qkv, bias))?;
    attend_packed(cx, qkv, cx.optional(3)?, cx.optional(4)?, cx.optional(5)?)
}

fn quantized_attention(cx: &mut Context) -> Result<Vec<Value>> {
    accept(cx, 9, &[&ATTRIBUTES[..], &REFUSED].concat())?;
    let x = (cx.input(0)?, Grid { scale: cx.input(3)?, zero: cx.optional(6)? });
    let weights = (cx.input(1)?, Grid { scale: cx.input(4)?, zero: cx.optional(7)? });
    let (bias, g) = (cx.optional(2)?, &mut cx.graph);
    let qkv = multiply_to_float(g, x, weights).and_then(|qkv| g.plus_bias(qkv, bias))?;
    attend_packed(cx, qkv, cx.optional(5)?, cx.optional(8)?, None)
}

/// One of the tensors that `[batch, tokens, heads, tensors, width]` interleaves, with its heads joined.
fn interleaved(graph: &mut Graph, x: Value, position: usize, tensors: usize) -> Result<Value> {
    let [_, _, _, found, _] = graph.axes(x, "packed heads")?;
    graph.require_equal(&found, &tensors.into(), "the wrong number of tensors is packed together")?;
    graph.part(x, 3, position).and_then(|part| graph.merge_axes(part, 2..4))
}

fn multi_head_attention(cx: &mut Context) -> Result<Vec<Value>> {
    refuse_inputs(cx, &[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    accept(cx, 8, &ATTRIBUTES)?;
    ensure!(!cx.wants(3), Unsupported, "output \"qk\" is not supported");
    let (query, key, value, biases) = (cx.input(0)?, cx.optional(1)?, cx.optional(2)?, cx.optional(3)?);
    let extras =
        Extras { mask: cx.optional(4)?, addend: cx.optional(5)?, past: pair(cx, 6, "the past keys and values")? };
    let (count, g) = (cx.required::<usize>("num_heads")?, &mut cx.graph);
    let mut parts = match (key, value) {
        (Some(key), Some(value)) => [query, key, value],
        (Some(both), None) => [query, interleaved(g, both, 0, 2)?, interleaved(g, both, 1, 2)?],
        _ => [interleaved(g, query, 0, 3)?, interleaved(g, query, 1, 3)?, interleaved(g, query, 2, 3)?],
    };
    ensure!(g.rank(parts[0]) == 3, Invalid, "the queries must have rank 3");
    let mut start = Dim::ZERO;
    // Keys and values that come as heads are a cache, and have their biases already.
    for part in parts.iter_mut().take_while(|part| g.rank(**part) != 4).collect::<Vec<_>>() {
        let width = g.width(*part)?;
        let bias = biases.map(|biases| g.slice(biases, 0, &start, &width)).transpose()?;
        *part = g.plus_bias(*part, bias).and_then(|part| split_heads(g, part, count))?;
        start = start + width;
    }
    let [q, k, v] = parts;
    let (y, heads) = attend(cx, Heads { q, k, v }, extras)?;
    Ok(vec![y, heads.k, heads.v])
}

fn rotary_embedding(cx: &mut Context) -> Result<Value> {
    accept(cx, 4, &["interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim", "scale"])?;
    refuse_flags(cx, &["is_packed_batching"])?;
    ensure!(
        scale(cx)?.is_none_or(|scale| scale == 1.0),
        Unsupported,
        "attribute \"scale\" is not supported, unless it is 1"
    );
    let (x, mut positions, tables, g) = (cx.input(0)?, cx.input(1)?, [cx.input(2)?, cx.input(3)?], &mut cx.graph);
    if g.rank(positions) < 2 {
        let tokens = g.ty(x).axis(g.rank(x).saturating_sub(2))?.clone();
        g.require_equal(&g.ty(positions).count(), &Dim::ONE, "the positions must be a matrix, or one offset")?;
        positions = positions_from(g, positions, &tokens)?;
    }
    Rotation::at(g, tables, positions)?.apply_to_input(cx)
}
