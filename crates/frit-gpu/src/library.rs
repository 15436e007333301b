//! Matmuls that a vendor's library computes. They are launched as kernels are, with buffers and parameters.

use frit_ir::DType;

use crate::lang::{BufferSlot, Interface, Parameter};

/// `result = left * right + bias + residual` for each of a batch of matrices, summed in `f32`.
///
/// Its buffers are the left, the right, the result, a workspace, the residual and the bias. The result stands in for
/// either of the last two that it lacks. Its parameters are those of [`GemmSizes`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LibraryGemm {
    /// The type of both factors in memory.
    pub factors: DType,
    /// That of the result, the residual and the bias: the factors' or `f32`.
    pub result: DType,
    /// Whether factors of `f32` may be rounded to TF32.
    pub rounds_to_tf32: bool,
    /// Whether the left factor's columns are dense, and not its rows.
    pub is_left_transposed: bool,
    /// The same for the right factor.
    pub is_right_transposed: bool,
    /// Whether it adds a value for each column.
    pub has_bias: bool,
    /// Whether it adds a matrix.
    pub has_residual: bool,
    /// The position of its algorithm among those that the library suggests, the best first.
    pub rank: usize,
}

impl LibraryGemm {
    /// Every matrix, each of its dense lines and the bias start at a multiple of this many bytes.
    pub const ALIGNMENT: usize = 16;
    /// The size of the workspace.
    pub const WORKSPACE_BYTES: usize = 8 << 20;

    /// What it must be launched with.
    pub fn interface(&self) -> Interface {
        let slot = |written| BufferSlot { bytes: Self::ALIGNMENT, written, atomic: false, is_faults: false };
        let buffers = [false, false, true, true, false, false].map(slot).to_vec();
        Interface { buffers, parameters: vec![Parameter::Argument; 17], ..Interface::default() }
    }
}

/// Where a batch of matrices lies in its buffer, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// The first element.
    pub offset: u32,
    /// The distance between dense lines.
    pub pitch: u32,
    /// The distance between matrices.
    pub batch_stride: u32,
}

/// The parameters of a [`LibraryGemm`], in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct GemmSizes {
    pub batch: u32,
    pub rows: u32,
    pub columns: u32,
    pub depth: u32,
    pub bias_offset: u32,
    pub left: Matrix,
    pub right: Matrix,
    pub result: Matrix,
    pub residual: Matrix,
}

impl GemmSizes {
    /// Reads a launch's parameters, unless there are too few or too many.
    pub fn of(parameters: &[u32]) -> Option<Self> {
        let (&[batch, rows, columns, depth, bias_offset], rest) = parameters.split_first_chunk()?;
        let (matrices, []) = rest.as_chunks() else { return None };
        let matrix = |[offset, pitch, batch_stride]: [u32; 3]| Matrix { offset, pitch, batch_stride };
        let [left, right, result, residual] = <[_; 4]>::try_from(matrices).ok()?.map(matrix);
        Some(Self { batch, rows, columns, depth, bias_offset, left, right, result, residual })
    }
}
