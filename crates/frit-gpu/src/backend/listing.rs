//! A back end that prints a program's kernels in place of running them. It needs no GPU.

use std::sync::Arc;

use frit_compiler::{Backend, Engine, Executable, Inputs, Precision, Program, Report, Runner, StepReport};
use frit_ir::{Limits, Result, Sizes, Tensor, bail};
use rustc_hash::FxHashSet;

use super::loaded::generate;
use crate::Capabilities;
use crate::lang::Kernel;

/// Inspecting one of its programs gives a step for each distinct kernel, with the source code as the kernel's text.
pub struct Listing {
    /// The device that kernels are made for.
    pub capabilities: Capabilities,
    /// The precision that they are made for.
    pub precision: Precision,
}

struct Sources(Vec<StepReport>);

impl Listing {
    fn list(&self, mut program: Program, seen: &mut FxHashSet<Kernel>, sources: &mut Vec<StepReport>) -> Result<()> {
        let generated = generate(&mut program, &self.capabilities, self.precision)?;
        for (step, kernels) in program.steps.into_iter().zip(generated) {
            for launch in
                kernels.unwrap_or_default().launches.into_iter().filter(|launch| seen.insert(launch.kernel.clone()))
            {
                let report =
                    step.report(&Sizes::default(), Engine::Kernel, launch.kernel.print(self.capabilities.language));
                sources
                    .push(StepReport { operation: format!("{} ({})", report.operation, launch.description), ..report });
            }
            step.subprograms.into_iter().try_for_each(|inner| self.list(inner, seen, sources))?;
        }
        Ok(())
    }
}

impl Backend for Listing {
    fn load(&self, program: Program, _: &Limits) -> Result<Arc<dyn Executable>> {
        let mut sources = Vec::new();
        self.list(program, &mut FxHashSet::default(), &mut sources)?;
        Ok(Arc::new(Sources(sources)))
    }
}

impl Executable for Sources {
    fn runner(self: Arc<Self>) -> Box<dyn Runner> {
        Box::new(Self(self.0.clone()))
    }
}

impl Runner for Sources {
    fn run(&mut self, _: Inputs<'_, '_>, _: &mut [Tensor], _: &Limits) -> Result<()> {
        bail!(Device, "a listing of kernels has no device to run on")
    }

    fn inspect(&mut self, _: Inputs<'_, '_>, _: usize, _: &Limits) -> Result<Report> {
        Ok(Report { steps: self.0.clone(), ..Report::default() })
    }

    fn memory(&self) -> usize {
        0
    }
}
