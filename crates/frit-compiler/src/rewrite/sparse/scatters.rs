//! Turns scatters that combine whole rows into segment reductions, over edges that are sorted once.

use frit_ir::{Dim, Expr, Graph, Node, Op, Reduction, Result, Value};
use rustc_hash::FxHashMap;

use super::{Sparse, unbroadcast, without};
use crate::analysis::{FusionKind, Obstacle, Opportunity, Work};
use crate::rewrite::elementwise;
use crate::rewrite::rewriter::{Pass, rebuild};
use crate::uses::Uses;

const ACTION: &str = "sort the edges once, and reduce each row in place of a scatter";

/// A scatter with one index for each slice of its updates.
#[derive(Clone, Copy)]
struct RowScatter<'a> {
    node: &'a Node,
    axis: usize,
    /// The indices, in any shape.
    targets: Value,
    combine: Option<Reduction>,
    /// The one update that all edges carry, if they do. It broadcasts to the result.
    uniform: Option<Value>,
}

impl<'a> RowScatter<'a> {
    /// Nothing if `node` is not worth a thought, and an obstacle if it combines but can't be converted.
    fn of(graph: &Graph, node: &'a Node, sparse: Sparse<'_>) -> Option<Result<Self, Obstacle>> {
        let (Op::Scatter { axis, combine } | Op::ScatterElements { axis, combine }) = node.op else { return None };
        let &[base, indices, updates] = &node.inputs[..] else { return None };
        let same = unbroadcast(graph, updates);
        let repeats = graph.rank(same) == graph.rank(base) && same != updates && graph.shape(same)[axis] == 1;
        let uniform = (repeats && combine != Some(Reduction::Product)).then_some(same);
        (!graph.is_constant(node.output()) && graph.dtype(base).is_float() && (combine.is_some() || uniform.is_some()))
            .then_some(())?;

        let mut targets = indices;
        if let Op::ScatterElements { .. } = node.op {
            targets = unbroadcast(graph, indices);
            let whole_rows = graph.ty(targets).count() == graph.shape(indices)[axis]
                && graph.shape(targets)[axis] == graph.shape(indices)[axis]
                && without(graph.shape(indices), axis) == without(graph.shape(base), axis);
            if !whole_rows {
                return combine.map(|_| Err(Obstacle::ColumnsDisagree));
            }
        } else if graph.rank(indices) != 1 && uniform.is_some() {
            return None;
        }
        while let Node { op: Op::Reshape(_), inputs, .. } = graph.producer(targets) {
            targets = inputs[0];
        }
        Some(match sparse.can_aggregate(combine.unwrap_or(Reduction::Sum), graph.dtype(base)) {
            true => Ok(Self { node, axis, targets, combine, uniform }),
            false => Err(Obstacle::NoKernel),
        })
    }

    fn rows<'g>(&self, graph: &'g Graph) -> &'g Dim {
        &graph.shape(self.node.inputs[0])[self.axis]
    }

    /// A scatter reads and writes a row for each edge, and needs its updates stored. A reduction only reads.
    fn saving(&self, graph: &Graph, uses: &Uses<'_>) -> Work {
        let (updates, entries) = (self.node.inputs[2], graph.ty(self.targets).count());
        let width = Dim::product(&without(graph.shape(self.node.output()), self.axis));
        let writes = Work::gathering(&entries, &width, graph.dtype(updates).size());
        let fuses =
            matches!(graph.producer(updates).op, Op::Map(_) | Op::Gather(_)) && uses.only_reader(updates).is_some();
        if fuses { writes + Work::storing(graph.ty(updates)) } else { writes }
    }
}

pub fn sort(graph: Graph, sparse: Sparse<'_>) -> Result<Graph> {
    let chosen = choose(&graph, sparse);
    if chosen.is_empty() {
        return Ok(graph);
    }
    rebuild(&graph, &[elementwise::split, elementwise::identities], sparse.options, |pass, node| {
        node.outputs().next().and_then(|result| chosen.get(&result)).map(|scatter| convert(pass, scatter)).transpose()
    })
}

