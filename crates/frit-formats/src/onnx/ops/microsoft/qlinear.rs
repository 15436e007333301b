//! Operators on eight-bit activations. All but the products dequantize, compute in `f32`, and quantize again.

use frit_ir::{Binary, DType, Reduction, Result, Unary, Value, ensure};

use super::fused::{operand, scaled};
use super::{WINDOW, accept, many, one};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::image::pool::average;
use crate::onnx::ops::quantized::linear::{Grid, dequantize_linear, quantize_linear};
use crate::onnx::ops::quantized::products::{
    Codes, multiply, multiply_to_float, product_scale, qlinear_conv, quantize_and_multiply, requantize,
};
use crate::onnx::ops::recurrent::activation::Activation;
use crate::onnx::ops::recurrent::layers::quantized_lstm;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("DequantizeLinear", |cx| accept(cx, 3, &["axis"]).and_then(|()| dequantize_linear(cx))),
    many("DynamicQuantizeLSTM", |cx| accept(cx, 12, &LSTM_ATTRIBUTES).and_then(|()| quantized_lstm(cx))),
    one("DynamicQuantizeMatMul", dynamic_quantize_matmul),
    one("MatMulIntegerToFloat", matmul_integer_to_float),
    one("QGemm", qgemm),
    one("QLinearAdd", |cx| binary(cx, Binary::Add)),
    one("QLinearAveragePool", average_pool),
    one("QLinearConcat", concat),
    one("QLinearConv", |cx| {
        accept(cx, 9, &[&WINDOW[..], &["channels_last", "group"]].concat()).and_then(|()| qlinear_conv(cx))
    }),
    one("QLinearGlobalAveragePool", global_average_pool),
    one("QLinearLeakyRelu", leaky_relu),
    one("QLinearMul", |cx| binary(cx, Binary::Mul)),
    one("QLinearSigmoid", |cx| unary(cx, &[], |cx, x| cx.graph.unary(Unary::Sigmoid, x))),
    one("QLinearSoftmax", softmax),
    one("QLinearWhere", select),
    one("QuantizeLinear", |cx| accept(cx, 3, &["axis"]).and_then(|()| quantize_linear(cx))),
];

const LSTM_ATTRIBUTES: [&str; 7] =
    ["activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size", "input_forget"];

/// The numbers that the codes at this input stand for, by the grid after them.
fn decoded(cx: &mut Context, index: usize) -> Result<Value> {
    let codes = cx.input(index)?;
    Grid::read(cx, index + 1)?.dequantize(&mut cx.graph, codes, DType::F32)
}

/// `y` on the grid at this input, in the type of the codes at input `like`.
fn encoded(cx: &mut Context, y: Value, index: usize, like: usize) -> Result<Value> {
    let dtype = cx.graph.dtype(cx.input(like)?);
    Grid::read(cx, index)?.quantize(&mut cx.graph, y, dtype)
}

fn unary(
    cx: &mut Context,
    attributes: &[&str],
    function: impl FnOnce(&mut Context, Value) -> Result<Value>,
) -> Result<Value> {
    accept(cx, 5, attributes)?;
    let y = decoded(cx, 0).and_then(|x| function(cx, x))?;
    encoded(cx, y, 3, 0)
}

fn binary(cx: &mut Context, function: Binary) -> Result<Value> {
    accept(cx, 8, &[])?;
    let (a, b) = (decoded(cx, 0)?, decoded(cx, 3)?);
    cx.graph.binary(function, a, b).and_then(|y| encoded(cx, y, 6, 0))
}

fn select(cx: &mut Context) -> Result<Value> {
    accept(cx, 9, &[])?;
    let (condition, yes, no) = (cx.input(0)?, decoded(cx, 1)?, decoded(cx, 4)?);
    cx.graph.select(condition, yes, no).and_then(|y| encoded(cx, y, 7, 1))
}

