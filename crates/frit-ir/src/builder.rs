//! Shorthands for adding nodes, with NumPy's broadcasting. Those that would change nothing add none.

use crate::text::List;
use crate::{
    Binary, DType, Dim, Expr, ExprBuilder, Graph, Limits, Literal, Op, Reduction, Reg, Result, Scalar, StringPool,
    Tensor, Unary, Value, ensure,
};

impl Graph {
    /// A constant. Any strings in it go into the current [`StringPool`].
    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        let tensor =
            if tensor.dtype() == DType::String { StringPool::intern(&tensor, &Limits::default())? } else { tensor };
        self.apply(Op::Constant(Literal(tensor)), &[])
    }

    /// A constant of rank zero.
    pub fn scalar(&mut self, value: impl Into<Scalar>) -> Result<Value> {
        self.constant(Tensor::scalar(value))
    }

    /// One value, repeated to `shape`.
    pub fn fill(&mut self, value: impl Into<Scalar>, shape: &[Dim]) -> Result<Value> {
        let value = self.scalar(value)?;
        self.broadcast(value, shape)
    }

    /// The values of some sizes, as an `i64` vector.
    pub fn sizes(&mut self, dims: &[Dim]) -> Result<Value> {
        match dims.iter().map(Dim::as_const).collect() {
            Some(numbers) => self.constant(Tensor::vector::<i64>(numbers)),
            None => self.apply(Op::Sizes(dims.to_vec()), &[]),
        }
    }

    /// The value of one size, as an `i64` of rank zero.
    pub fn size(&mut self, dim: &Dim) -> Result<Value> {
        let vector = self.sizes(std::slice::from_ref(dim))?;
        self.reshape(vector, &[])
    }

    /// The `i64` positions along one axis of a tensor of rank `rank`, with length 1 on the other axes.
    pub fn iota(&mut self, length: &Dim, axis: usize, rank: usize) -> Result<Value> {
        let positions = self.apply(Op::Iota(length.clone()), &[])?;
        let shape: Vec<_> = (0..rank).map(|at| if at == axis { length.clone() } else { Dim::ONE }).collect();
        self.reshape(positions, &shape)
    }

    /// The expression that `body` builds from one element of each operand.
    pub fn map(
        &mut self,
        operands: &[Value],
        body: impl FnOnce(&mut ExprBuilder, &[Reg]) -> Result<Reg>,
    ) -> Result<Value> {
        self.map_boxed(operands, Box::new(body))
    }

    fn map_boxed(&mut self, operands: &[Value], body: crate::expr::Body<'_>) -> Result<Value> {
        let dtypes: Vec<_> = operands.iter().map(|&operand| self.dtype(operand)).collect();
        let expr = Expr::build_boxed(&dtypes, body)?;
        let operands = self.align(operands, 0)?;
        self.apply(Op::Map(expr), &operands)
    }

    /// A function of each element.
    pub fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.map(&[x], |e, args| e.unary(function, args[0]))
    }

    /// A function of each pair of elements.
    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        self.map(&[a, b], |e, args| e.binary(function, args[0], args[1]))
    }

    /// `yes` where `condition` is true, and `no` elsewhere.
    pub fn select(&mut self, condition: Value, yes: Value, no: Value) -> Result<Value> {
        self.map(&[condition, yes, no], |e, args| e.select(args[0], args[1], args[2]))
    }

    /// The elements in another type.
    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        if self.dtype(x) == to { Ok(x) } else { self.map(&[x], |e, args| Ok(e.cast(args[0], to))) }
    }

    /// The same elements in another shape.
    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        if self.shape(x) == shape { Ok(x) } else { self.apply(Op::Reshape(shape.to_vec()), &[x]) }
    }

    /// With a new axis of length 1 at `axis`.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(x).to_vec();
        ensure!(axis <= shape.len(), Invalid, "{} can't get a new axis {axis}", self.ty(x));
        shape.insert(axis, Dim::ONE);
        self.reshape(x, &shape)
    }

    /// Without these axes, which must have length 1.
    pub fn squeeze(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        for &axis in axes {
            let length = self.ty(x).axis(axis)?.clone();
            self.require_equal(&length, &Dim::ONE, format_args!("axis {axis} can't be removed"))?;
        }
        let kept = self.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
        let shape: Vec<_> = kept.map(|(_, dim)| dim.clone()).collect();
        self.reshape(x, &shape)
    }

    /// With axes of length 1 in front, up to `rank`.
    pub fn raise_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        if self.rank(x) >= rank {
            return Ok(x);
        }
        self.reshape(x, &[&vec![Dim::ONE; rank - self.rank(x)], self.shape(x)].concat())
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        if order.iter().copied().eq(0..self.rank(x)) { Ok(x) } else { self.apply(Op::Transpose(order.to_vec()), &[x]) }
    }

    /// With axis `from` moved to position `to`, and the others in their order.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.ty(x).axis(from.max(to))?;
        let mut order: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, &order)
    }

    /// Repeated to `shape`.
    pub fn broadcast(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let x = self.raise_rank(x, shape.len())?;
        let from = self.shape(x).to_vec();
        if from == shape {
            return Ok(x);
        }
        if !self.flexible_broadcast && from.len() == shape.len() {
            for (a, b) in from.iter().zip(shape).filter(|(a, _)| **a != 1) {
                self.require_equal(a, b, format_args!("cannot broadcast {} to {}", List(&from), List(shape)))?;
            }
        }
        self.apply(Op::Broadcast(shape.to_vec()), &[x])
    }

    /// The shape that tensors of shapes `a` and `b` broadcast to.
    pub fn broadcast_shapes(&mut self, a: &[Dim], b: &[Dim]) -> Result<Vec<Dim>> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut shape = long.to_vec();
        for (joint, dim) in shape.iter_mut().rev().zip(short.iter().rev()).filter(|(_, dim)| **dim != 1) {
            *joint = match (joint.as_const(), dim.as_const()) {
                (Some(1), _) => dim.clone(),
                (Some(_), None) if self.flexible_broadcast => continue,
                (None, Some(_)) if self.flexible_broadcast => dim.clone(),
                // The longer one, unless one is empty.
                (None, None) if self.flexible_broadcast && joint != dim => {
                    joint.maximum(dim) * joint.minimum(dim).minimum(1)
                }
                _ => self.require_equal(joint, dim, format_args!("cannot broadcast {} with {}", List(a), List(b)))?,
            };
        }
        Ok(shape)
    }

    /// Gives operands one rank, so that all but their last `kept` axes broadcast as primitives require.
    pub fn align(&mut self, operands: &[Value], kept: usize) -> Result<Vec<Value>> {
        let rank = operands.iter().map(|&operand| self.rank(operand)).fold(kept, usize::max);
        let operands: Vec<_> = operands.iter().map(|&operand| self.raise_rank(operand, rank)).collect::<Result<_>>()?;
        if !self.flexible_broadcast {
            return Ok(operands);
        }
        let shapes: Vec<_> = operands.iter().map(|&operand| self.shape(operand).to_vec()).collect();
        let joint =
            shapes.iter().try_fold(Vec::new(), |joint, shape| self.broadcast_shapes(&joint, &shape[..rank - kept]))?;
        let stretch = |(operand, mut shape): (Value, Vec<Dim>)| {
            shape.iter_mut().zip(&joint).filter(|(dim, _)| **dim != 1).for_each(|(dim, joint)| *dim = joint.clone());
            self.broadcast(operand, &shape)
        };
        operands.into_iter().zip(shapes).map(stretch).collect()
    }

    /// `len` neighboring positions along an axis.
    pub fn slice(&mut self, x: Value, axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Value> {
        let (start, len) = (start.into(), len.into());
        if start == 0 && len == *self.ty(x).axis(axis)? {
            return Ok(x);
        }
        self.apply(Op::Slice { axis, start, len, step: 1 }, &[x])
    }

    /// Backwards along an axis.
    pub fn reverse(&mut self, x: Value, axis: usize) -> Result<Value> {
        let len = self.ty(x).axis(axis)?.clone();
        self.apply(Op::Slice { axis, start: &len - 1, len, step: -1 }, &[x])
    }

    /// Joined along an axis.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        match parts {
            &[only] => self.ty(only).axis(axis).map(|_| only),
            _ => self.apply(Op::Concat(axis), parts),
        }
    }

    /// Combined over `axes`, in any order, which stay with length 1.
    pub fn reduce(&mut self, kind: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        if axes.is_empty() { Ok(x) } else { self.apply(Op::Reduce { kind, axes }, &[x]) }
    }

    /// [`Op::Gather`]. Of a quantized table, only the gathered rows are decoded.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Result<Value> {
        if let Some((blocks, format)) = self.as_quantized(x).filter(|_| axis + 1 < self.rank(x)) {
            return self.apply(Op::Gather(axis), &[blocks, indices]).and_then(|rows| self.dequantize(rows, format));
        }
        self.apply(Op::Gather(axis), &[x, indices])
    }

    /// [`Op::Softmax`].
    pub fn softmax(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.apply(Op::Softmax { axis, log: false }, &[x])
    }

    /// NumPy's `matmul`: leading axes broadcast, and a vector counts as a row on the left or a column on the right.
    ///
    /// The transpose of a quantized matrix on the right stays quantized.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        if let Some((blocks, format)) = self.as_quantized_columns(b).filter(|_| self.dtype(a) == DType::F32) {
            return self.quantized_matmul(a, (blocks, format), None, false);
        }
        let (row, column) = (self.rank(a) == 1, self.rank(b) == 1);
        ensure!(self.rank(a) > 0 && self.rank(b) > 0, Invalid, "cannot multiply {} by {}", self.ty(a), self.ty(b));
        let b = if column { self.unsqueeze(b, 1)? } else { b };
        let operands = self.align(&[a, b], 2)?;
        let product = self.apply(Op::MatMul, &operands)?;
        let rank = self.rank(product);
        let added: Vec<_> = row.then_some(rank - 2).into_iter().chain(column.then_some(rank - 1)).collect();
        self.squeeze(product, &added)
    }
}
