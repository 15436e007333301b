//! Whether reordering float arithmetic changes only its rounding.
//!
//! A product by trained weights rounds each term, so any order of the sums around it has the same error bound (Higham,
//! *Accuracy and Stability of Numerical Algorithms*, chapter 3). A product by weights such as 1 and -1 may be exact, and
//! must stay where the model has it. Each check gives the [`Obstacle`] that the analysis reports.

use std::cell::RefCell;

use frit_ir::{Graph, Limits, Op, Tensor, Value, eval};
use rustc_hash::{FxHashMap, FxHashSet};

use super::int8_matmul::uncast;
use super::range::{Range, Ranges, floats};
use crate::Weight;
use crate::analysis::Obstacle;
use crate::regroup::regroup;

/// The most elements of a computed constant that are worked out to look at them.
const MAX_EVALUATED: usize = 1 << 16;
/// A factor that moves past a sum may change the size of the values in between by this much.
const MODERATE: f64 = (1 << 20) as f64;
/// A shift that is this many times the largest weight is there to cancel something, or to round it away.
const LARGE_SHIFT: f64 = (1 << 16) as f64;
/// So is one of this size, whatever the weights: adding it rounds an `f32` to an integer.
const ROUNDING_SHIFT: f64 = (1 << 22) as f64;
/// A sum that moves before a matmul is scaled down to this share of the largest weight.
const HEADROOM: f64 = 1.0 / (1 << 10) as f64;

/// The outcome of a check.
pub type Legal = Result<(), Obstacle>;

