//! A team's worker threads, and how tasks reach them.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::job::Job;

/// The most tasks that a round can share out.
pub(super) const MAX_TASKS: usize = u32::MAX as usize;

/// Polls between offers of the core to other threads: some tens of microseconds.
const SPINS_PER_YIELD: u32 = 512;
/// How long a worker waits for the next run before it sleeps.
const PATIENCE_BETWEEN_RUNS: Duration = Duration::from_micros(500);
/// How long it waits for the next round of a run. That is sure to come, and a wake-up would delay it.
const PATIENCE_IN_RUN: Duration = Duration::from_millis(4);

/// A value with a pair of cache lines to itself, since lines are prefetched in pairs.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// The tasks of the current round that were dealt to one thread, and that nobody has started.
///
/// Whoever takes a task keeps the round from ending until it reports that task done. So `job` and `round` are read
/// after taking, and then belong to the task, however long the reader was away.
#[derive(Debug, Default)]
struct Share {
    /// The first task in the low half, and the end in the high half.
    range: AtomicU64,
    job: AtomicPtr<()>,
    round: AtomicUsize,
}

impl Share {
    fn is_empty(&self) -> bool {
        let range = self.range.load(Ordering::Relaxed);
        range as u32 == (range >> 32) as u32
    }

    /// Takes the first task for its owner, or the last for anyone else, so that each works on neighbours.
    fn take(&self, owner: bool) -> Option<usize> {
        let shorten = |range: u64| match range as u32 == (range >> 32) as u32 {
            true => None,
            false if owner => Some(range + 1),
            false => Some(range - (1 << 32)),
        };
        let range = self.range.fetch_update(Ordering::Acquire, Ordering::Relaxed, shorten).ok()?;
        Some(if owner { range as u32 as usize } else { (range >> 32) as usize - 1 })
    }
}

#[derive(Debug, Default)]
struct Sleeper {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

#[derive(Debug)]
pub(super) struct Crew {
    /// One for each thread. The first is the leader's.
    shares: Box<[Padded<Share>]>,
    sleepers: Box<[Sleeper]>,
    /// How many tasks the workers have finished, ever. It wraps.
    done: Padded<AtomicUsize>,
    led: Padded<AtomicBool>,
    forks: usize,
}

impl Crew {
    pub fn new(threads: usize) -> Self {
        Self {
            shares: (0..threads).map(|_| Padded::default()).collect(),
            sleepers: (0..threads).map(|_| Sleeper::default()).collect(),
            done: Padded::default(),
            led: Padded::default(),
            forks: forks::watch(),
        }
    }

    /// Whether the workers exist: a forked child inherits their memory, but not the threads.
    pub fn is_of_this_process(&self) -> bool {
        self.forks == forks::count()
    }

    /// Starts the workers. Where the system refuses a thread, the others take its share.
    pub fn start(&'static self) {
        let starting = Arc::new(());
        for me in 1..self.shares.len() {
            let token = Arc::clone(&starting);
            let spawned = thread::Builder::new().name(format!("frit-{me}")).spawn(move || {
                self.sleepers[me].thread.get_or_init(thread::current);
                drop(token);
                self.serve(me);
            });
            if spawned.is_err() {
                break;
            }
        }
        // A starting thread allocates, which must not spill over into a later run.
        wait_until(|| Arc::strong_count(&starting) == 1);
    }

    /// Reserves the workers, unless another run has them.
    pub fn try_lead(&'static self) -> Option<Lead> {
        let taken = self.led.0.load(Ordering::Relaxed) || self.led.0.swap(true, Ordering::Acquire);
        (!taken).then(|| Lead { crew: self, done: self.done.0.load(Ordering::Relaxed) })
    }

