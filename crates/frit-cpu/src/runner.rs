//! One session's memory, and the loop that runs a program in it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use frit_compiler::{Home, Inputs, Lru, Operand, Operands, Program, Report, Stored, TensorRef};
use frit_ir::eval::Looping;
use frit_ir::{Context, Error, Limits, Result, Sizes, Tensor, bail, ensure, error};
use frit_simd::{Buffer, Fault, Halt, ParallelFors, Task};

use crate::binding::{Binding, Body, ParallelFor, Stage, check_broadcasts};
use crate::loaded::{Loaded, Method};
use crate::loops::{Iteration, Row};
use crate::out_of_memory;

/// How many sets of sizes a session keeps kernels for, in each segment.
const BINDINGS: usize = 32;

pub struct Runner {
    pub(crate) loaded: Arc<Loaded>,
    pub(crate) sizes: Sizes,
    /// For each segment, those of its latest sizes.
    pub(crate) bindings: Vec<Lru<Binding>>,
    /// For each step, a runner for each of its subprograms.
    pub(crate) children: Vec<Vec<Result<Runner>>>,
    /// The bytes that enclosing programs hold while this one runs.
    pub(crate) enclosing_bytes: usize,
    /// Where each buffer starts in this run, once its segment has.
    pub(crate) bases: Vec<*mut u8>,
    /// While steps are timed, the seconds that each has taken.
    pub(crate) times: Option<Vec<f64>>,
    /// The arena, with one chunk for each segment.
    chunks: Vec<Buffer>,
    /// One for each thread, and then the shared one.
    scratch: Vec<Buffer>,
    /// Copies of the inputs that came unaligned.
    aligned: Vec<Buffer>,
    /// The current binding's operands.
    pointers: Vec<*mut u8>,
}

// SAFETY: the pointers are only used during a run, which borrows all that they point at and sets them afresh.
unsafe impl Send for Runner {}

impl Runner {
    pub fn new(loaded: Arc<Loaded>) -> Self {
        let children = loaded.methods.iter().map(|method| match method {
            Method::Host(subprograms) => subprograms.iter().map(|inner| inner.clone().map(Self::new)).collect(),
            Method::Kernel(_) => Vec::new(),
        });
        let base =
            |weight: &Option<Arc<Tensor>>| weight.as_ref().map_or(std::ptr::null(), |tensor| tensor.bytes().as_ptr());
        let empty = |count: usize| (0..count).map(|_| Buffer::default()).collect();
        Self {
            sizes: Sizes::default(),
            bindings: loaded.program.segments.iter().map(|_| Lru::default()).collect(),
            children: children.collect(),
            enclosing_bytes: 0,
            bases: loaded.weights.iter().map(|weight| base(weight).cast_mut()).collect(),
            times: None,
            chunks: empty(loaded.program.segments.len()),
            scratch: empty(loaded.machine.threads() + 1),
            aligned: empty(loaded.program.inputs.len()),
            pointers: Vec::new(),
            loaded,
        }
    }

