//! Sparse matrices: making them, converting them, and their products with dense ones.

use frit_ir::{Binary, Limits, Op, Reduction, Scalar, Sizes, ensure, error, eval};

use crate::{DType, Dim, Graph, Reduce, Result, Value};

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
    rows: Value,
    columns: Value,
    values: Option<Value>,
    offsets: Value,
    /// The entries in the order of their rows, unless they have it already.
    order: Option<Value>,
}

impl Sparse {
    /// The numbers of its rows and its columns.
    pub fn shape(&self) -> &[Dim; 2] {
        &self.shape
    }

    /// The row of each entry, which is the target of each edge.
    pub fn rows(&self) -> Value {
        self.rows
    }

    /// The column of each entry, which is the source of each edge.
    pub fn columns(&self) -> Value {
        self.columns
    }

    /// The value of each entry, or nothing if all are 1.
    pub fn values(&self) -> Option<Value> {
        self.values
    }

    /// Where each row's entries start, and where the last row's end, in the matrix that [`Graph::to_csr`] gives.
    pub fn offsets(&self) -> Value {
        self.offsets
    }
}

/// Sparse matrices. Indices are `i32` or `i64`. One that is out of range, or a broken row offset, is an error that
/// names it.
impl Graph {
    /// A matrix of this shape from the row and the column of each entry, in any order.
    pub fn coo(&mut self, rows: Value, columns: Value, values: Option<Value>, shape: [Dim; 2]) -> Result<Sparse> {
        self.check_indices(rows, &shape[0], "rows")?;
        self.check_indices(columns, &shape[1], "columns")?;
        self.require_entries(columns, rows, "the columns")?;
        let (graph, targets) = (self.id, self.own(rows)?);
        let sorted: Vec<_> = self.inner.add(Op::SortEdges(shape[0].0.clone()), &[targets])?.outputs().collect();
        let [offsets, order] = [sorted[0], sorted[1]].map(|inner| Value { graph, inner });
        self.replace_values(&Sparse { shape, rows, columns, values: None, offsets, order: Some(order) }, values)
    }

    /// A matrix of `width` columns, whose row `r` has the entries from `offsets[r]` up to `offsets[r + 1]`.
    pub fn csr(
        &mut self,
        offsets: Value,
        columns: Value,
        values: Option<Value>,
        width: impl Into<Dim>,
    ) -> Result<Sparse> {
        let width = width.into();
        self.check_indices(columns, &width, "columns")?;
        let entry_rows = Op::EntryRows(self.length(columns, 0)?.0);
        let rows = self.build([offsets], |g, [offsets]| g.apply(entry_rows.clone(), &[offsets]))?;
        self.check_constant(&entry_rows, offsets, "offsets")?;
        let shape = [self.length(offsets, 0)? - 1, width];
        self.replace_values(&Sparse { shape, rows, columns, values: None, offsets, order: None }, values)
    }

    /// The edges among `nodes` nodes that a `[2, edges]` list gives: first their sources, then their targets.
    pub fn edge_list(&mut self, list: Value, nodes: impl Into<Dim>) -> Result<Sparse> {
        let (nodes, shape) = (nodes.into(), self.shape(list)?);
        ensure!(
            shape.len() == 2 && shape[0] == 2.into(),
            Invalid,
            "an edge list must be [2, edges], not {}",
            self.inner.ty(list.inner)
        );
        self.check_constant(&Op::CheckIndices(nodes.0.clone()), list, "edges")?;
        let mut ends = |row| self.slice(list, 0, row, 1).and_then(|ends| self.squeeze(ends, &[0]));
        let (sources, targets) = (ends(0)?, ends(1)?);
        self.coo(targets, sources, None, [nodes.clone(), nodes])
    }

    /// The same entries with other values, or with none.
    ///
    /// Values are usually a vector. With more axes, as for attention's heads, they scale the leading axes of a row.
    pub fn replace_values(&mut self, matrix: &Sparse, values: Option<Value>) -> Result<Sparse> {
        values.map(|values| self.require_entries(values, matrix.columns, "the values")).transpose()?;
        Ok(Sparse { values, ..matrix.clone() })
    }

    /// The transpose, which reverses every edge.
    pub fn sparse_transpose(&mut self, matrix: &Sparse) -> Result<Sparse> {
        let [height, width] = matrix.shape.clone();
        self.coo(matrix.columns, matrix.rows, matrix.values, [width, height])
    }

    /// The same matrix with its entries in the order of their rows, which its [offsets](Sparse::offsets) delimit.
    pub fn to_csr(&mut self, matrix: &Sparse) -> Result<Sparse> {
        let columns = self.in_row_order(matrix.columns, matrix)?;
        let values = matrix.values.map(|values| self.in_row_order(values, matrix)).transpose()?;
        self.csr(matrix.offsets, columns, values, &matrix.shape[1])
    }

    /// The elements of a matrix that are not zero, row by row.
    pub fn to_sparse(&mut self, dense: Value) -> Result<Sparse> {
        let shape = <[Dim; 2]>::try_from(self.shape(dense)?);
        let shape = shape.map_err(|_| error!(Invalid, "{} is not a matrix", self.inner.ty(dense.inner)))?;
        let flat = self.reshape(dense, [Dim::product(&shape)])?;
        let mask = self.cast(flat, DType::Bool)?;
        let (positions, width) = (self.nonzero(mask)?, self.dim_value(&shape[1])?);
        let mut coordinate = |function| self.build([positions, width], |g, [at, width]| g.binary(function, at, width));
        let (rows, columns) = (coordinate(Binary::Div)?, coordinate(Binary::Rem)?);
        let values = self.gather(flat, positions, 0)?;
        self.coo(rows, columns, Some(values), shape)
    }

