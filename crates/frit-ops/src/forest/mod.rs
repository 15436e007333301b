//! Ensembles of decision trees: random forests and gradient boosting.

mod flat;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Limits, Reduction, Result, RowOp, Tensor, bail, ensure};

use flat::{FlatTrees, PATHS};

/// How many samples go through one tree before the next, which keeps the tree in the cache.
const BLOCK: usize = 64;

/// The bits of a minimum or a maximum that no leaf has had a weight for. No arithmetic gives this NaN.
const UNSET: u64 = u64::MAX;

/// What a branch asks of a feature.
#[derive(Clone, Copy)]
pub enum Test {
    /// `x <= threshold`
    AtMost(f64),
    /// `x < threshold`
    Below(f64),
    /// `x >= threshold`
    AtLeast(f64),
    /// `x > threshold`
    Above(f64),
    /// `x == value`
    Equal(f64),
    /// `x != value`
    Unequal(f64),
    /// It is in the set at this position of [`Trees::sets`].
    Among(usize),
}

/// A node of a tree.
pub enum Node {
    /// A test of one feature.
    Branch {
        /// Its position in a sample.
        feature: usize,
        /// What is asked of it.
        test: Test,
        /// Whether a missing value passes.
        nan_passes: bool,
        /// Where to go if the test fails, and if it passes.
        next: [usize; 2],
    },
    /// Targets, and their weights.
    Leaf(Vec<(usize, f64)>),
}

/// A description of an ensemble, which may be malformed.
pub struct Trees {
    /// Those of all trees.
    pub nodes: Vec<Node>,
    /// The position of each tree's first node.
    pub roots: Vec<usize>,
    /// The sets that branches test for membership of.
    pub sets: Vec<Vec<f64>>,
    /// The number of scores of a sample.
    pub targets: usize,
    /// How the weights of a sample's leaves combine.
    pub aggregate: Reduction,
    /// Added to each row of scores, repeated as often as is needed.
    pub base: Vec<f64>,
}

impl Trees {
    /// The nodes that the roots lead to, each after its children, by a depth-first search.
    fn children_first(&self) -> Result<Vec<usize>> {
        let (mut entered, mut left) = (vec![false; self.nodes.len()], vec![false; self.nodes.len()]);
        let (mut stack, mut order): (Vec<_>, _) = (self.roots.iter().map(|&root| (root, true)).collect(), Vec::new());
        while let Some((at, is_entering)) = stack.pop() {
            match &self.nodes[at] {
                _ if left[at] => {}
                Node::Branch { .. } if is_entering && entered[at] => bail!(Invalid, "a tree has a cycle"),
                Node::Branch { next, .. } if is_entering => {
                    entered[at] = true;
                    stack.extend([(at, false), (next[0], true), (next[1], true)]);
                }
                _ => {
                    left[at] = true;
                    order.push(at);
                }
            }
        }
        Ok(order)
    }
}

/// Takes `[samples, features]` floats, and gives `[samples, targets]` scores. They are summed in `f64`, tree after tree.
pub struct Forest(Arc<Scorer>);

struct Scorer {
    trees: FlatTrees,
    /// The targets and weights of all leaves, each of which holds its range. Nothing if each holds one weight to add.
    weights: Option<Vec<(usize, f64)>>,
    targets: usize,
    aggregate: Reduction,
    base: Vec<f64>,
    /// The type of the scores.
    dtype: DType,
}

impl Forest {
    /// Checks that every path through the trees ends in a leaf.
    pub fn new(trees: Trees, dtype: DType) -> Result<Self> {
        let exists = |at: &usize| *at < trees.nodes.len();
        let is_valid = |node: &Node| match node {
            Node::Branch { test: Test::Among(set), .. } if *set >= trees.sets.len() => false,
            Node::Branch { next, .. } => next.iter().all(exists),
            Node::Leaf(weights) => weights.iter().all(|&(target, _)| target < trees.targets),
        };
        let fits = trees.roots.iter().all(exists) && trees.nodes.iter().all(is_valid);
        ensure!(fits, Invalid, "a tree names a node, a set or a target that does not exist");

        let Trees { targets, aggregate, .. } = trees;
        let has_one = |node: &Node| !matches!(node, Node::Leaf(weights) if weights.len() > 1);
        let is_sum = targets == 1 && matches!(aggregate, Reduction::Sum | Reduction::Mean);
        let mut weights = (!is_sum || !trees.nodes.iter().all(has_one)).then(Vec::new);
        let flat = FlatTrees::new(&trees, &trees.children_first()?, |leaf| match &mut weights {
            None => leaf.first().map_or(0, |(_, weight)| weight.to_bits()),
            Some(weights) => {
                weights.extend_from_slice(leaf);
                ((weights.len() - leaf.len()) as u64) << 32 | weights.len() as u64
            }
        })?;
        let count = weights.as_ref().map_or(0, Vec::len);
        ensure!(count <= u32::MAX as usize, Unsupported, "the trees have more than 2^32 weights");
        Ok(Self(Arc::new(Scorer { trees: flat, weights, targets, aggregate, base: trees.base, dtype })))
    }

    /// The number of features that a sample must have.
    pub fn features(&self) -> usize {
        self.0.trees.features()
    }
}

