use std::sync::Arc;

use frit_ir::quant::{FORMATS, QuantFormat};
use frit_ir::{DType, Encoding, Expr, Limits, Op, Sizes, Tensor, Unary, eval};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{Launch, ThreadPool};

/// Rows that rounding to 8 bits leaves as they are.
fn exact_rows(rng: &mut SmallRng, [rows, depth]: [usize; 2]) -> Tensor {
    let unit = |_| {
        let (scale, extreme) = (2f32.powi(rng.random_range(-9..-5)), rng.random_range(0..UNIT));
        let level = |at| if at == extreme { -127 } else { rng.random_range(-127..=127) };
        (0..UNIT).map(level).map(|level| level as f32 * scale).collect::<Vec<_>>()
    };
    Tensor::new(&[rows, depth], (0..rows * depth / UNIT).flat_map(unit).collect()).unwrap()
}

/// Blocks with any bits, whose weights are of moderate size.
fn random_blocks(rng: &mut SmallRng, format: &QuantFormat, shape: &[usize]) -> Tensor {
    let (mut bytes, mut weights) = (Vec::new(), vec![0.0f32; format.block()]);
    while bytes.len() < shape.iter().product::<usize>() / format.block() * format.bytes() {
        let block: Vec<u8> = (0..format.bytes()).map(|_| rng.random()).collect();
        format.decode(&block, &mut weights);
        if weights.iter().all(|weight| weight.abs() < 256.0) {
            bytes.extend(block);
        }
    }
    let (depth, rows) = shape.split_last().unwrap();
    Tensor::new(&[rows, &[depth / format.block() * format.bytes()]].concat(), bytes).unwrap()
}

fn run(isa: Isa, settings: &Linear, inputs: &[Tensor], threads: usize) -> Result<Vec<f32>, Fault> {
    let (operands, pool) = (settings.operands(inputs).unwrap(), ThreadPool::shared(1));
    let (&[rows, depth], mut columns) = (operands.x.shape(), 0) else { unreachable!() };
    let pack = |matrix: &frit_ir::Matrix<&Tensor>| {
        let (stored, bytes) = (matrix.weights.shape(), matrix.weights.bytes());
        let shape = [if settings.has_experts { stored[0] } else { 1 }, stored[stored.len() - 2], depth];
        columns = shape[1] + if settings.gate.is_some() { 0 } else { columns };
        let Some(format) = matrix.encoding.format() else {
            let paneling = Paneling::new(shape);
            return Weights::Floats(paneling, Storage::Bf16, paneling.interleave(bytes, 2, pool).unwrap().into());
        };
        let plan = QuantizedPlan::new(isa, format, shape, settings.allows_int8).unwrap();
        let interleave = |x: &Tensor| (Arc::new(plan.paneling.interleave(x.bytes(), 4, pool).unwrap()), x.shape()[1]);
        let (packed, grid) = (plan.pack(bytes, pool).unwrap(), matrix.grid.map(|grid| grid.map(interleave)));
        Weights::Quantized(QuantizedPanels::new(plan, packed.into(), grid).into())
    };
    let matrices: Vec<_> = operands.matrices.iter().map(pack).collect();
    let layouts = [&Layout::dense(&[rows, depth]), &Layout::dense(&[rows, columns])];
    let kernel = LinearKernel::new(isa, (settings, &matrices), layouts, Epilogue::none(isa), threads).unwrap();
    let mut out = vec![f32::NAN; rows * columns];
    let read = [operands.x].into_iter().chain(operands.gain).chain(operands.experts);
    let pointers: Vec<_> = read.map(|x| x.bytes().as_ptr().cast_mut()).chain([out.as_mut_ptr().cast()]).collect();
    // SAFETY: the operands are dense, with the shapes that the kernel was built for.
    unsafe { Launch::new(&kernel, &pointers, threads) }.unwrap().run().map(|()| out)
}

/// Compares with the reference interpreter, and gives the result on the machine's best instruction set.
#[track_caller]
fn check(settings: &Linear, inputs: &[Tensor], tolerance: f32) -> Vec<f32> {
    let op = Op::Linear(settings.clone());
    let wanted = eval::evaluate_op(&op, inputs, &mut Sizes::default(), &Limits::default()).unwrap();
    let wanted = wanted[0].values::<f32>().unwrap();
    let largest = wanted.iter().fold(0f32, |most, x| most.max(x.abs()));
    let mut results = Vec::from_iter(Isa::for_tests().into_iter().map(|isa| {
        let found = run(isa, settings, inputs, 3).unwrap();
        for (at, (a, b)) in found.iter().zip(wanted.iter()).enumerate() {
            assert!(
                (a - b).abs() <= tolerance * largest || a.is_nan() && b.is_nan(),
                "{isa} {op}: {a} at {at}, not {b}"
            );
        }
        found
    }));
    results.swap_remove(0)
}

#[test]
fn every_format_is_exact_and_a_row_does_not_depend_on_the_others() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for format in FORMATS.iter().filter(|format| format.dot_type() == DType::I8) {
        let (x, blocks) = (exact_rows(rng, [10, 768]), random_blocks(rng, format, &[37, 768]));
        let first = Tensor::from_bytes(DType::F32, &[1, 768], &x.bytes()[..4 * 768]).unwrap();
        for allows_int8 in [false, true] {
            let settings = Linear { allows_int8, ..Linear::new(Encoding::Blocks(format)) };
            let [all, alone] = [&x, &first].map(|x| check(&settings, &[x.clone(), blocks.clone()], 1e-5));
            assert_eq!(all[..37], alone, "{format}");
        }
    }
}

