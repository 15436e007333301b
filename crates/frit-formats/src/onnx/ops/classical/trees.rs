//! Tree ensembles, read from either of ONNX's encodings.

use std::sync::Arc;

use frit_ir::{DType, Reduction, Result, Tensor, Value, bail, ensure, error};
use rustc_hash::FxHashMap;

use super::models::{Transform, classify, samples};
use super::{DOMAIN, ON_HOST, one_list};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::{Compose, float_type};
use frit_ops::forest::{Forest, Node, Test, Trees};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("TreeEnsemble", ensemble).domain(DOMAIN).note(ON_HOST),
    Operator::many("TreeEnsembleClassifier", classifier).domain(DOMAIN).note(ON_HOST),
    Operator::one("TreeEnsembleRegressor", regressor).domain(DOMAIN).note(ON_HOST),
];

type Comparison = fn(f64) -> Test;

/// The modes of a branch, in the order of their numbers. The next number tests for membership of a set.
const MODES: [(&str, Comparison); 6] = [
    ("BRANCH_LEQ", Test::AtMost),
    ("BRANCH_LT", Test::Below),
    ("BRANCH_GTE", Test::AtLeast),
    ("BRANCH_GT", Test::Above),
    ("BRANCH_EQ", Test::Equal),
    ("BRANCH_NEQ", Test::Unequal),
];

fn tensor_numbers(cx: &Context, name: &str) -> Result<Vec<f64>> {
    Ok(cx.tensor_attribute(name)?.iter().flat_map(Tensor::scalars).map(|number| number.to_f64()).collect())
}

/// A list of floats, which may come as a tensor so that it can hold `f64`s.
fn floats(cx: &Context, name: &str) -> Result<Vec<f64>> {
    let (narrow, wide) = (cx.attribute_or::<&[f32]>(name, &[])?, tensor_numbers(cx, &format!("{name}_as_tensor"))?);
    Ok(if wide.is_empty() { narrow.iter().copied().map(f64::from).collect() } else { wide })
}

/// A list of `count` integers.
fn column(cx: &Context, name: &str, count: usize) -> Result<Vec<usize>> {
    let values = cx.attribute_or::<Vec<usize>>(name, Vec::new())?;
    ensure!(values.len() == count, Invalid, "attribute {name:?} has {} values, but must have {count}", values.len());
    Ok(values)
}

fn nan_passes(cx: &Context) -> Result<impl Fn(usize) -> bool> {
    let flags = cx.attribute_or::<&[i64]>("nodes_missing_value_tracks_true", &[])?;
    Ok(move |at: usize| flags.get(at).is_some_and(|&flag| flag != 0))
}

/// The encoding of `TreeEnsemble`, where branches and leaves have lists of their own.
fn from_arrays(cx: &Context) -> Result<Trees> {
    // These are only a hint for laying out the nodes.
    cx.tensor_attribute("nodes_hitrates")?;
    let (modes, splits) = (tensor_numbers(cx, "nodes_modes")?, tensor_numbers(cx, "nodes_splits")?);
    let (count, weights) = (modes.len(), tensor_numbers(cx, "leaf_weights")?);
    ensure!(splits.len() == count, Invalid, "there are {count} branches, but {} thresholds", splits.len());
    let side = |side: &str| {
        let ids = column(cx, &format!("nodes_{side}nodeids"), count)?;
        column(cx, &format!("nodes_{side}leafs"), count).map(|leaves| (ids, leaves))
    };
    let (sides, features) = ([side("false")?, side("true")?], column(cx, "nodes_featureids", count)?);
    let (nan_passes, mut next_set) = (nan_passes(cx)?, 0..);
    let branch = |at: usize| {
        let test = match MODES.get(modes[at] as usize) {
            Some((_, compare)) => compare(splits[at]),
            None if modes[at] as usize == MODES.len() => Test::Among(next_set.next().unwrap_or_default()),
            None => bail!(Invalid, "there is no node mode {}", modes[at]),
        };
        let next =
            sides.each_ref().map(|(ids, leaves)| ids[at].saturating_add(if leaves[at] != 0 { count } else { 0 }));
        Ok(Node::Branch { feature: features[at], test, nan_passes: nan_passes(at), next })
    };
    let leaves = column(cx, "leaf_targetids", weights.len())?.into_iter().zip(weights);
    let nodes = (0..count).map(branch).chain(leaves.map(|leaf| Ok(Node::Leaf(vec![leaf])))).collect::<Result<_>>()?;
    let sets = tensor_numbers(cx, "membership_values")?.split(|member| member.is_nan()).map(<[f64]>::to_vec).collect();
    let aggregates = [Reduction::Mean, Reduction::Sum, Reduction::Min, Reduction::Max];
    let Some(&aggregate) = aggregates.get(cx.attribute_or("aggregate_function", 1usize)?) else {
        bail!(Invalid, "attribute \"aggregate_function\" must be less than 4");
    };
    let (roots, targets) = (cx.required("tree_roots")?, cx.required("n_targets")?);
    Ok(Trees { nodes, roots, sets, targets, aggregate, base: Vec::new() })
}