    fn run_segments(&mut self, inputs: Operands<'_, '_>, outputs: &mut [Stored], limits: &Limits) -> Result<()> {
        let loaded = Arc::clone(&self.loaded);
        ensure!(outputs.len() == loaded.program.outputs.len(), Internal, "there are {} outputs", outputs.len());
        self.take_inputs(&loaded, inputs, outputs)?;
        // An enclosing program has counted this one's weights.
        let mut needed = loaded.weight_bytes.max(self.enclosing_bytes);
        // The results of the step that ended a segment, which have no place until the next one starts.
        let mut waiting: Option<(usize, Vec<Tensor>)> = None;
        for segment in 0..loaded.program.segments.len() {
            self.enter(&loaded, segment, outputs, &mut needed, limits)?;
            if let Some((step, results)) = waiting.take() {
                self.write_results(step, &results)?;
            }
            for stage in 0..self.bindings[segment][0].stages.len() {
                match self.bindings[segment][0].stages[stage] {
                    Stage::Kernels(ref rounds) => self.run_rounds(segment, rounds.clone(), limits)?,
                    Stage::Host(position) => {
                        let step = &loaded.program.steps[position];
                        let results = self
                            .timed(position, |runner| runner.run_on_host(position, needed, limits))
                            .context(|| step.label())?;
                        if step.op.defines().is_empty() {
                            self.write_results(position, &results)?;
                        } else {
                            waiting = Some((position, results));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Learns the sizes from the inputs, and points their buffers at them.
    fn take_inputs(&mut self, loaded: &Loaded, inputs: Operands<'_, '_>, outputs: &[Stored]) -> Result<()> {
        let shape = |position| inputs(position).shape();
        loaded.program.learn_sizes(&mut self.sizes, &shape, &|position| outputs[position].shape())?;
        for (position, input) in loaded.program.inputs.iter().enumerate() {
            let Operand::Host(TensorRef { dtype, shape, bytes }) = inputs(position) else {
                bail!(Input, "input {:?} is on another device", input.name)
            };
            let is_whole = dtype == input.ty.dtype && frit_ir::byte_size(dtype, shape)? == bytes.len();
            ensure!(is_whole, Internal, "input {:?} does not hold {}", input.name, input.ty);
            self.bases[input.buffer.0] = if bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
                bytes.as_ptr().cast_mut()
            } else {
                grow(&mut self.aligned[position], bytes.len())?;
                self.aligned[position].as_mut_slice()[..bytes.len()].copy_from_slice(bytes);
                self.aligned[position].as_ptr()
            };
        }
        Ok(())
    }

    /// Brings the binding for the current sizes to the front, and gives the segment its memory.
    fn enter(
        &mut self,
        loaded: &Loaded,
        segment: usize,
        outputs: &mut [Stored],
        needed: &mut usize,
        limits: &Limits,
    ) -> Result<()> {
        let bindings = &mut self.bindings[segment];
        if bindings.touch(|binding| binding.sizes == self.sizes).is_none() {
            let mut binding = Binding::plan(loaded, segment, &self.sizes)?;
            limits.check_memory(needed.saturating_add(binding.bytes), "the run")?;
            check_broadcasts(&loaded.program, segment, &self.sizes, limits)?;
            binding.build_kernels(loaded, segment)?;
            tracing::debug!("bound {}", self.sizes);
            bindings.insert(binding, BINDINGS);
        }
        let (binding, threads) = (&bindings[0], loaded.machine.threads());
        *needed = needed.saturating_add(binding.bytes);
        let scratch = binding.scratch_bytes.saturating_mul(threads).saturating_add(binding.shared_bytes);
        limits.check_memory(needed.saturating_add(scratch), "the run")?;

        self.scratch[..threads].iter_mut().try_for_each(|scratch| grow(scratch, binding.scratch_bytes))?;
        grow(&mut self.scratch[threads], binding.shared_bytes)?;
        grow(&mut self.chunks[segment], binding.plan.bytes)?;
        for &(buffer, offset) in &binding.plan.offsets {
            self.bases[buffer.0] = self.chunks[segment].as_ptr().wrapping_add(offset);
        }
        for (position, shape) in &binding.outputs {
            let output = &loaded.program.outputs[*position];
            let Stored::Host(tensor) = &mut outputs[*position] else {
                bail!(Input, "output {:?} is on another device", output.name)
            };
            debug_assert!(matches!(loaded.program.buffers[output.buffer.0].home, Home::Output(_)));
            tensor.reset(output.ty.dtype, shape, limits)?;
            self.bases[output.buffer.0] = tensor.bytes_mut()?.as_mut_ptr();
        }
        self.point_at_operands(segment);
        Ok(())
    }

    fn point_at_operands(&mut self, segment: usize) {
        let (operands, bases) = (&self.bindings[segment][0].operands, &self.bases[..]);
        self.pointers.resize(operands.len(), std::ptr::null_mut());
        for (pointer, &(buffer, offset)) in self.pointers.iter_mut().zip(operands) {
            *pointer = bases[buffer.0].wrapping_add(offset);
        }
    }

    /// Goes on with a loop whose body this is, unless that has steps without kernels. It looks at no sizes and no tensors, which
    /// would be half of the time of a small recurrent layer.
    ///
    /// # Safety
    /// The last run must have been the loop's last iteration. It must have given `outputs`, but for their `carried` values, which
    /// have the types and the shapes of the arguments'.
    pub(crate) unsafe fn finish_loop(
        &mut self,
        looping: &mut Looping<'_>,
        outputs: &mut [Tensor],
        carried: usize,
        limits: &Limits,
    ) -> Result<()> {
        let ([bindings], loaded) = (&self.bindings[..], Arc::clone(&self.loaded)) else { return Ok(()) };
        let ([Stage::Kernels(rounds)], program) = (&bindings[0].stages[..], &loaded.program) else { return Ok(()) };
        let (body, first) = (Iteration::new(program, &bindings[0], rounds.clone(), carried)?, looping.iteration);
        let ins = Vec::from_iter(program.inputs.iter().take(1 + carried).map(|input| input.buffer.0));
        let outs = Vec::from_iter(program.outputs.iter().map(|output| output.buffer.0));
        let sizes = Vec::from_iter(outputs.iter().map(|output| output.bytes().len()));
        for (&buffer, tensor) in ins.iter().zip(&mut looping.arguments).chain(outs.iter().zip(&mut *outputs)) {
            self.bases[buffer] = tensor.bytes_mut()?.as_mut_ptr();
        }
        let is_serial = body.rounds.iter().all(|round| round.tasks == 1);
        // An iteration beyond a table's last row is left to the gather, which reports it.
        while looping.goes_on() && body.rows.iter().all(|row| looping.iteration < row.count as i64) {
            // SAFETY: the first argument is one `i64`, and nothing else holds it.
            unsafe { self.bases[ins[0]].cast::<i64>().write_unaligned(looping.iteration) };
            for &Row { buffer, table, offset, stride, .. } in &body.rows {
                let start = self.bases[table.0].wrapping_add(offset);
                self.bases[buffer.0] = start.wrapping_offset(looping.iteration as isize * stride);
            }
            self.point_at_operands(0);
            let work = self.work(0, &body.rounds, limits);
            let outcome = if is_serial { work.run_alone() } else { loaded.machine.pool.run(&work) };
            outcome
                .map_err(|halt| work.explain(halt, program))
                .context(|| format!("iteration {}", looping.iteration))?;
            let output = |at: usize| {
                let (buffer, offset) = body.outputs[at];
                // SAFETY: the output lies there once the rounds have run, and has that size.
                unsafe { std::slice::from_raw_parts(self.bases[buffer.0].add(offset), sizes[at]) }
            };
            looping.record(output(0) != [0], (1 + carried..outs.len()).map(output))?;
            (1..=carried).for_each(|at| self.bases.swap(ins[at], outs[at]));
        }
        if (looping.iteration - first) % 2 == 1 {
            looping.arguments[1..=carried].swap_with_slice(&mut outputs[1..=carried]);
        }
        Ok(())
    }

    fn run_rounds(&mut self, segment: usize, rounds: Range<usize>, limits: &Limits) -> Result<()> {
        let binding = &self.bindings[segment][0];
        if self.times.is_none() {
            return self.enter_pool(segment, &binding.rounds[rounds], limits);
        }
        rounds.into_iter().try_for_each(|round| {
            let binding = &self.bindings[segment][0];
            let thunk = &binding.thunks[binding.rounds[round].thunk];
            let bands = if let Body::Tiling(tiling) = &thunk.body { Some(tiling.members()) } else { None };
            bands.inspect(|bands| bands.start_timing());
            let start = Instant::now();
            let outcome = self.enter_pool(segment, &binding.rounds[round..=round], limits);
            let seconds = start.elapsed().as_secs_f64();
            let shares = bands.map_or_else(|| vec![1.0], |bands| bands.end_timing());
            let times = self.times.iter_mut().flat_map(|times| &mut times[thunk.step..]);
            times.zip(shares).for_each(|(time, share)| *time += share * seconds);
            outcome
        })
    }

    fn enter_pool(&self, segment: usize, rounds: &[ParallelFor], limits: &Limits) -> Result<()> {
        let work = self.work(segment, rounds, limits);
        self.loaded.machine.pool.run(&work).map_err(|halt| work.explain(halt, &self.loaded.program))
    }

    fn work<'a>(&'a self, segment: usize, rounds: &'a [ParallelFor], limits: &'a Limits) -> Work<'a> {
        Work { binding: &self.bindings[segment][0], rounds, pointers: &self.pointers, scratch: &self.scratch, limits }
    }

    fn timed<T>(&mut self, step: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.times.is_some().then(Instant::now);
        let result = work(self);
        if let Some((times, start)) = self.times.as_mut().zip(start) {
            times[step] += start.elapsed().as_secs_f64();
        }
        result
    }
}

impl frit_compiler::Runner for Runner {
    fn execute(
        &mut self,
        inputs: Operands<'_, '_>,
        outputs: &mut [Stored],
        outer: &Sizes,
        limits: &Limits,
    ) -> Result<()> {
        self.sizes.clear();
        outer.entries().iter().for_each(|(symbol, value)| self.sizes.set(symbol, *value));
        self.run_segments(inputs, outputs, limits)
    }

    fn inspect(&mut self, inputs: Inputs<'_, '_>, timed_runs: usize, limits: &Limits) -> Result<Report> {
        crate::inspect::inspect(self, inputs, timed_runs, limits)
    }

    fn memory(&self) -> usize {
        let own: usize = self.chunks.iter().chain(&self.scratch).chain(&self.aligned).map(Buffer::len).sum();
        own + self.children.iter().flatten().flatten().map(Self::memory).sum::<usize>()
    }
}

/// Makes `buffer` hold at least `bytes`. Its contents are lost.
fn grow(buffer: &mut Buffer, bytes: usize) -> Result<()> {
    if buffer.len() < bytes {
        // Sizes that creep up, as in decoding, would otherwise fault in a new arena on every run. Untouched
        // huge pages are free.
        let roomy = bytes.max(buffer.len().saturating_add(buffer.len() / 4));
        *buffer = Buffer::default();
        *buffer = Buffer::zeroed(roomy).or_else(|_| Buffer::zeroed(bytes)).map_err(out_of_memory)?;
    }
    Ok(())
}

fn explain(fault: Fault) -> Error {
    match fault {
        Fault::IndexOutOfRange { index, bound } => {
            error!(Input, "index {index} is out of range for an axis of length {bound}")
        }
        Fault::BrokenOffsets { position, offset, entries } => {
            error!(Input, "row offset {position} is {offset}, but the offsets must rise from 0 to {entries}")
        }
        Fault::DivisionByZero => error!(Input, "an integer is divided by zero"),
    }
}

/// Some rounds of a binding, as the thread pool sees them.
struct Work<'a> {
    binding: &'a Binding,
    rounds: &'a [ParallelFor],
    pointers: &'a [*mut u8],
    scratch: &'a [Buffer],
    limits: &'a Limits,
}

// SAFETY: the pointers are only used by kernels, whose tasks in one round never write what another touches.
unsafe impl Sync for Work<'_> {}

impl Work<'_> {
    /// Runs rounds of one task each on this thread. For the smallest kernels, the pool's checks would show.
    fn run_alone(&self) -> Result<(), Halt> {
        if self.cancelled() {
            return Err(Halt::Cancelled);
        }
        (0..self.rounds()).try_for_each(|round| self.run(round, 0, 0).map_err(|fault| Halt::Fault { round, fault }))
    }

    #[cold]
    fn explain(&self, halt: Halt, program: &Program) -> Error {
        match halt {
            Halt::Cancelled => {
                self.limits.check_time().err().unwrap_or_else(|| error!(Cancelled, "the run was cancelled"))
            }
            Halt::Fault { round, fault } => {
                explain(fault).context(program.steps[self.binding.thunks[self.rounds[round].thunk].step].label())
            }
        }
    }
}

impl ParallelFors for Work<'_> {
    fn rounds(&self) -> usize {
        self.rounds.len()
    }

    fn tasks(&self, round: usize) -> usize {
        self.rounds[round].tasks
    }

    #[inline]
    fn run(&self, round: usize, index: usize, thread: usize) -> Result<(), Fault> {
        let ParallelFor { thunk, phase, .. } = self.rounds[round];
        let thunk = &self.binding.thunks[thunk];
        let (scratch, shared) = (self.scratch[thread].as_ptr(), self.scratch[self.scratch.len() - 1].as_ptr());
        let task = Task { phase, index, operands: &self.pointers[thunk.operands.clone()], scratch, shared };
        // SAFETY: the kernel was built for these views, each proved to lie in its buffer, and the plan's checker proved
        // that live buffers are apart. The scratch was sized for this binding, and the team orders the tasks.
        unsafe { thunk.body.kernel().run(task) }
    }

    fn describe(&self, round: usize) -> String {
        let ParallelFor { thunk, phase, .. } = self.rounds[round];
        let thunk = &self.binding.thunks[thunk];
        format!("step {}, phase {phase}: {}", thunk.step, thunk.body.kernel().describe())
    }

    fn cancelled(&self) -> bool {
        self.limits.check_time().is_err()
    }
}
