//! The log: a line of JSON on standard error for each event. Nothing that a client wrote goes into it.

use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

pub(crate) fn now() -> std::time::Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn event(name: &str, fields: Value) {
    let mut line = json!({"time": now().as_millis() as f64 / 1e3, "event": name});
    if let (Value::Object(line), Value::Object(fields)) = (&mut line, fields) {
        line.extend(fields);
    }
    // If this fails, there is nowhere left to say so.
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Logs one of the library's warnings.
pub fn warning(message: String) {
    event("warning", json!({"message": message}));
}
