//! Answers a question with SmolLM2-135M-Instruct, taking the most likely token at each step.
//!
//! usage: `cargo run --release -p frit-examples --bin generate -- MODEL TOKENIZER [QUESTION [TOKENS]]`
//!
//! `MODEL` is an ONNX export with a key/value cache, such as `python -m scripts.generators.zoo .cache/zoo smollm_decode` makes, and
//! `TOKENIZER` is the `tokenizer.json` of HuggingFaceTB/SmolLM2-135M-Instruct. The session keeps the cache as state. The
//! answer goes to standard output, and its tokens and the speed to standard error.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use frit::{Axis, Device, Model, Outputs, Profile, Session, Tensor};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SYSTEM: &str = "You are a helpful AI assistant named SmolLM, trained by Hugging Face";

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (model, tokenizer) =
        arguments.next().zip(arguments.next()).ok_or("usage: generate MODEL TOKENIZER [QUESTION [TOKENS]]")?;
    let question = arguments.next().unwrap_or_else(|| "Why is the sky blue?".into());
    let limit: usize = arguments.next().map_or(Ok(100), |text| text.parse())?;

    let mut session = open(Path::new(&model))?;
    let tokenizer = Tokenizer::from_file(tokenizer)?;
    let end = tokenizer.token_to_id("<|im_end|>");
    let chat = format!(
        "<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    );
    let mut tokens = tokenizer.encode(chat, false)?.get_ids().to_vec();

    let (prompt, start) = (tokens.len(), Instant::now());
    let (mut cached, mut outputs, mut text) = (0, Outputs::default(), tokenizer.decode_stream(true));
    while tokens.len() - prompt < limit && tokens.last().copied() != end {
        let token = next_token(&mut session, &tokens, cached, &mut outputs)?;
        cached = tokens.len();
        tokens.push(token);
        print!("{}", text.step(token)?.unwrap_or_default());
        std::io::stdout().flush()?;
    }
    println!();
    let answer = &tokens[prompt..];
    eprintln!("tokens: {answer:?}\n{:.1} a second", answer.len() as f64 / start.elapsed().as_secs_f64());
    Ok(())
}

/// A session in which each `present` output comes back as its `past_key_values` input, starting from an empty cache.
fn open(path: &Path) -> Result<Session> {
    let model = Model::open(path)?;
    let mut session = model.compile(Device::Cpu, Profile::default())?.session();
    for input in model.inputs() {
        let Some(slot) = input.name().strip_prefix("past_key_values") else { continue };
        let shape = input.shape().unwrap_or_default();
        let (Some(dtype), &[_, Axis::Fixed(heads), _, Axis::Fixed(width)]) = (input.dtype(), &shape[..]) else {
            return Err(format!("{input} is not [batch, heads, tokens, width]").into());
        };
        session.feed_back(&format!("present{slot}"), input.name(), Tensor::zeros(dtype, &[1, heads, 0, width])?)?;
    }
    Ok(session)
}

/// The most likely token after `tokens`, of which the session has seen the first `cached`.
fn next_token(session: &mut Session, tokens: &[u32], cached: usize, outputs: &mut Outputs) -> Result<u32> {
    let row = |values: Vec<i64>| Tensor::new(&[1, values.len()], values);
    let inputs = [
        ("input_ids", row(tokens[cached..].iter().map(|&token| token.into()).collect())?),
        ("attention_mask", row(vec![1; tokens.len()])?),
        ("position_ids", row((cached as i64..tokens.len() as i64).collect())?),
    ];
    session.run_into(inputs, outputs)?;
    let logits = outputs.get("logits")?;
    let scores = logits.values::<f32>()?;
    let last = &scores[scores.len() - logits.shape()[2]..];
    Ok((0..last.len()).rev().max_by(|&a, &b| last[a].total_cmp(&last[b])).ok_or("the vocabulary is empty")? as u32)
}
