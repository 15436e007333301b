//! Mixtures of experts: each token goes through the feed-forward layers that a router picks for it.

use frit_ir::{Binary, Graph, Op, Reduction, Result, Unary, Value};

use crate::compose::{Compose, clamp};

/// Each token's `count` experts, and their shares.
///
/// If `adds_up`, the softmax is over the chosen experts alone.
pub fn route(graph: &mut Graph, logits: Value, count: usize, adds_up: bool) -> Result<[Value; 2]> {
    let chosen = graph.apply(Op::TopK { axis: 1, k: count.into(), largest: true }, &[logits])?;
    let scores = if adds_up { logits } else { graph.softmax(logits, 1)? };
    let scores = graph.apply(Op::GatherElements(1), &[scores, chosen])?;
    Ok([chosen, if adds_up { graph.softmax(scores, 1)? } else { scores }])
}

/// The sum of each token's `answers [tokens, count, width]`, each times its share. The axis of the experts stays, as 1.
pub fn combine(graph: &mut Graph, answers: Value, shares: Value) -> Result<Value> {
    let terms = graph.unsqueeze(shares, 2).and_then(|shares| graph.binary(Binary::Mul, answers, shares))?;
    graph.reduce(Reduction::Sum, terms, &[1])
}

/// A gated unit: `gate * sigmoid(alpha * gate) * (value + beta)`.
#[derive(Clone, Copy, Debug)]
pub struct SwiGlu {
    /// The steepness of the gate.
    pub alpha: f64,
    /// What is added to the values.
    pub beta: f64,
    /// The most that a gate, or the magnitude of a value, may be.
    pub limit: f64,
    /// Whether gates and values alternate, or else fill a half each.
    pub is_interleaved: bool,
}

impl SwiGlu {
    /// Takes `[tokens, 2 * width]` to `[tokens, width]`.
    pub fn apply(self, g: &mut Graph, x: Value) -> Result<Value> {
        let Self { alpha, beta, limit, is_interleaved } = self;
        let half = g.quotient(&g.width(x)?, 2, "the first layer's width")?;
        let (split, side) = if is_interleaved { ([half, 2.into()], 2) } else { ([2.into(), half], 1) };
        let x = g.split_axis(x, 1, &split)?;
        let operands = [g.part(x, side, 0)?, g.part(x, side, 1)?];
        g.map(&operands, |e, args| {
            let (gate, value) = (e.min(args[0], limit)?, clamp(e, args[1], -limit, limit)?);
            let opening = e.mul(gate, alpha).and_then(|gate| e.unary(Unary::Sigmoid, gate))?;
            let (gate, value) = (e.mul(gate, opening)?, e.add(value, beta)?);
            e.mul(gate, value)
        })
    }
}
