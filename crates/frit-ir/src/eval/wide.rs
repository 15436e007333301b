//! The two types that arithmetic happens in, and access to tensors' elements as either.

use crate::{DType, Limits, Reduction, Result, Scalar, Tensor};

/// Calls a generic function with the [`Wide`] type that holds a tensor's elements.
macro_rules! widened {
    ($tensor:expr, $module:ident::$function:ident($($argument:expr),*)) => {
        match $tensor.dtype().is_float() {
            true => $module::$function::<f64>($($argument),*),
            false => $module::$function::<i128>($($argument),*),
        }
    };
}
pub(super) use widened;

/// `f64` for every float, and `i128` for every integer and `bool`.
pub(super) trait Wide: Copy + Default + PartialOrd {
    fn from_scalar(value: Scalar) -> Self;
    fn to_scalar(self, dtype: DType) -> Scalar;
    fn combine(self, kind: Reduction, other: Self) -> Self;
    /// `self + a * b`.
    fn add_product(self, a: Self, b: Self) -> Self;
    /// A sum over its count.
    fn mean(self, count: usize) -> Self;
    fn is_nan(self) -> bool;
}

impl Wide for f64 {
    fn from_scalar(value: Scalar) -> Self {
        if value.dtype() == DType::F32 { f32::from_bits(value.bits() as u32).into() } else { value.to_f64() }
    }

    fn to_scalar(self, dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, self)
    }

    fn combine(self, kind: Reduction, other: Self) -> Self {
        match kind {
            Reduction::Sum | Reduction::Mean => self + other,
            Reduction::Product => self * other,
            _ if self.is_nan() || other.is_nan() => Self::NAN,
            Reduction::Max => std::cmp::max_by(self, other, Self::total_cmp),
            Reduction::Min => std::cmp::min_by(self, other, Self::total_cmp),
        }
    }

    fn add_product(self, a: Self, b: Self) -> Self {
        self + a * b
    }

    fn mean(self, count: usize) -> Self {
        self / count as Self
    }

    fn is_nan(self) -> bool {
        Self::is_nan(self)
    }
}

impl Wide for i128 {
    fn from_scalar(value: Scalar) -> Self {
        value.to_i128()
    }

    fn to_scalar(self, dtype: DType) -> Scalar {
        Scalar::from_i128(dtype, self)
    }

    fn combine(self, kind: Reduction, other: Self) -> Self {
        match kind {
            Reduction::Sum | Reduction::Mean => self.wrapping_add(other),
            Reduction::Product => self.wrapping_mul(other),
            Reduction::Max => self.max(other),
            Reduction::Min => self.min(other),
        }
    }

    // No element type is wider than 64 bits, so the rest would be cut off anyway.
    fn add_product(self, a: Self, b: Self) -> Self {
        (self as i64).wrapping_add((a as i64).wrapping_mul(b as i64)).into()
    }

    fn mean(self, count: usize) -> Self {
        self.checked_div(count as Self).unwrap_or(0)
    }

    fn is_nan(self) -> bool {
        false
    }
}

/// A tensor's elements, by their row-major positions.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(tensor: &'a Tensor) -> Self {
        Self { dtype: tensor.dtype(), bytes: tensor.bytes() }
    }

    #[inline]
    pub fn bits(self, at: usize) -> u64 {
        match self.dtype.size() {
            1 => self.bytes[at].into(),
            2 => u16::from_le_bytes(self.bytes.as_chunks().0[at]).into(),
            4 => u32::from_le_bytes(self.bytes.as_chunks().0[at]).into(),
            _ => u64::from_le_bytes(self.bytes.as_chunks().0[at]),
        }
    }

    #[inline]
    pub fn get<W: Wide>(self, at: usize) -> W {
        W::from_scalar(Scalar::from_bits(self.dtype, self.bits(at)))
    }
}

/// A tensor's elements for writing, by their row-major positions.
pub(super) struct Writer<'a> {
    dtype: DType,
    bytes: &'a mut [u8],
}

impl<'a> Writer<'a> {
    pub fn new(tensor: &'a mut Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype(), bytes: tensor.bytes_mut()? })
    }

    #[inline]
    pub fn set_bits(&mut self, at: usize, bits: u64) {
        match self.dtype.size() {
            1 => self.bytes[at] = bits as u8,
            2 => self.bytes.as_chunks_mut().0[at] = (bits as u16).to_le_bytes(),
            4 => self.bytes.as_chunks_mut().0[at] = (bits as u32).to_le_bytes(),
            _ => self.bytes.as_chunks_mut().0[at] = bits.to_le_bytes(),
        }
    }

    #[inline]
    pub fn set<W: Wide>(&mut self, at: usize, value: W) {
        self.set_bits(at, value.to_scalar(self.dtype).bits());
    }

    /// Writes `values` from position `start` on.
    pub fn set_all<W: Wide>(&mut self, start: usize, values: &[W]) {
        values.iter().enumerate().for_each(|(at, &value)| self.set(start + at, value));
    }
}

/// Working memory of `count` zeros, refused if it is over the limit.
pub(super) fn scratch<T: Copy + Default>(count: usize, limits: &Limits) -> Result<Vec<T>> {
    limits.filled(T::default(), count, "working memory")
}

/// `sums += factor * row`, element by element.
pub(super) fn add_scaled<W: Wide>(sums: &mut [W], factor: W, row: &[W]) {
    sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum = sum.add_product(factor, value));
}
