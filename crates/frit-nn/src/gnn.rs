//! The layers of graph neural networks. Weights are `[outputs, inputs]`.

use frit_ir::{Binary, DType, Dim, Graph, Reduction, Result, Scalar, Unary, Value, ensure};

use crate::linear::linear;
use crate::sparse::{Sparse, height, require_rows, sum_last_axis};

/// The slope below zero of the leaky ReLU in graph attention, as in its paper.
const ATTENTION_SLOPE: f64 = 0.2;

/// The softmax of `scores`, which has a row for each edge, among the edges that have the same target.
pub fn edge_softmax(g: &mut Graph, scores: Value, edges: &Sparse) -> Result<Value> {
    let largest = edges.reduce(g, scores, Reduction::Max).and_then(|largest| g.gather(largest, edges.rows, 0))?;
    let powers = g.binary(Binary::Sub, scores, largest).and_then(|shifted| g.unary(Unary::Exp, shifted))?;
    let totals = edges.reduce(g, powers, Reduction::Sum).and_then(|totals| g.gather(totals, edges.rows, 0))?;
    g.binary(Binary::Div, powers, totals)
}

/// `A + I`: the same edges, then one of weight 1 from each node to itself.
pub fn add_self_loops(g: &mut Graph, edges: &Sparse) -> Result<Sparse> {
    let [nodes, sources] = &edges.shape;
    g.require_equal(nodes, sources, "only a square matrix can get self-loops")?;
    let loops = g.iota(nodes, 0, 1)?;
    let mut extended = |ends| g.cast(ends, DType::I64).and_then(|ends| g.concat(&[ends, loops], 0));
    let (rows, columns) = (extended(edges.rows)?, extended(edges.columns)?);
    let weights = |weights| {
        let ty = g.ty(weights).with_axis(0, nodes);
        g.fill(Scalar::from_i128(ty.dtype, 1), &ty.shape).and_then(|ones| g.concat(&[weights, ones], 0))
    };
    let weights = edges.values.map(weights).transpose()?;
    Sparse::coo(g, rows, columns, weights, edges.shape.clone())
}

/// `D^-1/2 (A + I) D^-1/2`, where `D` holds the row sums of `A + I`.
pub fn gcn_normalize(g: &mut Graph, edges: &Sparse) -> Result<Sparse> {
    let edges = add_self_loops(g, edges)?;
    let weights = edges.values_or_ones(g)?;
    let sums = edges.reduce(g, weights, Reduction::Sum)?;
    let factors = g.map(&[sums], |e, args| {
        let factor = e.unary(Unary::Sqrt, args[0]).and_then(|root| e.div(1.0, root))?;
        e.eq(factor, f64::INFINITY).and_then(|is_isolated| e.select(is_isolated, 0.0, factor))
    })?;
    let (left, right) = (g.gather(factors, edges.rows, 0)?, g.gather(factors, edges.columns, 0)?);
    let scaled = g.binary(Binary::Mul, left, weights).and_then(|scaled| g.binary(Binary::Mul, scaled, right))?;
    edges.with_values(g, Some(scaled))
}

/// A graph convolution (Kipf and Welling, 2017).
pub fn gcn(g: &mut Graph, x: Value, edges: &Sparse, weights: Value, bias: Option<Value>) -> Result<Value> {
    let mixed = gcn_normalize(g, edges)?.aggregate(g, x, Reduction::Sum)?;
    linear(g, mixed, weights, bias)
}

/// A GraphSAGE layer (Hamilton et al., 2017).
pub fn sage(
    g: &mut Graph,
    x: Value,
    edges: &Sparse,
    kind: Reduction,
    [neighbors, own]: [Value; 2],
    bias: Option<Value>,
) -> Result<Value> {
    let (own, mixed) = (linear(g, x, own, None)?, edges.aggregate(g, x, kind)?);
    linear(g, mixed, neighbors, bias).and_then(|neighbors| g.binary(Binary::Add, neighbors, own))
}

/// A graph attention layer (Veličković et al., 2018), with its heads side by side.
pub fn gat(g: &mut Graph, x: Value, edges: &Sparse, weights: Value, [source, target]: [Value; 2]) -> Result<Value> {
    let (nodes, heads) = (height(g, x)?, g.shape(source).to_vec());
    ensure!(heads.len() == 2, Invalid, "attention vectors must be [heads, width], not {}", g.ty(source));
    require_rows(g, x, &edges.shape[0], "the features do not have a row for each node")?;
    let projected = linear(g, x, weights, None)?;
    let projected = g.reshape(projected, &[std::slice::from_ref(&nodes), &heads].concat())?;
    let mut score = |vector, ends| {
        let products = g.binary(Binary::Mul, projected, vector)?;
        sum_last_axis(g, products).and_then(|scores| g.gather(scores, ends, 0))
    };
    let halves = [score(source, edges.columns)?, score(target, edges.rows)?];
    let scores = g.map(&halves, |e, args| {
        let sum = e.add(args[0], args[1])?;
        e.mul(sum, ATTENTION_SLOPE).and_then(|leak| e.max(sum, leak))
    })?;
    let attention = edge_softmax(g, scores, edges)?;
    let mixed = edges.with_values(g, Some(attention))?.aggregate(g, projected, Reduction::Sum)?;
    g.reshape(mixed, &[nodes, Dim::product(&heads)])
}
