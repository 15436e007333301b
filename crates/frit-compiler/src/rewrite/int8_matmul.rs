//! Finds matmuls of quantized numbers, so that they can be done on the bytes themselves.
//!
//! Two spellings come to the same: a matmul of centered bytes in `i32`, perhaps scaled afterwards, and a matmul in
//! `f32` of bytes that were centered and scaled first.

use frit_ir::{Binary, DType, Dim, Expr, Graph, Instr, Node, Op, Result, Scalar, Value};

use super::elementwise::{Single, Term, number};
use super::legality::require;
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::analysis::{FusionKind, FusionPlanner, Obstacle, Opportunity, Work};
use crate::regroup::{permuted, reshape_operand};

/// Up to this depth, no sum of products of differences of bytes overflows an `i32`, whatever their signs.
const EXACT_DEPTH: usize = i32::MAX as usize / (383 * 383);

/// One side of a matmul: `(bytes - zero) * scale`, then some views.
struct Side<'a> {
    bytes: Value,
    zero: Term,
    scale: Term,
    /// Reshapes and transpositions, first to last.
    views: Vec<&'a Node>,
}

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

/// Whether `term` is known to hold only whole numbers that a byte of either sign can.
fn is_byte_valued(graph: &Graph, term: Term) -> bool {
    let fits = |number: f64| number.fract() == 0.0 && (-128.0..=255.0).contains(&number);
    let mut value = match term {
        Term::Number(number) => return fits(number),
        Term::Value(value) => value,
    };
    while let Some(source) =
        uncast(graph, value).or_else(|| graph.producer(value).op.is_view().then(|| graph.producer(value).inputs[0]))
    {
        if !matches!(graph.dtype(value), DType::I32 | DType::F32) {
            break;
        }
        value = source;
    }
    matches!(graph.dtype(value), DType::U8 | DType::I8)
        || graph.as_constant(value).is_some_and(|tensor| tensor.scalars().all(|number| fits(number.to_f64())))
}

impl<'a> Side<'a> {
    /// The side that `value` is, if its zero point and its scale are the same all along the axis `depth`.
    fn find(graph: &'a Graph, mut value: Value, depth: usize) -> Option<Self> {
        let (is_float, mut views) = (graph.dtype(value) == DType::F32, Vec::new());
        while let node @ Node { op: Op::Reshape(_) | Op::Transpose(_), .. } = graph.producer(value) {
            views.insert(0, node);
            value = node.inputs[0];
        }
        let (shape, mut zero, mut scale) = (graph.shape(value), Term::Number(0.0), Term::Number(1.0));
        if let (true, Some(Single::Binary(Binary::Mul, Term::Value(x), factor))) = (is_float, Single::of(graph, value))
        {
            (value, scale) = (x, factor);
        }
        value = uncast(graph, value).filter(|&whole| graph.dtype(whole) == DType::I32).unwrap_or(value);
        if let Some(Single::Binary(Binary::Sub, Term::Value(x), subtrahend)) = Single::of(graph, value) {
            (value, zero) = (x, subtrahend);
        }
        let bytes = uncast(graph, value).filter(|&bytes| matches!(graph.dtype(bytes), DType::U8 | DType::I8))?;
        let side = Self { bytes, zero, scale, views };
        let is_even = |term| match term {
            Term::Number(_) => true,
            Term::Value(parameter) => {
                side.shapes(graph, parameter).is_some_and(|shapes| shapes[shapes.len() - 1][depth] == 1)
            }
        };
        // In `i32` any zero point will do, since everything wraps alike.
        let fits = graph.shape(bytes) == shape && (!is_float || is_byte_valued(graph, zero));
        (fits && is_even(zero) && is_even(scale)).then_some(side)
    }

    /// The shape of a zero point or a scale before the views and after each, if it can follow them.
    fn shapes(&self, graph: &Graph, parameter: Value) -> Option<Vec<Vec<Dim>>> {
        let mut shapes = vec![graph.shape(parameter).to_vec()];
        for view in &self.views {
            let shape = &shapes[shapes.len() - 1];
            shapes.push(match &view.op {
                Op::Transpose(order) => permuted(shape, order),
                _ => reshape_operand(shape, graph.shape(view.inputs[0]), graph.shape(view.output()))?,
            });
        }
        Some(shapes)
    }

    /// `term` in the new graph, in `dtype`, as the matmul sees it.
    fn viewed(&self, pass: &mut Pass<'_>, term: Term, dtype: DType, rank: usize) -> Result<Value> {
        let Term::Value(old) = term else { return operand(pass, term, dtype, rank) };
        let mut value = operand(pass, term, dtype, rank)?;
        for (view, shape) in self.views.iter().zip(self.shapes(pass.old, old).iter().flat_map(|shapes| &shapes[1..])) {
            value = match &view.op {
                Op::Transpose(order) => pass.transpose(value, order)?,
                _ => pass.reshape(value, shape)?,
            };
        }
        Ok(value)
    }
}

