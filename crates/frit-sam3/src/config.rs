//! The sizes that `config.json` sets. What it leaves out is as in the released model, and what is unknown is ignored.

use frit::Result;
use serde_json::Value;

use crate::invalid;

/// Keeps products of sizes far from overflow, and tables small, whatever the file says.
const MAX_SIZE: u64 = 1 << 16;

/// The most patches along a side.
const MAX_GRID: usize = 512;

/// The widest head of the backbone. With [`MAX_GRID`], it bounds the tables of the rotary encoding.
const MAX_HEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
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

/// One object of the file, which may be missing.
#[derive(Clone, Copy)]
struct Section<'a> {
    name: &'a str,
    fields: &'a Value,
}

impl<'a> Section<'a> {
    fn inner(self, name: &'a str) -> Self {
        Self { name, fields: &self.fields[name] }
    }

    fn get<T>(self, key: &str, default: T, wanted: &str, read: impl Fn(&Value) -> Option<T>) -> Result<T> {
        match &self.fields[key] {
            Value::Null => Ok(default),
            value => {
                read(value).ok_or_else(|| invalid(format!("{}.{key} is {value}, but must be {wanted}", self.name)))
            }
        }
    }

    /// A square's side may also be given twice.
    fn size(self, key: &str, default: usize) -> Result<usize> {
        self.get(key, default, &format!("a number from 1 to {MAX_SIZE}"), |value| {
            let single = if value.is_array() && value[0] == value[1] { &value[0] } else { value };
            single.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize)
        })
    }

    fn number(self, key: &str, default: f64) -> Result<f64> {
        self.get(key, default, "a positive number", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    fn stack(self, default: Stack) -> Result<Stack> {
        let stack = Stack {
            width: self.size("hidden_size", default.width)?,
            hidden: self.size("intermediate_size", default.hidden)?,
            layers: self.size("num_layers", self.size("num_hidden_layers", default.layers)?)?,
            heads: self.size("num_attention_heads", default.heads)?,
            activation: self.get("hidden_act", default.activation, "\"relu\" or \"gelu\"", |value| {
                match value.as_str()? {
                    "relu" => Some(Activation::Relu),
                    "gelu" => Some(Activation::Gelu),
                    _ => None,
                }
            })?,
        };
        let Stack { width, heads, .. } = stack;
        let error = || invalid(format!("{}: a width of {width} can't be split into {heads} heads", self.name));
        width.is_multiple_of(heads).then_some(stack).ok_or_else(error)
    }
}

impl Config {
    /// Reads the video model's file, which nests the detector's, or the detector's own.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let document: Value =
            serde_json::from_slice(text).map_err(|cause| invalid(format!("it is not JSON: {cause}")))?;
        if !matches!(document["model_type"].as_str(), Some("sam3" | "sam3_video")) {
            return Err(invalid(format!(
                "its model_type is {}, not \"sam3\" or \"sam3_video\"",
                document["model_type"]
            )));
        }
        let root = Section { name: "config", fields: document.get("detector_config").unwrap_or(&document) };
        let (vision, text) = (root.inner("vision_config"), root.inner("text_config"));
        let (backbone, geometry, decoder) =
            (vision.inner("backbone_config"), root.inner("geometry_encoder_config"), root.inner("detr_decoder_config"));
        let large = Stack { width: 1024, hidden: 4736, layers: 32, heads: 16, activation: Activation::Gelu };
        let small = Stack { width: 256, hidden: 2048, layers: 6, heads: 8, activation: Activation::Relu };
        let patch = backbone.size("patch_size", 14)?;
        let config = Self {
            backbone: backbone.stack(large)?,
            backbone_epsilon: backbone.number("layer_norm_eps", 1e-6)? as f32,
            image_size: backbone.size("image_size", 1008)?,
            patch,
            table: backbone.size("pretrain_image_size", 336)? / patch,
            window: backbone.size("window_size", 24)?,
            global_layers: backbone.get("global_attn_indexes", vec![7, 15, 23, 31], "a list of layers", |value| {
                value.as_array()?.iter().map(|layer| usize::try_from(layer.as_u64()?).ok()).collect()
            })?,
            rope_theta: backbone.inner("rope_parameters").number("rope_theta", backbone.number("rope_theta", 1e4)?)?,
            text: text.stack(Stack { hidden: 4096, layers: 24, ..large })?,
            text_epsilon: text.number("layer_norm_eps", 1e-5)? as f32,
            vocabulary: text.size("vocab_size", 49408)?,
            context: text.size("max_position_embeddings", 32)?,
            geometry: geometry.stack(Stack { layers: 3, ..small })?,
            roi_size: geometry.size("roi_size", 7)?,
            encoder: root.inner("detr_encoder_config").stack(small)?,
            decoder: decoder.stack(small)?,
            queries: decoder.size("num_queries", 200)?,
            mask_heads: root.inner("mask_decoder_config").stack(small)?.heads,
        };
        let scales_fit =
            |value: &Value| (0..3).all(|level| value[level].as_f64() == Some([4.0, 2.0, 1.0][level])).then_some(());
        vision.get("scale_factors", (), "[4, 2, 1, 0.5]", scales_fit)?;
        let rules = [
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
        for text in [nested, format!(r#"{{"model_type": "sam3", {fields}}}"#)] {
            let config = Config::parse(text.as_bytes()).unwrap();
            assert_eq!((config.grid(), config.rope_theta, config.queries), (10, 50.0, 200));
        }
    }

    #[test]
    fn a_wrong_field_is_named() {
        let message = |text: &str| Config::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(message(r#"{"model_type": "bert"}"#).starts_with("its model_type is \"bert\""));
        let zero = message(r#"{"model_type": "sam3", "text_config": {"num_attention_heads": 0}}"#);
        assert_eq!(zero, "text_config.num_attention_heads is 0, but must be a number from 1 to 65536");
    }
}
