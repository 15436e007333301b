//! Downloads from the Hugging Face hub, into the cache that its Python client also uses.
//!
//! `HF_ENDPOINT`, `HF_TOKEN`, `HF_HOME`, `HF_HUB_CACHE` and `HF_HUB_OFFLINE` mean what they do there.

mod cache;
mod checkpoint;
mod client;

use std::path::{Path, PathBuf};

use frit_formats::onnx::OnnxModel;
use frit_ir::{Error, List, Result, bail, ensure};

use self::cache::Cache;
pub use self::checkpoint::fetch_checkpoint;
use self::client::{Answer, Client};

/// Where exporters put a repository's main model.
const USUAL_MODELS: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// Downloads `OWNER/REPO[/FILE]` with its external data, or a SAM 3 checkpoint, and gives its path in the cache.
pub fn fetch_model(name: &str) -> Result<PathBuf> {
    let (repository, file) =
        name.match_indices('/').nth(1).map_or((name, ""), |(at, _)| (&name[..at], &name[at + 1..]));
    let repository = Repository::new(repository)?;
    let (file, path) = if file.is_empty() {
        // What the cache holds goes first, so that it is found without the hub too.
        let usual = if repository.was_checkpoint() { None } else { repository.usual_model()? };
        match usual {
            Some(model) => model,
            None => match repository.checkpoint()? {
                Some(folder) => return Ok(folder),
                None => repository.only_model()?,
            },
        }
    } else {
        (file.into(), repository.file(file)?)
    };
    OnnxModel::open_fetching(&path, move |data| {
        let data = Path::new(&file).with_file_name(data);
        repository.file(&data.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")).map(drop)
    })?;
    Ok(path)
}

/// A model repository's main branch.
pub struct Repository {
    cache: Cache,
    /// None when `HF_HUB_OFFLINE` is set.
    client: Option<Client>,
}

impl Repository {
    /// The repository `OWNER/REPO`. Nothing is asked of the hub yet.
    pub fn new(name: &str) -> Result<Self> {
        let valid = name.split_once('/').is_some_and(|(owner, repository)| is_word(owner) && is_word(repository));
        ensure!(valid, Invalid, "a model on the hub is named hf:OWNER/REPO or hf:OWNER/REPO/FILE");
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let client = (!variable("HF_HUB_OFFLINE").is_some_and(is_on)).then(|| Client::new(name, cache::token()));
        Ok(Self { cache: Cache::new(name)?, client })
    }

    /// The path of a file in the cache, after downloading it if it is missing or out of date.
    ///
    /// When the hub can't be reached, the cached version serves.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        match (self.find(file)?, &self.client) {
            (Some(path), _) => Ok(path),
            (None, None) => bail!(Io, "{file:?} is not in the cache, and HF_HUB_OFFLINE is set"),
            (None, Some(client)) => {
                bail!(Io, "the repository has no file {file:?}: its ONNX files are {}", List(&client.onnx_files()?))
            }
        }
    }

    /// `None` if there is no such file.
    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find_or(file, Err)
    }

    /// `unreachable` answers for a file that neither the hub nor the cache can give.
    fn find_or(&self, file: &str, unreachable: fn(Error) -> Result<Option<PathBuf>>) -> Result<Option<PathBuf>> {
        let inside = file.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']));
        ensure!(inside, Invalid, "{file:?} is not the name of a file in a repository");
        let Some(client) = &self.client else { return Ok(self.cache.latest(file)) };
        match client.ask(file)? {
            Answer::Found(version) => {
                self.cache.store(file, &version, |to| client.download(file, &version, to)).map(Some)
            }
            Answer::Missing => Ok(None),
            Answer::Unreachable(error) => {
                self.cache.latest(file).map_or_else(|| unreachable(error), |path| Ok(Some(path)))
            }
        }
    }

    /// The name and the cached path of the model in a usual place.
    fn usual_model(&self) -> Result<Option<(String, PathBuf)>> {
        // One that is cached goes first, so that it is found without the hub too.
        let mut usual = USUAL_MODELS;
        usual.sort_by_key(|file| self.cache.latest(file).is_none());
        for file in usual {
            if let Some(path) = self.find(file)? {
                return Ok(Some((file.into(), path)));
            }
        }
        Ok(None)
    }

    /// The name and the cached path of the only model.
    fn only_model(&self) -> Result<(String, PathBuf)> {
        let Some(client) = &self.client else { bail!(Io, "its model is not in the cache, and HF_HUB_OFFLINE is set") };
        match &client.onnx_files()?[..] {
            [] => bail!(Io, "the repository has no .onnx file: export the model to ONNX first"),
            [only] => Ok((only.clone(), self.file(only)?)),
            files => bail!(Invalid, "the repository has several models, so add /FILE: {}", List(files)),
        }
    }
}

/// Whether `text` is safe as one part of a path or an address.
fn is_word(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('.') && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// An environment variable, unless it is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