    /// The matrix with its zeros written out. One without values gives `f32`.
    pub fn to_dense(&mut self, matrix: &Sparse) -> Result<Value> {
        let values = self.values_or_ones(matrix, DType::F32)?;
        self.build([matrix.rows, matrix.columns, values], |g, [rows, columns, values]| {
            let shape = matrix.shape.clone().map(|dim| dim.0);
            let [height, width] = &shape;
            let row = g.apply(Op::CheckIndices(height.clone()), &[rows])?;
            let (column, stride) = (g.apply(Op::CheckIndices(width.clone()), &[columns])?, g.size(width)?);
            let positions =
                g.map(&[row, stride, column], |e, a| e.mul(a[0], a[1]).and_then(|start| e.add(start, a[2])))?;
            let trailing = g.shape(values)[1..].to_vec();
            let zeros = g.fill(Scalar::from_i128(g.dtype(values), 0), &[&[height * width], &trailing[..]].concat())?;
            let flat = g.apply(Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }, &[zeros, positions, values])?;
            g.reshape(flat, &[&shape[..], &trailing].concat())
        })
    }

    /// `matrix × x`, where `x` is `[columns, ..]`.
    pub fn sparse_matmul(&mut self, matrix: &Sparse, x: Value) -> Result<Value> {
        self.aggregate(x, matrix, Reduce::Sum)
    }

    /// `x × matrix`, where `x` is `[.., rows]`.
    pub fn matmul_sparse(&mut self, x: Value, matrix: &Sparse) -> Result<Value> {
        let last = self.shape(x)?.len().saturating_sub(1);
        let (flipped, transposed) =
            (self.build([x], |g, [x]| g.move_axis(x, last, 0))?, self.sparse_transpose(matrix)?);
        let product = self.sparse_matmul(&transposed, flipped)?;
        self.build([product], |g, [product]| g.move_axis(product, 0, last))
    }

    /// `a × bᵀ` at the entries of `pattern` alone, whose values take no part: the sampled dense-dense product.
    ///
    /// `a` is `[rows, .., depth]` and `b` is `[columns, .., depth]`. The result is `[entries, ..]`.
    pub fn sampled_matmul(&mut self, pattern: &Sparse, a: Value, b: Value) -> Result<Value> {
        let ranks = [self.shape(a)?.len(), self.shape(b)?.len()];
        ensure!(
            ranks[0] == ranks[1] && ranks[0] > 1,
            Invalid,
            "a sampled product takes two matrices, or stacks of one rank"
        );
        self.require_rows(a, &pattern.shape[0], "the left side does not have a row for each of the pattern's rows")?;
        self.require_rows(
            b,
            &pattern.shape[1],
            "the right side does not have a row for each of the pattern's columns",
        )?;
        let (left, right) = (self.gather(a, pattern.rows, 0)?, self.gather(b, pattern.columns, 0)?);
        let products = self.mul(left, right)?;
        self.sum_last_axis(products)
    }

    pub(super) fn sum_last_axis(&mut self, x: Value) -> Result<Value> {
        let sums = self.reduce(x, &[-1], Reduce::Sum)?;
        self.squeeze(sums, &[-1])
    }

    /// `x`, which has a row for each entry, in the order of the matrix's rows.
    pub(super) fn in_row_order(&mut self, x: Value, matrix: &Sparse) -> Result<Value> {
        matrix.order.map_or(Ok(x), |order| self.gather(x, order, 0))
    }

    pub(super) fn values_or_ones(&mut self, matrix: &Sparse, dtype: DType) -> Result<Value> {
        let entries = self.length(matrix.columns, 0)?;
        matrix.values.map_or_else(|| self.build([], |g, []| g.fill(Scalar::from_i128(dtype, 1), &[entries.0])), Ok)
    }

    pub(super) fn require_rows(&mut self, x: Value, rows: &Dim, otherwise: &str) -> Result<()> {
        let found = self.length(x, 0)?;
        self.inner.require_equal(&found.0, &rows.0, otherwise).map(drop)
    }

    pub(super) fn require_entries(&mut self, x: Value, like: Value, role: &str) -> Result<()> {
        self.require_rows(x, &self.length(like, 0)?, &format!("{role} are not as many as the entries"))
    }

    fn check_indices(&self, indices: Value, bound: &Dim, role: &str) -> Result<()> {
        let ty = self.inner.ty(self.own(indices)?);
        let fits = ty.rank() == 1 && matches!(ty.dtype, DType::I32 | DType::I64);
        ensure!(fits, Invalid, "a sparse matrix's {role} must be a vector of i32 or i64, not {ty}");
        self.check_constant(&Op::CheckIndices(bound.0.clone()), indices, role)
    }

    /// Runs a checking operator now, if nothing that it needs waits for a run.
    fn check_constant(&self, check: &Op, part: Value, role: &str) -> Result<()> {
        let Some(tensor) = self.inner.as_constant(self.own(part)?).filter(|_| check.is_foldable()) else {
            return Ok(());
        };
        let outcome = eval::evaluate_op(check, std::slice::from_ref(tensor), &mut Sizes::default(), &Limits::default());
        frit_ir::Context::context(outcome, || format!("a sparse matrix's {role}")).map(drop)
    }
}
