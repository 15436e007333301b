//! Weights that are kept in files beside the model.

use std::collections::BTreeMap;
use std::io::ErrorKind::NotFound;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use frit_ir::{Context, Result, Storage, Tensor, bail, ensure, error};

use super::LoadOptions;
use super::sniff::recognize;
use crate::onnx::proto::{self, TensorProto};
use crate::onnx::tensor::{from_raw, shape_of, stored_size};
use crate::onnx::types::dtype_from_code;

/// The external data of one model. Each file is opened once.
pub(in crate::onnx) struct ExternalData<'a> {
    /// The model's path, unless it came from memory.
    model: Option<PathBuf>,
    /// Where the files are that are not in memory.
    folder: Option<PathBuf>,
    pub files: BTreeMap<PathBuf, Arc<dyn Storage>>,
    open: Open,
    /// Puts a file in its place before it is opened.
    pub fetch: Option<Fetch<'a>>,
}

type Open = fn(&Path) -> Result<Arc<dyn Storage>>;
type Fetch<'a> = &'a dyn Fn(&Path) -> Result<()>;

impl ExternalData<'_> {
    /// `model` is the model's path, unless it is in memory.
    pub fn new(model: Option<&Path>, options: &LoadOptions, open: Open) -> Result<Self> {
        let files = options.external_files.iter().map(|(name, bytes)| Ok((relative_path(name)?, bytes.clone())));
        let folder = options.external_folder.as_deref().or_else(|| model?.parent());
        let folder = folder.map(|folder| if folder.as_os_str().is_empty() { Path::new(".") } else { folder });
        let (model, folder) = (model.map(Path::to_owned), folder.map(Path::to_owned));
        Ok(Self { model, folder, files: files.collect::<Result<_>>()?, open, fetch: None })
    }

    /// The tensor that `message` refers to.
    pub fn tensor(&mut self, message: &TensorProto) -> Result<Tensor> {
        let dtype = dtype_from_code(message.data_type.into())?;
        let shape = shape_of(dtype, &message.dims)?;
        let entry = |key: &str| message.external_data.iter().find(|e| e.key == key).map(|e| proto::text(&e.value));
        let number = |key: &str| {
            let parse = |text: String| text.parse().map_err(|_| error!(Invalid, "its external {key} is {text:?}"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or_else(|| error!(Invalid, "its external data has no location"))?;
        let offset: usize = number("offset")?.unwrap_or(0);
        let length = number("length")?.filter(|&length| length > 0).map_or_else(|| stored_size(dtype, &shape), Ok)?;
        let file = self.file(&location)?;
        let all = file.bytes();
        let Some(bytes) = all.get(offset..).and_then(|rest| rest.get(..length)) else {
            match recognize(all) {
                Some(kind) => bail!(Invalid, "the external data file {location:?} holds no weights: it is {kind}"),
                None => bail!(
                    Invalid,
                    "the external data file {location:?} is truncated: it has {} bytes, but {length} are needed from \
                     offset {offset}",
                    all.len()
                ),
            }
        };
        from_raw(dtype, &shape, bytes, &file)
    }

    fn file(&mut self, location: &str) -> Result<Arc<dyn Storage>> {
        let relative = relative_path(location)?;
        if let Some(file) = self.files.get(&relative) {
            return Ok(file.clone());
        }
        let Some(folder) = &self.folder else {
            bail!(Io, "the external data file {location:?} is missing: pass its bytes along with the model's");
        };
        self.fetch.iter().try_for_each(|fetch| fetch(&relative))?;
        let path = match folder.join(&relative).canonicalize() {
            Err(cause) if cause.kind() == NotFound => {
                bail!(Io, "the external data file {location:?} is missing: it belongs in {}", folder.display())
            }
            found => found.context(|| format!("cannot read the external data file {location:?}"))?,
        };
        let model = self.model.as_deref().map(Path::canonicalize).transpose()?;
        ensure!(
            path.starts_with(folder.canonicalize()?) || model.is_some_and(|model| share_a_store(&model, &path)),
            Invalid,
            "the external data file {location:?} is refused: it is a link to outside the model's folder"
        );
        let file = (self.open)(&path)?;
        // A short tensor would otherwise take the pointer's text for its values.
        if let Some(kind) = recognize(file.bytes()).filter(|_| file.bytes().starts_with(b"version https://")) {
            bail!(Invalid, "the external data file {location:?} holds no weights: it is {kind}");
        }
        self.files.insert(relative, file.clone());
        Ok(file)
    }
}

/// A location as a path that stays inside the model's folder.
fn relative_path(location: &str) -> Result<PathBuf> {
    let mut path = PathBuf::new();
    for component in Path::new(location).components() {
        match component {
            Component::Normal(name) => path.push(name),
            Component::CurDir => {}
            Component::ParentDir if path.pop() => {}
            _ => bail!(Invalid, "the external data file {location:?} is refused: it is outside the model's folder"),
        }
    }
    Ok(path)
}

/// Whether the real files behind a model and its data are kept together, as the Hugging Face cache keeps them.
///
/// There both are links into `models--OWNER--REPO/blobs`, or on into a `blobs` folder that all repositories share.
fn share_a_store(model: &Path, data: &Path) -> bool {
    fn cache_root(file: &Path) -> Option<&Path> {
        let is_named =
            |path: &Path, start: &str| path.file_name().is_some_and(|n| n.to_string_lossy().starts_with(start));
        let holder = file.ancestors().skip(1).take(2).find(|folder| folder.ends_with("blobs"))?.parent()?;
        if is_named(holder, "models--") { holder.parent() } else { Some(holder) }
    }
    model.parent() == data.parent() || cache_root(model).is_some_and(|root| cache_root(data) == Some(root))
}
