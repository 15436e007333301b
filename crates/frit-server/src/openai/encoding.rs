//! `/v1/embeddings` and `/v1/rerank`.

use std::sync::Arc;

use axum::body::Bytes;
use base64::Engine;
use frit::Result;
use frit_text::{EncodeOptions, Passage, TextEncoder};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Text, Texts, check_length};
use crate::batcher::{Batcher, Work};
use crate::failure::{Answer, require};
use crate::json::{self, MOST_VALUES, aside, respond};
use crate::metrics::ModelMetrics;
use crate::models::{Model, Place};
use crate::{Server, Shared};

/// The most texts of a request, as at OpenAI.
const MOST_TEXTS: usize = 2048;

struct Encoding(TextEncoder, ModelMetrics);

fn tokens(passages: &[Passage]) -> usize {
    passages.iter().map(|passage| passage.ids().len()).sum()
}

impl Work for Encoding {
    type Input = Vec<Passage>;
    type Output = Vec<Vec<f32>>;

    fn share(&self, passages: &Vec<Passage>) -> f64 {
        tokens(passages) as f64 / self.0.batch_tokens() as f64
    }

    fn joins(&self, _: &Vec<Passage>, _: &Vec<Passage>) -> bool {
        true
    }

    fn run(&mut self, jobs: &[&Vec<Passage>]) -> Result<Vec<Self::Output>> {
        let all: Vec<_> = jobs.iter().copied().flatten().cloned().collect();
        self.1.batch_size.observe(all.len() as f64);
        let mut results = self.1.run_time.observe_closure_duration(|| self.0.run(&all))?.into_iter();
        self.1.prompt_tokens.inc_by(tokens(&all) as u64);
        Ok(jobs.iter().map(|job| results.by_ref().take(job.len()).collect()).collect())
    }
}

#[derive(Clone)]
pub struct Encoder {
    model: TextEncoder,
    batcher: Batcher<Encoding>,
}

impl Encoder {
    pub fn start(model: TextEncoder, metrics: &ModelMetrics) -> Result<Self> {
        // A model that can't run at all fails here, and no request waits for its kernels.
        let (text, options) = ("ready", &EncodeOptions::default());
        model.run(&[if model.is_reranker() {
            model.pair(text, text, options)
        } else {
            model.passage(text, options)
        }?])?;
        Ok(Self { batcher: Batcher::start(Encoding(model.clone(), metrics.clone()))?, model })
    }
}

/// A request whose texts are tokenized.
struct Accepted {
    model: Arc<Model>,
    encoder: Encoder,
    passages: Vec<Passage>,
    _place: Place,
}

impl Accepted {
    fn new<T>(
        server: &Server,
        name: Option<&str>,
        reranks: bool,
        texts: Vec<T>,
        tokenize: impl Fn(&TextEncoder, T) -> Answer<Passage>,
    ) -> Answer<Self> {
        let (serves, item) = if reranks { ("reranking", "documents") } else { ("embeddings", "input") };
        let (model, encoder) = server.models()?.find(name, serves, |model| {
            model.encoder.as_ref().filter(|encoder| encoder.model.is_reranker() == reranks)
        })?;
        require(
            (1..=MOST_TEXTS).contains(&texts.len()),
            format_args!("{item} has {} texts, and must have from 1 to {MOST_TEXTS}", texts.len()),
        )?;
        let place = model.admit()?;
        let passage = |(at, text)| {
            tokenize(&encoder.model, text).map_err(|mut failure| {
                failure.message.insert_str(0, &format!("{item}[{at}]: "));
                failure
            })
        };
        let passages = texts.into_iter().enumerate().map(passage).collect::<Answer<_>>()?;
        Ok(Self { model, encoder, passages, _place: place })
    }

    /// The result of each passage, and the request's usage. A large request goes a batch at a time, and so takes turns.
    async fn run(&mut self) -> Answer<(Vec<Vec<f32>>, serde_json::Value)> {
        let (count, budget) = (tokens(&self.passages), self.encoder.model.batch_tokens());
        let mut results = vec![Vec::new(); self.passages.len()];
        let mut sorted: Vec<_> = std::mem::take(&mut self.passages).into_iter().enumerate().collect();
        sorted.sort_by_key(|(_, passage)| passage.ids().len());
        while !sorted.is_empty() {
            let sums = sorted.iter().scan(0, |sum, (_, passage)| {
                Some(std::mem::replace(sum, *sum + passage.ids().len()) + passage.ids().len())
            });
            let (places, batch): (Vec<_>, _) =
                sorted.drain(..sums.take_while(|&sum| sum <= budget).count().max(1)).unzip();
            places
                .into_iter()
                .zip(self.encoder.batcher.run(batch).await?)
                .for_each(|(at, result)| results[at] = result);
        }
        Ok((results, json!({"prompt_tokens": count, "total_tokens": count})))
    }
}

