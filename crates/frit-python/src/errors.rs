//! Frit's errors as the exceptions of `frit._errors`.

use frit::{Error, ErrorKind};
use pyo3::prelude::*;
use pyo3::types::PyType;

/// The exception of the class with this name.
pub fn exception(class: &str, error: &Error) -> PyErr {
    let make = |py: Python<'_>| {
        let class = py.import("frit._errors")?.getattr(class)?.cast_into::<PyType>()?;
        Ok(PyErr::from_type(class, error.to_string()))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

/// Turns an error into an exception.
pub trait Raise<T>: Sized {
    /// An error of the kind [`ErrorKind::Invalid`] gets the class named `invalid`, which says what was malformed.
    fn raise_blaming(self, invalid: &str) -> PyResult<T>;

    /// Blames the caller's arguments for whatever is malformed.
    fn raise(self) -> PyResult<T> {
        self.raise_blaming("InvalidArgument")
    }
}

impl<T> Raise<T> for frit::Result<T> {
    fn raise_blaming(self, invalid: &str) -> PyResult<T> {
        self.map_err(|error| {
            let class = match error.kind() {
                ErrorKind::Io => "NoSuchFile",
                ErrorKind::Invalid => invalid,
                ErrorKind::Unsupported => "Unsupported",
                ErrorKind::Input | ErrorKind::Shape => "InvalidArgument",
                ErrorKind::Memory => "OutOfMemory",
                ErrorKind::Device => "EPFail",
                _ => "Fail",
            };
            exception(class, &error)
        })
    }
}
