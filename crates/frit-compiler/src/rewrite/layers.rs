//! Joins consecutive matmuls by small weights, and the maps between them, into one [`Op::Layers`].
//!
//! No row needs another, so a device can take each through all the layers without storing it. Layers that are alike have
//! their weights stacked, which lets a kernel loop over them.

use frit_ir::{Dim, Expr, Graph, Layer, Node, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::rewriter::{Pass, rebuild};
use crate::analysis::{FusionKind, FusionPlanner, Opportunity, Work};
use crate::uses::Uses;
use crate::{Options, Target};

/// The most layers that are not alike in one node. Each adds to its kernel's length and to its buffers.
const MOST_KINDS: usize = 6;

/// One matmul, with the map after it if there is one.
struct Link<'a> {
    product: &'a Node,
    last: &'a Node,
    layer: Layer,
    /// The weight, and then the operands.
    inputs: Vec<Value>,
}

pub fn join(graph: Graph, target: &dyn Target, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    if graph.nodes().filter(|node| is_small_product(&graph, target, node)).count() < 2 {
        return Ok(graph);
    }
    let uses = Uses::new(&graph);
    // The chains so far, by the value that each ends with. A chain is its runs of layers that are alike.
    let mut chains: FxHashMap<Value, Vec<Vec<Link<'_>>>> = FxHashMap::default();
    for (_, product) in uses.live_nodes().filter(|(_, node)| is_small_product(&graph, target, node)) {
        let (link, left) = (Link::new(&graph, &uses, target, product)?, product.inputs[0]);
        let is_own = |(_, reader): (usize, &Node)| std::ptr::eq(reader, product) || std::ptr::eq(reader, link.last);
        let is_private = !uses.is_output(left) && uses.readers(left).all(is_own) && !link.inputs.contains(&left);
        let repeats = |runs: &[Vec<Link<'_>>]| runs.last().is_some_and(|run| link.repeats(&graph, run));
        let continues = is_private && chains.get(&left).is_some_and(|runs| repeats(runs) || runs.len() < MOST_KINDS);
        let mut runs = if continues { chains.remove(&left).unwrap_or_default() } else { Vec::new() };
        let (end, is_repeat) = (link.last.output(), repeats(&runs));
        match runs.last_mut().filter(|_| is_repeat) {
            Some(run) => run.push(link),
            None => runs.push(vec![link]),
        }
        chains.insert(end, runs);
    }
    rebuild(&graph, &[], options, |pass, node| {
        let Some(runs) = node.outputs().next().and_then(|value| chains.get(&value)) else { return Ok(None) };
        let links = || runs.iter().flatten();
        let nodes = || links().flat_map(|link| [link.product, link.last]);
        let saving = links().skip(1).map(|link| Work::storing(graph.ty(link.product.inputs[0]))).sum();
        let opportunity = Opportunity::new(FusionKind::DenseDense, "keep rows on chip between layers", nodes(), saving);
        if links().count() < 2 || !planner.decide(opportunity) {
            return Ok(None);
        }
        let mut inputs = vec![pass.moved(runs[0][0].product.inputs[0])?];
        for run in runs {
            for position in 0..run[0].inputs.len() {
                inputs.push(stack(pass, run, position)?);
            }
        }
        pass.credit(nodes());
        pass.emit(Op::Layers(runs.iter().map(|run| run[0].layer.clone()).collect()), &inputs).map(Some)
    })
}

fn is_small_product(graph: &Graph, target: &dyn Target, node: &Node) -> bool {
    let (Op::MatMul, &[left, weight]) = (&node.op, &node.inputs[..]) else { return false };
    graph.is_constant(weight) && !graph.is_constant(left) && target.joins_layers(graph.ty(left), graph.ty(weight))
}

impl<'a> Link<'a> {
    fn new(graph: &Graph, uses: &Uses<'a>, target: &dyn Target, product: &'a Node) -> Result<Self> {
        let (left, result) = (product.inputs[0], product.output());
        let map = uses.only_reader(result).and_then(|map| match &map.op {
            Op::Map(expr) if graph.ty(map.output()) == graph.ty(result) && target.runs_as_epilogue(expr) => {
                Some((map, expr.clone(), &map.inputs[..]))
            }
            _ => None,
        });
        let alone = [result];
        let (last, expr, args) = map.unwrap_or((product, Expr::identity(graph.dtype(result)), &alone));
        // A left side of another width can still broadcast, and is then an operand like any other.
        let mut order = vec![result, if graph.ty(left) == graph.ty(result) { left } else { result }];
        for arg in args {
            if !order.contains(arg) {
                order.push(*arg);
            }
        }
        let dtypes: Vec<_> = order.iter().map(|&arg| graph.dtype(arg)).collect();
        let finish = Expr::build(&dtypes, |builder, regs| {
            let reg = |arg| order.iter().position(|other| other == arg).map(|position| regs[position]);
            builder.inline(&expr, &args.iter().filter_map(reg).collect::<Vec<_>>())
        })?;
        let inputs = [&product.inputs[1..], &order[2..]].concat();
        Ok(Self { product, last, layer: Layer { finish, operands: inputs.len() - 1 }, inputs })
    }

    /// Whether it does what the layers of `run` do, with inputs that are theirs or can be stacked on theirs.
    fn repeats(&self, graph: &Graph, run: &[Self]) -> bool {
        let stacks = |(&own, &other): (&Value, &Value)| {
            own == other || graph.ty(own) == graph.ty(other) && graph.is_constant(own) && graph.is_constant(other)
        };
        self.layer == run[0].layer && self.inputs.iter().zip(&run[0].inputs).all(stacks)
    }
}

/// One input of all the layers of `run`, along a new first axis. An operand that they share is there once.
fn stack(pass: &mut Pass<'_>, run: &[Link<'_>], position: usize) -> Result<Value> {
    let is_shared = position > 0 && run.iter().all(|link| link.inputs[position] == run[0].inputs[position]);
    let mut parts = Vec::new();
    for link in &run[..if is_shared { 1 } else { run.len() }] {
        let part = pass.moved(link.inputs[position])?;
        let shape = [vec![Dim::ONE], pass.shape(part)].concat();
        parts.push(pass.reshape(part, &shape)?);
    }
    if let [part] = parts[..] { Ok(part) } else { pass.emit(Op::Concat(0), &parts) }
}
