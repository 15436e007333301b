//! Finds the first divergence of a device or a precision from the reference interpreter, and the pass or kernel behind it.
//!
//! There are three runs. The reference interpreter runs the model as it was imported, which settles whether the outputs are right.
//! The device runs the compiled steps, and shows what each gave. The reference interpreter then follows those same
//! steps on values of its own, so a step is judged with everything that was fused into it. If the outputs are wrong, a
//! binary search over the compiler's passes tells a faulty pass from a faulty kernel.

mod shadow;
mod taps;
#[cfg(test)]
mod tests;
mod verdict;

use std::ops::Range;
use std::time::Instant;

use frit::__private::{Lowered, backend, lowered, node_labels};
use frit::{Device, Precision};
use frit_compiler::{Engine, Ir, Options, Program, Step, Target, compile, plan, run_passes};
use frit_ir::{Context, DType, Graph, Limits, Result, Scalar, Sizes, Tensor, bail, eval};

use crate::compare::{Tolerance, difference, relative_error};
use crate::feed::Feed;
use crate::runner::{Runner, arguments};
use shadow::{Shadow, evaluate, interpret};
pub use verdict::{Cause, Divergence, Fault, Verdict, WrongOutput};

/// The most bytes of results that one run of the device keeps. More take more runs.
const WINDOW_BYTES: usize = 1 << 30;

/// Later divergences are mostly echoes of these.
const MOST_DIVERGENCES: usize = 6;

const F16_MAX: f64 = 65504.0;

/// Compares a run of `model` with the reference interpreter. By default, the tolerance suits the least precise type in it.
pub fn bisect(model: &mut Runner, feed: &Feed, tolerance: Option<Tolerance>) -> Result<Verdict> {
    let compiled = model.program().clone();
    let (device, precision) = (compiled.device(), compiled.profile().precision);
    let Some(backend) = backend(&compiled) else {
        bail!(Invalid, "device {} is the standard itself: choose another to compare with it", Device::Reference)
    };
    let got = model.run(feed)?;
    let expected = model.on_reference()?.run(feed).context(|| "on the reference interpreter")?;
    let Lowered { graph, options, inputs, outputs, strings } = lowered(&mut model.session, arguments(feed))?;
    let tolerance = tolerance.unwrap_or_else(|| usual_tolerance(&graph, precision));
    let wrong = model.outputs().iter().zip(got.iter().zip(&expected)).filter_map(|(port, (got, expected))| {
        Some(WrongOutput { name: port.name.clone(), difference: difference(got, expected, tolerance)? })
    });
    let wrong = wrong.collect();

    let (bounds, timeout) = (model.limits(), model.timeout);
    let limits =
        || Limits { deadline: timeout.and_then(|timeout| Instant::now().checked_add(timeout)), ..bounds.clone() };
    let run = |program: Program| {
        let (outputs, limits) = (program.outputs.len(), limits());
        backend.load(program, &limits)?.runner().run(&inputs, outputs, &limits)
    };
    let subject =
        Subject { graph: &graph, target: backend, options, inputs: &inputs, run: &run, limits: &limits, tolerance };
    strings.enter(|| subject.diagnose(device.to_string(), &outputs, wrong)).0
}

/// A graph on a device.
struct Subject<'a> {
    graph: &'a Graph,
    target: &'a dyn Target,
    options: Options,
    inputs: &'a [Tensor],
    /// Runs a program on the device, with those inputs.
    run: &'a dyn Fn(Program) -> Result<Vec<Tensor>>,
    /// Gives the limits for one more run.
    limits: &'a dyn Fn() -> Limits,
    tolerance: Tolerance,
}

