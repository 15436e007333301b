//! The commands and their flags.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use frit::{Device, Precision, Profile};
use frit_tools::bench::Budget;
use frit_tools::compare::Tolerance;
use frit_tools::generation::Workload;
use frit_tools::outputs::Destination;
use frit_tools::runner::Settings;

/// Compiles and runs ONNX models and language models.
#[derive(Parser)]
#[command(name = "frit", version)]
pub struct Arguments {
    /// Makes this process verify the cases from this position on, for a parent that survives its crash.
    #[arg(long, hide = true)]
    pub worker_from: Option<usize>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Runs a model once, and prints or saves its outputs
    Run(Run),
    /// Answers one prompt with a language model
    Generate(crate::text::Generate),
    /// Chats with a language model, a line at a time
    Chat(crate::text::Generate),
    /// Prints the tokens of standard input
    Tokenize(crate::text::Tokenize),
    /// Serves language models, text encoders and ONNX models over HTTP
    #[cfg(feature = "serve")]
    Serve(crate::serve::Serve),
    /// Times a model
    Bench(Bench),
    /// Shows the steps that a model compiles to, and the memory that they take
    Explain(Explain),
    /// Checks models against their expected outputs, or step by step against the reference interpreter
    Verify(Verify),
    /// Finds everything in a picture that a phrase names, with SAM 3
    #[cfg(feature = "segment")]
    Segment(crate::segment::Segment),
    /// Lists the devices that this machine has
    Devices {
        /// Prints a JSON list
        #[arg(long)]
        json: bool,
    },
    /// Shows or clears the cache of compiled GPU kernels
    #[cfg(feature = "gpu")]
    #[command(subcommand)]
    Cache(Cache),
}

#[cfg(feature = "gpu")]
#[derive(Subcommand)]
pub enum Cache {
    /// Shows where the cache is, and what it holds
    Info,
    /// Removes every kernel from it
    Clear,
}

#[derive(Args)]
pub struct Run {
    /// An .npz, .safetensors or .npy file, or a folder/ that gets output_K.pb
    #[arg(short, long, value_name = "OUT", value_parser = |text: &str| Destination::of(Path::new(text)))]
    pub output: Option<Destination>,
    #[command(flatten)]
    pub job: Job,
}

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    pub sizes: Sizes,
    /// Gives a named axis another length in every run, such as sequence=8..512
    #[arg(long, value_name = "NAME=LOW..HIGH")]
    pub vary: Option<frit_tools::stream::Stream>,
    /// Keeps running for this long, and at least three times
    #[arg(long, value_name = "S", value_parser = seconds, default_value = "2")]
    seconds: Duration,
    /// Runs this many times instead
    #[arg(long, value_name = "N", conflicts_with = "seconds")]
    runs: Option<NonZeroUsize>,
    /// Prints one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: Job,
    #[command(flatten)]
    generation: Generation,
}

#[derive(Args)]
#[command(next_help_heading = "Language models")]
#[group(conflicts_with_all = ["chosen", "vary", "inputs", "named_inputs"])]
struct Generation {
    /// Times a prompt of this many tokens [default: 512]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// Times this many tokens, decoded one by one [default: 128]
    #[arg(long, value_name = "N")]
    new_tokens: Option<usize>,
    /// The tokens that are in the cache before either [default: 0]
    #[arg(long, value_name = "N")]
    depth: Option<usize>,
    /// The sequences that run together [default: 1]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
}

impl Bench {
    /// What a language model is timed on, if any flag asks for that.
    pub fn workload(&self) -> Option<Workload> {
        let Generation { prompt_tokens, new_tokens, depth, batch } = self.generation;
        let batch = batch.map(NonZeroUsize::get);
        prompt_tokens.or(new_tokens).or(depth).or(batch).map(|_| Workload {
            prompt_tokens: prompt_tokens.unwrap_or(512),
            new_tokens: new_tokens.unwrap_or(128),
            depth: depth.unwrap_or(0),
            batch: batch.unwrap_or(1),
        })
    }

    pub fn budget(&self) -> Budget {
        self.runs.map_or(Budget::Time(self.seconds), |runs| Budget::Runs(runs.get()))
    }
}

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    pub sizes: Sizes,
    /// Also times each step
    #[arg(long)]
    pub measure: bool,
    /// Writes a report instead, as one page that has each step's time against the machine's limit
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    pub html: Option<PathBuf>,
    /// Prints the source of the GPU kernels instead, as cuda, wgsl or msl. It needs no GPU
    #[cfg(feature = "gpu")]
    #[arg(long, value_name = "LANGUAGE", conflicts_with_all = ["measure", "json", "html"])]
    pub kernels: Option<frit::gpu::Language>,
    /// Prints one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub job: Job,
}

#[derive(Args)]
pub struct Sizes {
    /// The length of a named axis, in the inputs that are made up because they were not given
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_length)]
    pub chosen: Vec<(String, usize)>,
}

