//! The requests of `/v1/chat/completions` and `/v1/completions`.

use std::collections::BTreeMap;

use axum::body::Bytes;
use frit_text::{Chat, GenerateOptions, LanguageModel};
use serde::Deserialize;
use serde_json::{Value, json};

use super::replies::{Form, Reply};
use super::tools::Tools;
use super::{Text, Texts, check_length};
use crate::failure::{Answer, Failure, require};
use crate::json::{self, MOST_VALUES, aside};
use crate::{Server, Shared};

/// The most texts that a request makes, its most stop texts, their most bytes, and its most likely tokens for each place.
const MOST_CHOICES: usize = 128;
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 1024;
const MOST_LIKELIEST: usize = 20;

/// What both routes take. A field that is `null` counts as missing.
#[derive(Deserialize)]
struct Request {
    model: Option<String>,
    prompt: Option<Texts>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<isize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<u32, f32>>,
    seed: Option<i128>,
    stop: Option<Stops>,
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    logprobs: Option<Logprobs>,
    top_logprobs: Option<usize>,
    response_format: Option<ResponseFormat>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    ignore_eos: Option<bool>,
    // These would change the answer, and are refused.
    echo: Option<bool>,
    suffix: Option<String>,
    best_of: Option<usize>,
    functions: Option<Vec<Value>>,
    audio: Option<Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text, or a list of texts")]
enum Stops {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

/// A chat switches them on, and a completion gives a count.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "it must be true, false or a count")]
enum Logprobs {
    Switch(bool),
    Count(usize),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

impl Request {
    fn options(&mut self, model: &LanguageModel) -> Answer<GenerateOptions> {
        for (name, is_given) in [
            ("echo", self.echo == Some(true)),
            ("suffix", self.suffix.as_ref().is_some_and(|suffix| !suffix.is_empty())),
            ("best_of", self.best_of.is_some_and(|count| count > self.n.unwrap_or(1))),
            ("functions", self.functions.as_ref().is_some_and(|functions| !functions.is_empty())),
            ("audio", self.audio.is_some()),
        ] {
            require(!is_given, format_args!("{name} is not supported"))?;
        }
        let mut options = model.options();
        for (option, value) in [
            (&mut options.temperature, self.temperature),
            (&mut options.top_p, self.top_p),
            (&mut options.min_p, self.min_p),
            (&mut options.repetition_penalty, self.repetition_penalty),
            (&mut options.presence_penalty, self.presence_penalty),
            (&mut options.frequency_penalty, self.frequency_penalty),
        ] {
            *option = value.unwrap_or(*option);
        }
        options.top_k = self.top_k.map_or(options.top_k, |count| count.max(0).unsigned_abs());
        (options.max_tokens, options.seed) =
            (self.max_completion_tokens.or(self.max_tokens), self.seed.map(|seed| seed as u64));
        (options.logit_bias, options.ignores_end) =
            (self.logit_bias.take().into_iter().flatten().collect(), self.ignore_eos == Some(true));
        options.stop = match self.stop.take() {
            Some(Stops::One(text)) => vec![text],
            Some(Stops::Many(texts)) => texts,
            None => Vec::new(),
        };
        let are_few = options.stop.len() <= MOST_STOPS && options.stop.iter().all(|text| text.len() <= MOST_STOP_BYTES);
        require(are_few, format_args!("stop may have {MOST_STOPS} texts of {MOST_STOP_BYTES} bytes"))?;
        options.log_probabilities = match self.logprobs {
            Some(Logprobs::Count(count)) => Some(count),
            Some(Logprobs::Switch(true)) => self.top_logprobs.or(Some(0)),
            _ => require(self.top_logprobs.unwrap_or(0) == 0, "top_logprobs needs logprobs").map(|()| None)?,
        };
        require(
            options.log_probabilities <= Some(MOST_LIKELIEST),
            format_args!("at most {MOST_LIKELIEST} likely tokens are listed"),
        )?;
        options.json_schema = match &self.response_format {
            None | Some(ResponseFormat::Text) => None,
            Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"}).to_string()),
            Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema.to_string()),
        };
        Ok(options)
    }

