//! Row tiling: runs consecutive steps without a barrier, where each row of a result needs only the same row of the operands.
//!
//! One task takes a *row tile* of rows through all the steps, with kernels that are bound for one thread. What passes
//! between those steps stays in the thread's scratch memory, and so in its cache. Rows are computed as they would be
//! without row tiles, so the results have the same bits. [`lines`] does the same around a depthwise convolution.

mod lines;
mod members;
mod memory;
mod purpose;
#[cfg(test)]
mod tests;

use std::rc::Rc;

use frit_compiler::Step;
use frit_compiler::plan::Plan;
use frit_ir::{Context, Op, Result, Sizes};
use frit_simd::{Epilogue, Fault, Kernel, Layout, Task, ThreadPool};

use crate::Machine;
use crate::binding::Resolved;
use crate::loaded::{Loaded, Method};
use crate::ops::Bound;
use lines::LineTiling;
pub use lines::{Block, blocks};
use members::Members;
pub use members::Tiling;
use memory::{Access, Memory, Operands, Place};
use purpose::{Load, Purpose};

/// The most steps in a run, which bounds the search for one.
const MAX_STEPS: usize = 64;

/// A run of steps, as a kernel with a task for each row tile.
struct RowTiling {
    /// Each has a kernel for a whole row tile, and one for the last if that is lower.
    members: Members,
    /// Where each member's operands are. Those outside the scratch memory are the kernel's own, in order.
    places: Vec<Vec<Place>>,
    rows: usize,
    height: usize,
    band_bytes: usize,
}

/// A step whose rows are independent.
struct RowStep {
    rows: usize,
    /// One for each operand that its kernel gets a pointer to.
    accesses: Vec<Access>,
    /// For each view, the elements between rows, unless it is the same for all of them.
    strides: Vec<Option<isize>>,
    load: Load,
}

/// Finds runs among the steps of one segment.
pub struct Finder<'a> {
    loaded: &'a Loaded,
    sizes: &'a Sizes,
    first: usize,
    resolved: &'a [Option<Rc<Resolved>>],
    steps: Vec<Option<RowStep>>,
    memory: Memory<'a>,
    /// The blocks that run in lines, each with its first step, from the last to the next.
    blocks: Vec<(usize, LineTiling, Operands)>,
}

impl<'a> Finder<'a> {
    /// `resolved` has an entry for each of the segment's steps, which is empty unless it has a kernel to run.
    pub fn new(
        loaded: &'a Loaded,
        segment: usize,
        sizes: &'a Sizes,
        plan: &Plan,
        resolved: &'a [Option<Rc<Resolved>>],
    ) -> Result<Self> {
        let (program, first) = (&loaded.program, loaded.program.segments[segment].start);
        let row_step = |(at, resolved): (usize, &Option<Rc<Resolved>>)| {
            RowStep::of(&program.steps[first + at], &loaded.methods[first + at], resolved.as_ref()?)
        };
        let steps = resolved.iter().enumerate().map(row_step).collect();
        let memory = Memory::new(program, plan, loaded.planner.lifetimes());
        let mut finder = Self { loaded, sizes, first, resolved, steps, memory, blocks: Vec::new() };
        for block in loaded.blocks.iter().rev().filter(|block| program.segments[segment].contains(&block.steps.start)) {
            let found = finder.in_lines(block).context(|| program.steps[block.steps.start].label())?;
            finder.blocks.extend(found.map(|(tiling, operands)| (block.steps.start, tiling, operands)));
        }
        Ok(finder)
    }

    /// The longest run that starts at step `start` and is both safe and worthwhile, with its operands.
    pub fn longest(&mut self, start: usize) -> Result<Option<(Box<dyn Tiling>, Operands)>> {
        if let Some((_, tiling, operands)) = self.blocks.pop_if(|(first, ..)| *first == start) {
            return Ok(Some((Box::new(tiling), operands)));
        }
        let most = self.blocks.last().map_or(MAX_STEPS, |(first, ..)| MAX_STEPS.min(first - start));
        let threads = self.loaded.machine.threads();
        let Some(rows) = self.steps[start - self.first].as_ref().map(|step| step.rows) else { return Ok(None) };
        let purpose = Purpose::of(rows, threads);
        if !purpose.is_possible() {
            return Ok(None);
        }
        let candidates = self.steps[start - self.first..].iter().take(most).map_while(Option::as_ref);
        let mut steps: Vec<_> = candidates.take_while(|step| step.rows == rows).collect();
        steps.truncate(purpose.steps(steps.iter().map(|step| step.load)));
        while steps.len() > 1 {
            let accesses: Vec<_> = steps.iter().map(|step| &step.accesses[..]).collect();
            if let Some(slots) = self.memory.arrange(start, rows, &accesses) {
                let Some(height) = purpose.height(steps.iter().map(|step| step.load), slots.row_bytes()) else { break };
                let (places, operands, band_bytes) = slots.places(&accesses, height);
                return Ok(Some((Box::new(self.build(start, &steps, places, height, band_bytes)?), operands)));
            }
            steps.pop();
        }
        Ok(None)
    }

