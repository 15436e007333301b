//! A kernel's code for GPUs, and its launches.

use std::sync::Arc;

use frit_gpu::user::{Elementwise, Launch, Queue};
use frit_ir::{Context, Expr, error};

use super::{Body, Formula, Kernel};
use crate::gpu::{DeviceTensor, Language};
use crate::{DType, Result};

pub(super) fn elementwise(name: &str, formula: Arc<Formula>) -> Arc<Elementwise> {
    Arc::new(Elementwise::new(name, move |dtypes| Expr::build(dtypes, |e, args| formula.write(e, args))))
}

impl Kernel {
    /// Its source code, which stands alone. This needs no GPU.
    ///
    /// An elementwise kernel is printed for `f32` inputs of the output's shape. For other types, and to see what it fuses
    /// with, use it in a graph and call [`Model::kernel_sources`](crate::Model::kernel_sources).
    ///
    /// # Errors
    /// When an elementwise kernel does not take `f32`, or the language lacks a type that the kernel uses.
    pub fn source(&self, language: Language) -> Result<String> {
        let print = |code: &frit_gpu::lang::Kernel| {
            frit_gpu::Capabilities::typical(language.printed()).check(code)?;
            language.translate(code.print(language.printed()))
        };
        let source = match &self.body {
            Body::Elementwise { formula, on_gpu } => {
                on_gpu.kernel(&vec![DType::F32; formula.inputs]).and_then(|code| print(&code))
            }
            Body::General(general) => print(general.kernel()),
        };
        source.context(|| self.label())
    }

    pub(crate) fn prepare(&self, queue: &Queue, inputs: &[&DeviceTensor], outputs: &[&DeviceTensor]) -> Result<Launch> {
        let [inputs, outputs] = [inputs, outputs].map(|list| list.iter().map(|tensor| &tensor.0).collect::<Vec<_>>());
        let launch = match (&self.body, &outputs[..]) {
            (Body::General(general), _) => general.launch(queue, &inputs, &outputs),
            (Body::Elementwise { on_gpu, .. }, [output]) => on_gpu.launch(queue, &inputs, output),
            _ => Err(error!(Input, "the number of outputs is {}, but must be 1", outputs.len())),
        };
        launch.context(|| self.label())
    }
}
