//! `frit verify`. The cases run in a child process, so that one which kills it does not take the rest along.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use frit_tools::Result;
use frit_tools::bisect::bisect;
use frit_tools::verify::{Outcome, Status, find_cases, verify};

use crate::arguments::Verify;
use crate::{Relaunch, console};

/// Compares one model's steps with the reference interpreter's.
pub fn against_reference(arguments: &Verify) -> Result<ExitCode> {
    let (job, sizes) = arguments.job();
    let (mut model, _) = crate::open(&job)?;
    let feed = crate::inputs(&job, &model, Some(&sizes))?;
    let verdict = bisect(&mut model, &feed, arguments.chosen_tolerance())?;
    console::result(if arguments.json {
        serde_json::json!(verdict).to_string()
    } else {
        console::printable(&verdict)
    })?;
    Ok(if verdict.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn main(
    arguments: &Verify,
    worker_from: Option<usize>,
    words: &[OsString],
    relaunch: Relaunch<'_>,
) -> Result<ExitCode> {
    let (cases, settings) = (find_cases(&arguments.cases)?, arguments.engine.settings(frit::Profile::default())?);
    if let Some(start) = worker_from {
        for case in cases.iter().skip(start) {
            // This fails once the parent is gone, which ends the work.
            writeln!(std::io::stdout(), "{}", serde_json::json!(verify(case, &settings, arguments.tolerance())))?;
        }
        return Ok(ExitCode::SUCCESS);
    }

    let mut passed = 0;
    supervise(&cases, words, relaunch, |outcome| {
        passed += usize::from(outcome.status == Status::Passed);
        console::result(if arguments.json { serde_json::json!(outcome).to_string() } else { describe(outcome) })
    })?;
    let total = format!("{passed} passed, {} failed", cases.len() - passed);
    if arguments.json {
        console::remark("verify", total);
    } else {
        console::result(total)?;
    }
    Ok(if passed == cases.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Reports each case's outcome in order, and starts a new worker after the case in which one died.
fn supervise(
    cases: &[PathBuf],
    words: &[OsString],
    relaunch: Relaunch<'_>,
    mut report: impl FnMut(&Outcome) -> Result<()>,
) -> Result<()> {
    let mut done = 0;
    while done < cases.len() {
        let mut command = relaunch()?;
        command.arg(format!("--worker-from={done}")).args(words);
        let mut worker = command.stdout(Stdio::piped()).spawn()?;
        for line in worker.stdout.take().into_iter().flat_map(|pipe| BufReader::new(pipe).lines()) {
            if let Ok(outcome) = serde_json::from_str(&line?) {
                report(&outcome)?;
                done += 1;
            }
        }
        let ending = worker.wait()?;
        if let Some(case) = cases.get(done) {
            report(&Outcome::new(case, Status::Crashed, format!("the process ended with {ending}")))?;
            done += 1;
        }
    }
    Ok(())
}

fn describe(Outcome { case, status, message }: &Outcome) -> String {
    let how = match status {
        Status::Passed => return console::printable(format_args!("ok   {case}")),
        Status::Wrong => "wrong",
        Status::Refused => "refused",
        Status::Crashed => "crashed",
    };
    console::printable(format_args!("FAIL {case}: {how}: {}", message.replace('\n', " ")))
}
