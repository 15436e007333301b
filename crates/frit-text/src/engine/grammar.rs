//! Lets a text go on only in ways that follow a JSON schema.

use std::sync::Arc;

use frit::Result;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::Tokenizer;
use crate::error::invalid;
use crate::stack::with_stack;

/// The most keys in all the objects of a schema.
const MOST_KEYS: usize = 20_000;

/// The library recurses into each `$ref` and each optional property.
const STACK_BYTES_PER_KEY: usize = 16 << 10;

fn count_keys(json: &Value) -> usize {
    match json {
        Value::Object(items) => items.len() + items.values().map(count_keys).sum::<usize>(),
        Value::Array(items) => items.iter().map(count_keys).sum(),
        _ => 0,
    }
}

/// A vocabulary as a trie, which takes a while to build and serves every schema.
pub(crate) struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, ends: &[u32]) -> Result<Self> {
        ensure!(!ends.is_empty(), Unsupported, "the model has no token that ends a text, which a schema needs");
        let word = |id: u32| {
            let marker = (tokenizer.is_control(id) || ends.contains(&id)).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, ends[0]), &words).with_eos_tokens(ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(invalid)?;
        factory.quiet();
        Ok(Self(factory))
    }

    pub fn start(&self, schema: &str) -> Result<Grammar> {
        let mut schema: Value =
            serde_json::from_str(schema).map_err(|cause| error!(Input, "the schema is no JSON: {cause}"))?;
        let keys = count_keys(&schema);
        ensure!(keys <= MOST_KEYS, Input, "the schema has {keys} keys, and may have {MOST_KEYS}");
        if let Some(Value::Object(guidance)) =
            schema.as_object_mut().map(|all| all.entry("x-guidance").or_insert(json!({})))
        {
            // With any space allowed, a small model can go on adding it for ever.
            let spacing = [
                ("whitespace_flexible", json!(false)),
                ("item_separator", json!(", ")),
                ("key_separator", json!(": ")),
            ];
            guidance.extend(spacing.map(|(name, value)| (name.into(), value)));
        }
        with_stack((keys + 128) * STACK_BYTES_PER_KEY, || {
            match self.0.create_parser(TopLevelGrammar::from_json_schema(schema)) {
                Ok(parser) => Ok(Grammar(Matcher::new(Ok(parser)))),
                Err(cause) => {
                    let words = Vec::from_iter(cause.to_string().split_whitespace().map(str::to_owned)).join(" ");
                    bail!(Input, "the schema can't be followed: {words:.400}")
                }
            }
        })
    }
}

/// The library's later lines quote the text so far.
fn failure(cause: &dyn std::fmt::Display) -> frit::Error {
    error!(Input, "the schema can't be followed further: {}", cause.to_string().lines().next().unwrap_or_default())
}

/// How far a text has come in its schema.
pub(crate) struct Grammar(Matcher);

impl Grammar {
    /// Gives the logit -inf to each token that can't come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.0.compute_mask_or_eos().map_err(|cause| failure(&cause))?;
        (0..).zip(logits).filter(|(id, _)| !allowed.is_allowed(*id)).for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    /// Takes a token. Gives whether nothing can follow it.
    pub fn accept(&mut self, id: u32) -> Result<bool> {
        self.0.consume_token(id).map_err(|cause| failure(&cause))?;
        Ok(self.0.is_stopped())
    }
}
