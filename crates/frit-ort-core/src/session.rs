//! A model that is loaded, placed on a provider's device, and run from any number of threads.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, io};

use frit::{AsInput, DType, Data, Device, Model, Outputs, Port, Profile, Program, SessionPool, TensorView};

use crate::options::{SharedBytes, lock};
use crate::profiler::{Profiler, Span};
use crate::{CPU, Code, Error, Placement, Provider, Result, RunOptions, SessionOptions, Source};

/// A model before it is compiled.
pub struct Loaded {
    model: Model,
    /// The settings that come with the model.
    profile: Profile,
    event: &'static str,
    span: Span,
}

impl Loaded {
    /// Reads an ONNX model.
    ///
    /// # Errors
    /// When a file is missing, is no model, or does not fit the options.
    pub fn new(source: Source<'_>, options: &SessionOptions) -> Result<Self> {
        let (start, loader) = (Instant::now(), options.complete_loader());
        let (model, event) = match source {
            Source::Path(path) => (loader.open(path), "model_loading_uri"),
            Source::Bytes(bytes) => (loader.read(SharedBytes(bytes)), "model_loading_array"),
        };
        let model = model.map_err(|error| Error::blaming(&error, Code::InvalidProtobuf))?;
        Ok(Self { model, profile: Profile::default(), event, span: Span::since(start) })
    }

    /// A model that has been built, with its own settings.
    pub fn built(model: Model, profile: Profile) -> Self {
        Self { model, profile, event: "model_loading_uri", span: Span::since(Instant::now()) }
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Compiles for the first provider whose device opens, or for the CPU if there are none. `claim` may refuse a device.
    ///
    /// `warn` hears of each provider that is passed over, and of each setting that is ignored.
    ///
    /// # Errors
    /// When no provider serves, or the model can't be compiled.
    pub fn compile_on_first(
        &self,
        providers: &[Provider],
        options: &SessionOptions,
        claim: impl Fn(Device) -> frit::Result<()>,
        warn: &mut dyn FnMut(String),
    ) -> Result<Session> {
        let (cpu, mut passed_over) = ([Provider::named(CPU)], Vec::new());
        for provider in if providers.is_empty() { &cpu } else { providers } {
            let compile = |placement: Placement| {
                claim(placement.device)?;
                self.compile(placement, options, warn)
            };
            match provider.placement().and_then(compile) {
                Err(error) if error.code == Code::EpFail => passed_over.push(format!("{}: {error}", provider.name)),
                Err(error) => return Err(error),
                Ok(session) => {
                    passed_over.iter().for_each(|reason| warn(format!("using {} in place of {reason}", provider.name)));
                    return Ok(session);
                }
            }
        }
        Err(Error::new(Code::EpFail, format!("none of the providers can be used: {}", passed_over.join("; "))))
    }

    /// Compiles for one device.
    ///
    /// # Errors
    /// When the device does not open, or the model can't be compiled.
    pub fn compile(
        &self,
        placement: Placement,
        options: &SessionOptions,
        warn: &mut dyn FnMut(String),
    ) -> Result<Session> {
        let (start, mut profile) = (Instant::now(), self.profile.clone());
        placement.apply(&mut profile)?;
        options.apply(&mut profile);
        let program = self.model.compile(placement.device, profile);
        let program = program.map_err(|error| Error::blaming(&error, Code::InvalidGraph))?;
        let initialization = Span::since(start);

        options.ignored().chain(placement.ignored()).for_each(&mut *warn);
        // A session works without these two files.
        if let Some(path) = &options.optimized_model_path {
            let outcome = match self.save(path) {
                Ok(()) => "is the model as it was loaded".to_owned(),
                Err(cause) => format!("is not written: {cause}"),
            };
            warn(format!("Frit has no optimized form of ONNX, and {} {outcome}", path.display()));
        }
        let profiler = options.profile_prefix.as_deref().map(|prefix| Profiler::create(prefix, self.span.start));
        let mut profiler = profiler.and_then(|created| created.map_err(|error| warn(error.message)).ok());
        if let Some(profiler) = &mut profiler {
            profiler.record(self.event, self.span);
            profiler.record("session_initialization", initialization);
        }
        let profiling = profiler.map(|profiler| Profiling(Mutex::new(Some(profiler)), self.span.epoch_nanos()));
        Ok(Session::new(program, placement, profiling, options.flushes_subnormals()))
    }

    /// Writes the model's files, so that a program finds a model where it expects the optimized one.
    fn save(&self, path: &Path) -> io::Result<()> {
        let parts = self.model.to_parts().filter(|_| path.extension().is_none_or(|extension| extension != "ort"));
        let Some((model, mut external)) = parts else {
            return Err(io::Error::other("only an ONNX model can be saved, and only as ONNX"));
        };
        let write_beside = |(name, contents): (&Path, &[u8])| {
            let file = path.with_file_name(name);
            match fs::read(&file) {
                Ok(present) if present == contents => Ok(()),
                Ok(_) => Err(io::Error::other(format!("{} holds other data", file.display()))),
                Err(_) => file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&file, contents)),
            }
        };
        external.try_for_each(write_beside).and_then(|()| fs::write(path, model))
    }
}

