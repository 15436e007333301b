use frit_ir::{DType, Op, Reduction, Tensor};

use crate::harness::{Case, assert_ran};

#[test]
fn reductions() {
    let mut case = Case::new();
    for (dtype, shape, open, axes, kind) in [
        (DType::F32, [3, 5, 1028], &[][..], &[2][..], Reduction::Sum),
        (DType::F32, [2, 49, 40], &[0], &[1], Reduction::Mean),
        (DType::F32, [7, 3, 11], &[0, 2], &[0, 2], Reduction::Max),
        (DType::F32, [3, 0, 2], &[1], &[1], Reduction::Mean),
        (DType::I64, [2, 3, 5], &[], &[0, 1, 2], Reduction::Product),
        (DType::I8, [4, 9, 2], &[], &[1], Reduction::Min),
        (DType::Bool, [9, 1, 3], &[], &[2], Reduction::Max),
    ] {
        let x = case.open(dtype, &shape, open);
        case.add(Op::Reduce { kind, axes: axes.into() }, &[x]);
    }
    case.check_on_small_and_large();
}

#[test]
fn normalization_and_softmax() {
    let mut case = Case::new();
    for (shape, open, axis) in [([3, 5, 96], &[0][..], 2), ([2, 37, 5], &[], 1), ([1, 2, 9001], &[2], 2)] {
        let (x, scale) = (case.open(DType::F32, &shape, open), case.open(DType::F32, &shape, open));
        let normal = case
            .graph
            .apply(Op::Normalize { axes: vec![axis], epsilon: 1e-5f32.into(), center: axis == 2 }, &[x])
            .unwrap();
        let scaled = case.graph.map(&[normal, scale], |e, args| e.mul(args[0], args[1])).unwrap();
        case.output(scaled);
        case.add(Op::Softmax { axis, log: axis == 1 }, &[x]);
    }
    case.check_on_small_and_large();
}

#[test]
fn dynamic_quantization() {
    let mut case = Case::new();
    // The ranges are 255 times a power of two, so that any division gives the same codes, ties included.
    let ordinary =
        [(0, -1.0, 1.0), (1, 0.0, 0.0), (37, -100.0, 0.25), (4100, 0.0, 2f32.powi(-80)), (40_008, -255.0, 8.0)];
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|x| ((37, -3.0, 1.0), Some(x)));
    for ((count, lowest, scale), special) in ordinary.map(|range| (range, None)).into_iter().chain(special) {
        let mut values = Vec::from_iter((0..count).map(|at| (lowest + (at * 255 % 511) as f32 / 2.0) * scale));
        if let [_, highest, .., last] = &mut values[..] {
            (*highest, *last) = ((lowest + 255.0) * scale, special.unwrap_or(*last));
        }
        let x = case.given(Tensor::vector(values), if count < 40 { &[0] } else { &[] });
        case.add(Op::DynamicQuantize, &[x]);
    }
    assert_ran(&case.check_on_small_and_large(), "extremes");
}

#[test]
fn pixels_are_summed_a_few_channels_at_a_time() {
    let mut case = Case::new();
    for (shape, open, kind) in [([2, 37, 41, 12], &[][..], Reduction::Mean), ([3, 5, 9, 260], &[0, 1], Reduction::Sum)]
    {
        let x = case.open(DType::F32, &shape, open);
        let total = case.graph.apply(Op::Reduce { kind, axes: vec![1, 2] }, &[x]).unwrap();
        let result = case.graph.map(&[total], |e, args| e.add(args[0], 1.0)).unwrap();
        case.output(result);
    }
    assert_ran(&case.check_on_small_and_large(), "sums of columns");
}

