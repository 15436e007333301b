//! `frit serve`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;
use frit_server::{Config, Loaded, Source};
use frit_text::{Kind, TextEncoder};
use frit_tools::runner::{self, Runner};
use frit_tools::{Result, Wanted};

use crate::Warnings;
use crate::arguments::{Engine, seconds};

#[derive(Args)]
pub struct Serve {
    /// Language models, text encoders and ONNX models: files, folders or hf:OWNER/REPO. Requests name each by its NAME
    /// [default: its file's or its repository's]
    #[arg(required = true, value_name = "[NAME=]MODEL")]
    models: Vec<String>,
    /// The address to listen on. Any but loopback needs --api-key or --no-api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// With 0, any port that is free
    #[arg(long, default_value = "8080")]
    port: u16,
    /// What clients must send as a bearer token. Other users of a machine can see flags, and not variables
    #[arg(long, value_name = "KEY", env = "FRIT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Serves anyone who reaches the address
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// A name to answer to on loopback, as behind a proxy. It may be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most tokens of a prompt and its text together [default: what each language model allows]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The largest request for an ONNX model
    #[arg(long, value_name = "SIZE", value_parser = frit_tools::parse_size, default_value = "64MiB")]
    max_body: usize,
    /// The most unfinished requests for each model. More get 503
    #[arg(long, value_name = "N", default_value = "512")]
    max_queue: NonZeroUsize,
    /// How many seconds a client may keep the server waiting
    #[arg(long, value_name = "S", value_parser = seconds, default_value = "30")]
    client_timeout: Duration,
    #[command(flatten)]
    engine: Engine,
}

/// The name and the model in `[NAME=]MODEL`.
fn name_and_model(argument: &str) -> (String, PathBuf) {
    if let Some((name, model)) = argument.split_once('=').filter(|_| !Path::new(argument).exists()) {
        return (name.into(), model.into());
    }
    let path = std::path::absolute(argument).unwrap_or_default();
    let own = if path.is_dir() { path.file_name() } else { path.file_stem() }.unwrap_or_default().to_string_lossy();
    (argument.strip_prefix("hf:").unwrap_or(&own).into(), argument.into())
}

fn load(model: &Path, engine: &Engine, context: Option<usize>) -> Result<Loaded> {
    let path = frit_tools::locate_text(model, Wanted::Any)?;
    let mut settings = engine.settings(runner::own_profile(&path)?)?;
    let is_text = runner::is_text_model(&path)?;
    if is_text && Kind::of(&path)? == Kind::LanguageModel {
        return settings.open_language_model(&path, context).map(Loaded::LanguageModel);
    }
    // It is meant for the language models among them.
    settings.quantization = None;
    let graph = (!is_text).then(|| runner::open_model(&path)).transpose()?;
    match graph.filter(|graph| !TextEncoder::is_export(&path, graph)) {
        Some(graph) => Ok(Loaded::Program(Runner::new(&graph, &settings)?.program().clone())),
        None => TextEncoder::open(&path, &settings.for_text(None)).map(Loaded::Encoder),
    }
}

pub fn main(arguments: &Serve) -> Result<()> {
    let source = |argument: &String| -> Source {
        let ((name, model), engine, context) = (name_and_model(argument), arguments.engine.clone(), arguments.context);
        (name, Box::new(move || load(&model, &engine, context)))
    };
    let config = Config {
        host: arguments.host.clone(),
        port: arguments.port,
        api_key: arguments.api_key.clone(),
        is_open: arguments.no_api_key,
        allowed_hosts: arguments.allow_host.clone(),
        most_body: arguments.max_body,
        most_queued: arguments.max_queue.get().min(1 << 20),
        client_timeout: arguments.client_timeout.min(Duration::from_secs(86_400)),
        run_timeout: arguments.engine.timeout,
    };
    let _listening = tracing::subscriber::set_default(Warnings::to(frit_server::log::warning));
    frit_server::serve(config, arguments.models.iter().map(source).collect())
}
