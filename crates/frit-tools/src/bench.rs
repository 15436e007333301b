//! Times a model.

use std::fmt;
use std::time::{Duration, Instant};

use frit::Outputs;
use frit_ir::Result;
use serde::Serialize;

use crate::feed::Feed;
use crate::runner::{Runner, arguments};
use crate::stream::{Requests, Stream};

/// When to stop timing.
#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// After this long, and at least three runs.
    Time(Duration),
    /// After this many runs, and at least one.
    Runs(usize),
}

impl Budget {
    pub(crate) fn wants_more(self, runs: usize, start: Instant) -> bool {
        match self {
            Self::Time(time) => runs < 3 || start.elapsed() < time,
            Self::Runs(most) => runs < most.max(1),
        }
    }
}

/// The figures of one benchmark.
#[derive(Clone, Debug, Serialize)]
pub struct Timings {
    /// The median time of a run.
    pub median_ms: f64,
    /// The mean time, which tells more where sizes vary.
    pub mean_ms: f64,
    /// The time that 99% of runs stay within.
    pub p99_ms: f64,
    /// The fastest run.
    pub min_ms: f64,
    /// From opening the model to its first answer.
    pub first_ms: f64,
    /// The part of that which opening and compiling took.
    pub load_ms: f64,
    /// The most memory that the process has had resident, in MiB, where the system tells.
    pub peak_mb: Option<f64>,
    /// The number of timed runs.
    pub runs: usize,
    /// Where they ran.
    pub device: String,
    /// The least precision that was allowed.
    pub precision: String,
    /// The CPU threads of each run.
    pub threads: Option<usize>,
    /// On a GPU, the kernels that this process compiled, rather than found in the cache.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernels_compiled: Option<u64>,
}

/// Times runs of a model that took `load` to open and has not run yet. Each computes its outputs afresh.
///
/// With a `stream`, each run after the first has other sizes than the one before.
pub fn bench(
    model: &mut Runner,
    feed: &Feed,
    load: Duration,
    budget: Budget,
    stream: Option<&Stream>,
) -> Result<Timings> {
    let (inputs, mut outputs) = (arguments(feed), Outputs::default());
    let mut requests = stream.map(|stream| Requests::new(stream, model, feed));
    let mut timed_run = |is_first: bool| {
        if let Some(requests) = requests.as_mut().filter(|_| !is_first) {
            return requests.time_next(model);
        }
        let start = Instant::now();
        match is_first {
            // The first run leaves its inputs on a GPU, and the others neither send them again nor fetch the outputs.
            #[cfg(feature = "gpu")]
            false if matches!(model.program().device(), frit::Device::Cuda(_) | frit::Device::Wgpu(_)) => {
                frit::__private::repeat_on_device(&mut model.session)?;
            }
            _ => model.session.run_into(&inputs, &mut outputs)?,
        }
        Result::<_>::Ok(start.elapsed())
    };
    let first = timed_run(true)?;
    let (mut samples, start) = (Vec::new(), Instant::now());
    while budget.wants_more(samples.len(), start) {
        samples.push(timed_run(false)?);
    }
    let timings = Timings::new(model.program(), samples, load, first);
    model.enforce_strictness(feed).map(|()| timings)
}

impl Timings {
    /// `first` is the time of the first run, which is not among the `samples`.
    pub(crate) fn new(program: &frit::Program, mut samples: Vec<Duration>, load: Duration, first: Duration) -> Self {
        samples.sort_unstable();
        let runs = samples.len();
        let ms = |time: Duration| time.as_nanos() as f64 / 1e6;
        Self {
            median_ms: ms((samples[(runs - 1) / 2] + samples[runs / 2]) / 2),
            mean_ms: ms(samples.iter().sum()) / runs as f64,
            p99_ms: ms(samples[runs - 1 - runs / 100]),
            min_ms: ms(samples[0]),
            first_ms: ms(load + first),
            load_ms: ms(load),
            peak_mb: peak_mb(),
            runs,
            device: program.device().to_string(),
            precision: program.profile().precision.to_string(),
            threads: program.profile().threads,
            #[cfg(feature = "gpu")]
            kernels_compiled: frit::gpu::Gpu::open(program.device()).ok().map(|gpu| gpu.cache_statistics().misses),
            #[cfg(not(feature = "gpu"))]
            kernels_compiled: None,
        }
    }
}

fn peak_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? / 1024.0)
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { median_ms, mean_ms, p99_ms, min_ms, first_ms, load_ms, runs, device, precision, .. } = self;
        let threads = self.threads.map(|threads| format!(", threads: {threads}")).unwrap_or_default();
        writeln!(f, "device        {device}, precision: {precision}{threads}")?;
        writeln!(
            f,
            "median        {median_ms:.3} ms (fastest {min_ms:.3}, mean {mean_ms:.3}, p99 {p99_ms:.3}, runs: {runs})"
        )?;
        write!(f, "first answer  {first_ms:.1} ms, of which {load_ms:.1} to open and compile")?;
        self.peak_mb.map_or(Ok(()), |peak| write!(f, "\npeak memory   {peak:.1} MiB"))
    }
}
