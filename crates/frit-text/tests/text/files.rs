use frit_text::{Kind, LanguageModel, LoadOptions};
use serde_json::{Value, json};

use crate::gguf::{Gguf, fails, open};

#[test]
fn a_damaged_file_is_refused() {
    let (bytes, options) = (Gguf::new("llama").bytes(), &LoadOptions::default());
    for length in [3, 20, 200, 9000, bytes.len() / 2, bytes.len() - 1] {
        fails(open(&bytes[..length], options), &[if length < 4 { "not a GGUF file" } else { "truncated" }]);
    }
    let offset = bytes.windows(17).position(|name| name == b"token_embd.weight").unwrap() + 17 + 4 + 16 + 4;
    for (at, words) in
        [(8, "tensors"), (16, "settings"), (24, "bytes of text"), (offset, "ends at byte"), (offset - 12, "token_embd")]
    {
        let mut damaged = bytes.clone();
        damaged[at..at + 8].copy_from_slice(&(u64::MAX - 7).to_le_bytes());
        fails(open(&damaged, options), &[words]);
    }
}

#[test]
fn what_is_unknown_in_a_file_is_named() {
    for (key, value, words) in [
        ("general.architecture", json!("mamba"), "\"mamba\" is not one of"),
        ("llama.attention.max_alibi_bias", json!(8.5), "llama.attention.max_alibi_bias"),
        ("llama.rope.scaling.type", json!("spiral"), "\"spiral\""),
        ("llama.attention.causal", json!(false), "llama.attention.causal"),
        ("llama.block_count", json!(1u64 << 40), "llama.block_count"),
        ("llama.block_count", json!(3), "blk.2.attn_norm.weight"),
        ("llama.attention.head_count_kv", json!(4), "blk.0.attn_k.weight"),
        ("llama.attention.head_count", json!(0), "llama.attention.head_count"),
        ("llama.embedding_length", json!("wide"), "llama.embedding_length"),
    ] {
        fails(Gguf::new("llama").with(key, value).open(), &[words]);
    }
    for (name, kind, words) in
        [("blk.1.attn_sinks.weight", 0, "\"blk.1.attn_sinks.weight\""), ("output_norm.weight", 16, "type 16")]
    {
        let mut file = Gguf::new("llama");
        file.tensors.insert(name.into(), (vec![32], kind));
        fails(file.open(), &[words]);
    }
    fails(Gguf::new("llama").with("tokenizer.ggml.model", "rwkv").open().unwrap().tokenizer(), &["\"rwkv\""]);
}

#[test]
fn a_split_file_needs_all_its_parts() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), Gguf::new("llama").with("split.count", 2));
    let [first, second] = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    let (mut head, mut tail) = (whole.clone().with("split.no", 0), whole.with("split.no", 1));
    tail.tensors = head.tensors.split_off("blk.1");
    std::fs::write(&first, head.bytes()).unwrap();
    fails(LanguageModel::open(&first, &LoadOptions::default()), &["m-00002-of-00002.gguf"]);
    std::fs::write(&second, tail.bytes()).unwrap();
    fails(LanguageModel::open(&second, &LoadOptions::default()), &["give the first"]);
    assert_eq!(LanguageModel::open(&first, &LoadOptions::default()).unwrap().vocabulary(), 260);
}

#[test]
fn what_is_unknown_in_a_folder_is_named_before_any_weight_is_read() {
    let folder = tempfile::tempdir().unwrap();
    let kind = |changes: Value| {
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1,
            "num_attention_heads": 4, "rope_interleaved": false, "trained_by": "someone",
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        std::fs::write(folder.path().join("config.json"), format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
        Kind::of(folder.path())
    };
    for (changes, words) in [
        (json!({"model_type": "gpt2"}), "\"gpt2\""),
        (json!({"hidden_act": "xielu"}), "\"xielu\""),
        (json!({"rope_scaling": {"type": "spiral"}}), "\"spiral\""),
        (
            json!({"rope_parameters": {"rope_type": "default", "llama_4_scaling_beta": 0.1}}),
            "rope_parameters.llama_4_scaling_beta",
        ),
        (json!({"quantization_config": {"quant_method": "awq"}}), "quantization_config"),
        (json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        (json!({"layer_types": ["chunked_attention"]}), "chunked_attention"),
    ] {
        fails(kind(changes), &[words]);
    }
    assert_eq!(kind(json!({})), Ok(Kind::LanguageModel));
    let index = json!({"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}});
    std::fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
    fails(LanguageModel::open(folder.path(), &LoadOptions::default()), &["model-00001-of-00002.safetensors"]);
}
