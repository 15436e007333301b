//! The sizes that the host can work out before a run starts.

use frit_ir::{DType, Dim, Graph, Instr, Op, Symbol, Value};

use crate::state::{Derivation, FedBack};

/// The symbols of the inputs' shapes, and those that a graph reads straight from an input or from other such sizes.
#[derive(Default)]
pub struct HostSizes {
    pub symbols: Vec<Symbol>,
    /// Those of the second kind, in the order in which they are defined.
    pub derived: Vec<(Symbol, Derivation)>,
}

impl HostSizes {
    pub fn of(graph: &Graph, fed_back: &[FedBack]) -> Self {
        let mut host = Self::default();
        for symbol in graph.inputs().iter().flat_map(|port| graph.shape(port.value)).filter_map(Dim::as_symbol) {
            if !host.has(symbol) {
                host.symbols.push(symbol.clone());
            }
        }
        for node in graph.nodes() {
            let Op::ReadSizes(symbols) = &node.op else { continue };
            let source = unwidened(graph, node.inputs[0]);
            let input = graph.inputs().iter().position(|port| port.value == source);
            let derivations: Vec<_> = match (&graph.producer(source).op, input) {
                (Op::Sizes(dims), _) if dims.iter().all(|dim| host.knows(dim)) => {
                    dims.iter().cloned().map(Derivation::Size).collect()
                }
                (_, Some(input)) if fed_back.iter().all(|pair| pair.input != input) => {
                    (0..symbols.len()).map(|index| Derivation::Element { input, index }).collect()
                }
                _ => continue,
            };
            host.symbols.extend_from_slice(symbols);
            host.derived.extend(symbols.iter().cloned().zip(derivations));
        }
        host
    }

    pub fn has(&self, symbol: &Symbol) -> bool {
        self.symbols.contains(symbol)
    }

    pub fn knows(&self, dim: &Dim) -> bool {
        !dim.any_symbol(|symbol| !self.has(symbol))
    }

    /// Each symbol that stands for another size, with that size.
    pub fn definitions(&self) -> impl Iterator<Item = [Dim; 2]> {
        self.derived.iter().filter_map(|(symbol, derivation)| match derivation {
            Derivation::Size(dim) => Some([symbol.clone().into(), dim.clone()]),
            Derivation::Element { .. } => None,
        })
    }
}

/// What `value` is a reshape of, or a cast from `i32` of.
fn unwidened(graph: &Graph, mut value: Value) -> Value {
    loop {
        let node = graph.producer(value);
        match &node.op {
            Op::Reshape(_) => {}
            Op::Map(expr) if matches!(expr.instrs(), [(Instr::Arg(0), DType::I32), (Instr::Cast(_), DType::I64)]) => {}
            _ => return value,
        }
        value = node.inputs[0];
    }
}
