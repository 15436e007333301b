//! Running error analysis: the reference interpreter's result for each element, and how far rounding may move it.
//!
//! The bound follows the model's own order of operations, and only the inputs that the element depends on. Arithmetic
//! that is exact adds nothing to it.

use frit_ir::{Binary, Graph, Instr, Limits, Op, Reduction, Scalar, Sizes, Tensor, Unary, eval};

/// The bound of an element that may be anything: it is near an overflow or a pole, or what it depends on may be skipped.
const ANYTHING: f64 = 1e100;
/// Integers add up exactly to this magnitude.
const EXACT_SUM: f64 = (1 << 24) as f64;
const NEAR_OVERFLOW: f64 = f32::MAX as f64 / 4.0;
/// A subnormal result may be flushed.
const UNDERFLOW: f64 = f32::MIN_POSITIVE as f64;
/// The relative error of one instruction, which is a few units in the last place on a GPU.
const INSTRUCTION: f64 = 4.0 * f32::EPSILON as f64;
/// The absolute error of an approximated function such as `tanh`.
const APPROXIMATION: f64 = 1e-6;

/// What a kernel may do beyond exact arithmetic.
#[derive(Clone, Copy)]
pub struct Allowance {
    /// The error of a sum, as a share of its terms' magnitudes.
    pub sum: f64,
    /// Whether zeros on the left of a matmul stand for a mask or a sparse matrix, whose terms may be skipped.
    pub skips_zeros: bool,
}

#[derive(Clone)]
pub struct Bounded {
    value: Tensor,
    errors: Vec<f64>,
}

impl Bounded {
    fn exact(value: Tensor) -> Self {
        Self { errors: vec![0.0; value.count()], value }
    }

    /// An `f64` tensor made from each element and its bound.
    fn map(&self, function: impl Fn(f64, f64) -> f64) -> Tensor {
        let elements = self.value.scalars().zip(&self.errors).map(|(value, &error)| function(value.to_f64(), error));
        Tensor::new(self.value.shape(), elements.collect()).unwrap()
    }

    /// The share of its elements whose bound says something.
    pub fn bounded_share(&self) -> f64 {
        self.errors.iter().filter(|&&error| error < ANYTHING).count() as f64 / self.errors.len() as f64
    }

    /// Describes the first element of `found` that is out of its bound. A NaN or an infinity must be the same.
    pub fn violation(&self, found: &Tensor) -> Option<String> {
        assert_eq!(found.shape(), self.value.shape());
        let mut elements = found.scalars().zip(self.value.scalars()).zip(&self.errors).enumerate();
        elements.find_map(|(position, ((found, wanted), &error))| {
            let (a, b) = (found.to_f64(), wanted.to_f64());
            let holds = error >= ANYTHING || a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= error;
            (!holds).then(|| format!("element {position} is {found}, not {wanted} within {error:.1e}"))
        })
    }
}

/// The graph's first output. Its sizes are numbers, and its maps have one instruction each.
pub fn evaluate(graph: &Graph, inputs: &[Tensor], allowance: Allowance) -> Bounded {
    let (mut values, mut inputs) = (Vec::<Bounded>::new(), inputs.iter());
    for node in graph.nodes() {
        if matches!(node.op, Op::Input(_)) {
            values.push(Bounded::exact(inputs.next().unwrap().clone()));
            continue;
        }
        let operands: Vec<_> = node.inputs.iter().map(|input| &values[input.index()]).collect();
        let value = apply(&node.op, operands.iter().map(|operand| operand.value.clone()));
        if operands.is_empty() || !value.dtype().is_float() {
            values.push(Bounded::exact(value));
            continue;
        }
        let errors = propagate(&node.op, &operands, &value, allowance).into_iter();
        values
            .push(Bounded { value, errors: errors.map(|error| if error < 1e50 { error } else { ANYTHING }).collect() });
    }
    values.swap_remove(graph.outputs()[0].value.index())
}

fn apply(op: &Op, inputs: impl IntoIterator<Item = Tensor>) -> Tensor {
    eval::evaluate_op(op, &Vec::from_iter(inputs), &mut Sizes::default(), &Limits::default()).unwrap().remove(0)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::to_f64).collect()
}

