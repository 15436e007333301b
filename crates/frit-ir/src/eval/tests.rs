//! Each primitive against answers that are worked out from its definition.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use half::f16;

use super::*;
use crate::{
    Attention, Binary, Dim, Element, Error, ErrorKind, Expr, PadMode, Reduction, Results, Unary, Window, ZeroRows,
};

const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

fn tensor<T: Element>(shape: &[usize], values: &[T]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}

/// 0, 1, 2, ... in this shape.
fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product::<usize>() as i32).collect()).unwrap()
}

fn try_run(op: Op, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    evaluate_op(&op, inputs, &mut Sizes::default(), &Limits::default())
}

#[track_caller]
fn run(op: Op, inputs: &[Tensor]) -> Tensor {
    try_run(op, inputs).unwrap().remove(0)
}

#[track_caller]
fn check<T: Element>(op: Op, inputs: &[Tensor], shape: &[usize], values: &[T]) {
    let got = run(op, inputs);
    assert_eq!((got.shape(), &got.values::<T>().unwrap()[..]), (shape, values));
}

#[track_caller]
fn close(got: &Tensor, wanted: &[f32]) {
    let got = got.values::<f32>().unwrap();
    let near = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-6 || a == b || a.is_nan() && b.is_nan();
    assert!(got.len() == wanted.len() && got.iter().zip(wanted).all(near), "{got:?} is not {wanted:?}");
}

#[track_caller]
fn fails<T>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error: Error = result.err().expect("it should fail");
    assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
}

fn window(stride: usize, dilation: usize, before: i64, after: i64) -> Window {
    Window { strides: vec![stride], dilations: vec![dilation], pads: vec![(before.into(), after.into())] }
}

#[test]
fn integers_are_exact_and_wrap() {
    use Binary::*;
    let cases: [(Binary, i64, i64, i64); 15] = [
        (Add, i64::MAX, 1, i64::MIN),
        (Mul, (1 << 53) + 1, 3, (3 << 53) + 3),
        (Div, -7, 2, -3),
        (Div, i64::MIN, -1, i64::MIN),
        (Rem, -7, 2, -1),
        (Mod, -7, 2, 1),
        (Mod, 7, -2, -1),
        (Pow, 3, 39, 3i64.pow(39)),
        (Pow, 2, -1, 0),
        (Pow, -1, -3, -1),
        (Pow, 0, -1, 0),
        (Shl, 1, 64, 0),
        (Shl, 1, -1, 0),
        (Shr, -8, 1, -4),
        (Shr, -8, 64, -1),
    ];
    for (function, a, b, wanted) in cases {
        assert_eq!(binary(function, a.into(), b.into()).unwrap(), wanted.into(), "{function:?} {a} {b}");
    }
    assert_eq!(binary(Mul, u64::MAX.into(), u64::MAX.into()).unwrap(), 1u64.into());
    assert_eq!(binary(Lt, 1u64.into(), u64::MAX.into()).unwrap(), true.into());
    assert_eq!(unary(Unary::Abs, i8::MIN.into()).unwrap(), i8::MIN.into());
    assert_eq!(unary(Unary::Not, true.into()).unwrap(), false.into());
    fails(binary(Div, 1.into(), 0.into()), ErrorKind::Input, "division by zero");
    fails(unary(Unary::Exp, 1.into()), ErrorKind::Invalid, "exp does not take i32");
}

#[test]
fn float_functions_keep_their_edge_cases() {
    let one = |function, x: f32| unary(function, x.into()).unwrap().to_f64() as f32;
    let two = |function, a: f32, b: f32| binary(function, a.into(), b.into()).unwrap().to_f64() as f32;
    assert_eq!([one(Unary::Round, 2.5), one(Unary::Softplus, 1000.0), one(Unary::Sigmoid, -INF)], [2.0, 1000.0, 0.0]);
    assert_eq!([one(Unary::Gelu, 1.0), one(Unary::GeluTanh, 1.0)], [0.841_344_8, 0.841_192]);
    assert!([one(Unary::Sign, NAN), one(Unary::Softplus, NAN), two(Binary::Max, 1.0, NAN)].iter().all(|x| x.is_nan()));
    assert_eq!([two(Binary::Mod, -7.5, 2.0), two(Binary::Rem, -7.5, 2.0), two(Binary::Le, NAN, NAN)], [0.5, -1.5, 0.0]);
}

