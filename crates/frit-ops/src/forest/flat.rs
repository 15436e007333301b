//! Trees in a form that is walked without branches, several paths at a time, as in Asadi et al., "Runtime Optimizations for
//! Tree-Based Machine Learning Models" (2014).
//!
//! Features become integer keys with the same order, so every test is `key > threshold`. A feature has two keys, which make
//! a missing value the lowest or the highest, and each node reads the one that sends it the right way.

use frit_ir::{Result, ensure};
use rustc_hash::FxHashMap;

use super::{Node, Test, Trees};

/// The paths that are walked together. Their loads overlap, where one path would wait for each.
pub const PATHS: usize = 8;

/// A node goes on to `first`, or to the node after that if its key is above the threshold.
///
/// A leaf goes on to itself, since its key is [`LOWEST`]. Its threshold holds what it gives.
#[derive(Clone, Copy, Default)]
struct FlatNode {
    threshold: i64,
    key: u32,
    first: u32,
}

/// The position of a key that is above no threshold.
const LOWEST: u32 = 0;

#[derive(Clone, Copy)]
pub struct Root {
    pub node: u32,
    /// The most tests on a path.
    pub depth: u32,
}

pub struct FlatTrees {
    nodes: Vec<FlatNode>,
    pub roots: Vec<Root>,
    /// For each key after [`LOWEST`], its feature, and its value if that is missing.
    keys: Vec<(usize, i64)>,
}

/// An integer that is ordered as the numbers are, with one value for both zeros.
fn rank(number: f64) -> i64 {
    let magnitude = number.abs().to_bits() as i64;
    if number < 0.0 { -magnitude } else { magnitude }
}

/// A test as ranges of keys: the last key of each but the last range, and whether the first range passes. They take turns.
fn ranges(test: Test, sets: &[Vec<f64>]) -> (Vec<i64>, bool) {
    let members = |values: &[f64]| {
        let mut ranks: Vec<_> = values.iter().filter(|value| !value.is_nan()).map(|&value| rank(value)).collect();
        ranks.sort_unstable();
        ranks.dedup();
        // With no member, a range that no number reaches is still there for a missing value.
        if ranks.is_empty() { vec![i64::MAX - 1] } else { ranks.into_iter().flat_map(|key| [key - 1, key]).collect() }
    };
    match test {
        Test::AtMost(bound) | Test::Below(bound) | Test::AtLeast(bound) | Test::Above(bound) if bound.is_nan() => {
            (members(&[]), false)
        }
        Test::AtMost(bound) => (vec![rank(bound)], true),
        Test::Below(bound) => (vec![rank(bound) - 1], true),
        Test::AtLeast(bound) => (vec![rank(bound) - 1], false),
        Test::Above(bound) => (vec![rank(bound)], false),
        Test::Equal(value) => (members(&[value]), false),
        Test::Unequal(value) => (members(&[value]), true),
        Test::Among(set) => (members(&sets[set]), false),
    }
}

/// Where a place in the flat trees gets its node from.
#[derive(Clone, Copy)]
enum Source {
    Original(usize),
    /// A part of the binary search through a test's ranges.
    Search(FlatNode),
}

struct Builder {
    /// The two children of each branch lie side by side.
    places: Vec<Source>,
    keys: FxHashMap<(usize, i64), u32>,
}

impl Builder {
    /// A binary search among the ranges that `ends` separate, of which the first is number `skipped`.
    ///
    /// A missing value goes to the range `missing`. `next` has the nodes for even and for odd ranges.
    fn search(&mut self, feature: usize, ends: &[i64], [skipped, missing]: [usize; 2], next: [usize; 2]) -> Source {
        if ends.is_empty() {
            return Source::Original(next[skipped % 2]);
        }
        let middle = ends.len() / 2;
        let below = self.search(feature, &ends[..middle], [skipped, missing], next);
        let above = self.search(feature, &ends[middle + 1..], [skipped + middle + 1, missing], next);
        let if_missing = if missing > skipped + middle { i64::MAX } else { i64::MIN };
        let count = self.keys.len() as u32;
        let key = *self.keys.entry((feature, if_missing)).or_insert(count + 1);
        let node = FlatNode { threshold: ends[middle], key, first: self.places.len() as u32 };
        self.places.extend([below, above]);
        Source::Search(node)
    }
}

