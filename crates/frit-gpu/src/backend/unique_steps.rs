//! Deduplicated steps: those that differ only in their buffers are generated, bound and tuned once.

use frit_compiler::{BufferId, Program};
use frit_ir::{Context, Dim, ErrorKind, Result, Signature, Sizes};

use super::autotune::{self, Decision};
use super::{Selection, parallel};
use crate::kernels::{self, Code, Kernels, Launch};
use crate::{Capabilities, Function, Gpu};

pub struct UniqueStep {
    /// The positions of its steps. The launches name the buffers of the first.
    pub steps: Vec<usize>,
    pub kernels: Kernels,
    /// One for each launch, once they are compiled.
    pub functions: Vec<Function>,
    /// If it has candidates, what identifies its launches in any process.
    pub signature: Option<Signature>,
}

/// The position of a step's unique step, or why it has no kernel.
pub type Membership = Result<usize, String>;

/// The unique steps of a program's steps, and each step's membership.
pub fn generate(
    program: &Program,
    capabilities: &Capabilities,
    options: kernels::Options,
) -> Result<(Vec<UniqueStep>, Vec<Membership>)> {
    let mut groups = vec![Vec::new(); program.steps.len()];
    program.first_duplicates().into_iter().enumerate().for_each(|(position, first)| groups[first].push(position));
    groups.retain(|steps| !steps.is_empty());
    let lowered = parallel::map(&groups, usize::MAX, |steps| {
        let step = &program.steps[steps[0]];
        match kernels::lower(program, step, capabilities, options) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Err(error.to_string())),
            outcome => outcome.map(|kernels| Ok(UniqueStep::new(steps.clone(), kernels))).context(|| step.label()),
        }
    })?;
    let (mut unique_steps, mut members) = (Vec::new(), vec![Ok(0); program.steps.len()]);
    for (steps, unique) in groups.iter().zip(lowered) {
        let membership = unique.map(|unique| unique_steps.push(unique)).map(|()| unique_steps.len() - 1);
        steps.iter().for_each(|&step| members[step].clone_from(&membership));
    }
    Ok((unique_steps, members))
}

/// Gives each launch its function. A library loads while the kernels compile.
pub fn compile(unique_steps: &mut [UniqueStep], gpu: &Gpu) -> Result<()> {
    let (mut kernels, mut products) = (Vec::new(), Vec::new());
    for launch in unique_steps.iter().flat_map(|unique| &unique.kernels.launches) {
        match &launch.code {
            Code::Kernel(kernel) => kernels.push(kernel),
            Code::Library(product) => products.push(product),
        }
    }
    let load_gemms = || products.iter().map(|product| gpu.library_gemm(product)).collect::<Result<Vec<_>>>();
    let (products, kernels) = parallel::join(load_gemms, || gpu.functions(&kernels));
    let (mut products, mut kernels) = (products?.into_iter(), kernels?.into_iter());
    for unique in unique_steps {
        let next = |launch: &Launch| if let Code::Kernel(_) = launch.code { kernels.next() } else { products.next() };
        unique.functions = unique.kernels.launches.iter().filter_map(next).collect();
    }
    Ok(())
}

impl UniqueStep {
    fn new(steps: Vec<usize>, kernels: Kernels) -> Self {
        let identify = |launch: &Launch| {
            let numbers: Vec<_> = launch.arguments.iter().chain([&launch.groups]).map(Dim::as_const).collect();
            (Signature::of(&launch.code), numbers)
        };
        let has_candidates = kernels.launches.iter().any(|launch| !launch.candidates.is_empty());
        let signature =
            has_candidates.then(|| Signature::of(&kernels.launches.iter().map(identify).collect::<Vec<_>>()));
        Self { steps, kernels, functions: Vec::new(), signature }
    }

    /// The buffer that `step` has in the place where the first step has `id`.
    pub fn counterpart(&self, program: &Program, id: BufferId, step: usize) -> BufferId {
        let mut pairs = program.steps[self.steps[0]].views().zip(program.steps[step].views());
        pairs.find(|(first, _)| first.buffer == id).map_or(id, |(_, own)| own.buffer)
    }

    /// If its sizes are fixed and its candidates have been timed before, keeps only the fastest.
    pub fn drop_losers(&mut self, program: &Program, gpu: &Gpu) {
        let (step, sizes) = (&program.steps[self.steps[0]], Sizes::default());
        let Ok(alternatives) = autotune::alternatives(&self.kernels, &sizes) else { return };
        if let Ok(Decision::Take(index)) =
            autotune::decide(gpu, Selection::Fastest, (self, step), &alternatives, &sizes)
        {
            let mut positions = 0..;
            self.kernels.launches.retain(|_| positions.next().is_some_and(|at| alternatives[index].contains(&at)));
        }
    }
}