#[test]
fn maps_agree_with_the_scalar_functions_across_blocks_and_types() {
    let limits = Limits::default();
    for &dtype in DType::ALL {
        let numbers = |shape: &[usize]| Tensor::from_fn(dtype, shape, &limits, |at| Ok(((at % 7 + 1) as u8).into()));
        let (a, b) = (numbers(&[2, 1, 259]).unwrap(), numbers(&[1, 3, 1]).unwrap());
        for &function in Binary::ALL.iter().filter(|function| function.result(dtype, dtype).is_ok()) {
            let expr = Expr::build(&[dtype; 2], |e, args| e.binary(function, args[0], args[1])).unwrap();
            let got = run(Op::Map(expr), &[a.clone(), b.clone()]);
            let wanted = |at: usize| binary(function, a.get(at / 777 * 259 + at % 259), b.get(at / 259 % 3)).unwrap();
            assert!(got.scalars().eq((0..2 * 777).map(wanted)), "{function:?} on {dtype}");
        }
        let cast = Expr::build(&[dtype], |e, args| Ok(e.cast(args[0], DType::F32))).unwrap();
        assert_eq!(run(Op::Map(cast), std::slice::from_ref(&a)), a.cast(DType::F32, &limits).unwrap());
    }
}

#[test]
fn views_move_elements() {
    let x = [counting(&[2, 3])];
    let slice = |start: i64, len: i64, step| Op::Slice { axis: 1, start: start.into(), len: len.into(), step };
    check(Op::Transpose(vec![1, 0]), &x, &[3, 2], &[0, 3, 1, 4, 2, 5]);
    check(slice(2, 2, -2), &x, &[2, 2], &[2, 0, 5, 3]);
    check(slice(1, 1, i64::MIN), &x, &[2, 1], &[1, 4]);
    check::<i32>(slice(9, 0, 1), &x, &[2, 0], &[]);
    check(Op::Broadcast(vec![2.into(), 3.into()]), &[counting(&[2, 1])], &[2, 3], &[0, 0, 0, 1, 1, 1]);
    check(Op::Concat(1), &[counting(&[2, 1]), counting(&[2, 0]), counting(&[2, 2])], &[2, 3], &[0, 0, 1, 1, 2, 3]);
    fails(try_run(slice(2, 2, 1), &x), ErrorKind::Shape, "a slice leaves axis 1");

    let wanted: Vec<_> = (0..3 * 67 * 5).map(|at| at / 335 * 335 + at % 67 * 5 + at / 67 % 5).collect();
    check(Op::Transpose(vec![0, 2, 1]), &[counting(&[3, 67, 5])], &[3, 5, 67], &wanted);
}

#[test]
fn pads_repeat_as_often_as_is_needed() {
    let pad = |mode| Op::Pad { pads: vec![(5.into(), 1.into())], mode };
    let x = [counting(&[3])];
    check(pad(PadMode::Reflect), &x, &[9], &[1, 0, 1, 2, 1, 0, 1, 2, 1]);
    check(pad(PadMode::Wrap), &x, &[9], &[1, 2, 0, 1, 2, 0, 1, 2, 0]);
    check(pad(PadMode::Edge), &x, &[9], &[0, 0, 0, 0, 0, 0, 1, 2, 2]);
    check(pad(PadMode::Reflect), &[counting(&[1])], &[7], &[0; 7]);
    check(pad(PadMode::Constant), &[counting(&[0]), Tensor::scalar(7)], &[6], &[7; 6]);
}

