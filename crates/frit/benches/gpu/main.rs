//! What generated kernels, launches and the kernel cache cost on one GPU.
//!
//! `cargo bench -p frit --features cuda,wgpu --bench gpu -- DEVICE [twins] [replay] [cache] [--small]`
//!
//! With none of the three named, all run. `--small` shrinks them for a software driver, whose times mean little.

mod cache;
mod replay;
mod twins;

use std::time::Duration;

use frit::gpu::Gpu;
use frit::{Error, ErrorKind, Result};

/// The rounds that count. One more comes first, to warm up.
const ROUNDS: usize = 7;

/// A benchmark on a GPU, which may be asked to be small.
type Benchmark = fn(&Gpu, bool) -> Result<()>;

/// The median of each of the times that the rounds give, without the warm-up's.
fn medians<const N: usize>(round: impl FnMut(usize) -> Result<[Duration; N]>) -> Result<[Duration; N]> {
    let mut rounds = (0..=ROUNDS).map(round).collect::<Result<Vec<_>>>()?.split_off(1);
    Ok(std::array::from_fn(|column| rounds.select_nth_unstable_by_key(ROUNDS / 2, |times| times[column]).1[column]))
}

fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn main() -> Result<()> {
    let all: [(_, Benchmark); 3] = [("twins", twins::run), ("replay", replay::run), ("cache", cache::run)];
    // Cargo passes `--bench`.
    let (flags, words): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|word| word.starts_with("--"));
    let (device, names) = words.split_first().map_or(("wgpu", &[][..]), |(device, names)| (device, names));
    if let Some(unknown) = names.iter().find(|&name| all.iter().all(|(known, _)| known != name)) {
        return Err(Error::new(ErrorKind::Invalid, format!("benchmark {unknown:?} is not twins, replay or cache")));
    }
    let gpu = Gpu::open(device.parse()?)?;
    println!("adapter: {gpu:?}");
    for (_, run) in all.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|other| other == name)) {
        println!();
        run(&gpu, flags.iter().any(|flag| flag == "--small"))?;
    }
    Ok(())
}