    /// Runs tasks of `owner`'s share on thread `me` while `keep_going` and any are left. Returns their number.
    fn drain(&self, owner: usize, me: usize, keep_going: impl Fn() -> bool) -> usize {
        let share = &self.shares[owner].0;
        let mut count = 0;
        while keep_going()
            && let Some(index) = share.take(owner == me)
        {
            // SAFETY: the leader keeps the job alive until this task is reported done, which happens after we return.
            let job = unsafe { &*share.job.load(Ordering::Relaxed).cast::<Job<'_>>() };
            job.run(share.round.load(Ordering::Relaxed), index, me);
            count += 1;
        }
        count
    }

    fn serve(&self, me: usize) -> ! {
        let threads = self.shares.len();
        loop {
            self.await_share(me);
            for owner in (me..threads).chain(0..me) {
                // Tasks in our own share, after it was empty, mean that the next round has begun.
                let count = self.drain(owner, me, || owner == me || self.shares[me].0.is_empty());
                if count > 0 {
                    self.done.0.fetch_add(count, Ordering::Release);
                }
            }
        }
    }

    fn await_share(&self, me: usize) {
        let (share, sleeper) = (&self.shares[me].0, &self.sleepers[me]);
        let mut idle_since = None;
        while !spin_until(|| !share.is_empty()) {
            let patience = if self.led.0.load(Ordering::Relaxed) { PATIENCE_IN_RUN } else { PATIENCE_BETWEEN_RUNS };
            if idle_since.get_or_insert_with(Instant::now).elapsed() < patience {
                thread::yield_now();
                continue;
            }
            sleeper.asleep.store(true, Ordering::Relaxed);
            // Pairs with the fence in `run_round`: either we see the share, or the leader sees the flag.
            fence(Ordering::SeqCst);
            if share.is_empty() {
                thread::park();
            }
            sleeper.asleep.store(false, Ordering::Relaxed);
            idle_since = None;
        }
    }
}

/// The sole right to deal tasks to a crew.
pub(super) struct Lead {
    crew: &'static Crew,
    /// What the crew's count of finished tasks is between rounds.
    done: usize,
}

impl Lead {
    /// Runs `tasks` tasks, from 1 to [`MAX_TASKS`], and returns when all are done.
    ///
    /// Once `keep_going` says no, which it must then keep to, the tasks that nobody has started are dropped.
    pub fn run_round(&mut self, job: &Job<'_>, round: usize, tasks: usize, keep_going: impl Fn() -> bool) {
        let crew = self.crew;
        let threads = crew.shares.len().min(tasks);
        let boundary = |thread: usize| super::share_start(thread, threads, tasks) as u64;
        for (thread, Padded(share)) in crew.shares[..threads].iter().enumerate().rev() {
            share.job.store(std::ptr::from_ref(job).cast_mut().cast(), Ordering::Relaxed);
            share.round.store(round, Ordering::Relaxed);
            share.range.store(boundary(thread) | boundary(thread + 1) << 32, Ordering::Release);
        }
        fence(Ordering::SeqCst);
        for sleeper in &crew.sleepers[1..threads] {
            if sleeper.asleep.load(Ordering::Relaxed)
                && sleeper.asleep.swap(false, Ordering::Relaxed)
                && let Some(thread) = sleeper.thread.get()
            {
                thread.unpark();
            }
        }

        self.done = self.done.wrapping_add(tasks);
        for owner in 0..threads {
            let ran = crew.drain(owner, 0, &keep_going);
            let share = &crew.shares[owner].0;
            let dropped = std::iter::from_fn(|| share.take(false)).count();
            self.done = self.done.wrapping_sub(ran + dropped);
        }
        wait_until(|| crew.done.0.load(Ordering::Acquire) == self.done);
    }
}

impl Drop for Lead {
    fn drop(&mut self) {
        self.crew.led.0.store(false, Ordering::Release);
    }
}

/// Polls `ready` for a short while, and says whether it came true.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..SPINS_PER_YIELD).any(|_| {
        ready() || {
            std::hint::spin_loop();
            false
        }
    })
}

/// Waits for something that another thread is about to do, offering it this core in case it has none.
fn wait_until(ready: impl Fn() -> bool) {
    while !spin_until(&ready) {
        thread::yield_now();
    }
}

/// Counts the forks between the first process and this one, which is cheaper than asking for the process's id.
mod forks {
    use super::{AtomicUsize, Ordering};

    static FORKS: AtomicUsize = AtomicUsize::new(0);

    pub fn count() -> usize {
        FORKS.load(Ordering::Relaxed)
    }

    /// Makes sure that the count changes in any later child, and returns it.
    pub fn watch() -> usize {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            // SAFETY: the handler only touches an atomic. Each crew adds one, so that no lock is needed here.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        count()
    }
}
