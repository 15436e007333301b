//! Sparse matrices: making them, converting them, and their products with dense ones.

use frit_nn::sparse::Sparse as Matrix;

use crate::{Dim, Graph, Reduce, Result, Value};

/// A sparse matrix in a [`Graph`], or the edges of a graph: an entry at `(row, column)` is an edge from the node
/// `column` to the node `row`.
///
/// Its entries keep the order in which they were given, and so does everything that has a value for each of them.
/// Entries may repeat, and then add up. Its parts may be constants, inputs, or computed. Constants are checked when the
/// matrix is made and sorted when it is compiled. Other parts are checked in each run, and sorted once for all their uses.
///
/// ```
/// use frit::{DType, Device, Graph, Profile, Tensor};
///
/// let mut g = Graph::new();
/// let offsets = g.constant(Tensor::new(&[3], vec![0i64, 2, 3])?)?;
/// let columns = g.constant(Tensor::new(&[3], vec![0i64, 2, 1])?)?;
/// let values = g.constant(Tensor::new(&[3], vec![1.0f32, 10.0, -1.0])?)?;
/// let matrix = g.csr(offsets, columns, Some(values), 3)?;
/// let x = g.input("x", DType::F32, [3.into()])?;
/// let y = g.sparse_matmul(&matrix, x)?;
/// g.output("y", y)?;
///
/// let mut session = g.compile(Device::Cpu, Profile::default())?.session();
/// let outputs = session.run([("x", Tensor::new(&[3], vec![1.0f32, 2.0, 3.0])?)])?;
/// assert_eq!(*outputs["y"].values::<f32>()?, [31.0, -2.0]);
/// # Ok::<(), frit::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sparse {
    shape: [Dim; 2],
    graph: u64,
    inner: Matrix,
}

impl Sparse {
    /// The numbers of its rows and its columns.
    pub fn shape(&self) -> &[Dim; 2] {
        &self.shape
    }

    /// The row of each entry, which is the target of each edge.
    pub fn rows(&self) -> Value {
        Value { graph: self.graph, inner: self.inner.rows }
    }

    /// The column of each entry, which is the source of each edge.
    pub fn columns(&self) -> Value {
        Value { graph: self.graph, inner: self.inner.columns }
    }

    /// The value of each entry, or nothing if all are 1.
    pub fn values(&self) -> Option<Value> {
        self.inner.values.map(|inner| Value { graph: self.graph, inner })
    }

    /// Where each row's entries start, and where the last row's end, in the matrix that [`Graph::to_csr`] gives.
    pub fn offsets(&self) -> Value {
        Value { graph: self.graph, inner: self.inner.offsets }
    }
}

/// Sparse matrices. Indices are `i32` or `i64`. One that is out of range, or a broken row offset, is an error that
/// names it.
impl Graph {
    /// A matrix of this shape from the row and the column of each entry, in any order.
    pub fn coo(&mut self, rows: Value, columns: Value, values: Option<Value>, shape: [Dim; 2]) -> Result<Sparse> {
        let (rows, columns, values) = (self.own(rows)?, self.own(columns)?, self.own_optional(values)?);
        self.build_sparse(|g| Matrix::coo(g, rows, columns, values, shape.map(|dim| dim.0)))
    }

    /// A matrix of `width` columns, whose row `r` has the entries from `offsets[r]` up to `offsets[r + 1]`.
    pub fn csr(
        &mut self,
        offsets: Value,
        columns: Value,
        values: Option<Value>,
        width: impl Into<Dim>,
    ) -> Result<Sparse> {
        let (offsets, columns, values) = (self.own(offsets)?, self.own(columns)?, self.own_optional(values)?);
        self.build_sparse(|g| Matrix::csr(g, offsets, columns, values, width.into().0))
    }

    /// The edges among `nodes` nodes that a `[2, edges]` list gives: first their sources, then their targets.
    pub fn edge_list(&mut self, list: Value, nodes: impl Into<Dim>) -> Result<Sparse> {
        let list = self.own(list)?;
        self.build_sparse(|g| Matrix::edge_list(g, list, nodes.into().0))
    }

    /// The same entries with other values, or with none.
    ///
    /// Values are usually a vector. With more axes, as for attention's heads, they scale the leading axes of a row.
    pub fn replace_values(&mut self, matrix: &Sparse, values: Option<Value>) -> Result<Sparse> {
        let (matrix, values) = (self.own_sparse(matrix)?, self.own_optional(values)?);
        self.build_sparse(|g| matrix.with_values(g, values))
    }

    /// The transpose, which reverses every edge.
    pub fn sparse_transpose(&mut self, matrix: &Sparse) -> Result<Sparse> {
        let matrix = self.own_sparse(matrix)?;
        self.build_sparse(|g| matrix.transpose(g))
    }

    /// The same matrix with its entries in the order of their rows, which its [offsets](Sparse::offsets) delimit.
    pub fn to_csr(&mut self, matrix: &Sparse) -> Result<Sparse> {
        let matrix = self.own_sparse(matrix)?;
        self.build_sparse(|g| matrix.to_csr(g))
    }

    /// The elements of a matrix that are not zero, row by row.
    pub fn to_sparse(&mut self, dense: Value) -> Result<Sparse> {
        let dense = self.own(dense)?;
        self.build_sparse(|g| Matrix::from_dense(g, dense))
    }

    /// The matrix with its zeros written out. One without values gives `f32`.
    pub fn to_dense(&mut self, matrix: &Sparse) -> Result<Value> {
        let matrix = self.own_sparse(matrix)?;
        self.build([], |g, []| matrix.to_dense(g))
    }

    /// `matrix × x`, where `x` is `[columns, ..]`.
    pub fn sparse_matmul(&mut self, matrix: &Sparse, x: Value) -> Result<Value> {
        self.aggregate(x, matrix, Reduce::Sum)
    }

    /// `x × matrix`, where `x` is `[.., rows]`.
    pub fn matmul_sparse(&mut self, x: Value, matrix: &Sparse) -> Result<Value> {
        let matrix = self.own_sparse(matrix)?;
        self.build([x], |g, [x]| matrix.premultiplied(g, x))
    }

    /// `a × bᵀ` at the entries of `pattern` alone, whose values take no part: the sampled dense-dense product.
    ///
    /// `a` is `[rows, .., depth]` and `b` is `[columns, .., depth]`. The result is `[entries, ..]`.
    pub fn sampled_matmul(&mut self, pattern: &Sparse, a: Value, b: Value) -> Result<Value> {
        let pattern = self.own_sparse(pattern)?;
        self.build([a, b], |g, [a, b]| pattern.sampled_matmul(g, a, b))
    }

    pub(super) fn own_sparse<'a>(&self, matrix: &'a Sparse) -> Result<&'a Matrix> {
        self.own(matrix.rows()).map(|_| &matrix.inner)
    }

    pub(super) fn build_sparse(&mut self, make: impl FnOnce(&mut frit_ir::Graph) -> Result<Matrix>) -> Result<Sparse> {
        make(&mut self.inner).map(|inner| Sparse { shape: inner.shape.clone().map(Dim), graph: self.id, inner })
    }
}
