//! Recognizes attention as a matmul, a softmax and a matmul, with scales and masks anywhere between them.

use std::ops::RangeInclusive;

use frit_ir::{Attention, Binary, DType, Dim, Expr, Graph, Node, Op, Result, Unary, Value, ZeroRows};

use super::elementwise::{Single, Term};
use super::rewriter::{Pass, Rewriter, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::regroup::reshape_operand;

/// A score that is added to this or less is lost in the rounding.
const ABSORBING_FILL: f64 = -1e30;

/// The factors that may be joined into one scale, which then neither overflows nor underflows.
const SCALES: RangeInclusive<f64> = 1e-4..=1e4;

/// The most nodes between two parts of the pattern.
const MAX_LINKS: usize = 8;

/// Something that is done to the scores before the softmax.
#[derive(Clone, Copy)]
enum Link {
    Scale(f64),
    Bias(Value),
    Fill { condition: Value, when: bool, with: f64 },
    Reshape,
}

struct Match<'a> {
    /// From the first matmul on, each with the node that does it.
    links: Vec<(Link, &'a Node)>,
    scores: &'a Node,
    softmax: &'a Node,
    zero_rows: ZeroRows,
}

impl Match<'_> {
    /// Fills become a bias, and this tells them from the rest of it. Nothing if a number that is added may look like one.
    fn mask_level(&self) -> Option<f32> {
        let (mut highest, mut adds) = (None::<f64>, false);
        for &(link, _) in &self.links {
            match link {
                Link::Scale(factor) => highest = highest.map(|fill| fill * factor),
                Link::Fill { with, .. } => highest = Some(highest.map_or(with, |fill| fill.max(with))),
                Link::Bias(_) => adds = true,
                Link::Reshape => {}
            }
        }
        match highest {
            None => Some(f32::NEG_INFINITY),
            Some(f64::NEG_INFINITY) if adds => Some(f32::NEG_INFINITY),
            Some(fill) if adds && fill > ABSORBING_FILL => None,
            // Halving leaves room for rounding, and for what is added afterwards.
            Some(fill) => Some((fill as f32).max(f32::MIN) / 2.0).filter(|level| level.is_normal()),
        }
    }
}

pub fn fuse_attention(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    rebuild(graph, &[], options, |pass, node| match node.op {
        Op::MatMul if pass.old.dtype(node.output()) == DType::F32 => {
            let pays = |found: &Match<'_>| {
                let between = found.links.iter().map(|&(_, node)| node).filter(|node| !node.op.is_view());
                let nodes: Vec<_> = [found.scores].into_iter().chain(between).chain([found.softmax, node]).collect();
                let saving = Work::storing(graph.ty(found.scores.output())) * 2.0;
                let opportunity =
                    Opportunity::new(FusionKind::DenseDense, "attend without storing the scores", nodes, saving);
                planner.decide(opportunity.unless(found.mask_level().is_none(), Obstacle::NoKernel))
            };
            find(pass, node).filter(pays).map(|found| replace(pass, node, &found)).transpose()
        }
        _ => Ok(None),
    })
}

/// The input of a reshape that leaves the last two axes alone.
fn same_matrices(graph: &Graph, value: Value) -> Option<Value> {
    let node = graph.producer(value);
    let matrix = |value| graph.shape(value).last_chunk::<2>();
    let source = *node.inputs.first().filter(|_| matches!(node.op, Op::Reshape(_)))?;
    (matrix(source)? == matrix(value)?).then_some(source)
}

fn find<'a>(pass: &Pass<'a>, last: &Node) -> Option<Match<'a>> {
    let (graph, uses) = (pass.old, pass.uses);
    let private = |value| uses.only_reader(value).map(|_| value);
    let unreshaped = |value| private(same_matrices(graph, private(value)?).unwrap_or(value));

    let mut weights = unreshaped(last.inputs[0]).filter(|_| last.inputs[0] != last.inputs[1])?;
    let mut zero_rows = ZeroRows::None;
    if let Some(Single::Select(is_nan, Term::Number(0.0), Term::Value(raw))) = Single::of(graph, weights) {
        let guarded =
            matches!(Single::of(graph, private(is_nan)?), Some(Single::Unary(Unary::IsNan, tested)) if tested == raw);
        (guarded && uses.readers(raw).len() == 2 && !uses.is_output(raw)).then_some(())?;
        (weights, zero_rows) = (same_matrices(graph, raw).map_or(Some(raw), private)?, ZeroRows::Nan);
    }
    let softmax = graph.producer(weights);
    (softmax.op == Op::Softmax { axis: graph.rank(weights) - 1, log: false }).then_some(())?;
    let (scores, links) = trace_scores(pass, softmax.inputs[0], MAX_LINKS)?;
    Some(Match { links, scores, softmax, zero_rows })
}

