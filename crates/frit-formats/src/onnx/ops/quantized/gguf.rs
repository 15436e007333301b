//! Tensors in the block formats of GGUF files.

use frit_ir::quant::QuantFormat;
use frit_ir::{DType, Dim, Result, Value, ensure, error};

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("DequantizePacked", dequantize_packed).note("the block formats that Frit reads from GGUF files")];

fn dequantize_packed(cx: &mut Context) -> Result<Value> {
    let (x, name, to) = (cx.input(0)?, cx.required::<&str>("format")?, cx.attribute_or("output_dtype", DType::F32)?);
    let format = name.strip_prefix("gguf:").and_then(|name| QuantFormat::named(name).ok());
    let format = format.filter(|format| format.gguf_type().is_some());
    let format = format.ok_or_else(|| error!(Unsupported, "the format {name:?} is not supported"))?;
    let mut shape: Vec<_> = cx.required::<Vec<usize>>("shape")?.into_iter().map(Dim::from).collect();
    ensure!(cx.graph.dtype(x) == DType::U8 && !shape.is_empty(), Invalid, "it needs bytes, and a shape with an axis");
    let (g, last) = (&mut cx.graph, shape.len() - 1);
    shape[last] = g.quotient(&shape[last], format.block(), "the last axis")? * format.bytes();
    g.require_shape(x, &[Dim::product(&shape)], "the blocks")?;
    let y = g.reshape(x, &shape).and_then(|blocks| g.dequantize(blocks, format))?;
    g.cast(y, to)
}
