//! Classical machine learning and text, as scikit-learn and the boosting libraries export them.

pub(super) mod categories;
pub(super) mod features;
pub(super) mod models;
pub(super) mod svm;
pub(super) mod text;
pub(super) mod trees;

use frit_ir::{Element, Result, Tensor, Value, bail};

use crate::onnx::context::Context;

const DOMAIN: &str = "ai.onnx.ml";
const ON_HOST: &str = "runs on the host";

fn vector<T: Element>(cx: &mut Context, values: &[T]) -> Result<Value> {
    cx.graph.constant(Tensor::vector(values.to_vec()))
}

/// An attribute that lists numbers or strings, as a vector. The end of its name says which kind it is.
fn list(cx: &Context, name: &str) -> Result<Option<Tensor>> {
    if name.contains("tensor") {
        cx.tensor_attribute(name)?.map(|tensor| tensor.reshaped(&[tensor.count()])).transpose()
    } else if name.contains("string") {
        let strings = cx.attribute::<&[String]>(name)?;
        strings.map(|strings| Tensor::from_strings(&[strings.len()], strings, cx.limits())).transpose()
    } else if name.contains("float") {
        Ok(cx.attribute::<&[f32]>(name)?.map(|floats| Tensor::vector(floats.to_vec())))
    } else {
        Ok(cx.attribute::<&[i64]>(name)?.map(|integers| Tensor::vector(integers.to_vec())))
    }
}

/// The one of these [lists](list) that the node has. Some exporters write the others as empty ones.
fn one_list(cx: &Context, names: &[&str]) -> Result<Tensor> {
    let mut lists: Vec<_> = names.iter().filter_map(|name| list(cx, name).transpose()).collect::<Result<_>>()?;
    lists.sort_by_key(Tensor::count);
    match lists.pop() {
        Some(longest) if lists.iter().all(|other| other.count() == 0) => Ok(longest),
        _ => bail!(Invalid, "it must have exactly one of the attributes {}", names.join(", ")),
    }
}
