//! Sets of pixels.

use std::fmt;

use crate::resample::{Kind, resize};

/// The pixels of a picture that belong to an instance. It is held as runs, so it takes little memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Mask {
    size: [usize; 2],
    /// Counting column by column, where each run ends. The first run is outside the mask.
    ends: Vec<u32>,
}

impl Mask {
    /// Where a square grid of chances, stretched over the picture, is above one half.
    pub(crate) fn from_chances(side: usize, chance: impl Fn(usize, usize) -> f32, size: [usize; 2]) -> Self {
        // Transposed, the lines of the resized grid are the picture's columns.
        let columns: Vec<_> = (0..side * side).map(|cell| [chance(cell / side, cell % side)]).collect();
        let (mut ends, mut position) = (Vec::new(), 0);
        resize(&columns, [side; 2], [size[1], size[0]], Kind::Mask, |column| {
            for &chance in column {
                if (chance > 0.5) != (ends.len() % 2 == 1) {
                    ends.push(position);
                }
                position += 1;
            }
        });
        ends.push(position);
        Self { size, ends }
    }

    /// The picture's width.
    pub fn width(&self) -> usize {
        self.size[0]
    }

    /// The picture's height.
    pub fn height(&self) -> usize {
        self.size[1]
    }

    /// Whether the pixel in column `x` and row `y` is in the mask. None outside the picture is.
    pub fn contains(&self, x: usize, y: usize) -> bool {
        let run = || self.ends.partition_point(|&end| end as usize <= x * self.height() + y);
        x < self.width() && y < self.height() && run() % 2 == 1
    }

    /// The number of its pixels.
    pub fn area(&self) -> usize {
        self.runs().skip(1).step_by(2).sum()
    }

    /// COCO's run-length encoding: down each column in turn, the lengths of the runs that are out, in, out, and so on.
    /// Only the first may be zero.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.ends.iter().scan(0, |start, &end| Some((end - std::mem::replace(start, end)) as usize))
    }

    /// For each pixel of the picture, row by row, whether it is in the mask.
    pub fn to_vec(&self) -> Vec<bool> {
        let [width, height] = self.size;
        let mut pixels = vec![false; width * height];
        for &[start, end] in self.ends.as_chunks().0 {
            (start as usize..end as usize).for_each(|at| pixels[at % height * width + at / height] = true);
        }
        pixels
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mask({} of {} by {} pixels)", self.area(), self.width(), self.height())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_go_down_the_columns() {
        let top_left = Mask::from_chances(2, |x, y| f32::from(x + y == 0), [4, 2]);
        assert_eq!((top_left.runs().collect::<Vec<_>>(), top_left.area()), (vec![0, 1, 1, 1, 5], 2));
        let pixels = [true, true, false, false, false, false, false, false];
        assert_eq!(top_left.to_vec(), pixels);
        assert!((0..8).all(|at| top_left.contains(at % 4, at / 4) == pixels[at]));
        assert!(!top_left.contains(0, 2) && !top_left.contains(usize::MAX, 0));
    }

    #[test]
    fn a_mask_may_be_empty_or_full() {
        let runs = |chance: f32| Mask::from_chances(3, |_, _| chance, [5, 7]).runs().collect::<Vec<_>>();
        assert_eq!((runs(0.1), runs(f32::NAN), runs(0.9)), (vec![35], vec![35], vec![0, 35]));
    }
}
