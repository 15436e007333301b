//! Sparse matrices: making them, converting them, and SpMM and SDDMM with dense ones.

use frit_ir::{
    Binary, Context, DType, Dim, Graph, Limits, Op, Reduction, Result, Scalar, Sizes, Value, ensure, error, eval,
};

use crate::compose::Compose;

/// A sparse matrix, or the edges of a graph: an entry at `(row, column)` is an edge from `column` to `row`.
#[derive(Clone, Debug)]
pub struct Sparse {
    /// The numbers of its rows and its columns.
    pub shape: [Dim; 2],
    /// The row of each entry.
    pub rows: Value,
    /// The column of each entry.
    pub columns: Value,
    /// The value of each entry, or nothing if all are 1.
    pub values: Option<Value>,
    /// Where each row's entries start once they are sorted, and where the last row's end.
    pub offsets: Value,
    /// The entries in the order of their rows, unless they have it already.
    order: Option<Value>,
}

/// The length of the first axis.
pub(crate) fn height(g: &Graph, x: Value) -> Result<Dim> {
    g.ty(x).axis(0).cloned()
}

pub(crate) fn require_rows(g: &mut Graph, x: Value, rows: &Dim, otherwise: &str) -> Result<()> {
    g.require_equal(&height(g, x)?, rows, otherwise).map(drop)
}

pub(crate) fn sum_last_axis(g: &mut Graph, x: Value) -> Result<Value> {
    let last = [g.rank(x).saturating_sub(1)];
    g.reduce(Reduction::Sum, x, &last).and_then(|sums| g.squeeze(sums, &last))
}

/// `x` with axes of length 1 at its end, so that it broadcasts along the leading axes of `like`.
fn leading(g: &mut Graph, x: Value, like: Value) -> Result<Value> {
    let mut shape = g.shape(x).to_vec();
    ensure!(shape.len() <= g.rank(like), Invalid, "{} has more axes than {}", g.ty(x), g.ty(like));
    shape.resize(g.rank(like), Dim::ONE);
    g.reshape(x, &shape)
}

fn check_indices(g: &Graph, indices: Value, bound: &Dim, role: &str) -> Result<()> {
    let ty = g.ty(indices);
    let fits = ty.rank() == 1 && matches!(ty.dtype, DType::I32 | DType::I64);
    ensure!(fits, Invalid, "a sparse matrix's {role} must be a vector of i32 or i64, not {ty}");
    check_constant(g, &Op::CheckIndices(bound.clone()), indices, role)
}

/// Runs a checking operator now, if nothing that it needs waits for a run.
fn check_constant(g: &Graph, check: &Op, part: Value, role: &str) -> Result<()> {
    let Some(tensor) = g.as_constant(part).filter(|_| check.is_foldable()) else { return Ok(()) };
    let outcome = eval::evaluate_op(check, std::slice::from_ref(tensor), &mut Sizes::default(), &Limits::default());
    outcome.context(|| format!("a sparse matrix's {role}")).map(drop)
}

impl Sparse {
    /// From the row and the column of each entry, in any order.
    pub fn coo(g: &mut Graph, rows: Value, columns: Value, values: Option<Value>, shape: [Dim; 2]) -> Result<Self> {
        check_indices(g, rows, &shape[0], "rows")?;
        check_indices(g, columns, &shape[1], "columns")?;
        require_rows(g, columns, &height(g, rows)?, "the columns are not as many as the entries")?;
        let sorted: Vec<_> = g.add(Op::SortEdges(shape[0].clone()), &[rows])?.outputs().collect();
        Self { shape, rows, columns, values: None, offsets: sorted[0], order: Some(sorted[1]) }.with_values(g, values)
    }

    /// With `width` columns, where row `r` has the entries from `offsets[r]` up to `offsets[r + 1]`.
    pub fn csr(g: &mut Graph, offsets: Value, columns: Value, values: Option<Value>, width: Dim) -> Result<Self> {
        check_indices(g, columns, &width, "columns")?;
        let entry_rows = Op::EntryRows(height(g, columns)?);
        let rows = g.apply(entry_rows.clone(), &[offsets])?;
        check_constant(g, &entry_rows, offsets, "offsets")?;
        let shape = [height(g, offsets)? - 1, width];
        Self { shape, rows, columns, values: None, offsets, order: None }.with_values(g, values)
    }

    /// From a `[2, edges]` list: first the sources, then the targets.
    pub fn edge_list(g: &mut Graph, list: Value, nodes: Dim) -> Result<Self> {
        let is_list = g.rank(list) == 2 && g.shape(list)[0] == 2;
        ensure!(is_list, Invalid, "an edge list must be [2, edges], not {}", g.ty(list));
        check_constant(g, &Op::CheckIndices(nodes.clone()), list, "edges")?;
        let (sources, targets) = (g.part(list, 0, 0)?, g.part(list, 0, 1)?);
        Self::coo(g, targets, sources, None, [nodes.clone(), nodes])
    }

    /// The elements of a matrix that are not zero, row by row.
    pub fn from_dense(g: &mut Graph, dense: Value) -> Result<Self> {
        let shape = <[Dim; 2]>::try_from(g.shape(dense).to_vec());
        let shape = shape.map_err(|_| error!(Invalid, "{} is not a matrix", g.ty(dense)))?;
        let flat = g.merge_axes(dense, 0..2)?;
        let mask = g.cast(flat, DType::Bool)?;
        let (positions, width) = (g.apply(Op::NonZero(g.fresh_count()), &[mask])?, g.size(&shape[1])?);
        let (rows, columns) = (g.binary(Binary::Div, positions, width)?, g.binary(Binary::Rem, positions, width)?);
        let values = g.gather(flat, positions, 0)?;
        Self::coo(g, rows, columns, Some(values), shape)
    }

