//! A language model, compiled and with its tokenizer.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use frit::{Device, Model, Profile, Program, Result};

use crate::decoder::{Decoder, Layout};
use crate::engine::Grammars;
use crate::error::Context;
use crate::settings::Settings;
use crate::{Engine, GenerateOptions, Quantization, Request, Tokenizer};

/// How a model is loaded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where it runs.
    pub device: Device,
    /// How it is compiled.
    pub profile: Profile,
    /// The most tokens of a prompt and its text together, or of an encoder's input. By default, what the model allows.
    pub context: Option<usize>,
    /// What a language model's weights are rounded to. By default they stay as they are stored.
    pub quantization: Option<Quantization>,
}

struct Shared {
    program: Program,
    layout: Layout,
    /// Its error is only of account when there is text.
    tokenizer: Result<Tokenizer>,
    options: GenerateOptions,
    ends: Vec<u32>,
    grammars: OnceLock<Result<Grammars>>,
}

/// A model that continues texts. Clones share one copy of the weights, and can be sent to other threads.
#[derive(Clone)]
pub struct LanguageModel(Arc<Shared>);

fn read_settings(path: &Path) -> Result<Settings> {
    if path.is_dir() { Settings::open(&path.join("config.json")) } else { Settings::of_gguf(path) }
}

impl LanguageModel {
    /// Opens and compiles a GGUF file, or a Hugging Face folder with safetensors. Of a split file, give the first part.
    ///
    /// # Errors
    /// When a file is missing or malformed; when the architecture, a setting or a tensor is one that Frit does not know; and
    /// as [`Model::compile`].
    pub fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let (path, settings) = (path.as_ref(), read_settings(path.as_ref())?);
        let mut decoder = Decoder::open(path, &settings, options.quantization)?;
        let (model, mut layout) = decoder.step(options.profile.precision).context(path.display())?;
        let (most, context) = (layout.context, options.context.unwrap_or(layout.context));
        ensure!(
            (1..=most).contains(&context),
            Invalid,
            "the context must be from 1 to the model's {most} tokens, not {context}"
        );
        layout.context = context;

        let tokenizer = Tokenizer::with_settings(path, &settings, Some(context));
        let mut ends = tokenizer.as_ref().map_or(Vec::new(), |tokenizer| tokenizer.ends().to_vec());
        let defaults = if path.is_dir() {
            let generation = Settings::open_optional(&path.join("generation_config.json"))?;
            for source in [&generation, &settings, &settings.nested("text_config")?.unwrap_or_default()] {
                ends.extend(
                    source
                        .list::<i64>("eos_token_id", 1)?
                        .into_iter()
                        .flatten()
                        .filter_map(|id| u32::try_from(id).ok()),
                );
            }
            GenerateOptions::of_folder(&generation)?
        } else {
            GenerateOptions::of_gguf(&settings)?
        };
        ends.retain(|&id| (id as usize) < layout.vocabulary);
        drop(settings);
        let program = model.compile(options.device, options.profile.clone())?;
        Ok(Self(Arc::new(Shared { program, layout, tokenizer, options: defaults, ends, grammars: OnceLock::new() })))
    }

    /// The same files as a plain model, from `input_ids` (`i64 [1, n]`) to `logits` (`f32 [1, n, vocabulary]`).
    ///
    /// # Errors
    /// As [`LanguageModel::open`].
    pub fn open_graph(path: impl AsRef<Path>, quantization: Option<Quantization>) -> Result<Model> {
        let path = path.as_ref();
        Decoder::open(path, &read_settings(path)?, quantization)?.whole_pass().context(path.display())
    }

    /// Its tokenizer.
    ///
    /// # Errors
    /// When that could not be read. The model then still works on ids, and its tokens have no text.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.as_ref().map_err(Clone::clone)
    }

    /// The options that its files recommend. Where they say nothing, the best token is always picked.
    pub fn options(&self) -> GenerateOptions {
        self.0.options.clone()
    }

    /// The most tokens of a prompt and its text together.
    pub fn context(&self) -> usize {
        self.0.layout.context
    }

    /// The number of tokens that it has logits for.
    pub fn vocabulary(&self) -> usize {
        self.0.layout.vocabulary
    }

    /// A new engine, with an empty cache.
    pub fn engine(&self) -> Engine {
        Engine::new(self)
    }

    /// Prepares the generation of what follows `prompt`. Compiling a schema takes a while, and any thread may do this.
    ///
    /// # Errors
    /// When the prompt is empty, longer than the context or has an unknown id; when an option is out of range; and when the
    /// schema can't be followed.
    pub fn request(&self, prompt: &[u32], options: &GenerateOptions) -> Result<Request> {
        Request::new(self, prompt, options)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The graph of one step, compiled. Its inputs and outputs may change with any release.
    pub fn program(&self) -> &Program {
        &self.0.program
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// The tokens that end a text.
    pub(crate) fn ends(&self) -> &[u32] {
        &self.0.ends
    }

    pub(crate) fn grammars(&self) -> Result<&Grammars> {
        let build = || Grammars::new(self.tokenizer()?, self.vocabulary(), self.ends());
        self.0.grammars.get_or_init(build).as_ref().map_err(Clone::clone)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel")
            .field("program", self.program())
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
