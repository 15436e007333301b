//! `frit generate`, `frit chat` and `frit tokenize`.

use std::io::{self, IsTerminal, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use clap::Args;
use frit::{Error, ErrorKind};
use frit_text::{Chat, Engine, Finish, GenerateOptions, LanguageModel, Token, Tokenizer};
use frit_tools::{Result, Wanted};
use rustyline::error::ReadlineError;
use serde_json::json;

use crate::{arguments, console};

const MODEL_HELP: &str = "A .gguf file, a Hugging Face folder, or hf:OWNER/REPO[:TYPE] from the Hugging Face hub";

#[derive(Args)]
pub struct Generate {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// What to answer or to continue. Without it, standard input is read
    prompt: Option<String>,
    /// Continues the prompt as it is, with no chat template. It may spell control tokens
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// What the model is told before the first message
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Ends a text after this many tokens [default: when the model ends it, or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,
    /// Ends a text before this one. It may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Makes the text follow the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// Prints one JSON object for each text
    #[arg(long)]
    json: bool,
    /// With --json: adds each token's log-probability, and this many of the likeliest tokens
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
    /// The most tokens of a prompt and its text together [default: what the model allows]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    engine: arguments::Engine,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling, by default as the model's files recommend")]
struct Sampling {
    /// What logits are divided by. At 0, the best token is always picked
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Picks among this many of the best tokens, or among all if it is 0
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Picks among the fewest best tokens that have this probability together
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Picks among the tokens with at least this share of the best one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divides the logits of the tokens in the prompt and the text so far. 1 turns it off
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Is taken from the logit of each token in the text so far
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// The same, for each time that it is there
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Makes the text repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(Args)]
pub struct Tokenize {
    #[arg(help = MODEL_HELP)]
    model: PathBuf,
    /// Prints the ids as a JSON list
    #[arg(long)]
    json: bool,
}

fn read_input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes).map_err(|error| Error::from(error).context("cannot read standard input"))?;
    Ok(bytes)
}

/// The model at `model`, and how long it took to open once its files were there.
pub fn open(model: &Path, engine: &arguments::Engine, context: Option<usize>) -> Result<(LanguageModel, Duration)> {
    let path = frit_tools::locate_text(model, Wanted::LanguageModel)?;
    let (settings, start) = (engine.settings(frit_tools::runner::own_profile(&path)?)?, Instant::now());
    Ok((settings.open_language_model(&path, context)?, start.elapsed()))
}

/// A model that is ready to answer.
struct Speaker<'a> {
    arguments: &'a Generate,
    model: LanguageModel,
    engine: Engine,
    options: GenerateOptions,
    chat: Chat,
}

impl<'a> Speaker<'a> {
    fn new(arguments: &'a Generate) -> Result<Self> {
        let json_schema = arguments.json_schema.as_deref().map(frit_tools::read_text).transpose()?;
        let (model, _) = open(&arguments.model, &arguments.engine, arguments.context)?;
        model.tokenizer()?;
        let (mut options, given) = (model.options(), &arguments.sampling);
        for (option, value) in [
            (&mut options.temperature, given.temperature),
            (&mut options.top_p, given.top_p),
            (&mut options.min_p, given.min_p),
            (&mut options.repetition_penalty, given.repetition_penalty),
            (&mut options.presence_penalty, given.presence_penalty),
            (&mut options.frequency_penalty, given.frequency_penalty),
        ] {
            *option = value.unwrap_or(*option);
        }
        (options.top_k, options.seed) = (given.top_k.unwrap_or(options.top_k), given.seed);
        (options.max_tokens, options.stop) = (arguments.max_tokens.map(NonZeroUsize::get), arguments.stop.clone());
        (options.json_schema, options.log_probabilities) = (json_schema, arguments.logprobs);
        Ok(Self { arguments, engine: model.engine(), model, options, chat: Self::new_chat(arguments) })
    }

    fn new_chat(arguments: &Generate) -> Chat {
        let mut chat = Chat::new();
        arguments.system.iter().for_each(|text| chat.push("system", text));
        chat
    }

