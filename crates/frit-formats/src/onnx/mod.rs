//! The ONNX importer.
//!
//! [`OnnxModel`] is a loaded file. Importing it gives a [`Graph`](frit_ir::Graph) in which every rank is fixed and every
//! length is symbolic, or says what it must first be told about the inputs: see [`Specialization`].

mod attributes;
mod context;
mod custom;
mod form;
mod import;
mod item;
mod load;
mod maps;
mod ops;
mod page;
mod proto;
mod shape_inference;
mod sizes;
mod specialization;
mod subgraph;
mod support;
mod syntax;
mod tensor;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use frit_ir::{Context as _, Result, Storage};

pub use self::custom::{AttributeValue, CustomKernel, CustomNode, CustomOperators};
pub use self::import::{Import, Imported};
use self::load::ExternalData;
pub use self::load::LoadOptions;
pub use self::page::operator_page;
pub use self::specialization::guards::Search;
pub use self::specialization::{AxisGuards, Guard, Needs, Specialization};
use self::syntax::{Body, Function, OperatorName, Opsets};
pub use self::tensor::{read_tensor, read_value, write_tensor, write_value};
pub use self::types::{Axis, OnnxValue, Port, ValueType};
use crate::file;

/// The newest version of the default domain whose rules are known.
pub const NEWEST_OPSET: i64 = 29;

/// How deeply graphs and function calls may be nested in each other.
pub const MAX_NESTING: usize = 48;

/// What a model says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metadata {
    /// The tool that wrote it.
    pub producer_name: String,
    /// That tool's version.
    pub producer_version: String,
    /// The namespace of its name, such as `com.example`.
    pub domain: String,
    /// Its own version.
    pub model_version: i64,
    /// Its documentation.
    pub description: String,
    /// Its graph's name.
    pub graph_name: String,
    /// Its graph's documentation.
    pub graph_description: String,
    /// Any other properties.
    pub custom: BTreeMap<String, String>,
}

/// The contents of a model's files, as they were when it was loaded.
pub struct Files {
    /// The `.onnx` file.
    pub model: Arc<dyn Storage>,
    /// Its external data, by the paths that it gives them.
    pub external: BTreeMap<PathBuf, Arc<dyn Storage>>,
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Files").field("external", &self.external.keys()).finish_non_exhaustive()
    }
}

/// A loaded ONNX file. Its weights are decoded once, and every graph imported from it shares them.
#[derive(Debug)]
pub struct OnnxModel {
    body: Body,
    overridable: Vec<Port>,
    functions: BTreeMap<OperatorName, Function>,
    opsets: Opsets,
    metadata: Metadata,
    files: Files,
    seed: Option<u64>,
}

impl OnnxModel {
    /// Reads a model and its external data.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), &LoadOptions::default())
    }

    /// The same, with changes.
    pub fn open_with(path: &Path, options: &LoadOptions) -> Result<Self> {
        load::check_head(&file::head(path)?).context(|| path.display())?;
        let external = ExternalData::new(Some(path), options, file::open)?;
        load::load(file::open(path)?, external, options).context(|| path.display())
    }

    /// Checks a model in the hub's cache, and has `fetch` put each of its external files there. That gets the file's path
    /// relative to the model's folder.
    pub fn fetch_external_data(path: &Path, fetch: &dyn Fn(&Path) -> Result<()>) -> Result<()> {
        let options = LoadOptions::default();
        let mut external = ExternalData::new(Some(path), &options, file::map_in_place)?;
        external.fetch = Some(fetch);
        load::load(file::map_in_place(path)?, external, &options).map(drop).context(|| path.display())
    }

    /// Reads a model from memory.
    pub fn from_memory(model: Arc<dyn Storage>, options: &LoadOptions) -> Result<Self> {
        load::load(model, ExternalData::new(None, options, file::open)?, options)
    }

    /// The inputs that have no initializer. All but the optional ones must be given.
    pub fn inputs(&self) -> &[Port] {
        &self.body.inputs
    }

    /// The inputs that have an initializer. They are constants, unless [`Specialization`] name them.
    pub fn overridable_inputs(&self) -> &[Port] {
        &self.overridable
    }

    /// The outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.body.outputs
    }

    /// What the model says about itself.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// What it was loaded from.
    pub fn files(&self) -> &Files {
        &self.files
    }
}
