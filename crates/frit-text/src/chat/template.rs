//! Chat templates, in the dialect of Jinja that transformers runs them in.

use std::fmt::Write;
use std::io;

use frit::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::{Chat, python_json};
use crate::stack::with_stack;
use crate::tokenizer::MOST_BYTES;

/// The most steps that a template takes for one prompt. Real ones take a few hundred for each message.
const MOST_STEPS: u64 = 5_000_000;

/// A template can nest lists in a loop, and printing or dropping them recurses.
const STACK_BYTES: usize = 64 << 20;

const NAMES: [&str; 2] = ["chat template", "chat template for tools"];

pub(crate) struct Template(Environment<'static>);

/// A prompt under construction.
struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MOST_BYTES {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Jinja reads any line ending as `\n`. A `generation` block marks text for training, and is otherwise a plain block.
fn clean(source: &str) -> String {
    let mut tags = source.split("{%");
    let start = tags.next().unwrap_or_default().to_owned();
    let plain = tags.fold(start, |text, tag| {
        let name = tag.split("%}").next().unwrap_or_default().trim_matches(['-', '+', ' ']);
        let is_marker = matches!(name, "generation" | "endgeneration");
        text + "{%" + &tag.replacen("generation", "with", is_marker.into())
    });
    plain.replace("\r\n", "\n")
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    let written = write!(text, "{}", chrono::Local::now().format(format));
    written
        .map(|()| text)
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("{format:?} is no format of a date")))
}

impl Template {
    /// From the template and any other for chats with tools, and the spellings of the tokens that they name.
    pub fn new(sources: [Option<String>; 2], tokens: impl Iterator<Item = (&'static str, String)>) -> Result<Self> {
        ensure!(sources[0].is_some(), Unsupported, "the model has no chat template: give it a raw prompt");
        let malformed = |cause| error!(Invalid, "the chat template is malformed: {cause}");
        let mut environment = Environment::new();
        environment
            .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(malformed)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(MOST_STEPS));
        environment.set_recursion_limit(200);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", python_json::tojson);
        // To minijinja, `none` is an empty sequence.
        environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        tokens.for_each(|(name, spelling)| environment.add_global(name, spelling));
        for (name, source) in NAMES.into_iter().zip(sources) {
            source.map(|source| environment.add_template_owned(name, clean(&source))).transpose().map_err(malformed)?;
        }
        Ok(Self(environment))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        ensure!(!chat.messages.is_empty(), Input, "the chat has no message");
        let has_tools = chat.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        ensure!(!has_tools || self.takes_tools(), Unsupported, "the model's chat template has no place for tools");
        self.render_turns(chat, true)
    }

    pub fn takes_tools(&self) -> bool {
        self.0.templates().any(|(_, template)| template.source().contains("tools"))
    }

    fn render_turns(&self, chat: &Chat, prompts_reply: bool) -> Result<String> {
        let tools = chat.tools.as_ref().filter(|tools| !tools.is_empty());
        let own = [
            ("messages", Value::from(Serde(&chat.messages))),
            ("tools", Value::from(Serde(tools))),
            ("add_generation_prompt", Value::from(prompts_reply)),
        ];
        let given = chat.variables.iter().flatten().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let variables: std::collections::BTreeMap<_, _> = [("documents", Value::from(()))]
            .into_iter()
            .chain(given)
            .chain(own)
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        let mut prompt = Bounded(Vec::new());
        let template =
            self.0.get_template(NAMES[usize::from(tools.is_some())]).or_else(|_| self.0.get_template(NAMES[0]));
        let render = || Ok(template.and_then(|template| template.render_captured_to(variables, &mut prompt).map(drop)));
        match with_stack(STACK_BYTES, render)? {
            Ok(()) => Ok(String::from_utf8_lossy(&prompt.0).into_owned()),
            Err(cause) if cause.kind() == ErrorKind::OutOfFuel => {
                bail!(Input, "the chat template has not ended after {MOST_STEPS} steps")
            }
            Err(cause) if cause.kind() == ErrorKind::WriteFailure => {
                bail!(Input, "the chat template has not ended after {MOST_BYTES} bytes")
            }
            Err(cause) => bail!(Input, "the chat template fails: {cause}"),
        }
    }

    /// What it puts after the model's own words.
    pub fn text_after_turn(&self) -> Option<String> {
        const REPLY: &str = "0123456789876543210";
        let mut chat = Chat::new();
        chat.push("user", "Hello");
        chat.push("assistant", REPLY);
        Some(self.render_turns(&chat, false).ok()?.rsplit_once(REPLY)?.1.to_owned())
    }
}
