//! Chooses the `f32` buffers that a lower precision stores in 16 bits. Kernels still compute in `f32`.
//!
//! They are the operands and the results of products, and what carries those to the next one. Masks, statistics, biases
//! and arithmetic on sizes keep their range, and inputs and outputs their declared types.

use frit_compiler::{Home, Precision, Program, Step, View};
use frit_ir::{DType, Expr, Instr, Layer, Op};

/// The inputs of a step that are multiplied.
fn factors(step: &Step) -> Vec<&View> {
    match &step.op {
        Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => step.inputs.iter().take(2).collect(),
        Op::QuantizedMatMul(_) => step.inputs.iter().take(1).collect(),
        Op::Attention { .. } => step.inputs.iter().take(3).collect(),
        Op::Layers(layers) => {
            let weights = Layer::with_inputs(layers, &step.inputs[1..]).map(|(_, weights, _)| weights);
            step.inputs.iter().take(1).chain(weights).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether a step's epilogue has a finite constant that is infinite in `dtype`, as a mask's -1e9 is in `f16`.
fn exceeds_range(step: &Step, dtype: DType) -> bool {
    step.epilogue.iter().flat_map(|epilogue| epilogue.expr.instrs()).any(|&(instr, _)| match instr {
        Instr::Const(value) => {
            value.dtype().is_float() && value.to_f64().is_finite() && value.cast(dtype).to_f64().is_infinite()
        }
        _ => false,
    })
}

/// Narrows the program's buffers, and gives the precision that its products are done in.
///
/// A model whose factors all have 16 bits gets those at any precision. Its results then stay wide.
pub fn narrow(program: &mut Program, asked: Precision) -> Precision {
    let (precision, dtype) = match (asked, program.factor_type) {
        (Precision::F16, _) | (Precision::F32 | Precision::Tf32, Some(DType::F16)) => (Precision::F16, DType::F16),
        (Precision::Bf16, _) | (_, Some(DType::BF16)) => (Precision::Bf16, DType::BF16),
        _ => return asked,
    };
    let can_narrow = |buffer: &frit_compiler::Buffer| {
        buffer.dtype == DType::F32 && matches!(buffer.home, Home::Arena | Home::Weight(_))
    };
    let mut allowed: Vec<_> = program.buffers.iter().map(can_narrow).collect();
    // A user's kernel reads and writes the types that it declares.
    let users = program.steps.iter().filter(|step| crate::user::General::of(&step.op).is_some());
    users.flat_map(Step::views).for_each(|view| allowed[view.buffer.0] = false);
    let mut wanted = vec![false; allowed.len()];
    let mut is_only_normalized = vec![true; allowed.len()];
    for step in &program.steps {
        let factors = factors(step);
        for (position, view) in step.reads().enumerate() {
            let (is_factor, is_mask) = (
                factors.iter().any(|&factor| std::ptr::eq(factor, view)),
                position == 3 && matches!(step.op, Op::Attention { .. }),
            );
            wanted[view.buffer.0] |= is_factor;
            allowed[view.buffer.0] &= !is_mask && (is_factor || program.weight(view).is_none());
            // Scores may have had a mask added.
            allowed[view.buffer.0] &= !(precision == asked && position == 0 && matches!(step.op, Op::Softmax { .. }));
            is_only_normalized[view.buffer.0] &= matches!(step.op, Op::Normalize { .. });
        }
    }
    for step in program.steps.iter().filter(|_| precision == asked) {
        let carries = match &step.op {
            Op::Map(expr) => *expr == Expr::identity(DType::F32),
            op => matches!(op, Op::Pool { .. } | Op::Pad { .. } | Op::Resample(_) | Op::Normalize { .. }),
        };
        let is_narrow = |buffer: usize| wanted[buffer] && allowed[buffer];
        if !factors(step).is_empty() || carries && is_narrow(step.inputs[0].buffer.0) {
            let result = step.outputs[0].buffer.0;
            wanted[result] = true;
            allowed[result] &= is_only_normalized[result] || !exceeds_range(step, dtype);
        }
    }
    for (position, buffer) in program.buffers.iter_mut().enumerate() {
        if wanted[position] && allowed[position] {
            buffer.dtype = dtype;
        }
    }
    let Program { steps, buffers, .. } = program;
    for step in steps {
        let size = |view: &View| buffers[view.buffer.0].dtype.size();
        step.overwrites = step.overwrites.filter(|&input| size(&step.inputs[input]) == size(&step.outputs[0]));
    }
    precision
}
