//! transformers' `config.json`. A setting that is left out has the default of its family there.

use std::collections::BTreeMap;

use frit::Result;

use super::config::Family::{self, *};
use super::config::{Activation, Attention, Config, DeltaNet, Mixer, Routing};
use super::rope::{Rope, RopeDefaults};
use crate::settings::Settings;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", Llama),
    ("mistral", Mistral),
    ("ministral", Mistral),
    ("smollm3", SmolLm3),
    ("qwen2", Qwen2),
    ("qwen3", Qwen3),
    ("qwen3_moe", Qwen3Moe),
    ("qwen3_5_text", Qwen35),
    ("gemma3_text", Gemma3),
    ("gemma4_text", Gemma4),
    ("phi3", Phi3),
    ("granite", Granite),
    ("lfm2", Lfm2),
];

/// These files hold much that is of no account. A key with one of these words is taken to change the arithmetic.
const ARITHMETIC_WORDS: &[&str] = &[
    "alibi",
    "attention_chunk",
    "bidirectional",
    "clip_qkv",
    "multiplier",
    "quantization_config",
    "rope",
    "rotary",
    "scaling",
    "sink",
    "softcap",
];

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

pub(crate) fn read(file: &Settings) -> Result<Config> {
    // A model that also sees or hears has its decoder's settings one level down.
    let nested = file.nested("text_config")?;
    let s = nested.as_ref().unwrap_or(file);
    let family = Family::read(s, "model_type", FAMILIES)?;
    let for_gemma = |default: usize| family.is_gemma().then_some(default);
    let default_context = match family {
        Llama | Granite => 2048,
        Phi3 => 4096,
        Mistral | Gemma3 | Gemma4 => 131_072,
        Lfm2 => 128_000,
        _ => 32_768,
    };
    let epsilon = s.get(if family == Lfm2 { "norm_eps" } else { "rms_norm_eps" })?;
    let epsilon = epsilon.unwrap_or(if matches!(family, Phi3 | Lfm2) { 1e-5 } else { 1e-6 });
    let (width, context) =
        (s.size("hidden_size", for_gemma(2304))?, s.size("max_position_embeddings", default_context)?);
    let mut config = Config::new(family, width, context, epsilon);
    let activation = if family.is_gemma() { "hidden_activation" } else { "hidden_act" };
    config.activation = Activation::read(s, activation, config.activation)?;
    config.has_centered_gains = matches!(family, Gemma3 | Qwen35);
    let is_tied = s.get("tie_embedding")?.or(file.get("tie_word_embeddings")?).or(s.get("tie_word_embeddings")?);
    config.is_tied = is_tied.unwrap_or(matches!(family, SmolLm3 | Gemma3 | Gemma4 | Lfm2));
    if family.is_gemma() {
        config.logit_cap = s.get("final_logit_softcapping")?;
    }
    match family {
        Granite => {
            config.embedding_scale = s.positive("embedding_multiplier", 1.0)?;
            config.residual_scale = s.positive("residual_multiplier", 1.0)?;
            config.logit_divisor = s.positive("logits_scaling", 1.0)?;
        }
        Qwen3Moe => {
            config.routing =
                Some(Routing { chosen: s.size("num_experts_per_tok", 8)?, normalizes: s.flag("norm_topk_prob")? });
        }
        Gemma4 => {
            config.sharing_layers = s.get("num_kv_shared_layers")?.unwrap_or(0);
            if s.flag("enable_moe_block")? {
                config.routing = Some(Routing { chosen: s.size("top_k_experts", None)?, normalizes: true });
            }
            // With "vision", only the tokens of a picture look ahead.
            if let Some(scope) = s.get::<String>("use_bidirectional_attention")?.filter(|scope| scope != "vision") {
                return Err(s.unknown("use_bidirectional_attention", &scope));
            }
        }
        Qwen35 => config.taps = Some(s.size("linear_conv_kernel_dim", 4)?),
        Lfm2 => config.taps = Some(s.size("conv_L_cache", 3)?),
        _ => {}
    }
    if s.get("is_causal")? == Some(false) {
        return Err(s.unknown("is_causal", "false"));
    }

    let count = Config::layer_count(s, "num_hidden_layers", for_gemma(if family == Gemma3 { 26 } else { 30 }))?;
    let reader = Layers { s, family, width, context, count };
    for (layer, kind) in reader.kinds()?.iter().take(count).enumerate() {
        config.layers.push(match (kind.as_str(), family) {
            (FULL | SLIDING, _) => Mixer::Attention(reader.attention(layer, kind, &mut config.context)?),
            ("conv", Lfm2) => Mixer::Convolution,
            ("linear_attention", Qwen35) => Mixer::DeltaNet(DeltaNet {
                key_heads: s.size("linear_num_key_heads", 16)?,
                value_heads: s.size("linear_num_value_heads", 32)?,
                key_width: s.size("linear_key_head_dim", 128)?,
                value_width: s.size("linear_value_head_dim", 128)?,
            }),
            (other, _) => return Err(s.unknown("layer_types", other)),
        });
    }
    // LFM2's multiplier gives a size, which the tensors show.
    let matters =
        |key: &str| key != "block_ffn_dim_multiplier" && ARITHMETIC_WORDS.iter().any(|word| key.contains(word));
    s.refuse_unread(matters)?;
    file.refuse_unread(|key| key == "quantization_config")?;
    Ok(config)
}