#[test]
fn reductions_are_wide_inside() {
    let reduce = |kind, axes: &[usize]| Op::Reduce { kind, axes: axes.to_vec() };
    check(reduce(Reduction::Sum, &[0, 2]), &[counting(&[2, 2, 2])], &[1, 2, 1], &[10, 18]);
    check(reduce(Reduction::Sum, &[0]), &[tensor(&[4096], &[f16::ONE; 4096])], &[1], &[f16::from_f32(4096.0)]);
    check(reduce(Reduction::Mean, &[0]), &[tensor(&[2], &[i64::MAX; 2])], &[1], &[i64::MAX]);
    check(reduce(Reduction::Min, &[1]), &[counting(&[2, 0])], &[2, 1], &[i32::MAX; 2]);
    check(reduce(Reduction::Max, &[0]), &[tensor(&[2], &[false, true])], &[1], &[true]);
    close(&run(reduce(Reduction::Mean, &[0]), &[tensor::<f32>(&[0], &[])]), &[NAN]);
    check(Op::Scan { kind: Reduction::Sum, axis: 0 }, &[counting(&[3, 2])], &[3, 2], &[0, 1, 2, 4, 6, 9]);
}

#[test]
fn rankings_place_ties_and_nan() {
    let arg = |largest, last| Op::ArgReduce { axis: 1, largest, last };
    let x = [tensor(&[2, 4], &[1.0, 3.0, 3.0, 1.0, 0.0, NAN, -1.0, NAN])];
    check(arg(true, false), &x, &[2, 1], &[1i64, 1]);
    check(arg(false, true), &x, &[2, 1], &[3i64, 3]);
    check(Op::TopK { axis: 1, k: 3.into(), largest: true }, &x, &[2, 3], &[1i64, 2, 0, 1, 3, 0]);
    check(Op::TopK { axis: 1, k: 2.into(), largest: false }, &x, &[2, 2], &[0i64, 3, 2, 0]);
}

#[test]
fn softmax_and_normalization() {
    let x = [tensor(&[2, 2], &[1000.0, -INF, 1000.0, -INF])];
    close(&run(Op::Softmax { axis: 0, log: false }, &x), &[0.5, NAN, 0.5, NAN]);
    close(&run(Op::Softmax { axis: 1, log: true }, &x), &[0.0, -INF, 0.0, -INF]);
    let normalize = |center| Op::Normalize { axes: vec![0], epsilon: 0f32.into(), center };
    let x = [tensor(&[2, 2], &[1f32, 7.0, 7.0, 1.0])];
    close(&run(normalize(true), &x), &[-1.0, 1.0, 1.0, -1.0]);
    close(&run(normalize(false), &x), &[0.2, 1.4, 1.4, 0.2]);
}

#[test]
fn gathers_and_scatters_check_their_indices() {
    let (x, at) = (counting(&[2, 3]), tensor(&[2], &[-1i64, 2]));
    let pairs = tensor(&[2, 2], &[0, -1, 1, 1]);
    check(Op::Gather(1), &[x.clone(), at.clone()], &[2, 2], &[2, 2, 5, 5]);
    check(Op::GatherElements(1), &[x.clone(), pairs.clone()], &[2, 2], &[0, 2, 4, 4]);
    check(Op::CheckIndices(3.into()), std::slice::from_ref(&pairs), &[2, 2], &[0i64, 2, 1, 1]);
    let updates = tensor(&[2, 2], &[10, 20, 30, 40]);
    let replace = Op::Scatter { axis: 1, combine: None };
    check(replace, &[x.clone(), at.clone(), updates.clone()], &[2, 3], &[0, 1, 20, 3, 4, 40]);
    let add = Op::ScatterElements { axis: 1, combine: Some(Reduction::Sum) };
    check(add, &[x.clone(), pairs.clone(), updates], &[2, 3], &[10, 1, 22, 3, 74, 5]);
    fails(try_run(Op::Gather(0), &[x, at]), ErrorKind::Input, "index 2 is out of range for an axis of length 2");

    let weights = tensor(&[2, 2], &[0.5f32, 0.5, 1.0, 2.0]);
    close(&run(Op::Resample(0), &[tensor(&[3], &[2f32, 3.0, 8.0]), pairs, weights]), &[5.0, 9.0]);
}

