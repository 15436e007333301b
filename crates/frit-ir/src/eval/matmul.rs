//! Matmuls.

use super::walk::{Clock, offset_of, repeating_strides};
use super::wide::{Reader, Wide, Writer, add_scaled, scratch};
use crate::{Result, Tensor};

/// A stack of matrices whose axes of length 1 repeat.
pub(super) struct Matrices<'a> {
    reader: Reader<'a>,
    strides: Vec<isize>,
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Matrices<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        let (shape, rank) = (tensor.shape(), tensor.rank());
        let (rows, columns) = (shape[rank - 2], shape[rank - 1]);
        Self { reader: Reader::new(tensor), strides: repeating_strides(shape), rows, columns }
    }

    /// The matrix at row-major `position` in `batch`, as a function of row and column.
    pub fn matrix<W: Wide>(&self, position: usize, batch: &[usize]) -> impl Fn(usize, usize) -> W {
        let (reader, start) = (self.reader, offset_of(position, batch, &self.strides));
        let (down, across) = (self.strides[batch.len()] as usize, self.strides[batch.len() + 1] as usize);
        move |row, column| reader.get(start + row * down + column * across)
    }
}

/// Fills a row-major matrix that has `columns` columns.
pub(super) fn load<W: Wide>(matrix: &mut [W], columns: usize, element: impl Fn(usize, usize) -> W) {
    for (row, values) in matrix.chunks_exact_mut(columns.max(1)).enumerate() {
        values.iter_mut().enumerate().for_each(|(column, value)| *value = element(row, column));
    }
}

/// `sums = factors × matrix`, where the matrix is row-major.
pub(super) fn row_product<W: Wide>(sums: &mut [W], factors: &[W], matrix: &[W]) {
    sums.fill(W::default());
    factors.iter().zip(matrix.chunks_exact(sums.len().max(1))).for_each(|(&factor, row)| add_scaled(sums, factor, row));
}

pub(super) fn matmul<W: Wide>(a: &Tensor, b: &Tensor, out: &mut Tensor, clock: &mut Clock) -> Result<()> {
    /// The columns of `b` that are widened at a time.
    const PANEL: usize = 128;
    let batch = out.shape()[..out.rank() - 2].to_vec();
    let (a, b, mut writer) = (Matrices::new(a), Matrices::new(b), Writer::new(out)?);
    let (depth, widest) = (a.columns, b.columns.min(PANEL));
    let mut panel: Vec<W> = scratch(depth * widest, clock.limits)?;
    let (mut factors, mut sums) = (scratch(depth, clock.limits)?, vec![W::default(); widest]);
    for position in 0..batch.iter().product() {
        let (left, right) = (a.matrix(position, &batch), b.matrix(position, &batch));
        for first in (0..b.columns).step_by(PANEL) {
            let width = widest.min(b.columns - first);
            let (panel, sums) = (&mut panel[..depth * width], &mut sums[..width]);
            load(panel, width, |row, column| right(row, first + column));
            for row in 0..a.rows {
                load(&mut factors, depth, |_, column| left(row, column));
                row_product(sums, &factors, panel);
                writer.set_all((position * a.rows + row) * b.columns + first, sums);
                clock.tick(panel.len())?;
            }
        }
    }
    Ok(())
}

pub(super) fn int8_matmul(
    operands: [&Tensor; 4],
    scale: Option<&Tensor>,
    out: &mut Tensor,
    clock: &mut Clock,
) -> Result<()> {
    let batch = out.shape()[..out.rank() - 2].to_vec();
    let (operands, scale, mut writer) = (operands.map(Matrices::new), scale.map(Matrices::new), Writer::new(out)?);
    let (rows, depth, columns) = (operands[0].rows, operands[0].columns, operands[1].columns);
    for position in 0..batch.iter().product() {
        let [a, b, a_zero, b_zero] = operands.each_ref().map(|operand| operand.matrix::<i128>(position, &batch));
        let scale = scale.as_ref().map(|scale| scale.matrix::<f64>(position, &batch));
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            let products = (0..depth).map(|k| (a(row, k) - a_zero(row, 0)) * (b(k, column) - b_zero(0, column)));
            let (sum, at) = (products.sum::<i128>() as i32, (position * rows + row) * columns + column);
            match &scale {
                Some(scale) => writer.set(at, f64::from(sum as f32 * scale(0, column) as f32)),
                None => writer.set(at, i128::from(sum)),
            }
            clock.tick(depth + 1)?;
        }
    }
    Ok(())
}
