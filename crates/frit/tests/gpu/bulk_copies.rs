//! Hopper's kernels with a producer warp. Each case has more tiles than SMs, and more steps than stages.

use frit_compiler::Precision;
use frit_ir::{Attention, DType, Op, Tensor, Unary, Value, ZeroRows};

use crate::gemm::{finish, window};
use crate::harness::{Case, assert_ran};

fn case_in(precision: Precision) -> Case {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (precision, if precision == Precision::Bf16 { 1.5e-2 } else { 2e-3 });
    case
}

/// A tensor that is computed, and so is stored in the case's precision.
fn inner(case: &mut Case, shape: &[usize], open: &[usize]) -> Value {
    let x = case.open(DType::F32, shape, open);
    case.graph.unary(Unary::Neg, x).unwrap()
}

#[track_caller]
fn check(case: &Case, multiprocessors: usize) {
    assert_ran(&case.check_on_tensor_cores(|device| device.multiprocessors = multiprocessors), "bulk copies");
}

#[test]
fn matmuls_with_ragged_edges() {
    for (precision, [rows, depth, columns], open) in
        [(Precision::F16, [261, 200, 288], &[][..]), (Precision::Bf16, [530, 24, 32], &[0])]
    {
        let mut case = case_in(precision);
        let (x, w) = (inner(&mut case, &[rows, depth], open), case.weight(&[depth, columns]));
        let product = case.graph.matmul(x, w).unwrap();
        finish(&mut case, product);
        check(&case, 2);
    }
}

#[test]
fn convolutions_of_each_rank() {
    let cases: [(&[usize], &[usize], &[_]); 4] = [
        (&[3, 9, 11, 72], &[32, 2, 3, 72], &[(1, 2, 2, 0), (1, 1, 1, 1)]),
        (&[5, 11, 12, 16], &[64, 3, 1, 16], &[(2, 1, 1, 1), (2, 1, 0, 0)]),
        (&[3, 290, 8], &[32, 3, 8], &[(3, 4, 5, 0)]),
        (&[2, 4, 6, 7, 8], &[32, 2, 1, 2, 8], &[(1, 1, 1, 0), (1, 1, 0, 0), (2, 1, 0, 1)]),
    ];
    for (image, filters, axes) in cases {
        let mut case = case_in(Precision::F16);
        let (x, w) = (inner(&mut case, image, if image.len() == 3 { &[0, 1] } else { &[] }), case.weight(filters));
        let product = case.graph.apply(Op::Conv { window: window(axes), groups: 1 }, &[x, w]).unwrap();
        finish(&mut case, product);
        check(&case, 1);
    }
}

#[test]
fn attention_with_shared_keys_and_a_bias() {
    let mut case = case_in(Precision::F16);
    case.tolerance = 4e-3;
    let [q, k, v] = [[1, 70, 2, 40], [1, 150, 1, 40], [1, 150, 2, 72]].map(|shape| {
        let x = inner(&mut case, &shape, &[]);
        case.graph.transpose(x, &[0, 2, 1, 3]).unwrap()
    });
    let bias = case.input(&[1, 1, 70, 150]);
    case.add(Op::Attention(Attention { has_bias: true, ..Attention::new(0.7) }), &[q, k, v, bias]);
    check(&case, 1);
}

#[test]
fn attention_in_a_sliding_window() {
    let (mut case, length) = (case_in(Precision::Bf16), 270);
    case.tolerance = 3e-2;
    let [q, k, v] = [16, 16, 24].map(|head| inner(&mut case, &[length, head], &[0]));
    // The first query sees nothing.
    let [starts, ends] = [-120, 0].map(|shift| {
        case.given(Tensor::new(&[length, 1], (shift..).take(length).collect::<Vec<i32>>()).unwrap(), &[0])
    });
    let settings = Attention { has_starts: true, has_ends: true, zero_rows: ZeroRows::Masked, ..Attention::new(0.7) };
    case.add(Op::Attention(settings), &[q, k, v, starts, ends]);
    check(&case, 1);
}

