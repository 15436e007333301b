//! Attention: heads, grouped queries, masks and the KV cache. Heads have the axes `[batch, heads, tokens, width]`.

mod mask;
mod scores;

use frit_ir::{Attention, Binary, DType, Dim, Graph, Op, Result, Value, error};

use crate::compose::Compose;
pub use mask::{Band, Mask, Masking, lowest_finite};
pub use scores::{Heads, Weighing, scaled_queries};

/// `softmax(q kᵀ / sqrt(width) + bias) v` on stacks of matrices, whose leading axes broadcast.
pub fn attend(graph: &mut Graph, [q, k, v]: [Value; 3], bias: Option<Value>) -> Result<Value> {
    let width = graph.width(q)?.as_usize().ok_or_else(|| error!(Invalid, "the width of a head must be a number"))?;
    let operands = graph.align(&Vec::from_iter([q, k, v].into_iter().chain(bias)), 2)?;
    let plain = Attention::new((width as f32).sqrt().recip());
    graph.apply(Op::Attention(Attention { has_bias: bias.is_some(), ..plain }), &operands)
}

/// From `[batch, tokens, heads * width]` to heads.
pub fn split_heads(graph: &mut Graph, x: Value, heads: impl Into<Dim>) -> Result<Value> {
    let (heads, [_, _, hidden]) = (heads.into(), graph.axes(x, "a tensor of joined heads")?);
    let width = graph.quotient(&hidden, &heads, "the hidden size")?;
    graph.split_axis(x, 2, &[heads, width]).and_then(|x| graph.move_axis(x, 2, 1))
}

/// The inverse of [`split_heads`].
pub fn join_heads(graph: &mut Graph, x: Value) -> Result<Value> {
    graph.move_axis(x, 1, 2).and_then(|x| graph.merge_axes(x, 2..4))
}

/// `cache` with `update` written along `axis` from `starts` on. There may be one start for all sequences.
pub fn write_cache(graph: &mut Graph, cache: Value, update: Value, starts: Value, axis: usize) -> Result<Value> {
    let starts = graph.along(starts, 0, 1).and_then(|starts| graph.cast(starts, DType::I64))?;
    let length = graph.ty(cache).axis(axis)?.clone();
    graph.apply(Op::CacheUpdate { axis, length, truncates: false }, &[cache, update, starts])
}

/// `starts + 0`, `starts + 1` and so on, as `i64[batch, tokens]`. There may be one start for all.
pub fn positions_from(graph: &mut Graph, starts: Value, tokens: &Dim) -> Result<Value> {
    let (starts, steps) =
        (graph.along(starts, 0, 2).and_then(|starts| graph.cast(starts, DType::I64))?, graph.iota(tokens, 1, 2)?);
    graph.binary(Binary::Add, starts, steps)
}
