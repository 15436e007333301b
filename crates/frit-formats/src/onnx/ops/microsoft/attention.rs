//! Attention as in BERT, GPT-2 and Whisper, with or without its input projection.

use frit_ir::{Binary, DType, Dim, Graph, Op, Result, Unary, Value, bail, ensure};

use super::{accept, many, one, refuse_flags, refuse_inputs};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::attention::{flag, pair, rotate_input};
use crate::onnx::ops::quantized::linear::Grid;
use crate::onnx::ops::quantized::products::multiply_to_float;
use frit_nn::attention::{Band, Mask, lowest_finite};
use frit_nn::attention::{Heads, Weighing};
use frit_nn::attention::{join_heads, positions_from, split_heads, write_cache};
use frit_nn::compose::Compose;
use frit_nn::rope::Rotation;

const NOTE: &str = "without do_rotary and past_present_share_buffer";

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    many("Attention", attention).note(NOTE),
    many("DecoderMaskedMultiHeadAttention", decoder_attention),
    many("MultiHeadAttention", multi_head_attention),
    many("QAttention", quantized_attention).note(NOTE),
    one("RotaryEmbedding", rotary_embedding).note("without is_packed_batching"),
];

const ATTRIBUTES: [&str; 4] = ["mask_filter_value", "num_heads", "scale", "unidirectional"];
const REFUSED: [&str; 2] = ["do_rotary", "past_present_share_buffer"];

/// The attribute `scale`, where 0 is the default.
pub(super) fn scale(cx: &Context) -> Result<Option<f32>> {
    Ok(cx.attribute("scale")?.filter(|&scale| scale != 0.0))
}

/// Whether each key comes before its sequence's end.
fn keys_before(g: &mut Graph, sizes: &Mask, ends: Value) -> Result<Value> {
    let (keys, ends) = (g.ramp(&sizes.keys, 3, 4, g.dtype(ends))?, g.along(ends, 0, 4)?);
    g.binary(Binary::Lt, keys, ends)
}

/// Which keys take part, from a mask of ones and zeros or from each sequence's bounds.
fn allowed_keys(g: &mut Graph, mask: Value, sizes: &Mask, batch: &Dim, seen: &Dim) -> Result<Value> {
    let ones = match g.shape(mask) {
        [length] if length == batch => return keys_before(g, sizes, mask),
        [_] => return bounded_keys(g, mask, sizes, batch),
        [_, _] => g.unsqueeze(mask, 1).and_then(|mask| g.unsqueeze(mask, 1))?,
        [_, _, _] => g.unsqueeze(mask, 1)?,
        // One square for the longest sequence.
        [_, _, _, _] => g.slice(mask, 2, seen, &sizes.queries).and_then(|mask| g.slice(mask, 3, 0, &sizes.keys))?,
        _ => bail!(Invalid, "the mask must have 1 to 4 axes"),
    };
    g.map(&[ones], |e, args| e.lt(0.0, args[0]))
}

/// The keys between the ends in `bounds` and the starts that may follow those.
fn bounded_keys(g: &mut Graph, bounds: Value, sizes: &Mask, batch: &Dim) -> Result<Value> {
    let count = g.width(bounds)?;
    g.require_equal(
        &((&count - batch) * (&count - batch * 2)),
        &Dim::ZERO,
        "a mask vector needs one or two bounds for each sequence",
    )?;
    let both = g.fit_axis(bounds, 0, &(batch * 2), 0.0)?;
    let (ends, starts) = (g.slice(both, 0, 0, batch)?, g.slice(both, 0, batch, batch)?);
    let (before_end, before_start) = (keys_before(g, sizes, ends)?, keys_before(g, sizes, starts)?);
    g.unary(Unary::Not, before_start).and_then(|begun| g.binary(Binary::And, begun, before_end))
}

/// The optional inputs of these operators.
#[derive(Default)]
struct Extras {
    mask: Option<Value>,
    addend: Option<Value>,
    past: Option<[Value; 2]>,
    /// With this, the past is a KV cache of a fixed capacity that holds this many tokens.
    past_length: Option<Value>,
    /// `[batch, beams, capacity]`: in a beam search, the beam whose cache holds each of a beam's past tokens.
    ancestors: Option<Value>,
}

/// The past tokens `[batch * beams, heads, tokens, width]` that each beam descends from.
fn follow_beams(g: &mut Graph, past: Value, ancestors: Value) -> Result<Value> {
    let ([batch, beams, _], shape) = (g.axes(ancestors, "the cache indirection")?, g.shape(past).to_vec());
    let ancestors = g.slice(ancestors, 2, 0, &shape[2]).and_then(|ancestors| g.cast(ancestors, DType::I64))?;
    let operands = [g.iota(&batch, 0, 3)?, g.size(&beams)?, g.apply(Op::CheckIndices(beams.clone()), &[ancestors])?];
    let rows = g.map(&operands, |e, args| e.mul(args[0], args[1]).and_then(|first| e.add(first, args[2])))?;
    let rows = g.reshape(rows, &[batch * beams, Dim::ONE, shape[2].clone(), Dim::ONE])?;
    g.broadcast(rows, &shape).and_then(|rows| g.apply(Op::GatherElements(0), &[past, rows]))
}

