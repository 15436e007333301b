//! Message passing, and the layers of graph networks that are made of it.

use frit_ir::{Binary, Op, Reduction, Scalar, Unary, ensure};

use crate::{DType, Dim, Graph, Reduce, Result, Sparse, Value};

/// The slope below zero of the leaky ReLU in graph attention, as in its paper.
const ATTENTION_SLOPE: f64 = 0.2;

/// The edges to pass messages along: a `[2, edges]` list of sources and targets, or a reference to a [`Sparse`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Edges<'a> {
    /// See [`Graph::edge_list`]. Its nodes are the rows of the features that it is used with.
    List(Value),
    /// Its values, if it has any, weigh the edges.
    Matrix(&'a Sparse),
}

impl From<Value> for Edges<'_> {
    fn from(list: Value) -> Self {
        Self::List(list)
    }
}

impl<'a> From<&'a Sparse> for Edges<'a> {
    fn from(matrix: &'a Sparse) -> Self {
        Self::Matrix(matrix)
    }
}

/// Graph networks. Weights are `[outputs, inputs]`, as in [`Graph::linear`].
impl Graph {
    /// For each node, its sources' rows of `x` combined, each times its edge's weight. A node without edges gets zeros.
    ///
    /// The mean divides by the number of edges, whatever their weights.
    pub fn aggregate<'a>(&mut self, x: Value, edges: impl Into<Edges<'a>>, kind: Reduce) -> Result<Value> {
        let edges = self.matrix_of(edges.into(), x)?;
        self.require_rows(
            x,
            &edges.shape()[1],
            "the dense side does not have a row for each of the sparse side's columns",
        )?;
        let sources = self.in_row_order(edges.columns(), &edges)?;
        let mut messages = self.gather(x, sources, 0)?;
        if let Some(weights) = edges.values() {
            let weights = self.in_row_order(weights, &edges)?;
            let weights = self.leading(weights, x)?;
            messages = self.mul(messages, weights)?;
        }
        self.reduce_sorted(messages, &edges, kind)
    }

    /// For each node, the messages of its edges combined. A node without edges gets zeros.
    ///
    /// `messages` has a row for each edge, and the edges' weights take no part. Where it is elementwise work on rows
    /// that are [gathered](Graph::gather) by [`Sparse::columns`] or [`Sparse::rows`], it is never stored.
    pub fn reduce_messages(&mut self, messages: Value, edges: &Sparse, kind: Reduce) -> Result<Value> {
        self.require_entries(messages, edges.columns(), "the messages")?;
        let sorted = self.in_row_order(messages, edges)?;
        self.reduce_sorted(sorted, edges, kind)
    }

    /// The softmax of `scores`, which has a row for each edge, among the edges that have the same target.
    pub fn edge_softmax(&mut self, scores: Value, edges: &Sparse) -> Result<Value> {
        let largest = self.reduce_messages(scores, edges, Reduce::Max)?;
        let largest = self.gather(largest, edges.rows(), 0)?;
        let shifted = self.sub(scores, largest)?;
        let powers = self.exp(shifted)?;
        let totals = self.reduce_messages(powers, edges, Reduce::Sum)?;
        let totals = self.gather(totals, edges.rows(), 0)?;
        self.div(powers, totals)
    }

    /// `A + I`: the same edges, then one of weight 1 from each node to itself.
    pub fn add_self_loops(&mut self, edges: &Sparse) -> Result<Sparse> {
        let [nodes, sources] = edges.shape();
        self.inner.require_equal(&nodes.0, &sources.0, "only a square matrix can get self-loops")?;
        let loops = self.iota(nodes)?;
        let mut extended = |ends: Value| {
            let ends = self.cast(ends, DType::I64)?;
            self.concat(&[ends, loops], 0)
        };
        let (rows, columns) = (extended(edges.rows())?, extended(edges.columns())?);
        let weights = |weights| {
            self.build([weights], |g, [weights]| {
                let ty = g.ty(weights).with_axis(0, &nodes.0);
                let ones = g.fill(Scalar::from_i128(ty.dtype, 1), &ty.shape)?;
                g.concat(&[weights, ones], 0)
            })
        };
        let weights = edges.values().map(weights).transpose()?;
        self.coo(rows, columns, weights, edges.shape().clone())
    }

    /// `D^-1/2 (A + I) D^-1/2`, where `D` holds the row sums of `A + I`. Edges without weights give `f32`.
    pub fn gcn_normalize(&mut self, edges: &Sparse) -> Result<Sparse> {
        let edges = self.add_self_loops(edges)?;
        let weights = self.values_or_ones(&edges, DType::F32)?;
        let sums = self.reduce_messages(weights, &edges, Reduce::Sum)?;
        let factors = self.build([sums], |g, [sums]| {
            g.map(&[sums], |e, args| {
                let factor = e.unary(Unary::Sqrt, args[0]).and_then(|root| e.div(1.0, root))?;
                e.eq(factor, f64::INFINITY).and_then(|is_isolated| e.select(is_isolated, 0.0, factor))
            })
        })?;
        let (left, right) = (self.gather(factors, edges.rows(), 0)?, self.gather(factors, edges.columns(), 0)?);
        let scaled = self.mul(left, weights)?;
        let scaled = self.mul(scaled, right)?;
        self.replace_values(&edges, Some(scaled))
    }

    /// A graph convolution (Kipf and Welling): `N x weightsᵀ + bias`, where `N` is what [`Graph::gcn_normalize`] gives.
    pub fn gcn_conv<'a>(
        &mut self,
        x: Value,
        edges: impl Into<Edges<'a>>,
        weights: Value,
        bias: Option<Value>,
    ) -> Result<Value> {
        let edges = self.matrix_of(edges.into(), x)?;
        let normalized = self.gcn_normalize(&edges)?;
        let mixed = self.sparse_matmul(&normalized, x)?;
        self.linear(mixed, weights, bias)
    }

    /// A GraphSAGE layer (Hamilton et al.): `aggregate(x) neighboursᵀ + bias + x ownᵀ`, with `[neighbours, own]` weights.
    pub fn sage_conv<'a>(
        &mut self,
        x: Value,
        edges: impl Into<Edges<'a>>,
        kind: Reduce,
        [neighbours, own]: [Value; 2],
        bias: Option<Value>,
    ) -> Result<Value> {
        let (own, mixed) = (self.linear(x, own, None)?, self.aggregate(x, edges, kind)?);
        let neighbours = self.linear(mixed, neighbours, bias)?;
        self.add(neighbours, own)
    }

    /// A graph attention layer (Veličković et al.), with its heads side by side.
    ///
    /// `source` and `target` are `[heads, width]`, and `weights` is `[heads × width, inputs]`. The edges' weights take no
    /// part. For nodes to attend to themselves, pass what [`Graph::add_self_loops`] gives.
    pub fn gat_conv<'a>(
        &mut self,
        x: Value,
        edges: impl Into<Edges<'a>>,
        weights: Value,
        [source, target]: [Value; 2],
    ) -> Result<Value> {
        let (edges, nodes, heads) = (self.matrix_of(edges.into(), x)?, self.length(x, 0)?, self.shape(source)?);
        ensure!(
            heads.len() == 2,
            Invalid,
            "attention vectors must be [heads, width], not {}",
            self.inner.ty(source.inner)
        );
        self.require_rows(x, &edges.shape()[0], "the features do not have a row for each node")?;
        let projected = self.linear(x, weights, None)?;
        let projected = self.reshape(projected, [std::slice::from_ref(&nodes), &heads].concat())?;
        let mut score = |vector, ends| {
            let products = self.mul(projected, vector)?;
            let scores = self.sum_last_axis(products)?;
            self.gather(scores, ends, 0)
        };
        let halves = [score(source, edges.columns())?, score(target, edges.rows())?];
        let scores = self.build(halves, |g, halves| {
            g.map(&halves, |e, args| {
                let sum = e.add(args[0], args[1])?;
                e.mul(sum, ATTENTION_SLOPE).and_then(|leak| e.max(sum, leak))
            })
        })?;
        let attention = self.edge_softmax(scores, &edges)?;
        let weighted = self.replace_values(&edges, Some(attention))?;
        let mixed = self.sparse_matmul(&weighted, projected)?;
        self.reshape(mixed, [nodes, Dim::product(&heads)])
    }

    /// For each bag, its rows of `table` combined, each times its weight. An empty bag gets zeros.
    ///
    /// Bag `b` has the `indices` from `offsets[b]` up to `offsets[b + 1]`, so there is one more offset than bags.
    pub fn embedding_bag(
        &mut self,
        table: Value,
        indices: Value,
        offsets: Value,
        weights: Option<Value>,
        kind: Reduce,
    ) -> Result<Value> {
        let bags = self.csr(offsets, indices, weights, self.length(table, 0)?)?;
        self.aggregate(table, &bags, kind)
    }

    fn matrix_of(&mut self, edges: Edges<'_>, features: Value) -> Result<Sparse> {
        match edges {
            Edges::List(list) => self.edge_list(list, self.length(features, 0)?),
            Edges::Matrix(matrix) => Ok(matrix.clone()),
        }
    }

    /// `x` with axes of length 1 at its end, so that it broadcasts along the leading axes of `like`.
    fn leading(&mut self, x: Value, like: Value) -> Result<Value> {
        let (mut shape, rank) = (self.shape(x)?, self.shape(like)?.len());
        ensure!(
            shape.len() <= rank,
            Invalid,
            "{} has more axes than {}",
            self.inner.ty(x.inner),
            self.inner.ty(like.inner)
        );
        shape.resize(rank, Dim::ONE);
        self.reshape(x, shape)
    }

    /// Combines messages that are in the order of their rows.
    fn reduce_sorted(&mut self, messages: Value, edges: &Sparse, kind: Reduce) -> Result<Value> {
        let (kind, offsets, rows) = (kind.to_ir(), edges.offsets(), &edges.shape()[0]);
        let combined = self.build([messages, offsets], |g, inputs| g.apply(Op::SegmentReduce(kind), &inputs))?;
        if matches!(kind, Reduction::Sum | Reduction::Mean) {
            return Ok(combined);
        }
        let bounds = [self.slice(offsets, 0, 0, rows)?, self.slice(offsets, 0, 1, rows)?];
        let has_edges = self.build(bounds, |g, [starts, ends]| g.binary(Binary::Lt, starts, ends))?;
        let has_edges = self.leading(has_edges, combined)?;
        self.build([has_edges, combined], |g, operands| g.map(&operands, |e, args| e.select(args[0], args[1], 0.0)))
    }
}
