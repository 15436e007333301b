//! Compares every stage with what transformers computes. `docs/sam3.md` says how to make the folder and run this.

use std::collections::BTreeSet;

use frit::{Checkpoint, Device, Outputs, Profile, Session, Tensor};

use crate::model::LEVELS;
use crate::network::Network;
use crate::{Image, Prompt, PromptForm, Sam3};

const RESULTS: [&str; 4] = ["pred_masks", "pred_boxes", "pred_logits", "presence_logits"];
const CASES: [&str; 3] = ["text", "cls", "boxes"];

/// A compiled network, and the names of the stages that are its numbered outputs.
struct Watched {
    session: Session,
    stages: Vec<String>,
}

struct Oracle {
    sam3: Sam3,
    reference: Checkpoint,
    device: Device,
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.cast(frit::DType::F32).unwrap().values().unwrap().to_vec()
}

impl Oracle {
    fn open() -> Self {
        let folder =
            std::env::var("FRIT_SAM3").expect("FRIT_SAM3 names a folder from scripts/generators/sam3_reference.py");
        let device = std::env::var("FRIT_SAM3_DEVICE").map_or(Device::Cpu, |name| name.parse().unwrap());
        Self {
            sam3: Sam3::open(&folder).unwrap(),
            reference: Checkpoint::open(format!("{folder}/reference.safetensors")).unwrap(),
            device,
        }
    }

    fn get(&self, name: &str) -> &Tensor {
        self.reference.get(name).unwrap()
    }

    /// Padding is not computed, so `found` may be only the start of a stage that has a mask.
    fn compare(&self, name: &str, found: &[f32]) {
        let tensor = self.get(name);
        let mut expected = floats(tensor);
        if name.starts_with("neck.") || name.ends_with("pixel_embed") {
            let (channels, cells) = (tensor.shape()[1], expected.len() / tensor.shape()[1]);
            expected = (0..expected.len()).map(|at| expected[at % channels * cells + at / channels]).collect();
        }
        let is_masked = name.starts_with("text_") || name == "cls.geometry";
        assert!(found.len() == expected.len() || is_masked && !found.is_empty(), "{name} has {} values", found.len());
        let tolerance = if self.sam3.config.backbone.layers > 4 { 1e-3 } else { 1e-4 };
        let worst = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
        println!("{name}: {worst:.1e}");
        assert!(worst <= tolerance, "{name} is off by {worst}");
    }

    /// The reference's name for a stage, which it has alone or under a prompt case.
    fn name(&self, case: &str, stage: &str) -> Option<String> {
        [stage.to_owned(), format!("{case}.{stage}")].into_iter().find(|name| self.reference.get(name).is_ok())
    }

    /// Compiles a network with one more output for each stage that the reference has.
    fn watch(&self, mut network: Network<'_>) -> Watched {
        network.stages.retain(|(stage, _)| CASES.iter().any(|case| self.name(case, stage).is_some()));
        for (index, (_, value)) in network.stages.iter().enumerate() {
            network.g.output(&index.to_string(), *value).unwrap();
        }
        let session = network.g.compile(self.device, Profile::default()).unwrap().session();
        Watched { session, stages: network.stages.into_iter().map(|(stage, _)| stage).collect() }
    }

    /// Runs a network and compares its stages. A name that several have stands for all of them, layer after layer.
    fn run(&self, watched: &mut Watched, case: &str, inputs: &[(&str, Tensor)]) -> Outputs {
        let outputs = watched.session.run(inputs).unwrap();
        for stage in watched.stages.iter().collect::<BTreeSet<_>>() {
            let Some(name) = self.name(case, stage) else { continue };
            let layers = watched.stages.iter().enumerate().filter(|(_, other)| *other == stage);
            self.compare(
                &name,
                &layers.flat_map(|(index, _)| floats(&outputs[&index.to_string()])).collect::<Vec<_>>(),
            );
        }
        outputs
    }

    fn text(&self) -> Prompt {
        let (ids, mask) = (floats(self.get("input_ids")), floats(self.get("attention_mask")));
        Prompt::from_tokens(
            &ids.iter().zip(mask).filter(|(_, valid)| *valid > 0.0).map(|(&id, _)| id as u32).collect::<Vec<_>>(),
        )
    }
}

