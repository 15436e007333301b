//! Checks the rules of a whole graph, which no single node's type rule can see.

use rustc_hash::FxHashSet;

use crate::{Assumptions, Context, Graph, List, Node, Op, Port, Result, Symbol, ensure, infer};

impl Graph {
    /// Fails unless every node has the type that its rule gives, every symbol is defined once and before its use, and
    /// the ports are sound and have distinct names. Subgraphs are checked too; their ports go by position alone.
    pub fn verify(&self) -> Result<()> {
        distinct("inputs", self.inputs())?;
        distinct("outputs", self.outputs())?;
        verify_in(self, &mut FxHashSet::default())
    }
}

fn distinct(role: &str, ports: &[Port]) -> Result<()> {
    let mut seen = FxHashSet::default();
    for Port { name, .. } in ports {
        ensure!(seen.insert(name), Invalid, "two {role} are named {name:?}");
    }
    Ok(())
}

/// `scope` holds the symbols of the enclosing graphs, before and after.
fn verify_in(graph: &Graph, scope: &mut FxHashSet<Symbol>) -> Result<()> {
    let input_nodes = graph.nodes().filter(|node| matches!(node.op, Op::Input(_))).map(Node::output);
    ensure!(input_nodes.eq(graph.inputs().iter().map(|port| port.value)), Invalid, "an input has no port");
    for Port { name, value } in graph.outputs() {
        ensure!(value.index() < graph.value_count(), Invalid, "output {name:?} belongs to another graph");
    }

    let axes = graph.inputs().iter().flat_map(|port| graph.shape(port.value)).filter_map(|dim| dim.as_symbol());
    let mut own: Vec<_> = axes.filter(|&symbol| scope.insert(symbol.clone())).collect();
    for (position, node) in graph.nodes().enumerate() {
        verify_node(graph, node, scope).context(|| format!("node {position}, {}", node.label()))?;
        own.extend(node.op.defines());
    }
    for symbol in own {
        scope.remove(symbol);
    }
    Ok(())
}

fn verify_node(graph: &Graph, node: &Node, scope: &mut FxHashSet<Symbol>) -> Result<()> {
    let inputs: Vec<_> = node.inputs.iter().map(|&input| graph.ty(input)).collect();
    let wanted = infer(&node.op, &inputs, &mut Assumptions::default())?;
    let found: Vec<_> = node.outputs().map(|output| graph.ty(output).clone()).collect();
    ensure!(found == wanted, Invalid, "it gives {}, but its rule gives {}", List(&found), List(&wanted));

    node.op.subgraphs().try_for_each(|subgraph| verify_in(subgraph, scope))?;
    for symbol in node.op.defines() {
        ensure!(scope.insert(symbol.clone()), Invalid, "the size {symbol} is defined twice");
    }
    for dim in node.op.clone().dims_mut() {
        ensure!(!dim.any_symbol(|symbol| !scope.contains(symbol)), Invalid, "nothing before it defines the size {dim}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Dim, Results, TensorType};

    fn with_mask() -> (Graph, crate::Value) {
        let mut graph = Graph::new();
        let mask = graph.input("mask", TensorType::new(DType::Bool, ["n"])).unwrap();
        (graph, mask)
    }

    #[track_caller]
    fn refused(graph: &Graph, cause: &str) {
        let message = graph.verify().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }

    #[test]
    fn a_symbol_is_defined_once_and_before_its_use() {
        let (mut graph, mask) = with_mask();
        let count = graph.fresh_count();
        let mut early = graph.clone();
        early.apply(Op::Iota(count.clone().into()), &[]).unwrap();
        early.apply(Op::NonZero(count.clone()), &[mask]).unwrap();
        refused(&early, "node 1, iota: nothing before it defines");

        graph.apply(Op::NonZero(count.clone()), &[mask]).unwrap();
        graph.apply(Op::Iota(Dim::from(count.clone()) + Dim::from("n")), &[]).unwrap();
        graph.verify().unwrap();
        graph.apply(Op::NonZero(count), &[mask]).unwrap();
        refused(&graph, "is defined twice");
    }

    #[test]
    fn an_input_must_determine_its_sizes() {
        let mut graph = Graph::new();
        graph.input("x", TensorType::new(DType::F32, [Dim::from("n") * 2])).unwrap();
        refused(&graph, "nothing before it defines");
    }

    #[test]
    fn ports_are_distinct_and_complete() {
        let (mut graph, mask) = with_mask();
        let mut portless = graph.clone();
        portless.apply(Op::Input(TensorType::scalar(DType::F32)), &[]).unwrap();
        refused(&portless, "an input has no port");

        graph.output("y", mask);
        graph.output("y", mask);
        refused(&graph, "two outputs are named \"y\"");
    }

    #[test]
    fn a_subgraph_sees_outer_symbols_and_keeps_its_own() {
        let (mut graph, mask) = with_mask();
        let (mut branch, inner) = (graph.child(), graph.fresh_count());
        let capture = branch.input("mask", graph.ty(mask).clone()).unwrap();
        branch.apply(Op::NonZero(inner.clone()), &[capture]).unwrap();
        let condition = graph.scalar(true).unwrap();
        let op = Op::If { then: branch.clone().into(), otherwise: branch.into(), results: Results::default() };
        graph.add(op, &[condition, mask]).unwrap();
        graph.apply(Op::Iota("n".into()), &[]).unwrap();
        graph.verify().unwrap();
        graph.apply(Op::Iota(inner.into()), &[]).unwrap();
        refused(&graph, "nothing before it defines");
    }
}
