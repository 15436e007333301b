//! The fields of `config.json` that the network depends on. Any of them may be missing or null.

use frit::Result;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Activation;
use crate::invalid;

/// Keeps products of sizes far from overflow, and tables small, whatever the file says.
const MAX_SIZE: usize = 1 << 16;

#[derive(Deserialize)]
struct Header {
    model_type: String,
}

#[derive(Deserialize)]
struct Video {
    detector_config: Option<Detector>,
}

#[derive(Deserialize)]
pub struct Detector {
    pub vision_config: Option<Vision>,
    pub text_config: Option<Section>,
    pub geometry_encoder_config: Option<Section>,
    pub detr_encoder_config: Option<Section>,
    pub detr_decoder_config: Option<Section>,
    pub mask_decoder_config: Option<Section>,
}

#[derive(Default, Deserialize)]
pub struct Vision {
    pub backbone_config: Option<Section>,
    pub scale_factors: Option<Vec<f64>>,
}

/// The settings of a stack of transformer layers, and of what surrounds it.
#[derive(Default, Deserialize)]
pub struct Section {
    pub hidden_size: Option<Size>,
    pub intermediate_size: Option<Size>,
    pub num_layers: Option<Size>,
    pub num_hidden_layers: Option<Size>,
    pub num_attention_heads: Option<Size>,
    pub hidden_act: Option<Activation>,
    pub layer_norm_eps: Option<Positive>,
    pub image_size: Option<Size>,
    pub pretrain_image_size: Option<Size>,
    pub patch_size: Option<Size>,
    pub window_size: Option<Size>,
    pub global_attn_indexes: Option<Vec<usize>>,
    pub rope_theta: Option<Positive>,
    pub rope_parameters: Option<Rope>,
    pub vocab_size: Option<Size>,
    pub max_position_embeddings: Option<Size>,
    pub roi_size: Option<Size>,
    pub num_queries: Option<Size>,
}

#[derive(Deserialize)]
pub struct Rope {
    pub rope_theta: Option<Positive>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Sides")]
pub struct Size(usize);

/// A square's side may also be given twice.
#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a whole number that is positive")]
enum Sides {
    One(usize),
    Two([usize; 2]),
}

impl TryFrom<Sides> for Size {
    type Error = String;

    fn try_from(sides: Sides) -> std::result::Result<Self, String> {
        match sides {
            Sides::Two([height, width]) if height != width => {
                Err(format!("it is {height} by {width}, but must be square"))
            }
            Sides::One(side @ 1..=MAX_SIZE) | Sides::Two([side @ 1..=MAX_SIZE, _]) => Ok(Self(side)),
            Sides::One(side) | Sides::Two([side, _]) => {
                Err(format!("it is {side}, but must be a number from 1 to {MAX_SIZE}"))
            }
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Positive(f64);

impl TryFrom<f64> for Positive {
    type Error = String;

    fn try_from(number: f64) -> std::result::Result<Self, String> {
        if number > 0.0 { Ok(Self(number)) } else { Err(format!("it is {number}, but must be positive")) }
    }
}

pub fn size(field: Option<Size>, default: usize) -> usize {
    field.map_or(default, |size| size.0)
}

pub fn number(field: Option<Positive>, default: f64) -> f64 {
    field.map_or(default, |number| number.0)
}

pub fn parse(bytes: &[u8]) -> Result<Detector> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let Header { model_type } = serde_json::from_str(&text).map_err(|cause| invalid(cause.to_string()))?;
    if !matches!(&model_type[..], "sam3" | "sam3_video") {
        return Err(invalid(format!("its model_type is {model_type:?}, not \"sam3\" or \"sam3_video\"")));
    }
    read::<Video>(&text)?.detector_config.map_or_else(|| read(&text), Ok)
}

/// An error names the field.
fn read<T: DeserializeOwned>(text: &str) -> Result<T> {
    let read = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text));
    read.map_err(|cause| invalid(cause.to_string()))
}