struct Layers<'a> {
    s: &'a Settings,
    family: Family,
    width: usize,
    context: usize,
    count: usize,
}

impl Layers<'_> {
    /// The window of the sliding layers.
    fn window(&self) -> Result<Option<usize>> {
        let default = match self.family {
            Qwen2 | Qwen3 | Qwen3Moe if !self.s.flag("use_sliding_window")? => return Ok(None),
            Llama | Granite | Lfm2 | Qwen35 => return Ok(None),
            SmolLm3 | Phi3 => None,
            Gemma4 => Some(512),
            _ => Some(4096),
        };
        let window = if self.s.has("sliding_window") { self.s.get("sliding_window")? } else { default };
        window.map(|window| self.s.checked("sliding_window", window)).transpose()
    }

    fn has_rope(&self, layer: usize) -> Result<bool> {
        if self.family != SmolLm3 {
            return Ok(true);
        }
        let interval = self.s.size("no_rope_layer_interval", 4)?;
        let listed = self.s.per_layer::<u8>("no_rope_layers", self.count)?;
        Ok(listed.map_or(!(layer + 1).is_multiple_of(interval), |listed| listed[layer] != 0))
    }

    /// `layer_types`, or what older files have in its place.
    fn kinds(&self) -> Result<Vec<String>> {
        let (s, has_window) = (self.s, self.window()?.is_some());
        let implied = |layer: usize| -> Result<String> {
            let ends_period = |key, default| s.size(key, default).map(|period| (layer + 1).is_multiple_of(period));
            let (is_full, other) = match self.family {
                Gemma3 | Gemma4 => (ends_period("sliding_window_pattern", 6)?, SLIDING),
                Qwen35 => (ends_period("full_attention_interval", 4)?, "linear_attention"),
                Lfm2 => (s.get::<Vec<usize>>("full_attn_idxs")?.is_none_or(|full| full.contains(&layer)), "conv"),
                Qwen2 | Qwen3 => (!has_window || layer < s.get("max_window_layers")?.unwrap_or(28), SLIDING),
                SmolLm3 => (!has_window || !s.flag("use_sliding_window")? || self.has_rope(layer)?, SLIDING),
                _ => (!has_window, SLIDING),
            };
            Ok(if is_full { FULL } else { other }.into())
        };
        let mut kinds =
            s.per_layer("layer_types", self.count)?.map_or_else(|| (0..self.count).map(implied).collect(), Ok)?;
        if self.family == Gemma4 {
            kinds[self.count - 1] = FULL.into();
        }
        Ok(kinds)
    }

    /// Raises `context` to what the layer's RoPE serves.
    fn attention(&self, layer: usize, kind: &str, context: &mut usize) -> Result<Attention> {
        let (s, family) = (self.s, self.family);
        let heads = s.size("num_attention_heads", family.is_gemma().then_some(8))?;
        let (default_heads, default_width) = match family {
            Gemma3 | Gemma4 | Qwen35 => (4, 256),
            Qwen3 => (heads, 128),
            SmolLm3 | Qwen3Moe => (4, self.width / heads),
            Mistral | Lfm2 => (8, self.width / heads),
            _ => (heads, self.width / heads),
        };
        let mut cache_heads =
            s.size("num_key_value_heads", if s.has("num_key_value_heads") { heads } else { default_heads })?;
        let mut width = s.size("head_dim", default_width)?;
        if let Some(own) = self.own_settings(layer)? {
            (cache_heads, width) = (own.size("num_key_value_heads", cache_heads)?, own.size("head_dim", width)?);
            own.refuse_unread(|_| true)?;
        } else if family == Gemma4 && kind == FULL && !s.has("per_layer_config") {
            width = s.size("global_head_dim", 512)?;
            if s.flag("attention_k_eq_v")? {
                cache_heads = s.size("num_global_key_value_heads", cache_heads)?;
            }
        }
        let mut attention = Attention::new(heads, cache_heads, width)?;
        attention.scale = match family {
            Gemma3 => s.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip(),
            Gemma4 => 1.0,
            Granite => s.positive("attention_multiplier", 1.0)?,
            _ => attention.scale,
        };
        if kind == SLIDING {
            attention.window = Some(self.window()?.ok_or_else(|| s.unknown("layer_types", SLIDING))?);
        }
        let (rope, served) = self.rope(kind, width)?;
        attention.rope = self.has_rope(layer)?.then_some(rope);
        *context = served.max(*context);
        Ok(attention)
    }

    fn own_settings(&self, layer: usize) -> Result<Option<Settings>> {
        let all: BTreeMap<String, &serde_json::value::RawValue> = self.s.get("per_layer_config")?.unwrap_or_default();
        all.iter().find(|(key, _)| key.parse() == Ok(layer)).map(|(_, own)| Settings::parse(own.get())).transpose()
    }

    fn rope(&self, kind: &str, width: usize) -> Result<(Rope, usize)> {
        let (s, family) = (self.s, self.family);
        let is_local = family.is_gemma() && kind == SLIDING;
        let default_base = match family {
            SmolLm3 => 2e6,
            Gemma3 | Gemma4 | Lfm2 => 1e6,
            _ => 1e4,
        };
        let base = s.positive("rope_theta", default_base)?;
        let local_base = if family == Gemma3 { s.positive("rope_local_base_freq", 1e4)? } else { 1e4 };
        let (older, current) = (s.nested("rope_scaling")?.filter(|_| !is_local), s.nested("rope_parameters")?);
        let is_proportional = family == Gemma4 && !is_local && current.is_none();
        let defaults = RopeDefaults {
            kind: if is_proportional { "proportional" } else { "default" },
            base: if is_local { local_base } else { base },
            share: s.positive("partial_rotary_factor", if family == Qwen35 || is_proportional { 0.25 } else { 1.0 })?,
            context: self.context,
            original_context: s.get("original_max_position_embeddings")?.or((family == Phi3).then_some(4096)),
        };
        let parameters = older.or(current).unwrap_or_default();
        let is_by_kind = parameters.has(FULL) || parameters.has(SLIDING);
        Rope::read(
            &if is_by_kind { parameters.nested(kind)?.unwrap_or_default() } else { parameters },
            &defaults,
            width,
        )
    }
}
