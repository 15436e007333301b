//! Hugging Face model folders, whose `config.json` says what kind of model they hold.

use std::path::Path;

use frit_formats::file;
use frit_ir::{Context, Result, bail};
use serde::Deserialize;

pub(crate) const CONFIG: &str = "config.json";

/// The compile profile that a folder may have.
pub(crate) const PROFILE: &str = "frit.toml";

/// An architecture that Frit builds from a folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Sam3,
}

impl Kind {
    /// The kind of model in `folder`, or `None` if that has no configuration or is no folder.
    pub fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let config = folder.join(CONFIG);
        config.exists().then(|| Self::of(&config)).transpose()
    }

    /// The kind of model that a configuration file describes.
    pub fn of(config: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Config {
            model_type: String,
        }
        match &file::json::<Config>(file::open(config)?.bytes()).context(|| config.display())?.model_type[..] {
            "sam3" | "sam3_video" => Ok(Self::Sam3),
            other => bail!(
                Unsupported,
                "{} has the model_type {other:?}, and Frit builds only \"sam3\" and \"sam3_video\" from a folder: give \
                 the model's .onnx file",
                config.display()
            ),
        }
    }
}
