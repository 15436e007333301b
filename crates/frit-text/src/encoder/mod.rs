//! Text encoders, which embed texts or score them against a query.

mod bert;
mod modules;
mod network;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use frit::{Model, Program, Result};
use tokenizers::{Encoding, PostProcessor, TruncationParams};

use crate::LoadOptions;
use crate::error::{Context, invalid};
use crate::settings::Settings;
use crate::tokenizer::open_json;
use bert::Head;
pub(crate) use bert::is_built_in;
use modules::Modules;
use network::Network;

/// How texts become passages.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EncodeOptions {
    /// Which of the model's prompts goes before each text, such as `query`. By default, its default one if it has any.
    pub prompt_name: Option<String>,
    /// Whether a text that is too long is cut. By default it is an error.
    pub truncates: bool,
    /// Keeps only this many numbers of each embedding. If the model normalizes, it is normalized again.
    pub dimensions: Option<usize>,
}

/// A text, or a query with a document, as tokens that fit one [`TextEncoder`].
#[derive(Clone, Debug)]
pub struct Passage {
    ids: Vec<u32>,
    /// Where the tokens of the second type start.
    second: usize,
    /// How many of the first tokens are left out of the pooling.
    skipped: usize,
    dimensions: Option<usize>,
}

impl Passage {
    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    fn len(&self) -> usize {
        self.ids.len()
    }
}

enum Purpose {
    Embedding(Modules),
    /// What turns a logit into a score.
    Reranking(fn(f32) -> f32),
}

struct Shared {
    network: Network,
    purpose: Purpose,
    tokenizer: tokenizers::Tokenizer,
    lowercases: bool,
    prompts: BTreeMap<String, String>,
    default_prompt: Option<String>,
    context: usize,
}

/// An embedding model or a cross-encoder. Clones share one copy of the weights, and any thread may run it.
#[derive(Clone)]
pub struct TextEncoder(Arc<Shared>);

fn head_of(config: &Settings) -> Result<Head> {
    let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
    Ok(if classes.iter().any(|class| class.ends_with("ForSequenceClassification")) {
        Head::Score
    } else {
        Head::Tokens
    })
}

/// The folder of an export's configuration and tokenizer: its own, or the one around that.
fn folder_of(export: &Path) -> Option<&Path> {
    export
        .ancestors()
        .skip(1)
        .take(2)
        .find(|folder| ["config.json", "tokenizer.json"].iter().all(|name| folder.join(name).exists()))
}

impl TextEncoder {
    /// Opens and compiles a Hugging Face folder, with whatever sentence-transformers keeps there.
    ///
    /// BERT, RoBERTa and XLM-RoBERTa run from safetensors. Any other needs `onnx/model.onnx` or `model.onnx`. `path` may
    /// also be another export in those places.
    ///
    /// # Errors
    /// When a file is missing or malformed; when a setting or a module is one that Frit does not know; and as
    /// [`Model::compile`].
    pub fn open(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let path = path.as_ref();
        ensure!(options.quantization.is_none(), Unsupported, "only a language model is quantized while it loads");
        let folder = if path.is_file() { folder_of(path) } else { Some(path) };
        let folder =
            folder.ok_or_else(|| error!(Io, "{} has no config.json and tokenizer.json near it", path.display()))?;
        let config = Settings::open(&folder.join("config.json"))?;
        let has_tensors =
            ["model.safetensors", "model.safetensors.index.json"].iter().any(|name| folder.join(name).exists());
        let export: Option<PathBuf> = if path.is_file() {
            Some(path.into())
        } else if has_tensors && is_built_in(&config)? {
            None
        } else {
            let found =
                ["onnx/model.onnx", "model.onnx"].map(|name| folder.join(name)).into_iter().find(|file| file.exists());
            let kind: String = config.get("model_type")?.unwrap_or_default();
            Some(found.ok_or_else(|| {
                error!(
                    Unsupported,
                    "{} has no onnx/model.onnx for its {kind:?}, and no safetensors of a BERT, RoBERTa or XLM-RoBERTa",
                    path.display()
                )
            })?)
        };
        Self::with_network(folder, export.map(Model::open).transpose()?.as_ref(), &config, options)
            .context(path.display())
    }

    /// Whether the ONNX model at `path` is one that [`TextEncoder::open`] takes.
    pub fn is_export(path: impl AsRef<Path>, model: &Model) -> bool {
        let head = folder_of(path.as_ref())
            .and_then(|folder| Settings::open(&folder.join("config.json")).and_then(|config| head_of(&config)).ok());
        head.and_then(|head| network::exported_output(model, head)).is_some()
    }