fn concat(cx: &mut Context) -> Result<Value> {
    accept(cx, usize::MAX, &["axis"])?;
    let axis = cx.axis(cx.required("axis")?, cx.graph.rank(cx.input(2)?))?;
    let parts =
        (2..cx.input_count()).step_by(3).map(|index| decoded(cx, index).and_then(|part| encoded(cx, part, 0, 2)));
    let parts: Vec<_> = parts.collect::<Result<_>>()?;
    cx.graph.concat(&parts, axis)
}

fn leaky_relu(cx: &mut Context) -> Result<Value> {
    let activation = Activation::LeakyRelu(cx.attribute_or("alpha", 0.01)?);
    unary(cx, &["alpha"], |cx, x| cx.graph.map(&[x], |e, args| activation.apply(e, args[0])))
}

fn softmax(cx: &mut Context) -> Result<Value> {
    unary(cx, &["axis", "opset"], |cx, x| {
        let shape = cx.graph.shape(x).to_vec();
        let (axis, flattens, g) = (cx.axis(-1, shape.len())?, cx.required::<i64>("opset")? < 13, &mut cx.graph);
        let x = if flattens { g.merge_axes(x, axis..shape.len())? } else { x };
        g.softmax(x, axis).and_then(|y| g.reshape(y, &shape))
    })
}

fn average_pool(cx: &mut Context) -> Result<Value> {
    unary(cx, &[&WINDOW[..], &["ceil_mode", "channels_last", "count_include_pad"]].concat(), |cx, x| {
        if cx.attribute_or("channels_last", false)? {
            return average(cx, x);
        }
        let y = cx.graph.channels_last(x).and_then(|x| average(cx, x))?;
        cx.graph.channels_first(y)
    })
}

fn global_average_pool(cx: &mut Context) -> Result<Value> {
    unary(cx, &["channels_last"], |cx, x| {
        let (rank, first) = (cx.graph.rank(x), if cx.attribute_or("channels_last", false)? { 1 } else { 2 });
        ensure!(rank >= 3, Invalid, "the rank must be at least 3, not {rank}");
        cx.graph.reduce(Reduction::Mean, x, &Vec::from_iter(first..first + rank - 2))
    })
}

fn dynamic_quantize_matmul(cx: &mut Context) -> Result<Value> {
    accept(cx, 5, &[])?;
    let (x, b, bias) =
        (cx.input(0)?, (cx.input(1)?, Grid { scale: cx.input(2)?, zero: cx.optional(3)? }), cx.optional(4)?);
    quantize_and_multiply(&mut cx.graph, x, b).and_then(|y| cx.graph.plus_bias(y, bias))
}

fn matmul_integer_to_float(cx: &mut Context) -> Result<Value> {
    accept(cx, 7, &[])?;
    let a = (cx.input(0)?, Grid { scale: cx.input(2)?, zero: cx.optional(4)? });
    let (b, bias) = ((cx.input(1)?, Grid { scale: cx.input(3)?, zero: cx.optional(5)? }), cx.optional(6)?);
    multiply_to_float(&mut cx.graph, a, b).and_then(|y| cx.graph.plus_bias(y, bias))
}

fn qgemm(cx: &mut Context) -> Result<Value> {
    accept(cx, 9, &["alpha", "transA", "transB"])?;
    let a = Codes { values: operand(cx, 0, 'A')?, zero: cx.optional(2)? };
    let b = Codes { values: operand(cx, 3, 'B')?, zero: cx.optional(5)? };
    let (a_scale, b_scale, addend) = (scaled(cx, cx.input(1)?, "alpha")?, cx.input(4)?, cx.optional(6)?);
    let (grid, g) = (cx.optional(7)?.map(|_| Grid::read(cx, 7)).transpose()?, &mut cx.graph);
    let (sums, scale) = (multiply(g, a, b).and_then(|sums| g.plus(sums, addend))?, product_scale(g, a_scale, b_scale)?);
    match grid {
        Some(grid) => requantize(g, sums, scale, grid),
        None => Grid { scale, zero: None }.dequantize(g, sums, DType::F32),
    }
}
