//! Times a language model as llama-bench does: a prompt, and then tokens one by one.

use std::fmt;
use std::time::{Duration, Instant};

use frit_ir::{Result, ensure};
use frit_text::{Engine, GenerateOptions, LanguageModel};
use serde::Serialize;

use crate::bench::{Budget, Timings};

/// What each run does.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The tokens of the prompt that is timed.
    pub prompt_tokens: usize,
    /// The tokens that are decoded, apart from that prompt.
    pub new_tokens: usize,
    /// The tokens that are in the cache before either.
    pub depth: usize,
    /// The sequences that run together.
    pub batch: usize,
}

/// The figures of one benchmark. Its times are those of whole runs.
#[derive(Clone, Debug, Serialize)]
pub struct Speeds {
    /// The median speed on the prompt, over all sequences.
    pub prompt_tokens_per_s: Option<f64>,
    /// The same for decoding.
    pub tokens_per_s: Option<f64>,
    /// The rest.
    #[serde(flatten)]
    pub timings: Timings,
}

struct Bench<'a> {
    model: &'a LanguageModel,
    engine: Engine,
    /// What is in the cache for each sequence.
    prefixes: Vec<Vec<u32>>,
    random: u64,
}

impl Bench<'_> {
    fn random_ids(&mut self, count: usize) -> Vec<u32> {
        let next = |_| {
            self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            ((self.random >> 33) % self.model.vocabulary() as u64) as u32
        };
        (0..count).map(next).collect()
    }

    /// Adds `fresh` tokens to each prefix, and decodes `decoded` after the token that those give.
    ///
    /// Gives the tokens a second: of the prompts until each has given its token, and of decoding from then on.
    fn run(&mut self, fresh: usize, decoded: usize) -> Result<[f64; 2]> {
        let mut options = GenerateOptions::default();
        (options.max_tokens, options.ignores_end) = (Some(decoded + 1), true);
        let (mut waiting, mut counts, mut start) = (Vec::new(), [0; 2], Instant::now());
        for at in 0..self.prefixes.len() {
            let prompt = [self.prefixes[at].clone(), self.random_ids(fresh)].concat();
            waiting.push(self.engine.submit(self.model.request(&prompt, &options)?)?);
            counts[0] += prompt.len();
        }
        let mut prompt_time = None;
        while !self.engine.is_idle() {
            for (ticket, token) in self.engine.step() {
                let cached = token?.cached_tokens;
                counts[0] -= waiting.extract_if(.., |other| *other == ticket).count() * cached;
                counts[1] += usize::from(prompt_time.is_some());
            }
            if waiting.is_empty() && prompt_time.is_none() {
                (prompt_time, start) = (Some(start.elapsed()), Instant::now());
            }
        }
        Ok([
            counts[0] as f64 / prompt_time.unwrap_or_default().as_secs_f64(),
            counts[1] as f64 / start.elapsed().as_secs_f64(),
        ])
    }
}

/// Times a model that took `load` to open. One run before the others is not counted.
pub fn bench(model: &LanguageModel, load: Duration, workload: Workload, budget: Budget) -> Result<Speeds> {
    let Workload { prompt_tokens, new_tokens, depth, batch } = workload;
    let (longest, context) = (depth.saturating_add(prompt_tokens.max(new_tokens.saturating_add(2))), model.context());
    ensure!(
        longest <= context,
        Input,
        "a sequence would have {longest} tokens, and the context has room for {context}"
    );
    ensure!(prompt_tokens + new_tokens > 0, Input, "there is nothing to time");
    ensure!(batch <= 64, Input, "at most 64 sequences run together, not {batch}");
    let mut bench = Bench { model, engine: model.engine(), prefixes: Vec::new(), random: 0 };
    bench.engine.reserve(batch * (longest + 32));
    bench.prefixes = (0..batch).map(|_| bench.random_ids(depth)).collect();
    let (start, mut speeds, mut samples) = (Instant::now(), [Vec::new(), Vec::new()], Vec::new());
    bench.run(1, 0)?;
    let (first, mut start) = (start.elapsed(), None::<Instant>);
    while start.is_none_or(|start| budget.wants_more(samples.len(), start)) {
        let began = Instant::now();
        let prompt = (prompt_tokens > 0).then(|| bench.run(prompt_tokens, 0)).transpose()?;
        let decoding = (new_tokens > 0).then(|| bench.run(1, new_tokens)).transpose()?;
        if start.is_some() {
            samples.push(began.elapsed());
            speeds[0].extend(prompt.map(|speeds| speeds[0]));
            speeds[1].extend(decoding.map(|speeds| speeds[1]));
        }
        start.get_or_insert_with(Instant::now);
    }
    let [prompt_tokens_per_s, tokens_per_s] = speeds.map(|mut speeds| {
        speeds.sort_by(f64::total_cmp);
        speeds.get(speeds.len() / 2).map(|upper| (upper + speeds[(speeds.len() - 1) / 2]) / 2.0)
    });
    Ok(Speeds { prompt_tokens_per_s, tokens_per_s, timings: Timings::new(model.program(), samples, load, first) })
}

impl fmt::Display for Speeds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, speed) in [("prompt", self.prompt_tokens_per_s), ("decoding", self.tokens_per_s)] {
            speed.map_or(Ok(()), |speed| writeln!(f, "{name:13} {speed:.1} tokens a second"))?;
        }
        self.timings.fmt(f)
    }
}
