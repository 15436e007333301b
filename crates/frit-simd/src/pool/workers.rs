//! The process's worker threads, and how tasks reach them.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering, fence};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::job::Job;

/// The bits of a task's number.
const TASK_BITS: u32 = 24;
/// The most tasks that a round can share out.
pub(super) const MAX_TASKS: usize = (1 << TASK_BITS) - 1;
/// The most threads that can share them.
pub(super) const MAX_THREADS: usize = u16::MAX as usize;
/// The most runs that can have workers at once.
const MAX_SETS: usize = 64;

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
    /// From the low bits up: the first task, the end, and the number of threads that may take any. A worker that is late
    /// from a run with more threads must not join this one.
    range: AtomicU64,
    job: AtomicPtr<()>,
    round: AtomicUsize,
}

impl Share {
    fn pack(tasks: Range<usize>, threads: usize) -> u64 {
        tasks.start as u64 | (tasks.end as u64) << TASK_BITS | (threads as u64) << (2 * TASK_BITS)
    }

    fn unpack(range: u64) -> (Range<usize>, usize) {
        (range as usize & MAX_TASKS..(range >> TASK_BITS) as usize & MAX_TASKS, (range >> (2 * TASK_BITS)) as usize)
    }

    fn is_empty(&self) -> bool {
        Self::unpack(self.range.load(Ordering::Relaxed)).0.is_empty()
    }

    /// Gives thread `me` the first task if it is the owner, or else the last, so that each works on neighbors.
    fn take(&self, me: usize, owner: bool) -> Option<usize> {
        let shorten = |range: u64| match Self::unpack(range) {
            (tasks, threads) if tasks.is_empty() || me >= threads => None,
            _ if owner => Some(range + 1),
            _ => Some(range - (1 << TASK_BITS)),
        };
        let (tasks, _) = Self::unpack(self.range.fetch_update(Ordering::Acquire, Ordering::Relaxed, shorten).ok()?);
        Some(if owner { tasks.start } else { tasks.end - 1 })
    }
}

#[derive(Debug, Default)]
struct Sleeper {
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

#[derive(Debug)]
struct Shared {
    /// One for each thread. The first is the leader's.
    shares: Box<[Padded<Share>]>,
    sleepers: Box<[Sleeper]>,
    /// How many tasks the workers have finished, ever. It wraps.
    done: Padded<AtomicUsize>,
    led: Padded<AtomicBool>,
    stopped: AtomicBool,
}

/// A running set of workers, which stops when this is dropped.
struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    /// The process that they run in, as [`forks::count`] numbers it.
    forks: usize,
}

impl Workers {
    /// Starts a worker for each of `threads` but the first. Where the system refuses one, the others take its share.
    fn start(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            shares: (0..threads).map(|_| Padded::default()).collect(),
            sleepers: (0..threads).map(|_| Sleeper::default()).collect(),
            done: Padded::default(),
            led: Padded::default(),
            stopped: AtomicBool::new(false),
        });
        let starting = Arc::new(());
        let spawn = |me: usize| {
            let (shared, token) = (Arc::clone(&shared), Arc::clone(&starting));
            thread::Builder::new().name(format!("frit-{me}")).spawn(move || {
                shared.sleepers[me].thread.get_or_init(thread::current);
                drop(token);
                shared.serve(me);
            })
        };
        let handles = (1..threads).map_while(|me| spawn(me).ok()).collect();
        // A starting thread allocates, which must not spill over into a later run.
        wait_until(|| Arc::strong_count(&starting) == 1);
        Self { shared, handles, forks: forks::count() }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        let handles = std::mem::take(&mut self.handles);
        // A forked child inherits the workers' memory, but not the threads.
        if self.forks != forks::count() {
            return std::mem::forget(handles);
        }
        self.shared.stopped.store(true, Ordering::Relaxed);
        handles.iter().for_each(|handle| handle.thread().unpark());
        handles.into_iter().for_each(|handle| drop(handle.join()));
    }
}

