//! Linear models and tree ensembles: their scores, and the labels that follow from those.

use std::sync::Arc;

use frit_ir::{Binary, DType, Dim, Graph, Op, Result, Tensor, Unary, Value, bail, ensure};

use super::trees::{Forest, floats};
use super::{DOMAIN, refuse_strings, vector};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;

const NOTE: &str = "runs on the host";

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::many("LinearClassifier", linear_classifier).domain(DOMAIN).note("integer labels"),
    Operator::one("LinearRegressor", linear_regressor).domain(DOMAIN),
    Operator::one("TreeEnsemble", tree_ensemble).domain(DOMAIN).note(NOTE),
    Operator::many("TreeEnsembleClassifier", tree_classifier).domain(DOMAIN).note("integer labels; runs on the host"),
    Operator::one("TreeEnsembleRegressor", tree_regressor).domain(DOMAIN).note(NOTE),
];

/// The values of `post_transform`, in the order of their numbers.
const TRANSFORMS: [&str; 5] = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"];

fn transform(graph: &mut Graph, scores: Value, name: &str) -> Result<Value> {
    match name {
        "NONE" => Ok(scores),
        "SOFTMAX" => graph.softmax(scores, 1),
        "LOGISTIC" => graph.unary(Unary::Sigmoid, scores),
        _ => bail!(Unsupported, "the post_transform {name:?} is not supported"),
    }
}

/// The scores as `f32`, after the transform that the node names.
fn finish(cx: &mut Context, scores: Value) -> Result<Value> {
    let name = cx.attribute_or("post_transform", "NONE")?;
    transform(&mut cx.graph, scores, name).and_then(|scores| cx.graph.cast(scores, DType::F32))
}

/// The input as a matrix with a row for each sample.
fn samples(cx: &mut Context, dtype: DType) -> Result<Value> {
    let x = cx.input(0).and_then(|x| cx.graph.raise_rank(x, 2))?;
    cx.graph.axes::<2>(x, "the input").and_then(|_| cx.graph.cast(x, dtype))
}

fn linear_scores(cx: &mut Context, targets: usize) -> Result<Value> {
    let (x, weights) = (samples(cx, DType::F32)?, vector::<f32>(cx, cx.required("coefficients")?)?);
    let intercepts = cx.attribute::<&[f32]>("intercepts")?.map(|intercepts| vector(cx, intercepts)).transpose()?;
    let g = &mut cx.graph;
    let features = g.quotient(&g.width(weights)?, targets, "the number of coefficients")?;
    let weights = g.reshape(weights, &[targets.into(), features]).and_then(|rows| g.flip_matrices(rows))?;
    g.matmul(x, weights).and_then(|scores| g.plus_bias(scores, intercepts))
}

fn linear_regressor(cx: &mut Context) -> Result<Value> {
    linear_scores(cx, cx.attribute_or("targets", 1)?).and_then(|scores| finish(cx, scores))
}

/// The best label of each row, and the transformed scores. Where two classes have one score, they share `whole`.
fn classify(cx: &mut Context, mut scores: Value, labels: &[i64], whole: f64) -> Result<Vec<Value>> {
    let (labels, g) = (vector(cx, labels)?, &mut cx.graph);
    if g.width(scores)? == 1 && g.width(labels)? == 2 {
        scores = g.map(&[scores], |e, args| e.sub(whole, args[0])).and_then(|rest| g.concat(&[rest, scores], 1))?;
    }
    g.require_shape(labels, &[g.width(scores)?], "the labels")?;
    let best = g.apply(Op::ArgReduce { axis: 1, largest: true, last: false }, &[scores])?;
    let best = g.squeeze(best, &[1]).and_then(|best| g.gather(labels, best, 0))?;
    Ok(vec![best, finish(cx, scores)?])
}

fn linear_classifier(cx: &mut Context) -> Result<Vec<Value>> {
    refuse_strings(cx, "classlabels_strings")?;
    let labels = cx.required::<&[i64]>("classlabels_ints")?;
    let scores = linear_scores(cx, cx.attribute::<&[f32]>("intercepts")?.map_or(labels.len(), <[f32]>::len))?;
    classify(cx, scores, labels, 0.0)
}

/// The forest's `f64` scores.
fn predict(cx: &mut Context, forest: Forest) -> Result<Value> {
    let x = samples(cx, DType::F64)?;
    let [rows, features] = cx.graph.axes(x, "the input")?;
    cx.graph.require_at_most(
        &forest.features().into(),
        &features,
        "the trees read more features than the input has",
    )?;
    let shape = vec![Some(rows), Some(Dim::from(forest.targets))];
    Ok(cx.host(Arc::new(forest), &[x], vec![(DType::F64, shape)])?[0])
}

fn plus_base_values(cx: &mut Context, scores: Value) -> Result<Value> {
    let base = floats(cx, "base_values")?;
    if base.is_empty() {
        return Ok(scores);
    }
    let base = cx.graph.constant(Tensor::vector(base))?;
    cx.graph.binary(Binary::Add, scores, base)
}

fn tree_ensemble(cx: &mut Context) -> Result<Value> {
    let (dtype, number) = (cx.graph.dtype(cx.input(0)?), cx.attribute_or("post_transform", 0usize)?);
    ensure!(number < TRANSFORMS.len(), Invalid, "attribute \"post_transform\" is {number}");
    let scores = predict(cx, Forest::from_arrays(cx)?)?;
    transform(&mut cx.graph, scores, TRANSFORMS[number]).and_then(|scores| cx.graph.cast(scores, dtype))
}

fn tree_regressor(cx: &mut Context) -> Result<Value> {
    let scores = predict(cx, Forest::from_node_list(cx, "target", cx.required("n_targets")?)?)?;
    plus_base_values(cx, scores).and_then(|scores| finish(cx, scores))
}

fn tree_classifier(cx: &mut Context) -> Result<Vec<Value>> {
    refuse_strings(cx, "classlabels_strings")?;
    let (labels, classes) = (cx.required::<&[i64]>("classlabels_int64s")?, cx.required::<Vec<usize>>("class_ids")?);
    let mut scores = predict(cx, Forest::from_node_list(cx, "class", labels.len())?)?;
    let mut whole = 0.0;
    // With two classes, exporters give the second one's score alone: a probability, or else a margin.
    if let Some(&only) = classes.first().filter(|&only| labels.len() == 2 && classes.iter().all(|class| class == only))
    {
        ensure!(floats(cx, "base_values")?.len() < 2, Unsupported, "one score with two base values is not supported");
        scores = cx.graph.slice(scores, 1, only, 1)?;
        let is_final = cx.attribute_or("post_transform", "NONE")? == "NONE";
        whole = f64::from(is_final && floats(cx, "class_weights")?.iter().all(|&weight| weight >= 0.0));
    }
    plus_base_values(cx, scores).and_then(|scores| classify(cx, scores, labels, whole))
}
