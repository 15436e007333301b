//! Keeps a statically quantized model's tensors as bytes between its layers.
//!
//! A QDQ file spells each operator in floats, between a dequantization and a quantization. Those that only move or compare
//! elements can do so on the codes, and a product can give its sums in the units of the next quantization.

use frit_ir::{Binary, DType, Expr, Graph, Node, Op, PadMode, Reduction, Result, Unary, Value};

use super::elementwise::{Single, Term};
use super::int8_matmul::{operand, uncast};
use super::layout::flatten_convolutions;
use super::range::Range;
use super::rewriter::{Pass, rebuild};
use crate::{Compilation, Options, Target};

/// The most nodes between a quantization and what it is moved to.
const MOST_NODES: usize = 8;

/// A code of `dtype` stands for `(code - zero) * scale`.
#[derive(Clone, Copy, PartialEq)]
struct Grid {
    dtype: DType,
    zero: f64,
    scale: f64,
}

/// The operand and the number, if `value` is this function of them.
fn with_number(graph: &Graph, value: Value, function: Binary) -> Option<(Value, f64)> {
    match Single::of(graph, value)? {
        Single::Binary(found, Term::Value(x), Term::Number(number)) if found == function => Some((x, number)),
        _ => None,
    }
}

impl Grid {
    /// Only scales of ordinary size, with which nothing overflows or changes its order.
    fn new(dtype: DType, zero: f64, scale: f64) -> Option<Self> {
        let fits = matches!(dtype, DType::U8 | DType::I8) && zero.fract() == 0.0 && zero.abs() < 256.0;
        (fits && (1e-20..1e20).contains(&scale)).then_some(Self { dtype, zero, scale })
    }

    /// The floats and the grid, if `codes` is a quantization.
    fn of_codes(graph: &Graph, codes: Value) -> Option<(Value, Self)> {
        let level = uncast(graph, codes).filter(|&level| graph.dtype(level) == DType::F32)?;
        let (whole, zero) = with_number(graph, level, Binary::Add).unwrap_or((level, 0.0));
        let Single::Unary(Unary::Round, steps) = Single::of(graph, whole)? else { return None };
        let (x, scale) = with_number(graph, steps, Binary::Div).or_else(|| {
            // A division by a power of two has become a multiplication.
            let (x, factor) = with_number(graph, steps, Binary::Mul)?;
            (factor.to_bits() << 12 == 0).then_some((x, factor.recip()))
        })?;
        Some((x, Self::new(graph.dtype(codes), zero, scale)?))
    }

    /// The codes and the grid, if `floats` is a dequantization.
    fn of_floats(graph: &Graph, floats: Value) -> Option<(Value, Self)> {
        let (steps, scale) = with_number(graph, floats, Binary::Mul)?;
        let (wide, zero) = with_number(graph, steps, Binary::Sub).unwrap_or((steps, 0.0));
        let codes = uncast(graph, wide)?;
        Some((codes, Self::new(graph.dtype(codes), zero, scale)?))
    }

    /// The codes of numbers that are so many `steps` from zero.
    fn encode(self, pass: &mut Pass<'_>, steps: Value) -> Result<Value> {
        let whole =
            pass.emit(Op::Map(Expr::build(&[DType::F32], |e, args| e.unary(Unary::Round, args[0]))?), &[steps])?;
        pass.with_number(Binary::Add, whole, self.zero).and_then(|level| pass.cast(level, self.dtype))
    }
}

/// How many of a node's first inputs hold the elements of its result, if it only moves or compares those.
fn moved_inputs(graph: &Graph, node: &Node, target: &dyn Target) -> Option<usize> {
    match node.op {
        Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather(_) => Some(1),
        Op::Concat(_) | Op::Pad { mode: PadMode::Constant, .. } => Some(node.inputs.len()),
        Op::Pool { kind: Reduction::Max, .. } => {
            target.slides_over_bytes(&node.op, graph.shape(node.inputs[0])).then_some(1)
        }
        _ => None,
    }
}

