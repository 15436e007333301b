//! One segment of a program at given sizes: its kernels, and where their operands lie.

use std::ops::Range;

use frit_compiler::plan::{self, Plan};
use frit_compiler::{BufferId, Program, View};
use frit_ir::{Context, Result, Sizes, byte_size, ensure};
use frit_simd::{Kernel, Layout};

use crate::loaded::{Loaded, Method};
use crate::ops::Bound;

/// A kernel with nothing left to decide.
pub struct Thunk {
    pub step: usize,
    pub kernel: Box<dyn Kernel>,
    /// Its part of [`Binding::operands`].
    pub operands: Range<usize>,
}

/// One phase of a thunk.
pub struct Round {
    pub thunk: usize,
    pub phase: usize,
    pub tasks: usize,
}

pub enum Stage {
    /// These rounds, in one entry into the thread team.
    Rounds(Range<usize>),
    /// This step, on the calling thread.
    Host(usize),
}

#[derive(Default)]
pub struct Binding {
    /// The sizes that it is for.
    pub sizes: Sizes,
    pub plan: Plan,
    /// The outputs whose shapes become known in this segment, by position.
    pub outputs: Vec<(usize, Vec<usize>)>,
    /// What the arena's chunk and those outputs take.
    pub bytes: usize,
    pub stages: Vec<Stage>,
    pub rounds: Vec<Round>,
    pub thunks: Vec<Thunk>,
    /// Each operand's buffer, and its offset there in bytes.
    pub operands: Vec<(BufferId, usize)>,
    /// What each thread needs for itself.
    pub scratch_bytes: usize,
    /// What the threads need together.
    pub shared_bytes: usize,
}

impl Binding {
    /// Tests the sizes and plans the memory. It has no kernels until [`Binding::build_kernels`].
    pub fn plan(Loaded { program, planner, .. }: &Loaded, segment: usize, sizes: &Sizes) -> Result<Self> {
        // A check is never ready if the node that would define one of its symbols was dead.
        program.checks[segment].iter().filter(|check| check.is_ready(sizes)).try_for_each(|check| check.test(sizes))?;
        let plan = planner.plan(program, segment, sizes)?;
        plan::check(program, segment, &plan, sizes)?;
        let mut binding = Self { sizes: sizes.clone(), bytes: plan.bytes, plan, ..Self::default() };
        for (position, output) in program.outputs.iter().enumerate() {
            if program.buffers[output.buffer.0].segment == segment {
                let shape = sizes.shape(&output.ty.shape)?;
                binding.bytes = binding.bytes.saturating_add(byte_size(output.ty.dtype, &shape)?);
                binding.outputs.push((position, shape));
            }
        }
        Ok(binding)
    }

    pub fn build_kernels(&mut self, loaded: &Loaded, segment: usize) -> Result<()> {
        for position in loaded.program.segments[segment].clone() {
            self.add_step(loaded, position).context(|| loaded.program.steps[position].label())?;
        }
        Ok(())
    }

    fn add_step(&mut self, loaded: &Loaded, position: usize) -> Result<()> {
        let (step, method) = (&loaded.program.steps[position], &loaded.methods[position]);
        let Method::Kernel(prepared) = method else {
            self.stages.push(Stage::Host(position));
            return Ok(());
        };
        let resolved = step.views().map(|view| resolve(&loaded.program, view, &self.sizes));
        let (offsets, layouts): (Vec<_>, Vec<_>) = resolved.collect::<Result<_>>()?;
        let (reads, outputs) = layouts.split_at(layouts.len() - step.outputs.len());
        if outputs.iter().all(|output| output.count() == 0) {
            return Ok(());
        }
        let (inputs, operands) = reads.split_at(step.inputs.len());
        let kernel =
            prepared.bind(&Bound { machine: loaded.machine, step, sizes: &self.sizes, inputs, operands, outputs })?;

        let (first_operand, first_round) = (self.operands.len(), self.rounds.len());
        self.operands.extend(method.operands(step).map(|(at, view)| (view.buffer, offsets[at] * view.dtype.size())));
        let rounds =
            (0..kernel.phases()).map(|phase| Round { thunk: self.thunks.len(), phase, tasks: kernel.tasks(phase) });
        self.rounds.extend(rounds);
        match self.stages.last_mut() {
            Some(Stage::Rounds(rounds)) => rounds.end = self.rounds.len(),
            _ => self.stages.push(Stage::Rounds(first_round..self.rounds.len())),
        }
        self.scratch_bytes = self.scratch_bytes.max(kernel.scratch_bytes());
        self.shared_bytes = self.shared_bytes.max(kernel.shared_bytes());
        self.thunks.push(Thunk { step: position, kernel, operands: first_operand..self.operands.len() });
        Ok(())
    }
}

/// A view's offset and layout at these sizes. Kernels trust it, so it is proved to stay inside its buffer.
pub fn resolve(program: &Program, view: &View, sizes: &Sizes) -> Result<(usize, Layout)> {
    let shape = sizes.shape(&view.shape)?;
    if byte_size(view.dtype, &shape)? == 0 {
        return Ok((0, Layout::dense(&shape)));
    }
    let offset = sizes.value(&view.offset)?;
    let (mut lowest, mut highest) = (i128::from(offset), i128::from(offset));
    let mut strides = Vec::with_capacity(shape.len());
    for (stride, &length) in view.strides.iter().zip(&shape) {
        let stride = sizes.value(stride)?;
        *if stride < 0 { &mut lowest } else { &mut highest } += i128::from(stride) * (length as i128 - 1);
        strides.push(stride as isize);
    }
    let count = sizes.value(&program.buffer(view).count)?;
    ensure!(lowest >= 0 && highest < count.into(), Internal, "the view {view} leaves its buffer, with {sizes}");
    Ok((offset as usize, Layout { shape, strides }))
}