/// The sets of workers, of which each concurrent run takes one.
#[derive(Debug)]
pub(super) struct Slots {
    slots: [Slot; MAX_SETS],
    leases: AtomicUsize,
}

impl Slots {
    pub const fn new() -> Self {
        let slots = [const { Slot { workers: AtomicPtr::new(std::ptr::null_mut()) } }; MAX_SETS];
        Self { slots, leases: AtomicUsize::new(0) }
    }

    /// Reserves one of the first `sets` sets for `threads` threads. Nothing if other runs have them all.
    pub fn try_lead(&self, sets: usize, threads: usize) -> Option<Lead<'_>> {
        self.slots.iter().take(sets).find_map(|slot| slot.try_lead(threads))
    }

    pub fn lease(&'static self) -> Lease {
        self.leases.fetch_add(1, Ordering::Relaxed);
        Lease(self)
    }

    /// The number of workers, which no run may have.
    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.slots.iter().map(Slot::count).sum()
    }
}

/// Where a set of workers is kept between runs. It has no lock, because a fork could copy one while it is held.
#[derive(Debug)]
struct Slot {
    /// Null, or from `Box::into_raw`. While a thread has taken them, an odd number that names its process.
    workers: AtomicPtr<Workers>,
}

impl Slot {
    /// The workers if there are any, unless another thread has taken them. The caller must then fill the slot again.
    fn take(&self) -> Option<Option<Box<Workers>>> {
        let taken = std::ptr::without_provenance_mut(forks::count() << 1 | 1);
        if self.workers.load(Ordering::Relaxed) == taken {
            return None;
        }
        match self.workers.swap(taken, Ordering::Acquire) {
            found if found == taken => None,
            found if found.is_null() || found.addr() % 2 == 1 => Some(None),
            // SAFETY: it comes from `Box::into_raw`, and the swap gave it to this thread alone.
            found => Some(Some(unsafe { Box::from_raw(found) })),
        }
    }

    /// Reserves workers for `threads` threads, and starts them if there are too few. Nothing if another run has them.
    fn try_lead(&self, threads: usize) -> Option<Lead<'_>> {
        let suits = |workers: &Workers| workers.forks == forks::count() && workers.shared.shares.len() >= threads;
        let workers = self.take()?.filter(|workers| suits(workers));
        let workers = workers.unwrap_or_else(|| Box::new(Workers::start(threads)));
        workers.shared.led.0.store(true, Ordering::Relaxed);
        let done = workers.shared.done.0.load(Ordering::Relaxed);
        Some(Lead { slot: self, workers: ManuallyDrop::new(workers), threads, done })
    }

    #[cfg(test)]
    fn count(&self) -> usize {
        let Some(workers) = self.take().unwrap() else {
            self.workers.store(std::ptr::null_mut(), Ordering::Release);
            return 0;
        };
        let count = workers.handles.len();
        self.workers.store(Box::into_raw(workers), Ordering::Release);
        count
    }
}

