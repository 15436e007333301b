//! What a decoder computes, in the same terms for every family and both kinds of file.

use frit::decoder::Pairing;
use frit::{Graph, Result, Value};

use super::rope::Rope;
use crate::settings::Settings;

/// The most layers, and the widest head.
const MOST_LAYERS: usize = 1024;
const MOST_HEAD_WIDTH: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    SmolLm3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen35,
    Gemma3,
    Gemma4,
    Phi3,
    Granite,
    Lfm2,
}

impl Family {
    /// The family that `key` names, by a table of one kind of file.
    pub fn read(settings: &Settings, key: &str, table: &[(&str, Self)]) -> Result<Self> {
        let name: String = settings.require(key)?;
        table.iter().find(|row| row.0 == name).map(|row| row.1).ok_or_else(|| {
            let known: Vec<_> = table.iter().map(|row| row.0).collect();
            error!(Unsupported, "the architecture {name:?} is not one of {}", known.join(", "))
        })
    }

    /// Whether it normalizes each block's result too, and scales its embeddings by the root of their width.
    pub fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma3 | Self::Gemma4)
    }

    /// Whether it normalizes each query and key.
    pub fn normalizes_heads(self) -> bool {
        self.is_gemma() || matches!(self, Self::Qwen3 | Self::Qwen3Moe | Self::Qwen35 | Self::Lfm2)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

impl Activation {
    /// By transformers' name for it.
    pub fn read(settings: &Settings, key: &str, default: Self) -> Result<Self> {
        Ok(match settings.get::<String>(key)?.as_deref() {
            None => default,
            Some("silu" | "swish") => Self::Silu,
            Some("gelu") => Self::Gelu,
            Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Self::GeluTanh,
            Some("relu") => Self::Relu,
            Some(other) => return Err(settings.unknown(key, other)),
        })
    }

    pub fn apply(self, g: &mut Graph, x: Value) -> Result<Value> {
        match self {
            Self::Silu => g.silu(x),
            Self::Gelu => g.gelu(x),
            Self::GeluTanh => g.gelu_tanh(x),
            Self::Relu => g.relu(x),
        }
    }
}

pub(crate) struct Attention {
    pub heads: usize,
    pub cache_heads: usize,
    pub width: usize,
    pub scale: f32,
    /// The most keys that a token sees, with its own.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
}

impl Attention {
    /// With the usual scale, no window and no RoPE.
    pub fn new(heads: usize, cache_heads: usize, width: usize) -> Result<Self> {
        let divides = cache_heads > 0 && heads.is_multiple_of(cache_heads);
        ensure!(divides, Invalid, "{heads} heads can't share {cache_heads} heads of keys and values");
        ensure!(width <= MOST_HEAD_WIDTH, Unsupported, "heads of {width} are wider than {MOST_HEAD_WIDTH}");
        Ok(Self { heads, cache_heads, width, scale: (width as f32).sqrt().recip(), window: None, rope: None })
    }
}

/// Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024).
#[derive(Clone, Copy)]
pub(crate) struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_width: usize,
    pub value_width: usize,
}

/// How a layer mixes tokens.
pub(crate) enum Mixer {
    Attention(Attention),
    /// LFM2's gated short convolution.
    Convolution,
    DeltaNet(DeltaNet),
}

/// How a router picks experts.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    pub chosen: usize,
    /// Whether the weights of the chosen are scaled to sum to 1.
    pub normalizes: bool,
}

/// Sizes that the tensors show, and whether there are biases or experts, are not here.
pub(crate) struct Config {
    pub family: Family,
    pub layers: Vec<Mixer>,
    pub width: usize,
    pub context: usize,
    pub epsilon: f32,
    /// Whether a norm's gain is stored less 1.
    pub has_centered_gains: bool,
    pub activation: Activation,
    pub pairing: Pairing,
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_divisor: f32,
    pub logit_cap: Option<f32>,
    /// Whether the embeddings stand in for an output matrix that is missing.
    pub is_tied: bool,
    pub routing: Option<Routing>,
    /// The length of the causal convolutions, if there are any.
    pub taps: Option<usize>,
    /// How many of the last layers read an earlier layer's cache, and have none of their own.
    pub sharing_layers: usize,
}

impl Config {
    /// With no layers yet, and what is usual for the family.
    pub fn new(family: Family, width: usize, context: usize, epsilon: f32) -> Self {
        Self {
            family,
            layers: Vec::new(),
            width,
            context,
            epsilon,
            has_centered_gains: false,
            activation: if family.is_gemma() { Activation::GeluTanh } else { Activation::Silu },
            pairing: Pairing::Halves,
            embedding_scale: if family.is_gemma() { (width as f32).sqrt() } else { 1.0 },
            residual_scale: 1.0,
            logit_divisor: 1.0,
            logit_cap: None,
            is_tied: true,
            routing: None,
            taps: None,
            sharing_layers: 0,
        }
    }

    pub fn layer_count(settings: &Settings, key: &str, default: Option<usize>) -> Result<usize> {
        let count = settings.size(key, default)?;
        ensure!(count <= MOST_LAYERS, Unsupported, "{count} layers are more than {MOST_LAYERS}");
        Ok(count)
    }

    pub fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.layers
            .iter()
            .filter_map(|mixer| if let Mixer::Attention(attention) = mixer { attention.rope.as_ref() } else { None })
    }
}
