//! Proves that a plan never lets two live buffers overlap. It shares no reasoning with the planner.

use std::collections::BTreeMap;

use frit_ir::{Result, Sizes, ensure};
use rustc_hash::FxHashMap;

use super::{ALIGNMENT, Plan};
use crate::{Home, Program, Step, View};

/// For each segment, the positions of the steps that touch its chunk. Replaying only those keeps many segments cheap.
pub(super) fn steps_by_chunk(program: &Program) -> Vec<Vec<usize>> {
    let mut chunks = vec![Vec::new(); program.segments.len()];
    for (position, step) in program.steps.iter().enumerate() {
        let buffers = step.views().map(|view| program.buffer(view));
        buffers
            .filter(|buffer| matches!(buffer.home, Home::Arena))
            .for_each(|buffer| chunks[buffer.segment].push(position));
    }
    chunks.iter_mut().for_each(Vec::dedup);
    chunks
}

/// Replays `steps` against the plan of `segment`'s chunk, and fails at the first overlap.
pub(super) fn check(program: &Program, steps: &[usize], segment: usize, plan: &Plan, sizes: &Sizes) -> Result<()> {
    let steps = || steps.iter().map(|&position| &program.steps[position]);
    let offsets: FxHashMap<_, _> = plan.offsets.iter().copied().collect();
    let mut remaining = vec![0usize; program.buffers.len()];
    steps().flat_map(Step::views).for_each(|view| remaining[view.buffer.0] += 1);
    let in_chunk =
        |view: &&View| matches!(program.buffer(view).home, Home::Arena) && program.buffer(view).segment == segment;

    // Live buffers by their starts, each with its end. Empty ones take no room.
    let mut live = BTreeMap::new();
    let mut born = vec![false; program.buffers.len()];
    for step in steps() {
        for view in step.reads().filter(in_chunk) {
            ensure!(born[view.buffer.0], Internal, "{} reads {} before it is written", step.label(), view.buffer);
        }
        for view in step.outputs.iter().filter(in_chunk) {
            let (id, bytes) = (view.buffer, program.buffer(view).padded_bytes(sizes)?);
            if std::mem::replace(&mut born[id.0], true) || bytes == 0 {
                continue;
            }
            let start = offsets
                .get(&id)
                .copied()
                .filter(|&start| start % ALIGNMENT == 0 && bytes <= plan.bytes.saturating_sub(start));
            let Some(start) = start else { frit_ir::bail!(Internal, "{id} has no place in the arena") };
            if let Some(input) = step.overwrites.map(|input| &step.inputs[input]) {
                let same_elements = (&input.offset, &input.strides) == (&view.offset, &view.strides);
                if same_elements
                    && remaining[input.buffer.0] == 1
                    && live.get(&start) == Some(&(start + bytes, input.buffer))
                {
                    live.remove(&start);
                }
            }
            if let Some((_, &(end, other))) = live.range(..start + bytes).next_back() {
                ensure!(end <= start, Internal, "{} would write {id} over {other}, which is alive", step.label());
            }
            live.insert(start, (start + bytes, id));
        }
        for view in step.views().filter(in_chunk) {
            remaining[view.buffer.0] -= 1;
            let start = offsets.get(&view.buffer).copied().unwrap_or(0);
            if remaining[view.buffer.0] == 0 && live.get(&start).is_some_and(|&(_, id)| id == view.buffer) {
                live.remove(&start);
            }
        }
    }
    Ok(())
}
