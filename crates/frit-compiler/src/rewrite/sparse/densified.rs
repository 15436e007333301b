//! Keeps a matrix sparse that is made dense only to be multiplied, as a sparse initializer is.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Reduction, Result, Value};

use super::{Sparse, unbroadcast};
use crate::analysis::{FusionKind, Obstacle, Opportunity, Work};
use crate::rewrite::legality::{Legal, Legality, require};
use crate::rewrite::rewriter::{Pass, rebuild};

/// A matrix that is spelled as values added to a vector of zeros, which is then reshaped.
struct Densified<'a> {
    scatter: &'a Node,
    /// The shape in which the positions count, row by row.
    shape: [i64; 2],
    /// Whether the matmul sees its transpose.
    transposed: bool,
}

impl<'a> Densified<'a> {
    fn of(graph: &'a Graph, value: Value) -> Option<Self> {
        // The views that raise a matrix's rank or transpose it have exactly two axes that are not the number 1.
        let matrix = |value| {
            let lengths: Option<Vec<_>> =
                graph.shape(value).iter().filter(|dim| **dim != 1).map(Dim::as_const).collect();
            <[i64; 2]>::try_from(lengths?).ok()
        };
        let mut node = graph.producer(value);
        let transposed = matches!(node.op, Op::Transpose(_));
        if transposed {
            node = graph.producer(node.inputs[0]);
        }
        let scatter = graph.producer(*node.inputs.first().filter(|_| matches!(node.op, Op::Reshape(_)))?);
        (scatter.op == Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }).then_some(())?;
        let base = graph.as_constant(unbroadcast(graph, scatter.inputs[0]))?;
        let is_flat = scatter.inputs.iter().all(|&input| graph.rank(input) == 1);
        let is_last = graph.shape(value).last_chunk::<2>()?.iter().all(|dim| *dim != 1);
        let fits = is_flat && is_last && base.count() == 1 && base.get(0).to_f64() == 0.0;
        fits.then_some(Self { scatter, shape: matrix(node.output())?, transposed })
    }

    /// Requires that multiplying each entry by itself is as good as adding those at one position first.
    fn check(&self, legality: &Legality<'_>) -> Legal {
        let are_distinct = || {
            let Some(positions) = legality.evaluate(self.scatter.inputs[1]) else { return false };
            let count = i128::from(self.shape[0]) * i128::from(self.shape[1]);
            let mut positions: Vec<_> = positions.scalars().map(|at| at.to_i128().rem_euclid(count.max(1))).collect();
            positions.sort_unstable();
            positions.is_sorted_by(|a, b| a < b)
        };
        require(!legality.ranges.of(self.scatter.inputs[2]).negative || are_distinct(), Obstacle::RepeatedEntries)
    }
}

fn find<'a>(graph: &'a Graph, node: &Node) -> Option<(usize, Densified<'a>)> {
    (node.op == Op::MatMul).then_some(())?;
    (0..2).find_map(|side| Some((side, Densified::of(graph, node.inputs[side])?)))
}

/// Whether the graph has anything for [`keep_sparse`].
pub fn applies(graph: &Graph) -> bool {
    graph.nodes().any(|node| find(graph, node).is_some())
}

pub fn keep_sparse(graph: &Graph, sparse: Sparse<'_>) -> Result<Graph> {
    rebuild(graph, &[], sparse.options, |pass, node| {
        let Some((side, matrix)) = find(graph, node) else { return Ok(None) };
        let opportunity = opportunity(graph, node, side, &matrix, sparse);
        let taken = sparse.planner.decide_if_legal(opportunity, || matrix.check(&pass.legality));
        taken.then(|| multiply(pass, node, side, &matrix)).transpose()
    })
}

/// The sparse matrix's lengths along the result and along the sum, if it is the input of a matmul at `side`.
fn lengths(matrix: &Densified<'_>, side: usize) -> [Dim; 2] {
    let [rows, columns] = matrix.shape.map(Dim::from);
    if matrix.transposed == (side == 1) { [rows, columns] } else { [columns, rows] }
}

fn opportunity(graph: &Graph, product: &Node, side: usize, matrix: &Densified<'_>, sparse: Sparse<'_>) -> Opportunity {
    let (dense, result) = (product.inputs[1 - side], product.output());
    let ([rows, depth], dtype) = (lengths(matrix, side), graph.dtype(result));
    let width = Dim::product(&super::without(graph.shape(dense), graph.rank(dense) - 2 + side));
    let entries = &graph.shape(matrix.scatter.inputs[1])[0];
    sparse.planner.assume_edges(entries, &rows);

    let mut before = Work::product([&rows, &depth, &width], dtype.size());
    let mut after =
        Work::gathering(entries, &width, dtype.size()) + Work::touching(graph.ty(result)) + Work::steps(1.0);
    if side == 1 && width != 1 {
        // Both the dense side and the result are transposed.
        after = after + Work::storing(graph.ty(dense)) + Work::storing(graph.ty(result));
    }
    if !graph.is_constant(matrix.scatter.output()) {
        before = before + Work::storing(graph.ty(product.inputs[side]));
        after = after + Work::sorting(entries, &rows);
    }
    Opportunity::new(FusionKind::SparseDense, "keep the matrix sparse in the product", [product], before - after)
        .unless(!sparse.can_aggregate(Reduction::Sum, dtype), Obstacle::NoKernel)
}

fn multiply(pass: &mut Pass<'_>, product: &Node, side: usize, matrix: &Densified<'_>) -> Result<Value> {
    let ([rows, _], [height, width]) = (lengths(matrix, side), matrix.shape);
    let [positions, values] = [1, 2].map(|input| pass.moved(matrix.scatter.inputs[input]));
    let positions = pass.emit(Op::CheckIndices(Dim::from(height) * width), &[positions?])?;
    let mut coordinate = |function| {
        let expr = frit_ir::Expr::build(&[DType::I64], |e, args| {
            let width = e.constant(width);
            e.binary(function, args[0], width)
        })?;
        pass.emit(Op::Map(expr), &[positions])
    };
    let mut ends = [coordinate(Binary::Div)?, coordinate(Binary::Rem)?];
    if matrix.transposed != (side == 1) {
        ends.reverse();
    }
    let [offsets, order] = pass.sort_edges(ends[0], &rows)?;
    let (sources, values) =
        (pass.emit(Op::Gather(0), &[ends[1], order])?, pass.emit(Op::Gather(0), &[values?, order])?);

    let dense = pass.moved(product.inputs[1 - side])?;
    let rank = pass.graph.rank(dense);
    let table = pass.move_axis(dense, rank - 2 + side, 0)?;
    let (gathered, values) = (pass.emit(Op::Gather(0), &[table, sources])?, pass.column(values, rank)?);
    let messages = pass.binary(Binary::Mul, gathered, values)?;
    let sums = pass.emit(Op::SegmentReduce(Reduction::Sum), &[messages, offsets])?;
    pass.move_axis(sums, 0, rank - 2 + side)
}
