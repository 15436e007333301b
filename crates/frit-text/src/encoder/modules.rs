//! What sentence-transformers does after the network: pooling, dense layers and normalization.

use std::path::Path;

use frit::{Checkpoint, DType, Result};

use crate::error::{Context, invalid};
use crate::settings::{Settings, read_text};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the length.
    RootMean,
    /// Each token weighs as much as its place.
    WeightedMean,
    Last,
}

/// Each with its name, and with the key that older files switch it on by. Their results are joined in this order.
const POOLINGS: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "cls_token"),
    (Pooling::Max, "max", "max_tokens"),
    (Pooling::Mean, "mean", "mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "lasttoken"),
];

/// A function of one number, by the name of its class in PyTorch.
pub(super) fn activation(class: &str) -> Result<fn(f32) -> f32> {
    Ok(match class.rsplit('.').next() {
        Some("Identity") => |x| x,
        Some("Tanh") => f32::tanh,
        Some("ReLU") => |x| if x < 0.0 { 0.0 } else { x },
        Some("Sigmoid") => |x| 1.0 / (1.0 + (-x).exp()),
        _ => bail!(Unsupported, "the activation is {class:?}, which Frit does not know"),
    })
}

/// Scales a vector to the length 1.
pub(super) fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x /= length);
}

enum Step {
    Dense { weights: Vec<f32>, biases: Vec<f32>, activation: fn(f32) -> f32 },
    Normalize,
}

impl Step {
    fn dense(folder: &Path) -> Result<Self> {
        let (config, checkpoint) = (Settings::open(&folder.join("config.json"))?, Checkpoint::open(folder)?);
        let floats = |name| -> Result<Vec<f32>> { Ok(checkpoint.get(name)?.cast(DType::F32)?.values()?.into_owned()) };
        let outputs = config.size("out_features", None)?;
        let biases = if config.get("bias")?.unwrap_or(true) { floats("linear.bias")? } else { vec![0.0; outputs] };
        let activation = activation(&config.get::<String>("activation_function")?.unwrap_or_else(|| "Tanh".into()))?;
        config.refuse_unread(|key| key == "use_residual")?;
        Ok(Self::Dense { weights: floats("linear.weight")?, biases, activation })
    }
}

pub(super) struct Modules {
    poolings: Vec<Pooling>,
    /// Whether a prompt's tokens are pooled too.
    pub pools_prompt: bool,
    steps: Vec<Step>,
}

impl Modules {
    /// A folder with no `modules.json` gets the mean of its tokens.
    pub fn read(folder: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct Entry {
            path: String,
            r#type: String,
        }
        let (mut modules, list) = (
            Self { poolings: vec![Pooling::Mean], pools_prompt: true, steps: Vec::new() },
            folder.join("modules.json"),
        );
        let entries: Vec<Entry> = if list.exists() {
            serde_json::from_str(&read_text(&list)?).map_err(invalid).context(list.display())?
        } else {
            Vec::new()
        };
        for Entry { path, r#type } in entries {
            let is_inside = path.is_empty() || Path::new(&path).file_name().is_some_and(|name| name == path.as_str());
            ensure!(is_inside, Invalid, "{}: the module {path:?} is outside the model's folder", list.display());
            let own = folder.join(&path);
            match r#type.rsplit('.').next() {
                Some("Transformer") if path.is_empty() => {}
                Some("Pooling") => {
                    modules.read_pooling(&Settings::open(&own.join("config.json"))?).context(own.display())?
                }
                Some("Dense") => modules.steps.push(Step::dense(&own).context(own.display())?),
                Some("Normalize") => modules.steps.push(Step::Normalize),
                _ => bail!(
                    Unsupported,
                    "{} has the module {:?} in {path:?}, which Frit does not know",
                    list.display(),
                    r#type
                ),
            }
        }
        Ok(modules)
    }

    fn read_pooling(&mut self, config: &Settings) -> Result<()> {
        let mut poolings = Vec::new();
        for name in config.list::<String>("pooling_mode", 1)?.unwrap_or_default() {
            poolings.push(
                POOLINGS.iter().find(|row| row.1 == name).ok_or_else(|| config.unknown("pooling_mode", &name))?.0,
            );
        }
        for (pooling, _, key) in POOLINGS {
            poolings.extend(config.flag(&format!("pooling_mode_{key}"))?.then_some(pooling));
        }
        if !poolings.is_empty() {
            self.poolings = poolings;
        }
        self.pools_prompt = config.get("include_prompt")?.unwrap_or(true);
        config.refuse_unread(|key| key.starts_with("pooling_"))
    }

    pub fn reads_only_first(&self) -> bool {
        self.poolings == [Pooling::First] && self.pools_prompt
    }

    pub fn normalizes(&self) -> bool {
        matches!(self.steps.last(), Some(Step::Normalize))
    }

    /// The embedding of a text, from its tokens' rows of this width, but for the `skipped` first.
    pub fn apply(&self, rows: &[f32], width: usize, skipped: usize) -> Result<Vec<f32>> {
        let skipped = skipped.min(rows.len() / width - 1);
        let (rows, mut vector) = (&rows[skipped * width..], Vec::new());
        let count = (rows.len() / width) as f32;
        let fold = |start: f32, add: &dyn Fn(f32, f32, usize) -> f32| {
            let mut totals = vec![start; width];
            for (row, place) in rows.chunks_exact(width).zip(skipped + 1..) {
                totals.iter_mut().zip(row).for_each(|(total, &x)| *total = add(*total, x, place));
            }
            totals
        };
        let sum = |divisor: f32| {
            let mut sums = vec![0.0; width];
            rows.chunks_exact(width).for_each(|row| sums.iter_mut().zip(row).for_each(|(sum, x)| *sum += x));
            sums.into_iter().map(|sum| sum / divisor).collect()
        };
        for pooling in &self.poolings {
            let places = count * (skipped as f32 + (count + 1.0) / 2.0);
            vector.extend::<Vec<f32>>(match pooling {
                Pooling::First => rows[..width].to_vec(),
                Pooling::Last => rows[rows.len() - width..].to_vec(),
                Pooling::Mean => sum(count),
                Pooling::RootMean => sum(count.sqrt()),
                Pooling::Max => fold(f32::NEG_INFINITY, &|most, x, _| if x > most || x.is_nan() { x } else { most }),
                Pooling::WeightedMean => fold(0.0, &|sum, x, place| sum + x * place as f32 / places),
            });
        }
        for step in &self.steps {
            match step {
                Step::Normalize => normalize(&mut vector),
                Step::Dense { weights, biases, activation } => {
                    ensure!(
                        weights.len() == biases.len() * vector.len(),
                        Invalid,
                        "a dense module does not take {} numbers",
                        vector.len()
                    );
                    let dot = |row: &[f32]| row.iter().zip(&vector).map(|(weight, x)| weight * x).sum::<f32>();
                    vector = weights
                        .chunks_exact(vector.len())
                        .zip(biases)
                        .map(|(row, bias)| activation(dot(row) + bias))
                        .collect();
                }
            }
        }
        Ok(vector)
    }
}
