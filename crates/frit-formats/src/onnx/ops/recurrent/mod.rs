//! Operators that carry a state along a sequence. Only what depends on that state runs inside the loop.

pub(super) mod activation;
pub(super) mod layers;
pub(super) mod linear_attention;

use frit_ir::{DType, Dim, Graph, Op, Result, Results, TensorType, Value};

use crate::onnx::context::Context;

/// One iteration of a loop, while its body is built.
struct Step<'a> {
    /// The body.
    graph: Graph,
    outer: &'a Graph,
    iteration: Value,
    captures: Vec<Value>,
}

impl Step<'_> {
    /// A value from outside the loop. A constant stays one, so that it is packed once.
    fn capture(&mut self, value: Value) -> Result<Value> {
        if let Some(tensor) = self.outer.as_constant(value) {
            return self.graph.constant(tensor.clone());
        }
        self.captures.push(value);
        self.graph.input("", self.outer.ty(value).clone())
    }

    /// This iteration's position along the first axis of a value from outside.
    fn current(&mut self, sequence: Value) -> Result<Value> {
        let sequence = self.capture(sequence)?;
        self.graph.gather(sequence, self.iteration, 0)
    }
}

/// Loops `trips` times. `body` takes the state, and gives the next one followed by rows.
///
/// The results are the last state, followed by the rows stacked along a new first axis.
fn repeat(
    cx: &mut Context,
    trips: &Dim,
    state: &[Value],
    body: impl FnOnce(&mut Step, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let mut graph = cx.graph.child();
    graph.set_origin(cx.call.label.clone());
    let iteration = graph.input("", TensorType::scalar(DType::I64))?;
    let mut types: Vec<_> = state.iter().map(|&value| cx.graph.ty(value).clone()).collect();
    let carried: Vec<_> = types.iter().map(|ty| graph.input("", ty.clone())).collect::<Result<_>>()?;
    let mut step = Step { graph, outer: &cx.graph, iteration, captures: Vec::new() };
    let outputs = body(&mut step, &carried)?;
    let Step { mut graph, captures, .. } = step;
    let stacked = |&row: &Value| graph.ty(row).with_shape([trips].into_iter().chain(graph.shape(row)));
    types.extend(outputs[state.len()..].iter().map(stacked));
    for value in [graph.scalar(true)?].into_iter().chain(outputs) {
        graph.output("", value);
    }
    let inputs = [&[cx.graph.size(trips)?, cx.graph.scalar(true)?], state, &captures].concat();
    let op = Op::Loop { body: graph.into(), carried: state.len(), results: Results { types, defines: Vec::new() } };
    Ok(cx.graph.add(op, &inputs)?.outputs().collect())
}
