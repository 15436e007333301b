//! A back end that prints a program's kernels in place of running them. It needs no GPU.

use std::sync::Arc;

use frit_compiler::{
    Backend, Engine, Executable, Inputs, Operands, Precision, Program, Report, Runner, StepReport, Stored,
};
use frit_ir::{Limits, Result, Sizes, bail};
use rustc_hash::FxHashSet;

use super::unique_steps;
use crate::Capabilities;
use crate::kernels::{Code, Options};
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
    fn list(&self, program: Program, seen: &mut FxHashSet<Kernel>, sources: &mut Vec<StepReport>) -> Result<()> {
        let options = Options { wants_candidates: true, has_finite_filters: true };
        for unique in unique_steps::generate(&program, &self.capabilities, options)?.0 {
            for launch in unique.kernels.launches {
                let Code::Kernel(kernel) = launch.code else { continue };
                let source = kernel.print(self.capabilities.language);
                if !seen.insert(kernel) {
                    continue;
                }
                let report = program.steps[unique.steps[0]].report(&Sizes::default(), Engine::Kernel, source);
                sources
                    .push(StepReport { operation: format!("{} ({})", report.operation, launch.description), ..report });
            }
        }
        program
            .steps
            .into_iter()
            .flat_map(|step| step.subprograms)
            .try_for_each(|inner| self.list(inner, seen, sources))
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
    fn execute(&mut self, _: Operands<'_, '_>, _: &mut [Stored], _: &Sizes, _: &Limits) -> Result<()> {
        bail!(Device, "a listing of kernels has no device to run on")
    }

    fn inspect(&mut self, _: Inputs<'_, '_>, _: usize, _: &Limits) -> Result<Report> {
        Ok(Report { steps: self.0.clone(), ..Report::default() })
    }

    fn memory(&self) -> usize {
        0
    }
}
