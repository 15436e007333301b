//! Runs an encoder's network on a batch of texts: Frit's own graph, or an ONNX export.

use std::path::Path;

use frit::{Checkpoint, DType, Device, Model, Program, Result, SessionPool, Tensor};

use super::Passage;
use super::bert::{self, FIRSTS, Head, INPUTS};
use crate::LoadOptions;
use crate::settings::Settings;

/// The inputs that an export may have.
const EXPORTED_INPUTS: [&str; 4] = ["input_ids", "token_type_ids", "position_ids", "attention_mask"];

enum Form {
    /// The texts lie along one axis.
    Packed { has_types: bool },
    /// Each has a row, and is padded to the longest.
    Padded { output: String, padding: u32, joins: bool },
}

pub(super) struct Network {
    pub sessions: SessionPool,
    form: Form,
    head: Head,
    /// The position of a text's first token.
    first_position: usize,
    pub vocabulary: usize,
    /// The most tokens that it has positions for.
    pub context: usize,
}

/// The output of an export that is meant, if the model is that of a text encoder.
pub(super) fn exported_output(model: &Model, head: Head) -> Option<&str> {
    let takes = |name| model.inputs().iter().any(|port| port.name() == name);
    let is_for_text =
        takes(EXPORTED_INPUTS[0]) && model.inputs().iter().all(|port| EXPORTED_INPUTS.contains(&port.name()));
    let names: &[_] =
        if head == Head::Score { &["logits"] } else { &["last_hidden_state", "token_embeddings", "output_0"] };
    names.iter().copied().find(|&name| is_for_text && model.outputs().iter().any(|port| port.name() == name))
}

impl Network {
    /// From the safetensors in `folder`, unless there is an export.
    pub fn open(
        folder: &Path,
        export: Option<&Model>,
        config: &Settings,
        head: Head,
        options: &LoadOptions,
    ) -> Result<Self> {
        let kind: String = config.get("model_type")?.unwrap_or_default();
        let counts_from_padding = ["roberta", "camembert", "mpnet"].iter().any(|family| kind.ends_with(family));
        let padding = config.get("pad_token_id")?.unwrap_or(u32::from(counts_from_padding));
        let first_position = if counts_from_padding { padding as usize + 1 } else { 0 };
        let (model, form, head, [vocabulary, _, positions]) = match export {
            None => {
                let (model, counts) = bert::build(&Checkpoint::open(folder)?, config, head)?;
                (model, Form::Packed { has_types: counts[1] > 1 }, head, counts)
            }
            Some(model) => {
                let refusal = || {
                    error!(
                        Unsupported,
                        "the ONNX model is no text encoder: it takes {:?} and gives {:?}",
                        model.inputs(),
                        model.outputs()
                    )
                };
                let output = exported_output(model, head).ok_or_else(refusal)?.into();
                // An export that is quantized dynamically takes its ranges from the whole batch.
                let joins =
                    model.inputs().iter().any(|port| port.name() == "attention_mask") && model.has_independent_rows();
                let [vocabulary, positions] = ["vocab_size", "max_position_embeddings"].map(|key| config.get(key));
                let counts = [vocabulary?.unwrap_or(i32::MAX as usize), 0, positions?.unwrap_or(512 + first_position)];
                (
                    model.clone(),
                    Form::Padded { output, padding, joins },
                    if head == Head::First { Head::Tokens } else { head },
                    counts,
                )
            }
        };
        let sessions = SessionPool::new(model.compile(options.device, options.profile.clone())?);
        Ok(Self { sessions, form, head, first_position, vocabulary, context: positions.saturating_sub(first_position) })
    }

    pub fn program(&self) -> &Program {
        self.sessions.program()
    }

    fn is_on_gpu(&self) -> bool {
        matches!(self.program().device(), Device::Cuda(_) | Device::Wgpu(_))
    }

    /// The tokens that a run should have at most. On a CPU, more would only push its activations out of the cache.
    pub fn budget(&self) -> usize {
        if self.is_on_gpu() { 16_384 } else { 1024 }
    }

