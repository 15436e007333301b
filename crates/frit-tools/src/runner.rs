//! A model that is ready to run, under the settings that a front end was given.

use std::path::Path;
use std::time::{Duration, Instant};

use frit_formats::onnx::{CustomOperators, Import, Needs, OnnxModel};
use frit_ir::{ErrorKind, Limits, Result, ensure};

use crate::{Port, Value};

/// How to compile and run.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The most bytes that a run may take.
    pub memory_limit: Option<usize>,
    /// How long a run may take.
    pub timeout: Option<Duration>,
}

/// A model and a session of it.
pub struct Runner {
    model: OnnxModel,
    settings: Settings,
}

impl Runner {
    /// Opens a model.
    pub fn open(path: &Path, settings: &Settings) -> Result<Self> {
        let model = OnnxModel::open(path)?;
        model.check_operators(&CustomOperators::default())?;
        Ok(Self { model, settings: settings.clone() })
    }

    /// The inputs that have no initializer.
    pub fn inputs(&self) -> &[Port] {
        self.model.inputs()
    }

    /// The input of this name, even if it has an initializer.
    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs().iter().chain(self.model.overridable_inputs()).find(|port| port.name == name)
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        self.model.outputs()
    }

    /// The bound on what is read or made for a run.
    pub fn limits(&self) -> Limits {
        Limits { memory: self.settings.memory_limit, ..Limits::default() }
    }

    /// The outputs for these inputs, in order.
    pub fn run(&mut self, inputs: &[(String, Value)]) -> Result<Vec<Value>> {
        let inputs: Vec<_> = inputs.iter().map(|(name, value)| (name.as_str(), value)).collect();
        let limits = Limits { deadline: self.settings.timeout.map(|time| Instant::now() + time), ..self.limits() };
        let (mut needs, mut first_error) = (Needs::default(), None);
        loop {
            let pins = self.model.pins(&needs, &inputs)?;
            let imported = match self.model.import(&pins, &CustomOperators::default(), &limits)? {
                Import::Ready(imported) => imported,
                Import::Needs(more) => {
                    ensure!(needs.merge(&more), Internal, "the importer asks for what it already has: {more:?}");
                    continue;
                }
            };
            imported.graph.verify()?;
            match frit_ir::eval::evaluate(&imported.graph, &imported.flatten_inputs(&inputs)?, &limits) {
                Ok(outputs) => return imported.assemble_outputs(outputs),
                Err(error) if error.kind() == ErrorKind::Shape && needs.escalate() => {
                    _ = first_error.get_or_insert(error)
                }
                Err(error) => return Err(first_error.unwrap_or(error)),
            }
        }
    }
}
