//! How a GEMM is cut into blocks for the cache, and into tasks for the threads.

use std::ops::Range;

use crate::Isa;
use crate::axes::divide;
use crate::cache::l2_bytes;
use crate::microkernel::Region;
use crate::pool::share_start;

/// The results that the epilogue's tail waits for. Long rows in the second-level cache beat short ones in the first.
pub(crate) const TAIL_VALUES: usize = 32 << 10;

/// The sizes of a batch of matmuls.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sizes {
    pub batches: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

/// What a task pays besides its multiply-adds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overheads {
    /// Fetching B costs as much as this many more rows.
    pub rows: usize,
    /// Fetching A costs as much as this many more columns.
    pub columns: usize,
}

/// A task is a block of rows times a group of panels, through all of K.
///
/// Tasks with the same rows are neighbors. So threads share out the columns of a matmul with few rows, and each
/// reads its own weights; and they share out the rows of a tall one, and each reads its own activations.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grid {
    sizes: Sizes,
    panels: usize,
    /// The most rows of a task.
    pub block_rows: usize,
    /// The most panels of a task.
    pub group_panels: usize,
    row_blocks: usize,
    groups: usize,
}

/// One task's part of the result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Cell {
    pub batch: usize,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl Grid {
    /// What taking a task costs, in vectors of multiply-adds.
    const TASK_COST: f64 = 300.0;
    /// What it costs to involve other threads at all, in the same unit.
    const SHARING_COST: f64 = 4000.0;
    /// The most columns of a task whose results must stay in the cache, from one block of K to the next.
    const GROUP_COLUMNS: usize = 512;

    /// The grid that ends soonest on `threads` threads, among those with at most `mc` rows to a task.
    pub fn new(isa: Isa, mr: usize, sizes: Sizes, mc: usize, overheads: Overheads, threads: usize) -> Self {
        let (width, threads) = (isa.nr(), threads.max(1));
        let panels = sizes.n.div_ceil(width);
        let grid = |row_blocks: usize, group_panels: usize| {
            let block_rows = sizes.m.div_ceil(row_blocks).next_multiple_of(mr).min(sizes.m).max(1);
            let (row_blocks, groups) = (sizes.m.div_ceil(block_rows), panels.div_ceil(group_panels));
            Self { sizes, panels, block_rows, group_panels, row_blocks, groups }
        };
        let time = |grid: &Self| {
            let (rows, columns) = (grid.block_rows, (grid.group_panels * width).min(sizes.n));
            let cost = |rows: f64, columns: f64| {
                let area = (rows + overheads.rows as f64) * (columns + overheads.columns as f64);
                area * (sizes.k + 8) as f64 / isa.lanes() as f64 + Self::TASK_COST
            };
            let largest = cost(rows as f64, columns as f64);
            let mean = cost(sizes.m as f64 / grid.row_blocks as f64, sizes.n as f64 / grid.groups as f64);
            match grid.tasks() {
                tasks if threads == 1 || tasks <= 1 => mean * tasks as f64,
                // Threads are never quite in step, so on average one waits for a part of another's last task.
                tasks => mean * (tasks.div_ceil(threads) - 1) as f64 + 1.25 * largest + Self::SHARING_COST,
            }
        };

        let keeps_rows = sizes.batches == 1 && threads_keep_rows(mr, sizes.m, threads);
        let fewest = sizes.m.div_ceil(mc).max(if keeps_rows { threads } else { 1 });
        let even = fewest.next_multiple_of(threads);
        let unit = if sizes.m == 1 { isa.row_panels() } else { 1 };
        let most_units = (Self::GROUP_COLUMNS * if sizes.m <= mr { 4 } else { 1 } / width / unit).max(1);
        let units = panels.div_ceil(unit).max(1);
        let fewest_groups = units.div_ceil(most_units);
        let group_counts = [1, 2, 3, 4, 6, 8, 12].map(|times| (times * fewest_groups).next_multiple_of(threads));
        let mut best = grid(fewest, units.div_ceil(fewest_groups) * unit);
        for row_blocks in [fewest, even, 2 * fewest, 4 * fewest, 2 * even, 4 * even] {
            for groups in group_counts.into_iter().chain([fewest_groups]) {
                let candidate = grid(row_blocks, units.div_ceil(groups) * unit);
                if time(&candidate) < time(&best) {
                    best = candidate;
                }
            }
        }
        best
    }

    pub fn tasks(&self) -> usize {
        self.sizes.batches * self.row_blocks * self.groups
    }

    /// The part that `thread` starts on, or that of the first task if it gets none. There must be one.
    pub fn first_cell(&self, thread: usize, threads: usize) -> Cell {
        self.cell(share_start(thread, threads, self.tasks()) % self.tasks())
    }

    /// If task `index` is the last that is dealt to a thread, that thread's entry of `next`.
    #[inline]
    pub fn handover(&self, index: usize, next: &[Range<usize>]) -> Option<Region> {
        let (threads, tasks) = (next.len(), self.tasks());
        let thread = index * threads.min(tasks) / tasks;
        next.get(thread).filter(|_| share_start(thread + 1, threads, tasks) == index + 1).map(Region::at)
    }

    /// The part of task `index`, which must exist.
    #[inline]
    pub fn cell(&self, index: usize) -> Cell {
        let (block, group) = divide(index, self.groups);
        let (batch, row_block) = divide(block, self.row_blocks);
        let (row, panel) = (row_block * self.block_rows, group * self.group_panels);
        let rows = row..self.sizes.m.min(row + self.block_rows);
        Cell { batch, rows, panels: panel..self.panels.min(panel + self.group_panels) }
    }
}

/// Whether each thread should have rows of its own, and not columns. When all steps agree on that, what one writes
/// is still in the same core's cache for the next. With fewer rows, reading all the weights on each core costs more.
pub(crate) fn threads_keep_rows(mr: usize, rows: usize, threads: usize) -> bool {
    rows >= 16 * mr * threads
}

/// The length of the blocks that K is summed in. Two blocks of a panel, the one in use and the one being
/// prefetched, take at most three eighths of the second-level cache.
pub(crate) fn kc(isa: Isa, k: usize) -> usize {
    let most = (l2_bytes() * 3 / 16 / (isa.nr() * size_of::<f32>())).clamp(256, 1024);
    k.div_ceil(k.div_ceil(most).max(1)).next_multiple_of(16).max(16)
}

/// The most rows of `row_bytes` that stay in the second-level cache while panels pass through it.
pub(crate) fn mc(mr: usize, row_bytes: usize) -> usize {
    (l2_bytes() / 2 / row_bytes.max(1)).clamp(8 * mr, 48 * mr)
}
