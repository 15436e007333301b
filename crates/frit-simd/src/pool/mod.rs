//! The thread pool. A run is a list of parallel-fors, here called rounds, with a barrier after each.
//!
//! A run is a list of rounds, and the thread that calls [`ThreadPool::run`] leads it. For each round it hands every
//! thread a contiguous share of the tasks, works through its own, takes what the others have not started, and waits
//! until all tasks are done. It never waits for a thread as such, so a worker that is asleep or has lost its core
//! delays nothing unless it is in the middle of a task.

mod job;
mod recording;
#[cfg(test)]
mod tests;
mod workers;

use std::cell::Cell;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::{Buffer, Fault, Kernel, OutOfMemory, Task};
use job::Job;
pub use recording::{RecordedRound, record_tasks};
pub use workers::Lease;
use workers::Slots;

/// How many tasks the leader runs between asking whether to give up. One round can take many seconds.
const TASKS_PER_ASKING: usize = 16;

/// Work for a [`ThreadPool`]: rounds of independent tasks. Every task of a round ends before the next round starts.
pub trait ParallelFors: Sync {
    /// The number of rounds.
    fn rounds(&self) -> usize;

    /// The number of tasks in `round`. The calling thread asks once, after all earlier rounds have ended.
    fn tasks(&self, round: usize) -> usize;

    /// Runs one task. `thread` is below [`ThreadPool::threads`], and no two tasks of this run have it at the same time.
    ///
    /// # Errors
    /// A fault ends the run when the round is over.
    fn run(&self, round: usize, index: usize, thread: usize) -> Result<(), Fault>;

    /// What a round does, for people.
    fn describe(&self, _round: usize) -> String {
        String::new()
    }

    /// Whether to give up. The calling thread asks before each round, and now and then between its tasks.
    fn cancelled(&self) -> bool {
        false
    }
}

/// Why a run ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// A task failed.
    Fault {
        /// The round that it belongs to.
        round: usize,
        /// The fault of that round's first failing task, whatever the number of threads.
        fault: Fault,
    },
    /// [`ParallelFors::cancelled`] said so.
    Cancelled,
}

/// A number of threads, counting the caller's, from the process's workers.
///
/// The workers start at the first round that has more than one task, and again after a fork. They stop when the last
/// [`Lease`] is dropped. Between runs they spin briefly and then sleep.
///
/// Concurrent runs each get workers of their own, as far as the cores go. A further run works alone, and takes over those of
/// the first to end.
#[derive(Debug)]
pub struct ThreadPool {
    threads: usize,
    /// How many runs of this many threads the machine has cores for.
    sets: usize,
    slots: &'static Slots,
    /// The pool that the process made before this one.
    older: Option<&'static ThreadPool>,
}

/// The machine's physical cores, or fewer if the process's CPU affinity or its cgroup's quota says so. A second thread on a core
/// would only compete for its vector units.
pub fn default_threads() -> usize {
    // Counting reads a file that is long on a large machine. A lock would not survive a fork.
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Ordering::Relaxed) == 0 {
        CORES.store(num_cpus::get_physical().max(1), Ordering::Relaxed);
    }
    available_threads().min(CORES.load(Ordering::Relaxed))
}

fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The first of the tasks that are dealt to `thread`. For a thread that gets none, it is their number.
pub(crate) fn share_start(thread: usize, threads: usize, tasks: usize) -> usize {
    let threads = threads.min(tasks).max(1);
    (thread.min(threads) as u64 * tasks as u64).div_ceil(threads as u64) as usize
}

