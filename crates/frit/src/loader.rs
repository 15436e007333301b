//! Loading an ONNX file with changes.

use std::fmt;
use std::path::{Path, PathBuf};

use frit_formats::file::InMemory;
use frit_formats::onnx::{LoadOptions, OnnxModel};

use crate::{Model, Result, Tensor};

/// Loads ONNX files as [`Model::open`] and [`Model::from_bytes`] do, with changes.
///
/// ```no_run
/// let model = frit::Loader::default().fix_axis("batch", 1).seed(7).open("model.onnx")?;
/// # Ok::<(), frit::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Loader(LoadOptions);

impl Loader {
    /// Looks for external data in this folder, and not beside the model.
    pub fn external_folder(&mut self, folder: impl Into<PathBuf>) -> &mut Self {
        self.0.external_folder = Some(folder.into());
        self
    }

    /// Takes these bytes for the external data file that the model calls `name`.
    pub fn external_file(&mut self, name: &str, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> &mut Self {
        self.0.external_files.insert(name.to_owned(), InMemory::share(bytes));
        self
    }

    /// Takes `tensor` in place of the initializer called `name`, which must have its type and shape.
    pub fn initializer(&mut self, name: &str, tensor: Tensor) -> &mut Self {
        self.0.initializers.insert(name.to_owned(), tensor.0);
        self
    }

    /// Gives the axes called `name` one length. The compiler may then rely on it, and runs must have it.
    pub fn fix_axis(&mut self, name: &str, length: usize) -> &mut Self {
        self.0.named_lengths.insert(name.to_owned(), length);
        self
    }

    /// As [`Loader::fix_axis`], for the open axes with a denotation such as `DATA_BATCH`.
    pub fn fix_denoted_axis(&mut self, denotation: &str, length: usize) -> &mut Self {
        self.0.denoted_lengths.insert(denotation.to_uppercase(), length);
        self
    }

    /// Makes the random operators repeatable that have no seed of their own.
    pub fn seed(&mut self, seed: u64) -> &mut Self {
        self.0.seed = Some(seed);
        self
    }

    /// Opens an ONNX file.
    ///
    /// # Errors
    /// As [`Model::open`], and when the model has no initializer like one that is to be replaced.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Model> {
        OnnxModel::open_with(path.as_ref(), &self.0).map(Model::from_onnx)
    }

    /// Reads an ONNX file from memory, without copying it.
    ///
    /// # Errors
    /// As [`Loader::open`].
    pub fn read(&self, model: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Model> {
        OnnxModel::from_memory(InMemory::share(model), &self.0).map(Model::from_onnx)
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").finish_non_exhaustive()
    }
}
