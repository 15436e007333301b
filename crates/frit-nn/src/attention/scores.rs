//! From queries, keys and values to the result: one primitive where that fits, and otherwise spelled out.

use frit_ir::{Attention, Binary, DType, Dim, Graph, Op, Reduction, Result, Unary, Value, ZeroRows};

use super::mask::Masking;
use crate::compose::Compose;

/// Neighboring query heads may share one head of keys and values.
#[derive(Clone, Copy)]
pub struct Heads {
    /// The queries.
    pub q: Value,
    /// The keys.
    pub k: Value,
    /// The values.
    pub v: Value,
}

/// The queries times `scale`, which by default is one over the root of their width.
pub fn scaled_queries(graph: &mut Graph, q: Value, scale: Option<f32>) -> Result<Value> {
    if let Some(scale) = known_scale(graph, q, scale)? {
        return graph.with_number(Binary::Mul, q, scale.into());
    }
    let root = graph.number(&graph.width(q)?, graph.dtype(q)).and_then(|width| graph.unary(Unary::Sqrt, width))?;
    graph.binary(Binary::Div, q, root)
}

fn known_scale(graph: &Graph, q: Value, scale: Option<f32>) -> Result<Option<f32>> {
    Ok(scale.or(graph.width(q)?.as_usize().map(|width| (width as f32).sqrt().recip())))
}

impl Heads {
    /// Puts past keys and values in front of the new ones, and gives their number.
    pub fn recall(&mut self, graph: &mut Graph, past: Option<[Value; 2]>) -> Result<Dim> {
        let Some([k, v]) = past else { return Ok(Dim::ZERO) };
        (self.k, self.v) = (graph.concat(&[k, self.k], 2)?, graph.concat(&[v, self.v], 2)?);
        Ok(graph.shape(k)[2].clone())
    }

    /// Runs `operation` with an axis for the query heads that share keys, along which the keys broadcast.
    ///
    /// Its operands are those `by_query`, with a head for each query head or one for all, and then those `by_key`.
    fn grouped(
        self,
        graph: &mut Graph,
        by_query: &[Value],
        by_key: &[Value],
        operation: impl FnOnce(&mut Graph, &[Value]) -> Result<Value>,
    ) -> Result<Value> {
        let ([_, heads, _, _], [_, shared, _, _]) =
            (graph.axes(self.q, "the queries")?, graph.axes(self.k, "the keys")?);
        let mut operands = [by_query, by_key].concat();
        if heads == shared {
            return graph.align(&operands, 2).and_then(|operands| operation(graph, &operands));
        }
        let group = graph.quotient(&heads, &shared, "the number of query heads")?;
        for (position, operand) in operands.iter_mut().enumerate() {
            *operand = match position < by_query.len() && *graph.ty(*operand).axis(1)? != 1 {
                true => graph.split_axis(*operand, 1, &[shared.clone(), group.clone()])?,
                false => graph.unsqueeze(*operand, 2)?,
            };
        }
        let y = graph.align(&operands, 2).and_then(|operands| operation(graph, &operands))?;
        graph.merge_axes(y, 1..3)
    }

    /// The scaled products of queries and keys, in at least `f32`.
    pub fn scores(self, graph: &mut Graph, scale: Option<f32>) -> Result<Value> {
        let q = graph.widen(self.q).and_then(|q| scaled_queries(graph, q, scale))?;
        let k = graph.flip_matrices(self.k).and_then(|k| graph.widen(k))?;
        self.grouped(graph, &[q], &[k], |graph, operands| graph.apply(Op::MatMul, operands))
    }

    /// The weighted sums of the values, in at least `f32`.
    pub fn mix(self, graph: &mut Graph, weights: Value) -> Result<Value> {
        let v = graph.widen(self.v)?;
        let weights = graph.cast(weights, graph.dtype(v))?;
        self.grouped(graph, &[weights], &[v], |graph, operands| graph.apply(Op::MatMul, operands))
    }
}

/// How scores become weights. A query that may see no key gives zeros.
#[derive(Clone, Copy, Default)]
pub struct Weighing {
    /// By default, one over the root of the width.
    pub scale: Option<f32>,
    /// If positive, scores are squashed to less than this.
    pub softcap: f64,
    /// The keys that each query sees.
    pub masking: Masking,
    /// The type of the softmax.
    pub precision: Option<DType>,
    /// For each head, or for all, the score of one more key whose value is zero.
    pub sinks: Option<Value>,
}

