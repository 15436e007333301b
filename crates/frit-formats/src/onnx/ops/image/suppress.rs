//! Non-maximum suppression.

use std::sync::Arc;

use frit_ir::{CustomOp, DType, Limits, Result, Tensor, Value, ensure};

use crate::onnx::context::Context;
use crate::onnx::ops::Operator;
use crate::onnx::ops::compose::Compose;

pub(in crate::onnx::ops) const OPERATORS: &[Operator] =
    &[Operator::one("NonMaxSuppression", non_max_suppression).note("runs on the host")];

fn non_max_suppression(cx: &mut Context) -> Result<Value> {
    let (boxes, scores) = (cx.input(0)?, cx.input(1)?);
    let [batch, _, count] = cx.graph.axes(scores, "the scores")?;
    cx.graph.require_shape(boxes, &[batch, count, 4.into()], "the boxes")?;
    let mut inputs = vec![cx.graph.cast(boxes, DType::F32)?, cx.graph.cast(scores, DType::F32)?];
    // Each setting is a tensor that is empty if it is not given.
    for (index, dtype) in [(2, DType::I64), (3, DType::F32), (4, DType::F32)] {
        inputs.push(match cx.optional(index)? {
            Some(setting) => cx.graph.cast(setting, dtype)?,
            None => cx.graph.constant(Tensor::zeros(dtype, &[0], cx.limits())?)?,
        });
    }
    let operator = Arc::new(Suppress { centred: cx.attribute_or("center_point_box", false)? });
    Ok(cx.host(operator, &inputs, vec![(DType::I64, vec![None, Some(3.into())])])?[0])
}

struct Suppress {
    /// Whether a box is its centre and its size, or else two opposite corners.
    centred: bool,
}

/// The low and the high end on each axis.
#[derive(Clone, Copy)]
struct Rectangle([[f32; 2]; 2]);

impl Rectangle {
    fn new(numbers: &[f32], centred: bool) -> Self {
        Self([0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
            (centre, size) if centred => [centre - size / 2.0, centre + size / 2.0],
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

impl CustomOp for Suppress {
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
                let rectangle = Rectangle::new(&boxes[(image * count + at) * 4..], self.centred);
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
