//! A checkpoint with its configuration, and the graphs that it makes.

use std::fmt;
use std::path::Path;

use frit::{Checkpoint, DType, Device, Dim, Error, Model, PadMode, Profile, Result};

use crate::config::Config;
use crate::network::{Network, PromptTokens};
use crate::{Image, Prompt, Segmenter};

/// The names of the feature maps, from the finest to the coarsest.
pub(crate) const LEVELS: [&str; 3] = ["level0", "level1", "level2"];

/// SAM 3's weights, before they are compiled.
#[derive(Clone)]
pub struct Sam3 {
    pub(crate) config: Config,
    checkpoint: Checkpoint,
    profile: Profile,
}

impl Sam3 {
    /// Opens a folder with `config.json` and safetensors weights: the video model's, or the detector's alone.
    ///
    /// A `frit.toml` in the folder is the compile profile.
    ///
    /// # Errors
    /// When a file is missing or malformed.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let (path, profile) = (folder.join("config.json"), folder.join("frit.toml"));
        let config = std::fs::read(&path).map_err(Error::from).and_then(|text| Config::parse(&text));
        Ok(Self {
            config: config.map_err(|error| error.context(path.display()))?,
            checkpoint: Checkpoint::open(folder)?,
            profile: if profile.exists() { Profile::open(profile)? } else { Profile::default() },
        })
    }

    /// From the text of a `config.json`, and weights from anywhere.
    ///
    /// # Errors
    /// When the text is malformed.
    pub fn from_parts(config: &str, checkpoint: Checkpoint) -> Result<Self> {
        let config = Config::parse(config.as_bytes()).map_err(|error| error.context("the configuration"))?;
        Ok(Self { config, checkpoint, profile: Profile::default() })
    }

    /// The profile that [`Sam3::compile`] uses.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// With another profile.
    #[must_use]
    pub fn with_profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// Finds any fault in a prompt at once, before time goes into compiling and into the picture.
    ///
    /// # Errors
    /// As [`Segmenter::detect`].
    pub fn check_prompt(&self, prompt: &Prompt, image: Image<'_>) -> Result<()> {
        prompt.inputs(&self.config, image.size).map(drop)
    }

    /// Compiles the image encoder and the detector.
    ///
    /// # Errors
    /// When a tensor is missing or misshapen, which the error names, or when the device can't be had.
    pub fn compile(&self, device: Device) -> Result<Segmenter> {
        let (vision, detector) = (self.vision()?.g.model()?, self.detector()?.g.model()?);
        Ok(Segmenter::new(
            self.config.clone(),
            &vision.compile(device, self.profile.clone())?,
            &detector.compile(device, self.profile.clone())?,
        ))
    }

    /// All of it as one plain model, for one image and a text prompt in Meta's form.
    ///
    /// It takes `pixel_values`, `input_ids` and `attention_mask`, and gives `pred_masks`, `pred_boxes`, `pred_logits` and
    /// `presence_logits`, as in transformers.
    ///
    /// # Errors
    /// When a tensor is missing or misshapen.
    pub fn model(&self) -> Result<Model> {
        let mut network = Network::new(&self.config, &self.checkpoint);
        let levels = network.vision()?;
        let ids = network.g.input("input_ids", DType::I64, [1.into(), self.config.context.into()])?;
        let (ids, valid) = (network.g.squeeze(ids, &[0])?, network.attention_mask(self.config.context)?);
        let parts = [network.text(ids, Some(valid))?, network.geometry(levels[2], None)?];
        let (tokens, valid) = (network.g.concat(&parts, 0)?, network.g.pad(valid, 0, 0, 1, PadMode::Constant(1.0))?);
        network.detector(levels, PromptTokens { tokens, valid })?;
        network.g.model()
    }

    /// The detector's encoder alone, in which the image's tokens attend to each other and to the prompt.
    ///
    /// It takes `features [cells, width]`, `text_features [tokens, width]` and `attention_mask [1, tokens]`, and gives
    /// `encoder [cells, width]`. The checkpoint needs only this stage's tensors.
    ///
    /// # Errors
    /// When a tensor is missing or misshapen.
    pub fn encoder_model(&self) -> Result<Model> {
        let mut network = Network::new(&self.config, &self.checkpoint);
        let (cells, width) = (self.config.grid().pow(2), self.config.width());
        let features = network.g.input("features", DType::F32, [cells.into(), width.into()])?;
        let tokens = network.g.input("text_features", DType::F32, ["tokens".into(), width.into()])?;
        let valid = network.attention_mask("tokens")?;
        let encoded = network.image_encoder(features, PromptTokens { tokens, valid })?;
        network.g.output("encoder", encoded)?;
        network.g.model()
    }

    pub(crate) fn vision(&self) -> Result<Network<'_>> {
        let mut network = Network::new(&self.config, &self.checkpoint);
        let levels = network.vision()?;
        LEVELS.iter().zip(levels).try_for_each(|(name, map)| network.g.output(name, map))?;
        Ok(network)
    }

    pub(crate) fn detector(&self) -> Result<Network<'_>> {
        let mut network = Network::new(&self.config, &self.checkpoint);
        let mut level =
            |level: usize| network.g.input(LEVELS[level], DType::F32, self.config.map_shape(level).map(Dim::from));
        let levels = [level(0)?, level(1)?, level(2)?];
        let (ids, boxes) =
            (network.g.input("input_ids", DType::I64, ["tokens".into()])?, network.box_tokens(levels[2])?);
        let parts = [network.text(ids, None)?, network.geometry(levels[2], Some(boxes))?];
        let tokens = network.g.concat(&parts, 0)?;
        let valid = network.g.input("valid", DType::F32, [network.g.length(tokens, 0)?])?;
        network.detector(levels, PromptTokens { tokens, valid })?;
        Ok(network)
    }
}

impl fmt::Debug for Sam3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sam3").field("config", &self.config).field("profile", &self.profile).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use frit::Tensor;

    use super::*;

    #[test]
    fn a_missing_or_misshapen_tensor_is_named() {
        const FIRST: &str = "vision_encoder.backbone.embeddings.patch_embeddings.projection.weight";
        let message = |tensors: Vec<(String, Tensor)>| {
            let sam3 = Sam3::from_parts(r#"{"model_type": "sam3"}"#, tensors.into_iter().collect()).unwrap();
            sam3.model().unwrap_err().to_string()
        };
        assert_eq!(message(Vec::new()), format!("the checkpoint has no tensor {FIRST:?}"));
        let misshapen = message(vec![(FIRST.to_owned(), Tensor::scalar(1f32))]);
        assert_eq!(misshapen, format!("tensor {FIRST:?} is f32[], but must be floats of shape [1024, 3, 14, 14]"));
    }
}
