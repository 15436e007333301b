//! Generated tokens as OpenAI's responses, whole or as a stream of server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};

use axum::body::Body;
use axum::http::header;
use axum::response::IntoResponse;
use frit_text::{Finish, LanguageModel, Token};
use serde_json::{Map, Value, json};
use tokio::sync::mpsc::UnboundedReceiver;

use super::tools::{Call, Tools};
use crate::failure::{Answer, Failure};
use crate::generator::Delivery;
use crate::json::respond;
use crate::models::Place;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Chat,
    Completion,
}

/// A request that is being generated.
pub struct Reply {
    pub form: Form,
    pub model: String,
    pub language: LanguageModel,
    pub tools: Option<Tools>,
    pub choices: usize,
    pub choices_per_prompt: usize,
    pub prompt_tokens: usize,
    pub has_logprobs: bool,
    pub streams: bool,
    pub streams_usage: bool,
    pub deliveries: UnboundedReceiver<Delivery>,
    pub _place: Place,
}

/// How far one text has come.
#[derive(Clone, Default)]
struct Choice {
    /// What may be a tool call.
    held: String,
    /// The tokens, and the characters, that have gone out.
    tokens: usize,
    characters: usize,
    /// The characters that those tokens spell, of which some may be held back.
    spelled: usize,
    cached_tokens: usize,
    is_over: bool,
}

struct Writer {
    reply: Reply,
    choices: Vec<Choice>,
    id: u64,
    created: u64,
    has_ended: bool,
}

impl Reply {
    pub async fn send(self) -> Answer {
        let (choices, id) = (vec![Choice::default(); self.choices], RandomState::new().hash_one(0));
        let mut writer = Writer { reply: self, choices, id, created: crate::log::now().as_secs(), has_ended: false };
        if writer.reply.streams {
            let events = futures_util::stream::unfold(writer, |mut writer| async move {
                Some((Ok::<_, Infallible>(writer.events().await?), writer))
            });
            let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
            return Ok((headers, Body::from_stream(events)).into_response());
        }
        let mut choices = vec![Value::Null; writer.choices.len()];
        while let Some((index, choice)) = writer.next().await? {
            choices[index] = choice;
        }
        Ok(respond(&writer.envelope(choices, true)))
    }
}

impl Writer {
    /// What is new of one choice, until all are over.
    async fn next(&mut self) -> Answer<Option<(usize, Value)>> {
        if self.choices.iter().all(|choice| choice.is_over) {
            return Ok(None);
        }
        let (index, tokens) = self.reply.deliveries.recv().await.ok_or_else(Failure::lost)?;
        Ok(Some((index, self.choice(index, &tokens?))))
    }

    /// The next events of a stream.
    async fn events(&mut self) -> Option<String> {
        if self.has_ended {
            return None;
        }
        let last = match self.next().await {
            Ok(Some((_, choice))) => return Some(format!("data: {}\n\n", self.envelope(vec![choice], false))),
            Ok(None) => self.reply.streams_usage.then(|| self.envelope(Vec::new(), true)),
            Err(failure) => Some(failure.to_json()),
        };
        self.has_ended = true;
        Some(last.map_or(String::new(), |event| format!("data: {event}\n\n")) + "data: [DONE]\n\n")
    }

    fn envelope(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let (prefix, object) = match (self.reply.form, self.reply.streams) {
            (Form::Chat, false) => ("chatcmpl", "chat.completion"),
            (Form::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Form::Completion, _) => ("cmpl", "text_completion"),
        };
        let mut envelope = json!({"id": format!("{prefix}-{:016x}", self.id), "object": object, "created": self.created, "model": self.reply.model});
        envelope["choices"] = choices.into();
        if has_usage {
            let (prompt, made) =
                (self.reply.prompt_tokens, self.choices.iter().map(|choice| choice.tokens).sum::<usize>());
            let cached: usize =
                self.choices.iter().step_by(self.reply.choices_per_prompt).map(|choice| choice.cached_tokens).sum();
            envelope["usage"] = json!({
                "prompt_tokens": prompt,
                "completion_tokens": made,
                "total_tokens": prompt + made,
                "prompt_tokens_details": {"cached_tokens": cached},
            });
        }
        envelope
    }

