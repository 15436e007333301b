//! Greedy non-maximum suppression (NMS).

use frit_ir::{CustomOp, Limits, Result, Tensor, ensure};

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

    /// Whether the intersection over the union is above `threshold`.
    fn overlaps(self, other: Self, threshold: f32) -> bool {
        let common = |axis: usize| [self.0[axis][0].max(other.0[axis][0]), self.0[axis][1].min(other.0[axis][1])];
        let shared = Self([common(0), common(1)]).area();
        shared > 0.0 && shared / (self.area() + other.area() - shared) > threshold
    }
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
        let (mut selected, mut candidates, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        limits.reserve(&mut candidates, count, "ranking the boxes")?;
        let limits = &limits.holding(count * size_of::<usize>());
        for (list, scores) in scores.chunks_exact(count.max(1)).enumerate() {
            let (image, class) = (list / classes, list % classes);
            candidates.clear();
            candidates.extend((0..count).filter(|&at| least_score.is_none_or(|least| scores[at] > least)));
            candidates.sort_unstable_by(|&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
            kept.clear();
            for (tried, &at) in candidates.iter().enumerate() {
                if kept.len() == most {
                    break;
                }
                if tried % 256 == 0 {
                    limits.check_time()?;
                }
                let rectangle = Rectangle::new(&boxes[(image * count + at) * 4..], self.centered);
                if !kept.iter().any(|&better| rectangle.overlaps(better, overlap)) {
                    limits.reserve(&mut kept, 1, "the selected boxes")?;
                    limits.reserve(&mut selected, 3, "the selected boxes")?;
                    kept.push(rectangle);
                    selected.extend([image as i64, class as i64, at as i64]);
                }
            }
        }
        Ok(vec![Tensor::new(&[selected.len() / 3, 3], selected)?])
    }
}
