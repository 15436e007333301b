//! Masks of every kind, gathered into a bias and a range of keys for each query.
//!
//! Causal masks, sliding windows and lengths become ranges, so no matrix of queries by keys is made for them.

use frit_ir::{Binary, DType, Dim, Graph, Reduction, Result, Scalar, Value, ensure};

use super::scores::Heads;
use crate::compose::{Compose, clamp};

/// A penalty above this is too small to be meant as a mask.
const WEAKEST_MASK: f64 = -100.0;

/// How far from its own position a query sees, where `None` is without end.
#[derive(Clone, Copy)]
pub struct Band {
    /// The keys before its own.
    pub behind: Option<usize>,
    /// The keys after its own.
    pub ahead: Option<usize>,
}

impl Band {
    /// Its own key and all before it.
    pub const CAUSAL: Self = Self { behind: None, ahead: Some(0) };
}

/// What [`frit_ir::AttentionOperands`] has beside its heads. Each part broadcasts to `[batch, heads, queries, keys]`.
#[derive(Clone, Copy, Default)]
pub struct Masking {
    /// What is added to the scores.
    pub bias: Option<Value>,
    /// The first key that each query sees.
    pub starts: Option<Value>,
    /// The key after the last that it sees.
    pub ends: Option<Value>,
}

impl Masking {
    /// `scores` with `fill` for the keys outside their queries' ranges.
    pub fn fill_outside(self, graph: &mut Graph, mut scores: Value, fill: f64) -> Result<Value> {
        for (bounds, is_end) in [(self.starts, false), (self.ends, true)] {
            let Some(bounds) = bounds else { continue };
            let keys = graph.ramp(&graph.width(scores)?, 3, 4, DType::I32)?;
            scores = graph.map(&[keys, bounds, scores], |e, args| {
                let is_before = e.lt(args[0], args[1])?;
                if is_end { e.select(is_before, args[2], fill) } else { e.select(is_before, fill, args[2]) }
            })?;
        }
        Ok(scores)
    }
}

/// A [`Masking`] in the making.
#[derive(Clone)]
pub struct Mask {
    /// The number of queries.
    pub queries: Dim,
    /// The number of keys.
    pub keys: Dim,
    dtype: DType,
    allowed: Option<Value>,
    parts: Masking,
}

/// The lowest finite number of a float type.
pub fn lowest_finite(dtype: DType) -> f64 {
    Scalar::from_bits(dtype, Scalar::lowest(dtype).bits() - 1).to_f64()
}

/// Joins integer `bounds` of rank 4 with those that are there already.
fn tighten(graph: &mut Graph, old: &mut Option<Value>, bounds: Value, tighter: Binary) -> Result<()> {
    let bounds = graph.map(&[bounds], |e, args| {
        let clamped = clamp(e, args[0], 0.0, f64::from(i32::MAX))?;
        Ok(e.cast(clamped, DType::I32))
    })?;
    *old = Some(old.map_or(Ok(bounds), |old| graph.binary(tighter, old, bounds))?);
    Ok(())
}

impl Mask {
    /// None at all.
    pub fn new(graph: &Graph, heads: Heads) -> Result<Self> {
        let ([_, _, queries, _], [_, _, keys, _]) =
            (graph.axes(heads.q, "the queries")?, graph.axes(heads.k, "the keys")?);
        Ok(Self { queries, keys, dtype: graph.dtype(heads.q), allowed: None, parts: Masking::default() })
    }

    /// Adds `addend` to the scores.
    pub fn add(&mut self, graph: &mut Graph, addend: Value) -> Result<()> {
        self.parts.bias = Some(graph.plus(addend, self.parts.bias)?);
        Ok(())
    }

    /// Adds `penalty` where `allowed` is false.
    pub fn penalize(&mut self, graph: &mut Graph, allowed: Value, penalty: f64) -> Result<()> {
        let penalty = Scalar::from_f64(self.dtype, penalty.max(lowest_finite(self.dtype)));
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

    /// Hides the keys where `allowed`, of rank 4, is false. But a query that would be left with none sees them all, each
    /// with `penalty` added, as in ONNX Runtime's own operators. The ends of the ranges must be set before.
    pub fn allow_if_any(&mut self, graph: &mut Graph, allowed: Value, penalty: f64) -> Result<()> {
        self.penalize(graph, allowed, penalty)?;
        if penalty > WEAKEST_MASK {
            return Ok(());
        }
        let keys = graph.ramp(&self.keys, 3, 4, DType::I32)?;
        let places = graph.map(&[allowed, keys], |e, args| e.select(args[0], args[1], f64::from(i32::MAX)))?;
        let first = graph.reduce(Reduction::Min, places, &[3])?;
        let is_spared = match self.parts.ends {
            None => graph.with_number(Binary::Eq, first, f64::from(i32::MAX))?,
            // The keys before the first allowed one are for the queries that end there. The others start after them.
            Some(ends) => {
                let starts = graph.map(&[first, ends], |e, args| {
                    e.lt(args[0], args[1]).and_then(|has_any| e.select(has_any, args[0], 0.0))
                })?;
                tighten(graph, &mut self.parts.starts, starts, Binary::Max)?;
                graph.binary(Binary::Lt, keys, first)?
            }
        };
        graph.binary(Binary::Or, allowed, is_spared).and_then(|allowed| self.allow(graph, allowed))
    }

    /// Hides each sequence's keys from its length on.
    pub fn end_at(&mut self, graph: &mut Graph, lengths: Value) -> Result<()> {
        let lengths = graph.along(lengths, 0, 4)?;
        tighten(graph, &mut self.parts.ends, lengths, Binary::Min)
    }

    /// Hides the keys outside `band`. `first` is the `i64` position of the first query, for each sequence or for all.
    pub fn confine(&mut self, graph: &mut Graph, band: Band, first: Value) -> Result<()> {
        let operands = [graph.iota(&self.queries, 2, 4)?, graph.along(first, 0, 4)?];
        let (positions, distance) =
            (graph.binary(Binary::Add, operands[0], operands[1])?, |reach: usize| reach.min(1 << 48) as f64);
        if let Some(ahead) = band.ahead {
            let ends = graph.with_number(Binary::Add, positions, distance(ahead) + 1.0)?;
            tighten(graph, &mut self.parts.ends, ends, Binary::Min)?;
        }
        if let Some(behind) = band.behind {
            let starts = graph.with_number(Binary::Sub, positions, distance(behind))?;
            tighten(graph, &mut self.parts.starts, starts, Binary::Max)?;
        }
        Ok(())
    }

    /// All of it, as the primitive takes it.
    pub fn finish(self, graph: &mut Graph) -> Result<Masking> {
        let bias = match (self.allowed, self.parts.bias) {
            (None, None) => return Ok(self.parts),
            (None, Some(addend)) => addend,
            (Some(allowed), addend) => {
                let addend = addend.map_or_else(|| graph.zeros(self.dtype, &[]), Ok)?;
                graph.map(&[allowed, addend], |e, args| e.select(args[0], args[1], f64::NEG_INFINITY))?
            }
        };
        ensure!(graph.rank(bias) <= 4, Invalid, "the mask has more than 4 axes");
        Ok(Masking { bias: Some(graph.raise_rank(bias, 4)?), ..self.parts })
    }
}
