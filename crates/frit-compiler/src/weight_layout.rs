//! The weight layout pass: stores weights with another axis contiguous, for a target that loads those fastest. That is K
//! for a matmul, and the outputs for a convolution of narrow groups.

use frit_ir::{DType, Op, Result};
use rustc_hash::FxHashMap;

use crate::regroup::inverse;
use crate::{Buffer, BufferId, Compilation, Home, Program, Step, Target, View};

/// The most inputs of a convolution's group that is too narrow to be a matmul.
pub const NARROW_GROUP: usize = 8;

/// The order that a step wants the axes of its weights in, unless they have it.
fn wanted_order(program: &Program, step: &Step, target: &dyn Target) -> Option<Vec<usize>> {
    let weights = step.inputs.get(1).filter(|view| view.rank() > 1)?;
    let (mut order, last) = (Vec::from_iter(0..weights.rank()), weights.rank() - 1);
    match step.op {
        Op::Int8MatMul | Op::Fp8MatMul if !target.applies_zero_points() => order.swap(last - 1, last),
        _ if weights.dtype != DType::F32 => return None,
        Op::MatMul if target.wants_contiguous_k(program.precision) => order.swap(last - 1, last),
        Op::Conv { groups: 2.., .. }
            if target.favors_channels_last() && weights.shape[last].is_at_most(&NARROW_GROUP.into()) =>
        {
            order.rotate_left(1)
        }
        _ => return None,
    }
    (!weights.is_dense_along(order[last])).then_some(order)
}

/// What cuts `view` out of its buffer, if it is all of that, or some of its columns.
fn cutting(view: &View, buffer: &Buffer) -> Option<Vec<Op>> {
    // A weight is computed when the model is loaded, before any size is known.
    view.shape.iter().chain([&view.offset]).all(|dim| dim.as_const().is_some()).then_some(())?;
    if view.is_dense() && view.ty().count() == buffer.count {
        return Some(vec![Op::Reshape(view.shape.clone())]);
    }
    let ([rows, columns], [pitch, _]) = (&view.shape[..], &view.strides[..]) else { return None };
    let fits = view.has_dense_rows() && rows * pitch == buffer.count && (&view.offset + columns).is_at_most(pitch);
    let slice = Op::Slice { axis: 1, start: view.offset.clone(), len: columns.clone(), step: 1 };
    fits.then(|| vec![Op::Reshape(vec![rows.clone(), pitch.clone()]), slice])
}

pub fn transpose_weights(program: &mut Program, c: &Compilation<'_>) -> Result<()> {
    let mut readers = vec![0; program.buffers.len()];
    program.steps.iter().flat_map(|step| step.reads()).for_each(|view| readers[view.buffer.0] += 1);
    let mut users = FxHashMap::<(View, Vec<usize>), Vec<usize>>::default();
    for (position, step) in program.steps.iter().enumerate() {
        if let Some(order) = wanted_order(program, step, c.target) {
            users.entry((step.inputs[1].clone(), order)).or_default().push(position);
        }
    }
    let mut users: Vec<_> = users.into_iter().collect();
    users.sort_unstable_by_key(|(_, steps)| steps[0]);
    for ((view, axes), steps) in users {
        let Some((weight, cut)) = program.weight(&view).zip(cutting(&view, program.buffer(&view))) else { continue };
        let (home, count) =
            (Home::Weight(weight.then(cut.into_iter().chain([Op::Transpose(axes.clone())]))?), view.ty().count());
        let (transposed, mut buffer) = (Buffer { home, count, ..program.buffer(&view).clone() }, view.buffer);
        readers[buffer.0] -= steps.len();
        if readers[buffer.0] == 0 {
            program.buffers[buffer.0] = transposed;
        } else {
            // The steps that read the weight in another way keep the old one.
            buffer = BufferId(program.buffers.len());
            program.buffers.push(transposed);
        }
        let view = View::dense(buffer, &view.transpose(&axes).ty()).transpose(&inverse(&axes));
        steps.into_iter().for_each(|step| program.steps[step].inputs[1] = view.clone());
    }
    Ok(())
}
