//! Runs programs on a GPU.
//!
//! Work is done at four rates. Loading uploads the weights, and generates and compiles every kernel. Binding, once for
//! each set of sizes, plans the arena and works out the launches' parameters. BoundLaunches joins those to the memory at hand,
//! and records them if they are used again. A run then replays the recording, and waits.

mod autotune;
mod binding;
mod control;
mod generation;
mod host;
mod inspect;
mod launches;
mod listing;
mod loaded;
mod panels;
mod parallel;
mod runner;
mod target;
mod tensor;
mod unique_steps;
mod weights;

use std::sync::Arc;

use frit_compiler::{Backend, Executable, Precision, Program, Stored};
use frit_ir::{Limits, Result, Tensor};

use crate::{Capabilities, Gpu};
pub use autotune::Selection;
pub use generation::Generation;
pub use listing::Listing;
pub use runner::Runner;
pub use tensor::DeviceTensor;

/// A GPU, with the weights of the programs that it has loaded.
pub struct GpuBackend {
    gpu: Gpu,
    capabilities: Capabilities,
    precision: Precision,
    selection: Selection,
    weights: weights::Store,
}

impl GpuBackend {
    /// A back end on `gpu`. The `host` computes the weights that are not stored as they are used.
    pub fn new(gpu: Gpu, host: Box<dyn Backend>, precision: Precision) -> Self {
        let (capabilities, weights) = (gpu.capabilities().clone(), weights::Store::new(host));
        Self { capabilities, gpu, precision, selection: Selection::Fastest, weights }
    }

    /// With another way to pick among a step's candidates.
    #[must_use]
    pub fn selecting(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Chooses kernels and lays out memory as if for another device, which must have nothing that this one lacks.
    #[must_use]
    pub fn posing_as(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }
}

impl Backend for GpuBackend {
    fn memory_bytes(&self) -> Option<usize> {
        self.gpu.info().memory_bytes
    }

    fn store(&self, tensor: Tensor) -> Result<Stored> {
        let stored = DeviceTensor::in_buffer(self.gpu.upload(tensor.bytes())?, tensor.dtype(), tensor.shape())?;
        Ok(Stored::Device(Box::new(stored)))
    }

    fn load(&self, mut program: Program, limits: &Limits) -> Result<Arc<dyn Executable>> {
        program.verify(self)?;
        Ok(loaded::Loaded::new(program, self, &mut self.weights.loader(&self.gpu, limits))?)
    }
}
