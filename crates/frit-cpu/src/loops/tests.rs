use frit_compiler::{Backend, Options, compile};
use frit_ir::{Binary, DType, Dim, ErrorKind, Graph, Limits, Op, Result, Results, Tensor, TensorType, Unary, Value};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::testing::{assert_matches_reference, random};
use crate::{Cpu, Isa};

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

/// The next state and the row to stack, from the state and the iteration's part of the table.
type Cell = fn(&mut Graph, Value, Value) -> Result<[Value; 2]>;

/// A loop whose body reads its part of a table along `axis`, after the table's first `skipped` parts.
fn scan(table: &Tensor, state: &Tensor, (axis, skipped): (usize, usize), cell: Cell) -> Result<Graph> {
    let (mut graph, types) = (Graph::new(), [table, state].map(TensorType::of));
    let trips = graph.input("trips", TensorType::scalar(DType::I64))?;
    let (x, start) = (graph.input("table", types[0].clone())?, graph.input("start", types[1].clone())?);
    let mut body = graph.child();
    let iteration = body.input("iteration", TensorType::scalar(DType::I64))?;
    let (old, captured) = (body.input("state", types[1].clone())?, body.input("table", types[0].clone())?);
    let rest = Op::Slice { axis, start: skipped.into(), len: (table.shape()[axis] - skipped).into(), step: 1 };
    let part = body.apply(rest, &[captured]).and_then(|rest| body.gather(rest, iteration, axis))?;
    let [new, row] = cell(&mut body, old, part)?;
    for output in [body.scalar(true)?, new, row] {
        body.output("", output);
    }
    let defines = vec![graph.fresh_count()];
    let stack = TensorType::new(DType::F32, [&[Dim::from(defines[0].clone())], body.shape(row)].concat());
    let results = Results { types: vec![types[1].clone(), stack], defines };
    let inputs = [trips, graph.scalar(true)?, start, x];
    for output in graph.add(Op::Loop { body: body.into(), carried: 1, results }, &inputs)?.outputs() {
        graph.output(output.to_string(), output);
    }
    Ok(graph)
}

const CELLS: [Cell; 8] = [
    |g, old, part| g.binary(Binary::Add, old, part).map(|new| [new, new]),
    |g, old, part| g.binary(Binary::Mul, old, part).map(|new| [new, old]),
    |g, old, part| g.binary(Binary::Max, old, part).map(|new| [new, part]),
    |_, old, part| Ok([part, old]),
    |g, old, part| {
        let new = g.binary(Binary::Sub, old, part)?;
        Ok([new, g.apply(Op::Slice { axis: 0, start: 1.into(), len: 1.into(), step: 1 }, &[new])?])
    },
    |g, old, part| {
        let new = g.binary(Binary::Sub, old, part)?;
        Ok([new, g.transpose(new, &[1, 0])?])
    },
    // The scatter works in place on the part, which must not be the table's own.
    |g, old, part| {
        let at = g.constant(Tensor::vector(vec![1i64]))?;
        let updates = g.gather(old, at, 0)?;
        let mixed = g.apply(Op::Scatter { axis: 0, combine: None }, &[part, at, updates])?;
        g.unary(Unary::Sin, mixed).map(|new| [new, new])
    },
    |g, old, part| {
        let weights = g.constant(random(&mut SmallRng::seed_from_u64(2), DType::F32, &[5, 5]))?;
        let sums = g.matmul(old, weights).and_then(|product| g.binary(Binary::Add, product, part))?;
        g.unary(Unary::Sigmoid, sums).map(|new| [new, new])
    },
];

#[test]
fn rows_are_read_and_stacked_from_where_they_lie() -> Result<()> {
    let rng = &mut SmallRng::seed_from_u64(1);
    for (shape, place) in [([8, 2, 5], (0, 0)), ([9, 2, 5], (0, 1)), ([2, 8, 5], (1, 0)), ([8, 700, 5], (0, 0))] {
        let mut values = random(rng, DType::F32, &shape).values::<f32>()?.to_vec();
        (values[27], values[51], values[64]) = (f32::INFINITY, f32::NAN, f32::NEG_INFINITY);
        let (table, state) = (Tensor::new(&shape, values)?, random(rng, DType::F32, &[shape[1 - place.0], 5]));
        for (cell, trips) in CELLS.into_iter().flat_map(|cell| [0i64, 1, 3, 8].map(|trips| (cell, trips))) {
            let inputs = [Tensor::scalar(trips), table.clone(), state.clone()];
            assert_matches_reference(&scan(&table, &state, place, cell)?, &inputs);
        }
    }
    Ok(())
}

#[test]
fn an_iteration_beyond_the_table_is_an_error() -> Result<()> {
    let (rng, limits, cpu) = (&mut SmallRng::seed_from_u64(1), Limits::default(), Cpu::new(Isa::best(), 1));
    let (table, state) = (random(rng, DType::F32, &[4, 2, 5]), random(rng, DType::F32, &[2, 5]));
    let program = compile(&scan(&table, &state, (0, 0), CELLS[0])?, &cpu, &Options::default())?;
    let error =
        cpu.load(program, &limits)?.runner().run(&[Tensor::scalar(9i64), table, state], 2, &limits).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert!(error.to_string().contains("index 4 is out of range"), "{error}");
    Ok(())
}
