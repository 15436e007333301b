//! One session's memory on the device, and the loop that runs a program in it.

use std::any::Any;
use std::sync::Arc;

use frit_compiler::{Home, Inputs, Lru, Operand, Operands, Report, Stored};
use frit_ir::{Context, DType, Limits, Result, Sizes, byte_size, ensure, error};

use super::binding::{Binding, Stage};
use super::host::Computed;
use super::launches::{BOUND_LAUNCHES, BoundLaunches};
use super::loaded::{Loaded, Method};
use super::tensor::allocate_roomy;
use super::{DeviceTensor, Selection};
use crate::{Buffer, Faults, Gpu};

/// How many sets of sizes a session keeps in each segment: as many as hold about this many steps, within bounds.
const BOUND_STEPS: usize = 1 << 16;
const MOST_BINDINGS: usize = 512;

/// A loaded program with memory of its own. Every run ends with the device idle.
pub struct Runner {
    pub(super) loaded: Arc<Loaded>,
    pub(super) sizes: Sizes,
    /// For each segment, those of its latest sizes.
    pub(super) bindings: Vec<Lru<Binding>>,
    /// The same.
    pub(super) launches: Vec<Lru<BoundLaunches>>,
    /// For each step, a runner for each of its subprograms.
    pub(super) children: Vec<Vec<Runner>>,
    /// While steps are timed, the seconds that each has taken.
    pub(super) times: Option<Vec<f64>>,
    /// The arena: for each segment, the pieces of its chunk.
    pub(super) chunks: Vec<Vec<Buffer>>,
    /// At most one.
    pub(super) scratch: Vec<Buffer>,
    pub(super) faults: Option<Faults>,
    /// During a run, the inputs and then the outputs that have their places so far.
    pub(super) terminals: Vec<Option<Buffer>>,
    /// Where inputs from the host go, and where outputs for it come from.
    staged_inputs: Vec<DeviceTensor>,
    pub(super) staged_outputs: Vec<DeviceTensor>,
    /// In a loop's body, the outputs of the iteration before, and the iteration's number.
    pub(super) spare_outputs: Vec<DeviceTensor>,
    pub(super) counter: Option<DeviceTensor>,
    /// Whether the last run took its inputs from the host, and succeeded.
    can_repeat: bool,
}

impl Runner {
    pub(super) fn new(loaded: Arc<Loaded>) -> Self {
        let children = loaded.methods.iter().map(|method| match method {
            Method::Host { subprograms, .. } => subprograms.iter().cloned().map(Self::new).collect(),
            Method::Kernels(..) => Vec::new(),
        });
        Self {
            sizes: Sizes::default(),
            bindings: loaded.program.segments.iter().map(|_| Lru::default()).collect(),
            launches: loaded.program.segments.iter().map(|_| Lru::default()).collect(),
            children: children.collect(),
            times: None,
            chunks: vec![Vec::new(); loaded.program.segments.len()],
            scratch: Vec::new(),
            faults: None,
            terminals: Vec::new(),
            staged_inputs: Vec::new(),
            staged_outputs: Vec::new(),
            spare_outputs: Vec::new(),
            counter: None,
            can_repeat: false,
            loaded,
        }
    }

    /// The most candidates that any step has had, at the sizes that the session keeps.
    pub fn candidates(&self) -> usize {
        let own = self.bindings.iter().flat_map(|bindings| bindings.iter()).map(|binding| binding.candidates);
        own.chain(self.children.iter().flatten().map(Self::candidates)).max().unwrap_or(0)
    }

    /// Swaps the outputs that are wanted on the device with the staged ones in their places.
    fn exchange(&mut self, outputs: &mut [Stored]) {
        for (output, staged) in outputs.iter_mut().zip(&mut self.staged_outputs) {
            if let Stored::Device(tensor) = output
                && let Some(tensor) = (&mut **tensor as &mut dyn Any).downcast_mut()
            {
                std::mem::swap(tensor, staged);
            }
        }
    }

