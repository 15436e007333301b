//! Element types.

use std::fmt;

use half::{bf16, f16};

use crate::minifloat::Minifloat;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $bits:literal $class:ident,)*) => {
        /// The type of a tensor's elements. In memory, a type narrower than a byte takes the low bits of a whole one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
            /// Text in UTF-8. A tensor keeps the text apart from its elements' bytes, which only refer to it.
            String,
        }

        impl DType {
            /// Every type of number, and `bool`.
            pub const ALL: &'static [DType] = &[$(Self::$variant),*];

            /// The short name that it prints as, such as `f32`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* Self::String => "string" }
            }

            /// The number of bits that hold a value.
            pub const fn bits(self) -> u32 {
                match self { $(Self::$variant => $bits,)* Self::String => 32 }
            }

            const fn class(self) -> Class {
                match self { $(Self::$variant => Class::$class,)* Self::String => Class::Text }
            }
        }
    };
}

enum Class {
    Truth,
    Signed,
    Unsigned,
    Float,
    Text,
}

dtypes! {
    /// A truth value, stored as 0 or 1.
    Bool "bool" 1 Truth,
    /// A 2-bit signed integer.
    I2 "i2" 2 Signed,
    /// A 4-bit signed integer.
    I4 "i4" 4 Signed,
    /// An 8-bit signed integer.
    I8 "i8" 8 Signed,
    /// A 16-bit signed integer.
    I16 "i16" 16 Signed,
    /// A 32-bit signed integer.
    I32 "i32" 32 Signed,
    /// A 64-bit signed integer.
    I64 "i64" 64 Signed,
    /// A 2-bit unsigned integer.
    U2 "u2" 2 Unsigned,
    /// A 4-bit unsigned integer.
    U4 "u4" 4 Unsigned,
    /// An 8-bit unsigned integer.
    U8 "u8" 8 Unsigned,
    /// A 16-bit unsigned integer.
    U16 "u16" 16 Unsigned,
    /// A 32-bit unsigned integer.
    U32 "u32" 32 Unsigned,
    /// A 64-bit unsigned integer.
    U64 "u64" 64 Unsigned,
    /// A 4-bit float with no infinity and no NaN.
    F4E2M1 "f4e2m1" 4 Float,
    /// An 8-bit float with no infinity.
    F8E4M3Fn "f8e4m3fn" 8 Float,
    /// An 8-bit float with no infinity and no negative zero.
    F8E4M3Fnuz "f8e4m3fnuz" 8 Float,
    /// The upper half of an `f16`.
    F8E5M2 "f8e5m2" 8 Float,
    /// An 8-bit float of wide range, with no infinity and no negative zero.
    F8E5M2Fnuz "f8e5m2fnuz" 8 Float,
    /// A power of two, used as a scale.
    F8E8M0 "f8e8m0" 8 Float,
    /// An IEEE half-precision float.
    F16 "f16" 16 Float,
    /// The upper half of an `f32`.
    BF16 "bf16" 16 Float,
    /// An IEEE single-precision float.
    F32 "f32" 32 Float,
    /// An IEEE double-precision float.
    F64 "f64" 64 Float,
}

impl DType {
    /// The bytes that one element takes in memory.
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.class(), Class::Float)
    }

    /// Whether it is an integer type, signed or not. `bool` is none.
    pub const fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    /// Whether it is a signed integer type.
    pub const fn is_signed_integer(self) -> bool {
        matches!(self.class(), Class::Signed)
    }

    /// Whether it has arithmetic. Narrower integers and floats can only be moved and cast, and strings only moved.
    #[doc(hidden)]
    pub const fn has_arithmetic(self) -> bool {
        if self.is_float() { self.bits() >= 16 } else { self.is_integer() && self.bits() >= 8 }
    }

    /// Whether it is one of the two 8-bit floats that tensor cores multiply.
    #[doc(hidden)]
    pub const fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3Fn | Self::F8E5M2)
    }

    /// The largest finite value of a signed float of up to 16 bits.
    #[doc(hidden)]
    pub fn largest_finite(self) -> Option<f64> {
        Minifloat::of(self).map(|format| format.decode(format.largest()))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

/// A Rust type that tensors can hold: `bool`, an integer of fixed width, `f32`, `f64`, or the `half` crate's floats.
pub trait Element: sealed::Sealed + Copy + PartialOrd + fmt::Debug + Send + Sync + 'static {
    /// The element type that it stands for.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
