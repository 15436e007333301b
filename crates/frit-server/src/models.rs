//! The models that are served, each with its queue.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use frit::{Error, ErrorKind, Program, Result};
use frit_text::{LanguageModel, TextEncoder};
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::{Answer, Failure};
use crate::generator::Generator;
use crate::inference::Tensors;
use crate::metrics::ModelMetrics;
use crate::openai::Encoder;
use crate::{Server, Source, log};

/// A model that is ready to run.
pub enum Loaded {
    /// For chats and completions.
    LanguageModel(LanguageModel),
    /// For embeddings or reranking. One from an ONNX file is served as that too.
    Encoder(TextEncoder),
    /// For the Open Inference Protocol.
    Program(Program),
}

pub struct Model {
    pub name: String,
    pub generator: Option<Generator>,
    pub encoder: Option<Encoder>,
    pub tensors: Option<Tensors>,
    pub metrics: ModelMetrics,
    /// When it was loaded, in seconds since 1970.
    pub created: u64,
    places: Arc<Semaphore>,
}

/// A request's place in a model's queue, until it is dropped.
pub struct Place {
    _permit: OwnedSemaphorePermit,
    metrics: ModelMetrics,
    start: Instant,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.metrics.queued.dec();
        self.metrics.latency.observe(self.start.elapsed().as_secs_f64());
    }
}

impl Model {
    fn new(name: String, loaded: Loaded, server: &Server) -> Result<Self> {
        let (metrics, places) = (server.metrics.of_model(&name), Arc::new(Semaphore::new(server.config.most_queued)));
        let tensors = |program: &Program| Tensors::start(program, server.config.run_timeout, &metrics);
        let (generator, encoder, tensors) = match loaded {
            Loaded::LanguageModel(model) => (Some(Generator::start(model, &metrics)?), None, None),
            Loaded::Encoder(encoder) => {
                let export = encoder.program().model().metadata().map(|_| tensors(encoder.program())).transpose()?;
                (None, Some(Encoder::start(encoder, &metrics)?), export)
            }
            Loaded::Program(program) => (None, None, Some(tensors(&program)?)),
        };
        Ok(Self { name, generator, encoder, tensors, metrics, created: log::now().as_secs(), places })
    }

    pub fn admit(&self) -> Answer<Place> {
        let permit = Arc::clone(&self.places).try_acquire_owned();
        let permit =
            permit.map_err(|_| Failure::busy(format_args!("the queue of the model {:?} is full", self.name)))?;
        self.metrics.queued.inc();
        Ok(Place { _permit: permit, metrics: self.metrics.clone(), start: Instant::now() })
    }
}

pub struct Models(pub Vec<Arc<Model>>);

impl Models {
    pub fn check_names(sources: &[Source]) -> Result<()> {
        let is_bad =
            |at: &usize| sources[*at].0.is_empty() || sources[..*at].iter().any(|other| other.0 == sources[*at].0);
        match (0..sources.len()).find(is_bad) {
            Some(at) => Err(Error::new(
                ErrorKind::Invalid,
                format!("the name {:?} is empty or taken: give each model its own, as NAME=MODEL", sources[at].0),
            )),
            None => Ok(()),
        }
    }

    pub fn load(sources: Vec<Source>, server: &Server) -> Result<Self> {
        let load = |(name, load): Source| {
            let start = Instant::now();
            let model = load()
                .and_then(|loaded| Model::new(name.clone(), loaded, server))
                .map_err(|error| error.context(format_args!("model {name:?}")))?;
            log::event("loaded", json!({"model": name, "ms": start.elapsed().as_millis() as u64}));
            Ok(Arc::new(model))
        };
        sources.into_iter().map(load).collect::<Result<_>>().map(Self)
    }

    /// The model of this name, or else the only one, and its `part` that `serves` a route.
    pub fn find<T: Clone>(
        &self,
        name: Option<&str>,
        serves: &str,
        part: impl Fn(&Model) -> Option<&T>,
    ) -> Answer<(Arc<Model>, T)> {
        let able: Vec<_> = self.0.iter().filter_map(|model| Some((model, part(model)?))).collect();
        let found = able.iter().find(|(model, _)| name.map_or(able.len() == 1, |name| name == model.name));
        found.map(|&(model, part)| (Arc::clone(model), part.clone())).ok_or_else(|| {
            let others =
                format!("the models for {serves} are {:?}", Vec::from_iter(able.iter().map(|(model, _)| &model.name)));
            match name {
                None => Failure::bad(format_args!("the request names no model; {others}")),
                Some(name) if self.0.iter().any(|model| model.name == name) => {
                    Failure::bad(format_args!("the model {name:?} is not for {serves}; {others}"))
                }
                Some(name) => Failure::new(StatusCode::NOT_FOUND, format_args!("there is no model {name:?}; {others}"))
                    .with_code("model_not_found"),
            }
        })
    }
}
