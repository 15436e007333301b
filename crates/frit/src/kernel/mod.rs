//! Kernels of your own, written once in safe Rust for every device.
//!
//! A kernel is written by running a closure once, on [`Scalar`]s that record what is done to them. There are two kinds:
//!
//! - [`Kernel::map`] computes each element of an output from those of its inputs. It runs on the CPU and on GPUs, and in
//!   a graph it fuses with its neighbors.
//! - `Kernel::new` has loops, shared memory and barriers, and checks every index. It needs a GPU, and the cargo feature
//!   `cuda` or `wgpu`.
//!
//! Either is an operator in a [graph](crate::Graph::kernel) or in an [ONNX model](crate::Model::register_kernel), and
//! `Gpu::launch` runs it on tensors that are on a GPU.
//!
//! ```
//! use frit::{DType, Device, Graph, Kernel, Profile, Tensor};
//!
//! let silu_mul = Kernel::map("silu_mul", |[a, b]| a * a.sigmoid() * b);
//!
//! let mut g = Graph::new();
//! let x = g.input("x", DType::F32, ["n".into()])?;
//! let doubled = g.add(x, x)?;
//! let y = g.kernel(&silu_mul, &[x, doubled])?[0];
//! g.output("y", y)?;
//!
//! let mut session = g.compile(Device::Cpu, Profile::default())?.session();
//! let inputs = [("x", Tensor::new(&[2], vec![0.0f32, 30.0])?)];
//! assert_eq!(*session.run(&inputs)?["y"].values::<f32>()?, [0.0, 1800.0]);
//! assert_eq!(session.explain(&inputs, 0)?.steps.len(), 1);
//! # Ok::<(), frit::Error>(())
//! ```

#[cfg(feature = "gpu")]
mod builder;
#[cfg(feature = "gpu")]
mod on_gpu;
mod scalar;
mod trace;

use std::fmt;
use std::sync::Arc;

#[cfg(feature = "gpu")]
pub use builder::{Array, Builder, Variable};
use frit_ir::Context;
pub use scalar::{Number, Scalar};
use trace::{Formula, Trace};

use crate::Result;

/// A computation that Frit compiles for each device. Clones share it, and the code that has been made for it.
#[derive(Clone)]
pub struct Kernel {
    name: Arc<str>,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Elementwise {
        formula: Arc<Formula>,
        #[cfg(feature = "gpu")]
        on_gpu: Arc<frit_gpu::user::Elementwise>,
    },
    #[cfg(feature = "gpu")]
    General(Arc<frit_gpu::user::General>),
}

impl Kernel {
    /// The kernel whose one output holds what `body` makes of the elements of `N` inputs, which broadcast as in NumPy.
    ///
    /// It serves all element types that `body` makes sense for, so a mistake in it is an error when it is used. 16-bit
    /// floats are computed with in `f32`. To pass a number that changes between runs, make it an input of rank zero.
    pub fn map<const N: usize>(name: &str, body: impl for<'k> FnOnce([Scalar<'k>; N]) -> Scalar<'k>) -> Self {
        let formula = Arc::new(Trace::run(body));
        let body = Body::Elementwise {
            #[cfg(feature = "gpu")]
            on_gpu: on_gpu::elementwise(name, Arc::clone(&formula)),
            formula,
        };
        Self { name: name.into(), body }
    }

    /// What messages call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn label(&self) -> String {
        format!("kernel {:?}", self.name)
    }

    /// Adds it to `graph`, and gives its outputs.
    pub(crate) fn add_to(&self, graph: &mut frit_ir::Graph, inputs: &[frit_ir::Value]) -> Result<Vec<frit_ir::Value>> {
        let outputs = match &self.body {
            Body::Elementwise { formula, .. } => graph.map(inputs, |e, args| formula.write(e, args)).map(|y| vec![y]),
            #[cfg(feature = "gpu")]
            Body::General(general) => general.add_to(graph, inputs),
        };
        outputs.context(|| self.label())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("name", &self.name).finish_non_exhaustive()
    }
}
