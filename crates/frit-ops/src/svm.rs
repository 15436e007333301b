//! Support vector machines, in `f64` as LIBSVM evaluates them.
//!
//! See Chang and Lin, "LIBSVM: A Library for Support Vector Machines", sections 7 and 8.

use std::ops::Range;

use frit_ir::{CustomOp, DType, Limits, Result, Tensor};

use super::distance::Points;
use super::{read_floats, write_floats};

/// The similarity of a sample `x` and a support vector `v`.
#[derive(Clone, Copy)]
pub enum Kernel {
    /// `x·v`
    Linear,
    /// `(gamma x·v + offset)^degree`
    Polynomial {
        /// The scale of the dot product.
        gamma: f64,
        /// What is added to that.
        offset: f64,
        /// The exponent.
        degree: f64,
    },
    /// `exp(-gamma |x - v|²)`
    Rbf {
        /// The scale of the squared distance.
        gamma: f64,
    },
    /// `tanh(gamma x·v + offset)`
    Sigmoid {
        /// The scale of the dot product.
        gamma: f64,
        /// What is added to that.
        offset: f64,
    },
}

impl Kernel {
    fn evaluate(self, x: &[f64], vectors: &Points, results: &mut [f64]) {
        match self {
            Self::Rbf { .. } => vectors.squared_distances(x, results),
            _ => vectors.dots(x, results),
        }
        for value in results {
            *value = match self {
                Self::Linear => *value,
                Self::Polynomial { gamma, offset, degree } if f64::from(degree as i32) == degree => {
                    (gamma * *value + offset).powi(degree as i32)
                }
                Self::Polynomial { gamma, offset, degree } => (gamma * *value + offset).powf(degree),
                Self::Rbf { gamma } => (-gamma * *value).exp(),
                Self::Sigmoid { gamma, offset } => (gamma * *value + offset).tanh(),
            };
        }
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Takes `[samples, features]` floats, and gives `f32[samples, 1]`.
pub struct Regressor {
    /// How a sample is compared with a vector.
    pub kernel: Kernel,
    /// The support vectors.
    pub vectors: Points,
    /// One for each vector.
    pub coefficients: Vec<f64>,
    /// What is added to the weighted sum.
    pub intercept: f64,
}

impl CustomOp for Regressor {
    fn name(&self) -> &str {
        "SvmRegressor"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let rows = inputs[0].shape()[0];
        let mut result = Tensor::zeros(DType::F32, &[rows, 1], limits)?;
        let (mut x, mut similarities) = (vec![0.0; self.vectors.dimension], vec![0.0; self.vectors.count]);
        for row in 0..rows {
            limits.check_time()?;
            read_floats(&inputs[0], row * x.len(), &mut x);
            self.kernel.evaluate(&x, &self.vectors, &mut similarities);
            write_floats(&mut result, row, &[dot(&similarities, &self.coefficients) + self.intercept])?;
        }
        Ok(vec![result])
    }
}

/// One-versus-one classification: each pair of classes has a decision value, and votes by its sign.
///
/// Takes `[samples, features]` floats. Gives the `i64` position of each sample's class, and its `f32` scores: a
/// probability for each class if there are sigmoids, and otherwise the decision values.
pub struct Classifier {
    /// How a sample is compared with a vector.
    pub kernel: Kernel,
    /// The support vectors.
    pub vectors: Points,
    /// The vectors of each class.
    pub classes: Vec<Range<usize>>,
    /// `[classes - 1, vectors]`: each vector's weight against each of the other classes.
    pub coefficients: Vec<f64>,
    /// One for each pair.
    pub intercepts: Vec<f64>,
    /// Platt scaling: for each pair, `(a, b)` such that `1 / (1 + exp(a decision + b))` is its first class's chance.
    pub sigmoids: Option<Vec<(f64, f64)>>,
}

impl Classifier {
    /// The number of scores of a sample.
    pub fn width(&self) -> usize {
        if self.sigmoids.is_some() { self.classes.len() } else { self.intercepts.len() }
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let count = self.classes.len();
        (0..count).flat_map(move |first| (first + 1..count).map(move |second| (first, second)))
    }

    /// Fills in the decision values, and gives the first class with the most votes.
    fn decide(&self, similarities: &[f64], decisions: &mut [f64], votes: &mut [usize]) -> usize {
        let against = |class: usize, row: usize| {
            let own = &self.classes[class];
            dot(&similarities[own.clone()], &self.coefficients[row * self.vectors.count + own.start..])
        };
        votes.fill(0);
        for (((first, second), intercept), decision) in self.pairs().zip(&self.intercepts).zip(decisions) {
            *decision = against(first, second - 1) + against(second, first) + intercept;
            votes[if *decision > 0.0 { first } else { second }] += 1;
        }
        (0..votes.len()).rev().max_by_key(|&class| votes[class]).unwrap_or(0)
    }

    /// Pairwise coupling, by the second method of Wu, Lin and Weng (2004): `p` minimizes `pᵀQp` and sums to 1.
    ///
    /// It stops as early as LIBSVM does, since that is the answer that the training library gives.
    fn couple(&self, sigmoids: &[(f64, f64)], decisions: &[f64], q: &mut [f64], p: &mut [f64]) {
        const LEAST_CHANCE: f64 = 1e-7;
        let count = p.len();
        q.fill(0.0);
        for (((first, second), (a, b)), decision) in self.pairs().zip(sigmoids).zip(decisions) {
            let wins = (1.0 / (1.0 + (a * decision + b).exp())).clamp(LEAST_CHANCE, 1.0 - LEAST_CHANCE);
            let loses = 1.0 - wins;
            q[first * count + first] += loses * loses;
            q[second * count + second] += wins * wins;
            (q[first * count + second], q[second * count + first]) = (-wins * loses, -wins * loses);
        }
        p.fill(1.0 / count as f64);
        let gradient = |class: usize, p: &[f64]| dot(&q[class * count..], p);
        let objective = |p: &[f64]| (0..count).map(|class| p[class] * gradient(class, p)).sum::<f64>();
        for _ in 0..count.max(100) {
            let mut value = objective(p);
            if (0..count).all(|class| (gradient(class, p) - value).abs() < 0.005 / count as f64) {
                break;
            }
            for class in 0..count {
                let (slope, curvature) = (gradient(class, p), q[class * count + class]);
                let step = (value - slope) / curvature;
                value = (value + step * (step * curvature + 2.0 * slope)) / ((1.0 + step) * (1.0 + step));
                p[class] += step;
                p.iter_mut().for_each(|share| *share /= 1.0 + step);
            }
        }
    }
}

impl CustomOp for Classifier {
    fn name(&self) -> &str {
        "SvmClassifier"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (rows, count) = (inputs[0].shape()[0], self.classes.len());
        let mut winners = Tensor::zeros(DType::I64, &[rows], limits)?;
        let mut scores = Tensor::zeros(DType::F32, &[rows, self.width()], limits)?;
        let (mut x, mut similarities) = (vec![0.0; self.vectors.dimension], vec![0.0; self.vectors.count]);
        let (mut decisions, mut votes, mut chances) = (self.intercepts.clone(), vec![0; count], vec![0.0; count]);
        let mut q = limits.filled(0.0, count * count, "pairwise coupling")?;
        for (row, winner) in winners.bytes_mut()?.as_chunks_mut().0.iter_mut().enumerate() {
            limits.check_time()?;
            read_floats(&inputs[0], row * x.len(), &mut x);
            self.kernel.evaluate(&x, &self.vectors, &mut similarities);
            *winner = (self.decide(&similarities, &mut decisions, &mut votes) as i64).to_le_bytes();
            let row_scores = match &self.sigmoids {
                Some(sigmoids) => {
                    self.couple(sigmoids, &decisions, &mut q, &mut chances);
                    &chances
                }
                None => &decisions,
            };
            write_floats(&mut scores, row * self.width(), row_scores)?;
        }
        Ok(vec![winners, scores])
    }
}
