//! Autotuning: picks among the candidates that a template offers for a step, by timing them on the device.
//!
//! The first run that needs a choice times the candidates on its own operands, and the kernel cache keeps the result.
//! Open sizes count by their next power of two, so most new sizes find a choice that has been made.

use std::time::{Duration, Instant};

use frit_compiler::Step;
use frit_ir::{Dim, ErrorKind, Result, Signature, Sizes, error};

use super::unique_steps::UniqueStep;
use crate::driver::{Command, Handle};
use crate::kernels::{Candidate, Kernels};
use crate::{Driver, Gpu};

/// One sample should take about this long, so that the wait at its end does not hide a difference.
const SAMPLE: Duration = Duration::from_micros(250);
const MOST_REPEATS: u32 = 24;
const ROUNDS: usize = 3;

/// A candidate whose sample takes this many times as long as the best gets no other.
const HOPELESS: f64 = 1.5;

/// A later candidate must take less than this share of an earlier one's time, or noise would decide between equals.
const MARGIN: f64 = 0.98;

/// Which of a step's candidates runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    /// The one that is fastest on the device.
    Fastest,
    /// The one that the template expects to be fastest. No other is made.
    First,
    /// The one at this position, or else the last. This lets tests reach them all.
    Nth(usize),
}

#[derive(Clone, Copy)]
pub enum Decision {
    /// The alternative at this position.
    Take(usize),
    /// They must be timed, and the result kept under this key.
    Time(Signature),
}

/// Each way to run a step at these sizes, as the positions of its launches. The template's own pick is first.
pub fn alternatives(kernels: &Kernels, sizes: &Sizes) -> Result<Vec<Vec<usize>>> {
    let mut enabled = Vec::new();
    'launches: for (position, launch) in kernels.launches.iter().enumerate() {
        for (low, high) in &launch.conditions {
            if sizes.value(low)? > sizes.value(high)? {
                continue 'launches;
            }
        }
        enabled.push((position, &launch.candidates[..]));
    }
    Ok(combinations(&enabled))
}

/// Each launch comes with the candidates that it belongs to and that are still open, outermost first.
fn combinations(launches: &[(usize, &[Candidate])]) -> Vec<Vec<usize>> {
    let outermost = || launches.iter().filter_map(|(_, candidates)| candidates.first().copied());
    let Some(Candidate { offer, .. }) = outermost().next() else {
        return vec![launches.iter().map(|&(position, _)| position).collect()];
    };
    let mut offered: Vec<_> = outermost().filter(|candidate| candidate.offer == offer).collect();
    offered.dedup();
    let with = |taken: Candidate| {
        let remaining = launches.iter().filter_map(|&(position, candidates)| match candidates {
            [first, inner @ ..] if first.offer == offer => (*first == taken).then_some((position, inner)),
            _ => Some((position, candidates)),
        });
        combinations(&remaining.collect::<Vec<_>>())
    };
    offered.into_iter().flat_map(with).collect()
}

/// Which of the `alternatives` to take, of which there is at least one.
pub fn decide(
    gpu: &Gpu,
    selection: Selection,
    (unique, step): (&UniqueStep, &Step),
    alternatives: &[Vec<usize>],
    sizes: &Sizes,
) -> Result<Decision> {
    let last = alternatives.len() - 1;
    if let Selection::Nth(index) = selection {
        return Ok(Decision::Take(index.min(last)));
    }
    // A step that writes over its input cannot be run again.
    if last == 0 || selection == Selection::First || step.overwrites.is_some() {
        return Ok(Decision::Take(0));
    }
    let bucket = |dim: &Dim| dim.as_usize().map_or_else(|| sizes.length(dim).map(usize::next_power_of_two), Ok);
    let lengths = step.views().flat_map(|view| &view.shape).map(bucket).collect::<Result<Vec<_>>>()?;
    let key = Signature::of(&(unique.signature, alternatives, lengths));
    Ok(gpu.cache().choice(key).map_or(Decision::Time(key), |known| Decision::Take(known.min(last))))
}

/// The position of the fastest of `count` candidates. `commands` gives those of a candidate, for one of its repeats.
///
/// Each is timed as a run would launch it: in a recording, behind other launches. One that fails is left out.
///
/// # Safety
/// As for [`Driver::launch`].
pub unsafe fn fastest(
    driver: &dyn Driver,
    count: usize,
    commands: impl Fn(usize, usize) -> Result<Vec<Command>>,
) -> Result<usize> {
    let time = |queue: &dyn Fn() -> Result<()>| {
        let start = Instant::now();
        queue().and_then(|()| driver.synchronize()).map(|()| start.elapsed())
    };
    // SAFETY: each command's kernel stays inside its ranges.
    let launch = |commands: &[Command]| time(&|| unsafe { driver.launch(commands) });
    // SAFETY: the recording's kernels stay inside their ranges, which live until the wait.
    let replay = |recording: &Handle| time(&|| unsafe { driver.replay(recording) });

    // A first launch may load code, or find that a library has nothing for these sizes.
    let (mut entrants, mut briefest) = (Vec::new(), SAMPLE);
    for candidate in 0..count {
        let once = commands(candidate, 0)?;
        match launch(&once) {
            Err(error) if error.kind() == ErrorKind::Unsupported => continue,
            // After a fault in a kernel, nothing else runs either.
            Err(error) if driver.synchronize().is_ok() => {
                tracing::warn!("{error}; another candidate runs instead");
                continue;
            }
            outcome => briefest = briefest.min(outcome?),
        }
        briefest = briefest.min(launch(&once)?);
        entrants.push(candidate);
    }
    let repeats = (SAMPLE.div_duration_f64(briefest) as u32).clamp(1, MOST_REPEATS) as usize;
    let (first, mut recorded) = (entrants.first().copied(), Vec::new());
    for candidate in entrants {
        let repeated = (0..repeats).map(|repeat| commands(candidate, repeat)).collect::<Result<Vec<_>>>()?;
        match driver.record(&repeated.concat()) {
            Ok(recording) => recorded.push((candidate, recording, Duration::MAX)),
            Err(error) => tracing::warn!("{error}; that candidate is not timed"),
        }
    }

    // They take turns, since the GPU's clock may still be rising. A recording's first replay also uploads it.
    let mut best = Duration::MAX;
    for round in 0..=ROUNDS {
        for (_, recording, least) in &mut recorded {
            if round < 2 || least.div_duration_f64(best) < HOPELESS {
                *least = replay(recording)?.min(*least);
                best = best.min(*least);
            }
        }
    }
    let times: Vec<_> = recorded.iter().map(|(candidate, _, least)| (*candidate, *least / repeats as u32)).collect();
    tracing::debug!("a step's candidates take {times:?}");
    let winner = times.into_iter().reduce(|held, next| if next.1 < held.1.mul_f64(MARGIN) { next } else { held });
    winner.map(|(candidate, _)| candidate).or(first).ok_or_else(|| error!(Internal, "none of a step's candidates runs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_and_successive_offers_combine_in_order() {
        let of = |offer, index| Candidate { offer, index };
        let paths = [
            vec![],
            vec![of(0, 0), of(1, 0)],
            vec![of(0, 0), of(1, 2)],
            vec![of(0, 1)],
            vec![of(2, 0)],
            vec![of(2, 1)],
        ];
        let launches: Vec<_> = paths.iter().map(Vec::as_slice).enumerate().collect();
        assert_eq!(combinations(&launches), [[0, 1, 4], [0, 1, 5], [0, 2, 4], [0, 2, 5], [0, 3, 4], [0, 3, 5]]);
    }
}
