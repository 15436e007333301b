//! Finds matmuls by the weights of a QDQ file, where `DequantizeLinear` stands between the integers and the matmul.
//!
//! Every other kind of quantized weight is an [`Op::Linear`] from the start.

use frit_ir::quant::{GROUP_UNIT, QuantFormat};
use frit_ir::{Binary, DType, Dim, Encoding, Expr, Graph, Linear, Node, Op, Result, Value};

use super::elementwise::{Single, Term};
use super::int8_matmul::{has_quantized_sides, operand, uncast};
use super::rewriter::{Pass, rebuild};
use crate::Options;
use crate::regroup::{permuted, regroup};

/// How far to look for the map that decodes.
const MOST_VIEWS: usize = 6;

/// The tensor that `matrix` is a view of, and which of its axes make up each of the matrix's, outermost first.
/// Axes of length 1 are left out.
fn source_axes(graph: &Graph, matrix: Value, most_views: usize) -> Option<(Value, Vec<Vec<usize>>)> {
    let (node, shape) = (graph.producer(matrix), graph.shape(matrix));
    if !node.op.is_view() {
        return Some((
            matrix,
            shape.iter().enumerate().map(|(axis, dim)| Vec::from_iter((*dim != 1).then_some(axis))).collect(),
        ));
    }
    matches!(node.op, Op::Transpose(_) | Op::Reshape(_)).then_some(())?;
    let (source, before) = source_axes(graph, node.inputs[0], most_views.checked_sub(1)?)?;
    if let Op::Transpose(order) = &node.op {
        return Some((source, permuted(&before, order)));
    }
    let mut after = vec![Vec::new(); shape.len()];
    for group in regroup(graph.shape(node.inputs[0]), shape) {
        match group.to.filter(|&axis| shape[axis] != 1).collect::<Vec<_>>()[..] {
            [] => {}
            [axis] => after[axis] = before[group.from].concat(),
            _ => return None,
        }
    }
    Some((source, after))
}

/// [`keep_quantized`] for a device with no int8 GEMM. A model that quantizes its activations too was made to compute
/// faster and not to be smaller, so its weights are decoded once, as they are loaded.
pub fn keep_weight_only_quantized(graph: &Graph, options: &Options) -> Result<Graph> {
    rebuild(graph, &[], options, |pass, node| match has_quantized_sides(graph, node) {
        true => Ok(None),
        false => keep_quantized(pass, node),
    })
}

