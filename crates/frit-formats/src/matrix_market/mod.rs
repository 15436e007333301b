//! Matrix Market (`.mtx`) files.

mod parse;
#[cfg(test)]
mod tests;

use std::path::Path;

use frit_ir::{Context, DType, Limits, Result, Scalar, Tensor, ensure};

use crate::file;

/// An entry's value. Integers stay exact.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Number {
    Integer(i128),
    Real(f64),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    row: usize,
    column: usize,
    value: Number,
}

/// A matrix as its entries: those in its file, in their order, and then those that its symmetry implies.
///
/// An array's entries are its elements that are not zero. Coordinates may repeat.
#[derive(Clone, Debug)]
pub struct Matrix {
    shape: [usize; 2],
    entries: Vec<Entry>,
}

impl Number {
    fn to_f64(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Real(value) => value,
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(a), Self::Integer(b)) => Self::Integer(a.saturating_add(b)),
            _ => Self::Real(self.to_f64() + other.to_f64()),
        }
    }

    fn negated(self) -> Self {
        match self {
            Self::Integer(value) => Self::Integer(value.saturating_neg()),
            Self::Real(value) => Self::Real(-value),
        }
    }
}

impl Entry {
    /// Its value in `dtype`, if no more than float rounding is lost.
    fn scalar(&self, dtype: DType) -> Result<Scalar> {
        let real = self.value.to_f64();
        let whole = if let Number::Integer(value) = self.value { value } else { real as i128 };
        let scalar = if dtype.is_float() { Scalar::from_f64(dtype, real) } else { Scalar::from_i128(dtype, whole) };
        let kept = match dtype.is_float() {
            true => scalar.to_f64().is_finite() == real.is_finite(),
            false => scalar.to_i128() == whole && real.fract() == 0.0,
        };
        ensure!(
            kept,
            Input,
            "{dtype} can't hold the value {real:?} in row {}, column {}",
            self.row + 1,
            self.column + 1
        );
        Ok(scalar)
    }
}

impl Matrix {
    /// Whether a file's name or its first bytes say that it is in this format.
    pub fn is_in(path: &Path) -> bool {
        let has_extension = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("mtx"));
        has_extension || file::head(path).is_ok_and(|head| parse::has_banner(&head))
    }

    /// Reads a file.
    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(file::open(path)?.bytes()).context(|| path.display())
    }

    /// Reads a file's contents. It takes memory in proportion to their length, whatever sizes they declare.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        parse::matrix(bytes)
    }

    /// The numbers of its rows and its columns.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The `i64` list `[2, entries]` of the entries' columns, then their rows, counted from zero.
    pub fn edge_list(&self) -> Result<Tensor> {
        let (columns, rows) =
            (self.entries.iter().map(|entry| entry.column), self.entries.iter().map(|entry| entry.row));
        Tensor::new(&[2, self.entries.len()], columns.chain(rows).map(|index| index as i64).collect())
    }

    /// The value of each entry.
    pub fn values(&self, dtype: DType) -> Result<Tensor> {
        Tensor::from_fn(dtype, &[self.entries.len()], &Limits::default(), |at| self.entries[at].scalar(dtype))
    }

    /// The matrix with its zeros written out, and repeated entries added up.
    pub fn to_dense(&self, dtype: DType, limits: &Limits) -> Result<Tensor> {
        let mut dense = Tensor::zeros(dtype, &self.shape, limits)?;
        let mut sorted = self.entries.clone();
        sorted.sort_by_key(|entry| (entry.row, entry.column));
        let bytes = dense.bytes_mut()?;
        for repeats in sorted.chunk_by(|a, b| (a.row, a.column) == (b.row, b.column)) {
            let value = repeats[1..].iter().fold(repeats[0].value, |sum, entry| sum.plus(entry.value));
            let entry = Entry { value, ..repeats[0] };
            entry.scalar(dtype)?.write(&mut bytes[(entry.row * self.shape[1] + entry.column) * dtype.size()..]);
        }
        Ok(dense)
    }
}