pub fn require(condition: bool, otherwise: Obstacle) -> Legal {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// A constant's elements, and where one of its axes lies among them.
pub struct Lines {
    tensor: Tensor,
    axis: usize,
}

impl Lines {
    /// The number of positions along the axis, and the number of elements from one to the next.
    fn layout(&self) -> (usize, usize) {
        let shape = self.tensor.shape();
        (shape[self.axis].max(1), shape[self.axis + 1..].iter().product::<usize>().max(1))
    }

    /// For each position along the axis, its elements. Those of a matrix are in the order of its other axis.
    pub fn to_vecs(&self) -> Vec<Vec<f32>> {
        let (count, inner) = self.layout();
        let (elements, mut lines) = (floats(&self.tensor), vec![Vec::new(); count]);
        for (run, position) in elements.chunks_exact(inner).zip((0..count).cycle()) {
            lines[position].extend(run.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        }
        lines
    }

    /// Whether some weight is 1 or -1, or a third of some line's weights are integers or have at most 8 significant bits.
    fn may_multiply_exactly(&self) -> bool {
        let (count, inner) = self.layout();
        let magnitude = |bytes: &[u8; 4]| i32::from_le_bytes(*bytes) & i32::MAX;
        let is_small_integer = |weight: f32| weight < ROUNDING_SHIFT as f32 && weight as i32 as f32 == weight;
        let vote = |bytes: &[u8; 4]| match magnitude(bytes) {
            0 => 0,
            bits if bits == 1f32.to_bits() as i32 => 1 << 30,
            bits if bits & 0xffff == 0 || is_small_integer(f32::from_bits(bits as u32)) => 2,
            _ => -1i64,
        };
        let (elements, mut votes) = (floats(&self.tensor), vec![0; count]);
        for block in elements.chunks_exact(count * inner) {
            match inner {
                1 => votes.iter_mut().zip(block).for_each(|(votes, weight)| *votes += vote(weight)),
                _ => votes.iter_mut().zip(block.chunks_exact(inner)).for_each(|(votes, run)| {
                    *votes += run.iter().map(vote).sum::<i64>();
                }),
            }
        }
        votes.into_iter().any(|votes| votes > 0)
    }
}

/// The checks, on the values of one graph.
pub struct Legality<'a> {
    graph: &'a Graph,
    limits: &'a Limits,
    pub ranges: Ranges<'a>,
    rounding: RefCell<FxHashMap<(Value, usize), Legal>>,
}

impl<'a> Legality<'a> {
    pub fn new(graph: &'a Graph, limits: &'a Limits) -> Self {
        Self { graph, limits, ranges: Ranges::new(graph), rounding: RefCell::default() }
    }

    /// The elements of a constant. A weight that is only transposed, reshaped or widened is not copied.
    pub fn lines(&self, mut value: Value, mut axis: usize) -> Result<Lines, Obstacle> {
        let graph = self.graph;
        require(graph.is_constant(value), Obstacle::UnknownWeights)?;
        loop {
            let node = graph.producer(value);
            axis = match &node.op {
                Op::Constant(literal) => return Ok(Lines { tensor: literal.0.clone(), axis }),
                Op::Transpose(order) => order[axis],
                Op::Reshape(shape) => {
                    let groups = regroup(graph.shape(node.inputs[0]), shape);
                    match groups.into_iter().find(|group| group.to == (axis..axis + 1) && group.from.len() == 1) {
                        Some(group) => group.from.start,
                        None => break,
                    }
                }
                _ if uncast(graph, value).is_some_and(|from| graph.dtype(from).bits() < graph.dtype(value).bits()) => {
                    axis
                }
                _ => break,
            };
            value = node.inputs[0];
        }
        let is_small = graph.ty(value).count().as_usize().is_some_and(|count| count <= MAX_EVALUATED);
        let tensor = is_small.then(|| self.evaluate(value)).flatten().ok_or(Obstacle::UnknownWeights)?;
        Ok(Lines { tensor, axis })
    }

    /// A constant's value, unless that takes more than elementwise work and copies.
    pub fn evaluate(&self, value: Value) -> Option<Tensor> {
        let graph = self.graph.is_constant(value).then(|| Weight::of(self.graph, value).graph().ok()).flatten()?;
        let is_cheap =
            |op: &Op| op.is_view() || matches!(op, Op::Constant(_) | Op::Map(_) | Op::Concat(_) | Op::CheckIndices(_));
        let is_cheap = graph.nodes().all(|node| is_cheap(&node.op));
        is_cheap.then(|| eval::evaluate(&graph, &[], self.limits).ok()?.pop()).flatten()
    }

    /// Requires that a product by `weights`, whose outputs lie along `axis`, rounds its terms.
    pub fn rounds(&self, weights: Value, axis: usize) -> Legal {
        let check = || require(!self.lines(weights, axis)?.may_multiply_exactly(), Obstacle::ExactProduct);
        *self.rounding.borrow_mut().entry((weights, axis)).or_insert_with(check)
    }

    /// Requires that `weights` can move past a sum: they are finite, and change no size so much that it would overflow.
    pub fn distributes(&self, weights: Value) -> Legal {
        require(self.graph.is_constant(weights), Obstacle::UnknownWeights)?;
        let range = self.ranges.of(weights);
        is_moderate(range).and(require(range.largest >= MODERATE.recip(), Obstacle::OutOfRange))
    }

    /// A power of two to multiply `x` by, and to divide `weights` by, when a sum of `x` moves before their matmul.
    ///
    /// Small weights keep the model's own sum finite where `x` holds no-data markers such as `-f32::MAX`. This keeps the moved
    /// one finite too, and changes no rounding.
    pub fn headroom(&self, x: Value, weights: Value) -> f64 {
        let may_overflow = self.ranges.of(x).largest > f64::from(f32::MAX) / MODERATE / MODERATE;
        let scale = (self.ranges.of(weights).largest * HEADROOM).log2().floor().exp2();
        if may_overflow { scale.min(1.0) } else { 1.0 }
    }
}

/// Requires a factor that is finite and not huge.
pub fn is_moderate(factor: Range) -> Legal {
    require(!factor.infinite && factor.largest <= MODERATE, Obstacle::OutOfRange)
}

/// Requires that a `shift` of a product by `weights` can be scaled ahead, or merged with another.
pub fn is_ordinary_shift(shift: Range, weights: Range) -> Legal {
    require(!shift.infinite, Obstacle::OutOfRange)?;
    require(shift.largest <= (LARGE_SHIFT * weights.largest).min(ROUNDING_SHIFT), Obstacle::LargeShift)
}

/// Whether an infinite `x` makes all of its row of `(x A) B` NaN, given the rows of `A` and the columns of `B`.
///
/// It gives infinities with the signs of a row of `A`. They meet with both signs unless a column of `B` has that row's
/// signs, or the opposite ones.
pub fn mixes_signs(rows: &Lines, columns: &Lines) -> bool {
    let patterns = |lines: &Lines| {
        let pattern = |line: Vec<f32>| line.iter().map(|weight| (*weight < 0.0) != (line[0] < 0.0)).collect();
        lines.to_vecs().into_iter().map(pattern).collect::<FxHashSet<Vec<bool>>>()
    };
    patterns(rows).is_disjoint(&patterns(columns))
}
