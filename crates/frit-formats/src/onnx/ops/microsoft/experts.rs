//! Mixtures of experts. Each token goes through the feed-forward layers that its router likes best.

use frit_ir::{Binary, Dim, Result, Unary, Value, ensure};

use frit_nn::moe::{SwiGlu, combine, route};

use super::weights::middle_code;
use super::{accept, one, refuse_flags, refuse_inputs};
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::grouped::by_group;
use crate::onnx::ops::quantized::linear::{Blocks, Grid};
use crate::onnx::ops::quantized::packing::unpack_bytes;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("MoE", moe).note("without a third layer and the sparse mixer"),
    one("QMoE", quantized_moe).note("as MoE, with normalized routing and integer weights that are not prepacked"),
];

const ATTRIBUTES: [&str; 7] = [
    "activation_alpha",
    "activation_beta",
    "activation_type",
    "k",
    "normalize_routing_weights",
    "swiglu_fusion",
    "swiglu_limit",
];
const REFUSED: [&str; 2] = ["swiglu_limit_after_activation", "use_sparse_mixer"];

/// One linear layer of every expert.
#[derive(Clone, Copy)]
struct Layer {
    /// `[experts, outputs, inputs]`.
    weights: Value,
    /// If the weights are codes, `[experts, outputs, blocks]`.
    grid: Option<Grid>,
    biases: Option<Value>,
}

impl Layer {
    fn quantized(cx: &mut Context, first: usize, zeros: usize) -> Result<Self> {
        let bits = cx.attribute_or("expert_weight_bits", 4usize)?;
        let (weights, scale) = (unpack_bytes(cx, cx.input(first)?, bits, false)?, cx.input(first + 1)?);
        let shape = cx.graph.shape(scale).to_vec();
        ensure!(matches!(shape.len(), 2 | 3), Invalid, "the scales must have rank 2 or 3");
        let zero = match cx.optional(zeros)? {
            Some(packed) => {
                let zeros = unpack_bytes(cx, packed, bits, false)?;
                cx.graph.slice(zeros, shape.len() - 1, 0, &shape[shape.len() - 1])?
            }
            None => middle_code(cx, bits).and_then(|zero| cx.graph.broadcast(zero, &shape))?,
        };
        let blocks = [shape[0].clone(), shape[1].clone(), Dim::product(&shape[2..])];
        let grid = Grid { scale: cx.graph.reshape(scale, &blocks)?, zero: Some(cx.graph.reshape(zero, &blocks)?) };
        Ok(Self { weights, grid: Some(grid), biases: cx.optional(first + 2)? })
    }

    fn apply(self, cx: &mut Context, expert: usize, x: Value) -> Result<Value> {
        let mut rows = cx.graph.part(self.weights, 0, expert)?;
        if let Some(Grid { scale, zero }) = self.grid {
            let size = cx.graph.quotient(&cx.graph.width(rows)?, cx.graph.width(scale)?, "a layer's input width")?;
            let (size, g) = (cx.require_length(&size, "the block size")?, &mut cx.graph);
            let zero = zero.map(|zero| g.part(zero, 0, expert)).transpose()?;
            let grid = Grid { scale: g.part(scale, 0, expert)?, zero };
            rows = Blocks::new(g, rows, grid, 1, size)?.dequantize(g, g.dtype(x))?;
        }
        let g = &mut cx.graph;
        let bias = self.biases.map(|biases| g.part(biases, 0, expert)).transpose()?;
        g.flip_matrices(rows).and_then(|columns| g.matmul(x, columns)).and_then(|y| g.plus_bias(y, bias))
    }
}

fn swiglu(cx: &mut Context, x: Value) -> Result<Value> {
    let (alpha, beta) = (cx.attribute_or("activation_alpha", 1.0f64)?, cx.attribute_or("activation_beta", 0.0f64)?);
    let (limit, fusion) = (cx.attribute_or("swiglu_limit", f64::INFINITY)?, cx.attribute_or("swiglu_fusion", 0i64)?);
    ensure!(matches!(fusion, 1 | 2), Unsupported, "attribute \"swiglu_fusion\" is {fusion}, but must be 1 or 2");
    SwiGlu { alpha, beta, limit, is_interleaved: fusion == 1 }.apply(&mut cx.graph, x)
}

fn activate(cx: &mut Context, x: Value) -> Result<Value> {
    type Activate = fn(&mut Context, Value) -> Result<Value>;
    let functions: [(_, Activate); 5] = [
        ("relu", |cx, x| cx.graph.with_number(Binary::Max, x, 0.0)),
        ("gelu", |cx, x| cx.graph.unary(Unary::GeluTanh, x)),
        ("silu", |cx, x| cx.graph.unary(Unary::Silu, x)),
        ("swiglu", swiglu),
        ("identity", |_, x| Ok(x)),
    ];
    cx.choice("activation_type", &functions)?(cx, x)
}

fn mix(cx: &mut Context, layers: [Layer; 2], adds_up: bool) -> Result<Value> {
    refuse_flags(cx, &REFUSED)?;
    let (x, logits, count, g) = (cx.input(0)?, cx.input(1)?, cx.attribute_or("k", 1usize)?, &mut cx.graph);
    let (shape, [_, experts]) = (g.shape(x).to_vec(), g.axes(logits, "the router's scores")?);
    for layer in layers {
        let [held, _, _] = g.axes(layer.weights, "the experts' weights")?;
        g.require_equal(&held, &experts, "the router and the weights differ in experts")?;
    }
    let (tokens, [chosen, shares]) =
        (g.merge_axes(x, 0..shape.len().saturating_sub(1))?, route(g, logits, count, adds_up)?);
    let width = g.width(tokens)?;
    let answers = by_group(cx, tokens, chosen, &experts, width, |cx, expert, tokens| {
        let inner = layers[0].apply(cx, expert, tokens).and_then(|inner| activate(cx, inner))?;
        layers[1].apply(cx, expert, inner)
    })?;
    let g = &mut cx.graph;
    combine(g, answers, shares).and_then(|y| g.reshape(y, &shape))
}

fn moe(cx: &mut Context) -> Result<Value> {
    refuse_inputs(cx, &[(6, "fc3_experts_weights")])?;
    accept(cx, 6, &[&ATTRIBUTES[..], &REFUSED].concat())?;
    let layer = |first: usize| {
        Result::<_>::Ok(Layer { weights: cx.input(first)?, grid: None, biases: cx.optional(first + 1)? })
    };
    let (layers, adds_up) = ([layer(2)?, layer(4)?], cx.attribute_or("normalize_routing_weights", false)?);
    mix(cx, layers, adds_up)
}

fn quantized_moe(cx: &mut Context) -> Result<Value> {
    refuse_inputs(
        cx,
        &[(8, "fc3_experts_weights"), (9, "fc3_scales"), (10, "fc3_experts_bias"), (14, "router_weights")],
    )?;
    let own = ["accuracy_level", "block_size", "expert_weight_bits", "quant_type"];
    accept(cx, 13, &[&ATTRIBUTES[..], &REFUSED, &own].concat())?;
    ensure!(cx.attribute_or("quant_type", "int")? == "int", Unsupported, "attribute \"quant_type\" must be \"int\"");
    let layers = [Layer::quantized(cx, 2, 11)?, Layer::quantized(cx, 5, 12)?];
    // Without the attribute, ONNX Runtime normalizes all the same on a CPU, and does not on a GPU.
    let adds_up = cx.attribute_or("normalize_routing_weights", false)?;
    ensure!(adds_up, Unsupported, "attribute \"normalize_routing_weights\" must be 1");
    mix(cx, layers, adds_up)
}
