//! The memory plan: where in the arena each buffer lies.
//!
//! Which buffers are alive together is worked out once. Their offsets depend on the sizes, and are chosen at each
//! binding: the largest buffer first, each in the lowest gap that the buffers alive beside it leave.
//!
//! The arena has one chunk for each segment, holding the buffers whose sizes become known there, so a size that depends
//! on data never moves what is alive.

mod aliasing;
mod check;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use frit_ir::{Result, Sizes, error};

use crate::{Buffer, BufferId, Home, Program, Step};

/// Every buffer starts at a multiple of this many bytes.
pub const ALIGNMENT: usize = 64;

/// With more buffers than this alive at once, the oldest stop sharing memory. That keeps planning linear.
const MAX_NEIGHBORS: usize = 256;

/// For each buffer, the steps from the first that touches it to the last.
pub fn lifetimes(program: &Program) -> Vec<Range<usize>> {
    let mut lifetimes = vec![0..0; program.buffers.len()];
    for (position, step) in program.steps.iter().enumerate() {
        for view in step.views() {
            let lifetime = &mut lifetimes[view.buffer.0];
            *lifetime = if lifetime.end == 0 { position } else { lifetime.start }..position + 1;
        }
    }
    lifetimes
}

impl Buffer {
    /// Its size, rounded up to [`ALIGNMENT`].
    pub fn padded_bytes(&self, sizes: &Sizes) -> Result<usize> {
        let count = sizes.length(&self.count)?;
        let bytes = count.checked_mul(self.dtype.size()).and_then(|bytes| bytes.checked_next_multiple_of(ALIGNMENT));
        bytes.ok_or_else(|| error!(Memory, "a tensor of {count} elements is too large for any memory limit"))
    }
}

/// A buffer, and those that take its memory over in place.
#[derive(Debug)]
struct Slot {
    buffers: Vec<BufferId>,
    lifetime: Range<usize>,
    /// The slots that are alive at some time when this one is.
    neighbors: Vec<u32>,
    /// Whether it has memory to itself, in place of a full list of neighbors.
    exclusive: bool,
}

/// The part of planning that does not depend on sizes.
#[derive(Debug)]
pub struct MemoryPlanner {
    /// For each segment, its slots in the order of their births.
    chunks: Vec<Vec<Slot>>,
    lifetimes: Vec<Range<usize>>,
    /// For each segment, the steps that its checker replays.
    replayed: Vec<Vec<usize>>,
    /// For each segment, the writes that its checker must clear.
    hazards: Vec<Vec<aliasing::Hazard>>,
}

/// One chunk of the arena, at given sizes.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Each of its buffers, with its offset in bytes.
    pub offsets: Vec<(BufferId, usize)>,
    /// The size of the chunk.
    pub bytes: usize,
}

impl MemoryPlanner {
    /// Finds which of `program`'s buffers must be kept apart.
    pub fn new(program: &Program) -> Self {
        Self::with_runs(program, &[])
    }

    /// The same, where the steps of each of `runs` may go on at the same time. What they read from before lives to the last.
    pub fn with_runs(program: &Program, runs: &[Range<usize>]) -> Self {
        let mut lifetimes = lifetimes(program);
        for run in runs {
            for view in program.steps[run.clone()].iter().flat_map(Step::reads) {
                let lifetime = &mut lifetimes[view.buffer.0];
                lifetime.end = lifetime.end.max(if lifetime.start < run.start { run.end } else { 0 });
            }
        }
        let mut chunks: Vec<Vec<Slot>> = program.segments.iter().map(|_| Vec::new()).collect();
        let mut slot_of = vec![None; program.buffers.len()];
        for step in &program.steps {
            for output in step.outputs.iter().filter(|view| matches!(program.buffer(view).home, Home::Arena)) {
                let (id, slots) = (output.buffer, &mut chunks[program.buffer(output).segment]);
                if slot_of[id.0].is_some() {
                    continue;
                }
                let lifetime = lifetimes[id.0].clone();
                let index =
                    step.overwrites.and_then(|input| slot_of[step.inputs[input].buffer.0]).unwrap_or(slots.len());
                if index == slots.len() {
                    slots.push(Slot {
                        buffers: Vec::new(),
                        lifetime: lifetime.clone(),
                        neighbors: Vec::new(),
                        exclusive: false,
                    });
                }
                slots[index].buffers.push(id);
                slots[index].lifetime.end = lifetime.end;
                slot_of[id.0] = Some(index);
            }
        }
        chunks.iter_mut().for_each(|slots| find_neighbors(slots));
        Self { chunks, lifetimes, replayed: check::steps_by_chunk(program), hazards: aliasing::hazards(program) }
    }

