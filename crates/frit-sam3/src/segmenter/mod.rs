//! The compiled model.

#[cfg(feature = "gpu")]
mod on_device;

use std::fmt;
use std::time::Duration;

use frit::{DType, Explanation, Program, Result, Session, Tensor};

use crate::config::Config;
use crate::detections::check_threshold;
use crate::image::checked_size;
use crate::model::LEVELS;
use crate::{Detections, Image, Instance, Prompt};

/// What the model sees in one picture. Nearly all of the work goes into it, and it serves any number of prompts.
///
/// The released model's take 111 MB, which clones share. Those from a GPU stay there.
#[derive(Clone)]
pub struct ImageFeatures {
    maps: Maps,
    /// The picture's width and height.
    size: [usize; 2],
}

/// One feature map for each of [`LEVELS`].
#[derive(Clone)]
enum Maps {
    Host(Vec<Tensor>),
    #[cfg(feature = "gpu")]
    Device(on_device::DeviceMaps),
}

/// SAM 3, compiled, with the memory to run it in. A clone shares the weights, and can work on another thread.
pub struct Segmenter {
    config: Config,
    vision: Session,
    detector: Session,
    timeout: Option<Duration>,
}

impl Segmenter {
    pub(crate) fn new(config: Config, vision: &Program, detector: &Program) -> Self {
        Self { config, vision: vision.session(), detector: detector.session(), timeout: None }
    }

    /// Finds the instances of a prompt's concept that score above `threshold`. 0.3 is usual.
    ///
    /// For several prompts on one picture, [encode it](Segmenter::encode_image) once and [detect](Segmenter::detect) each.
    ///
    /// # Errors
    /// As the stages that it calls.
    pub fn segment(&mut self, image: Image<'_>, prompt: &Prompt, threshold: f32) -> Result<Vec<Instance>> {
        check_threshold(threshold)?;
        prompt.inputs(&self.config, image.size)?;
        let features = self.encode_image(image)?;
        self.detect(&features, prompt)?.instances(threshold)
    }

    /// Resizes a picture and encodes it.
    ///
    /// # Errors
    /// When the run fails, as for want of memory or time.
    pub fn encode_image(&mut self, image: Image<'_>) -> Result<ImageFeatures> {
        self.encode_pixels(&image.pixel_values(self.config.image_size)?, image.size[0], image.size[1])
    }

    /// Encodes a picture of this width and height that is already resized, as `[1, 3, side, side]` floats from -1 to 1.
    ///
    /// # Errors
    /// When they have another type or shape, or the run fails.
    pub fn encode_pixels(&mut self, pixel_values: &Tensor, width: usize, height: usize) -> Result<ImageFeatures> {
        let size = checked_size(width, height)?;
        #[cfg(feature = "gpu")]
        if let Some(maps) = on_device::encode(&mut self.vision, pixel_values)? {
            return Ok(ImageFeatures { maps: Maps::Device(maps), size });
        }
        let outputs = self.vision.run([("pixel_values", pixel_values)])?;
        let maps = LEVELS.iter().map(|level| outputs.get(level).cloned()).collect::<Result<_>>()?;
        Ok(ImageFeatures { maps: Maps::Host(maps), size })
    }

    /// Looks for a prompt's concept in an encoded picture.
    ///
    /// # Errors
    /// When the prompt is empty or too long, has a token that the model lacks, or has a box that is empty or outside the
    /// picture; and when the run fails.
    pub fn detect(&mut self, features: &ImageFeatures, prompt: &Prompt) -> Result<Detections> {
        let mut inputs = prompt.inputs(&self.config, features.size)?;
        match &features.maps {
            Maps::Host(maps) => inputs.extend(LEVELS.into_iter().zip(maps.iter().cloned())),
            #[cfg(feature = "gpu")]
            Maps::Device(maps) if maps.device() == self.detector.program().device() => {
                return maps.detect(&mut self.detector, &inputs, features.size);
            }
            #[cfg(feature = "gpu")]
            Maps::Device(maps) => inputs.extend(maps.download()?),
        }
        let outputs = self.detector.run(inputs)?;
        Detections::new(|name| outputs.get(name).cloned(), features.size)
    }

    /// Runs the image encoder and the detector once each, and describes their steps, in that order.
    ///
    /// # Errors
    /// As [`Segmenter::segment`].
    pub fn explain(&mut self, image: Image<'_>, prompt: &Prompt) -> Result<Vec<Explanation>> {
        let mut inputs = prompt.inputs(&self.config, image.size)?;
        for (level, name) in LEVELS.into_iter().enumerate() {
            inputs.push((name, Tensor::zeros(DType::F32, &self.config.map_shape(level))?));
        }
        let pixels = [("pixel_values", image.pixel_values(self.config.image_size)?)];
        Ok(vec![self.vision.explain(pixels, 0)?, self.detector.explain(inputs, 0)?])
    }

    /// Gives up on any later stage that takes longer than `timeout`.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
        self.vision.set_timeout(timeout);
        self.detector.set_timeout(timeout);
    }
}

impl Clone for Segmenter {
    fn clone(&self) -> Self {
        let mut clone = Self::new(self.config.clone(), self.vision.program(), self.detector.program());
        clone.set_timeout(self.timeout);
        clone
    }
}

impl fmt::Debug for Segmenter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Segmenter").field("device", &self.vision.program().device()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ImageFeatures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [width, height] = self.size;
        f.debug_struct("ImageFeatures").field("width", &width).field("height", &height).finish_non_exhaustive()
    }
}
