//! The settings and the operands of an [`Op::Attention`](crate::Op::Attention).

use std::fmt;

use crate::{Result, Scalar, error};

/// Scaled dot-product attention: `softmax(scale q kᵀ + bias) v`, where each query may see only a range of the keys.
///
/// The key ranges are data, as in FlashAttention's variable-length interface. They stand for a mask that is never stored,
/// and kernels skip what lies outside them:
///
/// | Mask | For the query at `position` |
/// |---|---|
/// | Causal | `end = position + 1` |
/// | Sliding window | `start = position + 1 - window` |
/// | A KV cache that is partly filled | `end = min(end, length)` |
/// | Packed sequences | The bounds of its own sequence |
///
/// Keys are numbered as the queries see them, so a block table can later say where each one is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// An `f32`.
    pub scale: Scalar,
    /// Whether the queries are scaled, or else their products with the keys. It decides only where `f32` overflows.
    pub scales_first: bool,
    /// A negative `f32`. A bias that is this or less is a mask: it replaces its key's score rather than adding to it, and
    /// the key's value is not read if its weight is then zero. So a NaN under a mask has no effect.
    pub mask_level: Scalar,
    /// The bias of the keys outside a query's range: an `f32` that is at most the mask level. It is finite for a model that
    /// masks with a number such as -1e9, where those keys count if the query's own score no better.
    pub outside: Scalar,
    /// The queries whose weights are zeros instead of NaN.
    pub zero_rows: ZeroRows,
    /// Whether there is a [bias](AttentionOperands::bias).
    pub has_bias: bool,
    /// Whether there are [starts](AttentionOperands::starts).
    pub has_starts: bool,
    /// Whether there are [ends](AttentionOperands::ends).
    pub has_ends: bool,
}

/// Which queries have weights of zero, though their softmax is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ZeroRows {
    /// None of them.
    None,
    /// Those whose every key is outside the range or has a bias of negative infinity, as in ONNX's `Attention`.
    Masked,
    /// All, as when a model follows its softmax with `Where(IsNaN(p), 0, p)`.
    Nan,
}

/// The inputs of an [`Attention`], in their order. The leading axes broadcast, and so do `m` and `n` of the last three.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOperands<T> {
    /// The queries, `[.., m, d]`.
    pub q: T,
    /// The keys, `[.., n, d]`. They may have 16 bits where the queries are `f32`.
    pub k: T,
    /// The values, `[.., n, e]`. They may have 16 bits too.
    pub v: T,
    /// What is added to the scores, `[.., m, n]`.
    pub bias: Option<T>,
    /// The first key that each query sees, `i32 [.., m, 1]`. It is clamped to `0..=n`.
    pub starts: Option<T>,
    /// The key after the last that each query sees, `i32 [.., m, 1]`. It is clamped too.
    pub ends: Option<T>,
}

impl Attention {
    /// With no bias and no mask.
    pub fn new(scale: f32) -> Self {
        Self {
            scale: scale.into(),
            // Where nothing says which is meant, this is the order that overflows last.
            scales_first: scale.abs() <= 1.0,
            mask_level: f32::NEG_INFINITY.into(),
            outside: f32::NEG_INFINITY.into(),
            zero_rows: ZeroRows::None,
            has_bias: false,
            has_starts: false,
            has_ends: false,
        }
    }

    /// Names a node's inputs, or whatever else there is one of for each.
    pub fn operands<T>(&self, inputs: impl IntoIterator<Item = T>) -> Result<AttentionOperands<T>> {
        let wrong = || error!(Invalid, "attention has the wrong number of inputs");
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next().ok_or_else(wrong);
        let operands = AttentionOperands {
            q: next()?,
            k: next()?,
            v: next()?,
            bias: self.has_bias.then(&mut next).transpose()?,
            starts: self.has_starts.then(&mut next).transpose()?,
            ends: self.has_ends.then(&mut next).transpose()?,
        };
        if inputs.next().is_none() { Ok(operands) } else { Err(wrong()) }
    }

    /// If keys outside the ranges can count at all: the score that a query's best must exceed for them to weigh nothing.
    /// It holds for scores in base two as well.
    pub fn outside_counts_below(&self) -> Option<f32> {
        let outside = self.outside.to_f64() as f32;
        outside.is_finite().then(|| outside / 2.0 + 150.0)
    }

    /// The factors before and after the product of queries and keys. One of them is 1.
    pub fn factors(&self) -> [f32; 2] {
        let scale = self.scale.to_f64() as f32;
        if self.scales_first { [scale, 1.0] } else { [1.0, scale] }
    }
}

impl fmt::Display for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scale={}", self.scale)?;
        if self.mask_level.to_f64().is_finite() {
            write!(f, " mask_level={}", self.mask_level)?;
        }
        if self.outside.to_f64().is_finite() {
            write!(f, " outside={}", self.outside)?;
        }
        let flags = [
            (self.has_starts, " key_starts"),
            (self.has_ends, " key_ends"),
            (self.zero_rows == ZeroRows::Masked, " zero_masked_rows"),
            (self.zero_rows == ZeroRows::Nan, " zero_nan_rows"),
        ];
        flags.into_iter().filter(|&(is_set, _)| is_set).try_for_each(|(_, flag)| f.write_str(flag))
    }
}
