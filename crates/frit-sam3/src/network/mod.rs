//! The model as graphs. Tokens are rows of a matrix, and feature maps are `[height, width, channels]`: there is no batch.

mod decoder;
mod encoders;
mod masks;
mod positions;
mod vision;

use frit::{Checkpoint, DType, Dim, Graph, Result, Tensor, Value, Window};

use crate::config::{Activation, Config, Stack};

/// What the detector's layer norms use, whatever their configuration says.
const EPSILON: f32 = 1e-5;

/// A graph under construction, and the weights that it reads.
pub struct Network<'a> {
    pub g: Graph,
    pub config: &'a Config,
    checkpoint: &'a Checkpoint,
    /// What the video model's checkpoint puts in front of the detector's names.
    prefix: &'static str,
    /// Intermediate results, under the names that the reference gives them.
    pub stages: Vec<(String, Value)>,
}

/// The tokens that say what to look for.
#[derive(Clone, Copy)]
pub struct PromptTokens {
    pub tokens: Value,
    /// For each token, 1 if it counts and 0 if it is padding.
    pub valid: Value,
}

fn dims<const N: usize>(lengths: [usize; N]) -> [Dim; N] {
    lengths.map(Dim::from)
}

impl<'a> Network<'a> {
    pub fn new(config: &'a Config, checkpoint: &'a Checkpoint) -> Self {
        const NESTED: &str = "detector_model.";
        let prefix = if checkpoint.names().any(|name| name.starts_with(NESTED)) { NESTED } else { "" };
        Self { g: Graph::new(), config, checkpoint, prefix, stages: Vec::new() }
    }

    /// Everything after the image and the prompt are encoded. It adds the four outputs.
    pub fn detector(&mut self, levels: [Value; 3], prompt: PromptTokens) -> Result<()> {
        let memory = self.image_encoder(levels[2], prompt)?;
        let decoded = self.decoder(memory, prompt)?;
        let (masks, logits) =
            (self.masks(levels, memory, prompt, decoded.queries)?, self.scores(decoded.queries, prompt)?);
        for (name, value) in [("pred_masks", masks), ("pred_boxes", decoded.corners), ("pred_logits", logits)] {
            self.g.unsqueeze(value, 0).and_then(|batch| self.g.output(name, batch))?;
        }
        self.g.output("presence_logits", decoded.presence)
    }

    /// Adds the input `attention_mask`, which is `[1, length]`, and gives it as a vector of ones and zeros.
    pub fn attention_mask(&mut self, length: impl Into<Dim>) -> Result<Value> {
        let mask = self.g.input("attention_mask", DType::I64, [1.into(), length.into()])?;
        let valid = self.g.squeeze(mask, &[0]).and_then(|row| self.g.cast(row, DType::Bool))?;
        self.g.cast(valid, DType::F32)
    }

    fn stage(&mut self, name: impl Into<String>, value: Value) -> Value {
        self.stages.push((name.into(), value));
        value
    }

    fn weight(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        self.g.set_label(name.rsplit_once('.').map_or(name, |(module, _)| module));
        self.g.weight(self.checkpoint, &format!("{}{name}", self.prefix), shape)
    }

    /// A module's weight, and its bias of `outputs` values.
    fn parameters(&mut self, module: &str, shape: &[usize], outputs: usize) -> Result<(Value, Value)> {
        Ok((self.weight(&format!("{module}.weight"), shape)?, self.weight(&format!("{module}.bias"), &[outputs])?))
    }

    fn table(&mut self, shape: &[usize], values: impl Iterator<Item = f64>) -> Result<Value> {
        self.g.constant(Tensor::new(shape, values.map(|value| value as f32).collect())?)
    }

    /// The length of the last axis, which is always a number.
    fn width(&self, x: Value) -> Result<usize> {
        Ok(self.g.length(x, -1)?.as_usize().unwrap_or(0))
    }

    fn linear(&mut self, module: &str, x: Value, outputs: usize) -> Result<Value> {
        let (weights, bias) = self.parameters(module, &[outputs, self.width(x)?], outputs)?;
        self.g.linear(x, weights, Some(bias))
    }

