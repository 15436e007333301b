//! Finds matmuls and convolutions of quantized numbers, so that they can be done on the bytes themselves.
//!
//! Two spellings come to the same: a matmul of centered bytes in `i32`, perhaps scaled afterwards, and a matmul in
//! `f32` of bytes that were centered and scaled first.

use frit_ir::{Binary, DType, Dim, Graph, Instr, Node, Op, Result, Scalar, Value};

use super::elementwise::{Single, Term, number};
use super::legality::require;
use super::rewriter::{Pass, rebuild};
use super::sides::{BYTES, Codes, Side, is_valued_in};
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::{Compilation, Target};

/// Up to this depth, no sum of products of differences of bytes overflows an `i32`, whatever their signs.
const EXACT_DEPTH: usize = i32::MAX as usize / (383 * 383);

/// Up to this depth, `f32` holds every such sum exactly.
const EXACT_DEPTH_IN_F32: usize = (1 << 24) / (383 * 383);

/// The operand, if `value` is a cast and nothing else.
pub fn uncast(graph: &Graph, value: Value) -> Option<Value> {
    let node = graph.producer(value);
    let Op::Map(expr) = &node.op else { return None };
    if let &[(Instr::Arg(position), _), (Instr::Cast(_), _)] = expr.instrs() {
        Some(node.inputs[position])
    } else {
        None
    }
}

/// `term` in the new graph, in `dtype`.
pub fn operand(pass: &mut Pass<'_>, term: Term, dtype: DType, rank: usize) -> Result<Value> {
    match term {
        Term::Number(value) => number(pass, Scalar::from_f64(dtype, value), rank),
        Term::Value(old) => pass.moved(old).and_then(|value| pass.cast(value, dtype)),
    }
}

/// The length of the sums of a matmul or a convolution.
fn depth(graph: &Graph, node: &Node) -> Option<usize> {
    let weights = graph.shape(node.inputs[1]);
    if node.op == Op::MatMul { weights[weights.len() - 2].as_usize() } else { Dim::product(&weights[1..]).as_usize() }
}

/// The two sides of `node`, if it is a matmul or a convolution of bytes in `dtype`.
fn sides<'a>(graph: &'a Graph, node: &Node, dtype: DType) -> Option<[Side<'a>; 2]> {
    let (Op::MatMul | Op::Conv { .. }, &[left, right]) = (&node.op, &node.inputs[..]) else { return None };
    let is_exact = dtype == DType::I32 || depth(graph, node).is_some_and(|depth| depth <= EXACT_DEPTH);
    (graph.dtype(left) == dtype && is_exact).then_some(())?;
    let rank = graph.rank(left);
    let [along_left, along_right] =
        if node.op == Op::MatMul { [rank - 1..rank, rank - 2..rank - 1] } else { [0..rank, 1..rank] };
    let sides = [
        Side::find(graph, left, along_left, Codes::Integers)?,
        Side::find(graph, right, along_right, Codes::Integers)?,
    ];
    // A convolution pads its input with the zero point.
    (node.op == Op::MatMul || is_valued_in(graph, sides[0].zero, &[graph.dtype(sides[0].bytes)])).then_some(sides)
}

/// Whether `target` does better on bytes than in `f32`.
fn suits(target: &dyn Target, graph: &Graph, node: &Node) -> bool {
    let weights = node.inputs[1];
    match node.op {
        Op::MatMul => target.applies_zero_points() || graph.is_constant(weights) && !graph.is_constant(node.inputs[0]),
        _ => graph.is_constant(weights) && target.slides_over_bytes(&node.op, graph.shape(weights)),
    }
}

/// Whether `node` is an `f32` matmul whose activations are quantized as well as its weights.
pub fn has_quantized_sides(graph: &Graph, node: &Node) -> bool {
    node.op == Op::MatMul && sides(graph, node, DType::F32).is_some()
}

/// A zero point or a scale of the right side, along the axes of the result. A convolution's filters come first in theirs.
fn by_column(pass: &mut Pass<'_>, product: &Node, parameter: Value) -> Result<Value> {
    let mut shape = pass.shape(parameter);
    shape.rotate_left(usize::from(product.op != Op::MatMul));
    pass.reshape(parameter, &shape)
}

/// Adds the product of `sides` on bytes, in the place of `product`.
fn multiply(pass: &mut Pass<'_>, product: &Node, sides: &[Side<'_>; 2], scale: Option<Value>) -> Result<Value> {
    let (rank, mut inputs) = (pass.old.rank(product.output()), Vec::new());
    for side in sides {
        inputs.push(side.viewed(pass, Term::Value(side.bytes), pass.old.dtype(side.bytes), rank)?);
    }
    for side in sides {
        inputs.push(side.viewed(pass, side.zero, DType::I32, rank)?);
    }
    inputs[3] = by_column(pass, product, inputs[3])?;
    inputs.extend(scale);
    pass.credit([product]);
    match product.op.clone() {
        Op::Conv { window, groups } => pass.emit(Op::Int8Conv { window, groups }, &inputs),
        _ => pass.emit(Op::Int8MatMul, &inputs),
    }
}

