//! Between text and token ids.

mod control;
mod from_gguf;
mod pieces;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use frit::Result;

use crate::chat::{Chat, Template};
use crate::error::{Context, invalid};
use crate::settings::{Settings, read_text};
pub(crate) use control::ControlTokens;
use pieces::Pieces;

/// The longest text. Tokenizing takes over a hundred bytes of memory for each of its bytes.
pub(crate) const MOST_BYTES: usize = 16 << 20;

/// A prompt longer than this is measured piece by piece before it is tokenized whole.
const PIECE_BYTES: usize = 1 << 20;

/// The names that templates know some tokens by, and the keys of their ids in GGUF.
const NAMED_TOKENS: [(&str, &str); 4] = [
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("unk_token", "unknown_token_id"),
    ("pad_token", "padding_token_id"),
];

/// Control tokens that end a text or a turn wherever they exist, though a GGUF file has room to declare only a few.
const ENDINGS: [&str; 7] =
    ["<|endoftext|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|end|>", "<eos>", "<|tool_response>"];

/// A model's vocabulary and chat template.
///
/// A *control token* marks the structure of a prompt, as `<|im_end|>` does. Text that spells one stays text, in every
/// method but [`Tokenizer::encode_raw`]. Cloning is cheap.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    inner: tokenizers::Tokenizer,
    pieces: Pieces,
    control: ControlTokens,
    /// The token that the model wants every text to start with.
    first: Option<u32>,
    /// The tokens that end a text.
    ends: Vec<u32>,
    /// Its error is only of account when there is a chat.
    template: Result<Template>,
    /// That of the model, if it came with one.
    context: Option<usize>,
}

/// What either kind of file gives.
struct Parts {
    inner: tokenizers::Tokenizer,
    adds_first: Option<bool>,
    /// The spelling of each of [`NAMED_TOKENS`].
    named: [Option<String>; 4],
    ends: Vec<u32>,
    /// The template, and any other for chats with tools.
    templates: [Option<String>; 2],
}

/// The `tokenizer.json` in a folder, with no padding and no truncation.
pub(crate) fn open_json(folder: &Path) -> Result<tokenizers::Tokenizer> {
    let path = folder.join("tokenizer.json");
    let mut inner: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(invalid).context(path.display())?;
    inner.with_padding(None).with_truncation(None).map_err(invalid)?;
    Ok(inner)
}

impl Parts {
    fn of_folder(folder: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "a token must be a text, or an object with its content")]
        enum Spelling {
            Text(String),
            Object { content: String },
        }
        #[derive(serde::Deserialize)]
        #[serde(untagged, expecting = "a template must be a text, or a list of named ones")]
        enum Templates {
            One(String),
            Named(Vec<NamedTemplate>),
        }
        #[derive(serde::Deserialize)]
        struct NamedTemplate {
            name: String,
            template: String,
        }
        let inner = open_json(folder)?;
        let open = |name| Settings::open_optional(&folder.join(name));
        let (settings, older) = (open("tokenizer_config.json")?, open("special_tokens_map.json")?);
        let mut named = [const { None }; 4];
        for (spelling, (name, _)) in named.iter_mut().zip(NAMED_TOKENS) {
            let found = settings.get(name)?.or(older.get(name)?);
            *spelling = found.map(|(Spelling::Text(content) | Spelling::Object { content })| content);
        }
        let mut templates = match settings.get("chat_template")?.or(open("chat_template.json")?.get("chat_template")?) {
            None => [None, None],
            Some(Templates::One(template)) => [Some(template), None],
            Some(Templates::Named(all)) => ["default", "tool_use"]
                .map(|name| all.iter().find(|one| one.name == name).map(|one| one.template.clone())),
        };
        for (template, name) in
            templates.iter_mut().zip(["chat_template.jinja", "additional_chat_templates/tool_use.jinja"])
        {
            if folder.join(name).exists() {
                *template = Some(read_text(&folder.join(name))?);
            }
        }
        Ok(Self { inner, adds_first: None, named, ends: Vec::new(), templates })
    }
}

