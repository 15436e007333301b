use frit_compiler::Precision;
use frit_ir::{DType, HeadTransform, Op, PAGE, Pairing, Tensor, Value};

use crate::harness::{Case, assert_ran};

const PAGES: usize = 11;

fn numbers(case: &mut Case, numbers: impl IntoIterator<Item = i32>) -> Value {
    case.given(Tensor::vector(numbers.into_iter().collect()), &[])
}

/// With a pairing, heads are normalized too, and all but their last four elements are turned.
fn transform(case: &mut Case, pairing: Option<Pairing>, [tokens, width]: [usize; 2]) -> (HeadTransform, Vec<Value>) {
    let shapes = [&[width][..], &[tokens, width / 2 - 2], &[tokens, width / 2 - 2]];
    let operands = pairing.iter().flat_map(|_| shapes).map(|shape| case.input(shape)).collect();
    (HeadTransform { norm: pairing.map(|_| 0.01f32.into()), rotation: pairing }, operands)
}

/// Page 0 is full of NaN, and the table lists it only last.
fn attention(
    dtype: DType,
    [heads, group, width]: [usize; 3],
    pairing: Option<Pairing>,
    entries: i32,
    ranges: &[(i32, i32)],
) -> Case {
    let mut case = Case::new();
    let mut cache = case.random(dtype, &[PAGES, heads, 2, PAGE * width]);
    cache.bytes_mut().unwrap()[..heads * 2 * PAGE * width * dtype.size()].fill(0xff);
    let (cache, queries) = (case.given(cache, &[]), case.input(&[ranges.len(), heads * group, width]));
    let table = numbers(&mut case, (1..entries).map(|at| at * 7 % (PAGES as i32 - 1) + 1).chain([0]));
    let bounds = [
        numbers(&mut case, ranges.iter().map(|range| range.0)),
        numbers(&mut case, ranges.iter().map(|range| range.1)),
    ];
    let (transform, operands) = transform(&mut case, pairing, [ranges.len(), width]);
    case.add(
        Op::PagedAttention { scale: 0.7f32.into(), transform },
        &[&[cache, queries, table], &bounds[..], &operands].concat(),
    );
    case
}

#[test]
fn a_few_tokens_read_their_own_pages() {
    let ragged = [(-3, 300), (250, 257), (7, 7), (9, 4), (31, 33), (300, 2000)];
    assert_ran(&attention(DType::F16, [2, 2, 64], Some(Pairing::Halves), 11, &ragged).check(), "paged attention");
    attention(DType::BF16, [3, 1, 6], None, 11, &ragged).check_as(|device| device.subgroup = 1);
    assert_ran(&attention(DType::F32, [1, 3, 40], Some(Pairing::Neighbors), 40, &[(5, 1203)]).check(), "keys split");
}

#[test]
fn a_prompt_takes_flash_attention() {
    let ranges: Vec<_> = (20..85).map(|end| (end - 19, end)).chain([(0, 0), (100, 155)]).collect();
    assert_ran(&attention(DType::F32, [2, 2, 12], Some(Pairing::Halves), 6, &ranges).check(), "gathering pages");
    let mut case = attention(DType::BF16, [1, 2, 32], None, 6, &ranges);
    (case.precision, case.tolerance) = (Precision::Bf16, 2e-2);
    case.check_on_tensor_cores(|_| ());
}

#[test]
fn keys_and_values_go_to_their_slots() {
    for (dtype, width, pairing) in
        [(DType::F32, 40, Some(Pairing::Halves)), (DType::F32, 300, Some(Pairing::Neighbors)), (DType::F16, 6, None)]
    {
        let mut case = Case::new();
        let cache = case.open(dtype, &[3, 2, 2, PAGE * width], &[0]);
        let [keys, values] = [(); 2].map(|()| case.input(&[5, 2, width]));
        let (slots, (transform, operands)) =
            (numbers(&mut case, [95, 0, 31, 32, 33]), transform(&mut case, pairing, [5, width]));
        case.add(Op::WritePages(transform), &[&[cache, keys, values, slots], &operands[..]].concat());
        case.check();
    }
}
