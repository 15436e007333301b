//! Picks a token from logits.
//!
//! The pick is a function of the best tokens in their order and of one random number. So the few that a device sends are
//! usually enough, and give the same pick as all would.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use frit::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::GenerateOptions;

/// A temperature below this is as good as 0, and would overflow.
const LEAST_TEMPERATURE: f32 = 1e-6;

/// A token, and its logit.
pub(super) type Scored = (u32, f32);

/// How much of a row of logits a pick needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Best,
    Candidates,
    All,
}

/// The `count` best of `logits`, the best first. Of equal ones, the lower id wins.
pub(super) fn best_of(logits: &[f32], count: usize) -> Vec<Scored> {
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (id, &logit) in (0..).zip(logits) {
        if logit > floor {
            kept.push((id, logit));
            if kept.len() > 2 * count {
                floor = kept.select_nth_unstable_by(count, by_rank).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(by_rank);
    kept.truncate(count);
    kept
}

fn by_rank(a: &Scored, b: &Scored) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The sum of the weights of `logits`, where `highest` has the weight 1.
pub(super) fn mass(logits: &[f32], highest: f32, temperature: f32) -> f64 {
    logits.iter().map(|logit| f64::from(((logit - highest) / temperature).exp())).sum()
}

pub(super) fn check_finite(logit: f32) -> Result<()> {
    ensure!(
        logit.is_finite(),
        Input,
        "the model gives a logit of {logit}: its weights are damaged, or overflow this precision"
    );
    Ok(())
}

pub(super) struct Sampler {
    pub temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    /// For repetition, presence and frequency.
    penalties: [f32; 3],
    biases: Vec<(u32, f32)>,
    /// The tokens that are penalized, and how often each has been picked.
    seen: HashMap<u32, u32>,
    random: SmallRng,
    /// The random number of the next pick, from 0 to 1.
    draw: f64,
}

impl Sampler {
    pub fn new(options: &GenerateOptions, prompt: &[u32]) -> Self {
        let (temperature, top_k) =
            if options.temperature < LEAST_TEMPERATURE { (1.0, 1) } else { (options.temperature, options.top_k) };
        let mut random = SmallRng::seed_from_u64(options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
        Self {
            temperature,
            top_k,
            top_p: options.top_p,
            min_p: options.min_p,
            penalties: [options.repetition_penalty, options.presence_penalty, options.frequency_penalty],
            biases: options.logit_bias.clone(),
            seen: prompt.iter().filter(|_| options.repetition_penalty != 1.0).map(|&id| (id, 0)).collect(),
            draw: random.random(),
            random,
        }
    }

    fn has_penalties(&self) -> bool {
        self.penalties != [1.0, 0.0, 0.0]
    }

    /// What it needs, if a device gives this many candidates and `may_fall_short` of what a pick turns out to need.
    pub fn need(&self, candidates: usize, may_fall_short: bool) -> Need {
        let [repetition, presence, frequency] = self.penalties;
        let only_lowers = self.biases.is_empty() && repetition >= 1.0 && presence >= 0.0 && frequency >= 0.0;
        let is_within = (1..=candidates).contains(&self.top_k);
        match self.has_penalties() {
            _ if !only_lowers => Need::All,
            false if self.top_k == 1 => Need::Best,
            false if is_within || may_fall_short && self.top_k == 0 => Need::Candidates,
            true if is_within && may_fall_short => Need::Candidates,
            _ => Need::All,
        }
    }

    fn penalized(&self, logit: f32, times: u32) -> f32 {
        let [repetition, presence, frequency] = self.penalties;
        let logit = if logit > 0.0 { logit / repetition } else { logit * repetition };
        if times == 0 { logit } else { logit - presence - frequency * times as f32 }
    }

    /// From the best tokens in their order and the [`mass`] of all, unless the pick depends on the others.
    pub fn pick_among(&self, mut best: Vec<Scored>, mass: f64) -> Option<u32> {
        if self.has_penalties() {
            let floor = best.last()?.1;
            for (id, logit) in &mut best {
                *logit = self.seen.get(id).map_or(*logit, |&times| self.penalized(*logit, times));
            }
            best.retain(|&(_, logit)| logit >= floor);
            best.sort_unstable_by(by_rank);
        }
        self.pick(&best, Some(mass))
    }

    /// From a whole row, in which tokens that must not be picked have the logit -inf.
    pub fn pick_from(&self, logits: &mut [f32]) -> Result<u32> {
        self.seen.iter().for_each(|(&id, &times)| logits[id as usize] = self.penalized(logits[id as usize], times));
        self.biases.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
        let (mut count, mut total) = (if self.top_k == 0 { 256 } else { self.top_k.min(logits.len()) }, None);
        loop {
            let best = best_of(logits, count);
            let &(_, highest) = best.first().ok_or_else(|| error!(Input, "no token can follow"))?;
            let is_all = best.len() < count || self.top_k > 0;
            let mass = (!is_all).then(|| *total.get_or_insert_with(|| mass(logits, highest, self.temperature)));
            match self.pick(&best, mass) {
                Some(id) => return Ok(id),
                None => count *= 16,
            }
        }
    }

    /// `total` is the mass of all tokens, if there are others than `best`.
    fn pick(&self, best: &[Scored], mut total: Option<f64>) -> Option<u32> {
        let highest = best.first()?.1;
        let mut weights: Vec<_> = best.iter().map(|&(_, logit)| mass(&[logit], highest, self.temperature)).collect();
        if (1..=weights.len()).contains(&self.top_k) {
            weights.truncate(self.top_k);
            total = None;
        } else if self.top_k > 0 && total.is_some() {
            return None;
        }
        let reach = |weights: &[f64], goal: f64| {
            weights
                .iter()
                .scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight))
                .position(|sum| sum >= goal)
        };
        let nucleus = f64::from(self.top_p) * total.unwrap_or_else(|| weights.iter().sum());
        let by_top_p = reach(&weights, nucleus).filter(|_| self.top_p < 1.0).map(|last| last + 1);
        let by_min_p = weights.iter().position(|&weight| weight < f64::from(self.min_p));
        match by_top_p.into_iter().chain(by_min_p).min() {
            Some(count) => (weights, total) = (weights[..count].to_vec(), None),
            None if total.is_some() && (self.top_p < 1.0 || self.min_p > 0.0) => return None,
            None => {}
        }
        let picked = reach(&weights, self.draw * total.unwrap_or_else(|| weights.iter().sum()));
        picked.or(total.is_none().then_some(weights.len() - 1)).map(|at| best[at].0)
    }

    /// Notes a pick.
    pub fn accept(&mut self, id: u32) {
        if self.has_penalties() {
            *self.seen.entry(id).or_default() += 1;
        }
        self.draw = self.random.random();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(seed: u64, change: impl Fn(&mut GenerateOptions)) -> Sampler {
        let mut options = GenerateOptions { temperature: 1.0, seed: Some(seed), ..GenerateOptions::default() };
        change(&mut options);
        Sampler::new(&options, &[0])
    }

    #[test]
    fn picks_follow_the_filtered_distribution() {
        type Case = (fn(&mut GenerateOptions), [f32; 4]);
        let cases: [Case; 8] = [
            (|_| {}, [4.0, 1.0, 3.0, 2.0]),
            (|options| options.temperature = 0.5, [16.0, 1.0, 9.0, 4.0]),
            (|options| options.temperature = 0.0, [1.0, 0.0, 0.0, 0.0]),
            (|options| options.top_k = 3, [4.0, 0.0, 3.0, 2.0]),
            (|options| options.top_p = 0.6, [4.0, 0.0, 3.0, 0.0]),
            (|options| options.min_p = 0.4, [4.0, 0.0, 3.0, 2.0]),
            (|options| options.repetition_penalty = 2.0, [2.0, 1.0, 3.0, 2.0]),
            (|options| options.logit_bias = vec![(1, 5f32.ln())], [4.0, 5.0, 3.0, 2.0]),
        ];
        for (change, weights) in cases {
            let mut counts = [0.0; 4];
            for seed in 0..4000 {
                counts[sampler(seed, change).pick_from(&mut [4f32, 1.0, 3.0, 2.0].map(f32::ln)).unwrap() as usize] +=
                    1.0 / 4000.0;
            }
            let shares = weights.map(|weight| weight / weights.iter().sum::<f32>());
            assert!(
                counts.iter().zip(shares).all(|(count, share)| (count - share).abs() <= 0.025f32.min(share)),
                "{counts:?} {shares:?}"
            );
        }
    }

    #[test]
    fn candidates_give_the_pick_of_the_whole_row_or_none() {
        let (mut random, mut outcomes) = (SmallRng::seed_from_u64(1), [0; 2]);
        for seed in 0..2000 {
            let mut logits: Vec<f32> = (0..1000).map(|_| random.random::<f32>().powi(20) * 9.0 - 2.0).collect();
            let mut sampler = sampler(seed, |options| {
                options.top_k = [0, 0, 5, 16][seed as usize % 4];
                options.top_p = [1.0, 0.5, 0.95][seed as usize % 3];
                options.min_p = [0.0, 0.0, 0.0, 0.01, 0.5][seed as usize % 5];
                options.frequency_penalty = if options.top_k > 0 { (seed % 7) as f32 } else { 0.0 };
            });
            let best = best_of(&logits, 16);
            sampler.accept(best[1].0);
            assert_eq!(sampler.need(16, true), Need::Candidates);
            let quick = sampler.pick_among(best.clone(), mass(&logits, best[0].1, 1.0));
            assert!(quick.is_none_or(|id| Ok(id) == sampler.pick_from(&mut logits)));
            outcomes[usize::from(quick.is_some())] += 1;
        }
        assert!(outcomes[0] > 100 && outcomes[1] > 1000, "{outcomes:?}");
    }
}
