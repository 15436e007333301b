//! Which matmul each map could be the epilogue of.

use frit_ir::{Graph, Node, Op, Value};

use crate::uses::Uses;

/// For each value, the latest matmul or convolution that reaches it through maps, and that nothing else reads on the way.
pub struct Anchors {
    anchors: Vec<Option<Value>>,
    /// Whether a value has been widened from bytes on the way.
    is_widened: Vec<bool>,
}

impl Anchors {
    pub fn new(graph: &Graph, uses: &Uses<'_>) -> Self {
        let (mut anchors, mut is_widened) = (vec![None; graph.value_count()], vec![false; graph.value_count()]);
        for (_, node) in uses.live_nodes() {
            let anchor = match node.op {
                Op::MatMul | Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. } => Some(node.output()),
                Op::Int8MatMul | Op::Int8Conv { .. } | Op::Fp8MatMul => Some(node.output()),
                Op::Map(_) => {
                    let passes_on = |input: &&Value| {
                        uses.only_reader(**input).is_some() && graph.shape(**input) == graph.shape(node.output())
                    };
                    let was_bytes = |&input: &Value| graph.dtype(input).size() == 1 || is_widened[input.index()];
                    is_widened[node.output().index()] =
                        graph.dtype(node.output()).size() > 1 && node.inputs.iter().filter(passes_on).any(was_bytes);
                    node.inputs.iter().filter(passes_on).filter_map(|input| anchors[input.index()]).max()
                }
                _ => continue,
            };
            anchors[node.output().index()] = anchor.filter(|_| !graph.is_constant(node.output()));
        }
        Self { anchors, is_widened }
    }

    /// Whether the map that gives `value` does better as the epilogue of its own matmul than with `members`.
    ///
    /// A region is the epilogue of its latest matmul only. An earlier one's result is stored either way, so its bias
    /// and its residual cost least while it is in registers, and their memory is free sooner. A quantized result is
    /// best stored as its bytes.
    pub fn stays_behind(&self, value: Value, members: &[&Node]) -> bool {
        let own = self.anchors[value.index()].filter(|_| !self.is_widened[value.index()]);
        own.is_some() && members.iter().any(|member| self.anchors[member.output().index()] > own)
    }
}
