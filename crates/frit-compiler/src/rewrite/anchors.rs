//! Which matmul each map could be the epilogue of.

use frit_ir::{Graph, Node, Op, Value};

use crate::uses::Uses;

/// For each value, the latest matmul or convolution that reaches it through maps, and that nothing else reads on the way.
pub struct Anchors(Vec<Option<Value>>);

impl Anchors {
    pub fn new(graph: &Graph, uses: &Uses<'_>) -> Self {
        let mut anchors = vec![None; graph.value_count()];
        for (_, node) in uses.live_nodes() {
            let anchor = match node.op {
                Op::MatMul | Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. } => Some(node.output()),
                Op::Int8MatMul | Op::Int8Conv { .. } => Some(node.output()),
                Op::Map(_) => {
                    let passes_on = |input: &&Value| {
                        uses.only_reader(**input).is_some() && graph.shape(**input) == graph.shape(node.output())
                    };
                    node.inputs.iter().filter(passes_on).filter_map(|input| anchors[input.index()]).max()
                }
                _ => continue,
            };
            anchors[node.output().index()] = anchor.filter(|_| !graph.is_constant(node.output()));
        }
        Self(anchors)
    }

    /// Whether the map that gives `value` does better as the epilogue of its own matmul than with `members`.
    ///
    /// A region is the epilogue of its latest matmul only. An earlier one's result is stored either way, so its bias
    /// and its residual cost least while it is in registers, and their memory is free sooner.
    pub fn stays_behind(&self, value: Value, members: &[&Node]) -> bool {
        let own = self.0[value.index()];
        own.is_some() && members.iter().any(|member| self.0[member.output().index()] > own)
    }
}
