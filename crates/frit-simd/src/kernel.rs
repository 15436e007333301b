//! The one interface between kernels and whatever schedules them.

use std::ops::Range;

/// One operator at concrete sizes, cut into tasks that any thread may run.
///
/// A kernel is built when sizes are bound, and decides everything then: instruction set, blocking and the
/// split into tasks. Running it allocates nothing. The split may depend on the number of threads, but the
/// order in which any one result is summed may not.
///
/// # Safety
/// Schedulers run the tasks of a phase at once, on just the memory that the kernel asks for. So whatever the operands hold,
/// a task must stay inside their layouts and that memory, write no input, and touch nothing that another task of its
/// phase writes.
pub unsafe trait Kernel: Send + Sync {
    /// How many rounds of tasks there are. Every task of one phase ends before the next phase starts.
    fn phases(&self) -> usize {
        1
    }

    /// The number of independent tasks in `phase`, which is zero when there is nothing to write.
    ///
    /// Each thread starts on its own contiguous share of the tasks, so neighbors should share data.
    fn tasks(&self, phase: usize) -> usize;

    /// Bytes of [`Task::scratch`] that one task needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Bytes of [`Task::shared`] that the phases hand to each other.
    fn shared_bytes(&self) -> usize {
        0
    }

    /// The addresses of the weights that `thread`, out of `threads`, will read first, if the kernel holds any.
    fn first_weights(&self, _thread: usize, _threads: usize) -> Option<Range<usize>> {
        None
    }

    /// Tells it, for each thread, the [`Kernel::first_weights`] of the next kernel that has some.
    ///
    /// It may prefetch them during that thread's last task, so that memory is never idle between two matmuls.
    fn precede(&mut self, _weights: Vec<Range<usize>>) {}

    /// A few words on the algorithm and the tile that were chosen, for people tuning a model.
    fn describe(&self) -> String;

    /// Runs one task.
    ///
    /// # Errors
    /// When an operand's contents, such as an index, are out of range. Nothing out of range is touched.
    ///
    /// # Safety
    /// Each of `task.operands` must point at element zero of a tensor with the type and layout that the kernel
    /// was built for, in the order that its constructor documents. Outputs must not overlap other operands,
    /// except where the constructor allows it, and nothing else may use them meanwhile. The two scratch areas
    /// must have the sizes asked for, and each task must run once, after all tasks of earlier phases.
    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault>;
}

/// Introduces each of `kernels`, which run in this order on `threads` threads, to the weights that follow its own.
pub fn chain_prefetches<'a>(kernels: impl DoubleEndedIterator<Item = &'a mut (dyn Kernel + 'static)>, threads: usize) {
    let mut next = Vec::new();
    for kernel in kernels.rev() {
        let own: Vec<_> = (0..threads).map_while(|thread| kernel.first_weights(thread, threads)).collect();
        if !own.is_empty() {
            kernel.precede(std::mem::replace(&mut next, own));
        }
    }
}

/// One piece of a [`Kernel`]'s work, and the memory that it works on.
#[derive(Clone, Copy, Debug)]
pub struct Task<'a> {
    /// The round that this task belongs to.
    pub phase: usize,
    /// Its position among the tasks of that round.
    pub index: usize,
    /// The kernel's inputs, then the operands of its epilogue, then its outputs.
    pub operands: &'a [*mut u8],
    /// Memory for this task alone: aligned to 64 bytes, with arbitrary contents.
    pub scratch: *mut u8,
    /// Memory common to all tasks and phases of one run of the kernel: aligned to 64 bytes, arbitrary at first.
    pub shared: *mut u8,
}

/// Data that a kernel refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// An index does not address an axis.
    IndexOutOfRange {
        /// The index as it was given.
        index: i64,
        /// The length of the axis.
        bound: usize,
    },
    /// Row offsets do not rise from zero to the number of entries.
    BrokenOffsets {
        /// The first position that breaks the rule.
        position: usize,
        /// The offset found there.
        offset: i64,
        /// The number of entries that the offsets index.
        entries: usize,
    },
    /// An integer was divided by zero.
    DivisionByZero,
}

/// Cuts scratch memory into parts of the given numbers of four-byte elements.
pub(crate) fn carve<const N: usize>(scratch: *mut u8, parts: [usize; N]) -> [*mut f32; N] {
    let mut next = scratch.cast::<f32>();
    parts.map(|elements| {
        let part = next;
        next = next.wrapping_add(elements);
        part
    })
}
