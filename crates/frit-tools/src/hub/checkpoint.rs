//! A whole SAM 3 checkpoint: its configuration, tokenizer, compile profile and weights, and nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use frit_ir::{Context, Result, bail, ensure, error};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Repository;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const PROFILE: &str = "frit.toml";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Downloads the checkpoint `OWNER/REPO` with its tokenizer, and gives its folder in the cache.
pub fn fetch_checkpoint(name: &str) -> Result<PathBuf> {
    ensure!(name.matches('/').count() == 1, Invalid, "a checkpoint on the hub is named hf:OWNER/REPO");
    let repository = Repository::new(name)?;
    let config = repository.part(CONFIG)?;
    ensure!(is_sam3(&config), Invalid, "it is not a SAM 3 checkpoint: its {CONFIG} has another model_type");
    repository.part(TOKENIZER)?;
    repository.complete(&config)
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&std::fs::read(path)?).map_err(|cause| error!(Invalid, "{cause}"))
}

fn is_sam3(config: &Path) -> bool {
    read_json::<serde_json::Value>(config)
        .is_ok_and(|config| matches!(config["model_type"].as_str(), Some("sam3" | "sam3_video")))
}

impl Repository {
    /// Whether it was a checkpoint when it was last used.
    pub(super) fn was_checkpoint(&self) -> bool {
        self.cache.latest(CONFIG).is_some_and(|config| is_sam3(&config))
    }

    /// Its folder in the cache, after downloading the weights, unless it is no SAM 3 checkpoint.
    pub(super) fn checkpoint(&self) -> Result<Option<PathBuf>> {
        self.find(CONFIG)?.filter(|config| is_sam3(config)).map(|config| self.complete(&config)).transpose()
    }

    /// Downloads what belongs beside `config`, and gives their folder.
    fn complete(&self, config: &Path) -> Result<PathBuf> {
        let mut files = Vec::from_iter(self.optional(PROFILE)?);
        match self.optional(WEIGHTS)? {
            Some(weights) => files.push(weights),
            None => files.extend(self.shards()?),
        }
        let folder = config.parent().unwrap_or(config);
        let is_one_version = files.iter().all(|file| file.starts_with(folder));
        ensure!(is_one_version, Io, "the repository changed during the download: try again");
        Ok(folder.to_owned())
    }

    fn shards(&self) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        // Asking for the single file again says why there are no weights.
        let Some(index) = self.optional(INDEX)? else { return Ok(vec![self.part(WEIGHTS)?]) };
        let shards: BTreeSet<_> = read_json::<Index>(&index).context(|| INDEX)?.weight_map.into_values().collect();
        shards.iter().map(|shard| self.part(shard)).chain([Ok(index)]).collect()
    }

    /// A file that a checkpoint must have.
    fn part(&self, file: &str) -> Result<PathBuf> {
        match (self.find(file)?, &self.client) {
            (Some(path), _) => Ok(path),
            (None, None) => bail!(Io, "{file:?} is not in the cache, and HF_HUB_OFFLINE is set"),
            (None, Some(_)) => bail!(Io, "the repository has no {file:?}, which a SAM 3 checkpoint needs"),
        }
    }

    /// A file that it may lack. While the hub can't be reached, one that the cache lacks counts as missing.
    fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        self.find_or(file, |_| Ok(None))
    }
}
