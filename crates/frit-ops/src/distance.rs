//! Dot products and distances between one point and many, in `f64`.

use frit_ir::{CustomOp, Limits, Result, Tensor};

use super::{read_floats, write_floats};

/// How many points are stored side by side, so that their sums fill vector registers.
const LANES: usize = 8;

/// Points of one dimension.
pub struct Points {
    /// For each group of [`LANES`] points, each coordinate of them all.
    coordinates: Vec<[f64; LANES]>,
    /// How many there are.
    pub count: usize,
    /// The number of coordinates of each.
    pub dimension: usize,
}

impl Points {
    /// The rows of a matrix of floats.
    pub fn new(matrix: &Tensor, limits: &Limits) -> Result<Self> {
        let (count, dimension) = (matrix.shape()[0], matrix.shape()[1]);
        let mut coordinates = limits.filled([0.0; LANES], count.div_ceil(LANES) * dimension, "a copy of the points")?;
        for (at, value) in matrix.scalars().enumerate() {
            let (point, coordinate) = (at / dimension, at % dimension);
            coordinates[point / LANES * dimension + coordinate][point % LANES] = value.to_f64();
        }
        Ok(Self { coordinates, count, dimension })
    }

    pub(crate) fn dots(&self, x: &[f64], results: &mut [f64]) {
        self.sums(x, results, |a, b| a * b);
    }

    /// The differences come first, as `|a|² - 2ab + |b|²` cancels for points that are close.
    pub(crate) fn squared_distances(&self, x: &[f64], results: &mut [f64]) {
        self.sums(x, results, |a, b| (a - b) * (a - b));
    }

    fn sums(&self, x: &[f64], results: &mut [f64], term: impl Fn(f64, f64) -> f64) {
        for (group, results) in results.chunks_mut(LANES).enumerate() {
            let mut sums = [0.0; LANES];
            for (&x, lanes) in x.iter().zip(&self.coordinates[group * self.dimension..]) {
                sums.iter_mut().zip(lanes).for_each(|(sum, &lane)| *sum += term(x, lane));
            }
            results.copy_from_slice(&sums[..results.len()]);
        }
    }
}

/// Takes `[m, k]` and `[n, k]` floats, and gives the `[m, n]` Euclidean distances between their rows.
pub struct PairwiseDistances {
    /// Whether to leave out the square root.
    pub squared: bool,
}

impl CustomOp for PairwiseDistances {
    fn name(&self) -> &str {
        "PairwiseDistances"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (rows, points) = (inputs[0].shape()[0], Points::new(&inputs[1], limits)?);
        let mut result = Tensor::zeros(inputs[0].dtype(), &[rows, points.count], limits)?;
        if result.count() == 0 {
            return Ok(vec![result]);
        }
        let mut x = limits.filled(0.0, points.dimension, "a point")?;
        let mut distances = limits.filled(0.0, points.count, "a row of distances")?;
        for row in 0..rows {
            limits.check_time()?;
            read_floats(&inputs[0], row * points.dimension, &mut x);
            points.squared_distances(&x, &mut distances);
            if !self.squared {
                distances.iter_mut().for_each(|distance| *distance = distance.sqrt());
            }
            write_floats(&mut result, row * points.count, &distances)?;
        }
        Ok(vec![result])
    }
}
