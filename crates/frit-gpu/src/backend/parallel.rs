//! Spreads the work of loading over the host's cores. A thread that cannot be started leaves its share to the others.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};

use frit_ir::Result;

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Option<ScopedJoinHandle<'scope, T>> {
    let listener = tracing::dispatcher::get_default(Clone::clone);
    let work = move || tracing::dispatcher::with_default(&listener, work);
    thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work).ok()
}

fn finish<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Does both at once.
pub fn join<A: Send, B>(elsewhere: impl Fn() -> A + Sync, here: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let (other, own) = (spawn(scope, &elsewhere), here());
        (other.map_or_else(&elsewhere, finish), own)
    })
}

/// `work` for each item, on at most `threads` threads. After an error no item is begun, and the first one's is given.
pub fn map<T: Sync, R: Send>(items: &[T], threads: usize, work: impl Fn(&T) -> Result<R> + Sync) -> Result<Vec<R>> {
    let next = AtomicUsize::new(0);
    let share = || -> Vec<_> {
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&at| at < items.len());
        let attempt = |at: usize| (at, work(&items[at]).inspect_err(|_| next.store(items.len(), Ordering::Relaxed)));
        std::iter::from_fn(claim).map(attempt).collect()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(threads).min(items.len());
    let mut results: Vec<_> = thread::scope(|scope| {
        let others: Vec<_> = (1..threads).filter_map(|_| spawn(scope, share)).collect();
        share().into_iter().chain(others.into_iter().flat_map(finish)).collect()
    });
    results.sort_unstable_by_key(|&(at, _)| at);
    results.into_iter().map(|(_, result)| result).collect()
}
