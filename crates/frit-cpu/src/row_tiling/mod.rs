//! Row tiling: runs consecutive steps without a barrier, where each row of a result needs only the same row of the operands.
//!
//! One task takes a *row tile* of rows through all the steps, with kernels that are bound for one thread. What passes
//! between those steps stays in the thread's scratch memory, and so in its cache. Rows are computed as they would be
//! without row tiles, so the results have the same bits.

mod memory;
mod purpose;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use frit_compiler::Step;
use frit_compiler::plan::Plan;
use frit_ir::{Op, Result, Sizes};
use frit_simd::{Buffer, Epilogue, Fault, Kernel, Layout, Task, ThreadPool};

use crate::Machine;
use crate::binding::Resolved;
use crate::loaded::{Loaded, Method};
use crate::ops::Bound;
use memory::{Access, Memory, Operands, Place};
use purpose::{Load, Purpose};

/// The most steps in a run, which bounds the search for one.
const MAX_STEPS: usize = 64;

/// One step of a run.
struct Member {
    /// For a whole row tile, and for the last one if that is lower.
    kernels: Vec<Box<dyn Kernel>>,
    /// Its part of [`RowTiling::places`].
    places: Range<usize>,
    /// The nanoseconds spent in it while the run is timed.
    spent: AtomicU64,
}

/// A run of steps, as a kernel with a task for each row tile.
pub struct RowTiling {
    members: Vec<Member>,
    /// Where each member's operands are. Those outside the scratch memory are the kernel's own, in order.
    places: Vec<Place>,
    rows: usize,
    height: usize,
    /// The scratch holds the members' own scratch and shared memory, their operands' addresses, and then the row tiles.
    shared_start: usize,
    table_start: usize,
    bands_start: usize,
    scratch_bytes: usize,
    timed: AtomicBool,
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
}

impl<'a> Finder<'a> {
    /// `resolved` has an entry for each of the segment's steps, which is empty unless it has a kernel to run.
    pub fn new(
        loaded: &'a Loaded,
        segment: usize,
        sizes: &'a Sizes,
        plan: &Plan,
        resolved: &'a [Option<Rc<Resolved>>],
    ) -> Self {
        let (program, first) = (&loaded.program, loaded.program.segments[segment].start);
        let row_step = |(at, resolved): (usize, &Option<Rc<Resolved>>)| {
            RowStep::of(&program.steps[first + at], &loaded.methods[first + at], resolved.as_ref()?)
        };
        let steps = resolved.iter().enumerate().map(row_step).collect();
        Self { loaded, sizes, first, resolved, steps, memory: Memory::new(program, plan, loaded.planner.lifetimes()) }
    }

    /// The longest run that starts at step `start` and is both safe and worthwhile, with its operands.
    pub fn longest(&self, start: usize) -> Result<Option<(RowTiling, Operands)>> {
        let threads = self.loaded.machine.threads();
        let Some(rows) = self.steps[start - self.first].as_ref().map(|step| step.rows) else { return Ok(None) };
        let purpose = Purpose::of(rows, threads);
        if !purpose.is_possible() {
            return Ok(None);
        }
        let candidates = self.steps[start - self.first..].iter().take(MAX_STEPS).map_while(Option::as_ref);
        let mut steps: Vec<_> = candidates.take_while(|step| step.rows == rows).collect();
        steps.truncate(purpose.steps(steps.iter().map(|step| step.load)));
        while steps.len() > 1 {
            let accesses: Vec<_> = steps.iter().map(|step| &step.accesses[..]).collect();
            if let Some(slots) = self.memory.arrange(start, rows, &accesses) {
                let Some(height) = purpose.height(steps.iter().map(|step| step.load), slots.row_bytes()) else { break };
                let (places, operands, band_bytes) = slots.places(&accesses, height);
                return Ok(Some((self.build(start, &steps, places, height, band_bytes)?, operands)));
            }
            steps.pop();
        }
        Ok(None)
    }