/// Whether `x` holds nothing but dequantized codes and constants, which were moved for one reader alone.
fn is_moved_codes(pass: &Pass<'_>, x: Value, target: &dyn Target, budget: usize) -> bool {
    let (graph, node) = (pass.old, pass.old.producer(x));
    let is_source = |&input: &Value| {
        let is_fill = graph.is_constant(input) && !matches!(node.op, Op::Pool { .. }) && graph.ty(input).count() == 1;
        is_fill || is_moved_codes(pass, input, target, budget - 1)
    };
    Grid::of_floats(graph, x).is_some()
        || budget > 0
            && pass.uses.only_reader(x).is_some()
            && moved_inputs(graph, node, target).is_some_and(|count| node.inputs[..count].iter().all(is_source))
}

/// The codes of `x`, quantized before it is moved.
fn quantize_early(pass: &mut Pass<'_>, x: Value, grid: Grid, target: &dyn Target) -> Result<Value> {
    let (graph, node) = (pass.old, pass.old.producer(x));
    if let Some(count) = moved_inputs(graph, node, target) {
        let mut inputs = pass.inputs(node)?;
        for (input, &old) in inputs.iter_mut().zip(&node.inputs[..count]) {
            *input = quantize_early(pass, old, grid, target)?;
        }
        pass.credit([node]);
        return pass.emit(node.op.clone(), &inputs);
    }
    match Grid::of_floats(graph, x) {
        Some((codes, own)) if own == grid => pass.moved(codes),
        _ => {
            let steps = pass.moved(x).and_then(|x| pass.with_number(Binary::Div, x, grid.scale))?;
            grid.encode(pass, steps)
        }
    }
}

/// Has views, gathers, pads, concatenations and maximum pools work on codes. Makes matmuls of pointwise convolutions.
pub fn move_codes(graph: &Graph, c: &Compilation<'_>) -> Result<Graph> {
    rebuild(graph, &[flatten_convolutions], c.options, |pass, node| {
        let quantization = node.outputs().next().and_then(|codes| Grid::of_codes(graph, codes));
        let moved = quantization.filter(|&(x, _)| is_moved_codes(pass, x, c.target, MOST_NODES));
        moved.map(|(x, grid)| quantize_early(pass, x, grid, c.target)).transpose()
    })
}

/// `x` times a positive `factor`, if it is a product of bytes, perhaps with a bias and bounds, whose constants can take that.
fn with_factor(pass: &mut Pass<'_>, x: Value, factor: f64, budget: usize) -> Result<Option<Value>> {
    let (graph, node) = (pass.old, pass.old.producer(x));
    if budget == 0 || pass.uses.only_reader(x).is_none() {
        return Ok(None);
    }
    let scaled = |pass: &mut Pass<'_>, term: Term| {
        let constant = operand(pass, term, DType::F32, graph.rank(x))?;
        pass.with_number(Binary::Mul, constant, factor)
    };
    match (&node.op, Single::of(graph, x), &node.inputs[..]) {
        (Op::Int8MatMul | Op::Int8Conv { .. }, _, &[_, _, _, _, scale]) => {
            let range = pass.legality.ranges.of(scale);
            if !graph.is_constant(scale)
                || !range.summed(f64::from(u32::MAX)).multiplies_safely(Range::of_number(factor))
            {
                return Ok(None);
            }
            let mut inputs = pass.inputs(node)?;
            inputs[4] = scaled(pass, Term::Value(scale))?;
            pass.credit([node]);
            pass.emit(node.op.clone(), &inputs).map(Some)
        }
        (Op::Reshape(_) | Op::Transpose(_), _, &[source]) => with_factor(pass, source, factor, budget - 1)?
            .map(|source| pass.emit(node.op.clone(), &[source]))
            .transpose(),
        (
            _,
            Some(Single::Binary(function @ (Binary::Add | Binary::Max | Binary::Min), Term::Value(source), other)),
            _,
        ) if other.is_constant(graph) => {
            let Some(source) = with_factor(pass, source, factor, budget - 1)? else { return Ok(None) };
            scaled(pass, other).and_then(|other| pass.binary(function, source, other)).map(Some)
        }
        _ => Ok(None),
    }
}

/// Moves the division of a quantization into the scales of the product before it.
pub fn fold_output_scales(graph: &Graph, options: &Options) -> Result<Graph> {
    rebuild(graph, &[], options, |pass, node| {
        let Some((x, grid)) = node.outputs().next().and_then(|codes| Grid::of_codes(graph, codes)) else {
            return Ok(None);
        };
        with_factor(pass, x, grid.scale.recip(), MOST_NODES)?.map(|steps| grid.encode(pass, steps)).transpose()
    })
}