    /// The same entries with other values, or with none.
    pub fn with_values(&self, g: &mut Graph, values: Option<Value>) -> Result<Self> {
        values.map(|values| self.require_entries(g, values, "the values")).transpose()?;
        Ok(Self { values, ..self.clone() })
    }

    /// With every edge reversed.
    pub fn transpose(&self, g: &mut Graph) -> Result<Self> {
        let [height, width] = self.shape.clone();
        Self::coo(g, self.columns, self.rows, self.values, [width, height])
    }

    /// With its entries in the order of their rows.
    pub fn to_csr(&self, g: &mut Graph) -> Result<Self> {
        let columns = self.in_row_order(g, self.columns)?;
        let values = self.values.map(|values| self.in_row_order(g, values)).transpose()?;
        Self::csr(g, self.offsets, columns, values, self.shape[1].clone())
    }

    /// With its zeros written out.
    pub fn to_dense(&self, g: &mut Graph) -> Result<Value> {
        let (values, [height, width]) = (self.values_or_ones(g)?, &self.shape);
        let row = g.apply(Op::CheckIndices(height.clone()), &[self.rows])?;
        let (column, stride) = (g.apply(Op::CheckIndices(width.clone()), &[self.columns])?, g.size(width)?);
        let positions = g.map(&[row, stride, column], |e, a| e.mul(a[0], a[1]).and_then(|start| e.add(start, a[2])))?;
        let trailing = g.shape(values)[1..].to_vec();
        let zeros = g.zeros(g.dtype(values), &[&[height * width], &trailing[..]].concat())?;
        let flat = g.apply(Op::Scatter { axis: 0, combine: Some(Reduction::Sum) }, &[zeros, positions, values])?;
        g.reshape(flat, &[&self.shape[..], &trailing].concat())
    }

    /// For each row, its columns' rows of `x` combined, each times its entry's value. With sums, this is SpMM.
    pub fn aggregate(&self, g: &mut Graph, x: Value, kind: Reduction) -> Result<Value> {
        require_rows(g, x, &self.shape[1], "the dense side does not have a row for each of the sparse side's columns")?;
        let mut messages = self.in_row_order(g, self.columns).and_then(|sources| g.gather(x, sources, 0))?;
        if let Some(weights) = self.values {
            let weights = self.in_row_order(g, weights).and_then(|weights| leading(g, weights, x))?;
            messages = g.binary(Binary::Mul, messages, weights)?;
        }
        self.reduce_sorted(g, messages, kind)
    }

    /// For each row, the messages of its entries combined. A row without entries gets zeros.
    pub fn reduce(&self, g: &mut Graph, messages: Value, kind: Reduction) -> Result<Value> {
        self.require_entries(g, messages, "the messages")?;
        self.in_row_order(g, messages).and_then(|sorted| self.reduce_sorted(g, sorted, kind))
    }

    /// `x × self`, where `x` is `[.., rows]`.
    pub fn premultiplied(&self, g: &mut Graph, x: Value) -> Result<Value> {
        let last = g.rank(x).saturating_sub(1);
        let flipped = g.move_axis(x, last, 0)?;
        self.transpose(g)?.aggregate(g, flipped, Reduction::Sum).and_then(|y| g.move_axis(y, 0, last))
    }

    /// SDDMM: `a × bᵀ` at the entries alone.
    pub fn sampled_matmul(&self, g: &mut Graph, a: Value, b: Value) -> Result<Value> {
        let are_alike = g.rank(a) == g.rank(b) && g.rank(a) > 1;
        ensure!(are_alike, Invalid, "a sampled product takes two matrices, or stacks of one rank");
        require_rows(g, a, &self.shape[0], "the left side does not have a row for each of the pattern's rows")?;
        require_rows(g, b, &self.shape[1], "the right side does not have a row for each of the pattern's columns")?;
        let (a, b) = (g.gather(a, self.rows, 0)?, g.gather(b, self.columns, 0)?);
        g.binary(Binary::Mul, a, b).and_then(|products| sum_last_axis(g, products))
    }

    /// Its values, or `f32` ones.
    pub(crate) fn values_or_ones(&self, g: &mut Graph) -> Result<Value> {
        self.values.map_or_else(|| g.fill(Scalar::from(1f32), &[height(g, self.columns)?]), Ok)
    }

    fn in_row_order(&self, g: &mut Graph, x: Value) -> Result<Value> {
        self.order.map_or(Ok(x), |order| g.gather(x, order, 0))
    }

    fn require_entries(&self, g: &mut Graph, x: Value, role: &str) -> Result<()> {
        require_rows(g, x, &height(g, self.columns)?, &format!("{role} are not as many as the entries"))
    }

    fn reduce_sorted(&self, g: &mut Graph, messages: Value, kind: Reduction) -> Result<Value> {
        let combined = g.apply(Op::SegmentReduce(kind), &[messages, self.offsets])?;
        if matches!(kind, Reduction::Sum | Reduction::Mean) {
            return Ok(combined);
        }
        let (starts, ends) =
            (g.slice(self.offsets, 0, 0, &self.shape[0])?, g.slice(self.offsets, 0, 1, &self.shape[0])?);
        let has_edges = g.binary(Binary::Lt, starts, ends).and_then(|has_edges| leading(g, has_edges, combined))?;
        g.map(&[has_edges, combined], |e, args| e.select(args[0], args[1], 0.0))
    }
}
