//! Mixed precision: the one place that decides what matmuls round their operands to, and which `f32` buffers are stored
//! in 16 bits. Kernels still sum in `f32`.
//!
//! The down-cast buffers are the operands and the results of matmuls, convolutions and attention, and what carries those
//! to the next one. Masks, statistics, biases and arithmetic on sizes keep their range, and inputs and outputs their
//! declared types.

use std::fmt;
use std::str::FromStr;

use frit_ir::{Binary, DType, Dim, Error, Expr, Graph, Instr, Layer, Op, Result, error};

use crate::{Buffer, Compilation, Home, Program, Step, View};

/// The least precision that `f32` arithmetic may be done in. Inputs and outputs keep their declared types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// The model's own types, and never less.
    #[default]
    F32,
    /// Matmuls may round their operands to 10 bits of mantissa.
    Tf32,
    /// Matmuls may round their operands and their results to `bf16`.
    Bf16,
    /// Values may be stored as `f16`.
    F16,
}

const NAMES: [(Precision, &str); 4] =
    [(Precision::F32, "f32"), (Precision::Tf32, "tf32"), (Precision::Bf16, "bf16"), (Precision::F16, "f16")];

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found
            .map(|&(precision, _)| precision)
            .ok_or_else(|| error!(Invalid, "precision {text:?} is not f32, tf32, bf16 or f16"))
    }
}

/// The float type that all of the graph's matmuls, convolutions and attention take, if they take the same.
pub fn operand_type(graph: &Graph) -> Option<DType> {
    let products = graph.nodes().filter(|node| match node.op {
        Op::MatMul => graph.shape(node.inputs[0]).last() != Some(&Dim::ONE),
        Op::Linear(_) | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Attention { .. } => true,
        _ => false,
    });
    let mut types = products.map(|node| graph.dtype(node.inputs[0])).filter(|dtype| dtype.is_float());
    types.next().filter(|&first| types.all(|other| other == first))
}

/// The inputs of a step that are multiplied.
fn factors(step: &Step) -> Vec<&View> {
    match &step.op {
        Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => step.inputs.iter().take(2).collect(),
        Op::Linear(_) => step.inputs.iter().take(1).collect(),
        Op::Attention { .. } => step.inputs.iter().take(3).collect(),
        Op::Layers(layers) => {
            let weights = Layer::with_inputs(layers, &step.inputs[1..]).map(|(_, weights, _)| weights);
            step.inputs.iter().take(1).chain(weights).collect()
        }
        _ => Vec::new(),
    }
}

/// Whether a step's result is a product that may be down-cast. Sums of codes are too large for that until they are scaled.
fn gives_product(step: &Step) -> bool {
    let multiplies_bytes =
        matches!((&step.op, &step.inputs[..]), (Op::Int8MatMul | Op::Int8Conv { .. } | Op::Fp8MatMul, [_, _]));
    let mut instrs = step.epilogue.iter().flat_map(|epilogue| epilogue.expr.instrs());
    let is_scaled = instrs.any(|instr| matches!(instr, (Instr::Binary(Binary::Mul, ..), DType::F32)));
    (multiplies_bytes || !factors(step).is_empty())
        && (step.inputs[0].dtype.is_float() && !multiplies_bytes || is_scaled)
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

/// Whether a step's result is a byte's code, less a zero point and times a scale of at most 1. No mask survives that.
fn is_dequantized(step: &Step) -> bool {
    let Some(instrs) = step.epilogue.as_ref().map(|epilogue| epilogue.expr.instrs()) else { return false };
    let before = |(instr, _): (Instr, DType), wanted: Binary, most: f64| match instr {
        Instr::Binary(function, x, number) if function == wanted => {
            matches!(instrs[number.index()].0, Instr::Const(number) if number.to_f64().abs() <= most)
                .then_some(instrs[x.index()])
        }
        _ => None,
    };
    let level = before(instrs[instrs.len() - 1], Binary::Mul, 1.0)
        .map(|steps| before(steps, Binary::Sub, 255.0).unwrap_or(steps));
    matches!(level, Some((Instr::Cast(code), _)) if matches!(instrs[code.index()].1, DType::U8 | DType::I8))
}

/// The mixed precision pass: sets [`Program::precision`], and down-casts buffers.
///
/// A model that multiplies only 16-bit floats loses nothing when its operands have those. Its results then stay in `f32`.
pub fn mix(program: &mut Program, c: &Compilation<'_>) -> Result<()> {
    let (target, asked) = (c.target, c.target.precision());
    let (precision, dtype) = match (asked, c.operand_type.filter(|&dtype| target.multiplies_natively(dtype))) {
        (Precision::F16, _) | (Precision::F32 | Precision::Tf32, Some(DType::F16)) => (Precision::F16, DType::F16),
        (Precision::Bf16, _) | (_, Some(DType::BF16)) => (Precision::Bf16, DType::BF16),
        _ => (asked, DType::F32),
    };
    program.precision = precision;
    if dtype == DType::F32 {
        return Ok(());
    }
    let is_private =
        |buffer: &Buffer| buffer.dtype == DType::F32 && matches!(buffer.home, Home::Arena | Home::Weight(_));
    let mut allowed = target.converts_on_access(program);
    allowed.iter_mut().zip(&program.buffers).for_each(|(allowed, buffer)| *allowed &= is_private(buffer));
    let mut wanted = vec![false; allowed.len()];
    let mut is_only_normalized = vec![true; allowed.len()];
    let mut may_be_masked = vec![false; allowed.len()];
    for step in &program.steps {
        step.outputs.iter().for_each(|view| may_be_masked[view.buffer.0] |= !is_dequantized(step));
        let factors = factors(step);
        for (position, view) in step.reads().enumerate() {
            let (is_factor, is_mask) = (
                factors.iter().any(|&factor| std::ptr::eq(factor, view)),
                position >= 3 && matches!(step.op, Op::Attention { .. }),
            );
            wanted[view.buffer.0] |= is_factor;
            allowed[view.buffer.0] &= !is_mask && (is_factor || program.weight(view).is_none());
            // Scores may have had a mask added.
            let are_scores = precision == asked && position == 0 && matches!(step.op, Op::Softmax { .. });
            allowed[view.buffer.0] &= !(are_scores && may_be_masked[view.buffer.0]);
            is_only_normalized[view.buffer.0] &= matches!(step.op, Op::Normalize { .. });
        }
    }
    for step in program.steps.iter().filter(|_| precision == asked) {
        let carries = match &step.op {
            Op::Map(expr) => *expr == Expr::identity(DType::F32),
            Op::Gather(_) => step.epilogue.is_none(),
            op => matches!(op, Op::Pool { .. } | Op::Pad { .. } | Op::Resample(_) | Op::Normalize { .. }),
        };
        let is_downcast = |buffer: usize| wanted[buffer] && allowed[buffer];
        if gives_product(step) || carries && is_downcast(step.inputs[0].buffer.0) {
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
    Ok(())
}
