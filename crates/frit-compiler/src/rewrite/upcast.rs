//! Upcasting: does the arithmetic of 16-bit floats in `f32`, for devices that have none of their own.
//!
//! A result stays wide on its way to the next operator, and is rounded only where it is stored as it is: in an output, a
//! concatenation or a subgraph. A cast that the model asks for still rounds, and so does what is compared.

use frit_ir::{DType, Expr, ExprBuilder, Graph, Instr, Op, Reg, Result, Value};
use rustc_hash::FxHashMap;

use super::rewriter::{Rewriter, rebuild};
use crate::{Options, Target};

pub fn upcast(graph: &Graph, target: &dyn Target, options: &Options) -> Result<Graph> {
    let is_16_bit = |dtype| matches!(dtype, DType::F16 | DType::BF16) && target.widens(dtype);
    // For a 16-bit value of the old graph, the same in f32 in the new one.
    let mut wide: FxHashMap<Value, Value> = FxHashMap::default();
    rebuild(graph, &[], options, |pass, node| {
        let touches = node.inputs.iter().copied().chain(node.outputs()).any(|value| is_16_bit(graph.dtype(value)));
        let op = match &node.op {
            _ if !touches => return Ok(None),
            Op::Map(expr) => Op::Map(widened(expr, is_16_bit)?),
            op if op.is_view() && wide.contains_key(&node.inputs[0]) => op.clone(),
            op if computes(op) => op.clone(),
            _ => return Ok(None),
        };
        let (mut inputs, reads_wide) = (pass.inputs(node)?, !decides(&node.op, is_16_bit));
        for (position, (input, old)) in inputs.iter_mut().zip(&node.inputs).enumerate() {
            // Attention reads 16-bit keys and values as they are stored, so a KV cache is never converted.
            let is_cached = matches!((&op, position), (Op::Attention(_), 1 | 2)) && !wide.contains_key(old);
            let is_stored = matches!(&op, Op::Linear(settings) if settings.is_matrix_input(position));
            if is_cached || is_stored || !is_16_bit(graph.dtype(*old)) {
                continue;
            }
            *input = wide
                .get(old)
                .filter(|_| reads_wide)
                .map_or_else(|| cast(pass, *input, DType::F32), |&wide| Ok(wide))?;
        }
        let (result, dtype) = (pass.emit(op, &inputs)?, graph.dtype(node.output()));
        if !is_16_bit(dtype) {
            return Ok(Some(result));
        }
        wide.insert(node.output(), result);
        cast(pass, result, dtype).map(Some)
    })
}

/// Whether `op` turns 16-bit values into truths, positions or numbers of another type.
///
/// It must see them rounded, or a value would differ from its own copy in a gather or an output.
fn decides(op: &Op, is_16_bit: impl Fn(DType) -> bool) -> bool {
    let Op::Map(expr) = op else { return matches!(op, Op::ArgReduce { .. } | Op::TopK { .. }) };
    let reads_16_bits = |instr: Instr| instr.operands().any(|reg| is_16_bit(expr.instrs()[reg.index()].1));
    expr.instrs().iter().any(|&(instr, dtype)| !is_16_bit(dtype) && reads_16_bits(instr))
}

fn computes(op: &Op) -> bool {
    match op {
        Op::Scatter { combine, .. } | Op::ScatterElements { combine, .. } => combine.is_some(),
        Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Attention { .. } => true,
        Op::Reduce { .. } | Op::ArgReduce { .. } | Op::Scan { .. } | Op::Normalize { .. } | Op::Softmax { .. } => true,
        Op::Linear(_) | Op::Resample(_) | Op::TopK { .. } | Op::SegmentReduce(_) => true,
        _ => false,
    }
}

fn cast(r: &mut Rewriter<'_>, x: Value, to: DType) -> Result<Value> {
    r.emit(Op::Map(Expr::build(&[r.graph.dtype(x)], |e, args| Ok(e.cast(args[0], to)))?), &[x])
}

/// `expr` with `f32` in place of the 16-bit types.
pub fn widened(expr: &Expr, is_16_bit: impl Fn(DType) -> bool) -> Result<Expr> {
    let wide = |dtype| if is_16_bit(dtype) { DType::F32 } else { dtype };
    let (mut builder, mut regs) = (ExprBuilder::default(), Vec::<Reg>::new());
    for &(instr, dtype) in expr.instrs() {
        let reg = match instr {
            Instr::Arg(position) => builder.arg(position, wide(dtype)),
            Instr::Const(value) => builder.constant(value.cast(wide(dtype))),
            Instr::Bitcast(a) => {
                let stored = builder.cast(regs[a.index()], expr.instrs()[a.index()].1);
                builder.bitcast(stored, dtype)?
            }
            _ => builder.append(instr.map_operands(|reg| regs[reg.index()]), dtype)?,
        };
        regs.push(builder.cast(reg, wide(dtype)));
    }
    Ok(builder.finish(regs[expr.result().index()]))
}
