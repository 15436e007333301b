//! What a device tells the compiler, and how it runs a program.

use std::sync::Arc;

use frit_ir::{DType, Expr, Limits, Op, Result, Tensor};

use crate::analysis::{Estimate, Opportunity};
use crate::{Program, Step, View};

/// What a device's kernels can do. The compiler inserts copies and casts around what they can't.
///
/// Every device can run an [`Op::Map`] on any views, since copies are maps.
pub trait Target {
    /// Whether arithmetic on this 16-bit float type should be done in `f32`.
    fn widens(&self, dtype: DType) -> bool;

    /// Whether it has kernels for [`Op::ByteMatMul`] and [`Op::CodedMatMul`].
    fn multiplies_bytes(&self) -> bool {
        false
    }

    /// Whether it has a kernel for a sparse operator that gives `dtype`. The compiler brings in no other.
    fn has_kernel(&self, _op: &Op, _dtype: DType) -> bool {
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
    /// Prepares the weights and the kernels of `program`.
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

/// What one run does, and the memory that it takes.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The steps, each followed by those of the subprograms that it ran.
    pub steps: Vec<StepReport>,
    /// What could be fused, with the savings at the run's sizes.
    pub fusions: Vec<Opportunity<Estimate>>,
    /// The size of the arena.
    pub arena_bytes: usize,
    /// The largest sum of the arena's buffers that are alive at once.
    pub live_bytes: usize,
    /// What kernels use beside the arena, while they run.
    pub scratch_bytes: usize,
    /// The weights, as the device holds them.
    pub weight_bytes: usize,
}

/// What runs a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// One of the device's kernels.
    Kernel,
    /// The host, by design: sizes, control flow and custom operators.
    Host,
    /// The plain evaluator, or the host of a GPU, for want of a kernel.
    Fallback,
}

/// One step at the sizes of one run.
#[derive(Clone, Debug)]
pub struct StepReport {
    /// How many subprograms enclose it.
    pub depth: usize,
    /// See [`Step::summary`].
    pub operation: String,
    /// The nodes of the model that it computes.
    pub origins: Vec<Arc<str>>,
    /// The types that it reads.
    pub inputs: Vec<String>,
    /// The types that it writes.
    pub outputs: Vec<String>,
    /// What runs it.
    pub engine: Engine,
    /// The algorithm, in the kernel's own words.
    pub kernel: String,
    /// The arithmetic operations of the plain algorithm.
    pub flops: f64,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: f64,
    /// Its median time, if it was timed.
    pub seconds: Option<f64>,
}

/// Each step's median over `runs` calls of `timed_run`, which gives the seconds of every step. With no runs there are none.
pub fn median_times(runs: usize, mut timed_run: impl FnMut() -> Result<Vec<f64>>) -> Result<Vec<Option<f64>>> {
    let runs: Vec<_> = (0..runs).map(|_| timed_run()).collect::<Result<_>>()?;
    let median = |step: usize| {
        let mut samples: Vec<_> = runs.iter().map(|times| times[step]).collect();
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    };
    Ok((0..runs.first().map_or(0, Vec::len)).map(median).collect())
}
