//! Slice pushdown: computes only the rows that a slice keeps.
//!
//! A classifier reads one token of its last layer, and a language model may need only the last one's scores. Everything
//! between that slice and the keys and values of the last attention works row by row, and can skip the other rows.

use frit_ir::{Dim, Graph, MAX_RANK, Node, Op, Result, Value};

use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::regroup::regroup;
use crate::uses::Uses;

/// The positions `start..start + len` in every `period` of an axis. There are several periods where axes were merged.
#[derive(Clone, Debug, PartialEq)]
struct Part {
    axis: usize,
    period: Dim,
    start: Dim,
    len: Dim,
}

impl Part {
    /// What `node` keeps of its input, if it is a slice that most likely drops at least half.
    fn kept_by(graph: &Graph, node: &Node) -> Option<Self> {
        let Op::Slice { axis, start, len, step: 1 } = &node.op else { return None };
        let (period, kept) = (graph.shape(node.inputs[0])[*axis].clone(), len.as_usize()?);
        let is_small = kept > 0 && period.as_usize().is_none_or(|period| kept <= period / 2);
        // A start that depends on data may not be known yet where the rows are computed.
        (is_small && !start.depends_on_data()).then(|| Self {
            axis: *axis,
            period,
            start: start.clone(),
            len: len.clone(),
        })
    }

    /// The same positions along an axis of `shape`, if that is made of whole periods.
    fn along(&self, axis: usize, shape: &[Dim]) -> Option<Self> {
        // Cutting the part out may take one more axis.
        shape[axis].div_exact(&self.period).filter(|_| shape.len() < MAX_RANK).map(|_| Self { axis, ..self.clone() })
    }

    /// The number of periods in `shape`, which has whole ones.
    fn periods(&self, shape: &[Dim]) -> Dim {
        shape[self.axis].div_exact(&self.period).unwrap_or(Dim::ONE)
    }

    /// The shape of this part of a value.
    fn of_shape(&self, shape: &[Dim]) -> Vec<Dim> {
        let mut narrow = shape.to_vec();
        narrow[self.axis] = self.periods(shape) * &self.len;
        narrow
    }

    /// Cuts it out of a value of the old graph.
    fn cut(&self, pass: &mut Pass<'_>, value: Value) -> Result<Value> {
        let (shape, whole) = (pass.old.shape(value), pass.moved(value)?);
        let slice = |axis| Op::Slice { axis, start: self.start.clone(), len: self.len.clone(), step: 1 };
        if shape[self.axis] == self.period {
            return pass.emit(slice(self.axis), &[whole]);
        }
        let split =
            [&shape[..self.axis], &[self.periods(shape), self.period.clone()], &shape[self.axis + 1..]].concat();
        let split = pass.reshape(whole, &split)?;
        let kept = pass.emit(slice(self.axis + 1), &[split])?;
        pass.reshape(kept, &self.of_shape(shape))
    }
}

/// A node that gives only a part of its result.
struct Pushed {
    part: Part,
    /// What it reads of each input, or nothing for all of it.
    reads: Vec<Option<Part>>,
}

/// What `node` reads of each input to give `part` of its result, unless its positions along that axis depend on each
/// other. The columns of a matmul are left whole, so that its weights stay as they are.
fn reads(graph: &Graph, node: &Node, part: &Part) -> Option<Vec<Option<Part>>> {
    let (axis, result) = (part.axis, graph.shape(node.output()));
    let input = |position: usize| graph.shape(node.inputs[position]);
    // The inputs at the positions that `shares` accepts have the result's axis, or repeat along it.
    let alike = |shares: &dyn Fn(usize) -> bool| {
        let read = |position: usize| match shares(position).then(|| &input(position)[axis]) {
            Some(length) if *length == result[axis] => Some(Some(part.clone())),
            Some(length) if *length != 1 => None,
            _ => Some(None),
        };
        (0..node.inputs.len()).map(read).collect()
    };
    let (is_batch, is_rows) = (axis + 2 < result.len(), axis + 2 == result.len());
    match &node.op {
        Op::Map(_) | Op::Broadcast(_) => alike(&|_| true),
        Op::Normalize { axes, .. } | Op::Reduce { axes, .. } if !axes.contains(&axis) => alike(&|_| true),
        Op::Softmax { axis: along, .. } | Op::Concat(along) if *along != axis => alike(&|_| true),
        Op::MatMul | Op::Int8MatMul | Op::Attention { .. } if is_batch => alike(&|_| true),
        Op::MatMul if is_rows => alike(&|position| position == 0),
        Op::Linear(settings) if is_rows && !settings.has_experts => alike(&|position| position == 0),
        Op::Int8MatMul if is_rows => alike(&|position| matches!(position, 0 | 2)),
        Op::Attention { .. } if is_rows => alike(&|position| matches!(position, 0 | 3..)),
        Op::Transpose(order) => Some(vec![Some(part.along(order[axis], input(0))?)]),
        // Periods survive the splitting and merging of axes that are outside them.
        Op::Reshape(_) => {
            let group = regroup(input(0), result).into_iter().find(|group| group.to.contains(&axis))?;
            result[axis + 1..group.to.end].iter().all(|dim| *dim == 1).then_some(())?;
            let innermost = group.from.rev().find(|&axis| input(0)[axis] != 1)?;
            Some(vec![Some(part.along(innermost, input(0))?)])
        }
        _ => None,
    }
}