#[derive(Deserialize)]
struct Embed {
    model: Option<String>,
    input: Texts,
    encoding_format: Option<Format>,
    dimensions: Option<usize>,
    prompt_name: Option<String>,
    truncate: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Numbers(Vec<f32>),
    Base64(String),
}

/// It is typed, since a tree would hold each number as a value of its own.
#[derive(Serialize)]
struct List<T> {
    object: &'static str,
    data: Vec<T>,
    model: String,
    usage: serde_json::Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

fn read<T: serde::de::DeserializeOwned>(body: &[u8]) -> Answer<T> {
    json::text(body).and_then(|text| json::check(text, MOST_VALUES).and_then(|()| json::parse(text)))
}

pub async fn embed(server: Shared, body: Bytes) -> Answer {
    let accept = move |body: &[u8]| {
        let (request, mut options) = (read::<Embed>(body)?, EncodeOptions::default());
        (options.prompt_name, options.truncates, options.dimensions) =
            (request.prompt_name, request.truncate.unwrap_or(false), request.dimensions);
        let tokenize = |model: &TextEncoder, text| match text {
            Text::Spelled(text) => check_length(text.len()).and_then(|()| Ok(model.passage(&text, &options)?)),
            Text::Ids(ids) => Ok(model.passage_of_ids(ids, &options)?),
        };
        Ok((
            Accepted::new(&server, request.model.as_deref(), false, request.input.into_vec(), tokenize)?,
            request.encoding_format,
        ))
    };
    let (mut accepted, format) = aside(body.len(), move || accept(&body)).await?;
    let (vectors, usage) = accepted.run().await?;
    let entry = move |(index, numbers): (usize, Vec<f32>)| {
        let bytes = || Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
        let encoded =
            (format == Some(Format::Base64)).then(|| base64::engine::general_purpose::STANDARD.encode(bytes()));
        Embedding { object: "embedding", index, embedding: encoded.map_or(Vector::Numbers(numbers), Vector::Base64) }
    };
    let (numbers, model) = (vectors.iter().map(Vec::len).sum(), accepted.model.name.clone());
    aside(numbers, move || {
        Ok(respond(&List { object: "list", data: vectors.into_iter().enumerate().map(entry).collect(), model, usage }))
    })
    .await
}

/// The limit on the length of a query times the number of its documents.
const MOST_QUERY_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct Rerank {
    model: Option<String>,
    query: String,
    documents: Vec<Document>,
    top_n: Option<usize>,
    return_documents: Option<bool>,
    truncate: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a document must be a text, or an object with one")]
enum Document {
    Text(String),
    Object { text: String },
}

pub async fn rerank(server: Shared, body: Bytes) -> Answer {
    let accept = move |body: &[u8]| {
        let (request, mut options) = (read::<Rerank>(body)?, EncodeOptions::default());
        options.truncates = request.truncate.unwrap_or(false);
        require(request.top_n != Some(0), "top_n must be at least 1")?;
        let documents: Vec<_> =
            request.documents.into_iter().map(|(Document::Text(text) | Document::Object { text })| text).collect();
        // The query is tokenized with each document.
        let (bytes, count) = (request.query.len(), documents.len());
        check_length(bytes)?;
        require(
            bytes * count <= MOST_QUERY_BYTES,
            format_args!("the query's {bytes} bytes times {count} documents are more than {MOST_QUERY_BYTES}"),
        )?;
        let tokenize = |model: &TextEncoder, text: &String| {
            check_length(text.len()).and_then(|()| Ok(model.pair(&request.query, text, &options)?))
        };
        let accepted = Accepted::new(&server, request.model.as_deref(), true, documents.iter().collect(), tokenize)?;
        Ok((accepted, request.top_n, request.return_documents.unwrap_or(false).then_some(documents)))
    };
    // Even a short request may pair its query with many documents.
    let (mut accepted, top_n, documents) = aside(body.len() * 8, move || accept(&body)).await?;
    let (scores, usage) = accepted.run().await?;
    let mut ranked: Vec<_> = scores.concat().into_iter().enumerate().collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let result = |(index, score): (usize, f32)| match &documents {
        Some(documents) => json!({"index": index, "relevance_score": score, "document": {"text": documents[index]}}),
        None => json!({"index": index, "relevance_score": score}),
    };
    let results: Vec<_> = ranked.into_iter().take(top_n.unwrap_or(MOST_TEXTS)).map(result).collect();
    Ok(respond(&json!({"model": accepted.model.name, "results": results, "usage": usage})))
}
