//! Gets the results of steps out of any back end, by copying them to outputs of their own.
//!
//! The steps themselves stay as they were compiled, with their epilogues, layouts and precision.

use std::ops::Range;

use frit_compiler::{Buffer, BufferId, Home, Program, Step, Terminal, View};
use frit_ir::{Expr, Op, Result, Sizes, Tensor};

/// What a run gave.
pub struct Tapped {
    /// The program's own outputs.
    pub outputs: Vec<Tensor>,
    /// The results of each tapped step.
    pub results: Vec<Vec<Tensor>>,
}

/// The steps from `start` on whose results fit in `budget` bytes, and at least one. A size still unknown counts as 0.
pub fn window(program: &Program, start: usize, sizes: &Sizes, budget: usize) -> Range<usize> {
    let bytes = |view: &View| sizes.length(&view.ty().count()).unwrap_or(0).saturating_mul(view.dtype.size());
    let totals = program.steps[start..].iter().scan(0usize, |total, step| {
        *total = step.outputs.iter().map(bytes).fold(*total, usize::saturating_add);
        Some(*total)
    });
    start..start + totals.take_while(|&total| total <= budget).count().max(1)
}

/// Runs all of `program`, and keeps the results of `steps`.
pub fn run(device: &dyn Fn(Program) -> Result<Vec<Tensor>>, program: &Program, steps: Range<usize>) -> Result<Tapped> {
    let mut outputs = device(with_taps(program, steps.clone()))?;
    let mut taps = outputs.split_off(program.outputs.len()).into_iter();
    let results = program.steps[steps].iter().map(|step| taps.by_ref().take(step.outputs.len()).collect()).collect();
    Ok(Tapped { outputs, results })
}

fn with_taps(program: &Program, steps: Range<usize>) -> Program {
    let mut tapped = Program { steps: Vec::new(), segments: Vec::new(), ..program.clone() };
    // The results of a step that ends a segment have no place until the next one starts.
    let mut waiting: &[View] = &[];
    for (segment, positions) in program.segments.iter().enumerate() {
        let start = tapped.steps.len();
        std::mem::take(&mut waiting).iter().for_each(|view| add_tap(&mut tapped, view, segment));
        for (position, step) in positions.clone().zip(&program.steps[positions.clone()]) {
            tapped.steps.push(step.clone());
            match step.op.defines() {
                _ if !steps.contains(&position) => {}
                [] => step.outputs.iter().for_each(|view| add_tap(&mut tapped, view, segment)),
                _ => waiting = &step.outputs,
            }
        }
        tapped.segments.push(start..tapped.steps.len());
    }
    tapped
}

fn add_tap(program: &mut Program, view: &View, segment: usize) {
    let (ty, buffer) = (view.ty(), BufferId(program.buffers.len()));
    let home = Home::Output(program.outputs.len());
    program.buffers.push(Buffer { dtype: ty.dtype, count: ty.count(), home, segment });
    let copy = Op::Map(Expr::identity(ty.dtype));
    program.steps.push(Step::new(copy, vec![view.clone()], vec![View::dense(buffer, &ty)]));
    program.outputs.push(Terminal { name: "a step's result".into(), ty, buffer });
}
