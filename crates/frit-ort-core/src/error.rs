//! Errors, sorted as ONNX Runtime sorts them.

use std::fmt;

use frit::ErrorKind;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// ONNX Runtime's error codes, as far as Frit uses them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// A run was terminated, or there is no better code.
    Fail,
    /// A setting, or an input's name, type, shape or value, is wrong.
    InvalidArgument,
    /// A model or its external data can't be read.
    NoSuchFile,
    /// The file is no ONNX model.
    InvalidProtobuf,
    /// The model's nodes do not fit together.
    InvalidGraph,
    /// Frit lacks an operator, a type or a function.
    NotImplemented,
    /// A device is missing or has failed.
    EpFail,
    /// More memory is needed than there is. ONNX Runtime has no code of its own for that.
    OutOfMemory,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    /// Its kind.
    pub code: Code,
    /// Its cause.
    pub message: String,
}

impl Error {
    /// An error with this code.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// The caller's fault.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Code::InvalidArgument, message)
    }

    /// One of Frit's errors. If it says that something is malformed, `malformed` says what that was.
    pub fn blaming(error: &frit::Error, malformed: Code) -> Self {
        let code = match error.kind() {
            ErrorKind::Io => Code::NoSuchFile,
            ErrorKind::Invalid => malformed,
            ErrorKind::Unsupported => Code::NotImplemented,
            ErrorKind::Input | ErrorKind::Shape => Code::InvalidArgument,
            ErrorKind::Memory => Code::OutOfMemory,
            ErrorKind::Device => Code::EpFail,
            _ => Code::Fail,
        };
        Self::new(code, error.to_string())
    }

    /// What a panic becomes at the boundary to another language.
    pub fn of_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::new(Code::Fail, format!("Frit has a bug: {}", message.unwrap_or("it panicked")))
    }
}

impl From<frit::Error> for Error {
    fn from(error: frit::Error) -> Self {
        Self::blaming(&error, Code::InvalidArgument)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
