//! Shorthands for writing an operator as a composition of primitives.

use std::ops::Range;

use frit_ir::{
    Binary, DType, Dim, ExprBuilder, Graph, List, Op, Operand, PadMode, Reg, Result, Scalar, Value, ensure, error,
};

/// The float type in which to compute with elements of type `dtype`.
pub fn float_type(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// `x`, but no less than `low` and no more than `high`.
pub fn clamp(e: &mut ExprBuilder, x: Reg, low: f64, high: impl Into<Operand>) -> Result<Reg> {
    let x = e.min(x, high)?;
    e.max(x, low)
}

/// Whether `low <= x <= high`.
pub fn within(e: &mut ExprBuilder, x: Reg, low: f64, high: Reg) -> Result<Reg> {
    let (above, below) = (e.le(low, x)?, e.le(x, high)?);
    e.binary(Binary::And, above, below)
}

/// Where a method takes a `role`, that names the value in messages, as in "the bias".
pub trait Compose {
    /// The lengths of `x`, which must have `N` axes.
    fn axes<const N: usize>(&self, x: Value, role: &str) -> Result<[Dim; N]>;
    /// The length of the last axis.
    fn width(&self, x: Value) -> Result<Dim>;
    /// Requires `x` to have this shape.
    fn require_shape(&mut self, x: Value, shape: &[Dim], role: &str) -> Result<()>;
    /// `length / parts`, which must leave nothing over.
    fn quotient(&mut self, length: &Dim, parts: impl Into<Dim>, role: &str) -> Result<Dim>;

    /// The value of a size, with rank zero.
    fn number(&mut self, dim: &Dim, dtype: DType) -> Result<Value>;
    /// 0, 1, 2 and so on, along one of `rank` axes.
    fn ramp(&mut self, length: &Dim, axis: usize, rank: usize, dtype: DType) -> Result<Value>;
    /// A tensor of zeros.
    fn zeros(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value>;

    /// In its [`float_type`].
    fn widen(&mut self, x: Value) -> Result<Value>;
    /// Each element combined with a number.
    fn with_number(&mut self, function: Binary, x: Value, number: f64) -> Result<Value>;
    /// `x + addend`, if there is one.
    fn plus(&mut self, x: Value, addend: Option<Value>) -> Result<Value>;
    /// `x + bias`, if there is one, which has an element for each position of the last axis.
    fn plus_bias(&mut self, x: Value, bias: Option<Value>) -> Result<Value>;

    /// All the elements of `x` along one of `rank` axes.
    fn along(&mut self, x: Value, axis: usize, rank: usize) -> Result<Value>;
    /// With one axis replaced by several.
    fn split_axis(&mut self, x: Value, axis: usize, lengths: &[Dim]) -> Result<Value>;
    /// With neighboring axes replaced by one.
    fn merge_axes(&mut self, x: Value, axes: Range<usize>) -> Result<Value>;
    /// One position of an axis, without the axis.
    fn part(&mut self, x: Value, axis: usize, position: usize) -> Result<Value>;
    /// Joined along a new axis.
    fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value>;
    /// Grown by a value of rank zero, on as many axes from `first` on as there are `pads`.
    fn pad(&mut self, x: Value, first: usize, pads: &[(Dim, Dim)], fill: Value) -> Result<Value>;
    /// Cut short or filled up with a number, at the end of an axis.
    fn fit_axis(&mut self, x: Value, axis: usize, length: &Dim, fill: f64) -> Result<Value>;
    /// With axis 1 moved to the end.
    fn channels_last(&mut self, x: Value) -> Result<Value>;
    /// With the last axis moved to position 1.
    fn channels_first(&mut self, x: Value) -> Result<Value>;
    /// With the last two axes exchanged.
    fn flip_matrices(&mut self, x: Value) -> Result<Value>;
}

impl Compose for Graph {
    fn axes<const N: usize>(&self, x: Value, role: &str) -> Result<[Dim; N]> {
        let wrong = |_| error!(Invalid, "{role} must have rank {N}, not shape {}", List(self.shape(x)));
        self.shape(x).to_vec().try_into().map_err(wrong)
    }

    fn width(&self, x: Value) -> Result<Dim> {
        self.ty(x).axis(self.rank(x).saturating_sub(1)).cloned()
    }

    fn require_shape(&mut self, x: Value, shape: &[Dim], role: &str) -> Result<()> {
        let found = self.shape(x).to_vec();
        let wrong = format_args!("{role} must have shape {}, not {}", List(shape), List(&found));
        ensure!(found.len() == shape.len(), Invalid, "{wrong}");
        found.iter().zip(shape).try_for_each(|(a, b)| self.require_equal(a, b, wrong).map(drop))
    }

    fn quotient(&mut self, length: &Dim, parts: impl Into<Dim>, role: &str) -> Result<Dim> {
        let parts = parts.into();
        let wrong = format_args!("{role}, {length}, can't be split into {parts} equal parts");
        self.require_at_most(&Dim::ONE, &parts, wrong)?;
        let quotient = length.div_floor(&parts);
        self.require_equal(length, &(&quotient * &parts), wrong)?;
        Ok(quotient)
    }

    fn number(&mut self, dim: &Dim, dtype: DType) -> Result<Value> {
        match dim.as_const() {
            Some(number) => self.scalar(Scalar::from_i128(dtype, number.into())),
            None => self.size(dim).and_then(|size| self.cast(size, dtype)),
        }
    }

    fn ramp(&mut self, length: &Dim, axis: usize, rank: usize, dtype: DType) -> Result<Value> {
        let positions = self.iota(length, axis, rank)?;
        self.cast(positions, dtype)
    }

    fn zeros(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.fill(Scalar::from_i128(dtype, 0), shape)
    }

    fn widen(&mut self, x: Value) -> Result<Value> {
        self.cast(x, float_type(self.dtype(x)))
    }

    fn with_number(&mut self, function: Binary, x: Value, number: f64) -> Result<Value> {
        self.map(&[x], |e, args| e.binary(function, args[0], number))
    }

    fn plus(&mut self, x: Value, addend: Option<Value>) -> Result<Value> {
        addend.map_or(Ok(x), |addend| self.binary(Binary::Add, x, addend))
    }

    fn plus_bias(&mut self, x: Value, bias: Option<Value>) -> Result<Value> {
        if let Some(bias) = bias {
            self.require_shape(bias, &[self.width(x)?], "the bias")?;
        }
        self.plus(x, bias)
    }

    fn along(&mut self, x: Value, axis: usize, rank: usize) -> Result<Value> {
        let count = self.ty(x).count();
        let shape: Vec<_> = (0..rank).map(|at| if at == axis { count.clone() } else { Dim::ONE }).collect();
        self.reshape(x, &shape)
    }

    fn split_axis(&mut self, x: Value, axis: usize, lengths: &[Dim]) -> Result<Value> {
        self.ty(x).axis(axis)?;
        let shape = self.shape(x);
        self.reshape(x, &[&shape[..axis], lengths, &shape[axis + 1..]].concat())
    }

    fn merge_axes(&mut self, x: Value, axes: Range<usize>) -> Result<Value> {
        let mut shape = self.shape(x).to_vec();
        let merged = shape.get(axes.clone()).ok_or_else(|| error!(Invalid, "{} has too few axes", self.ty(x)))?;
        shape.splice(axes, [Dim::product(merged)]);
        self.reshape(x, &shape)
    }

    fn part(&mut self, x: Value, axis: usize, position: usize) -> Result<Value> {
        let part = self.slice(x, axis, position, 1)?;
        self.squeeze(part, &[axis])
    }

    fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts: Vec<_> = parts.iter().map(|&part| self.unsqueeze(part, axis)).collect::<Result<_>>()?;
        self.concat(&parts, axis)
    }

    fn pad(&mut self, x: Value, first: usize, pads: &[(Dim, Dim)], fill: Value) -> Result<Value> {
        if pads.iter().all(|(before, after)| *before == 0 && *after == 0) {
            return Ok(x);
        }
        let on = |axis: usize| axis.checked_sub(first).and_then(|at| pads.get(at)).cloned();
        let pads = (0..self.rank(x)).map(|axis| on(axis).unwrap_or((Dim::ZERO, Dim::ZERO))).collect();
        self.apply(Op::Pad { pads, mode: PadMode::Constant }, &[x, fill])
    }

    fn fit_axis(&mut self, x: Value, axis: usize, length: &Dim, fill: f64) -> Result<Value> {
        let kept = self.ty(x).axis(axis)?.minimum(length);
        let (x, fill) = (self.slice(x, axis, 0, &kept)?, self.scalar(Scalar::from_f64(self.dtype(x), fill))?);
        self.pad(x, axis, &[(Dim::ZERO, length - kept)], fill)
    }

    fn channels_last(&mut self, x: Value) -> Result<Value> {
        self.move_axis(x, 1, self.rank(x).saturating_sub(1))
    }

    fn channels_first(&mut self, x: Value) -> Result<Value> {
        self.move_axis(x, self.rank(x).saturating_sub(1), 1)
    }

    fn flip_matrices(&mut self, x: Value) -> Result<Value> {
        let rank = self.rank(x);
        ensure!(rank >= 2, Invalid, "{} is not a matrix", self.ty(x));
        self.move_axis(x, rank - 1, rank - 2)
    }
}
