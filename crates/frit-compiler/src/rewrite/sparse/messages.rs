//! Takes the gathers and the elementwise work that make messages into the reduction that reads them.

use frit_ir::{Dim, ExprBuilder, Graph, Message, Node, Op, Reduction, Reg, Result, Value};
use rustc_hash::FxHashMap;

use super::{Sparse, fusion_kind, unbroadcast, without};
use crate::analysis::{FusionKind, Obstacle, Opportunity, Work};
use crate::regroup::reshape_operand;
use crate::rewrite::rewriter::{Pass, rebuild};
use crate::uses::Uses;

/// The most nodes in one message, which bounds the registers and the operands that a kernel needs.
const MAX_MEMBERS: usize = 24;
/// From this width on, a value that has several readers is computed again for each, rather than stored for each edge.
const WIDE: usize = 16;

/// A value of the old graph, as the message sees it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Place {
    value: Value,
    /// The axis along which the entries pick from it.
    axis: usize,
    /// The shape that its other axes take, which broadcasts to that of one message.
    frame: Vec<Dim>,
    /// The order of a sort, if the entries are those of the value rearranged by one.
    order: Option<Value>,
    /// The indices that the value's rows are gathered by, before that.
    indices: Option<Value>,
}

/// A message, found by walking back from the tensor that holds all of them.
struct Trace<'a> {
    graph: &'a Graph,
    uses: &'a Uses<'a>,
    frame: Vec<Dim>,
    builder: ExprBuilder,
    known: FxHashMap<Place, Reg>,
    operands: Vec<Place>,
    /// The nodes that the message takes in, from last to first.
    members: Vec<&'a Node>,
}

impl<'a> Trace<'a> {
    fn of(graph: &'a Graph, uses: &'a Uses<'a>, messages: Value) -> Result<(Self, Message)> {
        let frame = graph.shape(messages)[1..].to_vec();
        let place = Place { value: messages, axis: 0, frame: frame.clone(), order: None, indices: None };
        let (builder, known) = Default::default();
        let mut trace = Self { graph, uses, frame, builder, known, operands: Vec::new(), members: Vec::new() };
        let result = trace.visit(place)?;
        let gathered = trace.operands.iter().map(|place| trace.is_gathered(place)).collect();
        let message = Message { expr: trace.builder.finish(result), gathered };
        Ok((trace, message))
    }

    /// Whether the operands together have the messages' shape, rather than one that broadcasts to it.
    fn is_whole(&self) -> bool {
        let spans = |axis: usize| self.frame[axis] == 1 || self.operands.iter().any(|place| place.frame[axis] != 1);
        let varies =
            |place: &Place| place.order.or(place.indices).is_some() || self.graph.shape(place.value)[place.axis] != 1;
        (0..self.frame.len()).all(spans) && self.operands.iter().any(varies)
    }

    /// A narrow operand, such as a weight for each edge, is put in order ahead, once for all the layers that read it.
    fn is_gathered(&self, place: &Place) -> bool {
        place.indices.is_some() || place.order.is_some() && place.frame == self.frame
    }

    fn visit(&mut self, place: Place) -> Result<Reg> {
        if let Some(&reg) = self.known.get(&place) {
            return Ok(reg);
        }
        let is_open = place.indices.is_none() && place.frame == self.frame && self.members.len() < MAX_MEMBERS;
        let inner = if is_open { self.inputs(&place) } else { None };
        let node = self.graph.producer(place.value);
        let reg = match inner {
            Some(places) => {
                self.members.push(node);
                let args = places.into_iter().map(|place| self.visit(place)).collect::<Result<Vec<_>>>()?;
                if let Op::Map(expr) = &node.op { self.builder.inline(expr, &args)? } else { args[0] }
            }
            None => {
                self.operands.push(place.clone());
                self.builder.arg(self.operands.len() - 1, self.graph.dtype(place.value))
            }
        };
        self.known.insert(place, reg);
        Ok(reg)
    }

    /// The places that `place` is made from, if the message can take its node in.
    fn inputs(&self, place: &Place) -> Option<Vec<Place>> {
        let (graph, axis) = (self.graph, place.axis);
        let (node, shape) = (graph.producer(place.value), graph.shape(place.value));
        (shape[axis] != 1).then_some(())?;
        let moved = |axis| Some(vec![Place { value: node.inputs[0], axis, ..place.clone() }]);
        let operand = |&value: &Value| {
            let (value, whole) = (unbroadcast(graph, value), without(shape, axis));
            let frame = reshape_operand(&without(graph.shape(value), axis), &whole, &place.frame)?;
            let order = place.order.filter(|_| graph.shape(value)[axis] != 1);
            Some(Place { value, axis, frame, order, indices: None })
        };
        match &node.op {
            Op::Map(_) if self.may_compute(place.value) => node.inputs.iter().map(operand).collect(),
            Op::Broadcast(_) if unbroadcast(graph, place.value) != place.value => Some(vec![operand(&place.value)?]),
            Op::Reshape(_) => {
                let (from, before) = (graph.shape(node.inputs[0]), Dim::product(&shape[..axis]));
                moved((0..from.len()).find(|&at| from[at] == shape[axis] && Dim::product(&from[..at]) == before)?)
            }
            Op::Transpose(order) if order.iter().filter(|&&from| from != order[axis]).is_sorted() => moved(order[axis]),
            &Op::Gather(from) => {
                let &[value, indices] = &node.inputs[..] else { return None };
                let is_along =
                    (from..from + graph.rank(indices)).contains(&axis) && graph.ty(indices).count() == shape[axis];
                let table = is_along.then(|| Place { value, axis: from, ..place.clone() })?;
                // What a sort rearranges has a row for each edge, so nothing is computed more often by taking it in too.
                Some(vec![match graph.producer(indices).op {
                    Op::SortEdges(_)
                        if place.order.is_none()
                            && graph.shape(value)[from] == shape[axis]
                            && graph.producer(indices).output() != indices =>
                    {
                        Place { order: Some(indices), ..table }
                    }
                    _ => Place { indices: Some(indices), ..table },
                }])
            }
            _ => None,
        }
    }