/// An element that is not finite makes the results that it reaches so too, and then they need no bound.
fn magnitude(value: f64, _: f64) -> f64 {
    if value.is_finite() { value.abs() } else { 0.0 }
}

fn is_inexact(value: f64, error: f64) -> f64 {
    f64::from(error > 0.0 || value.is_finite() && value.fract() != 0.0)
}

fn sum_error(magnitude: f64, is_inexact: bool, allowance: Allowance) -> f64 {
    match magnitude {
        NEAR_OVERFLOW.. => ANYTHING,
        _ if is_inexact || magnitude > EXACT_SUM => allowance.sum * magnitude + UNDERFLOW,
        _ => 0.0,
    }
}

fn propagate(op: &Op, operands: &[&Bounded], result: &Tensor, allowance: Allowance) -> Vec<f64> {
    // The same operator on something else in place of each float operand.
    let linear = |op: &Op, part: fn(f64, f64) -> f64| {
        let input = |x: &&Bounded| if x.value.dtype().is_float() { x.map(part) } else { x.value.clone() };
        numbers(&apply(op, operands.iter().map(input)))
    };
    let errors = |op: &Op| linear(op, |_, error| error);
    match op {
        Op::Map(expr) => elementwise(expr.instrs()[expr.result().index()].0, operands, result),
        Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => bilinear(op, operands[0], operands[1], allowance),
        Op::Softmax { axis, log: false } if axis + 1 == result.rank() => softmax(operands[0], result, allowance),
        Op::Reduce { kind: kind @ (Reduction::Sum | Reduction::Mean), .. }
        | Op::Pool { kind: kind @ Reduction::Sum, .. }
        | Op::Scatter { combine: Some(kind @ Reduction::Sum), .. } => {
            let sums = linear(op, magnitude).into_iter().zip(linear(op, is_inexact));
            let own = sums.map(|(sum, inexact)| sum_error(sum, inexact > 0.0 || *kind == Reduction::Mean, allowance));
            own.zip(errors(op)).map(|(own, inherited)| own + inherited).collect()
        }
        Op::Pool { kind: Reduction::Max, .. } | Op::Scatter { combine: Some(Reduction::Max), .. } => errors(op),
        Op::Gather(_) | Op::Concat(_) | Op::Pad { .. } => errors(op),
        _ if op.is_view() => errors(op),
        _ => panic!("there is no error bound for {op}"),
    }
}

fn bilinear(op: &Op, a: &Bounded, b: &Bounded, allowance: Allowance) -> Vec<f64> {
    let product =
        |left: fn(f64, f64) -> f64, right: fn(f64, f64) -> f64| numbers(&apply(op, [a.map(left), b.map(right)]));
    let magnitudes = product(magnitude, magnitude);
    // A product with factors that are all zero is not worth the time.
    let unless_zero = |left: fn(f64, f64) -> f64, right: fn(f64, f64) -> f64| {
        let is_zero = [a.map(left), b.map(right)].iter().any(|side| side.bytes().iter().all(|&byte| byte == 0));
        if is_zero { vec![0.0; magnitudes.len()] } else { product(left, right) }
    };
    let inexact = [unless_zero(is_inexact, magnitude), unless_zero(magnitude, is_inexact)];
    let inherited = [
        unless_zero(|_, error| error, |value, error| magnitude(value, error) + error),
        unless_zero(magnitude, |_, error| error),
    ];
    let may_skip = allowance.skips_zeros && *op == Op::MatMul;
    let skipped = may_skip.then(|| unless_zero(|a, _| f64::from(a == 0.0), |b, _| f64::from(!b.is_finite())));
    let error = |at: usize| match &skipped {
        Some(skipped) if skipped[at] > 0.0 => ANYTHING,
        _ => {
            let own = sum_error(magnitudes[at], inexact[0][at] + inexact[1][at] > 0.0, allowance);
            own + inherited[0][at] + inherited[1][at]
        }
    };
    (0..magnitudes.len()).map(error).collect()
}