    fn norm_with(&mut self, module: &str, x: Value, epsilon: f32) -> Result<Value> {
        let width = self.width(x)?;
        let (scale, shift) = self.parameters(module, &[width], width)?;
        self.g.layer_norm(x, scale, shift, epsilon)
    }

    fn norm(&mut self, module: &str, x: Value) -> Result<Value> {
        self.norm_with(module, x, EPSILON)
    }

    /// The feed-forward block of a layer.
    fn mlp(&mut self, layer: &str, x: Value, stack: Stack) -> Result<Value> {
        let hidden = self.linear(&format!("{layer}.mlp.fc1"), x, stack.hidden)?;
        let hidden = match stack.activation {
            Activation::Relu => self.g.relu(hidden)?,
            Activation::Gelu => self.g.gelu(hidden)?,
        };
        self.linear(&format!("{layer}.mlp.fc2"), hidden, stack.width)
    }

    /// Linear layers of these widths with ReLU between them, named by `stem` and a number that starts at `first`.
    fn perceptron(&mut self, stem: &str, first: usize, mut x: Value, widths: &[usize]) -> Result<Value> {
        for (index, &width) in widths.iter().enumerate() {
            x = if index > 0 { self.g.relu(x)? } else { x };
            x = self.linear(&format!("{stem}{}", first + index), x, width)?;
        }
        Ok(x)
    }

    /// Projects the queries, keys and values, attends, and joins the heads, up to the output projection.
    fn mix(&mut self, module: &str, inputs: [Value; 3], heads: usize, bias: Option<Value>) -> Result<Value> {
        let (shape, width) = (self.g.shape(inputs[0])?, self.width(inputs[0])?);
        let mut split = |role: &str, x: Value| {
            let wide = self.linear(&format!("{module}.{role}_proj"), x, width)?;
            let split = self.g.reshape(wide, [self.g.length(x, 0)?, heads.into(), (width / heads).into()])?;
            self.g.transpose(split, &[1, 0, 2])
        };
        let (q, k, v) = (split("q", inputs[0])?, split("k", inputs[1])?, split("v", inputs[2])?);
        self.g.set_label(module);
        let mixed = self.g.attention(q, k, v, bias).and_then(|mixed| self.g.transpose(mixed, &[1, 0, 2]))?;
        self.g.reshape(mixed, shape)
    }

    /// `residual` plus the attention of queries to keys and values.
    fn attend(
        &mut self,
        module: &str,
        residual: Value,
        inputs: [Value; 3],
        heads: usize,
        bias: Option<Value>,
    ) -> Result<Value> {
        let mixed = self.mix(module, inputs, heads, bias)?;
        let update = self.linear(&format!("{module}.o_proj"), mixed, self.width(residual)?)?;
        self.g.add(update, residual)
    }

    /// `residual` plus the attention of `queries` to the valid tokens of the prompt.
    fn attend_to_prompt(
        &mut self,
        module: &str,
        residual: Value,
        queries: Value,
        prompt: PromptTokens,
        heads: usize,
    ) -> Result<Value> {
        // The logarithm turns ones into zeros, and zeros into negative infinity.
        let bias = self.g.log(prompt.valid)?;
        self.attend(module, residual, [queries, prompt.tokens, prompt.tokens], heads, Some(bias))
    }

    /// A 3x3 convolution that keeps a feature map's shape. The compiler cancels the transpositions.
    fn conv(&mut self, module: &str, map: Value) -> Result<Value> {
        let width = self.width(map)?;
        let (filters, bias) = self.parameters(module, &[width, width, 3, 3], width)?;
        let planes = self.g.transpose(map, &[2, 0, 1]).and_then(|planes| self.g.unsqueeze(planes, 0))?;
        let planes = self.g.conv(planes, filters, Some(bias), &Window::default().with_pads(&[(1, 1); 2]))?;
        self.g.squeeze(planes, &[0]).and_then(|planes| self.g.transpose(planes, &[1, 2, 0]))
    }

    /// The cells of a feature map, as tokens.
    fn flatten(&mut self, map: Value) -> Result<Value> {
        self.g.reshape(map, [(-1).into(), self.g.length(map, -1)?])
    }
}
