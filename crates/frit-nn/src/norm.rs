//! Layer and RMS normalization, of which instance and group normalization are reshapes.

use frit_ir::{Binary, Graph, Op, Reduction, Result, Unary, Value};

use crate::compose::Compose;

/// Standardizes over the axes from `first` on.
#[derive(Clone, Copy)]
pub struct Norm {
    /// The first axis that the statistics span.
    pub first: usize,
    /// What is added to the variance.
    pub epsilon: f32,
    /// Whether the mean is taken off.
    pub center: bool,
}

impl Norm {
    fn axes(self, graph: &Graph, x: Value) -> Vec<usize> {
        (self.first..graph.rank(x)).collect()
    }

    /// `x`, standardized.
    pub fn apply(self, graph: &mut Graph, x: Value) -> Result<Value> {
        graph
            .apply(Op::Normalize { axes: self.axes(graph, x), epsilon: self.epsilon.into(), center: self.center }, &[x])
    }

    /// The mean, and the reciprocal of the standard deviation.
    pub fn statistics(self, graph: &mut Graph, x: Value) -> Result<[Value; 2]> {
        let [mean, variance] = moments(graph, x, &self.axes(graph, x), self.center)?;
        Ok([mean, inverse_deviation(graph, variance, self.epsilon)?])
    }
}

/// The mean and the variance, in at least `f32`. Without `center`, the variance is that around zero.
pub fn moments(graph: &mut Graph, x: Value, axes: &[usize], center: bool) -> Result<[Value; 2]> {
    let x = graph.widen(x)?;
    let mean = graph.reduce(Reduction::Mean, x, axes)?;
    let deviations = if center { graph.binary(Binary::Sub, x, mean)? } else { x };
    let squares = graph.binary(Binary::Mul, deviations, deviations)?;
    Ok([mean, graph.reduce(Reduction::Mean, squares, axes)?])
}

/// `1 / sqrt(variance + epsilon)`.
pub fn inverse_deviation(graph: &mut Graph, variance: Value, epsilon: f32) -> Result<Value> {
    graph.map(&[variance], |e, args| {
        let deviation = e.add(args[0], f64::from(epsilon)).and_then(|padded| e.unary(Unary::Sqrt, padded))?;
        e.div(1.0, deviation)
    })
}

/// `x * scale + shift` in the type of `scale`, with the shape of `x`.
pub fn affine(graph: &mut Graph, x: Value, scale: Value, shift: Option<Value>) -> Result<Value> {
    let (dtype, shape) = (graph.dtype(scale), graph.shape(x).to_vec());
    let operands: Vec<_> = [x, scale].into_iter().chain(shift).collect();
    let y = graph.map(&operands, |e, args| {
        let x = e.cast(args[0], dtype);
        let scaled = e.mul(x, args[1])?;
        args.get(2).map_or(Ok(scaled), |&shift| e.add(scaled, shift))
    })?;
    graph.require_shape(y, &shape, "the scaled result")?;
    Ok(y)
}
