//! Proves that a graph treats the rows of its inputs' first axis apart, so that several runs may be joined into one.
//!
//! It follows where the batch lies in each value. What it does not understand counts as mixing the rows.

use frit_ir::{Dim, Graph, Node, Op, Symbol};
use rustc_hash::FxHashSet;

/// How a value depends on the batch.
#[derive(Clone, PartialEq)]
enum Flow {
    /// On neither its rows nor their number.
    Shared,
    /// Position `i` of this axis depends only on row `i / inner % batch`, and in the same way for every row.
    Rows {
        axis: usize,
        inner: Dim,
    },
    Mixed,
}

struct Analysis<'a> {
    graph: &'a Graph,
    /// The lengths of the inputs' first axes. They are equal, and the first stands for all.
    batch: Vec<Symbol>,
    /// The sizes that are computed from the batch's rows or their number.
    tainted: FxHashSet<Symbol>,
    flows: Vec<Flow>,
}

/// Whether each row of every output depends only on the same row of the inputs, however many rows there are.
pub fn has_independent_rows(graph: &Graph) -> bool {
    let first_axes = graph.inputs().iter().map(|port| graph.shape(port.value).first()?.as_symbol().cloned());
    let Some(batch) = first_axes.collect::<Option<Vec<_>>>().filter(|batch| !batch.is_empty()) else { return false };
    let mut analysis =
        Analysis { graph, batch, tainted: FxHashSet::default(), flows: vec![Flow::Mixed; graph.value_count()] };
    graph.nodes().for_each(|node| analysis.visit(node));
    graph.outputs().iter().all(|port| {
        let is_first = analysis.flows[port.value.index()] == Flow::Rows { axis: 0, inner: Dim::ONE };
        is_first && analysis.per_row(&graph.shape(port.value)[0]) == Some(Dim::ONE)
    })
}

impl Analysis<'_> {
    fn mentions_batch(&self, dim: &Dim) -> bool {
        dim.any_symbol(|symbol| self.batch.contains(symbol) || self.tainted.contains(symbol))
    }

    /// `dim` over the batch, if it is a multiple by something that does not depend on that.
    fn per_row(&self, dim: &Dim) -> Option<Dim> {
        let batch = Dim::from(self.batch[0].clone());
        let unified = dim
            .substitute(&|part| part.as_symbol().filter(|symbol| self.batch.contains(symbol)).map(|_| batch.clone()));
        unified.div_exact(&batch).filter(|rest| !self.mentions_batch(rest))
    }

    /// The one axis of a shape that is a multiple of the batch, and by how much, if no other depends on it.
    fn batch_axis(&self, shape: &[Dim]) -> Option<(usize, Dim)> {
        let mut axes = (0..shape.len()).filter(|&axis| self.mentions_batch(&shape[axis]));
        let axis = axes.next().filter(|_| axes.next().is_none())?;
        Some((axis, self.per_row(&shape[axis])?))
    }

    fn visit(&mut self, node: &Node) {
        let mut reads_batch = false;
        node.op
            .for_each_symbol(&mut |symbol| reads_batch |= self.batch.contains(symbol) || self.tainted.contains(symbol));
        let flows: Vec<_> = node.inputs.iter().map(|input| &self.flows[input.index()]).collect();
        let flow = if let Op::Input(_) = node.op {
            Flow::Rows { axis: 0, inner: Dim::ONE }
        } else if !node.op.is_pure() || flows.contains(&&Flow::Mixed) {
            Flow::Mixed
        } else if !reads_batch
            && flows.iter().all(|flow| **flow == Flow::Shared)
            && node.op.subgraphs().next().is_none()
        {
            Flow::Shared
        } else if node.outputs().len() == 1 {
            self.rows(node, &flows, reads_batch).map_or(Flow::Mixed, |(axis, inner)| Flow::Rows { axis, inner })
        } else {
            Flow::Mixed
        };
        if flow != Flow::Shared {
            self.tainted.extend(node.op.defines().iter().cloned());
        }
        for output in node.outputs() {
            let shape = self.graph.shape(output);
            let fits = match &flow {
                Flow::Rows { axis, inner } => {
                    self.batch_axis(shape).is_some_and(|(at, each)| at == *axis && each.div_exact(inner).is_some())
                }
                _ => !shape.iter().any(|dim| self.mentions_batch(dim)),
            };
            self.flows[output.index()] = if fits { flow.clone() } else { Flow::Mixed };
        }
    }

    /// Where the batch lies in a node's result, if the node keeps its rows apart.
    fn rows(&self, node: &Node, flows: &[&Flow], reads_batch: bool) -> Option<(usize, Dim)> {
        let shape = self.graph.shape(node.output());
        let mut batched = flows
            .iter()
            .filter_map(|flow| if let Flow::Rows { axis, inner } = flow { Some((*axis, inner.clone())) } else { None });
        let Some((axis, inner)) = batched.next() else {
            return match node.op {
                Op::Broadcast(_) => {
                    self.batch_axis(shape).filter(|&(axis, _)| self.graph.shape(node.inputs[0])[axis] == 1)
                }
                _ => None,
            };
        };
        batched.all(|other| other == (axis, inner.clone())).then_some(())?;
        let is_shared = |input: usize| *flows[input] == Flow::Shared;
        let (only_first, rank) = ((1..flows.len()).all(is_shared), shape.len());
        // A shared operand must not have one part for each row.
        let repeats = |input: usize| {
            !is_shared(input) || self.graph.shape(node.inputs[input]).get(axis).is_none_or(|length| *length == 1)
        };
        let broadcasts = (0..flows.len()).all(repeats);
        let stays = match &node.op {
            Op::Broadcast(_) => true,
            Op::Reshape(_) => {
                let stride = Dim::product(&self.graph.shape(node.inputs[0])[axis + 1..]) * inner;
                let (axis, _) = self.batch_axis(shape)?;
                return Some((axis, stride.div_exact(&Dim::product(&shape[axis + 1..]))?));
            }
            _ if reads_batch => false,
            Op::Transpose(order) => return Some((order.iter().position(|&from| from == axis)?, inner)),
            &Op::Gather(along) if is_shared(0) => return Some((along + axis, inner)),
            &Op::Gather(along) if only_first && along < axis => {
                return Some((axis + self.graph.rank(node.inputs[1]) - 1, inner));
            }
            &Op::Gather(along) | &Op::Resample(along) => only_first && along != axis,
            &Op::GatherElements(along) => !is_shared(1) && is_shared(0) == (along == axis),
            Op::Map(_) | Op::CheckIndices(_) => broadcasts,
            &Op::Concat(along) => along != axis && !(0..flows.len()).any(is_shared),
            Op::Slice { axis: along, .. } | Op::ArgReduce { axis: along, .. } | Op::Scan { axis: along, .. } => {
                *along != axis
            }
            Op::Softmax { axis: along, .. } | Op::TopK { axis: along, .. } => *along != axis,
            Op::Reduce { axes, .. } | Op::Normalize { axes, .. } => !axes.contains(&axis),
            Op::Pad { pads, .. } => only_first && pads[axis] == (Dim::ZERO, Dim::ZERO),
            Op::MatMul if axis + 2 >= rank => is_shared(usize::from(axis + 2 == rank)),
            Op::MatMul | Op::Attention(_) => axis + 2 < rank && broadcasts,
            Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => only_first && axis == 0,
            Op::Custom { operator, .. } => operator.by_rows().is_some() && only_first && axis == 0,
            _ => false,
        };
        stays.then_some((axis, inner))
    }
}