/// Gives `heads` its past keys and values. Returns their number, and the present state.
fn recall(cx: &mut Context, heads: &mut Heads, extras: &Extras) -> Result<(Dim, [Value; 2])> {
    let Some((mut cache, length)) = extras.past.zip(extras.past_length) else {
        return Ok((heads.recall(&mut cx.graph, extras.past)?, [heads.k, heads.v]));
    };
    let (seen, g) = (cx.dim(length).and_then(|seen| cx.as_length(seen))?, &mut cx.graph);
    let [_, _, tokens, _] = g.axes(heads.k, "the keys")?;
    let start = g.size(&seen)?;
    for (cache, new) in cache.iter_mut().zip([&mut heads.k, &mut heads.v]) {
        let [_, _, capacity, _] = g.axes(*cache, "the past keys and values")?;
        g.require_at_most(&(&seen + &tokens), &capacity, "the new tokens do not fit in the cache")?;
        *cache = write_cache(g, *cache, *new, start, 2)?;
        *new = match extras.ancestors {
            None => g.slice(*cache, 2, 0, &seen + &tokens)?,
            Some(ancestors) => {
                let past = g.slice(*cache, 2, 0, &seen).and_then(|past| follow_beams(g, past, ancestors))?;
                g.concat(&[past, *new], 2)?
            }
        };
    }
    Ok((seen, cache))
}

/// The joined result, the present keys and values, and the scores if they are wanted as output 3.
fn attend(cx: &mut Context, mut heads: Heads, extras: &Extras) -> Result<Vec<Value>> {
    let (seen, [k, v]) = recall(cx, &mut heads, extras)?;
    let (is_causal, scale, shows_scores) = (flag(cx, "unidirectional", false)?, scale(cx)?, cx.wants(3));
    let (penalty, g) = (cx.attribute_or("mask_filter_value", -10000.0)?, &mut cx.graph);
    let (mut mask, batch) = (Mask::new(g, heads)?, g.shape(heads.q)[0].clone());
    extras.addend.map(|addend| mask.add(g, addend)).transpose()?;
    if is_causal {
        // One query is the newest token, whether the keys before it come as a past state or not.
        let is_several = (&mask.queries - 1).minimum(1);
        let first = g.size(&(&mask.keys - 1 + (&seen + 1 - &mask.keys) * is_several))?;
        mask.confine(g, Band::CAUSAL, first)?;
    }
    let allowed = extras.mask.map(|given| allowed_keys(g, given, &mask, &batch, &seen)).transpose()?;
    let scores = shows_scores.then(|| {
        let (mut mask, dtype) = (mask.clone(), g.dtype(heads.q));
        allowed.map(|allowed| mask.penalize(g, allowed, penalty)).transpose()?;
        let (masking, scores) = (mask.finish(g)?, heads.scores(g, scale)?);
        let scores = g.cast(scores, dtype).and_then(|scores| g.plus(scores, masking.bias))?;
        masking.fill_outside(g, scores, lowest_finite(dtype))
    });
    allowed.map(|allowed| mask.allow_if_any(g, allowed, penalty)).transpose()?;
    let (y, _) = Weighing { scale, masking: mask.finish(g)?, ..Weighing::default() }.attend(g, heads, false)?;
    Ok([join_heads(g, y)?, k, v].into_iter().chain(scores.transpose()?).collect())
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
    let outputs = attend(cx, heads, &Extras { mask, addend, past, ..Extras::default() })?;
    Ok(if cx.wants(1) { vec![outputs[0], cx.graph.stack(&outputs[1..3], 0)?] } else { vec![outputs[0]] })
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
    accept(cx, 10, &ATTRIBUTES)?;
    let (mask, addend, past) = (cx.optional(4)?, cx.optional(5)?, pair(cx, 6, "the past keys and values")?);
    let extras = Extras { mask, addend, past, past_length: cx.optional(8)?, ancestors: cx.optional(9)? };
    attend_projected(cx, cx.optional(3)?, &extras)
}

/// `MultiHeadAttention` with its inputs in another order. Input 8, the number of beams, is also a length of input 9.
fn decoder_attention(cx: &mut Context) -> Result<Vec<Value>> {
    accept(cx, 11, &["mask_filter_value", "num_heads", "output_qk", "past_present_share_buffer", "scale"])?;
    let (mask, addend, past) = (cx.optional(3)?, cx.optional(4)?, pair(cx, 5, "the past keys and values")?);
    let (past_length, has_capacity) = (cx.optional(7)?, flag(cx, "past_present_share_buffer", false)?);
    let is_complete = past.is_none() || has_capacity && past_length.is_some();
    ensure!(is_complete, Invalid, "a past state needs past_present_share_buffer and past_sequence_length");
    attend_projected(cx, cx.optional(10)?, &Extras { mask, addend, past, past_length, ancestors: cx.optional(9)? })
}

/// Attends with the first three inputs, which have been projected but may lack their `biases`.
fn attend_projected(cx: &mut Context, biases: Option<Value>, extras: &Extras) -> Result<Vec<Value>> {
    let (query, key, value) = (cx.input(0)?, cx.optional(1)?, cx.optional(2)?);
    let (count, g) = (cx.required::<usize>("num_heads")?, &mut cx.graph);
    let mut parts = match (key, value) {
        (Some(key), Some(value)) => [query, key, value],
        (Some(both), None) => [query, interleaved(g, both, 0, 2)?, interleaved(g, both, 1, 2)?],
        _ if g.rank(query) == 3 => {
            let width = g.quotient(&g.width(query)?, 3, "the width of packed queries, keys and values")?;
            let mut part = |position: usize| g.slice(query, 2, &width * position, &width);
            [part(0)?, part(1)?, part(2)?]
        }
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
    attend(cx, Heads { q, k, v }, extras)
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
    let rotation = Rotation::at(g, tables, positions)?;
    rotate_input(rotation, cx)
}
