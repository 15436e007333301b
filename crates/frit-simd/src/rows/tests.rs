use frit_ir::{Op, Reduction, Scalar, Tensor, Unary};
use rand::Rng;

use super::*;
use crate::strided::{Random, Strided, assert_close, evaluate, launch};
use crate::{Isa, Kernel};

const SHAPES: [&[usize]; 10] =
    [&[1], &[4999], &[0, 3], &[7, 1], &[5, 17], &[300, 3], &[37, 131], &[2, 3, 600], &[6, 2, 2, 3], &[3, 19, 2, 70]];
const FLOATS: [DType; 7] = [DType::F32, DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16, DType::F64];
const OTHERS: [DType; 5] = [DType::Bool, DType::I8, DType::I32, DType::I64, DType::U64];
const KINDS: [Reduction; 5] = [Reduction::Sum, Reduction::Mean, Reduction::Product, Reduction::Max, Reduction::Min];

/// A random instruction set, and a tensor with one of its axes.
struct Case {
    random: Random,
    isa: Isa,
    x: Tensor,
    axis: usize,
}

impl Case {
    fn for_each(dtypes: &[DType], mut test: impl FnMut(&mut Self)) {
        let mut case = Self { random: Random::new(), isa: Isa::best(), x: Tensor::scalar(0), axis: 0 };
        for shape in SHAPES.repeat(40) {
            let dtype = case.random.pick(dtypes);
            (case.isa, case.x) = (case.random.pick(&Isa::for_tests()), case.random.tensor(dtype, shape));
            case.axis = case.random.0.random_range(0..=shape.len()).min(shape.len() - 1);
            test(&mut case);
        }
    }

    fn axes(&mut self) -> Vec<usize> {
        (0..self.x.rank()).filter(|&axis| axis == self.axis || self.random.0.random_bool(0.25)).collect()
    }

    /// Now and then, puts a few of these values into `x`.
    fn sprinkle(&mut self, values: &[f64]) {
        let (dtype, count) = (self.x.dtype(), self.x.count());
        for _ in 0..self.random.pick(&[0, 0, 1, 9]).min(count) {
            let at = self.random.0.random_range(0..count) * dtype.size();
            Scalar::from_f64(dtype, self.random.pick(values)).write(&mut self.x.bytes_mut().unwrap()[at..]);
        }
    }

    /// Compares a kernel, built from the layouts and the thread count, with `op`. `scale` is the size of a typical term.
    fn check(&mut self, op: Op, scale: f64, build: impl Fn(Isa, &Layout, &Layout, usize) -> Box<dyn Kernel>) {
        let expected = evaluate(op.clone(), std::slice::from_ref(&self.x)).unwrap();
        let (input, output) = (self.random.place(&self.x), self.random.room_for(&expected));
        let layout = input.layout.clone();
        let actual = launch(&mut [input], &output, |threads| build(self.isa, &layout, &output.layout, threads));
        let error = tolerance(self.x.dtype());
        assert_close(
            &actual.unwrap(),
            &expected,
            error,
            error * scale,
            &(self.isa, op, &self.x, layout, &output.layout),
        );
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1.0 / 128.0,
        DType::F16 => 1.0 / 1024.0,
        DType::F32 => 3e-6,
        _ => 1e-13,
    }
}

fn check_reduce(case: &mut Case, kind: Reduction, axes: &[usize]) {
    let dtype = case.x.dtype();
    let terms: usize = axes.iter().map(|&axis| case.x.shape()[axis]).product();
    let scale = if kind == Reduction::Sum { 4.0 * (terms as f64).sqrt() } else { 1.0 };
    case.check(Op::Reduce { kind, axes: axes.to_vec() }, scale, |isa, input, output, threads| {
        let inputs = std::slice::from_ref(input);
        Box::new(Reduce::new(isa, kind, axes, &Expr::identity(dtype), inputs, output, threads).unwrap())
    });
}

/// A way to combine the case's type. For a product of floats, `x` is moved near one so that it stays finite.
fn reduction(case: &mut Case) -> Reduction {
    let (dtype, kind) = (case.x.dtype(), case.random.pick(&KINDS));
    if kind == Reduction::Product && dtype.is_float() {
        case.x = case.random.tensor_of(dtype, case.x.shape(), |random| random.0.random_range(0.98..1.02f64).into());
    }
    if dtype == DType::Bool { case.random.pick(&KINDS[3..]) } else { kind }
}

#[test]
fn reductions_match_the_reference() {
    for dtypes in [&FLOATS[..], &OTHERS] {
        Case::for_each(dtypes, |case| {
            let (kind, axes) = (reduction(case), case.axes());
            if kind != Reduction::Mean || !matches!(case.x.dtype(), DType::I64 | DType::U64) {
                case.sprinkle(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY]);
            }
            check_reduce(case, kind, &axes);
        });
    }
}

#[test]
fn long_reductions_are_cut_into_parts() {
    for (shape, axis, kind) in
        [([3, 40_001], 1, Reduction::Sum), ([2001, 70], 0, Reduction::Mean), ([1, 99_991], 1, Reduction::Min)]
    {
        let mut random = Random::new();
        let mut case = Case { isa: Isa::best(), x: random.tensor(DType::F32, &shape), axis, random };
        check_reduce(&mut case, kind, &[axis]);
    }
}

#[test]
fn scans_match_the_reference() {
    Case::for_each(&[&FLOATS[2..], &OTHERS].concat(), |case| {
        let (kind, axis, dtype) = (reduction(case), case.axis, case.x.dtype());
        let kind = if kind == Reduction::Mean { Reduction::Sum } else { kind };
        case.sprinkle(&[f64::NAN, f64::INFINITY]);
        case.check(Op::Scan { kind, axis }, 1.0, |isa, input, output, threads| {
            Box::new(Scan::new(isa, kind, axis, dtype, input, output, threads).unwrap())
        });
    });
}

