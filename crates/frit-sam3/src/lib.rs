//! SAM 3's image model, which finds every instance of a concept in a picture. It is built on `frit`'s public API alone.
//!
//! ```no_run
//! use frit::Device;
//! use frit_sam3::{Image, Prompt, Sam3};
//!
//! let mut segmenter = Sam3::open("sam3")?.compile(Device::Cpu, None)?;
//! # let (rgb, width, height) = (vec![0; 12], 2, 2);
//! let features = segmenter.encode_image(Image::new(&rgb, width, height)?)?;
//! // "a photo of a cat", between its markers.
//! let prompt = Prompt::from_tokens(&[49406, 320, 1125, 539, 320, 2368, 49407]);
//! for instance in segmenter.detect(&features, &prompt)?.instances(0.3, width, height)? {
//!     println!("{:.2} at {:?}", instance.score, instance.bounds);
//! }
//! # Ok::<(), frit::Error>(())
//! ```
//!
//! It has been checked against transformers on seeded checkpoints. The released weights have not been run.

#![forbid(unsafe_code)]

mod config;
mod detections;
mod image;
mod model;
mod network;
#[cfg(test)]
mod oracle;
mod prompt;
mod resample;
mod segmenter;

pub use detections::{Detections, Instance};
pub use image::Image;
pub use model::Sam3;
pub use prompt::{Prompt, PromptForm};
pub use segmenter::{ImageFeatures, Segmenter};

fn invalid(message: impl Into<String>) -> frit::Error {
    frit::Error::new(frit::ErrorKind::Invalid, message)
}

fn bad_input(message: impl Into<String>) -> frit::Error {
    frit::Error::new(frit::ErrorKind::Input, message)
}
