//! Random numbers.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

use frit_ir::{CustomOp, DType, Limits, Result, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;

/// What the numbers are drawn from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    /// From 0 up to, but without, 1.
    Uniform,
    /// With mean 0 and variance 1.
    Normal,
}

/// Takes a shape, and gives `f32`s.
pub struct Noise {
    distribution: Distribution,
    stream: Mutex<SmallRng>,
}

impl Noise {
    /// A stream that every run continues. Without a `seed`, it differs from every other.
    pub fn new(distribution: Distribution, seed: Option<u64>) -> Self {
        let seed = seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Self { distribution, stream: Mutex::new(SmallRng::seed_from_u64(seed)) }
    }
}

impl CustomOp for Noise {
    fn name(&self) -> &str {
        "Random"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let shape: Vec<_> = inputs[0].values::<i64>()?.iter().map(|&length| length as usize).collect();
        let mut noise = Tensor::zeros(DType::F32, &shape, limits)?;
        let mut stream = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        for element in noise.bytes_mut()?.as_chunks_mut().0 {
            *element = f32::to_le_bytes(match self.distribution {
                Distribution::Uniform => stream.random(),
                Distribution::Normal => stream.sample(StandardNormal),
            });
        }
        Ok(vec![noise])
    }

    fn is_pure(&self) -> bool {
        false
    }
}
