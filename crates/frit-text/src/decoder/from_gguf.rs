//! A GGUF file's settings. What the format has no key for follows from the architecture's name, as in llama.cpp.

use frit::Result;
use frit::decoder::Pairing;

use super::config::Family::{self, *};
use super::config::{Attention, Config, DeltaNet, Mixer, Routing};
use super::rope::{Rope, Yarn};
use super::weights::Weights;
use crate::settings::Settings;

const FAMILIES: &[(&str, Family)] = &[
    ("llama", Llama),
    ("smollm3", SmolLm3),
    ("qwen2", Qwen2),
    ("qwen3", Qwen3),
    ("qwen3moe", Qwen3Moe),
    ("qwen35", Qwen35),
    ("gemma3", Gemma3),
    ("gemma4", Gemma4),
    ("phi3", Phi3),
    ("granite", Granite),
    ("lfm2", Lfm2),
];

/// Keys that give what the tensors show, or are of no account for text.
const INERT: &[&str] = &[
    "embedding_length_per_layer_input",
    "expert_count",
    "expert_feed_forward_length",
    "feed_forward_length",
    "rope.dimension_sections",
    "vocab_size",
];

pub(crate) fn family(file: &Settings) -> Result<Family> {
    Family::read(file, "general.architecture", FAMILIES)
}

pub(crate) fn read(file: &Settings, weights: &mut Weights) -> Result<Config> {
    let (family, s) = (family(file)?, &file.section(&file.require::<String>("general.architecture")?));
    let (width, context) = (s.size("embedding_length", None)?, s.size("context_length", None)?);
    let mut config = Config::new(family, width, context, s.require("attention.layer_norm_rms_epsilon")?);
    if matches!(family, Llama | SmolLm3 | Granite) {
        config.pairing = Pairing::Neighbors;
    }
    config.logit_cap = s.get("final_logit_softcapping")?.filter(|&cap| cap != 0.0);
    if family == Granite {
        config.embedding_scale = s.positive("embedding_scale", 1.0)?;
        config.residual_scale = s.positive("residual_scale", 1.0)?;
        config.logit_divisor = s.positive("logit_scale", 1.0)?;
    }
    config.routing =
        s.get("expert_used_count")?.filter(|&chosen| chosen > 0).map(|chosen| Routing { chosen, normalizes: true });
    config.sharing_layers = s.get("attention.shared_kv_layers")?.unwrap_or(0);
    config.taps = match family {
        Qwen35 => Some(s.size("ssm.conv_kernel", None)?),
        Lfm2 => Some(s.size("shortconv.l_cache", None)?),
        _ => None,
    };

    // The last blocks may predict further tokens, for speculative decoding.
    let count =
        Config::layer_count(s, "block_count", None)?.saturating_sub(s.get("nextn_predict_layers")?.unwrap_or(0));
    let heads = s.size("attention.head_count", None)?;
    let cache_heads = s.per_layer("attention.head_count_kv", count)?.unwrap_or_else(|| vec![heads; count]);
    let (is_recurrent, is_sliding) = (recurrent_layers(s, family, count)?, sliding_layers(s, family, count)?);
    let window = s.get("attention.sliding_window")?.filter(|&window| window > 0);
    let reader = Layers { s, family, heads, width: s.size("attention.key_length", width / heads)?, count };
    // Both kinds are read, whichever the layers need, so that no key of theirs is left over.
    let [full, sliding] = [reader.heads(false, weights)?, reader.heads(family.is_gemma(), weights)?];
    for layer in 0..count {
        config.layers.push(if is_recurrent[layer] {
            let value_heads = s.size("ssm.time_step_rank", None)?;
            Mixer::DeltaNet(DeltaNet {
                key_heads: s.size("ssm.group_count", None)?,
                value_heads,
                key_width: s.size("ssm.state_size", None)?,
                value_width: s.size("ssm.inner_size", None)? / value_heads,
            })
        } else if family == Lfm2 && cache_heads[layer] == 0 {
            Mixer::Convolution
        } else {
            let window = window.filter(|_| is_sliding[layer]);
            let (width, rope) = if window.is_some() { &sliding } else { &full };
            let plain = Attention::new(heads, cache_heads[layer], *width)?;
            let rope = (family != SmolLm3 || layer % 4 != 3).then(|| rope.clone());
            Mixer::Attention(Attention { scale: reader.scale(config.width, plain.scale)?, window, rope, ..plain })
        });
    }
    for (key, applies) in [("attention.causal", true), ("rope.scaling.finetuned", family == Granite)] {
        if s.get(key)? == Some(false) && applies {
            return Err(s.unknown(key, "false"));
        }
    }
    s.refuse_unread(|key| !INERT.contains(&key))?;
    Ok(config)
}

