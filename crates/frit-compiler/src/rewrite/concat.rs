//! Respells concatenations so that each value is a part of only one, and can therefore be computed in place.

use frit_ir::{Graph, Op, Result, Value};
use rustc_hash::FxHashMap;

use super::rewriter::{Rewriter, rebuild};
use crate::Options;

/// Whether `graph` has anything for [`share_parts`] to do.
pub fn has_many_parts(graph: &Graph) -> bool {
    graph.nodes().any(|node| matches!(node.op, Op::Concat(_)) && node.inputs.len() > 2)
}

/// A concatenation that continues an earlier one, as in a densely connected block, takes that as its first part.
pub fn share_parts(graph: &Graph, options: &Options) -> Result<Graph> {
    // The latest concatenation that starts with each value, along each axis.
    let mut latest: FxHashMap<(Value, usize), Value> = FxHashMap::default();
    rebuild(graph, &[rejoin_slices], options, |pass, node| {
        let (&Op::Concat(axis), Some(&first)) = (&node.op, node.inputs.first()) else { return Ok(None) };
        let earlier = latest.insert((first, axis), node.output());
        let continued = earlier.and_then(|earlier| {
            let rest = node.inputs.strip_prefix(&graph.producer(earlier).inputs[..])?;
            Some([&[earlier], rest].concat())
        });
        let Some(parts) = continued else { return Ok(None) };
        let parts: Vec<_> = parts.into_iter().map(|part| pass.moved(part)).collect::<Result<_>>()?;
        pass.emit(Op::Concat(axis), &parts).map(Some)
    })
}

/// Parts that are neighboring slices of one value become one slice, which is often all of it.
fn rejoin_slices(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let &Op::Concat(axis) = op else { return Ok(None) };
    let as_slice = |r: &Rewriter<'_>, part: Value| match r.as_view(part)? {
        (Op::Slice { axis: along, start, len, step: 1 }, source) if along == axis => Some((source, start, len)),
        _ => None,
    };
    let mut parts: Vec<Value> = Vec::with_capacity(inputs.len());
    for &part in inputs {
        match parts.last().and_then(|&last| as_slice(r, last)).zip(as_slice(r, part)) {
            Some(((source, start, len), (other, next, more))) if source == other && &start + &len == next => {
                parts.pop();
                parts.push(r.emit(Op::Slice { axis, start, len: &len + &more, step: 1 }, &[source])?);
            }
            _ => parts.push(part),
        }
    }
    (parts.len() < inputs.len()).then(|| r.emit(op.clone(), &parts)).transpose()
}
