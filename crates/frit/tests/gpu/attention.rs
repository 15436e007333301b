use frit_compiler::Precision;
use frit_ir::{DType, Op, Tensor, Unary};

use crate::harness::{Case, assert_ran};

/// How an attention of a test is made.
#[derive(Clone, Copy, Default)]
struct Shape {
    queries: usize,
    keys: usize,
    /// The sizes of a key and of a value.
    heads: [usize; 2],
    is_open: bool,
    mask: Option<f32>,
    /// Whether its operands are computed, and so have the precision's own type.
    is_inner: bool,
    has_turned_keys: bool,
}

fn shape(queries: usize, keys: usize, heads: [usize; 2]) -> Shape {
    Shape { queries, keys, heads, is_inner: true, ..Shape::default() }
}

fn case(precision: Precision, shapes: &[Shape]) -> Case {
    let mut case = Case::new();
    case.precision = precision;
    case.tolerance = match precision {
        Precision::F32 => 2e-5,
        Precision::Bf16 => 3e-2,
        _ => 4e-3,
    };
    for &Shape { queries: m, keys: n, heads: [d, e], is_open, mask, is_inner, has_turned_keys } in shapes {
        let mut operand = |shape: [usize; 3], is_turned: bool| {
            let order = if is_turned { [0, 2, 1] } else { [0, 1, 2] };
            let x = case.open(DType::F32, &order.map(|axis| shape[axis]), if is_open { &order[1..2] } else { &[] });
            let x = case.graph.transpose(x, &order).unwrap();
            if is_inner { case.graph.unary(Unary::Neg, x).unwrap() } else { x }
        };
        let batch = if m * n > 4000 { 1 } else { 2 };
        let mut inputs =
            vec![operand([batch, m, d], false), operand([1, n, d], has_turned_keys), operand([batch, n, e], false)];
        if let Some(mask) = mask {
            // The first query sees no key, and the second none in its first tile. The others' scores keep rising.
            let bias = |at: usize| if at < n + 64 || at % 5 == 1 { mask } else { (at % 3 + at % n / 16 * 3) as f32 };
            let bias = Tensor::new(&[1, m, n], (0..m * n).map(bias).collect()).unwrap();
            inputs.push(case.given(bias, if is_open { &[1, 2] } else { &[] }));
        }
        case.add(Op::Attention { scale: 0.7f32.into(), zero_masked_rows: d != 32 }, &inputs);
    }
    case
}

#[test]
fn plain_attention() {
    let masked = |shape| Shape { mask: Some(f32::NEG_INFINITY), is_inner: false, ..shape };
    let shapes = [
        masked(shape(67, 132, [32, 32])),
        Shape { is_open: true, ..masked(shape(3, 70, [21, 130])) },
        Shape { is_open: true, ..masked(shape(2, 0, [8, 8])) },
        masked(shape(2, 650, [8, 5])),
    ];
    let reports = case(Precision::F32, &shapes).check_as(|device| {
        (device.subgroup, device.architecture) = (device.subgroup.min(8), device.architecture.min(75));
    });
    assert_ran(&reports, "keys split");
}

#[test]
fn plain_attention_for_many_queries() {
    let shapes = [Shape { mask: Some(f32::NEG_INFINITY), ..shape(131, 43, [7, 37]) }, shape(256, 520, [4, 4])];
    assert_ran(&case(Precision::F32, &shapes).check_as(|device| device.architecture = 0), "in registers");
}

#[test]
fn attention_on_warpgroups() {
    let shapes = [
        shape(67, 200, [32, 32]),
        Shape { mask: Some(f32::MIN), is_open: true, ..shape(5, 71, [80, 72]) },
        Shape { has_turned_keys: true, is_inner: false, ..shape(3, 17, [21, 131]) },
        Shape { is_open: true, ..shape(2, 0, [8, 8]) },
        Shape { mask: Some(f32::MIN), ..shape(2, 0, [8, 8]) },
        shape(1, 577, [16, 6]),
    ];
    let reports = case(Precision::F16, &shapes).check_on_tensor_cores(|_| ());
    ["warpgroups", "keys split"].iter().for_each(|words| assert_ran(&reports, words));
    let masked = [Shape { mask: Some(f32::NEG_INFINITY), ..shape(131, 66, [64, 64]) }];
    assert_ran(&case(Precision::Bf16, &masked).check_on_tensor_cores(|_| ()), "warpgroups");
}

#[test]
fn attention_on_warps() {
    let shapes = [
        Shape { mask: Some(f32::NEG_INFINITY), ..shape(4, 99, [48, 40]) },
        Shape { is_inner: false, ..shape(130, 33, [13, 7]) },
    ];
    for precision in [Precision::F16, Precision::Tf32, Precision::F32] {
        let reports = case(precision, &shapes[usize::from(precision == Precision::Tf32)..])
            .check_on_tensor_cores(|device| (device.architecture, device.processors) = (80, 1));
        assert_ran(&reports, "scores on tensor cores");
    }
}
