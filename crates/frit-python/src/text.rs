//! Language models and text encoders.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use frit_text::{Chat, EncodeOptions, Engine, LoadOptions, Ticket};
use frit_tools::Wanted;
use numpy::{PyArray1, PyArray2, PyArrayMethods};
use pyo3::prelude::*;

use crate::call::released;
use crate::errors::Raise;
use crate::fork;

/// A model's name or path, its device, precision, threads, context and quantization.
type Source = (PathBuf, String, Option<String>, Option<usize>, Option<usize>, Option<String>);

fn open<T: Send>(
    py: Python<'_>,
    source: Source,
    wanted: Wanted,
    open: fn(PathBuf, &LoadOptions) -> frit::Result<T>,
) -> PyResult<T> {
    let (model, device, precision, threads, context, quantization) = source;
    let load = || {
        let mut options = LoadOptions::default();
        (options.device, options.context) = (device.parse()?, context);
        options.quantization = quantization.map(|name| name.parse()).transpose()?;
        fork::claim(options.device)?;
        let path = frit_tools::locate_text(&model, wanted)?;
        options.profile = frit_tools::runner::own_profile(&path)?;
        options.profile.precision = precision.map_or(Ok(options.profile.precision), |name| name.parse())?;
        options.profile.threads = threads.or(options.profile.threads);
        open(path, &options)
    };
    released(py, load)?.raise()
}

#[pyclass(frozen, module = "frit._native")]
pub struct Tokenizer(frit_text::Tokenizer);

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, model: PathBuf) -> PyResult<Self> {
        released(py, || frit_text::Tokenizer::open(frit_tools::locate_text(&model, Wanted::Tokenizer)?))?
            .raise()
            .map(Self)
    }

    fn encode(&self, py: Python<'_>, text: &str, is_raw: bool) -> PyResult<Vec<u32>> {
        released(py, || if is_raw { self.0.encode_raw(text) } else { self.0.encode(text) })?.raise()
    }

    fn encode_chat(&self, py: Python<'_>, json: &str) -> PyResult<Vec<u32>> {
        released(py, || self.0.encode_chat(&Chat::from_json(json)?))?.raise()
    }

    fn decode(&self, ids: Vec<u32>) -> String {
        String::from_utf8_lossy(&Vec::from_iter(ids.into_iter().flat_map(|id| self.0.bytes(id)).copied())).into_owned()
    }
}

/// What differs from the model's own options.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    seed: Option<u64>,
    stop: Vec<String>,
    json_schema: Option<String>,
    logprobs: Option<usize>,
}

/// The engine that no stream is using, with the cache of the last one. It is locked only under the GIL.
type Spare = Arc<Mutex<Option<Engine>>>;

#[pyclass(frozen, module = "frit._native")]
pub struct LanguageModel {
    model: frit_text::LanguageModel,
    spare: Spare,
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn new(py: Python<'_>, source: Source) -> PyResult<Self> {
        Ok(Self {
            model: open(py, source, Wanted::LanguageModel, frit_text::LanguageModel::open)?,
            spare: Spare::default(),
        })
    }

    fn context(&self) -> usize {
        self.model.context()
    }

    fn tokenizer(&self) -> PyResult<Tokenizer> {
        self.model.tokenizer().cloned().map(Tokenizer).raise()
    }

    fn start(&self, py: Python<'_>, prompt: Vec<u32>, given: Options) -> PyResult<Stream> {
        fork::claim(self.model.program().device()).raise()?;
        let mut options = self.model.options();
        for (option, value) in [
            (&mut options.temperature, given.temperature),
            (&mut options.top_p, given.top_p),
            (&mut options.min_p, given.min_p),
            (&mut options.repetition_penalty, given.repetition_penalty),
            (&mut options.presence_penalty, given.presence_penalty),
            (&mut options.frequency_penalty, given.frequency_penalty),
        ] {
            *option = value.unwrap_or(*option);
        }
        (options.top_k, options.seed, options.max_tokens) =
            (given.top_k.unwrap_or(options.top_k), given.seed, given.max_tokens);
        (options.stop, options.json_schema, options.log_probabilities) =
            (given.stop, given.json_schema, given.logprobs);
        let request = released(py, || self.model.request(&prompt, &options))?.raise()?;
        let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut engine = spare.unwrap_or_else(|| self.model.engine());
        let ticket = engine.submit(request).raise()?;
        Ok(Stream { running: Mutex::new(Some((engine, ticket))), spare: Arc::clone(&self.spare) })
    }
}

/// A token's id and text, why it is the last, its log-probability, and the likeliest tokens with theirs.
type Token = (u32, String, Option<String>, Option<f32>, Vec<(u32, f32)>);

#[pyclass(module = "frit._native")]
pub struct Stream {
    /// The lock only makes it `Sync`.
    running: Mutex<Option<(Engine, Ticket)>>,
    spare: Spare,
}

#[pymethods]
impl Stream {
    /// The next token, unless it is over.
    fn advance(&mut self, py: Python<'_>) -> PyResult<Option<Token>> {
        while let Some((engine, _)) = self
            .running
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .as_mut()
            .filter(|(engine, _)| !engine.is_idle())
        {
            if let Some((_, token)) = released(py, || engine.step().pop())? {
                let token = token.raise()?;
                return Ok(Some((
                    token.id,
                    token.text,
                    token.finish.map(|finish| finish.to_string()),
                    token.log_probability,
                    token.likeliest,
                )));
            }
        }
        self.close();
        Ok(None)
    }

    fn close(&mut self) {
        if let Some((mut engine, ticket)) = self.running.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            engine.cancel(ticket);
            *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some(engine);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}

#[pyclass(frozen, module = "frit._native")]
pub struct TextEncoder(frit_text::TextEncoder);

impl TextEncoder {
    fn options(
        &self,
        prompt_name: Option<String>,
        truncates: bool,
        dimensions: Option<usize>,
    ) -> PyResult<EncodeOptions> {
        let mut options = EncodeOptions::default();
        (options.prompt_name, options.truncates, options.dimensions) = (prompt_name, truncates, dimensions);
        fork::claim(self.0.program().device()).raise().map(|()| options)
    }
}

#[pymethods]
impl TextEncoder {
    #[new]
    fn new(py: Python<'_>, source: Source) -> PyResult<Self> {
        open(py, source, Wanted::Any, frit_text::TextEncoder::open).map(Self)
    }

    fn context(&self) -> usize {
        self.0.context()
    }

    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        prompt_name: Option<String>,
        truncates: bool,
        dimensions: Option<usize>,
    ) -> PyResult<Bound<'py, PyArray2<f32>>> {
        let options = self.options(prompt_name, truncates, dimensions)?;
        let rows = released(py, || self.0.embed(&texts, &options))?.raise()?;
        PyArray1::from_vec(py, rows.concat()).reshape([rows.len(), rows.first().map_or(0, Vec::len)])
    }

    fn rerank<'py>(
        &self,
        py: Python<'py>,
        pairs: Vec<(String, String)>,
        truncates: bool,
    ) -> PyResult<Bound<'py, PyArray1<f32>>> {
        let options = self.options(None, truncates, None)?;
        let pair = |(at, (query, document)): (usize, &(String, String))| {
            self.0.pair(query, document, &options).map_err(|error| error.context(format_args!("document {at}")))
        };
        let score = || self.0.run(&pairs.iter().enumerate().map(pair).collect::<frit::Result<Vec<_>>>()?);
        Ok(PyArray1::from_vec(py, released(py, score)?.raise()?.concat()))
    }
}