/// The matmul that `value` comes from, and what was done to it since.
fn trace_scores<'a>(pass: &Pass<'a>, value: Value, budget: usize) -> Option<(&'a Node, Vec<(Link, &'a Node)>)> {
    let (graph, node) = (pass.old, pass.old.producer(value));
    pass.uses.only_reader(value)?;
    if node.op == Op::MatMul {
        return Some((node, Vec::new()));
    }
    let budget = budget.checked_sub(1)?;
    let through = |source: Value, link| {
        (matches!(link, Link::Reshape) || graph.shape(source) == graph.shape(value)).then_some(())?;
        let (scores, mut links) = trace_scores(pass, source, budget)?;
        links.push((link, node));
        Some((scores, links))
    };
    if let Some(source) = same_matrices(graph, value) {
        return through(source, Link::Reshape);
    }
    let single = Single::of(graph, value)?;
    match (single, single.as_scaling()) {
        // A scale that is not positive would turn a mask around.
        (_, Some((source, factor))) if SCALES.contains(&factor) => through(source, Link::Scale(factor)),
        (Single::Binary(Binary::Add, Term::Value(a), Term::Value(b)), _) if a != b => {
            through(a, Link::Bias(b)).or_else(|| through(b, Link::Bias(a)))
        }
        (Single::Select(condition, Term::Number(with), Term::Value(source)), _) if with < 0.0 => {
            through(source, Link::Fill { condition, when: true, with })
        }
        (Single::Select(condition, Term::Value(source), Term::Number(with)), _) if with < 0.0 => {
            through(source, Link::Fill { condition, when: false, with })
        }
        _ => None,
    }
}

fn replace(pass: &mut Pass<'_>, last: &Node, found: &Match<'_>) -> Result<Value> {
    let old = pass.old;
    let batch_of = |node: &Node| old.shape(node.output())[..old.rank(node.output()) - 2].to_vec();
    // The fused node takes the batch axes of the last mask, which would otherwise have to be spread over merged axes.
    let masked = found.links.iter().rfind(|(link, _)| matches!(link, Link::Bias(_) | Link::Fill { .. }));
    let batch = batch_of(masked.map_or(found.scores, |(_, node)| node));

    // The primitive scales either before its matmul or after it. Where the model does both, the first stays outside.
    let scales_first = !found.links.iter().any(|(link, _)| matches!(link, Link::Scale(_)));
    let budget = if scales_first { MAX_LINKS } else { 0 };
    let (q, q_scale) = unscaled(pass, found.scores.inputs[0], budget)?;
    let (keys, k_scale) = unscaled(pass, found.scores.inputs[1], budget)?;
    let mut order: Vec<_> = (0..pass.graph.rank(keys)).collect();
    order.swap(pass.graph.rank(keys) - 2, pass.graph.rank(keys) - 1);
    let (k, v) = (pass.transpose(keys, &order)?, pass.moved(last.inputs[1])?);

    let (mut scale, mut bias) = (q_scale * k_scale, None);
    for &(link, node) in &found.links {
        bias = match link {
            Link::Reshape => bias,
            Link::Scale(factor) => {
                scale *= factor;
                bias.map(|bias| pass.with_number(Binary::Mul, bias, factor)).transpose()?
            }
            Link::Bias(addend) => {
                let addend = pass.moved(addend).and_then(|addend| rebatch(pass, addend, &batch_of(node), &batch))?;
                Some(bias.map_or(Ok(addend), |bias| pass.binary(Binary::Add, bias, addend))?)
            }
            Link::Fill { condition, when, with } => {
                let condition = pass.moved(condition).and_then(|mask| rebatch(pass, mask, &batch_of(node), &batch))?;
                let operands: Vec<_> = [condition].into_iter().chain(bias).collect();
                let expr = Expr::build(&[DType::Bool, DType::F32], |e, args| {
                    let kept = if bias.is_some() { args[1] } else { e.constant(0f32) };
                    if when { e.select(args[0], with, kept) } else { e.select(args[0], kept, with) }
                })?;
                Some(pass.emit(Op::Map(expr), &operands)?)
            }
        };
    }

    // If the values have more batches than the weights, their batch axes are the result's.
    let weights = old.shape(last.inputs[0]);
    let (weights_batch, result_batch) = (&weights[..weights.len() - 2], batch_of(last));
    let scores_batch = batch_of(found.scores);
    let mut inputs = vec![rebatch(pass, q, &scores_batch, &batch)?, rebatch(pass, k, &scores_batch, &batch)?, v];
    inputs.extend(bias);
    for (position, input) in inputs.iter_mut().enumerate() {
        *input = match (position, weights_batch == result_batch) {
            (2, true) => rebatch(pass, v, &result_batch, &batch)?,
            (2, false) | (_, true) => *input,
            (_, false) => rebatch(pass, *input, &batch, weights_batch)?,
        };
    }
    let between = found.links.iter().filter(|(link, _)| !matches!(link, Link::Reshape)).map(|&(_, node)| node);
    pass.credit([found.scores].into_iter().chain(between).chain([found.softmax, last]));
    let op = Op::Attention(Attention {
        scales_first,
        mask_level: found.mask_level().unwrap_or(f32::NEG_INFINITY).into(),
        zero_rows: found.zero_rows,
        has_bias: bias.is_some(),
        ..Attention::new(scale as f32)
    });
    let result = pass.emit(op, &inputs)?;
    pass.reshape(result, old.shape(last.output()))
}

