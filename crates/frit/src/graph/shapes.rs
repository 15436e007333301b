//! Moving and choosing elements.

use frit_ir::{Op, Scalar, error};

use super::{resolve_axes, resolve_axis, wrap_axis};
use crate::{Dim, Graph, Result, Value};

/// Where padding takes its elements from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This number.
    Constant(f64),
    /// A mirror on the first and the last element.
    Reflect,
    /// The nearest element.
    Edge,
    /// The other end.
    Wrap,
}

/// Shapes and indexing. Reshaping, transposing, broadcasting and slicing copy nothing unless a kernel needs it.
impl Graph {
    /// The same elements in another shape. One length may be -1, for whatever is left.
    pub fn reshape(&mut self, x: Value, shape: impl AsRef<[Dim]>) -> Result<Value> {
        self.build([x], |g, [x]| {
            let mut shape = Dim::unwrap_all(shape);
            if let Some(open) = shape.iter().position(|dim| *dim == -1) {
                shape[open] = g.ty(x).count().div_floor(-frit_ir::Dim::product(&shape));
            }
            g.reshape(x, &shape)
        })
    }

    /// With a new axis of length 1, which becomes `axis`.
    pub fn unsqueeze(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| {
            let axis = wrap_axis(axis, g.rank(x) + 1)
                .ok_or_else(|| error!(Invalid, "{} can't get an axis {axis}", g.ty(x)))?;
            g.unsqueeze(x, axis)
        })
    }

    /// Without these axes, which must have length 1.
    pub fn squeeze(&mut self, x: Value, axes: &[isize]) -> Result<Value> {
        self.build([x], |g, [x]| g.squeeze(x, &resolve_axes(g, x, axes)?))
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&mut self, x: Value, order: &[usize]) -> Result<Value> {
        self.build([x], |g, [x]| g.transpose(x, order))
    }

    /// Repeated to `shape`.
    pub fn broadcast(&mut self, x: Value, shape: impl AsRef<[Dim]>) -> Result<Value> {
        self.build([x], |g, [x]| g.broadcast(x, &Dim::unwrap_all(shape)))
    }

    /// `len` positions along an axis from `start` on, all of which must exist.
    pub fn slice(&mut self, x: Value, axis: isize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Value> {
        self.build([x], |g, [x]| g.slice(x, resolve_axis(g, x, axis)?, start.into().0, len.into().0))
    }

    /// Backwards along an axis.
    pub fn reverse(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| g.reverse(x, resolve_axis(g, x, axis)?))
    }

    /// Joined along an axis.
    pub fn concat(&mut self, parts: &[Value], axis: isize) -> Result<Value> {
        let first = *parts.first().ok_or_else(|| error!(Invalid, "there is nothing to join"))?;
        let parts = self.own_all(parts)?;
        self.build([first], |g, [first]| g.concat(&parts, resolve_axis(g, first, axis)?))
    }

    /// Grown along one axis, at both ends.
    pub fn pad(
        &mut self,
        x: Value,
        axis: isize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        mode: PadMode,
    ) -> Result<Value> {
        self.build([x], |g, [x]| {
            let mut pads = vec![(0.into(), 0.into()); g.rank(x)];
            pads[resolve_axis(g, x, axis)?] = (before.into().0, after.into().0);
            let (mode, inputs) = match mode {
                PadMode::Constant(fill) => {
                    (frit_ir::PadMode::Constant, vec![x, g.scalar(Scalar::from_f64(g.dtype(x), fill))?])
                }
                PadMode::Reflect => (frit_ir::PadMode::Reflect, vec![x]),
                PadMode::Edge => (frit_ir::PadMode::Edge, vec![x]),
                PadMode::Wrap => (frit_ir::PadMode::Wrap, vec![x]),
            };
            g.apply(Op::Pad { pads, mode }, &inputs)
        })
    }

    /// The `i64` vector 0, 1, 2, ... of this length.
    pub fn iota(&mut self, length: impl Into<Dim>) -> Result<Value> {
        self.build([], |g, []| g.apply(Op::Iota(length.into().0), &[]))
    }

    /// The value of a size, as an `i64` of rank zero.
    pub fn dim_value(&mut self, dim: impl Into<Dim>) -> Result<Value> {
        self.build([], |g, []| g.size(&dim.into().0))
    }

    /// `x` with `axis` replaced by all the axes of `indices`, as in an embedding. An index out of range fails the run.
    pub fn gather(&mut self, x: Value, indices: Value, axis: isize) -> Result<Value> {
        self.build([x, indices], |g, [x, indices]| g.gather(x, indices, resolve_axis(g, x, axis)?))
    }

    /// For each of `indices`, which have the rank of `x`, the element at the index's own position but for `axis`.
    pub fn gather_elements(&mut self, x: Value, indices: Value, axis: isize) -> Result<Value> {
        self.build([x, indices], |g, [x, indices]| {
            g.apply(Op::GatherElements(resolve_axis(g, x, axis)?), &[x, indices])
        })
    }

    /// `x` with `updates` written where [`Graph::gather`] would read them. Of repeated indices, the last wins.
    pub fn scatter(&mut self, x: Value, indices: Value, updates: Value, axis: isize) -> Result<Value> {
        self.build([x, indices, updates], |g, inputs| {
            g.apply(Op::Scatter { axis: resolve_axis(g, inputs[0], axis)?, combine: None }, &inputs)
        })
    }

    /// The `i64` positions of the `k` largest elements along an axis, best first.
    pub fn top_k_indices(&mut self, x: Value, axis: isize, k: impl Into<Dim>) -> Result<Value> {
        self.build([x], |g, [x]| {
            g.apply(Op::TopK { axis: resolve_axis(g, x, axis)?, k: k.into().0, largest: true }, &[x])
        })
    }

    /// The `i64` positions where a `bool` vector is true.
    pub fn nonzero(&mut self, mask: Value) -> Result<Value> {
        self.build([mask], |g, [mask]| g.apply(Op::NonZero(g.fresh_count()), &[mask]))
    }
}
