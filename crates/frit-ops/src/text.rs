//! Kernels that take each string by itself.

use frit_ir::{CustomOp, DType, Limits, Result, StringsBuilder, Tensor};
use rustc_hash::FxHashSet;

use super::collect;
use super::regex::Regex;

/// The start of a string that may be long, for a message.
pub(crate) fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

/// Takes two tensors of one shape, and joins their strings.
pub struct Concatenate;

impl CustomOp for Concatenate {
    fn name(&self) -> &str {
        "ConcatenateStrings"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let mut joined = StringsBuilder::new(inputs[0].shape(), limits)?;
        inputs[0].strings()?.zip(inputs[1].strings()?).try_for_each(|(a, b)| joined.push(&[a, b]))?;
        Ok(vec![joined.finish()?])
    }
}

/// Gives a `bool` for each string: whether all of it matches.
pub struct FullMatch(pub Regex);

impl CustomOp for FullMatch {
    fn name(&self) -> &str {
        "FullMatch"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let mut searcher = self.0.searcher(limits);
        Ok(vec![collect(inputs[0].shape(), limits, inputs[0].strings()?.map(|text| searcher.is_full_match(text)))?])
    }
}

/// The case of letters.
#[derive(Clone, Copy)]
pub enum Case {
    /// Small letters.
    Lower,
    /// Capitals.
    Upper,
}

impl Case {
    /// `text` in this case.
    pub fn apply(self, text: &str, only_ascii: bool) -> String {
        // A letter with no capital of its own, such as ß, stays as it is.
        let capital = |letter: char| Some(letter.to_uppercase()).filter(|all| all.len() == 1)?.next();
        match self {
            Self::Lower if only_ascii => text.to_ascii_lowercase(),
            Self::Upper if only_ascii => text.to_ascii_uppercase(),
            Self::Lower => text.to_lowercase(),
            Self::Upper => text.chars().map(|letter| capital(letter).unwrap_or(letter)).collect(),
        }
    }
}

/// Takes a vector of strings, drops the stop words, and changes the case of the rest. If all go, it gives one empty string.
pub struct Normalize {
    /// In lower case, if case is ignored.
    pub stop_words: FxHashSet<String>,
    /// Whether a stop word matches in any case.
    pub ignores_case: bool,
    /// The case of the result, unless it stays as it is.
    pub case: Option<Case>,
    /// Whether only the letters of ASCII have a case.
    pub only_ascii: bool,
}

impl CustomOp for Normalize {
    fn name(&self) -> &str {
        "NormalizeStrings"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let is_kept = |text: &&str| match self.ignores_case {
            _ if self.stop_words.is_empty() => true,
            true => !self.stop_words.contains(&Case::Lower.apply(text, self.only_ascii)),
            false => !self.stop_words.contains(*text),
        };
        let kept = inputs[0].strings()?.filter(is_kept);
        Ok(vec![match (kept.clone().count(), self.case) {
            (0, _) if !self.stop_words.is_empty() => Tensor::from_strings(&[1], [""], limits)?,
            (count, None) => Tensor::from_strings(&[count], kept, limits)?,
            (count, Some(case)) => {
                Tensor::from_strings(&[count], kept.map(|text| case.apply(text, self.only_ascii)), limits)?
            }
        }])
    }
}

/// Gives an `i64` for each string, such that they compare as the strings' bytes do.
pub struct Rank;

impl CustomOp for Rank {
    fn name(&self) -> &str {
        "RankStrings"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let mut sorted = limits.filled("", inputs[0].count(), "sorting strings")?;
        sorted.iter_mut().zip(inputs[0].strings()?).for_each(|(slot, text)| *slot = text);
        sorted.sort_unstable();
        let rank = |text| Ok(sorted.partition_point(|&other| other < text) as i64);
        Ok(vec![collect(inputs[0].shape(), limits, inputs[0].strings()?.map(rank))?])
    }
}

/// Gives the `u32` MurmurHash3 of each string's or number's bytes, as scikit-learn's feature hashing uses it.
pub struct MurmurHash3 {
    /// The hash's initial state.
    pub seed: u32,
}

impl MurmurHash3 {
    /// The variant that its author calls `x86_32`.
    fn hash(&self, bytes: &[u8]) -> u32 {
        let scramble = |word: u32| word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        let (words, tail) = bytes.as_chunks();
        let body = words.iter().fold(self.seed, |hash, &word| {
            (hash ^ scramble(u32::from_le_bytes(word))).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
        });
        let last = tail.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        let hash = body ^ scramble(last) ^ bytes.len() as u32;
        let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
        let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
        hash ^ hash >> 16
    }
}

impl CustomOp for MurmurHash3 {
    fn name(&self) -> &str {
        "MurmurHash3"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (x, hash) = (&inputs[0], |bytes| Ok(self.hash(bytes)));
        Ok(vec![match x.dtype() {
            DType::String => collect(x.shape(), limits, x.strings()?.map(str::as_bytes).map(hash))?,
            dtype => collect(x.shape(), limits, x.bytes().chunks_exact(dtype.size()).map(hash))?,
        }])
    }
}
