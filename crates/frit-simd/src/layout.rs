//! Where a tensor's elements lie in memory.

/// The sizes of a tensor's axes, and the distance in elements between neighbors along each.
///
/// A stride of zero repeats an element, and a negative one walks backwards. The stride of an axis of length one
/// means nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The stride of each axis.
    pub strides: Vec<isize>,
}

impl Layout {
    /// The row-major layout with no gaps.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = vec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis] as isize;
        }
        Self { shape: shape.to_vec(), strides }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }
}
