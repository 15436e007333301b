//! The commands and their flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use frit_tools::compare::Tolerance;
use frit_tools::outputs::Destination;
use frit_tools::runner::Settings;

/// Compiles and runs ONNX models.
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
    /// Checks models against the outputs that are expected of them
    Verify(Verify),
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub job: Job,
    /// An .npz, .safetensors or .npy file, or a folder/ that gets output_K.pb
    #[arg(short, long, value_name = "OUT", value_parser = |text: &str| Destination::of(Path::new(text)))]
    pub output: Option<Destination>,
}

#[derive(Args)]
pub struct Verify {
    /// A folder with model.onnx and test_data_set_N, or a folder of those
    #[arg(required = true, value_name = "CASE")]
    pub cases: Vec<PathBuf>,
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

impl Verify {
    pub fn tolerance(&self) -> Tolerance {
        self.l2.map_or(Tolerance::Elementwise { relative: self.rtol, absolute: self.atol }, Tolerance::Norm)
    }
}

/// A model, its inputs, and how to run it.
#[derive(Args)]
pub struct Job {
    /// An .onnx file, or hf:OWNER/REPO[/FILE] from the Hugging Face hub
    #[arg(help = "An .onnx file, or hf:OWNER/REPO[/FILE] from the Hugging Face hub")]
    pub model: PathBuf,
    /// A folder of input_K.pb, an .npz file or a .safetensors file
    #[arg(long, value_name = "PATH")]
    pub inputs: Option<PathBuf>,
    /// One input, from an .npy or .pb file
    #[arg(short = 'i', long = "input", value_name = "NAME=FILE")]
    pub named_inputs: Vec<String>,
    #[command(flatten)]
    pub engine: Engine,
}

#[derive(Args)]
#[command(next_help_heading = "Compiling and running")]
pub struct Engine {
    /// The device
    #[arg(long, value_name = "D", value_parser = ["reference"])]
    device: Option<String>,
    /// Refuses a run that needs more, such as 2GiB [default: what the machine has]
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<usize>,
    /// Gives up on a run after this many seconds
    #[arg(long, value_name = "S", value_parser = seconds)]
    timeout: Option<Duration>,
}

impl Engine {
    pub fn settings(&self) -> Settings {
        Settings { memory_limit: self.memory_limit.or(Some(4 << 30)), timeout: self.timeout }
    }
}

fn non_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("it must be a number, 0 or more")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    Duration::try_from_secs_f64(non_negative(text)?).map_err(|_| "it is too long")
}
