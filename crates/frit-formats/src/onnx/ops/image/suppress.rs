//! Non-maximum suppression.

use std::sync::Arc;

use frit_ir::{DType, Result, Tensor, Value};
use frit_ops::nms::NonMaxSuppression;

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("NonMaxSuppression", non_max_suppression).note("runs on the host")];

fn non_max_suppression(cx: &mut Context) -> Result<Value> {
    let (boxes, scores) = (cx.input(0)?, cx.input(1)?);
    let [batch, _, count] = cx.graph.axes(scores, "the scores")?;
    cx.graph.require_shape(boxes, &[batch, count, 4.into()], "the boxes")?;
    let mut inputs = vec![cx.graph.cast(boxes, DType::F32)?, cx.graph.cast(scores, DType::F32)?];
    // Each setting is a tensor that is empty if it is not given.
    for (index, dtype) in [(2, DType::I64), (3, DType::F32), (4, DType::F32)] {
        inputs.push(match cx.optional(index)? {
            Some(setting) => cx.graph.cast(setting, dtype)?,
            None => cx.graph.constant(Tensor::zeros(dtype, &[0], cx.limits())?)?,
        });
    }
    let operator = Arc::new(NonMaxSuppression { centered: cx.attribute_or("center_point_box", false)? });
    Ok(cx.host(operator, &inputs, vec![(DType::I64, vec![None, Some(3.into())])])?[0])
}
