//! Greedy non-maximum suppression (NMS).

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use frit_ir::{CustomOp, Limits, Result, Tensor, ensure};

const LANES: usize = 16;

/// Takes boxes, scores, and three settings that may be empty: the most boxes of a class, the overlap above which a box is
/// dropped, and the least score. Gives the image, the class and the position of each box that is kept.
pub struct NonMaxSuppression {
    /// Whether a box is its center and its size, or else two opposite corners.
    pub centered: bool,
}

/// The low and the high end on each axis.
#[derive(Clone, Copy)]
struct Rectangle([[f32; 2]; 2]);

impl Rectangle {
    fn new(numbers: &[f32], centered: bool) -> Self {
        Self([0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
            (center, size) if centered => [center - size / 2.0, center + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        }))
    }

    fn area(self) -> f32 {
        self.0.iter().map(|[low, high]| (high - low).max(0.0)).product()
    }
}

/// Some kept boxes, side by side so that vectors can compare them. Spare places hold empty ones, which overlap nothing.
#[derive(Clone, Copy, Default)]
struct Block {
    ends: [[[f32; LANES]; 2]; 2],
    areas: [f32; LANES],
}

impl Block {
    fn set(&mut self, lane: usize, rectangle: Rectangle) {
        self.ends
            .as_flattened_mut()
            .iter_mut()
            .zip(rectangle.0.as_flattened())
            .for_each(|(ends, &end)| ends[lane] = end);
        self.areas[lane] = rectangle.area();
    }

    /// Whether the intersection over the union with any of them is above `threshold`.
    fn overlaps(&self, rectangle: Rectangle, threshold: f32) -> bool {
        let area = rectangle.area();
        (0..LANES).fold(false, |found, lane| {
            let common = |axis: usize| {
                let ([low, high], [lows, highs]) = (rectangle.0[axis], &self.ends[axis]);
                [low.max(lows[lane]), high.min(highs[lane])]
            };
            let shared = Rectangle([common(0), common(1)]).area();
            found | (shared > 0.0) & (shared / (area + self.areas[lane] - shared) > threshold)
        })
    }
}

/// An integer that is ordered as `f32::total_cmp` orders the scores.
fn rank(score: f32) -> i32 {
    let bits = score.to_bits() as i32;
    bits ^ (bits >> 31 & i32::MAX)
}

impl CustomOp for NonMaxSuppression {
    fn name(&self) -> &str {
        "NonMaxSuppression"
    }

    fn run(&self, inputs: &[Tensor], limits: &Limits) -> Result<Vec<Tensor>> {
        let (boxes, scores) = (inputs[0].values::<f32>()?, inputs[1].values::<f32>()?);
        let (classes, count) = (inputs[1].shape()[1], inputs[1].shape()[2]);
        let most = inputs[2].values::<i64>()?.first().map_or(0, |&most| most.max(0) as usize);
        let overlap = inputs[3].values::<f32>()?.first().copied().unwrap_or(0.0);
        let least_score = inputs[4].values::<f32>()?.first().copied();
        ensure!(
            (0.0..=1.0).contains(&overlap),
            Input,
            "the overlap threshold is {overlap}, but must lie between 0 and 1"
        );
        let (mut selected, mut candidates, mut blocks) = (Vec::new(), Vec::new(), Vec::<Block>::new());
        limits.reserve(&mut candidates, count, "ranking the boxes")?;
        let limits = &limits.holding(count * size_of::<(i32, usize)>());
        for (list, scores) in scores.chunks_exact(count.max(1)).enumerate() {
            limits.check_time()?;
            let (image, class) = (list / classes, list % classes);
            let passing = (0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least));
            candidates.clear();
            candidates.extend(passing.map(|at| (rank(scores[at]), Reverse(at))));
            // Mostly the best few are all that is needed, so they are not sorted ahead.
            let (mut heap, mut kept) = (BinaryHeap::from(candidates), 0);
            blocks.clear();
            while kept < most
                && let Some((_, Reverse(at))) = heap.pop()
            {
                if heap.len().is_multiple_of(256) {
                    limits.check_time()?;
                }
                let rectangle = Rectangle::new(&boxes[(image * count + at) * 4..], self.centered);
                if !blocks.iter().any(|block| block.overlaps(rectangle, overlap)) {
                    limits.reserve(&mut blocks, 1, "the selected boxes")?;
                    limits.reserve(&mut selected, 3, "the selected boxes")?;
                    blocks.resize(kept / LANES + 1, Block::default());
                    blocks[kept / LANES].set(kept % LANES, rectangle);
                    kept += 1;
                    selected.extend([image as i64, class as i64, at as i64]);
                }
            }
            candidates = heap.into_vec();
        }
        Ok(vec![Tensor::new(&[selected.len() / 3, 3], selected)?])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_box_is_held_against_all_better_ones() {
        // Forty places in a row have two boxes each. The second ones score higher, and further along higher still.
        let corners = |at: usize| [0.0, (at % 40) as f32 * 2.0 - 1.0, 1.0, (at % 40) as f32 * 2.0 + 0.5];
        let boxes = Tensor::new(&[1, 80, 4], (0..80).flat_map(corners).collect()).unwrap();
        let scores = Tensor::new(&[1, 1, 80], (0..80).map(|at| (at / 2) as f32 - 30.0).collect()).unwrap();
        let settings = [Tensor::vector(vec![99i64]), Tensor::vector(vec![0.5f32]), Tensor::vector(Vec::<f32>::new())];
        let inputs = [&[boxes, scores][..], &settings].concat();
        let kept = NonMaxSuppression { centered: false }.run(&inputs, &Limits::default()).unwrap();
        // Of two equal scores, the earlier box comes first.
        let expected = Vec::from_iter((20..40).rev().flat_map(|pair| [0, 0, 2 * pair, 0, 0, 2 * pair + 1]));
        assert_eq!(*kept[0].values::<i64>().unwrap(), expected);
    }
}
