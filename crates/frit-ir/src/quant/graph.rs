//! Shorthands for adding the primitives that read quantized weights.

use super::QuantFormat;
use crate::{Binary, DType, Dim, Encoding, Graph, Linear, Matrix, Op, Result, TensorType, Value, bail, ensure};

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
}

impl Graph {
    /// [`Op::Dequantize`]. If only [`Graph::matmul`] and [`Graph::gather`] read the result, it is never computed.
    pub fn dequantize(&mut self, blocks: Value, format: &'static QuantFormat) -> Result<Value> {
        self.apply(Op::Dequantize(format), &[blocks])
    }

    /// `x [.., k]` through an [`Op::Linear`], which takes one matrix of rows. `others` are its other inputs.
    pub fn linear(&mut self, settings: Linear, x: Value, others: &[Value]) -> Result<Value> {
        let mut shape = self.shape(x).to_vec();
        let Some(depth) = shape.pop() else { bail!(Invalid, "cannot multiply {} by a matrix", self.ty(x)) };
        let rows = self.reshape(x, &[Dim::product(&shape), depth])?;
        let product = self.apply(Op::Linear(settings), &[&[rows], others].concat())?;
        shape.push(self.shape(product)[1].clone());
        self.reshape(product, &shape)
    }

    /// `x [.., k]` times the transpose of the matrix in `blocks`, with any `[zero, scale]` as in [`Encoding::Grid`].
    ///
    /// It is an [`Op::Linear`] where the weights are constant, and otherwise they are decoded on each run.
    pub fn quantized_matmul(
        &mut self,
        x: Value,
        (blocks, format): (Value, &'static QuantFormat),
        grid: Option<[Value; 2]>,
        allows_int8: bool,
    ) -> Result<Value> {
        let weights: Vec<_> = [blocks].into_iter().chain(grid.into_iter().flatten()).collect();
        let encoding = if grid.is_some() { Encoding::Grid(format) } else { Encoding::Blocks(format) };
        let matrix = Matrix { encoding, weights: self.ty(blocks), grid: grid.map(|grid| grid.map(|x| self.ty(x))) };
        let Ok([n, k]) = <[Dim; 2]>::try_from(matrix.shape()?) else {
            bail!(Invalid, "{} is not a matrix", matrix.weights)
        };
        let (dtype, is_constant) = (self.dtype(x), weights.iter().all(|&weight| self.is_constant(weight)));
        if dtype != DType::F64 && is_constant && n != 0 {
            return self.linear(Linear { allows_int8, ..Linear::new(encoding) }, x, &weights);
        }
        ensure!(self.rank(x) > 0, Invalid, "cannot multiply {} by a matrix", self.ty(x));
        let rows = self.raise_rank(x, 2)?;
        let mut matrix = self.dequantize(blocks, format)?;
        for (function, &parameter) in [Binary::Sub, Binary::Mul].into_iter().zip(&weights[1..]) {
            let groups = self.shape(parameter)[1].clone();
            let grouped = self.reshape(matrix, &[n.clone(), groups.clone(), k.div_floor(&groups)])?;
            matrix = self.unsqueeze(parameter, 2).and_then(|parameter| self.binary(function, grouped, parameter))?;
        }
        let matrix = self.cast(matrix, dtype).and_then(|matrix| self.reshape(matrix, &[n, k]))?;
        let operands = self.transpose(matrix, &[1, 0]).and_then(|columns| self.align(&[rows, columns], 2))?;
        let product = self.apply(Op::MatMul, &operands)?;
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
        self.as_quantized(node.inputs[0]).filter(|&(blocks, format)| {
            Matrix { encoding: Encoding::Blocks(format), weights: self.ty(blocks), grid: None }.shape().is_ok()
        })
    }
}
