//! Floats narrower than `f32`, converted to and from `f64` with a single rounding.

use crate::DType;

/// How a format spends its spare bit patterns.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// The highest exponent holds the infinities and NaNs.
    Ieee,
    /// All ones is NaN, and there is no infinity.
    OnesAreNan,
    /// Negative zero is NaN, and there is no infinity.
    MinusZeroIsNan,
    /// Every pattern is a number.
    None,
}

/// A sign, an exponent and a mantissa.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent_bits: u32,
    mantissa_bits: u32,
    bias: i32,
    specials: Specials,
}

impl Minifloat {
    /// The format of `dtype`, if it is one of these.
    pub fn of(dtype: DType) -> Option<Self> {
        let (exponent_bits, mantissa_bits, bias, specials) = match dtype {
            DType::F4E2M1 => (2, 1, 1, Specials::None),
            DType::F8E4M3Fn => (4, 3, 7, Specials::OnesAreNan),
            DType::F8E4M3Fnuz => (4, 3, 8, Specials::MinusZeroIsNan),
            DType::F8E5M2 => (5, 2, 15, Specials::Ieee),
            DType::F8E5M2Fnuz => (5, 2, 16, Specials::MinusZeroIsNan),
            DType::F16 => (5, 10, 15, Specials::Ieee),
            DType::BF16 => (8, 7, 127, Specials::Ieee),
            _ => return None,
        };
        Some(Self { exponent_bits, mantissa_bits, bias, specials })
    }

    fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.mantissa_bits)
    }

    /// The bits of the largest finite value.
    pub fn largest(self) -> u64 {
        match self.specials {
            Specials::Ieee => self.sign_bit() - (1 << self.mantissa_bits) - 1,
            Specials::OnesAreNan => self.sign_bit() - 2,
            Specials::MinusZeroIsNan | Specials::None => self.sign_bit() - 1,
        }
    }

    pub fn decode(self, bits: u64) -> f64 {
        let (negative, magnitude) = (bits & self.sign_bit() != 0, bits & (self.sign_bit() - 1));
        let value = if self.specials == Specials::MinusZeroIsNan && bits == self.sign_bit() {
            f64::NAN
        } else if magnitude > self.largest() {
            if self.specials == Specials::Ieee && magnitude == self.largest() + 1 { f64::INFINITY } else { f64::NAN }
        } else {
            // A subnormal has the lowest normal exponent, without the leading one.
            let exponent = (magnitude >> self.mantissa_bits).max(1);
            let significand = magnitude - ((exponent - 1) << self.mantissa_bits);
            significand as f64 * power_of_two(exponent as i32 - self.bias - self.mantissa_bits as i32)
        };
        if negative { -value } else { value }
    }

    /// Rounds to nearest, ties to even. What is too large becomes infinity, or else NaN, or else the largest value.
    pub fn encode(self, value: f64) -> u64 {
        let sign = if value.is_sign_negative() { self.sign_bit() } else { 0 };
        if value.is_nan() {
            return match self.specials {
                Specials::Ieee => sign | (self.largest() + 1) | (1 << (self.mantissa_bits - 1)),
                Specials::OnesAreNan => sign | (self.sign_bit() - 1),
                Specials::MinusZeroIsNan | Specials::None => self.sign_bit(),
            };
        }
        let size = value.abs().min(power_of_two(200));
        let exponent = ((size.to_bits() >> 52) as i32 - 1023).max(1 - self.bias);
        let significand = (size * power_of_two(self.mantissa_bits as i32 - exponent)).round_ties_even() as u64;
        let magnitude = (((exponent + self.bias - 1) as u64) << self.mantissa_bits) + significand;
        match self.specials {
            Specials::MinusZeroIsNan if magnitude == 0 => 0,
            Specials::MinusZeroIsNan if magnitude > self.largest() => self.sign_bit(),
            Specials::None => sign | magnitude.min(self.largest()),
            _ => sign | magnitude.min(self.largest() + 1),
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

pub(crate) fn decode_e8m0(bits: u64) -> f64 {
    if bits == 0xff { f64::NAN } else { power_of_two(bits as i32 - 127) }
}

/// Rounds the magnitude up to a power of two. What is too large becomes NaN.
pub(crate) fn encode_e8m0(value: f64) -> u64 {
    let exponent = (value.abs().to_bits() + (1 << 52) - 1) >> 52;
    (exponent as i64 - 1023 + 127).clamp(0, 0xff) as u64
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_number_survives_a_round_trip() {
        for &dtype in DType::ALL {
            let Some(format) = Minifloat::of(dtype) else { continue };
            for bits in 0..1 << dtype.bits() {
                let value = format.decode(bits);
                assert!(value.is_nan() || format.encode(value) == bits, "{dtype} {bits:#x}");
            }
        }
        assert!((0..0xff).all(|bits| encode_e8m0(decode_e8m0(bits)) == bits));
    }

    #[test]
    fn sixteen_bit_rounding_matches_the_half_crate() {
        let (half, brain) = (Minifloat::of(DType::F16).unwrap(), Minifloat::of(DType::BF16).unwrap());
        for value in (0..=u32::MAX).step_by(0x1_0800).map(f32::from_bits).filter(|value| !value.is_nan()) {
            assert_eq!(half.encode(value.into()), u64::from(f16::from_f32(value).to_bits()), "{value}");
            assert_eq!(brain.encode(value.into()), u64::from(bf16::from_f32(value).to_bits()), "{value}");
        }
    }

    #[test]
    fn overflow_follows_the_format() {
        let round = |dtype, value| Minifloat::of(dtype).map(|format| format.decode(format.encode(value))).unwrap();
        assert_eq!(round(DType::F8E4M3Fn, 464.0), 448.0);
        assert!(round(DType::F8E4M3Fn, 465.0).is_nan());
        assert!(round(DType::F8E4M3Fnuz, 250.0).is_nan());
        assert_eq!(round(DType::F8E5M2, -1e6), f64::NEG_INFINITY);
        assert_eq!(round(DType::F4E2M1, 100.0), 6.0);
    }
}
