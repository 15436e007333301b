//! Tests of loops, whose bodies run again without being bound again.

use frit_ir::{Binary, DType, Graph, Op, Result, Results, Tensor, TensorType, Unary};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::testing::{assert_matches_reference, random};

/// A recurrence whose states are stacked, and also appended to a list along `axis`. If the body `measures` that list, it must
/// stay a carried value.
fn recurrence(axis: usize, measures: bool) -> Result<Graph> {
    let (mut graph, state) = (Graph::new(), TensorType::new(DType::F32, [2usize, 3]));
    let (trips, x) = (graph.input("trips", TensorType::scalar(DType::I64))?, graph.input("x", state.clone())?);
    let mut body = graph.child();
    body.input("iteration", TensorType::scalar(DType::I64))?;
    let (old, list) =
        (body.input("state", state.clone())?, body.input("list", state.with_axis(axis, body.fresh_count()))?);
    let captured = body.input("x", state.clone())?;
    let mut new = body.unary(Unary::Sin, old).and_then(|new| body.binary(Binary::Add, new, captured))?;
    if measures {
        let length = body.apply(Op::Sizes(vec![body.shape(list)[axis].clone()]), &[])?;
        new = body.cast(length, DType::F32).and_then(|length| body.binary(Binary::Div, new, length))?;
    }
    for output in [body.scalar(true)?, new, body.concat(&[list, new], axis)?, old] {
        body.output("", output);
    }
    let defines = vec![graph.fresh_count(), graph.fresh_count()];
    let stack =
        TensorType::new(DType::F32, [defines[1].clone().into(), state.shape[0].clone(), state.shape[1].clone()]);
    let results = Results { types: vec![state.clone(), state.with_axis(axis, defines[0].clone()), stack], defines };
    let inputs = [trips, graph.scalar(true)?, x, x, x];
    for output in graph.add(Op::Loop { body: body.into(), carried: 2, results }, &inputs)?.outputs() {
        let negated = graph.unary(Unary::Neg, output)?;
        graph.output(output.to_string(), negated);
    }
    Ok(graph)
}

#[test]
fn a_list_that_is_only_appended_to_is_not_copied_in_each_iteration() -> Result<()> {
    let x = random(&mut SmallRng::seed_from_u64(0), DType::F32, &[2, 3]);
    for (axis, measures) in [(0, false), (1, false), (1, true)] {
        for trips in [0i64, 1, 2, 9] {
            let report = assert_matches_reference(&recurrence(axis, measures)?, &[Tensor::scalar(trips), x.clone()]);
            let is_long =
                |ty: &String| !["", "2, 3", "1", "1, 1"].iter().any(|shape| ty.ends_with(&format!("[{shape}]")));
            let copies = report.steps.iter().any(|step| step.depth > 0 && step.outputs.iter().any(is_long));
            assert!(trips < 2 || copies == measures, "axis {axis}, {trips} trips");
        }
    }
    Ok(())
}
