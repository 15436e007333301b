//! Collapses a product with one constant and then another into a product with one.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::products::per_channel;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, Obstacle, Opportunity, Planner, Work};

/// A variable matrix times a constant one, plus perhaps a constant for each column. All are values of the new graph.
#[derive(Clone, Copy)]
struct Chain {
    /// The position of the constant among the product's inputs.
    side: usize,
    variable: Value,
    constant: Value,
    bias: Option<Value>,
    /// Whether the constant is computed from numbers of fewer bits, which a back end may keep as they are.
    compact: bool,
}

impl Chain {
    /// `a` and `b` as the inputs of a product, with `b` on the constant's side.
    fn inputs(&self, a: Value, b: Value) -> [Value; 2] {
        if self.side == 1 { [a, b] } else { [b, a] }
    }
}

/// The position of the constant, if `node` multiplies a variable matrix and a constant one.
fn constant_side(graph: &Graph, node: &Node) -> Option<usize> {
    let &[a, b] = &node.inputs[..] else { return None };
    let fits = node.op == Op::MatMul && graph.rank(a) == 2 && graph.dtype(a) == DType::F32;
    (fits && graph.is_constant(a) != graph.is_constant(b)).then(|| usize::from(graph.is_constant(b)))
}

/// The product that `value` is, or that it adds a bias to, and that bias.
fn product_before(graph: &Graph, value: Value, side: usize) -> Option<(Value, Option<Value>)> {
    let (node, is_link) = (graph.producer(value), |value| constant_side(graph, graph.producer(value)) == Some(side));
    if is_link(value) {
        return Some((value, None));
    }
    let product = node.inputs.iter().copied().find(|&input| side == 1 && is_link(input))?;
    per_channel(graph, node, product)
        .filter(|(function, _)| *function == Binary::Add)
        .map(|(_, bias)| (product, Some(bias)))
}

/// Whether the graph has anything for [`collapse`].
pub fn has_chain(graph: &Graph) -> bool {
    graph.nodes().any(|node| {
        constant_side(graph, node).is_some_and(|side| product_before(graph, node.inputs[1 - side], side).is_some())
    })
}

/// Turns `(x A + a) B` into `x (A B) + a B`, and `B (A x)` into `(B A) x`, where that is less work.
pub fn collapse(graph: &Graph, options: &Options, planner: &Planner) -> Result<Graph> {
    let mut compact = vec![false; graph.value_count()];
    let mut chains: FxHashMap<Value, Chain> = FxHashMap::default();
    rebuild(graph, &[], options, |pass, node| {
        let from_compact = node.inputs.iter().any(|input| compact[input.index()]);
        node.outputs().for_each(|value| compact[value.index()] = from_compact || graph.dtype(value).bits() < 32);
        let Some(side) = constant_side(graph, node) else { return Ok(None) };
        let (between, constant) = (node.inputs[1 - side], node.inputs[side]);
        let (variable, compact) = (pass.moved(between)?, compact[constant.index()]);
        let own = Chain { side, variable, constant: pass.moved(constant)?, bias: None, compact };
        chains.insert(node.output(), own);

        let Some((product, bias)) = product_before(graph, between, side) else { return Ok(None) };
        let mut first = chains[&product];
        let length = |value, axis: usize| &pass.graph.shape(value)[if side == 1 { axis } else { 1 - axis }];
        let [rows, depth] = [0, 1].map(|axis| length(first.variable, axis));
        let [middle, columns] = [0, 1].map(|axis| length(own.constant, axis));
        let work = |depth: &Dim, columns: &Dim| Work::product([rows, depth, columns], DType::F32.size());
        let saving = work(depth, middle) + work(middle, columns) - work(depth, columns);
        let adds_arithmetic = planner.estimate(&saving).flops < 0.0;
        let opportunity = Opportunity::new(
            FusionKind::DenseDense,
            "multiply the constants of a chain ahead",
            [graph.producer(product), node],
            saving,
        )
        .unless([product, between].iter().any(|&value| pass.uses.only_reader(value).is_none()), Obstacle::SharedValue)
        .unless(adds_arithmetic, Obstacle::MoreArithmetic)
        .unless(first.compact || own.compact, Obstacle::CompactWeights);
        if !planner.decide(opportunity) {
            return Ok(None);
        }
        if let Some(bias) = bias {
            let bias = pass.moved(bias)?;
            first.bias = Some(with_bias(pass, bias, first.bias)?);
        }
        let constant = pass.emit(Op::MatMul, &first.inputs(first.constant, own.constant))?;
        let bias = first.bias.map(|bias| pass.emit(Op::MatMul, &[bias, own.constant])).transpose()?;
        chains.insert(node.output(), Chain { constant, bias, ..first });
        let result = pass.emit(Op::MatMul, &first.inputs(first.variable, constant))?;
        with_bias(pass, result, bias).map(Some)
    })
}

fn with_bias(pass: &mut Pass<'_>, x: Value, bias: Option<Value>) -> Result<Value> {
    bias.map_or(Ok(x), |bias| pass.binary(Binary::Add, x, bias))
}
