//! Decision trees, read from either of ONNX's encodings.

use frit_ir::{CustomOp, DType, Limits, Reduction, Result, Tensor, bail, ensure, error};
use rustc_hash::FxHashMap;

use crate::onnx::context::Context;

/// The tests of a branch, in the order of their numbers. The last is only known by number.
const TESTS: [&str; 6] = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"];
const MEMBERSHIP: usize = TESTS.len();

enum Node {
    Branch {
        feature: usize,
        /// A position in [`TESTS`], or [`MEMBERSHIP`].
        test: usize,
        /// One threshold, or the members of a set.
        values: Vec<f64>,
        nan_passes: bool,
        /// Where to go if the test fails, and if it passes.
        next: [usize; 2],
    },
    /// Targets, and their weights.
    Leaf(Vec<(usize, f64)>),
}

/// Takes `f64[samples, features]`, and gives `f64[samples, targets]`.
pub(super) struct Forest {
    pub targets: usize,
    nodes: Vec<Node>,
    roots: Vec<usize>,
    aggregate: Reduction,
}

/// A list of floats, which may come as a tensor so that it can hold `f64`s.
pub(super) fn floats(cx: &Context, name: &str) -> Result<Vec<f64>> {
    Ok(match cx.tensor_attribute(&format!("{name}_as_tensor"))? {
        Some(tensor) => tensor.scalars().map(|number| number.to_f64()).collect(),
        None => cx.attribute_or::<&[f32]>(name, &[])?.iter().map(|&number| number.into()).collect(),
    })
}

fn tensor_numbers(cx: &Context, name: &str) -> Result<Vec<f64>> {
    Ok(cx.tensor_attribute(name)?.iter().flat_map(Tensor::scalars).map(|number| number.to_f64()).collect())
}

/// A list of `count` integers.
fn column(cx: &Context, name: &str, count: usize) -> Result<Vec<usize>> {
    let values = cx.required::<Vec<usize>>(name)?;
    ensure!(values.len() == count, Invalid, "attribute {name:?} has {} values, but must have {count}", values.len());
    Ok(values)
}

fn nan_passes(cx: &Context) -> Result<impl Fn(usize) -> bool> {
    let flags = cx.attribute_or::<Vec<usize>>("nodes_missing_value_tracks_true", Vec::new())?;
    Ok(move |at: usize| flags.get(at).is_some_and(|&flag| flag != 0))
}

impl Forest {
    /// The encoding of `TreeEnsemble`, where branches and leaves have lists of their own.
    pub fn from_arrays(cx: &Context) -> Result<Self> {
        let (tests, splits) = (tensor_numbers(cx, "nodes_modes")?, tensor_numbers(cx, "nodes_splits")?);
        let (count, weights, members) =
            (tests.len(), tensor_numbers(cx, "leaf_weights")?, tensor_numbers(cx, "membership_values")?);
        ensure!(splits.len() == count, Invalid, "there are {count} branches, but {} thresholds", splits.len());
        let side = |side: &str| {
            Result::<_>::Ok((
                column(cx, &format!("nodes_{side}nodeids"), count)?,
                column(cx, &format!("nodes_{side}leafs"), count)?,
            ))
        };
        let (sides, features, nan_passes) =
            ([side("false")?, side("true")?], column(cx, "nodes_featureids", count)?, nan_passes(cx)?);
        let mut sets = members.split(|member| member.is_nan());
        let branch = |at: usize| {
            let test = tests[at] as usize;
            let values = if test == MEMBERSHIP { sets.next().unwrap_or_default().to_vec() } else { vec![splits[at]] };
            let next =
                sides.each_ref().map(|(ids, leaves)| ids[at].saturating_add(if leaves[at] != 0 { count } else { 0 }));
            Node::Branch { feature: features[at], test, values, nan_passes: nan_passes(at), next }
        };
        let leaves =
            column(cx, "leaf_targetids", weights.len())?.into_iter().zip(weights).map(|leaf| Node::Leaf(vec![leaf]));
        let aggregates = [Reduction::Mean, Reduction::Sum, Reduction::Min, Reduction::Max];
        let Some(&aggregate) = aggregates.get(cx.attribute_or("aggregate_function", 1usize)?) else {
            bail!(Invalid, "attribute \"aggregate_function\" must be less than 4");
        };
        let nodes = (0..count).map(branch).chain(leaves).collect();
        Self { targets: cx.required("n_targets")?, nodes, roots: cx.required("tree_roots")?, aggregate }.checked()
    }

