//! Exact products of eight-bit codes: both sides become `i32` and lose their zero points, a form the compiler knows.

use frit_ir::{Binary, DType, Graph, Op, Result, Value, ensure};

use super::linear::Grid;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::image::conv::{filter_window, groups};
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("ConvInteger", conv_integer),
    Operator::one("MatMulInteger", matmul_integer),
    Operator::one("QLinearConv", qlinear_conv),
    Operator::one("QLinearMatMul", qlinear_matmul),
];

/// Eight-bit codes, and a zero point that broadcasts with them.
#[derive(Clone, Copy)]
pub(in crate::onnx::ops) struct Codes {
    pub values: Value,
    pub zero: Option<Value>,
}

impl Codes {
    fn steps(self, graph: &mut Graph, to: DType) -> Result<Value> {
        let dtype = graph.dtype(self.values);
        ensure!(matches!(dtype, DType::U8 | DType::I8), Unsupported, "the codes must be u8 or i8, not {dtype}");
        let Some(zero) = self.zero else { return graph.cast(self.values, to) };
        ensure!(graph.dtype(zero) == dtype, Invalid, "the zero point of {dtype} codes is {}", graph.dtype(zero));
        graph.map(&[self.values, zero], |e, args| {
            let (code, zero) = (e.cast(args[0], to), e.cast(args[1], to));
            e.sub(code, zero)
        })
    }
}

/// A scale or zero point of a right operand: one, or one for each column.
fn per_column(graph: &mut Graph, parameter: Value) -> Result<Value> {
    if graph.ty(parameter).count() == 1 { graph.reshape(parameter, &[]) } else { Ok(parameter) }
}

/// A scale or zero point of a left operand: one, or one for each row.
fn per_row(graph: &mut Graph, parameter: Value) -> Result<Value> {
    let parameter = per_column(graph, parameter)?;
    if graph.rank(parameter) == 1 { graph.unsqueeze(parameter, 1) } else { Ok(parameter) }
}

/// The `i32` matmul.
pub(in crate::onnx::ops) fn multiply(graph: &mut Graph, mut a: Codes, mut b: Codes) -> Result<Value> {
    a.zero = a.zero.map(|zero| per_row(graph, zero)).transpose()?;
    b.zero = b.zero.map(|zero| per_column(graph, zero)).transpose()?;
    let (a, b) = (a.steps(graph, DType::I32)?, b.steps(graph, DType::I32)?);
    graph.matmul(a, b)
}

/// What a step of a product stands for, from the scales of its operands.
pub(in crate::onnx::ops) fn product_scale(graph: &mut Graph, a: Value, b: Value) -> Result<Value> {
    let (a, b) = (per_row(graph, a)?, per_column(graph, b)?);
    graph.binary(Binary::Mul, a, b)
}

/// The matmul of two quantized tensors, in the type of their scales.
pub(in crate::onnx::ops) fn multiply_to_float(graph: &mut Graph, a: (Value, Grid), b: (Value, Grid)) -> Result<Value> {
    let sums = multiply(graph, Codes { values: a.0, zero: a.1.zero }, Codes { values: b.0, zero: b.1.zero })?;
    let scale = product_scale(graph, a.1.scale, b.1.scale)?;
    Grid { scale, zero: None }.dequantize(graph, sums, graph.dtype(scale))
}

/// The matmul of floats, which are quantized first, with a quantized tensor.
pub(in crate::onnx::ops) fn quantize_and_multiply(graph: &mut Graph, x: Value, b: (Value, Grid)) -> Result<Value> {
    let a = Grid::fitted(graph, x)?;
    multiply_to_float(graph, a, b)
}

/// Turns sums whose steps stand for `scale` into codes of `grid`.
pub(in crate::onnx::ops) fn requantize(graph: &mut Graph, sums: Value, scale: Value, grid: Grid) -> Result<Value> {
    let scale = graph.binary(Binary::Div, scale, grid.scale)?;
    let steps = Grid { scale, zero: None }.dequantize(graph, sums, DType::F32)?;
    grid.encode(graph, steps, grid.zero.map_or(DType::U8, |zero| graph.dtype(zero)), true)
}

fn matmul_integer(cx: &mut Context) -> Result<Value> {
    let a = Codes { values: cx.input(0)?, zero: cx.optional(2)? };
    let b = Codes { values: cx.input(1)?, zero: cx.optional(3)? };
    multiply(&mut cx.graph, a, b)
}

fn qlinear_matmul(cx: &mut Context) -> Result<Value> {
    let a = Codes { values: cx.input(0)?, zero: cx.optional(2)? };
    let b = Codes { values: cx.input(3)?, zero: cx.optional(5)? };
    let (a_scale, b_scale, grid) = (cx.input(1)?, cx.input(4)?, Grid::read(cx, 6)?);
    let g = &mut cx.graph;
    let (sums, scale) = (multiply(g, a, b)?, product_scale(g, a_scale, b_scale)?);
    requantize(g, sums, scale, grid)
}

/// The `i32` convolution of `x` with filters as ONNX lays them out. `x` and the result have channels last.
fn convolve(cx: &mut Context, mut x: Codes, mut w: Codes) -> Result<Value> {
    w.values = cx.graph.channels_last(w.values)?;
    x.zero = x.zero.map(|zero| cx.single(zero)).transpose()?;
    let (op, g) =
        (Op::Conv { window: filter_window(cx, x.values, w.values)?.window, groups: groups(cx)? }, &mut cx.graph);
    w.zero = w.zero.map(|zero| g.along(zero, 0, g.rank(w.values))).transpose()?;
    let operands = [x.steps(g, DType::I32)?, w.steps(g, DType::I32)?];
    g.apply(op, &operands)
}

fn conv_integer(cx: &mut Context) -> Result<Value> {
    let x = Codes { values: cx.input(0).and_then(|x| cx.graph.channels_last(x))?, zero: cx.optional(2)? };
    let sums = convolve(cx, x, Codes { values: cx.input(1)?, zero: cx.optional(3)? })?;
    cx.graph.channels_first(sums)
}

pub(in crate::onnx::ops) fn qlinear_conv(cx: &mut Context) -> Result<Value> {
    let (x, is_turned) = (cx.input(0)?, cx.attribute_or("channels_last", false)?);
    let x = Codes { values: if is_turned { x } else { cx.graph.channels_last(x)? }, zero: cx.optional(2)? };
    let sums = convolve(cx, x, Codes { values: cx.input(3)?, zero: cx.optional(5)? })?;
    let (x_scale, w_scale, bias) = (Grid::read(cx, 1)?.scale, cx.input(4)?, cx.optional(8)?);
    let (grid, g) = (Grid::read(cx, 6)?, &mut cx.graph);
    let (sums, scale) = (g.plus_bias(sums, bias)?, product_scale(g, x_scale, w_scale)?);
    let y = requantize(g, sums, scale, grid)?;
    if is_turned { Ok(y) } else { g.channels_first(y) }
}
