//! Passes on the warnings that the library logs, each once. With `FRIT_LOG=debug` it prints all that is logged.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::console;

/// A subscriber to the library's log.
pub struct Warnings {
    report: fn(String),
    reported: Mutex<BTreeSet<String>>,
    level: Level,
    start: Instant,
}

impl Warnings {
    /// One that gives each new warning to `report`.
    pub fn to(report: fn(String)) -> Self {
        let is_verbose = std::env::var_os("FRIT_LOG").is_some_and(|level| level == "debug");
        Self {
            report,
            reported: Mutex::default(),
            level: if is_verbose { Level::DEBUG } else { Level::WARN },
            start: Instant::now(),
        }
    }
}

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.level && metadata.target().starts_with("frit")
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level.into())
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let message = format!("{value:?}");
            if *event.metadata().level() > Level::WARN {
                console::remark("debug", format_args!("{:.3} s: {message}", self.start.elapsed().as_secs_f64()));
            } else if field.name() == "message"
                && self.reported.lock().unwrap_or_else(PoisonError::into_inner).insert(message.clone())
            {
                (self.report)(message);
            }
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
