//! The type rules of the quantized primitives, and shorthands for adding them.

use super::{GROUP_UNIT, QuantFormat};
use crate::{Binary, DType, Dim, Graph, Op, Result, TensorType, Value, bail, ensure};

impl QuantFormat {
    /// The type of the weights that `blocks` holds along its last axis.
    pub fn decoded_type(&self, blocks: &TensorType) -> Result<TensorType> {
        let row = blocks.shape.last().and_then(Dim::as_usize);
        let Some(row) = row.filter(|row| blocks.dtype == DType::U8 && row.is_multiple_of(self.bytes)) else {
            bail!(Invalid, "{blocks} is not rows of {self} blocks, which take {} bytes each", self.bytes);
        };
        let mut shape = blocks.shape.clone();
        shape[blocks.rank() - 1] = Dim::from(row / self.bytes) * self.block;
        Ok(TensorType::new(DType::F32, shape))
    }

    /// `[n, k]`, if these are the inputs of an [`Op::QuantizedMatMul`] but for the first.
    pub(crate) fn matrix_shape(&self, blocks: &TensorType, grid: &[&TensorType]) -> Result<[Dim; 2]> {
        let [n, k] = &self.decoded_type(blocks)?.shape[..] else { bail!(Invalid, "{blocks} is not a matrix") };
        let is_cut_into = |groups: usize| {
            let units = k.as_usize().filter(|k| k.is_multiple_of(GROUP_UNIT)).map(|k| k / GROUP_UNIT);
            groups > 0 && units.is_some_and(|units| units > 0 && units.is_multiple_of(groups))
        };
        ensure!(is_cut_into(1), Invalid, "rows of {k} weights are not a positive multiple of {GROUP_UNIT}");
        ensure!(grid.is_empty() || grid.len() == 2 && self.is_bare(), Invalid, "{self} takes no such scales");
        for ty in grid {
            let fits =
                matches!(&ty.shape[..], [rows, groups] if rows == n && groups.as_usize().is_some_and(is_cut_into));
            ensure!(fits && ty.dtype == DType::F32, Invalid, "{ty} is no zero point or scale for {n} rows of {k}");
        }
        Ok([n.clone(), k.clone()])
    }
}

impl Graph {
    /// [`Op::Dequantize`]. If only [`Graph::matmul`] and [`Graph::gather`] read the result, it is never computed.
    pub fn dequantize(&mut self, blocks: Value, format: &'static QuantFormat) -> Result<Value> {
        self.apply(Op::Dequantize(format), &[blocks])
    }

    /// `x [.., k]` times the transpose of the matrix in `blocks`, with any `[zero, scale]` as in [`Op::QuantizedMatMul`].
    ///
    /// It is that primitive where the weights are constant, and otherwise they are decoded on each run.
    pub fn quantized_matmul(
        &mut self,
        x: Value,
        blocks: Value,
        format: &'static QuantFormat,
        grid: Option<[Value; 2]>,
    ) -> Result<Value> {
        let weights: Vec<_> = [blocks].into_iter().chain(grid.into_iter().flatten()).collect();
        let types: Vec<_> = weights.iter().map(|&weight| self.ty(weight)).collect();
        let [n, k] = format.matrix_shape(types[0], &types[1..])?;
        ensure!(self.rank(x) > 0, Invalid, "cannot multiply {} by a matrix", self.ty(x));
        let (rows, dtype) = (self.raise_rank(x, 2)?, self.dtype(x));
        let product = if dtype != DType::F64 && weights.iter().all(|&weight| self.is_constant(weight)) {
            self.apply(Op::QuantizedMatMul(format), &[&[rows], &weights[..]].concat())?
        } else {
            let mut matrix = self.dequantize(blocks, format)?;
            for (function, &parameter) in [Binary::Sub, Binary::Mul].into_iter().zip(&weights[1..]) {
                let groups = self.shape(parameter)[1].clone();
                let grouped = self.reshape(matrix, &[n.clone(), groups.clone(), k.div_floor(&groups)])?;
                matrix =
                    self.unsqueeze(parameter, 2).and_then(|parameter| self.binary(function, grouped, parameter))?;
            }
            let matrix = self.cast(matrix, dtype).and_then(|matrix| self.reshape(matrix, &[n, k]))?;
            let operands = self.transpose(matrix, &[1, 0]).and_then(|columns| self.align(&[rows, columns], 2))?;
            self.apply(Op::MatMul, &operands)?
        };
        if self.rank(x) == 1 { self.squeeze(product, &[0]) } else { Ok(product) }
    }

    /// The blocks and their format, if `x` is an [`Op::Dequantize`].
    pub(crate) fn as_quantized(&self, x: Value) -> Option<(Value, &'static QuantFormat)> {
        let node = self.producer(x);
        if let Op::Dequantize(format) = node.op { Some((node.inputs[0], format)) } else { None }
    }

    /// The same, if `b` is the transpose of such a matrix, and [`Graph::quantized_matmul`] takes that.
    pub(crate) fn as_quantized_columns(&self, b: Value) -> Option<(Value, &'static QuantFormat)> {
        let node = self.producer(b);
        matches!(&node.op, Op::Transpose(order) if order[..] == [1, 0]).then_some(())?;
        self.as_quantized(node.inputs[0]).filter(|&(blocks, format)| format.matrix_shape(self.ty(blocks), &[]).is_ok())
    }
}
