//! From words to a prompt.

use std::fmt;
use std::path::Path;

use frit::{Error, Result};

use crate::{Prompt, bad_input, invalid};

/// A checkpoint's tokenizer. It needs the `tokenizer` feature, which is on by default.
#[derive(Clone)]
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads a `tokenizer.json`, or the one in a folder.
    ///
    /// # Errors
    /// When the file is missing or malformed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
        let tokenizer = std::fs::read(&file).map_err(Error::from).and_then(|text| Self::parse(&text));
        tokenizer.map_err(|error| error.context(file.display()))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let malformed = |cause| invalid(format!("it is not a tokenizer: {cause}"));
        // `from_bytes` is generic, and would have this crate compile all the deserializers again.
        let mut inner: tokenizers::Tokenizer = encoding_rs::UTF_8.decode(text).0.parse().map_err(malformed)?;
        // Padding needs no computing, and a text that is too long is refused rather than cut short.
        inner.with_padding(None).with_truncation(None).map_err(malformed)?;
        match inner.encode("", true).map_err(malformed)?.len() {
            2 => Ok(Self(inner)),
            markers => Err(invalid(format!("it adds {markers} markers to a text, but SAM 3 needs one at each end"))),
        }
    }

    /// The prompt for a short noun phrase, such as "yellow school bus".
    ///
    /// # Errors
    /// When the vocabulary can't spell the text.
    pub fn prompt(&self, text: &str) -> Result<Prompt> {
        let encoding = self.0.encode(text.trim(), true);
        let encoding = encoding.map_err(|cause| bad_input(format!("cannot tokenize {text:?}: {cause}")))?;
        Ok(Prompt::from_tokens(encoding.get_ids()))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_files_padding_and_truncation_do_not_apply() {
        let mut file = json!({
            "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0},
            "padding": {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 1, "pad_type_id": 0, "pad_token": "]"},
            "normalizer": {"type": "Lowercase"},
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": {"type": "BertProcessing", "cls": ["[", 0], "sep": ["]", 1]},
            "model": {"type": "WordLevel", "unk_token": "]", "vocab": {"[": 0, "]": 1, "school": 2, "bus": 3}},
        });
        let tokenizer = Tokenizer::parse(file.to_string().as_bytes()).unwrap();
        assert_eq!(tokenizer.prompt(" School BUS ").unwrap(), Prompt::from_tokens(&[0, 2, 3, 1]));

        file["post_processor"].take();
        assert!(Tokenizer::parse(file.to_string().as_bytes()).unwrap_err().to_string().contains("0 markers"));
        assert!(Tokenizer::parse(b"[]").unwrap_err().to_string().starts_with("it is not a tokenizer"));
    }
}
