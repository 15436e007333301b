//! Running a program.

mod dispatch;
mod inside;
#[cfg(feature = "gpu")]
mod on_device;
mod pool;
mod state;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use frit_compiler::state::State;
use frit_compiler::{Operand, Stored};
use frit_ir::{Limits, Sizes, bail};

use crate::data::sealed::Input;
use crate::{AsInput, Data, Explanation, Outputs, Program, Result, Tensor};
use dispatch::{Dispatcher, Getter, Given};
pub use inside::{Lowered, inspect, lowered};
#[cfg(feature = "gpu")]
pub use on_device::repeat_on_device;
pub use pool::SessionPool;
use state::Resident;

/// Stops runs from another thread. Once cancelled, it stays so.
#[derive(Clone, Debug, Default)]
pub struct CancelToken(Arc<AtomicBool>);

impl CancelToken {
    /// Makes every run that watches this token, or a clone of it, fail soon.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it, or a clone of it, has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// The memory that one thread runs a [`Program`] in.
///
/// It adapts to whatever sizes it is given, and still works after any run that fails.
pub struct Session {
    dispatcher: Dispatcher,
    state: State,
    resident: Resident,
    /// Where the device writes the outputs. Between runs, these are placeholders.
    staging: Vec<Stored>,
    limits: Limits,
    timeout: Option<Duration>,
}

impl Session {
    pub(crate) fn new(program: Program) -> Self {
        let limits = Limits { memory: program.profile().memory_limit, ..Limits::default() };
        Self {
            dispatcher: Dispatcher::new(program),
            state: State::default(),
            resident: Resident::default(),
            staging: Vec::new(),
            limits,
            timeout: None,
        }
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.dispatcher.program
    }

    /// Computes the outputs from named inputs, given in any order.
    ///
    /// # Errors
    /// When an input is missing, unknown, or of the wrong type or shape; when an index is out of range; when the run needs
    /// more than the memory limit; and when it is cancelled or times out.
    pub fn run<N: AsRef<str>, I: AsInput>(&mut self, inputs: impl AsRef<[(N, I)]>) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.run_into(inputs, &mut outputs).map(|()| outputs)
    }

    /// As [`Session::run`], but reuses the memory of `outputs`.
    ///
    /// On the CPU, at sizes that the session has seen lately, this allocates nothing unless the model has control flow,
    /// custom operators or sizes that depend on data, or needs a [variant](crate::Model::compile).
    ///
    /// # Errors
    /// As [`Session::run`]. `outputs` is then empty.
    pub fn run_into<N: AsRef<str>, I: AsInput>(
        &mut self,
        inputs: impl AsRef<[(N, I)]>,
        outputs: &mut Outputs,
    ) -> Result<()> {
        let inputs = inputs.as_ref();
        let outcome = self.compute(inputs.len(), &|position| entry(&inputs[position]), outputs);
        outcome.inspect_err(|_| outputs.values.clear())
    }

    fn compute(&mut self, count: usize, get: Getter<'_, '_>, outputs: &mut Outputs) -> Result<()> {
        self.start_clock();
        let ports = &self.dispatcher.program.model().outputs;
        outputs.ports.clone_from(ports);
        outputs.values.resize(ports.len(), Data::Absent);
        self.staging.resize_with(ports.len(), Stored::default);
        self.state.entries().iter().for_each(|entry| outputs.values[entry.pair.output] = Data::Absent);

        self.exchange(outputs);
        let outcome = self.run_resident(count, get).and_then(|has_run| match has_run {
            true => Ok(None),
            false => self.run_from_host(count, get),
        });
        if let Ok(None) = outcome {
            let is_state = |position| self.state.entries().iter().any(|entry| entry.pair.output == position);
            for (position, value) in outputs.values.iter_mut().enumerate() {
                if !matches!(value, Data::Tensor(_)) && !is_state(position) {
                    *value = Data::Tensor(Tensor::scalar(false));
                }
            }
        }
        self.exchange(outputs);
        outcome?.into_iter().for_each(|assembled| outputs.values = assembled);
        Ok(())
    }

    /// Runs whichever variant serves the inputs. Gives the outputs, unless they are all tensors and have been staged.
    fn run_from_host(&mut self, count: usize, get: Getter<'_, '_>) -> Result<Option<Vec<Data>>> {
        self.state.unload()?;
        let (given, staging, limits) =
            (Given { count, get, state: self.state.entries() }, &mut self.staging, &self.limits);
        let mut assembled: Option<Vec<Data>> =
            self.dispatcher.dispatch(&given, limits, |variant, runner, inputs| {
                let outer = Sizes::default();
                let Some(imported) = variant.imported.as_ref().filter(|imported| !imported.is_plain()) else {
                    return runner.execute(&|at| Operand::Host(inputs(at)), staging, &outer, limits).map(|()| None);
                };
                let values =
                    imported.assemble_outputs(runner.call(inputs, variant.outputs, &outer, limits)?, limits)?;
                Ok(Some(values.into_iter().map(crate::data::from_onnx).collect()))
            })?;
        let next = self.state.entries().iter().map(|entry| match &mut assembled {
            None => Ok(std::mem::take(&mut self.staging[entry.pair.output]).into_host()),
            Some(values) => match std::mem::replace(&mut values[entry.pair.output], Data::Absent) {
                Data::Tensor(tensor) => Ok(tensor.0),
                _ => bail!(Input, "the output that feeds {:?} is no tensor", entry.name),
            },
        });
        let next = next.collect::<Result<_>>()?;
        self.state.replace(next);
        self.count_detour();
        Ok(assembled)
    }

    /// Swaps the tensors that results are wanted in with the placeholders.
    fn exchange(&mut self, outputs: &mut Outputs) {
        for pair in outputs.values.iter_mut().zip(&mut self.staging) {
            if let (Data::Tensor(tensor), Stored::Host(staged)) = pair {
                std::mem::swap(&mut tensor.0, staged);
            }
        }
    }

    /// Runs once and describes each step. Then, if `timed_runs` is not zero, times the steps over that many more runs.
    ///
    /// State is read, and left as it is.
    ///
    /// # Errors
    /// As [`Session::run`].
    pub fn explain<N: AsRef<str>, I: AsInput>(
        &mut self,
        inputs: impl AsRef<[(N, I)]>,
        timed_runs: usize,
    ) -> Result<Explanation> {
        inspect(self, inputs, timed_runs).map(|(explanation, _)| explanation)
    }

    /// Gives up on any later run that takes longer than `timeout`. The clock is read between kernels.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Has later runs watch `token`, in place of any other.
    pub fn set_cancel_token(&mut self, token: Option<CancelToken>) {
        self.limits.cancel = token.map(|token| token.0);
    }

    fn start_clock(&mut self) {
        self.limits.deadline = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// The bytes that it holds for intermediate results, which is about what its largest run has needed.
    pub fn memory_bytes(&self) -> usize {
        self.dispatcher.memory()
    }

    /// Gives that memory back, as after one unusually large run. The next run takes what it needs. State is kept.
    pub fn release_memory(&mut self) {
        self.dispatcher.release_memory();
        self.staging.clear();
    }
}

fn entry<N: AsRef<str>, I: AsInput>((name, input): &(N, I)) -> (&str, Input<'_>) {
    (name.as_ref(), input.as_input())
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("program", self.program()).finish_non_exhaustive()
    }
}
