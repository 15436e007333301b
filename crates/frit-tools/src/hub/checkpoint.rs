//! A whole checkpoint: its configuration, tokenizer, compile profile and weights, and nothing else.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use frit_formats::{file, tensors};
use frit_ir::{Context, Result, ensure, error};

use super::snapshot::Snapshot;
use crate::checkpoint::{CONFIG, Kind, PROFILE};

const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// The folder of a repository that must be a checkpoint, with its tokenizer.
pub(super) fn with_tokenizer(snapshot: &Snapshot<'_>) -> Result<PathBuf> {
    let config = snapshot.file(CONFIG)?;
    ensure!(is_sam3(&config), Invalid, "it is not a SAM 3 checkpoint: its {CONFIG} has another model_type");
    snapshot.file(TOKENIZER)?;
    complete(snapshot, &config)
}

/// The folder of a repository, unless it is no checkpoint.
pub(super) fn find(snapshot: &Snapshot<'_>) -> Result<Option<PathBuf>> {
    snapshot.find(CONFIG)?.filter(|config| is_sam3(config)).map(|config| complete(snapshot, &config)).transpose()
}

pub(super) fn is_sam3(config: &Path) -> bool {
    Kind::of(config).is_ok_and(|kind| kind == Kind::Sam3)
}

/// Whether a repository has safetensors. A file that holds them all is downloaded.
pub(super) fn has_weights(snapshot: &Snapshot<'_>) -> Result<bool> {
    Ok(snapshot.find(WEIGHTS)?.is_some() || snapshot.find(INDEX)?.is_some())
}

/// Downloads what belongs beside `config`, and gives their folder.
pub(super) fn complete(snapshot: &Snapshot<'_>, config: &Path) -> Result<PathBuf> {
    snapshot.find(PROFILE)?;
    if snapshot.find(WEIGHTS)?.is_none() {
        let index = snapshot.find(INDEX)?.ok_or_else(|| error!(Io, "it has no {WEIGHTS:?} and no {INDEX:?}"))?;
        let places = tensors::read_index(file::open(&index)?.bytes()).context(|| INDEX)?;
        for shard in places.into_values().collect::<BTreeSet<_>>() {
            snapshot.file(&shard)?;
        }
    }
    Ok(config.parent().unwrap_or(config).to_owned())
}
