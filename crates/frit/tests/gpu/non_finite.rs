//! Infinities and NaNs go only where the model takes them, and kernels bring in none of their own.

use frit_compiler::Precision;
use frit_ir::{DType, Dim, Op, Reduction, Tensor, Value, Window};

use crate::harness::{Case, assert_ran};

/// Random floats, with these in some places.
fn planted(case: &mut Case, shape: &[usize], specials: &[(usize, f32)]) -> Tensor {
    let mut values: Vec<_> = case.random(DType::F32, shape).scalars().map(|value| value.to_f64() as f32).collect();
    specials.iter().for_each(|&(at, value)| values[at] = value);
    Tensor::new(shape, values).unwrap()
}

fn window(stride: usize, dilation: usize, pad: i64) -> Window {
    Window { strides: vec![stride; 2], dilations: vec![dilation; 2], pads: vec![(Dim::from(pad), Dim::from(pad)); 2] }
}

/// Every family of kernels that takes a maximum or a minimum, on rows of 150.
fn extremes(specials: &[(usize, f32)]) -> Case {
    let mut case = Case::new();
    let x = planted(&mut case, &[6, 150], specials);
    let x = case.given(x, &[]);
    let image = case.graph.reshape(x, &[1, 6, 30, 5].map(Dim::from)).unwrap();
    let (targets, updates) = (case.indices(&[6], 6), case.graph.reverse(x, 1).unwrap());
    for kind in [Reduction::Max, Reduction::Min] {
        for axis in 0..2 {
            case.add(Op::Reduce { kind, axes: vec![axis] }, &[x]);
            case.add(Op::Scan { kind, axis }, &[x]);
        }
        case.add(Op::Scatter { axis: 0, combine: Some(kind) }, &[x, targets, updates]);
    }
    case.add(Op::Pool { kind: Reduction::Max, taps: vec![3, 3], window: window(2, 1, 1) }, &[image]);
    let offsets = case.given(Tensor::vector(vec![0i64, 1, 4, 6]), &[]);
    case.add(Op::SegmentReduce(Reduction::Max), &[x, offsets]);
    case.add(Op::Softmax { axis: 1, log: false }, &[x]);
    case.add(Op::ArgReduce { axis: 1, largest: true, last: false }, &[x]);
    case.add(Op::TopK { axis: 1, k: 5.into(), largest: false }, &[x]);
    case
}

#[test]
fn finite_inputs_meet_no_infinity_in_a_kernel() {
    extremes(&[]).check_with_fast_math();
}

#[test]
fn maxima_and_minima_keep_infinities_and_nans() {
    let row = (0..150).map(|at| (at, f32::NEG_INFINITY));
    let others = [(160, f32::INFINITY), (310, f32::NAN), (470, -f32::NAN), (620, f32::NEG_INFINITY)];
    extremes(&row.chain(others).collect::<Vec<_>>()).check();
}

#[test]
fn wgsl_shows_its_compiler_no_infinity_and_compares_by_bits() {
    let k = frit_gpu::lang::Builder::checked(1);
    let memory = k.buffer(DType::F32, 1);
    let x = memory.get(0);
    memory.set(0, (x.eq(f32::INFINITY) | x.lt(2.0) | x.le(3.0)).select(x, f32::NAN));
    let source = k.finish().unwrap().print(frit_gpu::Language::Wgsl);
    for words in ["frit_eq(", "frit_lt(", "frit_le(", "frit_float(0x7f800000u)", "bitcast<f32>(frit_opaque(bits))"] {
        assert!(source.contains(words), "no {words} in {source}");
    }
}

fn normalize(case: &mut Case, shape: &[usize], element: impl Fn(usize, usize) -> f32) -> Value {
    let values = (0..shape[0] * shape[1]).map(|at| element(at / shape[1], at % shape[1])).collect();
    let x = case.given(Tensor::new(shape, values).unwrap(), &[]);
    case.graph.apply(Op::Normalize { axes: vec![1], epsilon: 1e-12f32.into(), center: true }, &[x]).unwrap()
}