fn recurrent_layers(s: &Settings, family: Family, count: usize) -> Result<Vec<bool>> {
    if family != Qwen35 {
        return Ok(vec![false; count]);
    }
    let period = s.size("full_attention_interval", 4)?;
    let listed = s.per_layer("attention.recurrent_layers", count)?;
    Ok(listed.unwrap_or_else(|| (1..=count).map(|number| number % period != 0).collect()))
}

/// The layers that a window applies to. The pattern is a list of them, or the period of the others.
fn sliding_layers(s: &Settings, family: Family, count: usize) -> Result<Vec<bool>> {
    const KEY: &str = "attention.sliding_window_pattern";
    let Ok(period) = s.get::<usize>(KEY) else { return Ok(s.per_layer(KEY, count)?.unwrap_or_default()) };
    let period = period.unwrap_or(if family.is_gemma() { 6 } else { 0 });
    Ok((1..=count).map(|number| !number.is_multiple_of(period)).collect())
}

struct Layers<'a> {
    s: &'a Settings,
    family: Family,
    heads: usize,
    /// Of a head.
    width: usize,
    count: usize,
}

impl Layers<'_> {
    fn scale(&self, model_width: usize, usual: f32) -> Result<f32> {
        let implied = match self.family {
            Gemma4 => 1.0,
            // The format has no key for `query_pre_attn_scalar`, which differs from the heads' width at this depth alone.
            Gemma3 if self.count == 62 => ((model_width / self.heads) as f32).sqrt().recip(),
            _ => usual,
        };
        Ok(self.s.get("attention.scale")?.filter(|&scale| scale != 0.0).unwrap_or(implied))
    }

    /// The width of the heads and their RoPE, in Gemma's local layers or in the others.
    fn heads(&self, is_local: bool, weights: &mut Weights) -> Result<(usize, Rope)> {
        let s = self.s;
        let key = |key: &str| format!("{key}{}", if is_local { "_swa" } else { "" });
        let width = s.size(&key("attention.key_length"), self.width)?;
        let value_width = s.size(&key("attention.value_length"), width)?;
        ensure!(value_width == width, Unsupported, "keys of {width} and values of {value_width} differ in width");
        Attention::new(1, 1, width)?;
        let mut rope =
            Rope::new(s.positive(&key("rope.freq_base"), 1e4)?, s.size(&key("rope.dimension_count"), width)?, width)?;
        if is_local {
            return Ok((width, rope));
        }

        let factor =
            s.get("rope.scaling.factor")?.or(s.get("rope.scale_linear")?).filter(|&factor| factor > 0.0).unwrap_or(1.0);
        let original_context = s.size("rope.scaling.original_context_length", s.size("context_length", None)?)?;
        match s.get::<String>("rope.scaling.type")?.as_deref() {
            None | Some("linear") => rope.slow_down(factor),
            Some("yarn") => {
                let turns =
                    [s.positive("rope.scaling.yarn_beta_fast", 32.0)?, s.positive("rope.scaling.yarn_beta_slow", 1.0)?];
                rope.apply_yarn(&Yarn { factor, original_context, turns, truncates: true });
                rope.magnitude = s.positive("rope.scaling.yarn_attn_factor", rope.magnitude)?;
            }
            Some("none" | "longrope") => {}
            Some(other) => return Err(s.unknown("rope.scaling.type", other)),
        }
        rope.magnitude *= s.positive("rope.scaling.attn_factor", 1.0)?;
        if let Some(divisors) = weights.numbers("rope_freqs.weight")? {
            rope.divide(&divisors)?;
        }
        if let Some((short, long)) =
            weights.numbers("rope_factors_short.weight")?.zip(weights.numbers("rope_factors_long.weight")?)
        {
            rope.apply_long(original_context, [&short, &long])?;
        }
        Ok((width, rope))
    }
}
