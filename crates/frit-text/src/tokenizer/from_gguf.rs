//! A tokenizer from the vocabulary in a GGUF file.

use frit::Result;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{NAMED_TOKENS, Parts};
use crate::error::invalid;
use crate::settings::Settings;

/// GGUF's numbers for the kinds of token.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;

/// The patterns that cut a text into words in turn, and whether a word that is a token skips the merges.
///
/// A file only names them. They are those of each model's `tokenizer.json`.
fn word_patterns(name: &str) -> Option<(Vec<String>, bool)> {
    let gpt2 = || r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+".to_owned();
    let (contraction, lead, spaces) =
        ("(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+");
    let gpt4 = |letters: &str, digits: usize| {
        vec![format!(
            r"{contraction}|{lead}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}"
        )]
    };
    let by_case = |ending: &str, digits: usize| {
        let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
        let words = format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}");
        vec![format!(r"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{spaces}")]
    };
    Some(match name {
        "gpt-2" | "phi-2" | "mpt" | "olmo" | "granite-docling" => (vec![gpt2()], false),
        "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => (vec![r"\p{N}".into(), gpt2()], false),
        "llama-bpe" | "llama3" | "llama-v3" | "lfm2" | "falcon3" | "pixtral" => (gpt4(r"\p{L}", 3), true),
        "dbrx" | "smaug-bpe" => (gpt4(r"\p{L}", 3), false),
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" => (gpt4(r"\p{L}", 1), false),
        "qwen35" => (gpt4(r"\p{L}\p{M}", 1), false),
        "tekken" => (by_case("", 1), true),
        "gpt-4o" => (by_case(&format!("{contraction}?"), 3), false),
        _ => return None,
    })
}

/// SentencePiece joins the two neighbors that make the token with the best score. That is BPE with these merges.
fn merges_by_score(tokens: &[String], scores: &[f32], vocabulary: &Vocab, is_normal: impl Fn(usize) -> bool) -> Merges {
    let mut order: Vec<_> = (0..tokens.len().min(scores.len())).filter(|&id| is_normal(id)).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut merges = Vec::new();
    for token in order.into_iter().map(|id| &tokens[id]).filter(|token| token.len() <= 256) {
        let halves = token.char_indices().rev().filter(|&(at, _)| at > 0).map(|(at, _)| token.split_at(at));
        let known = halves.filter(|(left, right)| vocabulary.contains_key(*left) && vocabulary.contains_key(*right));
        merges.extend(known.map(|(left, right)| (left.to_owned(), right.to_owned())));
    }
    merges
}

fn listed_merges(s: &Settings) -> Result<Merges> {
    let pair = |mut merge: String| {
        let space = merge
            .bytes()
            .skip(1)
            .position(|byte| byte == b' ')
            .ok_or_else(|| error!(Invalid, "the merge {merge:?} is no pair"))?;
        let right = merge.split_off(space + 2);
        merge.pop();
        Ok((merge, right))
    };
    s.require::<Vec<String>>("tokenizer.ggml.merges")?.into_iter().map(pair).collect()
}

fn step<T: serde::de::DeserializeOwned>(settings: Value) -> Result<Option<T>> {
    serde_json::from_str(&settings.to_string()).map_err(invalid)
}

pub(super) fn read(s: &Settings) -> Result<Parts> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let model: String = s.require(&key("model"))?;
    if !matches!(model.as_str(), "gpt2" | "llama" | "gemma4") {
        return Err(s.unknown(&key("model"), &model));
    }
    let (tokens, kinds): (Vec<String>, Vec<u8>) =
        (s.require(&key("tokens"))?, s.get(&key("token_type"))?.unwrap_or_default());
    let kind = |id: usize| kinds.get(id).copied().unwrap_or(NORMAL);
    let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
    let (mut builder, mut adds_first) = (BPE::builder(), true);
    let (merges, [normalizer, words, decoder]) = if model == "gpt2" {
        let name: String = s.require(&key("pre"))?;
        let (patterns, skips_merges) = word_patterns(&name).ok_or_else(|| s.unknown(&key("pre"), &name))?;
        (builder, adds_first) = (builder.ignore_merges(skips_merges), skips_merges);
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps: Vec<_> = patterns.into_iter().map(split).chain([bytes.clone()]).collect();
        (listed_merges(s)?, [Value::Null, json!({"type": "Sequence", "pretokenizers": steps}), bytes])
    } else {
        builder = builder.byte_fallback(true);
        let mut normalizers = vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        let mut decoders = vec![json!({"type": "ByteFallback"})];
        if s.get(&key("add_space_prefix"))?.unwrap_or(model == "llama") {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
            decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        }
        let merges = match model.as_str() {
            "llama" => merges_by_score(&tokens, &s.require::<Vec<_>>(&key("scores"))?, &vocabulary, |id| {
                matches!(kind(id), NORMAL | USER_DEFINED)
            }),
            _ => listed_merges(s)?,
        };
        (
            merges,
            [
                json!({"type": "Sequence", "normalizers": normalizers}),
                Value::Null,
                json!({"type": "Sequence", "decoders": decoders}),
            ],
        )
    };
    let mut inner = tokenizers::Tokenizer::new(builder.vocab_and_merges(vocabulary, merges).build().map_err(invalid)?);
    inner.with_normalizer(step::<NormalizerWrapper>(normalizer)?).map_err(invalid)?;
    inner.with_pre_tokenizer(step::<PreTokenizerWrapper>(words)?).with_decoder(step::<DecoderWrapper>(decoder)?);

    // The format can't say that a token swallows the spaces after it, as Phi-3's do.
    let is_phi3 = model == "llama" && s.get::<String>("general.architecture")?.is_some_and(|name| name == "phi3");
    let added = tokens.iter().enumerate().filter(|&(id, _)| matches!(kind(id), UNKNOWN | CONTROL | USER_DEFINED)).map(
        |(id, token)| {
            let strips = is_phi3 && token.starts_with("<|") && token != "<|endoftext|>";
            AddedToken::from(token, kind(id) != USER_DEFINED || strips).normalized(false).rstrip(strips)
        },
    );
    inner.add_tokens(added).map_err(invalid)?;

    let (mut named, mut ends) = ([const { None }; 4], Vec::new());
    for (spelling, (_, name)) in named.iter_mut().zip(NAMED_TOKENS) {
        *spelling = s.get::<usize>(&key(name))?.and_then(|id| tokens.get(id).cloned());
    }
    for name in ["eot_token_id", "eom_token_id"] {
        ends.extend(s.get::<u32>(&key(name))?);
    }
    let templates = [s.get("tokenizer.chat_template")?, s.get("tokenizer.chat_template.tool_use")?];
    Ok(Parts { inner, adds_first: Some(s.get(&key("add_bos_token"))?.unwrap_or(adds_first)), named, ends, templates })
}
