//! A program with its kernels compiled and its weights uploaded: what all sessions share.

use std::sync::Arc;

use frit_compiler::plan::Planner;
use frit_compiler::{Executable, Home, Precision, Program, Step};
use frit_ir::{Context, ErrorKind, Result, Sizes, byte_size};

use super::weights::Loader;
use super::{GpuBackend, Runner, precision};
use crate::kernels::{self, Kernels};
use crate::{Buffer, Capabilities, Function, Gpu};

/// How a step runs.
pub enum Method {
    /// With a function for each launch.
    Kernels(Kernels, Vec<Function>),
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
    pub program: Program,
    pub planner: Planner,
    /// One for each step.
    pub methods: Vec<Method>,
    /// For each buffer, its elements if it is a weight.
    pub weights: Vec<Option<Arc<Buffer>>>,
    /// The size of the weights, those of subprograms included.
    pub weight_bytes: usize,
    /// Whether any of its kernels can record a fault.
    pub can_fault: bool,
}

/// The kernels of each step, or why it has none. It first narrows the program's buffers to `precision`.
pub fn generate(
    program: &mut Program,
    capabilities: &Capabilities,
    precision: Precision,
) -> Result<Vec<Result<Kernels, String>>> {
    precision::narrow(program, precision);
    let lower = |step: &Step| match kernels::lower(program, step, capabilities) {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Err(error.to_string())),
        outcome => outcome.map(Ok).context(|| step.label()),
    };
    program.steps.iter().map(lower).collect()
}

impl Loaded {
    pub fn new(mut program: Program, backend: &GpuBackend, loader: &mut Loader<'_>) -> Result<Arc<Self>> {
        let (gpu, capabilities, bytes_before) = (backend.gpu.clone(), backend.capabilities.clone(), loader.bytes);
        let generated = generate(&mut program, &capabilities, backend.precision)?;
        let launches = generated.iter().flatten().flat_map(|kernels| &kernels.launches);
        let kernels: Vec<_> = launches.map(|launch| &launch.kernel).collect();

        let upload = |buffer: &frit_compiler::Buffer| match &buffer.home {
            Home::Weight(weight) => {
                let bytes = byte_size(buffer.dtype, &[Sizes::default().length(&buffer.count)?])?;
                loader.upload(weight, buffer.dtype, bytes).map(Some)
            }
            _ => Ok(None),
        };
        let weights = program.buffers.iter().map(upload).collect::<Result<_>>()?;
        let functions = gpu.functions(&kernels)?;
        let can_fault = functions.iter().any(Function::can_fault);

        let (mut functions, mut methods) = (functions.into_iter(), Vec::new());
        for (step, kernels) in program.steps.iter_mut().zip(generated) {
            methods.push(match kernels {
                Ok(kernels) => {
                    let own = functions.by_ref().take(kernels.launches.len()).collect();
                    Method::Kernels(kernels, own)
                }
                Err(reason) => {
                    let loaded = step.subprograms.drain(..).map(|inner| Self::new(inner, backend, loader));
                    Method::Host { reason, subprograms: loaded.collect::<Result<_>>()? }
                }
            });
        }
        let (planner, weight_bytes) = (Planner::new(&program), loader.bytes - bytes_before);
        Ok(Arc::new(Self { gpu, capabilities, program, planner, methods, weights, weight_bytes, can_fault }))
    }
}

impl Executable for Loaded {
    fn runner(self: Arc<Self>) -> Box<dyn frit_compiler::Runner> {
        Box::new(Runner::new(self))
    }
}
