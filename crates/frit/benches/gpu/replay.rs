//! A chain of dependent `x + 1` kernels: launched one by one, replayed, and given to the compiler, which fuses it.

use std::time::{Duration, Instant};

use frit::gpu::{DeviceTensor, Gpu};
use frit::{DType, Graph, Kernel, Profile, Result, Session};

use crate::{ROUNDS, medians, microseconds};

/// The kernels and the elements of each chain. The last two are bound by the GPU, so replay should gain them nothing.
const CHAINS: [(usize, usize); 7] =
    [(150, 64), (1000, 64), (5000, 64), (1000, 1 << 14), (1000, 1 << 20), (150, 1 << 24), (1000, 1 << 24)];

fn fused(gpu: &Gpu, kernel: &Kernel, (length, count): (usize, usize)) -> Result<Session> {
    let mut g = Graph::new();
    let x = g.input("x", DType::F32, [count.into()])?;
    let y = (0..length).try_fold(x, |x, _| g.kernel(kernel, &[x]).map(|outputs| outputs[0]))?;
    g.output("y", y)?;
    Ok(g.compile(gpu.device(), Profile::default())?.session())
}

fn holds(tensor: &DeviceTensor, value: usize) -> Result<bool> {
    Ok(tensor.download()?.values::<f32>()?.iter().all(|&found| found == value as f32))
}

/// How long `enqueue` takes, and how long until the GPU has done that work.
fn time(gpu: &Gpu, enqueue: impl FnOnce() -> Result<()>) -> Result<[Duration; 2]> {
    let clock = Instant::now();
    let enqueued = enqueue().map(|()| clock.elapsed())?;
    gpu.synchronize().map(|()| [enqueued, clock.elapsed()])
}

pub fn run(gpu: &Gpu, is_small: bool) -> Result<()> {
    let increment = Kernel::map("increment", |[x]| x + 1);
    println!("Chains of dependent kernels: µs for a kernel, the median of {ROUNDS} interleaved rounds");
    println!("                  |       launches       |                replay                |        fused");
    println!(
        "kernels  elements | enqueue   total share| enqueue   total share  gain capture ms| launches  total   gain"
    );
    for &(length, count) in if is_small { &CHAINS[..1] } else { &CHAINS } {
        let pair = [gpu.zeros(DType::F32, &[count])?, gpu.zeros(DType::F32, &[count])?];
        let links = || (0..length).map(|link| (&pair[link % 2], &pair[1 - link % 2]));
        let launch = || links().try_for_each(|(from, to)| gpu.launch(&increment, from, to));
        time(gpu, launch)?;
        let clock = Instant::now();
        let recording = gpu.record(|pass| links().try_for_each(|(from, to)| pass.launch(&increment, from, to)))?;
        let capture = clock.elapsed().as_secs_f64() * 1e3;
        let (mut session, mut outputs) = (fused(gpu, &increment, (length, count))?, Vec::new());
        let steps = session.explain([("x", frit::Tensor::zeros(DType::F32, &[count])?)], 0)?.steps.len();

        let times = medians(|_| {
            let (launched, replayed) = (time(gpu, launch)?, time(gpu, || recording.replay())?);
            let [_, compiled] = time(gpu, || session.run_on_device([("x", &pair[0])], &mut outputs))?;
            Ok([launched[0], launched[1], replayed[0], replayed[1], compiled])
        })?;
        let total = length * (1 + 2 * (ROUNDS + 1));
        assert!(holds(&pair[0], total)? && holds(&outputs[0], total + length)?, "a chain gave a wrong sum");

        let [launching, launched, replaying, replayed, compiled] = times.map(|time| microseconds(time) / length as f64);
        let arm = |enqueue: f64, total: f64| format!("{enqueue:8.2}{total:8.2}{:5.0}%", 100.0 * enqueue / total);
        println!(
            "{length:7}{count:10} |{}|{}{:6.2}{capture:11.1}|{steps:9}{compiled:7.3}{:7.1}",
            arm(launching, launched),
            arm(replaying, replayed),
            launched / replayed,
            launched / compiled,
        );
    }
    Ok(())
}
