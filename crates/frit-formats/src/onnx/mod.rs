//! The ONNX importer.
//!
//! [`OnnxModel`] is a loaded file. Importing it gives a [`Graph`](frit_ir::Graph) in which every rank is fixed and every
//! length is symbolic, or says what it must first be told about the inputs: see [`Pins`].

mod attributes;
mod context;
mod custom;
mod form;
mod import;
mod item;
mod known;
mod load;
mod ops;
mod page;
mod pins;
mod proto;
mod sizes;
mod subgraph;
mod support;
mod syntax;
mod tensor;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use frit_ir::{Context as _, Result, Storage};

pub use self::custom::{AttributeValue, CustomKernel, CustomNode, CustomOperators};
pub use self::import::{Import, Imported};
use self::load::ExternalData;
pub use self::page::operator_page;
pub use self::pins::{Needs, Pin, PinAxes, Pins};
use self::syntax::{Body, Function, OperatorName, Opsets};
pub use self::tensor::{read_tensor, read_value, write_tensor, write_value};
pub use self::types::{Axis, OnnxValue, Port, ValueType};
use crate::mapped::MappedFile;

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

/// A loaded ONNX file. Its weights are decoded once, and every graph imported from it shares them.
#[derive(Debug)]
pub struct OnnxModel {
    body: Body,
    overridable: Vec<Port>,
    functions: BTreeMap<OperatorName, Function>,
    opsets: Opsets,
    metadata: Metadata,
    /// The most guesses that an import of it has made.
    guesses: AtomicUsize,
}

impl OnnxModel {
    /// Maps a model and its external data. The files must not change while it, or a graph from it, is in use.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        load::load(MappedFile::open(path)?, ExternalData::beside(path)).context(|| path.display())
    }

    /// As [`OnnxModel::open`], but `fetch` first gets the path of each external file, relative to the model's folder.
    pub fn open_fetching(path: &Path, fetch: impl FnMut(&Path) -> Result<()> + 'static) -> Result<Self> {
        let mut external = ExternalData::beside(path);
        external.fetch = Some(Box::new(fetch));
        load::load(MappedFile::open(path)?, external).context(|| path.display())
    }

    /// Reads a model from memory. `external` holds the files that it refers to, by the names that it gives them.
    pub fn from_memory(model: Arc<dyn Storage>, external: &BTreeMap<String, Arc<dyn Storage>>) -> Result<Self> {
        load::load(model, ExternalData::in_memory(external)?)
    }

    /// The inputs that have no initializer. All but the optional ones must be given.
    pub fn inputs(&self) -> &[Port] {
        &self.body.inputs
    }

    /// The inputs that have an initializer. They are constants, unless [`Pins`] name them.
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
}
