//! Reductions, and the layers of neural networks.

use frit_ir::{Binary, Op, Reduction, Scalar, bail};

use super::{resolve_axes, resolve_axis};
use crate::{Dim, Graph, Result, Value};

/// How many elements become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum.
    Sum,
    /// The mean.
    Mean,
    /// The product.
    Product,
    /// The largest. For `bool`, whether any is true.
    Max,
    /// The smallest. For `bool`, whether all are true.
    Min,
}

impl Reduce {
    pub(super) fn to_ir(self) -> Reduction {
        match self {
            Self::Sum => Reduction::Sum,
            Self::Mean => Reduction::Mean,
            Self::Product => Reduction::Product,
            Self::Max => Reduction::Max,
            Self::Min => Reduction::Min,
        }
    }
}

/// How the window of a convolution or a pool slides. What is not set is 1, or 0 for padding.
///
/// Each setting has one entry for each spatial axis.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Window {
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    pads: Option<Vec<(usize, usize)>>,
    groups: Option<usize>,
}

impl Window {
    /// With this distance between windows.
    #[must_use]
    pub fn with_strides(self, strides: &[usize]) -> Self {
        Self { strides: Some(strides.to_vec()), ..self }
    }

    /// With this distance between a window's taps.
    #[must_use]
    pub fn with_dilations(self, dilations: &[usize]) -> Self {
        Self { dilations: Some(dilations.to_vec()), ..self }
    }

    /// With this padding before and after.
    #[must_use]
    pub fn with_pads(self, pads: &[(usize, usize)]) -> Self {
        Self { pads: Some(pads.to_vec()), ..self }
    }

    /// With a convolution's channels split into this many separate groups.
    #[must_use]
    pub fn with_groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    fn to_ir(&self, rank: usize) -> frit_ir::Window {
        let plain = frit_ir::Window::plain(rank.saturating_sub(2));
        let pads =
            self.pads.as_ref().map(|pads| pads.iter().map(|&(before, after)| (before.into(), after.into())).collect());
        frit_ir::Window {
            strides: self.strides.clone().unwrap_or(plain.strides),
            dilations: self.dilations.clone().unwrap_or(plain.dilations),
            pads: pads.unwrap_or(plain.pads),
        }
    }
}

/// Applies `op` to operands whose second axis is moved last, and moves it back in the result.
fn channels_last(g: &mut frit_ir::Graph, op: Op, operands: &[frit_ir::Value]) -> Result<frit_ir::Value> {
    let moved = operands.iter().map(|&operand| g.move_axis(operand, 1, g.rank(operand).saturating_sub(1)));
    let moved: Vec<_> = moved.collect::<Result<_>>()?;
    let result = g.apply(op, &moved)?;
    g.move_axis(result, g.rank(result) - 1, 1)
}

/// Layers. Images are `[batch, channels, space..]` and weights are as PyTorch stores them; the compiler picks the layout
/// in memory.
impl Graph {
    /// Combined over `axes`, which stay with length 1.
    pub fn reduce(&mut self, x: Value, axes: &[isize], kind: Reduce) -> Result<Value> {
        self.build([x], |g, [x]| g.reduce(kind.to_ir(), x, &resolve_axes(g, x, axes)?))
    }

