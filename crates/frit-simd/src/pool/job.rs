//! One run, as the threads that share it see it.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::ParallelFors;
use crate::Fault;
use crate::float_mode::FloatMode;

/// The work, and how it has failed. It has cache lines to itself, because it lies on the leader's busy stack.
#[repr(align(128))]
pub(super) struct Job<'a> {
    work: &'a dyn ParallelFors,
    /// The leader's, so that a result does not depend on who computes it.
    mode: FloatMode,
    failed: AtomicBool,
    /// The failure of the task with the lowest index so far, and that index.
    failure: Mutex<Option<(usize, Failure)>>,
}

enum Failure {
    Fault(Fault),
    Panic(Box<dyn Any + Send>),
}

impl<'a> Job<'a> {
    pub fn new(work: &'a dyn ParallelFors) -> Self {
        Self { work, mode: FloatMode::current(), failed: AtomicBool::new(false), failure: Mutex::new(None) }
    }

    /// Runs a task. This never unwinds: the leader must not leave while other threads use its stack.
    pub fn run(&self, round: usize, index: usize, thread: usize) {
        self.mode.enter();
        let failure = match panic::catch_unwind(AssertUnwindSafe(|| self.work.run(round, index, thread))) {
            Ok(Ok(())) => return,
            Ok(Err(fault)) => Failure::Fault(fault),
            Err(payload) => Failure::Panic(payload),
        };
        let mut first = self.failure.lock().unwrap_or_else(PoisonError::into_inner);
        if first.as_ref().is_none_or(|(other, _)| index < *other) {
            *first = Some((index, failure));
        }
        self.failed.store(true, Ordering::Relaxed);
    }

    /// Reports a finished round as one thread would have met it: by its first fault or panic.
    pub fn outcome(&self) -> Result<(), Fault> {
        if !self.failed.load(Ordering::Relaxed) {
            return Ok(());
        }
        let first = self.failure.lock().unwrap_or_else(PoisonError::into_inner).take();
        match first {
            Some((_, Failure::Fault(fault))) => Err(fault),
            Some((_, Failure::Panic(payload))) => panic::resume_unwind(payload),
            None => Ok(()),
        }
    }
}