/// `term` in the new graph, in `dtype`.
pub fn operand(pass: &mut Pass<'_>, term: Term, dtype: DType, rank: usize) -> Result<Value> {
    match term {
        Term::Number(value) => number(pass, Scalar::from_f64(dtype, value), rank),
        Term::Value(old) => {
            let (value, from) = (pass.moved(old)?, pass.old.dtype(old));
            pass.emit(Op::Map(Expr::build(&[from], |e, args| Ok(e.cast(args[0], dtype)))?), &[value])
        }
    }
}

/// The two sides of `node`, if it is a matmul of bytes in `dtype`.
fn sides<'a>(graph: &'a Graph, node: &Node, dtype: DType) -> Option<[Side<'a>; 2]> {
    let (Op::MatMul, &[left, right]) = (&node.op, &node.inputs[..]) else { return None };
    let last = graph.rank(left) - 1;
    let is_exact = dtype == DType::I32 || graph.shape(left)[last].as_usize().is_some_and(|depth| depth <= EXACT_DEPTH);
    (graph.dtype(left) == dtype && is_exact).then_some(())?;
    Some([Side::find(graph, left, last)?, Side::find(graph, right, last - 1)?])
}

/// Whether `node` is an `f32` matmul whose activations are quantized as well as its weights.
pub fn has_quantized_sides(graph: &Graph, node: &Node) -> bool {
    sides(graph, node, DType::F32).is_some()
}

/// Adds the matmul of `sides`, in the place of `product`.
fn multiply(pass: &mut Pass<'_>, product: &Node, sides: &[Side<'_>; 2], scale: Option<Value>) -> Result<Value> {
    let (rank, mut inputs) = (pass.old.rank(product.output()), Vec::new());
    for side in sides {
        inputs.push(side.viewed(pass, Term::Value(side.bytes), pass.old.dtype(side.bytes), rank)?);
    }
    for side in sides {
        inputs.push(side.viewed(pass, side.zero, DType::I32, rank)?);
    }
    inputs.extend(scale);
    pass.credit([product]);
    pass.emit(Op::Int8MatMul, &inputs)
}

/// The matmul and the factor, if `node` multiplies the `f32` form of a matmul by a factor for each column.
fn scaled_product<'a>(pass: &Pass<'a>, node: &Node) -> Option<(&'a Node, Term)> {
    let Single::Binary(Binary::Mul, a, b) = Single::from_node(&node.op, &node.inputs)? else { return None };
    let (graph, shape) = (pass.old, pass.old.shape(node.output()));
    [(a, b), (b, a)].into_iter().find_map(|(sums, factor)| {
        let Term::Value(sums) = sums else { return None };
        let whole = uncast(graph, sums).filter(|&whole| graph.producer(whole).op == Op::MatMul)?;
        let is_private = pass.uses.only_reader(sums).and(pass.uses.only_reader(whole)).is_some();
        let fits = graph.dtype(sums) == DType::F32 && graph.shape(whole) == shape && varies_by_column(graph, factor);
        (is_private && fits).then_some((graph.producer(whole), factor))
    })
}

fn varies_by_column(graph: &Graph, term: Term) -> bool {
    match term {
        Term::Number(_) => true,
        Term::Value(value) => graph.shape(value).iter().rev().nth(1).is_some_and(|rows| *rows == 1),
    }
}

/// Whether to apply the scales of `sides` after their product, and not before it as the model does.
fn scales_move(pass: &Pass<'_>, product: &Node, sides: &[Side<'_>; 2], planner: &FusionPlanner) -> bool {
    let (action, saving) =
        ("multiply the integers, and scale their sums", Work::storing(pass.old.ty(product.inputs[0])));
    planner.decide_if_legal(Opportunity::new(FusionKind::Elementwise, action, [product], saving), || {
        let [left, right] = sides.each_ref().map(|side| pass.legality.ranges.of_term(side.scale));
        let fits = [left, right].iter().all(|scale| !scale.summed(f64::from(i32::MAX)).infinite);
        require(fits && left.multiplies_safely(right), Obstacle::OutOfRange)
    })
}

pub fn multiply_bytes(graph: &Graph, options: &Options, planner: &FusionPlanner) -> Result<Graph> {
    rebuild(graph, &[], options, |pass, node| {
        if let Some(sides) = sides(graph, node, DType::I32) {
            return multiply(pass, node, &sides, None).map(Some);
        }
        if let Some(sides) = sides(graph, node, DType::F32).filter(|sides| scales_move(pass, node, sides, planner)) {
            let rank = graph.rank(node.output());
            let left = sides[0].viewed(pass, sides[0].scale, DType::F32, rank)?;
            let right = sides[1].viewed(pass, sides[1].scale, DType::F32, rank)?;
            if pass.graph.shape(left)[rank - 2] == 1 {
                let scale = pass.binary(Binary::Mul, left, right)?;
                return multiply(pass, node, &sides, Some(scale)).map(Some);
            }
            let product = multiply(pass, node, &sides, Some(right))?;
            return pass.binary(Binary::Mul, product, left).map(Some);
        }
        let Some((product, factor)) = scaled_product(pass, node) else {
            return super::qdq_weights::keep_quantized(pass, node);
        };
        let Some(sides) = sides(graph, product, DType::I32) else { return Ok(None) };
        let scale = operand(pass, factor, DType::F32, graph.rank(product.output()))?;
        multiply(pass, product, &sides, Some(scale)).map(Some)
    })
}
