//! Each test plants a fault, in a pass or in a kernel, and expects the search to name it.

use frit_compiler::{Action, Backend, Compilation, PASSES, Pass, Precision};
use frit_cpu::{Cpu, Isa};
use frit_ir::{Binary, Op, Results, TensorType};

use super::*;

fn model() -> Result<Graph> {
    let mut g = Graph::new();
    let x = g.input("x", TensorType::new(DType::F32, [2, 3]))?;
    let w = g.constant(Tensor::new(&[3, 3], (0..9).map(|at| at as f32 * 0.13 - 0.4).collect())?)?;
    let y = g.matmul(x, w).and_then(|scores| g.softmax(scores, 1))?;
    g.output("y", y);
    Ok(g)
}

/// The same, as both branches of a condition.
fn model_in_a_branch() -> Result<Graph> {
    let (mut g, ty) = (Graph::new(), TensorType::new(DType::F32, [2, 3]));
    let (x, condition) = (g.input("x", ty.clone())?, g.scalar(true)?);
    let results = Results { types: vec![ty], defines: Vec::new() };
    let y = g.apply(Op::If { then: model()?.into(), otherwise: model()?.into(), results }, &[condition, x])?;
    g.output("y", y);
    Ok(g)
}

fn take_logarithm(op: &mut Op) {
    if let Op::Softmax { log, .. } = op {
        *log = true;
    }
}

/// Copies a graph whose nodes have one output each, and doubles the result of any softmax.
fn faulty_rewrite(old: Graph, _: &Compilation<'_>) -> Result<Graph> {
    let (mut new, mut values) = (old.child(), Vec::new());
    for node in old.nodes() {
        let inputs: Vec<_> = node.inputs.iter().map(|input| values[input.index()]).collect();
        values.push(match &node.op {
            Op::Input(ty) => new.input("x", ty.clone())?,
            op @ Op::Softmax { .. } => new.apply(op.clone(), &inputs).and_then(|y| new.binary(Binary::Add, y, y))?,
            op => new.apply(op.clone(), &inputs)?,
        });
    }
    new.output("y", values[old.outputs()[0].value.index()]);
    Ok(new)
}

/// All passes, of which the one called `name` does `action`.
fn with_pass(name: &str, action: Action) -> &'static [Pass] {
    let replace = |&pass: &Pass| if pass.name == name { Pass { action, ..pass } } else { pass };
    Vec::leak(PASSES.iter().map(replace).collect())
}

/// `in_device` changes each operator that the device is given, as a faulty kernel would.
fn diagnose(graph: &Graph, passes: &'static [Pass], in_device: fn(&mut Op)) -> Result<Verdict> {
    let (cpu, limits, tolerance) = (Cpu::new(Isa::from_env().unwrap(), 1), Limits::default(), Tolerance::Norm(1e-4));
    let (options, inputs) =
        (Options { passes, ..Options::default() }, [Tensor::new(&[2, 3], vec![1f32, 2., 3., -1., 0., 4.])?]);
    let run = |mut program: Program| {
        program.steps.iter_mut().for_each(|step| in_device(&mut step.op));
        let outputs = program.outputs.len();
        cpu.load(program, &limits)?.runner().run(&inputs, outputs, &limits)
    };
    let (got, expected) = (run(compile(graph, &cpu, &options)?)?, eval::evaluate(graph, &inputs, &limits)?);
    let wrong = difference(&got[0].clone().into(), &expected[0].clone().into(), tolerance);
    let wrong = wrong.map(|difference| WrongOutput { name: "y".into(), difference });
    let subject =
        Subject { graph, target: &cpu, options, inputs: &inputs, run: &run, limits: &Limits::default, tolerance };
    subject.diagnose("cpu".into(), &got, Vec::from_iter(wrong))
}

#[test]
fn a_faulty_rewrite_is_named_wherever_it_stands() -> Result<()> {
    for graph in [model()?, model_in_a_branch()?] {
        assert_eq!(diagnose(&graph, PASSES, |_| ())?.fault, None);
        for pass in PASSES.iter().take_while(|pass| !matches!(pass.action, Action::Lower)) {
            let verdict = diagnose(&graph, with_pass(pass.name, Action::Rewrite(faulty_rewrite)), |_| ())?;
            assert_eq!(verdict.fault, Some(Fault::Pass { name: pass.name }));
            assert!(verdict.to_string().contains(&format!("failed: the compiler's pass {:?}", pass.name)), "{verdict}");
        }
    }
    Ok(())
}

#[test]
fn a_faulty_pass_after_lowering_is_named() -> Result<()> {
    let faulty = Action::Refine(|program, _| {
        program.steps.iter_mut().for_each(|step| take_logarithm(&mut step.op));
        Ok(())
    });
    let verdict = diagnose(&model()?, with_pass("mixed-precision", faulty), |_| ())?;
    let expected = serde_json::json!({"kind": "pass", "name": "mixed-precision"});
    assert_eq!(serde_json::to_value(verdict).unwrap()["fault"], expected);
    Ok(())
}

#[test]
fn a_faulty_kernel_is_not_blamed_on_a_pass() -> Result<()> {
    let verdict = diagnose(&model()?, PASSES, take_logarithm)?;
    assert_eq!(verdict.fault, Some(Fault::Kernel { step: 1 }));
    assert!(verdict.to_string().ends_with("the kernel of step 1 is at fault"), "{verdict}");
    Ok(())
}

#[test]
fn a_result_that_the_cpu_stores_in_bf16_can_be_tapped() -> Result<()> {
    let (mut g, input) = (Graph::new(), Tensor::new(&[1, 16], (0..16).map(|at| at as f32).collect())?);
    let x = g.input("x", TensorType::of(&input))?;
    let w = g.constant(Tensor::new(&[16, 16], vec![3f32; 256])?)?;
    let hidden = g.matmul(x, w).and_then(|sums| g.map(&[sums], |e, x| e.binary(Binary::Min, x[0], 301.0)))?;
    let y = g.matmul(hidden, w)?;
    g.output("y", y);
    // The portable instruction set has a model of the dot product.
    let (cpu, limits) =
        (Cpu::new(Isa::capped("portable").unwrap(), 1).with_precision(Precision::Bf16), Limits::default());
    let run = |program: Program| {
        let outputs = program.outputs.len();
        cpu.load(program, &limits)?.runner().run(std::slice::from_ref(&input), outputs, &limits)
    };
    let tapped = taps::run(&run, &compile(&g, &cpu, &Options::default())?, 0..1)?;
    assert_eq!(tapped.results, [[Tensor::new(&[1, 16], vec![300f32; 16])?]]);
    assert_eq!(tapped.outputs, [Tensor::new(&[1, 16], vec![14_400f32; 16])?]);
    Ok(())
}