/// A value of the old graph without the numbers that shrink it, and their product. One that grows it may overflow, and
/// stays where it is.
fn unscaled(pass: &mut Pass<'_>, value: Value, budget: usize) -> Result<(Value, f64)> {
    let node = pass.old.producer(value);
    let scaling = Single::of(pass.old, value).and_then(Single::as_scaling);
    match (scaling.filter(|(_, factor)| (*SCALES.start()..=1.0).contains(factor)), budget) {
        (Some((source, factor)), 1..) => unscaled(pass, source, budget - 1).map(|(x, scale)| (x, scale * factor)),
        (None, 1..) if node.op.is_view() => {
            let (source, scale) = unscaled(pass, node.inputs[0], budget - 1)?;
            Ok((pass.emit(node.op.clone(), &[source])?, scale))
        }
        _ => Ok((pass.moved(value)?, 1.0)),
    }
}

/// Reshapes a stack of matrices that broadcasts over the batch axes `from`, so that it does over `to`.
fn rebatch(r: &mut Rewriter<'_>, x: Value, from: &[Dim], to: &[Dim]) -> Result<Value> {
    if from == to {
        return Ok(x);
    }
    let shape = r.shape(x);
    let (own, matrix) = shape.split_at(from.len());
    match reshape_operand(own, from, to) {
        Some(batch) => r.reshape(x, &[&batch, matrix].concat()),
        None => {
            let spread = r.broadcast(x, &[from, matrix].concat())?;
            r.reshape(spread, &[to, matrix].concat())
        }
    }
}

/// Undoes the merging of batch axes in front of attention, which would copy: heads merged with the batch, or groups of
/// queries merged with the key heads that they share.
pub fn unmerge_heads(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    if !matches!(op, Op::Attention { .. }) {
        return Ok(None);
    }
    let shape = r.result_type(op, inputs)?.shape;
    let batch = &shape[..shape.len() - 2];
    let long_axes = |dims: &[Dim]| dims.iter().filter(|dim| **dim != 1).count();
    let sources = inputs.iter().filter_map(|&input| same_matrices(&r.graph, input));
    let sources = sources.filter(|&source| r.as_view(source).is_some()).map(|source| r.graph.shape(source));
    let finer = sources.map(|dims| &dims[..dims.len() - 2]).filter(|dims| Dim::product(*dims) == Dim::product(batch));
    let Some(finer) = finer.filter(|dims| long_axes(dims) > long_axes(batch)).max_by_key(|dims| long_axes(dims)) else {
        return Ok(None);
    };
    let finer = finer.to_vec();
    let inputs: Vec<_> = inputs.iter().map(|&input| rebatch(r, input, batch, &finer)).collect::<Result<_>>()?;
    let result = r.emit(op.clone(), &inputs)?;
    r.reshape(result, &shape).map(Some)
}
