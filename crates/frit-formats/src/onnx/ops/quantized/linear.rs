//! Linear quantization: a code stands for `(code - zero) * scale`.

use frit_ir::{Binary, DType, Dim, Graph, Op, Result, Unary, Value, ensure};

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::cast::saturating_cast;
use frit_nn::compose::{Compose, float_type};

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    Operator::one("DequantizeLinear", dequantize_linear),
    Operator::many("DynamicQuantizeLinear", dynamic_quantize_linear),
    Operator::one("QuantizeLinear", quantize_linear),
];

/// A scale and a zero point, which both broadcast with the codes.
#[derive(Clone, Copy)]
pub(in crate::onnx::ops) struct Grid {
    pub scale: Value,
    pub zero: Option<Value>,
}

impl Grid {
    /// The one scale at this input of the node, and the one zero point after it.
    pub fn read(cx: &mut Context, index: usize) -> Result<Self> {
        let (scale, zero) = (cx.input(index)?, cx.optional(index + 1)?);
        Ok(Self { scale: cx.single(scale)?, zero: zero.map(|zero| cx.single(zero)).transpose()? })
    }

    /// The `u8` codes of `x` on the grid that spans zero and all of it, and that grid.
    pub fn fitted(graph: &mut Graph, x: Value) -> Result<(Value, Self)> {
        let wide = graph.cast(x, DType::F32)?;
        let results = Vec::from_iter(graph.add(Op::DynamicQuantize, &[wide])?.outputs());
        Ok((results[0], Self { scale: graph.cast(results[1], graph.dtype(x))?, zero: Some(results[2]) }))
    }

    /// The numbers that `codes` stand for.
    pub fn dequantize(self, graph: &mut Graph, codes: Value, to: DType) -> Result<Value> {
        let operands: Vec<_> = [codes, self.scale].into_iter().chain(self.zero).collect();
        graph.map(&operands, |e, args| {
            let wide: Vec<_> = args.iter().map(|&arg| e.cast(arg, float_type(to))).collect();
            let steps = wide.get(2).map_or(Ok(wide[0]), |&zero| e.sub(wide[0], zero))?;
            e.mul(steps, wide[1]).map(|number| e.cast(number, to))
        })
    }

    /// The nearest integer codes.
    pub fn quantize(self, graph: &mut Graph, x: Value, to: DType) -> Result<Value> {
        let scale = graph.cast(self.scale, graph.dtype(x))?;
        let steps = graph.binary(Binary::Div, x, scale)?;
        self.encode(graph, steps, to, true)
    }

    /// The codes that lie nearest to so many `steps` from the zero point. Integers always saturate.
    pub fn encode(self, graph: &mut Graph, steps: Value, to: DType, saturate: bool) -> Result<Value> {
        let operands: Vec<_> = [steps].into_iter().chain(self.zero).collect();
        graph.map(&operands, |e, args| {
            let wide: Vec<_> = args.iter().map(|&arg| e.cast(arg, float_type(e.dtype(args[0])))).collect();
            let steps = if to.is_float() { wide[0] } else { e.unary(Unary::Round, wide[0])? };
            let code = wide.get(1).map_or(Ok(steps), |&zero| e.add(steps, zero))?;
            if to.is_float() && saturate { saturating_cast(e, code, to) } else { Ok(e.cast(code, to)) }
        })
    }
}

/// A tensor with one axis cut into blocks, and a grid for each block, in shapes that broadcast.
pub(in crate::onnx::ops) struct Blocks {
    pub x: Value,
    pub grid: Grid,
    axis: usize,
    length: Dim,
}

impl Blocks {
    /// `grid` has the rank of `x`. The last block may be short.
    pub fn new(graph: &mut Graph, x: Value, grid: Grid, axis: usize, size: usize) -> Result<Self> {
        ensure!(size > 0, Invalid, "the block size is 0");
        let length = graph.ty(x).axis(axis)?.clone();
        // One block needs no padding, however large it is said to be.
        let (count, size) = (length.div_ceil(size), length.as_usize().map_or(size, |length| size.min(length.max(1))));
        let x = graph.fit_axis(x, axis, &(&count * size), 0.0)?;
        let x = graph.split_axis(x, axis, &[count.clone(), size.into()])?;
        let mut spread = |parameter: Value| {
            ensure!(graph.rank(parameter) + 1 == graph.rank(x), Invalid, "scales of blocks must have the input's rank");
            let found = graph.shape(parameter)[axis].clone();
            graph.require_equal(&found, &count, "there must be one scale and zero point for each block")?;
            graph.unsqueeze(parameter, axis + 1)
        };
        let grid = Grid { scale: spread(grid.scale)?, zero: grid.zero.map(spread).transpose()? };
        Ok(Self { x, grid, axis, length })
    }