impl Tokenizer {
    /// Reads the tokenizer of a Hugging Face folder or a GGUF file. It needs no weights.
    ///
    /// # Errors
    /// When a file is missing or malformed, or the tokenizer is of a kind that Frit does not know.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let settings = if path.is_dir() { Settings::default() } else { Settings::of_gguf(path)? };
        Self::with_settings(path, &settings, None)
    }

    /// The same, with a GGUF file's metadata at hand.
    pub(crate) fn with_settings(path: &Path, settings: &Settings, context: Option<usize>) -> Result<Self> {
        let Parts { mut inner, adds_first, named, mut ends, templates } =
            if path.is_dir() { Parts::of_folder(path)? } else { from_gguf::read(settings).context(path.display())? };
        let [bos, eos] = [0, 1].map(|at| inner.token_to_id(named[at].as_ref()?));
        let first = match adds_first {
            Some(adds) => bos.filter(|_| adds),
            None => {
                let marked = inner.encode("a", true).map_err(invalid)?;
                marked.get_ids().first().copied().filter(|_| marked.get_special_tokens_mask()[0] == 1)
            }
        };
        let added = inner.get_added_vocabulary().get_vocab();
        ends.extend(eos.into_iter().chain(ENDINGS.iter().filter_map(|&name| added.get(name).copied())));
        let variables = NAMED_TOKENS.iter().zip(named).filter_map(|(row, spelling)| Some((row.0, spelling?)));
        let template = Template::new(templates, variables);
        // Many a model ends its turn with another token than the one that it declares.
        if let Some(after) = template.as_ref().ok().and_then(Template::text_after_turn) {
            let follows = added
                .iter()
                .filter(|(spelling, _)| after.trim_start().starts_with(*spelling) && !spelling.trim().is_empty());
            ends.extend(follows.max_by_key(|(spelling, _)| spelling.len()).map(|(_, &id)| id));
        }
        let control = ControlTokens::install(&mut inner, &ends)?;
        Ok(Self(Arc::new(Shared { pieces: Pieces::new(&inner)?, inner, control, first, ends, template, context })))
    }

    /// Refuses early what is far too long for the model.
    fn prompt_ids(&self, prompt: &str) -> Result<Vec<u32>> {
        let (mut rest, mut count) = (prompt, 0);
        while let Some(context) = self.0.context.filter(|_| rest.len() > PIECE_BYTES) {
            let (piece, later) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            (rest, count) = (later, count + self.ids(piece)?.len());
            // Cutting the text adds a few tokens.
            let least = count - count / 100;
            ensure!(
                least <= context,
                Input,
                "the prompt has more than {least} tokens, and the context has room for {context}"
            );
        }
        self.ids(prompt)
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        ensure!(text.len() <= MOST_BYTES, Input, "the text has {} bytes, and may have {MOST_BYTES}", text.len());
        Ok(self
            .0
            .inner
            .encode_fast(text, false)
            .map_err(|cause| error!(Input, "cannot tokenize the text: {cause}"))?
            .get_ids()
            .to_vec())
    }

    /// The ids of a text, with no control token.
    ///
    /// # Errors
    /// When the vocabulary can't spell the text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(&self.0.control.escape(text))
    }

    /// The ids of a prompt that is laid out by hand, and so may spell control tokens.
    ///
    /// If the model wants a certain token first, it is there once.
    ///
    /// # Errors
    /// When the vocabulary can't spell the text.
    pub fn encode_raw(&self, prompt: &str) -> Result<Vec<u32>> {
        let mut ids = self.prompt_ids(&ControlTokens::escape_marks(prompt))?;
        if let Some(first) = self.0.first.filter(|first| ids.first() != Some(first)) {
            ids.insert(0, first);
        }
        Ok(ids)
    }

    /// The ids of the prompt for the next turn of a chat.
    ///
    /// # Errors
    /// When the model has no template, or its template refuses the chat or never ends.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.prompt_ids(&self.template()?.render(&chat.map_texts(&|text| self.0.control.escape(text).into_owned()))?)
    }

    /// Whether the chat template tells the model of tools. If not, it refuses a chat that has any.
    pub fn takes_tools(&self) -> bool {
        self.template().is_ok_and(Template::takes_tools)
    }

    fn template(&self) -> Result<&Template> {
        self.0.template.as_ref().map_err(Clone::clone)
    }

    /// The bytes that a token stands for, which need not be whole characters. An id that is unknown has none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.0.pieces.get(id)
    }

    /// Whether it is a control token.
    pub fn is_control(&self, id: u32) -> bool {
        self.0.control.contains(id)
    }

    pub(crate) fn ends(&self) -> &[u32] {
        &self.0.ends
    }

    /// Whether a space at the start of what follows `prompt` only marks the start of a word.
    pub(crate) fn starts_anew(&self, prompt: &[u32]) -> bool {
        self.0.pieces.has_leading_space && prompt.last().is_none_or(|&id| self.is_control(id))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("first", &self.0.first).field("ends", &self.0.ends).finish_non_exhaustive()
    }
}