    /// Runs into the staged outputs, on the staged inputs but for those that are `resident`.
    fn run_staged(&mut self, resident: &[Option<&DeviceTensor>], limits: &Limits) -> Result<()> {
        let (inputs, mut outputs) = (std::mem::take(&mut self.staged_inputs), std::mem::take(&mut self.staged_outputs));
        let operand = |(position, staged)| resident.get(position).copied().flatten().unwrap_or(staged);
        let outcome =
            self.run_on_device(&inputs.iter().enumerate().map(operand).collect::<Vec<_>>(), &mut outputs, limits);
        (self.staged_inputs, self.staged_outputs) = (inputs, outputs);
        outcome
    }

    pub(super) fn run_on_device(
        &mut self,
        inputs: &[&DeviceTensor],
        outputs: &mut Vec<DeviceTensor>,
        limits: &Limits,
    ) -> Result<()> {
        let loaded = Arc::clone(&self.loaded);
        let (program, gpu) = (&loaded.program, &loaded.gpu);
        ensure!(inputs.len() == program.inputs.len(), Internal, "there are {} inputs", inputs.len());
        for (input, declared) in inputs.iter().zip(&program.inputs) {
            let (name, dtype) = (&declared.name, input.dtype());
            ensure!(dtype == declared.ty.dtype, Input, "input {name:?} holds {dtype}, but must be {}", declared.ty);
            ensure!(input.buffer().gpu().is(gpu), Input, "input {name:?} is on another device");
        }
        fill(outputs, program.outputs.len(), gpu)?;
        for output in outputs.iter_mut().filter(|output| !output.buffer().gpu().is(gpu)) {
            *output = DeviceTensor::zeros(gpu, DType::Bool, &[0])?;
        }
        program.learn_sizes(&mut self.sizes, &|at| inputs[at].shape(), &|at| outputs[at].shape())?;
        if self.faults.is_none() {
            self.faults = Some(Faults::new(gpu)?);
        }
        self.terminals.extend(inputs.iter().map(|input| Some(input.buffer().clone())));
        self.terminals.resize(inputs.len() + outputs.len(), None);
        let outcome = self.run_segments(&loaded, outputs, limits);
        self.terminals.clear();
        // A fault is the cause of whatever went wrong after it, and must not be left for the next run to find.
        self.wait().and(outcome)
    }

    fn run_segments(&mut self, loaded: &Loaded, outputs: &mut [DeviceTensor], limits: &Limits) -> Result<()> {
        let mut needed = loaded.weight_bytes;
        // The results of the step that ended a segment, which have no place until the next one starts.
        let mut waiting: Option<(usize, Vec<Computed>)> = None;
        for segment in 0..loaded.program.segments.len() {
            self.enter(segment, outputs, &mut needed, limits)?;
            if let Some((step, results)) = waiting.take() {
                self.write_results(step, &results, limits)?;
            }
            // The next stage, and the first step that has not run.
            let (mut stage, mut first) = (0, 0);
            while stage < self.bindings[segment][0].stages.len() {
                limits.check_time()?;
                let failed = match self.bindings[segment][0].stages[stage] {
                    Stage::Device(ref dispatches) => {
                        self.run_dispatches((segment, stage), dispatches.clone(), first)?
                    }
                    Stage::Autotune(ref candidates, key) => self.autotune(segment, candidates, key)?,
                    Stage::Host(position, _) if position < first => None,
                    Stage::Host(position, _) => {
                        self.wait()?;
                        let step = &loaded.program.steps[position];
                        let results = self.run_on_host(position, limits).context(|| step.label())?;
                        if step.op.defines().is_empty() {
                            self.write_results(position, &results, limits)?;
                        } else {
                            waiting = Some((position, results));
                        }
                        None
                    }
                };
                (stage, first) = failed.map_or((stage + 1, first), |step| (0, step));
                if failed.is_some() {
                    // No step's first candidate is the library's. The plan stays the same, and so does what is alive.
                    self.bindings[segment][0] = Binding::new(loaded, segment, &self.sizes, Selection::First)?;
                    self.grow(segment).and_then(|()| self.bind_launches(segment))?;
                }
            }
            let binding = &mut self.bindings[segment][0];
            if binding.is_tuning() {
                // The plan depends only on the sizes, so what is alive stays where it is.
                let tried = binding.scratch_bytes;
                *binding = Binding::new(loaded, segment, &binding.sizes, loaded.selection)?;
                if binding.scratch_bytes < tried {
                    self.scratch.clear();
                }
                self.unbind_launches();
            }
        }
        Ok(())
    }

