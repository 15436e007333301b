use frit_compiler::Precision;
use frit_ir::quant::{FORMATS, QuantFormat};
use frit_ir::{DType, Tensor, Unary, Value};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::harness::{Case, assert_ran};

/// A constant of `[rows, k]` weights of moderate size.
fn blocks(case: &mut Case, format: &QuantFormat, [rows, k]: [usize; 2]) -> Value {
    let (mut rng, mut bytes, mut weights) = (SmallRng::seed_from_u64(1), Vec::new(), vec![0.0f32; format.block()]);
    while bytes.len() < rows * k / format.block() * format.bytes() {
        let block: Vec<u8> = (0..format.bytes()).map(|_| rng.random()).collect();
        format.decode(&block, &mut weights);
        if weights.iter().all(|weight| weight.abs() < 256.0) {
            bytes.extend(block);
        }
    }
    case.graph.constant(Tensor::new(&[rows, bytes.len() / rows], bytes).unwrap()).unwrap()
}

#[test]
fn every_format_is_multiplied_and_gathered_as_it_is_stored() {
    let mut case = Case::new();
    let (x, ids) = (case.input(&[3, 512]), case.indices(&[2], 5));
    for format in FORMATS {
        let blocks = blocks(&mut case, format, [5, 512]);
        let product = case.graph.quantized_matmul(x, blocks, format, None).unwrap();
        let rows = case.graph.dequantize(blocks, format).and_then(|table| case.graph.gather(table, ids, 0)).unwrap();
        [product, rows].into_iter().for_each(|value| case.output(value));
    }
    assert_ran(&case.check(), "q4_k matrix-vector");
}

/// A product by 4-bit weights with zero points and scales of their own, and an epilogue.
fn with_a_grid(rows: &[usize], open: &[usize]) -> Case {
    let (mut case, format) = (Case::new(), QuantFormat::named("u4").unwrap());
    let (x, blocks) = (case.open(DType::F32, &[rows, &[96]].concat(), open), blocks(&mut case, format, [38, 96]));
    let grid = [case.weight(&[38, 1]), case.weight(&[38, 4])];
    let product = case.graph.quantized_matmul(x, blocks, format, Some(grid)).unwrap();
    let result = case.graph.unary(Unary::Abs, product).unwrap();
    case.output(result);
    case
}

#[test]
fn many_rows_take_the_ordinary_gemm() {
    assert_ran(&with_a_grid(&[1, 2], &[1]).check(), "matrix-vector");
    assert_ran(&with_a_grid(&[2, 35], &[1]).check(), "tiles");
    let mut case = with_a_grid(&[70], &[]);
    (case.precision, case.tolerance) = (Precision::F16, 5e-3);
    case.check_on_tensor_cores(|_| ());
}
