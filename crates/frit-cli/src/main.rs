//! The `frit` executable.

#![forbid(unsafe_code)]

use std::env;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let words: Vec<_> = env::args_os().skip(1).collect();
    frit_cli::main(&words, &|| env::current_exe().map(Command::new)).into()
}
