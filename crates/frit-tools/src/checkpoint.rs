//! Hugging Face model folders, whose `config.json` says what kind of model they hold.

use std::path::Path;

use frit_formats::file;
use frit_formats::tensors::gguf;
use frit_ir::{Context, Result};
use serde::Deserialize;

pub(crate) const CONFIG: &str = "config.json";

/// The compile profile that a folder may have.
pub(crate) const PROFILE: &str = "frit.toml";

/// A kind of model that Frit builds from its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sam3,
    /// Whatever else, which only `frit-text` may know.
    Text,
}

impl Kind {
    /// The kind of model in a GGUF file or in a folder with a configuration. Anything else is taken for ONNX.
    pub fn at(path: &Path) -> Result<Option<Self>> {
        if path.is_file() {
            let has_extension = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
            return Ok((has_extension || file::head(path)?.starts_with(gguf::MAGIC)).then_some(Self::Text));
        }
        let config = path.join(CONFIG);
        config.exists().then(|| Self::of(&config)).transpose()
    }

    /// The kind of model that a configuration file describes.
    pub fn of(config: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            model_type: String,
        }
        let Config { model_type } = file::json(file::open(config)?.bytes()).context(|| config.display())?;
        Ok(if matches!(&model_type[..], "sam3" | "sam3_video") { Self::Sam3 } else { Self::Text })
    }
}