/// The profile until it is ended, and when it began.
struct Profiling(Mutex<Option<Profiler>>, u64);

impl Drop for Profiling {
    fn drop(&mut self) {
        // No caller is left to hear of a failure.
        let _ = lock(&self.0).take().map(Profiler::finish);
    }
}

/// ONNX Runtime's `InferenceSession`.
pub struct Session {
    pool: SessionPool,
    placement: Placement,
    outputs: Vec<Port>,
    output_positions: HashMap<String, usize>,
    /// The names of the inputs of rank zero.
    scalars: Vec<String>,
    profiling: Option<Profiling>,
    flushes_subnormals: bool,
}

impl Session {
    fn new(program: Program, placement: Placement, profiling: Option<Profiling>, flushes_subnormals: bool) -> Self {
        let (model, outputs) = (program.model(), program.outputs());
        let name = |port: &Port| port.name().to_owned();
        let inputs = model.inputs().iter().chain(model.overridable_inputs());
        let scalars = inputs.filter(|port| port.shape().is_some_and(|axes| axes.is_empty())).map(name).collect();
        let output_positions = outputs.iter().map(name).zip(0..).collect();
        Self {
            pool: SessionPool::new(program),
            placement,
            outputs,
            output_positions,
            scalars,
            profiling,
            flushes_subnormals,
        }
    }

    /// The same session compiled again, with no lock of this one's and so with no profile. It serves a forked child.
    ///
    /// # Errors
    /// When the device or memory fails.
    pub fn recompiled(&self) -> Result<Self> {
        let old = self.program();
        Ok(Self::new(
            old.model().compile(old.device(), old.profile().clone())?,
            self.placement.clone(),
            None,
            self.flushes_subnormals,
        ))
    }

    /// What it runs.
    pub fn program(&self) -> &Program {
        self.pool.program()
    }

    /// Where it runs.
    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The outputs, with their inferred shapes.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// Which output has this name.
    ///
    /// # Errors
    /// When none has.
    pub fn output_position(&self, name: &str) -> Result<usize> {
        self.output_positions.get(name).copied().ok_or_else(|| unknown("output", name, &self.outputs))
    }

    /// The input with this name.
    ///
    /// # Errors
    /// When there is none.
    pub fn input(&self, name: &str) -> Result<&Port> {
        let model = self.program().model();
        let found = model.inputs().iter().chain(model.overridable_inputs()).find(|port| port.name() == name);
        found.ok_or_else(|| unknown("input", name, model.inputs()))
    }

    /// Whether an input of this shape stands for a scalar, as one element of any rank does.
    pub fn takes_as_scalar(&self, name: &str, shape: &[usize]) -> bool {
        !shape.is_empty() && shape.iter().all(|&length| length == 1) && self.scalars.iter().any(|input| input == name)
    }

