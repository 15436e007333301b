//! Message passing, and the layers of graph networks that are made of it.

use frit_nn::gnn;

use crate::{Graph, Reduce, Result, Sparse, Value};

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
        self.build([x], |g, [x]| edges.aggregate(g, x, kind.to_ir()))
    }

    /// For each node, the messages of its edges combined. A node without edges gets zeros.
    ///
    /// `messages` has a row for each edge, and the edges' weights take no part. Where it is elementwise work on rows
    /// that are [gathered](Graph::gather) by [`Sparse::columns`] or [`Sparse::rows`], it is never stored.
    pub fn reduce_messages(&mut self, messages: Value, edges: &Sparse, kind: Reduce) -> Result<Value> {
        let edges = self.own_sparse(edges)?;
        self.build([messages], |g, [messages]| edges.reduce(g, messages, kind.to_ir()))
    }

    /// The softmax of `scores`, which has a row for each edge, among the edges that have the same target.
    pub fn edge_softmax(&mut self, scores: Value, edges: &Sparse) -> Result<Value> {
        let edges = self.own_sparse(edges)?;
        self.build([scores], |g, [scores]| gnn::edge_softmax(g, scores, edges))
    }

    /// `A + I`: the same edges, then one of weight 1 from each node to itself.
    pub fn add_self_loops(&mut self, edges: &Sparse) -> Result<Sparse> {
        let edges = self.own_sparse(edges)?;
        self.build_sparse(|g| gnn::add_self_loops(g, edges))
    }

    /// `D^-1/2 (A + I) D^-1/2`, where `D` holds the row sums of `A + I`. Edges without weights give `f32`.
    pub fn gcn_normalize(&mut self, edges: &Sparse) -> Result<Sparse> {
        let edges = self.own_sparse(edges)?;
        self.build_sparse(|g| gnn::gcn_normalize(g, edges))
    }

    /// A graph convolution (Kipf and Welling): `N x weightsᵀ + bias`, where `N` is what [`Graph::gcn_normalize`] gives.
    pub fn gcn_conv<'a>(
        &mut self,
        x: Value,
        edges: impl Into<Edges<'a>>,
        weights: Value,
        bias: Option<Value>,
    ) -> Result<Value> {
        let (edges, bias) = (self.matrix_of(edges.into(), x)?, self.own_optional(bias)?);
        self.build([x, weights], |g, [x, weights]| gnn::gcn(g, x, &edges, weights, bias))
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
        let (edges, bias) = (self.matrix_of(edges.into(), x)?, self.own_optional(bias)?);
        self.build([x, neighbours, own], |g, [x, weights @ ..]| gnn::sage(g, x, &edges, kind.to_ir(), weights, bias))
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
        let edges = self.matrix_of(edges.into(), x)?;
        self.build([x, weights, source, target], |g, [x, weights, vectors @ ..]| {
            gnn::gat(g, x, &edges, weights, vectors)
        })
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

    fn matrix_of(&mut self, edges: Edges<'_>, features: Value) -> Result<frit_nn::sparse::Sparse> {
        let matrix = match edges {
            Edges::List(list) => &self.edge_list(list, self.length(features, 0)?)?,
            Edges::Matrix(matrix) => matrix,
        };
        self.own_sparse(matrix).cloned()
    }
}
