//! Control flow. A *strand* is some threads that go through a kernel in step, and that can stop to wait for others.
//!
//! A workgroup is one strand, unless its warpgroups have their own roles and meet at mbarriers.

use frit_ir::{Result, bail, ensure};

use super::group::Group;
use crate::lang::{Instruction, Statement, Term, WARPGROUP};

struct Strand<'a> {
    active: Vec<usize>,
    /// The open blocks, outermost first.
    frames: Vec<Frame<'a>>,
    threads: usize,
    is_at_barrier: bool,
}

struct Frame<'a> {
    rest: &'a [Statement],
    /// The branch or the loop that it is the body of.
    owner: Option<&'a Statement>,
    /// The threads that skip the branch, or that entered the loop.
    outside: Vec<usize>,
}

pub fn run(group: &mut Group<'_>) -> Result<()> {
    let (kernel, all) = (group.kernel, Vec::from_iter(0..group.kernel.threads()));
    let strand = |threads: &[usize]| Strand {
        active: threads.to_vec(),
        frames: vec![Frame { rest: &kernel.body, owner: None, outside: Vec::new() }],
        threads: threads.len(),
        is_at_barrier: false,
    };
    let size = if kernel.interface.tensors.is_empty() { all.len() } else { WARPGROUP };
    let mut strands: Vec<_> = all.chunks(size).map(strand).collect();
    'turns: while strands.iter().any(|strand| !strand.frames.is_empty()) {
        // The first that can go on does, so that it gets as far ahead of the others as the kernel lets it.
        for strand in &mut strands {
            if strand.advance(group)? {
                continue 'turns;
            }
        }
        if !strands.iter().all(|strand| strand.is_at_barrier) {
            bail!(Device, "a workgroup is deadlocked");
        }
        strands.iter_mut().for_each(|strand| strand.is_at_barrier = false);
        group.shared.barriers += 1;
    }
    Ok(())
}

impl<'a> Strand<'a> {
    /// Runs until it has to wait, or may have let another go on. Gives whether it did anything.
    fn advance(&mut self, group: &mut Group<'a>) -> Result<bool> {
        let mut has_moved = false;
        while let (false, Some(frame)) = (self.is_at_barrier, self.frames.last_mut()) {
            let Some((statement, rest)) = frame.rest.split_first().filter(|_| !self.active.is_empty()) else {
                self.end_block(group);
                has_moved = true;
                continue;
            };
            if let Statement::Native { instruction: Instruction::AwaitPhase, args, .. } = statement
                && !group.is_phase_over(args, &self.active)?
            {
                break;
            }
            (frame.rest, has_moved) = (rest, true);
            self.execute(group, statement)?;
            if matches!(statement, Statement::Native { instruction: Instruction::Arrive, .. }) {
                break;
            }
        }
        Ok(has_moved)
    }

    fn execute(&mut self, group: &mut Group<'a>, statement: &'a Statement) -> Result<()> {
        let active = &mut self.active;
        match statement {
            Statement::If { condition, then } => {
                let outside;
                (*active, outside) = active.iter().partition(|&&thread| group.get(*condition, thread) != 0);
                self.frames.push(Frame { rest: then, owner: Some(statement), outside });
            }
            Statement::For { counter, start, end, body, .. } => {
                self.frames.push(Frame { rest: body, owner: Some(statement), outside: active.clone() });
                active.iter().for_each(|&thread| group.set(*counter, thread, group.get(*start, thread)));
                active.retain(|&thread| group.get(*start, thread) < group.get(*end, thread));
            }
            Statement::Break => active.clear(),
            Statement::Return => active.drain(..).for_each(|thread| group.has_returned[thread] = true),
            Statement::Barrier => {
                ensure!(active.len() == self.threads, Device, "some threads miss a barrier");
                self.is_at_barrier = true;
            }
            &Statement::Cooperate(fragment, operation) => group.cooperate(fragment, operation, active)?,
            Statement::Native { instruction, results, updated, args } => {
                group.native(*instruction, &[&results[..], updated].concat(), args, active)?;
            }
            _ => active.iter().try_for_each(|&thread| group.alone(statement, thread))?,
        }
        Ok(())
    }

    fn end_block(&mut self, group: &mut Group<'a>) {
        let (Some(mut frame), active) = (self.frames.pop(), &mut self.active) else { return };
        let Some(Statement::For { counter, end, step, body, .. }) = frame.owner else {
            active.append(&mut frame.outside);
            return active.sort_unstable();
        };
        active.retain(|&thread| {
            let next = (group.get(Term::Local(*counter), thread) + group.get(*step, thread)) & u64::from(u32::MAX);
            group.set(*counter, thread, next);
            next < group.get(*end, thread)
        });
        if active.is_empty() {
            active.extend(frame.outside.into_iter().filter(|&thread| !group.has_returned[thread]));
        } else {
            self.frames.push(Frame { rest: body, ..frame });
        }
    }
}
