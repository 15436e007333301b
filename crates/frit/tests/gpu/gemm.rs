use frit_compiler::Precision;
use frit_ir::{Binary, DType, Op, Reduction, Tensor, Unary, Value, Window};

use crate::harness::{Case, assert_ran};

/// `relu(product + bias) + residual`, as an output.
pub fn finish(case: &mut Case, product: Value) {
    let columns = case.graph.shape(product).last().unwrap().as_usize().unwrap();
    let (bias, shape) = (case.weight(&[columns]), case.graph.ty(product).static_shape());
    let residual = shape.map_or(bias, |shape| case.input(&shape));
    let result = case.graph.map(&[product, bias, residual], |e, args| {
        let sum = e.add(args[0], args[1])?;
        let positive = e.max(sum, 0.0)?;
        e.add(positive, args[2])
    });
    case.output(result.unwrap());
}

#[test]
fn matrix_products() {
    let mut case = Case::new();
    // The left side's shape and its open axes, the columns, and which sides are stored transposed.
    for (shape, open, columns, turned) in [
        ([1, 131, 37], &[][..], 133, [false, false]),
        ([2, 68, 264], &[], 36, [true, true]),
        ([3, 7, 16], &[1], 20, [false, true]),
        ([1, 2, 520], &[], 12, [false, true]),
        ([2, 1, 33], &[2], 24, [false, false]),
        ([1, 9, 0], &[2], 5, [false, false]),
    ] {
        let mut side = |shape: [usize; 3], open: &[usize], is_turned: bool| {
            let order = if is_turned { [0, 2, 1] } else { [0, 1, 2] };
            let stored = case.open(
                DType::F32,
                &order.map(|axis| shape[axis]),
                &open.iter().map(|&axis| order[axis]).collect::<Vec<_>>(),
            );
            case.graph.transpose(stored, &order).unwrap()
        };
        let open_depth: &[usize] = if open.contains(&2) { &[1] } else { &[] };
        let (left, right) = (side(shape, open, turned[0]), side([1, shape[2], columns], open_depth, turned[1]));
        let product = case.graph.matmul(left, right).unwrap();
        finish(&mut case, product);
    }
    let reports = case.check_on_small_and_large();
    ["128 x 128 tiles", "128 x 64 tiles", "64 x 32 tiles", "split in depth", "direct"]
        .iter()
        .for_each(|words| assert_ran(&reports, words));
}

#[test]
fn products_of_integers() {
    let mut case = Case::new();
    for dtype in [DType::I32, DType::I64] {
        let (a, b) = (case.open(dtype, &[2, 9, 11], &[]), case.open(dtype, &[2, 11, 7], &[]));
        case.add(Op::MatMul, &[a, b]);
    }
    case.check();
}

pub fn window(axes: &[(usize, usize, i64, i64)]) -> Window {
    let (strides, dilations) = axes.iter().map(|&(stride, dilation, ..)| (stride, dilation)).unzip();
    Window { strides, dilations, pads: axes.iter().map(|&(.., before, after)| (before.into(), after.into())).collect() }
}

#[test]
fn convolutions() {
    let mut case = Case::new();
    for (x, open, w, groups, window) in [
        (&[2, 9, 7, 8][..], &[0, 1][..], &[12, 3, 3, 8][..], 1, window(&[(1, 1, 1, 1), (2, 1, 0, 2)])),
        (&[1, 5, 6, 12], &[], &[10, 1, 1, 6], 2, Window::plain(2)),
        (&[1, 7, 7, 8], &[], &[8, 3, 3, 1], 8, window(&[(2, 1, 1, 1), (1, 2, 2, 2)])),
        (&[2, 40, 3], &[1], &[3, 11, 1], 3, window(&[(1, 1, 5, 5)])),
        (&[1, 3, 4, 5, 6], &[], &[6, 2, 2, 3, 2], 3, window(&[(1, 1, 0, 1); 3])),
    ] {
        let (x, w) = (case.open(DType::F32, x, open), case.weight(w));
        let product = case.graph.apply(Op::Conv { window, groups }, &[x, w]).unwrap();
        finish(&mut case, product);
    }
    let (planes, w) = (case.input(&[1, 3, 11, 12]), case.weight(&[8, 5, 5, 3]));
    let image = case.graph.transpose(planes, &[0, 2, 3, 1]).unwrap();
    case.add(Op::Conv { window: window(&[(2, 1, 2, 2); 2]), groups: 1 }, &[image, w]);
    assert_ran(&case.check(), "depthwise");
}

