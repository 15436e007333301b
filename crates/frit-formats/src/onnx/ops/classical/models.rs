//! Linear models, and what all models share: the transforms of their scores, and the labels that follow from those.

use std::f64::consts::PI;

use frit_ir::{DType, ExprBuilder, Graph, Op, Reg, Result, Tensor, Unary, Value};

use super::{DOMAIN, one_list, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::many("LinearClassifier", linear_classifier).domain(DOMAIN),
    Operator::one("LinearRegressor", linear_regressor).domain(DOMAIN),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax in which a score of zero takes no part, and stays zero.
    SoftmaxZero,
    Probit,
}

impl Transform {
    /// The values of `post_transform`, in the order of their numbers.
    pub const NAMED: [(&str, Self); 5] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
        ("PROBIT", Self::Probit),
    ];

    /// The one that the node names.
    pub fn of(cx: &Context) -> Result<Self> {
        cx.choice("post_transform", &Self::NAMED)
    }

    pub fn apply(self, graph: &mut Graph, scores: Value) -> Result<Value> {
        match self {
            Self::None => Ok(scores),
            Self::Softmax => graph.softmax(scores, 1),
            Self::Logistic => graph.unary(Unary::Sigmoid, scores),
            Self::SoftmaxZero => {
                let is_zero =
                    graph.map(&[scores], |e, x| e.unary(Unary::Abs, x[0]).and_then(|size| e.le(size, 1e-7)))?;
                let kept = graph.map(&[is_zero, scores], |e, args| e.select(args[0], f64::NEG_INFINITY, args[1]))?;
                graph.softmax(kept, 1)
            }
            Self::Probit => graph.map(&[scores], |e, args| probit(e, args[0])),
        }
    }
}

/// The normal distribution's quantile, by Winitzki's approximation of `erf⁻¹`, which ONNX's reference defines it by.
fn probit(e: &mut ExprBuilder, p: Reg) -> Result<Reg> {
    const A: f64 = 0.147;
    let x = e.add(p, p).and_then(|twice| e.sub(twice, 1.0))?;
    let (below, above) = (e.sub(1.0, x)?, e.add(1.0, x)?);
    let log = e.mul(below, above).and_then(|product| e.unary(Unary::Log, product))?;
    let v = e.mul(log, 0.5).and_then(|half| e.add(half, 2.0 / (PI * A)))?;
    let (square, scaled) = (e.mul(v, v)?, e.div(log, A)?);
    let root = e.sub(square, scaled).and_then(|rest| e.unary(Unary::Sqrt, rest))?;
    let size = e.sub(root, v).and_then(|half| e.mul(half, 2.0)).and_then(|twice| e.unary(Unary::Sqrt, twice))?;
    e.unary(Unary::Sign, x).and_then(|sign| e.mul(sign, size))
}

/// The input as a matrix with a row for each sample. Like the libraries, it takes integers as `f32`.
pub(super) fn samples(cx: &mut Context) -> Result<Value> {
    let x = cx.input(0).and_then(|x| cx.graph.raise_rank(x, 2))?;
    cx.graph.axes::<2>(x, "the input").and_then(|_| cx.graph.widen(x))
}

/// Both classes' scores, from the second one's. They add up to `whole`.
pub(super) fn with_complement(graph: &mut Graph, score: Value, whole: f64) -> Result<Value> {
    graph.map(&[score], |e, args| e.sub(whole, args[0])).and_then(|rest| graph.concat(&[rest, score], 1))
}

/// The best label of each row, and the transformed scores. Where two classes have one score, they share `whole`.
pub(super) fn classify(cx: &mut Context, mut scores: Value, labels: Tensor, whole: f64) -> Result<Vec<Value>> {
    let (transform, labels, g) = (Transform::of(cx)?, cx.graph.constant(labels)?, &mut cx.graph);
    if g.width(scores)? == 1 && g.width(labels)? == 2 {
        scores = with_complement(g, scores, whole)?;
    }
    g.require_shape(labels, &[g.width(scores)?], "the labels")?;
    let best = g.apply(Op::ArgReduce { axis: 1, largest: true, last: false }, &[scores])?;
    let best = g.squeeze(best, &[1]).and_then(|best| g.gather(labels, best, 0))?;
    Ok(vec![best, transform.apply(g, scores)?])
}

/// The `f32` scores for the node's `coefficients`, which have a row for each target.
pub(super) fn linear_scores(cx: &mut Context, targets: usize, intercepts: &[f32]) -> Result<Value> {
    let x = samples(cx).and_then(|x| cx.graph.cast(x, DType::F32))?;
    let weights = vector::<f32>(cx, cx.required("coefficients")?)?;
    let intercepts = if intercepts.is_empty() { None } else { Some(vector(cx, intercepts)?) };
    let g = &mut cx.graph;
    let features = g.quotient(&g.width(weights)?, targets, "the number of coefficients")?;
    let weights = g.reshape(weights, &[targets.into(), features]).and_then(|rows| g.flip_matrices(rows))?;
    g.matmul(x, weights).and_then(|scores| g.plus_bias(scores, intercepts))
}

fn linear_regressor(cx: &mut Context) -> Result<Value> {
    let scores = linear_scores(cx, cx.attribute_or("targets", 1)?, cx.attribute_or("intercepts", &[][..])?)?;
    Transform::of(cx)?.apply(&mut cx.graph, scores)
}

fn linear_classifier(cx: &mut Context) -> Result<Vec<Value>> {
    // It says how the model was trained, which `post_transform` already reflects.
    cx.attribute::<i64>("multi_class")?;
    let labels = one_list(cx, &["classlabels_ints", "classlabels_strings"])?;
    let intercepts = cx.attribute_or::<&[f32]>("intercepts", &[])?;
    let scores = linear_scores(cx, if intercepts.is_empty() { labels.count() } else { intercepts.len() }, intercepts)?;
    classify(cx, scores, labels, 0.0)
}
