//! A tile of sums in the registers of a workgroup, and the three ways to add to it.

use frit_ir::DType;

use super::Tile;
use super::feed::{Feed, LINE_BYTES};
use crate::lang::{Builder, STEP_BYTES, Value, Variable, WARP, WARPGROUP, WideLeft};

/// The chunk that each multiplication of a tile starts at.
fn steps() -> impl Iterator<Item = usize> {
    (0..LINE_BYTES).step_by(STEP_BYTES).map(|bytes| bytes / 16)
}

/// What multiplies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// Each thread by itself, in full `f32`.
    Thread,
    /// Tensor cores, from registers.
    Warp,
    /// Tensor cores, straight from shared memory and in the background.
    Warpgroup,
}

pub struct Sums<'k> {
    k: &'k Builder,
    dtype: DType,
    unit: Unit,
    /// This thread's row in every 8, and its pair of columns.
    own: [Value<'k>; 2],
    /// The warp's first row and column in the tile.
    first: [Value<'k>; 2],
    /// For each 16 of the warp's rows, four for each 8 of its columns.
    bands: Vec<Vec<Variable<'k>>>,
}

impl<'k> Sums<'k> {
    pub fn new(k: &'k Builder, dtype: DType, tile: Tile, unit: Unit) -> Self {
        // Each unit reads its own rows and columns from shared memory, so a square share reads least.
        let across = match unit {
            Unit::Thread => tile.columns / 32,
            Unit::Warp => (tile.columns / 32).min(2).max(tile.columns / 64),
            Unit::Warpgroup => 1,
        };
        let lane = k.thread() % WARP;
        // Shared memory serves a warp twice as fast if threads 1 apart, or else those 2 apart, read the same bytes.
        let own = if unit == Unit::Thread { [lane / 2 % 8, lane / 16 * 2 + lane % 2] } else { [lane / 4, lane % 4] };
        let (warp, columns) = (k.thread() / WARP, tile.columns / across);
        let band = |_| (0..columns / 2).map(|_| k.variable(k.constant(0f32))).collect();
        let first = [warp / across * (16 * across), warp % across * columns];
        Self { k, dtype, unit, own, first, bands: (0..across).map(band).collect() }
    }

    /// Adds the product of the tiles in a stage. A warpgroup only starts to.
    pub fn add(&self, [left, right]: &[Feed<'_, 'k>; 2], stage: Value<'k>) {
        match self.unit {
            Unit::Thread => {
                self.k.repeat(0, left.buffer.width, 1, |chunk| self.add_by_threads(left, right, stage, chunk))
            }
            Unit::Warp => steps().for_each(|chunk| self.add_by_warps(left, right, stage, chunk)),
            Unit::Warpgroup => self.add_by_warpgroups(left, right, stage),
        }
    }

    fn add_by_threads(&self, left: &Feed<'_, 'k>, right: &Feed<'_, 'k>, stage: Value<'k>, chunk: Value<'k>) {
        let load = |feed: &Feed<'_, 'k>, line: Value<'k>, further: usize| {
            feed.buffer.memory.load(
                feed.buffer.index(line, chunk) + stage * (feed.lines * feed.buffer.width) + further * feed.buffer.width,
            )
        };
        let rows: Vec<_> =
            (0..2 * self.bands.len()).map(|at| load(left, self.first[0] + self.own[0], 8 * at)).collect();
        for at in 0..self.bands[0].len() / 2 {
            let column = load(right, self.first[1] + self.own[1] * 2 + at % 2, at / 2 * 8);
            for (depth, &factor) in column.iter().enumerate() {
                for (down, row) in rows.iter().enumerate() {
                    let sum = self.bands[down / 2][at / 2 * 4 + down % 2 * 2 + at % 2];
                    sum.set(row[depth].fma(factor, sum.get()));
                }
            }
        }
    }

    fn add_by_warpgroups(&self, left: &Feed<'_, 'k>, right: &Feed<'_, 'k>, stage: Value<'k>) {
        let (k, sums) = (self.k, &self.bands[0]);
        let firsts = [stage * left.lines + k.thread() / WARPGROUP * 64, stage * right.lines];
        k.begin_mma(sums);
        for chunk in steps() {
            let (left, right) = (left.buffer.describe(firsts[0], chunk, 0), right.buffer.describe(firsts[1], chunk, 0));
            k.wide_multiply(self.dtype, WideLeft::Shared(left), (right, false), sums);
        }
        k.commit_mma();
    }

    fn add_by_warps(&self, left: &Feed<'_, 'k>, right: &Feed<'_, 'k>, stage: Value<'k>, chunk: usize) {
        let (k, lane) = (self.k, self.k.thread() % WARP);
        let load = |feed: &Feed<'_, 'k>, [line, half]: [Value<'k>; 2], further: usize| {
            let index = feed.buffer.index(line, half + chunk) + (stage * feed.lines + further) * feed.buffer.width;
            let words = k.load_blocks::<4>(feed.buffer.memory, index, false);
            if self.dtype == DType::F32 { words.map(|word| k.round_to_tf32(word)) } else { words }
        };
        let rows = |band| load(left, [self.first[0] + lane % 16, lane / 16], 16 * band);
        let rows: Vec<_> = (0..self.bands.len()).map(rows).collect();
        for pair in 0..self.bands[0].len() / 8 {
            let columns = load(right, [self.first[1] + lane / 16 * 8 + lane % 8, lane / 8 % 2], 16 * pair);
            for (band, &rows) in self.bands.iter().zip(&rows) {
                for (sums, columns) in band[8 * pair..][..8].chunks(4).zip(columns.chunks(2)) {
                    let old = std::array::from_fn(|at| sums[at].get());
                    let new = k.multiply(self.dtype, rows, [columns[0], columns[1]], old);
                    sums.iter().zip(new).for_each(|(sum, value)| sum.set(value));
                }
            }
        }
    }

    /// Waits until at most `pending` calls of [`Sums::add`] are still at work.
    pub fn wait(&self, pending: usize) {
        if self.unit == Unit::Warpgroup {
            self.k.await_mma(pending, &self.bands[0]);
        }
    }

    /// The column that a line of the right side's tile must hold, for each thread to get `run` neighboring sums.
    ///
    /// A thread has two neighbors in every eight. Ordering the columns to suit saves a trip through shared memory.
    pub fn column_of(line: Value<'k>, run: usize) -> Value<'k> {
        line / (4 * run) * (4 * run) + line % 8 / 2 * run + line % (4 * run) / 8 * 2 + line % 2
    }

    /// This thread's runs of sums, each with its row and its first column in the tile.
    pub fn runs(&self, run: usize) -> Vec<([Value<'k>; 2], Vec<Value<'k>>)> {
        let (row, column, mut runs) = (self.first[0] + self.own[0], self.first[1] + self.own[1] * run, Vec::new());
        for (down, band) in self.bands.iter().enumerate() {
            for (across, blocks) in band.chunks(2 * run).enumerate() {
                for half in 0..2 {
                    let values = blocks.chunks(4).flat_map(|block| &block[2 * half..][..2]).map(|sum| sum.get());
                    runs.push(([row + (16 * down + 8 * half), column + 4 * run * across], values.collect()));
                }
            }
        }
        runs
    }
}
