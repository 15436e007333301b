//! Runs whose inputs and outputs stay on a GPU.

use std::any::Any;

use frit_compiler::{Operand, Stored, TensorRef};
use frit_ir::{Sizes, bail, ensure, error};

use super::dispatch::Given;
use crate::data::sealed::Input;
use crate::gpu::{DeviceTensor, Gpu};
use crate::{DType, Data, ErrorKind, Result, Session, TensorView};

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
            self.state.entries().is_empty(),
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
        let given = Given { count: inputs.len(), get: &outline, state: &[] };
        let count = self.program().model().outputs().len();
        if let Some((runner, sources)) = self.dispatcher.general_runner(&given)? {
            let mut results = outputs.drain(..).map(|tensor| Stored::Device(Box::new(tensor.0))).collect::<Vec<_>>();
            results.truncate(count);
            while results.len() < count {
                results.push(Stored::Device(Box::new(gpu.zeros(DType::Bool, &[0])?.0)));
            }
            let operand = |position: usize| Operand::Device(&inputs[sources[position]].1.0);
            let outcome = runner.execute(&operand, &mut results, &Sizes::default(), &self.limits);
            outputs.extend(results.into_iter().filter_map(|result| match result {
                Stored::Device(tensor) => (tensor as Box<dyn Any>).downcast().ok().map(|tensor| DeviceTensor(*tensor)),
                Stored::Host(_) => None,
            }));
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
    session.dispatcher.last_runner().ok_or_else(|| error!(Device, "the session has not run"))?.repeat(&session.limits)
}
