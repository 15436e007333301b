//! What a model's files are for.

use std::path::Path;

use frit::Result;

use crate::decoder::check_settings;
use crate::encoder::is_built_in;
use crate::settings::Settings;

/// What opens a GGUF file or a Hugging Face folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A [`LanguageModel`](crate::LanguageModel).
    LanguageModel,
    /// A [`TextEncoder`](crate::TextEncoder), from safetensors.
    Encoder,
    /// A [`TextEncoder`](crate::TextEncoder) of another architecture, which needs its ONNX export.
    ExportedEncoder,
}

impl Kind {
    /// It reads only a folder's `config.json` and `modules.json`, so it can decide which weights to download.
    ///
    /// # Errors
    /// When the configuration is missing or malformed, or is that of a language model that Frit can't run.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            return Ok(Self::LanguageModel);
        }
        let config = Settings::open(&path.join("config.json"))?;
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let is_a = |kinds: &[&str]| classes.iter().any(|class| kinds.iter().any(|kind| class.ends_with(kind)));
        let checked = check_settings(path, &config).map(|()| Self::LanguageModel);
        if is_built_in(&config)? {
            Ok(Self::Encoder)
        } else if path.join("modules.json").exists() || is_a(&["ForSequenceClassification"]) {
            Ok(Self::ExportedEncoder)
        } else if is_a(&["ForCausalLM", "ForConditionalGeneration", "LMHeadModel"]) {
            checked
        } else {
            Ok(checked.unwrap_or(Self::ExportedEncoder))
        }
    }
}
