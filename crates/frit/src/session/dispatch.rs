//! Matches a run's inputs with the model's, and finds the variant that serves them.

use std::collections::HashMap;
use std::sync::Arc;

use frit_compiler::state::Entry;
use frit_compiler::{Inputs, Lru, Runner, TensorRef};
use frit_formats::onnx::OnnxModel;
use frit_ir::{Limits, bail, ensure, error};

use crate::data::sealed::Input;
use crate::model::Source;
use crate::port::names;
use crate::program::{Outcome, Request, Variant};
use crate::{Error, ErrorKind, Program, Result, TensorView};

/// How many variants a session keeps memory for.
const RUNNERS: usize = 4;

/// Gives each of the caller's inputs, with its name.
pub(super) type Getter<'call, 'a> = &'call dyn Fn(usize) -> (&'a str, Input<'a>);

/// The caller's inputs, followed by the session's state.
pub(super) struct Given<'call, 'a> {
    pub count: usize,
    pub get: Getter<'call, 'a>,
    pub state: &'call [Entry],
}

impl Given<'_, '_> {
    fn len(&self) -> usize {
        self.count + self.state.len()
    }

    fn get(&self, position: usize) -> (&str, Input<'_>) {
        match position.checked_sub(self.count) {
            Some(at) => {
                // Matching inputs with ports looks only at names, types and shapes.
                let entry = &self.state[at];
                let view = entry.on_host().map_or_else(|| TensorView::of_numbers(entry.outline()), TensorView::of);
                (&entry.name, Input::Tensor(view))
            }
            None => (self.get)(position),
        }
    }
}

pub(super) struct Dispatcher {
    pub program: Program,
    /// The position of each of the model's inputs, with the overridable ones last.
    positions: HashMap<String, usize>,
    /// For each of those, which of the given inputs it is in this run.
    sources: Vec<Option<usize>>,
    runners: Lru<(Arc<Variant>, Box<dyn Runner>)>,
}

impl Dispatcher {
    pub fn new(program: Program) -> Self {
        let ports = program.model().inputs().iter().chain(program.model().overridable_inputs());
        let sources = ports.clone().map(|_| None).collect();
        let positions = ports.enumerate().map(|(position, port)| (port.name().to_owned(), position)).collect();
        Self { program, positions, sources, runners: Lru::default() }
    }

    pub fn memory(&self) -> usize {
        self.runners.iter().map(|(_, runner)| runner.memory()).sum()
    }

    pub fn release_memory(&mut self) {
        self.runners.clear();
    }

