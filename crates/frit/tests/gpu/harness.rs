use std::any::Any;
use std::collections::HashSet;
use std::ops::Deref;
use std::sync::{LazyLock, Mutex};

use frit_compiler::{Backend, Engine, Options, Precision, Report, Runner, compile};
use frit_cpu::{Cpu, Isa};
use frit_cuda::{Cuda, Nvrtc};
use frit_gpu::backend::{GpuBackend, Listing, Selection};
use frit_gpu::cache::CacheOptions;
use frit_gpu::simulator::Simulator;
use frit_gpu::{Capabilities, Driver, Gpu, Language};
use frit_ir::{DType, Dim, Graph, Limits, Op, Result, Scalar, Tensor, TensorType, Value, eval};
use frit_wgpu::Wgpu;
use naga::valid::{ValidationFlags, Validator};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub fn unless_missing<T>(name: &str, found: Result<T>) -> Option<T> {
    let is_required = std::env::var("FRIT_TEST_REQUIRE").is_ok_and(|names| names.split(',').any(|other| other == name));
    let note = |error: &_| {
        assert!(!is_required, "{name} is required: {error}");
        eprintln!("skipping the tests on {name}: {error}");
    };
    found.inspect_err(note).ok()
}

/// The GPUs that this machine has. A test that looks at them and finds none is skipped.
pub static GPUS: Gpus = Gpus;

pub struct Gpus;

impl Deref for Gpus {
    type Target = [Gpu];

    fn deref(&self) -> &[Gpu] {
        if OPEN.is_empty() {
            crate::skip("there is no GPU");
        }
        &OPEN
    }
}

static OPEN: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
    let cuda = unless_missing("cuda", Cuda::open(0)).map(|driver| Box::new(driver) as Box<dyn Driver>);
    let wgpu = unless_missing("wgpu", Wgpu::open(0)).map(|driver| Box::new(driver) as Box<dyn Driver>);
    cuda.into_iter()
        .chain(wgpu)
        .map(|driver| Gpu::new(driver, CacheOptions { disk: None, ..CacheOptions::default() }))
        .collect()
});

/// What runs the kernels for tensor cores: a GPU that has them all, or else the simulator.
static HOPPER: LazyLock<Gpu> = LazyLock::new(|| {
    let simulated = || Gpu::new(Box::new(Simulator::default()), CacheOptions { disk: None, ..CacheOptions::default() });
    OPEN.iter().find(|gpu| gpu.capabilities().has_warpgroups()).cloned().unwrap_or_else(simulated)
});

pub static NVRTC: LazyLock<Option<Nvrtc>> = LazyLock::new(|| unless_missing("nvrtc", Nvrtc::find(i32::MAX, 90)));

pub fn backend(gpu: &Gpu, precision: Precision) -> GpuBackend {
    GpuBackend::new(gpu.clone(), Box::new(Cpu::new(Isa::from_env().unwrap(), 1)), precision)
}

pub fn load(backend: &dyn Backend, graph: &Graph) -> Box<dyn Runner> {
    backend.load(compile(graph, backend, &Options::default()).unwrap(), &Limits::default()).unwrap().runner()
}

/// A graph, and the inputs to try it on.
pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
    pub precision: Precision,
    /// The error that an element may have, as a share of the largest one.
    pub tolerance: f64,
    /// Whether that is a share of each element's own size instead, down to a floor of 0.1.
    pub is_relative: bool,
    /// Whether steps may run on the host.
    pub may_fall_back: bool,
    rng: SmallRng,
}

impl Case {
    pub fn new() -> Self {
        let (graph, inputs, rng) = (Graph::new(), Vec::new(), SmallRng::seed_from_u64(5));
        Self {
            graph,
            inputs,
            precision: Precision::F32,
            tolerance: 2e-5,
            is_relative: false,
            may_fall_back: false,
            rng,
        }
    }

    /// Floats between -1 and 1, small integers, or truth values.
    pub fn random(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        let element = |_| {
            Ok(match dtype {
                DType::Bool => self.rng.random::<bool>().into(),
                _ if dtype.is_float() => Scalar::from_f64(dtype, self.rng.random_range(-1.0..1.0)),
                _ => Scalar::from_i128(dtype, self.rng.random_range(-100..100)),
            })
        };
        Tensor::from_fn(dtype, shape, &Limits::default(), element).unwrap()
    }

    /// An input that is this tensor. The axes in `open` have lengths that are only known at run time.
    pub fn given(&mut self, tensor: Tensor, open: &[usize]) -> Value {
        let dim = |(axis, &length): (usize, &usize)| {
            if open.contains(&axis) { Dim::from(&*format!("n{length}")) } else { length.into() }
        };
        let ty = TensorType::new(tensor.dtype(), tensor.shape().iter().enumerate().map(dim));
        self.inputs.push(tensor);
        self.graph.input(format!("x{}", self.inputs.len()), ty).unwrap()
    }

