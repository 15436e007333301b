//! Lazy constants: the nodes that give a weight, which a back end runs when it needs the elements.
//!
//! Folding large constants while compiling would keep every one in memory twice, once folded and once packed.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use frit_ir::{Graph, Op, Result, Tensor, TensorType, Value};
use rustc_hash::FxHashMap;

use crate::lower::{Constants, lower};
use crate::{Compilation, Options, Program, Target};

/// A dense constant. Two are equal if they are computed in the same way from the same tensors, in whatever program.
#[derive(Clone)]
pub struct Weight {
    /// Each operator with its inputs, which number the outputs of earlier ones.
    nodes: Arc<[(Op, Vec<usize>)]>,
    result: usize,
    ty: TensorType,
    /// The label of each, for errors.
    origins: Arc<[Option<Arc<str>>]>,
}

impl PartialEq for Weight {
    fn eq(&self, other: &Self) -> bool {
        (&self.nodes, self.result) == (&other.nodes, other.result)
    }
}

impl Eq for Weight {}

impl Hash for Weight {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.nodes, self.result).hash(state);
    }
}

impl Weight {
    /// The recipe for `value`, which is constant.
    pub(crate) fn of(graph: &Graph, value: Value) -> Self {
        let (mut nodes, mut origins, mut numbers) = (Vec::new(), Vec::new(), FxHashMap::default());
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            let node = graph.producer(next);
            let waiting = pending.len();
            pending.extend(node.inputs.iter().rev().filter(|input| !numbers.contains_key(*input)));
            if pending.len() == waiting && pending.pop().is_some_and(|next| !numbers.contains_key(&next)) {
                nodes.push((node.op.clone(), node.inputs.iter().map(|input| numbers[input]).collect()));
                origins.push(node.origin.clone());
                node.outputs().for_each(|output| _ = numbers.insert(output, numbers.len()));
            }
        }
        Self { nodes: nodes.into(), result: numbers[&value], ty: graph.ty(value).clone(), origins: origins.into() }
    }

    /// Its type.
    pub fn ty(&self) -> &TensorType {
        &self.ty
    }

    /// This weight after more operators, each of which has one input and one output.
    pub fn then(&self, ops: impl IntoIterator<Item = Op>) -> Result<Self> {
        let mut graph = self.graph()?;
        let value = graph.outputs()[0].value;
        let value = ops.into_iter().try_fold(value, |value, op| graph.apply(op, &[value]))?;
        Ok(Self::of(&graph, value))
    }

    /// The tensor, if there is nothing to compute.
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let [(Op::Constant(literal), _)] = &self.nodes[..] { Some(&literal.0) } else { None }
    }

    /// The tensors that it is computed from.
    pub fn sources(&self) -> impl Iterator<Item = &Tensor> {
        self.nodes.iter().filter_map(|(op, _)| if let Op::Constant(literal) = op { Some(&literal.0) } else { None })
    }

    /// A graph with no inputs, whose one output is this weight.
    pub fn graph(&self) -> Result<Graph> {
        let (mut graph, mut values) = (Graph::new(), Vec::new());
        for ((op, inputs), origin) in self.nodes.iter().zip(&*self.origins) {
            graph.set_origin(origin.clone());
            let inputs: Vec<Value> = inputs.iter().map(|&input| values[input]).collect();
            values.extend(graph.add(op.clone(), &inputs)?.outputs());
        }
        graph.output("weight", values[self.result]);
        Ok(graph)
    }

    /// A program with no inputs, whose one output is this weight. Its own weights are all plain tensors.
    pub fn program(&self, target: &dyn Target) -> Result<Program> {
        let (graph, options) = (self.graph()?, Options::default());
        lower(&graph, &Compilation::of_subgraph(&graph, target, &options, Constants::Computed))
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.nodes.iter().map(|(op, _)| op.name())).finish()
    }
}
