//! The `frit` command. The exit status is 0, 1 for an error, or 2 for wrong usage.

#![forbid(unsafe_code)]

mod arguments;
mod console;
mod verify;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use frit_tools::Result;
use frit_tools::feed::Feed;
use frit_tools::outputs::summary;
use frit_tools::runner::Runner;

use crate::arguments::{Arguments, Command, Job, Run};

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let done = match &arguments.command {
        Command::Run(run_arguments) => run(run_arguments).map(|()| ExitCode::SUCCESS),
        Command::Verify(verify_arguments) => verify::main(verify_arguments, arguments.worker_from),
    };
    done.unwrap_or_else(|error| {
        console::remark("error", error);
        ExitCode::FAILURE
    })
}

fn run(Run { job, output }: &Run) -> Result<()> {
    let mut model = Runner::open(&job.model, &job.engine.settings())?;
    output.iter().try_for_each(|output| output.check(model.outputs()))?;
    let feed = read_inputs(job, &model)?;
    feed.notes.iter().for_each(|note| console::remark("note", note));
    feed.require_all(&model)?;
    let values = model.run(&feed.values)?;
    match output {
        Some(output) => output.write(model.outputs(), &values),
        None => model
            .outputs()
            .iter()
            .zip(&values)
            .try_for_each(|(port, value)| console::result(summary(&port.name, value))),
    }
}

fn read_inputs(job: &Job, model: &Runner) -> Result<Feed> {
    let mut feed = Feed::default();
    job.inputs.iter().try_for_each(|path| feed.add_all(model, path))?;
    for argument in &job.named_inputs {
        let (name, path) = argument.split_once('=').map_or((None, &argument[..]), |(name, path)| (Some(name), path));
        feed.add_one(model, name, Path::new(path))?;
    }
    Ok(feed)
}
