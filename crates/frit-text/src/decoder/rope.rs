//! The frequencies of rotary position embeddings, and the ways to stretch them over a longer context.
//!
//! They are computed in `f32`, as in training. One that is off by a bit turns a far token by a visible angle.

use std::f32::consts::TAU;

use frit::{DType, Graph, Result, Tensor, Value};

use crate::settings::Settings;

/// How the frequencies change once a sequence is longer than `after`.
#[derive(Clone, PartialEq)]
pub(crate) enum Stretch {
    /// LongRoPE (Ding et al., 2024).
    Long { after: usize, frequencies: Vec<f32> },
    /// Dynamic NTK scaling.
    Dynamic { after: usize, factor: f32 },
}

#[derive(Clone, PartialEq)]
pub(crate) struct Rope {
    base: f32,
    /// One for each pair.
    frequencies: Vec<f32>,
    /// What multiplies the cosines and the sines.
    pub magnitude: f32,
    pub stretch: Option<Stretch>,
}

/// The settings of YaRN (Peng et al., 2023).
pub(crate) struct Yarn {
    pub factor: f32,
    pub original_context: usize,
    /// The turns over the original context above which a pair is left alone, and below which it is stretched in full.
    pub turns: [f32; 2],
    pub truncates: bool,
}

impl Yarn {
    pub fn magnitude(&self, steepness: f32) -> f32 {
        0.1 * steepness * self.factor.max(1.0).ln() + 1.0
    }
}

impl Rope {
    /// For the first `turned` elements of heads of this width.
    pub fn new(base: f32, turned: usize, width: usize) -> Result<Self> {
        let fits = turned.is_multiple_of(2) && (2..=width).contains(&turned);
        ensure!(fits, Invalid, "RoPE can't turn {turned} elements of heads of {width}");
        let frequencies = (0..turned).step_by(2).map(|at| base.powf(at as f32 / turned as f32).recip()).collect();
        Ok(Self { base, frequencies, magnitude: 1.0, stretch: None })
    }

    pub fn slow_down(&mut self, factor: f32) {
        self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
    }

    fn divided(&self, divisors: &[f32]) -> Result<Vec<f32>> {
        let (found, pairs) = (divisors.len(), self.frequencies.len());
        ensure!(found == pairs, Invalid, "RoPE has {found} factors for {pairs} pairs");
        ensure!(divisors.iter().all(|&divisor| divisor > 0.0), Invalid, "RoPE's factors must be positive");
        Ok(self.frequencies.iter().zip(divisors).map(|(frequency, divisor)| frequency / divisor).collect())
    }

    pub fn divide(&mut self, divisors: &[f32]) -> Result<()> {
        self.divided(divisors).map(|frequencies| self.frequencies = frequencies)
    }

    pub fn apply_long(&mut self, after: usize, [short, long]: [&[f32]; 2]) -> Result<()> {
        self.stretch = Some(Stretch::Long { after, frequencies: self.divided(long)? });
        self.divide(short)
    }

