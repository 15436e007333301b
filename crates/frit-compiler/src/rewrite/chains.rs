//! Collapses a matmul by one constant and then another into a matmul by their product.

use frit_ir::{Binary, DType, Dim, Expr, Graph, Node, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::legality::{Legal, Legality, is_ordinary_shift, mixes_signs, require};
use super::matmuls::per_channel;
use super::range::Range;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::uses::Uses;

/// A matmul by a constant, and the constant for each column that is added to its variable side first.
#[derive(Clone, Copy)]
struct Link {
    constant: Value,
    bias: Option<Value>,
}

/// A variable matrix times one constant after another.
struct Chain {
    /// The position of the constants among the matmuls' inputs.
    side: usize,
    variable: Value,
    links: Vec<Link>,
    /// The range of the terms of the constants' matmul, once there are two.
    terms: Option<Range>,
}

/// The position of the constant, if `node` multiplies a variable matrix and a constant one.
fn constant_side(graph: &Graph, node: &Node) -> Option<usize> {
    let &[a, b] = &node.inputs[..] else { return None };
    let fits = node.op == Op::MatMul && graph.rank(a) == 2 && graph.dtype(a) == DType::F32;
    (fits && graph.is_constant(a) != graph.is_constant(b)).then(|| usize::from(graph.is_constant(b)))
}

/// The matmul that `value` is, or that it adds a bias to, and that bias.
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
pub fn collapse(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    let chains = choose(graph, options, planner);
    rebuild(graph, &[], options, |pass, node| {
        let chain = node.outputs().next().and_then(|result| chains.get(&result));
        chain.filter(|chain| chain.links.len() > 1).map(|chain| chain.emit(pass)).transpose()
    })
}

/// The chains, by the value that each ends with.
fn choose(graph: &Graph, options: &Options, planner: &FusionPlanner) -> FxHashMap<Value, Chain> {
    let (uses, legality) = (Uses::new(graph), Legality::new(graph, &options.limits));
    // Whether a value is computed from numbers of fewer bits, which a back end may keep as they are.
    let mut compact = vec![false; graph.value_count()];
    let (mut chains, mut starts) = (FxHashMap::<Value, Chain>::default(), FxHashMap::default());
    for (_, node) in uses.live_nodes() {
        let from_compact = node.inputs.iter().any(|input| compact[input.index()]);
        node.outputs().for_each(|value| compact[value.index()] = from_compact || graph.dtype(value).bits() < 32);
        let Some(side) = constant_side(graph, node) else { continue };
        let (between, constant) = (node.inputs[1 - side], node.inputs[side]);
        let extended = product_before(graph, between, side).and_then(|(product, bias)| {
            let (chain, link) = (chains.get(&product)?, Link { constant, bias });
            let first = chain.links[0].constant;
            let length = |value, axis: usize| &graph.shape(value)[if side == 1 { axis } else { 1 - axis }];
            let [rows, depth] = [0, 1].map(|axis| length(chain.variable, axis));
            let [middle, columns] = [0, 1].map(|axis| length(constant, axis));
            let work = |depth: &Dim, columns: &Dim| Work::product([rows, depth, columns], DType::F32.size());
            let saving = work(depth, middle) + work(middle, columns) - work(depth, columns);
            let adds_arithmetic = planner.estimate(&saving).flops < 0.0;
            let is_shared = [product, between].iter().any(|&value| uses.only_reader(value).is_none());
            let action = "multiply the constants of a chain ahead";
            let opportunity = Opportunity::new(FusionKind::DenseDense, action, [graph.producer(product), node], saving)
                .unless(is_shared, Obstacle::SharedValue)
                .unless(adds_arithmetic, Obstacle::MoreArithmetic)
                .unless(compact[first.index()] || compact[constant.index()], Obstacle::CompactWeights);
            let mut terms = None;
            planner
                .decide_if_legal(opportunity, || {
                    terms = Some(chain.terms_with(link, middle, &legality)?);
                    match chain.links.len() {
                        1 => *starts.entry((first, constant, side)).or_insert_with(|| chain.may_start(link, &legality)),
                        _ => Ok(()),
                    }
                })
                .then_some(())?;
            let mut chain = chains.remove(&product)?;
            chain.links.push(link);
            Some(Chain { terms, ..chain })
        });
        let alone = || Chain { side, variable: between, links: vec![Link { constant, bias: None }], terms: None };
        chains.insert(node.output(), extended.unwrap_or_else(alone));
    }
    chains
}

impl Chain {
    /// The range of the terms with one more link, which sums over `middle`, if all that is multiplied ahead fits `f32`.
    fn terms_with(&self, link: Link, middle: &Dim, legality: &Legality<'_>) -> Result<Range, Obstacle> {
        let of = |value| legality.ranges.of(value);
        let (terms, factors) = (self.terms.unwrap_or_else(|| of(self.links[0].constant)), of(link.constant));
        link.bias.map_or(Ok(()), |bias| is_ordinary_shift(of(bias), terms))?;
        // The headroom is for a bias, which may be larger than the weights.
        let sums = terms.times(factors).summed(middle.as_usize().unwrap_or(usize::MAX) as f64);
        require(terms.multiplies_safely(factors) && !sums.summed(1e6).infinite, Obstacle::OutOfRange)?;
        Ok(Range { smallest: terms.smallest * factors.smallest, ..sums })
    }

    /// Once the first matmul has rounded and the second has turned infinities into NaNs, later ones can do no better.
    fn may_start(&self, second: Link, legality: &Legality<'_>) -> Legal {
        let first = self.links[0].constant;
        legality.rounds(first, self.side)?;
        let (inputs, outputs) = (legality.lines(first, 1 - self.side)?, legality.lines(second.constant, self.side)?);
        require(mixes_signs(&inputs, &outputs), Obstacle::SignsOfInfinity)
    }

    fn emit(&self, pass: &mut Pass<'_>) -> Result<Value> {
        let multiply = |pass: &mut Pass<'_>, a, b| pass.emit(Op::MatMul, &if self.side == 1 { [a, b] } else { [b, a] });
        let (mut constant, mut bias) = (pass.moved(self.links[0].constant)?, None);
        for link in &self.links[1..] {
            if let Some(own) = link.bias {
                let own = pass.moved(own)?;
                bias = Some(with_bias(pass, own, bias)?);
            }
            let factors = pass.moved(link.constant)?;
            constant = multiply(pass, constant, factors)?;
            bias = bias.map(|bias| multiply(pass, bias, factors)).transpose()?;
        }
        let variable = pass.moved(self.variable)?;
        let result = multiply(pass, variable, constant).and_then(|product| with_bias(pass, product, bias))?;
        // An infinite input gives an infinity here, and NaN in the model. `0 y + y` gives that NaN back.
        let restore = Expr::build(&[DType::F32], |e, y| e.mul(y[0], 0.0).and_then(|zero| e.add(zero, y[0])))?;
        pass.emit(Op::Map(restore), &[result])
    }
}

fn with_bias(pass: &mut Pass<'_>, x: Value, bias: Option<Value>) -> Result<Value> {
    bias.map_or(Ok(x), |bias| pass.binary(Binary::Add, x, bias))
}
