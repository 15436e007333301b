//! The `frit` command, as a function that both the executable and the Python package call.
//!
//! This library is internal: its API changes without notice. Use the `frit` crate.

#![forbid(unsafe_code)]

mod arguments;
mod console;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(feature = "segment")]
mod segment;
#[cfg(feature = "serve")]
mod serve;
mod text;
mod verify;
mod warnings;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command as Process, ExitCode};
use std::time::{Duration, Instant};

use clap::Parser;
use frit_tools::feed::Feed;
use frit_tools::outputs::summary;
use frit_tools::runner::Runner;
use frit_tools::{Result, bench, dummy_inputs, explain, generation, html};
use serde_json::json;

use crate::arguments::{Arguments, Bench, Command, Explain, Job, Run, Sizes};
pub use crate::warnings::Warnings;

/// Makes a process that runs the `frit` command, with no arguments yet.
pub type Relaunch<'a> = &'a dyn Fn() -> std::io::Result<Process>;

/// Runs the command with the `words` that follow its name. The exit status is 0, 1 for an error, or 2 for wrong usage.
pub fn main(words: &[OsString], relaunch: Relaunch<'_>) -> u8 {
    let checked = |arguments: Arguments| match &arguments.command {
        Command::Verify(verify) => verify.check().map(|()| arguments),
        _ => Ok(arguments),
    };
    let parsed = Arguments::try_parse_from([&["frit".into()], words].concat()).and_then(checked);
    let Arguments { command, worker_from } = match parsed {
        Ok(arguments) => arguments,
        Err(usage) => {
            // If this fails, there is nowhere left to say so.
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let _listening = tracing::subscriber::set_default(Warnings::to(|message| console::remark("warning", message)));
    let done = match &command {
        Command::Run(arguments) => run(arguments).map(|()| ExitCode::SUCCESS),
        Command::Generate(arguments) => text::generate(arguments).map(|()| ExitCode::SUCCESS),
        Command::Chat(arguments) => text::chat(arguments).map(|()| ExitCode::SUCCESS),
        Command::Tokenize(arguments) => text::tokenize(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => serve::main(arguments).map(|()| ExitCode::SUCCESS),
        Command::Bench(arguments) => bench(arguments).map(|()| ExitCode::SUCCESS),
        Command::Explain(arguments) => explain(arguments).map(|()| ExitCode::SUCCESS),
        Command::Verify(arguments) if arguments.against.is_some() => verify::against_reference(arguments),
        Command::Verify(arguments) => verify::main(arguments, worker_from, words, relaunch),
        #[cfg(feature = "segment")]
        Command::Segment(arguments) => segment::main(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "gpu")]
        Command::Cache(action) => gpu::cache(action).map(|()| ExitCode::SUCCESS),
        Command::Devices { json } => devices(*json).map(|()| ExitCode::SUCCESS),
    };
    u8::from(!done.inspect_err(|error| console::remark("error", error)).is_ok_and(|code| code == ExitCode::SUCCESS))
}

fn run(Run { job, output }: &Run) -> Result<()> {
    let (mut model, _) = open(job)?;
    output.iter().try_for_each(|output| output.check(model.outputs()))?;
    let feed = inputs(job, &model, None)?;
    let values = model.run(&feed)?;
    match output {
        Some(output) => output.write(model.outputs(), &values),
        None => model
            .outputs()
            .iter()
            .zip(&values)
            .try_for_each(|(port, value)| console::result(summary(&port.name, value))),
    }
}

fn bench(arguments: &Bench) -> Result<()> {
    if let Some(workload) = arguments.workload() {
        let (model, load) = text::open(&arguments.job.model, &arguments.job.engine, None)?;
        let speeds = generation::bench(&model, load, workload, arguments.budget())?;
        return if arguments.json { console::result(json!(speeds)) } else { console::result(speeds) };
    }
    let (mut model, load) = open(&arguments.job)?;
    let mut sizes = Sizes { chosen: arguments.sizes.chosen.clone() };
    sizes.chosen.extend(arguments.vary.iter().map(|stream| stream.first()));
    let feed = inputs(&arguments.job, &model, Some(&sizes))?;
    let timings = bench::bench(&mut model, &feed, load, arguments.budget(), arguments.vary.as_ref())?;
    if arguments.json { console::result(json!(timings)) } else { console::result(timings) }
}

fn explain(arguments: &Explain) -> Result<()> {
    #[cfg(feature = "gpu")]
    if let Some(language) = arguments.kernels {
        return gpu::kernels(arguments, language);
    }
    let (mut model, _) = open(&arguments.job)?;
    let feed = inputs(&arguments.job, &model, Some(&arguments.sizes))?;
    if let Some(file) = &arguments.html {
        return html::write(file, &arguments.job.model.to_string_lossy(), &mut model, &feed);
    }
    let (explanation, _) = explain::explain(&mut model, &feed, arguments.measure)?;
    match arguments.json {
        true => console::result(explain::to_json(&explanation)),
        false => console::result(console::printable(explain::to_text(&explanation))),
    }
}

fn devices(json: bool) -> Result<()> {
    let devices = frit::devices()?;
    if json {
        let entry = |info: &frit::DeviceInfo| json!({"name": info.device.to_string(), "description": info.description});
        return console::result(serde_json::Value::from_iter(devices.iter().map(entry)));
    }
    devices.iter().try_for_each(|info| console::result(format_args!("{:10} {}", info.device, info.description)))
}

/// The compiled model, and how long it took once its file was there.
fn open(job: &Job) -> Result<(Runner, Duration)> {
    let path = frit_tools::locate(&job.model)?;
    let settings = job.engine.settings(frit_tools::runner::own_profile(&path)?)?;
    let start = Instant::now();
    Ok((Runner::open(&path, &settings)?, start.elapsed()))
}

/// The inputs that the job names. With `sizes`, the rest are made up.
fn inputs(job: &Job, model: &Runner, sizes: Option<&Sizes>) -> Result<Feed> {
    let mut feed = Feed::default();
    job.inputs.iter().try_for_each(|path| feed.add_all(model, path))?;
    for argument in &job.named_inputs {
        let (name, path) = argument.split_once('=').map_or((None, &argument[..]), |(name, path)| (Some(name), path));
        feed.add_one(model, name, Path::new(path))?;
    }
    sizes.iter().try_for_each(|sizes| dummy_inputs::complete(&mut feed, model, &sizes.chosen))?;
    feed.notes.iter().for_each(|note| console::remark("note", note));
    feed.require_all(model)?;
    Ok(feed)
}
