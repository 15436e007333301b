//! Which nodes a graph's outputs need, and who reads each value.

use frit_ir::{Graph, Node, Op, Symbol, Value};
use rustc_hash::FxHashSet;

/// The readers of each value, leaving out dead nodes.
pub struct Uses<'a> {
    graph: &'a Graph,
    live: Vec<bool>,
    /// Positions of nodes, each once, last first.
    readers: Vec<Vec<u32>>,
    is_output: Vec<bool>,
}

impl<'a> Uses<'a> {
    /// Finds them in one pass from the outputs back.
    pub fn new(graph: &'a Graph) -> Self {
        let mut is_output = vec![false; graph.value_count()];
        graph.outputs().iter().for_each(|port| is_output[port.value.index()] = true);
        let mut readers = vec![Vec::new(); graph.value_count()];
        let mut live = vec![false; graph.nodes().len()];
        let mut mentioned = FxHashSet::<Symbol>::default();
        // A check may be all that reads a symbol, as when it guards the branch that the importer has guessed.
        graph
            .checks()
            .iter()
            .for_each(|check| check.for_each_symbol(&mut |symbol| _ = mentioned.insert(symbol.clone())));
        for (position, node) in graph.nodes().enumerate().rev() {
            live[position] = matches!(node.op, Op::Input(_))
                || node.outputs().any(|value| is_output[value.index()] || !readers[value.index()].is_empty())
                || node.op.defines().iter().any(|symbol| mentioned.contains(symbol));
            if !live[position] {
                continue;
            }
            node.op.for_each_symbol(&mut |symbol| _ = mentioned.insert(symbol.clone()));
            for input in &node.inputs {
                let readers = &mut readers[input.index()];
                if readers.last() != Some(&(position as u32)) {
                    readers.push(position as u32);
                }
            }
        }
        Self { graph, live, readers, is_output }
    }

    /// The nodes that are needed, each with its position.
    pub fn live_nodes(&self) -> impl DoubleEndedIterator<Item = (usize, &'a Node)> {
        self.graph.nodes().enumerate().filter(|&(position, _)| self.live[position])
    }

    /// The nodes that read `value`, each once and with its position, first to last.
    pub fn readers(&self, value: Value) -> impl ExactSizeIterator<Item = (usize, &'a Node)> + Clone {
        let nodes = self.graph.nodes().as_slice();
        self.readers[value.index()].iter().rev().map(move |&position| (position as usize, &nodes[position as usize]))
    }

    /// Whether `value` is one of the graph's outputs.
    pub fn is_output(&self, value: Value) -> bool {
        self.is_output[value.index()]
    }

    /// The one node that reads `value`, if nothing else needs it.
    pub fn only_reader(&self, value: Value) -> Option<&'a Node> {
        let mut readers = self.readers(value);
        if readers.len() == 1 && !self.is_output(value) { readers.next().map(|(_, node)| node) } else { None }
    }
}