    /// Waits for the device, and reports the first fault that a kernel has recorded.
    fn wait(&self) -> Result<()> {
        let Some(faults) = self.faults.as_ref().filter(|_| self.loaded.can_fault) else {
            return self.loaded.gpu.driver().synchronize();
        };
        let label = |step: u32| self.loaded.program.steps.get(step as usize).map_or("a kernel", |step| step.label());
        faults.take()?.map_or(Ok(()), |(step, error)| Err(error.context(label(step))))
    }

    /// Brings the binding for the current sizes to the front, and gives the segment its memory.
    fn enter(
        &mut self,
        segment: usize,
        outputs: &mut [DeviceTensor],
        needed: &mut usize,
        limits: &Limits,
    ) -> Result<()> {
        let bindings = &mut self.bindings[segment];
        if bindings.touch(|binding| binding.sizes == self.sizes).is_none() {
            let mut binding = Binding::new(&self.loaded, segment, &self.sizes, self.loaded.selection)?;
            // Some candidates need more scratch memory than the first, and are no reason to refuse a run.
            let total = needed.saturating_add(binding.bytes).saturating_add(binding.scratch_bytes);
            if binding.candidates > 1 && limits.memory.is_some_and(|limit| total > limit) {
                binding = Binding::new(&self.loaded, segment, &self.sizes, Selection::First)?;
            }
            bindings
                .insert(binding, (BOUND_STEPS / (self.loaded.methods.len() + 1)).clamp(BOUND_LAUNCHES, MOST_BINDINGS));
            self.unbind_sizes(segment);
            tracing::debug!("bound {}", self.sizes);
        }
        let (binding, program) = (&self.bindings[segment][0], &self.loaded.program);
        *needed = needed.saturating_add(binding.bytes);
        limits.check_memory(needed.saturating_add(binding.scratch_bytes), "the run")?;

        let mut has_moved = false;
        for (position, shape) in &binding.outputs {
            has_moved |= outputs[*position].reset(program.outputs[*position].ty.dtype, shape)?;
            self.terminals[program.inputs.len() + position] = Some(outputs[*position].buffer().clone());
        }
        let holds = |buffers: &[Buffer], sizes: &[usize]| {
            sizes.len() <= buffers.len() && sizes.iter().zip(buffers).all(|(&bytes, buffer)| bytes <= buffer.bytes())
        };
        if has_moved
            || !holds(&self.chunks[segment], &binding.pieces)
            || !holds(&self.scratch, &[binding.scratch_bytes])
        {
            self.grow(segment)?;
        }
        self.bind_launches(segment)
    }

    fn grow(&mut self, segment: usize) -> Result<()> {
        // Bound launches would keep the old memory alive beside the new.
        self.unbind_launches();
        let binding = &self.bindings[segment][0];
        for (buffers, sizes) in
            [(&mut self.chunks[segment], &binding.pieces[..]), (&mut self.scratch, &[binding.scratch_bytes])]
        {
            for (position, &bytes) in sizes.iter().enumerate() {
                let held = buffers.get(position).map(Buffer::bytes);
                if held.is_none_or(|held| held < bytes) {
                    buffers.truncate(position);
                    buffers.push(allocate_roomy(&self.loaded.gpu, held.unwrap_or(0), bytes)?);
                }
            }
        }
        Ok(())
    }

