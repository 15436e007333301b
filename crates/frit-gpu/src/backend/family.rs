//! Steps that differ only in their buffers, as those of a model's layers do. They are lowered, bound and timed once.

use std::mem::{Discriminant, discriminant};

use frit_compiler::{BufferId, Home, Program, Step, View};
use frit_ir::{Context, DType, Dim, ErrorKind, Expr, Op, Result, Signature, Sizes};
use rustc_hash::FxHashMap;

use super::choice::{self, Verdict};
use super::{Selection, parallel};
use crate::kernels::{self, Code, Kernels, Launch};
use crate::{Capabilities, Function, Gpu};

pub struct Family {
    /// The positions of its steps. The launches name the buffers of the first.
    pub steps: Vec<usize>,
    pub kernels: Kernels,
    /// One for each launch, once they are compiled.
    pub functions: Vec<Function>,
    /// If it has candidates, what identifies its launches in any process.
    pub signature: Option<Signature>,
}

/// All that a template may know of a step.
#[derive(PartialEq, Eq, Hash)]
struct Outline<'a> {
    op: &'a Op,
    epilogue: Option<&'a Expr>,
    inputs: usize,
    overwrites: Option<usize>,
    /// Each view names its buffer by the first view that shares it.
    views: Vec<(View, DType, &'a Dim, Discriminant<Home>)>,
}

impl<'a> Outline<'a> {
    fn of(program: &'a Program, step: &'a Step) -> Self {
        let outline = |view: &View| {
            let (buffer, first) = (program.buffer(view), step.views().position(|other| other.buffer == view.buffer));
            let view = View { buffer: BufferId(first.unwrap_or(0)), ..view.clone() };
            (view, buffer.dtype, &buffer.count, discriminant(&buffer.home))
        };
        Self {
            op: &step.op,
            epilogue: step.epilogue.as_ref().map(|epilogue| &epilogue.expr),
            inputs: step.inputs.len(),
            overwrites: step.overwrites,
            views: step.views().map(outline).collect(),
        }
    }
}

/// The position of a step's family, or why it has no kernel.
pub type Membership = Result<usize, String>;

/// The families of a program's steps, and each step's membership.
#[expect(clippy::mutable_key_type, reason = "an operator hashes its subgraphs by their addresses")]
pub fn generate(
    program: &Program,
    capabilities: &Capabilities,
    options: kernels::Options,
) -> Result<(Vec<Family>, Vec<Membership>)> {
    let mut alike = FxHashMap::<_, Vec<usize>>::default();
    for (position, step) in program.steps.iter().enumerate() {
        alike.entry(Outline::of(program, step)).or_default().push(position);
    }
    let mut groups: Vec<_> = alike.into_values().collect();
    groups.sort_unstable();
    let lowered = parallel::map(&groups, usize::MAX, |steps| {
        let step = &program.steps[steps[0]];
        match kernels::lower(program, step, capabilities, options) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Err(error.to_string())),
            outcome => outcome.map(|kernels| Ok(Family::new(steps.clone(), kernels))).context(|| step.label()),
        }
    })?;
    let (mut families, mut members) = (Vec::new(), vec![Ok(0); program.steps.len()]);
    for (steps, family) in groups.iter().zip(lowered) {
        let membership = family.map(|family| families.push(family)).map(|()| families.len() - 1);
        steps.iter().for_each(|&step| members[step].clone_from(&membership));
    }
    Ok((families, members))
}

/// Gives each launch its function. A library loads while the kernels compile.
pub fn compile(families: &mut [Family], gpu: &Gpu) -> Result<()> {
    let (mut kernels, mut products) = (Vec::new(), Vec::new());
    for launch in families.iter().flat_map(|family| &family.kernels.launches) {
        match &launch.code {
            Code::Kernel(kernel) => kernels.push(kernel),
            Code::Library(product) => products.push(product),
        }
    }
    let load_products = || products.iter().map(|product| gpu.library_product(product)).collect::<Result<Vec<_>>>();
    let (products, kernels) = parallel::join(load_products, || gpu.functions(&kernels));
    let (mut products, mut kernels) = (products?.into_iter(), kernels?.into_iter());
    for family in families {
        let next = |launch: &Launch| if let Code::Kernel(_) = launch.code { kernels.next() } else { products.next() };
        family.functions = family.kernels.launches.iter().filter_map(next).collect();
    }
    Ok(())
}

impl Family {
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
        let Ok(alternatives) = choice::alternatives(&self.kernels, &sizes) else { return };
        if let Ok(Verdict::Take(index)) = choice::verdict(gpu, Selection::Fastest, (self, step), &alternatives, &sizes)
        {
            let mut positions = 0..;
            self.kernels.launches.retain(|_| positions.next().is_some_and(|at| alternatives[index].contains(&at)));
        }
    }
}
