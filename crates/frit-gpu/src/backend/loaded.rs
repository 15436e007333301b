//! A program with its kernels compiled and its weights uploaded: what all sessions share.

use std::sync::Arc;
use std::time::Instant;

use frit_compiler::plan::MemoryPlanner;
use frit_compiler::{Executable, Program};
use frit_ir::{Op, Result};

use super::unique_steps::{self, UniqueStep};
use super::weights::{Loader, Uploaded};
use super::{GpuBackend, Runner, Selection, parallel};
use crate::kernels::Options;
use crate::{Capabilities, Function, Gpu};

/// How a step runs.
pub enum Method {
    /// With the kernels of the unique step at this position.
    Kernels(usize),
    /// On the host, on dense copies of its operands.
    Host {
        /// Why it has no kernel.
        reason: String,
        subprograms: Vec<Arc<Loaded>>,
    },
}

pub struct Loaded {
    pub gpu: Gpu,
    pub capabilities: Capabilities,
    pub selection: Selection,
    pub program: Program,
    pub planner: MemoryPlanner,
    pub unique_steps: Vec<UniqueStep>,
    /// One for each step.
    pub methods: Vec<Method>,
    /// For each buffer, its elements if it is a weight.
    pub weights: Vec<Option<Arc<Uploaded>>>,
    /// The size of the weights, those of subprograms included.
    pub weight_bytes: usize,
    /// Whether any of its kernels can record a fault.
    pub can_fault: bool,
}

impl Loaded {
    pub fn new(mut program: Program, backend: &GpuBackend, loader: &mut Loader<'_>) -> Result<Arc<Self>> {
        let (gpu, capabilities, selection) = (backend.gpu.clone(), backend.capabilities.clone(), backend.selection);
        let (start, bytes_before) = (Instant::now(), loader.bytes);

        let repackings = super::panels::separate(&mut program)?;

        let make_kernels = |has_finite_filters| -> Result<_> {
            let options = Options { wants_candidates: selection != Selection::First, has_finite_filters };
            let (mut unique_steps, members) = unique_steps::generate(&program, &capabilities, options)?;
            if selection == Selection::Fastest {
                unique_steps.iter_mut().for_each(|unique| unique.drop_losers(&program, &gpu));
            }
            let generated = start.elapsed();
            unique_steps::compile(&mut unique_steps, &gpu)?;
            tracing::debug!("kernels were generated after {generated:?}, and loaded after {:?}", start.elapsed());
            Ok((unique_steps, members))
        };
        let upload = || {
            loader
                .upload(&program, &repackings)
                .inspect(|_| tracing::debug!("weights were sent after {:?}", start.elapsed()))
        };
        let (kernels, weights) = parallel::join(|| make_kernels(true), upload);
        let weights = weights?;
        let filters = program.steps.iter().filter(|step| matches!(step.op, Op::Conv { .. } | Op::ConvTranspose { .. }));
        let are_finite = filters.flat_map(|step| &weights[step.inputs[1].buffer.0]).all(|weight| weight.is_finite);
        let (unique_steps, members) = if are_finite { kernels } else { make_kernels(false) }?;
        let can_fault = unique_steps.iter().flat_map(|unique| &unique.functions).any(Function::can_fault);

        let mut methods = Vec::new();
        for (step, member) in program.steps.iter_mut().zip(members) {
            methods.push(match member {
                Ok(unique) => Method::Kernels(unique),
                Err(reason) => {
                    let loaded = step.subprograms.drain(..).map(|inner| Self::new(inner, backend, loader));
                    Method::Host { reason, subprograms: loaded.collect::<Result<_>>()? }
                }
            });
        }
        let (planner, weight_bytes) = (MemoryPlanner::new(&program), loader.bytes - bytes_before);
        Ok(Arc::new(Self {
            gpu,
            capabilities,
            selection,
            program,
            planner,
            unique_steps,
            methods,
            weights,
            weight_bytes,
            can_fault,
        }))
    }
}

impl Executable for Loaded {
    fn runner(self: Arc<Self>) -> Box<dyn frit_compiler::Runner> {
        Box::new(Runner::new(self))
    }
}
