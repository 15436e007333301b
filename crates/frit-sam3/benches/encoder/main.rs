//! The full-size detector encoder, on seeded weights: a straightforward host version against the compiled one.
//!
//! `cargo bench -p frit-sam3 --features cuda,wgpu --bench encoder -- [DEVICE[/PRECISION]...]`, as in `cpu cuda/f16`. By
//! default it takes the CPU and the first GPU of each back end, in `f32`. On a GPU, inputs and outputs stay there.

mod host;

use std::time::{Duration, Instant};

use frit::{Checkpoint, Device, Error, ErrorKind, Model, Precision, Profile, Result, Session, Tensor};
use frit_sam3::Sam3;
use host::{HostEncoder, Matrix};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const GRID: usize = 72;
const TEXT_TOKENS: usize = 32;
const WIDTH: usize = 256;
const HIDDEN: usize = 2048;
const HEADS: usize = 8;
const LAYERS: usize = 6;

/// Each version is timed for this long, and at least [`LEAST_RUNS`] times.
const BUDGET: Duration = Duration::from_secs(1);
const LEAST_RUNS: usize = 3;

/// Uniform values with this mean and standard deviation.
fn draw(rng: &mut SmallRng, count: usize, mean: f32, deviation: f32) -> Vec<f32> {
    (0..count).map(|_| mean + deviation * 3f32.sqrt() * rng.random_range(-1.0..1.0)).collect()
}

fn weights(rng: &mut SmallRng) -> Result<Checkpoint> {
    let mut modules = vec![("mlp.fc1".to_owned(), vec![HIDDEN, WIDTH]), ("mlp.fc2".to_owned(), vec![WIDTH, HIDDEN])];
    modules.extend((1..=3).map(|number| (format!("layer_norm{number}"), vec![WIDTH])));
    for attention in ["self_attn", "cross_attn"] {
        modules.extend(["q", "k", "v", "o"].map(|role| (format!("{attention}.{role}_proj"), vec![WIDTH; 2])));
    }
    let mut tensors = Vec::new();
    for layer in 0..LAYERS {
        for (module, shape) in &modules {
            let (mean, deviation) = shape.get(1).map_or((1.0, 0.1), |&depth| (0.0, (depth as f32).sqrt().recip()));
            let weight = Tensor::new(shape, draw(rng, shape.iter().product(), mean, deviation))?;
            let bias = Tensor::new(&shape[..1], draw(rng, shape[0], 0.0, 0.1))?;
            let name = |kind| format!("detr_encoder.layers.{layer}.{module}.{kind}");
            tensors.extend([(name("weight"), weight), (name("bias"), bias)]);
        }
    }
    Ok(tensors.into_iter().collect())
}

fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

/// The mean, the minimum and the maximum, in milliseconds.
fn time(mut run: impl FnMut() -> Result<()>) -> Result<[f64; 3]> {
    let (mut samples, first) = (Vec::new(), Instant::now());
    while samples.len() < LEAST_RUNS || first.elapsed() < BUDGET {
        let start = Instant::now();
        run()?;
        samples.push(milliseconds(start));
    }
    samples.sort_by(f64::total_cmp);
    Ok([samples.iter().sum::<f64>() / samples.len() as f64, samples[0], samples[samples.len() - 1]])
}

fn time_session(session: &mut Session, inputs: &[(&str, Tensor)]) -> Result<[f64; 3]> {
    #[cfg(feature = "gpu")]
    if let device @ (Device::Cuda(_) | Device::Wgpu(_)) = session.program().device() {
        let (gpu, mut outputs) = (frit::gpu::Gpu::open(device)?, Vec::new());
        let uploaded: Vec<_> = inputs.iter().map(|(_, tensor)| gpu.upload(tensor.view())).collect::<Result<_>>()?;
        let inputs: Vec<_> = inputs.iter().map(|(name, _)| name).zip(&uploaded).collect();
        // The second run records its launches.
        (0..2).try_for_each(|_| session.run_on_device(&inputs, &mut outputs))?;
        return time(|| session.run_on_device(&inputs, &mut outputs));
    }
    let mut outputs = frit::Outputs::default();
    time(|| session.run_into(inputs, &mut outputs))
}

