//! Runs whose inputs and outputs stay on a GPU.

use std::any::Any;

use frit_compiler::TensorRef;
use frit_gpu::backend::Runner;
use frit_ir::{bail, ensure, error};

use super::dispatch::Given;
use crate::data::sealed::Input;
use crate::gpu::{DeviceTensor, Gpu};
use crate::{Data, ErrorKind, Result, Session, TensorView};

pub(super) fn on_gpu(runner: Option<&mut dyn frit_compiler::Runner>) -> Result<&mut Runner> {
    let runner = runner.and_then(|runner| (runner as &mut dyn Any).downcast_mut());
    runner.ok_or_else(|| error!(Device, "the session has not run on a GPU"))
}

impl Session {
    /// As [`Session::run`], but with inputs and outputs that stay on the program's GPU. The outputs are in the model's
    /// order, and reuse the memory that `outputs` holds.
    ///
    /// When sizes and tensors come a second time, the launches are recorded, and from then on replayed. A recording keeps
    /// the tensors' memory until the session drops it. Inputs that need a [variant](crate::Model::compile) pass through
    /// the host, since their values may choose it.
    ///
    /// # Errors
    /// As [`Session::run`], and then the outputs' contents are arbitrary. Also when the program or an input is on another
    /// device, when an output is no tensor, and when the session keeps state.
    pub fn run_on_device<'a, N: AsRef<str>>(
        &mut self,
        inputs: impl AsRef<[(N, &'a DeviceTensor)]>,
        outputs: &mut Vec<DeviceTensor>,
    ) -> Result<()> {
        let (inputs, gpu) = (inputs.as_ref(), Gpu::open(self.program().device())?);
        frit_gpu::user::refuse_while_recording("run a session, which records itself")?;
        ensure!(
            self.states.is_empty(),
            Unsupported,
            "a session with state takes inputs from the host: call `run`, or pass the state's tensors"
        );
        self.start_clock();
        // Matching inputs with ports looks only at names, types and shapes.
        let outline = |position: usize| {
            let (name, tensor) = &inputs[position];
            (
                name.as_ref(),
                Input::Tensor(TensorView::of_numbers(TensorRef {
                    dtype: tensor.dtype(),
                    shape: tensor.shape(),
                    bytes: &[],
                })),
            )
        };
        let given = Given { count: inputs.len(), get: &outline, states: &[] };
        if let Some((runner, sources)) = self.dispatcher.general_runner(&given)? {
            let (runner, ordered) = (on_gpu(Some(runner))?, sources.iter().map(|&source| &inputs[source].1.0));
            let mut results = outputs.drain(..).map(|tensor| tensor.0).collect();
            let outcome = runner.run_on_device(&ordered.collect::<Vec<_>>(), &mut results, &self.limits);
            outputs.extend(results.into_iter().map(DeviceTensor));
            if outcome.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::Shape) {
                return outcome;
            }
        }

        let copies = inputs.iter().map(|(name, tensor)| Ok((name, tensor.download()?))).collect::<Result<Vec<_>>>()?;
        let results = self.run(copies)?;
        let upload = |(name, data): (&str, &Data)| match data {
            Data::Tensor(tensor) => gpu.upload(tensor.view()),
            _ => bail!(Unsupported, "output {name:?} is no tensor, and only those stay on a GPU"),
        };
        *outputs = results.iter().map(upload).collect::<Result<_>>()?;
        Ok(())
    }
}

/// Does the work of the session's last run again, on the copies of its inputs that are on the GPU, and waits for it.
pub fn repeat_on_device(session: &mut Session) -> Result<()> {
    session.start_clock();
    on_gpu(session.dispatcher.last_runner())?.repeat(&session.limits)
}