    pub fn apply_yarn(&mut self, yarn: &Yarn) {
        let pairs = self.frequencies.len() as f32;
        let [low, high] =
            yarn.turns.map(|turns| pairs * (yarn.original_context as f32 / (turns * TAU)).ln() / self.base.ln());
        let [low, high] = if yarn.truncates { [low.floor(), high.ceil()] } else { [low, high] };
        let [low, high] = [low.max(0.0), high.min(2.0 * pairs - 1.0)];
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let share = ((pair as f32 - low) / if high == low { 0.001 } else { high - low }).clamp(0.0, 1.0);
            *frequency = *frequency / yarn.factor * share + *frequency * (1.0 - share);
        }
        self.magnitude = yarn.magnitude(1.0);
    }

    /// Llama 3 stretches by `factor` the pairs that turn less than `low` times, and leaves those above `high` alone.
    fn apply_llama3(&mut self, factor: f32, original_context: usize, [low, high]: [f32; 2]) {
        for frequency in &mut self.frequencies {
            let kept = ((original_context as f32 / (TAU / *frequency) - low) / (high - low)).clamp(0.0, 1.0);
            *frequency = (1.0 - kept) * *frequency / factor + kept * *frequency;
        }
    }

    /// Reads transformers' `rope_parameters`. Gives the longest context that they serve too.
    pub fn read(parameters: &Settings, defaults: &RopeDefaults, width: usize) -> Result<(Self, usize)> {
        let p = parameters;
        let kind: String = p.get("rope_type")?.or(p.get("type")?).unwrap_or_else(|| defaults.kind.into());
        let (base, share) =
            (p.positive("rope_theta", defaults.base)?, p.positive("partial_rotary_factor", defaults.share)?);
        let turned = (width as f64 * f64::from(share) + 1e-3) as usize;
        let mut rope = Self::new(base, if kind == "proportional" { width } else { turned }, width)?;
        let original = p.size("original_max_position_embeddings", defaults.context)?;
        let (original, mut context) = (defaults.original_context.unwrap_or(original), defaults.context);
        let implied_factor = context as f32 / original as f32;
        match kind.as_str() {
            // Phi-3's first files gave LongRoPE other names.
            "longrope" | "su" | "yarn" if kind != "yarn" || p.has("long_factor") => {
                rope.apply_long(
                    original,
                    [&p.require::<Vec<_>>("short_factor")?, &p.require::<Vec<_>>("long_factor")?],
                )?;
                let factor = p.positive("factor", implied_factor)?.max(1.0);
                rope.magnitude = p.positive("attention_factor", (1.0 + factor.ln() / (original as f32).ln()).sqrt())?;
            }
            "yarn" => {
                let (factor, truncates) = (p.positive("factor", implied_factor)?, p.get("truncate")?.unwrap_or(true));
                let turns = [p.positive("beta_fast", 32.0)?, p.positive("beta_slow", 1.0)?];
                let yarn = Yarn { factor, original_context: original, turns, truncates };
                rope.apply_yarn(&yarn);
                if let Some((own, all)) =
                    p.get("mscale")?.zip(p.get("mscale_all_dim")?).filter(|&(a, b)| a != 0.0 && b != 0.0)
                {
                    rope.magnitude = yarn.magnitude(own) / yarn.magnitude(all);
                }
                rope.magnitude = p.positive("attention_factor", rope.magnitude)?;
                context = context.max((original as f32 * factor) as usize);
            }
            "llama3" => {
                let turns = [p.positive("low_freq_factor", None)?, p.positive("high_freq_factor", None)?];
                rope.apply_llama3(p.positive("factor", None)?, original, turns);
            }
            "proportional" => {
                rope.frequencies.iter_mut().skip(turned / 2).for_each(|frequency| *frequency = 0.0);
                rope.slow_down(p.positive("factor", 1.0)?);
            }
            "linear" => rope.slow_down(p.positive("factor", None)?),
            "dynamic" => rope.stretch = Some(Stretch::Dynamic { after: context, factor: p.positive("factor", None)? }),
            "default" => {}
            other => return Err(p.unknown("rope_type", other)),
        }
        // Text has the same position on each of M-RoPE's axes, which leaves plain RoPE.
        p.refuse_unread(|key| !key.starts_with("mrope_") && key != "finetuned")?;
        Ok((rope, context))
    }

    /// The cosines and the sines, from each token's position and the length of its sequence.
    pub fn angles(&self, g: &mut Graph, positions: Value, lengths: Value) -> Result<[Value; 2]> {
        let pairs = self.frequencies.len();
        let row = |g: &mut Graph, values: Vec<f32>| g.constant(Tensor::new(&[1, pairs], values)?);
        let column = |g: &mut Graph, values| g.cast(values, DType::F32).and_then(|values| g.unsqueeze(values, 1));
        let (positions, lengths) = (column(g, positions)?, column(g, lengths)?);
        let mut frequencies = row(g, self.frequencies.clone())?;
        match &self.stretch {
            None => {}
            Some(Stretch::Long { after, frequencies: long }) => {
                let (after, long) = (g.scalar(*after as f32)?, row(g, long.clone())?);
                let is_long = g.greater(lengths, after)?;
                frequencies = g.select(is_long, long, frequencies)?;
            }
            &Some(Stretch::Dynamic { after, factor }) => {
                let growth = g.affine(lengths, f64::from(factor) / after as f64, 1.0 - f64::from(factor))?;
                let growth = g.clamp(growth, 1.0, f64::INFINITY)?;
                let powers = row(g, (0..pairs).map(|pair| -(pair as f32) / (pairs.max(2) - 1) as f32).collect())?;
                let slowing = g.pow(growth, powers)?;
                frequencies = g.mul(frequencies, slowing)?;
            }
        }
        let angles = g.mul(positions, frequencies)?;
        let [cosines, sines] = [g.cos(angles)?, g.sin(angles)?];
        Ok([g.affine(cosines, self.magnitude.into(), 0.0)?, g.affine(sines, self.magnitude.into(), 0.0)?])
    }
}

/// What `rope_parameters` may leave to the settings around it.
pub(crate) struct RopeDefaults {
    pub kind: &'static str,
    pub base: f32,
    /// Of a head's elements, how many are turned.
    pub share: f32,
    pub context: usize,
    /// It wins over the one among the parameters.
    pub original_context: Option<usize>,
}
