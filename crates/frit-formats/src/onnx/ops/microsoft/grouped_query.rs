//! The attention of generative models, with its rotary embedding and its cache.

use frit_ir::{Binary, DType, Dim, Op, Result, Value, ensure};

use super::attention::scale;
use super::{accept, many, refuse_flags, refuse_inputs};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::attention::{flag, pair};
use frit_nn::attention::{Band, Mask};
use frit_nn::attention::{Heads, Weighing};
use frit_nn::attention::{join_heads, positions_from, split_heads};
use frit_nn::compose::Compose;
use frit_nn::norm::{Norm, affine};
use frit_nn::rope::Rotation;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[many("GroupQueryAttention", group_query_attention)
    .note("without a quantized or windowed cache, query_seqlens and qk_output")];

const ATTRIBUTES: [&str; 14] = [
    "causal",
    "do_rotary",
    "k_norm_epsilon",
    "k_quant_type",
    "kv_num_heads",
    "local_window_size",
    "num_heads",
    "q_norm_epsilon",
    "qk_norm_epsilon",
    "rotary_interleaved",
    "scale",
    "smooth_softmax",
    "softcap",
    "v_quant_type",
];
const REFUSED: [&str; 3] = ["kv_cache_bit_width", "qk_output", "sliding_window_cache"];

/// The new tokens' heads, normalized if there are weights for that.
fn new_heads(cx: &mut Context) -> Result<Heads> {
    let (count, shared) = (cx.required::<usize>("num_heads")?, cx.required::<usize>("kv_num_heads")?);
    let (query, apart, g) = (cx.input(0)?, pair(cx, 1, "the keys and values")?, &mut cx.graph);
    let mut heads = match apart {
        Some([k, v]) => {
            Heads { q: split_heads(g, query, count)?, k: split_heads(g, k, shared)?, v: split_heads(g, v, shared)? }
        }
        None => {
            let (count, shared) = (Dim::from(count), Dim::from(shared));
            let all = split_heads(g, query, &count + &shared * 2)?;
            Heads {
                q: g.slice(all, 1, 0, &count)?,
                k: g.slice(all, 1, &count, &shared)?,
                v: g.slice(all, 1, count + &shared, shared)?,
            }
        }
    };
    if let Some([q_weights, k_weights]) = pair(cx, 14, "the weights that normalize queries and keys")? {
        for (x, weights, name) in
            [(&mut heads.q, q_weights, "q_norm_epsilon"), (&mut heads.k, k_weights, "k_norm_epsilon")]
        {
            let epsilon = cx.attribute_or(name, cx.attribute_or("qk_norm_epsilon", 1e-6)?)?;
            let standard = Norm { first: 3, epsilon, center: false }.apply(&mut cx.graph, *x)?;
            *x = affine(&mut cx.graph, standard, weights, None)?;
        }
    }
    Ok(heads)
}

fn group_query_attention(cx: &mut Context) -> Result<Vec<Value>> {
    refuse_inputs(cx, &[(12, "k_scale"), (13, "v_scale"), (16, "query_seqlens")])?;
    accept(cx, 16, &[&ATTRIBUTES[..], &REFUSED].concat())?;
    refuse_flags(cx, &REFUSED)?;
    for name in ["k_quant_type", "v_quant_type"] {
        ensure!(cx.attribute_or(name, "NONE")? == "NONE", Unsupported, "attribute {name:?} is not supported");
    }
    let (mut heads, past, last) = (new_heads(cx)?, pair(cx, 3, "the past keys and values")?, cx.input(5)?);
    let total = cx.input(6).and_then(|total| cx.dim(total)).and_then(|total| cx.as_length(total))?;
    let (tables, placed) = (pair(cx, 7, "the cosines and sines")?, cx.optional(9)?);
    let (rotates, neighbors) = (flag(cx, "do_rotary", false)?, flag(cx, "rotary_interleaved", false)?);
    ensure!(tables.is_some() || !rotates, Invalid, "do_rotary needs cosines and sines");
    // The window counts the query's own key.
    let window = cx.attribute_or("local_window_size", -1i64)?;
    ensure!(window == -1 || window > 0, Invalid, "attribute \"local_window_size\" is {window}");
    let behind = usize::try_from(window - 1).ok();
    let band = Band { behind, ahead: flag(cx, "causal", true)?.then_some(0) };
    let (addend, mut sinks, is_smooth) =
        (cx.optional(10)?, cx.optional(11)?, cx.attribute_or("smooth_softmax", 0i64)? == 1);
    let (scale, softcap, g) = (scale(cx)?, cx.attribute_or("softcap", 0.0)?, &mut cx.graph);

    let (batch, tokens) = (g.shape(heads.q)[0].clone(), g.shape(heads.q)[2].clone());
    // A layer that borrows another's cache brings no keys of its own.
    let fresh = g.shape(heads.k)[2].clone();
    let unequal = "the queries and the new keys differ in number";
    g.require_at_most(&fresh, &tokens, unequal)?;
    g.require_equal(&(&fresh * (&tokens - &fresh)), &Dim::ZERO, unequal)?;
    let last = g.reshape(last, &[batch]).and_then(|last| g.cast(last, DType::I64))?;
    let ends = g.with_number(Binary::Add, last, 1.0)?;
    // A prompt that is padded on the right has fewer tokens than it brings.
    let mut before = |count: &Dim| {
        let count = g.size(count)?;
        g.map(&[ends, count], |e, args| e.sub(args[0], args[1]).and_then(|seen| e.max(seen, 0.0)))
    };
    let (first_query, seen) = (before(&tokens)?, before(&fresh)?);
    let positions = positions_from(g, first_query, &tokens)?;
    if let Some(tables) = tables.filter(|_| rotates) {
        let (placed, pairs) = (placed.unwrap_or(positions), g.width(tables[0])?);
        heads.q = Rotation::at(g, tables, placed)?.apply(g, heads.q, &pairs, neighbors)?;
        let placed = if fresh == tokens { placed } else { g.slice(placed, 1, 0, &fresh)? };
        heads.k = Rotation::at(g, tables, placed)?.apply(g, heads.k, &pairs, neighbors)?;
    }
    match past {
        Some([k, v]) => {
            let op = Op::CacheUpdate { axis: 2, length: total.maximum(g.ty(k).axis(2)?), truncates: true };
            heads.k = g.apply(op.clone(), &[k, heads.k, seen])?;
            heads.v = g.apply(op, &[v, heads.v, seen])?;
        }
        None => {
            drop(g.require_equal(&total, &fresh, "without a past state, the total length is that of the new keys")?)
        }
    }

    let filled = Heads { k: g.slice(heads.k, 2, 0, &total)?, v: g.slice(heads.v, 2, 0, &total)?, ..heads };
    let mut mask = Mask::new(g, filled)?;
    addend.map(|addend| mask.add(g, addend)).transpose()?;
    mask.end_at(g, ends)?;
    mask.confine(g, band, first_query)?;
    if is_smooth && sinks.is_none() {
        sinks = Some(g.scalar(0.0f32)?);
    }
    let (y, _) =
        Weighing { scale, softcap, masking: mask.finish(g)?, sinks, precision: None }.attend(g, filled, false)?;
    Ok(vec![join_heads(g, y)?, heads.k, heads.v])
}
