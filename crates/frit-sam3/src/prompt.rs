//! What to look for.

use frit::{Result, Tensor};

use crate::bad_input;
use crate::config::Config;
use crate::resample::roi_weights;

/// What follows the text when a prompt has no boxes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromptForm {
    /// The geometry encoder's summary token, as in Meta's code.
    #[default]
    Meta,
    /// Nothing, as in transformers.
    Transformers,
}

/// A concept in words, and any boxes around things that are or are not examples of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    tokens: Vec<u32>,
    boxes: Vec<([f32; 4], bool)>,
    form: PromptForm,
}

impl Prompt {
    /// From the ids that the checkpoint's tokenizer gives, with both markers and no padding.
    ///
    /// For boxes alone, the model expects the word "visual".
    pub fn from_tokens(tokens: &[u32]) -> Self {
        Self { tokens: tokens.to_vec(), boxes: Vec::new(), form: PromptForm::default() }
    }

    /// With one more example, or a counterexample if not `positive`.
    ///
    /// The box is its centre's x and y, its width and its height, all as fractions of the picture.
    #[must_use]
    pub fn with_box(mut self, centre_and_size: [f32; 4], positive: bool) -> Self {
        self.boxes.push((centre_and_size, positive));
        self
    }

    /// In another form.
    #[must_use]
    pub fn with_form(self, form: PromptForm) -> Self {
        Self { form, ..self }
    }

    /// The inputs that say all this to the detector.
    pub(crate) fn inputs(&self, config: &Config) -> Result<Vec<(&'static str, Tensor)>> {
        let (length, count) = (self.tokens.len(), self.boxes.len());
        if length <= 2 {
            return Err(bad_input("the prompt is empty: it has no token between its two markers"));
        } else if length > config.context {
            return Err(bad_input(format!(
                "the prompt has {length} tokens with its markers, over the limit of {}",
                config.context
            )));
        } else if let Some((wrong, _)) =
            self.boxes.iter().find(|(bounds, _)| !bounds.iter().all(|part| (0.0..=1.0).contains(part)))
        {
            return Err(bad_input(format!("the box {wrong:?} must be a centre and a size, as fractions from 0 to 1")));
        }
        let (bins, side) = (config.roi_size, config.grid());
        let factor = |axis: usize| {
            let edge = |bounds: &[f32; 4], sign: f32| (bounds[axis] + sign * 0.5 * bounds[axis + 2]) * side as f32;
            let weights = self
                .boxes
                .iter()
                .flat_map(|(bounds, _)| roi_weights(edge(bounds, -1.0), edge(bounds, 1.0), bins, side));
            Tensor::new(&[count, bins, side], weights.collect())
        };
        let geometry = if count == 0 && self.form == PromptForm::Transformers { 0 } else { count + 1 };
        Ok(vec![
            ("input_ids", Tensor::new(&[length], self.tokens.iter().map(|&id| i64::from(id)).collect())?),
            (
                "valid",
                Tensor::new(
                    &[length + count + 1],
                    (0..=length + count).map(|at| f32::from(at < length + geometry)).collect(),
                )?,
            ),
            ("boxes", Tensor::new(&[count, 4], self.boxes.iter().flat_map(|(bounds, _)| *bounds).collect())?),
            (
                "box_labels",
                Tensor::new(&[count], self.boxes.iter().map(|&(_, positive)| i64::from(positive)).collect())?,
            ),
            ("box_columns", factor(0)?),
            ("box_rows", factor(1)?),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_or_long_prompt_and_a_box_in_pixels_are_refused() {
        let config = Config::parse(br#"{"model_type": "sam3"}"#).unwrap();
        let message = |prompt: Prompt| prompt.inputs(&config).unwrap_err().to_string();
        assert!(message(Prompt::from_tokens(&[1, 2])).starts_with("the prompt is empty"));
        assert!(message(Prompt::from_tokens(&[1; 33])).ends_with("33 tokens with its markers, over the limit of 32"));
        assert!(message(Prompt::from_tokens(&[1; 3]).with_box([9.0, 9.0, 4.0, 4.0], true)).contains("fractions"));
    }
}
