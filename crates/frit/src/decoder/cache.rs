//! Attention over a paged KV cache.

use frit_ir::{Attention, Op};
pub use frit_ir::{PAGE, Pairing};

use crate::{Graph, Result, Value};

/// What happens to each query or key on its way into attention: a normalization, and then RoPE. By default, nothing.
#[derive(Clone, Debug, Default)]
pub struct HeadTransform {
    settings: frit_ir::HeadTransform,
    gain: Option<Value>,
    angles: Option<[Value; 2]>,
}

impl HeadTransform {
    /// With each head RMS-normalized, and multiplied by `gain [width]`.
    #[must_use]
    pub fn with_norm(mut self, gain: Value, epsilon: f32) -> Self {
        (self.settings.norm, self.gain) = (Some(epsilon.into()), Some(gain));
        self
    }

    /// With the first elements of each head turned in pairs. `cosines` and `sines` are `[tokens, pairs]`.
    #[must_use]
    pub fn with_rotation(mut self, pairing: Pairing, [cosines, sines]: [Value; 2]) -> Self {
        (self.settings.rotation, self.angles) = (Some(pairing), Some([cosines, sines]));
        self
    }
}

/// Attention for tokens of several sequences, which are packed along one axis with no padding.
///
/// A cache is `[pages, heads, 2, PAGE * width]` of `f32`, `f16` or `bf16`, and starts as zeros. A token's *slot* there is
/// its page times [`PAGE`], plus its row. Heads are `f32 [tokens, heads, width]`, and indices are vectors of `i32`.
impl Graph {
    /// `cache` with each token's key and value in its slot. It is written in place if a session
    /// [feeds it back](crate::Session::feed_back).
    pub fn write_pages(
        &mut self,
        cache: Value,
        [keys, values]: [Value; 2],
        slots: Value,
        transform: &HeadTransform,
    ) -> Result<Value> {
        self.with_transform(Op::WritePages(transform.settings), &[cache, keys, values, slots], transform)
    }

    /// `softmax(scale q kᵀ) v`, where several heads of `queries` may share each head of `cache`.
    ///
    /// `table` lists pages, and so numbers their keys. Each token sees the keys from its element of `starts` to before its
    /// element of `ends`. One that sees none gets zeros.
    pub fn paged_attention(
        &mut self,
        cache: Value,
        queries: Value,
        [table, starts, ends]: [Value; 3],
        scale: f32,
        transform: &HeadTransform,
    ) -> Result<Value> {
        let op = Op::PagedAttention { scale: scale.into(), transform: transform.settings };
        self.with_transform(op, &[cache, queries, table, starts, ends], transform)
    }

    /// [`Graph::attention`] with no cache, in which each token sees the tokens from its element of `starts` to before its
    /// element of `ends`. It is what an encoder needs.
    pub fn packed_attention(&mut self, [q, k, v]: [Value; 3], [starts, ends]: [Value; 2], scale: f32) -> Result<Value> {
        self.build([q, k, v, starts, ends], |g, [q, k, v, starts, ends]| {
            let mut operands = Vec::new();
            for heads in [q, k, v] {
                operands.push(g.transpose(heads, &[1, 0, 2])?);
            }
            for bounds in [starts, ends] {
                operands.push(g.unsqueeze(bounds, 1)?);
            }
            let operands = g.align(&operands, 2)?;
            let mixed = g.apply(
                Op::Attention(Attention { has_starts: true, has_ends: true, ..Attention::new(scale) }),
                &operands,
            )?;
            g.transpose(mixed, &[1, 0, 2])
        })
    }

    fn with_transform(&mut self, op: Op, own: &[Value], transform: &HeadTransform) -> Result<Value> {
        let inputs = own.iter().chain(&transform.gain).chain(transform.angles.iter().flatten());
        let inputs = self.own_all(&inputs.copied().collect::<Vec<_>>())?;
        self.build([], |g, []| g.apply(op, &inputs))
    }
}