/// The older encoding, where a tree's and a node's number name each node. The weights' lists start with `prefix`.
fn from_node_list(cx: &Context, prefix: &str, targets: usize) -> Result<Trees> {
    // These are only a hint for laying out the nodes.
    floats(cx, "nodes_hitrates")?;
    let (modes, thresholds) = (cx.required::<&[String]>("nodes_modes")?, floats(cx, "nodes_values")?);
    let (count, nan_passes) = (modes.len(), nan_passes(cx)?);
    ensure!(thresholds.len() == count, Invalid, "there are {count} nodes, but {} thresholds", thresholds.len());
    let of_nodes = |name: &str| column(cx, &format!("nodes_{name}"), count);
    let (trees, ids, features) = (of_nodes("treeids")?, of_nodes("nodeids")?, of_nodes("featureids")?);
    let sides = [of_nodes("falsenodeids")?, of_nodes("truenodeids")?];
    let positions: FxHashMap<_, _> = (0..count).map(|at| ((trees[at], ids[at]), at)).collect();
    let find = |tree: usize, id: usize| {
        positions.get(&(tree, id)).copied().ok_or_else(|| error!(Invalid, "tree {tree} has no node {id}"))
    };
    let node = |(at, mode): (usize, &String)| match MODES.iter().find(|known| known.0 == mode) {
        Some((_, compare)) => {
            let next = [find(trees[at], sides[0][at])?, find(trees[at], sides[1][at])?];
            Ok(Node::Branch { feature: features[at], test: compare(thresholds[at]), nan_passes: nan_passes(at), next })
        }
        None if mode == "LEAF" => Ok(Node::Leaf(Vec::new())),
        None => bail!(Invalid, "there is no node mode {mode:?}"),
    };
    let mut nodes: Vec<_> = modes.iter().enumerate().map(node).collect::<Result<_>>()?;

    let weights = floats(cx, &format!("{prefix}_weights"))?;
    let of_weights = |name: &str| column(cx, &format!("{prefix}_{name}"), weights.len());
    let (weight_trees, weight_nodes, weight_targets) =
        (of_weights("treeids")?, of_weights("nodeids")?, of_weights("ids")?);
    for (at, &weight) in weights.iter().enumerate() {
        // With one target a leaf has one weight. For `decision_leaf`, scikit-learn's exporter lists it for each class.
        if let Node::Leaf(leaf) = &mut nodes[find(weight_trees[at], weight_nodes[at])?]
            && (targets > 1 || leaf.is_empty())
        {
            leaf.push((weight_targets[at], weight));
        }
    }
    let roots = (0..count).filter(|&at| at == 0 || trees[at] != trees[at - 1]).collect();
    let aggregates =
        [("SUM", Reduction::Sum), ("AVERAGE", Reduction::Mean), ("MIN", Reduction::Min), ("MAX", Reduction::Max)];
    let (aggregate, base) = (cx.choice("aggregate_function", &aggregates)?, floats(cx, "base_values")?);
    let fits = base.len() <= 1 || base.len() == targets;
    ensure!(fits, Invalid, "there are {} base values for {targets} scores", base.len());
    Ok(Trees { nodes, roots, sets: Vec::new(), targets, aggregate, base })
}

/// The scores of the node's input.
fn predict(cx: &mut Context, trees: Trees, dtype: DType) -> Result<Value> {
    let (x, targets, forest) = (samples(cx)?, trees.targets, Forest::new(trees, dtype)?);
    let [rows, features] = cx.graph.axes(x, "the input")?;
    let needed = forest.features();
    let lacking = format_args!("the trees read {needed} features, but the input has {features}");
    cx.graph.require_at_most(&needed.into(), &features, lacking)?;
    Ok(cx.host(Arc::new(forest), &[x], vec![(dtype, vec![Some(rows), Some(targets.into())])])?[0])
}

fn ensemble(cx: &mut Context) -> Result<Value> {
    let (dtype, number) = (cx.graph.dtype(cx.input(0)?), cx.attribute_or("post_transform", 0usize)?);
    let Some((_, transform)) = Transform::NAMED.get(number) else {
        bail!(Invalid, "attribute \"post_transform\" is {number}")
    };
    let scores = predict(cx, from_arrays(cx)?, float_type(dtype))?;
    transform.apply(&mut cx.graph, scores).and_then(|scores| cx.graph.cast(scores, dtype))
}

fn regressor(cx: &mut Context) -> Result<Value> {
    let scores = predict(cx, from_node_list(cx, "target", cx.required("n_targets")?)?, DType::F32)?;
    Transform::of(cx)?.apply(&mut cx.graph, scores)
}

fn classifier(cx: &mut Context) -> Result<Vec<Value>> {
    let labels = one_list(cx, &["classlabels_int64s", "classlabels_strings"])?;
    let mut trees = from_node_list(cx, "class", labels.count())?;
    let leaves = trees.nodes.iter_mut().filter_map(|node| if let Node::Leaf(leaf) = node { Some(leaf) } else { None });
    let weights: Vec<_> = leaves.flatten().collect();
    let mut whole = 0.0;
    // With two classes, exporters give the second one's score alone: a probability, or else a margin.
    if labels.count() == 2 && weights.iter().all(|(class, _)| *class == weights[0].0 && *class < 2) {
        let is_probability = Transform::of(cx)? == Transform::None && weights.iter().all(|(_, weight)| *weight >= 0.0);
        weights.into_iter().for_each(|(class, _)| *class = 0);
        (whole, trees.targets, trees.base) = (f64::from(is_probability), 1, trees.base.pop().into_iter().collect());
    }
    // Rounding the sums to `f32` also restores a tie of votes, such as five of ten, that rounded weights would break.
    predict(cx, trees, DType::F32).and_then(|scores| classify(cx, scores, labels, whole))
}
