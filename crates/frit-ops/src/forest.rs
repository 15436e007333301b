//! Ensembles of decision trees: random forests and gradient boosting.

use frit_ir::{CustomOp, DType, Limits, Reduction, Result, Tensor, ensure};

use super::{read_floats, write_floats};

/// How many samples go through one tree before the next, which keeps the tree in the cache.
const BLOCK: usize = 64;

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

/// Takes `[samples, features]` floats, and gives `[samples, targets]` scores. They are summed in `f64`.
pub struct Forest {
    trees: Trees,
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
        ensure!(!trees.has_cycle(), Invalid, "a tree has a cycle");
        Ok(Self { trees, dtype })
    }

    /// The number of features that a sample must have.
    pub fn features(&self) -> usize {
        let needed = |node: &Node| if let Node::Branch { feature, .. } = node { feature + 1 } else { 0 };
        self.trees.nodes.iter().map(needed).max().unwrap_or(0)
    }
}

impl Trees {
    /// A depth-first search from the roots, which finds a node among its own descendants.
    fn has_cycle(&self) -> bool {
        let (mut entered, mut left) = (vec![false; self.nodes.len()], vec![false; self.nodes.len()]);
        let mut stack: Vec<_> = self.roots.iter().map(|&root| (root, true)).collect();
        while let Some((at, is_entering)) = stack.pop() {
            match &self.nodes[at] {
                Node::Branch { .. } if is_entering && entered[at] && !left[at] => return true,
                Node::Branch { next, .. } if is_entering && !entered[at] => {
                    entered[at] = true;
                    stack.extend([(at, false), (next[0], true), (next[1], true)]);
                }
                _ => left[at] = true,
            }
        }
        false
    }

    fn leaf(&self, mut at: usize, sample: &[f64]) -> &[(usize, f64)] {
        loop {
            match &self.nodes[at] {
                Node::Leaf(weights) => return weights,
                Node::Branch { feature, test, nan_passes, next } => {
                    let x = sample[*feature];
                    let passes = match *test {
                        Test::AtMost(threshold) => x <= threshold,
                        Test::Below(threshold) => x < threshold,
                        Test::AtLeast(threshold) => x >= threshold,
                        Test::Above(threshold) => x > threshold,
                        Test::Equal(value) => x == value,
                        Test::Unequal(value) => x != value,
                        Test::Among(set) => self.sets[set].contains(&x),
                    };
                    at = next[usize::from(passes | (*nan_passes & x.is_nan()))];
                }
            }
        }
    }

    fn combine(&self, score: Option<f64>, weight: f64) -> f64 {
        score.map_or(weight, |score| match self.aggregate {
            Reduction::Min => score.min(weight),
            Reduction::Max => score.max(weight),
            _ => score + weight,
        })
    }
}

impl CustomOp for Forest {
    fn name(&self) -> &str {
        "TreeEnsemble"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (trees, rows, width) = (&self.trees, inputs[0].shape()[0], inputs[0].shape()[1]);
        let mut result = Tensor::zeros(self.dtype, &[rows, trees.targets], limits)?;
        if result.count() == 0 {
            return Ok(vec![result]);
        }
        let (block, targets) = (rows.min(BLOCK), trees.targets);
        let divisor = if trees.aggregate == Reduction::Mean { trees.roots.len() as f64 } else { 1.0 };
        let mut samples = limits.filled(0.0, block * width, "a block of samples")?;
        let mut scores = limits.filled(None, block * targets, "a block of scores")?;
        let mut finished = limits.filled(0.0, block * targets, "a block of scores")?;
        for first in (0..rows).step_by(block) {
            limits.check_time()?;
            read_floats(&inputs[0], first * width, &mut samples);
            let scores = &mut scores[..block.min(rows - first) * targets];
            for &root in &trees.roots {
                for (row, scores) in scores.chunks_exact_mut(targets).enumerate() {
                    for &(target, weight) in trees.leaf(root, &samples[row * width..]) {
                        scores[target] = Some(trees.combine(scores[target], weight));
                    }
                }
            }
            let mut base = trees.base.iter().cycle();
            for (finished, score) in finished.iter_mut().zip(scores) {
                *finished = score.take().map_or(0.0, |score| score / divisor) + base.next().unwrap_or(&0.0);
            }
            write_floats(&mut result, first * targets, &finished)?;
        }
        Ok(vec![result])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forest(branches: &[[usize; 2]]) -> Result<Forest> {
        let branch = |&next| Node::Branch { feature: 0, test: Test::Below(0.0), nan_passes: true, next };
        let leaves = [1.0, 2.0].map(|weight| Node::Leaf(vec![(0, weight)]));
        let (nodes, aggregate) = (branches.iter().map(branch).chain(leaves).collect(), Reduction::Sum);
        Forest::new(
            Trees { nodes, roots: vec![0, 0], sets: vec![], targets: 1, aggregate, base: vec![0.5] },
            DType::F32,
        )
    }

    #[test]
    fn nodes_may_be_shared_but_not_form_a_cycle() {
        assert!(forest(&[[1, 1], [2, 3]]).is_ok());
        assert_eq!(forest(&[[1, 2], [3, 0]]).err().unwrap().to_string(), "a tree has a cycle");
    }

    #[test]
    fn the_last_block_of_samples_may_be_short() {
        let rows = BLOCK + 3;
        let cycled = |values: [f32; 3]| Tensor::new(&[rows, 1], values.into_iter().cycle().take(rows).collect());
        let scores = forest(&[[1, 2]]).unwrap().run(&[cycled([1.0, -1.0, f32::NAN]).unwrap()], &Limits::default());
        assert_eq!(scores.unwrap(), [cycled([2.5, 4.5, 4.5]).unwrap()]);
    }
}
