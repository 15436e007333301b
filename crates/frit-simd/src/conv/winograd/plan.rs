//! Whether Winograd's method pays for a layer, and how its work is cut into tasks.

use crate::Isa;
use crate::cache::l2_bytes;

// Costs count multiply-adds of whole vectors.
/// Transforming one vector of one value of an input or an output tile.
const TRANSFORM_COST: f64 = 8.0;
/// Transforming one vector of one value of the filters.
const FILTER_COST: f64 = 6.0;
/// Fetching one that an earlier phase has transformed.
const FETCH_COST: f64 = 1.0;
/// Passing one number of those between two cores, which each run does anew.
const HANDOVER_COST: f64 = 1.0;
/// Starting and storing a vector of sums.
const SUM_COST: f64 = 6.0;
/// A phase of its own.
const PHASE_COST: f64 = 10_000.0;
/// The most memory that transformed filters may take during a run.
const SHARED_BYTES: usize = 4 << 20;

/// The sizes of the products: for each value of a tile, `[cells × cell_tiles, depth] × [depth, columns]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Products {
    pub values: usize,
    pub cells: usize,
    pub cell_tiles: usize,
    pub depth: usize,
    pub columns: usize,
}

/// A task is a block of cells times a group of panels.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub block_cells: usize,
    pub group_panels: usize,
    pub blocks: usize,
    pub groups: usize,
    /// Whether a first phase transforms the filters for all tasks, instead of each task for itself.
    pub shares_filters: bool,
    /// The time that it takes.
    pub cost: f64,
}

impl Plan {
    /// The plan that ends soonest on `threads` threads.
    pub fn new(isa: Isa, products: Products, threads: usize) -> Self {
        let Products { values, cells, cell_tiles, depth, columns } = products;
        let (width, lanes, threads) = (isa.nr(), isa.lanes(), threads.max(1));
        let panels = columns.div_ceil(width);
        let plan = |block_cells: usize, groups: usize, shares_filters: bool| {
            let group_panels = panels.div_ceil(groups);
            let (blocks, groups) = (cells.div_ceil(block_cells), panels.div_ceil(group_panels));
            let tiles = (block_cells * cell_tiles) as f64;
            let vectors = (group_panels * width).min(columns).div_ceil(lanes) as f64;
            let filter_cost = if shares_filters { FETCH_COST } else { FILTER_COST };
            let task = (tiles + filter_cost) * depth as f64 * vectors
                + tiles * (TRANSFORM_COST * depth.div_ceil(lanes) as f64 + (TRANSFORM_COST + SUM_COST) * vectors);
            // Threads are never quite in step, so on average one waits for a part of another's last task.
            let turns = (blocks * groups).div_ceil(threads) as f64 + if threads > 1 { 0.1 } else { 0.0 };
            let each = FILTER_COST / threads as f64 + if threads > 1 { HANDOVER_COST * lanes as f64 } else { 0.0 };
            let sharing = (values * depth * columns.div_ceil(lanes)) as f64 * each + PHASE_COST;
            let cost = values as f64 * task * turns + if shares_filters { sharing } else { 0.0 };
            Self { block_cells, group_panels, blocks, groups, shares_filters, cost }
        };

        // A block's transformed inputs and one panel of its products should stay in the second-level cache. But a
        // block must also be tall enough to pay for what it does to get the filters.
        let cached_tiles = l2_bytes() / 2 / (values * (depth + width) * size_of::<f32>());
        let may_share = values * depth * panels * width * size_of::<f32>() <= SHARED_BYTES;
        let mut best = Self { cost: f64::INFINITY, ..plan(1, 1, false) };
        for shares_filters in [false, true].into_iter().filter(|&shares| may_share || !shares) {
            let least_tiles = if shares_filters { 4 * isa.mr() } else { 9 * isa.mr() };
            let most_cells = cached_tiles.clamp(least_tiles, 16 * isa.mr()).div_ceil(cell_tiles);
            let fewest = cells.div_ceil(most_cells);
            for blocks in [fewest, fewest.next_multiple_of(threads), 2 * fewest, 4 * fewest] {
                for groups in [1, 2, 4, threads.div_ceil(blocks), threads] {
                    let candidate = plan(cells.div_ceil(blocks), groups, shares_filters);
                    if candidate.cost < best.cost {
                        best = candidate;
                    }
                }
            }
        }
        best
    }
}