#[test]
fn depthwise_filters_and_narrow_groups_take_spans_of_pixels() {
    let mut case = Case::new();
    for (x, open, w, window) in [
        (&[2, 23, 21, 36][..], &[][..], &[36, 5, 7, 1][..], window(&[(1, 1, 2, 2), (1, 1, 3, 3)])),
        (&[1, 9, 13, 6], &[0, 2], &[6, 3, 3, 1], window(&[(2, 1, 1, 0), (2, 2, 0, 3)])),
        (&[3, 10, 5], &[], &[5, 4, 1], window(&[(3, 1, 5, 1)])),
        (&[2, 6, 9, 24], &[], &[12, 3, 3, 8], window(&[(2, 1, 1, 1), (1, 1, 1, 1)])),
        (&[1, 11, 6], &[1], &[4, 2, 3], window(&[(2, 3, 0, 1)])),
    ] {
        let (x, w, groups) = (case.open(DType::F32, x, open), case.weight(w), x[x.len() - 1] / w[w.len() - 1]);
        case.add(Op::Conv { window, groups }, &[x, w]);
    }
    assert_ran(&case.check_as(|device| device.multiprocessors = 1), "depthwise, 7 pixels");
}

#[test]
fn transposed_convolutions_and_pools() {
    let mut case = Case::new();
    let x = case.open(DType::F32, &[2, 4, 5, 8], &[2]);
    for (w, groups) in [([8, 3, 2, 6], 2), ([8, 2, 3, 1], 8)] {
        let w = case.weight(&w);
        case.add(Op::ConvTranspose { window: window(&[(2, 1, 1, -1), (3, 2, -1, 1)]), groups }, &[x, w]);
    }
    case.add(Op::Pool { kind: Reduction::Max, taps: vec![3, 3], window: window(&[(2, 1, 1, 1); 2]) }, &[x]);
    case.add(Op::Pool { kind: Reduction::Sum, taps: vec![4, 3], window: window(&[(1, 1, 0, 2); 2]) }, &[x]);
    case.check();
}

#[test]
fn sixteen_bit_storage_halves_the_weights_and_stays_close() {
    for (precision, tolerance) in [(Precision::F16, 4e-3), (Precision::Bf16, 4e-2)] {
        let mut case = Case::new();
        (case.precision, case.tolerance) = (precision, tolerance);
        let (image, filters, w) = (case.input(&[2, 9, 8, 8]), case.weight(&[32, 3, 3, 8]), case.weight(&[1, 1, 32, 7]));
        let x =
            case.graph.apply(Op::Conv { window: window(&[(1, 1, 1, 1); 2]), groups: 1 }, &[image, filters]).unwrap();
        let x = case.graph.unary(Unary::Gelu, x).unwrap();
        let x = case.graph.apply(Op::Normalize { axes: vec![3], epsilon: 1e-5f32.into(), center: true }, &[x]).unwrap();
        let x = case.graph.apply(Op::Attention(frit_ir::Attention::new(0.1)), &[x, x, x]).unwrap();
        let x = case.graph.matmul(x, w).unwrap();
        case.add(Op::Softmax { axis: 3, log: true }, &[x]);
        assert!(case.check().iter().all(|report| report.weight_bytes == 2 * (32 * 9 * 8 + 32 * 7)));
    }
}

#[test]
fn masked_results_keep_their_range() {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (Precision::F16, 4e-3);
    let [x, first, second] = [[2, 8], [8, 5], [8, 5]].map(|shape| case.input(&shape));
    let mask = case.given(Tensor::new(&[2, 1], vec![0f32, -1e9]).unwrap(), &[]);
    let (is_kept, g) = (case.given(Tensor::new(&[2, 1], vec![true, false]).unwrap(), &[]), &mut case.graph);
    let added = g.matmul(x, first).and_then(|scores| g.binary(Binary::Add, scores, mask)).unwrap();
    let lowest = g.scalar(-1e9f32).unwrap();
    let selected = g.matmul(x, second).and_then(|scores| g.select(is_kept, scores, lowest)).unwrap();
    case.add(Op::Softmax { axis: 1, log: false }, &[added]);
    case.add(Op::Reduce { kind: Reduction::Max, axes: vec![1] }, &[selected]);
    case.check();
}