#[derive(Args)]
pub struct Verify {
    /// A folder with model.onnx and test_data_set_N, or a folder of those. With --against, one MODEL
    #[arg(required = true, value_name = "CASE")]
    pub cases: Vec<PathBuf>,
    /// Finds the first step where the device or the precision diverges from this
    #[arg(long, value_name = "STANDARD")]
    pub against: Option<Standard>,
    /// With --against: a folder of input_K.pb, an .npz file or a .safetensors file
    #[arg(long, value_name = "PATH", requires = "against")]
    inputs: Option<PathBuf>,
    /// With --against: one input, from an .npy, .pb or .mtx file
    #[arg(short = 'i', value_name = "NAME=FILE", requires = "against")]
    named_inputs: Vec<String>,
    /// With --against: the length of a named axis, in the inputs that are made up
    #[arg(long = "dim", value_name = "NAME=N", value_parser = named_length, requires = "against")]
    lengths: Vec<(String, usize)>,
    /// The relative tolerance of each float [default: 1e-3, or 1e-2 for 16 bits and fewer]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    rtol: Option<f64>,
    /// The absolute tolerance of each float [default: 1e-5, or 1e-2 for 16 bits and fewer]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    atol: Option<f64>,
    /// Bounds the L2 norm of each output's error instead, as a share of the expected norm
    #[arg(long, value_name = "X", value_parser = non_negative, conflicts_with_all = ["rtol", "atol"])]
    l2: Option<f64>,
    /// Prints one line of JSON for each case
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub engine: Engine,
}

/// What a device is compared with.
#[derive(Clone, Copy, ValueEnum)]
pub enum Standard {
    /// The reference interpreter
    Reference,
}

impl Verify {
    /// The wrong usage that the flags' own rules can't express.
    pub fn check(&self) -> Result<(), clap::Error> {
        match self.against.is_some() && self.cases.len() > 1 {
            true => Err(clap::Error::raw(clap::error::ErrorKind::TooManyValues, "--against takes one model\n")),
            false => Ok(()),
        }
    }

    /// What `--against` runs. A case stands for its model, with the inputs of its first data set.
    pub fn job(&self) -> (Job, Sizes) {
        let (model, own_inputs) = frit_tools::verify::model_and_inputs(&self.cases[0]);
        let (inputs, named_inputs) = (self.inputs.clone().or(own_inputs), self.named_inputs.clone());
        (Job { model, inputs, named_inputs, engine: self.engine.clone() }, Sizes { chosen: self.lengths.clone() })
    }

    /// The tolerance, if a flag sets it.
    pub fn chosen_tolerance(&self) -> Option<Tolerance> {
        self.l2.or(self.rtol).or(self.atol).map(|_| self.tolerance())
    }

    pub fn tolerance(&self) -> Tolerance {
        self.l2.map_or(Tolerance::Elementwise { relative: self.rtol, absolute: self.atol }, Tolerance::Norm)
    }
}

/// A model, its inputs, and how to run it.
#[derive(Args)]
pub struct Job {
    #[arg(
        help = "An .onnx or .gguf file, the folder of a language model or of SAM 3, or hf:OWNER/REPO[/FILE] from the Hugging Face hub"
    )]
    pub model: PathBuf,
    /// A folder of input_K.pb, an .npz file or a .safetensors file
    #[arg(long, value_name = "PATH")]
    pub inputs: Option<PathBuf>,
    /// One input, from an .npy, .pb or .mtx file
    #[arg(short = 'i', value_name = "NAME=FILE")]
    pub named_inputs: Vec<String>,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Compiling and running")]
pub struct Engine {
    #[arg(long, value_name = "D", default_value = "cpu")]
    #[arg(help = "cpu, cuda[:N], wgpu[:N], or reference: the reference interpreter with no optimization")]
    device: Device,
    /// f32 (the model's own types, never less), tf32, bf16 or f16 [default: f32]
    #[arg(long, value_name = "P")]
    precision: Option<Precision>,
    /// The CPU threads of a run [default: the cores that the process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Refuses a run that needs more, such as 2GiB. A GPU has its own memory as the default [default: what the machine has]
    #[arg(long, value_name = "SIZE", value_parser = frit_tools::parse_size)]
    memory_limit: Option<usize>,
    /// A compile profile in TOML, which the other flags override
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Gives up on compiling, or on a run, after this many seconds
    #[arg(long, value_name = "S", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Fails if a step has no kernel on the device
    #[arg(long)]
    strict: bool,
    /// Rounds a language model's weights to a GGUF type while it loads, such as Q8_0 or Q4_K_M
    #[arg(long, value_name = "TYPE")]
    quantize: Option<frit_text::Quantization>,
}

impl Engine {
    pub fn settings(&self, default: Profile) -> frit::Result<Settings> {
        let mut profile = self.profile.as_ref().map_or(Ok(default), Profile::open)?;
        profile.precision = self.precision.unwrap_or(profile.precision);
        profile.threads = self.threads.map(NonZeroUsize::get).or(profile.threads);
        profile.memory_limit = self.memory_limit.or(profile.memory_limit);
        Ok(Settings {
            device: self.device,
            profile,
            timeout: self.timeout,
            strict: self.strict,
            quantization: self.quantize,
        })
    }
}

fn named_length(text: &str) -> Result<(String, usize), &'static str> {
    let parse = |(name, length): (&str, &str)| Some((name.to_owned(), length.parse().ok()?));
    text.rsplit_once('=').and_then(parse).ok_or("it must be a name, `=` and a whole number, such as batch=8")
}

fn non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("it must be a number, 0 or more")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    Duration::try_from_secs_f64(non_negative(text)?).map_err(|_| "it is too long")
}
