//! Recognizes activations and normalizations that exporters spell out.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use frit_ir::{Binary, DType, Expr, Graph, Op, Reduction, Result, Unary, Value};

use super::elementwise::{Single, Term};
use super::rewriter::Rewriter;

/// The coefficients of 1, x, x² and x³.
type Cubic = [f64; 4];

/// `x * sigmoid(x)` and both forms of GELU, with their factors in any order.
pub fn activation(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let Some(product @ Single::Binary(Binary::Mul | Binary::Div, ..)) = Single::from_node(op, inputs) else {
        return Ok(None);
    };
    if r.graph.dtype(inputs[0]) != DType::F32 {
        return Ok(None);
    }
    let (outer, scale) = match product.as_scaling() {
        Some((inner, scale)) => (Single::of(&r.graph, inner), scale),
        None => (Some(product), 1.0),
    };
    let Some(Single::Binary(Binary::Mul, Term::Value(a), Term::Value(b))) = outer else { return Ok(None) };
    // Each factor as it is, and with a number taken out of it.
    let forms =
        |factor| [Some((factor, 1.0)), Single::of(&r.graph, factor).and_then(Single::as_scaling)].into_iter().flatten();
    let pairs =
        [(a, b), (b, a)].into_iter().flat_map(|(a, b)| forms(a).flat_map(move |a| forms(b).map(move |b| (a, b))));
    let found = pairs.into_iter().find_map(|((x, first), (factor, second))| {
        let (function, own) = gate(&r.graph, factor, x)?;
        // Factors that are far from 1 would overflow or underflow on the way.
        let is_mild = [scale, first, second].iter().all(|factor| (0.25..=2.0).contains(&factor.abs()));
        (is_mild && scale * first * second == own).then_some((function, x))
    });
    let Some((function, x)) = found else { return Ok(None) };
    r.emit(Op::Map(Expr::build(&[DType::F32], |e, args| e.unary(function, args[0]))?), &[x]).map(Some)
}

/// The function `f` and the number `c` for which `f(x)` is `c * x * factor`.
fn gate(graph: &Graph, factor: Value, x: Value) -> Option<(Unary, f64)> {
    let curve = match Single::of(graph, factor)? {
        Single::Unary(Unary::Sigmoid, argument) if argument == x => return Some((Unary::Silu, 1.0)),
        Single::Binary(Binary::Add, Term::Value(curve), Term::Number(1.0)) => Single::of(graph, curve)?,
        _ => return None,
    };
    let slope = FRAC_2_PI.sqrt();
    let (function, argument, wanted) = match curve {
        Single::Unary(Unary::Erf, argument) => (Unary::Gelu, argument, [0.0, FRAC_1_SQRT_2, 0.0, 0.0]),
        Single::Unary(Unary::Tanh, argument) => (Unary::GeluTanh, argument, [0.0, slope, 0.0, slope * 0.044715]),
        _ => return None,
    };
    // Only what rounding the constants to f32 explains.
    let close = |(found, wanted): (&f64, f64)| (found - wanted).abs() <= 3e-7 * wanted;
    cubic(graph, Term::Value(argument), x, 6)?.iter().zip(wanted).all(close).then_some((function, 0.5))
}

/// `term` as a polynomial in `x`.
fn cubic(graph: &Graph, term: Term, x: Value, depth: usize) -> Option<Cubic> {
    let single = match term {
        Term::Number(number) => return Some([number, 0.0, 0.0, 0.0]),
        Term::Value(value) if value == x => return Some([0.0, 1.0, 0.0, 0.0]),
        Term::Value(value) => Single::of(graph, value)?,
    };
    let Single::Binary(function, a, b) = single else { return None };
    let (a, b) = (cubic(graph, a, x, depth.checked_sub(1)?)?, cubic(graph, b, x, depth - 1)?);
    let degree = |cubic: Cubic| cubic.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
    match function {
        Binary::Add => Some(std::array::from_fn(|power| a[power] + b[power])),
        Binary::Mul if degree(a) + degree(b) <= 3 => {
            Some(std::array::from_fn(|power| (0..=power).map(|i| a[i] * b[power - i]).sum()))
        }
        Binary::Div if degree(b) == 0 => Some(a.map(|coefficient| coefficient / b[0])),
        _ => None,
    }
}

/// `d / sqrt(mean(d * d) + epsilon)`, where `d` is `x` or `x - mean(x)`.
pub fn normalization(r: &mut Rewriter<'_>, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    let graph = &r.graph;
    let reciprocal = |value| match Single::of(graph, value)? {
        Single::Binary(Binary::Div, Term::Number(1.0), Term::Value(divisor)) => Some(divisor),
        _ => None,
    };
    let found = match Single::from_node(op, inputs) {
        Some(Single::Binary(Binary::Div, Term::Value(d), Term::Value(spread))) => normalized(graph, d, spread),
        Some(Single::Binary(Binary::Mul, Term::Value(a), Term::Value(b))) => {
            [(a, b), (b, a)].into_iter().find_map(|(d, factor)| normalized(graph, d, reciprocal(factor)?))
        }
        _ => None,
    };
    found.map(|(op, x)| r.emit(op, &[x])).transpose()
}

fn normalized(graph: &Graph, deviation: Value, spread: Value) -> Option<(Op, Value)> {
    let mean = |value| match graph.producer(value) {
        frit_ir::Node { op: Op::Reduce { kind: Reduction::Mean, axes }, inputs, .. } => Some((inputs[0], axes)),
        _ => None,
    };
    let Single::Unary(Unary::Sqrt, sum) = Single::of(graph, spread)? else { return None };
    let Single::Binary(Binary::Add, Term::Value(variance), Term::Number(epsilon)) = Single::of(graph, sum)? else {
        return None;
    };
    let (square, axes) = mean(variance)?;
    let Single::Binary(Binary::Mul, a, b) = Single::of(graph, square)? else { return None };
    if [a, b] != [Term::Value(deviation); 2] || graph.dtype(deviation) != DType::F32 {
        return None;
    }
    let (x, center) = match Single::of(graph, deviation) {
        Some(Single::Binary(Binary::Sub, Term::Value(x), Term::Value(average))) if mean(average) == Some((x, axes)) => {
            (x, true)
        }
        _ => (deviation, false),
    };
    Some((Op::Normalize { axes: axes.clone(), epsilon: (epsilon as f32).into(), center }, x))
}