#[test]
fn groups_are_normalized_with_their_channels_last() {
    let shapes = [
        ([2, 5, 7, 12], &[][..], 4),
        ([1, 9, 11, 24], &[0, 1], 24),
        ([3, 1, 2, 10], &[], 1),
        ([1, 43, 49, 40], &[], 5),
    ];
    for (shape, open, groups) in shapes {
        let mut case = Case::new();
        let (x, gains) = (case.open(DType::F32, &shape, open), case.weight(&[shape[3], 1, 1]));
        let shifts = case.weight(&[groups, 1]);
        // A large mean must not spoil the variance.
        let (g, normalize) = (&mut case.graph, Op::Normalize { axes: vec![2], epsilon: 1e-5f32.into(), center: true });
        let planar = g.map(&[x], |e, args| e.add(args[0], 30.0)).and_then(|x| g.move_axis(x, 3, 1)).unwrap();
        let full = g.shape(planar).to_vec();
        let by_group = [full[0].clone(), groups.into(), &full[2] * &full[3] * (shape[3] / groups)];
        let normal = g.reshape(planar, &by_group).and_then(|x| g.apply(normalize, &[x])).unwrap();
        let normal = if shape[0] == 2 { g.binary(frit_ir::Binary::Add, normal, shifts).unwrap() } else { normal };
        let scaled = g.reshape(normal, &full).and_then(|x| g.binary(frit_ir::Binary::Mul, x, gains)).unwrap();
        let result = g.move_axis(scaled, 1, 3).unwrap();
        case.output(result);
        let reports = case.check_on_small_and_large();
        assert!(reports.iter().all(|report| report.steps.len() == 2), "{reports:#?}");
        assert_ran(&reports, "normalization of pixels");
    }
}

#[test]
fn searches_break_ties_and_place_nan_as_the_reference_does() {
    let mut case = Case::new();
    let value = |at: usize| if at % 97 == 96 { f32::NAN } else { (at * 7 % 5) as f32 };
    let x = case.given(Tensor::new(&[5, 44], (0..220).map(value).collect()).unwrap(), &[0]);
    for (largest, last) in [(true, false), (false, true)] {
        case.add(Op::ArgReduce { axis: 1, largest, last }, &[x]);
        case.add(Op::ArgReduce { axis: 0, largest: !largest, last }, &[x]);
        case.add(Op::TopK { axis: 1, k: 13.into(), largest }, &[x]);
    }
    case.check();
}

#[test]
fn few_long_rows_are_cut_into_parts() {
    let mut case = Case::new();
    let (along, across) = (case.open(DType::F32, &[2, 9001], &[1]), case.input(&[1031, 9]));
    case.add(Op::Normalize { axes: vec![1], epsilon: 1e-5f32.into(), center: true }, &[along]);
    case.add(Op::ArgReduce { axis: 1, largest: true, last: false }, &[along]);
    case.add(Op::Softmax { axis: 0, log: false }, &[across]);
    case.add(Op::Reduce { kind: Reduction::Mean, axes: vec![0] }, &[across]);
    let reports = case.check_as(|device| device.multiprocessors = 132);
    assert!(reports.iter().flat_map(|report| &report.steps).all(|step| step.kernel.contains("for each part")));
}

#[test]
fn long_lines_are_ranked_in_passes() {
    let mut case = Case::new();
    let value = |at: usize| if at % 997 == 5 { f32::NAN } else { (at * 7919 % 1013) as f32 };
    for (shape, k, largest) in [([1, 8501], 300, true), ([2, 257], 257, false), ([3, 700], 2, false)] {
        let x = case.given(Tensor::new(&shape, (0..shape[0] * shape[1]).map(value).collect()).unwrap(), &[]);
        case.add(Op::TopK { axis: 1, k: k.into(), largest }, &[x]);
    }
    assert_ran(&case.check(), "merging runs");
}

#[test]
fn scans() {
    let mut case = Case::new();
    for (dtype, shape, axis, kind) in [
        (DType::F32, [7, 3], 0, Reduction::Product),
        (DType::I64, [2, 4100], 1, Reduction::Sum),
        (DType::F32, [131, 2], 0, Reduction::Max),
    ] {
        let x = case.open(dtype, &shape, &[axis]);
        case.add(Op::Scan { kind, axis }, &[x]);
    }
    assert_ran(&case.check(), "scan in blocks");
}