    /// Prints the answer to `message` as it comes, until `is_cancelled` is set.
    fn answer(&mut self, message: &str, is_cancelled: &AtomicBool) -> Result<()> {
        let (tokenizer, mut chat) = (self.model.tokenizer()?, self.chat.clone());
        chat.push("user", message);
        let prompt = if self.arguments.raw { tokenizer.encode_raw(message)? } else { tokenizer.encode_chat(&chat)? };
        let (start, mut first, mut tokens) = (Instant::now(), None, Vec::<Token>::new());
        let ticket = self.engine.submit(self.model.request(&prompt, &self.options)?)?;
        let mut stream = || {
            while !self.engine.is_idle() && !is_cancelled.load(Ordering::Relaxed) {
                if self.arguments.engine.timeout.is_some_and(|timeout| start.elapsed() > timeout) {
                    return Err(Error::new(ErrorKind::Cancelled, "the text took longer than the timeout"));
                }
                let Some(token) = self.engine.step().pop().map(|(_, token)| token).transpose()? else { continue };
                first.get_or_insert_with(|| start.elapsed());
                let is_read = self.arguments.json || console::stream(&token.text)?;
                is_cancelled.fetch_or(!is_read, Ordering::Relaxed);
                tokens.push(token);
            }
            Ok(())
        };
        let outcome = stream();
        self.engine.cancel(ticket);
        outcome?;

        let text: String = tokens.iter().map(|token| token.text.as_str()).collect();
        chat.push("assistant", &text);
        self.chat = chat;
        let finish = tokens.last().and_then(|token| token.finish);
        if finish == Some(Finish::Length) && prompt.len() + tokens.len() >= self.model.context() {
            console::remark("note", format_args!("the context of {} tokens is full", self.model.context()));
        }
        if !self.arguments.json {
            return console::result("");
        }
        let (cached, first) = (tokens.first().map_or(0, |token| token.cached_tokens), first.unwrap_or_default());
        let speed = |count: usize, time: Duration| {
            if count == 0 || time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
        };
        let mut report = json!({
            "text": text,
            "token_ids": Vec::from_iter(tokens.iter().map(|token| token.id)),
            "finish_reason": finish.map_or("cancelled".into(), |finish| finish.to_string()),
            "prompt_token_ids": prompt,
            "cached_tokens": cached,
            "prompt_tokens_per_s": speed(prompt.len() - cached, first),
            "tokens_per_s": speed(tokens.len().saturating_sub(1), start.elapsed() - first),
        });
        if self.arguments.logprobs.is_some() {
            report["logprobs"] = tokens.iter().map(|token| token.log_probability).collect();
            report["top_logprobs"] = tokens.iter().map(|token| json!(token.likeliest)).collect();
        }
        console::result(report)
    }
}

pub fn generate(arguments: &Generate) -> Result<()> {
    let prompt = match &arguments.prompt {
        Some(prompt) => prompt.clone(),
        None => frit_tools::decode_text(&read_input()?).into_owned(),
    };
    Speaker::new(arguments)?.answer(&prompt, &AtomicBool::new(false))
}

pub fn chat(arguments: &Generate) -> Result<()> {
    let mut speaker = Speaker::new(arguments)?;
    let failure = |cause: ReadlineError| Error::new(ErrorKind::Io, format!("cannot read standard input: {cause}"));
    let (mut editor, is_typed) = (rustyline::DefaultEditor::new().map_err(failure)?, io::stdin().is_terminal());
    let is_cancelled = Arc::new(AtomicBool::new(false));
    if is_typed {
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&is_cancelled))?;
        console::remark("note", "Ctrl-C stops an answer, /clear starts anew, and Ctrl-D ends the chat");
    }
    let mut opening = arguments.prompt.clone();
    while is_typed || !is_cancelled.load(Ordering::Relaxed) {
        let line = match opening.take().map_or_else(|| editor.readline(if is_typed { "> " } else { "" }), Ok) {
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => break,
            line => line.map_err(failure)?,
        };
        is_cancelled.store(false, Ordering::Relaxed);
        editor.add_history_entry(&line).map_err(failure)?;
        match frit_tools::decode_text(line.as_bytes()).trim() {
            "" => {}
            "/clear" => speaker.chat = Speaker::new_chat(arguments),
            message => match speaker.answer(message, &is_cancelled) {
                Err(error) if is_typed && error.kind() == ErrorKind::Input => console::remark("error", error),
                outcome => outcome?,
            },
        }
    }
    Ok(())
}

pub fn tokenize(arguments: &Tokenize) -> Result<()> {
    let tokenizer = Tokenizer::open(frit_tools::locate_text(&arguments.model, Wanted::Tokenizer)?)?;
    let text = String::from_utf8(read_input()?);
    let text = text.map_err(|cause| Error::new(ErrorKind::Input, format!("standard input is not UTF-8: {cause}")))?;
    let ids = tokenizer.encode(text.strip_prefix('\u{feff}').unwrap_or(&text))?;
    if arguments.json {
        return console::result(json!(ids));
    }
    ids.iter()
        .try_for_each(|&id| console::result(format_args!("{id:6} {:?}", String::from_utf8_lossy(tokenizer.bytes(id)))))
}
