//! Language models and text encoders on Frit, from GGUF files and Hugging Face folders.
//!
//! ```no_run
//! use frit_text::{Chat, LanguageModel, LoadOptions};
//!
//! let model = LanguageModel::open("model.gguf", &LoadOptions::default())?;
//! let mut chat = Chat::new();
//! chat.push("user", "Why is the sky blue?");
//! let prompt = model.tokenizer()?.encode_chat(&chat)?;
//! for token in model.engine().generate(&prompt, &model.options())? {
//!     print!("{}", token?.text);
//! }
//! # Ok::<(), frit::Error>(())
//! ```
//!
//! It is built on the public API of the `frit` crate, and follows semantic versioning as that does.

#![forbid(unsafe_code)]

#[macro_use]
mod error;

mod chat;
mod decoder;
mod encoder;
mod engine;
mod kind;
mod model;
mod options;
mod settings;
mod stack;
mod tokenizer;

pub use chat::Chat;
pub use decoder::Quantization;
pub use encoder::{EncodeOptions, Passage, TextEncoder};
pub use engine::{Engine, Finish, Request, Ticket, Token, Tokens};
pub use kind::Kind;
pub use model::{LanguageModel, LoadOptions};
pub use options::GenerateOptions;
pub use tokenizer::Tokenizer;

/// `tokens`, rounded up to one of a few sizes: a power of two up to 16, and beyond that at most a quarter more.
fn bucket(tokens: usize) -> usize {
    let power = tokens.next_power_of_two();
    tokens.next_multiple_of((power / 8).max(power.min(16)))
}

/// The manual's Rust examples, as tests.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../guide/language-models.md")]
    struct LanguageModels;

    #[doc = include_str!("../guide/embeddings.md")]
    struct Embeddings;
}
