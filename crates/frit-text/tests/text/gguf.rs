//! Writes tiny seeded models.

use std::collections::BTreeMap;

use frit::Result;
use frit_text::{LanguageModel, LoadOptions};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// The ids of the control tokens. Each byte has the id of its value.
pub const FIRST: u32 = 256;
pub const END: u32 = 257;
pub const TURN_END: u32 = 258;
const VOCABULARY: usize = 260;

pub const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|turn|>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

#[derive(Clone)]
pub struct Gguf {
    pub settings: BTreeMap<String, Value>,
    /// Each tensor's shape, and its number as a type.
    pub tensors: BTreeMap<String, (Vec<usize>, u32)>,
}

fn text(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes().iter().chain(text.as_bytes()));
}

/// A value's type, and its bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let mut bytes = Vec::new();
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (text(&mut bytes, string), (8, bytes)).1,
        Value::Array(items) => {
            bytes.extend(encode(&items[0]).0.to_le_bytes().iter().chain(&(items.len() as u64).to_le_bytes()));
            (9, bytes.into_iter().chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        _ if value.is_u64() => (10, value.as_u64().unwrap().to_le_bytes().into()),
        _ => (12, value.as_f64().unwrap().to_le_bytes().into()),
    }
}

impl Gguf {
    /// A `llama`, or an `lfm2` whose first layer is a convolution.
    pub fn new(architecture: &str) -> Self {
        let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
        let tokens: Vec<_> = bytes.chain(["<s>", "</s>", "<|turn|>", "▁"].map(String::from)).collect();
        let mut file = Self { settings: BTreeMap::new(), tensors: BTreeMap::new() }
            .with("general.architecture", architecture)
            .with("tokenizer.chat_template", TEMPLATE);
        let vocabulary = json!({
            "model": "llama", "tokens": tokens, "scores": vec![0.5; VOCABULARY], "token_type": ([vec![6; 256], vec![3, 3, 3, 1]].concat()),
            "bos_token_id": FIRST, "eos_token_id": END, "add_space_prefix": false,
        });
        let network = json!({
            "block_count": 2, "context_length": 1200, "embedding_length": 32, "attention.head_count": 4,
            "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5,
        });
        for (section, settings) in [("tokenizer.ggml", vocabulary), (architecture, network)] {
            file.settings.extend(
                settings.as_object().unwrap().iter().map(|(key, value)| (format!("{section}.{key}"), value.clone())),
            );
        }
        let mut add = |prefix: &str, tensors: &[(&str, &[usize])]| {
            file.tensors
                .extend(tensors.iter().map(|(name, shape)| (format!("{prefix}{name}.weight"), (shape.to_vec(), 0))));
        };
        add("", &[("token_embd", &[VOCABULARY, 32]), ("output", &[VOCABULARY, 32]), ("output_norm", &[32])]);
        for layer in ["blk.0.", "blk.1."] {
            add(
                layer,
                &[
                    ("attn_norm", &[32]),
                    ("ffn_norm", &[32]),
                    ("ffn_gate", &[64, 32]),
                    ("ffn_up", &[64, 32]),
                    ("ffn_down", &[32, 64]),
                ],
            );
            match (architecture, layer) {
                ("lfm2", "blk.0.") => add(
                    layer,
                    &[
                        ("shortconv.in_proj", &[96, 32]),
                        ("shortconv.conv", &[32, 3]),
                        ("shortconv.out_proj", &[32, 32]),
                    ],
                ),
                _ => add(
                    layer,
                    &[("attn_q", &[32, 32]), ("attn_k", &[16, 32]), ("attn_v", &[16, 32]), ("attn_output", &[32, 32])],
                ),
            }
        }
        if architecture == "lfm2" {
            add("blk.1.", &[("attn_q_norm", &[8]), ("attn_k_norm", &[8])]);
            return file.with("lfm2.attention.head_count_kv", [0, 2]).with("lfm2.shortconv.l_cache", 3);
        }
        file
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (mut bytes, mut data, mut random) = (b"GGUF\x03\0\0\0".to_vec(), Vec::new(), SmallRng::seed_from_u64(0));
        bytes.extend([self.tensors.len(), self.settings.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, value) in &self.settings {
            let (kind, encoded) = encode(value);
            text(&mut bytes, key);
            bytes.extend(kind.to_le_bytes().iter().chain(&encoded));
        }
        for (name, (shape, kind)) in &self.tensors {
            text(&mut bytes, name);
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(shape.iter().rev().flat_map(|&length| (length as u64).to_le_bytes()));
            bytes.extend(kind.to_le_bytes().iter().chain(&(data.len() as u64).to_le_bytes()));
            let range = if shape.len() == 1 { 0.5f32..1.5 } else { -0.5..0.5 };
            data.extend(
                (0..shape.iter().product()).flat_map(|_: usize| random.random_range(range.clone()).to_le_bytes()),
            );
        }
        bytes.resize(bytes.len().next_multiple_of(32), 0);
        [bytes, data].concat()
    }

    pub fn open(&self) -> Result<LanguageModel> {
        open(&self.bytes(), &LoadOptions::default())
    }
}

pub fn open(bytes: &[u8], options: &LoadOptions) -> Result<LanguageModel> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    LanguageModel::open(&file, options)
}

/// Asserts that the error has all these words.
#[track_caller]
pub fn fails<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