    fn build(
        &self,
        start: usize,
        steps: &[&RowStep],
        places: Vec<Vec<Place>>,
        height: usize,
        band_bytes: usize,
    ) -> Result<RowTiling> {
        let rows = steps[0].rows;
        let kernels = (start..).zip(steps).map(|(position, step)| {
            let heights = [height, rows % height].into_iter().filter(|&height| height > 0);
            heights.filter_map(|height| self.bind(position, step, height)).collect()
        });
        let operands = places.iter().map(Vec::len).max().unwrap_or(0);
        let members = Members::new(kernels.collect::<Result<_>>()?, operands, format!("bands of {height} rows"));
        Ok(RowTiling { members, places, rows, height, band_bytes })
    }

    /// The step's kernel for `height` rows on one thread.
    fn bind(&self, position: usize, row_step: &RowStep, height: usize) -> Option<Result<Box<dyn Kernel>>> {
        let (step, Method::Kernel(prepared)) = (&self.loaded.program.steps[position], &self.loaded.methods[position])
        else {
            return None;
        };
        let band = |(layout, stride): (&Layout, &Option<isize>)| {
            let (mut band, axis) = (layout.clone(), layout.rank() - 2);
            if let Some(stride) = *stride {
                band.shape[..axis].fill(1);
                band.strides[..axis].fill(0);
                (band.shape[axis], band.strides[axis]) = (height, if height == 1 { 0 } else { stride });
            }
            band
        };
        let layouts: Vec<_> =
            self.resolved[position - self.first].as_ref()?.layouts.iter().zip(&row_step.strides).map(band).collect();
        let machine = Machine { pool: ThreadPool::shared(1), ..self.loaded.machine };
        Some(prepared.bind(&Bound::new(machine, step, self.sizes, &layouts)))
    }
}

impl RowStep {
    fn of(step: &Step, method: &Method, Resolved { offsets, layouts }: &Resolved) -> Option<Self> {
        let (Method::Kernel(prepared), output) = (method, layouts.last()?) else { return None };
        let last = output.rank().checked_sub(1).filter(|&last| last > 0)?;
        let weights = match &step.op {
            Op::MatMul if prepared.holds(1) && layouts[1].shape[..last - 1].iter().all(|&len| len == 1) => {
                layouts[1].count()
            }
            // A fault would be reported for the wrong step.
            Op::Map(expr) if Epilogue::accepts(expr) => 0,
            Op::Normalize { axes, .. } if axes[..] == [last] => 0,
            Op::Softmax { axis, .. } if *axis == last => 0,
            _ => return None,
        };
        let mut found = Self {
            rows: output.count() / output.shape[last],
            accesses: Vec::new(),
            strides: vec![None; layouts.len()],
            load: Load { weights, columns: output.shape[last] },
        };
        for (at, view) in method.operands(step) {
            let (layout, size) = (&layouts[at], view.dtype.size());
            let stride =
                row_stride(layout).filter(|_| layout.shape[..last] == output.shape[..last] && layout.count() > 0)?;
            let span = (layout.shape[last] - 1) * usize::try_from(layout.strides[last]).ok()? + 1;
            found.strides[at] = Some(stride);
            found.accesses.push(Access {
                buffer: view.buffer,
                offset: offsets[at] * size,
                width: span * size,
                stride: usize::try_from(stride).ok()? * size,
                writes: at + 1 == layouts.len(),
            });
        }
        Some(found)
    }
}

/// The elements between rows, if all axes but the last are walked as one.
fn row_stride(layout: &Layout) -> Option<isize> {
    let mut axes = layout.shape.iter().zip(&layout.strides).rev().skip(1).filter(|(len, _)| **len != 1);
    let Some((&len, &stride)) = axes.next() else { return Some(0) };
    let continued = |span: isize, (&len, &stride): (&usize, &isize)| (stride == span).then(|| span * len as isize);
    axes.try_fold(stride * len as isize, continued).map(|_| stride)
}

impl Tiling for RowTiling {
    fn members(&self) -> &Members {
        &self.members
    }
}

// SAFETY: each task takes rows of its own through steps that were proved not to disturb each other.
unsafe impl Kernel for RowTiling {
    fn tasks(&self, _: usize) -> usize {
        self.rows.div_ceil(self.height)
    }

    fn scratch_bytes(&self) -> usize {
        self.members.tiles_start + self.band_bytes
    }

    fn describe(&self) -> String {
        self.members.describe()
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let row = task.index * self.height;
        let is_lower = row + self.height > self.rows;
        let mut outside = task.operands.iter();
        for (member, places) in self.places.iter().enumerate() {
            let operands = places.iter().map(|&place| match place {
                Place::Scratch(offset) => task.scratch.wrapping_add(self.members.tiles_start + offset),
                Place::Outside { stride } => {
                    outside.next().map_or(task.scratch, |start| start.wrapping_add(row * stride))
                }
            });
            // SAFETY: the scratch has the bands. `Memory::arrange` proved that no row tile touches what another writes, and
            // within a row tile the steps run in order.
            unsafe { self.members.run((member, usize::from(is_lower)), operands, task.scratch) }?;
        }
        Ok(())
    }
}
