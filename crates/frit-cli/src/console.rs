//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use frit_tools::{Error, Result};

/// Prints a line of results. A reader that has had enough, such as `head`, is no error.
pub fn result(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::from(error).context("cannot print")),
        _ => Ok(()),
    }
}

/// Prints a piece of a model's text at once, and gives whether anyone still reads it. On a terminal it stays text.
pub fn stream(piece: &str) -> Result<bool> {
    let mut out = io::stdout();
    let shown =
        if out.is_terminal() { piece.split('\t').map(printable).collect::<Vec<_>>().join("\t") } else { piece.into() };
    match out.write_all(shown.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Error::from(error).context("cannot print")),
        written => Ok(written.is_ok()),
    }
}

/// Prints a note, a warning or an error. If that fails, there is nowhere left to say so.
pub fn remark(kind: &str, message: impl Display) {
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(message));
}

/// Escapes control characters, so that text from a file can't drive the terminal.
pub fn printable(text: impl Display) -> String {
    let escape = |c: char| if c.is_control() && c != '\n' { c.escape_debug().to_string() } else { c.into() };
    text.to_string().chars().map(escape).collect()
}