#[test]
#[ignore = "needs a reference folder"]
fn every_stage_matches_in_every_prompt_case() {
    let oracle = Oracle::open();
    let pixels = [("pixel_values", oracle.get("pixel_values").clone())];
    let features = oracle.run(&mut oracle.watch(oracle.sam3.vision().unwrap()), "", &pixels);
    let (boxes, labels) = (floats(oracle.get("boxes.input_boxes")), floats(oracle.get("boxes.input_boxes_labels")));
    let examples = boxes.as_chunks().0.iter().zip(labels);
    // In a picture of one pixel, pixels are fractions.
    let with_boxes = examples.fold(oracle.text(), |prompt, (&[x, y, width, height], label)| {
        let corners = [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0];
        if label > 0.0 { prompt.with_positive_box(corners) } else { prompt.with_negative_box(corners) }
    });
    let mut detector = oracle.watch(oracle.sam3.detector().unwrap());
    let prompts = [oracle.text().with_form(PromptForm::Transformers), oracle.text(), with_boxes];
    for (case, prompt) in CASES.into_iter().zip(prompts) {
        let mut inputs = prompt.inputs(&oracle.sam3.config, [1, 1]).unwrap();
        inputs.extend(LEVELS.map(|level| (level, features[level].clone())));
        let outputs = oracle.run(&mut detector, case, &inputs);
        RESULTS.iter().for_each(|name| oracle.compare(&format!("{case}.{name}"), &floats(&outputs[name])));
    }
}

#[test]
#[ignore = "needs a reference folder"]
fn the_whole_model_matches() {
    let oracle = Oracle::open();
    let mut session = oracle.sam3.model().unwrap().compile(oracle.device, Profile::default()).unwrap().session();
    let inputs = ["pixel_values", "input_ids", "attention_mask"].map(|name| (name, oracle.get(name)));
    let outputs = session.run(inputs).unwrap();
    RESULTS.iter().for_each(|name| oracle.compare(&format!("cls.{name}"), &floats(&outputs[name])));
}

#[test]
#[ignore = "needs a reference folder"]
fn resizing_and_post_processing_match() {
    let oracle = Oracle::open();
    let (picture, pixels) = (oracle.get("image"), oracle.get("pixel_values"));
    let (height, width) = (picture.shape()[0], picture.shape()[1]);
    let resized =
        Image::new(picture.bytes(), width, height).unwrap().pixel_values(oracle.sam3.config.image_size).unwrap();
    let within_a_level = |(a, b): (&f32, f32)| (a - b).abs() < 1.01 / 127.5;
    assert!(floats(&resized).iter().zip(floats(pixels)).all(within_a_level));

    let mut segmenter = oracle.sam3.compile(oracle.device).unwrap();
    let features = segmenter.encode_pixels(pixels, width, height).unwrap();
    let detections = segmenter.detect(&features, &oracle.text().with_form(PromptForm::Transformers)).unwrap();
    let instances = detections.instances(floats(oracle.get("post.threshold"))[0]).unwrap();
    oracle.compare("post.scores", &instances.iter().map(|instance| instance.score).collect::<Vec<_>>());
    let bounds = instances.iter().flat_map(|instance| instance.bounds).zip(floats(oracle.get("post.boxes")));
    assert!(bounds.into_iter().all(|(a, b)| (a - b).abs() < 1e-4 * width as f32));
    // A pixel whose chance is within rounding of a half may fall either way.
    let masks = instances.iter().flat_map(|instance| instance.mask.to_vec()).zip(oracle.get("post.masks").bytes());
    assert!(masks.filter(|(found, expected)| u8::from(*found) != **expected).count() <= width * height / 5000);
}

#[test]
#[ignore = "needs a reference folder"]
fn nothing_falls_back_and_features_serve_another_segmenter() {
    let oracle = Oracle::open();
    let (mut segmenter, dot) = (oracle.sam3.compile(oracle.device).unwrap(), Image::new(&[0; 3], 1, 1).unwrap());
    let stages = segmenter.explain(dot, &oracle.text().with_positive_box([0.2, 0.2, 0.7, 0.7])).unwrap();
    let fallbacks: Vec<_> = stages.iter().flat_map(|stage| stage.fallbacks()).collect();
    assert!(fallbacks.is_empty(), "{fallbacks:?}");

    let features = segmenter.encode_pixels(oracle.get("pixel_values"), 1, 1).unwrap();
    let mut other =
        if oracle.device == Device::Cpu { segmenter.clone() } else { oracle.sam3.compile(Device::Cpu).unwrap() };
    oracle.compare("cls.pred_masks", &floats(other.detect(&features, &oracle.text()).unwrap().mask_logits()));
}
