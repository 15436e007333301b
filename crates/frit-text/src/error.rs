//! Shorthands for making errors.

use std::fmt::Display;

use frit::Result;

/// An error of this [`frit::ErrorKind`], with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => { frit::Error::new(frit::ErrorKind::$kind, format!($($message)*)) };
}

macro_rules! bail {
    ($($error:tt)*) => { return Err(error!($($error)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {
        match $condition {
            true => {}
            false => bail!($($error)*),
        }
    };
}

pub(crate) trait Context {
    /// Says where an error happened.
    fn context(self, place: impl Display) -> Self;
}

impl<T> Context for Result<T> {
    fn context(self, place: impl Display) -> Self {
        self.map_err(|error| error.context(place))
    }
}

/// The error of a library that was given a malformed file or setting.
pub(crate) fn invalid(cause: impl Display) -> frit::Error {
    error!(Invalid, "{cause}")
}
