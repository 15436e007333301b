//! How a text is generated.

use frit::Result;

use crate::settings::Settings;

/// How tokens are picked, and when a text ends. Start from [`LanguageModel::options`](crate::LanguageModel::options).
///
/// The penalties apply first. Then come the temperature, `top_k`, `top_p` and `min_p`, in that order.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The most tokens to generate. With none, the context is the limit.
    pub max_tokens: Option<usize>,
    /// What logits are divided by. At 0, the best token is always picked.
    pub temperature: f32,
    /// Only this many of the best tokens may be picked, or all if it is 0.
    pub top_k: usize,
    /// Only the fewest best tokens that have this probability together may be picked.
    pub top_p: f32,
    /// Only tokens with at least this share of the best one's probability may be picked.
    pub min_p: f32,
    /// What divides the positive logits, and multiplies the negative, of the tokens in the prompt and the text so far.
    pub repetition_penalty: f32,
    /// What is taken from the logit of each token in the text so far.
    pub presence_penalty: f32,
    /// The same, for each time that it is there.
    pub frequency_penalty: f32,
    /// What is added to the logits of some tokens.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same text on one machine. With none, each text is new.
    pub seed: Option<u64>,
    /// The text ends before any of these.
    pub stop: Vec<String>,
    /// A JSON schema, as JSON, that the text must follow.
    pub json_schema: Option<String>,
    /// If set, each token comes with its log-probability and with this many of the likeliest tokens.
    pub log_probabilities: Option<usize>,
    /// Whether to go on after a token that ends the text, as a benchmark does.
    pub ignores_end: bool,
    /// Whether control tokens are spelled out in the text, which otherwise leaves them out. One that ends it never is.
    pub shows_control_tokens: bool,
}

/// Always the best token, with no limit.
impl Default for GenerateOptions {
    fn default() -> Self {
        Self {
            max_tokens: None,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            seed: None,
            stop: Vec::new(),
            json_schema: None,
            log_probabilities: None,
            ignores_end: false,
            shows_control_tokens: false,
        }
    }
}

impl GenerateOptions {
    /// From transformers' `generation_config.json`.
    pub(crate) fn of_folder(s: &Settings) -> Result<Self> {
        let temperature = if s.flag("do_sample")? { s.get("temperature")?.unwrap_or(1.0) } else { 0.0 };
        Self::read(s, temperature, "repetition_penalty")
    }

    pub(crate) fn of_gguf(file: &Settings) -> Result<Self> {
        let s = &file.section("general.sampling");
        let samples = ["top_k", "top_p", "min_p"].into_iter().any(|key| s.has(key));
        Self::read(s, s.get("temp")?.unwrap_or(if samples { 1.0 } else { 0.0 }), "penalty_repeat")
    }

    fn read(s: &Settings, temperature: f32, penalty: &str) -> Result<Self> {
        Ok(Self {
            temperature,
            top_k: s.get::<isize>("top_k")?.unwrap_or(0).max(0).unsigned_abs(),
            top_p: s.get("top_p")?.unwrap_or(1.0),
            min_p: s.get("min_p")?.unwrap_or(0.0),
            repetition_penalty: s.get(penalty)?.unwrap_or(1.0),
            ..Self::default()
        })
    }

    pub(crate) fn check(&self, vocabulary: usize) -> Result<()> {
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("a logit's bias", bias, -1e4, 1e4));
        let ranges = [
            ("temperature", self.temperature, 0.0, 1e4),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 1e-4, 1e4),
            ("presence_penalty", self.presence_penalty, -1e4, 1e4),
            ("frequency_penalty", self.frequency_penalty, -1e4, 1e4),
        ];
        for (name, value, least, most) in ranges.into_iter().chain(biases) {
            ensure!((least..=most).contains(&value), Input, "{name} must be from {least} to {most}, not {value}");
        }
        for &(id, _) in &self.logit_bias {
            ensure!(
                (id as usize) < vocabulary,
                Input,
                "the token {id} has a bias, and is not among the model's {vocabulary}"
            );
        }
        ensure!(self.max_tokens != Some(0), Input, "max_tokens must be at least 1");
        ensure!(self.stop.iter().all(|text| !text.is_empty()), Input, "a stop text must not be empty");
        Ok(())
    }
}
