//! The graph of a decoder. Its blocks are in the sibling modules.

use frit::decoder::Matrix;
use frit::{DType, Dim, Graph, Result, Tensor, Value};

use super::batch::Batch;
use super::config::{Config, Family, Mixer};
use super::quantization::Role;
use super::rope::Rope;
use super::weights::{Names, Weights};

pub(super) struct Network<'a> {
    pub g: &'a mut Graph,
    pub config: &'a Config,
    pub weights: &'a mut Weights,
    pub batch: &'a mut Batch,
    /// The type of the KV cache, if the weights don't decide it.
    pub cache_type: Option<DType>,
    /// The cosines and the sines of each RoPE so far.
    pub angles: Vec<(&'a Rope, [Value; 2])>,
    /// Each layer's cache so far, with its window.
    pub caches: Vec<(Value, Option<usize>)>,
}

impl Network<'_> {
    /// The logits that follow each token, or only the `wanted` ones.
    pub fn logits(&mut self, wanted: Option<Value>) -> Result<Value> {
        let (config, count) = (self.config, self.config.layers.len());
        self.weights.layer = None;
        self.g.set_label("embedding");
        let table = self.weights.matrix(&["token_embd", "embed_tokens"], Role::Vocabulary, None, Some(config.width))?;
        let mut x = self.g.embed(&table, self.batch.ids).and_then(|x| self.scale(x, config.embedding_scale))?;
        let mut layer_inputs = self.layer_inputs(x)?;
        for (layer, mixer) in config.layers.iter().enumerate() {
            self.weights.layer = Some((layer, count));
            self.g.set_label(&format!("layer {layer}"));
            let normalized = self.norm(x, &["attn_norm", "input_layernorm", "operator_norm"])?;
            let mixed = match mixer {
                Mixer::Attention(attention) => {
                    self.attention(normalized, attention, layer + config.sharing_layers >= count)?
                }
                Mixer::Convolution => self.short_convolution(normalized)?,
                Mixer::DeltaNet(settings) => self.delta_net(normalized, *settings)?,
            };
            x = self.add_residual(x, mixed, &["post_attention_norm", "post_attention_layernorm"])?;
            // From here on, tokens don't affect each other.
            if let Some(wanted) = wanted.filter(|_| layer + 1 == count) {
                x = self.g.gather(x, wanted, 0)?;
                layer_inputs = layer_inputs.map(|inputs| self.g.gather(inputs, wanted, 0)).transpose()?;
            }
            let changed = self.feed_forward(x)?;
            x = self.add_residual(x, changed, &["post_ffw_norm", "post_feedforward_layernorm"])?;
            if config.family == Family::Gemma4 {
                x = self.finish_gemma4_layer(x, layer_inputs, layer)?;
            }
        }

        self.weights.layer = None;
        self.g.set_label("output");
        let x = self.norm(x, &["output_norm", "norm", "token_embd_norm", "embedding_norm"])?;
        let output = match ["output", "lm_head"] {
            names if config.is_tied && !self.weights.has(&names) => table,
            names => self.weights.matrix(&names, Role::Vocabulary, Some(table.shape()[0]), Some(config.width))?,
        };
        self.weights.refuse_unused(count)?;
        let logits = self.g.project(x, &output).and_then(|logits| self.scale(logits, config.logit_divisor.recip()))?;
        let Some(cap) = config.logit_cap else { return Ok(logits) };
        self.scale(logits, cap.recip()).and_then(|x| self.g.tanh(x)).and_then(|x| self.scale(x, cap))
    }

    fn add_residual(&mut self, x: Value, change: Value, norm: Names<'_>) -> Result<Value> {
        let change = if self.config.family.is_gemma() { self.norm(change, norm)? } else { change };
        let change = self.scale(change, self.config.residual_scale)?;
        self.g.add(x, change)
    }

    /// Gemma 4's embeddings for each layer, `[tokens, layers, width]`.
    fn layer_inputs(&mut self, embedded: Value) -> Result<Option<Value>> {
        const TABLE: Names<'_> = &["per_layer_token_embd", "embed_tokens_per_layer"];
        if self.config.family != Family::Gemma4 || !self.weights.has(TABLE) {
            return Ok(None);
        }
        let (table, count) = (self.weights.matrix(TABLE, Role::Vocabulary, None, None)?, self.config.layers.len());
        let width = table.shape()[1] / count;
        let own = self.g.embed(&table, self.batch.ids).and_then(|own| self.split(own, count))?;
        let own = self.scale(own, (width as f32).sqrt())?;
        let projected =
            self.linear(embedded, &["per_layer_model_proj", "per_layer_model_projection"], Some(count * width))?;
        let projected =
            self.scale(projected, (self.config.width as f32).sqrt().recip()).and_then(|x| self.split(x, count))?;
        let projected = self.norm(projected, &["per_layer_proj_norm", "per_layer_projection_norm"])?;
        self.g.add(projected, own).and_then(|sum| self.scale(sum, 0.5f32.sqrt())).map(Some)
    }

    fn finish_gemma4_layer(&mut self, mut x: Value, layer_inputs: Option<Value>, layer: usize) -> Result<Value> {
        if let Some(inputs) = layer_inputs {
            let input = self.g.slice(inputs, 1, layer, 1).and_then(|input| self.g.squeeze(input, &[1]))?;
            let gate = self.linear(x, &["inp_gate", "per_layer_input_gate"], Some(self.width(input)?))?;
            let gated = self.config.activation.apply(self.g, gate).and_then(|gate| self.g.mul(gate, input))?;
            let change = self.linear(gated, &["proj", "per_layer_projection"], Some(self.config.width))?;
            x = self.add_residual(x, change, &["post_norm", "post_per_layer_input_norm"])?;
        }
        const SCALE: Names<'_> = &["layer_output_scale", "layer_scalar"];
        if self.weights.has(SCALE) { self.vector(SCALE, 1).and_then(|scale| self.g.mul(x, scale)) } else { Ok(x) }
    }

    /// The length of the last axis.
    pub fn width(&self, x: Value) -> Result<usize> {
        self.g.length(x, -1)?.as_usize().ok_or_else(|| error!(Internal, "a decoder's widths are numbers"))
    }

    /// `[tokens, parts * width]` as `[tokens, parts, width]`.
    pub fn split(&mut self, x: Value, parts: usize) -> Result<Value> {
        self.g.reshape(x, [self.g.length(x, 0)?, parts.into(), (self.width(x)? / parts).into()])
    }

    /// The reverse.
    pub fn join(&mut self, x: Value) -> Result<Value> {
        let shape = self.g.shape(x)?;
        self.g.reshape(x, [shape[0].clone(), Dim::product(&shape[1..])])
    }

    pub fn scale(&mut self, x: Value, factor: f32) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.g.scalar(factor).and_then(|factor| self.g.mul(x, factor)) }
    }

    pub fn vector(&mut self, names: Names<'_>, length: usize) -> Result<Value> {
        self.g.constant(self.weights.vector(names, length)?)
    }

    pub fn gain(&mut self, names: Names<'_>, length: usize) -> Result<Value> {
        let stored = self.vector(names, length)?;
        if self.config.has_centered_gains { self.g.affine(stored, 1.0, 1.0) } else { Ok(stored) }
    }

    pub fn norm(&mut self, x: Value, names: Names<'_>) -> Result<Value> {
        let gain = self.gain(names, self.width(x)?)?;
        self.g.rms_norm(x, gain, self.config.epsilon)
    }

    /// An RMS norm with one gain for all elements.
    pub fn plain_norm(&mut self, x: Value, gain: f32, epsilon: f32) -> Result<Value> {
        let gain = self.g.scalar(gain)?;
        self.g.rms_norm(x, gain, epsilon)
    }

    /// A linear layer with any bias that the file has.
    pub fn linear(&mut self, x: Value, names: Names<'_>, outputs: Option<usize>) -> Result<Value> {
        self.linear_as(Role::Ordinary, x, names, outputs)
    }

    pub fn linear_as(&mut self, role: Role, x: Value, names: Names<'_>, outputs: Option<usize>) -> Result<Value> {
        let matrix = self.weights.matrix(names, role, outputs, Some(self.width(x)?))?;
        let bias = self.weights.bias(names, matrix.shape()[0])?;
        self.apply(x, &matrix, bias)
    }

    /// A linear layer whose one matrix holds several, with these numbers of outputs or in equal parts.
    pub fn fused_linear<const N: usize>(
        &mut self,
        x: Value,
        names: Names<'_>,
        outputs: Option<[usize; N]>,
    ) -> Result<[Value; N]> {
        let total = outputs.map(|outputs| outputs.iter().sum());
        let matrix = self.weights.matrix(names, Role::Ordinary, total, Some(self.width(x)?))?;
        let rows = matrix.shape()[0];
        ensure!(
            outputs.is_some() || rows.is_multiple_of(N),
            Invalid,
            "{matrix:?} can't be cut into {N} equal matrices"
        );
        let (bias, mut results, mut end) = (self.weights.bias(names, rows)?, [x; N], 0);
        for (result, count) in results.iter_mut().zip(outputs.unwrap_or([rows / N; N])) {
            end += count;
            let part = |bias: &Tensor| Tensor::new(&[count], bias.values::<f32>()?[end - count..end].to_vec());
            *result = self.apply(x, &matrix.rows(end - count..end)?, bias.as_ref().map(part).transpose()?)?;
        }
        Ok(results)
    }

    fn apply(&mut self, x: Value, matrix: &Matrix, bias: Option<Tensor>) -> Result<Value> {
        let product = self.g.project(x, matrix)?;
        bias.map_or(Ok(product), |bias| self.g.constant(bias).and_then(|bias| self.g.add(product, bias)))
    }
}
