//! Proves that a plan never lets two live buffers overlap. It shares no reasoning with the planner.

use std::collections::BTreeMap;

use frit_ir::{Result, Sizes, ensure};

use super::{ALIGNMENT, Plan};
use crate::{Home, Program, Step, View};

/// Replays the program against the plan of `segment`'s chunk, and fails at the first overlap.
pub fn check(program: &Program, segment: usize, plan: &Plan, sizes: &Sizes) -> Result<()> {
    let mut offsets = vec![None; program.buffers.len()];
    plan.offsets.iter().for_each(|&(buffer, offset)| offsets[buffer.0] = Some(offset));
    let mut remaining = vec![0usize; program.buffers.len()];
    program.steps.iter().flat_map(Step::views).for_each(|view| remaining[view.buffer.0] += 1);
    let in_chunk =
        |view: &&View| matches!(program.buffer(view).home, Home::Arena) && program.buffer(view).segment == segment;

    // Live buffers by their starts, each with its end. Empty ones take no room.
    let mut live = BTreeMap::new();
    let mut born = vec![false; program.buffers.len()];
    for step in &program.steps {
        for view in step.reads().filter(in_chunk) {
            ensure!(born[view.buffer.0], Internal, "{} reads {} before it is written", step.label(), view.buffer);
        }
        for view in step.outputs.iter().filter(in_chunk) {
            let (id, bytes) = (view.buffer, program.buffer(view).padded_bytes(sizes)?);
            if std::mem::replace(&mut born[id.0], true) || bytes == 0 {
                continue;
            }
            let start =
                offsets[id.0].filter(|&start| start % ALIGNMENT == 0 && bytes <= plan.bytes.saturating_sub(start));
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
            let start = offsets[view.buffer.0].unwrap_or(0);
            if remaining[view.buffer.0] == 0 && live.get(&start).is_some_and(|&(_, id)| id == view.buffer) {
                live.remove(&start);
            }
        }
    }
    Ok(())
}
