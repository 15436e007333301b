//! Keeps a user's text from becoming control tokens.
//!
//! A template mixes its own text with the user's, and the whole must be tokenized at once to give the ids of training. So
//! each spelling of a control token in the user's text gets a mark inside. The tokenizer then finds no control token there,
//! and takes the mark out again before it looks for ordinary ones.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};

use frit::Result;
use tokenizers::normalizers::{Replace, Sequence};
use tokenizers::{AddedToken, NormalizerWrapper};

use crate::error::invalid;

/// Two of Unicode's noncharacters. Where a text has them, they get a mark inside too, and so survive.
const MARK: &str = "\u{fdd0}\u{fdd1}";

pub(crate) struct ControlTokens {
    ids: BTreeSet<u32>,
    spellings: HashSet<String>,
    /// The first character of each spelling, with the spelling's length.
    starts: BTreeSet<(char, usize)>,
}

impl ControlTokens {
    /// Teaches `tokenizer` to take out marks. Its special tokens are the control tokens, and so are the added ones of `others`.
    pub fn install(tokenizer: &mut tokenizers::Tokenizer, others: &[u32]) -> Result<Self> {
        let mut tokens = tokenizer.get_added_tokens_decoder();
        tokens.retain(|id, token| token.special || others.contains(id));
        // One that was looked for after normalization would be found with its mark gone.
        let late = tokens.values().filter(|token| token.normalized);
        tokenizer.add_tokens(late.map(|token| AddedToken { normalized: false, ..token.clone() })).map_err(invalid)?;
        let unmark = NormalizerWrapper::from(Replace::new(MARK, "").map_err(invalid)?);
        let steps = [unmark].into_iter().chain(tokenizer.get_normalizer().cloned()).collect();
        tokenizer.with_normalizer(Some(Sequence::new(steps))).map_err(invalid)?;

        let spellings: HashSet<_> = tokens.values().map(|token| token.content.clone()).chain([MARK.into()]).collect();
        let starts = spellings.iter().filter_map(|spelling| Some((spelling.chars().next()?, spelling.len()))).collect();
        Ok(Self { ids: tokens.into_keys().collect(), spellings, starts })
    }

    pub fn contains(&self, id: u32) -> bool {
        self.ids.contains(&id)
    }

    pub fn escape<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let (mut escaped, mut done) = (String::new(), 0);
        for (at, first) in text.char_indices() {
            let mut candidates = self
                .starts
                .range((first, 0)..=(first, usize::MAX))
                .filter_map(|&(_, length)| text.get(at..at + length));
            if candidates.any(|candidate| self.spellings.contains(candidate)) {
                escaped.extend([&text[done..at + first.len_utf8()], MARK]);
                done = at + first.len_utf8();
            }
        }
        if done == 0 { text.into() } else { (escaped + &text[done..]).into() }
    }

    /// For a text whose control tokens count.
    pub fn escape_marks(text: &str) -> String {
        text.replace(MARK, &format!("\u{fdd0}{MARK}\u{fdd1}"))
    }
}