impl Subject<'_> {
    /// Judges each step, given the device's `outputs` and those of them that are `wrong`.
    fn diagnose(&self, device: String, outputs: &[Tensor], wrong: Vec<WrongOutput>) -> Result<Verdict> {
        let program = compile(self.graph, self.target, &Options { limits: (self.limits)(), ..self.options.clone() })?;
        let precision = self.target.precision();
        let has_f16 = precision == Precision::F16 || computes_in(self.graph, DType::F16);
        let mut judge = Judge::new(&program, self.inputs, self.tolerance, has_f16)?;
        let budget = WINDOW_BYTES.min((self.limits)().memory.unwrap_or(usize::MAX) / 8);
        let (mut repeatable, mut goes_on) = (true, true);
        while goes_on && judge.steps < program.steps.len() {
            let (window, limits) = (taps::window(&program, judge.steps, &judge.sizes, budget), (self.limits)());
            let tapped = taps::run(self.run, &program, window.clone())?;
            repeatable &= self.agree(&tapped.outputs, outputs);
            for (step, results) in program.steps[window].iter().zip(tapped.results) {
                goes_on = goes_on && judge.next(step, results, &limits).context(|| step.label())?;
            }
        }
        let fault = match wrong.is_empty() || !repeatable {
            true => None,
            false => {
                Some(match (self.faulty_pass()?, judge.divergences.iter().find(|at| at.cause != Cause::Inherited)) {
                    (Some(name), _) => Fault::Pass { name },
                    (None, Some(divergence)) => Fault::Kernel { step: divergence.step },
                    (None, None) => Fault::Rounding,
                })
            }
        };
        Ok(Verdict {
            passed: wrong.is_empty(),
            fault,
            device,
            precision: precision.to_string(),
            tolerance: self.tolerance.to_string(),
            steps: judge.steps,
            largest_error: judge.largest_error,
            divergences: judge.divergences,
            outputs: wrong,
            repeatable,
        })
    }

    fn agree(&self, got: &[Tensor], expected: &[Tensor]) -> bool {
        got.iter()
            .zip(expected)
            .all(|(a, b)| difference(&a.clone().into(), &b.clone().into(), self.tolerance).is_none())
    }

    /// The pass that turns a right model into a wrong one. No kernel takes part: the reference interpreter runs both.
    fn faulty_pass(&self) -> Result<Option<&'static str>> {
        let (passes, expected) = (self.options.passes, eval::evaluate(self.graph, self.inputs, &(self.limits)())?);
        let is_right_after = |count: usize| -> Result<bool> {
            let options = Options { passes: &passes[..count], limits: (self.limits)(), ..self.options.clone() };
            let got = match run_passes(self.graph, self.target, &options)? {
                Ir::Graph(graph) => eval::evaluate(&graph, self.inputs, &options.limits),
                Ir::Program(program) => interpret(&program, self.inputs, &Sizes::default(), &options.limits),
            };
            Ok(self.agree(&got.context(|| format!("after the pass {}", passes[count - 1].name))?, &expected))
        };
        let (mut right, mut wrong) = (0, passes.len());
        if is_right_after(wrong)? {
            return Ok(None);
        }
        while right + 1 < wrong {
            let middle = right.midpoint(wrong);
            *if is_right_after(middle)? { &mut right } else { &mut wrong } = middle;
        }
        Ok(Some(passes[right].name))
    }
}

fn computes_in(graph: &Graph, dtype: DType) -> bool {
    let gives = |value| graph.dtype(value) == dtype && !graph.is_constant(value);
    graph.nodes().any(|node| node.outputs().any(gives) || node.op.subgraphs().any(|inner| computes_in(inner, dtype)))
}

fn usual_tolerance(graph: &Graph, precision: Precision) -> Tolerance {
    Tolerance::Norm(match precision {
        _ if precision == Precision::Bf16 || computes_in(graph, DType::BF16) => 5e-2,
        Precision::F32 if !computes_in(graph, DType::F16) => 2e-4,
        _ => 2e-2,
    })
}

/// Follows a program step by step, with the reference interpreter's values and the device's side by side.
struct Judge<'a> {
    exact: Shadow<'a>,
    device: Shadow<'a>,
    lifetimes: Vec<Range<usize>>,
    sizes: Sizes,
    tolerance: Tolerance,
    has_f16: bool,
    /// How many steps have been judged.
    steps: usize,
    largest_error: f64,
    divergences: Vec<Divergence>,
}

