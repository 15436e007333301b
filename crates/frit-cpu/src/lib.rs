//! Frit's CPU back end: turns a program into thunks over one arena, and runs them.
//!
//! Work is done at three rates. [`Cpu`] loads a program once, packing its weights. A session binds it once for each set
//! of sizes, which builds kernels and plans the arena. A run only resolves pointers and enters the thread pool.
//!
//! This crate is internal: its API changes without notice. Use the `frit` crate.

mod bf16;
mod binding;
mod host;
mod inspect;
mod loaded;
mod loops;
mod machine_memory;
mod ops;
#[cfg(test)]
mod random_graphs;
mod row_tiling;
mod runner;
mod target;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod unsound_programs;
mod weights;

use std::sync::Arc;

use frit_compiler::{Backend, Executable, Precision, Program};
use frit_ir::{Error, Limits, Result, error};
pub use frit_simd::{Isa, default_threads};
use frit_simd::{OutOfMemory, ThreadPool};
pub use machine_memory::machine_memory;

/// What kernels are built for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub isa: Isa,
    pub pool: &'static ThreadPool,
    /// Whether the precision of the program at hand is bf16.
    pub allows_bf16: bool,
}

impl Machine {
    pub fn threads(self) -> usize {
        self.pool.threads()
    }
}

/// The CPU, with the weights of the programs that it has loaded.
pub struct Cpu {
    machine: Machine,
    precision: Precision,
    weights: weights::Store,
}

impl Cpu {
    /// A back end that uses this instruction set on this many threads, counting the caller's.
    pub fn new(isa: Isa, threads: usize) -> Self {
        Self {
            machine: Machine { isa, pool: ThreadPool::shared(threads), allows_bf16: false },
            precision: Precision::F32,
            weights: weights::Store::default(),
        }
    }

    /// The same back end, which asks the compiler for this precision. Only `bf16` changes its kernels and what they store.
    #[must_use]
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

impl Backend for Cpu {
    fn load(&self, mut program: Program, limits: &Limits) -> Result<Arc<dyn Executable>> {
        program.verify(self)?;
        self.weights.prune();
        let mut loader = weights::Loader::new(self, program.precision, limits);
        Ok(loaded::Loaded::new(program, &mut loader)?)
    }
}

pub(crate) fn out_of_memory(OutOfMemory { bytes }: OutOfMemory) -> Error {
    error!(Memory, "out of memory: the system has no block of {} to give", frit_ir::Bytes(bytes))
}