/// Held by whatever will run on the workers. They stop when the last of these is dropped.
#[derive(Debug)]
pub struct Lease(&'static Slots);

impl Drop for Lease {
    fn drop(&mut self) {
        let is_last = self.0.leases.fetch_sub(1, Ordering::AcqRel) == 1;
        for slot in self.0.slots.iter().filter(|_| is_last) {
            if let Some(workers) = slot.take() {
                slot.workers.store(std::ptr::null_mut(), Ordering::Release);
                drop(workers);
            }
        }
    }
}

impl Shared {
    /// Runs tasks of `owner`'s share on thread `me` while `keep_going` and any are left. Returns their number.
    fn drain(&self, owner: usize, me: usize, keep_going: impl Fn() -> bool) -> usize {
        let share = &self.shares[owner].0;
        let mut count = 0;
        while keep_going()
            && let Some(index) = share.take(me, owner == me)
        {
            // SAFETY: the leader keeps the job alive until this task is reported done, which happens after we return.
            let job = unsafe { &*share.job.load(Ordering::Relaxed).cast::<Job<'_>>() };
            job.run(share.round.load(Ordering::Relaxed), index, me);
            count += 1;
        }
        count
    }

    fn serve(&self, me: usize) {
        while let Some(threads) = self.await_share(me) {
            for owner in (me..threads).chain(0..me) {
                // Tasks in our own share, after it was empty, mean that the next round has begun.
                let count = self.drain(owner, me, || owner == me || self.shares[me].0.is_empty());
                if count > 0 {
                    self.done.0.fetch_add(count, Ordering::Release);
                }
            }
        }
    }

    /// Waits for tasks, and gives the number of threads that share their round. Nothing if the workers stop first.
    fn await_share(&self, me: usize) -> Option<usize> {
        let (share, sleeper) = (&self.shares[me].0, &self.sleepers[me]);
        let mut idle_since = None;
        while !spin_until(|| !share.is_empty()) {
            if self.stopped.load(Ordering::Relaxed) {
                return None;
            }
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
        Some(Share::unpack(share.range.load(Ordering::Relaxed)).1)
    }
}

/// The sole right to deal tasks to a set of workers.
pub(super) struct Lead<'a> {
    slot: &'a Slot,
    workers: ManuallyDrop<Box<Workers>>,
    /// The most threads of a round. The set may have more.
    threads: usize,
    /// What the workers' count of finished tasks is between rounds.
    done: usize,
}

impl Lead<'_> {
    /// Runs `tasks` tasks, from 1 to [`MAX_TASKS`], and returns when all are done.
    ///
    /// Once `keep_going` says no, which it must then keep to, the tasks that nobody has started are dropped.
    pub fn run_round(&mut self, job: &Job<'_>, round: usize, tasks: usize, keep_going: impl Fn() -> bool) {
        let (shared, threads) = (&*self.workers.shared, self.threads.min(tasks));
        let boundary = |thread: usize| super::share_start(thread, threads, tasks);
        for (thread, Padded(share)) in shared.shares[..threads].iter().enumerate().rev() {
            share.job.store(std::ptr::from_ref(job).cast_mut().cast(), Ordering::Relaxed);
            share.round.store(round, Ordering::Relaxed);
            share.range.store(Share::pack(boundary(thread)..boundary(thread + 1), threads), Ordering::Release);
        }
        fence(Ordering::SeqCst);
        for sleeper in &shared.sleepers[1..threads] {
            if sleeper.asleep.load(Ordering::Relaxed)
                && sleeper.asleep.swap(false, Ordering::Relaxed)
                && let Some(thread) = sleeper.thread.get()
            {
                thread.unpark();
            }
        }

        self.done = self.done.wrapping_add(tasks);
        for owner in 0..threads {
            let ran = shared.drain(owner, 0, &keep_going);
            let share = &shared.shares[owner].0;
            let dropped = std::iter::from_fn(|| share.take(0, false)).count();
            self.done = self.done.wrapping_sub(ran + dropped);
        }
        wait_until(|| shared.done.0.load(Ordering::Acquire) == self.done);
    }
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        self.workers.shared.led.0.store(false, Ordering::Relaxed);
        // SAFETY: the field is not used again.
        let workers = unsafe { ManuallyDrop::take(&mut self.workers) };
        self.slot.workers.store(Box::into_raw(workers), Ordering::Release);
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
    use super::{AtomicBool, AtomicUsize, Ordering};

    static FORKS: AtomicUsize = AtomicUsize::new(0);

    /// The count, which is higher in any child that is forked after this call.
    pub fn count() -> usize {
        static IS_WATCHED: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHED.load(Ordering::Acquire) {
            #[cfg(unix)]
            {
                extern "C" fn in_child() {
                    FORKS.fetch_add(1, Ordering::Relaxed);
                }
                // SAFETY: the handler only touches an atomic. It does no harm if two threads each add one.
                unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            }
            IS_WATCHED.store(true, Ordering::Release);
        }
        FORKS.load(Ordering::Relaxed)
    }
}
