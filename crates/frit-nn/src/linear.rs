//! Linear layers.

use frit_ir::{Graph, Result, Value};

use crate::compose::Compose;

/// `x` times the transpose of `weights [out, in]`, plus any `bias [out]`. Block-quantized weights stay in their format.
pub fn linear(graph: &mut Graph, x: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let y = graph.transpose(weights, &[1, 0]).and_then(|columns| graph.matmul(x, columns))?;
    graph.plus(y, bias)
}
