use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use super::*;

/// Parallel-fors of the given sizes, which check that tasks run once each, in order of rounds, and on distinct threads.
struct Checked {
    sizes: Vec<usize>,
    runs: Vec<Vec<AtomicUsize>>,
    busy: Vec<AtomicBool>,
    task: fn(usize, usize) -> Result<(), Fault>,
    cancel_after: Option<usize>,
}

impl Checked {
    fn new(sizes: Vec<usize>, threads: usize) -> Self {
        let runs = sizes.iter().map(|&size| (0..size).map(|_| AtomicUsize::new(0)).collect()).collect();
        let busy = (0..threads).map(|_| AtomicBool::new(false)).collect();
        Self { sizes, runs, busy, task: |_, _| Ok(()), cancel_after: None }
    }

    fn ran(&self, round: usize, times: usize) -> bool {
        self.runs[round].iter().all(|runs| runs.load(SeqCst) == times)
    }
}

impl ParallelFors for Checked {
    fn rounds(&self) -> usize {
        self.sizes.len()
    }

    fn tasks(&self, round: usize) -> usize {
        self.sizes[round]
    }

    fn run(&self, round: usize, index: usize, thread: usize) -> Result<(), Fault> {
        let outcome = (self.task)(round, index);
        assert!(!self.busy[thread].swap(true, SeqCst));
        assert!(round == 0 || self.ran(round - 1, 1));
        self.runs[round][index].fetch_add(1, SeqCst);
        self.busy[thread].store(false, SeqCst);
        outcome
    }

    fn cancelled(&self) -> bool {
        self.cancel_after.is_some_and(|round| self.ran(round, 1))
    }
}

fn check_many_rounds(threads: usize) {
    let work = Checked::new((0..2000).map(|round| round * 7 % 13).collect(), threads);
    assert_eq!(ThreadPool::shared(threads).run(&work), Ok(()));
    assert!((0..work.rounds()).all(|round| work.ran(round, 1)));
}

/// Whether two tasks that wait for each other both get a thread.
fn two_tasks_meet(pool: &ThreadPool) -> bool {
    let (arrived, met) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let deadline = Instant::now() + Duration::from_secs(30);
    pool.for_each(2, &|_| {
        arrived.fetch_add(1, SeqCst);
        while arrived.load(SeqCst) < 2 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(100));
        }
        met.fetch_add(usize::from(arrived.load(SeqCst) == 2), SeqCst);
    });
    met.into_inner() == 2
}

#[test]
fn every_task_runs_once_and_after_the_round_before() {
    [1, 2, 3, 8].into_iter().for_each(check_many_rounds);
}

#[test]
fn callers_share_a_team() {
    std::thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(|| check_many_rounds(2)))));
}

#[test]
fn a_task_may_start_a_run_of_its_own() {
    let (pool, count) = (ThreadPool::shared(3), AtomicUsize::new(0));
    pool.for_each(5, &|_| pool.for_each(4, &|_| _ = count.fetch_add(1, SeqCst)));
    assert_eq!(count.into_inner(), 20);
}

#[test]
fn the_first_fault_is_reported_and_ends_the_run() {
    for threads in [1, 2, 4] {
        let mut work = Checked::new(vec![9, 40, 9], threads);
        work.task = |round, index| match round == 1 && index >= 17 {
            true => Err(Fault::IndexOutOfRange { index: index as i64, bound: 17 }),
            false => Ok(()),
        };
        let fault = Fault::IndexOutOfRange { index: 17, bound: 17 };
        assert_eq!(ThreadPool::shared(threads).run(&work), Err(Halt::Fault { round: 1, fault }));
        assert!(work.ran(2, 0));
    }
}

#[test]
fn cancelling_stops_between_rounds() {
    let work = Checked { cancel_after: Some(1), ..Checked::new(vec![4, 4, 4], 2) };
    assert_eq!(ThreadPool::shared(2).run(&work), Err(Halt::Cancelled));
    assert!(work.ran(1, 1) && work.ran(2, 0));
}

