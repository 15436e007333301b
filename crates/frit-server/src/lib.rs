//! Serves language models, text encoders and ONNX models over HTTP.
//!
//! One thread does all input and output, and each model has a thread that runs whatever has queued up for it.
//!
//! This crate is internal: its API changes without notice. Use the `frit serve` command.

#![forbid(unsafe_code)]

mod batcher;
mod connections;
mod failure;
mod generator;
mod guard;
mod inference;
mod json;
pub mod log;
mod metrics;
mod models;
mod openai;

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use frit::{Error, ErrorKind, Result};
use tokio::sync::{Semaphore, oneshot};

use failure::{Answer, Failure};
use metrics::Metrics;
pub use models::Loaded;
use models::Models;

/// The threads that parse and tokenize large requests. Each may need many times a request's size.
const PREPARING_THREADS: usize = 4;

/// Where a server listens, whom it answers, and how much it takes.
#[derive(Clone, Debug)]
pub struct Config {
    /// A name or an address of this machine.
    pub host: String,
    /// With 0, any that is free.
    pub port: u16,
    /// What clients must send as a bearer token.
    pub api_key: Option<String>,
    /// Whether other machines are served even without a key.
    pub is_open: bool,
    /// The names that a server on loopback answers to, beside those of loopback.
    pub allowed_hosts: Vec<String>,
    /// The most bytes of a request for an ONNX model.
    pub most_body: usize,
    /// The most unfinished requests for one model.
    pub most_queued: usize,
    /// How long a client may keep the server waiting.
    pub client_timeout: Duration,
    /// How long a run of an ONNX model may take.
    pub run_timeout: Option<Duration>,
}

/// A model's name, and what loads it.
pub type Source = (String, Box<dyn FnOnce() -> Result<Loaded> + Send>);

struct Server {
    config: Config,
    is_on_loopback: bool,
    metrics: Metrics,
    models: OnceLock<Models>,
    /// A permit for each byte of the bodies that may be held at once.
    room: Arc<Semaphore>,
}

type Shared = State<Arc<Server>>;

impl Server {
    fn models(&self) -> Answer<&Models> {
        self.models.get().ok_or_else(|| Failure::busy("the models are still loading"))
    }
}

fn address(config: &Config) -> Result<SocketAddr> {
    let refusal = |message| Error::new(ErrorKind::Invalid, message);
    let found = (config.host.trim_matches(['[', ']']), config.port).to_socket_addrs().ok().and_then(|all| all.min());
    let address = found.ok_or_else(|| refusal(format!("the host {:?} has no address", config.host)))?;
    match &config.api_key {
        Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(refusal("an API key must be letters, digits or punctuation, and not empty".into()))
        }
        None if !address.ip().is_loopback() && !config.is_open => Err(refusal(format!(
            "anyone who reaches {} could use the models: give --api-key, or --no-api-key if that is meant",
            address.ip()
        ))),
        _ => Ok(address),
    }
}

fn routes(server: &Arc<Server>) -> Router {
    let health = |server: Shared| async move { server.models().map(|_| "ok\n") };
    Router::new()
        .route("/health", get(health))
        .route("/metrics", get(|server: Shared| async move { server.metrics.report() }))
        .route("/v1/models", get(openai::list_models))
        .route("/v1/models/{*name}", get(openai::show_model))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::complete))
        .route("/v1/embeddings", post(openai::embed))
        .route("/v1/rerank", post(openai::rerank))
        .route("/v2", get(inference::describe_server))
        .route("/v2/health/live", get(|| async {}))
        .route("/v2/health/ready", get(health))
        .route("/v2/repository/index", post(inference::list_models))
        .route("/v2/models/{*rest}", get(inference::describe_model).post(inference::infer))
        .fallback(|| async { Failure::new(StatusCode::NOT_FOUND, "there is no such route") })
        .method_not_allowed_fallback(|| async {
            Failure::new(StatusCode::METHOD_NOT_ALLOWED, "the route takes another method")
        })
        .layer(axum::middleware::from_fn_with_state(Arc::clone(server), guard::guard))
        .layer(axum::extract::DefaultBodyLimit::disable())
        .with_state(Arc::clone(server))
}

/// Starts a thread that logs where this one does.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let log = tracing::dispatcher::get_default(Clone::clone);
    let thread = std::thread::Builder::new().name(name.into()).stack_size(8 << 20);
    Ok(thread.spawn(move || tracing::dispatcher::with_default(&log, work)).map(drop)?)
}

/// Listens, loads the models, and serves them until SIGTERM or Ctrl-C. What was accepted by then is finished.
///
/// # Errors
/// When the address is taken or would expose the models unasked, and when a model does not load.
pub fn serve(config: Config, sources: Vec<Source>) -> Result<()> {
    let address = address(&config)?;
    Models::check_names(&sources)?;
    let room = Arc::new(Semaphore::new(guard::room(&config)));
    let server = Arc::new(Server {
        config,
        is_on_loopback: address.ip().is_loopback(),
        metrics: Metrics::new()?,
        models: OnceLock::new(),
        room,
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(PREPARING_THREADS).thread_stack_size(16 << 20).build()?;
    let outcome = runtime.block_on(async {
        let listener = connections::Listener::bind(address)?;
        let ((report, loading), loader) = (oneshot::channel(), Arc::clone(&server));
        spawn("loader", move || {
            _ = report.send(Models::load(sources, &loader).map(|models| _ = loader.models.set(models)))
        })?;
        let failure = async {
            loading.await.unwrap_or_else(|_| Err(Error::new(ErrorKind::Internal, "loading a model has panicked")))?;
            log::event("ready", serde_json::json!({}));
            std::future::pending().await
        };
        tokio::select! {
            outcome = listener.serve(routes(&server), server.config.client_timeout) => outcome,
            outcome = failure => outcome,
        }
    });
    runtime.shutdown_background();
    outcome
}