#[test]
fn the_largest_levels_do_not_saturate() {
    for (name, byte) in [("u2", 0xff), ("u4", 0xff), ("u8", 0xff), ("u8", 0), ("q5_1", 0xff), ("q6_k", 0xff)] {
        let format = QuantFormat::named(name).unwrap();
        let mut block: Vec<u8> = vec![byte; format.bytes()];
        // Scales of 1, and an offset of 0.
        match name {
            "q5_1" => block[..4].copy_from_slice(&[0, 0x3c, 0, 0]),
            "q6_k" => block[208..].copy_from_slice(&[0, 0x3c]),
            _ => {}
        }
        let row = block.repeat(256 / format.block());
        let inputs =
            [Tensor::new(&[9, 256], vec![-1f32; 9 * 256]).unwrap(), Tensor::new(&[1, row.len()], row).unwrap()];
        let (settings, mut weights) =
            (Linear { allows_int8: true, ..Linear::new(Encoding::Blocks(format)) }, [0.0; 256]);
        format.decode(inputs[1].bytes(), &mut weights);
        for isa in Isa::for_tests() {
            let found = run(isa, &settings, &inputs, 3).unwrap();
            assert!(found.iter().all(|sum| (sum + weights.iter().sum::<f32>()).abs() < 0.1), "{isa} {name}: {found:?}");
        }
    }
}

#[test]
fn zero_points_and_scales_may_lie_beside_the_quants() {
    let rng = &mut SmallRng::seed_from_u64(2);
    for (name, groups) in [("u2", [12, 12]), ("u4", [1, 3]), ("u8", [6, 1])] {
        let format = QuantFormat::named(name).unwrap();
        let mut inputs = vec![exact_rows(rng, [5, 192]), random_blocks(rng, format, &[19, 192])];
        let grid = |groups| Tensor::new(&[19, groups], Vec::from_iter((0..19 * groups).map(|_| rng.random::<f32>())));
        inputs.extend(groups.map(grid).map(Result::unwrap));
        check(&Linear { allows_int8: true, ..Linear::new(Encoding::Grid(format)) }, &inputs, 1e-5);
    }
}

#[test]
fn experts_gates_and_norms_combine() {
    let rng = &mut SmallRng::seed_from_u64(3);
    let formats = ["q4_0", "q8_0"].map(|name| QuantFormat::named(name).unwrap());
    let gate = Expr::build(&[DType::F32; 2], |e, args| e.unary(Unary::Tanh, args[0]).and_then(|x| e.add(x, args[1])));
    for (rows, allows_int8) in [(1, true), (7, false), (300, true)] {
        let experts =
            Vec::from_iter((0..rows).map(|row| if row < 200 && row % 4 > 0 { 2 } else { rng.random_range(-5..5) }));
        let mut inputs = vec![exact_rows(rng, [rows, 64])];
        inputs.extend(formats.map(|format| random_blocks(rng, format, &[5, 21, 64])));
        inputs.extend([Tensor::vector(vec![0.5f32; 64]), Tensor::vector(experts)]);
        let matrices = formats.map(Encoding::Blocks).to_vec();
        let mut settings = Linear { matrices, allows_int8, norm: Some(0.1f32.into()), gate: None, has_experts: true };
        check(&settings, &inputs, 1e-5);
        settings.gate = gate.clone().ok();
        check(&settings, &inputs, 1e-5);

        inputs[4] = Tensor::vector(vec![5; rows]);
        assert_eq!(run(Isa::best(), &settings, &inputs, 2), Err(Fault::IndexOutOfRange { index: 5, bound: 5 }));
    }
    let floats = exact_rows(rng, [3 * 37, 160]).reshaped(&[3, 40, 148]).unwrap().cast(DType::BF16, &Limits::default());
    let inputs =
        [exact_rows(rng, [37, 32]).reshaped(&[8, 148]).unwrap(), floats.unwrap(), Tensor::vector([2, 0].repeat(4))];
    check(&Linear { has_experts: true, ..Linear::new(Encoding::Floats) }, &inputs, 1e-5);
}

#[test]
fn activations_are_rounded_to_nearest_and_keep_nan() {
    let (rng, format) = (&mut SmallRng::seed_from_u64(4), QuantFormat::named("q4_k").unwrap());
    let mut x: Vec<f32> =
        (0..6 * 256).map(|at| rng.random_range(-1.0..1.0) * [1.0, 0.0, 1e-40][at / 256 % 3]).collect();
    x[3 * 256 + 7] = f32::NAN;
    let round = |unit: &[f32]| {
        let step = unit.iter().fold(f32::MIN_POSITIVE, |most, x| most.max(x.abs())) / 127.0;
        Vec::from_iter(unit.iter().map(|x| (x / step).round() * step))
    };
    let (rounded, blocks) = (x.chunks(UNIT).flat_map(round).collect(), random_blocks(rng, format, &[16, 256]));
    let [x, rounded] = [x, rounded].map(|x| [Tensor::new(&[6, 256], x).unwrap(), blocks.clone()]);
    let settings = Linear { allows_int8: true, ..Linear::new(Encoding::Blocks(format)) };
    let wanted = check(&settings, &rounded, 1e-5);
    // With no dot product of bytes, nothing is rounded.
    let layout = frit_ir::quant::Panels::new(format, 4, 1, 256).unwrap();
    for isa in
        Isa::for_tests().into_iter().filter(|&isa| crate::microkernel::blocks::Routines::find(isa, &layout).is_some())
    {
        let found = run(isa, &settings, &x, 1).unwrap();
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.01 || a.is_nan() && b.is_nan()), "{isa}");
    }
}