    /// The `i64` position of the first maximum along an axis, which stays with length 1.
    pub fn argmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| {
            g.apply(Op::ArgReduce { axis: resolve_axis(g, x, axis)?, largest: true, last: false }, &[x])
        })
    }

    /// Each element plus all before it along an axis.
    pub fn cumsum(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| g.apply(Op::Scan { kind: Reduction::Sum, axis: resolve_axis(g, x, axis)? }, &[x]))
    }

    /// The softmax along an axis.
    pub fn softmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| g.softmax(x, resolve_axis(g, x, axis)?))
    }

    /// The logarithm of the softmax along an axis.
    pub fn log_softmax(&mut self, x: Value, axis: isize) -> Result<Value> {
        self.build([x], |g, [x]| g.apply(Op::Softmax { axis: resolve_axis(g, x, axis)?, log: true }, &[x]))
    }

    /// `(x - mean) / sqrt(variance + epsilon)` over `axes`. A scale and a shift after it are fused in.
    pub fn normalize(&mut self, x: Value, axes: &[isize], epsilon: f32) -> Result<Value> {
        self.build([x], |g, [x]| {
            g.apply(Op::Normalize { axes: resolve_axes(g, x, axes)?, epsilon: epsilon.into(), center: true }, &[x])
        })
    }

    /// [`Graph::normalize`] over the last axis, times `scale`, plus `shift`.
    pub fn layer_norm(&mut self, x: Value, scale: Value, shift: Value, epsilon: f32) -> Result<Value> {
        let normalized = self.normalize(x, &[-1], epsilon)?;
        let scaled = self.mul(normalized, scale)?;
        self.add(scaled, shift)
    }

    /// `x / sqrt(mean(x * x) + epsilon)` over the last axis, times `scale`.
    pub fn rms_norm(&mut self, x: Value, scale: Value, epsilon: f32) -> Result<Value> {
        self.build([x, scale], |g, [x, scale]| {
            let op = Op::Normalize { axes: resolve_axes(g, x, &[-1])?, epsilon: epsilon.into(), center: false };
            let normalized = g.apply(op, &[x])?;
            g.binary(Binary::Mul, normalized, scale)
        })
    }

    /// NumPy's `matmul`: leading axes broadcast, and a vector counts as a row on the left or a column on the right.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.build([a, b], |g, [a, b]| g.matmul(a, b))
    }

    /// `x` times the transpose of `weights [out, in]`, plus any `bias [out]`.
    pub fn linear(&mut self, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
        let bias = self.own_optional(bias)?;
        self.build([x, weights], |g, [x, weights]| frit_nn::linear::linear(g, x, weights, bias))
    }

    /// `softmax(q kᵀ / sqrt(width) + bias) v`, without storing the scores.
    ///
    /// `q` is `[.., queries, width]`, `k` is `[.., keys, width]`, `v` is `[.., keys, any]`, and `bias` broadcasts to
    /// `[.., queries, keys]`. Leading axes broadcast, so query heads that share keys are one more axis of `q`.
    pub fn attention(&mut self, q: Value, k: Value, v: Value, bias: Option<Value>) -> Result<Value> {
        let bias = self.own_optional(bias)?;
        self.build([q, k, v], |g, heads| frit_nn::attention::attend(g, heads, bias))
    }

    /// The convolution of `x` with `weights [out, in / groups, taps..]`, plus any `bias [out]`.
    pub fn conv(&mut self, x: Value, weights: Value, bias: Option<Value>, window: &Window) -> Result<Value> {
        let result = self.build([x, weights], |g, operands| {
            let op = Op::Conv { window: window.to_ir(g.rank(operands[0])), groups: window.groups.unwrap_or(1) };
            channels_last(g, op, &operands)
        })?;
        self.add_channel_bias(result, bias)
    }

    /// The transposed convolution of `x` with `weights [in, out / groups, taps..]`, plus any `bias [out]`.
    pub fn conv_transpose(&mut self, x: Value, weights: Value, bias: Option<Value>, window: &Window) -> Result<Value> {
        let result = self.build([x, weights], |g, operands| {
            let op =
                Op::ConvTranspose { window: window.to_ir(g.rank(operands[0])), groups: window.groups.unwrap_or(1) };
            channels_last(g, op, &operands)
        })?;
        self.add_channel_bias(result, bias)
    }

    fn add_channel_bias(&mut self, x: Value, bias: Option<Value>) -> Result<Value> {
        let Some(bias) = bias else { return Ok(x) };
        let mut shape = self.shape(x)?.split_off(1);
        shape[1..].fill(Dim::ONE);
        let bias = self.reshape(bias, shape)?;
        self.add(x, bias)
    }

    /// The maximum, sum or mean of each window of `taps`. Padding takes no part.
    pub fn pool(&mut self, x: Value, taps: &[usize], window: &Window, kind: Reduce) -> Result<Value> {
        self.build([x], |g, [x]| {
            let window = window.to_ir(g.rank(x));
            let pool = |g: &mut frit_ir::Graph, kind, x| {
                channels_last(g, Op::Pool { kind, taps: taps.to_vec(), window: window.clone() }, &[x])
            };
            match kind {
                Reduce::Max | Reduce::Sum => pool(g, kind.to_ir(), x),
                Reduce::Mean => {
                    let (sums, mut space) = (pool(g, Reduction::Sum, x)?, g.shape(x).to_vec());
                    space[..2].fill(1.into());
                    let ones = g.fill(Scalar::from_i128(g.dtype(x), 1), &space)?;
                    let counts = pool(g, Reduction::Sum, ones)?;
                    g.binary(Binary::Div, sums, counts)
                }
                _ => bail!(Invalid, "a pool takes the maximum, the sum or the mean"),
            }
        })
    }
}
