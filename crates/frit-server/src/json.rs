//! JSON in requests and responses.

use std::cell::Cell;
use std::fmt;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tokio::sync::oneshot;

use crate::failure::{Answer, Failure};

const MOST_DEPTH: usize = 64;

/// In a tree, each value takes many times its text.
pub const MOST_VALUES: usize = 1 << 20;

/// Work on fewer bytes than this costs less than handing it to another thread.
const SMALL: usize = 4096;

pub fn respond(body: &impl serde::Serialize) -> Response {
    match serde_json::to_vec(body) {
        Ok(bytes) => ([(header::CONTENT_TYPE, "application/json")], bytes).into_response(),
        Err(_) => Failure::lost().into_response(),
    }
}

/// Does work on this many bytes without holding up other connections. It is skipped if its client has left by its turn.
pub async fn aside<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> Answer<T> + Send + 'static) -> Answer<T> {
    if bytes < SMALL {
        return work();
    }
    let (reply, outcome) = oneshot::channel();
    tokio::task::spawn_blocking(move || (!reply.is_closed()).then(|| reply.send(work()).is_ok()));
    outcome.await.unwrap_or_else(|_| Err(Failure::lost()))
}

/// A body as text. JSON is UTF-8, and some tools put a byte order mark first.
pub fn text(body: &[u8]) -> Answer<&str> {
    let text = str::from_utf8(body).map_err(|cause| Failure::bad(format_args!("the request is not UTF-8: {cause}")))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

/// Refuses JSON that is malformed, too deep, or has more than this many values.
pub fn check(json: &str, most_values: usize) -> Answer<()> {
    let (count, mut reader) = (Cell::new(0), serde_json::Deserializer::from_str(json));
    let checked =
        Counter { depth: 0, count: &count, most: most_values }.deserialize(&mut reader).and_then(|()| reader.end());
    checked.map_err(|cause| Failure::bad(format_args!("the request's JSON is refused: {cause}")))
}

/// An error names the field.
pub fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Answer<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(Failure::bad)
}

#[derive(Clone, Copy)]
struct Counter<'a> {
    depth: usize,
    count: &'a Cell<usize>,
    most: usize,
}

impl<'de> DeserializeSeed<'de> for Counter<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        if self.count.replace(self.count.get() + 1) >= self.most {
            Err(de::Error::custom(format_args!("it has more than {} values", self.most)))
        } else if self.depth > MOST_DEPTH {
            Err(de::Error::custom(format_args!("it is nested more than {MOST_DEPTH} deep")))
        } else {
            reader.deserialize_any(Self { depth: self.depth + 1, ..self })
        }
    }
}

macro_rules! scalars {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Counter<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while entries.next_key::<IgnoredAny>()?.is_some() {
            entries.next_value_seed(self)?;
        }
        Ok(())
    }
}
