//! The running total of a reduction, in a form that needs no infinity to start from.
//!
//! The largest or smallest of some floats is found among integers that are ordered as they are, as in a radix sort.

use frit_ir::{DType, Reduction, Scalar};

use super::wide;
use crate::lang::{Builder, Value};

/// Combines elements of one type.
#[derive(Clone, Copy)]
pub struct Reducer {
    kind: Reduction,
    element: DType,
}

impl Reducer {
    pub fn new(kind: Reduction, element: DType) -> Self {
        Self { kind, element }
    }

    fn has_keys(self) -> bool {
        self.element.is_float() && matches!(self.kind, Reduction::Max | Reduction::Min)
    }

    /// The type of a total.
    pub fn dtype(self) -> DType {
        match wide(self.element) {
            DType::F32 if self.has_keys() => DType::I32,
            DType::F64 if self.has_keys() => DType::I64,
            dtype => dtype,
        }
    }

    /// The total of no elements.
    pub fn identity(self, k: &Builder) -> Value<'_> {
        self.total_of(k.constant(self.kind.identity(self.element)))
    }

    /// The total of one element. A NaN gets the key that beats all others, which is that of a NaN.
    pub fn total_of(self, element: Value<'_>) -> Value<'_> {
        let (element, dtype) = (element.cast(wide(self.element)), self.dtype());
        if !self.has_keys() {
            return element;
        }
        let winner = if self.kind == Reduction::Max { Scalar::highest(dtype) } else { Scalar::lowest(dtype) };
        element.is_nan().select(element.builder().constant(winner), flip_negative(element.bitcast(dtype)))
    }

    /// The total of two totals.
    pub fn combine<'k>(self, a: Value<'k>, b: Value<'k>) -> Value<'k> {
        a.binary(self.kind.binary(), b)
    }

    /// What a total stands for, in the [`wide`] type of the elements.
    pub fn result(self, total: Value<'_>) -> Value<'_> {
        if self.has_keys() { flip_negative(total).bitcast(wide(self.element)) } else { total }
    }
}

/// Turns the bits of a float into its key, and back.
fn flip_negative(bits: Value<'_>) -> Value<'_> {
    let all_but_sign = bits.builder().constant(Scalar::highest(bits.dtype()));
    bits ^ ((bits >> (bits.dtype().bits() - 1)) & all_but_sign)
}
