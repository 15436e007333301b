//! Bounds on the memory and time that a computation may take.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::{Result, ensure};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

thread_local! {
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Does `work`, in which every [`Limits::check_time`] on this thread also asks `is_interrupted` whether to give up.
///
/// It serves a host that has to be polled on its own thread, as Python is for signals.
pub fn interruptibly<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_INTERRUPTED.set(self.0);
        }
    }
    let _restore = Restore(IS_INTERRUPTED.replace(Some(is_interrupted)));
    work()
}

/// When to refuse or give up. The default never does.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    /// The most bytes that may be asked for at once.
    pub memory: Option<usize>,
    /// When to give up.
    pub deadline: Option<Instant>,
    /// Gives up once another thread sets it.
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Limits {
    /// Refuses `bytes` for `purpose` if they are over the memory limit.
    pub fn check_memory(&self, bytes: usize, purpose: impl fmt::Display) -> Result<()> {
        let limit = self.memory.unwrap_or(isize::MAX as usize);
        ensure!(bytes <= limit, Memory, "{purpose} needs {}, over the memory limit of {}", Bytes(bytes), Bytes(limit));
        Ok(())
    }

    /// Fails once the computation is cancelled or its deadline has passed.
    pub fn check_time(&self) -> Result<()> {
        let cancelled = self.cancel.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed));
        ensure!(!cancelled && !IS_INTERRUPTED.get().is_some_and(|ask| ask()), Cancelled, "the run was cancelled");
        ensure!(
            self.deadline.is_none_or(|end| Instant::now() < end),
            Cancelled,
            "the run timed out: it passed its deadline"
        );
        Ok(())
    }
}

/// Prints a number of bytes in the largest binary unit that fits, such as `1.5 MiB`.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.checked_ilog2().unwrap_or(0) / 10 {
            0 => write!(f, "{} B", self.0),
            unit => write!(f, "{:.1} {}", self.0 as f64 / (1u64 << (10 * unit)) as f64, UNITS[unit as usize]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_holds_only_inside_its_scope() {
        let passes = || Limits::default().check_time().is_ok();
        assert_eq!(interruptibly(|| true, || (interruptibly(|| false, passes), passes())), (true, false));
        assert!(passes());
    }
}
