//! Rotary position embeddings.

use frit_ir::{Dim, Graph, Result, Value, ensure};

use super::{flag, join_heads, split_heads};
use crate::onnx::context::Context;
use crate::onnx::ops::compose::Compose;

/// The cosines and the sines, each `[batch, tokens, pairs]`.
#[derive(Clone, Copy)]
pub(in crate::onnx::ops) struct Rotation(pub [Value; 2]);

impl Rotation {
    /// The rows of tables `[positions, pairs]`.
    pub fn at(graph: &mut Graph, [cosines, sines]: [Value; 2], positions: Value) -> Result<Self> {
        Ok(Self([graph.gather(cosines, positions, 0)?, graph.gather(sines, positions, 0)?]))
    }

    /// Turns the first `pairs` pairs of each head. Partners are neighbors, or else half of the turned part apart.
    pub fn apply(self, graph: &mut Graph, x: Value, pairs: &Dim, neighbors: bool) -> Result<Value> {
        let [batch, heads, tokens, width] = graph.axes(x, "the input")?;
        let (split, side) = if neighbors { ([pairs.clone(), 2.into()], 4) } else { ([2.into(), pairs.clone()], 3) };
        graph.require_at_most(&(pairs * 2), &width, "more elements are rotated than a head has")?;
        let turned = graph.slice(x, 3, 0, pairs * 2).and_then(|turned| graph.split_axis(turned, 3, &split))?;
        let mut operands = vec![graph.part(turned, side, 0)?, graph.part(turned, side, 1)?];
        for table in self.0 {
            let [_, _, held] = graph.axes(table, "the cosines and sines of the tokens")?;
            graph.require_at_most(pairs, &held, "there are too few cosines and sines")?;
            operands.push(graph.slice(table, 2, 0, pairs).and_then(|table| graph.unsqueeze(table, 1))?);
        }
        let real = graph.map(&operands, |e, args| {
            let (a, b) = (e.mul(args[0], args[2])?, e.mul(args[1], args[3])?);
            e.sub(a, b)
        })?;
        let imaginary = graph.map(&operands, |e, args| {
            let (a, b) = (e.mul(args[1], args[2])?, e.mul(args[0], args[3])?);
            e.add(a, b)
        })?;
        graph.require_shape(real, &[batch, heads, tokens, pairs.clone()], "the rotated pairs")?;
        let mut parts = vec![real, imaginary];
        if neighbors {
            parts = vec![graph.stack(&parts, 4).and_then(|both| graph.merge_axes(both, 3..5))?];
        }
        if width != pairs * 2 {
            parts.push(graph.slice(x, 3, pairs * 2, width - pairs * 2)?);
        }
        graph.concat(&parts, 3)
    }

    /// Turns the node's first input, as its attributes say.
    pub fn apply_to_input(self, cx: &mut Context) -> Result<Value> {
        let (x, neighbors) = (cx.input(0)?, flag(cx, "interleaved", false)?);
        let (heads, turned) = (cx.attribute_or("num_heads", 0usize)?, cx.attribute_or("rotary_embedding_dim", 0usize)?);
        let g = &mut cx.graph;
        let is_joined = g.rank(x) == 3;
        ensure!(!is_joined || heads > 0 || turned == 0, Invalid, "attribute \"num_heads\" is missing");
        let split = match heads {
            _ if !is_joined => x,
            0 => g
                .quotient(&g.width(x)?, g.width(self.0[0])? * 2, "the hidden size")
                .and_then(|heads| split_heads(g, x, heads))?,
            _ => split_heads(g, x, heads)?,
        };
        let pairs = g.quotient(&if turned > 0 { turned.into() } else { g.width(split)? }, 2, "the rotated width")?;
        let y = self.apply(g, split, &pairs, neighbors)?;
        if is_joined { join_heads(g, y) } else { Ok(y) }
    }
}