/// The product, its constant bias and the factor, if `node` multiplies the `f32` form of a product of integers by a factor
/// for each column.
fn scaled_product<'a>(pass: &Pass<'a>, node: &Node) -> Option<(&'a Node, Option<Term>, Term)> {
    let Single::Binary(Binary::Mul, a, b) = Single::from_node(&node.op, &node.inputs)? else { return None };
    let (graph, shape) = (pass.old, pass.old.shape(node.output()));
    let is_private = |value: &Value| pass.uses.only_reader(*value).is_some() && graph.shape(*value) == shape;
    [(a, b), (b, a)].into_iter().find_map(|(sums, factor)| {
        let Term::Value(sums) = sums else { return None };
        let whole = uncast(graph, sums).filter(|_| is_private(&sums) && graph.dtype(sums) == DType::F32);
        let (whole, bias) = match whole.filter(is_private).map(|whole| (whole, Single::of(graph, whole)))? {
            (_, Some(Single::Binary(Binary::Add, Term::Value(whole), bias))) if bias.is_constant(graph) => {
                (whole, Some(bias))
            }
            (whole, _) => (whole, None),
        };
        let product = graph.producer(whole);
        (is_private(&whole) && varies_by_column(graph, product, factor)).then_some((product, bias, factor))
    })
}

fn varies_by_column(graph: &Graph, product: &Node, term: Term) -> bool {
    let Term::Value(value) = term else { return true };
    let rows = if product.op == Op::MatMul { 1 } else { usize::MAX };
    graph.rank(value) > 1 && graph.shape(value).iter().rev().skip(1).take(rows).all(|dim| *dim == 1)
}

/// Whether to apply the scales of `sides` after their product, and not before it as the model does. No sum exceeds `most`.
pub fn scales_move(pass: &Pass<'_>, product: &Node, sides: &[Side<'_>; 2], most: f64, planner: &FusionPlanner) -> bool {
    let (action, saving) =
        ("multiply the integers, and scale their sums", Work::storing(pass.old.ty(product.inputs[0])));
    planner.decide_if_legal(Opportunity::new(FusionKind::Elementwise, action, [product], saving), || {
        let [left, right] = sides.each_ref().map(|side| pass.legality.ranges.of_term(side.scale));
        let fits = [left, right].iter().all(|scale| !scale.summed(most).infinite);
        require(fits && left.multiplies_safely(right), Obstacle::OutOfRange)
    })
}

/// A product of integers. Small groups make poor matrices, and their sums are exact in `f32`.
fn multiply_integers(pass: &mut Pass<'_>, product: &Node, sides: &[Side<'_>; 2]) -> Result<Value> {
    let is_exact = depth(pass.old, product).is_some_and(|depth| depth <= EXACT_DEPTH_IN_F32)
        && sides.iter().all(|side| is_valued_in(pass.old, side.zero, &BYTES));
    if !is_exact || !matches!(product.op, Op::Conv { groups: 2.., .. }) {
        return multiply(pass, product, sides, None);
    }
    let floats = pass.inputs(product)?.into_iter().map(|x| pass.cast(x, DType::F32)).collect::<Result<Vec<_>>>()?;
    pass.emit(product.op.clone(), &floats).and_then(|sums| pass.cast(sums, DType::I32))
}

pub fn multiply_bytes(graph: &Graph, c: &Compilation<'_>) -> Result<Graph> {
    rebuild(graph, &[], c.options, |pass, node| {
        if let Some(sides) = sides(graph, node, DType::I32)
            && (c.target.applies_zero_points() || suits(c.target, graph, node))
        {
            return multiply_integers(pass, node, &sides).map(Some);
        }
        if let Some(sides) = sides(graph, node, DType::F32)
            && suits(c.target, graph, node)
            && scales_move(pass, node, &sides, i32::MAX.into(), &c.planner)
        {
            let rank = graph.rank(node.output());
            let left = sides[0].viewed(pass, sides[0].scale, DType::F32, rank)?;
            let right = sides[1].viewed(pass, sides[1].scale, DType::F32, rank)?;
            let right = by_column(pass, node, right)?;
            if pass.graph.shape(left)[rank - 2] == 1 {
                let scale = pass.binary(Binary::Mul, left, right)?;
                return multiply(pass, node, &sides, Some(scale)).map(Some);
            }
            let product = multiply(pass, node, &sides, Some(right))?;
            return pass.binary(Binary::Mul, product, left).map(Some);
        }
        let Some((product, bias, factor)) = scaled_product(pass, node) else {
            return super::qdq_weights::keep_quantized(pass, node);
        };
        let Some(sides) = sides(graph, product, DType::I32).filter(|_| suits(c.target, graph, product)) else {
            return Ok(None);
        };
        // Apart, a sum and its bias might overflow where together they would not.
        if bias.is_some() && pass.legality.ranges.of_term(factor).summed(f64::from(u32::MAX)).infinite {
            return Ok(None);
        }
        let rank = graph.rank(product.output());
        let scale = operand(pass, factor, DType::F32, rank)?;
        let sums = multiply(pass, product, &sides, Some(scale))?;
        let Some(bias) = bias else { return Ok(Some(sums)) };
        let bias = operand(pass, bias, DType::F32, rank).and_then(|bias| pass.binary(Binary::Mul, bias, scale))?;
        pass.binary(Binary::Add, sums, bias).map(Some)
    })
}
