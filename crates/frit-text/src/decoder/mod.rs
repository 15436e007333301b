//! From a model's files to its graph.

mod attention;
mod batch;
mod config;
mod feed_forward;
mod from_gguf;
mod from_json;
mod network;
mod quantization;
mod recurrent;
mod rope;
mod weights;

use std::path::Path;

use frit::{Checkpoint, DType, Dim, Graph, Model, Precision, Reduce, Result, Value};

use crate::error::Context;
use crate::settings::Settings;
use batch::Batch;
pub(crate) use batch::{FIELDS, State};
pub(crate) use config::Activation;
use config::Config;
use network::Network;
pub use quantization::Quantization;
use rope::Stretch;
use weights::Weights;

/// The most tokens that a step gives for a sequence to sample from.
const CANDIDATES: usize = 64;

/// A model's settings and weights.
pub(crate) struct Decoder {
    config: Config,
    weights: Weights,
}

/// What an engine must know of the graph of a step.
pub(crate) struct Layout {
    pub states: Vec<State>,
    pub vocabulary: usize,
    pub context: usize,
    pub candidates: usize,
    /// The length of the convolutions of a model that has recurrent layers.
    pub taps: Option<usize>,
    /// The length beyond which a sequence's keys are all turned by other angles.
    pub long_after: Option<usize>,
}

fn read_folder(folder: &Path, settings: &Settings) -> Result<Config> {
    from_json::read(settings).context(folder.join("config.json").display())
}

/// Refuses a folder's `config.json`, unless Frit can run what it describes.
pub(crate) fn check_settings(folder: &Path, settings: &Settings) -> Result<()> {
    read_folder(folder, settings).map(drop)
}

impl Decoder {
    /// `settings` are a folder's `config.json`, or a GGUF file's metadata.
    pub fn open(path: &Path, settings: &Settings, quantization: Option<Quantization>) -> Result<Self> {
        let open = |is_gguf| Checkpoint::open(path).map(|checkpoint| Weights::new(checkpoint, is_gguf, quantization));
        // What can be refused from the settings alone is refused before the weights are copied.
        if path.is_dir() {
            return Ok(Self { config: read_folder(path, settings)?, weights: open(false)? });
        }
        from_gguf::family(settings).context(path.display())?;
        let mut weights = open(true)?;
        Ok(Self { config: from_gguf::read(settings, &mut weights).context(path.display())?, weights })
    }

    fn logits(
        &mut self,
        g: &mut Graph,
        batch: &mut Batch,
        precision: Precision,
        wanted: Option<Value>,
    ) -> Result<Value> {
        ensure!(!self.config.layers.is_empty(), Invalid, "the model has no layers");
        let cache_type = match precision {
            Precision::F16 => Some(DType::F16),
            Precision::Bf16 => Some(DType::BF16),
            _ => None,
        };
        let (config, weights) = (&self.config, &mut self.weights);
        Network { g, config, weights, batch, cache_type, angles: Vec::new(), caches: Vec::new() }.logits(wanted)
    }

    /// From `input_ids` to `logits`, with no state.
    pub fn whole_pass(&mut self) -> Result<Model> {
        let (g, count) = (&mut Graph::new(), Dim::from("tokens"));
        let ids = g.input("input_ids", DType::I64, [Dim::ONE, count.clone()])?;
        let ids = g.reshape(ids, [count])?;
        let mut batch = Batch::of_sequence(g, ids, self.config.taps)?;
        let logits = self.logits(g, &mut batch, Precision::F32, None)?;
        g.unsqueeze(logits, 0).and_then(|logits| g.output("logits", logits))?;
        g.model()
    }

    /// One step of generation for a [`Batch`].
    ///
    /// `wanted` lists the tokens that something follows, in three groups, so that little has to leave the device:
    ///
    /// | Tokens | Output |
    /// |---|---|
    /// | First, as many as are left over | `best`: the best id, as a float, and its logit |
    /// | One for each of `temperatures` | `candidates`: the best ids, their logits, and the sum of all tokens' weights |
    /// | Last, one for each of `unfiltered` | `logits` |
    pub fn step(&mut self, precision: Precision) -> Result<(Model, Layout)> {
        let g = &mut Graph::new();
        let mut batch = Batch::of_inputs(g, self.config.taps)?;
        let [all, sampled, unfiltered] = ["wanted", "sampled", "unfiltered"].map(Dim::from);
        let wanted = g.input("wanted", DType::I32, [all.clone()])?;
        let temperatures = g.input("temperatures", DType::F32, [sampled.clone(), Dim::ONE])?;
        g.input("unfiltered", DType::I32, [unfiltered.clone(), Dim::ZERO])?;
        let logits = self.logits(g, &mut batch, precision, Some(wanted))?;
        let vocabulary = g.length(logits, 1)?.as_usize().unwrap_or_default();
        ensure!(vocabulary <= 1 << 24, Unsupported, "a vocabulary of {vocabulary} tokens is too large");

        g.set_label("sampling");
        let greedy = all - sampled.clone() - unfiltered.clone();
        let rows = g.slice(logits, 0, 0, greedy.clone())?;
        let best = g.argmax(rows, 1).and_then(|ids| with_logits(g, rows, ids))?;
        g.concat(&best, 1).and_then(|best| g.output("best", best))?;

        let (rows, candidates) = (g.slice(logits, 0, greedy.clone(), sampled.clone())?, CANDIDATES.min(vocabulary));
        let [ids, top] = g.top_k_indices(rows, 1, candidates).and_then(|ids| with_logits(g, rows, ids))?;
        let gaps = g.slice(top, 1, 0, 1).and_then(|highest| g.sub(rows, highest))?;
        let weights = g.div(gaps, temperatures).and_then(|gaps| g.exp(gaps))?;
        let mass = g.reduce(weights, &[1], Reduce::Sum)?;
        g.concat(&[ids, top, mass], 1).and_then(|all| g.output("candidates", all))?;

        g.slice(logits, 0, greedy + sampled, unfiltered).and_then(|rows| g.output("logits", rows))?;
        let long_after = self.config.ropes().find_map(|rope| match rope.stretch {
            Some(Stretch::Long { after, .. }) => Some(after),
            _ => None,
        });
        let (states, context, taps) = (batch.states.unwrap_or_default(), self.config.context, self.config.taps);
        Ok((g.model()?, Layout { states, vocabulary, context, candidates, taps, long_after }))
    }
}

/// Some ids of each row as floats, and their logits.
fn with_logits(g: &mut Graph, logits: Value, ids: Value) -> Result<[Value; 2]> {
    Ok([g.cast(ids, DType::F32)?, g.gather_elements(logits, ids, 1)?])
}
