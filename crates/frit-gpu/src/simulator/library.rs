//! A library's matmul, as plain sums.

use frit_ir::{DType, Result, Scalar, ensure, error};

use super::{Allocation, span};
use crate::driver::{Command, Range};
use crate::library::{GemmSizes, LibraryGemm, Matrix};

fn element(range: &Range, dtype: DType, index: u32, access: impl FnOnce(&mut [u8])) -> Result<()> {
    let mut memory = Allocation::of(&range.memory)?;
    span(span(&mut memory, range.offset, range.bytes)?, index as usize * dtype.size(), dtype.size()).map(access)
}

fn load(range: &Range, dtype: DType, index: u32) -> Result<f64> {
    let mut bits = [0; 8];
    element(range, dtype, index, |bytes| bits[..bytes.len()].copy_from_slice(bytes))?;
    Ok(Scalar::from_bits(dtype, u64::from_le_bytes(bits)).to_f64())
}

pub fn multiply(product: &LibraryGemm, command: &Command) -> Result<()> {
    let ([left, right, result, _, residual, bias], Some(sizes)) =
        (&command.buffers[..], GemmSizes::of(&command.parameters))
    else {
        return Err(error!(Device, "a product's arguments do not fit it"));
    };
    let types = [product.factors, product.factors, product.result, product.result];
    for (matrix, dtype) in [sizes.left, sizes.right, sizes.result, sizes.residual].into_iter().zip(types) {
        let bytes = (matrix.offset | matrix.pitch | matrix.batch_stride) as usize * dtype.size();
        ensure!(bytes.is_multiple_of(LibraryGemm::ALIGNMENT), Device, "a matrix is off its alignment");
    }
    for at in 0..sizes.batch * sizes.rows * sizes.columns {
        let (batch, row, column) =
            (at / sizes.columns / sizes.rows, at / sizes.columns % sizes.rows, at % sizes.columns);
        let index = |matrix: Matrix, is_transposed: bool, row: u32, column: u32| {
            let (line, place) = if is_transposed { (column, row) } else { (row, column) };
            matrix.offset + batch * matrix.batch_stride + line * matrix.pitch + place
        };
        let mut sum = 0.0;
        for depth in 0..sizes.depth {
            sum += load(left, product.factors, index(sizes.left, product.is_left_transposed, row, depth))?
                * load(right, product.factors, index(sizes.right, product.is_right_transposed, depth, column))?;
        }
        if product.has_bias {
            sum += load(bias, product.result, sizes.bias_offset + column)?;
        }
        if product.has_residual {
            sum += load(residual, product.result, index(sizes.residual, false, row, column))?;
        }
        let bits = Scalar::from_f64(product.result, sum).bits().to_le_bytes();
        let store = |bytes: &mut [u8]| bytes.copy_from_slice(&bits[..bytes.len()]);
        element(result, product.result, index(sizes.result, false, row, column), store)?;
    }
    Ok(())
}
