//! Codes that are packed into bytes or words, least significant first.

use frit_ir::{Binary, DType, Graph, Reduction, Result, Tensor, Value, bail, ensure};

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use frit_nn::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] = &[Operator::one("Pack", pack), Operator::one("Unpack", unpack)];

/// Numbers that are written with `count` digits in a base. `radix` to the power of `count` fits an `i64`, or is 2^63.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: usize,
}

impl Digits {
    fn bits(count: u32) -> Self {
        Self { radix: 2, count: count as usize }
    }

    /// How the node groups its codes, and the bits that a group takes.
    fn read(cx: &Context) -> Result<(Self, u32)> {
        let (radix, count) =
            match (cx.attribute::<i64>("bits")?, cx.attribute::<i64>("radix")?, cx.attribute("group_size")?) {
                (Some(bits @ 1..=8), None, None) => (1 << bits, 1),
                (None, Some(radix @ 2..=256), Some(count @ 1..64usize)) => (radix, count),
                _ => bail!(Invalid, "it needs either 1 to 8 bits, or a radix of 2 to 256 and a positive group size"),
            };
        let Some(groups) = radix.checked_pow(count as u32) else {
            bail!(Invalid, "{count} digits of radix {radix} do not fit 63 bits");
        };
        Ok((Self { radix, count }, (groups - 1).ilog2() + 1))
    }

    fn place_values(self, graph: &mut Graph) -> Result<Value> {
        graph.constant(Tensor::vector((0..self.count as u32).map(|place| self.radix.pow(place)).collect()))
    }

    /// Reads the last axis as numbers. Digits that are missing at its end are zeros.
    fn join(self, graph: &mut Graph, digits: Value) -> Result<Value> {
        let (numbers, last) = (graph.width(digits)?.div_ceil(self.count), graph.rank(digits) - 1);
        let digits = graph.fit_axis(digits, last, &(&numbers * self.count), 0.0)?;
        let (digits, places) =
            (graph.split_axis(digits, last, &[numbers, self.count.into()])?, self.place_values(graph)?);
        let sums = graph
            .binary(Binary::Mul, digits, places)
            .and_then(|terms| graph.reduce(Reduction::Sum, terms, &[last + 1]))?;
        graph.squeeze(sums, &[last + 1])
    }

    /// Writes the numbers of the last axis one after another.
    fn split(self, graph: &mut Graph, numbers: Value) -> Result<Value> {
        let rank = graph.rank(numbers);
        let operands = [graph.unsqueeze(numbers, rank)?, self.place_values(graph)?];
        let digits = graph.map(&operands, |e, args| {
            e.div(args[0], args[1]).and_then(|shifted| e.binary(Binary::Rem, shifted, self.radix as f64))
        })?;
        graph.merge_axes(digits, rank - 1..rank + 1)
    }
}

fn word_bits(dtype: DType) -> Result<u32> {
    ensure!(matches!(dtype, DType::U8 | DType::U32), Invalid, "packed words must be u8 or u32, not {dtype}");
    Ok(dtype.bits())
}

/// Runs `convert` on the node's first input as `i64`, with the node's axis last.
fn along_axis(
    cx: &mut Context,
    to: DType,
    convert: impl FnOnce(&mut Graph, Value, usize) -> Result<Value>,
) -> Result<Value> {
    let x = cx.input(0)?;
    let (axis, last, g) = (cx.axis(-1, cx.graph.rank(x))?, cx.graph.rank(x) - 1, &mut cx.graph);
    let x = g.move_axis(x, axis, last).and_then(|x| g.cast(x, DType::I64))?;
    let y = convert(g, x, last).and_then(|y| g.cast(y, to))?;
    g.move_axis(y, last, axis)
}

fn pack(cx: &mut Context) -> Result<Value> {
    let ((codes, width), to) = (Digits::read(cx)?, cx.attribute_or("output_type", DType::U8)?);
    along_axis(cx, to, |g, x, _| {
        let bits = codes.join(g, x).and_then(|groups| Digits::bits(width).split(g, groups))?;
        Digits::bits(word_bits(to)?).join(g, bits)
    })
}

fn unpack(cx: &mut Context) -> Result<Value> {
    let ((codes, width), word) = (Digits::read(cx)?, word_bits(cx.graph.dtype(cx.input(0)?))?);
    let count = cx.input(1).and_then(|count| cx.dim(count)).and_then(|count| cx.as_length(count))?;
    let used = count.div_ceil(codes.count) * i64::from(width);
    along_axis(cx, DType::U8, |g, x, last| {
        g.require_equal(&g.width(x)?, &used.div_ceil(i64::from(word)), "the number of words does not fit the count")?;
        let bits = Digits::bits(word).split(g, x).and_then(|bits| g.slice(bits, last, 0, used))?;
        let all = Digits::bits(width).join(g, bits).and_then(|groups| codes.split(g, groups))?;
        g.slice(all, last, 0, count)
    })
}

/// The codes of 2, 4 or 8 bits in the bytes along the last axis. A weight stays packed until a back end needs it.
pub(in crate::onnx::ops) fn unpack_bytes(
    cx: &mut Context,
    bytes: Value,
    bits: usize,
    high_first: bool,
) -> Result<Value> {
    ensure!(cx.graph.dtype(bytes) == DType::U8, Invalid, "packed codes must be u8, not {}", cx.graph.dtype(bytes));
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    if bits == 8 {
        return Ok(bytes);
    }
    let (rank, mask, g) = (cx.graph.rank(bytes), (1u8 << bits) - 1, &mut cx.graph);
    let bytes = g.unsqueeze(bytes, rank)?;
    // A map for each place in a byte runs along whole rows, where one that broadcasts the shifts would not.
    let place = |shift: usize| {
        let shift = if high_first { 8 - bits - shift } else { shift };
        g.map(&[bytes], |e, args| {
            e.binary(Binary::Shr, args[0], shift as f64)
                .and_then(|shifted| e.binary(Binary::And, shifted, f64::from(mask)))
        })
    };
    let places: Vec<_> = (0..8).step_by(bits).map(place).collect::<Result<_>>()?;
    let codes = g.concat(&places, rank)?;
    g.merge_axes(codes, rank - 1..rank + 1)
}