    pub fn open(&mut self, dtype: DType, shape: &[usize], open: &[usize]) -> Value {
        let tensor = self.random(dtype, shape);
        self.given(tensor, open)
    }

    pub fn input(&mut self, shape: &[usize]) -> Value {
        self.open(DType::F32, shape, &[])
    }

    pub fn weight(&mut self, shape: &[usize]) -> Value {
        let tensor = self.random(DType::F32, shape);
        self.graph.constant(tensor).unwrap()
    }

    /// An input of indices into an axis of this length, of either sign.
    pub fn indices(&mut self, shape: &[usize], length: i64) -> Value {
        let values = (0..shape.iter().product()).map(|_| self.rng.random_range(-length..length)).collect();
        self.given(Tensor::new(shape, values).unwrap(), &[])
    }

    pub fn output(&mut self, value: Value) {
        self.graph.output(format!("y{}", self.graph.outputs().len()), value);
    }

    /// Adds a node, whose results are outputs.
    pub fn add(&mut self, op: Op, inputs: &[Value]) {
        let results: Vec<_> = self.graph.add(op, inputs).unwrap().outputs().collect();
        results.into_iter().for_each(|value| self.output(value));
    }

    /// Gives `value` one more reader, so that the products before and after it are not joined into layers.
    pub fn keep_in_memory(&mut self, value: Value) {
        self.add(Op::Reduce { kind: frit_ir::Reduction::Max, axes: vec![1] }, &[value]);
    }

    pub fn run(&self, runner: &mut dyn Runner) -> Result<Vec<Tensor>> {
        runner.run(&self.inputs, self.graph.outputs().len(), &Limits::default())
    }

    fn inspect(&self, runner: &mut dyn Runner) -> Report {
        runner.inspect(&|position| (&self.inputs[position]).into(), 0, &Limits::default()).unwrap()
    }

    /// Checks it on each GPU as it is.
    #[track_caller]
    pub fn check(&self) -> Vec<Report> {
        self.check_as(|_| ())
    }

    /// Checks it as if each GPU were a small one with no shuffles, and then a large one. They choose other kernels.
    #[track_caller]
    pub fn check_on_small_and_large(&self) -> Vec<Report> {
        let small = self.check_as(|device| (device.multiprocessors, device.subgroup) = (1, 1));
        [small, self.check_as(|device| device.multiprocessors = 132)].concat()
    }

    /// Checks it on each GPU, posing as one with other capabilities.
    #[track_caller]
    pub fn check_as(&self, adjust: impl Fn(&mut Capabilities)) -> Vec<Report> {
        self.check_on(&GPUS, &[Language::Wgsl, Language::Cuda], adjust)
    }

    /// Checks it on a GPU with tensor cores and warpgroups, which is simulated if there is none.
    #[track_caller]
    pub fn check_on_tensor_cores(&self, adjust: impl Fn(&mut Capabilities)) -> Vec<Report> {
        self.check_on(std::slice::from_ref(&HOPPER), &[Language::Cuda], adjust)
    }

    /// Checks it on a GPU with cooperative matrices, which is simulated if there is none.
    #[track_caller]
    pub fn check_on_cooperative_matrices(&self) -> Vec<Report> {
        let simulated =
            || Gpu::new(Box::new(Simulator::cooperative()), CacheOptions { disk: None, ..CacheOptions::default() });
        let gpu = OPEN.iter().find(|gpu| gpu.capabilities().cooperative_matrices).cloned().unwrap_or_else(simulated);
        let listing = Listing { capabilities: gpu.capabilities().clone(), precision: self.precision };
        for step in self.inspect(&mut *load(&listing, &self.graph)).steps {
            let module = naga::front::wgsl::parse_str(&step.kernel)
                .unwrap_or_else(|error| panic!("{}", error.emit_to_string(&step.kernel)));
            Validator::new(ValidationFlags::all(), naga::valid::Capabilities::all()).validate(&module).unwrap();
        }
        self.check_on(&[gpu], &[], |_| ())
    }

    /// Checks it on a simulated GPU whose kernels fail if they compute with an infinity or NaN.
    #[track_caller]
    pub fn check_with_fast_math(&self) -> Vec<Report> {
        let gpu = Gpu::new(Box::new(Simulator::fast_math()), CacheOptions { disk: None, ..CacheOptions::default() });
        self.check_on(&[gpu], &[], |_| ())
    }

