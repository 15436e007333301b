//! Embeds sentences with MiniLM, and ranks them by their similarity to the first.
//!
//! usage: `cargo run --release -p frit-examples --bin similarity -- FOLDER [QUERY SENTENCE...]`
//!
//! `hf download Xenova/all-MiniLM-L6-v2 tokenizer.json onnx/model.onnx --local-dir FOLDER` fills the folder.

use std::path::Path;

use frit::{Device, Model, Profile, Tensor};
use tokenizers::{Encoding, PaddingParams, Tokenizer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SAMPLE: [&str; 6] = [
    "How do I bake bread?",
    "The train to Lyon leaves at nine.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Interest rates rose again this quarter.",
    "This soup needs more salt.",
    "A beginner's recipe for a sourdough loaf",
];

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let folder = arguments.next().ok_or("usage: similarity FOLDER [QUERY SENTENCE...]")?;
    let mut sentences: Vec<_> = arguments.collect();
    match sentences.len() {
        0 => sentences = SAMPLE.map(String::from).into(),
        1 => return Err("give a query, and at least one sentence to compare with it".into()),
        _ => {}
    }
    let embeddings = embed(Path::new(&folder), &sentences)?;
    let mut ranked: Vec<_> =
        embeddings.iter().map(|other| cosine(&embeddings[0], other)).zip(&sentences).skip(1).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{}", sentences[0]);
    ranked.iter().for_each(|(similarity, sentence)| println!("{similarity:7.3}  {sentence}"));
    Ok(())
}

/// For each sentence, the sum of its tokens' vectors.
fn embed(folder: &Path, sentences: &[String]) -> Result<Vec<Vec<f32>>> {
    let mut tokenizer = Tokenizer::from_file(folder.join("tokenizer.json"))?;
    let texts = tokenizer.with_padding(Some(PaddingParams::default())).encode_batch(sentences.to_vec(), true)?;
    let shape = [texts.len(), texts[0].len()];
    let batch = |field: fn(&Encoding) -> &[u32]| {
        Tensor::new(&shape, texts.iter().flat_map(field).map(|&value| i64::from(value)).collect())
    };

    let program = Model::open(folder.join("onnx/model.onnx"))?.compile(Device::Cpu, Profile::default())?;
    let outputs = program.session().run([
        ("input_ids", batch(Encoding::get_ids)?),
        ("attention_mask", batch(Encoding::get_attention_mask)?),
        ("token_type_ids", batch(Encoding::get_type_ids)?),
    ])?;

    let hidden = outputs.get("last_hidden_state")?;
    let (values, width) = (hidden.values::<f32>()?, hidden.shape()[2]);
    let pool = |(text, vectors): (&Encoding, &[f32])| {
        let mut sum = vec![0.0; width];
        for (vector, &mask) in vectors.chunks(width).zip(text.get_attention_mask()) {
            sum.iter_mut().zip(vector).for_each(|(sum, value)| *sum += value * mask as f32);
        }
        sum
    };
    Ok(texts.iter().zip(values.chunks(shape[1] * width)).map(pool).collect())
}

fn cosine(a: &[f32], b: &[f32]) -> f32 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}
