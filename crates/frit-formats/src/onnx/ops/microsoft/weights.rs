//! Weights that are quantised in blocks. The activations stay floats, whatever `accuracy_level` would allow.

use frit_ir::{Binary, DType, Dim, Op, Result, Tensor, Value, bail, ensure};

use super::{accept, one, refuse_flags};
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;
use crate::onnx::ops::quantized::linear::{Blocks, Grid};
use crate::onnx::ops::quantized::packing::unpack_bytes;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("GatherBlockQuantized", gather_block_quantized).note("an index out of range is an error"),
    one("MatMulBnb4", matmul_bnb4),
    one("MatMulNBits", matmul_nbits).note("2, 4 or 8 bits, not prepacked"),
];

/// The levels of bitsandbytes' four-bit float, in twelfths. The second eight codes are the negatives of these.
const FP4_TWELFTHS: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The levels of the NormalFloat type (Dettmers et al. 2023, "QLoRA").
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The zero point of packed codes that have none of their own.
pub(super) fn middle_code(cx: &mut Context, bits: usize) -> Result<Value> {
    cx.graph.scalar(1u8 << (bits - 1))
}

/// The attributes `K`, `N` and `block_size`.
fn matrix_sizes(cx: &Context) -> Result<[Dim; 3]> {
    let size = cx.required::<usize>("block_size")?;
    ensure!(size >= 16 && size.is_power_of_two(), Invalid, "the block size {size} is not a power of two from 16 on");
    Ok([cx.required("K")?, cx.required("N")?, size].map(Dim::from))
}

fn matmul_nbits(cx: &mut Context) -> Result<Value> {
    accept(cx, 6, &["K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"])?;
    refuse_flags(cx, &["weight_prepacked"])?;
    let ([depth, columns, size], bits) = (matrix_sizes(cx)?, cx.attribute_or("bits", 4usize)?);
    let (x, packed, scales, groups, bias) =
        (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.optional(4)?, cx.optional(5)?);
    let (codes, blocks) = (unpack_bytes(cx, packed, bits, false)?, depth.div_ceil(&size));
    let per_block = [columns.clone(), blocks.clone()];
    let zeros = match cx.optional(3)? {
        Some(packed) if cx.graph.dtype(packed) == DType::U8 => {
            let rows = cx.graph.reshape(packed, &[columns.clone(), (&blocks * bits).div_ceil(8)])?;
            unpack_bytes(cx, rows, bits, false).and_then(|zeros| cx.graph.slice(zeros, 1, 0, &blocks))?
        }
        Some(zeros) => cx.graph.reshape(zeros, &per_block)?,
        None => middle_code(cx, bits).and_then(|zero| cx.graph.broadcast(zero, &per_block))?,
    };
    let g = &mut cx.graph;
    let (scales, codes) = (g.reshape(scales, &per_block)?, g.reshape(codes, &[columns, blocks, size])?);
    let rows = match groups {
        None => {
            let grid = Grid { scale: g.unsqueeze(scales, 2)?, zero: Some(g.unsqueeze(zeros, 2)?) };
            let rows = grid.dequantize(g, codes, g.dtype(x)).and_then(|blocks| g.merge_axes(blocks, 1..3))?;
            g.slice(rows, 1, 0, depth)?
        }
        Some(groups) => {
            let groups = g.slice(groups, 0, 0, &depth)?;
            let grid = Grid { scale: g.gather(scales, groups, 1)?, zero: Some(g.gather(zeros, groups, 1)?) };
            let codes = g.merge_axes(codes, 1..3).and_then(|codes| g.slice(codes, 1, 0, depth))?;
            grid.dequantize(g, codes, g.dtype(x))?
        }
    };
    let y = g.flip_matrices(rows).and_then(|weights| g.matmul(x, weights))?;
    g.plus_bias(y, bias)
}

