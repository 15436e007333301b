//! Optimizations may change rounding, and nothing else.
//!
//! Seeded graphs that trigger each rewrite and each method of convolution and attention get a NaN, an infinity, an
//! outlier or a large offset. Every element of the result must then lie within [its own error bound](bounds), on each of
//! the CPU's instruction sets and on each GPU. `FRIT_TEST_SEEDS=first..end` tries other graphs.

mod bounds;
mod case;
mod kernels;
mod rewrites;

use std::ops::Range;

use bounds::Allowance;
use case::{Case, Constants, Disturbance};
use frit_compiler::{Backend, Options, Report, compile};
use frit_cpu::{Cpu, Isa};
use frit_ir::{Limits, Result, Value};

/// Graphs of one kind.
struct Family {
    build: fn(&mut Case) -> Result<Value>,
    /// Words that a fusion which is taken, or a step, has on the CPU and on a GPU if the constants are trained ones.
    triggers: [&'static str; 2],
    constants: Vec<Constants>,
    allowance: Allowance,
    seeds: Range<u64>,
}

impl Family {
    fn new(trigger: &'static str, build: fn(&mut Case) -> Result<Value>) -> Self {
        let allowance = Allowance { sum: 8.0 * f64::from(f32::EPSILON), skips_zeros: false };
        Self { build, triggers: [trigger; 2], constants: vec![Constants::Trained], allowance, seeds: 0..4 }
    }

    fn with(mut self, constants: &[Constants]) -> Self {
        self.constants.extend(constants);
        self
    }

    fn on_gpu(mut self, trigger: &'static str) -> Self {
        self.triggers[1] = trigger;
        self
    }

    fn skipping_zeros(mut self) -> Self {
        self.allowance.skips_zeros = true;
        self
    }

    fn rounding_sums_by(mut self, share: f64) -> Self {
        self.allowance.sum = share;
        self
    }

    /// Tries one graph, since the reference interpreter is slow.
    fn large(self) -> Self {
        Self { seeds: 0..1, ..self }
    }

    #[track_caller]
    fn check(self) {
        let seeds = std::env::var("FRIT_TEST_SEEDS").map_or(self.seeds.clone(), |range| {
            let (first, end) = range.split_once("..").unwrap();
            first.parse().unwrap()..end.parse().unwrap()
        });
        let cases = seeds.clone().flat_map(|seed| self.constants.iter().map(move |&constants| (seed, constants)));
        // Compiling kernels is slow, so GPUs get half of the seeds.
        let faults = cases.flat_map(|(seed, constants)| self.faults(seed, constants, seed % 2 == 0));
        let faults: Vec<_> = faults.collect();
        assert!(faults.is_empty(), "{}:\n{}", self.triggers[0], faults.join("\n"));
    }

    fn faults(&self, seed: u64, constants: Constants, uses_gpus: bool) -> Vec<String> {
        let (mut case, limits) = (Case::new(constants, seed), Limits::default());
        (self.build)(&mut case).and_then(|y| case.finish(y)).unwrap();
        let disturbances =
            Disturbance::ALL.into_iter().chain((constants == Constants::Small).then_some(Disturbance::NoData));
        let trial = |disturbance| {
            let inputs = case.disturbed(disturbance);
            (disturbance, bounds::evaluate(&case.g, &inputs, self.allowance), inputs)
        };
        let trials: Vec<_> = disturbances.map(trial).collect();
        assert!(constants != Constants::Trained || trials[0].1.bounded_share() > 0.9, "the bounds say nothing");

        let cpus =
            Isa::available().into_iter().map(|isa| (isa.to_string(), Box::new(Cpu::new(isa, 2)) as Box<dyn Backend>));
        let devices = cpus.map(|cpu| (cpu, self.triggers[0]));
        let gpus = uses_gpus.then(gpus).into_iter().flatten().map(|gpu| (gpu, self.triggers[1]));
        let mut faults = Vec::new();
        for ((device, backend), trigger) in devices.chain(gpus) {
            let program = compile(&case.g, &*backend, &Options::default()).unwrap();
            let mut runner = backend.load(program, &limits).unwrap().runner();
            let context = format!("seed {seed}, {constants:?} constants, {device}");
            if constants == Constants::Trained {
                let done = what_was_done(&runner.inspect(&|at| (&trials[0].2[at]).into(), 0, &limits).unwrap());
                faults.extend((!done.contains(trigger)).then(|| format!("{context}: no {trigger:?} in\n{done}")));
            }
            for (disturbance, expected, inputs) in &trials {
                let outputs = runner.run(inputs, 1, &limits).unwrap();
                faults.extend(
                    expected.violation(&outputs[0]).map(|fault| format!("{context}, {disturbance:?}: {fault}")),
                );
            }
        }
        faults
    }
}

fn what_was_done(report: &Report) -> String {
    let taken = report.fusions.iter().filter(|fusion| fusion.obstacle.is_none()).map(|fusion| fusion.action.to_owned());
    let steps =
        report.steps.iter().map(|step| format!("{} = {}: {}", step.outputs.join(", "), step.operation, step.kernel));
    taken.chain(steps).collect::<Vec<_>>().join("\n")
}

#[cfg(not(all(feature = "cuda", feature = "wgpu")))]
fn gpus() -> Vec<(String, Box<dyn Backend>)> {
    Vec::new()
}

/// The GPUs that this machine has. The tests under `gpu` fail if one that is required is missing.
#[cfg(all(feature = "cuda", feature = "wgpu"))]
fn gpus() -> Vec<(String, Box<dyn Backend>)> {
    use frit_gpu::backend::{GpuBackend, Selection};
    use frit_gpu::cache::CacheOptions;
    use frit_gpu::{Driver, Gpu};

    static GPUS: std::sync::LazyLock<Vec<Gpu>> = std::sync::LazyLock::new(|| {
        let cuda = frit_cuda::Cuda::open(0).map(|driver| Box::new(driver) as Box<dyn Driver>);
        let wgpu = frit_wgpu::Wgpu::open(0).map(|driver| Box::new(driver) as Box<dyn Driver>);
        let open = |driver| Gpu::new(driver, CacheOptions { disk: None, ..CacheOptions::default() });
        cuda.into_iter().chain(wgpu).map(open).collect()
    });
    let backend = |gpu: &Gpu| {
        let host = Box::new(Cpu::new(Isa::from_env().unwrap(), 1));
        let backend = GpuBackend::new(gpu.clone(), host, frit_compiler::Precision::F32).selecting(Selection::First);
        (gpu.info().api.to_string(), Box::new(backend) as Box<dyn Backend>)
    };
    GPUS.iter().map(backend).collect()
}
