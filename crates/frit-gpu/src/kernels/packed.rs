//! Loads floats as they are stored, and widens them only where they are used. Many loads can then be under way at once.

use frit_compiler::View;
use frit_ir::DType;

use super::context::Context;
use super::operand::Operand;
use crate::lang::{Memory, Value};

/// A dense view that starts its buffer, read a few neighbors at a time.
pub enum Packed<'a, 'k> {
    /// Floats of this 16-bit type, two in a word.
    Pairs(Memory<'k>, DType),
    Elements(Operand<'a, 'k>),
}

/// The two 16-bit floats of a word.
pub fn halves(word: Value<'_>, dtype: DType) -> [Value<'_>; 2] {
    match dtype {
        DType::BF16 => [word << 16, word & 0xffff_0000u32].map(|bits| bits.bitcast(DType::F32)),
        _ => [word, word >> 16].map(|bits| bits.cast(DType::U16).bitcast(dtype).cast(DType::F32)),
    }
}

/// The reverse, for an even number of `f32`s.
pub fn pairs<'k>(values: &[Value<'k>], dtype: DType) -> Vec<Value<'k>> {
    values.chunks(2).map(|two| two[0].pack(two[1], dtype)).collect()
}

/// Numbers whose sum is `x`. All but the last are exactly `bf16`.
pub fn bf16_terms(x: Value<'_>, terms: usize) -> Vec<Value<'_>> {
    let mut parts = vec![x];
    for at in 0..terms - 1 {
        let (whole, leading) = (parts[at], (parts[at].bitcast(DType::U32) & 0xffff_0000u32).bitcast(DType::F32));
        parts[at] = leading;
        // An infinity less itself would be NaN.
        parts.push(whole.eq(leading).select(whole.like(0.0), whole - leading));
    }
    parts
}

impl<'a, 'k> Packed<'a, 'k> {
    /// For runs of up to eight, which start at multiples of their length.
    pub fn new(cx: &'a Context<'k>, view: &View, lanes: usize) -> Self {
        match cx.lowering.storage(view) {
            dtype if dtype.size() == 2 && lanes > 1 => Self::Pairs(cx.memory(view, DType::U32, lanes / 2), dtype),
            _ => Self::Elements(cx.operand(view, lanes)),
        }
    }

    /// The run that starts at this element.
    pub fn load(&self, start: Value<'k>) -> Vec<Value<'k>> {
        match self {
            Self::Pairs(memory, _) => memory.load(start / (2 * memory.lanes())),
            Self::Elements(operand) => operand.load(start),
        }
    }

    /// The same where it `is_needed`, and zeros elsewhere.
    pub fn load_if(&self, is_needed: Value<'k>, start: Value<'k>) -> Vec<Value<'k>> {
        let zeros = match self {
            Self::Pairs(memory, _) => vec![start.like(0); memory.lanes()],
            Self::Elements(operand) => vec![operand.zero(); operand.lanes],
        };
        start.builder().guarded(is_needed, &zeros, || self.load(start))
    }

    /// What was loaded, as `f32`s.
    pub fn widen(&self, loaded: &[Value<'k>]) -> Vec<Value<'k>> {
        match self {
            Self::Pairs(_, dtype) => loaded.iter().flat_map(|&word| halves(word, *dtype)).collect(),
            Self::Elements(_) => loaded.iter().map(|element| element.cast(DType::F32)).collect(),
        }
    }
}