#[cfg(test)]
mod tests {
    use frit_ir::{Binary, DType, Reduction, Result, TensorType, Value};

    use super::*;

    #[test]
    fn only_graphs_that_keep_rows_apart_are_proven() {
        type Body = fn(&mut Graph, Value, Dim) -> Result<Value>;
        fn regrouped(g: &mut Graph, x: Value, batch: Dim, back: [Dim; 2], order: [usize; 2]) -> Result<Value> {
            let flat = g.transpose(x, &[1, 0]).and_then(|columns| g.reshape(columns, &[batch * 4]))?;
            g.reshape(flat, &back).and_then(|x| g.transpose(x, &order))
        }
        let cases: [(bool, Body); 12] = [
            (true, |g, x, _| g.softmax(x, 1)),
            (false, |g, x, _| g.softmax(x, 0)),
            (true, |g, x, _| g.reduce(Reduction::Max, x, &[1]).and_then(|most| g.binary(Binary::Div, x, most))),
            (false, |g, x, _| g.reduce(Reduction::Max, x, &[0, 1]).and_then(|most| g.binary(Binary::Div, x, most))),
            (true, |g, x, _| g.fill(1f32, &[4.into(), 3.into()]).and_then(|weights| g.matmul(x, weights))),
            (false, |g, x, _| {
                g.transpose(x, &[1, 0]).and_then(|columns| g.matmul(x, columns)).and_then(|pairs| g.matmul(pairs, x))
            }),
            (true, |g, x, batch| regrouped(g, x, batch.clone(), [4.into(), batch], [1, 0])),
            (false, |g, x, batch| regrouped(g, x, batch.clone(), [batch, 4.into()], [0, 1])),
            (false, |g, x, _| g.reverse(x, 0)),
            (true, |g, x, batch| g.fill(1f32, &[batch, 2.into()]).and_then(|ones| g.concat(&[x, ones], 1))),
            (false, |g, _, batch| g.apply(Op::Iota(batch), &[])),
            (false, |g, x, batch| {
                g.size(&batch)
                    .and_then(|count| g.cast(count, DType::F32))
                    .and_then(|count| g.binary(Binary::Div, x, count))
            }),
        ];
        for (expected, body) in cases {
            let (mut graph, batch) = (Graph::new(), Dim::from(Symbol::Input("batch".into())));
            let x = graph.input("x", TensorType::new(DType::F32, [batch.clone(), 4.into()])).unwrap();
            let y = body(&mut graph, x, batch).unwrap();
            graph.output("y", y);
            assert_eq!(has_independent_rows(&graph), expected, "{graph}");
        }
    }
}
