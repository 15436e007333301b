//! Finds matmuls of dequantized 8-bit floats by constant weights, so that they can be done on the codes themselves.

use frit_ir::{Binary, DType, Dim, Graph, Node, Op, Result, Value};

use super::elementwise::Term;
use super::int8_matmul::scales_move;
use super::rewriter::{Pass, rebuild};
use super::sides::{Codes, Side};
use super::zero_points::is_zero;
use crate::Compilation;

pub fn multiply_codes(graph: &Graph, c: &Compilation<'_>) -> Result<Graph> {
    // What the model's own rounding would make infinite must not become finite.
    let most = if c.operand_type == Some(DType::F16) { 65504.0 } else { 1e38 };
    rebuild(graph, &[], c.options, |pass, node| {
        let Some((sides, depth)) = sides(graph, node, Codes::Floats { operands: c.operand_type }) else {
            return Ok(None);
        };
        let largest = |side: &Side<'_>| graph.dtype(side.bytes).largest_finite().unwrap_or(f64::MAX);
        let fits = sides.iter().all(|side| largest(side) * pass.legality.ranges.of_term(side.scale).largest <= most);
        let largest_sum = sides.iter().map(largest).product::<f64>() * depth as f64;
        (fits && scales_move(pass, node, &sides, largest_sum, &c.planner))
            .then(|| multiply(pass, node, &sides))
            .transpose()
    })
}

/// The two sides of `node` and its depth, if it multiplies codes by one constant matrix of them.
fn sides<'a>(graph: &'a Graph, node: &Node, codes: Codes) -> Option<([Side<'a>; 2], usize)> {
    let (Op::MatMul, &[x, w]) = (&node.op, &node.inputs[..]) else { return None };
    let (rank, shape) = (graph.rank(w), graph.shape(w));
    let is_one_matrix = graph.is_constant(w) && shape[..rank - 2].iter().all(|dim| *dim == 1);
    (is_one_matrix && graph.dtype(x) == DType::F32 && !graph.is_constant(x)).then_some(())?;
    let sides = [Side::find(graph, x, rank - 1..rank, codes)?, Side::find(graph, w, rank - 2..rank - 1, codes)?];
    let is_centered = |side: &Side<'_>| match side.zero {
        Term::Number(zero) => zero == 0.0,
        Term::Value(zero) => is_zero(graph, zero),
    };
    sides.iter().all(is_centered).then_some((sides, shape[rank - 2].as_usize()?))
}

fn multiply(pass: &mut Pass<'_>, product: &Node, sides: &[Side<'_>; 2]) -> Result<Value> {
    let (shape, mut matrices) = (pass.old.shape(product.output()), Vec::new());
    let rank = shape.len();
    for side in sides {
        let codes = side.viewed(pass, Term::Value(side.bytes), pass.old.dtype(side.bytes), rank)?;
        let own = pass.shape(codes);
        matrices.push(pass.reshape(codes, &[Dim::product(&own[..rank - 1]), own[rank - 1].clone()])?);
    }
    pass.credit([product]);
    let sums = pass.emit(Op::Fp8MatMul, &matrices).and_then(|sums| pass.reshape(sums, shape))?;
    let left = sides[0].viewed(pass, sides[0].scale, DType::F32, rank)?;
    let right = sides[1].viewed(pass, sides[1].scale, DType::F32, rank)?;
    if pass.graph.ty(left).count() == 1 {
        return pass.binary(Binary::Mul, left, right).and_then(|scale| pass.binary(Binary::Mul, sums, scale));
    }
    pass.binary(Binary::Mul, sums, right).and_then(|sums| pass.binary(Binary::Mul, sums, left))
}
