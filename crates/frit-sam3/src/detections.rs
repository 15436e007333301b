//! From the model's logits to scored masks and boxes.

use frit::{Outputs, Result, Tensor};

use crate::bad_input;
use crate::resample::resize;

/// The most pixels that a mask may be asked to have.
const MAX_PIXELS: usize = 1 << 30;

/// The model's raw answer to one prompt: a candidate for each of its queries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Detections {
    /// `[1, queries, side, side]`: for each cell of a grid over the picture, the logit that it is in the candidate.
    pub masks: Tensor,
    /// `[1, queries, 4]`: left, top, right and bottom, as fractions of the picture. They are not clipped.
    pub boxes: Tensor,
    /// `[1, queries]`: the logit that the candidate is the concept, if that is there at all.
    pub logits: Tensor,
    /// `[1, 1]`: the logit that it is there at all.
    pub presence: Tensor,
}

/// One thing that was found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Instance {
    /// From 0 to 1.
    pub score: f32,
    /// Left, top, right and bottom, in pixels.
    pub bounds: [f32; 4],
    /// For each pixel, row by row, whether it belongs to the instance.
    pub mask: Vec<bool>,
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

impl Detections {
    pub(crate) fn new(outputs: &Outputs) -> Result<Self> {
        let get = |name| outputs.get(name).cloned();
        Ok(Self {
            masks: get("pred_masks")?,
            boxes: get("pred_boxes")?,
            logits: get("pred_logits")?,
            presence: get("presence_logits")?,
        })
    }

    /// The candidates that score above `threshold`, in the model's order, for a picture of this size. 0.3 is usual.
    ///
    /// # Errors
    /// When the picture is empty or absurdly large.
    pub fn instances(&self, threshold: f32, width: usize, height: usize) -> Result<Vec<Instance>> {
        if !(1..=MAX_PIXELS).contains(&width.saturating_mul(height)) {
            return Err(bad_input(format!("masks can't be {width} by {height} pixels")));
        }
        let (masks, boxes, logits) =
            (self.masks.values::<f32>()?, self.boxes.values::<f32>()?, self.logits.values::<f32>()?);
        let presence = self.presence.values::<f32>()?.iter().map(|&logit| sigmoid(logit)).product::<f32>();
        let side = self.masks.shape().last().map_or(1, |&side| side.max(1));
        let candidates = logits.iter().zip(boxes.chunks_exact(4)).zip(masks.chunks_exact(side * side));
        let instance = |((&logit, bounds), cells): ((&f32, &[f32]), &[f32])| {
            let score = Some(sigmoid(logit) * presence).filter(|&score| score > threshold)?;
            let chances: Vec<_> = cells.iter().map(|&logit| sigmoid(logit)).collect();
            let mask =
                resize(&chances, 1, [side; 2], [width, height], false).into_iter().map(|chance| chance > 0.5).collect();
            Some(Instance {
                score,
                bounds: std::array::from_fn(|edge| bounds[edge] * [width, height][edge % 2] as f32),
                mask,
            })
        };
        Ok(candidates.filter_map(instance).collect())
    }
}
