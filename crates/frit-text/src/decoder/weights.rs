//! A decoder's tensors, under the names of either kind of file.

use std::collections::{BTreeSet, HashMap};

use frit::decoder::Matrix;
use frit::{Checkpoint, DType, Result, Tensor};

use super::quantization::{Quantization, Role};
use crate::error::Context;

/// What one tensor may be called inside its layer: first in GGUF, and then in transformers. The first that exists is meant.
pub(crate) type Names<'a> = &'a [&'a str];

pub(crate) struct Weights {
    checkpoint: Checkpoint,
    /// What the decoder's names start with in a folder, which may hold other networks too. A GGUF file has none.
    root: Option<String>,
    quantization: Option<Quantization>,
    /// The layer whose names are meant, and how many there are.
    pub layer: Option<(usize, usize)>,
    used: BTreeSet<String>,
    /// A second graph gets the same matrices, and so shares the first's quantized weights.
    matrices: HashMap<String, Matrix>,
    /// Whether the file itself is quantized.
    pub has_blocks: bool,
}

impl Weights {
    pub fn new(checkpoint: Checkpoint, is_gguf: bool, quantization: Option<Quantization>) -> Self {
        let roots = ["model.language_model.", "language_model.model.", "model."];
        let root = roots.into_iter().find(|root| checkpoint.get(&format!("{root}embed_tokens.weight")).is_ok());
        let root = (!is_gguf).then(|| root.unwrap_or_default().into());
        let (used, matrices) = Default::default();
        Self { checkpoint, root, quantization, layer: None, used, matrices, has_blocks: false }
    }

    pub fn is_gguf(&self) -> bool {
        self.root.is_none()
    }

    fn full_name(&self, name: &str, suffix: &str) -> String {
        match (&self.root, self.layer) {
            (None, None) => format!("{name}{suffix}"),
            (None, Some((layer, _))) => format!("blk.{layer}.{name}{suffix}"),
            (Some(root), Some((layer, _))) => format!("{root}layers.{layer}.{name}{suffix}"),
            (Some(root), None) if name == "lm_head" => {
                format!("{}{name}{suffix}", if root.starts_with("language_model.") { "language_model." } else { "" })
            }
            (Some(root), None) => format!("{root}{name}{suffix}"),
        }
    }

    /// A few tensors have no `.weight` after their names, and count as weights too.
    fn find(&self, names: Names<'_>, suffix: &str) -> Option<String> {
        let suffixes = if suffix == ".weight" { &[suffix, ""][..] } else { &[suffix] };
        let mut all = names.iter().flat_map(|name| suffixes.iter().map(|suffix| self.full_name(name, suffix)));
        all.find(|name| self.checkpoint.get(name).is_ok())
    }

    pub fn has(&self, names: Names<'_>) -> bool {
        self.find(names, ".weight").is_some()
    }

    /// The full name of a weight, which then counts as used.
    pub fn take(&mut self, names: Names<'_>) -> Result<String> {
        let usual = || self.full_name(names[usize::from(!self.is_gguf()).min(names.len() - 1)], ".weight");
        let name =
            self.find(names, ".weight").ok_or_else(|| error!(Invalid, "the model has no tensor {:?}", usual()))?;
        self.used.insert(name.clone());
        Ok(name)
    }

    fn floats(&self, name: &str, count: Option<usize>) -> Result<Tensor> {
        let tensor = self.checkpoint.get(name)?;
        let found = tensor.shape().iter().product();
        let wanted = count.unwrap_or(found);
        let fits = tensor.dtype().is_float() && found == wanted;
        ensure!(fits, Invalid, "tensor {name:?} is {:?}, but must be {wanted} floats", tensor.view());
        tensor.cast(DType::F32)?.reshape(&[found])
    }

    /// A small weight of any shape, as an `f32` vector.
    pub fn vector(&mut self, names: Names<'_>, length: usize) -> Result<Tensor> {
        self.take(names).and_then(|name| self.floats(&name, Some(length)))
    }

    pub fn bias(&mut self, names: Names<'_>, length: usize) -> Result<Option<Tensor>> {
        let Some(name) = self.find(names, ".bias") else { return Ok(None) };
        self.used.insert(name.clone());
        self.floats(&name, Some(length)).map(Some)
    }

    /// The elements of the tensor with this full name, if there is one.
    pub fn numbers(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        self.used.insert(name.into());
        self.checkpoint.get(name).ok().map(|_| Ok(self.floats(name, None)?.values()?.into_owned())).transpose()
    }

    /// Weights with rows of `inputs`, and with `outputs` rows if that is given.
    pub fn matrix(
        &mut self,
        names: Names<'_>,
        role: Role,
        outputs: Option<usize>,
        inputs: Option<usize>,
    ) -> Result<Matrix> {
        let name = self.take(names)?;
        let stored = self.checkpoint.matrix(&name)?;
        let (rows, columns) = (stored.shape()[stored.shape().len() - 2], stored.shape()[stored.shape().len() - 1]);
        let wanted = [outputs.unwrap_or(rows), inputs.unwrap_or(columns)];
        ensure!(
            wanted == [rows, columns],
            Invalid,
            "tensor {name:?} is {stored:?}, but the settings call for {wanted:?}"
        );
        self.has_blocks |= stored.is_quantized();
        let Some(format) = self.quantization.and_then(|quantization| quantization.format(role, self.layer, columns))
        else {
            return Ok(stored);
        };
        let quantized = stored.quantized(format).context(format_args!("tensor {name:?}"))?;
        Ok(self.matrices.entry(name).or_insert(quantized).clone())
    }

    /// Lets a weight and its bias go unused.
    pub fn skip(&mut self, names: Names<'_>) {
        self.used.extend([self.find(names, ".weight"), self.find(names, ".bias")].into_iter().flatten());
    }

    /// Refuses a tensor of the first `layers` layers, or around them, that the graph has no place for.
    pub fn refuse_unused(&self, layers: usize) -> Result<()> {
        let is_further = |name: &str| {
            let layer = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
            layer.is_some_and(|layer| layer >= layers)
        };
        let matters = |name: &&str| match &self.root {
            None => !is_further(name),
            Some(root) => name.starts_with(root) && !name.ends_with(".inv_freq"),
        };
        match self.checkpoint.names().filter(matters).find(|name| !self.used.contains(*name)) {
            Some(name) => bail!(Unsupported, "the model has a tensor {name:?}, which Frit does not know"),
            None => Ok(()),
        }
    }
}
