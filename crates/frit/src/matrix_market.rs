//! Matrix Market files.

use std::path::Path;

use frit_formats::matrix_market::Matrix;
use frit_ir::Limits;

use crate::{DType, Graph, Result, Sparse, Tensor};
use frit_cpu::machine_memory;

/// The entries of a Matrix Market (`.mtx`) file, with those that its symmetry implies.
#[derive(Clone, Debug)]
pub struct MatrixMarket(Matrix);

impl MatrixMarket {
    /// Reads a file of coordinates or an array, of real numbers, integers or a pattern.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Matrix::open(path.as_ref()).map(Self)
    }

    /// The numbers of its rows and its columns.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape()
    }

    /// The `i64` list `[2, entries]` of the entries' columns, then their rows, counted from zero.
    pub fn edge_list(&self) -> Result<Tensor> {
        self.0.edge_list().map(Tensor)
    }

    /// The value of each entry, which in a pattern is 1.
    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        self.0.values(dtype).map(Tensor)
    }

    /// The matrix with its zeros written out, and repeated entries added up.
    pub fn to_dense(&self, dtype: DType) -> Result<Tensor> {
        self.0.to_dense(dtype, &Limits { memory: machine_memory(), ..Limits::default() }).map(Tensor)
    }
}

impl Graph {
    /// The matrix in a file, as a constant with `f32` values.
    pub fn sparse_constant(&mut self, matrix: &MatrixMarket) -> Result<Sparse> {
        let (list, values) = (self.constant(matrix.edge_list()?)?, self.constant(matrix.values(DType::F32)?)?);
        let mut ends = |row| self.slice(list, 0, row, 1).and_then(|ends| self.squeeze(ends, &[0]));
        let (columns, rows) = (ends(0)?, ends(1)?);
        self.coo(rows, columns, Some(values), matrix.shape().map(Into::into))
    }
}
