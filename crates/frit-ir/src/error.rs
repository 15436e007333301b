//! The one error type of every crate.

use std::fmt;
use std::sync::Arc;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// A model, graph, file or setting is malformed.
    Invalid,
    /// It is well formed, but uses something that Frit does not have.
    Unsupported,
    /// The tensors of a run have the wrong names or types, or hold an index that is out of range.
    Input,
    /// The sizes of a run do not fit the model.
    Shape,
    /// More memory is needed than the limit allows or the machine has.
    Memory,
    /// The run was cancelled, or passed its deadline.
    Cancelled,
    /// A device is missing or has failed.
    Device,
    /// Frit broke one of its own rules. Please report it.
    Internal,
}

/// An error, with a message that names its cause.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    details: Box<Details>,
}

/// Boxed, so that a result fits in registers and `?` compiles to little.
#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    failed_check: Option<FailedCheck>,
}

/// A [`Check`](crate::Check)'s message, which tells it from others by its address, and the value of its left side.
pub(crate) type FailedCheck = (Arc<str>, i64);

impl Error {
    /// An error of this kind. The message starts in lower case and has no full stop.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { details: Box::new(Details { kind, message: message.into(), failed_check: None }) }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.details.kind
    }

    /// The same error, with the place where it happened in front.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        self.prefixed(&place)
    }

    #[cold]
    fn prefixed(mut self, place: &dyn fmt::Display) -> Self {
        self.details.message = format!("{place}: {}", self.details.message);
        self
    }

    pub(crate) fn with_failed_check(mut self, check: FailedCheck) -> Self {
        self.details.failed_check = Some(check);
        self
    }

    pub(crate) fn failed_check(&self) -> Option<&FailedCheck> {
        self.details.failed_check.as_ref()
    }
}

/// The body of [`error!`](crate::error!), kept out of its many callers.
#[doc(hidden)]
#[cold]
#[inline(never)]
pub fn formatted_error(kind: ErrorKind, message: fmt::Arguments<'_>) -> Error {
    Error::new(kind, fmt::format(message))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.details.message)
    }
}

// A `main` that returns this error prints it with `Debug`.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?})", self.details.message, self.details.kind)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string())
    }
}

/// Adds the place where an error happened.
pub trait Context<T> {
    /// Puts `place()` in front of the message, if there is an error.
    fn context<D: fmt::Display>(self, place: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: fmt::Display>(self, place: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(place()))
    }
}

/// Makes an [`Error`] from an [`ErrorKind`]'s name and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::formatted_error($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::bail!($($error)+),
        }
    };
}
