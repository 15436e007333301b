//! Joins a binding's dispatches to memory, and launches, records or replays them.

use std::ops::Range;

use frit_compiler::{BufferId, Home};
use frit_ir::{Context, Op, Result, Signature, Sizes, error};

use super::binding::Dispatch;
use super::{Runner, choice, inspect};
use crate::Buffer;
use crate::driver::{Command, Handle};

/// How many wirings a session keeps in each segment. Each has at most one recording of each stage.
pub const WIRINGS: usize = 32;

/// How many of those may be for one set of sizes. Callers often take turns with a few tensors.
const ALIKE: usize = 4;

/// The sizes of the weights that are worth fetching ahead, and that stay in the GPU's cache until they are read.
const FETCHED_AHEAD: Range<usize> = 16 << 10..12 << 20;

/// A binding's dispatches, joined to some memory.
pub struct Wiring {
    sizes: Sizes,
    /// The inputs, the outputs, the arena and the scratch, which this keeps alive.
    memory: Vec<Buffer>,
    commands: Vec<Command>,
    /// For each stage, its recording once it has one.
    recordings: Vec<Option<Handle>>,
    /// How often it has come again. Twice in a row counts double.
    returns: usize,
}

impl Wiring {
    /// Recording costs more than it saves where sizes keep changing, and only come again by chance.
    fn is_worth_recording(&self) -> bool {
        self.returns >= 2
    }
}

impl Runner {
    pub(super) fn unwire(&mut self) {
        self.wirings.iter_mut().for_each(Vec::clear);
        // Those of subprograms hold parts of this arena.
        self.children.iter_mut().flatten().for_each(Self::unwire);
    }

    /// Drops the segment's wirings for the current sizes. They can outlive their binding, and a new one may differ.
    pub(super) fn unwire_sizes(&mut self, segment: usize) {
        self.wirings[segment].retain(|wiring| wiring.sizes != self.sizes);
    }

    /// Brings the wiring for the segment's binding and the memory at hand to the front.
    pub(super) fn wire(&mut self, segment: usize) -> Result<()> {
        let memory =
            || self.terminals.iter().flatten().chain(self.chunks[..=segment].iter().flatten()).chain(&self.scratch);
        let is_alike = |wiring: &Wiring| wiring.sizes == self.sizes;
        let serves = |wiring: &Wiring| {
            is_alike(wiring)
                && wiring.memory.len() == memory().count()
                && wiring.memory.iter().zip(memory()).all(|(old, new)| old.starts_with(new))
        };
        if let Some(found) = self.wirings[segment].iter().position(serves) {
            let wirings = &mut self.wirings[segment][..=found];
            wirings.rotate_right(1);
            wirings[0].returns = wirings[0].returns.saturating_add(if found == 0 { 2 } else { 1 });
            return Ok(());
        }
        let binding = &self.bindings[segment][0];
        let commands = binding.dispatches.iter().map(|dispatch| self.command(dispatch, dispatch.step));
        let mut commands = commands.collect::<Result<Vec<_>>>()?;
        self.fetch_ahead(&binding.dispatches, &mut commands);
        let (memory, recordings) = (memory().cloned().collect(), vec![None; binding.stages.len()]);
        let wirings = &mut self.wirings[segment];
        if let Some((oldest, _)) = wirings.iter().enumerate().filter(|(_, wiring)| is_alike(wiring)).nth(ALIKE - 1) {
            wirings.remove(oldest);
        }
        wirings.truncate(WIRINGS - 1);
        wirings.insert(0, Wiring { sizes: self.sizes.clone(), memory, commands, recordings, returns: 0 });
        Ok(())
    }

