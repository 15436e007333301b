//! What a device tells the compiler, and how it runs a program.

use std::any::Any;
use std::sync::Arc;

use frit_ir::{DType, Dim, Expr, Limits, Linear, Op, Result, Sizes, Tensor, TensorType, bail};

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

    /// For each buffer, whether its steps can read and write `f32` values there as `f16` or `bf16`, converting as they go.
    fn converts_on_access(&self, program: &Program) -> Vec<bool> {
        vec![false; program.buffers.len()]
    }

    /// Whether a matmul in this precision is fastest on weights whose K axis is contiguous.
    fn wants_contiguous_k(&self, _precision: Precision) -> bool {
        false
    }

    /// Whether the filters of narrow groups, and the inputs of pools and group normalizations, are best read with their channels last.
    fn favors_channels_last(&self) -> bool {
        false
    }

    /// Whether it has kernels for [`Op::Int8MatMul`] and [`Op::Int8Conv`].
    fn multiplies_bytes(&self) -> bool {
        false
    }

    /// Whether those kernels take zero points and scales. If not, they get constant weights alone, and maps do the rest.
    fn applies_zero_points(&self) -> bool {
        true
    }

    /// Whether it has a kernel for [`Op::Fp8MatMul`] that is accurate enough for its precision.
    fn multiplies_fp8(&self) -> bool {
        false
    }

    /// Whether a convolution by constant filters of this shape, or a maximum pool of so many channels, is faster on bytes
    /// than in `f32`.
    fn slides_over_bytes(&self, _op: &Op, _shape: &[Dim]) -> bool {
        false
    }

    /// Whether it has a kernel for a sparse operator that gives `dtype`. The compiler brings in no other.
    fn has_kernel(&self, _op: &Op, _dtype: DType) -> bool {
        false
    }

    /// Whether a product of these types is best done in an [`Op::Layers`], with the matmuls around it.
    fn joins_layers(&self, _left: &TensorType, _weight: &TensorType) -> bool {
        false
    }

    /// Whether such a layer may be given more matrices, a gate or a norm. It must say no for an [`Encoding::Grid`](frit_ir::Encoding).
    fn fuses_linear(&self, _settings: &Linear) -> bool {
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

    /// Moves a tensor into the device's memory.
    fn store(&self, tensor: Tensor) -> Result<Stored> {
        Ok(Stored::Host(tensor))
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
pub trait Runner: Send + Any {
    /// Computes the outputs where they are, on the host or the device, and reuses their memory where it is large enough.
    /// On an error their contents are arbitrary. The program's sizes may mention the `outer` ones.
    fn execute(
        &mut self,
        inputs: Operands<'_, '_>,
        outputs: &mut [Stored],
        outer: &Sizes,
        limits: &Limits,
    ) -> Result<()>;

    /// [`Runner::execute`] with every operand on the host, and new outputs.
    fn call(&mut self, inputs: Inputs<'_, '_>, outputs: usize, outer: &Sizes, limits: &Limits) -> Result<Vec<Tensor>> {
        let mut results: Vec<_> = (0..outputs).map(|_| Stored::default()).collect();
        self.execute(&|position| Operand::Host(inputs(position)), &mut results, outer, limits)?;
        Ok(results.into_iter().map(Stored::into_host).collect())
    }

    /// [`Runner::call`] for a program that is inside no other.
    fn run(&mut self, inputs: &[Tensor], outputs: usize, limits: &Limits) -> Result<Vec<Tensor>> {
        self.call(&|position| (&inputs[position]).into(), outputs, &Sizes::default(), limits)
    }

    /// Does the last run's work again, on the copies of its inputs that are still on the device, and fetches nothing.
    fn repeat(&mut self, _limits: &Limits) -> Result<()> {
        bail!(Device, "the session has not run on a GPU")
    }

    /// Runs once and describes each step. Then, if `timed_runs` is not zero, times the steps over that many more runs.
    fn inspect(&mut self, inputs: Inputs<'_, '_>, timed_runs: usize, limits: &Limits) -> Result<Report>;

    /// The bytes that it holds for intermediate results.
    fn memory(&self) -> usize;
}

/// Gives the input at each position. Its element type is the declared one.
pub type Inputs<'call, 'a> = &'call dyn Fn(usize) -> TensorRef<'a>;

/// As [`Inputs`], where some may be on the device already.
pub type Operands<'call, 'a> = &'call dyn Fn(usize) -> Operand<'a>;

/// A dense tensor in a device's memory. Only the back end that made it knows more of it.
pub trait DeviceTensor: Any + Send + Sync {
    /// The length of each axis.
    fn shape(&self) -> &[usize];

    /// Waits for the device, and makes `target` a copy.
    fn read(&self, target: &mut Tensor, limits: &Limits) -> Result<()>;
}

/// An input of a run.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// In the host's memory.
    Host(TensorRef<'a>),
    /// In the device's.
    Device(&'a dyn DeviceTensor),
}

impl<'a> Operand<'a> {
    /// The length of each axis.
    pub fn shape(self) -> &'a [usize] {
        match self {
            Self::Host(tensor) => tensor.shape,
            Self::Device(tensor) => tensor.shape(),
        }
    }
}

/// A tensor that a run can write, and a later one read.
pub enum Stored {
    /// In the host's memory.
    Host(Tensor),
    /// In the device's.
    Device(Box<dyn DeviceTensor>),
}

impl Default for Stored {
    fn default() -> Self {
        Self::Host(Tensor::scalar(false))
    }
}

impl Stored {
    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }

    /// It as an input.
    pub fn operand(&self) -> Operand<'_> {
        match self {
            Self::Host(tensor) => Operand::Host(tensor.into()),
            Self::Device(tensor) => Operand::Device(&**tensor),
        }
    }

    /// The tensor, if it is on the host.
    pub fn host(&self) -> Option<&Tensor> {
        if let Self::Host(tensor) = self { Some(tensor) } else { None }
    }

    /// The tensor, or a copy of it on the host.
    pub fn to_host(&self, limits: &Limits) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(tensor) => {
                let mut copy = Tensor::scalar(false);
                tensor.read(&mut copy, limits).map(|()| copy)
            }
        }
    }

    /// An output that was asked for on the host.
    pub fn into_host(self) -> Tensor {
        match self {
            Self::Host(tensor) => tensor,
            Self::Device(_) => unreachable!("a runner leaves each output where it was asked for"),
        }
    }
}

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