impl Scorer {
    /// Combines the weights of a leaf with a sample's scores, which are the bits of `f64`s.
    #[inline(always)]
    fn add(&self, leaf: u64, scores: &mut [u64]) {
        let Some(weights) = &self.weights else {
            scores[0] = (f64::from_bits(scores[0]) + f64::from_bits(leaf)).to_bits();
            return;
        };
        for &(target, weight) in &weights[(leaf >> 32) as usize..leaf as u32 as usize] {
            let score = f64::from_bits(scores[target]);
            scores[target] = f64::to_bits(match self.aggregate {
                Reduction::Min | Reduction::Max if scores[target] == UNSET => weight,
                Reduction::Min => score.min(weight),
                Reduction::Max => score.max(weight),
                _ => score + weight,
            });
        }
    }

    /// Takes several samples through each tree together. Those that are left over each go through several trees together.
    fn score(&self, keys: &[u64], scores: &mut [u64]) {
        let (trees, width, targets) = (&self.trees, self.trees.width(), self.targets);
        let grouped = keys.len() / width / PATHS * PATHS;
        let ((keys, other_keys), (scores, other_scores)) =
            (keys.split_at(grouped * width), scores.split_at_mut(grouped * targets));
        for root in trees.roots.iter().take_while(|_| grouped > 0) {
            for (keys, scores) in keys.chunks(PATHS * width).zip(scores.chunks_mut(PATHS * targets)) {
                let leaves = trees.walk([root.node; PATHS], root.depth, keys, width);
                (0..PATHS).for_each(|path| self.add(leaves[path], &mut scores[path * targets..]));
            }
        }
        for (keys, scores) in other_keys.chunks(width).zip(other_scores.chunks_mut(targets)) {
            for roots in trees.roots.chunks(PATHS) {
                let starts = std::array::from_fn(|path| roots[path.min(roots.len() - 1)].node);
                let depth = roots.iter().fold(0, |depth, root| root.depth.max(depth));
                trees.walk(starts, depth, keys, 0)[..roots.len()].iter().for_each(|&leaf| self.add(leaf, scores));
            }
        }
    }
}

impl RowOp for Scorer {
    fn row_cost(&self) -> usize {
        self.trees.width() + self.trees.roots.iter().map(|root| 4 * (1 + root.depth.min(16) as usize)).sum::<usize>()
    }

    fn block_rows(&self) -> usize {
        BLOCK
    }

    fn scratch_words(&self, rows: usize) -> usize {
        rows.min(BLOCK) * (self.trees.width() + self.targets)
    }

    fn describe(&self) -> String {
        format!("{} trees, {PATHS} paths at a time", self.trees.roots.len())
    }

    fn run_rows(&self, rows: usize, (dtype, input): (DType, &[u8]), output: &mut [u8], scratch: &mut [u64]) {
        let (width, targets, sample_bytes) = (self.trees.width(), self.targets, input.len() / rows);
        let divisor = if self.aggregate == Reduction::Mean { self.trees.roots.len().max(1) as f64 } else { 1.0 };
        for (first, output) in (0..rows).step_by(BLOCK).zip(output.chunks_mut(BLOCK * targets * self.dtype.size())) {
            let count = BLOCK.min(rows - first);
            let (keys, scores) = scratch[..count * (width + targets)].split_at_mut(count * width);
            for (row, keys) in (first..).zip(keys.chunks_mut(width)) {
                let sample = &input[row * sample_bytes..][..sample_bytes];
                match dtype {
                    DType::F32 => self.trees.write_keys(|at| f32::from_le_bytes(sample.as_chunks().0[at]).into(), keys),
                    _ => self.trees.write_keys(|at| f64::from_le_bytes(sample.as_chunks().0[at]), keys),
                }
            }
            scores.fill(if matches!(self.aggregate, Reduction::Min | Reduction::Max) { UNSET } else { 0 });
            self.score(keys, scores);
            let mut base = self.base.iter().cycle();
            for (&score, bytes) in scores.iter().zip(output.chunks_mut(self.dtype.size())) {
                let score =
                    if score == UNSET { 0.0 } else { f64::from_bits(score) / divisor } + base.next().unwrap_or(&0.0);
                match self.dtype {
                    DType::F32 => bytes.copy_from_slice(&(score as f32).to_le_bytes()),
                    _ => bytes.copy_from_slice(&score.to_le_bytes()),
                }
            }
        }
    }
}

impl CustomOp for Forest {
    fn name(&self) -> &str {
        "TreeEnsemble"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (Self(scorer), x, rows) = (self, &inputs[0], inputs[0].shape()[0]);
        let mut result = Tensor::zeros(scorer.dtype, &[rows, scorer.targets], limits)?;
        let mut scratch = limits.filled(0, scorer.scratch_words(rows), "a block of samples")?;
        let (read, written) = (x.shape()[1] * x.dtype().size(), scorer.targets * scorer.dtype.size());
        for (first, output) in (0..rows).step_by(BLOCK).zip(result.bytes_mut()?.chunks_mut((BLOCK * written).max(1))) {
            limits.check_time()?;
            let count = BLOCK.min(rows - first);
            scorer.run_rows(count, (x.dtype(), &x.bytes()[first * read..][..count * read]), output, &mut scratch);
        }
        Ok(vec![result])
    }

    fn by_rows(&self) -> Option<Arc<dyn RowOp>> {
        Some(self.0.clone())
    }
}
