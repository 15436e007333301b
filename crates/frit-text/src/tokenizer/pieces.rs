//! The bytes of each token. Decoding token by token needs them, since one may end inside a character.

use frit::Result;
use serde_json::Value;

use crate::error::invalid;

/// The most tokens.
const MOST: u32 = 1 << 24;

pub(super) struct Pieces {
    bytes: Vec<u8>,
    /// Where each token's bytes start, and where the last one's end.
    starts: Vec<usize>,
    /// Whether a text gets a space in front, as in SentencePiece.
    pub has_leading_space: bool,
}

/// The byte that a character stands for in GPT-2's alphabet, which moves those that don't print to U+0100 and on.
fn byte_of(character: char) -> Option<u8> {
    match u32::from(character) {
        code @ 0..0x100 => Some(code as u8),
        code @ 0x100..=0x120 => Some(code as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

impl Pieces {
    pub fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let decoder = serde_json::to_value(tokenizer.get_decoder()).map_err(invalid)?;
        let steps = decoder["decoders"].as_array().map_or(std::slice::from_ref(&decoder), Vec::as_slice);
        let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        let known = ["ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"].map(Value::from);
        if let Some(step) = steps.iter().find(|step| !step.is_null() && !known.contains(&step["type"])) {
            bail!(Unsupported, "the tokenizer's decoder is {}, which Frit does not know", step["type"]);
        }
        let has_leading_space =
            step("Strip").is_some() || step("Metaspace").is_some_and(|step| step["prepend_scheme"] != "never");
        let (is_byte_level, has_byte_tokens) = (step("ByteLevel").is_some(), step("ByteFallback").is_some());

        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let count = added.keys().map(|id| id.saturating_add(1)).fold(tokenizer.get_vocab_size(false) as u32, u32::max);
        ensure!(count <= MOST, Unsupported, "a vocabulary of {count} tokens is too large");
        let mut pieces = Self { bytes: Vec::new(), starts: vec![0], has_leading_space };
        for id in 0..count {
            let spelling = tokenizer.id_to_token(id).unwrap_or_default();
            let byte = || u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok();
            if is_byte_level {
                let bytes: Option<Vec<_>> = spelling.chars().map(byte_of).collect();
                pieces.bytes.extend(bytes.filter(|_| !added.contains_key(&id)).unwrap_or(spelling.into_bytes()));
            } else if let Some(byte) = byte().filter(|_| has_byte_tokens) {
                pieces.bytes.push(byte);
            } else {
                pieces.bytes.extend(spelling.replace('▁', " ").bytes());
            }
            pieces.starts.push(pieces.bytes.len());
        }
        Ok(pieces)
    }

    pub fn get(&self, id: u32) -> &[u8] {
        self.starts.get(id as usize..id as usize + 2).map_or(&[], |ends| &self.bytes[ends[0]..ends[1]])
    }
}
