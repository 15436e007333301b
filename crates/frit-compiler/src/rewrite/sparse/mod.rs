//! Sparse and graph work. It has one form: gathers, elementwise work on each entry, then a segment reduction.
//!
//! [`densified`] and [`scatters`] bring other spellings to that form, [`edges`] moves what is not elementwise out of
//! it, [`messages`] makes one operator of it, and [`products`] orders that against the dense matmuls beside it,
//! and joins them.

mod densified;
mod edges;
mod messages;
mod scatters;
mod spmm;

use frit_ir::{Binary, DType, Dim, Expr, Graph, Instr, Message, Node, Op, Reduction, Result, Value};

use super::elementwise::{Single, Term};
use super::rewriter::Rewriter;
use crate::analysis::{FusionKind, FusionPlanner};
use crate::uses::Uses;
use crate::{Options, Target};

/// What each of these passes takes.
#[derive(Clone, Copy)]
pub struct Sparse<'a> {
    pub target: &'a dyn Target,
    pub options: &'a Options,
    pub planner: &'a FusionPlanner,
    pub may_store_f16: bool,
}

impl Sparse<'_> {
    /// Finds message passing, in a graph whose maps have one instruction each.
    pub fn recognize(self, mut graph: Graph) -> Result<Graph> {
        if densified::applies(&graph) {
            graph = densified::keep_sparse(&graph, self)?;
        }
        if graph.nodes().any(|node| matches!(node.op, Op::Scatter { .. } | Op::ScatterElements { .. })) {
            graph = scatters::sort(graph, self)?;
        }
        graph = edges::move_to_nodes(graph, self)?;
        if messages::applies(&graph) { messages::fuse(graph, self) } else { Ok(graph) }
    }

    /// Puts each aggregation before or after the matmul beside it, and makes one matmul of that and another that is
    /// added to it.
    pub fn reorder(self, graph: Graph) -> Result<Graph> {
        if aggregates(&graph) { spmm::pair(&spmm::reorder(&graph, self)?, self) } else { Ok(graph) }
    }

    /// Joins aggregations to the matmuls that follow them, in a graph whose maps are fused.
    pub fn join(self, graph: Graph) -> Result<Graph> {
        if aggregates(&graph) { spmm::join(&graph, self) } else { Ok(graph) }
    }

    /// Whether the device can sort edges, and aggregate stored messages in this way.
    fn can_aggregate(self, kind: Reduction, dtype: DType) -> bool {
        let message = Message { expr: Expr::identity(dtype), gathered: vec![true] };
        dtype.is_float()
            && self.target.has_kernel(&Op::SortEdges(Dim::ONE), DType::I64)
            && self.target.has_kernel(&Op::Aggregate { kind, message }, dtype)
    }
}

fn aggregates(graph: &Graph) -> bool {
    graph.nodes().any(|node| matches!(node.op, Op::Aggregate { .. }))
}

/// A sum of gathered rows times stored values is a sparse matrix's matmul. Anything else is a graph's.
fn fusion_kind(kind: Reduction, message: &Message) -> FusionKind {
    let is_product = matches!(message.expr.instrs(), [_, _, (Instr::Binary(Binary::Mul, ..), _)]);
    let has_values = matches!(message.gathered[..], [true, false] | [false, true]);
    if kind == Reduction::Sum && is_product && has_values { FusionKind::SparseDense } else { FusionKind::GraphDense }
}

/// The matmul of matrices that gives `value`, and any row that is added to it. Each of those has one reader.
fn biased_product<'a>(graph: &'a Graph, uses: &Uses<'_>, value: Value) -> Option<(&'a Node, Option<Value>)> {
    let product = |value: Value| {
        let node = uses.only_reader(value).map(|_| graph.producer(value));
        node.filter(|node| node.op == Op::MatMul && graph.rank(value) == 2 && !graph.is_constant(value))
    };
    let Some(Single::Binary(Binary::Add, Term::Value(a), Term::Value(b))) = Single::of(graph, value) else {
        return Some((product(value)?, None));
    };
    uses.only_reader(value)?;
    [(a, b), (b, a)].into_iter().find_map(|(sums, bias)| {
        let is_row = graph.shape(sums) == graph.shape(value) && graph.shape(bias).first() == Some(&Dim::ONE);
        Some((product(sums).filter(|_| is_row)?, Some(bias)))
    })
}

/// `items` without the one at `axis`.
fn without(items: &[Dim], axis: usize) -> Vec<Dim> {
    [&items[..axis], &items[axis + 1..]].concat()
}

impl Rewriter<'_> {
    fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut order: Vec<_> = (0..self.graph.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    fn flatten(&mut self, x: Value) -> Result<Value> {
        self.reshape(x, &[self.graph.ty(x).count()])
    }

    /// The offsets and the order of [`Op::SortEdges`]. Equal sorts become one node.
    fn sort_edges(&mut self, targets: Value, rows: &Dim) -> Result<[Value; 2]> {
        let targets = self.flatten(targets)?;
        let outputs: Vec<_> = self.add(Op::SortEdges(rows.clone()), &[targets])?.outputs().collect();
        Ok([outputs[0], outputs[1]])
    }

    /// The number of entries in each of the `rows` that `offsets` delimits.
    fn degrees(&mut self, offsets: Value, rows: &Dim) -> Result<Value> {
        let mut part = |start: Dim| self.emit(Op::Slice { axis: 0, start, len: rows.clone(), step: 1 }, &[offsets]);
        let (starts, ends) = (part(Dim::ZERO)?, part(Dim::ONE)?);
        self.binary(Binary::Sub, ends, starts)
    }

    /// A vector as the first axis of a tensor of rank `rank`.
    fn column(&mut self, vector: Value, rank: usize) -> Result<Value> {
        let mut shape = self.shape(vector);
        shape.resize(rank, Dim::ONE);
        self.reshape(vector, &shape)
    }
}

/// The input of the broadcast that gives `value`, if that only repeats axes of length 1. Otherwise `value`.
fn unbroadcast(graph: &Graph, value: Value) -> Value {
    let node = graph.producer(value);
    let Op::Broadcast(shape) = &node.op else { return value };
    let repeats = graph.shape(node.inputs[0]).iter().zip(shape).all(|(from, to)| *from == 1 || from == to);
    if repeats { node.inputs[0] } else { value }
}
