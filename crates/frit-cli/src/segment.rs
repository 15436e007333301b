//! `frit segment`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use clap::{Args, ValueEnum};
use frit_tools::Result;
use frit_tools::segment::{Job, PictureFile, PromptForm, Request};

use crate::arguments::Engine;
use crate::console;

#[derive(Args)]
pub struct Segment {
    /// A JPEG, PNG or WebP file
    image: PathBuf,
    /// What to find, as a short noun phrase. With boxes, it may be left out
    #[arg(required_unless_present_any = ["positive_boxes", "negative_boxes"])]
    prompt: Option<String>,
    #[arg(long, help = "A folder with a SAM 3 checkpoint, or hf:OWNER/REPO, such as hf:facebook/sam3")]
    model: PathBuf,
    /// Draws the masks, boxes and scores into this .png, .jpg or .webp file
    #[arg(short, long, value_name = "PICTURE", value_parser = |text: &str| PictureFile::of(Path::new(text)))]
    output: Option<PictureFile>,
    /// Prints one JSON object, with the masks in COCO's run-length encoding
    #[arg(long)]
    json: bool,
    /// Keeps the instances that score above this, from 0 to 1
    #[arg(long, value_name = "X", value_parser = fraction, default_value = "0.3")]
    threshold: f32,
    /// A box around an example of what to find, in pixels. It may be repeated
    #[arg(long = "box", value_name = "LEFT,TOP,RIGHT,BOTTOM", value_parser = edges, allow_hyphen_values = true)]
    positive_boxes: Vec<[f32; 4]>,
    /// A box around something that is not meant. It may be repeated
    #[arg(long = "negative-box", value_name = "LEFT,TOP,RIGHT,BOTTOM", value_parser = edges, allow_hyphen_values = true)]
    negative_boxes: Vec<[f32; 4]>,
    /// Whose code to follow for a prompt with no boxes
    #[arg(long, value_name = "FORM", default_value = "meta")]
    prompt_form: Form,
    #[command(flatten)]
    engine: Engine,
}

#[derive(Clone, Copy, ValueEnum)]
enum Form {
    Meta,
    Transformers,
}

pub fn main(arguments: &Segment) -> Result<()> {
    let start = Instant::now();
    let announce = |stage: &str| console::remark(&format!("{:6.1} s", start.elapsed().as_secs_f64()), stage);
    arguments.output.iter().try_for_each(PictureFile::check)?;
    announce("reading the picture");
    let job = Job::new(Request {
        picture: &arguments.image,
        text: arguments.prompt.as_deref().unwrap_or_default(),
        positive_boxes: &arguments.positive_boxes,
        negative_boxes: &arguments.negative_boxes,
        form: match arguments.prompt_form {
            Form::Meta => PromptForm::Meta,
            Form::Transformers => PromptForm::Transformers,
        },
        threshold: arguments.threshold,
    })?;
    arguments.output.iter().try_for_each(|file| file.check_size(job.picture_size()))?;
    announce("opening the checkpoint");
    let folder = frit_tools::locate_checkpoint(&arguments.model)?;
    let settings = arguments.engine.settings(frit_tools::runner::own_profile(&folder)?)?;
    let found = job.run(&folder, &settings, &announce)?;
    if let Some(file) = &arguments.output {
        announce("drawing the picture");
        found.draw(file)?;
    }
    announce(&found.summary());
    if arguments.json { console::result(found.to_json()) } else { console::result(found.to_text()) }
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("it must be a number from 0 to 1")
}

fn edges(text: &str) -> Result<[f32; 4], &'static str> {
    let numbers: Option<Vec<f32>> = text.split(',').map(|number| number.trim().parse().ok()).collect();
    let edges = numbers.and_then(|numbers| <[f32; 4]>::try_from(numbers).ok());
    edges
        .filter(|&[left, top, right, bottom]| left < right && top < bottom)
        // Fractions of the picture's size, which other tools take, would pass for a part of its first pixel.
        .filter(|edges| !edges.iter().all(|edge| (0.0..=1.0).contains(edge)))
        .ok_or("it must be a box's left, top, right and bottom edges in pixels, such as 40,25,310,200")
}
