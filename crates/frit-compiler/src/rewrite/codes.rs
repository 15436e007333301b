//! Finds products of floats with quantised weights, so that the weights can stay codes in memory.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Value};

use super::bytes::{operand, uncast};
use super::elementwise::{Single, Term};
use super::rewriter::Pass;
use crate::regroup::{permuted, regroup};

/// A device may rely on a block's length being a multiple of this.
const BLOCK_UNIT: usize = 8;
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

/// Makes an [`Op::CodedMatMul`] of a product whose right side is one constant matrix `(codes - zero) * scale`.
pub fn keep_codes(pass: &mut Pass<'_>, node: &Node) -> Result<Option<Value>> {
    let graph = pass.old;
    let (Op::MatMul, &[left, right]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    if graph.dtype(right) != DType::F32 || !graph.is_constant(right) || graph.is_constant(left) {
        return Ok(None);
    }
    let Some((codes, zero, scale, order)) = find(graph, right) else { return Ok(None) };

    // Each becomes `[blocks, block, columns]`, or as much of that as it has.
    let rank = graph.rank(codes);
    let used = order.iter().flatten().copied();
    let permutation: Vec<usize> = used.chain((0..rank).filter(|axis| !order.contains(&Some(*axis)))).collect();
    let mut arranged = |term: Term, dtype: DType| {
        let value = operand(pass, term, dtype, rank)?;
        let shape = order.map(|axis| axis.map_or(Dim::ONE, |axis| pass.graph.shape(value)[axis].clone()));
        let value = pass.transpose(value, &permutation)?;
        pass.reshape(value, &shape)
    };
    let byte = if matches!(graph.dtype(codes), DType::I8 | DType::I4) { DType::I8 } else { DType::U8 };
    let weights = [arranged(Term::Value(codes), byte)?, arranged(zero, DType::F32)?, arranged(scale, DType::F32)?];
    // The kernel wants a zero point and a scale for every column.
    let columns = pass.graph.shape(weights[0])[2].clone();
    let mut inputs = vec![pass.moved(left)?, weights[0]];
    for grid in [weights[1], weights[2]] {
        let blocks = pass.graph.shape(grid)[0].clone();
        inputs.push(pass.broadcast(grid, &[blocks, Dim::ONE, columns.clone()])?);
    }
    pass.emit(Op::CodedMatMul, &inputs).map(Some)
}

/// The codes, the zero point and the scale of `matrix`, and their axes that are the blocks, a block and the columns.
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
    let codes = uncast(graph, wide)?;
    let shape = graph.shape(codes);
    let is_even = |term| if let Term::Value(grid) = term { graph.shape(grid)[block] == 1 } else { true };
    let is_static = shape.iter().all(|dim| dim.as_usize().is_some_and(|length| length > 0));
    let fits = is_static && shape == graph.shape(decoded) && batch.iter().all(Vec::is_empty);
    let is_narrow = matches!(graph.dtype(codes), DType::U8 | DType::I8 | DType::U4 | DType::I4);
    (fits && is_narrow && shape[block].as_usize()? % BLOCK_UNIT == 0 && is_even(zero) && is_even(scale)).then_some((
        codes,
        zero,
        scale,
        [blocks, Some(block), Some(columns)],
    ))
}