/// Makes an [`Op::Linear`] of a matmul whose B is one constant matrix `(quants - zero) * scale`.
pub fn keep_quantized(pass: &mut Pass<'_>, node: &Node) -> Result<Option<Value>> {
    let graph = pass.old;
    let (Op::MatMul, &[a, b]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    if graph.dtype(b) != DType::F32 || !graph.is_constant(b) || graph.is_constant(a) {
        return Ok(None);
    }
    let Some((quants, zero, scale, order)) = find(graph, b) else { return Ok(None) };

    // The formats' quants are unsigned, so signed ones move up, and their zero points with them.
    let (rank, dtype) = (graph.rank(quants), graph.dtype(quants));
    let lift = if dtype.is_signed_integer() { f64::from(1u32 << (dtype.bits() - 1)) } else { 0.0 };
    if lift != 0.0 && !is_small_integer(graph, zero) {
        return Ok(None);
    }
    let (mut quants, zero) = (pass.moved(quants)?, operand(pass, zero, DType::F32, rank)?);
    if dtype != DType::U8 {
        let lifted = Expr::build(&[dtype], |e, args| {
            let wide = e.cast(args[0], DType::I32);
            e.add(wide, lift).map(|quant| e.cast(quant, DType::U8))
        })?;
        quants = pass.emit(Op::Map(lifted), &[quants])?;
    }
    let (zero, scale) = (pass.with_number(Binary::Add, zero, lift)?, operand(pass, scale, DType::F32, rank)?);

    // Each becomes `[columns, all the rest]`.
    let used = order.iter().flatten().copied();
    let permutation: Vec<usize> = used.chain((0..rank).filter(|axis| !order.contains(&Some(*axis)))).collect();
    let columns = pass.graph.shape(quants)[permutation[0]].clone();
    let mut inputs = vec![pass.moved(a)?];
    for value in [quants, zero, scale] {
        let value = pass.transpose(value, &permutation)?;
        let shape = pass.shape(value);
        let rest = Dim::product(&shape[1..]);
        let matrix = pass.reshape(value, &[shape[0].clone(), rest.clone()])?;
        inputs.push(pass.broadcast(matrix, &[columns.clone(), rest])?);
    }
    if dtype.bits() == 4 {
        inputs[1] = pack_pairs(pass, inputs[1])?;
    }
    let format = QuantFormat::named(&format!("u{}", dtype.bits()))?;
    let (mut shape, last) = (pass.shape(inputs[0]), pass.graph.rank(inputs[0]) - 1);
    inputs[0] = pass.reshape(inputs[0], &[Dim::product(&shape[..last]), shape[last].clone()])?;
    shape[last] = columns;
    let product = pass.emit(Op::Linear(Linear::new(Encoding::Grid(format))), &inputs)?;
    pass.reshape(product, &shape).map(Some)
}

/// Whether `term` is known to hold only whole numbers, of at most a byte.
fn is_small_integer(graph: &Graph, term: Term) -> bool {
    let fits = |number: f64| number.fract() == 0.0 && number.abs() < 256.0;
    let mut value = match term {
        Term::Number(number) => return fits(number),
        Term::Value(value) => value,
    };
    while graph.producer(value).op.is_view() {
        value = graph.producer(value).inputs[0];
    }
    uncast(graph, value).is_some_and(|source| graph.dtype(source).is_integer() && graph.dtype(source).bits() <= 8)
        || graph.as_constant(value).is_some_and(|tensor| tensor.scalars().all(|number| fits(number.to_f64())))
}

/// Joins each two neighbors in the rows of a matrix of 4-bit quants into a byte.
fn pack_pairs(pass: &mut Pass<'_>, quants: Value) -> Result<Value> {
    let len = pass.graph.shape(quants)[1].div_floor(2);
    let [even, odd] = [Dim::ZERO, Dim::ONE].map(|start| Op::Slice { axis: 1, start, len: len.clone(), step: 2 });
    let halves = [pass.emit(even, &[quants])?, pass.emit(odd, &[quants])?];
    let joined = Expr::build(&[DType::U8; 2], |e, args| {
        e.binary(Binary::Shl, args[1], 4.0).and_then(|upper| e.binary(Binary::Or, args[0], upper))
    })?;
    pass.emit(Op::Map(joined), &halves)
}

/// The quants, the zero point and the scale of `matrix`, and their axes that are the columns, the groups and a group.
fn find(graph: &Graph, matrix: Value) -> Option<(Value, Term, Term, [Option<usize>; 3])> {
    let (decoded, axes) = source_axes(graph, matrix, MOST_VIEWS)?;
    let [batch @ .., depth, columns] = &axes[..] else { return None };
    let (blocks, block, columns) = match (&depth[..], &columns[..]) {
        (&[block], &[columns]) => (None, block, columns),
        (&[blocks, block], &[columns]) => (Some(blocks), block, columns),
        _ => return None,
    };
    let Single::Binary(Binary::Mul, Term::Value(steps), scale) = Single::of(graph, decoded)? else { return None };
    let (wide, zero) = match Single::of(graph, steps) {
        Some(Single::Binary(Binary::Sub, Term::Value(wide), zero)) => (wide, zero),
        _ => (steps, Term::Number(0.0)),
    };
    let quants = uncast(graph, wide)?;
    let shape = graph.shape(quants);
    let is_even = |term| if let Term::Value(grid) = term { graph.shape(grid)[block] == 1 } else { true };
    let is_static = shape.iter().all(|dim| dim.as_usize().is_some_and(|length| length > 0));
    let fits = is_static && shape == graph.shape(decoded) && batch.iter().all(Vec::is_empty);
    let is_narrow = matches!(graph.dtype(quants), DType::U8 | DType::I8 | DType::U4 | DType::I4);
    (fits && is_narrow && shape[block].as_usize()? % GROUP_UNIT == 0 && is_even(zero) && is_even(scale)).then_some((
        quants,
        zero,
        scale,
        [Some(columns), blocks, Some(block)],
    ))
}
