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
///
/// A box is its left, top, right and bottom edges in the picture's pixels, like the [bounds](crate::Instance::bounds) of
/// an instance. What lies outside the picture is cut off. For boxes alone, the model expects the text "visual".
#[derive(Clone, Debug, PartialEq)]
pub struct Prompt {
    tokens: Vec<u32>,
    /// Each with whether it is positive.
    boxes: Vec<([f32; 4], bool)>,
    form: PromptForm,
}

impl Prompt {
    /// From the ids that the checkpoint's tokenizer gives, with both markers and no padding.
    pub fn from_tokens(tokens: &[u32]) -> Self {
        Self { tokens: tokens.to_vec(), boxes: Vec::new(), form: PromptForm::default() }
    }

    /// With one more box around an example of the concept.
    #[must_use]
    pub fn with_positive_box(mut self, bounds: [f32; 4]) -> Self {
        self.boxes.push((bounds, true));
        self
    }

    /// With one more box around something that is not meant.
    #[must_use]
    pub fn with_negative_box(mut self, bounds: [f32; 4]) -> Self {
        self.boxes.push((bounds, false));
        self
    }

    /// In another form.
    #[must_use]
    pub fn with_form(self, form: PromptForm) -> Self {
        Self { form, ..self }
    }

    /// The inputs that say all this to the detector, for a picture of this width and height.
    pub(crate) fn inputs(&self, config: &Config, size: [usize; 2]) -> Result<Vec<(&'static str, Tensor)>> {
        self.check_tokens(config)?;
        let boxes: Vec<_> = self.boxes.iter().map(|&(bounds, _)| fractions(bounds, size)).collect::<Result<_>>()?;
        let (length, count, bins, side) = (self.tokens.len(), boxes.len(), config.roi_size, config.grid());
        let factor = |axis: usize| {
            let weights =
                |edges: &[f32; 4]| roi_weights(edges[axis] * side as f32, edges[axis + 2] * side as f32, bins, side);
            Tensor::new(&[count, bins, side], boxes.iter().flat_map(weights).collect())
        };
        let center_and_size = |&[left, top, right, bottom]: &[f32; 4]| {
            [(left + right) / 2.0, (top + bottom) / 2.0, right - left, bottom - top]
        };
        let has_summary = count > 0 || self.form == PromptForm::Meta;
        let valid = std::iter::repeat_n(1.0, length + count).chain([f32::from(has_summary)]);
        let labels = self.boxes.iter().map(|&(_, positive)| i64::from(positive));
        Ok(vec![
            ("input_ids", Tensor::new(&[length], self.tokens.iter().map(|&id| i64::from(id)).collect())?),
            ("valid", Tensor::new(&[length + count + 1], valid.collect())?),
            ("boxes", Tensor::new(&[count, 4], boxes.iter().flat_map(center_and_size).collect())?),
            ("box_labels", Tensor::new(&[count], labels.collect())?),
            ("box_columns", factor(0)?),
            ("box_rows", factor(1)?),
        ])
    }

    fn check_tokens(&self, config: &Config) -> Result<()> {
        let (words, most) = (self.tokens.len().saturating_sub(2), config.context.saturating_sub(2));
        let fault = if words == 0 {
            "the prompt is empty: name what to find, such as \"yellow school bus\"".to_owned()
        } else if words > most {
            format!(
                "the prompt is too long: it has {words} tokens, and the model takes {most}. Use a short noun phrase"
            )
        } else if let Some(id) = self.tokens.iter().find(|&&id| id as usize >= config.vocabulary) {
            format!("the prompt has token {id}, but the model knows {}: is the tokenizer its own?", config.vocabulary)
        } else {
            return Ok(());
        };
        Err(bad_input(fault))
    }
}

/// A box's edges as fractions of the picture, and cut to it.
fn fractions(bounds: [f32; 4], size: [usize; 2]) -> Result<[f32; 4]> {
    let has_area = |[left, top, right, bottom]: [f32; 4]| left < right && top < bottom;
    let inside = std::array::from_fn(|edge| (bounds[edge] / size[edge % 2] as f32).clamp(0.0, 1.0));
    if !has_area(bounds) {
        Err(bad_input(format!("the box {bounds:?} is empty: its edges must be the left, top, right and bottom")))
    } else if !has_area(inside) {
        Err(bad_input(format!("the box {bounds:?} is outside the picture, which is {} by {}", size[0], size[1])))
    } else {
        Ok(inside)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inputs(prompt: &Prompt) -> Result<Vec<(&'static str, Tensor)>> {
        prompt.inputs(&Config::parse(br#"{"model_type": "sam3"}"#)?, [200, 100])
    }

    #[test]
    fn each_fault_is_named() {
        let message = |prompt: Prompt| inputs(&prompt).unwrap_err().to_string();
        assert!(message(Prompt::from_tokens(&[1, 2])).starts_with("the prompt is empty"));
        assert!(message(Prompt::from_tokens(&[1; 33])).contains("it has 31 tokens, and the model takes 30"));
        assert!(message(Prompt::from_tokens(&[1, 49408, 2])).contains("token 49408"));
        let longest = || Prompt::from_tokens(&[1; 32]);
        assert!(message(longest().with_positive_box([9.0, 9.0, 4.0, 4.0])).contains("is empty"));
        assert!(message(longest().with_positive_box([0.0, f32::NAN, 4.0, 4.0])).contains("is empty"));
        assert!(message(longest().with_negative_box([0.0, 100.0, 4.0, 120.0])).contains("which is 200 by 100"));
    }

    #[test]
    fn a_box_is_cut_to_the_picture() {
        let inputs = inputs(&Prompt::from_tokens(&[1; 3]).with_negative_box([-30.0, 50.0, 50.0, 300.0])).unwrap();
        let (_, boxes) = inputs.iter().find(|(name, _)| *name == "boxes").unwrap();
        assert_eq!(*boxes.values::<f32>().unwrap(), [0.125, 0.75, 0.25, 0.5]);
    }
}
