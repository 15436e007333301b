//! Room for libraries that recurse as deeply as their input nests.

use std::thread;

use frit::Result;

/// Does `work` on a stack of `bytes`, of which only the part that it uses takes memory.
pub(crate) fn with_stack<T: Send>(bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(bytes).spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| error!(Io, "cannot start a thread: {cause}"))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