    /// The older encoding, where a tree's and a node's number name each node. The weights' lists start with `prefix`.
    pub fn from_node_list(cx: &Context, prefix: &str, targets: usize) -> Result<Self> {
        let (modes, thresholds) = (cx.required::<&[String]>("nodes_modes")?, floats(cx, "nodes_values")?);
        let of_nodes = |name: &str| column(cx, &format!("nodes_{name}"), modes.len());
        let (trees, ids, features) = (of_nodes("treeids")?, of_nodes("nodeids")?, of_nodes("featureids")?);
        let (sides, nan_passes) = ([of_nodes("falsenodeids")?, of_nodes("truenodeids")?], nan_passes(cx)?);
        ensure!(
            thresholds.len() == modes.len(),
            Invalid,
            "there are {} nodes, but {} thresholds",
            modes.len(),
            thresholds.len()
        );
        let positions: FxHashMap<_, _> = (0..modes.len()).map(|at| ((trees[at], ids[at]), at)).collect();
        let find = |tree: usize, id: usize| {
            positions.get(&(tree, id)).copied().ok_or_else(|| error!(Invalid, "tree {tree} has no node {id}"))
        };
        let node = |(at, mode): (usize, &String)| match TESTS.iter().position(|test| test == mode) {
            Some(test) => {
                let next = [find(trees[at], sides[0][at])?, find(trees[at], sides[1][at])?];
                Ok(Node::Branch {
                    feature: features[at],
                    test,
                    values: vec![thresholds[at]],
                    nan_passes: nan_passes(at),
                    next,
                })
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
            if let Node::Leaf(leaf) = &mut nodes[find(weight_trees[at], weight_nodes[at])?] {
                leaf.push((weight_targets[at], weight));
            }
        }
        let roots = (0..modes.len()).filter(|&at| at == 0 || trees[at] != trees[at - 1]).collect();
        let aggregates =
            [("SUM", Reduction::Sum), ("AVERAGE", Reduction::Mean), ("MIN", Reduction::Min), ("MAX", Reduction::Max)];
        Self { targets, nodes, roots, aggregate: cx.choice("aggregate_function", &aggregates)? }.checked()
    }

    fn checked(self) -> Result<Self> {
        let exists = |at: &usize| *at < self.nodes.len();
        let is_valid = |node: &Node| match node {
            Node::Branch { test, next, .. } => *test <= MEMBERSHIP && next.iter().all(exists),
            Node::Leaf(weights) => weights.iter().all(|&(target, _)| target < self.targets),
        };
        let fits = self.roots.iter().all(exists) && self.nodes.iter().all(is_valid);
        ensure!(fits, Invalid, "a tree names a node, a test or a target that does not exist");
        Ok(self)
    }

    /// The number of features that a sample must have.
    pub fn features(&self) -> usize {
        let needed = |node: &Node| if let Node::Branch { feature, .. } = node { feature + 1 } else { 0 };
        self.nodes.iter().map(needed).max().unwrap_or(0)
    }

    fn leaf(&self, mut at: usize, sample: &[f64]) -> Result<&[(usize, f64)]> {
        for _ in 0..self.nodes.len() {
            match &self.nodes[at] {
                Node::Leaf(weights) => return Ok(weights),
                Node::Branch { feature, test, values, nan_passes, next } => {
                    let x = sample[*feature];
                    let passes = match test {
                        0 => x <= values[0],
                        1 => x < values[0],
                        2 => x >= values[0],
                        3 => x > values[0],
                        5 => x != values[0],
                        _ => values.contains(&x),
                    };
                    at = next[usize::from(passes || *nan_passes && x.is_nan())];
                }
            }
        }
        bail!(Invalid, "a tree has a cycle")
    }
}

impl CustomOp for Forest {
    fn name(&self) -> &str {
        "TreeEnsemble"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (values, rows, width) = (inputs[0].values::<f64>()?, inputs[0].shape()[0], inputs[0].shape()[1]);
        let mut result = Tensor::zeros(DType::F64, &[rows, self.targets], limits)?;
        let divisor = if self.aggregate == Reduction::Mean { self.roots.len() as f64 } else { 1.0 };
        let mut scores = Vec::new();
        for (row, out) in result.bytes_mut()?.as_chunks_mut().0.chunks_exact_mut(self.targets.max(1)).enumerate() {
            limits.check_time()?;
            scores.resize(self.targets, None);
            for &root in &self.roots {
                for &(target, weight) in self.leaf(root, &values[row * width..])? {
                    scores[target] = Some(match (scores[target], self.aggregate) {
                        (None, _) => weight,
                        (Some(score), Reduction::Min) => weight.min(score),
                        (Some(score), Reduction::Max) => weight.max(score),
                        (Some(score), _) => score + weight,
                    });
                }
            }
            out.iter_mut()
                .zip(scores.drain(..))
                .for_each(|(bytes, score)| *bytes = (score.unwrap_or(0.0) / divisor).to_le_bytes());
        }
        Ok(vec![result])
    }
}