#[test]
fn positions_of_extremes_match_the_reference() {
    Case::for_each(&[&FLOATS[2..], &OTHERS].concat(), |case| {
        let (axis, dtype, len) = (case.axis, case.x.dtype(), case.x.shape()[case.axis]);
        let (largest, last) = (case.random.0.random(), case.random.0.random());
        case.sprinkle(&[f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0]);
        let rank =
            |isa, input: &_, output: &_, threads| Rank::top(isa, axis, largest, dtype, input, output, threads).unwrap();
        let k = case.random.pick(&[0, 1, 2, 20, len]).min(len);
        case.check(Op::TopK { axis, k: k.into(), largest }, 0.0, |isa, input, output, threads| {
            Box::new(rank(isa, input, output, threads))
        });
        if len > 0 {
            case.check(Op::ArgReduce { axis, largest, last }, 0.0, |isa, input, output, threads| {
                Box::new(rank(isa, input, output, threads).preferring_nan(last))
            });
        }
    });
}

#[test]
fn softmax_matches_the_reference() {
    Case::for_each(&FLOATS, |case| {
        let (axis, dtype, log) = (case.axis, case.x.dtype(), case.random.0.random());
        case.sprinkle(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY, f64::NEG_INFINITY, -1e4, 1e4]);
        case.check(Op::Softmax { axis, log }, if log { 1.0 } else { 1e-4 }, |isa, input, output, threads| {
            softmax(isa, axis, log, dtype, input, output, threads).unwrap()
        });
    });
}

#[test]
fn normalization_matches_the_reference() {
    Case::for_each(&FLOATS, |case| {
        let (axes, center, dtype, shape) = (case.axes(), case.random.0.random(), case.x.dtype(), case.x.shape());
        let form = case.random.0.random_range(0..4);
        let epilogue = Expr::build(&[dtype; 3], |e, x| match form {
            0 => Ok(x[0]),
            1 => e.mul(x[1], x[0]),
            2 => e.mul(x[0], x[1]).and_then(|y| e.add(y, x[2])),
            _ => e.add(x[0], x[2]).and_then(|y| e.unary(Unary::Tanh, y)),
        })
        .unwrap();
        let (mut vector, varies) = (vec![1; shape.len()], case.random.pick(&[0, shape.len() - 1, shape.len() - 1]));
        vector[varies] = shape[varies];
        let [scale, bias] = [(); 2].map(|()| case.random.tensor(dtype, &vector));
        let op = Op::Normalize { axes: axes.clone(), epsilon: 1e-2f32.into(), center };
        let normalized = evaluate(op, std::slice::from_ref(&case.x)).unwrap();
        let expected = evaluate(Op::Map(epilogue.clone()), &[normalized, scale.clone(), bias.clone()]).unwrap();

        let mut inputs = [&case.x, &scale, &bias].map(|tensor| case.random.place(tensor));
        let ([input, operands @ ..], output) =
            (&inputs.each_ref().map(|input| input.broadcast(shape)), case.random.room_for(&expected));
        let job = Normalization {
            dtype,
            input,
            axes: &axes,
            epsilon: 1e-2,
            center,
            epilogue: &epilogue,
            operands,
            output: &output.layout,
        };
        let actual = launch(&mut inputs, &output, |threads| normalize(case.isa, &job, threads).unwrap()).unwrap();
        assert_close(&actual, &expected, tolerance(dtype), 16.0 * tolerance(dtype), &(case.isa, job));
    });
}

#[test]
fn offsets_outliers_and_constant_rows_are_normalized_accurately() {
    const LEN: usize = 771;
    let rows: [fn(usize) -> f32; 10] = [
        |_| 0.1,
        |_| 1000.1,
        |_| -3e38,
        |_| 1e-25,
        |_| 0.0,
        |at| 4096.3 + (at % 7) as f32 / 64.0,
        |at| 1e7 + (at % 3) as f32,
        |at| if at == 0 { 1e25 } else { (at % 5) as f32 },
        |at| if at == 9 { f32::NAN } else { 1.0 },
        |at| (at % 11) as f32 - 4.3,
    ];
    let shape = [rows.len(), LEN];
    let x = Tensor::new(&shape, rows.iter().flat_map(|row| (0..LEN).map(row)).collect()).unwrap();
    let layouts = [Layout::dense(&shape), Layout { shape: shape.to_vec(), strides: vec![1, rows.len() as isize] }];
    for (layout, center) in layouts.iter().flat_map(|layout| [(layout, true), (layout, false)]) {
        let op = Op::Normalize { axes: vec![1], epsilon: 1e-12f32.into(), center };
        let (expected, epilogue) = (evaluate(op, std::slice::from_ref(&x)).unwrap(), &Expr::identity(DType::F32));
        let (dtype, axes, input, output) = (DType::F32, &[1], layout, layout);
        let job = Normalization { dtype, input, axes, epsilon: 1e-12, center, epilogue, operands: &[], output };
        for isa in Isa::for_tests() {
            let (input, output) = (Strided::holding(&x, layout.clone()), Strided::empty(dtype, layout.clone()));
            let actual = launch(&mut [input], &output, |threads| normalize(isa, &job, threads).unwrap()).unwrap();
            assert_close(&actual, &expected, 3e-6, 1e-6, &(isa, job));
            assert!(!center || actual.values::<f32>().unwrap()[..5 * LEN].iter().all(|&value| value == 0.0), "{isa}");
        }
    }
}
