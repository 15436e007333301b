//! A compiled model, and the variants of it that some inputs need.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use frit_compiler::state::{CachePlan, FedBack};
use frit_compiler::{Backend, Executable, Lru, Options};
use frit_formats::onnx::{Import, Imported, Needs, Specialization};
use frit_ir::{Graph, Limits, Op, TensorType};

use crate::model::Source;
use crate::reference::Reference;
use crate::{Axis, Device, ErrorKind, Model, Port, Profile, Result, Session};
use frit_cpu::machine_memory;

/// How many variants a program keeps.
const VARIANTS: usize = 32;

/// The model, compiled for the inputs that fit some pins.
pub(crate) struct Variant {
    /// How the model's values map to the executable's tensors. A graph's are the same.
    pub imported: Option<Imported>,
    pub executable: Arc<dyn Executable>,
    /// What it assumes of the inputs.
    pub pins: Specialization,
    /// The number of tensors that it gives.
    pub outputs: usize,
    /// Their types.
    pub output_types: Vec<TensorType>,
    /// The number of operators before any were fused.
    pub nodes: usize,
    /// The number of tensors that it takes.
    pub inputs: usize,
    /// How it takes state, if it grows some in place.
    pub cache_plan: Option<Arc<CachePlan>>,
}

/// What a variant is compiled for.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub pins: Specialization,
    /// The session's state.
    pub fed_back: Vec<FedBack>,
}

/// What compiling with some pins comes to.
#[derive(Clone)]
pub(crate) enum Outcome {
    Ready(Arc<Variant>),
    Needs(Needs),
}

struct Compiled {
    model: Model,
    device: Device,
    profile: Profile,
    backend: Option<Box<dyn Backend>>,
    /// The variant for all ordinary inputs, if there is one.
    general: Option<Arc<Variant>>,
    /// The others.
    variants: Mutex<Lru<(Request, Result<Outcome>)>>,
}

/// A model that is ready to run. Clones share one copy of the weights, and can be sent to other threads.
#[derive(Clone)]
pub struct Program(Arc<Compiled>);

/// As [`Model::compile`], but gives up once `timeout` has passed.
pub fn compile_within(model: &Model, device: Device, profile: Profile, timeout: Option<Duration>) -> Result<Program> {
    let backend = device.backend(&profile)?;
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    Program::with_backend(model.clone(), device, backend, profile, deadline)
}

/// What loads the variants of `program`. The reference interpreter has none.
pub fn backend(program: &Program) -> Option<&dyn Backend> {
    program.0.backend.as_deref()
}

impl Program {
    pub(crate) fn with_backend(
        model: Model,
        device: Device,
        backend: Option<Box<dyn Backend>>,
        mut profile: Profile,
        deadline: Option<Instant>,
    ) -> Result<Self> {
        profile.threads = Some(profile.thread_count()?);
        profile.memory_limit =
            profile.memory_limit.or_else(|| backend.as_ref()?.memory_bytes()).or_else(machine_memory);
        let limits = Limits { memory: profile.memory_limit, deadline, ..Limits::default() };
        let is_onnx = matches!(model.source, Source::Onnx(_));
        let mut compiled = Compiled { model, device, profile, backend, general: None, variants: Mutex::default() };
        let is_open =
            |port: &Port| port.shape().is_none_or(|shape| shape.iter().any(|axis| !matches!(axis, Axis::Fixed(_))));
        compiled.general = match compiled.variant(&Request::default(), &limits) {
            Ok(Outcome::Ready(variant)) => {
                Some(variant).filter(|variant| variant.imported.iter().all(Imported::is_plain))
            }
            Ok(Outcome::Needs(_)) => None,
            // What the importer assumed of open sizes may be to blame, and real ones will tell.
            Err(error)
                if error.kind() == ErrorKind::Shape && is_onnx && compiled.model.inputs().iter().any(is_open) =>
            {
                None
            }
            Err(error) => return Err(error),
        };
        Ok(Self(Arc::new(compiled)))
    }

    /// New memory to run it in. Make one for each thread.
    pub fn session(&self) -> Session {
        Session::new(self.clone())
    }

    /// The model that it was compiled from.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// The model's outputs, with the lengths and names of axes that it leaves open and that Frit has inferred.
    pub fn outputs(&self) -> Vec<Port> {
        let model = self.model();
        let Some(general) = self.general() else { return model.outputs().to_vec() };
        model.outputs().iter().zip(&general.output_types).map(|(port, ty)| port.refined(ty, model.inputs())).collect()
    }

    /// Where it runs.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The profile that it was compiled with, with this machine's values in place of the defaults.
    pub fn profile(&self) -> &Profile {
        &self.0.profile
    }

    pub(crate) fn general(&self) -> Option<&Arc<Variant>> {
        self.0.general.as_ref()
    }

    pub(crate) fn variant(&self, request: &Request, limits: &Limits) -> Result<Outcome> {
        self.0.variant(request, limits)
    }
}

impl Compiled {
    fn variant(&self, request: &Request, limits: &Limits) -> Result<Outcome> {
        let variants = || self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        let mut known = variants();
        if known.touch(|(other, _)| other == request).is_some() {
            return known[0].1.clone();
        }
        // Other sessions go on meanwhile. Two that want the same variant both compile it.
        drop(known);
        tracing::debug!(?request, "compiling");
        let outcome = match &self.model.source {
            Source::Graph(graph) => self.load(graph, None, request, limits),
            Source::Onnx(onnx) => {
                onnx.import(&request.pins, &self.model.operators, limits).and_then(|import| match import {
                    Import::Ready(mut imported) => {
                        let graph = Arc::new(std::mem::take(&mut imported.graph));
                        self.load(&graph, Some(imported), request, limits)
                    }
                    Import::Needs(needs) => Ok(Outcome::Needs(needs)),
                })
            }
        };
        if outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Shape) {
            variants().insert((request.clone(), outcome.clone()), VARIANTS);
        }
        outcome
    }

    fn load(
        &self,
        graph: &Arc<Graph>,
        imported: Option<Imported>,
        request: &Request,
        limits: &Limits,
    ) -> Result<Outcome> {
        let mut cache_plan = None;
        let executable = match &self.backend {
            Some(backend) => {
                let options = Options { fusion: self.profile.fusion, limits: limits.clone(), ..Options::default() };
                let program = frit_compiler::compile_with_state(graph, &**backend, &options, &request.fed_back)?;
                cache_plan.clone_from(&program.cache_plan);
                match &self.general {
                    Some(general) if cache_plan.is_none() && !request.fed_back.is_empty() => {
                        return Ok(Outcome::Ready(Arc::clone(general)));
                    }
                    _ => backend.load(program, limits)?,
                }
            }
            None => Arc::new(Reference(Arc::clone(graph))),
        };
        let nodes = graph.nodes().filter(|node| !matches!(node.op, Op::Input(_) | Op::Constant(_))).count();
        Ok(Outcome::Ready(Arc::new(Variant {
            imported,
            executable,
            pins: request.pins.clone(),
            outputs: graph.outputs().len(),
            output_types: graph.outputs().iter().map(|port| graph.ty(port.value).clone()).collect(),
            nodes,
            inputs: graph.inputs().len(),
            cache_plan,
        })))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program")
            .field("device", &self.0.device)
            .field("profile", &self.0.profile)
            .finish_non_exhaustive()
    }
}
