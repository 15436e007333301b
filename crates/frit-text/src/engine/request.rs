//! One text that is being generated.

use std::fmt;

use frit::Result;

use super::cache::Held;
use super::grammar::Grammar;
use super::runner::Row;
use super::sampler::{Need, Sampler, best_of, check_finite, mass};
use super::text::TextStream;
use crate::{GenerateOptions, LanguageModel};

/// For how many tokens a request takes whole rows of logits, once the candidates have fallen short.
const WARY_TOKENS: usize = 16;

/// Why a text ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended it, it reached a stop text, or its schema is fulfilled. It prints as `stop`.
    Stop,
    /// It has the most tokens allowed, or fills the context. It prints as `length`.
    Length,
}

impl fmt::Display for Finish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Stop { "stop" } else { "length" })
    }
}

/// A token that was generated.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// Its id.
    pub id: u32,
    /// The text that is now certain. It is empty while a character or a stop text is incomplete.
    pub text: String,
    /// Set on the last token.
    pub finish: Option<Finish>,
    /// Its natural log-probability before any penalty, temperature or filter, if that was asked for.
    pub log_probability: Option<f32>,
    /// The likeliest tokens with theirs, the best first.
    pub likeliest: Vec<(u32, f32)>,
    /// How many tokens of the prompt were found in the cache.
    pub cached_tokens: usize,
}

/// A prompt with its options, checked and ready for an [`Engine`](crate::Engine). [`LanguageModel::request`] makes one.
pub struct Request {
    pub(super) model: LanguageModel,
    /// The prompt, and then the text so far.
    pub(super) tokens: Vec<u32>,
    pub(super) held: Held,
    pub(super) sampler: Sampler,
    pub(super) cached_tokens: usize,
    pub(super) prompt_length: usize,
    most_length: usize,
    grammar: Option<Grammar>,
    text: TextStream,
    log_probabilities: Option<usize>,
    ignores_end: bool,
    shows_control_tokens: bool,
    /// The length up to which it does not rely on candidates.
    wary_until: usize,
}

impl Request {
    pub(crate) fn new(model: &LanguageModel, prompt: &[u32], options: &GenerateOptions) -> Result<Self> {
        let (length, context, vocabulary) = (prompt.len(), model.context(), model.vocabulary());
        options.check(vocabulary)?;
        ensure!(length > 0, Input, "the prompt is empty");
        ensure!(length <= context, Input, "the prompt has {length} tokens, and the context has room for {context}");
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
            bail!(Input, "the prompt has the token {id}, which is not among the model's {vocabulary}");
        }
        let starts_anew = model.tokenizer().is_ok_and(|tokenizer| tokenizer.starts_anew(prompt));
        Ok(Self {
            model: model.clone(),
            tokens: prompt.to_vec(),
            held: Held::default(),
            sampler: Sampler::new(options, prompt),
            cached_tokens: 0,
            prompt_length: length,
            most_length: length.saturating_add(options.max_tokens.unwrap_or(context)).min(context),
            grammar: options.json_schema.as_ref().map(|schema| model.grammars()?.start(schema)).transpose()?,
            text: TextStream::new(options.stop.clone(), starts_anew),
            log_probabilities: options.log_probabilities,
            ignores_end: options.ignores_end,
            shows_control_tokens: options.shows_control_tokens,
            wary_until: 0,
        })
    }

    /// The tokens that have yet to go through the model.
    pub(super) fn pending(&self) -> usize {
        self.tokens.len() - self.held.length
    }

    pub(super) fn need(&self) -> Need {
        let layout = self.model.layout();
        // Falling short means running the token again, which a recurrent layer can't.
        let may_fall_short = layout.taps.is_none() && self.tokens.len() >= self.wary_until;
        let needs_all = self.grammar.is_some() || self.log_probabilities.is_some();
        if needs_all { Need::All } else { self.sampler.need(layout.candidates, may_fall_short) }
    }

    /// Picks the next token. With none, the last one must go through the model again for more of its logits.
    pub(super) fn advance(&mut self, row: Row<'_>) -> Result<Option<Token>> {
        let (id, log_probability, likeliest) = match row {
            Row::Best((id, logit)) => check_finite(logit).map(|()| (id, None, Vec::new()))?,
            Row::Candidates(best, mass) => {
                check_finite(best[0].1 * mass as f32)?;
                let Some(id) = self.sampler.pick_among(best, mass) else {
                    (self.held.length, self.wary_until) = (self.held.length - 1, self.tokens.len() + WARY_TOKENS);
                    return Ok(None);
                };
                (id, None, Vec::new())
            }
            Row::All(logits) => {
                logits.iter().try_for_each(|&logit| check_finite(logit))?;
                let mut allowed = logits.to_vec();
                self.grammar.iter_mut().try_for_each(|grammar| grammar.mask(&mut allowed))?;
                let id = self.sampler.pick_from(&mut allowed)?;
                let scored = self.log_probabilities.map(|count| {
                    let best = best_of(logits, count.clamp(1, logits.len()));
                    let total = best[0].1 + mass(logits, best[0].1, 1.0).ln() as f32;
                    (
                        logits[id as usize] - total,
                        best.into_iter().take(count).map(|(id, logit)| (id, logit - total)).collect(),
                    )
                });
                let (own, likeliest) = scored.unzip();
                (id, own, likeliest.unwrap_or_default())
            }
        };
        self.sampler.accept(id);
        self.tokens.push(id);
        let is_end = self.model.ends().contains(&id);
        let is_over = match &mut self.grammar {
            Some(grammar) => is_end || grammar.accept(id)?,
            None => is_end && !self.ignores_end,
        };
        let is_full = self.tokens.len() >= self.most_length;
        let shown = self
            .model
            .tokenizer()
            .ok()
            .filter(|tokenizer| !is_end && (self.shows_control_tokens || !tokenizer.is_control(id)));
        let (text, has_stopped) =
            self.text.push(shown.map_or(&[], |tokenizer| tokenizer.bytes(id)), is_over || is_full);
        let finish = if is_over || has_stopped { Some(Finish::Stop) } else { is_full.then_some(Finish::Length) };
        Ok(Some(Token { id, text, finish, log_probability, likeliest, cached_tokens: self.cached_tokens }))
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("prompt_length", &self.prompt_length).finish_non_exhaustive()
    }
}
