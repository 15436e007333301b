//! Encodes one picture, and looks for several concepts in it.
//!
//! `cargo run --release -p frit-sam3 --example prompts -- CHECKPOINT PICTURE "school bus" wheel person`

use frit::Device;
use frit_sam3::{Image, Sam3, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [checkpoint, picture, concepts @ ..] = &arguments[..] else {
        return Err("usage: prompts CHECKPOINT PICTURE CONCEPT...".into());
    };
    let picture = image::open(picture)?.into_rgb8();
    let tokenizer = Tokenizer::open(checkpoint)?;
    let mut segmenter = Sam3::open(checkpoint)?.compile(Device::Cpu)?;

    let features =
        segmenter.encode_image(Image::new(&picture, picture.width() as usize, picture.height() as usize)?)?;
    for concept in concepts {
        for instance in segmenter.detect(&features, &tokenizer.prompt(concept)?)?.instances(0.3)? {
            println!("{concept}: {:.2} at {:.0?}, {} pixels", instance.score, instance.bounds, instance.mask.area());
        }
    }
    Ok(())
}