    /// The prompt of a chat, with the tools that its answer may call.
    fn chat(
        &mut self,
        text: &str,
        model: &LanguageModel,
        options: &mut GenerateOptions,
    ) -> Answer<(Vec<u32>, Option<Tools>)> {
        check_length(text.len())?;
        let (tokenizer, mut chat) = (model.tokenizer()?, Chat::from_json(text)?);
        let tools = Tools::new(
            self.tools.take().unwrap_or_default(),
            self.tool_choice.as_ref(),
            self.parallel_tool_calls != Some(false),
        )?;
        let forced = tools.as_ref().and_then(Tools::schema);
        // A call that a schema forces needs no help from the template.
        if tools.is_none() || forced.is_some() && !tokenizer.takes_tools() {
            chat = chat.without_tools();
        }
        options.shows_control_tokens = tools.is_some();
        options.json_schema = forced.or(options.json_schema.take());
        Ok((tokenizer.encode_chat(&chat)?, tools))
    }
}

fn start(server: &Server, body: &[u8], form: Form) -> Answer<Reply> {
    let text = json::text(body)?;
    let mut request: Request = json::check(text, MOST_VALUES).and_then(|()| json::parse(text))?;
    let (model, generator) =
        server.models()?.find(request.model.as_deref(), "generating text", |model| model.generator.as_ref())?;
    let (place, language, count) = (model.admit()?, &generator.model, request.n.unwrap_or(1));
    let mut options = request.options(language)?;
    let texts = request.prompt.take().filter(|_| form == Form::Completion).map(Texts::into_vec);
    let choices = count.saturating_mul(texts.as_ref().map_or(1, Vec::len));
    require(
        (1..=MOST_CHOICES).contains(&choices),
        format_args!("a request makes from 1 to {MOST_CHOICES} texts, not {choices}"),
    )?;
    let (prompts, tools) = if form == Form::Chat {
        request.chat(text, language, &mut options).map(|(prompt, tools)| (vec![prompt], tools))?
    } else {
        // That is OpenAI's default on this route.
        options.max_tokens.get_or_insert(16);
        let tokenize = |text| match text {
            Text::Spelled(text) => {
                check_length(text.len()).and_then(|()| Ok(language.tokenizer()?.encode_raw(&text)?))
            }
            Text::Ids(ids) => Ok(ids),
        };
        (
            texts
                .ok_or_else(|| Failure::bad("the request has no prompt"))?
                .into_iter()
                .map(tokenize)
                .collect::<Answer<Vec<_>>>()?,
            None,
        )
    };

    let mut requests = Vec::new();
    for prompt in prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, count)) {
        let is_too_long = prompt.len() > language.context();
        let refusal = |error: frit::Error| {
            if is_too_long { Failure::from(error).with_code("context_length_exceeded") } else { error.into() }
        };
        requests.push(language.request(prompt, &options).map_err(refusal)?);
        options.seed = options.seed.map(|seed| seed.wrapping_add(1));
    }
    let prompt_tokens: usize = prompts.iter().map(Vec::len).sum();
    model.metrics.prompt_tokens.inc_by(prompt_tokens as u64);
    let streams = request.stream == Some(true);
    Ok(Reply {
        form,
        model: model.name.clone(),
        language: language.clone(),
        tools,
        choices,
        choices_per_prompt: count,
        prompt_tokens,
        has_logprobs: options.log_probabilities.is_some(),
        streams,
        streams_usage: request.stream_options.is_some_and(|options| options.include_usage == Some(true)),
        deliveries: generator.submit(requests, streams)?,
        _place: place,
    })
}

/// A template or a schema may take long, however short the request is.
async fn generate(server: Shared, body: Bytes, form: Form) -> Answer {
    aside(usize::MAX, move || start(&server, &body, form)).await?.send().await
}

pub async fn chat(server: Shared, body: Bytes) -> Answer {
    generate(server, body, Form::Chat).await
}

pub async fn complete(server: Shared, body: Bytes) -> Answer {
    generate(server, body, Form::Completion).await
}