impl FlatTrees {
    /// `order` has each node that a root leads to, after its children. `payload` gives what a leaf is to hold.
    pub fn new(trees: &Trees, order: &[usize], mut payload: impl FnMut(&[(usize, f64)]) -> u64) -> Result<Self> {
        let mut builder = Builder {
            places: trees.roots.iter().map(|&root| Source::Original(root)).collect(),
            keys: FxHashMap::default(),
        };
        let mut originals = vec![(FlatNode::default(), 0u32); trees.nodes.len()];
        for &at in order {
            originals[at] = match trees.nodes[at] {
                Node::Leaf(ref weights) => (FlatNode { threshold: payload(weights) as i64, key: LOWEST, first: 0 }, 0),
                Node::Branch { feature, test, nan_passes, next: [failed, passed] } => {
                    let (ends, first_passes) = ranges(test, &trees.sets);
                    let missing = usize::from(first_passes != (nan_passes || matches!(test, Test::Unequal(_))));
                    let next = if first_passes { [passed, failed] } else { [failed, passed] };
                    let Source::Search(node) = builder.search(feature, &ends, [0, missing], next) else {
                        unreachable!("a test has two ranges or more")
                    };
                    (node, ends.len().ilog2() + 1 + originals[failed].1.max(originals[passed].1))
                }
            };
            ensure!(builder.places.len() < i32::MAX as usize, Unsupported, "the trees have more than 2^31 nodes");
        }
        let node = |(source, place): (Source, u32)| match source {
            Source::Original(at) if originals[at].0.key == LOWEST => FlatNode { first: place, ..originals[at].0 },
            Source::Original(at) => originals[at].0,
            Source::Search(node) => node,
        };
        let mut keys = vec![(0, 0); builder.keys.len()];
        builder.keys.into_iter().for_each(|(key, position)| keys[position as usize - 1] = key);
        let roots = trees.roots.iter().zip(0..).map(|(&root, node)| Root { node, depth: originals[root].1 }).collect();
        Ok(Self { nodes: builder.places.into_iter().zip(0..).map(node).collect(), roots, keys })
    }

    /// The number of features that a sample must have.
    pub fn features(&self) -> usize {
        self.keys.iter().map(|(feature, _)| feature + 1).max().unwrap_or(0)
    }

    /// The number of keys of a sample.
    pub fn width(&self) -> usize {
        1 + self.keys.len()
    }

    /// Writes the keys of the sample whose features `value` gives.
    pub fn write_keys(&self, value: impl Fn(usize) -> f64, keys: &mut [u64]) {
        keys[LOWEST as usize] = i64::MIN as u64;
        for (key, &(feature, if_missing)) in keys[1..].iter_mut().zip(&self.keys) {
            let number = value(feature);
            *key = if number.is_nan() { if_missing } else { rank(number) } as u64;
        }
    }

    /// What the leaves hold that some paths end in. The keys of each path's sample start `stride` after the last one's.
    #[inline(always)]
    pub fn walk(&self, mut at: [u32; PATHS], depth: u32, keys: &[u64], stride: usize) -> [u64; PATHS] {
        for _ in 0..depth {
            let mut keys_read = LOWEST;
            for (path, at) in at.iter_mut().enumerate() {
                let FlatNode { threshold, key, first } = self.nodes[*at as usize];
                *at = first + u32::from(keys[path * stride + key as usize] as i64 > threshold);
                keys_read |= key;
            }
            if keys_read == LOWEST {
                break;
            }
        }
        at.map(|at| self.nodes[at as usize].threshold as u64)
    }
}
