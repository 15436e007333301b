//! Activations in `bf16`, on machines that multiply such numbers.
//!
//! The compiler narrows a buffer if every step that touches it converts. Here those are the steps that multiply it, the
//! epilogues that add it, and the steps that can write it. What a normalization, a softmax or a reduction reads stays in
//! `f32`. So does a transformer's residual stream, whose roundings would add up from layer to layer.

#[cfg(test)]
mod tests;

use frit_compiler::{Epilogue, Home, Program, Step, View};
use frit_ir::{DType, Dim, Expr, Op, Result, Window};
use frit_simd::Isa;
use frit_simd::conv::{Convolution, Slide, THIN};
use frit_simd::microkernel::{MicroKernel, Operands};
use frit_simd::prepack::PackedMatrix;

use crate::ops::conv::MAX_AXES;

/// For each buffer, whether it may be stored as `bf16`.
pub fn narrowable(isa: Isa, program: &Program) -> Vec<bool> {
    let has_pairs = MicroKernel::find(isa, Operands::Bf16).is_some();
    // Weights are rounded as they are packed.
    let mut narrowable =
        Vec::from_iter(program.buffers.iter().map(|buffer| has_pairs && matches!(buffer.home, Home::Arena)));
    let mut is_normalized = vec![false; narrowable.len()];
    for step in program.steps.iter().filter(|_| has_pairs) {
        let (operands, fits) = (step.inputs.len()..step.reads().count(), casts_fit(step));
        for (position, View { buffer, .. }) in step.views().enumerate() {
            let is_residual_stream = operands.contains(&position) && is_normalized[buffer.0];
            narrowable[buffer.0] &= fits && !is_residual_stream && converts(isa, program, step, position);
            is_normalized[buffer.0] |= position >= operands.end && matches!(step.op, Op::Normalize { .. });
        }
    }
    narrowable
}

/// Whether the step's kernel takes its [view](Step::views) at `position` as `bf16`, and gives up no faster method for that.
fn converts(isa: Isa, program: &Program, step: &Step, position: usize) -> bool {
    let (is_input, is_output) = (position < step.inputs.len(), position >= step.reads().count());
    let x = match (&step.op, step.inputs.first()) {
        // A copy to an output is how a step's result is looked at.
        (Op::Map(expr), _) => {
            let is_shown = matches!(program.buffer(&step.outputs[0]).home, Home::Output(_));
            return is_output || is_shown && *expr == Expr::identity(DType::F32);
        }
        (_, Some(x)) if x.dtype == DType::F32 => x,
        _ => return false,
    };
    let weights = step.inputs.get(1).and_then(|view| constant_shape(program, view));
    match &step.op {
        Op::MatMul if is_input => {
            let is_paired = matches!(weights.as_deref(), Some(&[.., k, n]) if PackedMatrix::rounds_to_pairs(isa, k, n));
            position == 0 && is_paired && x.has_dense_rows()
        }
        Op::MatMul => true,
        Op::Conv { window, groups } if x.rank() <= MAX_AXES + 2 => weights.is_some_and(|shape| {
            let [reads, writes] =
                Convolution::takes_bf16(isa, &shape, *groups, &slides(window, &shape[1..shape.len() - 1]));
            if is_input { position == 0 && reads && x.is_dense() } else { writes }
        }),
        Op::Pool { .. } => is_output && x.rank() <= MAX_AXES + 2 && Dim::from(THIN).is_at_most(&x.shape[x.rank() - 1]),
        Op::Normalize { .. } => is_output,
        Op::Attention(_) => position < 3 || is_output,
        _ => false,
    }
}

/// The shape of a view that is packed at load.
fn constant_shape(program: &Program, view: &View) -> Option<Vec<usize>> {
    let mut is_constant = program.weight(view).is_some();
    view.for_each_symbol(&mut |_| is_constant = false);
    view.shape.iter().map(|dim| dim.as_usize().filter(|_| is_constant)).collect()
}

/// A window, but for its padding.
fn slides(window: &Window, taps: &[usize]) -> Vec<Slide> {
    let slide = |(axis, &taps): (usize, &usize)| Slide {
        taps,
        stride: window.strides[axis],
        dilation: window.dilations[axis],
        before: 0,
    };
    taps.iter().enumerate().map(slide).collect()
}

/// The elementwise part of a step, and the position among the step's views of its argument zero. An epilogue has no view for that.
fn elementwise(step: &Step) -> Option<(&Expr, usize)> {
    match (&step.op, &step.epilogue) {
        (Op::Map(expr), _) => Some((expr, 0)),
        (_, epilogue) => epilogue.as_ref().map(|epilogue| (&epilogue.expr, step.inputs.len() - 1)),
    }
}

/// Whether the interpreter still takes the step's expression with a cast at each end that can have one.
fn casts_fit(step: &Step) -> bool {
    let widens = |argument: usize| argument > 0 && !matches!(step.op, Op::Map(_));
    elementwise(step)
        .is_none_or(|(expr, _)| with_casts(expr, widens, true).is_ok_and(|expr| frit_simd::Epilogue::accepts(&expr)))
}

/// `expr` with `bf16` in place of `f32`, for the arguments that it `widens` and for its result if it `narrows`.
fn with_casts(expr: &Expr, widens: impl Fn(usize) -> bool, narrows: bool) -> Result<Expr> {
    let mut types = vec![DType::F32; expr.args().map(|(argument, _)| argument + 1).max().unwrap_or(0)];
    expr.args().for_each(|(argument, dtype)| types[argument] = dtype);
    let stored = |is_narrow: bool, dtype| if is_narrow && dtype == DType::F32 { DType::BF16 } else { dtype };
    let given = Vec::from_iter(types.iter().enumerate().map(|(argument, &dtype)| stored(widens(argument), dtype)));
    Expr::build(&given, |builder, arguments| {
        let wide =
            Vec::from_iter(arguments.iter().zip(&types).map(|(&argument, &dtype)| builder.cast(argument, dtype)));
        let result = builder.inline(expr, &wide)?;
        Ok(builder.cast(result, stored(narrows, expr.dtype())))
    })
}

/// Gives every view the type of its buffer, which is all that kernels know. Maps and epilogues get the casts that this takes.
pub fn spell_casts(Program { steps, buffers, .. }: &mut Program) -> Result<()> {
    for step in steps {
        let is_narrow = Vec::from_iter(step.views().map(|view| view.dtype != buffers[view.buffer.0].dtype));
        if !is_narrow.contains(&true) {
            continue;
        }
        step.views_mut().for_each(|view| view.dtype = buffers[view.buffer.0].dtype);
        // Attention has no epilogue, and rounds its own results.
        let narrows = is_narrow.last() == Some(&true) && !matches!(step.op, Op::Attention(_));
        if narrows && elementwise(step).is_none() {
            step.epilogue = Some(Epilogue { expr: Expr::identity(DType::F32), operands: Vec::new() });
        }
        let Some((expr, first)) = elementwise(step) else { continue };
        let has_view = |argument: usize| argument > 0 || step.epilogue.is_none();
        let expr = with_casts(expr, |argument| has_view(argument) && is_narrow[first + argument], narrows)?;
        match &mut step.epilogue {
            Some(epilogue) => epilogue.expr = expr,
            None => step.op = Op::Map(expr),
        }
    }
    Ok(())
}
