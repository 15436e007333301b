//! A decoder's attention block.

use frit::decoder::{HeadTransform, PAGE};
use frit::{DType, Result, Value};

use super::config::{Attention, Family};
use super::network::Network;
use super::quantization::Role;
use super::weights::Names;

const FUSED: Names<'_> = &["attn_qkv", "self_attn.qkv_proj"];
const KEYS: Names<'_> = &["attn_k", "self_attn.k_proj"];
const VALUES: Names<'_> = &["attn_v", "self_attn.v_proj"];
const KEY_NORM: Names<'_> = &["attn_k_norm", "self_attn.k_norm", "self_attn.k_layernorm"];

impl<'a> Network<'a> {
    /// A layer that `shares` reads the cache of the last layer with its window that has one.
    pub(super) fn attention(&mut self, x: Value, settings: &'a Attention, shares: bool) -> Result<Value> {
        let &Attention { heads, cache_heads, width, scale, window, .. } = settings;
        // Qwen3.5 has a gate after each query.
        let is_gated = self.config.family == Family::Qwen35;
        let [query_size, key_size] = [heads * width * if is_gated { 2 } else { 1 }, cache_heads * width];
        let (queries, new) = if self.weights.has(FUSED) {
            let [queries, keys, values] = self.fused_linear(x, FUSED, Some([query_size, key_size, key_size]))?;
            (queries, (!shares).then_some([keys, values]))
        } else {
            let queries = self.linear(x, &["attn_q", "self_attn.q_proj"], Some(query_size))?;
            (queries, (!shares).then(|| self.keys_and_values(x, key_size)).transpose()?)
        };
        let cache = match new {
            Some(new) => self.extend_cache(new, settings)?,
            None => {
                [KEYS, VALUES, KEY_NORM].into_iter().for_each(|names| self.weights.skip(names));
                let earlier = self.caches.iter().rfind(|(_, other)| *other == window);
                earlier.ok_or_else(|| error!(Invalid, "a layer shares a cache that no layer before it has"))?.0
            }
        };

        let (mut starts, ends) = (self.batch.starts, self.batch.ends);
        if let Some(window) = window {
            let oldest = self.g.affine(ends, 1.0, -(window.min(i32::MAX as usize) as f64))?;
            starts = self.g.maximum(starts, oldest)?;
        }
        let with_gates = self.split(queries, heads)?;
        let queries = self.g.slice(with_gates, 2, 0, width)?;
        let transform = self.transform(settings, &["attn_q_norm", "self_attn.q_norm", "self_attn.q_layernorm"])?;
        let mut mixed = self.g.paged_attention(cache, queries, [self.batch.table, starts, ends], scale, &transform)?;
        if is_gated {
            let gates = self.g.slice(with_gates, 2, width, width).and_then(|gates| self.g.sigmoid(gates))?;
            mixed = self.g.mul(mixed, gates)?;
        }
        let mixed = self.join(mixed)?;
        self.linear(mixed, &["attn_output", "self_attn.o_proj", "self_attn.out_proj"], Some(self.config.width))
    }

    fn keys_and_values(&mut self, x: Value, size: usize) -> Result<[Value; 2]> {
        let keys = self.linear(x, KEYS, Some(size))?;
        let are_values_too = self.config.family == Family::Gemma4 && !self.weights.has(VALUES);
        Ok([keys, if are_values_too { keys } else { self.linear_as(Role::Sensitive, x, VALUES, Some(size))? }])
    }

    fn extend_cache(&mut self, [keys, values]: [Value; 2], settings: &'a Attention) -> Result<Value> {
        let (keys, mut values) = (self.split(keys, settings.cache_heads)?, self.split(values, settings.cache_heads)?);
        if self.config.family == Family::Gemma4 {
            values = self.plain_norm(values, 1.0, self.config.epsilon)?;
        }
        // A file that asks for 8-bit activations does not mind keys and values of 16.
        let dtype = self.cache_type.unwrap_or(if self.weights.has_blocks { DType::F16 } else { DType::F32 });
        let (cache, name) =
            self.batch.recall(self.g, dtype, &[settings.cache_heads, 2, PAGE * settings.width], true)?;
        let transform = self.transform(settings, KEY_NORM)?;
        let cache = self.g.write_pages(cache, [keys, values], self.batch.slots, &transform)?;
        self.batch.keep(self.g, &name, cache)?;
        self.caches.push((cache, settings.window));
        Ok(cache)
    }

    fn transform(&mut self, settings: &'a Attention, norm: Names<'_>) -> Result<HeadTransform> {
        let mut transform = HeadTransform::default();
        if self.config.family.normalizes_heads() {
            transform = transform.with_norm(self.gain(norm, settings.width)?, self.config.epsilon);
        }
        let Some(rope) = &settings.rope else { return Ok(transform) };
        let angles = match self.angles.iter().find(|(known, _)| *known == rope) {
            Some(&(_, angles)) => angles,
            None => {
                let angles = rope.angles(self.g, self.batch.positions, self.batch.lengths)?;
                self.angles.push((rope, angles));
                angles
            }
        };
        Ok(transform.with_rotation(self.config.pairing, angles))
    }
}