#[test]
fn edges_are_grouped_and_reduced() {
    let sorted = try_run(Op::SortEdges(4.into()), &[tensor(&[4], &[2, 0, 2, 0])]).unwrap();
    assert_eq!(sorted, [tensor(&[5], &[0i64, 2, 2, 4, 4]), tensor(&[4], &[1i64, 3, 0, 2])]);
    let x = tensor(&[4], &[1f32, 2.0, 3.0, 5.0]);
    check(Op::SegmentReduce(Reduction::Mean), &[x.clone(), sorted[0].clone()], &[4], &[1.5f32, 0.0, 4.0, 0.0]);
    let falling = tensor(&[4], &[0, 3, 2, 4]);
    fails(try_run(Op::SegmentReduce(Reduction::Sum), &[x, falling]), ErrorKind::Input, "row offset 2 is 2");
}

#[test]
fn matmul_broadcasts_and_crosses_panels() {
    let element = |at: i32| (0..3).map(|k| (at / 131 * 3 + k) * (k * 131 + at % 131)).sum();
    let wanted: Vec<i32> = (0..4 * 131).map(element).collect();
    check(Op::MatMul, &[counting(&[2, 2, 3]), counting(&[1, 3, 131])], &[2, 2, 131], &wanted);
    check(Op::MatMul, &[counting(&[2, 0]), counting(&[0, 1])], &[2, 1], &[0, 0]);

    let (a, b) = (tensor(&[1, 2], &[255u8, 3]), tensor(&[2, 2], &[-128i8, 1, 127, 2]));
    let bytes = [a, b, tensor(&[1, 1], &[5]), tensor(&[1, 2], &[0, 1]), tensor(&[1, 1], &[0.5f32])];
    check(Op::Int8MatMul, &bytes[..4], &[1, 2], &[250 * -128 - 2 * 127, -2]);
    check(Op::Int8MatMul, &bytes, &[1, 2], &[-16127f32, -1.0]);

    let (a, blocks) = (tensor(&[1, 16], &[[1f32; 8], [2.0; 8]].concat()), tensor(&[1, 8], &[0x31u8; 8]));
    let (zero, scale) = (tensor(&[1, 1], &[1f32]), tensor(&[1, 2], &[0.5f32, 10.0]));
    let op = Op::Linear(crate::Linear::new(crate::Encoding::Grid(crate::quant::QuantFormat::named("u4").unwrap())));
    check(op, &[a, blocks, zero, scale], &[1, 1], &[164f32]);
}

#[test]
fn attention_handles_masked_rows() {
    let (q, k, v) = (tensor(&[2, 1], &[2f32, 1.0]), tensor(&[2, 1], &[0.0, 3f32.ln()]), tensor(&[2, 1], &[4f32, 8.0]));
    let inputs = [q, k, v, tensor(&[2, 1], &[0.0, -INF])];
    let masked = |zero_rows| Op::Attention(Attention { zero_rows, has_bias: true, ..Attention::new(0.5) });
    close(&run(masked(ZeroRows::Masked), &inputs), &[7.0, 0.0]);
    close(&run(masked(ZeroRows::None), &inputs), &[7.0, NAN]);

    let [_, k, v, bias] = inputs;
    let inputs = [tensor(&[2, 1], &[NAN, NAN]), k, v, bias];
    close(&run(masked(ZeroRows::Masked), &inputs), &[NAN, 0.0]);
    close(&run(masked(ZeroRows::Nan), &inputs), &[0.0, 0.0]);
}

#[test]
fn attention_sees_only_its_key_ranges() {
    let (q, k) = (tensor(&[3, 1], &[2f32; 3]), tensor(&[3, 1], &[0.0, 3f32.ln(), NAN]));
    let inputs = |last: f32| [q.clone(), k.clone(), tensor(&[3, 1], &[4.0, 8.0, last]), tensor(&[3, 1], &[-5, 1, 2])];
    let causal = Attention { has_ends: true, ..Attention::new(0.5) };
    close(&run(Op::Attention(causal), &inputs(NAN)), &[NAN, 4.0, 7.0]);
    close(&run(Op::Attention(Attention { zero_rows: ZeroRows::Masked, ..causal }), &inputs(NAN)), &[0.0, 4.0, 7.0]);
    let filled = Attention { outside: f32::MIN.into(), mask_level: f32::MIN.into(), ..causal };
    close(&run(Op::Attention(filled), &inputs(3.0)), &[5.0, 4.0, 7.0]);
}

