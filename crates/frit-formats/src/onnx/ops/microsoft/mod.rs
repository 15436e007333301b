//! ONNX Runtime's own operators, which its optimizer and its quantizer write into models.
//!
//! The domain has had one version while its operators gained attributes and inputs, so each function first names those
//! that it knows, and anything else is refused.

pub(super) mod attention;
pub(super) mod experts;
pub(super) mod fused;
pub(super) mod grouped_query;
pub(super) mod normalize;
pub(super) mod previews;
pub(super) mod qlinear;
pub(super) mod tensors;
pub(super) mod weights;

use frit_ir::{Result, Value, bail, ensure};

use super::Operator;
use crate::onnx::context::Context;

const DOMAIN: &str = "com.microsoft";

/// The attributes that lay a window on an image.
const WINDOW: [&str; 5] = ["auto_pad", "dilations", "kernel_shape", "pads", "strides"];

const fn one(name: &'static str, import: fn(&mut Context) -> Result<Value>) -> Operator {
    Operator::one(name, import).domain(DOMAIN)
}

const fn many(name: &'static str, import: fn(&mut Context) -> Result<Vec<Value>>) -> Operator {
    Operator::many(name, import).domain(DOMAIN)
}

/// Refuses any input after the first `inputs`, and any attribute but these.
fn accept(cx: &Context, inputs: usize, attributes: &[&str]) -> Result<()> {
    if let Some((name, _)) = cx.call.attributes.iter().find(|(name, _)| !attributes.contains(name)) {
        bail!(Unsupported, "attribute {name:?} is not supported");
    }
    attributes.iter().for_each(|name| _ = cx.take_note_of(name));
    match cx.call.inputs.iter().rposition(Option::is_some) {
        Some(last) if last >= inputs => bail!(Unsupported, "input {last} is not supported"),
        _ => Ok(()),
    }
}

/// Refuses these inputs, by name.
fn refuse_inputs(cx: &Context, inputs: &[(usize, &str)]) -> Result<()> {
    for &(index, name) in inputs {
        ensure!(cx.optional(index)?.is_none(), Unsupported, "input {name:?} is not supported");
    }
    Ok(())
}

/// Refuses these integer attributes, unless they are 0.
fn refuse_flags(cx: &Context, names: &[&str]) -> Result<()> {
    for name in names {
        ensure!(!cx.attribute_or(name, false)?, Unsupported, "attribute {name:?} is not supported, unless it is 0");
    }
    Ok(())
}
