//! Masks of every kind, gathered into one addend for the scores.

use frit_ir::{Binary, DType, Dim, Graph, Result, Scalar, Value, ensure};

use super::scores::Heads;
use crate::onnx::ops::compose::Compose;

/// How far from its own position a query sees, where `None` is without end.
#[derive(Clone, Copy)]
pub(in crate::onnx::ops) struct Band {
    pub behind: Option<usize>,
    pub ahead: Option<usize>,
}

impl Band {
    pub const CAUSAL: Self = Self { behind: None, ahead: Some(0) };
}

/// Its parts broadcast to `[batch, heads, queries, keys]`.
pub(in crate::onnx::ops) struct Bias {
    pub queries: Dim,
    pub keys: Dim,
    dtype: DType,
    addend: Option<Value>,
    allowed: Option<Value>,
}

impl Bias {
    /// None at all.
    pub fn new(graph: &Graph, heads: Heads) -> Result<Self> {
        let ([_, _, queries, _], [_, _, keys, _]) =
            (graph.axes(heads.q, "the queries")?, graph.axes(heads.k, "the keys")?);
        Ok(Self { queries, keys, dtype: graph.dtype(heads.q), addend: None, allowed: None })
    }

    pub fn add(&mut self, graph: &mut Graph, addend: Value) -> Result<()> {
        self.addend = Some(graph.plus(addend, self.addend)?);
        Ok(())
    }

    /// Adds `penalty` where `allowed` is false. It stays finite, so that a query which may see nothing sees everything.
    pub fn discourage(&mut self, graph: &mut Graph, allowed: Value, penalty: f64) -> Result<()> {
        let lowest = Scalar::from_bits(self.dtype, Scalar::lowest(self.dtype).bits() - 1).to_f64();
        let penalty = Scalar::from_f64(self.dtype, penalty.max(lowest));
        let addend = graph.map(&[allowed], |e, args| {
            let penalty = e.constant(penalty);
            e.select(args[0], 0.0, penalty)
        })?;
        self.add(graph, addend)
    }

    /// Hides the keys where `allowed` is false.
    pub fn allow(&mut self, graph: &mut Graph, allowed: Value) -> Result<()> {
        self.allowed = Some(self.allowed.map_or(Ok(allowed), |before| graph.binary(Binary::And, before, allowed))?);
        Ok(())
    }

    /// Whether each key comes before its sequence's end.
    pub fn keys_before(&self, graph: &mut Graph, ends: Value) -> Result<Value> {
        let (keys, ends) = (graph.ramp(&self.keys, 3, 4, graph.dtype(ends))?, graph.along(ends, 0, 4)?);
        graph.binary(Binary::Lt, keys, ends)
    }

    /// Hides the keys outside `band`. `first` is the `i64` position of the first query, for each sequence or for all.
    pub fn confine(&mut self, graph: &mut Graph, band: Band, first: Value) -> Result<()> {
        let operands = [graph.iota(&self.keys, 3, 4)?, graph.iota(&self.queries, 2, 4)?, graph.along(first, 0, 4)?];
        for (reach, sign) in [(band.ahead, 1.0), (band.behind, -1.0)] {
            let Some(reach) = reach else { continue };
            let allowed = graph.map(&operands, |e, args| {
                let bound = e.add(args[1], args[2]).and_then(|own| e.add(own, sign * reach.min(1 << 48) as f64))?;
                if sign > 0.0 { e.le(args[0], bound) } else { e.le(bound, args[0]) }
            })?;
            self.allow(graph, allowed)?;
        }
        Ok(())
    }

    /// The addend, of rank 4.
    pub fn finish(self, graph: &mut Graph) -> Result<Option<Value>> {
        let bias = match (self.allowed, self.addend) {
            (None, None) => return Ok(None),
            (None, Some(addend)) => addend,
            (Some(allowed), addend) => {
                let addend = addend.map_or_else(|| graph.zeros(self.dtype, &[]), Ok)?;
                graph.map(&[allowed, addend], |e, args| e.select(args[0], args[1], f64::NEG_INFINITY))?
            }
        };
        ensure!(graph.rank(bias) <= 4, Invalid, "the mask has more than 4 axes");
        graph.raise_rank(bias, 4).map(Some)
    }
}