    fn build(
        &self,
        start: usize,
        steps: &[&RowStep],
        places: Vec<Place>,
        height: usize,
        band_bytes: usize,
    ) -> Result<RowTiling> {
        let (rows, mut members, mut taken) = (steps[0].rows, Vec::with_capacity(steps.len()), 0);
        for (position, step) in (start..).zip(steps) {
            let heights = [height, rows % height].into_iter().filter(|&height| height > 0);
            let kernels = heights.filter_map(|height| self.bind(position, step, height)).collect::<Result<_>>()?;
            members.push(Member { kernels, places: taken..taken + step.accesses.len(), spent: AtomicU64::new(0) });
            taken += step.accesses.len();
        }
        let most = |bytes: fn(&dyn Kernel) -> usize| {
            let kernels = members.iter().flat_map(|member: &Member| &member.kernels);
            kernels.map(|kernel| bytes(&**kernel)).max().unwrap_or(0).next_multiple_of(Buffer::ALIGN)
        };
        let shared_start = most(|kernel| kernel.scratch_bytes());
        let table_start = shared_start + most(|kernel| kernel.shared_bytes());
        let bands_start = table_start + (places.len() * size_of::<*mut u8>()).next_multiple_of(Buffer::ALIGN);
        let (scratch_bytes, timed) = (bands_start + band_bytes, AtomicBool::new(false));
        Ok(RowTiling { members, places, rows, height, shared_start, table_start, bands_start, scratch_bytes, timed })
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

impl RowTiling {
    /// The number of steps.
    pub fn steps(&self) -> usize {
        self.members.len()
    }

    /// What [`Kernel::describe`] would say of one step.
    pub fn describe_step(&self, member: usize) -> String {
        let kernel = self.members[member].kernels[0].describe();
        format!("{kernel}; step {} of {} on bands of {} rows", member + 1, self.steps(), self.height)
    }

    /// Starts to time each step.
    pub fn start_timing(&self) {
        self.timed.store(true, Relaxed);
    }

    /// Ends the timing, and gives each step's share of the time.
    pub fn end_timing(&self) -> Vec<f64> {
        self.timed.store(false, Relaxed);
        let spent: Vec<_> = self.members.iter().map(|member| member.spent.swap(0, Relaxed) as f64).collect();
        let total = spent.iter().sum::<f64>().max(1.0);
        spent.into_iter().map(|spent| spent / total).collect()
    }
}

// SAFETY: each task takes rows of its own through steps that were proved not to disturb each other.
unsafe impl Kernel for RowTiling {
    fn tasks(&self, _: usize) -> usize {
        self.rows.div_ceil(self.height)
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn describe(&self) -> String {
        format!("{} steps on bands of {} rows", self.steps(), self.height)
    }

    unsafe fn run(&self, task: Task<'_>) -> Result<(), Fault> {
        let row = task.index * self.height;
        let is_lower = row + self.height > self.rows;
        let mut outside = task.operands.iter();
        // SAFETY: the scratch has the parts that `build` laid out. `Memory::arrange` proved that no row tile touches what
        // another writes, and within a row tile the steps and their phases run in order.
        unsafe {
            let table = task.scratch.add(self.table_start).cast::<*mut u8>();
            for (at, place) in self.places.iter().enumerate() {
                table.add(at).write(match *place {
                    Place::Scratch(offset) => task.scratch.add(self.bands_start + offset),
                    Place::Outside { stride } => outside.next().map_or(task.scratch, |start| start.add(row * stride)),
                });
            }
            let (operands, shared) =
                (std::slice::from_raw_parts(table, self.places.len()), task.scratch.add(self.shared_start));
            for member in &self.members {
                let (kernel, operands) = (&member.kernels[usize::from(is_lower)], &operands[member.places.clone()]);
                let start = self.timed.load(Relaxed).then(Instant::now);
                for phase in 0..kernel.phases() {
                    (0..kernel.tasks(phase))
                        .try_for_each(|index| kernel.run(Task { phase, index, operands, shared, ..task }))?;
                }
                if let Some(start) = start {
                    member.spent.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
                }
            }
        }
        Ok(())
    }
}