#[test]
fn attention_with_wide_heads() {
    let mut case = case_in(Precision::F16);
    case.tolerance = 4e-3;
    let [q, k, v] = [66, 130, 130].map(|rows| inner(&mut case, &[rows, 128], &[]));
    case.add(Op::Attention(Attention::new(0.3)), &[q, k, v]);
    check(&case, 1);
}

#[test]
fn full_precision_in_three_terms() {
    let mut case = Case::new();
    case.tolerance = 1e-6;
    let (x, w) = (case.open(DType::F32, &[135, 77], &[0]), case.weight(&[77, 32]));
    let product = case.graph.matmul(x, w).unwrap();
    finish(&mut case, product);
    let (image, filters) = (case.input(&[2, 8, 9, 40]), case.weight(&[32, 2, 1, 40]));
    case.add(Op::Conv { window: window(&[(1, 1, 1, 0), (1, 1, 0, 0)]), groups: 1 }, &[image, filters]);
    assert_ran(&case.check_on_tensor_cores(|device| device.multiprocessors = 1), "splitting into terms");
}

#[test]
fn terms_lose_nothing_that_f32_holds() {
    let mut case = Case::new();
    case.tolerance = 0.0;
    // Each column picks one element of a row, and the first rows have the extremes.
    let mut values: Vec<_> = case.random(DType::F32, &[128, 32]).scalars().map(|value| value.to_f64() as f32).collect();
    for (row, odd) in
        [f32::MAX, f32::from_bits(1), 1.234_567e-37, f32::INFINITY, f32::NAN, 16_777_215.0].into_iter().enumerate()
    {
        values[row * 33] = odd;
    }
    let x = case.given(Tensor::new(&[128, 32], values).unwrap(), &[]);
    let picks = (0..32 * 32).map(|at| if at % 32 == at / 32 * 5 % 32 { 1f32 } else { 0.0 });
    let picks = case.given(Tensor::new(&[32, 32], picks.collect()).unwrap(), &[]);
    let picks = case.graph.transpose(picks, &[1, 0]).unwrap();
    case.add(Op::MatMul, &[x, picks]);
    let reports = case.check_on_tensor_cores(|device| device.multiprocessors = 1);
    assert_ran(&reports, "splitting into terms");
    assert_ran(&reports, "in three terms");
}

#[test]
fn a_part_of_the_depth_in_terms_is_computed_again_where_it_is_not_finite() {
    let mut case = Case::new();
    (case.tolerance, case.is_relative) = (1e-4, true);
    // The edges are ragged, so threads share the last row and the last column.
    let mut values: Vec<_> = case.random(DType::F32, &[2, 19, 500]).scalars().map(|x| x.to_f64() as f32).collect();
    for (at, odd) in [(3, f32::INFINITY), (500 + 499, 1e35), (37 * 500 + 300, f32::NEG_INFINITY), (20 * 500, f32::NAN)]
    {
        values[at] = odd;
    }
    let (x, w) = (case.given(Tensor::new(&[2, 19, 500], values).unwrap(), &[]), case.input(&[2, 21, 500]));
    let w = case.graph.transpose(w, &[0, 2, 1]).unwrap();
    case.add(Op::MatMul, &[x, w]);
    assert_ran(&case.check_on_tensor_cores(|_| ()), "in three terms, split in depth");
}

#[test]
fn some_columns_of_a_weight() {
    let mut case = case_in(Precision::F16);
    let (x, whole) = (inner(&mut case, &[130, 24], &[]), case.weight(&[24, 300]));
    let w = case.graph.apply(Op::Slice { axis: 1, start: 7.into(), len: 32.into(), step: 1 }, &[whole]).unwrap();
    case.add(Op::MatMul, &[x, w]);
    check(&case, 1);
}
