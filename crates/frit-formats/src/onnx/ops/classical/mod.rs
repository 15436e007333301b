//! Classical machine learning, as scikit-learn and the boosting libraries export it, as far as it needs no strings.

pub(super) mod features;
pub(super) mod models;
pub(super) mod ngrams;
mod trees;

use frit_ir::{Element, Result, Tensor, Value, ensure};

use crate::onnx::context::Context;

const DOMAIN: &str = "ai.onnx.ml";

fn vector<T: Element>(cx: &mut Context, values: &[T]) -> Result<Value> {
    cx.graph.constant(Tensor::vector(values.to_vec()))
}

/// Refuses the node if it has a list of strings.
fn refuse_strings(cx: &Context, name: &str) -> Result<()> {
    let strings = cx.attribute_or::<&[String]>(name, &[])?;
    ensure!(strings.is_empty(), Unsupported, "attribute {name:?} is not supported, as there are no tensors of strings");
    Ok(())
}
