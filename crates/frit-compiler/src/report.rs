//! What a back end says about one run.

use std::sync::Arc;

use frit_ir::{Result, Sizes};

use crate::analysis::{Estimate, Opportunity};
use crate::{BufferId, Home, Program};

/// What one run does, and the memory that it takes.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The steps, each followed by those of the subprograms that it ran.
    pub steps: Vec<StepReport>,
    /// What could be fused, with the savings at the run's sizes.
    pub fusions: Vec<Opportunity<Estimate>>,
    /// The buffers of the program and of the subprograms that ran.
    pub buffers: Vec<BufferReport>,
    /// The code of each distinct kernel that was generated for the steps.
    pub sources: Vec<String>,
    /// The size of the arena.
    pub arena_bytes: usize,
    /// The largest sum of the arena's buffers that are alive at once.
    pub live_bytes: usize,
    /// What kernels use beside the arena, while they run.
    pub scratch_bytes: usize,
    /// The weights, as the device holds them.
    pub weight_bytes: usize,
}

impl Report {
    /// Adds the buffers of `program`, and gives the number to [count its steps' buffers from](StepReport::counting_from).
    ///
    /// `offsets` places those that are in the arena, counting from the start of this program's own part of it.
    pub fn add_buffers(
        &mut self,
        program: &Program,
        sizes: &Sizes,
        offsets: impl IntoIterator<Item = (BufferId, usize)>,
    ) -> usize {
        let first = self.buffers.len();
        self.buffers.extend(program.buffers.iter().map(|buffer| BufferReport {
            role: match buffer.home {
                Home::Input(position) => Role::Input(program.inputs[position].name.clone()),
                Home::Output(position) => Role::Output(program.outputs[position].name.clone()),
                Home::Weight(_) => Role::Weight,
                Home::Arena => Role::Arena(0),
            },
            bytes: sizes.length(&buffer.count).unwrap_or(0).saturating_mul(buffer.dtype.size()),
        }));
        for (buffer, offset) in offsets {
            self.buffers[first + buffer.0].role = Role::Arena(self.arena_bytes + offset);
        }
        first
    }
}

/// One buffer at the sizes of one run.
#[derive(Clone, Debug)]
pub struct BufferReport {
    /// What it is for.
    pub role: Role,
    /// Its size.
    pub bytes: usize,
}

/// What a buffer is for.
#[derive(Clone, Debug)]
pub enum Role {
    /// The input of this name.
    Input(Arc<str>),
    /// The output of this name.
    Output(Arc<str>),
    /// A constant.
    Weight,
    /// An intermediate result, at this offset in the arena, as if all its chunks lay end to end.
    Arena(usize),
}

/// What runs a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// One of the device's kernels.
    #[default]
    Kernel,
    /// The host, by design: sizes, control flow and custom operators.
    Host,
    /// The reference interpreter, or the host of a GPU, for want of a kernel.
    Fallback,
}

/// One step at the sizes of one run.
#[derive(Clone, Debug, Default)]
pub struct StepReport {
    /// How many subprograms enclose it.
    pub depth: usize,
    /// See [`Step::summary`](crate::Step::summary).
    pub operation: String,
    /// The nodes of the model that it computes.
    pub origins: Vec<Arc<str>>,
    /// The types that it reads.
    pub inputs: Vec<String>,
    /// The types that it writes.
    pub outputs: Vec<String>,
    /// The positions in [`Report::buffers`] of its inputs, and then of its epilogue's operands.
    pub reads: Vec<usize>,
    /// Those of its outputs.
    pub writes: Vec<usize>,
    /// The positions in [`Report::sources`] of its kernels.
    pub sources: Vec<usize>,
    /// What runs it.
    pub engine: Engine,
    /// The algorithm, in the kernel's own words.
    pub kernel: String,
    /// The arithmetic operations of the plain algorithm.
    pub flops: f64,
    /// The bytes that it reads and writes, each counted once.
    pub bytes: f64,
    /// Its median time, if it was timed.
    pub seconds: Option<f64>,
}

impl StepReport {
    /// The same step of a program whose first buffer has this position in the report.
    #[must_use]
    pub fn counting_from(mut self, first_buffer: usize) -> Self {
        self.reads.iter_mut().chain(&mut self.writes).for_each(|buffer| *buffer += first_buffer);
        self
    }
}

/// Each step's median over `runs` calls of `timed_run`, which gives the seconds of every step. With no runs there are none.
pub fn median_times(runs: usize, mut timed_run: impl FnMut() -> Result<Vec<f64>>) -> Result<Vec<Option<f64>>> {
    let runs: Vec<_> = (0..runs).map(|_| timed_run()).collect::<Result<_>>()?;
    let median = |step: usize| {
        let mut samples: Vec<_> = runs.iter().map(|times| times[step]).collect();
        samples.sort_by(f64::total_cmp);
        samples.get(samples.len() / 2).copied()
    };
    Ok((0..runs.first().map_or(0, Vec::len)).map(median).collect())
}
