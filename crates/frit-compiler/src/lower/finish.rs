//! Turns the steps into a program: drops unused buffers, cuts segments, and finds the steps that can run in place.

use frit_ir::{Dim, Port, Symbol};
use rustc_hash::FxHashMap;

use super::{Lowering, Source};
use crate::{Buffer, BufferId, Home, Program, Target, Terminal, View, Weight};

impl Lowering<'_> {
    pub(super) fn finish(mut self, inputs: &[Port]) -> Program {
        let mut program = Program::default();
        let mut defined_for = FxHashMap::default();
        let mut start = 0;
        for (position, step) in self.steps.iter().enumerate().filter(|(_, step)| !step.op.defines().is_empty()) {
            program.segments.push(start..position + 1);
            defined_for.extend(step.op.defines().iter().map(|symbol| (symbol.clone(), program.segments.len())));
            start = position + 1;
        }
        program.segments.push(start..self.steps.len());
        let segment_of = |dims: &[Dim]| {
            let mut segment = 0;
            let mut visit = |symbol: &Symbol| segment = segment.max(defined_for.get(symbol).copied().unwrap_or(0));
            dims.iter().for_each(|dim| dim.for_each_symbol(&mut visit));
            segment
        };

        program.checks = vec![Vec::new(); program.segments.len()];
        for check in self.graph.checks() {
            program.checks[segment_of(&[check.left.clone(), check.right.clone()])].push(check.clone());
        }

        // The inputs and the outputs were drafted first, so they keep their numbers.
        let terminals = inputs.len() + self.graph.outputs().len();
        let mut kept: Vec<usize> = (0..terminals).collect();
        let mut numbers: FxHashMap<usize, usize> = kept.iter().map(|&draft| (draft, draft)).collect();
        for view in self.steps.iter_mut().flat_map(|step| step.views_mut()) {
            view.buffer.0 = *numbers.entry(view.buffer.0).or_insert_with(|| {
                kept.push(view.buffer.0);
                kept.len() - 1
            });
        }
        for draft in kept.into_iter().map(|draft| &self.drafts[draft]) {
            let home = match draft.source {
                Source::Input(position) => Home::Input(position),
                Source::Output(position) => Home::Output(position),
                Source::Constant(value) => Home::Weight(Weight::of(self.graph, value)),
                Source::Arena => Home::Arena,
            };
            let segment = segment_of(&draft.ty.shape);
            program.buffers.push(Buffer { dtype: draft.ty.dtype, count: draft.ty.count(), home, segment });
        }
        let terminal = |(port, buffer): (&Port, usize)| Terminal {
            name: port.name.clone(),
            ty: self.drafts[buffer].ty.clone(),
            buffer: BufferId(buffer),
        };
        program.inputs = inputs.iter().zip(0..).map(terminal).collect();
        program.outputs = self.graph.outputs().iter().zip(program.inputs.len()..).map(terminal).collect();
        program.steps = self.steps;
        mark_in_place(&mut program, self.target);
        program
    }
}

fn mark_in_place(program: &mut Program, target: &dyn Target) {
    let lifetimes = crate::plan::lifetimes(program);
    for position in 0..program.steps.len() {
        let step = &program.steps[position];
        let [output] = &step.outputs[..] else { continue };
        if lifetimes[output.buffer.0].start != position {
            continue;
        }
        let reusable = |&(index, input): &(usize, &View)| {
            lifetimes[input.buffer.0].end == position + 1 && program.can_run_in_place(step, index, target)
        };
        program.steps[position].overwrites = step.inputs.iter().enumerate().find(reusable).map(|(index, _)| index);
    }
}
