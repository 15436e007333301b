//! What stays on the device between the steps of control flow, and between runs.

use frit::gpu::Gpu;
use frit::{Device, ErrorKind, Profile};
use frit_compiler::Precision;
use frit_ir::{Binary, DType, Graph, Op, Results, Tensor, TensorType, Unary};

use crate::decoders;
use crate::harness::Case;

/// A loop that carries a matrix through a captured layer, grows a list, gives rows, and stops itself after six rounds.
fn recurrence(trips: i64, precision: Precision) -> Case {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (precision, if precision == Precision::F32 { 2e-5 } else { 2e-2 });
    let (trips, x, w) = (case.given(Tensor::scalar(trips), &[]), case.input(&[5, 7]), case.weight(&[5, 5]));
    let (graph, matrix) = (&mut case.graph, TensorType::new(DType::F32, [7usize, 5]));
    let (start, layer) = (graph.transpose(x, &[1, 0]).unwrap(), graph.matmul(w, w).unwrap());

    let mut body = graph.child();
    let iteration = body.input("iteration", TensorType::scalar(DType::I64)).unwrap();
    let hidden = body.input("hidden", matrix.clone()).unwrap();
    let list = body.input("list", TensorType::new(DType::I64, [body.fresh_count()])).unwrap();
    let captured = body.input("layer", graph.ty(layer).clone()).unwrap();
    let next = body.matmul(hidden, captured).and_then(|product| body.unary(Unary::Tanh, product)).unwrap();
    let longer = body.unsqueeze(iteration, 0).and_then(|row| body.concat(&[list, row], 0)).unwrap();
    let proceed = body.map(&[iteration], |e, args| e.lt(args[0], 5.0)).unwrap();
    [proceed, next, longer, proceed].into_iter().for_each(|value| body.output("", value));

    let defines = vec![graph.fresh_count(), graph.fresh_count()];
    let open = |dtype, at: usize| TensorType::new(dtype, [defines[at].clone()]);
    let types = vec![matrix, open(DType::I64, 0), open(DType::Bool, 1)];
    let (always, first) = (graph.scalar(true).unwrap(), graph.constant(Tensor::vector(vec![7i64])).unwrap());
    let op = Op::Loop { body: body.into(), carried: 2, results: Results { types, defines } };
    case.add(op, &[trips, always, start, first, layer]);
    case
}

#[test]
fn a_loop_carries_grows_stacks_and_stops() {
    for trips in [0, 1, 4, 9] {
        recurrence(trips, Precision::F32).check();
    }
    recurrence(3, Precision::F16).check();
}

#[test]
fn a_branch_writes_into_part_of_a_concatenation() {
    for taken in [true, false] {
        let mut case = Case::new();
        let (condition, x) = (case.given(Tensor::scalar(taken), &[]), case.open(DType::F32, &[3, 9], &[0]));
        let (y, ty) = (case.graph.unary(Unary::Exp, x).unwrap(), case.graph.ty(x).clone());
        let [then, otherwise] = [Unary::Sqrt, Unary::Neg].map(|function| {
            let mut branch = case.graph.child();
            let input = branch.input("y", ty.clone()).unwrap();
            let results = [branch.unary(function, input).unwrap(), input];
            results.into_iter().for_each(|value| branch.output("", value));
            branch.into()
        });
        let results = Results { types: vec![ty.clone(), ty], defines: Vec::new() };
        let node = case.graph.add(Op::If { then, otherwise, results }, &[condition, y]).unwrap();
        let [changed, same] = node.outputs().collect::<Vec<_>>()[..] else { unreachable!() };
        case.add(Op::Concat(1), &[x, changed]);
        case.output(same);
        case.check();
    }
}

/// A cache that grows by the rows that `ids` choose, and a total that keeps its shape.
fn stateful() -> frit::Model {
    let mut g = Graph::new();
    let rows = [frit_ir::Dim::from(2usize), "rows".into(), 1usize.into()];
    let past = g.input("past", TensorType::new(DType::F32, rows)).unwrap();
    let total = g.input("total", TensorType::new(DType::F32, [2usize, 1, 1])).unwrap();
    let ids = g.input("ids", TensorType::new(DType::I64, ["new"])).unwrap();
    let table = g.constant(Tensor::new(&[2, 3, 1], vec![1f32, 2.0, 3.0, 10.0, 20.0, 30.0]).unwrap()).unwrap();
    let present = g.apply(Op::Gather(1), &[table, ids]).and_then(|rows| g.concat(&[past, rows], 1)).unwrap();
    let sums = g.apply(Op::Reduce { kind: frit_ir::Reduction::Sum, axes: vec![1] }, &[present]).unwrap();
    let next = g.binary(Binary::Add, total, sums).unwrap();
    for (name, value) in [("sums", sums), ("present", present), ("next", next)] {
        g.output(name, value);
    }
    frit::__private::model_from_ir(g).unwrap()
}

#[test]
fn state_stays_on_the_device_and_survives_a_failed_run() {
    let step = |ids: &[i64]| [("ids", frit::Tensor::new(&[ids.len()], ids.to_vec()).unwrap())];
    let (gpus, _turn) = crate::kernels::gpus();
    for device in gpus.iter().map(Gpu::device) {
        let mut sessions = [device, Device::Reference].map(|device| {
            let mut session = stateful().compile(device, Profile::default()).unwrap().session();
            session.feed_back("present", "past", frit::Tensor::zeros(DType::F32, &[2, 0, 1]).unwrap()).unwrap();
            session.feed_back("next", "total", frit::Tensor::zeros(DType::F32, &[2, 1, 1]).unwrap()).unwrap();
            session
        });
        for round in 0..40 {
            let [found, expected] = sessions.each_mut().map(|session| {
                match round {
                    5 => assert_eq!(session.run(step(&[9])).unwrap_err().kind(), ErrorKind::Input),
                    9 => _ = session.explain(step(&[0]), 0).unwrap(),
                    12 => session.release_memory(),
                    _ => {}
                }
                let sums = session.run(step(&[round % 3, 2][..1 + round as usize % 2])).unwrap()["sums"].clone();
                [sums, session.state("past").unwrap(), session.state("total").unwrap()]
            });
            assert_eq!(found, expected, "round {round}");
        }
    }
}

#[test]
fn a_decode_loop_has_one_binding_and_one_recording_for_each_capacity() {
    let (gpus, _turn) = crate::kernels::gpus();
    for device in gpus.iter().map(Gpu::device) {
        for name in decoders::PADDED.into_iter().chain(["concat_with_weights"]) {
            decoders::check_against_the_reference(name, device, &Profile::default());
        }
        for name in ["concat", "grouped_query"] {
            assert_eq!(decoders::count_bindings(name, device), [decoders::capacities(name); 2], "{name} on {device}");
        }
    }
}
