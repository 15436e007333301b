//! Segmenting a picture file with SAM 3.

mod coco;
mod digits;
mod overlay;
mod picture;

use std::fmt::Write;
use std::path::Path;

use frit_ir::{Result, bail, ensure};
use frit_sam3::{Image, Prompt, Sam3, Tokenizer};
pub use frit_sam3::{Instance, PromptForm};
use image::RgbImage;
pub use picture::PictureFile;
use serde_json::json;

use crate::checkpoint::Kind;
use crate::runner::{Settings, refuse_fallbacks};

/// The text that the model expects beside boxes that come alone.
const BOXES_ALONE: &str = "visual";

/// What to find, and where.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// A JPEG, PNG or WebP file.
    pub picture: &'a Path,
    /// A noun phrase, which may be empty if there are boxes.
    pub text: &'a str,
    /// Examples of the concept, as their left, top, right and bottom edges in the upright picture.
    pub positive_boxes: &'a [[f32; 4]],
    /// Things that are not meant.
    pub negative_boxes: &'a [[f32; 4]],
    /// What follows the text when there are no boxes.
    pub form: PromptForm,
    /// The score that an instance must exceed.
    pub threshold: f32,
}

/// A request whose picture has been read.
pub struct Job<'a> {
    request: Request<'a>,
    picture: RgbImage,
}

/// What was found.
pub struct Found<'a> {
    job: Job<'a>,
    /// The best first.
    instances: Vec<Instance>,
}

impl<'a> Job<'a> {
    /// Checks all that needs no model, since that may be a long download away.
    pub fn new(mut request: Request<'a>) -> Result<Self> {
        if request.text.trim().is_empty() {
            let has_boxes = !request.positive_boxes.is_empty() || !request.negative_boxes.is_empty();
            ensure!(has_boxes, Input, "the prompt is empty: name what to find, such as \"school bus\", or give a box");
            request.text = BOXES_ALONE;
        }
        Ok(Self { picture: picture::read(request.picture)?, request })
    }

    /// The upright picture's width and height.
    pub fn picture_size(&self) -> (u32, u32) {
        self.picture.dimensions()
    }

    /// Runs the checkpoint in `folder`, and tells `announce` of each stage as it begins.
    pub fn run(self, folder: &Path, settings: &Settings, announce: &dyn Fn(&str)) -> Result<Found<'a>> {
        if Kind::at(folder)? != Some(Kind::Sam3) {
            bail!(Invalid, "{} is not a SAM 3 checkpoint, which is a folder with config.json", folder.display());
        }
        let sam3 = Sam3::open(folder)?.with_profile(settings.profile.clone());
        let (width, height) = self.picture.dimensions();
        let (image, prompt) = (Image::new(&self.picture, width as usize, height as usize)?, self.prompt(folder)?);
        sam3.check_prompt(&prompt, image)?;

        announce(&format!("compiling the model for {}", settings.device));
        let mut segmenter = sam3.compile(settings.device)?;
        segmenter.set_timeout(settings.timeout);
        if settings.strict {
            announce("looking for steps that have no kernel");
            segmenter.explain(image, &prompt)?.iter().try_for_each(|steps| refuse_fallbacks(steps, settings.device))?;
        }
        announce(&format!("encoding the picture, {width} by {height}"));
        let features = segmenter.encode_image(image)?;
        announce(&format!("looking for {:?}", self.request.text));
        let detections = segmenter.detect(&features, &prompt)?;
        announce("making the masks");
        let mut instances = detections.instances(self.request.threshold)?;
        instances.sort_by(|a, b| b.score.total_cmp(&a.score));
        Ok(Found { job: self, instances })
    }

    fn prompt(&self, folder: &Path) -> Result<Prompt> {
        let Request { text, positive_boxes, negative_boxes, form, .. } = self.request;
        let prompt = Tokenizer::open(folder)?.prompt(text)?.with_form(form);
        let prompt = positive_boxes.iter().copied().fold(prompt, Prompt::with_positive_box);
        Ok(negative_boxes.iter().copied().fold(prompt, Prompt::with_negative_box))
    }
}

impl Found<'_> {
    /// How many instances there are, in words.
    pub fn summary(&self) -> String {
        let (count, threshold) = (self.instances.len(), self.job.request.threshold);
        format!("found {count} instance{} with a score above {threshold}", if count == 1 { "" } else { "s" })
    }

    /// A table with a line for each instance.
    pub fn to_text(&self) -> String {
        let mut text = format!("score {:>8} {:>8} {:>8} {:>8} {:>10}", "left", "top", "right", "bottom", "pixels");
        for Instance { score, bounds: [left, top, right, bottom], mask, .. } in &self.instances {
            let _ = write!(text, "\n{score:.3} {left:8.1} {top:8.1} {right:8.1} {bottom:8.1} {:10}", mask.area());
        }
        text
    }

    /// The instances, with the fields of COCO's results.
    pub fn to_json(&self) -> serde_json::Value {
        let instance = |Instance { score, bounds, mask, .. }: &Instance| {
            let [left, top, right, bottom] = *bounds;
            json!({
                "score": shortest(*score),
                "box": bounds.map(shortest),
                "bbox": ([left, top, right - left, bottom - top].map(shortest)),
                "area": mask.area(),
                "segmentation": {"size": [mask.height(), mask.width()], "counts": coco::counts(mask.runs())},
            })
        };
        let Job { request, picture } = &self.job;
        json!({
            "width": picture.width(),
            "height": picture.height(),
            "prompt": request.text,
            "threshold": shortest(request.threshold),
            "instances": self.instances.iter().map(instance).collect::<Vec<_>>(),
        })
    }

    /// Writes the picture with each instance's mask, box and score.
    pub fn draw(&self, file: &PictureFile) -> Result<()> {
        let mut picture = self.job.picture.clone();
        overlay::draw(&mut picture, &self.instances);
        file.write(&picture)
    }
}

/// The `f64` that prints as `number` does, rather than with the digits of its rounding error.
fn shortest(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}
