//! Times each task by itself, for a simulation of more cores than the machine has.

use std::cell::RefCell;
use std::time::Instant;

use super::{Halt, ParallelFors};

/// One round of a run.
#[derive(Clone, Debug)]
pub struct RecordedRound {
    /// See [`ParallelFors::describe`].
    pub description: String,
    /// What each task took.
    pub seconds: Vec<f64>,
}

thread_local! {
    static ROUNDS: RefCell<Option<Vec<RecordedRound>>> = const { RefCell::new(None) };
}

/// Does `work`, whose tasks all run on this thread, one after another.
pub fn record_tasks<T>(work: impl FnOnce() -> T) -> (T, Vec<RecordedRound>) {
    ROUNDS.set(Some(Vec::new()));
    (work(), ROUNDS.take().unwrap_or_default())
}

/// Runs `work`, if this thread is recording.
pub(super) fn run(work: &dyn ParallelFors) -> Option<Result<(), Halt>> {
    let mut rounds = ROUNDS.take()?;
    let outcome = (0..work.rounds()).try_for_each(|round| {
        let time = |index| {
            let start = Instant::now();
            work.run(round, index, 0).map(|()| start.elapsed().as_secs_f64())
        };
        let seconds = (0..work.tasks(round)).map(time).collect::<Result<_, _>>();
        let seconds = seconds.map_err(|fault| Halt::Fault { round, fault })?;
        rounds.push(RecordedRound { description: work.describe(round), seconds });
        Ok(())
    });
    ROUNDS.set(Some(rounds));
    Some(outcome)
}
