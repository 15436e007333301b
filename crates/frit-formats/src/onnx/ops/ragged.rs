//! Sequences whose length is only found at run time, packed as [`Ragged`] describes.

use frit_ir::{DType, Dim, Result, Tensor, Value, bail};
use frit_ops::sequence::ROW;

use crate::onnx::context::Context;
use crate::onnx::form::Outline;
use crate::onnx::item::{CommonShape, Item, Ragged};

/// The two tensors of a packed sequence.
pub(in crate::onnx) fn outlines(dtype: DType) -> Vec<Outline> {
    vec![(dtype, vec![None]), (DType::I64, vec![None, Some(ROW.into())])]
}

fn row(shape: &[Dim]) -> impl Iterator<Item = Dim> {
    [shape.len().into()].into_iter().chain(shape.iter().cloned()).chain(std::iter::repeat(Dim::ZERO)).take(ROW)
}

/// The sequence of the tensors along the first axis of `stack`, each in this shape.
pub(super) fn uniform(cx: &mut Context, stack: Value, shape: &[Dim]) -> Result<Ragged> {
    let ty = cx.graph.ty(stack).clone();
    let row = cx.graph.sizes(&row(shape).collect::<Vec<_>>())?;
    let shapes = cx.graph.broadcast(row, &[ty.shape[0].clone(), ROW.into()])?;
    Ok(Ragged { data: cx.graph.reshape(stack, &[ty.count()])?, shapes, common: CommonShape::of(shape) })
}

/// A sequence of either kind in its packed form.
pub(in crate::onnx) fn pack(cx: &mut Context, sequence: &Item) -> Result<Ragged> {
    let (dtype, values) = match sequence {
        Item::Ragged(ragged) => return Ok(ragged.clone()),
        Item::List(dtype, values) => (*dtype, values),
        _ => bail!(Invalid, "a sequence is needed"),
    };
    let (mut parts, mut rows, mut common) = (Vec::new(), Vec::new(), CommonShape::Any);
    for &value in values {
        let ty = cx.graph.ty(value).clone();
        parts.push(cx.graph.reshape(value, &[ty.count()])?);
        rows.extend(row(&ty.shape));
        common = common.join(&CommonShape::of(&ty.shape));
    }
    let data = match parts.is_empty() {
        true => cx.graph.constant(Tensor::zeros(dtype, &[0], cx.limits())?)?,
        false => cx.graph.concat(&parts, 0)?,
    };
    Ok(Ragged { data, shapes: cx.tensor_of(&rows, DType::I64, &[values.len().into(), ROW.into()])?, common })
}