    fn with_network(folder: &Path, export: Option<&Model>, config: &Settings, options: &LoadOptions) -> Result<Self> {
        let open = |name| Settings::open_optional(&folder.join(name));
        let (general, own) = (open("config_sentence_transformers.json")?, open("sentence_bert_config.json")?);
        let (purpose, head) = if head_of(config)? == Head::Score {
            let stated = general
                .get("activation_fn")?
                .or(config.nested("sentence_transformers")?.unwrap_or_default().get("activation_fn")?);
            let class: String =
                stated.or(config.get("sbert_ce_default_activation_function")?).unwrap_or_else(|| "Sigmoid".into());
            (Purpose::Reranking(modules::activation(&class)?), Head::Score)
        } else {
            let modules = Modules::read(folder)?;
            let head = if modules.reads_only_first() { Head::First } else { Head::Tokens };
            (Purpose::Embedding(modules), head)
        };
        let mut tokenizer = open_json(folder)?;
        tokenizer.set_encode_special_tokens(true);
        let network = Network::open(folder, export, config, head, options)?;
        let of_tokenizer = open("tokenizer_config.json")?.get::<f64>("model_max_length")?.map(|length| length as usize);
        let (most, usual) = (network.context, own.get("max_seq_length")?.or(of_tokenizer).unwrap_or(usize::MAX));
        let context = options.context.unwrap_or(usual.min(most));
        ensure!(
            (8..=most).contains(&context),
            Invalid,
            "the context must be from 8 to the model's {most} tokens, not {context}"
        );
        let (prompts, default_prompt) =
            (general.get("prompts")?.unwrap_or_default(), general.get("default_prompt_name")?);
        let lowercases = own.flag("do_lower_case")?;
        Ok(Self(Arc::new(Shared { network, purpose, tokenizer, lowercases, prompts, default_prompt, context })))
    }

    /// Whether it scores a query with a document, and so gives no embeddings.
    pub fn is_reranker(&self) -> bool {
        matches!(self.0.purpose, Purpose::Reranking(_))
    }

    /// The most tokens of a passage.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// The tokens that one run of its network takes at most. A server gains nothing from collecting more.
    pub fn batch_tokens(&self) -> usize {
        self.0.network.budget()
    }

    /// Its network.
    pub fn program(&self) -> &Program {
        self.0.network.program()
    }

    /// The embedding of each text.
    ///
    /// # Errors
    /// As [`TextEncoder::passage`] and [`TextEncoder::run`].
    pub fn embed(&self, texts: &[impl AsRef<str>], options: &EncodeOptions) -> Result<Vec<Vec<f32>>> {
        let passage = |(at, text)| self.passage(AsRef::as_ref(text), options).context(format_args!("text {at}"));
        self.run(&texts.iter().enumerate().map(passage).collect::<Result<Vec<_>>>()?)
    }

    /// How well each document answers `query`. Higher is better.
    ///
    /// # Errors
    /// As [`TextEncoder::pair`] and [`TextEncoder::run`].
    pub fn rerank(&self, query: &str, documents: &[impl AsRef<str>], options: &EncodeOptions) -> Result<Vec<f32>> {
        let pair =
            |(at, document)| self.pair(query, AsRef::as_ref(document), options).context(format_args!("document {at}"));
        Ok(self.run(&documents.iter().enumerate().map(pair).collect::<Result<Vec<_>>>()?)?.concat())
    }

    /// Tokenizes a text to embed.
    ///
    /// # Errors
    /// When the model is a reranker, or has no such prompt, or the text is too long.
    pub fn passage(&self, text: &str, options: &EncodeOptions) -> Result<Passage> {
        let (modules, prompt) = (self.modules()?, self.prompt(options)?);
        let mut passage = self.tokenize(&[prompt, text].concat(), None, options)?;
        if !modules.pools_prompt && !prompt.is_empty() {
            let alone = self.0.tokenizer.encode(prompt, true).map_err(invalid)?;
            passage.skipped =
                alone.len() - alone.get_special_tokens_mask().last().map_or(0, |&is_special| is_special as usize);
        }
        Ok(passage)
    }

    /// A text to embed that is tokenized already, with its special tokens.
    ///
    /// # Errors
    /// When the model is a reranker, or the ids are none, too many or unknown.
    pub fn passage_of_ids(&self, mut ids: Vec<u32>, options: &EncodeOptions) -> Result<Passage> {
        self.modules()?;
        if options.truncates && ids.len() > self.context() {
            // A closing token stays, as it does when a text is cut.
            let added = self.0.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
            let closing = usize::from(ids.last().and_then(|id| added.get(id)).is_some_and(|token| token.special));
            ids.drain(self.context().saturating_sub(closing)..ids.len() - closing);
        }
        self.checked(Passage { second: ids.len(), ids, skipped: 0, dimensions: options.dimensions })
    }

    /// Tokenizes a query with a document to score.
    ///
    /// # Errors
    /// When the model is no reranker, or has no such prompt, or the two are too long.
    pub fn pair(&self, query: &str, document: &str, options: &EncodeOptions) -> Result<Passage> {
        ensure!(self.is_reranker(), Input, "the model gives embeddings, and does not rerank");
        self.tokenize(&[self.prompt(options)?, query].concat(), Some(document), options)
    }

    fn modules(&self) -> Result<&Modules> {
        if let Purpose::Embedding(modules) = &self.0.purpose {
            Ok(modules)
        } else {
            bail!(Input, "the model reranks, and gives no embeddings")
        }
    }

