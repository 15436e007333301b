//! Sparse matrices and graphs through the public API, against dense arithmetic and the reference device.

mod builder;
mod fusions;
mod scatters;

use frit::{Device, Dim, Explanation, Graph, Model, Outputs, Profile, Result, Tensor, Value};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// A graph, and the tensors for its inputs.
struct Case {
    g: Graph,
    inputs: Vec<(String, Tensor)>,
    rng: SmallRng,
}

impl Case {
    fn new() -> Self {
        Self { g: Graph::new(), inputs: Vec::new(), rng: SmallRng::seed_from_u64(11) }
    }

    /// An input whose long axes are symbols, one for each length, or else a constant.
    fn add(&mut self, is_input: bool, tensor: Tensor) -> Value {
        if !is_input {
            return self.g.constant(tensor).unwrap();
        }
        let name = format!("input{}", self.inputs.len());
        let shape: Vec<_> = tensor.shape().iter().map(|&length| dim(length)).collect();
        let value = self.g.input(&name, tensor.dtype(), shape).unwrap();
        self.inputs.push((name, tensor));
        value
    }

    fn floats(&mut self, is_input: bool, shape: &[usize]) -> Value {
        let tensor = floats(&mut self.rng, shape);
        self.add(is_input, tensor)
    }

    fn indices(&mut self, is_input: bool, shape: &[usize], bound: usize) -> Value {
        let tensor = indices(&mut self.rng, shape, bound);
        self.add(is_input, tensor)
    }

    fn model(&mut self, outputs: &[Value]) -> Model {
        outputs.iter().enumerate().for_each(|(at, &value)| self.g.output(&format!("y{at}"), value).unwrap());
        self.g.model().unwrap()
    }

    #[track_caller]
    fn check(mut self, result: Value) -> Explanation {
        check(&self.model(&[result]), &self.inputs)
    }

    /// Asserts that two values are the same.
    #[track_caller]
    fn check_equal(mut self, found: Value, expected: Value) {
        let model = self.model(&[found, expected]);
        check(&model, &self.inputs);
        let outputs = run(&model, Device::Cpu, Profile::default(), &self.inputs).unwrap();
        assert_close(&outputs["y0"], &outputs["y1"]);
    }
}

/// Lengths from this one on are symbols in an input's shape.
const NODES: usize = 301;
const EDGES: usize = 997;

fn dim(length: usize) -> Dim {
    if length >= NODES { format!("n{length}").as_str().into() } else { length.into() }
}

fn floats(rng: &mut SmallRng, shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(|_| rng.random_range(-1.0..1f32)).collect()).unwrap()
}

/// Low indices are common and high ones rare, so there are repeated edges, self-loops and isolated nodes.
fn indices(rng: &mut SmallRng, shape: &[usize], bound: usize) -> Tensor {
    let index = |_| (rng.random::<f64>().powi(3) * bound as f64) as i64;
    Tensor::new(shape, (0..shape.iter().product()).map(index).collect()).unwrap()
}

fn run(model: &Model, device: Device, profile: Profile, inputs: &[(String, Tensor)]) -> Result<Outputs> {
    model.compile(device, profile)?.session().run(inputs)
}

/// Asserts that the CPU needs no fallback, agrees with the reference with fusion and without, and gives the same bits
/// on one thread and on three.
#[track_caller]
fn check(model: &Model, inputs: &[(String, Tensor)]) -> Explanation {
    let on_cpu = |threads, fusion| {
        run(model, Device::Cpu, Profile::default().with_threads(threads).with_fusion(fusion), inputs).unwrap()
    };
    let expected = run(model, Device::Reference, Profile::default(), inputs).unwrap();
    let [alone, shared, unfused] = [on_cpu(1, true), on_cpu(3, true), on_cpu(1, false)];
    assert!(alone["y0"].bytes() == shared["y0"].bytes(), "the thread count changes the result");
    assert_close(&alone["y0"], &expected["y0"]);
    assert_close(&unfused["y0"], &expected["y0"]);
    let explanation = model.compile(Device::Cpu, Profile::default()).unwrap().session().explain(inputs, 0).unwrap();
    assert_eq!(explanation.fallbacks().count(), 0, "{explanation:#?}");
    explanation
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.shape(), expected.shape());
    let (found, expected) = (found.values::<f32>().unwrap(), expected.values::<f32>().unwrap());
    let largest =
        expected.iter().filter(|value| value.is_finite()).fold(1e-3f32, |largest, value| largest.max(value.abs()));
    for (position, (a, b)) in found.iter().zip(expected.iter()).enumerate() {
        assert!(a == b || (a - b).abs() <= 2e-5 * largest, "element {position} is {a}, not {b}");
    }
}

/// The name of each step's operator.
fn operators(explanation: &Explanation) -> Vec<&str> {
    explanation.steps.iter().filter_map(|step| step.operation.split(' ').next()).collect()
}

fn count(explanation: &Explanation, operator: &str) -> usize {
    operators(explanation).into_iter().filter(|name| *name == operator).count()
}

/// Asserts that no step writes a row of `width` or more for each edge.
#[track_caller]
fn assert_no_stored_messages(explanation: &Explanation, width: usize) {
    for ty in explanation.steps.iter().flat_map(|step| &step.outputs) {
        let lengths = ty.split(['[', ']', ',', ' ']).filter_map(|length| length.parse::<usize>().ok());
        assert!(lengths.product::<usize>() < EDGES * width, "{ty} is stored by {:?}", operators(explanation));
    }
}
