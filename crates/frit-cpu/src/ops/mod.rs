//! Chooses a kernel for each step. One file here joins a family of primitives to its kernels.

mod attention;
pub mod conv;
pub mod int8_conv;
pub mod linear;
mod map;
mod matmul;
mod moves;
mod paged;
mod quantized;
mod rows;
mod sizes;
pub mod sparse;

use frit_compiler::{Program, Step, View};
use frit_ir::{DType, Op, Result, Sizes};
use frit_simd::microkernel::Storage;
use frit_simd::{Epilogue, Kernel, Layout};

use crate::Machine;
use crate::weights::Loader;

/// What a step needs for any sizes, such as its packed weights.
pub trait Prepared: Send + Sync {
    /// The kernel for one set of sizes. At least one output is not empty.
    ///
    /// It gets pointers to the step's inputs (but those that it holds), the epilogue's operands and the outputs. They are
    /// aligned to their elements, except for the inputs of a map and the table of a gather.
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>>;

    /// Whether it has packed the input at this position, so that its kernels take no pointer to it.
    fn holds(&self, _position: usize) -> bool {
        false
    }
}

/// A step with nothing to prepare is a function.
impl<F: Fn(&Bound<'_>) -> Result<Box<dyn Kernel>> + Send + Sync> Prepared for F {
    fn bind(&self, bound: &Bound<'_>) -> Result<Box<dyn Kernel>> {
        self(bound)
    }
}

/// A step at one set of sizes.
pub struct Bound<'a> {
    pub machine: Machine,
    pub step: &'a Step,
    pub sizes: &'a Sizes,
    /// One for each of the step's inputs, held or not. An axis that broadcasts has length 1 and stride 0.
    pub inputs: &'a [Layout],
    /// Those of the epilogue's operands.
    pub operands: &'a [Layout],
    pub outputs: &'a [Layout],
    /// The padding above the input, where that is only some lines of an image.
    pub top: Option<isize>,
}

impl<'a> Bound<'a> {
    /// `layouts` has one for each of the step's views.
    pub fn new(machine: Machine, step: &'a Step, sizes: &'a Sizes, layouts: &'a [Layout]) -> Self {
        let (reads, outputs) = layouts.split_at(layouts.len() - step.outputs.len());
        let (inputs, operands) = reads.split_at(step.inputs.len());
        Self { machine, step, sizes, inputs, operands, outputs, top: None }
    }

    /// The step's epilogue, which may do nothing.
    pub fn epilogue(&self) -> Result<Epilogue> {
        match &self.step.epilogue {
            Some(epilogue) => Epilogue::new(self.machine.isa, &epilogue.expr, &self.outputs[0].shape, self.operands),
            None => Ok(Epilogue::none(self.machine.isa)),
        }
    }
}

/// How kernels know a float type.
fn storage_of(dtype: DType) -> Storage {
    match dtype {
        DType::F16 => Storage::F16,
        DType::BF16 => Storage::Bf16,
        _ => Storage::F32,
    }
}

/// Nothing if there is no kernel for the step, which then runs on the host.
pub fn prepare(program: &Program, step: &Step, loader: &mut Loader<'_>) -> Result<Option<Box<dyn Prepared>>> {
    Ok(match &step.op {
        Op::Map(expr) if frit_simd::Map::accepts(expr) => Some(Box::new(map::bind)),
        Op::Reduce { .. } | Op::ArgReduce { .. } | Op::TopK { .. } | Op::Scan { .. } => Some(Box::new(rows::bind)),
        Op::Normalize { .. } | Op::Softmax { .. } | Op::DynamicQuantize => Some(Box::new(rows::bind)),
        Op::Custom { operator, results } if operator.by_rows().is_some() && results.defines.is_empty() => {
            let ([input], [output]) = (&step.inputs[..], &step.outputs[..]) else { return Ok(None) };
            let is_matrix = |view: &View| view.rank() == 2 && view.is_dense();
            (is_matrix(input) && is_matrix(output) && input.shape[0] == output.shape[0])
                .then(|| Box::new(rows::bind) as _)
        }
        _ if moves::takes(step) => Some(Box::new(moves::bind)),
        Op::Sizes(_) => Some(Box::new(sizes::bind)),

        Op::MatMul => matmul::prepare(program, step, loader)?,
        Op::Linear(settings) => linear::prepare(program, step, settings, loader)?,
        Op::WritePages(_) | Op::PagedAttention { .. } => Some(Box::new(paged::bind)),
        Op::Dequantize(_) => Some(Box::new(quantized::bind_dequantize)),
        // Only a GPU's program leaves out the zero points.
        Op::Int8MatMul | Op::Int8Conv { .. } if step.inputs.len() == 2 => None,
        Op::Int8MatMul => Some(matmul::prepare_bytes(program, step, loader)?),
        &Op::Attention(settings) => attention::prepare(step, settings),

        Op::Int8Conv { .. } | Op::Pool { .. } if matches!(step.inputs[0].dtype, DType::U8 | DType::I8) => {
            int8_conv::prepare(program, step, loader)?
        }
        Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } => conv::prepare(program, step, loader)?,

        op if step.outputs.first().is_some_and(|out| sparse::has_kernel(op, out.dtype)) => {
            Some(sparse::prepare(program, step, loader)?)
        }

        _ => None,
    })
}
