//! A checkpoint with its configuration, and the graphs that it makes.

use std::path::{Path, PathBuf};

use frit::{Checkpoint, DType, Device, Dim, Error, Model, Profile, Result};

use crate::Segmenter;
use crate::config::Config;
use crate::network::{Network, PromptTokens};

/// The names of the feature maps, from the finest to the coarsest.
pub(crate) const LEVELS: [&str; 3] = ["level0", "level1", "level2"];

/// SAM 3's weights, before they are compiled.
#[derive(Clone, Debug)]
pub struct Sam3 {
    pub(crate) config: Config,
    checkpoint: Checkpoint,
    folder: PathBuf,
}

impl Sam3 {
    /// Opens a folder with `config.json` and safetensors weights: the video model's, or the detector's alone.
    ///
    /// # Errors
    /// When a file is missing or malformed.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let (folder, path) = (folder.as_ref().to_owned(), folder.as_ref().join("config.json"));
        let config = std::fs::read(&path).map_err(Error::from).and_then(|text| Config::parse(&text));
        Ok(Self {
            config: config.map_err(|error| error.context(path.display()))?,
            checkpoint: Checkpoint::open(&folder)?,
            folder,
        })
    }

    /// The compile profile in the folder's `frit.toml`, or the default one if there is no such file.
    ///
    /// # Errors
    /// When the file is malformed.
    pub fn profile(&self) -> Result<Profile> {
        let path = self.folder.join("frit.toml");
        if path.exists() { Profile::open(path) } else { Ok(Profile::default()) }
    }

    /// Compiles the image encoder and the detector, with `profile` or else the [folder's own](Sam3::profile).
    ///
    /// # Errors
    /// When a tensor is missing or misshapen, or the device can't be had.
    pub fn compile(&self, device: Device, profile: Option<Profile>) -> Result<Segmenter> {
        let profile = profile.map_or_else(|| self.profile(), Ok)?;
        let (vision, detector) = (self.vision()?.g.model()?, self.detector()?.g.model()?);
        Ok(Segmenter::new(
            self.config.clone(),
            &vision.compile(device, profile.clone())?,
            &detector.compile(device, profile)?,
        ))
    }

    /// All of it as one model, for one image and a text prompt in Meta's form.
    ///
    /// It takes `pixel_values`, `input_ids` and `attention_mask`, and gives `pred_masks`, `pred_boxes`, `pred_logits` and
    /// `presence_logits`, as in transformers.
    ///
    /// # Errors
    /// When a tensor is missing or misshapen.
    pub fn model(&self) -> Result<Model> {
        let mut network = Network::new(&self.config, &self.checkpoint);
        let levels = network.vision()?;
        let mut row = |name: &str| {
            let batch = network.g.input(name, DType::I64, [1.into(), self.config.context.into()])?;
            network.g.squeeze(batch, &[0])
        };
        let (ids, mask) = (row("input_ids")?, row("attention_mask")?);
        let valid = network.g.cast(mask, DType::Bool).and_then(|valid| network.g.cast(valid, DType::F32))?;
        let parts = [network.text(ids, Some(valid))?, network.geometry(levels[2], None)?];
        let valid = network.g.pad(valid, 0, 0, 1, frit::PadMode::Constant(1.0))?;
        let tokens = network.g.concat(&parts, 0)?;
        network.detector(levels, PromptTokens { tokens, valid: Some(valid) })?;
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
        let mut level = |level: usize| {
            let side = Dim::from(self.config.grid() << (2 - level));
            network.g.input(LEVELS[level], DType::F32, [side.clone(), side, self.config.width().into()])
        };
        let levels = [level(0)?, level(1)?, level(2)?];
        let (ids, boxes) =
            (network.g.input("input_ids", DType::I64, ["tokens".into()])?, network.box_tokens(levels[2])?);
        let parts = [network.text(ids, None)?, network.geometry(levels[2], Some(boxes))?];
        let tokens = network.g.concat(&parts, 0)?;
        let valid = network.g.input("valid", DType::F32, [network.g.length(tokens, 0)?])?;
        network.detector(levels, PromptTokens { tokens, valid: Some(valid) })?;
        Ok(network)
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
            let config = Config::parse(br#"{"model_type": "sam3"}"#).unwrap();
            Sam3 { config, checkpoint: tensors.into_iter().collect(), folder: PathBuf::new() }
                .model()
                .unwrap_err()
                .to_string()
        };
        assert_eq!(message(Vec::new()), format!("the checkpoint has no tensor {FIRST:?}"));
        let misshapen = message(vec![(FIRST.to_owned(), Tensor::scalar(1f32))]);
        assert_eq!(misshapen, format!("tensor {FIRST:?} is f32[], but must be floats of shape [1024, 3, 14, 14]"));
    }
}