impl ThreadPool {
    /// The process's pool of `threads` threads. Zero counts as one.
    pub fn shared(threads: usize) -> &'static Self {
        // A list with no lock, because a fork could copy one while it is held.
        static NEWEST: AtomicPtr<ThreadPool> = AtomicPtr::new(std::ptr::null_mut());
        static SLOTS: Slots = Slots::new();
        let threads = threads.max(1);
        loop {
            let newest = NEWEST.load(Ordering::Acquire);
            // SAFETY: a pointer stored here comes from `Box::leak`.
            let older = unsafe { newest.as_ref() };
            if let Some(pool) = std::iter::successors(older, |pool| pool.older).find(|pool| pool.threads == threads) {
                return pool;
            }
            // Losing the race leaks a few bytes.
            let fresh = Box::leak(Box::new(Self {
                threads,
                sets: (available_threads() / threads).max(1),
                slots: &SLOTS,
                older,
            }));
            let _ = NEWEST.compare_exchange(newest, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    /// The most threads that work on one run.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Keeps the workers from stopping.
    pub fn lease(&self) -> Lease {
        self.slots.lease()
    }

    /// Runs all of `work`. Once the workers have started, this allocates nothing.
    ///
    /// # Errors
    /// When a task faults or the work is cancelled. No later round is started.
    ///
    /// # Panics
    /// If a task panics, on any thread. The panic resumes here when the round is over, and the pool stays usable.
    pub fn run(&self, work: &dyn ParallelFors) -> Result<(), Halt> {
        if let Some(outcome) = recording::run(work) {
            return outcome;
        }
        let job = Job::new(work);
        let mut lead = None;
        for round in 0..work.rounds() {
            if work.cancelled() {
                return Err(Halt::Cancelled);
            }
            let tasks = work.tasks(round);
            let shareable = self.threads > 1 && (2..=workers::MAX_TASKS).contains(&tasks);
            if shareable && lead.is_none() {
                lead = self.slots.try_lead(self.sets, self.threads.min(workers::MAX_THREADS));
            }
            let (steps, is_cancelled) = (Cell::new(0), Cell::new(false));
            let keep_going = || {
                steps.set(steps.get() + 1);
                is_cancelled.set(is_cancelled.get() || steps.get() % TASKS_PER_ASKING == 0 && work.cancelled());
                !is_cancelled.get()
            };
            let outcome = match &mut lead {
                Some(lead) if shareable => {
                    lead.run_round(&job, round, tasks, keep_going);
                    job.outcome()
                }
                _ => (0..tasks).take_while(|_| keep_going()).try_for_each(|index| work.run(round, index, 0)),
            };
            outcome.map_err(|fault| Halt::Fault { round, fault })?;
            if is_cancelled.get() {
                return Err(Halt::Cancelled);
            }
        }
        Ok(())
    }

    /// Calls `task` with every index below `count`, on any of the threads.
    pub fn for_each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        struct Each<'a>(usize, &'a (dyn Fn(usize) + Sync));
        impl ParallelFors for Each<'_> {
            fn rounds(&self) -> usize {
                1
            }
            fn tasks(&self, _: usize) -> usize {
                self.0
            }
            fn run(&self, _: usize, index: usize, _: usize) -> Result<(), Fault> {
                (self.1)(index);
                Ok(())
            }
        }
        let outcome = self.run(&Each(count, task));
        debug_assert!(outcome.is_ok(), "these tasks neither fault nor cancel");
    }
}

/// One kernel with its operands and scratch memory, for running it by itself in a test or a benchmark.
pub struct Launch<'a> {
    kernel: &'a dyn Kernel,
    operands: &'a [*mut u8],
    pool: &'static ThreadPool,
    scratch: Vec<Buffer>,
    shared: Buffer,
}

// SAFETY: the operands are only touched by the kernel's tasks, under the promise made to `Launch::new`.
unsafe impl Sync for Launch<'_> {}

impl<'a> Launch<'a> {
    /// Allocates what `kernel` needs on `threads` threads, and fills it with NaNs to expose reads of stale scratch.
    ///
    /// # Errors
    /// When the scratch memory can't be allocated.
    ///
    /// # Safety
    /// `operands` must be as [`Kernel::run`] requires, during every call of [`Launch::run`].
    pub unsafe fn new(kernel: &'a dyn Kernel, operands: &'a [*mut u8], threads: usize) -> Result<Self, OutOfMemory> {
        let poisoned = |len| {
            let mut buffer = Buffer::zeroed(len)?;
            buffer.as_mut_slice::<u8>().fill(0xff);
            Ok(buffer)
        };
        let pool = ThreadPool::shared(threads);
        let scratch = (0..pool.threads).map(|_| poisoned(kernel.scratch_bytes())).collect::<Result<_, _>>()?;
        Ok(Self { kernel, operands, pool, scratch, shared: poisoned(kernel.shared_bytes())? })
    }

    /// Runs every phase of the kernel.
    ///
    /// # Errors
    /// When the kernel faults.
    pub fn run(&mut self) -> Result<(), Fault> {
        match self.pool.run(&Phases(self)) {
            Err(Halt::Fault { fault, .. }) => Err(fault),
            Ok(()) | Err(Halt::Cancelled) => Ok(()),
        }
    }
}

/// Private, so that safe code can't run a launch's tasks out of order.
struct Phases<'a>(&'a Launch<'a>);

impl ParallelFors for Phases<'_> {
    fn rounds(&self) -> usize {
        self.0.kernel.phases()
    }

    fn tasks(&self, round: usize) -> usize {
        self.0.kernel.tasks(round)
    }

    fn run(&self, phase: usize, index: usize, thread: usize) -> Result<(), Fault> {
        let Launch { kernel, operands, scratch, shared, .. } = self.0;
        let task = Task { phase, index, operands, scratch: scratch[thread].as_ptr(), shared: shared.as_ptr() };
        // SAFETY: `Launch::new` was promised the operands and sized the scratch, and the pool orders the tasks.
        unsafe { kernel.run(task) }
    }
}
