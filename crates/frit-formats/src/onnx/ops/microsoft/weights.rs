//! Weights that are quantized in blocks. The activations stay floats, unless `accuracy_level` is 4.

use frit_ir::quant::QuantFormat;
use frit_ir::{Binary, DType, Dim, Graph, Op, Result, Value, bail, ensure};

use super::{accept, one, refuse_flags};
use crate::onnx::attributes::resolve_axis;
use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::quantized::linear::{Blocks, Grid};
use crate::onnx::ops::quantized::packing::unpack_bytes;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[
    one("GatherBlockQuantized", gather_block_quantized).note("an index out of range is an error"),
    one("MatMulBnb4", matmul_bnb4),
    one("MatMulNBits", matmul_nbits).note("2, 4 or 8 bits, not prepacked"),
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

/// `x [.., depth]` times the transpose of `blocks`, whose rows are filled up to whole groups.
fn multiply_padded(
    g: &mut Graph,
    x: Value,
    depth: &Dim,
    (blocks, format): (Value, &'static QuantFormat),
    grid: [Value; 2],
    allows_int8: bool,
) -> Result<Value> {
    g.require_equal(&g.width(x)?, depth, "the input's last axis must have length K")?;
    let padded = g.width(blocks)?.div_floor(format.bytes()) * format.block();
    let x = if padded == *depth { x } else { g.fit_axis(x, g.rank(x) - 1, &padded, 0.0)? };
    let grid = [g.cast(grid[0], DType::F32)?, g.cast(grid[1], DType::F32)?];
    g.quantized_matmul(x, (blocks, format), Some(grid), allows_int8)
}

fn matmul_nbits(cx: &mut Context) -> Result<Value> {
    accept(cx, 6, &["K", "N", "accuracy_level", "bits", "block_size", "weight_prepacked"])?;
    refuse_flags(cx, &["weight_prepacked"])?;
    let ([depth, columns, size], bits) = (matrix_sizes(cx)?, cx.attribute_or("bits", 4usize)?);
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    let (x, packed, scales, groups, bias) =
        (cx.input(0)?, cx.input(1)?, cx.input(2)?, cx.optional(4)?, cx.optional(5)?);
    let (format, blocks) = (QuantFormat::named(&format!("u{bits}"))?, depth.div_ceil(&size));
    let per_block = [columns.clone(), blocks.clone()];
    let zeros = match cx.optional(3)? {
        Some(packed) if cx.graph.dtype(packed) == DType::U8 => {
            let rows = cx.graph.reshape(packed, &[columns.clone(), (&blocks * bits).div_ceil(8)])?;
            unpack_bytes(cx, rows, bits, false).and_then(|zeros| cx.graph.slice(zeros, 1, 0, &blocks))?
        }
        Some(zeros) => cx.graph.reshape(zeros, &per_block)?,
        None => {
            let shape = if groups.is_some() { &per_block } else { &[columns.clone(), Dim::ONE] };
            middle_code(cx, bits).and_then(|zero| cx.graph.broadcast(zero, shape))?
        }
    };
    let (allows_int8, g) = (cx.attribute_or("accuracy_level", 0i64)? == 4, &mut cx.graph);
    let scales = g.reshape(scales, &per_block)?;
    let packed = g.reshape(packed, &[columns.clone(), (blocks * size * bits).div_floor(8)])?;
    let y = match groups {
        _ if depth == 0 => g.zeros(g.dtype(x), &[depth, columns]).and_then(|nothing| g.matmul(x, nothing))?,
        None => multiply_padded(g, x, &depth, (packed, format), [zeros, scales], allows_int8)?,
        // Each row of the matrix names its own block, so blocks are not runs of neighbors.
        Some(groups) => {
            let groups = g.slice(groups, 0, 0, &depth)?;
            let grid = Grid { scale: g.gather(scales, groups, 1)?, zero: Some(g.gather(zeros, groups, 1)?) };
            let codes = g.dequantize(packed, format).and_then(|codes| g.slice(codes, 1, 0, depth))?;
            let rows = grid.dequantize(g, codes, g.dtype(x))?;
            g.flip_matrices(rows).and_then(|weights| g.matmul(x, weights))?
        }
    };
    g.plus_bias(y, bias)
}

fn matmul_bnb4(cx: &mut Context) -> Result<Value> {
    accept(cx, 3, &["K", "N", "block_size", "quant_type", "training_mode", "transB"])?;
    let ([depth, columns, size], is_flipped) = (matrix_sizes(cx)?, cx.attribute_or("transB", true)?);
    let format = QuantFormat::named(match cx.required::<i64>("quant_type")? {
        0 => "fp4",
        1 => "nf4",
        other => bail!(Unsupported, "attribute \"quant_type\" is {other}, but must be 0 or 1"),
    })?;
    let (x, packed, scales, g) = (cx.input(0)?, cx.input(1)?, cx.input(2)?, &mut cx.graph);
    ensure!(g.dtype(packed) == DType::U8, Invalid, "packed codes must be u8, not {}", g.dtype(packed));
    let count = &depth * &columns;
    let packed = g.along(packed, 0, 1).and_then(|packed| g.slice(packed, 0, 0, count.div_ceil(2)))?;
    // The first code of each byte is its upper half.
    let packed = g.map(&[packed], |e, args| {
        let (first, second) = (e.binary(Binary::Shr, args[0], 4.0)?, e.binary(Binary::Shl, args[0], 4.0)?);
        e.binary(Binary::Or, first, second)
    })?;
    let groups = depth.div_floor(&size);
    if is_flipped && depth != 0 && &groups * &size == depth {
        let packed = g.reshape(packed, &[columns.clone(), depth.div_floor(2)])?;
        let grid = [g.zeros(DType::F32, &[columns.clone(), Dim::ONE])?, g.reshape(scales, &[columns, groups])?];
        return multiply_padded(g, x, &depth, (packed, format), grid, false);
    }

    // Blocks run on from one row into the next.
    let blocks = count.div_ceil(&size);
    let packed = g.fit_axis(packed, 0, &(&blocks * size.div_floor(2)), 0.0)?;
    let packed = g.reshape(packed, &[blocks.clone(), size.div_floor(2)])?;
    let (levels, scale) = (g.dequantize(packed, format)?, g.reshape(scales, &[blocks, Dim::ONE])?);
    let all = Grid { scale, zero: None }.dequantize(g, levels, g.dtype(x)).and_then(|blocks| g.along(blocks, 0, 1))?;
    let rows = g.slice(all, 0, 0, count).and_then(|all| g.reshape(all, &[columns, depth]))?;
    let weights = if is_flipped { g.flip_matrices(rows)? } else { rows };
    g.matmul(x, weights)
}

/// Gathers first, so that the table stays quantized.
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
