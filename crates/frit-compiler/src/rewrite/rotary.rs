//! Makes one map of a rotary embedding (RoPE).
//!
//! Models spell it `x * cos + turned * sin`, where `turned` is a concatenation that has `(-b, a)` for each pair `(a, b)` of `x`.
//! With the pairs along an axis of their own, that is `x` read backwards, and the signs can go to the sines.

use frit_ir::{Binary, DType, Dim, Expr, Graph, MAX_RANK, Node, Op, Result, Tensor, Unary, Value};

use super::elementwise::{Single, Term};
use super::rewriter::{Pass, rebuild};
use crate::{BufferId, Options, View};

/// The most views between a value and what computes it.
const MOST_VIEWS: usize = 8;

struct Rotation {
    /// `x`, the cosines and the sines.
    operands: [Value; 3],
    /// Whether a pair is two neighbors, and not one element of each half.
    is_interleaved: bool,
}

/// `value` as a view of what computes it.
fn view_of(graph: &Graph, value: Value, budget: usize) -> View {
    let node = graph.producer(value);
    let viewed = (budget > 0 && node.op.is_view()).then(|| view_of(graph, node.inputs[0], budget - 1).apply(&node.op));
    viewed.flatten().unwrap_or_else(|| View::dense(BufferId(value.index()), graph.ty(value)))
}

/// Whether the pairs are interleaved, if `turned` is `x` turned.
fn turns(graph: &Graph, turned: Value, x: Value) -> Option<bool> {
    let unreshaped = |value| match graph.producer(value) {
        Node { op: Op::Reshape(_), inputs, .. } => inputs[0],
        _ => value,
    };
    let (concat, whole) = (graph.producer(unreshaped(turned)), view_of(graph, x, MOST_VIEWS));
    let (&Op::Concat(axis), &[negated, first]) = (&concat.op, &concat.inputs[..]) else { return None };
    let Single::Unary(Unary::Neg, second) = Single::of(graph, unreshaped(negated))? else { return None };
    let last = whole.rank().checked_sub(1)?;
    let (half, is_interleaved) =
        (whole.shape[last].div_exact(&2.into())?, graph.shape(first).get(axis) == Some(&Dim::ONE));
    let parts = match is_interleaved {
        true => [Dim::ZERO, Dim::ONE].map(|start| whole.slice(last, &start, &half, 2)),
        false => [&Dim::ZERO, &half].map(|start| whole.slice(last, start, &half, 1)),
    };
    let is_part = |(value, part): (Value, &View)| {
        view_of(graph, value, MOST_VIEWS).reshape(&part.shape) == part.reshape(&part.shape)
    };
    let is_last = axis + 1 == graph.rank(first) && graph.shape(negated) == graph.shape(first);
    let fits = is_last && graph.shape(turned) == whole.shape && (is_interleaved || graph.shape(first)[axis] == half);
    (fits && [first, second].into_iter().zip(&parts).all(is_part)).then_some(is_interleaved)
}

impl Rotation {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let both = |function, single| match single {
            Some(Single::Binary(found, Term::Value(a), Term::Value(b))) if found == function => vec![(a, b), (b, a)],
            _ => Vec::new(),
        };
        let factors = |product| both(Binary::Mul, Single::of(graph, product));
        let terms = both(Binary::Add, Single::from_node(&node.op, &node.inputs));
        let mut readings = terms.into_iter().flat_map(|(kept, turned)| {
            factors(kept)
                .into_iter()
                .flat_map(move |kept| factors(turned).into_iter().map(move |turned| (kept, turned)))
        });
        readings.find_map(|((x, cos), (turned, sin))| {
            let (shape, is_interleaved) = (graph.shape(x), turns(graph, turned, x)?);
            let is_whole = [cos, sin].iter().all(|&table| graph.shape(table).last() == shape.last());
            let fits = graph.dtype(x) == DType::F32 && shape == graph.shape(node.output()) && shape.len() < MAX_RANK;
            (is_whole && fits).then_some(Self { operands: [x, cos, sin], is_interleaved })
        })
    }

    fn emit(&self, pass: &mut Pass<'_>) -> Result<Value> {
        let last = pass.old.rank(self.operands[0]) - 1;
        let axis = last + usize::from(self.is_interleaved);
        let mut in_pairs = |old: Value| {
            let mut shape = pass.old.shape(old).to_vec();
            shape[last] = shape[last].div_floor(2);
            shape.insert(axis, 2.into());
            pass.moved(old).and_then(|value| pass.reshape(value, &shape))
        };
        let [x, cos, sin] = [in_pairs(self.operands[0])?, in_pairs(self.operands[1])?, in_pairs(self.operands[2])?];
        let mut shape = vec![1; last + 2];
        shape[axis] = 2;
        let signs = pass.constant(Tensor::new(&shape, vec![-1f32, 1.0])?)?;
        let signed = pass.binary(Binary::Mul, sin, signs)?;
        let swapped = pass.emit(Op::Slice { axis, start: Dim::ONE, len: 2.into(), step: -1 }, &[x])?;
        let rotation = Expr::build(&[DType::F32; 4], |e, args| {
            let (kept, turned) = (e.mul(args[0], args[1])?, e.mul(args[2], args[3])?);
            e.add(kept, turned)
        })?;
        let rotated = pass.emit(Op::Map(rotation), &[x, cos, swapped, signed])?;
        let shape = pass.old.shape(self.operands[0]);
        pass.reshape(rotated, shape)
    }
}

pub fn fuse_rotations(graph: Graph, options: &Options) -> Result<Graph> {
    if graph.nodes().all(|node| Rotation::of(&graph, node).is_none()) {
        return Ok(graph);
    }
    rebuild(&graph, &[], options, |pass, node| Rotation::of(&graph, node).map(|found| found.emit(pass)).transpose())
}
