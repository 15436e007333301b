//! Sessions that threads share.

use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{ErrorKind, Program, Result, Session};

/// Runs one [`Program`] from any number of threads. It keeps a [`Session`] for each run that has been under way at once.
pub struct SessionPool {
    program: Program,
    /// The most recently used last.
    idle: Mutex<Vec<Session>>,
}

impl SessionPool {
    /// A pool with no sessions yet.
    pub fn new(program: Program) -> Self {
        Self { program, idle: Mutex::default() }
    }

    /// The program that it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Does `work` in a session that no other thread has. Any state, timeout or cancel token that it sets ends with it.
    ///
    /// # Errors
    /// Those of `work`.
    pub fn with_session<T>(&self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let idle = self.idle().pop();
        let mut session = idle.unwrap_or_else(|| self.program.session());
        let outcome = work(&mut session);
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Internal) {
            session.set_timeout(None);
            session.set_cancel_token(None);
            (session.state, session.resident) = Default::default();
            self.idle().push(session);
        }
        outcome
    }

    /// Frees the memory of the sessions that are not running.
    pub fn release_memory(&self) {
        let idle = std::mem::take(&mut *self.idle());
        drop(idle);
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Session>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for SessionPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SessionPool").field("program", &self.program).finish_non_exhaustive()
    }
}