#[test]
fn cancelling_cuts_a_long_round_short() {
    /// It is cancelled once a task has run. Until the leader hears so, the workers hold on to their first tasks.
    struct Long(AtomicUsize, AtomicBool);
    impl ParallelFors for Long {
        fn rounds(&self) -> usize {
            1
        }
        fn tasks(&self, _: usize) -> usize {
            100_000
        }
        fn run(&self, _: usize, _: usize, thread: usize) -> Result<(), Fault> {
            while thread > 0 && !self.1.load(SeqCst) {
                std::thread::yield_now();
            }
            self.0.fetch_add(usize::from(thread == 0), SeqCst);
            Ok(())
        }
        fn cancelled(&self) -> bool {
            self.1.store(self.0.load(SeqCst) > 0, SeqCst);
            self.1.load(SeqCst)
        }
    }
    for threads in [1, 3] {
        let work = Long(AtomicUsize::new(0), AtomicBool::new(false));
        assert_eq!(ThreadPool::shared(threads).run(&work), Err(Halt::Cancelled));
        assert!(work.0.into_inner() <= TASKS_PER_ASKING);
        check_many_rounds(threads);
    }
}

/// A team whose workers no other test takes.
fn private(threads: usize) -> ThreadPool {
    ThreadPool { threads, sets: 1, slots: Box::leak(Box::new(Slots::new())), older: None }
}

#[test]
fn teams_share_their_workers_until_the_last_lease_ends() {
    let first = private(2);
    let (slot, leases) = (first.slots, [first.lease(), first.lease()]);
    for threads in [2, 9, 3, 7, 2, 9, 2] {
        // The work checks that no thread beyond the team's own joins in.
        let work = Checked::new(vec![20; 50], threads);
        assert_eq!(ThreadPool { threads, ..first }.run(&work), Ok(()));
    }
    for lease in leases {
        assert_eq!(slot.count(), 8);
        drop(lease);
    }
    assert_eq!(slot.count(), 0);
    assert!(two_tasks_meet(&first));
}

#[test]
fn concurrent_runs_each_get_workers_as_far_as_the_cores_go() {
    let pool = &ThreadPool { sets: 3, ..private(2) };
    let (lease, started) = (pool.lease(), &AtomicUsize::new(0));
    // All six tasks must be under way at once.
    let meet = &|_| {
        let deadline = Instant::now() + Duration::from_secs(60);
        started.fetch_add(1, SeqCst);
        while started.load(SeqCst) < 6 {
            assert!(Instant::now() < deadline, "a run had no worker");
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| pool.for_each(2, meet))));
    assert_eq!(pool.slots.count(), 3);
    drop(lease);
    assert_eq!(pool.slots.count(), 0);
}

#[test]
fn a_panic_reaches_the_caller_and_frees_the_team() {
    let pool = &private(5);
    let run = || pool.for_each(50, &|index| assert!(index != 49, "the last task"));
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_err();
    assert_eq!(payload.downcast_ref::<&str>(), Some(&"the last task"));
    assert!(two_tasks_meet(pool));
}

#[test]
fn workers_flush_subnormals_when_their_leader_does() {
    let pool = &private(2);
    let zeros = || {
        let (zeros, both) = (AtomicUsize::new(0), std::sync::Barrier::new(2));
        pool.for_each(2, &|_| {
            both.wait();
            let half = std::hint::black_box(f32::MIN_POSITIVE) / 2.0;
            zeros.fetch_add((half.to_bits() == 0).into(), SeqCst);
        });
        zeros.into_inner()
    };
    assert_eq!([zeros(), crate::flushing_subnormals(zeros), zeros()], [0, 2, 0]);
}

#[test]
fn a_recording_has_every_task() {
    let work = Checked::new(vec![3, 0, 1], 1);
    let (outcome, rounds) = record_tasks(|| private(4).run(&work));
    assert!(outcome.is_ok() && work.ran(0, 1) && rounds.iter().map(|round| round.seconds.len()).eq([3, 0, 1]));
}

#[test]
fn sleeping_workers_are_woken() {
    let pool = &private(6);
    for _ in 0..3 {
        assert!(two_tasks_meet(pool));
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_gets_workers_of_its_own() {
    let pool = &private(7);
    assert!(two_tasks_meet(pool));
    let mut status = -1;
    // SAFETY: the child runs only the team, and leaves without unwinding into the test harness.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(i32::from(!two_tasks_meet(pool))),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}
