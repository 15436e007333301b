//! The compiled model.

use frit::{Program, Result, Session, Tensor};

use crate::config::Config;
use crate::model::LEVELS;
use crate::{Detections, Image, Prompt};

/// What the model sees in one picture. Nearly all of the work goes into it, and it serves any number of prompts.
#[derive(Clone, Debug)]
pub struct ImageFeatures(Vec<Tensor>);

/// SAM 3, compiled, with the memory to run it in. A clone shares the weights, and can work on another thread.
#[derive(Debug)]
pub struct Segmenter {
    config: Config,
    vision: Session,
    detector: Session,
}

impl Clone for Segmenter {
    fn clone(&self) -> Self {
        Self::new(self.config.clone(), self.vision.program(), self.detector.program())
    }
}

impl Segmenter {
    pub(crate) fn new(config: Config, vision: &Program, detector: &Program) -> Self {
        Self { config, vision: vision.session(), detector: detector.session() }
    }

    /// Resizes a picture and encodes it.
    ///
    /// # Errors
    /// When the run fails, as for want of memory.
    pub fn encode_image(&mut self, image: Image<'_>) -> Result<ImageFeatures> {
        self.encode_pixels(&image.pixel_values(self.config.image_size)?)
    }

    /// Encodes `[1, 3, side, side]` floats from -1 to 1, which already have the model's size.
    ///
    /// # Errors
    /// When they have another type or shape.
    pub fn encode_pixels(&mut self, pixel_values: &Tensor) -> Result<ImageFeatures> {
        let outputs = self.vision.run([("pixel_values", pixel_values)])?;
        LEVELS.iter().map(|level| outputs.get(level).cloned()).collect::<Result<_>>().map(ImageFeatures)
    }

    /// Looks for a prompt's concept in an encoded picture.
    ///
    /// # Errors
    /// When the prompt is empty or too long, or has a token or a box that is out of range.
    pub fn detect(&mut self, features: &ImageFeatures, prompt: &Prompt) -> Result<Detections> {
        let mut inputs = prompt.inputs(&self.config)?;
        inputs.extend(LEVELS.into_iter().zip(features.0.iter().cloned()));
        Detections::new(&self.detector.run(inputs)?)
    }
}
