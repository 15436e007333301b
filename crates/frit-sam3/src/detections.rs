//! From the model's logits to scored masks and boxes.

use frit::{Result, Tensor};

use crate::{Mask, bad_input};

/// The model's answer to one prompt: a candidate for each of its queries, of which the released model has 200.
#[derive(Clone, Debug)]
pub struct Detections {
    masks: Tensor,
    boxes: Tensor,
    logits: Tensor,
    presence: Tensor,
    /// The picture's width and height.
    size: [usize; 2],
}

/// One thing that was found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Instance {
    /// From 0 to 1.
    pub score: f32,
    /// Its left, top, right and bottom edges, in pixels. They may lie outside the picture.
    pub bounds: [f32; 4],
    /// Its pixels.
    pub mask: Mask,
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

impl Detections {
    /// `output` gives each of the detector's outputs by name.
    pub(crate) fn new(output: impl Fn(&str) -> Result<Tensor>, size: [usize; 2]) -> Result<Self> {
        Ok(Self {
            masks: output("pred_masks")?,
            boxes: output("pred_boxes")?,
            logits: output("pred_logits")?,
            presence: output("presence_logits")?,
            size,
        })
    }

    /// The candidates that score above `threshold`, in the model's order. 0.3 is usual.
    ///
    /// # Errors
    /// When the threshold is not from 0 to 1, or when the model overflowed, as it may in a low precision.
    pub fn instances(&self, threshold: f32) -> Result<Vec<Instance>> {
        check_threshold(threshold)?;
        let (masks, boxes, logits) =
            (self.masks.values::<f32>()?, self.boxes.values::<f32>()?, self.logits.values::<f32>()?);
        let presence = self.presence.values::<f32>()?.iter().map(|&logit| sigmoid(logit)).product::<f32>();
        if presence.is_nan() || logits.iter().chain(boxes.iter()).chain(masks.iter()).any(|value| value.is_nan()) {
            return Err(bad_input("the model's answer is NaN: its weights are damaged, or the precision is too low"));
        }
        let side = self.masks.shape().last().map_or(1, |&side| side);
        let candidates = logits.iter().zip(boxes.as_chunks::<4>().0).zip(masks.chunks_exact(side * side));
        let instance = |((&logit, bounds), cells): ((&f32, &[f32; 4]), &[f32])| {
            Some(Instance {
                score: Some(sigmoid(logit) * presence).filter(|&score| score > threshold)?,
                bounds: std::array::from_fn(|edge| bounds[edge] * self.size[edge % 2] as f32),
                mask: Mask::from_chances(side, |x, y| sigmoid(cells[y * side + x]), self.size),
            })
        };
        Ok(candidates.filter_map(instance).collect())
    }

    /// `[1, queries, side, side]`: for each cell of a grid over the picture, the logit that it is in the candidate.
    pub fn mask_logits(&self) -> &Tensor {
        &self.masks
    }

    /// `[1, queries, 4]`: each candidate's left, top, right and bottom edges, as fractions of the picture.
    pub fn boxes(&self) -> &Tensor {
        &self.boxes
    }

    /// `[1, queries]`: the logit that the candidate is the concept, if that is there at all.
    pub fn logits(&self) -> &Tensor {
        &self.logits
    }

    /// `[1, 1]`: the logit that it is there at all. A score is the product of the two logits' sigmoids.
    pub fn presence_logit(&self) -> &Tensor {
        &self.presence
    }
}

pub(crate) fn check_threshold(threshold: f32) -> Result<()> {
    let error = || bad_input(format!("the threshold is {threshold}, but must be from 0 to 1"));
    (0.0..=1.0).contains(&threshold).then_some(()).ok_or_else(error)
}