fn matmul_bnb4(cx: &mut Context) -> Result<Value> {
    accept(cx, 3, &["K", "N", "block_size", "quant_type", "training_mode", "transB"])?;
    let ([depth, columns, size], is_flipped) = (matrix_sizes(cx)?, cx.attribute_or("transB", true)?);
    let levels = match cx.required::<i64>("quant_type")? {
        0 => [12.0, -12.0].iter().flat_map(|whole| FP4_TWELFTHS.map(|level| level / whole)).collect(),
        1 => NF4.to_vec(),
        other => bail!(Unsupported, "attribute \"quant_type\" is {other}, but must be 0 or 1"),
    };
    let (x, scales) = (cx.input(0)?, cx.input(2)?);
    let (codes, g) = (unpack_bytes(cx, cx.input(1)?, 4, true)?, &mut cx.graph);
    let (count, levels) = (&depth * &columns, g.constant(Tensor::vector(levels))?);
    let blocks = count.div_ceil(&size);
    let codes = g.along(codes, 0, 1).and_then(|codes| g.slice(codes, 0, 0, &count))?;
    let codes =
        g.fit_axis(codes, 0, &(&blocks * &size), 0.0).and_then(|codes| g.reshape(codes, &[blocks.clone(), size]))?;
    let levels = g.cast(codes, DType::I32).and_then(|codes| g.gather(levels, codes, 0))?;
    let grid = Grid { scale: g.reshape(scales, &[blocks, Dim::ONE])?, zero: None };
    let all = grid.dequantize(g, levels, g.dtype(x)).and_then(|blocks| g.along(blocks, 0, 1))?;
    let rows = g.slice(all, 0, 0, count).and_then(|all| g.reshape(all, &[columns, depth]))?;
    let weights = if is_flipped { g.flip_matrices(rows)? } else { rows };
    g.matmul(x, weights)
}

/// Gathers first, so that the table stays quantised.
fn gather_block_quantized(cx: &mut Context) -> Result<Value> {
    accept(cx, 4, &["bits", "block_size", "gather_axis", "quantize_axis"])?;
    let (table, indices, scales, zeros) = (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.optional(3)?);
    let (ty, bits) = (cx.graph.ty(table).clone(), cx.attribute_or("bits", 4usize)?);
    let gathered = resolve_axis(cx.attribute_or("gather_axis", 0)?, ty.rank())?;
    let blocked = resolve_axis(cx.attribute_or("quantize_axis", 1)?, ty.rank())?;
    let (size, is_packed) = (cx.attribute_or("block_size", 128usize)?, ty.dtype == DType::U8);
    ensure!(cx.graph.rank(scales) == ty.rank(), Invalid, "the scales must have the table's rank");
    ensure!(!is_packed || bits == 8 || gathered + 1 < ty.rank(), Unsupported, "the packed axis can't be gathered");

    let g = &mut cx.graph;
    let rows =
        g.apply(Op::CheckIndices(ty.shape[gathered].clone()), &[indices]).and_then(|rows| g.along(rows, 0, 1))?;
    let block_of = if size == 0 { f64::MAX } else { size as f64 };
    let parameter_rows = if gathered == blocked { g.with_number(Binary::Div, rows, block_of)? } else { rows };
    let mut parameters =
        |x: Value| if *g.ty(x).axis(gathered)? == 1 { Ok(x) } else { g.gather(x, parameter_rows, gathered) };
    let mut grid = Grid { scale: parameters(scales)?, zero: zeros.map(parameters).transpose()? };
    let mut codes = g.gather(table, rows, gathered)?;
    if is_packed {
        codes = unpack_bytes(cx, codes, bits, false)?;
        let shape = cx.graph.shape(grid.scale).to_vec();
        grid.zero = Some(match grid.zero {
            Some(zeros) => {
                let zeros = unpack_bytes(cx, zeros, bits, false)?;
                cx.graph.slice(zeros, shape.len() - 1, 0, &shape[shape.len() - 1])?
            }
            None => middle_code(cx, bits).and_then(|zero| cx.graph.broadcast(zero, &shape))?,
        });
    }
    let (dtype, g) = (cx.graph.dtype(scales), &mut cx.graph);
    let y = match gathered == blocked || size == 0 {
        true => grid.dequantize(g, codes, dtype)?,
        false => Blocks::new(g, codes, grid, blocked, size)?.dequantize(g, dtype)?,
    };
    g.split_axis(y, gathered, g.shape(indices).to_vec().as_slice())
}
