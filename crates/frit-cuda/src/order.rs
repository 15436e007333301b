//! Finds which launches must wait for which, so that the others can run side by side.
//!
//! It looks only at the bytes that each may touch. Where the arena gives a dead buffer's place to a new one, the writer
//! therefore waits for the old one's readers, on whatever branch they are.

use std::ops::Range;

/// Launches are compared in runs of this many. The first of each follows all before it, and precedes all after it.
const RUN: usize = u64::BITS as usize;

/// Addresses that a launch reads, and perhaps writes.
pub struct Access {
    pub bytes: Range<u64>,
    pub writes: bool,
}

fn conflict(earlier: &[Access], later: &[Access]) -> bool {
    let overlap = |a: &Access, b: &Access| a.bytes.start < b.bytes.end && b.bytes.start < a.bytes.end;
    earlier.iter().any(|a| later.iter().any(|b| (a.writes || b.writes) && overlap(a, b)))
}

/// For each launch, the earlier ones that it must wait for, without those that these wait for themselves.
pub fn predecessors(launches: &[Vec<Access>]) -> Vec<Vec<usize>> {
    let (mut predecessors, mut loose_ends) = (Vec::new(), Vec::new());
    for (run, start) in launches.chunks(RUN).zip((0..).step_by(RUN)) {
        predecessors.push(std::mem::replace(&mut loose_ends, vec![start]));
        // For each launch of the run, a bit for itself and for all that have ended when it runs.
        let mut ancestors = vec![1u64];
        for (position, accesses) in run.iter().enumerate().skip(1) {
            let (mut own, mut direct) = (1 << position, Vec::new());
            for earlier in (0..position).rev() {
                if own & 1 << earlier == 0 && (earlier == 0 || conflict(&run[earlier], accesses)) {
                    own |= ancestors[earlier];
                    direct.push(start + earlier);
                }
            }
            loose_ends.retain(|end| !direct.contains(end));
            loose_ends.push(start + position);
            ancestors.push(own);
            predecessors.push(direct);
        }
    }
    predecessors
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launch(reads: &[u64], written: u64) -> Vec<Access> {
        let access = |buffer: u64, writes| Access { bytes: 16 * buffer..16 * buffer + 16, writes };
        reads.iter().map(|&buffer| access(buffer, false)).chain([access(written, true)]).collect()
    }

    #[test]
    fn branches_part_and_join_and_reused_memory_waits_for_its_readers() {
        let launches = [launch(&[], 0), launch(&[0], 1), launch(&[0], 2), launch(&[1], 3), launch(&[3], 0)];
        assert_eq!(predecessors(&launches), [vec![], vec![0], vec![0], vec![1], vec![3, 2]]);
    }

    #[test]
    fn every_conflict_is_ordered_across_runs() {
        let launches: Vec<_> = (0..200).map(|at| launch(&[at * 7 % 31, at * at % 53], at * 11 % 47)).collect();
        let mut follows = vec![vec![false; launches.len()]; launches.len()];
        for (later, direct) in predecessors(&launches).into_iter().enumerate() {
            for earlier in 0..later {
                follows[later][earlier] = direct.iter().any(|&other| other == earlier || follows[other][earlier]);
                assert!(follows[later][earlier] || !conflict(&launches[earlier], &launches[later]));
            }
        }
    }
}
