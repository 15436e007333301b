//! The block formats of GGUF files.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Dim, Limits, Result, Scalar, Tensor, Value, ensure, error};

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("DequantizePacked", dequantize_packed).note("the formats q4_0 to q8_k, iq4_nl, iq4_xs and mxfp4")];

struct Format {
    name: &'static str,
    elements: usize,
    bytes: usize,
    /// The element of a block at a position.
    element: fn(&[u8], usize) -> f32,
}

const fn format(name: &'static str, elements: usize, bytes: usize, element: fn(&[u8], usize) -> f32) -> Format {
    Format { name, elements, bytes, element }
}

const FORMATS: &[Format] = &[
    format("gguf:q4_0", 32, 18, |b, at| half(b) * (field(&b[2..], 4, 16, at) - 8.0)),
    format("gguf:q4_1", 32, 20, |b, at| half(b) * field(&b[4..], 4, 16, at) + half(&b[2..])),
    format("gguf:q5_0", 32, 22, |b, at| half(b) * (five_bits(&b[2..], at) - 16.0)),
    format("gguf:q5_1", 32, 24, |b, at| half(b) * five_bits(&b[4..], at) + half(&b[2..])),
    format("gguf:q8_0", 32, 34, |b, at| half(b) * signed(b[2 + at])),
    format("gguf:q8_1", 32, 36, |b, at| half(b) * signed(b[4 + at])),
    format("gguf:q2_k", 256, 84, |b, at| {
        let (scale, floor) = (f32::from(b[at / 16] & 15), f32::from(b[at / 16] >> 4));
        half(&b[80..]) * scale * field(&b[16..], 2, 32, at) - half(&b[82..]) * floor
    }),
    format("gguf:q3_k", 256, 110, |b, at| {
        let scale = field(&b[96..], 4, 8, at / 16) + 16.0 * field(&b[104..], 2, 4, at / 16) - 32.0;
        half(&b[108..]) * scale * (field(&b[32..], 2, 32, at) + 4.0 * field(b, 1, 32, at) - 4.0)
    }),
    format("gguf:q4_k", 256, 144, |b, at| six_bit_affine(b, at / 32, field(&b[16..], 4, 32, at))),
    format("gguf:q5_k", 256, 176, |b, at| {
        six_bit_affine(b, at / 32, field(&b[48..], 4, 32, at) + 16.0 * field(&b[16..], 1, 32, at))
    }),
    format("gguf:q6_k", 256, 210, |b, at| {
        half(&b[208..]) * signed(b[192 + at / 16]) * (field(b, 4, 64, at) + 16.0 * field(&b[128..], 2, 32, at) - 32.0)
    }),
    format("gguf:q8_k", 256, 292, |b, at| number(DType::F32, b) * signed(b[4 + at])),
    format("gguf:iq4_nl", 32, 18, |b, at| half(b) * uneven_level(&b[2..], at)),
    format("gguf:iq4_xs", 256, 136, |b, at| {
        let scale = field(&b[4..], 4, 1, at / 32) + 16.0 * field(&b[2..], 2, 1, at / 32) - 32.0;
        half(b) * scale * uneven_level(&b[8..], at)
    }),
    format("gguf:mxfp4", 32, 17, |b, at| {
        let level = number(DType::F4E2M1, &[field(&b[1..], 4, 16, at) as u8]);
        (f64::from(level) * 2f64.powi(i32::from(b[0]) - 127)) as f32
    }),
];

fn number(dtype: DType, bytes: &[u8]) -> f32 {
    Scalar::read(dtype, bytes).to_f64() as f32
}

fn half(bytes: &[u8]) -> f32 {
    number(DType::F16, bytes)
}

fn signed(byte: u8) -> f32 {
    f32::from(byte as i8)
}

/// Field `at`, where each `run` of bytes first gives the lowest fields of all its bytes, then the next ones.
fn field(bytes: &[u8], bits: usize, run: usize, at: usize) -> f32 {
    let (plane, per_byte) = (at / run, 8 / bits);
    f32::from(bytes[plane / per_byte * run + at % run] >> (plane % per_byte * bits) & ((1 << bits) - 1))
}

/// Four bytes of high bits, and then the low four bits.
fn five_bits(bytes: &[u8], at: usize) -> f32 {
    16.0 * field(bytes, 1, 1, at) + field(&bytes[4..], 4, 16, at)
}

fn uneven_level(bytes: &[u8], at: usize) -> f32 {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    LEVELS[field(bytes, 4, 16, at) as usize].into()
}

/// Scales and lowers a code, where twelve bytes hold two numbers of six bits for each of a block's eight parts.
fn six_bit_affine(block: &[u8], part: usize, code: f32) -> f32 {
    let six_bits = |which: usize| match (block[4 + 4 * which + part % 4], part) {
        (byte, ..4) => f32::from(byte & 63),
        (byte, _) => f32::from(byte >> 6 << 4 | block[8 + part] >> (4 * which) & 15),
    };
    half(block) * six_bits(0) * code - half(&block[2..]) * six_bits(1)
}

/// Takes bytes, and gives a vector of `f32`s.
struct Decode(&'static Format);

impl CustomOp for Decode {
    fn name(&self) -> &str {
        "DequantizePacked"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (Format { elements, bytes, element, .. }, packed) = (self.0, inputs[0].bytes());
        let decode = |at: usize| Ok(element(&packed[at / elements * bytes..], at % elements).into());
        Ok(vec![Tensor::from_fn(DType::F32, &[packed.len() / bytes * elements], limits, decode)?])
    }
}

fn dequantize_packed(cx: &mut Context) -> Result<Value> {
    let (x, name, to) = (cx.input(0)?, cx.required::<&str>("format")?, cx.attribute_or("output_dtype", DType::F32)?);
    let format = FORMATS.iter().find(|format| format.name == name);
    let format = format.ok_or_else(|| error!(Unsupported, "the format {name:?} is not supported"))?;
    let shape: Vec<_> = cx.required::<Vec<usize>>("shape")?.into_iter().map(Dim::from).collect();
    ensure!(cx.graph.dtype(x) == DType::U8 && !shape.is_empty(), Invalid, "it needs bytes, and a shape with an axis");
    cx.graph.quotient(&shape[shape.len() - 1], format.elements, "the last axis")?;
    let count = Dim::product(&shape);
    cx.graph.require_shape(x, &[count.div_floor(format.elements) * format.bytes], "the blocks")?;
    let y = cx.host(Arc::new(Decode(format)), &[x], vec![(DType::F32, vec![Some(count)])])?[0];
    cx.graph.reshape(y, &shape).and_then(|y| cx.graph.cast(y, to))
}