    /// A tensor of numbers as the input called `name` takes it.
    ///
    /// # Errors
    /// When it holds strings and would have to change.
    pub fn as_declared<'a>(&self, name: &str, view: TensorView<'a>) -> Result<TensorView<'a>> {
        let is_scalar = self.takes_as_scalar(name, view.shape());
        Ok(if is_scalar { TensorView::from_bytes(view.dtype(), &[], view.bytes())? } else { view })
    }

    /// Whether every output is a tensor of numbers, and so can stay on a GPU.
    pub fn gives_only_numbers(&self) -> bool {
        let is_other = |port: &Port| port.is_sequence() || port.is_optional() || port.key_dtype().is_some();
        !self.outputs.iter().any(|port| is_other(port) || port.dtype() == Some(DType::String))
    }

    /// Computes every output from tensors of numbers, which are read in place.
    ///
    /// # Errors
    /// As [`frit::Session::run`].
    pub fn run_in_place(
        &self,
        mut inputs: Vec<(&str, TensorView<'_>)>,
        options: Option<&RunOptions>,
    ) -> Result<Outputs> {
        for (name, view) in &mut inputs {
            *view = self.as_declared(name, *view)?;
        }
        self.run_on_host(&inputs, options)
    }

    /// Computes every output from values of any kind.
    ///
    /// # Errors
    /// As [`frit::Session::run`].
    pub fn run(&self, mut inputs: Vec<(&str, Data)>, options: Option<&RunOptions>) -> Result<Outputs> {
        for (name, data) in &mut inputs {
            if let Data::Tensor(tensor) = data
                && self.takes_as_scalar(name, tensor.shape())
            {
                *tensor = tensor.reshape(&[])?;
            }
        }
        self.run_on_host(&inputs, options)
    }

    fn run_on_host(&self, inputs: &[(&str, impl AsInput)], options: Option<&RunOptions>) -> Result<Outputs> {
        let outputs = self.run_with(options, |session| session.run(inputs))?;
        if self.with_profiler(|_| ()).is_some() {
            // Timing the steps puts a barrier after each, so it takes runs of its own.
            let start = Instant::now();
            let explanation = self.in_session(options, |session| session.explain(inputs, 1))?;
            self.with_profiler(|profiler| {
                profiler.record("step_timing", Span::since(start));
                profiler.record_steps(&explanation.steps, self.placement.provider(), start);
            });
        }
        Ok(outputs)
    }

    /// Has `run` do one run, in a session that no other thread has.
    ///
    /// # Errors
    /// Those of `run`.
    pub fn run_with<T>(
        &self,
        options: Option<&RunOptions>,
        run: impl FnOnce(&mut frit::Session) -> frit::Result<T>,
    ) -> Result<T> {
        let start = self.profiling.is_some().then(Instant::now);
        let outcome = self.in_session(options, run);
        start.and_then(|start| self.with_profiler(|profiler| profiler.record("model_run", Span::since(start))));
        outcome
    }

    fn in_session<T>(
        &self,
        options: Option<&RunOptions>,
        work: impl FnOnce(&mut frit::Session) -> frit::Result<T>,
    ) -> Result<T> {
        let outcome = self.pool.with_session(|session| {
            session.set_cancel_token(options.map(RunOptions::token));
            if self.flushes_subnormals { frit_simd::flushing_subnormals(|| work(session)) } else { work(session) }
        });
        if options.is_some_and(RunOptions::shrinks_arena) {
            self.pool.release_memory();
        }
        Ok(outcome?)
    }

    fn with_profiler<T>(&self, action: impl FnOnce(&mut Profiler) -> T) -> Option<T> {
        lock(&self.profiling.as_ref()?.0).as_mut().map(action)
    }

    /// Writes the profile and gives its path, unless none is being recorded.
    ///
    /// # Errors
    /// When the file can't be written.
    pub fn end_profiling(&self) -> Result<Option<PathBuf>> {
        self.profiling.as_ref().and_then(|profiling| lock(&profiling.0).take()).map(Profiler::finish).transpose()
    }

    /// The nanoseconds from 1970 to the profile's start, or 0.
    pub fn profiling_start(&self) -> u64 {
        self.profiling.as_ref().map_or(0, |profiling| profiling.1)
    }
}

fn unknown(role: &str, name: &str, ports: &[Port]) -> Error {
    const SHOWN: usize = 12;
    let names: Vec<_> = ports.iter().take(SHOWN).map(|port| format!("{:?}", port.name())).collect();
    let more = if ports.len() > SHOWN { format!(" and {} more", ports.len() - SHOWN) } else { String::new() };
    let names = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    Error::invalid(format!("the model has no {role} {name:?}; its {role}s are {names}{more}"))
}
