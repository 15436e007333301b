//! Language models and text encoders: the files that `frit-text` reads, and nothing else.

use std::path::{Path, PathBuf};

use frit_formats::file;
use frit_ir::{Result, ensure};
use frit_text::Kind;

use super::name::Name;
use super::snapshot::Snapshot;
use super::{USUAL_MODELS, checkpoint, default_model, gguf, onnx_model};
use crate::Wanted;
use crate::checkpoint::CONFIG;

const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"];
const CHAT_FILES: [&str; 4] =
    ["generation_config.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"];
const ENCODER_FILES: [&str; 2] = ["sentence_bert_config.json", "config_sentence_transformers.json"];
const MODULES: &str = "modules.json";

fn find_all(snapshot: &Snapshot<'_>, files: &[&str]) -> Result<()> {
    files.iter().try_for_each(|file| snapshot.find(file).map(drop))
}

/// Downloads all that an encoder has beside its network.
fn around_encoder(snapshot: &Snapshot<'_>) -> Result<()> {
    #[derive(serde::Deserialize)]
    struct Module {
        path: String,
        r#type: String,
    }
    find_all(snapshot, &[&TOKENIZER_FILES[..], &ENCODER_FILES].concat())?;
    let modules =
        snapshot.find(MODULES)?.map(|list| file::json::<Vec<Module>>(file::open(&list)?.bytes())).transpose()?;
    for Module { path, r#type } in modules.into_iter().flatten().filter(|module| !module.path.is_empty()) {
        snapshot.find(&format!("{path}/{CONFIG}"))?;
        if r#type.ends_with("Dense") {
            snapshot.file(&format!("{path}/model.safetensors"))?;
        }
    }
    Ok(())
}

pub(super) fn fetch(snapshot: &Snapshot<'_>, name: &Name, wanted: Wanted) -> Result<PathBuf> {
    let config = snapshot.find(CONFIG)?;
    if let Some(file) = &name.file {
        ensure!(wanted == Wanted::Any, Invalid, "{file:?} is no GGUF file");
        // An export may be that of an encoder.
        config.iter().try_for_each(|_| around_encoder(snapshot))?;
        return onnx_model(snapshot, file);
    }
    let is_text = config.is_some() && (wanted != Wanted::Any || snapshot.find(TOKENIZER_FILES[0])?.is_some());
    let Some(config) = config.as_deref().filter(|&config| is_text && !checkpoint::is_sam3(config)) else {
        return other(snapshot, wanted);
    };
    let folder = config.parent().map(Path::to_owned).unwrap_or_default();
    if wanted == Wanted::Tokenizer {
        return if snapshot.find(TOKENIZER_FILES[0])?.is_some() {
            find_all(snapshot, &TOKENIZER_FILES).map(|()| folder)
        } else {
            other(snapshot, wanted)
        };
    }
    snapshot.find(MODULES)?;
    let kind = Kind::of(&folder)?;
    if kind == Kind::LanguageModel {
        if !checkpoint::has_weights(snapshot)? {
            return other(snapshot, wanted);
        }
        find_all(snapshot, &[&TOKENIZER_FILES[..], &CHAT_FILES].concat())?;
        return checkpoint::complete(snapshot, config);
    }
    ensure!(wanted == Wanted::Any, Unsupported, "it is no language model");
    around_encoder(snapshot)?;
    if kind == Kind::Encoder && checkpoint::has_weights(snapshot)? {
        return checkpoint::complete(snapshot, config);
    }
    for file in USUAL_MODELS {
        if snapshot.find(file)?.is_some() {
            return onnx_model(snapshot, file);
        }
    }
    default_model(snapshot)
}

/// The model of a repository that has no safetensors for text.
fn other(snapshot: &Snapshot<'_>, wanted: Wanted) -> Result<PathBuf> {
    if wanted == Wanted::Any {
        return default_model(snapshot).or_else(|error| gguf::by_type(snapshot, None)?.ok_or(error));
    }
    gguf::by_type(snapshot, None)?
        .ok_or_else(|| frit_ir::error!(Io, "the repository has no GGUF file, and no {CONFIG} with safetensors"))
}
