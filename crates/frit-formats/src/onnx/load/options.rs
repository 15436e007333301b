//! What a caller may change about a model as it is loaded.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use frit_ir::{Storage, Tensor};

use crate::onnx::proto::{Dimension, text};

/// The default changes nothing.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// Where external data is, if not beside the model.
    pub external_folder: Option<PathBuf>,
    /// External data that is in memory, by the file names that the model gives it.
    pub external_files: BTreeMap<String, Arc<dyn Storage>>,
    /// Tensors to take in place of the main graph's initializers of these names.
    pub initializers: BTreeMap<String, Tensor>,
    /// Lengths for the axes of inputs and outputs that have these names.
    pub named_lengths: BTreeMap<String, usize>,
    /// Lengths for the open axes that have these denotations, such as `DATA_BATCH`. The keys are in upper case.
    pub denoted_lengths: BTreeMap<String, usize>,
    /// Starts the streams of the random operators that have no seed of their own.
    pub seed: Option<u64>,
}

impl LoadOptions {
    /// Gives an open axis its length, if there is one for it.
    pub(super) fn fix(&self, axis: &mut Dimension) {
        let denoted = || self.denoted_lengths.get(&text(&axis.denotation).to_uppercase());
        if let Some(&length) = self.named_lengths.get(&text(&axis.dim_param)).or_else(denoted)
            && axis.dim_value.is_none_or(|declared| declared < 0)
        {
            axis.dim_value = i64::try_from(length).ok();
        }
    }
}
