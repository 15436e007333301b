//! Tensors whose rank varies inside a loop, where no one guess would fit all iterations.
//!
//! Such a tensor is an [`AnyRank`] only between graphs. At the first node that reads it, the rest of that node's graph
//! is copied into a branch for each rank (tail duplication), so operators always see a plain tensor.

use frit_ir::{Binary, DType, Reduction, Result, Value, ensure, error};

use super::branch::Branch;
use crate::onnx::context::{Binding, Context};
use crate::onnx::item::{AnyRank, Item};
use crate::onnx::syntax::{Body, Node};

/// The most ranks that one tensor may have in a loop that is not written out.
pub(in crate::onnx) const MAX_RANKS: usize = 4;
/// Each fork doubles the nodes after it, so any more along one path are guesses.
pub(in crate::onnx) const MAX_FORKS: usize = 6;

impl<'m> Context<'m> {
    /// The first tensor of several ranks that `node` reads, and its name.
    pub(in crate::onnx) fn read_of_any_rank(&self, node: &'m Node) -> Option<(&'m str, AnyRank)> {
        node.reads().take_while(|_| self.scope.in_loop).find_map(|name| match self.scope.names.get(name)? {
            Binding::Item(Item::AnyRank(varying)) => Some((name, varying.clone())),
            _ => None,
        })
    }

    /// Adds `body`'s nodes from `first` on for each rank of the tensor called `name`, and gives its outputs.
    pub(in crate::onnx) fn fork(
        &mut self,
        body: &'m Body,
        first: usize,
        name: &'m str,
        varying: &AnyRank,
    ) -> Result<Vec<Item>> {
        let site = self.call.site.inside(name);
        self.call.site = site;
        let go_on = |cx: &mut Self, item: Item, is_highest: bool| {
            cx.scope.names.insert(name, Binding::Item(item));
            (cx.scope.site, cx.scope.forks) = (site.inside(is_highest), cx.scope.forks + 1);
            cx.run_from(body, first)
        };
        if self.scope.forks >= MAX_FORKS {
            let tensor = self.one_rank(0, &Item::AnyRank(varying.clone()))?;
            return go_on(self, Item::Tensor(tensor), true);
        }
        let highest = self.graph.scalar(self.graph.rank(varying.tensors[0]) as i64)?;
        let test = self.graph.binary(Binary::Eq, varying.rank, highest)?;
        let reads = body.nodes[first..].iter().filter(|node| node.is_needed).flat_map(Node::reads);
        let names = reads.chain(body.outputs.iter().map(|port| port.name.as_str())).collect();
        let side = &|cx: &mut Self, is_highest: bool, operands: &[Item]| {
            let Item::AnyRank(AnyRank { rank, tensors }) = &operands[0] else { unreachable!("it was given as one") };
            let item = match &tensors[1..] {
                _ if is_highest => Item::Tensor(tensors[0]),
                &[last] => Item::Tensor(last),
                rest => Item::AnyRank(AnyRank { rank: *rank, tensors: rest.to_vec() }),
            };
            go_on(cx, item, is_highest)
        };
        Branch { test, names, operands: vec![Item::AnyRank(varying.clone())], side }.add_to(self)
    }

    /// A tensor, at a guessed rank if it has several. `part` is as for [`Context::guess`].
    pub(in crate::onnx) fn one_rank(&mut self, part: usize, item: &Item) -> Result<Value> {
        let Item::AnyRank(AnyRank { rank, tensors }) = item else { return item.tensor() };
        let ranks: Vec<_> = tensors.iter().map(|&tensor| self.graph.rank(tensor) as i64).collect();
        let outcome = self.dim(*rank)?;
        let rank = self.guess(part, &outcome, &ranks, "a rank that must stay the same depends on data");
        let position = ranks.iter().position(|&candidate| candidate == rank);
        position.map(|at| tensors[at]).ok_or_else(|| error!(Shape, "the tensor can't have rank {rank}"))
    }

    /// A `bool` of one element and any rank, with rank zero.
    pub(in crate::onnx) fn condition(&mut self, item: &Item) -> Result<Value> {
        let Item::AnyRank(AnyRank { tensors, .. }) = item else {
            let value = item.tensor()?;
            let ty = self.graph.ty(value);
            ensure!(ty.dtype == DType::Bool, Invalid, "a condition must be a bool, not {ty}");
            return self.single(value);
        };
        // The stand-ins are false, or empty.
        let mut parts = Vec::new();
        for &tensor in tensors {
            parts.push(self.graph.reshape(tensor, &[self.graph.ty(tensor).count()])?);
        }
        let all = self.graph.concat(&parts, 0)?;
        let any = self.graph.reduce(Reduction::Max, all, &[0])?;
        self.condition(&Item::Tensor(any))
    }
}
