//! Outputs that come back as inputs, such as a KV cache.

use std::sync::Arc;

use frit_compiler::state::{FedBack, State, Stateful};
use frit_ir::{ensure, error};

use super::dispatch::{Getter, Given};
use crate::port::names;
use crate::program::{Outcome, Request, Variant, backend};
use crate::{ErrorKind, Port, Result, Session, Tensor};

/// After this many runs in a row whose caches could not grow in place, a session stops trying.
const MOST_DETOURS: usize = 3;

/// How a session runs with its state on the device.
#[derive(Default)]
pub(super) struct Resident {
    /// The variant that takes the state there, once it has been looked for.
    variant: Option<Option<Arc<Variant>>>,
    /// How many runs in a row it has refused, though they were valid.
    detours: usize,
}

impl Session {
    /// Keeps `output` in the session, and feeds it to `input` in the next run. The first run gets `initial`.
    ///
    /// Where the output is the input with more rows, as a KV cache is, a run writes only the new ones. On a GPU, state
    /// stays in the GPU's memory.
    ///
    /// Runs then neither take that input nor give that output. Calling this again for the same input starts afresh.
    ///
    /// # Errors
    /// When the model has no such tensors, `initial` does not fit the input, or the output already feeds another input.
    pub fn feed_back(&mut self, output: &str, input: &str, initial: Tensor) -> Result<()> {
        let model = self.program().model();
        let find = |ports: &[Port], name: &str, role: &str| {
            let position = ports.iter().position(|port| port.name() == name);
            position.ok_or_else(|| error!(Input, "the model has no {role} {name:?}; its {role}s are {}", names(ports)))
        };
        let (from, to) = (find(model.outputs(), output, "output")?, find(model.inputs(), input, "input")?);
        model.inputs()[to].check(initial.view())?;
        let port = &model.outputs()[from];
        let fits = !port.is_sequence() && port.dtype().is_none_or(|dtype| dtype == initial.dtype());
        ensure!(fits, Input, "output {port} can't feed input {}", model.inputs()[to]);
        let taken = self.state.entries().iter().any(|entry| entry.pair.output == from && entry.pair.input != to);
        ensure!(!taken, Input, "output {output:?} already feeds another input");
        self.resident = Resident::default();
        self.state.insert(FedBack { input: to, output: from }, input.into(), initial.0)
    }

    /// What the next run will get for an input that is [fed back](Session::feed_back).
    ///
    /// # Errors
    /// When no output feeds that input.
    pub fn state(&self, input: &str) -> Result<Tensor> {
        let entry = self.state.entries().iter().find(|entry| *entry.name == *input);
        self.state.value(entry.ok_or_else(|| error!(Input, "no output is fed back to {input:?}"))?).map(Tensor)
    }

    /// Runs with the state where the device keeps it. Gives false, and changes nothing, if these inputs need it on the host.
    pub(super) fn run_resident(&mut self, count: usize, get: Getter<'_, '_>) -> Result<bool> {
        let Some(variant) = self.resident_variant()? else { return Ok(false) };
        let program = self.program().clone();
        let is_ordinary = self.dispatcher.match_inputs(&Given { count, get, state: self.state.entries() })?;
        let Some(backend) = backend(&program).filter(|_| is_ordinary) else { return Ok(false) };
        self.limits.check_time()?;
        let plan = variant.cache_plan.as_deref();
        let outcome = self.dispatcher.dispatch_to(&variant, &Given { count, get, state: &[] }, |_, runner, inputs| {
            State::run(&mut self.state, Stateful { backend, plan, runner }, inputs, &mut self.staging, &self.limits)
        });
        match outcome {
            Err(error) if error.kind() == ErrorKind::Shape || error.kind() == ErrorKind::Input && plan.is_some() => {
                tracing::debug!("the state passes through the host, because {error}");
                Ok(false)
            }
            outcome => outcome.map(|()| self.resident.detours = 0).map(|()| true),
        }
    }

    /// Notes a valid run that [`Session::run_resident`] refused.
    pub(super) fn count_detour(&mut self) {
        self.resident.detours += 1;
        if self.resident.detours == MOST_DETOURS && matches!(self.resident.variant, Some(Some(_))) {
            self.resident.variant = Some(self.program().general().cloned());
        }
    }

    fn resident_variant(&mut self) -> Result<Option<Arc<Variant>>> {
        let program = &self.dispatcher.program;
        if self.resident.variant.is_none() && !self.state.entries().is_empty() {
            let mut variant = backend(program).and(program.general()).cloned();
            let fed_back = self.state.entries().iter().map(|entry| entry.pair).collect();
            if variant.is_some()
                && let Outcome::Ready(own) =
                    program.variant(&Request { fed_back, ..Request::default() }, &self.limits)?
            {
                variant = Some(own);
            }
            self.resident.variant = Some(variant);
        }
        Ok(self.resident.variant.clone().flatten())
    }
}
