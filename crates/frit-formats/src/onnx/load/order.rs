//! Puts a graph's nodes in running order, and finds what it reads from outside.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use frit_ir::{Result, bail, ensure};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::onnx::syntax::{Body, Node};

/// Sorts `body.nodes`, marks those that are needed, and fills in `body.captures`. A sorted graph keeps its order.
pub(super) fn arrange(body: &mut Body) -> Result<()> {
    let given: FxHashSet<&str> =
        body.inputs.iter().map(|port| &*port.name).chain(body.weights.iter().map(|(name, _)| &**name)).collect();
    let mut writers = FxHashMap::default();
    for (index, node) in body.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            let is_first = writers.insert(name.as_str(), index).is_none() && !given.contains(name.as_str());
            ensure!(is_first, Invalid, "the value {name:?} is defined twice, the second time by {}", node.label);
        }
    }
    let writer = |name: &str| writers.get(name).copied();
    let sources: Vec<Vec<usize>> = body.nodes.iter().map(|node| node.reads().filter_map(writer).collect()).collect();
    let order = sort(&body.nodes, &sources)?;

    let results = || body.outputs.iter().map(|port| port.name.as_str());
    let mut needed = vec![false; order.len()];
    results().filter_map(writer).for_each(|index| needed[index] = true);
    for &index in order.iter().rev() {
        if needed[index] {
            sources[index].iter().for_each(|&source| needed[source] = true);
        }
    }
    let reads = body.nodes.iter().flat_map(Node::reads).chain(results());
    let free: BTreeSet<_> = reads.filter(|name| !writers.contains_key(name) && !given.contains(name)).collect();
    body.captures = free.into_iter().map(str::to_owned).collect();

    let mut nodes: Vec<_> =
        body.nodes.drain(..).zip(needed).map(|(node, is_needed)| Some(Node { is_needed, ..node })).collect();
    body.nodes.extend(order.into_iter().filter_map(|index| nodes[index].take()));
    Ok(())
}

/// The nodes' indices, with each after its `sources`.
fn sort(nodes: &[Node], sources: &[Vec<usize>]) -> Result<Vec<usize>> {
    let mut waiting: Vec<usize> = sources.iter().map(Vec::len).collect();
    let mut readers = vec![Vec::new(); nodes.len()];
    for (index, sources) in sources.iter().enumerate() {
        sources.iter().for_each(|&source| readers[source].push(index));
    }
    let mut ready: BinaryHeap<_> = (0..nodes.len()).filter(|&index| waiting[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(nodes.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waiting[reader] -= 1;
            if waiting[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    let Some(stuck) = waiting.iter().position(|&count| count > 0) else { return Ok(order) };
    // A node that waits has a source that waits, so walking back from one must end up going round a cycle.
    let back = |&index: &usize| sources[index].iter().copied().find(|&source| waiting[source] > 0);
    let mut seen = FxHashSet::default();
    let start = std::iter::successors(Some(stuck), back).find(|&index| !seen.insert(index)).unwrap_or(stuck);
    let others = std::iter::successors(back(&start), back).take_while(|&index| index != start);
    let labels: Vec<_> = std::iter::once(start).chain(others).take(8).map(|index| &*nodes[index].label).collect();
    bail!(Invalid, "the graph has a cycle through {}", labels.join(", "))
}
