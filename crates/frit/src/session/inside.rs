//! What Frit's own tools see of a run, in the compiler's terms.

use std::sync::Arc;

use frit_compiler::{Options, Report, TensorRef};
use frit_ir::{Graph, Sizes, StringPool, Tensor};

use super::dispatch::Given;
use super::entry;
use crate::{AsInput, Explanation, Result, Session};

/// [`Session::explain`], with the back end's own report.
pub fn inspect<N: AsRef<str>, I: AsInput>(
    session: &mut Session,
    inputs: impl AsRef<[(N, I)]>,
    timed_runs: usize,
) -> Result<(Explanation, Report)> {
    session.start_clock();
    session.state.unload()?;
    let inputs = inputs.as_ref();
    let given =
        Given { count: inputs.len(), get: &|position| entry(&inputs[position]), state: session.state.entries() };
    session.dispatcher.dispatch(&given, &session.limits, |variant, runner, inputs| {
        let report = runner.inspect(inputs, timed_runs, &session.limits)?;
        Ok((Explanation::new(variant.nodes, report.clone()), report))
    })
}

/// One run of the variant that serves some inputs.
pub struct Lowered {
    /// What was compiled.
    pub graph: Arc<Graph>,
    /// How it was compiled.
    pub options: Options,
    /// The tensors that it took.
    pub inputs: Vec<Tensor>,
    /// The tensors that it gave.
    pub outputs: Vec<Tensor>,
    /// The text that their strings' handles stand for.
    pub strings: StringPool,
}

/// Runs once, and imports the graph that ran a second time, since compiling does not keep it.
pub fn lowered<N: AsRef<str>, I: AsInput>(session: &mut Session, inputs: impl AsRef<[(N, I)]>) -> Result<Lowered> {
    session.start_clock();
    session.state.unload()?;
    let (inputs, compiled, limits) = (inputs.as_ref(), session.program().clone(), &session.limits);
    let given =
        Given { count: inputs.len(), get: &|position| entry(&inputs[position]), state: session.state.entries() };
    session.dispatcher.dispatch(&given, limits, |variant, runner, inputs| {
        let outputs = runner.call(inputs, variant.outputs, &Sizes::default(), limits)?;
        let copy = |TensorRef { dtype, shape, bytes }| Tensor::from_bytes(dtype, shape, bytes);
        let inputs = (0..variant.inputs).map(inputs).map(copy).collect::<Result<_>>()?;
        let graph = compiled.model().graph(&variant.pins, limits)?;
        let options = Options { fusion: compiled.profile().fusion, limits: limits.clone(), ..Options::default() };
        Ok(Lowered { graph, options, inputs, outputs, strings: StringPool::snapshot() })
    })
}
