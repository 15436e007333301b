//! Block-quantized weights: one table of formats, like ggml's type traits, and one decoder for all of them.
//!
//! A row of weights is a sequence of *blocks* of a fixed number of bytes. A block holds a small integer for each
//! weight (its *quant*, as ggml says), and a scale and an offset for each *group* of neighbors:
//!
//! ```text
//! weight = (level(quant) - zero) * scale + offset
//! ```
//!
//! A row of [`FORMATS`] only says where those bits lie. The decoder is written once over the [`Decoder`] trait, which the
//! reference interpreter, the CPU's vectors and the GPU's kernel language implement. So a new row runs on every device.

mod byte_grid;
mod decode;
mod encode;
mod formats;
mod graph;
mod panels;
#[cfg(test)]
mod tests;

use std::fmt;
use std::hash::{Hash, Hasher};

pub use byte_grid::ByteGrid;
pub use decode::{Affine, Decoder};
pub use formats::FORMATS;
pub use panels::{Factors, Panels, UNIT};

use crate::{DType, Result, error};

/// The weights that share a scale and a zero point in an [`Op::Linear`](crate::Op::Linear) are a multiple of this many.
pub const GROUP_UNIT: usize = 8;

/// A way to store weights in blocks.
pub struct QuantFormat {
    name: &'static str,
    block: usize,
    bytes: usize,
    group: usize,
    quants: Integers,
    /// What each quant stands for, if not for itself.
    levels: Option<&'static [f32; 16]>,
    /// A group's scale is the product of these. With none, it is 1.
    scale: &'static [Factor],
    /// A group's offset is the product of these. With none, it is 0.
    offset: &'static [Factor],
    dot: DType,
    gguf_type: Option<u32>,
}

/// An array of fields of 1, 2, 4 or 8 bits.
///
/// Each `run` of bytes gives the lowest field of all its bytes, then the next field of all its bytes, and so on. With
/// four bits and a run of 16, field 0 is the low half of byte 0, and field 16 is its high half.
#[derive(Clone, Copy)]
struct Plane {
    offset: usize,
    bits: usize,
    /// A power of two. For quants it is not 2, so that four neighbors always lie in one word.
    run: usize,
    /// The fields at the start that belong to another array.
    skipped: usize,
}

/// An array of integers of up to eight bits.
#[derive(Clone, Copy)]
struct Integers {
    /// The lowest bits first.
    planes: &'static [Plane],
    /// What is subtracted from each.
    zero: u8,
    /// Whether they are bytes in two's complement.
    is_signed: bool,
}

/// A factor of a group's scale or offset. The numbers are offsets in the block.
#[derive(Clone, Copy)]
enum Factor {
    Negate,
    F16(usize),
    F32(usize),
    /// A byte `e` that stands for `2^(e - 128)`.
    E8M0(usize),
    /// One integer for each group.
    Integer(Integers),
    /// Array 0 or array 1 of the two that share twelve bytes in the K-quants, each with eight integers of six bits.
    SixBits(usize, usize),
}

impl QuantFormat {
    /// The format with this name, in either case.
    pub fn named(name: &str) -> Result<&'static Self> {
        FORMATS.iter().find(|format| format.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
            error!(Unsupported, "the quantized format {name:?} is not one of {}", names.join(", "))
        })
    }

    /// Its name, in lower case.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The weights in a block: a power of two.
    #[inline]
    pub fn block(&self) -> usize {
        self.block
    }

    /// The bytes that a block takes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The neighboring weights that share a scale and an offset: a power of two.
    #[inline]
    pub fn group(&self) -> usize {
        self.group
    }

    /// The type that activations are rounded to where a file asks for that: `i8` if the levels are integers, and
    /// otherwise `f32`.
    pub fn dot_type(&self) -> DType {
        self.dot
    }

    /// The number that GGUF files know it by.
    pub fn gguf_type(&self) -> Option<u32> {
        self.gguf_type
    }

    /// Whether its blocks hold only quants, so that zero points and scales may be given beside them.
    pub fn is_bare(&self) -> bool {
        self.scale.is_empty()
    }

    /// The bits of a quant, if a row is nothing but unsigned integers, one after another from the lowest bits on.
    pub fn plain_bits(&self) -> Option<usize> {
        let &Integers { planes: &[plane], zero: 0, .. } = &self.quants else { return None };
        (self.is_bare() && self.levels.is_none() && (plane.run == 1 || plane.bits == 8)).then_some(plane.bits)
    }

    /// The bytes to put in front of a block so that its quants start on 32-bit words.
    #[inline]
    pub fn alignment_padding(&self) -> usize {
        self.quants.planes[0].offset.wrapping_neg() % 4
    }
}

impl PartialEq for QuantFormat {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for QuantFormat {}

impl Hash for QuantFormat {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Display for QuantFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl fmt::Debug for QuantFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
