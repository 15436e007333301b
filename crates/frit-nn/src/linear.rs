//! Linear layers.

use frit_ir::quant::GROUP_UNIT;
use frit_ir::{Dim, Graph, Op, Result, Value};

use crate::compose::Compose;

/// `x` times the transpose of `weights [out, in]`, plus any `bias [out]`. Block-quantized weights stay in their format.
pub fn linear(graph: &mut Graph, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let node = graph.producer(weights);
    let y = match (&node.op, graph.shape(weights)) {
        (&Op::Dequantize(format), [outputs, inputs])
            if graph.dtype(x) == graph.dtype(weights) && inputs.as_usize().is_some_and(|k| k % GROUP_UNIT == 0) =>
        {
            let (blocks, mut shape) = (node.inputs[0], graph.shape(x).to_vec());
            let (outputs, width) = (outputs.clone(), graph.width(x)?);
            shape.pop();
            let rows = graph.reshape(x, &[Dim::product(&shape), width])?;
            shape.push(outputs);
            graph.apply(Op::QuantizedMatMul(format), &[rows, blocks]).and_then(|y| graph.reshape(y, &shape))?
        }
        _ => graph.transpose(weights, &[1, 0]).and_then(|columns| graph.matmul(x, columns))?,
    };
    graph.plus(y, bias)
}
