//! A program with its kernels compiled and its weights uploaded: what all sessions share.

use std::sync::Arc;
use std::time::Instant;

use frit_compiler::plan::Planner;
use frit_compiler::{Executable, Program};
use frit_ir::{Op, Result};

use super::family::{self, Family};
use super::weights::{Loader, Uploaded};
use super::{GpuBackend, Runner, Selection, parallel};
use crate::kernels::Options;
use crate::{Capabilities, Function, Gpu};

/// How a step runs.
pub enum Method {
    /// With the kernels of the family at this position.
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
    pub planner: Planner,
    pub families: Vec<Family>,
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

        let make_kernels = |has_finite_filters| -> Result<_> {
            let options = Options { wants_candidates: selection != Selection::First, has_finite_filters };
            let (mut families, members) = family::generate(&program, &capabilities, options)?;
            if selection == Selection::Fastest {
                families.iter_mut().for_each(|family| family.drop_losers(&program, &gpu));
            }
            let generated = start.elapsed();
            family::compile(&mut families, &gpu)?;
            tracing::debug!("kernels were generated after {generated:?}, and loaded after {:?}", start.elapsed());
            Ok((families, members))
        };
        let upload =
            || loader.upload(&program).inspect(|_| tracing::debug!("weights were sent after {:?}", start.elapsed()));
        let (kernels, weights) = parallel::join(|| make_kernels(true), upload);
        let weights = weights?;
        let filters = program.steps.iter().filter(|step| matches!(step.op, Op::Conv { .. } | Op::ConvTranspose { .. }));
        let are_finite = filters.flat_map(|step| &weights[step.inputs[1].buffer.0]).all(|weight| weight.is_finite);
        let (families, members) = if are_finite { kernels } else { make_kernels(false) }?;
        let can_fault = families.iter().flat_map(|family| &family.functions).any(Function::can_fault);

        let mut methods = Vec::new();
        for (step, member) in program.steps.iter_mut().zip(members) {
            methods.push(match member {
                Ok(family) => Method::Kernels(family),
                Err(reason) => {
                    let loaded = step.subprograms.drain(..).map(|inner| Self::new(inner, backend, loader));
                    Method::Host { reason, subprograms: loaded.collect::<Result<_>>()? }
                }
            });
        }
        let (planner, weight_bytes) = (Planner::new(&program), loader.bytes - bytes_before);
        Ok(Arc::new(Self {
            gpu,
            capabilities,
            selection,
            program,
            planner,
            families,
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
