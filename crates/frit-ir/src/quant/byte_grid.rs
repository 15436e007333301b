//! The arithmetic of [`Op::DynamicQuantize`](crate::Op::DynamicQuantize), which is that of ONNX's `DynamicQuantizeLinear`.

/// A `u8` code stands for `(code - zero) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct ByteGrid {
    /// The distance between neighboring codes.
    pub scale: f32,
    /// The code of zero.
    pub zero: u8,
}

impl ByteGrid {
    /// The least and the greatest of two such pairs. A NaN is kept as the greatest.
    pub fn widen([low, high]: [f32; 2], other: [f32; 2]) -> [f32; 2] {
        [low.min(other[0]), if other[1] > high || other[1].is_nan() { other[1] } else { high }]
    }

    /// The one whose codes reach from `low` to `high`, which have zero between them. Its scale is 1 if both are zero.
    pub fn spanning([low, high]: [f32; 2]) -> Self {
        let scale = if low == high { 1.0 } else { (high - low) / 255.0 };
        Self { scale, zero: (-(low / scale)).round_ties_even() as u8 }
    }

    /// The nearest code, or zero for NaN.
    pub fn code(self, x: f32) -> u8 {
        ((x / self.scale).round_ties_even() + f32::from(self.zero)) as u8
    }
}