/// The devices and precisions that the arguments name.
fn targets() -> Result<Vec<(Device, Precision)>> {
    let target = |word: String| {
        let (device, precision) = word.split_once('/').unwrap_or((&word, "f32"));
        Ok((device.parse()?, precision.parse()?))
    };
    let named: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").map(target).collect::<Result<_>>()?;
    if !named.is_empty() {
        return Ok(named);
    }
    let devices = frit::devices()?.into_iter().map(|info| info.device);
    let firsts = devices.filter(|device| matches!(device, Device::Cpu | Device::Cuda(0) | Device::Wgpu(0)));
    Ok(firsts.map(|device| (device, Precision::F32)).collect())
}

/// A compiled version that agrees with the host's.
struct Contender {
    name: String,
    session: Session,
    compile_ms: f64,
}

fn contender(
    model: &Model,
    target: (Device, Precision),
    inputs: &[(&str, Tensor)],
    expected: &[f32],
) -> Result<Contender> {
    let ((device, precision), start) = (target, Instant::now());
    let mut session = model.compile(device, Profile::default().with_precision(precision))?.session();
    let (name, compile_ms) = (format!("{device} {precision}"), milliseconds(start));
    let outputs = session.run(inputs)?;
    let norm = |values: &mut dyn Iterator<Item = f32>| values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let found = outputs.get("encoder")?.values::<f32>()?;
    let error = norm(&mut found.iter().zip(expected).map(|(a, b)| a - b)) / norm(&mut expected.iter().copied());
    let bound = if precision == Precision::F32 { 2e-4 } else { 2e-2 };
    if found.len() == expected.len() && error <= bound {
        println!("{name} agrees with the host: the relative L2 error is {error:.1e}");
        Ok(Contender { name, session, compile_ms })
    } else {
        Err(Error::new(ErrorKind::Internal, format!("{name} is off by {error:.1e} in relative L2 norm")))
    }
}

fn main() -> Result<()> {
    let (targets, rng) = (targets()?, &mut SmallRng::seed_from_u64(0));
    let weights = weights(rng)?;
    let [features, text] =
        [GRID * GRID, TEXT_TOKENS].map(|rows| Matrix { columns: WIDTH, values: draw(rng, rows * WIDTH, 0.0, 1.0) });
    let inputs = [
        ("features", Tensor::new(&features.shape(), features.values.clone())?),
        ("text_features", Tensor::new(&text.shape(), text.values.clone())?),
        ("attention_mask", Tensor::new(&[1, TEXT_TOKENS], vec![1i64; TEXT_TOKENS])?),
    ];
    println!("{} image tokens, {TEXT_TOKENS} text tokens, {LAYERS} layers", GRID * GRID);

    let model = Sam3::from_parts(r#"{"model_type": "sam3"}"#, weights.clone())?.encoder_model()?;
    let mut host = HostEncoder::new(weights)?;
    let expected = host.run(&features, &text)?.values;
    let contenders = targets.into_iter().map(|target| contender(&model, target, &inputs, &expected));
    let contenders: Vec<_> = contenders.collect::<Result<_>>()?;

    println!("\n{:12} {:>10} {:>10} {:>10} {:>10} {:>9}", "ms", "compile", "mean", "min", "max", "speed-up");
    let baseline = time(|| host.run(&features, &text).map(drop))?;
    let print = |name: &str, compile: &str, [mean, min, max]: [f64; 3]| {
        println!("{name:12} {compile:>10} {mean:10.2} {min:10.2} {max:10.2} {:9.1}", baseline[0] / mean);
    };
    print("host", "", baseline);
    for Contender { name, mut session, compile_ms } in contenders {
        print(&name, &format!("{compile_ms:.1}"), time_session(&mut session, &inputs)?);
    }
    Ok(())
}
