//! Dynamic batching with no timer: a thread runs whatever has queued up while it was busy, so a lone job never waits.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use frit::Result;
use tokio::sync::oneshot;

use crate::failure::{Answer, Failure};

/// Work of which several jobs may be done in one run.
pub trait Work: Send + 'static {
    type Input: Send;
    type Output: Send;

    /// The share of a full batch that a job is.
    fn share(&self, input: &Self::Input) -> f64;

    /// Whether two jobs may be in one batch.
    fn joins(&self, first: &Self::Input, other: &Self::Input) -> bool;

    /// An output for each input.
    fn run(&mut self, inputs: &[&Self::Input]) -> Result<Vec<Self::Output>>;
}

type Job<W> = (<W as Work>::Input, oneshot::Sender<Answer<<W as Work>::Output>>);

pub struct Batcher<W: Work>(mpsc::Sender<Job<W>>);

impl<W: Work> Clone for Batcher<W> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<W: Work> Batcher<W> {
    pub fn start(mut work: W) -> Result<Self> {
        let (sender, jobs) = mpsc::channel();
        crate::spawn("batcher", move || {
            let mut waiting = VecDeque::<Job<W>>::new();
            while !waiting.is_empty() || jobs.recv().map(|job| waiting.push_back(job)).is_ok() {
                waiting.extend(jobs.try_iter());
                waiting.retain(|(_, reply)| !reply.is_closed());
                let batch = take_batch(&work, &mut waiting);
                answer(&mut work, batch);
            }
        })?;
        Ok(Self(sender))
    }

    /// Dropping the future withdraws the job.
    pub async fn run(&self, input: W::Input) -> Answer<W::Output> {
        let (reply, outcome) = oneshot::channel();
        self.0.send((input, reply)).map_err(|_| Failure::lost())?;
        outcome.await.unwrap_or_else(|_| Err(Failure::lost()))
    }
}

/// The oldest job, and those that fit with it.
fn take_batch<W: Work>(work: &W, waiting: &mut VecDeque<Job<W>>) -> Vec<Job<W>> {
    let (mut batch, mut filled) = (Vec::<Job<W>>::new(), 0.0);
    for job in std::mem::take(waiting) {
        let share = work.share(&job.0);
        if batch.first().is_none_or(|first| filled + share <= 1.0 && work.joins(&first.0, &job.0)) {
            filled += share;
            batch.push(job);
        } else {
            waiting.push_back(job);
        }
    }
    batch
}

/// A batch that fails is halved, until only the jobs that are to blame fail.
fn answer<W: Work>(work: &mut W, mut batch: Vec<Job<W>>) {
    if batch.is_empty() {
        return;
    }
    let outcome = catch_unwind(AssertUnwindSafe(|| work.run(&Vec::from_iter(batch.iter().map(|job| &job.0)))));
    match outcome.map_or_else(|_| Err(Failure::lost()), |outputs| Ok(outputs?)) {
        Ok(outputs) => batch.into_iter().zip(outputs).for_each(|((_, reply), output)| _ = reply.send(Ok(output))),
        Err(failure) if batch.len() == 1 => _ = batch.swap_remove(0).1.send(Err(failure)),
        Err(_) => [batch.split_off(batch.len() / 2), batch].into_iter().rev().for_each(|half| answer(work, half)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It divides 60 by numbers, up to four at a time and the odd apart from the even. It fails on 0, and panics on 8.
    struct Dividing;

    impl Work for Dividing {
        type Input = u32;
        type Output = u32;

        fn share(&self, _: &u32) -> f64 {
            0.25
        }

        fn joins(&self, first: &u32, other: &u32) -> bool {
            first % 2 == other % 2
        }

        fn run(&mut self, inputs: &[&u32]) -> Result<Vec<u32>> {
            assert!(!inputs.contains(&&8));
            inputs
                .iter()
                .map(|&&input| 60u32.checked_div(input).ok_or_else(|| frit::Error::new(frit::ErrorKind::Input, "zero")))
                .collect()
        }
    }

    #[test]
    fn a_bad_job_fails_alone() {
        let job = |input| {
            let (reply, outcome) = oneshot::channel();
            ((input, reply), outcome)
        };
        let (mut waiting, outcomes): (VecDeque<_>, Vec<_>) = [2, 3, 0, 8, 4, 6].into_iter().map(job).unzip();
        let batch = take_batch(&Dividing, &mut waiting);
        answer(&mut Dividing, batch);
        let found = outcomes
            .into_iter()
            .map(|mut outcome| outcome.try_recv().ok().map(|answer| answer.map_err(|failure| failure.status.as_u16())));
        assert_eq!(Vec::from_iter(found), [Some(Ok(30)), None, Some(Err(400)), Some(Err(500)), Some(Ok(15)), None]);
    }
}