/// The scatters to convert, by their results. Those with the same indices share a sort, so they are decided together.
fn choose<'a>(graph: &'a Graph, sparse: Sparse<'_>) -> FxHashMap<Value, RowScatter<'a>> {
    let (uses, planner) = (Uses::new(graph), sparse.planner);
    let (mut families, mut numbers) = (Vec::<Vec<RowScatter<'_>>>::new(), FxHashMap::default());
    for (_, node) in uses.live_nodes() {
        match RowScatter::of(graph, node, sparse) {
            Some(Ok(scatter)) => {
                let number = *numbers.entry((scatter.targets, scatter.rows(graph))).or_insert(families.len());
                families.resize_with(families.len().max(number + 1), Vec::new);
                families[number].push(scatter);
            }
            Some(Err(obstacle)) => {
                let saving = Work::storing(graph.ty(node.inputs[2]));
                planner.decide(Opportunity::new(FusionKind::GraphDense, ACTION, [node], saving).unless(true, obstacle));
            }
            None => {}
        }
    }
    // Writing one value at some places, as a mask is made, is no message passing unless others share its indices.
    families.retain(|family| family.iter().any(|scatter| scatter.combine.is_some()));
    families.retain(|family| {
        let (targets, rows) = (family[0].targets, family[0].rows(graph));
        let entries = graph.ty(targets).count();
        planner.assume_edges(&entries, rows);
        let sorted_ahead = graph.is_constant(targets) && rows.as_const().is_some();
        let sorting = if sorted_ahead { Work::default() } else { Work::sorting(&entries, rows) };
        let saving = family.iter().map(|scatter| scatter.saving(graph, &uses)).sum::<Work>() - sorting;
        planner.decide(Opportunity::new(
            FusionKind::GraphDense,
            ACTION,
            family.iter().map(|scatter| scatter.node),
            saving,
        ))
    });
    families.into_iter().flatten().map(|scatter| (scatter.node.output(), scatter)).collect()
}

fn convert(pass: &mut Pass<'_>, scatter: &RowScatter<'_>) -> Result<Value> {
    let (axis, rows) = (scatter.axis, scatter.rows(pass.old));
    let (base, targets) = (pass.moved(scatter.node.inputs[0])?, pass.moved(scatter.targets)?);
    let [offsets, order] = pass.sort_edges(targets, rows)?;
    if let Some(update) = scatter.uniform {
        let update = pass.moved(update)?;
        return by_degree(pass, scatter, [base, update, offsets]);
    }
    let kind = scatter.combine.unwrap_or(Reduction::Sum);
    let (updates, mut shape) = (pass.moved(scatter.node.inputs[2])?, pass.shape(base));
    shape[axis] = pass.graph.ty(order).count();
    let updates = pass.reshape(updates, &shape)?;
    let updates = pass.move_axis(updates, axis, 0)?;
    let sorted = pass.emit(Op::Gather(0), &[updates, order])?;
    let reduced = pass.emit(Op::SegmentReduce(kind), &[sorted, offsets])?;
    let reduced = pass.move_axis(reduced, 0, axis)?;
    pass.binary(kind.binary(), reduced, base)
}

/// When all edges carry the same update, a row's result follows from their number.
fn by_degree(pass: &mut Pass<'_>, scatter: &RowScatter<'_>, [base, update, offsets]: [Value; 3]) -> Result<Value> {
    let (rows, dtype) = (scatter.rows(pass.old), pass.graph.dtype(base));
    let degrees = pass.degrees(offsets, rows)?;
    let mut shape = vec![Dim::ONE; pass.graph.rank(base)];
    shape[scatter.axis] = rows.clone();
    let degrees = pass.reshape(degrees, &shape)?;
    let expr = Expr::build(&[dtype, dtype, pass.graph.dtype(degrees)], |e, args| {
        let (base, update, degree) = (args[0], args[1], e.cast(args[2], dtype));
        let reached = match scatter.combine {
            None => update,
            Some(Reduction::Sum) => e.mul(degree, update).and_then(|total| e.add(total, base))?,
            Some(kind) => e.binary(kind.binary(), base, update)?,
        };
        let has_edges = e.lt(0.0, degree)?;
        e.select(has_edges, reached, base)
    })?;
    pass.emit(Op::Map(expr), &[base, update, degrees])
}
