//! The device's roofline (Williams et al., 2009): the fastest that it multiplies, and moves memory.
//!
//! Both are measured by compiling small graphs, so they exist for any device, thread count and precision.

use frit::{DType, Device, ErrorKind, Graph, Profile, Reduce, Result, Session, Tensor};
use serde::Serialize;

/// A probe stops growing once a step takes this many seconds.
const LONG_ENOUGH: f64 = 0.02;
/// A limit is the best of several short timings, so that other work on the machine lowers it less.
const ATTEMPTS: usize = 5;
/// The sides of the square matmuls that are tried.
const SIDES: [usize; 5] = [256, 512, 1024, 2048, 4096];
/// The elements in a row of the memory probe.
const ROW: usize = 1024;
/// The numbers of rows that are tried, which make 16 KiB to 256 MiB.
const ROWS: [usize; 8] = [4, 16, 64, 256, 1 << 10, 1 << 12, 1 << 14, 1 << 16];

/// What a device does at best.
#[derive(Clone, Debug, Serialize)]
pub struct Roofline {
    /// The operations in a second of its fastest dense matmul.
    pub flops: f64,
    /// Rising numbers of bytes, each with the bytes in a second of the fastest pass over that many.
    pub bandwidth: Vec<(f64, f64)>,
}

impl Roofline {
    /// Measures a device. That takes a second or two.
    pub fn measure(device: Device, profile: &Profile) -> Result<Self> {
        let profile = profile.clone().with_fusion(true);
        let flops = grow(SIDES, |side| products(device, &profile, side))?;
        let mut passes = [pass(device, &profile, false)?, pass(device, &profile, true)?];
        let bandwidth = grow(ROWS, |rows| {
            let [reads, copies] = &mut passes;
            let (read, copied) = (fastest(reads, [rows, ROW], bytes)?, fastest(copies, [rows / 2, ROW], bytes)?);
            Ok(if read.rate > copied.rate { read } else { copied })
        })?;
        Ok(Self {
            flops: flops.iter().map(|&(_, rate)| rate).fold(0.0, f64::max),
            bandwidth: bandwidth
                .into_iter()
                .map(|(rows, rate)| ((rows * ROW * size_of::<f32>()) as f64, rate))
                .collect(),
        })
    }

    /// The bytes in a second of a pass over this many, from the nearest sizes that were measured.
    pub fn bandwidth_at(&self, bytes: f64) -> f64 {
        let above = self.bandwidth.partition_point(|&(size, _)| size < bytes);
        match (above.checked_sub(1).map(|below| self.bandwidth[below]), self.bandwidth.get(above)) {
            (Some((low, slow)), Some(&(high, fast))) => slow * (fast / slow).powf((bytes / low).log(high / low)),
            (Some((_, rate)), None) | (None, Some(&(_, rate))) => rate,
            (None, None) => f64::INFINITY,
        }
    }
}

struct Sample {
    rate: f64,
    seconds: f64,
}

/// The rate at each size, until a step takes long enough or memory runs out.
fn grow<const N: usize>(
    sizes: [usize; N],
    mut probe: impl FnMut(usize) -> Result<Sample>,
) -> Result<Vec<(usize, f64)>> {
    let mut rates = Vec::new();
    for size in sizes {
        match probe(size) {
            Ok(Sample { rate, seconds }) => {
                rates.push((size, rate));
                if seconds > LONG_ENOUGH {
                    break;
                }
            }
            Err(error) if error.kind() == ErrorKind::Memory && !rates.is_empty() => break,
            Err(error) => return Err(error.context("measuring the machine's limits")),
        }
    }
    Ok(rates)
}

/// The middle one of three matmuls has operands and a result of the precision's own type.
fn products(device: Device, profile: &Profile, side: usize) -> Result<Sample> {
    let mut g = Graph::new();
    let mut x = g.input("x", DType::F32, [side.into(), side.into()])?;
    let weights = g.constant(numbers([side, side])?)?;
    for _ in 0..3 {
        x = g.matmul(x, weights).and_then(|product| g.clamp(product, -1.0, 1.0))?;
    }
    g.output("y", x)?;
    fastest(&mut g.compile(device, profile.clone())?.session(), [side, side], |step| step.flops)
}

/// A program that reads rows, and either `writes` as many or adds each up.
fn pass(device: Device, profile: &Profile, writes: bool) -> Result<Session> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, ["rows".into(), ROW.into()])?;
    let y = if writes { g.neg(x)? } else { g.reduce(x, &[1], Reduce::Sum)? };
    g.output("y", y)?;
    Ok(g.compile(device, profile.clone())?.session())
}

fn bytes(step: &frit::StepInfo) -> f64 {
    step.bytes
}

fn fastest(session: &mut Session, shape: [usize; 2], amount: fn(&frit::StepInfo) -> f64) -> Result<Sample> {
    let (input, mut steps) = (numbers(shape)?, Vec::new());
    for _ in 0..ATTEMPTS {
        steps.extend(session.explain([("x", &input)], 1)?.steps);
    }
    let sample =
        |step| Some(Sample { rate: amount(step) / step.seconds.filter(|&time| time > 0.0)?, seconds: step.seconds? });
    let best = steps.iter().filter_map(sample).max_by(|a, b| a.rate.total_cmp(&b.rate));
    best.ok_or_else(|| frit_ir::error!(Device, "the device's clock does not advance"))
}

/// Varied values, since a GPU draws less power on zeros and runs faster than it can on a model.
fn numbers([rows, columns]: [usize; 2]) -> Result<Tensor> {
    let row: Vec<_> = (0..columns).map(|column| (column as f32 * 0.618_034).fract() - 0.5).collect();
    Tensor::new(&[rows, columns], row.repeat(rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bandwidth_follows_the_measured_curve() {
        let roofline = Roofline { flops: 1.0, bandwidth: vec![(100.0, 400.0), (10_000.0, 100.0)] };
        for (bytes, rate) in [(50.0, 400.0), (100.0, 400.0), (1000.0, 200.0), (10_000.0, 100.0), (1e9, 100.0)] {
            assert!((roofline.bandwidth_at(bytes) - rate).abs() < 1e-9, "{bytes}");
        }
    }
}