    /// The program's [`lifetimes`].
    pub fn lifetimes(&self) -> &[Range<usize>] {
        &self.lifetimes
    }

    /// Proves that the `plan` of `segment`'s chunk lets no two live buffers overlap, and that none of its steps
    /// writes over its own operands.
    pub fn check(&self, program: &Program, segment: usize, plan: &Plan, sizes: &Sizes) -> Result<()> {
        check::check(program, &self.replayed[segment], segment, plan, sizes)?;
        self.hazards[segment].iter().try_for_each(|hazard| hazard.check(program, sizes))
    }

    /// Lays out the chunk of `segment`.
    pub fn plan(&self, program: &Program, segment: usize, sizes: &Sizes) -> Result<Plan> {
        self.plan_in_pieces(program, segment, sizes, ALIGNMENT, usize::MAX)
    }

    /// [`MemoryPlanner::plan`] for a device that needs a multiple of [`ALIGNMENT`], and allocates at most `piece` bytes at once.
    /// No buffer crosses a multiple of `piece`, unless it is larger. That size is a multiple of `alignment`.
    pub fn plan_in_pieces(
        &self,
        program: &Program,
        segment: usize,
        sizes: &Sizes,
        alignment: usize,
        piece: usize,
    ) -> Result<Plan> {
        let slots = &self.chunks[segment];
        let mut bytes = slot_bytes(slots, program, sizes)?;
        bytes.iter_mut().for_each(|bytes| *bytes = bytes.checked_next_multiple_of(alignment).unwrap_or(usize::MAX));
        let mut order: Vec<usize> = (0..slots.len()).collect();
        order.sort_by_key(|&slot| (slots[slot].exclusive, Reverse(bytes[slot])));

        let mut placed: Vec<Option<Range<usize>>> = vec![None; slots.len()];
        let (mut plan, mut taken) = (Plan::default(), Vec::new());
        for index in order {
            let slot = &slots[index];
            taken.clear();
            taken.extend(slot.neighbors.iter().filter_map(|&other| placed[other as usize].clone()));
            taken.sort_unstable_by_key(|range| range.start);
            let within_a_piece = |offset: usize| match bytes[index] > piece - offset % piece {
                true => offset.checked_next_multiple_of(piece).unwrap_or(usize::MAX),
                false => offset,
            };
            let mut offset = within_a_piece(if slot.exclusive { plan.bytes } else { 0 });
            for range in &taken {
                if range.start.saturating_sub(offset) >= bytes[index] {
                    break;
                }
                offset = within_a_piece(offset.max(range.end));
            }
            let end = offset
                .checked_add(bytes[index])
                .ok_or_else(|| error!(Memory, "the arena is too large for any memory limit"))?;
            placed[index] = Some(offset..end);
            plan.bytes = plan.bytes.max(end);
            plan.offsets.extend(slot.buffers.iter().map(|&buffer| (buffer, offset)));
        }
        Ok(plan)
    }

    /// The largest sum of buffers that are alive at once, which no plan can beat.
    pub fn live_bytes(&self, program: &Program, sizes: &Sizes) -> Result<usize> {
        let mut changes = vec![0i128; program.steps.len() + 1];
        for slots in &self.chunks {
            for (slot, bytes) in slots.iter().zip(slot_bytes(slots, program, sizes)?) {
                changes[slot.lifetime.start] += bytes as i128;
                changes[slot.lifetime.end] -= bytes as i128;
            }
        }
        let (_, peak) = changes.iter().fold((0, 0), |(live, peak), change| (live + change, peak.max(live + change)));
        Ok(usize::try_from(peak).unwrap_or(usize::MAX))
    }
}

fn slot_bytes(slots: &[Slot], program: &Program, sizes: &Sizes) -> Result<Vec<usize>> {
    slots.iter().map(|slot| program.buffers[slot.buffers[0].0].padded_bytes(sizes)).collect()
}

fn find_neighbors(slots: &mut [Slot]) {
    let mut alive = VecDeque::<u32>::new();
    for index in 0..slots.len() {
        alive.retain(|&other| slots[other as usize].lifetime.end > slots[index].lifetime.start);
        if let Some(oldest) = (alive.len() == MAX_NEIGHBORS).then(|| alive.pop_front()).flatten() {
            slots[oldest as usize].exclusive = true;
        }
        alive.iter().for_each(|&other| slots[other as usize].neighbors.push(index as u32));
        slots[index].neighbors.extend(&alive);
        alive.push_back(index as u32);
    }
}
