//! The table of quantized formats. A new format is one row here.
//!
//! Offsets count bytes from the start of a block. The rows with a GGUF type follow the block layouts of ggml.

use super::Factor::{self, E8M0, F16, F32, Integer, Negate, SixBits};
use super::{Integers, Plane, QuantFormat};
use crate::DType;

/// Every format.
pub static FORMATS: &[QuantFormat] = &[
    // Bare quants, lowest bits first. ONNX's operators keep their zero points and scales in tensors of their own.
    format("u2", 16, 4, unsigned(&[plane(0, 2, 1)])),
    format("u4", 8, 4, unsigned(&[plane(0, 4, 1)])),
    format("u8", 4, 4, unsigned(&[bytes(0)])),
    format("fp4", 8, 4, unsigned(&[plane(0, 4, 1)])).levels(&BITSANDBYTES_FP4, DType::F32),
    format("nf4", 8, 4, unsigned(&[plane(0, 4, 1)])).levels(&NORMAL_FLOAT, DType::F32),
    // One scale for each block of 32.
    format("q4_0", 32, 18, centered(&[plane(2, 4, 16)], 8)).scale(32, &[F16(0)]).gguf(2),
    format("q4_1", 32, 20, unsigned(&[plane(4, 4, 16)])).scale(32, &[F16(0)]).offset(&[F16(2)]).gguf(3),
    format("q5_0", 32, 22, centered(&[plane(6, 4, 16), plane(2, 1, 1)], 16)).scale(32, &[F16(0)]).gguf(6),
    format("q5_1", 32, 24, unsigned(&[plane(8, 4, 16), plane(4, 1, 1)])).scale(32, &[F16(0)]).offset(&[F16(2)]).gguf(7),
    format("q8_0", 32, 34, signed(&[bytes(2)])).scale(32, &[F16(0)]).gguf(8),
    format("q8_1", 32, 36, signed(&[bytes(4)])).scale(32, &[F16(0)]).gguf(9),
    format("iq4_nl", 32, 18, unsigned(&[plane(2, 4, 16)])).levels(&IQ4, DType::I8).scale(32, &[F16(0)]).gguf(20),
    format("mxfp4", 32, 17, unsigned(&[plane(1, 4, 16)])).levels(&TWICE_E2M1, DType::I8).scale(32, &[E8M0(0)]).gguf(39),
    // Blocks of 256, whose groups have quantized scales of their own.
    format("q2_k", 256, 84, unsigned(&[plane(16, 2, 32)]))
        .scale(16, &[F16(80), Integer(unsigned(&[plane(0, 4, 16)]))])
        .offset(&[Negate, F16(82), Integer(unsigned(&[plane(0, 4, 16).skipping(16)]))])
        .gguf(10),
    format("q3_k", 256, 110, centered(&[plane(32, 2, 32), plane(0, 1, 32)], 4))
        .scale(16, &[F16(108), Integer(centered(&[plane(96, 4, 8), plane(104, 2, 4)], 32))])
        .gguf(11),
    format("q4_k", 256, 144, unsigned(&[plane(16, 4, 32)]))
        .scale(32, &[F16(0), SixBits(4, 0)])
        .offset(&[Negate, F16(2), SixBits(4, 1)])
        .gguf(12),
    format("q5_k", 256, 176, unsigned(&[plane(48, 4, 32), plane(16, 1, 32)]))
        .scale(32, &[F16(0), SixBits(4, 0)])
        .offset(&[Negate, F16(2), SixBits(4, 1)])
        .gguf(13),
    format("q6_k", 256, 210, centered(&[plane(0, 4, 64), plane(128, 2, 32)], 32))
        .scale(16, &[F16(208), Integer(signed(&[bytes(192)]))])
        .gguf(14),
    format("q8_k", 256, 292, signed(&[bytes(4)])).scale(256, &[F32(0)]).gguf(15),
    format("iq4_xs", 256, 136, unsigned(&[plane(8, 4, 16)]))
        .levels(&IQ4, DType::I8)
        .scale(32, &[F16(0), Integer(centered(&[plane(4, 4, 1), plane(2, 2, 1)], 32))])
        .gguf(23),
];

const IQ4: [f32; 16] = [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// The four-bit float of the OCP Microscaling formats, doubled so that its levels are integers.
const TWICE_E2M1: [f32; 16] = [0., 1., 2., 3., 4., 6., 8., 12., -0., -1., -2., -3., -4., -6., -8., -12.];

const BITSANDBYTES_FP4: [f32; 16] = {
    let (twelfths, mut levels, mut quant) = ([0., 0.0625, 8., 12., 4., 6., 2., 3.], [0.; 16], 0);
    while quant < 16 {
        levels[quant] = twelfths[quant % 8] / if quant < 8 { 12. } else { -12. };
        quant += 1;
    }
    levels
};

/// Dettmers et al. 2023, "QLoRA".
const NORMAL_FLOAT: [f32; 16] = [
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

const fn format(name: &'static str, block: usize, bytes: usize, quants: Integers) -> QuantFormat {
    let (dot, group) = (DType::I8, block);
    QuantFormat { name, block, bytes, group, quants, levels: None, scale: &[], offset: &[], dot, gguf_type: None }
}

impl QuantFormat {
    const fn levels(self, levels: &'static [f32; 16], dot: DType) -> Self {
        Self { levels: Some(levels), dot, ..self }
    }

    const fn scale(self, group: usize, scale: &'static [Factor]) -> Self {
        Self { group, scale, ..self }
    }

    const fn offset(self, offset: &'static [Factor]) -> Self {
        Self { offset, ..self }
    }

    const fn gguf(self, number: u32) -> Self {
        Self { gguf_type: Some(number), ..self }
    }
}

const fn plane(offset: usize, bits: usize, run: usize) -> Plane {
    Plane { offset, bits, run, skipped: 0 }
}

const fn bytes(offset: usize) -> Plane {
    plane(offset, 8, 4)
}

impl Plane {
    const fn skipping(self, skipped: usize) -> Self {
        Self { skipped, ..self }
    }
}

const fn centered(planes: &'static [Plane], zero: u8) -> Integers {
    Integers { planes, zero, is_signed: false }
}

const fn unsigned(planes: &'static [Plane]) -> Integers {
    centered(planes, 0)
}

const fn signed(planes: &'static [Plane]) -> Integers {
    Integers { planes, zero: 128, is_signed: true }
}
