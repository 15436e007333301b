//! Compares the CPU with the reference interpreter, for the tests of each family of kernels.

use frit_compiler::{Backend, Engine, Options, Report, compile};
use frit_ir::{DType, Graph, Limits, Scalar, Tensor, eval};
use rand::Rng;
use rand::rngs::SmallRng;

use crate::{Cpu, Isa};

/// Floats between -1 and 1, small integers, or truth values.
pub fn random(rng: &mut SmallRng, dtype: DType, shape: &[usize]) -> Tensor {
    let element = |_| {
        Ok(match dtype {
            DType::Bool => rng.random::<bool>().into(),
            _ if dtype.is_float() => Scalar::from_f64(dtype, rng.random_range(-1.0..1.0)),
            _ => Scalar::from_i128(dtype, rng.random_range(-100..100)),
        })
    };
    Tensor::from_fn(dtype, shape, &Limits::default(), element).unwrap()
}

/// Asserts that, with every instruction set, `graph` needs no fallback, agrees with the reference interpreter, and gives the same
/// bits on one thread and on three. Gives the steps that ran.
#[track_caller]
pub fn assert_matches_reference(graph: &Graph, inputs: &[Tensor]) -> Report {
    let limits = Limits::default();
    let expected = eval::evaluate(graph, inputs, &limits).unwrap();
    let mut report = Report::default();
    for isa in Isa::available() {
        let [alone, shared] = [1, 3].map(|threads| {
            let outputs;
            (report, outputs) = run(&Cpu::new(isa, threads), graph, inputs);
            outputs
        });
        assert!(report.steps.iter().all(|step| step.engine != Engine::Fallback), "a step has no kernel in\n{graph}");
        assert!(alone == shared, "{isa}: the thread count changes the result of\n{graph}");
        alone
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_close(found, expected, &format!("{isa}:\n{graph}")));
    }
    report
}

#[track_caller]
fn assert_close(found: &Tensor, expected: &Tensor, context: &str) {
    assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()), "{context}");
    // The operands are near 1, so a result that cancels to nothing still carries their rounding.
    let largest =
        expected.scalars().map(|value| value.to_f64().abs()).filter(|size| size.is_finite()).fold(0.1, f64::max);
    let tolerance = largest * if found.dtype().bits() > 16 { 2e-5 } else { 1e-2 };
    for (position, (a, b)) in found.scalars().zip(expected.scalars()).enumerate() {
        let (x, y) = (a.to_f64(), b.to_f64());
        let close = a == b || a.dtype().is_float() && ((x - y).abs() <= tolerance || x.is_nan() && y.is_nan());
        assert!(close, "element {position} is {a}, not {b}, with {context}");
    }
}

/// The steps that `graph` compiles to, and its outputs.
pub fn run(cpu: &Cpu, graph: &Graph, inputs: &[Tensor]) -> (Report, Vec<Tensor>) {
    let limits = Limits::default();
    let mut runner = cpu.load(compile(graph, cpu, &Options::default()).unwrap(), &limits).unwrap().runner();
    let report = runner.inspect(&|position| (&inputs[position]).into(), 0, &limits).unwrap();
    (report, runner.run(inputs, graph.outputs().len(), &limits).unwrap())
}
