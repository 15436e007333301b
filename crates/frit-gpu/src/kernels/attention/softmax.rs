//! The arithmetic of the online softmax for kernels that run on any GPU.
//!
//! Metal compiles with fast math, which assumes that no float is infinite. So nothing here makes an infinity: the running
//! maximum starts at the lowest float, a key that takes no part has a flag, and special values are told by their bits.

use std::f64::consts::LOG2_E;

use frit_ir::DType;

use crate::lang::Value;

const INFINITY: u32 = f32::INFINITY.to_bits();
const NEG_INFINITY: u32 = f32::NEG_INFINITY.to_bits();

/// A score this far below the largest weighs nothing in `f32`, in base two or in base e.
const FARTHEST_GAP: f32 = -150.0;

/// A query's score for one key.
#[derive(Clone, Copy)]
pub struct Score<'k> {
    pub value: Value<'k>,
    /// Whether the key takes part in the softmax.
    pub counts: Value<'k>,
}

impl<'k> Score<'k> {
    /// A scaled product with its bias added, or replaced by the bias if that is a mask.
    pub fn new(product: Value<'k>, bias: Option<Value<'k>>, mask_level: f32) -> Self {
        let Some(bias) = bias else { return Self { value: product, counts: product.builder().constant(true) } };
        let value = if mask_level.is_finite() {
            is_mask(bias, mask_level).select(bias, product + bias)
        } else {
            product + bias
        };
        Self { value, counts: !is_neg_infinity(bias) }
    }

    /// The same, but left out unless `condition` holds.
    pub fn only_if(self, condition: Value<'k>) -> Self {
        Self { counts: self.counts & condition, ..self }
    }

    /// The larger of `largest` and this, if it counts.
    pub fn raise(self, largest: Value<'k>) -> Value<'k> {
        largest.fast_max(self.counts.select(self.value, f32::MIN))
    }

    /// Its weight, where that of `largest` is 1.
    pub fn weight(self, largest: Value<'k>) -> Value<'k> {
        self.counts.select(exp(self.value, largest), 0.0)
    }
}

/// `exp(score - largest)`.
pub fn exp<'k>(score: Value<'k>, largest: Value<'k>) -> Value<'k> {
    exp2(score - largest, LOG2_E)
}

/// `2^(gap * unit)`, for a gap that is not positive. It may be as low as a mask, where the product would overflow.
pub fn exp2(gap: Value<'_>, unit: f64) -> Value<'_> {
    gap.lt(FARTHEST_GAP).select(gap.like(0.0), (gap * unit).fast_exp2())
}

/// Whether `bias` is at most `mask_level`. The bits of negative floats rise as they fall.
pub fn is_mask(bias: Value<'_>, mask_level: f32) -> Value<'_> {
    (bias.bitcast(DType::U32) - mask_level.to_bits()).le(NEG_INFINITY - mask_level.to_bits())
}

pub fn is_neg_infinity(x: Value<'_>) -> Value<'_> {
    x.bitcast(DType::U32).eq(NEG_INFINITY)
}

/// Whether none of `values` is infinite or NaN. There is at least one.
pub fn are_finite<'k>(values: &[Value<'k>]) -> Value<'k> {
    let size = |value: &Value<'k>| value.bitcast(DType::U32) & (u32::MAX >> 1);
    values[1..].iter().map(size).fold(size(&values[0]), Value::fast_max).lt(INFINITY)
}
