use frit_compiler::Precision;
use frit_ir::quant::{FORMATS, QuantFormat};
use frit_ir::{Binary, DType, Encoding, Linear, Op, Tensor, Unary, Value};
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
        let product = case.graph.quantized_matmul(x, (blocks, format), None, false).unwrap();
        let rows = case.graph.dequantize(blocks, format).and_then(|table| case.graph.gather(table, ids, 0)).unwrap();
        [product, rows].into_iter().for_each(|value| case.output(value));
    }
    assert_ran(&case.check(), "q4_k and q5_k matrix-vector");
}

/// A product by 4-bit weights with zero points and scales of their own, and an epilogue.
fn with_a_grid(rows: &[usize], open: &[usize]) -> Case {
    let (mut case, format) = (Case::new(), QuantFormat::named("u4").unwrap());
    let (x, blocks) = (case.open(DType::F32, &[rows, &[96]].concat(), open), blocks(&mut case, format, [38, 96]));
    let grid = [case.weight(&[38, 1]), case.weight(&[38, 4])];
    let product = case.graph.quantized_matmul(x, (blocks, format), Some(grid), false).unwrap();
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

/// A stack of matrices in a block format, or in a float type.
fn stored(case: &mut Case, name: &str, shape: &[usize]) -> (Encoding, Value) {
    let dtype = [DType::F32, DType::F16, DType::BF16].into_iter().find(|dtype| dtype.name() == name);
    let floats = case.random(dtype.unwrap_or(DType::F32), shape);
    let Ok(format) = QuantFormat::named(name) else { return (Encoding::Floats, case.graph.constant(floats).unwrap()) };
    let mut shape = shape.to_vec();
    shape.last_mut().into_iter().for_each(|row| *row = *row / format.block() * format.bytes());
    let mut bytes = vec![0; shape.iter().product()];
    format.encode(&floats.values().unwrap(), &mut bytes);
    (Encoding::Blocks(format), case.graph.constant(Tensor::new(&shape, bytes).unwrap()).unwrap())
}

/// A decoder's layers: a norm before three matrices with a bias, a norm before a gate, and a residual.
fn decoder_layers(rows: usize, depth: usize, formats: [&str; 3], allows_int8: bool) -> Case {
    let mut case = Case::new();
    let x = case.input(&[rows, depth]);
    let project = |case: &mut Case, x, format, columns| {
        let (encoding, weights) = stored(case, format, &[columns, depth]);
        case.graph.linear(Linear { allows_int8, ..Linear::new(encoding) }, x, &[weights]).unwrap()
    };
    let [first, second] = [0.1f32, 0.2].map(|epsilon| {
        let (gain, norm) =
            (case.weight(&[depth]), Op::Normalize { axes: vec![1], epsilon: epsilon.into(), center: false });
        case.graph.apply(norm, &[x]).and_then(|x| case.graph.binary(Binary::Mul, x, gain)).unwrap()
    });
    for (format, columns) in formats.into_iter().zip([22, 8, 5]) {
        let (product, bias) = (project(&mut case, first, format, columns), case.weight(&[columns]));
        let sum = case.graph.binary(Binary::Add, product, bias).unwrap();
        case.output(sum);
    }
    let [gate, up] = [0, 2].map(|at| project(&mut case, second, formats[at], 10));
    let gated = case.graph.unary(Unary::Silu, gate).and_then(|gate| case.graph.binary(Binary::Mul, gate, up)).unwrap();
    let (product, residual) = (project(&mut case, x, formats[1], 24), case.input(&[rows, 24]));
    let sum = case.graph.binary(Binary::Add, product, residual).unwrap();
    [gated, sum].into_iter().for_each(|value| case.output(value));
    case
}

#[test]
fn fused_layers_take_any_number_of_rows() {
    for (rows, depth, formats, words) in [
        (1, 1280, ["q4_k", "q4_k", "q6_k"], "q4_k and q6_k matrix-vector"),
        (3, 37, ["f32", "bf16", "f16"], "4 by 4 sums"),
        (11, 2600, ["bf16", "f16", "bf16"], "8 by 4 sums"),
        (35, 96, ["q5_0", "f16", "q8_0"], "decoding q5_0 weights"),
    ] {
        assert_ran(&decoder_layers(rows, depth, formats, false).check(), words);
    }
    decoder_layers(2, 64, ["q4_1", "f32", "iq4_nl"], false).check_as(|device| device.subgroup = 1);
    let mut case = decoder_layers(40, 64, ["q4_0", "bf16", "q4_0"], true);
    case.tolerance = 2e-2;
    case.check_on_tensor_cores(|_| ());
}

#[test]
fn a_few_rows_take_tensor_cores_where_no_precision_is_lost() {
    assert_ran(&decoder_layers(5, 544, ["bf16"; 3], false).check_on_tensor_cores(|_| ()), "32 sums, on tensor cores");
    let reports = decoder_layers(5, 1600, ["bf16"; 3], false).check_on_tensor_cores(|_| ());
    assert_ran(&reports, "by bulk copies");
    let mut case = decoder_layers(11, 96, ["q4_0", "f16", "q8_0"], true);
    case.tolerance = 2e-2;
    assert_ran(&case.check_on_tensor_cores(|_| ()), "32 sums, on tensor cores");
}

#[test]
fn each_row_takes_its_own_expert() {
    let mut case = Case::new();
    let (x, picks) = (case.input(&[5, 64]), case.given(Tensor::vector(vec![2i32, 0, -1, 1, 1]), &[]));
    for format in ["q5_1", "bf16"] {
        let (encoding, weights) = stored(&mut case, format, &[3, 7, 64]);
        case.add(Op::Linear(Linear { has_experts: true, ..Linear::new(encoding) }), &[x, weights, picks]);
    }
    case.check();
}

#[test]
fn weights_beyond_a_kernels_reach_are_read_on_the_host_as_they_were_stored() {
    let mut case = Case::new();
    let (x, (encoding, weights)) = (case.input(&[1, 256]), stored(&mut case, "q4_k", &[64, 256]));
    case.add(Op::Linear(Linear::new(encoding)), &[x, weights]);
    case.may_fall_back = true;
    case.check_as(|device| device.range_bytes = 4096);
}
