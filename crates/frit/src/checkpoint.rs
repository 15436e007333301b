//! Named weights, for graphs that are built in code.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use frit_cpu::machine_memory;
use frit_formats::file;
use frit_formats::tensors::{self, gguf};
use frit_ir::quant::QuantFormat;
use frit_ir::{Limits, List, Op, ensure, error};

use crate::{DType, Graph, Result, Tensor, Value};

/// Named tensors from safetensors, GGUF or NumPy files. It needs the `checkpoint` feature.
#[derive(Clone)]
pub struct Checkpoint(BTreeMap<String, (Tensor, Option<&'static QuantFormat>)>);

impl Checkpoint {
    /// Opens a `.safetensors`, `.gguf` or `.npz` file, or a folder with `model.safetensors` or the shards that its index lists.
    /// Of a split GGUF file, give the first part.
    ///
    /// The checkpoint keeps a private copy, so the files may be overwritten or deleted afterwards.
    ///
    /// # Errors
    /// When a file is missing or malformed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, limits) = (path.as_ref(), Limits { memory: machine_memory(), ..Limits::default() });
        if path.is_file() && file::head(path)?.starts_with(gguf::MAGIC) {
            let tensors = gguf::open(path)?.into_iter();
            return Ok(Self(tensors.map(|(name, (tensor, format))| (name, (Tensor(tensor), format))).collect()));
        }
        let named = match path.is_dir() {
            true => tensors::read_checkpoint(path, &limits)?.into_iter().collect(),
            false => tensors::read(path, &limits)?,
        };
        Ok(named.into_iter().map(|(name, tensor)| (name, Tensor(tensor))).collect())
    }

    /// The settings in a GGUF file, as a JSON object with dotted keys. Only the file's header is read.
    ///
    /// # Errors
    /// When the file is missing, malformed or truncated.
    pub fn read_metadata(path: impl AsRef<Path>) -> Result<String> {
        gguf::Header::open(path.as_ref())?.metadata()
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// The tensor called `name`. A block-quantized one is `u8`, with a row of blocks for each row of weights.
    ///
    /// # Errors
    /// When there is none.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.entry(name).map(|(tensor, _)| tensor)
    }

    pub(crate) fn entry(&self, name: &str) -> Result<&(Tensor, Option<&'static QuantFormat>)> {
        self.0.get(name).ok_or_else(|| error!(Invalid, "the checkpoint has no tensor {name:?}"))
    }
}

impl FromIterator<(String, Tensor)> for Checkpoint {
    fn from_iter<I: IntoIterator<Item = (String, Tensor)>>(tensors: I) -> Self {
        Self(tensors.into_iter().map(|(name, tensor)| (name, (tensor, None))).collect())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

impl Graph {
    /// Adds a checkpoint's tensor as an `f32` constant, which must have this shape.
    ///
    /// It may be stored as any float type, or block-quantized. [`Graph::linear`] keeps the latter in its format.
    pub fn weight(&mut self, checkpoint: &Checkpoint, name: &str, shape: &[usize]) -> Result<Value> {
        let (tensor, format) = checkpoint.entry(name)?;
        let mut found = tensor.shape().to_vec();
        if let Some((format, row)) = format.zip(found.last_mut()) {
            *row = *row / format.bytes() * format.block();
        }
        let fits = (format.is_some() || tensor.dtype().is_float()) && found == shape;
        let stored = format.map_or(tensor.dtype().name(), QuantFormat::name);
        ensure!(
            fits,
            Invalid,
            "tensor {name:?} is {stored}{}, but must be floats of shape {}",
            List(&found),
            List(shape)
        );
        let stored = self.constant(tensor.clone())?;
        match format {
            Some(format) => self.build([stored], |g, blocks| g.apply(Op::Dequantize(format), &blocks)),
            None => self.cast(stored, DType::F32),
        }
    }
}