#[test]
fn windows_slide_with_strides_dilations_and_groups() {
    let x = tensor(&[1, 5, 1], &[1, 2, 3, 4, 5]);
    let conv = Op::Conv { window: window(2, 2, 1, 1), groups: 1 };
    check(conv, &[x.clone(), tensor(&[1, 2, 1], &[10, 1])], &[1, 3, 1], &[2, 24, 40]);
    let grouped = Op::Conv { window: Window::plain(2), groups: 2 };
    check(grouped, &[counting(&[2, 2, 1, 2]), counting(&[2, 2, 1, 1])], &[2, 1, 1, 2], &[2, 11, 6, 31]);
    let transposed = Op::ConvTranspose { window: window(2, 1, 1, -1), groups: 1 };
    check(
        transposed,
        &[tensor(&[1, 2, 1], &[1, 2]), tensor(&[1, 3, 1], &[1, 10, 100])],
        &[1, 5, 1],
        &[10, 102, 20, 200, 0],
    );
    let pool = |kind| Op::Pool { kind, taps: vec![2], window: window(2, 1, 1, 2) };
    check(pool(Reduction::Sum), std::slice::from_ref(&x), &[1, 4, 1], &[1, 5, 9, 0]);
    check(pool(Reduction::Max), &[x], &[1, 4, 1], &[1, 3, 5, i32::MIN]);
}

#[test]
fn inputs_are_checked_by_name() {
    let mut graph = Graph::new();
    let a = graph.input("a", TensorType::new(DType::I32, ["n"])).unwrap();
    graph.input("b", TensorType::new(DType::I32, ["n"])).unwrap();
    graph.output("a", a);
    let run = |inputs: &[Tensor]| evaluate(&graph, inputs, &Limits::default());
    fails(run(&[counting(&[2]), counting(&[3])]), ErrorKind::Shape, "input \"b\": the shape is [3], but must be [n]");
    fails(run(&[counting(&[]), counting(&[3])]), ErrorKind::Shape, "input \"a\"");
    fails(run(&[counting(&[1]), tensor(&[1], &[true])]), ErrorKind::Input, "input \"b\" is bool, but must be i32");
    fails(run(&[]), ErrorKind::Input, "takes 2 inputs");
}

#[test]
fn a_check_waits_for_the_node_that_defines_its_symbol() {
    let mut graph = Graph::new();
    let mask = graph.input("mask", TensorType::new(DType::Bool, ["n"])).unwrap();
    let positions = graph.apply(Op::NonZero(graph.fresh_count()), &[mask]).unwrap();
    graph.set_origin(Some("Slice \"head\"".into()));
    let head = graph.slice(positions, 0, 0, 2).unwrap();
    graph.require_equal(&graph.fresh_count().into(), &Dim::ONE, "never defined").unwrap();
    graph.output("head", head);
    let run = |mask: &[bool]| evaluate(&graph, &[tensor(&[3], mask)], &Limits::default());
    assert_eq!(run(&[true, false, true]).unwrap(), [tensor(&[2], &[0i64, 2])]);
    fails(run(&[true, false, false]), ErrorKind::Shape, "Slice \"head\": a slice leaves axis 0");
}

