//! What is left of a loop's body once the steps that only move bytes have become pointers.
//!
//! Half of the steps of a recurrent layer are such: it reads its row of the inputs, and copies out its condition and its state.

#[cfg(test)]
mod tests;

use std::ops::Range;

use frit_compiler::{BufferId, Home, Program, View};
use frit_ir::{Dim, Expr, Op, Result};

use crate::binding::{Binding, Body, ParallelFor, resolve};

/// One iteration of a body that has only kernels.
pub struct Iteration {
    /// The rounds that must run.
    pub rounds: Vec<ParallelFor>,
    /// The gathers that are left out.
    pub rows: Vec<Row>,
    /// For each output, the buffer that has it afterwards, and its offset there in bytes.
    pub outputs: Vec<(BufferId, usize)>,
}

/// A buffer that is the iteration's row of an input, and so can be read there.
pub struct Row {
    pub buffer: BufferId,
    pub table: BufferId,
    /// Where the table starts in its buffer, and the distance between its rows, in bytes.
    pub offset: usize,
    pub stride: isize,
    /// The number of rows.
    pub count: usize,
}

impl Iteration {
    /// For these `rounds` of a body with so many `carried` values.
    pub fn new(program: &Program, binding: &Binding, rounds: Range<usize>, carried: usize) -> Result<Self> {
        let outputs = program.outputs.iter().map(|output| (output.buffer, 0)).collect();
        let mut iteration = Self { rounds: Vec::new(), rows: Vec::new(), outputs };
        for &round in &binding.rounds[rounds] {
            let thunk = &binding.thunks[round.thunk];
            if matches!(thunk.body, Body::Tiling(_)) {
                iteration.rounds.push(round);
            } else if let Some((axis, table, buffer)) = picked_row(program, thunk.step) {
                let ((offset, layout), size) = (resolve(program, table, &binding.sizes)?, table.dtype.size());
                let (stride, count) = (layout.strides[axis] * size as isize, layout.shape[axis]);
                iteration.rows.push(Row { buffer, table: table.buffer, offset: offset * size, stride, count });
            } else if let Some((position, source)) = copied_output(program, thunk.step, carried) {
                let (offset, _) = resolve(program, source, &binding.sizes)?;
                iteration.outputs[position] = (source.buffer, offset * source.dtype.size());
            } else {
                iteration.rounds.push(round);
            }
        }
        Ok(iteration)
    }
}

/// The axis, the table and the result, if this step gathers the iteration's dense row of an input, and the others only read that.
fn picked_row(program: &Program, position: usize) -> Option<(usize, &View, BufferId)> {
    let step = &program.steps[position];
    let (&Op::Gather(axis), [table, index], [row]) = (&step.op, &step.inputs[..], &step.outputs[..]) else {
        return None;
    };
    let picks_row = matches!(program.buffer(index).home, Home::Input(0))
        && index.shape.iter().all(|length| *length == 1)
        && matches!(program.buffer(table).home, Home::Input(_))
        && table.slice(axis, &Dim::ZERO, &Dim::ONE, 1).is_dense();
    // A map computes all of its output. Other steps expect to find there the input that they overwrite.
    let is_only_read = program.steps.iter().enumerate().all(|(at, other)| {
        let overwritten = other.overwrites.filter(|_| !matches!(other.op, Op::Map(_)));
        let mut written = other.outputs.iter().chain(overwritten.and_then(|input| other.reads().nth(input)));
        at == position || written.all(|view| view.buffer != row.buffer)
    });
    let is_own = matches!(program.buffer(row).home, Home::Arena) && is_whole(program, row);
    (picks_row && is_own && is_only_read).then_some((axis, table, row.buffer))
}

/// The output's position and the source, if this step copies the condition or a row to be stacked from where it stays.
fn copied_output(program: &Program, position: usize, carried: usize) -> Option<(usize, &View)> {
    let step = &program.steps[position];
    let (Op::Map(expr), [source], [copy]) = (&step.op, &step.inputs[..], &step.outputs[..]) else { return None };
    let Home::Output(output) = program.buffer(copy).home else { return None };
    let is_copy = *expr == Expr::identity(copy.dtype) && source.is_dense() && is_whole(program, copy);
    let stays = !matches!(program.buffer(source).home, Home::Arena)
        && program.steps[position + 1..].iter().all(|later| {
            later.views().all(|view| view.buffer != copy.buffer)
                && later.outputs.iter().all(|view| view.buffer != source.buffer)
        });
    (is_copy && stays && !(1..=carried).contains(&output)).then_some((output, source))
}

/// Whether `view` is all of its buffer, in order.
fn is_whole(program: &Program, view: &View) -> bool {
    view.is_dense() && view.offset == 0 && Dim::product(&view.shape) == program.buffer(view).count
}
