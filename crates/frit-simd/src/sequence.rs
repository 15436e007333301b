//! Several kernels run as one.

use frit_ir::{Result, error};

use crate::{Buffer, Fault, Kernel, Task};

/// Where a stage of a [`Sequence`] finds an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The sequence's own operand at this position.
    Operand(usize),
    /// Memory from [`Sequence::temporary`].
    Temporary(usize),
}

struct Stage {
    kernel: Box<dyn Kernel>,
    sources: Vec<Source>,
    /// Where its own shared memory starts.
    shared: usize,
}

/// Kernels that run one after another, and hand values on in temporary memory.
#[derive(Default)]
pub struct Sequence {
    stages: Vec<Stage>,
    /// The stage of each phase, and which of its own phases that is.
    phases: Vec<(usize, usize)>,
    shared_bytes: usize,
}

impl Sequence {
    /// Reserves memory that lasts for one run.
    ///
    /// # Errors
    /// When no address space could hold it.
    pub fn temporary(&mut self, bytes: usize) -> Result<Source> {
        self.reserve(bytes).map(Source::Temporary)
    }

    /// Adds a kernel that starts when all earlier ones have ended.
    ///
    /// # Errors
    /// When no address space could hold its shared memory.
    pub fn push(&mut self, kernel: impl Kernel + 'static, sources: &[Source]) -> Result<()> {
        self.phases.extend((0..kernel.phases()).map(|phase| (self.stages.len(), phase)));
        let shared = self.reserve(kernel.shared_bytes())?;
        self.stages.push(Stage { kernel: Box::new(kernel), sources: sources.to_vec(), shared });
        Ok(())
    }

    fn reserve(&mut self, bytes: usize) -> Result<usize> {
        let end = self.shared_bytes.checked_add(bytes).and_then(|end| end.checked_next_multiple_of(Buffer::ALIGN));
        let end = end.ok_or_else(|| error!(Memory, "a kernel's temporary memory is too large for any memory limit"))?;
        Ok(std::mem::replace(&mut self.shared_bytes, end))
    }
}

impl Stage {
    /// The scratch that holds its operands' addresses.
    fn table_bytes(&self) -> usize {
        (self.sources.len() * size_of::<*mut u8>()).next_multiple_of(Buffer::ALIGN)
    }
}

// SAFETY: each task is one of its kernels', whose phases stay in order.
unsafe impl Kernel for Sequence {
    fn phases(&self) -> usize {
        self.phases.len()
    }

    fn tasks(&self, phase: usize) -> usize {
        let (stage, phase) = self.phases[phase];
        self.stages[stage].kernel.tasks(phase)
    }

    fn scratch_bytes(&self) -> usize {
        self.stages.iter().map(|stage| stage.table_bytes() + stage.kernel.scratch_bytes()).max().unwrap_or(0)
    }

    fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    fn describe(&self) -> String {
        self.stages.iter().map(|stage| stage.kernel.describe()).collect::<Vec<_>>().join(", then ")
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (stage, phase) = self.phases[task.phase];
        let (stage, table) = (&self.stages[stage], task.scratch.cast::<*mut u8>());
        // SAFETY: the scratch holds the table and then the stage's own, and the shared memory all that was reserved.
        unsafe {
            for (at, source) in stage.sources.iter().enumerate() {
                table.add(at).write(match *source {
                    Source::Operand(position) => task.operands[position],
                    Source::Temporary(offset) => task.shared.add(offset),
                });
            }
            let operands = std::slice::from_raw_parts(table, stage.sources.len());
            let (scratch, shared) = (task.scratch.add(stage.table_bytes()), task.shared.add(stage.shared));
            stage.kernel.run(Task { phase, index: task.index, operands, scratch, shared })
        }
    }
}
