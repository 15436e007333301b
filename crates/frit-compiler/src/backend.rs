//! What a device tells the compiler, and how it runs a program.

use std::sync::Arc;

use frit_ir::{DType, Expr, Limits, Op, Result, Tensor, TensorType};

use crate::{Precision, Program, Report, Step, View};

/// What a device's kernels can do. The compiler inserts copies and casts around what they can't.
///
/// Every device can run an [`Op::Map`] on any views, since copies are maps.
pub trait Target {
    /// Whether arithmetic on this 16-bit float type should be done in `f32`.
    fn widens(&self, dtype: DType) -> bool;

    /// The precision that the user has asked for.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// Whether a model that multiplies nothing but this 16-bit type is best given that precision, asked for or not.
    fn multiplies_natively(&self, _dtype: DType) -> bool {
        false
    }

    /// Whether `op` can read and write `f32` values in a buffer of `f16` or `bf16`, converting as it goes.
    fn converts_on_access(&self, _op: &Op) -> bool {
        false
    }

    /// Whether a matmul in this precision is fastest on weights whose K axis is contiguous.
    fn wants_contiguous_k(&self, _precision: Precision) -> bool {
        false
    }

    /// Whether it has a kernel for [`Op::ByteMatMul`].
    fn multiplies_bytes(&self) -> bool {
        false
    }

    /// Whether it has a kernel for a sparse operator that gives `dtype`. The compiler brings in no other.
    fn has_kernel(&self, _op: &Op, _dtype: DType) -> bool {
        false
    }

    /// Whether a product of these types is best done in an [`Op::Layers`], with the products around it.
    fn joins_layers(&self, _left: &TensorType, _weight: &TensorType) -> bool {
        false
    }

    /// Whether `op`, giving elements of type `dtype`, can run an epilogue that gives `result`.
    fn takes_epilogue(&self, op: &Op, dtype: DType, result: DType) -> bool;

    /// Whether `expr` can be the epilogue of any step that takes one.
    fn runs_as_epilogue(&self, _expr: &Expr) -> bool {
        true
    }

    /// Whether `op` can read its input at `position` through `view`. It must accept a dense one.
    fn reads(&self, op: &Op, position: usize, view: &View, is_weight: bool) -> bool;

    /// Whether `op` can write through `view`. It must accept a dense one.
    fn writes(&self, op: &Op, view: &View) -> bool;

    /// Whether `step` may write its output over its input at `position`, when the two have the same layout.
    fn overwrites(&self, step: &Step, position: usize) -> bool;
}

/// A device, set up for one model. The programs that it loads share their weights.
pub trait Backend: Target + Send + Sync {
    /// The size of its memory, unless that is the host's.
    fn memory_bytes(&self) -> Option<usize> {
        None
    }

    /// [Verifies](Program::verify) `program`, and prepares its weights and its kernels.
    fn load(&self, program: Program, limits: &Limits) -> Result<Arc<dyn Executable>>;
}

/// A loaded program, which threads share.
pub trait Executable: Send + Sync {
    /// New memory to run it in.
    fn runner(self: Arc<Self>) -> Box<dyn Runner>;
}

/// An executable with memory of its own. It stays usable after any error.
pub trait Runner: Send + std::any::Any {
    /// Computes the outputs, reusing their memory where it is large enough. On an error their contents are arbitrary.
    fn run(&mut self, inputs: Inputs<'_, '_>, outputs: &mut [Tensor], limits: &Limits) -> Result<()>;

    /// Runs once and describes each step. Then, if `timed_runs` is not zero, times the steps over that many more runs.
    fn inspect(&mut self, inputs: Inputs<'_, '_>, timed_runs: usize, limits: &Limits) -> Result<Report>;

    /// The bytes that it holds for intermediate results.
    fn memory(&self) -> usize;
}

/// Gives the input at each position. Its element type is the declared one.
pub type Inputs<'call, 'a> = &'call dyn Fn(usize) -> TensorRef<'a>;

/// A dense tensor in borrowed host memory, which need not be aligned.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    /// The type of the elements.
    pub dtype: DType,
    /// The length of each axis.
    pub shape: &'a [usize],
    /// The elements.
    pub bytes: &'a [u8],
}

impl<'a> From<&'a Tensor> for TensorRef<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape(), bytes: tensor.bytes() }
    }
}
