//! One segment of a program at given sizes: its kernels, and where their operands lie.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use frit_compiler::plan::Plan;
use frit_compiler::{BufferId, Placement, Program, View};
use frit_ir::{Context, Limits, List, Op, Result, Sizes, byte_size};
use frit_simd::{Kernel, Layout};
use rustc_hash::FxHashMap;

use crate::loaded::{Loaded, Method};
use crate::ops::Bound;
use crate::row_tiling::{Finder, Tiling};

/// A kernel with nothing left to decide.
pub struct Thunk {
    /// Its first step.
    pub step: usize,
    pub body: Body,
    /// Its part of [`Binding::operands`].
    pub operands: Range<usize>,
}

pub enum Body {
    Step(Box<dyn Kernel>),
    /// A kernel that holds no weights, and so serves all of a step's duplicates.
    Shared(Arc<dyn Kernel>),
    Tiling(Box<dyn Tiling>),
}

impl Body {
    pub fn kernel(&self) -> &dyn Kernel {
        match self {
            Self::Step(kernel) => &**kernel,
            Self::Shared(kernel) => &**kernel,
            Self::Tiling(tiling) => &**tiling,
        }
    }

    /// The algorithm of each step.
    pub fn describe(&self) -> Vec<String> {
        match self {
            Self::Step(_) | Self::Shared(_) => vec![self.kernel().describe()],
            Self::Tiling(tiling) => {
                (0..tiling.members().steps()).map(|member| tiling.members().describe_step(member)).collect()
            }
        }
    }
}

/// One phase of a thunk.
#[derive(Clone, Copy)]
pub struct ParallelFor {
    pub thunk: usize,
    pub phase: usize,
    pub tasks: usize,
}

pub enum Stage {
    /// These rounds, in one entry into the thread pool.
    Kernels(Range<usize>),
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
    pub rounds: Vec<ParallelFor>,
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
        program.test_sizes(segment, sizes)?;
        let plan = planner.plan(program, segment, sizes)?;
        planner.check(program, segment, &plan, sizes)?;
        let mut binding = Self { sizes: sizes.clone(), bytes: plan.bytes, plan, ..Self::default() };
        binding.outputs = program.output_shapes(segment, sizes)?;
        for (position, shape) in &binding.outputs {
            binding.bytes = binding.bytes.saturating_add(byte_size(program.outputs[*position].ty.dtype, shape)?);
        }
        Ok(binding)
    }

    pub fn build_kernels(&mut self, loaded: &Loaded, segment: usize) -> Result<()> {
        let (steps, sizes) = (loaded.program.segments[segment].clone(), self.sizes.clone());
        let label = |position: usize| loaded.program.steps[position].label();
        let mut resolved: Vec<Option<Rc<Resolved>>> = Vec::with_capacity(steps.len());
        for position in steps.clone() {
            resolved.push(match loaded.duplicates[position].checked_sub(steps.start).and_then(|at| resolved.get(at)) {
                Some(first) => first.clone(),
                None => Resolved::of(loaded, position, &sizes).context(|| label(position))?.map(Rc::new),
            });
        }
        let mut shared = FxHashMap::<usize, Arc<dyn Kernel>>::default();
        let mut finder = Finder::new(loaded, segment, &sizes, &self.plan, &resolved)?;

        let mut position = steps.start;
        while position < steps.end {
            let (step, method) = (&loaded.program.steps[position], &loaded.methods[position]);
            if let Some((tiling, operands)) = finder.longest(position).context(|| label(position))? {
                let count = tiling.members().steps();
                self.add_thunk(position, Body::Tiling(tiling), operands);
                position += count;
                continue;
            }
            match (method, resolved[position - steps.start].as_deref()) {
                (Method::Host(_), _) => self.stages.push(Stage::Host(position)),
                (Method::Kernel(_), None) => {}
                (Method::Kernel(prepared), Some(Resolved { offsets, layouts })) => {
                    let bind = || {
                        prepared.bind(&Bound::new(loaded.machine, step, &sizes, layouts)).context(|| label(position))
                    };
                    let body = match shared.entry(loaded.duplicates[position]) {
                        _ if (0..step.inputs.len()).any(|input| prepared.holds(input)) => Body::Step(bind()?),
                        Entry::Occupied(kernel) => Body::Shared(kernel.get().clone()),
                        Entry::Vacant(place) => Body::Shared(place.insert(bind()?.into()).clone()),
                    };
                    let operands =
                        method.operands(step).map(|(at, view)| (view.buffer, offsets[at] * view.dtype.size()));
                    self.add_thunk(position, body, operands);
                }
            }
            position += 1;
        }
        let kernels = self.thunks.iter_mut().filter_map(|thunk| match &mut thunk.body {
            Body::Step(kernel) => Some(&mut **kernel),
            Body::Shared(_) | Body::Tiling(_) => None,
        });
        frit_simd::chain_prefetches(kernels, loaded.machine.threads());
        Ok(())
    }

    fn add_thunk(&mut self, step: usize, body: Body, operands: impl IntoIterator<Item = (BufferId, usize)>) {
        let (kernel, first_operand, first_round) = (body.kernel(), self.operands.len(), self.rounds.len());
        self.operands.extend(operands);
        let rounds = (0..kernel.phases()).map(|phase| ParallelFor {
            thunk: self.thunks.len(),
            phase,
            tasks: kernel.tasks(phase),
        });
        self.rounds.extend(rounds);
        match self.stages.last_mut() {
            Some(Stage::Kernels(rounds)) => rounds.end = self.rounds.len(),
            _ => self.stages.push(Stage::Kernels(first_round..self.rounds.len())),
        }
        self.scratch_bytes = self.scratch_bytes.max(kernel.scratch_bytes());
        self.shared_bytes = self.shared_bytes.max(kernel.shared_bytes());
        self.thunks.push(Thunk { step, body, operands: first_operand..self.operands.len() });
    }
}

