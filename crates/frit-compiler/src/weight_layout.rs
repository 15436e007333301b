//! The weight layout pass: stores a matmul's weights with K contiguous, for a target that loads those fastest.

use frit_ir::{DType, Op, Result};
use rustc_hash::FxHashMap;

use crate::{Buffer, BufferId, Compilation, Home, Program, View};

pub fn transpose_weights(program: &mut Program, c: &Compilation<'_>) -> Result<()> {
    if !c.target.wants_contiguous_k(program.precision) {
        return Ok(());
    }
    let mut readers = vec![0; program.buffers.len()];
    program.steps.iter().flat_map(|step| step.reads()).for_each(|view| readers[view.buffer.0] += 1);
    let mut users = FxHashMap::<View, Vec<usize>>::default();
    for (position, step) in program.steps.iter().enumerate() {
        if let (Op::MatMul, [_, right]) = (&step.op, &step.inputs[..])
            && right.dtype == DType::F32
            && right.is_dense()
            && !right.is_dense_along(right.rank() - 2)
            && right.ty().count() == program.buffer(right).count
        {
            users.entry(right.clone()).or_default().push(position);
        }
    }
    let mut users: Vec<_> = users.into_iter().collect();
    users.sort_unstable_by_key(|(_, steps)| steps[0]);
    for (view, steps) in users {
        let Some(weight) = program.weight(&view) else { continue };
        let mut axes: Vec<_> = (0..view.rank()).collect();
        axes.swap(view.rank() - 2, view.rank() - 1);
        let home = Home::Weight(weight.then([Op::Reshape(view.shape.clone()), Op::Transpose(axes.clone())])?);
        let (transposed, mut buffer) = (Buffer { home, ..program.buffer(&view).clone() }, view.buffer);
        readers[buffer.0] -= steps.len();
        if readers[buffer.0] == 0 {
            program.buffers[buffer.0] = transposed;
        } else {
            // The steps that read the weight in another way keep the old one.
            buffer = BufferId(program.buffers.len());
            program.buffers.push(transposed);
        }
        let view = View::dense(buffer, &view.transpose(&axes).ty()).transpose(&axes);
        steps.into_iter().for_each(|step| program.steps[step].inputs[1] = view.clone());
    }
    Ok(())
}
