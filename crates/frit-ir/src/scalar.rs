//! One value of any element type, and the meaning of a cast.

use std::fmt;

use crate::minifloat::{Minifloat, decode_e8m0, encode_e8m0};
use crate::{DType, Element};

/// One element, held as its bits. Two are equal when their types and bits are, so a NaN equals itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The element with these bits. Those beyond the type's width are ignored.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        Self { dtype, bits: bits & (u64::MAX >> (64 - dtype.bits())) }
    }

    /// Casts a float. A float type rounds to nearest. An integer type truncates and saturates, and takes NaN as zero.
    pub fn from_f64(dtype: DType, value: f64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::F64 => value.to_bits(),
            DType::F32 => u64::from((value as f32).to_bits()),
            DType::F8E8M0 => encode_e8m0(value),
            _ => match Minifloat::of(dtype) {
                Some(format) => format.encode(value),
                None => (value as i128).clamp(Self::lowest(dtype).to_i128(), Self::highest(dtype).to_i128()) as u64,
            },
        };
        Self::from_bits(dtype, bits)
    }

    /// Casts an integer. An integer type wraps, and a float type rounds to nearest.
    pub fn from_i128(dtype: DType, value: i128) -> Self {
        match dtype {
            DType::Bool => Self::from(value != 0),
            DType::F32 => Self::from(value as f32),
            _ if dtype.is_float() => Self::from_f64(dtype, value as f64),
            _ => Self::from_bits(dtype, value as u64),
        }
    }

    /// The smallest value of an integer type, `false`, or negative infinity.
    pub fn lowest(dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::from_f64(dtype, f64::NEG_INFINITY),
            _ => Self::from_bits(dtype, u64::from(dtype.is_signed_integer()) << (dtype.bits() - 1)),
        }
    }

    /// The largest value of an integer type, `true`, or infinity.
    pub fn highest(dtype: DType) -> Self {
        match dtype {
            _ if dtype.is_float() => Self::from_f64(dtype, f64::INFINITY),
            _ => Self::from_bits(dtype, !Self::lowest(dtype).bits),
        }
    }

    /// Its type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// Its bits, with zeros above the type's width.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// Its value, which is exact unless it is an integer beyond 2^53.
    pub fn to_f64(self) -> f64 {
        match self.dtype {
            DType::F64 => f64::from_bits(self.bits),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F8E8M0 => decode_e8m0(self.bits),
            dtype => Minifloat::of(dtype).map_or_else(|| self.to_i128() as f64, |format| format.decode(self.bits)),
        }
    }

    /// Its value, which is exact unless it is a float.
    pub fn to_i128(self) -> i128 {
        let spare = 64 - self.dtype.bits();
        match self.dtype {
            dtype if dtype.is_float() => self.to_f64() as i128,
            dtype if dtype.is_signed_integer() => (((self.bits << spare) as i64) >> spare).into(),
            _ => self.bits.into(),
        }
    }

    /// Converts it as [`Scalar::from_f64`] or [`Scalar::from_i128`] does. This defines a cast for every device.
    #[must_use]
    pub fn cast(self, to: DType) -> Self {
        match self.dtype {
            from if from == to => self,
            from if from.is_float() => Self::from_f64(to, self.to_f64()),
            _ => Self::from_i128(to, self.to_i128()),
        }
    }

    /// Reads an element from the start of `bytes`.
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        Self::from_bits(dtype, u64::from_le_bytes(word))
    }

    /// Writes it to the start of `bytes`.
    pub fn write(self, bytes: &mut [u8]) {
        let size = self.dtype.size();
        bytes[..size].copy_from_slice(&self.bits.to_le_bytes()[..size]);
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        Self::read(T::DTYPE, bytemuck::bytes_of(&value))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            DType::Bool => fmt::Display::fmt(&(self.bits != 0), f),
            DType::F64 => fmt::Debug::fmt(&self.to_f64(), f),
            dtype if dtype.is_float() => fmt::Debug::fmt(&(self.to_f64() as f32), f),
            _ => fmt::Display::fmt(&self.to_i128(), f),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}_{}", self.dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn casts_truncate_saturate_and_wrap() {
        assert_eq!(Scalar::from(-2.9f32).cast(DType::I32), Scalar::from(-2i32));
        assert_eq!(Scalar::from(300.0f32).cast(DType::U8), Scalar::from(255u8));
        assert_eq!(Scalar::from(f32::NAN).cast(DType::I64), Scalar::from(0i64));
        assert_eq!(Scalar::from(300i32).cast(DType::U8), Scalar::from(44u8));
        assert_eq!(Scalar::from(-3i8).cast(DType::I4).to_i128(), -3);
        assert_eq!(Scalar::from(f32::NAN).cast(DType::Bool), Scalar::from(true));
        assert_eq!(Scalar::from(i64::MAX - 1).cast(DType::U64).to_i128(), i128::from(i64::MAX - 1));
    }
}
