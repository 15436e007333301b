//! `OrtEnv`: the log, and the threads that sessions may share.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use frit_ort_core::{Error, Result};
use ort_sys::OrtLoggingFunction;
use ort_sys::OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING as WARNING;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::ffi::{c_string, from_c, handles, lock, null};

pub struct Env {
    pub log: Arc<Log>,
    /// The threads of the sessions that have none of their own. With 0, Frit chooses.
    pub threads: usize,
}

#[derive(Default)]
pub struct ThreadingOptions {
    threads: usize,
    /// The settings that Frit ignores.
    ignored: Vec<&'static str>,
}

handles!(Env => OrtEnv, ThreadingOptions => OrtThreadingOptions);

/// The caller's function that takes messages.
#[derive(Clone, Copy)]
pub struct LoggingFunction(OrtLoggingFunction);

// SAFETY: a function pointer is passed as one that may be null is.
unsafe impl crate::ffi::FromC<OrtLoggingFunction> for LoggingFunction {
    type Raw = Option<OrtLoggingFunction>;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        raw.map(Self).ok_or_else(null)
    }
}

from_c! {
    impl[] *mut c_void => Context, |raw| Ok(Context(raw));
}

/// What the caller wants passed back to a function of theirs.
#[derive(Clone, Copy)]
pub struct Context(pub *mut c_void);

// SAFETY: it is never read here, and the interface lets any thread call the function that gets it.
unsafe impl Send for Context {}
// SAFETY: the same.
unsafe impl Sync for Context {}

pub type Sink = (LoggingFunction, Context);

/// Where warnings go. Each is said once.
pub struct Log {
    sink: Option<Sink>,
    id: CString,
    level: AtomicI32,
    said: Mutex<BTreeSet<String>>,
}

/// The newest environment's log. ONNX Runtime has one environment for a process.
static CURRENT: Mutex<Weak<Log>> = Mutex::new(Weak::new());

impl Log {
    /// Says `message`, to a session's own `sink` and at its own `level` where it has those.
    pub fn warn(&self, message: &str, sink: Option<Sink>, level: Option<c_int>) {
        let level = level.unwrap_or_else(|| self.level.load(Ordering::Relaxed));
        if level > WARNING as c_int || !lock(&self.said).insert(message.to_owned()) {
            return;
        }
        let Some((LoggingFunction(function), context)) = sink.or(self.sink) else { return print(message) };
        // SAFETY: the caller gave this function for this purpose, and the strings outlive the call.
        unsafe {
            function(context.0, WARNING, c"frit".as_ptr(), self.id.as_ptr(), c"".as_ptr(), c_string(message).as_ptr());
        }
    }
}

pub fn print(message: &str) {
    // There is nowhere else to say that this failed.
    let _ = writeln!(std::io::stderr(), "frit: warning: {message}");
}

/// Says something that belongs to no session.
pub fn warn(message: &str) {
    let log = lock(&CURRENT).upgrade();
    log.map_or_else(|| print(message), |log| log.warn(message, None, None));
}

/// Passes on Frit's own warnings, such as that a step has no fast kernel.
struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN && metadata.target().starts_with("frit")
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                warn(&format!("{value:?}"));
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

fn new(sink: Option<Sink>, level: c_int, id: &CStr, threading: &ThreadingOptions) -> Result<Box<Env>> {
    // This library has a copy of `tracing` to itself, so only an earlier call can have set a subscriber.
    let _ = tracing::subscriber::set_global_default(Warnings);
    let log = Arc::new(Log { sink, id: id.to_owned(), level: severity(level)?.into(), said: Mutex::default() });
    *lock(&CURRENT) = Arc::downgrade(&log);
    threading.ignored.iter().for_each(|setting| log.warn(&format!("Frit ignores {setting}"), None, None));
    Ok(Box::new(Env { log, threads: threading.threads }))
}

fn severity(level: c_int) -> Result<c_int> {
    if (0..=4).contains(&level) { Ok(level) } else { Err(Error::invalid(format!("there is no log level {level}"))) }
}

pub fn create(level: c_int, id: &CStr) -> Result<Box<Env>> {
    new(None, level, id, &ThreadingOptions::default())
}

pub fn create_with_logger(function: LoggingFunction, context: Context, level: c_int, id: &CStr) -> Result<Box<Env>> {
    new(Some((function, context)), level, id, &ThreadingOptions::default())
}

pub fn create_with_threads(level: c_int, id: &CStr, threading: &ThreadingOptions) -> Result<Box<Env>> {
    new(None, level, id, threading)
}

pub fn create_with_logger_and_threads(
    function: LoggingFunction,
    context: Context,
    level: c_int,
    id: &CStr,
    threading: &ThreadingOptions,
) -> Result<Box<Env>> {
    new(Some((function, context)), level, id, threading)
}

pub fn set_log_level(env: &Env, level: c_int) -> Result<()> {
    severity(level).map(|level| env.log.level.store(level, Ordering::Relaxed))
}

/// Frit has no telemetry.
pub fn set_telemetry(_: &Env) -> Result<()> {
    Ok(())
}

/// This only serves telemetry.
pub fn set_language(_: &Env, _: c_int) -> Result<()> {
    Ok(())
}

pub fn build_info() -> &'static CStr {
    static INFO: LazyLock<CString> = LazyLock::new(|| c_string(&frit_ort_core::build_info()));
    &INFO
}

pub fn set_intra_op_threads(options: &mut ThreadingOptions, threads: usize) -> Result<()> {
    options.threads = threads;
    Ok(())
}

/// These would only serve the parallel execution mode, which gets a warning of its own.
pub fn set_inter_op_threads(_: &mut ThreadingOptions, _: usize) -> Result<()> {
    Ok(())
}

pub fn set_spin_control(options: &mut ThreadingOptions, _: c_int) -> Result<()> {
    options.ignored.push("SetGlobalSpinControl");
    Ok(())
}

pub fn set_denormal_as_zero(options: &mut ThreadingOptions) -> Result<()> {
    options.ignored.push("SetGlobalDenormalAsZero");
    Ok(())
}

pub fn set_affinity(options: &mut ThreadingOptions, _: &CStr) -> Result<()> {
    options.ignored.push("SetGlobalIntraOpThreadAffinity");
    Ok(())
}
