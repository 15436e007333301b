//! Errors as the exceptions of `frit._errors`.

use frit_ort_core::{Code, Error};
use pyo3::prelude::*;
use pyo3::types::PyType;

fn exception(Error { code, message }: Error) -> PyErr {
    let class = match code {
        Code::Fail => "Fail",
        Code::InvalidArgument => "InvalidArgument",
        Code::NoSuchFile => "NoSuchFile",
        Code::InvalidProtobuf => "InvalidProtobuf",
        Code::InvalidGraph => "InvalidGraph",
        Code::NotImplemented => "Unsupported",
        Code::EpFail => "EPFail",
        Code::OutOfMemory => "OutOfMemory",
    };
    let make = |py: Python<'_>| {
        let class = py.import("frit._errors")?.getattr(class)?.cast_into::<PyType>()?;
        Ok(PyErr::from_type(class, message))
    };
    Python::attach(make).unwrap_or_else(|failure: PyErr| failure)
}

/// Turns an error into an exception.
pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T, E: Into<Error>> Raise<T> for Result<T, E> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| exception(error.into()))
    }
}
