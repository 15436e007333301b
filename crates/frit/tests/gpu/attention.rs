use frit_compiler::Precision;
use frit_ir::{Attention, DType, Op, Scalar, Tensor, Unary, Value, ZeroRows};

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
        let zero_rows = if d == 32 { ZeroRows::None } else { ZeroRows::Masked };
        case.add(Op::Attention(Attention { zero_rows, has_bias: mask.is_some(), ..Attention::new(0.7) }), &inputs);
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
            .check_on_tensor_cores(|device| (device.architecture, device.multiprocessors) = (80, 1));
        assert_ran(&reports, "scores on tensor cores");
    }
}

/// A random matrix of 8 columns, with some elements replaced: each is a row, a column and a value.
fn planted(case: &mut Case, (dtype, rows): (DType, usize), odd: &[(usize, usize, f32)]) -> Value {
    let random: Vec<_> = case.random(dtype, &[rows, 8]).scalars().collect();
    let element = |at: usize| {
        let own = odd.iter().find(|&&(row, column, _)| at == row * 8 + column);
        Ok(own.map_or(random[at], |odd| Scalar::from_f64(dtype, odd.2.into())))
    };
    case.given(Tensor::from_fn(dtype, &[rows, 8], &Default::default(), element).unwrap(), &[])
}

/// Key ranges and masks with NaNs under them, and special values in plain sight.
fn hostile_case(precision: Precision, queries: usize, keys: usize) -> Case {
    let mut case = case(precision, &[]);
    (case.is_relative, case.tolerance) = (true, 10.0 * case.tolerance);
    let (nan, inf, single) = (f32::NAN, f32::INFINITY, DType::F32);
    let q = planted(&mut case, (single, queries), &[(1, 3, nan)]);

    // A sliding window in a 16-bit cache that is not full. The first query sees nothing.
    let k = planted(&mut case, (DType::F16, keys), &[(9, 0, nan), (keys - 1, 0, nan)]);
    let v = planted(&mut case, (DType::BF16, keys), &[(5, 1, nan), (20, 2, inf), (keys - 1, 2, nan)]);
    let [starts, ends] = [-50, 0].map(|shift| {
        let bounds = (0..queries).map(|query| (query * (keys - 2) / (queries - 1)) as i32 + shift);
        case.given(Tensor::new(&[queries, 1], bounds.collect()).unwrap(), &[])
    });
    let ranged = Attention { has_starts: true, has_ends: true, ..Attention::new(0.7) };
    let filled = Attention { outside: (-1e9f32).into(), mask_level: (-1e9f32).into(), ..ranged };
    for settings in [Attention { zero_rows: ZeroRows::Masked, ..ranged }, filled] {
        case.add(Op::Attention(settings), &[q, k, v, starts, ends]);
    }

    // The last query's keys are all masked.
    let k = planted(&mut case, (single, keys), &[(3, 0, nan), (4, 0, 6e4)]);
    let v = planted(&mut case, (single, keys), &[(3, 1, nan), (11, 2, -inf)]);
    for (fill, zero_rows) in [(-inf, ZeroRows::Masked), (-1e4, ZeroRows::Nan)] {
        let bias = (0..queries * keys)
            .map(|at| if matches!(at % keys, 3 | 4) || at / keys == queries - 1 { fill } else { 0.0 });
        let bias = case.given(Tensor::new(&[queries, keys], bias.collect()).unwrap(), &[]);
        let masked = Attention { mask_level: fill.into(), zero_rows, has_bias: true, ..Attention::new(0.7) };
        case.add(Op::Attention(masked), &[q, k, v, bias]);
    }
    case
}

#[test]
fn plain_attention_hides_what_is_masked_and_keeps_the_rest() {
    assert_ran(&hostile_case(Precision::F32, 260, 70).check_as(|device| device.architecture = 0), "in registers");
    let reports =
        hostile_case(Precision::F32, 5, 530).check_as(|device| (device.architecture, device.multiprocessors) = (0, 8));
    assert_ran(&reports, "keys split");
}

#[test]
fn attention_on_tensor_cores_hides_what_is_masked_and_keeps_the_rest() {
    let older = |device: &mut frit_gpu::Capabilities| (device.architecture, device.multiprocessors) = (80, 1);
    assert_ran(&hostile_case(Precision::F32, 67, 150).check_on_tensor_cores(older), "in two terms");
    assert_ran(&hostile_case(Precision::F16, 3, 530).check_on_tensor_cores(|_| ()), "warpgroups, keys split");
}

#[test]
fn a_scale_before_the_product_keeps_it_from_overflowing() {
    let mut case = Case::new();
    let [q, k, v] = [(); 3].map(|()| planted(&mut case, (DType::F32, 5), &[(2, 0, 1e20)]));
    case.is_relative = true;
    for scales_first in [true, false] {
        case.add(Op::Attention(Attention { scales_first, ..Attention::new(1e-3) }), &[q, k, v]);
    }
    case.check();
    case.check_on_tensor_cores(|_| ());
}

#[test]
fn attention_on_cooperative_matrices() {
    let shapes = [
        shape(67, 200, [32, 32]),
        Shape { mask: Some(f32::MIN), is_open: true, ..shape(5, 71, [40, 64]) },
        Shape { has_turned_keys: true, is_inner: false, mask: Some(f32::NEG_INFINITY), ..shape(3, 68, [21, 7]) },
        Shape { is_open: true, ..shape(2, 0, [8, 8]) },
        shape(1, 577, [16, 6]),
        shape(2, 40, [128, 80]),
    ];
    for case in [case(Precision::F16, &shapes), hostile_case(Precision::F16, 70, 70)] {
        assert_ran(&case.check_on_cooperative_matrices(), "cooperative matrices");
    }
}