    /// Asserts that it agrees with the reference interpreter, with every candidate kernel and with the fastest, and that launching,
    /// recording and replaying give the same bits.
    #[track_caller]
    fn check_on(&self, gpus: &[Gpu], languages: &[Language], adjust: impl Fn(&mut Capabilities)) -> Vec<Report> {
        let adjusted = |mut capabilities| {
            adjust(&mut capabilities);
            capabilities
        };
        for &language in languages {
            self.compile_sources(adjusted(Capabilities::typical(language)));
        }
        let expected = eval::evaluate(&self.graph, &self.inputs, &Limits::default()).unwrap();
        let mut reports = Vec::new();
        let mut pending: Vec<_> = gpus.iter().rev().map(|gpu| (gpu, Selection::Nth(0))).collect();
        while let Some((gpu, selection)) = pending.pop() {
            let backend = backend(gpu, self.precision).posing_as(adjusted(gpu.capabilities().clone()));
            let mut runner = load(&backend.selecting(selection), &self.graph);
            let api = format!("{}, {selection:?}", gpu.info().api);
            // The simulator is slow, its times mean nothing, and it replays by launching.
            let is_simulated = gpu.info().api == "simulator";
            let (found, report) = (self.run(&mut *runner).unwrap(), self.inspect(&mut *runner));
            let candidates = (&*runner as &dyn Any).downcast_ref::<frit_gpu::backend::Runner>().unwrap().candidates();
            if selection == Selection::Nth(0) && candidates > 1 {
                pending.extend((!is_simulated).then_some((gpu, Selection::Fastest)));
                pending.extend((1..candidates).rev().map(|index| (gpu, Selection::Nth(index))));
            }
            for step in report.steps.iter().filter(|_| !self.may_fall_back) {
                assert!(step.engine != Engine::Fallback, "{api}: {} runs on the host: {}", step.operation, step.kernel);
            }
            let wrong =
                found.iter().zip(&expected).zip(self.graph.outputs()).filter_map(|((found, expected), port)| {
                    let (node, difference) = (self.graph.producer(port.value), self.difference(found, expected)?);
                    let types: Vec<_> = node.inputs.iter().map(|&input| self.graph.ty(input)).collect();
                    Some(format!("{} = {} of {types:?}: {difference}", port.name, node.op))
                });
            let wrong: Vec<_> = wrong.collect();
            assert!(wrong.is_empty(), "{api}:\n{}", wrong.join("\n"));
            assert!(is_simulated || self.run(&mut *runner).unwrap() == found, "{api}: a replay gives other bits");
            reports.push(report);
        }
        reports
    }

    fn compile_sources(&self, capabilities: Capabilities) {
        static SEEN: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);
        // A device that runs CUDA compiles the same kernels itself.
        let has_cuda = OPEN.iter().any(|gpu| gpu.capabilities().language == Language::Cuda);
        let language = capabilities.language;
        for step in self.inspect(&mut *load(&Listing { capabilities, precision: self.precision }, &self.graph)).steps {
            let outcome = match (language, &*NVRTC) {
                _ if !SEEN.lock().unwrap().insert(step.kernel.clone()) => continue,
                (Language::Wgsl, _) => frit_wgpu::to_msl(&step.kernel).map(|text| text.len()),
                (Language::Cuda, Some(nvrtc)) if !has_cuda => {
                    nvrtc.compile(&step.kernel, 90).map(|binary| binary.len())
                }
                _ => continue,
            };
            assert!(outcome.as_ref().is_ok_and(|&bytes| bytes > 0), "{}: {outcome:?}", step.operation);
        }
    }

    fn difference(&self, found: &Tensor, expected: &Tensor) -> Option<String> {
        assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()));
        let sizes = expected.scalars().map(|value| value.to_f64().abs());
        let largest = sizes.filter(|size| size.is_finite()).fold(1e-3, f64::max);
        let is_close = |(a, b): &(Scalar, Scalar)| {
            let (x, y) = (a.to_f64(), b.to_f64());
            let allowed = self.tolerance * if self.is_relative { y.abs().max(0.1) } else { largest };
            a == b || a.dtype().is_float() && (y.is_finite() && (x - y).abs() <= allowed || x.is_nan() && y.is_nan())
        };
        let (position, (a, b)) =
            found.scalars().zip(expected.scalars()).enumerate().find(|(_, pair)| !is_close(pair))?;
        Some(format!("element {position} is {a}, not {b}"))
    }
}

/// Asserts that some step of the reports, if there are any, ran a kernel whose description has these words.
#[track_caller]
pub fn assert_ran(reports: &[Report], words: &str) {
    let kernels: Vec<_> = reports.iter().flat_map(|report| &report.steps).map(|step| &step.kernel).collect();
    assert!(reports.is_empty() || kernels.iter().any(|kernel| kernel.contains(words)), "no {words} in {kernels:?}");
}
