//! Simulates how models gain from more cores than this machine has: `cargo bench -p frit-tools --bench cores -- CASE...`
//!
//! A case is a folder with `model.onnx` and `test_data_set_0`. Each is cut into tasks for so many threads, and every task is
//! timed alone. Those times are then dealt out as the pool would, with a barrier after each round. Threads that compete for
//! memory, or for each other's caches, are not simulated.

use std::ops::Range;
use std::path::Path;

use frit::{Device, Profile, Result};
use frit_simd::{RecordedRound, record_tasks};
use frit_tools::feed::Feed;
use frit_tools::runner::{Runner, Settings};

const THREADS: [usize; 3] = [8, 16, 32];

/// The seconds that it takes to start a round on other threads and to wait for its end.
const BARRIER: f64 = 2e-6;

/// The least time of each task, over some runs.
fn record(case: &Path, threads: usize) -> Result<Vec<RecordedRound>> {
    let profile = Profile::default().with_threads(threads);
    let settings = Settings { device: Device::Cpu, profile, timeout: None, strict: false, quantization: None };
    let (mut model, mut feed) = (Runner::open(&case.join("model.onnx"), &settings)?, Feed::default());
    feed.add_all(&model, &case.join("test_data_set_0"))?;
    model.run(&feed)?;
    let mut least = record_tasks(|| model.run(&feed)).1;
    for _ in 0..4 {
        let again = record_tasks(|| model.run(&feed)).1.into_iter().flat_map(|round| round.seconds);
        least
            .iter_mut()
            .flat_map(|round| &mut round.seconds)
            .zip(again)
            .for_each(|(least, new)| *least = least.min(new));
    }
    Ok(least)
}

/// Each thread works through its own share, and then takes from the end of the longest.
fn simulate(seconds: &[f64], threads: usize) -> f64 {
    let threads = threads.min(seconds.len()).max(1);
    let start = |thread: usize| (thread * seconds.len()).div_ceil(threads);
    let mut shares: Vec<Range<usize>> = (0..threads).map(|thread| start(thread)..start(thread + 1)).collect();
    let mut clocks = vec![0f64; threads];
    for _ in seconds {
        let idle = (0..threads).min_by(|&a, &b| clocks[a].total_cmp(&clocks[b])).unwrap_or(0);
        let task = shares[idle].next().or_else(|| shares.iter_mut().max_by_key(|share| share.len())?.next_back());
        clocks[idle] += task.map_or(0.0, |task| seconds[task]);
    }
    clocks.into_iter().fold(0.0, f64::max) + if threads > 1 { BARRIER } else { 0.0 }
}

fn main() -> Result<()> {
    for case in std::env::args().skip(1).filter(|argument| !argument.starts_with('-')) {
        let alone: f64 = record(case.as_ref(), 1)?.iter().flat_map(|round| &round.seconds).sum();
        println!("{case}: {:.1} ms on one thread", 1e3 * alone);
        for threads in THREADS {
            let rounds = record(case.as_ref(), threads)?;
            let (mut idle, mut total, mut work) = (Vec::new(), 0.0, 0.0);
            for round in &rounds {
                let (time, own) = (simulate(&round.seconds, threads), round.seconds.iter().sum::<f64>());
                idle.push((time - own / threads as f64, round));
                (total, work) = (total + time, work + own);
            }
            println!("  {threads} threads gain {:.1} times, with {:.2} times the work", alone / total, work / alone);
            idle.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (idle, RecordedRound { description, seconds }) in idle.into_iter().take(3) {
                println!("    idle for {:.1}% in {} tasks of {description}", 100.0 * idle / total, seconds.len());
            }
        }
    }
    Ok(())
}
