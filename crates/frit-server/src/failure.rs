//! Errors as responses.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use frit::{Error, ErrorKind};
use serde_json::{Value, json};

/// An error quotes at most this much of what a client sent.
const MOST_MESSAGE: usize = 2000;

pub type Answer<T = Response> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MOST_MESSAGE));
        Self { status, message, code: None }
    }

    pub fn bad(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// A thread has panicked on the request.
    pub fn lost() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed on this request: please report it")
    }

    /// With one of OpenAI's codes, which clients act on.
    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    /// In OpenAI's form.
    pub fn to_json(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": null, "code": self.code}})
    }

    pub fn respond_with(self, body: &Value) -> Response {
        let mut response = (self.status, crate::json::respond(body)).into_response();
        let hint = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.extensions_mut().insert(self);
        response
    }
}

/// Refuses a request unless `condition` holds.
pub fn require(condition: bool, message: impl Display) -> Answer<()> {
    if condition { Ok(()) } else { Err(Failure::bad(message)) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Input | ErrorKind::Shape | ErrorKind::Invalid | ErrorKind::Unsupported => {
                StatusCode::BAD_REQUEST
            }
            ErrorKind::Memory => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Cancelled => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = self.to_json();
        self.respond_with(&body)
    }
}
