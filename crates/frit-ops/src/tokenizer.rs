//! Splits strings into tokens.

use frit_ir::{CustomOp, Limits, Result, StringsBuilder, Tensor};

use super::collect;
use super::regex::{Regex, Searcher};

/// ASCII's "start of text" and "end of text".
const MARKS: [&str; 2] = ["\u{2}", "\u{3}"];

/// What the tokens of a string are.
pub enum Tokens {
    /// Its characters.
    Characters,
    /// The matches that have at least so many characters.
    Matches(Regex, usize),
    /// The pieces that have at least so many characters, after splitting at each expression's matches in turn.
    Between(Vec<Regex>, usize),
    /// As Python's `str.split` gives them. An empty delimiter stands for any run of white space.
    Split {
        /// What stands between two tokens.
        delimiter: String,
        /// After so many, the rest is one token.
        most_splits: usize,
    },
}

/// Takes strings. Gives their tokens along a new last axis, padded to the longest row, and the `i64` number of each one's.
pub struct Tokenizer {
    /// How to split.
    pub tokens: Tokens,
    /// What fills the shorter rows.
    pub padding: String,
    /// Whether each row's tokens stand between ASCII's "start of text" and "end of text".
    pub is_marked: bool,
}

/// A list of tokens that grows under a memory limit.
struct TokenList<'a> {
    tokens: Vec<&'a str>,
    limits: &'a Limits,
}

impl<'a> TokenList<'a> {
    fn push(&mut self, token: &'a str) -> Result<()> {
        if self.tokens.len() == self.tokens.capacity() {
            self.limits.reserve(&mut self.tokens, 1, "the list of tokens")?;
        }
        self.tokens.push(token);
        Ok(())
    }

    /// Adds the token if it has at least `least` characters, and says whether it has.
    fn offer(&mut self, token: &'a str, least: usize) -> Result<bool> {
        let is_long = token.len() >= least && token.chars().take(least).count() == least;
        if is_long { self.push(token).map(|()| true) } else { Ok(false) }
    }
}

impl Tokens {
    fn expressions(&self) -> &[Regex] {
        match self {
            Self::Matches(regex, _) => std::slice::from_ref(regex),
            Self::Between(separators, _) => separators,
            Self::Characters | Self::Split { .. } => &[],
        }
    }

    fn append<'a>(&self, text: &'a str, searchers: &mut [Searcher], list: &mut TokenList<'a>) -> Result<()> {
        match *self {
            Self::Characters => text.split_inclusive(|_| true).try_for_each(|token| list.push(token)),
            Self::Matches(_, least) => searchers[0].for_each_match(text, |span| list.offer(&text[span], least)),
            Self::Between(_, least) => {
                let mut pieces = vec![text];
                for searcher in searchers {
                    let mut finer = TokenList { tokens: Vec::new(), limits: list.limits };
                    for piece in pieces {
                        let mut start = 0;
                        searcher.for_each_match(piece, |span| {
                            finer.offer(&piece[std::mem::replace(&mut start, span.end)..span.start], least)?;
                            Ok(true)
                        })?;
                        finer.offer(&piece[start..], least)?;
                    }
                    pieces = finer.tokens;
                }
                pieces.into_iter().try_for_each(|token| list.push(token))
            }
            Self::Split { ref delimiter, most_splits } if delimiter.is_empty() => {
                let mut rest = text.trim();
                for _ in 0..most_splits {
                    let Some((word, after)) = rest.split_once(char::is_whitespace) else { break };
                    list.push(word)?;
                    rest = after.trim_start();
                }
                list.offer(rest, 1).map(drop)
            }
            Self::Split { .. } if text.is_empty() => Ok(()),
            Self::Split { ref delimiter, most_splits } => {
                text.splitn(most_splits.saturating_add(1), delimiter.as_str()).try_for_each(|token| list.push(token))
            }
        }
    }
}

impl CustomOp for Tokenizer {
    fn name(&self) -> &str {
        "Tokenizer"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let mut searchers: Vec<_> = self.tokens.expressions().iter().map(|regex| regex.searcher(limits)).collect();
        let mut list = TokenList { tokens: Vec::new(), limits };
        let mut counts = limits.filled(0, inputs[0].count(), "counting tokens")?;
        for (text, count) in inputs[0].strings()?.zip(&mut counts) {
            limits.check_time()?;
            let before = list.tokens.len();
            self.tokens.append(text, &mut searchers, &mut list)?;
            *count = list.tokens.len() - before;
        }

        let longest = counts.iter().copied().max().unwrap_or(0);
        let [open, close] = MARKS.map(|mark| Some(mark).filter(|_| self.is_marked && longest > 0));
        let width = longest + 2 * usize::from(open.is_some());
        let limits = &limits.holding(size_of_val(list.tokens.as_slice()));
        let mut padded = StringsBuilder::new(&[inputs[0].shape(), &[width]].concat(), limits)?;
        let mut tokens = list.tokens.into_iter();
        for &count in &counts {
            let row = open.into_iter().chain(tokens.by_ref().take(count)).chain(close);
            row.chain(std::iter::repeat(self.padding.as_str()))
                .take(width)
                .try_for_each(|token| padded.push(&[token]))?;
        }
        Ok(vec![padded.finish()?, collect(inputs[0].shape(), limits, counts.iter().map(|&count| Ok(count as i64)))?])
    }
}