/// The offset and the layout of each of a step's views.
pub struct Resolved {
    pub offsets: Vec<usize>,
    pub layouts: Vec<Layout>,
}

impl Resolved {
    /// Nothing if the step has no kernel, or nothing to write.
    fn of(loaded: &Loaded, position: usize, sizes: &Sizes) -> Result<Option<Self>> {
        let (step, Method::Kernel(_)) = (&loaded.program.steps[position], &loaded.methods[position]) else {
            return Ok(None);
        };
        let resolved = step.views().map(|view| resolve(&loaded.program, view, sizes));
        let (offsets, layouts): (Vec<_>, Vec<_>) = resolved.collect::<Result<_>>()?;
        let writes = layouts.iter().rev().take(step.outputs.len()).any(|output| output.count() > 0);
        Ok(writes.then_some(Self { offsets, layouts }))
    }
}

/// Refuses a segment that works through a broadcast of more than the memory limit. That takes no memory, but may take days.
pub fn check_broadcasts(program: &Program, segment: usize, sizes: &Sizes, limits: &Limits) -> Result<()> {
    let repeats = |view: &&View| view.shape.iter().zip(&view.strides).any(|(dim, stride)| *stride == 0 && *dim != 1);
    // A map's operands have the shape of its output, which is counted.
    for step in program.steps[program.segments[segment].clone()].iter().filter(|step| !matches!(step.op, Op::Map(_))) {
        for view in step.inputs.iter().filter(repeats) {
            let shape = sizes.shape(&view.shape)?;
            let purpose = format_args!("a tensor of {}{}", view.dtype, List(&shape));
            byte_size(view.dtype, &shape)
                .and_then(|bytes| limits.check_memory(bytes, purpose))
                .context(|| step.label())?;
        }
    }
    Ok(())
}

/// A view's offset and layout at these sizes. Kernels trust it, so it is proved to stay inside its buffer.
pub fn resolve(program: &Program, view: &View, sizes: &Sizes) -> Result<(usize, Layout)> {
    let Placement { offset, shape, strides, span } = program.place(view, sizes)?;
    Ok((offset, if span.is_empty() { Layout::dense(&shape) } else { Layout { shape, strides } }))
}
