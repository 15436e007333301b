//! The sizes that `config.json` sets. What it leaves out is as in the released model, and what is unknown is ignored.

mod file;

use frit::Result;
use serde::Deserialize;

use self::file::{Section, number, size};
use crate::invalid;

/// The most patches along a side.
const MAX_GRID: usize = 512;

/// The widest head of the backbone. With [`MAX_GRID`], it bounds the tables of the rotary encoding.
const MAX_HEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    Relu,
    Gelu,
}

/// A stack of transformer layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stack {
    pub width: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub activation: Activation,
}

impl Stack {
    /// The width of one head.
    pub fn head(&self) -> usize {
        self.width / self.heads
    }

    /// With what the section called `name` sets.
    fn with(self, name: &str, section: &Section) -> Result<Self> {
        let (width, heads) = (size(section.hidden_size, self.width), size(section.num_attention_heads, self.heads));
        if !width.is_multiple_of(heads) {
            return Err(invalid(format!("{name}: a width of {width} can't be split into {heads} heads")));
        }
        let hidden = size(section.intermediate_size, self.hidden);
        let layers = size(section.num_layers.or(section.num_hidden_layers), self.layers);
        Ok(Self { width, hidden, layers, heads, activation: section.hidden_act.unwrap_or(self.activation) })
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub backbone: Stack,
    pub backbone_epsilon: f32,
    /// The side of the model's input, in pixels.
    pub image_size: usize,
    pub patch: usize,
    /// The side of the position table, in patches.
    pub table: usize,
    pub window: usize,
    pub global_layers: Vec<usize>,
    pub rope_theta: f64,
    pub text: Stack,
    pub text_epsilon: f32,
    pub vocabulary: usize,
    /// The most tokens in a prompt, with its two markers.
    pub context: usize,
    pub geometry: Stack,
    pub roi_size: usize,
    pub encoder: Stack,
    pub decoder: Stack,
    pub queries: usize,
    pub mask_heads: usize,
}

impl Config {
    /// Reads the video model's file, which nests the detector's, or the detector's own.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let file::Detector {
            vision_config,
            text_config: text,
            geometry_encoder_config: geometry,
            detr_encoder_config: encoder,
            detr_decoder_config: decoder,
            mask_decoder_config: masks,
        } = file::parse(bytes)?;
        let file::Vision { backbone_config: backbone, scale_factors } = vision_config.unwrap_or_default();
        let [backbone, text, geometry, encoder, decoder, masks] =
            [backbone, text, geometry, encoder, decoder, masks].map(Option::unwrap_or_default);
        let large = Stack { width: 1024, hidden: 4736, layers: 32, heads: 16, activation: Activation::Gelu };
        let small = Stack { width: 256, hidden: 2048, layers: 6, heads: 8, activation: Activation::Relu };
        let patch = size(backbone.patch_size, 14);
        let rope_theta = backbone.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(backbone.rope_theta);
        let config = Self {
            backbone: large.with("backbone_config", &backbone)?,
            backbone_epsilon: number(backbone.layer_norm_eps, 1e-6) as f32,
            image_size: size(backbone.image_size, 1008),
            patch,
            table: size(backbone.pretrain_image_size, 336) / patch,
            window: size(backbone.window_size, 24),
            global_layers: backbone.global_attn_indexes.unwrap_or_else(|| vec![7, 15, 23, 31]),
            rope_theta: number(rope_theta, 1e4),
            text: Stack { hidden: 4096, layers: 24, ..large }.with("text_config", &text)?,
            text_epsilon: number(text.layer_norm_eps, 1e-5) as f32,
            vocabulary: size(text.vocab_size, 49408),
            context: size(text.max_position_embeddings, 32),
            geometry: Stack { layers: 3, ..small }.with("geometry_encoder_config", &geometry)?,
            roi_size: size(geometry.roi_size, 7),
            encoder: small.with("detr_encoder_config", &encoder)?,
            decoder: small.with("detr_decoder_config", &decoder)?,
            queries: size(decoder.num_queries, 200),
            mask_heads: small.with("mask_decoder_config", &masks)?.heads,
        };
        let rules = [
            (
                scale_factors.is_none_or(|scales| scales.starts_with(&[4.0, 2.0, 1.0])),
                "scale_factors must be [4, 2, 1, 0.5]",
            ),
            (
                (1..=MAX_GRID).contains(&config.grid()) && config.table > 0,
                "an image must be from 1 to 512 patches wide",
            ),
            (config.window <= MAX_GRID, "a window must be at most 512 patches wide"),
            (
                config.backbone.width.is_multiple_of(4 * config.backbone.heads),
                "a backbone head's width must be a multiple of 4",
            ),
            (config.backbone.head() <= MAX_HEAD, "a backbone head's width must be at most 256"),
            (
                [config.geometry.width, config.decoder.width] == [config.width(); 2],
                "the geometry encoder, the detector's encoder and its decoder must have one hidden_size",
            ),
            (config.width().is_multiple_of(8), "the detector's width must be a multiple of 8"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(config), |(_, rule)| Err(invalid(rule)))
    }

    /// The side of the image, in patches.
    pub fn grid(&self) -> usize {
        self.image_size / self.patch
    }

    /// The width of everything after the backbone and the text encoder.
    pub fn width(&self) -> usize {
        self.encoder.width
    }

    /// The shape of a feature map. Level 0 is the finest.
    pub fn map_shape(&self, level: usize) -> [usize; 3] {
        let side = self.grid() << (2 - level);
        [side, side, self.width()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nested_and_the_flat_form_agree() {
        let fields = r#""vision_config": {"backbone_config": {"image_size": [140, 140], "rope_theta": 50}}, "new": 1"#;
        let nested = format!(r#"{{"model_type": "sam3_video", "detector_config": {{{fields}}}}}"#);
        let flat = format!(r#"{{"model_type": "sam3", "text_config": null, {fields}}}"#);
        for text in [nested, format!("\u{feff}{flat}\r\n"), flat] {
            let config = Config::parse(text.as_bytes()).unwrap();
            assert_eq!((config.grid(), config.rope_theta, config.queries), (10, 50.0, 200));
        }
    }

    #[test]
    fn a_wrong_field_is_named() {
        let message = |text: &str| Config::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(message(r#"{"model_type": "bert"}"#).starts_with("its model_type is \"bert\""));
        let zero = message(r#"{"model_type": "sam3", "text_config": {"num_attention_heads": 0}}"#);
        assert!(zero.starts_with("text_config.num_attention_heads: it is 0, but must be a number from 1 to 65536"));
    }
}