#[test]
fn memory_is_refused_before_it_is_taken_and_freed_after_use() {
    let mut graph = Graph::new();
    let mut x = graph.input("x", TensorType::new(DType::I32, ["n"])).unwrap();
    graph.set_origin(Some("Neg \"flip\"".into()));
    for _ in 0..10 {
        x = graph.unary(Unary::Neg, x).unwrap();
    }
    graph.output("y", x);
    // Two tensors, and the working memory of a map.
    let limits = Limits { memory: Some(36 << 10), ..Limits::default() };
    assert_eq!(evaluate(&graph, &[counting(&[4096])], &limits).unwrap(), [counting(&[4096])]);
    fails(
        evaluate(&graph, &[counting(&[4097])], &limits),
        ErrorKind::Memory,
        "Neg \"flip\": working memory needs 4.0 KiB beside 32.0 KiB in use",
    );
    let huge = evaluate_op(&Op::Iota((1i64 << 40).into()), &[], &mut Sizes::default(), &limits);
    fails(huge, ErrorKind::Memory, "needs 8.0 TiB, over the memory limit of 36.0 KiB");
}

/// A loop that appends its iteration number to a vector, and also gives it as a row.
fn appending_loop() -> Graph {
    let mut graph = Graph::new();
    let trips = graph.input("trips", TensorType::scalar(DType::I64)).unwrap();
    let mut body = graph.child();
    let iteration = body.input("iteration", TensorType::scalar(DType::I64)).unwrap();
    let list = body.input("list", TensorType::new(DType::I64, [body.fresh_count()])).unwrap();
    let row = body.unsqueeze(iteration, 0).unwrap();
    let (proceed, longer) = (body.scalar(true).unwrap(), body.concat(&[list, row], 0).unwrap());
    [proceed, longer, row].into_iter().for_each(|value| body.output("", value));

    let defines = vec![graph.fresh_count(), graph.fresh_count(), graph.fresh_count()];
    let types = [&defines[..1], &defines[1..]].map(|axes| TensorType::new(DType::I64, axes.iter().cloned())).to_vec();
    let inputs = [trips, graph.scalar(true).unwrap(), graph.constant(Tensor::vector(vec![7i64])).unwrap()];
    let op = Op::Loop { body: body.into(), carried: 1, results: Results { types, defines } };
    graph.add(op, &inputs).unwrap().outputs().for_each(|value| graph.output(value.to_string(), value));
    graph
}

#[test]
fn a_loop_carries_growing_values_and_stacks_rows() {
    let graph = appending_loop();
    graph.verify().unwrap();
    let run = |trips: i64| evaluate(&graph, &[Tensor::scalar(trips)], &Limits::default()).unwrap();
    assert_eq!(run(2), [tensor(&[3], &[7i64, 0, 1]), tensor(&[2, 1], &[0i64, 1])]);
    assert_eq!(run(-1), [tensor(&[1], &[7i64]), tensor::<i64>(&[0, 0], &[])]);
}

#[test]
fn an_endless_loop_ends() {
    let run = |limits| evaluate(&appending_loop(), &[Tensor::scalar(i64::MAX)], &limits);
    let deadline = Some(Instant::now() + Duration::from_millis(20));
    fails(run(Limits { deadline, ..Limits::default() }), ErrorKind::Cancelled, "deadline");
    let cancel = Some(Arc::new(AtomicBool::new(true)));
    fails(run(Limits { cancel, ..Limits::default() }), ErrorKind::Cancelled, "cancelled");
    fails(run(Limits { memory: Some(256), ..Limits::default() }), ErrorKind::Memory, "memory limit");
}

#[test]
fn a_branch_defines_the_size_of_its_result() {
    let mut graph = Graph::new();
    let condition = graph.input("condition", TensorType::scalar(DType::Bool)).unwrap();
    let [then, otherwise] = [2, 3].map(|length| {
        let mut branch = graph.child();
        let positions = branch.apply(Op::Iota(length.into()), &[]).unwrap();
        branch.output("", positions);
        branch.into()
    });
    let length = graph.fresh_count();
    let results = Results { types: vec![TensorType::new(DType::I64, [length.clone()])], defines: vec![length.clone()] };
    graph.apply(Op::If { then, otherwise, results }, &[condition]).unwrap();
    let length = graph.size(&length.into()).unwrap();
    graph.output("length", length);
    for (taken, length) in [(true, 2i64), (false, 3)] {
        assert_eq!(evaluate(&graph, &[Tensor::scalar(taken)], &Limits::default()).unwrap(), [Tensor::scalar(length)]);
    }
}
