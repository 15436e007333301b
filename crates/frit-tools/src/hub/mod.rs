//! Downloads from the Hugging Face hub, into the cache that its Python client also uses.
//!
//! The `HF_` variables mean what they do there.

mod cache;
mod checkpoint;
mod client;
mod gguf;
mod http;
mod name;
mod snapshot;
mod text;

use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use frit_formats::onnx::OnnxModel;
use frit_ir::{List, Result, bail, ensure};

use self::name::Name;
use self::snapshot::Snapshot;
use crate::Wanted;

/// Where exporters put a repository's main model.
const USUAL_MODELS: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// Downloads an ONNX file with its external data, a SAM 3 checkpoint or a GGUF file, and gives its path in the cache.
pub fn fetch_model(name: &str) -> Result<PathBuf> {
    fetch_unless_gguf(name, &|snapshot, name| match &name.file {
        Some(file) => onnx_model(snapshot, file),
        None => default_model(snapshot),
    })
}

/// Downloads a language model or a text encoder, and gives its path in the cache.
pub fn fetch_text(name: &str, wanted: Wanted) -> Result<PathBuf> {
    fetch_unless_gguf(name, &|snapshot, name| text::fetch(snapshot, name, wanted))
}

/// The GGUF file that `name` picks, or else what `fetch` gives.
fn fetch_unless_gguf(name: &str, fetch: &dyn Fn(&Snapshot<'_>, &Name) -> Result<PathBuf>) -> Result<PathBuf> {
    let name = Name::parse(name)?;
    Snapshot::fetch(&name, &|snapshot| match (&name.file, &name.gguf_type) {
        (Some(file), _) if gguf::is_gguf(file) => gguf::by_name(snapshot, file),
        (None, Some(kind)) => gguf::by_type(snapshot, Some(kind)).map(Option::unwrap_or_default),
        _ => fetch(snapshot, &name),
    })
}

/// Downloads the checkpoint `OWNER/REPO[@REVISION]` with its tokenizer, and gives its folder in the cache.
pub fn fetch_checkpoint(name: &str) -> Result<PathBuf> {
    let name = Name::parse(name)?;
    ensure!(
        name.file.is_none() && name.gguf_type.is_none(),
        Invalid,
        "a checkpoint on the hub is named hf:OWNER/REPO[@REVISION]"
    );
    Snapshot::fetch(&name, &checkpoint::with_tokenizer)
}

fn onnx_model(snapshot: &Snapshot<'_>, file: &str) -> Result<PathBuf> {
    let path = match (snapshot.find(file)?, &snapshot.client) {
        (Some(path), _) => path,
        (None, None) => snapshot.file(file)?,
        (None, Some(client)) => {
            let others = client.files(snapshot.commit(), ".onnx");
            let others = others.map(|files| format!(": its ONNX files are {}", List(&files))).unwrap_or_default();
            bail!(Io, "the repository has no file {file:?} (404 Not Found){others}")
        }
    };
    OnnxModel::fetch_external_data(&path, &|data| {
        let data = Path::new(file).with_file_name(data);
        snapshot.file(&data.to_string_lossy().replace(MAIN_SEPARATOR, "/")).map(drop)
    })?;
    Ok(path)
}

/// The model in a usual place, or else the SAM 3 checkpoint, or else the only model.
fn default_model(snapshot: &Snapshot<'_>) -> Result<PathBuf> {
    for file in USUAL_MODELS {
        if snapshot.find(file)?.is_some() {
            return onnx_model(snapshot, file);
        }
    }
    if let Some(folder) = checkpoint::find(snapshot)? {
        return Ok(folder);
    }
    // The only model in the cache need not be the repository's only one, so the hub's answer is kept.
    if let Some(file) = snapshot.commit().and_then(|commit| snapshot.cache.default_model(commit)) {
        return onnx_model(snapshot, &file);
    }
    let Some(client) = &snapshot.client else { bail!(Io, "its model is not in the cache") };
    match &client.files(snapshot.commit(), ".onnx")?[..] {
        [] => bail!(Io, "the repository has no .onnx file: export the model to ONNX first"),
        [only] => {
            let path = onnx_model(snapshot, only)?;
            snapshot.commit().iter().try_for_each(|commit| snapshot.cache.set_default_model(commit, only))?;
            Ok(path)
        }
        files => bail!(Invalid, "the repository has several models, so add /FILE: {}", List(files)),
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
