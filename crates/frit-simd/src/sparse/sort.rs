//! Groups edges by the row that they point at, with a stable counting sort.
//!
//! The edges are cut into runs, each with counters of its own, so the result does not depend on how many there are.

use std::slice;

use frit_ir::DType;

use crate::axes::Split;
use crate::moves::IndexReader;
use crate::{Fault, Kernel, Layout, Task};

/// The fewest edges that pay for a run of their own.
const RUN_EDGES: usize = 16 << 10;

/// Writes each row's offset, and the edges in the order of their rows.
#[derive(Debug)]
pub struct SortEdges {
    reader: IndexReader,
    /// The bytes between targets.
    stride: isize,
    runs: Split,
    /// As many ranges of rows as there are runs.
    bands: Split,
}

impl SortEdges {
    /// The operands are the targets, then the dense `i64` outputs: `rows + 1` offsets, and a position for each edge.
    pub fn new(dtype: DType, targets: &Layout, rows: usize, threads: usize) -> Self {
        let edges = targets.count();
        // No run is shorter than its counters, so they never take more memory than the outputs.
        let runs = (edges / rows.max(RUN_EDGES)).clamp(1, threads.max(1));
        let (reader, stride) = (IndexReader::new(dtype, rows), targets.strides[0] * dtype.size() as isize);
        Self { reader, stride, runs: Split::exactly(edges, runs), bands: Split::exactly(rows, runs) }
    }
}

// SAFETY: each task has counters or rows of its own, and checks its targets.
unsafe impl Kernel for SortEdges {
    fn phases(&self) -> usize {
        4
    }

    fn tasks(&self, _: usize) -> usize {
        self.runs.tasks
    }

    fn shared_bytes(&self) -> usize {
        (self.reader.bound + 1) * self.runs.tasks * size_of::<usize>()
    }

    fn describe(&self) -> String {
        match self.runs.tasks {
            1 => "counting sort".into(),
            runs => format!("counting sort in {runs} runs"),
        }
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let (rows, runs) = (self.reader.bound, self.runs.tasks);
        let (offsets, order) = (task.operands[1].cast::<i64>(), task.operands[2].cast::<i64>());
        let (edges, band) = (self.runs.range(task.index), self.bands.range(task.index));
        // The shared memory holds each run's counters, then each band's number of edges.
        let counters = |run: usize| task.shared.cast::<usize>().wrapping_add(run * rows);
        let totals = counters(runs);
        // SAFETY: the operands have this kernel's layouts. In each phase a task has either one run's counters or one band of
        // all of them. A target is checked before it indexes anything, and a place before it is written.
        unsafe {
            let target = |edge: usize| self.reader.read(task.operands[0].offset(edge as isize * self.stride));
            match task.phase {
                0 => {
                    let counts = slice::from_raw_parts_mut(counters(task.index), rows);
                    counts.fill(0);
                    for edge in edges {
                        counts[target(edge)?] += 1;
                    }
                }
                1 => {
                    let part = |run| slice::from_raw_parts(counters(run).add(band.start), band.len());
                    totals.add(task.index).write((0..runs).map(|run| part(run).iter().sum::<usize>()).sum());
                }
                2 => {
                    // Each counter becomes the place of its run's first edge in that row.
                    let mut place: usize = slice::from_raw_parts(totals, task.index).iter().sum();
                    for row in band {
                        offsets.add(row).write_unaligned(place as i64);
                        (0..runs).for_each(|run| place += counters(run).add(row).replace(place));
                    }
                    if task.index + 1 == runs {
                        offsets.add(rows).write_unaligned(place as i64);
                    }
                }
                _ => {
                    let places = slice::from_raw_parts_mut(counters(task.index), rows);
                    let last = self.runs.range(runs - 1).end.saturating_sub(1);
                    for edge in edges {
                        let place = &mut places[target(edge)?];
                        order.add((*place).min(last)).write_unaligned(edge as i64);
                        *place += 1;
                    }
                }
            }
        }
        Ok(())
    }
}
