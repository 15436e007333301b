//! Compares every stage with what transformers computes. `docs/sam3.md` says how to make the folder and run this.

use frit::{Checkpoint, Device, Outputs, Profile, Tensor};

use crate::model::LEVELS;
use crate::network::Network;
use crate::{Image, Prompt, PromptForm, Sam3};

const RESULTS: [&str; 4] = ["pred_masks", "pred_boxes", "pred_logits", "presence_logits"];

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
        let folder = std::env::var("FRIT_SAM3").expect("FRIT_SAM3 names a folder from scripts/sam3_reference.py");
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

    /// Runs a network, and compares those of its stages that the reference has, alone or under `case`.
    fn run(&self, mut network: Network<'_>, case: &str, inputs: &[(&str, Tensor)]) -> Outputs {
        let known = |stage: &str| {
            [stage.to_owned(), format!("{case}.{stage}")].into_iter().find(|name| self.reference.get(name).is_ok())
        };
        let stages: Vec<_> = network.stages.iter().filter_map(|(stage, value)| Some((known(stage)?, *value))).collect();
        stages.iter().enumerate().for_each(|(index, &(_, value))| network.g.output(&index.to_string(), value).unwrap());
        let outputs = network.g.compile(self.device, Profile::default()).unwrap().session().run(inputs).unwrap();
        for name in stages.iter().map(|(name, _)| name).collect::<std::collections::BTreeSet<_>>() {
            let layers = stages.iter().enumerate().filter(|(_, (other, _))| other == name);
            self.compare(name, &layers.flat_map(|(index, _)| floats(&outputs[&index.to_string()])).collect::<Vec<_>>());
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
    let features =
        oracle.run(oracle.sam3.vision().unwrap(), "", &[("pixel_values", oracle.get("pixel_values").clone())]);
    let (boxes, labels) = (floats(oracle.get("boxes.input_boxes")), floats(oracle.get("boxes.input_boxes_labels")));
    let examples = boxes.as_chunks().0.iter().zip(labels);
    let with_boxes = examples.fold(oracle.text(), |prompt, (bounds, label)| prompt.with_box(*bounds, label > 0.0));
    for (case, prompt) in
        [("text", oracle.text().with_form(PromptForm::Transformers)), ("cls", oracle.text()), ("boxes", with_boxes)]
    {
        let mut inputs = prompt.inputs(&oracle.sam3.config).unwrap();
        inputs.extend(LEVELS.map(|level| (level, features[level].clone())));
        let outputs = oracle.run(oracle.sam3.detector().unwrap(), case, &inputs);
        RESULTS.iter().for_each(|name| oracle.compare(&format!("{case}.{name}"), &floats(&outputs[name])));
    }
}

#[test]
#[ignore = "needs a reference folder"]
fn the_whole_model_matches() {
    let oracle = Oracle::open();
    let mut session = oracle.sam3.model().unwrap().compile(oracle.device, Profile::default()).unwrap().session();
    let outputs =
        session.run(["pixel_values", "input_ids", "attention_mask"].map(|name| (name, oracle.get(name)))).unwrap();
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

    let mut segmenter = oracle.sam3.compile(oracle.device, None).unwrap();
    let features = segmenter.encode_pixels(pixels).unwrap();
    let detections = segmenter.detect(&features, &oracle.text().with_form(PromptForm::Transformers)).unwrap();
    let instances = detections.instances(floats(oracle.get("post.threshold"))[0], width, height).unwrap();
    oracle.compare("post.scores", &instances.iter().map(|instance| instance.score).collect::<Vec<_>>());
    let bounds = instances.iter().flat_map(|instance| instance.bounds).zip(floats(oracle.get("post.boxes")));
    assert!(bounds.into_iter().all(|(a, b)| (a - b).abs() < 1e-4 * width as f32));
    // A pixel whose chance is within rounding of a half may fall either way.
    let masks = instances.iter().flat_map(|instance| &instance.mask).zip(oracle.get("post.masks").bytes());
    assert!(masks.filter(|(found, expected)| u8::from(**found) != **expected).count() <= width * height / 5000);
}