    /// Where a buffer of the program is in this run, once its segment has started.
    pub(super) fn buffer(&self, id: usize) -> Result<Buffer> {
        let (program, buffer) = (&self.loaded.program, &self.loaded.program.buffers[id]);
        let found = match buffer.home {
            Home::Input(position) => self.terminals[position].clone(),
            Home::Output(position) => self.terminals[program.inputs.len() + position].clone(),
            Home::Weight(_) => self.loaded.weights[id].as_ref().map(|weight| weight.buffer.clone()),
            Home::Arena => {
                let bytes = byte_size(buffer.dtype, &[self.sizes.length(&buffer.count)?])?;
                let place = self.bindings[buffer.segment].first().and_then(|binding| binding.places.get(&id));
                place.map(|&(piece, offset)| self.chunks[buffer.segment][piece].slice(offset, bytes)).transpose()?
            }
        };
        found.ok_or_else(|| error!(Internal, "buffer {id} has no memory"))
    }
}

/// Makes `tensors` this many, by dropping some or adding empty ones.
fn fill(tensors: &mut Vec<DeviceTensor>, count: usize, gpu: &Gpu) -> Result<()> {
    tensors.truncate(count);
    while tensors.len() < count {
        tensors.push(DeviceTensor::zeros(gpu, DType::Bool, &[0])?);
    }
    Ok(())
}

impl frit_compiler::Runner for Runner {
    fn execute(
        &mut self,
        inputs: Operands<'_, '_>,
        outputs: &mut [Stored],
        outer: &Sizes,
        limits: &Limits,
    ) -> Result<()> {
        let loaded = Arc::clone(&self.loaded);
        ensure!(outputs.len() == loaded.program.outputs.len(), Internal, "there are {} outputs", outputs.len());
        self.can_repeat = false;
        self.sizes.clone_from(outer);
        fill(&mut self.staged_inputs, loaded.program.inputs.len(), &loaded.gpu)?;
        fill(&mut self.staged_outputs, outputs.len(), &loaded.gpu)?;
        let mut resident = vec![None; self.staged_inputs.len()];
        for (position, place) in resident.iter_mut().enumerate() {
            match inputs(position) {
                Operand::Device(tensor) => {
                    let own = (tensor as &dyn Any).downcast_ref();
                    *place = Some(own.ok_or_else(|| error!(Input, "input {position} is on another device"))?);
                }
                Operand::Host(tensor) => {
                    if self.staged_inputs[position].write(tensor)? {
                        self.unbind_launches();
                    }
                }
            }
        }
        self.exchange(outputs);
        let outcome = self.run_staged(&resident, limits);
        self.exchange(outputs);
        outcome?;
        for (staged, output) in self.staged_outputs.iter().zip(&mut *outputs) {
            if let Stored::Host(output) = output {
                frit_compiler::DeviceTensor::read(staged, output, limits)?;
            }
        }
        self.can_repeat = resident.iter().all(Option::is_none) && outputs.iter().all(|output| output.host().is_some());
        Ok(())
    }

    fn repeat(&mut self, limits: &Limits) -> Result<()> {
        ensure!(self.can_repeat, Input, "there is no successful run on inputs from the host to repeat");
        self.sizes.clear();
        self.run_staged(&[], limits)
    }

    fn inspect(&mut self, inputs: Inputs<'_, '_>, timed_runs: usize, limits: &Limits) -> Result<Report> {
        super::inspect::inspect(self, inputs, timed_runs, limits)
    }

    fn memory(&self) -> usize {
        let arena = self.chunks.iter().flatten().chain(&self.scratch).map(Buffer::bytes);
        let staged = self
            .staged_inputs
            .iter()
            .chain(&self.staged_outputs)
            .chain(&self.spare_outputs)
            .map(DeviceTensor::capacity);
        arena.chain(staged).chain(self.children.iter().flatten().map(Self::memory)).sum()
    }
}