impl Weighing {
    /// The result and, if `shows_stages`, the scores: plain, capped, biased and as weights.
    pub fn attend(self, graph: &mut Graph, heads: Heads, shows_stages: bool) -> Result<(Value, Option<[Value; 4]>)> {
        let dtype = graph.dtype(heads.q);
        let is_plain =
            self.softcap <= 0.0 && self.sinks.is_none() && (self.precision != Some(DType::F64) || dtype == DType::F64);
        if is_plain && !shows_stages {
            return Ok((self.fused(graph, heads)?, None));
        }
        let mut stages = self.stages(graph, heads)?;
        let y = self.mix_unmasked(graph, heads, stages).and_then(|y| graph.cast(y, dtype))?;
        for stage in &mut stages {
            *stage = graph.cast(*stage, dtype)?;
        }
        Ok((y, shows_stages.then_some(stages)))
    }

    fn fused(self, graph: &mut Graph, heads: Heads) -> Result<Value> {
        let (q, scale) = match known_scale(graph, heads.q, self.scale)? {
            Some(scale) => (heads.q, scale),
            None => (scaled_queries(graph, heads.q, None)?, 1.0),
        };
        let Masking { bias, starts, ends } = self.masking;
        let [has_bias, has_starts, has_ends] = [bias, starts, ends].map(|input| input.is_some());
        let zero_rows = if has_bias || has_starts || has_ends { ZeroRows::Masked } else { ZeroRows::None };
        let op = Op::Attention(Attention { zero_rows, has_bias, has_starts, has_ends, ..Attention::new(scale) });
        let (by_query, v) =
            (Vec::from_iter([Some(q), bias, starts, ends].into_iter().flatten()), graph.cast(heads.v, graph.dtype(q))?);
        heads.grouped(graph, &by_query, &[heads.k, v], |graph, operands| {
            let (by_query, by_key) = operands.split_at(by_query.len());
            graph.apply(op, &[&by_query[..1], by_key, &by_query[1..]].concat())
        })
    }

    /// The weighted sums of the values. A matmul by the weights would let a NaN under a mask through, so this is the
    /// primitive again, with the finished scores as its bias and nothing to add to them.
    fn mix_unmasked(self, graph: &mut Graph, heads: Heads, [_, _, biased, weights]: [Value; 4]) -> Result<Value> {
        let dtype = graph.dtype(biased);
        let mut zeros = |like: Value| graph.zeros(dtype, &graph.ty(like).with_axis(3, 1).shape);
        let blank = Heads { q: zeros(heads.q)?, k: zeros(heads.k)?, ..heads };
        let masking = Masking { bias: Some(biased), ..self.masking };
        let y = Self { scale: Some(1.0), masking, ..Self::default() }.fused(graph, blank)?;
        if self.sinks.is_none() {
            return Ok(y);
        }
        let share = graph.reduce(Reduction::Sum, weights, &[3]).and_then(|share| graph.cast(share, dtype))?;
        graph.binary(Binary::Mul, y, share)
    }

    fn stages(self, graph: &mut Graph, heads: Heads) -> Result<[Value; 4]> {
        let plain = heads.scores(graph, self.scale)?;
        let mut capped = plain;
        if self.softcap > 0.0 {
            capped = graph.map(&[plain], |e, args| {
                let squashed = e.div(args[0], self.softcap).and_then(|score| e.unary(Unary::Tanh, score))?;
                e.mul(squashed, self.softcap)
            })?;
        }
        let mut biased = capped;
        if let Some(bias) = self.masking.bias {
            let bias = graph.cast(bias, graph.dtype(plain))?;
            biased = graph.map(&[capped, bias], |e, args| {
                let (is_masked, sum) = (e.eq(args[1], f64::NEG_INFINITY)?, e.add(args[0], args[1])?);
                e.select(is_masked, args[1], sum)
            })?;
        }
        let biased = self.masking.fill_outside(graph, biased, f64::NEG_INFINITY)?;
        let mut all = if self.precision == Some(DType::F64) { graph.cast(biased, DType::F64)? } else { biased };
        if let Some(sinks) = self.sinks {
            let column = graph.ty(all).with_axis(3, 1);
            let sinks = graph.along(sinks, 1, 4).and_then(|sinks| graph.cast(sinks, column.dtype))?;
            all = graph.broadcast(sinks, &column.shape).and_then(|sinks| graph.concat(&[all, sinks], 3))?;
        }
        let (weights, best) = (graph.softmax(all, 3)?, graph.reduce(Reduction::Max, all, &[3])?);
        let weights = graph.map(&[weights, best], |e, args| {
            e.eq(args[1], f64::NEG_INFINITY).and_then(|is_masked| e.select(is_masked, 0.0, args[0]))
        })?;
        Ok([plain, capped, biased, graph.slice(weights, 3, 0, graph.width(biased)?)?])
    }
}
