//! Speculation. A graph's ranks are fixed, so where a run decides one, the importer guesses and adds a guard.
//!
//! A wrong guess shows in one of two ways. Either the rest of the model can't be imported, and [`backtracking`] tries
//! another, or a run fails the guard, and the [search](super::guards::Search) imports again with the outcome that it saw.

use std::cell::RefCell;
use std::hash::{BuildHasher, Hash};

use frit_ir::{Check, Dim, ErrorKind, Relation, Result};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::onnx::context::{Context, Job};

/// How many other guesses are tried for one graph that fails to import.
const MAX_RETRIES: usize = 8;

/// A place in the model, which is the same in every import of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::onnx) struct Site(u64);

impl Site {
    /// A place inside this one.
    pub fn inside(self, part: impl Hash) -> Self {
        Self(FxBuildHasher.hash_one((self, part)))
    }
}

/// One guess, whose guard says that `guard.left` has the value that was taken.
#[derive(Clone, Debug)]
pub(in crate::onnx) struct Guess {
    pub site: Site,
    pub guard: Check,
    /// The candidates after the one that was taken.
    untried: Vec<i64>,
}

/// The guesses of one import.
#[derive(Default)]
pub(in crate::onnx) struct Guesses {
    /// In order, including those of attempts that were given up.
    pub made: RefCell<Vec<Guess>>,
    /// What to take in place of a first candidate that could not be imported.
    revised: RefCell<FxHashMap<Site, i64>>,
}

impl Context<'_> {
    /// The value to go on with for `outcome`, under a guard that says `otherwise` if it fails.
    ///
    /// It is the one that a run has shown, or else one of the `candidates`, of which the likeliest comes first. `part`
    /// tells the guesses of one node apart.
    pub fn guess(&mut self, part: usize, outcome: &Dim, candidates: &[i64], otherwise: &str) -> i64 {
        if let Some(known) = outcome.as_const() {
            return known;
        }
        // Every layer that asks the same of the inputs' lengths gets the same answer.
        let site =
            if outcome.depends_on_data() { self.call.site.inside(part) } else { Site::default().inside(outcome) };
        let (guesses, seen) = (&self.job.guesses, self.job.pins.outcomes.get(&site).copied());
        let taken = seen.or_else(|| guesses.revised.borrow().get(&site).copied()).unwrap_or(candidates[0]);
        let later = candidates.iter().copied().skip_while(|&candidate| candidate != taken).skip(1);
        let message = format!("{}: {otherwise}", self.call.label.as_deref().unwrap_or_default()).into();
        let guard = Check { left: outcome.clone(), relation: Relation::Equal, right: taken.into(), message };
        self.graph.add_check(guard.clone());
        guesses.made.borrow_mut().push(Guess { site, guard, untried: later.filter(|_| seen.is_none()).collect() });
        taken
    }
}

/// Builds a graph with `attempt`. If that fails, it is built again with other guesses, the latest first.
///
/// A change is kept if it gets further. The guards make any outcome sound, so giving up costs only a specialization.
pub(in crate::onnx) fn backtracking<T>(job: &Job, attempt: &mut dyn FnMut() -> Result<T>) -> Result<T> {
    let Guesses { made, revised } = &job.guesses;
    let mut run = || {
        let (first, budget) = (made.borrow().len(), job.budget.get());
        let result = attempt();
        (result, made.borrow()[first..].to_vec(), budget - job.budget.get())
    };
    let needs = job.needs.borrow().clone();
    let (result, mut open, mut furthest) = run();
    let error = match result {
        // A node that asks to be told more about the inputs has not failed yet.
        Err(error) if error.kind() != ErrorKind::Cancelled && *job.needs.borrow() == needs => error,
        result => return result,
    };
    for _ in 0..MAX_RETRIES {
        open.retain(|guess| !guess.untried.is_empty());
        let Some(guess) = open.last_mut() else { break };
        let (site, before) = (guess.site, revised.borrow_mut().insert(guess.site, guess.untried.remove(0)));
        match run() {
            (Err(error), ..) if error.kind() == ErrorKind::Cancelled => return Err(error),
            (Err(_), later, nodes) if nodes > furthest => (open, furthest) = (later, nodes),
            (Err(_), ..) => match before {
                Some(before) => _ = revised.borrow_mut().insert(site, before),
                None => _ = revised.borrow_mut().remove(&site),
            },
            (done, ..) => return done,
        }
    }
    Err(error)
}
