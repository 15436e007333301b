//! `OrtStatus`: an error, or null for success.

use std::ffi::{CStr, CString, c_int};
use std::ptr;

use frit_ort_core::{Code, Result};
use ort_sys::OrtErrorCode::{self, *};
use ort_sys::OrtStatusPtr;

use crate::ffi::{IntoC, c_string, handles};

pub struct Status {
    code: OrtErrorCode,
    message: CString,
}

handles!(Status => OrtStatus);

const CODES: [OrtErrorCode; 16] = [
    ORT_OK,
    ORT_FAIL,
    ORT_INVALID_ARGUMENT,
    ORT_NO_SUCHFILE,
    ORT_NO_MODEL,
    ORT_ENGINE_ERROR,
    ORT_RUNTIME_EXCEPTION,
    ORT_INVALID_PROTOBUF,
    ORT_MODEL_LOADED,
    ORT_NOT_IMPLEMENTED,
    ORT_INVALID_GRAPH,
    ORT_EP_FAIL,
    ORT_MODEL_LOAD_CANCELED,
    ORT_MODEL_REQUIRES_COMPILATION,
    ORT_NOT_FOUND,
    ORT_DEVICE_RESET,
];

pub fn of(outcome: Result<()>) -> OrtStatusPtr {
    let Err(error) = outcome else { return OrtStatusPtr(ptr::null_mut()) };
    let code = match error.code {
        Code::Fail | Code::OutOfMemory => ORT_FAIL,
        Code::InvalidArgument => ORT_INVALID_ARGUMENT,
        Code::NoSuchFile => ORT_NO_SUCHFILE,
        Code::InvalidProtobuf => ORT_INVALID_PROTOBUF,
        Code::InvalidGraph => ORT_INVALID_GRAPH,
        Code::NotImplemented => ORT_NOT_IMPLEMENTED,
        Code::EpFail => ORT_EP_FAIL,
    };
    OrtStatusPtr(Box::new(Status { code, message: c_string(&error.message) }).into_c())
}

pub fn create(code: c_int, message: &CStr) -> Box<Status> {
    let code = CODES.into_iter().find(|&known| known as c_int == code).unwrap_or(ORT_FAIL);
    Box::new(Status { code, message: message.to_owned() })
}

pub fn code(status: Option<&Status>) -> OrtErrorCode {
    status.map_or(ORT_OK, |status| status.code)
}

pub fn message(status: Option<&Status>) -> &CStr {
    status.map_or(c"", |status| &status.message)
}
