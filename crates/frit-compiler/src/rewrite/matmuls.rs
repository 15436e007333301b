//! Moves work from a run into the weights of its matmuls and convolutions.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::elementwise::{Single, Term, number};
use super::legality::{Legal, Legality, is_ordinary_shift, require};
use super::range::Range;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::uses::Uses;

/// The most scales and shifts that are folded into one matmul, which bounds the work of checking them.
const MAX_FOLDED: usize = 16;

/// The axis of the weights that numbers the result's channels, if `node` is a matmul with constant weights.
fn channel_axis(graph: &Graph, node: &Node) -> Option<usize> {
    let &[x, w] = &node.inputs[..] else { return None };
    (graph.is_constant(w) && !graph.is_constant(x) && graph.dtype(w) == DType::F32).then_some(())?;
    match node.op {
        Op::Conv { .. } => Some(0),
        Op::MatMul | Op::ConvTranspose { groups: 1, .. } => Some(graph.rank(w) - 1),
        _ => None,
    }
}

/// The function and the constant, if `node` combines `x`, in that order, with a constant for each of its channels.
pub(super) fn per_channel(graph: &Graph, node: &Node, x: Value) -> Option<(Binary, Value)> {
    let Single::Binary(function, Term::Value(a), Term::Value(b)) = Single::from_node(&node.op, &node.inputs)? else {
        return None;
    };
    let constant = if a == x { b } else { function.commutes().then_some(a)? };
    let (channels, leading) = graph.shape(constant).split_last()?;
    let fits = leading.iter().all(|dim| *dim == 1) && graph.shape(x).last() == Some(channels);
    (fits && graph.is_constant(constant)).then_some((function, constant))
}

/// A matmul and a bias, in the new graph, and what has been folded into them.
struct Affine<'a> {
    /// The matmul in the old graph.
    product: &'a Node,
    axis: usize,
    weights: Value,
    bias: Option<Value>,
    /// Each function and its constant in the old graph, first to last.
    folded: Vec<(Binary, Value)>,
}

impl Affine<'_> {
    /// Requires that folding all of `self.folded` changes only the rounding.
    fn check(&self, legality: &Legality<'_>) -> Legal {
        let original = self.product.inputs[1];
        legality.rounds(original, self.axis)?;
        let (mut weights, mut bias) = (legality.ranges.of(original), Range::of_number(0.0));
        for &(function, constant) in &self.folded {
            is_ordinary_shift(bias, weights)?;
            let constant = legality.ranges.of(constant);
            if matches!(function, Binary::Add | Binary::Sub) {
                bias = bias.plus(constant);
                continue;
            }
            let factors = if function == Binary::Div { constant.reciprocal() } else { constant };
            require(weights.multiplies_safely(factors), Obstacle::OutOfRange)?;
            (weights, bias) = (weights.times(factors), bias.times(factors));
        }
        require(!weights.infinite && !bias.infinite, Obstacle::OutOfRange)
    }
}

/// Folds scales and shifts of each channel, as a batch normalization leaves them, into the weights and one bias.
pub fn fold_channel_scales(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    let mut pending: FxHashMap<Value, Affine<'_>> = FxHashMap::default();
    rebuild(graph, &[], options, |pass, node| {
        if let Some(axis) = channel_axis(graph, node) {
            let (product, weights) = (graph.producer(node.output()), pass.moved(node.inputs[1])?);
            pending.insert(node.output(), Affine { product, axis, weights, bias: None, folded: Vec::new() });
            return Ok(None);
        }
        let found = node.inputs.iter().find_map(|&input| {
            let affine = pending.remove(&input).filter(|_| pass.uses.only_reader(input).is_some())?;
            Some((affine, per_channel(graph, node, input)?))
        });
        let Some((mut affine, (function, constant))) = found else { return Ok(None) };
        let scales = matches!(function, Binary::Mul | Binary::Div);
        if !scales && !matches!(function, Binary::Add | Binary::Sub) || affine.folded.len() == MAX_FOLDED {
            return Ok(None);
        }
        affine.folded.push((function, constant));
        // A first shift is the bias itself, and leaves nothing to fold.
        if scales || affine.bias.is_some() {
            let (action, saving) = ("fold into the weights and the bias", Work::flops(1.0, graph.shape(node.output())));
            let opportunity = Opportunity::new(FusionKind::Elementwise, action, [node], saving);
            if !planner.decide_if_legal(opportunity, || affine.check(&pass.legality)) {
                return Ok(None);
            }
        }
        let constant = pass.moved(constant)?;
        affine.bias = match (function, affine.bias) {
            (_, Some(bias)) => Some(pass.binary(function, bias, constant)?),
            (Binary::Add, None) => Some(constant),
            (Binary::Sub, None) => Some(pass.with_number(Binary::Mul, constant, -1.0)?),
            (_, None) => None,
        };
        if scales {
            let mut shape = vec![Dim::ONE; pass.graph.rank(affine.weights)];
            shape[affine.axis] = pass.graph.ty(constant).count();
            let factors = pass.reshape(constant, &shape)?;
            affine.weights = pass.binary(function, affine.weights, factors)?;
        }
        let x = pass.moved(affine.product.inputs[0])?;
        let product = pass.emit(affine.product.op.clone(), &[x, affine.weights])?;
        let result = affine.bias.map_or(Ok(product), |bias| pass.binary(Binary::Add, product, bias))?;
        pending.insert(node.output(), affine);
        Ok(Some(result))
    })
}