/// The instruction's operands are the map's, in order.
fn elementwise(instr: Instr, operands: &[&Bounded], result: &Tensor) -> Vec<f64> {
    let spread = Op::Broadcast(result.shape().iter().map(|&length| length.into()).collect());
    let parts: [fn(f64, f64) -> f64; 2] = [|value, _| value, |_, error| error];
    let [values, errors] =
        parts.map(|part| operands.iter().map(|x| numbers(&apply(&spread, [x.map(part)]))).collect::<Vec<_>>());
    let last = operands.len() - 1;
    let function = |a: f64, b: f64| match instr {
        Instr::Unary(function, _) => eval::unary(function, a.into()).unwrap().to_f64(),
        Instr::Binary(function, ..) => eval::binary(function, a.into(), b.into()).unwrap().to_f64(),
        _ => a,
    };
    let error = |(at, rounded): (usize, f64)| {
        if let Instr::Select(..) = instr {
            return errors[if values[0][at] != 0.0 { 1 } else { 2 }][at];
        }
        let [(a, a_error), (b, b_error)] = [0, last].map(|operand| (values[operand][at], errors[operand][at]));
        let (center, has_pole) = (function(a, b), matches!(instr, Instr::Binary(Binary::Div, ..)) && b.abs() < b_error);
        if a_error.max(b_error) >= ANYTHING || has_pole || center.is_finite() && center.abs() > NEAR_OVERFLOW {
            return ANYTHING;
        }
        let corners = [(-1.0, -1.0), (-1.0, 1.0), (1.0, -1.0), (1.0, 1.0)];
        let inherited = corners.into_iter().map(|(i, j)| match function(a + i * a_error, b + j * b_error) {
            corner if corner == center || corner.is_nan() && center.is_nan() => 0.0,
            corner => (corner - center).abs().min(ANYTHING),
        });
        let inherited = inherited.fold(0.0, f64::max);
        match instr {
            _ if !center.is_finite() => inherited,
            Instr::Unary(Unary::Tanh | Unary::Erf | Unary::Sigmoid, _) => inherited + APPROXIMATION,
            Instr::Binary(Binary::Max | Binary::Min, ..) => inherited,
            Instr::Binary(Binary::Add | Binary::Sub | Binary::Mul, ..) | Instr::Cast(_)
                if inherited == 0.0 && center == rounded =>
            {
                0.0
            }
            _ => inherited + INSTRUCTION * center.abs() + UNDERFLOW,
        }
    };
    numbers(result).into_iter().enumerate().map(error).collect()
}

fn softmax(x: &Bounded, result: &Tensor, allowance: Allowance) -> Vec<f64> {
    let (width, scores, weights) = (result.shape()[result.rank() - 1], numbers(&x.value), numbers(result));
    let rows = scores.chunks(width).zip(x.errors.chunks(width)).zip(weights.chunks(width));
    let row = |((scores, errors), weights): ((&[f64], &[f64]), &[f64])| {
        let largest = scores.iter().copied().fold(f64::MIN, f64::max);
        // Subtracting the maximum and scaling the exponent both round at the size of the score.
        let moved = |sign: f64, at: usize| match scores[at] {
            f64::NEG_INFINITY => 0.0,
            score => (score - largest + sign * (errors[at] + INSTRUCTION * score.abs().max(largest.abs()))).exp(),
        };
        let [low, high] = [-1.0, 1.0].map(|sign| (0..width).map(|at| moved(sign, at)).sum::<f64>());
        let is_unbounded = errors.iter().any(|&error| error >= ANYTHING);
        let error = |(at, &weight): (usize, &f64)| match moved(1.0, at) {
            _ if is_unbounded => ANYTHING,
            raised if raised == 0.0 || weight.is_nan() => 0.0,
            raised => {
                let (most, least) = ((raised / low).min(1.0), (moved(-1.0, at) / high).max(0.0));
                (most - weight).max(weight - least) + allowance.sum * weight + UNDERFLOW
            }
        };
        weights.iter().enumerate().map(error).collect::<Vec<_>>()
    };
    rows.flat_map(row).collect()
}