    /// How many of `passages`, the longest first, make the next run.
    pub fn take(&self, passages: &[&Passage]) -> usize {
        let (longest, mut tokens) = (passages[0].len(), 0);
        let fits = |passage: &&&Passage| {
            let (size, may_join) = match self.form {
                Form::Packed { .. } => (passage.len(), true),
                Form::Padded { joins, .. } => {
                    (longest, joins && (self.is_on_gpu() || passage.len() * 8 >= longest * 7))
                }
            };
            tokens += size;
            may_join && tokens <= self.budget()
        };
        passages.iter().take_while(fits).count().max(1)
    }

    /// Calls `finish` with the rows of each passage, and their width.
    pub fn run(
        &self,
        passages: &[&Passage],
        mut finish: impl FnMut(&Passage, &[f32], usize) -> Result<()>,
    ) -> Result<()> {
        let (inputs, output, stride) = match &self.form {
            Form::Packed { has_types } => (self.packed(passages, *has_types)?, "rows", None),
            Form::Padded { output, padding, .. } => {
                (self.padded(passages, *padding)?, output.as_str(), Some(passages[0].len()))
            }
        };
        let rows = self.sessions.with_session(|session| session.run(&inputs))?.get(output)?.clone();
        let rows = if rows.dtype() == DType::F32 { rows } else { rows.cast(DType::F32)? };
        let (width, values, mut start) = (rows.shape().last().copied().unwrap_or(1).max(1), rows.values::<f32>()?, 0);
        for passage in passages {
            let (count, step) =
                if self.head == Head::Tokens { (passage.len(), stride.unwrap_or(passage.len())) } else { (1, 1) };
            let own = values.get(start * width..(start + count) * width);
            finish(
                passage,
                own.ok_or_else(|| error!(Invalid, "the model gives {:?}, which is too little", rows.view()))?,
                width,
            )?;
            start += step;
        }
        Ok(())
    }

    fn packed(&self, passages: &[&Passage], has_types: bool) -> Result<Vec<(&str, Tensor)>> {
        let (mut columns, mut firsts): ([Vec<i32>; 5], Vec<i32>) = Default::default();
        let mut push =
            |fields: [usize; 5]| columns.iter_mut().zip(fields).for_each(|(column, field)| column.push(field as i32));
        let mut start = 0;
        for passage in passages {
            firsts.push(start as i32);
            for (at, &id) in passage.ids.iter().enumerate() {
                push([
                    id as usize,
                    usize::from(has_types && at >= passage.second),
                    self.first_position + at,
                    start,
                    start + passage.len(),
                ]);
            }
            start += passage.len();
        }
        // A GPU records its launches for each set of sizes, so it gets few.
        if self.is_on_gpu() {
            (start..crate::bucket(start)).for_each(|at| push([0, 0, 0, at, at + 1]));
            firsts.resize(firsts.len().next_power_of_two(), 0);
        }
        let firsts = (self.head != Head::Tokens).then_some((FIRSTS, firsts));
        INPUTS
            .into_iter()
            .zip(columns)
            .chain(firsts)
            .map(|(name, column)| Ok((name, Tensor::new(&[column.len()], column)?)))
            .collect()
    }

    fn padded(&self, passages: &[&Passage], padding: u32) -> Result<Vec<(&str, Tensor)>> {
        let shape = [passages.len(), passages[0].len()];
        let element = |name: &str, passage: &Passage, at: usize| match name {
            "input_ids" => passage.ids.get(at).copied().unwrap_or(padding).into(),
            "token_type_ids" => (passage.second..passage.len()).contains(&at).into(),
            "position_ids" => (self.first_position + at) as i64,
            _ => (at < passage.len()).into(),
        };
        let mut inputs = Vec::new();
        for port in self.program().model().inputs() {
            let elements =
                passages.iter().flat_map(|passage| (0..shape[1]).map(|at| element(port.name(), passage, at)));
            inputs.push((
                port.name(),
                Tensor::new::<i64>(&shape, elements.collect())?.cast(port.dtype().unwrap_or(DType::I64))?,
            ));
        }
        Ok(inputs)
    }
}
