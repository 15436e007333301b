//! Long calls into Frit: they release the GIL, answer signals, and pass their warnings on to `logging`.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use frit_ort_core::Error;
use pyo3::prelude::*;

use crate::errors::Raise;

/// How often a call takes the GIL to run signal handlers. A busy interpreter keeps it waiting for 5 ms each time.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

/// The call that a thread is in.
struct Call {
    /// `None` once the thread is known not to be the one that handles signals.
    next_poll: Option<Instant>,
    /// What a signal handler has raised.
    raised: Option<PyErr>,
    warnings: Vec<String>,
}

thread_local! {
    static CALL: Cell<Option<Call>> = const { Cell::new(None) };
}

/// Lends out this thread's call. It is away meanwhile, as a signal handler may start another.
fn with_call<T>(action: impl FnOnce(&mut Call) -> T) -> Option<T> {
    let mut call = CALL.take()?;
    let outcome = action(&mut call);
    CALL.set(Some(call));
    Some(outcome)
}

impl Call {
    fn is_interrupted(&mut self) -> bool {
        if self.raised.is_none() && self.next_poll.is_some_and(|due| Instant::now() >= due) {
            match Python::try_attach(handle_signals).unwrap_or(Ok(false)) {
                Ok(is_main) => self.next_poll = is_main.then(|| Instant::now() + SIGNAL_INTERVAL),
                Err(raised) => self.raised = Some(raised),
            }
        }
        self.raised.is_some()
    }
}

/// Runs the handlers of pending signals, and says whether this is the thread that gets any.
fn handle_signals(py: Python<'_>) -> PyResult<bool> {
    py.check_signals()?;
    let threading = py.import("threading")?;
    threading.call_method0("get_ident")?.eq(threading.call_method0("main_thread")?.getattr("ident")?)
}

/// Keeps each of the library's warnings for the call that it comes from.
pub fn collect_warnings() {
    let keep = |message| {
        with_call(|call| call.warnings.push(message));
    };
    // This module has a copy of `tracing` to itself, so only an earlier import of it can have set a subscriber.
    let _ = tracing::subscriber::set_global_default(frit_cli::Warnings::to(keep));
}

/// Does `work` without the GIL. The error is Python's, such as `KeyboardInterrupt`, or that of a panic.
pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    CALL.set(Some(Call { next_poll: Some(Instant::now() + SIGNAL_INTERVAL), raised: None, warnings: Vec::new() }));
    // PyO3 would raise a panic as an exception that `except Exception` misses.
    let outcome = py.detach(|| {
        let is_interrupted = || with_call(Call::is_interrupted).unwrap_or(false);
        panic::catch_unwind(AssertUnwindSafe(|| frit_ir::interruptibly(is_interrupted, work)))
    });
    if let Some(Call { raised, warnings, .. }) = CALL.take() {
        for warning in warnings {
            py.import("logging")?.call_method1("getLogger", ("frit",))?.call_method1("warning", ("%s", warning))?;
        }
        raised.map_or(Ok(()), Err)?;
    }
    outcome.map_err(|panic| Error::of_panic(&*panic)).raise()
}
