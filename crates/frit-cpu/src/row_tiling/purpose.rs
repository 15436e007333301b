//! When row tiles pay, and how high they should be.
//!
//! Every row tile reads all the weights, where threads that share out one step's columns read a part each. So row tiles lose
//! on steps with large weights, and are kept for two cases.

use frit_simd::cache::l2_bytes;

/// A lower row tile would not use a weight often enough to pay for fetching it.
const LOWEST: usize = 8;
/// The height from which a matmul runs at full speed.
const COMFORTABLE: usize = 48;
/// A multiple of the micro-kernels' rows.
const HEIGHT_UNIT: usize = 6;
/// With more weights than this, a step is deep enough that passing its results between cores costs little.
const FEW_WEIGHTS: usize = 64 << 10;
/// The multiply-adds of one step on one row tile, up to which a barrier adds several percent: some tens of microseconds.
const SHORT_STEP: usize = 4 << 20;
/// The same where row tiles leave some threads idle, which only pays for steps that take about as long as a barrier.
const TINY_STEP: usize = 256 << 10;
/// The multiply-adds that pay for handing a row tile to another thread.
const WORTH_A_TASK: usize = 64 << 10;

/// What a step does for one row.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The weights that it multiplies by.
    pub weights: usize,
    /// The results that it writes.
    pub columns: usize,
}

impl Load {
    /// In multiply-adds.
    fn cost(self) -> usize {
        self.weights.saturating_add(self.columns.saturating_mul(16))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// Few rows: each thread takes one row tile of this height, for as long as steps cost it no more than `budget`.
    SaveBarriers { height: usize, budget: usize },
    /// Many rows: results that would go out to memory and back stay in the cache.
    StayInCache { rows: usize, threads: usize },
}

impl Purpose {
    pub fn of(rows: usize, threads: usize) -> Self {
        let bands = threads.min(rows / LOWEST);
        match rows.div_ceil(bands.max(1)) {
            height if bands > 1 && height <= 4 * COMFORTABLE => {
                Self::SaveBarriers { height, budget: if bands == threads { SHORT_STEP } else { TINY_STEP } }
            }
            _ => Self::StayInCache { rows, threads },
        }
    }

    /// Whether there are rows enough for it. Asking first spares a search at every step of a small model.
    pub fn is_possible(self) -> bool {
        !matches!(self, Self::StayInCache { rows, threads } if rows / (4 * threads) < COMFORTABLE)
    }

    /// How many of these consecutive steps it suits.
    pub fn steps(self, loads: impl Iterator<Item = Load>) -> usize {
        let mut weights = 0usize;
        let suits = |load: &Load| {
            weights = weights.saturating_add(load.weights);
            match self {
                Self::SaveBarriers { height, budget } => load.weights <= FEW_WEIGHTS && load.cost() <= budget / height,
                Self::StayInCache { .. } => weights <= l2_bytes() / 32,
            }
        };
        loads.take_while(suits).count()
    }

    /// The rows of a row tile, unless the steps are better run one by one. A row takes `row_bytes` of scratch memory.
    pub fn height(self, loads: impl Iterator<Item = Load>, row_bytes: usize) -> Option<usize> {
        match self {
            Self::SaveBarriers { height, .. } => {
                (loads.map(Load::cost).sum::<usize>() * height >= WORTH_A_TASK).then_some(height)
            }
            Self::StayInCache { rows, threads } => {
                let fitting = (l2_bytes() / 4).checked_div(row_bytes)?;
                let height = fitting.min(rows / (4 * threads)).min(8 * COMFORTABLE) / HEIGHT_UNIT * HEIGHT_UNIT;
                (height >= COMFORTABLE && rows.saturating_mul(row_bytes) / threads > 2 * l2_bytes()).then_some(height)
            }
        }
    }
}