/// For each value, how it is narrowed, if it is.
fn plan(graph: &Graph) -> Vec<Option<Pushed>> {
    let uses = Uses::new(graph);
    // Nothing until a value's first reader is seen, and then the part that all its readers so far agree on, if any.
    let mut wanted: Vec<Option<Option<Part>>> = vec![None; graph.value_count()];
    let mut narrowed = Vec::from_iter((0..graph.value_count()).map(|_| None));
    graph.outputs().iter().for_each(|port| wanted[port.value.index()] = Some(None));
    for (_, node) in uses.live_nodes().rev() {
        let result = node.outputs().next().filter(|&result| node.outputs().len() == 1 && !graph.is_constant(result));
        let part = result.and_then(|result| wanted[result.index()].take().flatten());
        let narrow = part.and_then(|part| Some(Pushed { reads: reads(graph, node, &part)?, part }));
        for (position, input) in node.inputs.iter().enumerate() {
            let read = narrow.as_ref().map_or_else(|| Part::kept_by(graph, node), |node| node.reads[position].clone());
            let agrees = wanted[input.index()].as_ref().is_none_or(|others| *others == read);
            wanted[input.index()] = Some(read.filter(|_| agrees));
        }
        if let Some(result) = result {
            narrowed[result.index()] = narrow;
        }
    }
    // A slice that reaches no matmul would only part a map from the step that it is the epilogue of.
    for (_, node) in uses.live_nodes() {
        let is_product = matches!(node.op, Op::MatMul | Op::Int8MatMul | Op::Linear(_) | Op::Attention { .. });
        if !is_product && node.inputs.iter().all(|input| narrowed[input.index()].is_none()) {
            node.outputs().for_each(|result| narrowed[result.index()] = None);
        }
    }
    narrowed
}

/// Moves each slice up through the work of which it is the only reader.
pub fn push_down_slices(graph: Graph, options: &Options) -> Result<Graph> {
    if graph.nodes().all(|node| Part::kept_by(&graph, node).is_none()) {
        return Ok(graph);
    }
    let plan = plan(&graph);
    if plan.iter().all(Option::is_none) {
        return Ok(graph);
    }
    let mut parts: Vec<Option<Value>> = vec![None; graph.value_count()];
    rebuild(&graph, &[], options, |pass, node| {
        let Some(Pushed { part, reads }) = node.outputs().next().and_then(|result| plan[result.index()].as_ref())
        else {
            // Any other reader of a narrowed value is the slice that asked for it.
            return Ok(node.inputs.first().and_then(|input| parts[input.index()]));
        };
        let operand = |(&input, read): (&Value, &Option<Part>)| match (parts[input.index()], read) {
            (Some(narrow), _) => Ok(narrow),
            (None, Some(read)) => read.cut(pass, input),
            (None, None) => pass.moved(input),
        };
        let operands: Vec<_> = node.inputs.iter().zip(reads).map(operand).collect::<Result<_>>()?;
        let shape = part.of_shape(graph.shape(node.output()));
        let narrow = match node.op {
            Op::Reshape(_) => operands[0],
            Op::Broadcast(_) => pass.broadcast(operands[0], &shape)?,
            _ => pass.emit(node.op.clone(), &operands)?,
        };
        parts[node.output().index()] = Some(pass.reshape(narrow, &shape)?);
        Ok(None)
    })
}
