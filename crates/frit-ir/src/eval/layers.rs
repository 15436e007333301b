//! Stacked layers, as the primitives that they stand for.

use super::sparse::apply;
use crate::{Layer, Limits, Op, Result, Tensor};

/// The result of an [`Op::Layers`] whose type rule holds.
pub(super) fn evaluate(layers: &[Layer], inputs: &[Tensor], limits: &Limits) -> Result<Tensor> {
    let mut rows = inputs[0].clone();
    for (layer, weights, operands) in Layer::with_inputs(layers, &inputs[1..]) {
        for repeat in 0..weights.shape()[0] {
            let matrix = |stack: &Tensor| {
                let slice = Op::Slice { axis: 0, start: (repeat % stack.shape()[0]).into(), len: 1.into(), step: 1 };
                apply(slice, std::slice::from_ref(stack), limits)?.reshaped(&stack.shape()[1..])
            };
            let product = apply(Op::MatMul, &[rows.clone(), matrix(weights)?], limits)?;
            let args = [Ok(product.clone()), Ok(if layer.skips() { rows } else { product })];
            let args: Vec<_> = args.into_iter().chain(operands.iter().map(matrix)).collect::<Result<_>>()?;
            rows = apply(Op::Map(layer.finish.clone()), &args, limits)?;
        }
    }
    Ok(rows)
}
