//! 8-bit floats: their conversions on any GPU, and their matmuls on tensor cores.

use frit_compiler::Precision;
use frit_ir::{DType, Limits, Op, Scalar, Tensor, Value};

use crate::harness::{Case, assert_ran};

const FORMATS: [(DType, f64); 2] = [(DType::F8E4M3Fn, 448.0), (DType::F8E5M2, 57344.0)];

/// As `QuantizeLinear` spells it.
fn quantized(case: &mut Case, x: Value, (dtype, largest): (DType, f64), scale: f64) -> Value {
    let codes = case.graph.map(&[x], |e, args| {
        let steps = e.div(args[0], scale).and_then(|steps| e.add(steps, 0.0))?;
        e.min(steps, largest).and_then(|below| e.max(below, -largest)).map(|within| e.cast(within, dtype))
    });
    codes.unwrap()
}

fn conversions(scale: f64) -> Case {
    let mut case = Case::new();
    case.tolerance = 0.0;
    for format @ (dtype, _) in FORMATS {
        let codes =
            Tensor::from_fn(dtype, &[256], &Limits::default(), |at| Ok(Scalar::from_bits(dtype, at as u64))).unwrap();
        // Each code, the tie after it, and that one's neighbors.
        let around = |at: usize| {
            let [own, next] = [at, at + 1].map(|at| codes.get(at).to_f64() as f32);
            let tie = if next.is_finite() {
                own.midpoint(next)
            } else {
                own + (own - codes.get(at - 1).to_f64() as f32) / 2.0
            };
            [own, tie, tie.next_down(), tie.next_up()]
        };
        let extremes = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, -1e30, 1e-30];
        let values = Vec::from_iter((0..255).flat_map(around).chain(extremes));
        for factor in [1.0, scale] {
            let x = Tensor::vector(values.iter().map(|&value| value * factor as f32).collect());
            let x = case.given(x, &[]);
            let narrow =
                if factor == 1.0 { case.graph.cast(x, dtype).unwrap() } else { quantized(&mut case, x, format, scale) };
            let wide = case.graph.cast(narrow, DType::F32).unwrap();
            case.output(wide);
        }
        let codes = case.given(codes, &[]);
        for to in [DType::F32, DType::F16, DType::I32, DType::Bool] {
            let wide = case.graph.cast(codes, to).unwrap();
            case.output(wide);
        }
    }
    case
}

#[test]
fn conversions_round_ties_to_even_and_keep_nan() {
    conversions(0.25).check();
    // Only NVIDIA's division is exact.
    conversions(0.047).check_on_tensor_cores(|_| ());
}

fn products(precision: Precision, shapes: &[[usize; 3]]) -> Case {
    let mut case = Case::new();
    (case.precision, case.tolerance) = (precision, if precision == Precision::F32 { 2e-5 } else { 2e-3 });
    for (&[rows, depth, columns], format) in shapes.iter().zip(FORMATS.into_iter().cycle()) {
        let x = case.input(&[1, rows, depth]);
        let x = quantized(&mut case, x, format, 1.0 / 256.0);
        let x = case.graph.map(&[x], |e, args| {
            let steps = e.cast(args[0], DType::F32);
            e.mul(steps, 0.004)
        });
        let (w, scales) = (case.random(DType::F8E4M3Fn, &[depth, columns]), case.weight(&[1, columns]));
        let w = case.graph.constant(w).and_then(|w| case.graph.cast(w, DType::F32)).unwrap();
        let w = case.graph.map(&[w, scales], |e, args| e.mul(args[0], args[1])).unwrap();
        let y = case.graph.matmul(x.unwrap(), w).unwrap();
        case.output(y);
    }
    case
}

#[test]
fn matmuls_take_the_codes_where_the_precision_allows() {
    let case = products(Precision::F16, &[[130, 272, 64], [20, 45, 24], [3, 48, 10]]);
    let reports = case.check_on_tensor_cores(|device| device.multiprocessors = 1);
    ["bulk copies", "tensor cores", "direct"].into_iter().for_each(|words| assert_ran(&reports, words));
    assert_eq!(reports[0].steps.iter().filter(|step| step.operation.starts_with("fp8_matmul")).count(), 3);

    let reports = products(Precision::F32, &[[3, 48, 10]]).check_on_tensor_cores(|_| ());
    assert!(!reports[0].steps.iter().any(|step| step.operation.starts_with("fp8_matmul")));
}

#[test]
fn a_model_in_f16_takes_the_codes_unless_dequantizing_may_overflow() {
    for (scale, takes_codes) in [(0.25, true), (4.0, false)] {
        let mut case = Case::new();
        (case.precision, case.tolerance) = (Precision::F16, 2e-3);
        let code = |at| Ok(Scalar::from_f64(DType::F8E5M2, if at == 0 { 57344.0 } else { (at % 5) as f64 }));
        let x = case.given(Tensor::from_fn(DType::F8E5M2, &[2, 16], &Limits::default(), code).unwrap(), &[]);
        let w = case.random(DType::F8E4M3Fn, &[16, 8]);
        let factors = [(x, scale), (case.graph.constant(w).unwrap(), 0.01)].map(|(codes, scale)| {
            let floats = case.graph.map(&[codes], |e, args| {
                let steps = e.cast(args[0], DType::F32);
                e.mul(steps, scale).map(|wide| e.cast(wide, DType::F16))
            });
            floats.unwrap()
        });
        case.add(Op::MatMul, &factors);
        let reports = case.check_on_tensor_cores(|_| ());
        assert_eq!(reports[0].steps.iter().any(|step| step.operation.starts_with("fp8_matmul")), takes_codes);
    }
}
