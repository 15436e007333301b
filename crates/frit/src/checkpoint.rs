//! Named weights, for graphs that are built in code.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use frit_formats::tensors;
use frit_ir::{Limits, List, ensure, error};

use crate::memory::machine_memory;
use crate::{DType, Graph, Result, Tensor, Value};

/// Named tensors from safetensors or NumPy files. It needs the `checkpoint` feature.
#[derive(Clone)]
pub struct Checkpoint(BTreeMap<String, Tensor>);

impl Checkpoint {
    /// Opens a `.safetensors` or `.npz` file, or a folder with `model.safetensors` or the shards that its index lists.
    ///
    /// The checkpoint keeps a private copy, so the files may be overwritten or deleted afterwards.
    ///
    /// # Errors
    /// When a file is missing or malformed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, limits) = (path.as_ref(), Limits { memory: machine_memory(), ..Limits::default() });
        let named = match path.is_dir() {
            true => tensors::read_checkpoint(path, &limits)?.into_iter().collect(),
            false => tensors::read(path, &limits)?,
        };
        Ok(named.into_iter().map(|(name, tensor)| (name, Tensor(tensor))).collect())
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The tensor called `name`.
    ///
    /// # Errors
    /// When there is none.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.0.get(name).ok_or_else(|| error!(Invalid, "the checkpoint has no tensor {name:?}"))
    }
}

impl FromIterator<(String, Tensor)> for Checkpoint {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().collect())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

impl Graph {
    /// Adds a checkpoint's tensor as an `f32` constant. It may be stored as any float type, and must have this shape.
    pub fn weight(&mut self, checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Value> {
        let tensor = checkpoint.get(name)?;
        let (dtype, found) = (tensor.dtype(), tensor.shape());
        let fits = dtype.is_float() && found == shape;
        ensure!(
            fits,
            Invalid,
            "tensor {name:?} is {dtype}{}, but must be floats of shape {}",
            List(found),
            List(shape)
        );
        self.constant(tensor.clone()).and_then(|stored| self.cast(stored, DType::F32))
    }
}
