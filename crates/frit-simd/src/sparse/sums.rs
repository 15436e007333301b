//! Sums each message over its last axis: SDDMM, and the scores of graph attention.

use frit_ir::Result;

use super::messages::{MessageSpec, Messages, Terms, Use, Window};
use crate::axes::Split;
use crate::simd::prefetch;
use crate::{Fault, Isa, Kernel, Simd, Task, dispatch};

/// `out[entry][group] = Σ message[entry][group][..]`.
#[derive(Debug)]
pub struct MessageSums {
    messages: Messages,
    split: Split,
}

impl MessageSums {
    /// The operands are the message's inputs, and the dense `f32` output.
    ///
    /// # Errors
    /// When the message keeps too many values alive.
    pub fn new(isa: Isa, message: MessageSpec<'_>, threads: usize) -> Result<Self> {
        let messages = Messages::new(isa, message, Use::Dotted)?;
        Ok(Self { split: Split::new(messages.entries, messages.cost(), threads), messages })
    }
}

// SAFETY: each task has entries of its own, and checks its indices.
unsafe impl Kernel for MessageSums {
    fn tasks(&self, _: usize) -> usize {
        self.split.tasks
    }

    fn scratch_bytes(&self) -> usize {
        self.messages.scratch_bytes()
    }

    fn describe(&self) -> String {
        format!("{} {}", self.messages.isa, self.messages.describe())
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (messages, mut entries) = (&self.messages, self.split.range(task.index));
        // SAFETY: the operands have this kernel's layouts, the scratch memory has its size, and no other task has these entries.
        unsafe {
            let mut window = Window::new(messages, task.operands, task.scratch);
            while !entries.is_empty() {
                window.load(entries.clone())?;
                let out = task.operands[messages.input_count].cast::<f32>().add(entries.start * messages.groups);
                dispatch!(messages.isa, |s| sum_each(s, messages, window.terms(), window.entries.len(), out));
                entries.start = window.entries.end;
            }
        }
        Ok(())
    }
}

/// # Safety
/// `terms` must list `count` messages, and `out` have a place for each of their groups.
#[inline(always)]
unsafe fn sum_each<S: Simd>(s: S, messages: &Messages, terms: Terms, count: usize, out: *mut f32) {
    let Messages { groups, columns, ahead, .. } = *messages;
    let is_product = !terms.factors.is_null();
    let factors = if is_product { terms.factors } else { terms.values };
    for at in 0..count {
        for group in 0..groups {
            let (value_offset, factor_offset) = messages.group_offsets(&terms, group);
            // SAFETY: the window's entries are the task's. The lists run ahead of the messages, and each load lies within a group.
            unsafe {
                let address = |list: *const *const u8, at: usize, offset| {
                    list.add(at).read().wrapping_offset(offset).cast::<f32>()
                };
                let (a, b) = (address(terms.values, at, value_offset), address(factors, at, factor_offset));
                let next =
                    [address(terms.values, at + ahead, value_offset), address(factors, at + ahead, factor_offset)];
                // Two sums take turns, which halves the wait for each multiply-add.
                let (mut sum, mut other, mut column) = (s.zero(), s.zero(), 0);
                while column + S::LANES <= columns {
                    prefetch(next[0].wrapping_add(column));
                    prefetch(next[1].wrapping_add(column));
                    let factor = if is_product { s.load(b.add(column)) } else { s.splat(1.0) };
                    (sum, other) = (other, s.mul_add(s.load(a.add(column)), factor, sum));
                    column += S::LANES;
                }
                prefetch(next[0].wrapping_add(columns.saturating_sub(1)));
                prefetch(next[1].wrapping_add(columns.saturating_sub(1)));
                if column < columns {
                    let factor =
                        if is_product { s.load_partial(b.add(column), columns - column) } else { s.splat(1.0) };
                    sum = s.mul_add(s.load_partial(a.add(column), columns - column), factor, sum);
                }
                out.add(at * groups + group).write_unaligned(s.sum_lanes(s.add(sum, other)));
            }
        }
    }
}
