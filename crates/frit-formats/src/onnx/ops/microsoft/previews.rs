//! Operators that ONNX Runtime had before the standard took them up.

use frit_ir::{Result, Value, ensure};

use super::{accept, many, one, refuse_flags};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::image::conv::causal_conv_with_state;
use crate::onnx::ops::image::sample::grid_sample;
use crate::onnx::ops::recurrent::linear_attention::{HeadCounts, attend_linearly};
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    many("CausalConvWithState", causal_conv).note("one spatial axis, channels first, without state_window"),
    one("GridSample", |cx| accept(cx, 2, &["align_corners", "mode", "padding_mode"]).and_then(|()| grid_sample(cx))),
    many("LinearAttention", linear_attention).note("without state_window"),
];

fn causal_conv(cx: &mut Context) -> Result<Vec<Value>> {
    accept(cx, 4, &["activation", "channels_last", "dilation", "ndim", "state_window"])?;
    refuse_flags(cx, &["channels_last", "state_window"])?;
    ensure!(cx.attribute_or("ndim", 1i64)? == 1, Unsupported, "attribute \"ndim\" is not supported, unless it is 1");
    causal_conv_with_state(cx)
}

/// Here `kv_num_heads` counts the values' heads, and the keys have as many as their width makes.
fn linear_attention(cx: &mut Context) -> Result<Vec<Value>> {
    accept(cx, 6, &["chunk_size", "kv_num_heads", "q_num_heads", "scale", "state_window", "update_rule"])?;
    refuse_flags(cx, &["state_window"])?;
    let (queries, values) = (cx.required("q_num_heads")?, cx.required("kv_num_heads")?);
    let (query, key, g) = (cx.input(0)?, cx.input(1)?, &mut cx.graph);
    let width = g.quotient(&g.width(query)?, queries, "the queries' width")?;
    let keys = g.quotient(&g.width(key)?, width, "the keys' width")?;
    let keys = cx.require_length(&keys, "the number of key heads")?;
    attend_linearly(cx, HeadCounts { queries, keys, values })
}
