//! OpenAI's routes, and reranking as other servers have it.

mod encoding;
mod generation;
mod replies;
mod tools;

use axum::extract::Path;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Shared;
use crate::failure::Answer;
use crate::json::respond;
use crate::models::Model;
pub use encoding::{Encoder, embed, rerank};
pub use generation::{chat, complete};

/// The longest text that is tokenized, in bytes. No context holds as much.
const MOST_TEXT: usize = 4 << 20;

/// The texts of a request for embeddings or completions.
#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text, a list of token ids, or a list of either")]
enum Texts {
    One(Text),
    Many(Vec<Text>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Text {
    Spelled(String),
    Ids(Vec<u32>),
}

impl Texts {
    fn into_vec(self) -> Vec<Text> {
        match self {
            Self::One(text) => vec![text],
            Self::Many(texts) => texts,
        }
    }
}

fn check_length(bytes: usize) -> Answer<()> {
    crate::failure::require(
        bytes <= MOST_TEXT,
        format_args!("a text has {bytes} bytes, and the server takes {MOST_TEXT}"),
    )
}

fn describe(model: &Model) -> Value {
    json!({"id": model.name, "object": "model", "created": model.created, "owned_by": "frit"})
}

pub async fn list_models(server: Shared) -> Answer {
    Ok(respond(
        &json!({"object": "list", "data": Vec::from_iter(server.models()?.0.iter().map(|model| describe(model)))}),
    ))
}

pub async fn show_model(server: Shared, Path(name): Path<String>) -> Answer {
    Ok(respond(&describe(&server.models()?.find(Some(&name), "anything", |_| Some(&()))?.0)))
}