/// A matmul that shares its left side with others, and the bias that is added to it.
struct Sibling<'a> {
    product: &'a Node,
    bias: Option<Value>,
    result: Value,
}

/// The matmuls of `x` that can become one. Those with more than a bias after them keep that as their epilogue instead,
/// unless they are so narrow that storing them costs less than reading `x` again.
fn siblings<'a>(graph: &'a Graph, uses: &Uses<'a>, x: Value) -> Vec<Sibling<'a>> {
    let sibling = |(_, product): (usize, &'a Node)| {
        (product.op == Op::MatMul && graph.rank(x) == 2 && channel_axis(graph, product).is_some()).then_some(())?;
        let biased =
            uses.only_reader(product.output()).and_then(|map| match per_channel(graph, map, product.output())? {
                (Binary::Add, bias) => Some((Some(bias), map.output())),
                _ => None,
            });
        let (bias, result) = biased.unwrap_or((None, product.output()));
        let [depth, columns] = [x, result].map(|value| graph.shape(value)[1].as_usize());
        let is_narrow = depth.zip(columns).is_some_and(|(depth, columns)| columns < depth / 3);
        let keeps_epilogue = !is_narrow && uses.readers(result).all(|(_, reader)| matches!(reader.op, Op::Map(_)));
        (!keeps_epilogue).then_some(Sibling { product, bias, result })
    };
    uses.readers(x).filter_map(sibling).collect()
}

/// Makes one wide matmul of those that share their left side, such as attention's queries, keys and values.
pub fn merge_siblings(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    let mut slices: FxHashMap<Value, Value> = FxHashMap::default();
    let mut seen = vec![false; graph.value_count()];
    rebuild(graph, &[], options, |pass, node| {
        if node.op == Op::MatMul && !std::mem::replace(&mut seen[node.inputs[0].index()], true) {
            let family = siblings(graph, pass.uses, node.inputs[0]);
            let pays = || {
                let saving = (Work::touching(graph.ty(node.inputs[0])) + Work::steps(1.0)) * (family.len() - 1) as f64;
                let products = family.iter().map(|sibling| sibling.product);
                planner.decide(Opportunity::new(
                    FusionKind::DenseDense,
                    "merge products that share their left side",
                    products,
                    saving,
                ))
            };
            if family.len() > 1 && pays() {
                slices.extend(merge(pass, node.inputs[0], &family)?);
                pass.graph.set_origin(node.origin.clone());
            }
        }
        Ok(node.outputs().next().and_then(|output| slices.remove(&output)))
    })
}

/// Adds the wide matmul, and gives the slice of it that stands for each sibling's result.
fn merge(pass: &mut Pass<'_>, x: Value, family: &[Sibling<'_>]) -> Result<Vec<(Value, Value)>> {
    let old = pass.old;
    let width = |sibling: &Sibling<'_>| old.shape(sibling.result)[1].clone();
    pass.credit(family.iter().map(|sibling| sibling.product));
    let weights: Vec<_> = family.iter().map(|sibling| pass.moved(sibling.product.inputs[1])).collect::<Result<_>>()?;
    // Weights that are stored transposed are joined as they lie, which copies whole rows.
    let stored = |&weight: &Value| matches!(pass.as_view(weight), Some((Op::Transpose(_), _)));
    let order = if weights.iter().all(stored) { [1, 0] } else { [0, 1] };
    let weights: Vec<_> = weights.into_iter().map(|weight| pass.transpose(weight, &order)).collect::<Result<_>>()?;
    let weights = pass.emit(Op::Concat(order[1]), &weights)?;
    let inputs = [pass.moved(x)?, pass.transpose(weights, &order)?];
    let mut wide = pass.emit(Op::MatMul, &inputs)?;
    if family.iter().any(|sibling| sibling.bias.is_some()) {
        let bias = |sibling: &Sibling<'_>| match sibling.bias {
            Some(bias) => pass.moved(bias),
            None => number(pass, (-0f32).into(), 2).and_then(|zero| pass.broadcast(zero, &[Dim::ONE, width(sibling)])),
        };
        let biases: Vec<_> = family.iter().map(bias).collect::<Result<_>>()?;
        let biases = pass.emit(Op::Concat(1), &biases)?;
        wide = pass.binary(Binary::Add, wide, biases)?;
    }
    let mut end = Dim::ZERO;
    let slice = |sibling: &Sibling<'_>| {
        let (start, len) = (end.clone(), width(sibling));
        end = &start + &len;
        Ok((sibling.result, pass.emit(Op::Slice { axis: 1, start, len, step: 1 }, &[wide])?))
    };
    family.iter().map(slice).collect()
}
