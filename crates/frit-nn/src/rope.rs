//! RoPE: rotary position embeddings (Su et al., 2021).

use frit_ir::{Dim, Graph, Result, Value};

use crate::compose::Compose;

/// The cosines and the sines, each `[batch, tokens, pairs]`.
#[derive(Clone, Copy)]
pub struct Rotation(pub [Value; 2]);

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
}