impl<'a> Judge<'a> {
    fn new(program: &'a Program, inputs: &[Tensor], tolerance: Tolerance, has_f16: bool) -> Result<Self> {
        let (shadow, mut sizes) = (Shadow::new(program, inputs), Sizes::default());
        program.learn_sizes(&mut sizes, &|position| inputs[position].shape(), &|_| &[])?;
        Ok(Self {
            exact: shadow.clone(),
            device: shadow,
            lifetimes: plan::lifetimes(program),
            sizes,
            tolerance,
            has_f16,
            steps: 0,
            largest_error: 0.0,
            divergences: Vec::new(),
        })
    }

    /// Judges what the device `got` for the next step, and says whether to go on.
    fn next(&mut self, step: &Step, got: Vec<Tensor>, limits: &Limits) -> Result<bool> {
        self.exact.load_weights(step, limits)?;
        self.device.share_weights(&self.exact, step);
        let mut sizes = self.sizes.clone();
        let mut expected = evaluate(step, self.exact.operands(step, &sizes, limits)?, &mut sizes, limits)?;
        let mut goes_on = true;
        if let Some(difference) = self.difference(step, &got, &expected) {
            sizes.clone_from(&self.sizes);
            let operands = self.device.operands(step, &sizes, limits)?;
            let local = evaluate(step, operands.clone(), &mut sizes, limits)?;
            let magnitude = largest_finite(operands.iter().chain(&local));
            let cause = match self.difference(step, &got, &local) {
                None => Cause::Inherited,
                Some(_) if self.has_f16 && magnitude > F16_MAX && non_finite(&got) > non_finite(&local) => {
                    Cause::Overflow
                }
                Some(_) => Cause::Step,
            };
            let report = step.report(&sizes, Engine::Kernel, String::new());
            self.divergences.push(Divergence {
                step: self.steps,
                operation: report.operation,
                inputs: report.inputs,
                outputs: report.outputs,
                origins: node_labels(&report.origins),
                difference,
                cause,
                magnitude,
            });
            // Where the shapes differ, the sizes that the device went on with are not known.
            let has_sizes = got.iter().zip(&local).all(|(got, local)| got.shape() == local.shape());
            goes_on = has_sizes && self.divergences.len() < MOST_DIVERGENCES;
            expected.clone_from(&got);
        } else {
            let floats = got.iter().zip(&expected).filter(|(got, _)| got.dtype().is_float());
            let errors = floats.map(|(got, expected)| relative_error(got.scalars().zip(expected.scalars())));
            self.largest_error = errors.fold(self.largest_error, f64::max);
        }
        (self.sizes, self.steps) = (sizes, self.steps + 1);
        if goes_on {
            for (shadow, results) in [(&mut self.exact, &expected), (&mut self.device, &got)] {
                shadow.store(step, results, &self.sizes, limits)?;
                let dead = step.views().filter(|view| self.lifetimes[view.buffer.0].end == self.steps);
                dead.for_each(|view| shadow.forget(view));
            }
        }
        Ok(goes_on)
    }

    fn difference(&self, step: &Step, got: &[Tensor], expected: &[Tensor]) -> Option<String> {
        // The last bit of a float may decide which of two codes it is quantized to.
        let quantizes = step.reads().any(|view| view.dtype.is_float());
        let is_rounding = |got: &Tensor, expected: &Tensor| {
            (quantizes && matches!(got.dtype(), DType::I8 | DType::U8) && got.shape() == expected.shape())
                && got.scalars().zip(expected.scalars()).all(|(a, b)| a.to_i128().abs_diff(b.to_i128()) <= 1)
        };
        let mut suspects = got.iter().zip(expected).filter(|(got, expected)| !is_rounding(got, expected));
        suspects.find_map(|(got, expected)| difference(&got.clone().into(), &expected.clone().into(), self.tolerance))
    }
}

fn floats<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> impl Iterator<Item = f64> {
    tensors.into_iter().filter(|tensor| tensor.dtype().is_float()).flat_map(Tensor::scalars).map(Scalar::to_f64)
}

fn largest_finite<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> f64 {
    floats(tensors).filter(|value| value.is_finite()).fold(0.0, |largest, value| largest.max(value.abs()))
}

fn non_finite(tensors: &[Tensor]) -> usize {
    floats(tensors).filter(|value| !value.is_finite()).count()
}