    /// Calls `action` with a variant that takes ordinary inputs as they were matched.
    pub fn dispatch_to<T>(
        &mut self,
        variant: &Arc<Variant>,
        given: &Given<'_, '_>,
        action: impl FnOnce(&Variant, &mut dyn Runner, Inputs<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        action(variant, runner(&mut self.runners, variant), &|position| ordinary(&self.sources, given, position))
    }

    /// Calls `action` with the most general variant whose assumptions about sizes the inputs meet.
    pub fn dispatch<T>(
        &mut self,
        given: &Given<'_, '_>,
        limits: &Limits,
        mut action: impl FnMut(&Variant, &mut dyn Runner, Inputs<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        limits.check_time()?;
        let is_ordinary = self.match_inputs(given)?;
        let mut failure = None;
        if let Some(variant) = self.program.general().filter(|_| is_ordinary).cloned() {
            match self.dispatch_to(&variant, given, &mut action) {
                Err(error)
                    if error.kind() == ErrorKind::Shape && matches!(self.program.model().source, Source::Onnx(_)) =>
                {
                    failure = Some((variant, error));
                }
                outcome => return outcome,
            }
        }
        match self.program.model().source.clone() {
            Source::Onnx(onnx) => self.specialize(&onnx, failure, given, limits, &mut action),
            Source::Graph(_) => bail!(Input, "a graph's inputs must all be tensors"),
        }
    }

    /// The runner of the variant for ordinary inputs, if these are such, and which of them each of its inputs is.
    #[cfg(feature = "gpu")]
    pub fn general_runner(&mut self, given: &Given<'_, '_>) -> Result<Option<(&mut dyn Runner, Vec<usize>)>> {
        let is_ordinary = self.match_inputs(given)?;
        let general = self.program.general().filter(|_| is_ordinary);
        Ok(general
            .map(|variant| (runner(&mut self.runners, variant), self.sources.iter().flatten().copied().collect())))
    }

    /// The runner that was used last.
    #[cfg(feature = "gpu")]
    pub fn last_runner(&mut self) -> Option<&mut dyn Runner> {
        self.runners.first_mut().map(|(_, runner)| &mut **runner)
    }

    /// Fills in `sources`, and says whether the inputs are tensors for just the ports that have no default.
    pub fn match_inputs(&mut self, given: &Given<'_, '_>) -> Result<bool> {
        let (ports, mut is_ordinary) = (self.program.model().inputs(), true);
        self.sources.fill(None);
        for source in 0..given.len() {
            let (name, input) = given.get(source);
            let unknown = || error!(Input, "the model has no input {name:?}; its inputs are {}", names(ports));
            let position = *self.positions.get(name).ok_or_else(unknown)?;
            let clash = if source < given.count { "twice" } else { "although the session keeps it as state" };
            ensure!(self.sources[position].replace(source).is_none(), Input, "input {name:?} is given {clash}");
            match (input, ports.get(position)) {
                (Input::Tensor(tensor), Some(port)) => port.check(tensor)?,
                _ => is_ordinary = false,
            }
        }
        for (port, _) in ports.iter().zip(&self.sources).filter(|(_, source)| source.is_none()) {
            ensure!(port.is_optional(), Input, "input {:?} is missing; it must be {}", port.name(), port.0.declared);
            is_ordinary = false;
        }
        Ok(is_ordinary)
    }

    /// Gives up one assumption after another, until a variant runs or none is left. `failure` is the general variant's.
    fn specialize<T>(
        &mut self,
        onnx: &OnnxModel,
        failure: Option<(Arc<Variant>, Error)>,
        given: &Given<'_, '_>,
        limits: &Limits,
        action: &mut impl FnMut(&Variant, &mut dyn Runner, Inputs<'_, '_>) -> Result<T>,
    ) -> Result<T> {
        let values: Vec<_> = (0..given.len()).map(|source| given.get(source).1.to_onnx()).collect::<Result<_>>()?;
        let named: Vec<_> = values.iter().enumerate().map(|(source, value)| (given.get(source).0, value)).collect();
        let mut search = onnx.search(&named)?;
        if let Some((general, error)) = failure {
            search.recover(general.imported.as_ref(), error)?;
        }
        loop {
            match self.program.variant(&Request { pins: search.pins().clone(), fed_back: Vec::new() }, limits) {
                Ok(Outcome::Needs(more)) => search.meet(&more)?,
                Ok(Outcome::Ready(variant)) => {
                    let imported =
                        variant.imported.as_ref().ok_or_else(|| error!(Internal, "a variant was not imported"))?;
                    let runner = runner(&mut self.runners, &variant);
                    match imported
                        .with_inputs(&named, limits, |flat| action(&variant, runner, &|at| (&flat[at]).into()))
                    {
                        Err(error) => search.recover(Some(imported), error)?,
                        done => return done,
                    }
                }
                Err(error) => search.recover(None, error)?,
            }
        }
    }
}

fn ordinary<'a>(sources: &[Option<usize>], given: &'a Given<'_, '_>, position: usize) -> TensorRef<'a> {
    match sources[position].map(|source| given.get(source).1) {
        Some(Input::Tensor(view)) => view.0,
        _ => unreachable!("ordinary inputs are all tensors"),
    }
}

/// The runner for `variant`, moved to the front.
fn runner<'a>(runners: &'a mut Lru<(Arc<Variant>, Box<dyn Runner>)>, variant: &Arc<Variant>) -> &'a mut dyn Runner {
    if runners.touch(|(other, _)| Arc::ptr_eq(other, variant)).is_none() {
        runners.insert((Arc::clone(variant), Arc::clone(&variant.executable).runner()), RUNNERS);
    }
    &mut *runners[0].1
}