    fn prompt(&self, options: &EncodeOptions) -> Result<&str> {
        let Some(name) = options.prompt_name.as_ref().or(self.0.default_prompt.as_ref()) else { return Ok("") };
        let unknown = || {
            error!(
                Input,
                "the model has no prompt {name:?}; its prompts are {:?}",
                Vec::from_iter(self.0.prompts.keys())
            )
        };
        self.0.prompts.get(name).map(String::as_str).ok_or_else(unknown)
    }

    fn tokenize(&self, first: &str, second: Option<&str>, options: &EncodeOptions) -> Result<Passage> {
        let tokenizer = &self.0.tokenizer;
        let encode = |(text, kind): (&str, u32)| -> tokenizers::Result<Encoding> {
            let lowered = self.0.lowercases.then(|| text.to_lowercase());
            let mut encoding = tokenizer.encode_fast(lowered.as_deref().unwrap_or(text), false)?;
            encoding.set_type_ids(vec![kind; encoding.len()]);
            Ok(encoding)
        };
        let whole = || -> tokenizers::Result<Encoding> {
            let (mut first, mut second) = (encode((first, 0))?, second.zip(Some(1)).map(encode).transpose()?);
            if options.truncates {
                let added =
                    tokenizer.get_post_processor().map_or(0, |processor| processor.added_tokens(second.is_some()));
                let limits = TruncationParams {
                    max_length: self.context().saturating_sub(added),
                    ..TruncationParams::default()
                };
                (first, second) = tokenizers::truncate_encodings(first, second, &limits)?;
                // Each piece of one that was cut off would be paired with each of the other.
                [&mut first].into_iter().chain(&mut second).for_each(|encoding| drop(encoding.take_overflowing()));
            }
            tokenizer.post_process(first, second, true)
        };
        let encoding = whole().map_err(|cause| error!(Input, "cannot tokenize the text: {cause}"))?;
        let second = encoding.get_type_ids().iter().position(|&kind| kind > 0).unwrap_or(encoding.len());
        self.checked(Passage { ids: encoding.get_ids().to_vec(), second, skipped: 0, dimensions: options.dimensions })
    }

    fn checked(&self, passage: Passage) -> Result<Passage> {
        self.check(&passage).map(|()| passage)
    }

    fn check(&self, passage: &Passage) -> Result<()> {
        let (length, context, vocabulary) = (passage.len(), self.context(), self.0.network.vocabulary);
        ensure!(length > 0, Input, "it has no token");
        ensure!(
            length <= context,
            Input,
            "it has {length} tokens, and the model takes {context}: ask for truncation to have it cut"
        );
        ensure!(passage.dimensions != Some(0), Input, "dimensions must be at least 1");
        match passage.ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => bail!(Input, "it has the token {id}, which is not among the model's {vocabulary}"),
            None => Ok(()),
        }
    }

    /// The embedding of each passage, or its one score. No result depends on the other passages, beyond rounding.
    ///
    /// # Errors
    /// When a passage does not fit this model or asks for more dimensions than it has, and as [`frit::Session::run`].
    pub fn run(&self, passages: &[Passage]) -> Result<Vec<Vec<f32>>> {
        passages.iter().try_for_each(|passage| self.check(passage))?;
        let mut order: Vec<_> = (0..passages.len()).collect();
        order.sort_by_key(|&at| std::cmp::Reverse(passages[at].len()));
        let sorted: Vec<_> = order.iter().map(|&at| &passages[at]).collect();
        let (mut results, mut done) = (vec![Vec::new(); passages.len()], 0);
        while done < sorted.len() {
            self.0.network.run(&sorted[done..][..self.0.network.take(&sorted[done..])], |passage, rows, width| {
                results[order[done]] = self.finish(passage, rows, width)?;
                done += 1;
                Ok(())
            })?;
        }
        Ok(results)
    }

    fn finish(&self, passage: &Passage, rows: &[f32], width: usize) -> Result<Vec<f32>> {
        let modules = match &self.0.purpose {
            Purpose::Embedding(modules) => modules,
            Purpose::Reranking(activation) if width == 1 => return Ok(vec![activation(rows[0])]),
            Purpose::Reranking(_) => bail!(Unsupported, "the model has {width} labels, and a reranker has one"),
        };
        let mut vector = modules.apply(rows, width, passage.skipped)?;
        if let Some(wanted) = passage.dimensions.filter(|&wanted| wanted != vector.len()) {
            ensure!(
                wanted < vector.len(),
                Input,
                "dimensions is {wanted}, and the model's embeddings have {}",
                vector.len()
            );
            vector.truncate(wanted);
            if modules.normalizes() {
                modules::normalize(&mut vector);
            }
        }
        Ok(vector)
    }
}

impl fmt::Debug for TextEncoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TextEncoder")
            .field("program", self.program())
            .field("context", &self.context())
            .finish_non_exhaustive()
    }
}