    /// Has each product fetch the next one's weights, which a small batch would otherwise wait for.
    fn fetch_ahead(&self, dispatches: &[Dispatch], commands: &mut [Command]) {
        let mut upcoming = None;
        for (position, command) in commands.iter_mut().enumerate().rev() {
            let step = &self.loaded.program.steps[dispatches[position].step];
            let is_first = position == 0 || dispatches[position - 1].step != dispatches[position].step;
            if is_first && matches!(step.op, Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. }) {
                let own = self.loaded.weights[step.inputs[1].buffer.0].as_ref().map(|weight| &weight.buffer);
                let own = own.filter(|weight| FETCHED_AHEAD.contains(&weight.bytes())).map(Buffer::range);
                command.upcoming = std::mem::replace(&mut upcoming, own);
            }
        }
    }

    /// A dispatch on its step's buffers, but with the float weights of a step of the same family.
    fn command(&self, dispatch: &Dispatch, weights_of: usize) -> Result<Command> {
        let (program, family) = (&self.loaded.program, &self.loaded.families[dispatch.family]);
        let faults = self.faults.as_ref().ok_or_else(|| error!(Internal, "a run has no record for its faults"))?;
        let buffer = |&id: &BufferId| match program.buffers.get(id.0) {
            Some(buffer) => {
                let is_lent = buffer.dtype.is_float() && matches!(buffer.home, Home::Weight(_));
                self.buffer(family.counterpart(program, id, if is_lent { weights_of } else { dispatch.step }).0)
            }
            None => {
                let bytes = &dispatch.scratch[id.0 - program.buffers.len()];
                self.scratch[0].slice(bytes.start, bytes.len())
            }
        };
        let buffers =
            family.kernels.launches[dispatch.launch].buffers.iter().map(buffer).collect::<Result<Vec<_>>>()?;
        let tag = (faults, dispatch.step as u32);
        family.functions[dispatch.launch].command(dispatch.groups, &buffers, &dispatch.arguments, tag)
    }

    pub(super) fn run_dispatches(&mut self, segment: usize, stage: usize, dispatches: Range<usize>) -> Result<()> {
        if dispatches.is_empty() {
            return Ok(());
        }
        let (driver, wiring) = (self.loaded.gpu.driver(), &mut self.wirings[segment][0]);
        if wiring.is_worth_recording() && wiring.recordings[stage].is_none() {
            wiring.recordings[stage] = Some(driver.record(&wiring.commands[dispatches.clone()])?);
            tracing::debug!("recorded {} launches", dispatches.len());
        }
        let (commands, dispatches) =
            (&wiring.commands[dispatches.clone()], &self.bindings[segment][0].dispatches[dispatches]);
        // SAFETY: each kernel stays inside the views of its step, and checks the indices that come from data. The binding
        // proved that the views lie inside their buffers, and the wiring keeps those alive.
        unsafe {
            match (&mut self.times, &wiring.recordings[stage]) {
                (Some(times), _) => inspect::time(&self.loaded, dispatches, commands, times),
                (None, Some(recording)) => driver.replay(recording),
                (None, None) => driver.launch(commands),
            }
        }
    }

    /// Runs the fastest of a step's candidates, and first times them unless that is known by now.
    pub(super) fn run_trial(&self, segment: usize, candidates: &[Range<usize>], key: Signature) -> Result<()> {
        let (gpu, dispatches) = (&self.loaded.gpu, &self.bindings[segment][0].dispatches);
        let commands = |candidate: usize, weights_of: usize| -> Result<Vec<_>> {
            dispatches[candidates[candidate].clone()]
                .iter()
                .map(|dispatch| self.command(dispatch, weights_of))
                .collect()
        };
        let Some(&Dispatch { step, family, .. }) = dispatches.get(candidates[0].start) else { return Ok(()) };
        let fastest = match gpu.cache().choice(key).filter(|&known| known < candidates.len()) {
            Some(known) => known,
            None => {
                // In a run, each step of the family reads other weights, which the GPU's cache may have lost.
                let steps = &self.loaded.families[family].steps;
                let repeat = |candidate, repeat: usize| commands(candidate, steps[repeat % steps.len()]);
                // SAFETY: as in `run_dispatches`. The weights of one family have the same sizes.
                let fastest = unsafe { choice::fastest(gpu.driver(), candidates.len(), repeat) };
                let launches = &self.loaded.families[family].kernels.launches;
                let name =
                    |own: &Range<usize>| dispatches[own.clone()].iter().map(|one| &launches[one.launch].description);
                let names = || candidates.iter().map(|own| name(own).collect()).collect::<Vec<Vec<_>>>();
                tracing::debug!("those of {} are {:?}", self.loaded.program.steps[step].label(), names());
                let fastest = fastest.context(|| self.loaded.program.steps[step].label())?;
                gpu.cache().keep_choice(key, fastest).min(candidates.len() - 1)
            }
        };
        // SAFETY: as in `run_dispatches`.
        unsafe { gpu.driver().launch(&commands(fastest, step)?) }
    }
}