    /// A result for each element, in the shape that the tensor had.
    pub fn join(&self, graph: &mut Graph, y: Value) -> Result<Value> {
        let y = graph.merge_axes(y, self.axis..self.axis + 2)?;
        graph.slice(y, self.axis, 0, &self.length)
    }

    /// The numbers that its codes stand for.
    pub fn dequantize(&self, graph: &mut Graph, to: DType) -> Result<Value> {
        self.grid.dequantize(graph, self.x, to).and_then(|y| self.join(graph, y))
    }
}

/// Applies `convert` to the node's first input and its grid, whether that is one, or one for each position or block.
fn on_grid(cx: &mut Context, convert: impl FnOnce(&mut Graph, Value, Grid) -> Result<Value>) -> Result<Value> {
    let (x, grid) = (cx.input(0)?, Grid { scale: cx.input(1)?, zero: cx.optional(2)? });
    let (rank, block_size) = (cx.graph.rank(x), cx.attribute_or("block_size", 0usize)?);
    if block_size > 0 && cx.graph.rank(grid.scale) > 0 {
        let (axis, g) = (cx.axis(1, rank)?, &mut cx.graph);
        let blocks = Blocks::new(g, x, grid, axis, block_size)?;
        return convert(g, blocks.x, blocks.grid).and_then(|y| blocks.join(g, y));
    }
    let mut spread = |parameter: Value| {
        if cx.graph.ty(parameter).count() == 1 {
            return cx.single(parameter);
        }
        let axis = if rank == 1 { 0 } else { cx.axis(1, rank)? };
        let [count] = cx.graph.axes(parameter, "scales and zero points without a block size")?;
        let length = cx.graph.shape(x)[axis].clone();
        cx.graph.require_equal(
            &count,
            &length,
            format_args!("axis {axis} needs a scale and zero point for each position"),
        )?;
        cx.graph.along(parameter, axis, rank)
    };
    let grid = Grid { scale: spread(grid.scale)?, zero: grid.zero.map(spread).transpose()? };
    convert(&mut cx.graph, x, grid)
}

/// An attribute that names an element type, where 0 names none.
fn chosen_type(cx: &Context, name: &str) -> Result<Option<DType>> {
    if cx.attribute_or(name, 0i64)? == 0 { Ok(None) } else { cx.attribute(name) }
}

pub(in crate::onnx::ops) fn quantize_linear(cx: &mut Context) -> Result<Value> {
    let (chosen, of_zero) = (chosen_type(cx, "output_dtype")?, cx.optional(2)?.map(|zero| cx.graph.dtype(zero)));
    let to = chosen.or(of_zero).unwrap_or(DType::U8);
    ensure!(of_zero.is_none_or(|dtype| dtype == to), Invalid, "the zero point is not of the output's type, {to}");
    let (of_x, of_scale) = (cx.graph.dtype(cx.input(0)?), cx.graph.dtype(cx.input(1)?));
    let usual = if of_scale == of_x && of_x.is_float() { of_x } else { float_type(of_x) };
    let (precision, saturate) = (chosen_type(cx, "precision")?.unwrap_or(usual), cx.attribute_or("saturate", true)?);
    ensure!(precision.is_float(), Invalid, "attribute \"precision\" is {precision}, but must be a float");
    on_grid(cx, |g, x, grid| {
        let (x, scale) = (g.cast(x, precision)?, g.cast(grid.scale, precision)?);
        g.binary(Binary::Div, x, scale).and_then(|steps| grid.encode(g, steps, to, saturate))
    })
}

pub(in crate::onnx::ops) fn dequantize_linear(cx: &mut Context) -> Result<Value> {
    let to = chosen_type(cx, "output_dtype")?.unwrap_or(cx.graph.dtype(cx.input(1)?));
    on_grid(cx, |g, codes, grid| grid.dequantize(g, codes, to))
}

fn dynamic_quantize_linear(cx: &mut Context) -> Result<Vec<Value>> {
    let (x, g) = (cx.input(0)?, &mut cx.graph);
    let (codes, grid) = Grid::fitted(g, x)?;
    Ok([codes, grid.scale].into_iter().chain(grid.zero).collect())
}
