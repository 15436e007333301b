//! Running a program.

mod dispatch;
mod inside;
#[cfg(feature = "gpu")]
mod on_device;
#[cfg(feature = "gpu")]
mod resident;
mod state;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use frit_compiler::{Inputs, Runner};
use frit_ir::{Limits, Sizes};

use crate::data::sealed::Input;
use crate::program::Variant;
use crate::{AsInput, Data, ErrorKind, Explanation, Outputs, Program, Result, Tensor};
use dispatch::{Dispatcher, Getter, Given};
pub use inside::{Lowered, inspect, lowered};
#[cfg(feature = "gpu")]
pub use on_device::repeat_on_device;
use state::State;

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
    states: Vec<State>,
    /// Once it has been looked for, the variant that grows some of the state in place.
    growing: Option<Option<Arc<Variant>>>,
    /// The sizes of that variant's run.
    sizes: Sizes,
    /// Where the device writes the outputs. Between runs, these are placeholders.
    staging: Vec<frit_ir::Tensor>,
    limits: Limits,
    timeout: Option<Duration>,
}

impl Session {
    pub(crate) fn new(program: Program) -> Self {
        let limits = Limits { memory: program.profile().memory_limit, ..Limits::default() };
        Self {
            dispatcher: Dispatcher::new(program),
            states: Vec::new(),
            growing: None,
            sizes: Sizes::default(),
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
        let direct = self.make_room(count, get)?;
        #[cfg(feature = "gpu")]
        let direct = if direct.is_some() { direct } else { self.resident_variant(count, get)? };
        if let Some(variant) = direct {
            match self.attempt(Some(&variant), count, get, outputs) {
                // The inputs need a variant, and those take their state packed, from the host.
                Err(error) if error.kind() == ErrorKind::Shape => {}
                outcome => return outcome,
            }
        }
        self.states.iter_mut().try_for_each(State::pack)?;
        self.attempt(None, count, get, outputs)
    }

    /// Runs a variant that takes the state as it is kept, or else whichever serves the inputs.
    fn attempt(
        &mut self,
        direct: Option<&Arc<Variant>>,
        count: usize,
        get: Getter<'_, '_>,
        outputs: &mut Outputs,
    ) -> Result<()> {
        let ports = &self.dispatcher.program.model().outputs;
        outputs.ports.clone_from(ports);
        outputs.values.resize(ports.len(), Data::Absent);
        self.states.iter().for_each(|state| outputs.values[state.output] = Data::Absent);
        self.staging.resize_with(ports.len(), || frit_ir::Tensor::scalar(false));

        #[cfg(feature = "gpu")]
        let mut lent = match direct {
            Some(_) => resident::Lent::borrow(&mut self.states, self.dispatcher.program.device())?,
            None => resident::Lent::default(),
        };
        self.exchange(outputs);
        let (given, staging, limits) = (Given { count, get, states: &self.states }, &mut self.staging, &self.limits);
        let run = |variant: &Variant, runner: &mut dyn Runner, inputs: Inputs<'_, '_>| {
            let Some(imported) = variant.imported.as_ref().filter(|imported| !imported.is_plain()) else {
                #[cfg(feature = "gpu")]
                return lent.run(runner, inputs, staging, limits).map(|()| None);
                #[cfg(not(feature = "gpu"))]
                return runner.run(inputs, staging, limits).map(|()| None);
            };
            let mut flat = vec![frit_ir::Tensor::scalar(false); variant.outputs];
            runner.run(inputs, &mut flat, limits)?;
            imported.assemble_outputs(flat, limits).map(Some)
        };
        let assembled = match direct {
            Some(variant) => self.dispatcher.dispatch_to(variant, &given, run),
            None => self.dispatcher.dispatch(&given, limits, run),
        };
        #[cfg(feature = "gpu")]
        lent.give_back(&mut self.states);
        if let Ok(None) = assembled {
            for (position, value) in outputs.values.iter_mut().enumerate() {
                if !matches!(value, Data::Tensor(_)) && self.states.iter().all(|state| state.output != position) {
                    *value = Data::Tensor(Tensor::scalar(false));
                }
            }
        }
        self.exchange(outputs);
        if let Some(values) = assembled? {
            outputs.values = values.into_iter().map(crate::data::from_onnx).collect();
            self.states.iter_mut().try_for_each(|state| state.take_next(outputs))?;
        }
        self.states.iter_mut().for_each(|state| state.advance(outputs));
        Ok(())
    }

    /// Swaps the tensors that results are wanted in with the placeholders.
    fn exchange(&mut self, outputs: &mut Outputs) {
        for (value, staged) in outputs.values.iter_mut().zip(&mut self.staging) {
            if let Data::Tensor(tensor) = value {
                std::mem::swap(&mut tensor.0, staged);
            }
        }
        self.states.iter_mut().for_each(|state| std::mem::swap(&mut self.staging[state.output], state.destination()));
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
