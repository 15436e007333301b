use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

const AWKWARD: [f64; 12] =
    [0.0, -0.0, 1.0, -1.0, 0.1, 0.1f32 as f64, 2.5, 5e-324, f64::MAX, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
const FEATURES: usize = 5;

/// The scores of one sample, by following each tree as its description says.
fn scores(trees: &Trees, sample: &[f64]) -> Vec<f64> {
    let mut weights = vec![Vec::new(); trees.targets];
    for mut at in trees.roots.iter().copied() {
        while let Node::Branch { feature, test, nan_passes, next } = trees.nodes[at] {
            let x = sample[feature];
            let passes = match test {
                Test::AtMost(threshold) => x <= threshold,
                Test::Below(threshold) => x < threshold,
                Test::AtLeast(threshold) => x >= threshold,
                Test::Above(threshold) => x > threshold,
                Test::Equal(value) => x == value,
                Test::Unequal(value) => x != value,
                Test::Among(set) => trees.sets[set].contains(&x),
            };
            at = next[usize::from(passes || nan_passes && x.is_nan())];
        }
        let Node::Leaf(leaf) = &trees.nodes[at] else { unreachable!() };
        leaf.iter().for_each(|&(target, weight)| weights[target].push(weight));
    }
    let combined = |weights: Vec<f64>| match trees.aggregate {
        Reduction::Min => weights.into_iter().reduce(f64::min).unwrap_or(0.0),
        Reduction::Max => weights.into_iter().reduce(f64::max).unwrap_or(0.0),
        Reduction::Mean => weights.into_iter().sum::<f64>() / trees.roots.len() as f64,
        _ => weights.into_iter().sum(),
    };
    weights.into_iter().map(|weights| combined(weights) + trees.base[0]).collect()
}

/// Each branch leads to any earlier nodes, so nodes are shared and paths differ in length.
fn random_trees(rng: &mut SmallRng) -> Trees {
    let (targets, leaves) = (rng.random_range(1..4), rng.random_range(1..20));
    let number = |rng: &mut SmallRng| *AWKWARD.choose(rng).unwrap();
    let sets: Vec<Vec<_>> = (0..7).map(|count| (0..count).map(|_| number(rng)).collect()).collect();
    let node = |at: usize| {
        if at < leaves {
            let count = rng.random_range(0..3);
            return Node::Leaf(
                (0..count).map(|_| (rng.random_range(0..targets), rng.random_range(-1.0..1.0))).collect(),
            );
        }
        let tests = [Test::AtMost, Test::Below, Test::AtLeast, Test::Above, Test::Equal, Test::Unequal];
        let test = tests.get(rng.random_range(0..8)).map_or(Test::Among(at % sets.len()), |test| test(number(rng)));
        let next = [0; 2].map(|_| rng.random_range(0..at));
        Node::Branch { feature: rng.random_range(0..FEATURES), test, nan_passes: rng.random(), next }
    };
    let nodes: Vec<_> = (0..100).map(node).collect();
    let roots = (0..rng.random_range(1..30)).map(|_| rng.random_range(0..nodes.len())).collect();
    let aggregate = *[Reduction::Sum, Reduction::Mean, Reduction::Min, Reduction::Max].choose(rng).unwrap();
    Trees { nodes, roots, sets, targets, aggregate, base: vec![0.5] }
}

#[test]
fn random_forests_score_as_their_description_says() {
    for seed in 0..300 {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (trees, dtype) = (random_trees(rng), *[DType::F32, DType::F64].choose(rng).unwrap());
        let rows = *[1, 7, 8, BLOCK + 11].choose(rng).unwrap();
        let element = |_| Ok(frit_ir::Scalar::from_f64(dtype, *AWKWARD.choose(rng).unwrap()));
        let samples = Tensor::from_fn(dtype, &[rows, FEATURES], &Limits::default(), element).unwrap();
        let values: Vec<_> = samples.scalars().map(|value| value.to_f64()).collect();
        let expected: Vec<_> = values.chunks(FEATURES).flat_map(|sample| scores(&trees, sample)).collect();
        let found = Forest::new(trees, DType::F64).unwrap().run(&[samples], &Limits::default()).unwrap();
        assert_eq!(*found[0].values::<f64>().unwrap(), expected, "seed {seed}");
    }
}

#[test]
fn nodes_may_be_shared_but_not_form_a_cycle() {
    let forest = |branches: &[[usize; 2]]| {
        let branch = |&next| Node::Branch { feature: 0, test: Test::Below(0.0), nan_passes: true, next };
        let leaves = [1.0, 2.0].map(|weight| Node::Leaf(vec![(0, weight)]));
        let (nodes, aggregate) = (branches.iter().map(branch).chain(leaves).collect(), Reduction::Sum);
        Forest::new(Trees { nodes, roots: vec![0, 0], sets: vec![], targets: 1, aggregate, base: vec![] }, DType::F32)
    };
    assert!(forest(&[[1, 1], [2, 3]]).is_ok());
    assert_eq!(forest(&[[1, 2], [3, 0]]).err().unwrap().to_string(), "a tree has a cycle");
}