    /// Whether to compute a map's result for each message, rather than read it from memory.
    fn may_compute(&self, value: Value) -> bool {
        let is_wide = Dim::product(&self.frame).as_usize().is_none_or(|width| width >= WIDE);
        let takes_in = |(_, reader): (usize, &Node)| {
            matches!(reader.op, Op::Map(_) | Op::Gather(_) | Op::Reduce { .. } | Op::SegmentReduce(_))
        };
        self.uses.only_reader(value).is_some()
            || is_wide && !self.uses.is_output(value) && self.uses.readers(value).all(takes_in)
    }

    fn saving(&self) -> Work {
        let stored = self.members.iter().filter(|node| !node.op.is_view());
        stored.map(|node| Work::storing(self.graph.ty(node.output()))).sum()
    }

    /// Adds the message's inputs to the new graph.
    fn emit(&self, pass: &mut Pass<'_>) -> Result<Vec<Value>> {
        let mut inputs = Vec::new();
        for place in &self.operands {
            let (value, length) = (pass.moved(place.value)?, self.graph.shape(place.value)[place.axis].clone());
            let table = pass.move_axis(value, place.axis, 0)?;
            let table = pass.reshape(table, &[&[length], &place.frame[..]].concat())?;
            let mut vector = |value: Value| pass.moved(value).and_then(|value| pass.flatten(value));
            match (place.indices.map(&mut vector).transpose()?, place.order.map(&mut vector).transpose()?) {
                (Some(indices), Some(order)) => inputs.extend([table, pass.emit(Op::Gather(0), &[indices, order])?]),
                (None, Some(order)) if !self.is_gathered(place) => {
                    inputs.push(pass.emit(Op::Gather(0), &[table, order])?)
                }
                (indices, order) => inputs.extend([table].into_iter().chain(indices).chain(order)),
            }
        }
        Ok(inputs)
    }
}

/// Whether `node` sums a map's result over its last axis, and has another.
fn sums_columns(graph: &Graph, node: &Node) -> bool {
    let Op::Reduce { kind: Reduction::Sum, axes } = &node.op else { return false };
    let x = node.inputs[0];
    graph.rank(x) > 1 && axes[..] == [graph.rank(x) - 1] && matches!(graph.producer(x).op, Op::Map(_))
}

/// Whether the graph may have anything for [`fuse`].
pub fn applies(graph: &Graph) -> bool {
    graph.nodes().any(|node| matches!(node.op, Op::SegmentReduce(_)) || sums_columns(graph, node))
}

pub fn fuse(graph: Graph, sparse: Sparse<'_>) -> Result<Graph> {
    let uses = Uses::new(&graph);
    let mut chosen = FxHashMap::default();
    for (_, node) in uses.live_nodes() {
        let is_reduction = matches!(node.op, Op::SegmentReduce(_)) || sums_columns(&graph, node);
        if is_reduction && graph.dtype(node.output()).is_float() {
            chosen.extend(choose(&graph, &uses, node, sparse)?.map(|choice| (node.output(), choice)));
        }
    }
    if chosen.is_empty() {
        drop(chosen);
        return Ok(graph);
    }
    rebuild(&graph, &[], sparse.options, |pass, node| {
        let Some((trace, op)) = node.outputs().next().and_then(|result| chosen.get(&result)) else { return Ok(None) };
        let offsets = node.inputs.get(1).map(|&offsets| pass.moved(offsets)).transpose()?;
        let inputs: Vec<_> = offsets.into_iter().chain(trace.emit(pass)?).collect();
        pass.credit(trace.members.iter().rev().copied().filter(|node| !node.op.is_view()).chain([node]));
        pass.emit(op.clone(), &inputs).map(Some)
    })
}

/// The fused operator that takes the place of a reduction, if one does.
fn choose<'a>(
    graph: &'a Graph,
    uses: &'a Uses<'a>,
    node: &'a Node,
    sparse: Sparse<'_>,
) -> Result<Option<(Trace<'a>, Op)>> {
    let (trace, message) = Trace::of(graph, uses, node.inputs[0])?;
    let (kind, action, op) = match node.op {
        _ if !trace.is_whole() => return Ok(None),
        Op::SegmentReduce(kind) => {
            sparse.planner.assume_edges(&graph.shape(node.inputs[0])[0], &graph.shape(node.output())[0]);
            (fusion_kind(kind, &message), "reduce the messages without storing them", Op::Aggregate { kind, message })
        }
        _ if !message.gathered.contains(&true) => return Ok(None),
        _ => (FusionKind::SparseDense, "sum gathered rows without storing them", Op::MessageSums(message)),
    };
    let has_kernel = sparse.target.has_kernel(&op, graph.dtype(node.output()));
    let members: Vec<_> = trace.members.iter().rev().copied().filter(|node| !node.op.is_view()).collect();
    // With nothing to take in, this is only another spelling, which later passes know. A constant is no part of a run.
    let taken = match members.is_empty() || graph.is_constant(node.output()) {
        true => has_kernel,
        false => {
            let opportunity = Opportunity::new(kind, action, members.into_iter().chain([node]), trace.saving());
            sparse.planner.decide(opportunity.unless(!has_kernel, Obstacle::NoKernel))
        }
    };
    Ok(taken.then_some((trace, op)))
}
