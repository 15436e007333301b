//! Building a model in code.

mod elementwise;
mod layers;
mod messages;
mod shapes;
mod sparse;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use frit_ir::{Op, Results, Shared, TensorType, ensure, error};

pub use layers::{Reduce, Window};
pub use messages::Edges;
pub use shapes::PadMode;
pub use sparse::Sparse;

use crate::model::model_from_ir;
use crate::{DType, Device, Dim, Kernel, Model, Operator, Profile, Program, Result, Tensor};

/// A tensor in a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    graph: u64,
    inner: frit_ir::Value,
}

/// A computation under construction. It prints as text, one line for each node.
///
/// Each method checks types and shapes at once, and fails with an error that gives them. What depends on named sizes is
/// checked when a run gives their values. Operands broadcast as in NumPy, where only the number 1 repeats: a named size
/// does not. A negative axis or index counts from the end.
///
/// ```
/// use frit::{DType, Device, Graph, Profile, Tensor};
///
/// let mut g = Graph::new();
/// let x = g.input("x", DType::F32, ["rows".into(), 2.into()])?;
/// let weights = g.constant(Tensor::new(&[2, 1], vec![1.0f32, -1.0])?)?;
/// let product = g.matmul(x, weights)?;
/// let y = g.relu(product)?;
/// g.output("y", y)?;
///
/// let mut session = g.compile(Device::Cpu, Profile::default())?.session();
/// let outputs = session.run([("x", Tensor::new(&[2, 2], vec![5.0f32, 3.0, 3.0, 5.0])?)])?;
/// assert_eq!(*outputs["y"].values::<f32>()?, [2.0, 0.0]);
/// # Ok::<(), frit::Error>(())
/// ```
pub struct Graph {
    id: u64,
    inner: frit_ir::Graph,
}

impl Default for Graph {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), inner: frit_ir::Graph::new() }
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an input. Each length is a number or a name, and axes with one name must have one length.
    pub fn input(&mut self, name: &str, dtype: DType, shape: impl AsRef<[Dim]>) -> Result<Value> {
        ensure!(
            self.inner.inputs().iter().all(|port| *port.name != *name),
            Invalid,
            "there is already an input {name:?}"
        );
        self.build([], |g, []| g.input(name, TensorType::new(dtype, Dim::unwrap_all(shape))))
    }

    /// Adds a constant, without copying it.
    pub fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        self.build([], |g, []| g.constant(tensor.0))
    }

    /// Makes `value` the next output.
    pub fn output(&mut self, name: &str, value: Value) -> Result<()> {
        ensure!(
            self.inner.outputs().iter().all(|port| *port.name != *name),
            Invalid,
            "there is already an output {name:?}"
        );
        self.own(value).map(|value| self.inner.output(name, value))
    }

    /// Labels the nodes that are added from now on, for errors and explanations.
    pub fn set_label(&mut self, label: &str) {
        self.inner.set_origin((!label.is_empty()).then(|| label.into()));
    }

    /// The type of `value`'s elements.
    pub fn dtype(&self, value: Value) -> Result<DType> {
        Ok(self.inner.dtype(self.own(value)?))
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> Result<Vec<Dim>> {
        Ok(Dim::wrap_all(self.inner.shape(self.own(value)?)))
    }

    /// The length of one axis of `value`.
    pub fn length(&self, value: Value, axis: isize) -> Result<Dim> {
        let value = self.own(value)?;
        Ok(Dim(self.inner.shape(value)[resolve_axis(&self.inner, value, axis)?].clone()))
    }

    /// Applies an operator that is written in Rust, and gives its outputs.
    pub fn custom(&mut self, operator: &Operator, inputs: &[Value]) -> Result<Vec<Value>> {
        let (inputs, kernel) = (self.own_all(inputs)?, operator.clone().into_kernel());
        let mut results = Results::default();
        for (dtype, shape) in kernel.outputs {
            let mut fresh = || {
                let symbol = self.inner.fresh_count();
                results.defines.push(symbol.clone());
                frit_ir::Dim::from(symbol)
            };
            let shape = shape.into_iter().map(|length| length.unwrap_or_else(&mut fresh)).collect();
            results.types.push(TensorType { dtype, shape });
        }
        let node = self.inner.add(Op::Custom { operator: Shared(kernel.operator), results }, &inputs)?;
        Ok(node.outputs().map(|inner| Value { graph: self.id, inner }).collect())
    }

    /// Applies a [kernel](crate::kernel), and gives its outputs.
    pub fn kernel(&mut self, kernel: &Kernel, inputs: &[Value]) -> Result<Vec<Value>> {
        let inputs = self.own_all(inputs)?;
        Ok(kernel.add_to(&mut self.inner, &inputs)?.into_iter().map(|inner| Value { graph: self.id, inner }).collect())
    }

    /// The model that it describes so far.
    pub fn model(&self) -> Result<Model> {
        ensure!(!self.inner.outputs().is_empty(), Invalid, "the graph has no outputs");
        model_from_ir(self.inner.clone())
    }

    /// A hash of its structure and its constants, in hexadecimal. Labels take no part. It may change between releases.
    pub fn signature(&self) -> String {
        self.inner.signature().to_string()
    }

    /// Compiles its [model](Graph::model).
    pub fn compile(&self, device: Device, profile: Profile) -> Result<Program> {
        self.model()?.compile(device, profile)
    }

    fn own(&self, value: Value) -> Result<frit_ir::Value> {
        ensure!(value.graph == self.id, Invalid, "a value belongs to another graph");
        Ok(value.inner)
    }

    fn own_optional(&self, value: Option<Value>) -> Result<Option<frit_ir::Value>> {
        value.map(|value| self.own(value)).transpose()
    }

    pub(crate) fn own_all(&self, values: &[Value]) -> Result<Vec<frit_ir::Value>> {
        values.iter().map(|&value| self.own(value)).collect()
    }

    /// Adds what `body` makes of `operands`.
    pub(crate) fn build<const N: usize>(
        &mut self,
        operands: [Value; N],
        body: impl FnOnce(&mut frit_ir::Graph, [frit_ir::Value; N]) -> Result<frit_ir::Value>,
    ) -> Result<Value> {
        operands.iter().try_for_each(|&operand| self.own(operand).map(drop))?;
        body(&mut self.inner, operands.map(|operand| operand.inner)).map(|inner| Value { graph: self.id, inner })
    }
}

fn resolve_axis(graph: &frit_ir::Graph, value: frit_ir::Value, axis: isize) -> Result<usize> {
    wrap_axis(axis, graph.rank(value)).ok_or_else(|| error!(Invalid, "{} has no axis {axis}", graph.ty(value)))
}

fn wrap_axis(axis: isize, rank: usize) -> Option<usize> {
    let wrapped = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis.unsigned_abs()) };
    wrapped.filter(|&axis| axis < rank)
}

/// In rising order.
fn resolve_axes(graph: &frit_ir::Graph, value: frit_ir::Value, axes: &[isize]) -> Result<Vec<usize>> {
    let mut axes: Vec<_> = axes.iter().map(|&axis| resolve_axis(graph, value, axis)).collect::<Result<_>>()?;
    axes.sort_unstable();
    Ok(axes)
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.inner, f)
    }
}
