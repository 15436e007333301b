//! Bounds on the memory and time that a computation may take.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::{Result, bail, ensure, error};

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
    /// The most bytes that may be in use at once.
    pub memory: Option<usize>,
    /// The bytes that are in use already, and count toward `memory`.
    pub in_use: usize,
    /// When to give up.
    pub deadline: Option<Instant>,
    /// Gives up once another thread sets it.
    pub cancel: Option<Arc<AtomicBool>>,
}

impl Limits {
    /// The limits for work that is done while `bytes` more are in use.
    #[must_use]
    pub fn holding(&self, bytes: usize) -> Self {
        Self { in_use: self.in_use.saturating_add(bytes), ..self.clone() }
    }

    /// Refuses `bytes` for `purpose` if they are over the memory limit.
    pub fn check_memory(&self, bytes: usize, purpose: impl fmt::Display) -> Result<()> {
        let limit = self.memory.unwrap_or(isize::MAX as usize);
        if bytes.saturating_add(self.in_use) <= limit { Ok(()) } else { self.refuse(bytes, limit, &purpose) }
    }

    #[cold]
    fn refuse(&self, bytes: usize, limit: usize, purpose: &dyn fmt::Display) -> Result<()> {
        let beside = if bytes > limit { String::new() } else { format!(" beside {} in use", Bytes(self.in_use)) };
        bail!(Memory, "{purpose} needs {}{beside}, over the memory limit of {}", Bytes(bytes), Bytes(limit))
    }

    /// Makes room in `vector` for `more` elements, unless that is over the memory limit or the system has no memory.
    pub fn reserve<T>(&self, vector: &mut Vec<T>, more: usize, purpose: &str) -> Result<()> {
        let bytes = vector.len().saturating_add(more).saturating_mul(size_of::<T>());
        self.check_memory(bytes, purpose)?;
        // Doubling keeps repeated growth linear, but must not be what fails.
        let reserved = vector.try_reserve(more).or_else(|_| vector.try_reserve_exact(more));
        reserved.map_err(|_| error!(Memory, "out of memory: {purpose} needs {}", Bytes(bytes)))
    }

    /// A vector of `count` copies of `value`, refused as by [`Limits::reserve`].
    pub fn filled<T: Clone>(&self, value: T, count: usize, purpose: &str) -> Result<Vec<T>> {
        let mut vector = Vec::new();
        self.reserve(&mut vector, count, purpose)?;
        vector.resize(count, value);
        Ok(vector)
    }

    /// Fails unless `bytes` could be allocated now. Call it before code that allocates as much and can't fail.
    pub fn probe_memory(&self, bytes: usize, purpose: &str) -> Result<()> {
        let mut probe = Vec::<u8>::new();
        self.reserve(&mut probe, bytes, purpose)?;
        // An allocation that nothing uses may be optimized away.
        std::hint::black_box(&probe);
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
    fn memory_in_use_counts_toward_the_limit() {
        let limits = Limits { memory: Some(1024), ..Limits::default() };
        assert_eq!(limits.holding(24).filled(7u8, 1000, "a list"), Ok(vec![7; 1000]));
        let error = limits.holding(20).holding(5).filled(7u8, 1000, "a list").unwrap_err();
        assert_eq!(error.to_string(), "a list needs 1000 B beside 25 B in use, over the memory limit of 1.0 KiB");
        assert!(Limits::default().probe_memory(1 << 60, "a plan").unwrap_err().to_string().contains("out of memory"));
    }

    #[test]
    fn an_interruption_holds_only_inside_its_scope() {
        let passes = || Limits::default().check_time().is_ok();
        assert_eq!(interruptibly(|| true, || (interruptibly(|| false, passes), passes())), (true, false));
        assert!(passes());
    }
}
