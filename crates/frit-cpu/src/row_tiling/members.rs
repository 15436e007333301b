//! The steps of a run, as kernels that are bound for one thread and one tile.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use frit_simd::{Buffer, Fault, Kernel, Task};

/// Several steps with no barrier between them, as one kernel.
pub trait Tiling: Kernel {
    fn members(&self) -> &Members;
}

struct Member {
    /// One for each shape of tile.
    kernels: Vec<Box<dyn Kernel>>,
    /// The nanoseconds spent in it while the run is timed.
    spent: AtomicU64,
}

pub struct Members {
    members: Vec<Member>,
    /// What a tile is, for people.
    tiles: String,
    /// A task's scratch holds the members' own scratch and shared memory, one member's operands' addresses, and then the tiles.
    shared_start: usize,
    table_start: usize,
    pub tiles_start: usize,
    timed: AtomicBool,
}

impl Members {
    /// None of the kernels has more than so many `operands`.
    pub fn new(kernels: Vec<Vec<Box<dyn Kernel>>>, operands: usize, tiles: String) -> Self {
        let most = |bytes: fn(&dyn Kernel) -> usize| {
            kernels.iter().flatten().map(|kernel| bytes(&**kernel)).max().unwrap_or(0).next_multiple_of(Buffer::ALIGN)
        };
        let shared_start = most(|kernel| kernel.scratch_bytes());
        let table_start = shared_start + most(|kernel| kernel.shared_bytes());
        let tiles_start = table_start + (operands * size_of::<*mut u8>()).next_multiple_of(Buffer::ALIGN);
        let members = kernels.into_iter().map(|kernels| Member { kernels, spent: AtomicU64::new(0) }).collect();
        Self { members, tiles, shared_start, table_start, tiles_start, timed: AtomicBool::new(false) }
    }

    /// The number of steps.
    pub fn steps(&self) -> usize {
        self.members.len()
    }

    /// What [`Kernel::describe`] says of the whole run.
    pub fn describe(&self) -> String {
        format!("{} steps on {}", self.steps(), self.tiles)
    }

    /// What it would say of one step.
    pub fn describe_step(&self, member: usize) -> String {
        let kernel = self.members[member].kernels[0].describe();
        format!("{kernel}; step {} of {} on {}", member + 1, self.steps(), self.tiles)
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

    /// Runs all the tasks of one member's kernel for one `shape` of tile.
    ///
    /// # Safety
    /// The operands must be as that kernel requires, and `scratch` have [`Members::tiles_start`] bytes that nothing else uses.
    pub unsafe fn run(
        &self,
        (member, shape): (usize, usize),
        operands: impl Iterator<Item = *mut u8>,
        scratch: *mut u8,
    ) -> Result<(), Fault> {
        let (member, table) = (&self.members[member], scratch.wrapping_add(self.table_start).cast::<*mut u8>());
        let (kernel, start) = (&member.kernels[shape], self.timed.load(Relaxed).then(Instant::now));
        // SAFETY: the scratch has the parts that `new` laid out, and the kernel's phases run in order.
        unsafe {
            let mut count = 0;
            for operand in operands {
                table.add(count).write(operand);
                count += 1;
            }
            let (operands, shared) = (std::slice::from_raw_parts(table, count), scratch.add(self.shared_start));
            for phase in 0..kernel.phases() {
                (0..kernel.tasks(phase))
                    .try_for_each(|index| kernel.run(Task { phase, index, operands, scratch, shared }))?;
            }
        }
        if let Some(start) = start {
            member.spent.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        }
        Ok(())
    }
}