    fn choice(&mut self, index: usize, tokens: &[Token]) -> Value {
        let (logprobs, finish) = (
            self.reply.has_logprobs.then(|| self.logprobs(index, tokens)),
            tokens.last().and_then(|token| token.finish),
        );
        let choice = &mut self.choices[index];
        choice.held.extend(tokens.iter().map(|token| token.text.as_str()));
        let (text, calls) = match &self.reply.tools {
            Some(tools) if finish.is_some() => tools.split(&choice.held, choice.characters == 0),
            Some(tools) => {
                (choice.held.drain(..tools.certain_text(&choice.held, choice.characters == 0)).collect(), Vec::new())
            }
            None => (std::mem::take(&mut choice.held), Vec::new()),
        };
        let is_first = choice.tokens == 0;
        (choice.tokens, choice.characters) = (choice.tokens + tokens.len(), choice.characters + text.chars().count());
        (choice.cached_tokens, choice.is_over) = (tokens[0].cached_tokens, finish.is_some());
        let reason = finish.map(|finish| {
            if finish == Finish::Stop && !calls.is_empty() { "tool_calls".into() } else { finish.to_string() }
        });

        let mut entry = json!({"index": index, "logprobs": logprobs, "finish_reason": reason});
        if self.reply.form == Form::Completion {
            entry["text"] = text.into();
            return entry;
        }
        let mut message = if is_first { json!({"role": "assistant"}) } else { json!({}) };
        message["content"] = (calls.is_empty() || !text.is_empty()).then_some(text).into();
        if !calls.is_empty() {
            // Mistral's templates want ids of nine letters or digits.
            let call = |(at, Call { name, arguments }): (usize, Call)| {
                let id = format!("{:09x}", RandomState::new().hash_one(at) >> 28);
                json!({"index": at, "id": id, "type": "function", "function": {"name": name, "arguments": arguments.to_string()}})
            };
            message["tool_calls"] = calls.into_iter().enumerate().map(call).collect();
        }
        entry[if self.reply.streams { "delta" } else { "message" }] = message;
        entry
    }

    fn logprobs(&mut self, index: usize, tokens: &[Token]) -> Value {
        let tokenizer = self.reply.language.tokenizer().ok();
        let bytes = |id: u32| tokenizer.map_or(&[][..], |tokenizer| tokenizer.bytes(id));
        let spelled = |id: u32| String::from_utf8_lossy(bytes(id)).into_owned();
        if self.reply.form == Form::Chat {
            let scored =
                |id: u32, score: Option<f32>| json!({"token": spelled(id), "logprob": score, "bytes": bytes(id)});
            let entry = |token: &Token| {
                let mut entry = scored(token.id, token.log_probability);
                entry["top_logprobs"] = token.likeliest.iter().map(|&(id, score)| scored(id, Some(score))).collect();
                entry
            };
            return json!({"content": Vec::from_iter(tokens.iter().map(entry))});
        }
        // A character counts with the token that has its first byte.
        let start = &mut self.choices[index].spelled;
        let offset = |token: &Token| {
            let characters = bytes(token.id).iter().filter(|&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(start, *start + characters)
        };
        let likeliest =
            |token: &Token| Map::from_iter(token.likeliest.iter().map(|&(id, score)| (spelled(id), score.into())));
        json!({
            "tokens": Vec::from_iter(tokens.iter().map(|token| spelled(token.id))),
            "token_logprobs": Vec::from_iter(tokens.iter().map(|token| token.log_probability)),
            "top_logprobs": Vec::from_iter(tokens.iter().map(likeliest)),
            "text_offset": Vec::from_iter(tokens.iter().map(offset)),
        })
    }
}
