//! Generated kernels beside hand-written twins, which take four floats in each thread and update their first operand.
//!
//! Both arms are recorded and replayed on the same memory, so the placement of pages is the same. On wgpu, where encoding
//! a dispatch takes about as long as running it, they are timed by the device's clock.

use std::time::Duration;

use frit::__private::{device_buffer, time_recording};
use frit::gpu::{DeviceTensor, Gpu};
use frit::{DType, Kernel, Result, Tensor};
use frit_gpu::driver::{Command, Handle};
use frit_gpu::lang::Builder;
use frit_gpu::{Faults, Language};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::{ROUNDS, medians, microseconds};

const THREADS: usize = 256;

/// Each generated kernel, and its twin's formula in CUDA C, and in both WGSL and MSL.
fn cases() -> [(Kernel, &'static str, &'static str); 4] {
    [
        (Kernel::map("add", |[a, b]| a + b), "a + b", "a + b"),
        (Kernel::map("scaled add", |[a, b]| a + 0.25 * b), "a + 0.25f * b", "a + 0.25f * b"),
        (Kernel::map("multiply", |[a, b]| a * b), "a * b", "a * b"),
        (
            Kernel::map("SiLU-multiply", |[a, b]| a.silu() * b),
            "__fdividef(a, 1.0f + expf(-a)) * b",
            "a / (1.0f + exp(-a)) * b",
        ),
    ]
}

/// A hand-written kernel's launches on two tensors.
struct Twin {
    gpu: frit_gpu::Gpu,
    recording: Handle,
    /// It keeps the kernel and the tensors' memory alive.
    _command: Command,
}

impl Twin {
    fn record(source: &str, tensors: [&DeviceTensor; 2], launches: usize) -> Result<Self> {
        let buffers = tensors.map(|tensor| device_buffer(tensor).clone());
        let (gpu, vectors, outline) = (buffers[0].gpu().clone(), buffers[0].bytes() / 16, Builder::unchecked(THREADS));
        let [lefts, rights] = [(); 2].map(|()| outline.buffer(DType::F32, 4));
        lefts.store(outline.parameter(DType::U32), &rights.load(0));
        // SAFETY: every twin has these threads, buffers and parameter, and writes only its first buffer.
        let function = unsafe { gpu.handwritten(source, &outline.finish()?) }?;
        let command =
            function.command(vectors.div_ceil(THREADS), &buffers, &[vectors as u32], (&Faults::new(&gpu)?, 0))?;
        Ok(Self { recording: gpu.driver().record(&vec![command.clone(); launches])?, gpu, _command: command })
    }

    fn time(&self) -> Result<Duration> {
        // SAFETY: a twin stays below its count of vectors, which both buffers hold.
        unsafe { self.gpu.driver().time(&self.recording) }
    }
}

pub fn run(gpu: &Gpu, is_small: bool) -> Result<()> {
    let (sizes, launches) = if is_small { (&[1 << 12][..], 4) } else { (&[1 << 20, 1 << 24][..], 200) };
    println!(
        "Generated kernels and hand-written twins: µs for a dispatch, the median of {ROUNDS} rounds of {launches}"
    );
    println!("kernel          elements  twin in  generated      twin  speed   GB/s  difference");
    let mut rng = SmallRng::seed_from_u64(0);
    for &count in sizes {
        // Hundreds of rounds in place must not take values to zero or infinity, which may be quicker to work on.
        let mut random =
            |low: f32, high| Tensor::new(&[count], (0..count).map(|_| rng.random_range(low..high)).collect());
        let (start, factors) = (random(2.0, 20.0)?, random(1.0, 1.02)?);
        let (mut a, b) = (gpu.upload(start.view())?, gpu.upload(factors.view())?);
        let info = device_buffer(&a).gpu().info().clone();
        for (kernel, in_cuda, elsewhere) in cases() {
            let mut twins = vec![match info.capabilities.language {
                Language::Cuda => ("CUDA C", include_str!("twin.cu").replace("FORMULA", in_cuda)),
                Language::Wgsl => ("WGSL", include_str!("twin.wgsl").replace("FORMULA", elsewhere)),
            }];
            if info.api.starts_with("Metal") {
                twins.push(("MSL", include_str!("twin.metal").replace("FORMULA", elsewhere)));
            }
            for (language, source) in twins {
                a.write(start.view())?;
                let ours = gpu.launch(&kernel, [&a, &b], &a).and_then(|()| a.download())?;
                a.write(start.view())?;
                let once = Twin::record(&source, [&a, &b], 1)?;
                let difference = largest_difference(&ours, &once.time().and_then(|_| a.download())?)?;
                assert!(difference <= 1e-5 && ours != start, "{}: the twins differ by {difference}", kernel.name());

                let generated =
                    gpu.record(|pass| (0..launches).try_for_each(|_| pass.launch(&kernel, [&a, &b], &a)))?;
                let twin = Twin::record(&source, [&a, &b], launches)?;
                let arms: [&dyn Fn() -> Result<Duration>; 2] = [&|| time_recording(&generated), &|| twin.time()];
                let times = medians(|round| {
                    let mut times = [Default::default(); 2];
                    for arm in [round % 2, 1 - round % 2] {
                        times[arm] = arms[arm]()?;
                    }
                    Ok(times)
                })?;
                let [ours, theirs] = times.map(|time| microseconds(time) / launches as f64);
                let (name, speed, rate) = (kernel.name(), theirs / ours, 12e-3 * count as f64 / ours);
                println!(
                    "{name:14}{count:10}  {language:7}{ours:11.2}{theirs:10.2}{speed:7.3}{rate:7.0}{difference:12.1e}"
                );
            }
        }
    }
    Ok(())
}

/// The largest difference between two tensors' elements, as a share of the element's size. NaN counts as infinite.
fn largest_difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    let (a, b) = (a.values::<f32>()?, b.values::<f32>()?);
    let differences = a.iter().zip(b.iter()).map(|(a, b)| (a - b).abs() / b.abs().max(1.0));
    Ok(differences.fold(0.0, |largest, next| if next.is_nan() { f32::INFINITY } else { largest.max(next) }))
}
