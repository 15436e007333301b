//! Chooses where results are written, so that outputs, concatenations and changes of layout need no copy.

use frit_ir::{Dim, Graph, Node, Op, Value};

use super::{Lowering, Source};
use crate::regroup::inverse;
use crate::{BufferId, View};

/// Where a value's readers would like it to be.
#[derive(Clone)]
pub(super) struct Wish {
    view: View,
    /// The view of this value that passed the wish on.
    behalf: Option<Value>,
}

/// Each input of a concatenation, with its slice of `whole`.
pub(super) fn parts(graph: &Graph, concat: &Node, axis: usize, whole: &View) -> Vec<(Value, View)> {
    let mut start = Dim::ZERO;
    let part = |&part: &Value| {
        let len = &graph.shape(part)[axis];
        let view = whole.slice(axis, &start, len, 1);
        start = &start + len;
        (part, view)
    };
    concat.inputs.iter().map(part).collect()
}

impl Lowering<'_> {
    /// Passes wishes from the outputs back to the nodes that compute.
    pub(super) fn place(&mut self, outputs: &[View]) {
        let graph = self.graph;
        graph.outputs().iter().zip(outputs).for_each(|(port, view)| self.wish(port.value, view.clone(), None));
        for (_, node) in self.uses.live_nodes().rev().collect::<Vec<_>>() {
            let is_transposed = |value| matches!(graph.producer(value).op, Op::Transpose(_));
            match &node.op {
                &Op::Concat(axis) => {
                    let whole = self.wish_or_dense(node.output());
                    parts(graph, node, axis, &whole).into_iter().for_each(|(part, view)| self.wish(part, view, None));
                }
                Op::Reshape(_) | Op::Transpose(_) => {
                    let (input, output) = (node.inputs[0], node.output());
                    // A reshape that the rewrites left after a transposition would have to copy.
                    if is_transposed(input) {
                        self.wish_or_dense(output);
                    }
                    let undone = self.wishes[output.index()].as_ref().and_then(|wish| match &node.op {
                        Op::Transpose(order) => Some(wish.view.transpose(&inverse(order))),
                        _ => wish.view.reshape(graph.shape(input)),
                    });
                    undone.into_iter().for_each(|view| self.wish(input, view, Some(output)));
                }
                Op::CacheUpdate { truncates: false, .. } if graph.ty(node.inputs[0]) == graph.ty(node.output()) => {
                    // A chain of updates works in one place.
                    let is_chained = matches!(graph.producer(node.inputs[0]).op, Op::CacheUpdate { .. });
                    let is_private = is_chained && self.uses.only_reader(node.inputs[0]).is_some();
                    if let Some(wish) = self.wishes[node.output().index()].clone().filter(|_| is_private) {
                        self.wish(node.inputs[0], wish.view, None);
                    }
                }
                Op::Map(_) | Op::Slice { .. } | Op::Broadcast(_) => {}
                op => {
                    for (position, &input) in node.inputs.iter().enumerate().filter(|&(_, &input)| is_transposed(input))
                    {
                        let transpose = graph.producer(input);
                        let as_is = View::dense(BufferId(0), graph.ty(transpose.inputs[0])).apply(&transpose.op);
                        if as_is.is_some_and(|view| !self.target.reads(op, position, &view, false)) {
                            self.wish_or_dense(input);
                        }
                    }
                }
            }
        }
    }

    /// Records a wish, unless there is one already or it would scatter the rows that other readers want.
    fn wish(&mut self, value: Value, view: View, behalf: Option<Value>) {
        let harmless = view.has_dense_rows() || self.uses.only_reader(value).is_some();
        if harmless && view.shape == self.graph.shape(value) {
            self.wishes[value.index()].get_or_insert(Wish { view, behalf });
        }
    }

    fn wish_or_dense(&mut self, value: Value) -> View {
        let wish = self.wishes[value.index()].clone();
        let wish = wish.unwrap_or_else(|| Wish { view: self.draft(value, Source::Arena), behalf: None });
        self.wishes[value.index()].insert(wish).view.clone()
    }

    /// Where to write `value`: as wished if that suits the writer, and otherwise in a dense buffer of its own.
    pub(super) fn destination(&mut self, value: Value, suits: impl Fn(&View) -> bool) -> View {
        if let Some(Wish { view, .. }) = &self.wishes[value.index()] {
            // A larger buffer's size may depend on data that has not been computed yet.
            let mut known = true;
            let mut visit = |symbol: &_| known &= !self.undefined.contains(symbol);
            view.for_each_symbol(&mut visit);
            self.drafts[view.buffer.0].ty.shape.iter().for_each(|dim| dim.for_each_symbol(&mut visit));
            if known && suits(view) {
                return view.clone();
            }
        }
        self.draft(value, Source::Arena)
    }

    /// The view that `node` wished for, if its input was written there for it.
    pub(super) fn granted_view(&self, node: &Node) -> Option<View> {
        let (input, output) = (node.inputs[0].index(), node.output());
        let wish = self.wishes[input].as_ref().filter(|wish| wish.behalf == Some(output))?;
        let granted = self.views[input].as_ref() == Some(&wish.view);
        self.wishes[output.index()].as_ref().filter(|_| granted).map(|wish| wish.view.clone())
    }
}