#[test]
fn a_constant_row_normalizes_to_zero_and_an_offset_or_an_outlier_costs_no_accuracy() {
    let (mut exact, mut close) = (Case::new(), Case::new());
    (exact.tolerance, close.is_relative) = (0.0, true);
    for length in [7, 770, 9001] {
        let y = normalize(&mut exact, &[4, length], |row, _| [0.1, -12345.678, 1e30, f32::MAX][row]);
        exact.output(y);
        let noise = |column: usize| (column * 7919 % 13) as f32 / 8.0;
        let y = normalize(&mut close, &[2, length], |row, at| noise(at) + if row == 0 || at == 0 { 1e6 } else { 0.0 });
        close.output(y);
    }
    exact.check_as(|device| device.multiprocessors = 132);
    close.check_as(|device| device.multiprocessors = 132);
}

#[test]
fn an_infinite_weight_does_not_meet_the_padding() {
    for is_constant in [true, false] {
        let mut case = Case::new();
        let (x, w) =
            (case.input(&[1, 4, 5, 6]), planted(&mut case, &[6, 3, 3, 3], &[(0, f32::INFINITY), (160, f32::NAN)]));
        let w = if is_constant { case.graph.constant(w).unwrap() } else { case.given(w, &[]) };
        case.add(Op::Conv { window: window(1, 1, 1), groups: 2 }, &[x, w]);
        case.add(Op::ConvTranspose { window: window(2, 1, 0), groups: 2 }, &[x, w]);
        assert_ran(&case.check(), "check of the filters");
    }
}

#[test]
fn wide_windows_visit_only_the_taps_that_meet_the_input() {
    let mut case = Case::new();
    let (x, open) = (case.input(&[1, 2, 3, 4]), case.open(DType::F32, &[1, 5, 3, 4], &[1]));
    let (filters, depthwise) = (case.weight(&[4, 20, 21, 2]), case.weight(&[4, 20, 21, 1]));
    case.add(Op::ConvTranspose { window: window(19, 1, 2), groups: 2 }, &[open, filters]);
    case.add(Op::ConvTranspose { window: window(30, 2, -3), groups: 1 }, &[x, filters]);
    case.add(Op::ConvTranspose { window: window(7, 1, 1), groups: 4 }, &[open, depthwise]);
    case.add(Op::Conv { window: window(3, 2, 25), groups: 2 }, &[x, filters]);
    case.add(Op::Pool { kind: Reduction::Max, taps: vec![30_000; 2], window: window(9_000, 1, 29_999) }, &[x]);
    assert_ran(&case.check(), "only the taps");
}

#[test]
fn an_element_beyond_f16_survives_the_narrow_copy_of_its_table() {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (Precision::F16, 4e-3);
    let x = planted(&mut case, &[3, 128], &[(5, 1e5)]);
    let (x, w) = (case.given(x, &[0]), case.weight(&[128, 128]));
    let [sources, targets] =
        [3, 2].map(|nodes| case.given(Tensor::vector((0..30i64).map(|at| at % nodes).collect()), &[]));
    let (messages, zeros) = (case.graph.gather(x, sources, 0), case.graph.fill(0f32, &[2.into(), 128.into()]));
    let scatter = Op::Scatter { axis: 0, combine: Some(Reduction::Sum) };
    let sums = case.graph.apply(scatter, &[zeros.unwrap(), targets, messages.unwrap()]).unwrap();
    let degrees = case.given(Tensor::new(&[2, 1], vec![15f32; 2]).unwrap(), &[]);
    let means = case.graph.binary(frit_ir::Binary::Div, sums, degrees).unwrap();
    case.add(Op::MatMul, &[means, w]);
    assert_ran(&case.check(), "per thread; segment reduction");
}
