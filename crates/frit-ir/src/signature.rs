//! Structural signatures: hashes of what a node or a graph computes.

use std::fmt;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;

use crate::{Dim, Graph, Op, Symbol, Value};

/// A BLAKE3 hash of a computation's structure and constants.
///
/// It ignores names, origins, the numbering of values and symbols, the order of independent nodes, and dead nodes. A
/// custom operator counts by its name. Signatures are only comparable within one build of Frit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signature([u8; 32]);

impl Signature {
    /// The signature of everything that `parts` hashes.
    pub fn of(parts: &impl Hash) -> Self {
        struct Blake(blake3::Hasher);
        impl Hasher for Blake {
            fn write(&mut self, bytes: &[u8]) {
                self.0.update(bytes);
            }

            fn finish(&self) -> u64 {
                u64::from_le_bytes(self.0.finalize().as_bytes().as_chunks().0[0])
            }
        }
        let mut hasher = Blake(blake3::Hasher::new());
        parts.hash(&mut hasher);
        Self(hasher.0.finalize().into())
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Graph {
    /// The signature of its inputs, outputs and checks. It reads every constant once.
    pub fn signature(&self) -> Signature {
        Signer::default().graph(self, 0).1
    }

    /// For each node, the signature of it and all that it depends on.
    pub fn node_signatures(&self) -> Vec<Signature> {
        Signer::default().graph(self, 0).0
    }
}

#[derive(Default)]
struct Signer {
    /// Each symbol in scope, by where its value comes from.
    symbols: FxHashMap<Symbol, Signature>,
    /// The number of impure nodes so far. No two of them are alike.
    effects: usize,
}

impl Signer {
    /// The signatures of the nodes, and of the whole, for a graph that is nested `depth` deep.
    fn graph(&mut self, graph: &Graph, depth: usize) -> (Vec<Signature>, Signature) {
        let mut own = Vec::new();
        for (position, port) in graph.inputs().iter().enumerate() {
            for (axis, dim) in graph.shape(port.value).iter().enumerate() {
                if let Some(symbol) = dim.as_symbol().filter(|symbol| !self.symbols.contains_key(symbol)) {
                    self.symbols.insert(symbol.clone(), Signature::of(&("axis", depth, position, axis)));
                    own.push(symbol);
                }
            }
        }

        let value = |nodes: &[Signature], value: Value| {
            (nodes[graph.position(value)], value.index() - graph.producer(value).output().index())
        };
        let (mut nodes, mut inputs) = (Vec::with_capacity(graph.nodes().len()), Vec::new());
        for node in graph.nodes() {
            let defined = node.op.defines();
            own.extend(defined);
            // A node's own types may mention the symbols that it defines.
            self.define(defined, None);
            let operands: Vec<_> = node.inputs.iter().map(|&input| value(&nodes, input)).collect();
            let port = matches!(node.op, Op::Input(_)).then_some((depth, inputs.len()));
            let signature = Signature::of(&(self.op(&node.op, depth), operands, port));
            self.define(defined, Some(signature));
            inputs.extend(port.map(|_| signature));
            nodes.push(signature);
        }

        let mut checks = Vec::new();
        for check in graph.checks() {
            let unknown = |dim: &Dim| dim.any_symbol(|symbol| !self.symbols.contains_key(symbol));
            if !unknown(&check.left) && !unknown(&check.right) {
                checks.push(Signature::of(&(self.dim(&check.left), check.relation, self.dim(&check.right))));
            }
        }
        checks.sort_unstable();
        let outputs: Vec<_> = graph.outputs().iter().map(|port| value(&nodes, port.value)).collect();
        for symbol in own {
            self.symbols.remove(symbol);
        }
        (nodes, Signature::of(&(inputs, outputs, checks)))
    }

    fn define(&mut self, symbols: &[Symbol], node: Option<Signature>) {
        for (position, symbol) in symbols.iter().enumerate() {
            self.symbols.insert(symbol.clone(), Signature::of(&("defined", node, position)));
        }
    }

    /// A symbol that nothing in scope defines goes by the order in which it is first seen.
    fn dim(&mut self, dim: &Dim) -> Signature {
        dim.signature(&mut |symbol| {
            let seen = self.symbols.len();
            *self.symbols.entry(symbol.clone()).or_insert_with(|| Signature::of(&("free", seen)))
        })
    }

    fn op(&mut self, op: &Op, depth: usize) -> Signature {
        let mut bare = op.clone();
        let dims: Vec<_> =
            bare.dims_mut().into_iter().map(|dim| self.dim(&std::mem::replace(dim, Dim::ZERO))).collect();
        let subgraphs: Vec<_> = op.subgraphs().map(|graph| self.graph(graph, depth + 1).1).collect();
        // These hash addresses or symbols by themselves.
        let settings = match &bare {
            Op::Constant(literal) => Signature::of(&(literal.0.dtype(), literal.0.shape(), literal.0.bytes())),
            Op::ReadSizes(_) | Op::NonZero(_) => Signature::of(&op.defines().len()),
            Op::If { results, .. } => Signature::of(&results.types),
            Op::Loop { carried, results, .. } => Signature::of(&(carried, &results.types)),
            Op::Custom { operator, results } => {
                let effect = (!operator.is_pure()).then(|| {
                    self.effects += 1;
                    self.effects
                });
                Signature::of(&(operator.name(), effect, &results.types))
            }
            _ => Signature::of(&bare),
        };
        Signature::of(&(std::mem::discriminant(op), settings, dims, subgraphs))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Binary, DType, Tensor, TensorType, Unary};

    struct Spelling {
        names: [&'static str; 2],
        noise: bool,
        weight: f32,
        function: Binary,
    }

    const PLAIN: Spelling = Spelling { names: ["a", "b"], noise: false, weight: 1.0, function: Binary::Add };

    fn build(Spelling { names: [rows, columns], noise, weight, function }: Spelling) -> Graph {
        let mut graph = Graph::new();
        let x = graph.input(rows, TensorType::new(DType::F32, [rows, columns])).unwrap();
        if noise {
            graph.set_origin(Some("elsewhere".into()));
            graph.fresh_count();
            graph.unary(Unary::Exp, x).unwrap();
        }
        let flat = graph.reshape(x, &[Dim::from(rows) * Dim::from(columns)]).unwrap();
        let mask = graph.unary(Unary::IsNan, flat).unwrap();
        let count = graph.fresh_count();
        graph.apply(Op::NonZero(count.clone()), &[mask]).unwrap();
        let length = Dim::from(count) + Dim::from(rows) * 2 + Dim::from(columns).minimum(Dim::from(rows));
        let positions = graph.apply(Op::Iota(length), &[]).unwrap();
        let positions = graph.cast(positions, DType::F32).unwrap();
        let weights = graph.constant(Tensor::new(&[1000, 1], vec![weight; 1000]).unwrap()).unwrap();
        let y = graph.binary(function, positions, weights).unwrap();
        graph.output(columns, y);
        graph
    }

    #[test]
    fn names_numbering_and_dead_nodes_do_not_count() {
        let respelled = Spelling { names: ["z", "y"], noise: true, ..PLAIN };
        assert_eq!(build(PLAIN).signature(), build(respelled).signature());
    }

    #[test]
    fn constants_operators_and_shared_sizes_count() {
        let others = [
            Spelling { weight: 2.0, ..PLAIN },
            Spelling { function: Binary::Sub, ..PLAIN },
            Spelling { names: ["a", "a"], ..PLAIN },
        ];
        for other in others {
            assert_ne!(build(PLAIN).signature(), build(other).signature());
        }
    }

    #[test]
    fn twin_nodes_are_alike_but_twin_inputs_are_not() {
        let mut graph = Graph::new();
        let [a, b] = ["a", "b"].map(|name| graph.input(name, TensorType::scalar(DType::F32)).unwrap());
        for (left, right) in [(a, b), (a, b), (b, a)] {
            graph.binary(Binary::Sub, left, right).unwrap();
        }
        let nodes = graph.node_signatures();
        assert_ne!(nodes[0], nodes[1]);
        assert_eq!(nodes[2], nodes[3]);
        assert_ne!(nodes[3], nodes[4]);
    }
}
