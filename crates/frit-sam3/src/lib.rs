//! SAM 3's image model, which finds every instance of a concept in a picture. It is built on `frit`'s public API alone.
//!
//! [`Sam3`] is a checkpoint. Compiling it gives a [`Segmenter`], which takes an [`Image`] and a [`Prompt`], and gives each
//! [`Instance`] with its score, its box and its [`Mask`].
//!
//! ```no_run
//! # #[cfg(feature = "tokenizer")] {
//! use frit::Device;
//! use frit_sam3::{Image, Sam3, Tokenizer};
//!
//! let mut segmenter = Sam3::open("sam3")?.compile(Device::Cpu)?;
//! let tokenizer = Tokenizer::open("sam3")?;
//! # let (rgb, width, height) = (vec![0; 12], 2, 2);
//! let image = Image::new(&rgb, width, height)?;
//! for instance in segmenter.segment(image, &tokenizer.prompt("yellow school bus")?, 0.3)? {
//!     println!("{:.2} at {:?}: {} pixels", instance.score, instance.bounds, instance.mask.area());
//! }
//!
//! // Nearly all of the work is in the picture's features, which serve any number of prompts.
//! let features = segmenter.encode_image(image)?;
//! let wheels = tokenizer.prompt("wheel")?.with_negative_box([410.0, 300.0, 470.0, 360.0]);
//! let found = segmenter.detect(&features, &wheels)?.instances(0.3)?;
//! # }
//! # Ok::<(), frit::Error>(())
//! ```
//!
//! It has been checked against transformers on seeded checkpoints. The released weights have not been run.
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokenizer` (default) | `Tokenizer`. Without it, prompts are [token ids](Prompt::from_tokens) |
//! | `cuda`, `wgpu` | That device, on which a picture's features then stay |

#![forbid(unsafe_code)]

mod config;
mod detections;
mod image;
mod mask;
mod model;
mod network;
#[cfg(test)]
mod oracle;
mod prompt;
mod resample;
mod segmenter;
#[cfg(feature = "tokenizer")]
mod tokenizer;

pub use detections::{Detections, Instance};
pub use image::Image;
pub use mask::Mask;
pub use model::Sam3;
pub use prompt::{Prompt, PromptForm};
pub use segmenter::{ImageFeatures, Segmenter};
#[cfg(feature = "tokenizer")]
pub use tokenizer::Tokenizer;

#[cfg(all(doctest, feature = "tokenizer"))]
#[doc = include_str!("../guide/sam3.md")]
struct Guide;

fn invalid(message: impl Into<String>) -> frit::Error {
    frit::Error::new(frit::ErrorKind::Invalid, message)
}

fn bad_input(message: impl Into<String>) -> frit::Error {
    frit::Error::new(frit::ErrorKind::Input, message)
}
