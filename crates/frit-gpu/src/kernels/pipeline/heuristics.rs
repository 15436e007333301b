//! Chooses the tiles that are worth timing for a matmul, by estimating each.
//!
//! The estimate is in nanoseconds, with figures from an H200. It only has to rank tiles, and put the best near the top.

use frit_ir::{DType, Dim, Result};

use super::{Tile, Tiled, Unit};
use crate::Capabilities;
use crate::kernels::Lowering;
use crate::kernels::gemm::Gemm;

/// Every candidate is compiled when a model is first loaded.
const MOST_CANDIDATES: usize = 4;

/// A tile whose estimate is this many times the best is not offered.
const HOPELESS: f64 = 1.3;

/// A part of K that a workgroup takes by itself has at least this many tiles.
const LEAST_STEPS: usize = 4;

/// What an open depth or number of columns is taken to be.
const TYPICAL_LENGTH: usize = 512;

impl Unit {
    fn tiles(self) -> &'static [Tile] {
        const THREAD: &[Tile] = &[Tile::new(64, 128, 3), Tile::new(64, 64, 3), Tile::new(64, 32, 4)];
        const WARP: &[Tile] = &[
            Tile::new(128, 128, 3),
            Tile::new(64, 128, 3),
            Tile::new(128, 64, 3),
            Tile::new(64, 64, 4),
            Tile::new(64, 32, 6),
        ];
        const WARPGROUP: &[Tile] = &[
            Tile::new(64, 128, 3),
            Tile::new(128, 128, 3),
            Tile::new(128, 192, 5),
            Tile::new(128, 256, 4),
            Tile::new(128, 128, 5),
            Tile::new(64, 128, 4),
            Tile::new(128, 64, 3),
            Tile::new(64, 64, 3),
            Tile::new(64, 64, 6),
            Tile::new(64, 32, 6),
        ];
        match self {
            Self::Thread => THREAD,
            Self::Warp => WARP,
            Self::Warpgroup => WARPGROUP,
        }
    }

    /// The time that an SM takes for each sum of a tile, at each step.
    fn time_per_sum(self, dtype: DType) -> f64 {
        match self {
            Self::Thread => 0.16,
            Self::Warp if dtype == DType::F32 => 0.03,
            Self::Warp => 0.015,
            Self::Warpgroup => 0.002,
        }
    }
}

/// The lengths of a matmul, as numbers.
#[derive(Clone, Copy)]
struct Lengths {
    batch: usize,
    rows: usize,
    columns: usize,
    depth: usize,
}

/// The tile that sizes are counted in.
const MEASURE: Tile = Tile::new(64, 64, 0);

impl Lengths {
    /// Those of `product`, where its open ones make it about `tiles` times [`MEASURE`].
    fn of(gemm: &Gemm, tiles: usize) -> Self {
        let [columns, depth] = [&gemm.right.lines(), &gemm.depth].map(|dim| dim.as_usize().unwrap_or(TYPICAL_LENGTH));
        let (batch, rows) = (gemm.batch.as_usize(), gemm.left.lines().as_usize());
        let wanted = |others: usize| tiles.div_ceil(others.saturating_mul(columns.div_ceil(MEASURE.columns)).max(1));
        let rows = rows.unwrap_or_else(|| wanted(batch.unwrap_or(1)) * MEASURE.rows);
        Self { batch: batch.unwrap_or_else(|| wanted(rows.div_ceil(MEASURE.rows))), rows, columns, depth }
    }

    fn tiles(self, tile: Tile) -> f64 {
        self.batch as f64 * self.rows.div_ceil(tile.rows) as f64 * self.columns.div_ceil(tile.columns) as f64
    }
}

impl Tiled<'_> {
    fn estimate(&self, lengths: Lengths, device: &Capabilities) -> f64 {
        let (Tile { rows, columns, .. }, pipeline) = (self.tile, self.pipeline(device));
        let steps = lengths.depth.div_ceil(self.step()).div_ceil(self.split_k) as f64;
        let groups = (lengths.tiles(self.tile) * self.split_k as f64 / device.multiprocessors as f64).ceil();
        let waves = (groups / self.resident(device) as f64).ceil();

        // A SM is busy with copying lines, multiplying, and storing sums. A workgroup by itself also waits.
        let (lines, sums) = ((rows + columns) as f64, (rows * columns) as f64);
        let step = 1.5 * lines + self.unit.time_per_sum(self.dtype) * sums;
        let wait = if pipeline.overlap == 0 { 200.0 } else { 60.0 };
        let tiles = (groups * step).max(waves * (step + wait)) * steps + groups * 0.04 * sums + waves * 1200.0;
        let results = lengths.batch as f64 * lengths.rows as f64 * lengths.columns as f64;
        if self.split_k == 1 { tiles } else { tiles + 1200.0 + 0.002 * results * self.split_k as f64 }
    }

    /// This matmul with each tile that may be the fastest, the likeliest first.
    fn ranked(self, lengths: Lengths, device: &Capabilities) -> Vec<Self> {
        let mut estimated = Vec::new();
        for &tile in self.unit.tiles() {
            let most = lengths.depth / (LEAST_STEPS * self.step());
            let filling =
                |groups: usize| ((groups * device.multiprocessors) as f64 / lengths.tiles(tile).max(1.0)) as usize;
            let splits =
                [1, filling(1), filling(2)].map(|split_k| Self { tile, split_k: split_k.min(most).max(1), ..self });
            estimated.extend(splits.map(|tiled| (tiled.estimate(lengths, device), tiled)));
        }
        estimated.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (bound, mut ranked) = (HOPELESS * estimated[0].0, Vec::<Self>::new());
        // A short depth leaves stages unused, which makes tiles alike.
        let kernel = |tiled: &Self| (Tile { stages: tiled.pipeline(device).stages, ..tiled.tile }, tiled.split_k);
        for (_, tiled) in estimated.into_iter().take_while(|&(time, _)| time <= bound) {
            if ranked.iter().all(|other| kernel(other) != kernel(&tiled)) {
                ranked.push(tiled);
            }
        }
        ranked
    }
}

pub fn lower(l: &mut Lowering<'_>, gemm: &Gemm) -> Result<()> {
    let (dtype, unit) = match l.matrix_type() {
        None => (DType::F32, Unit::Thread),
        // Warpgroups would cut a TF32 factor short instead of rounding it.
        Some(dtype) if dtype != DType::F32 && l.capabilities.has_warpgroups() => (dtype, Unit::Warpgroup),
        Some(dtype) => (dtype, Unit::Warp),
    };
    let (tiles, multiprocessors) = (MEASURE.count(gemm), l.capabilities.multiprocessors);
    let offer = |l: &mut Lowering<'_>, typical: usize, most: usize| {
        let tiled = Tiled { gemm, dtype, unit, tile: MEASURE, split_k: 1 };
        let ranked = tiled.ranked(Lengths::of(gemm, typical), l.capabilities);
        l.candidates(ranked.len().min(most), |l, index| ranked[index].lower(l))
    };
    if tiles.as_const().is_some() {
        return offer(l, 0, MOST_CANDIDATES);
    }
    // Open sizes get the best two for a small, a middling and a large matmul.
    l.choose(&tiles, multiprocessors / 2, |l, is_small| match is_small {
        true => offer(l, multiprocessors / 4, 2),
        false => l.choose(&tiles, Dim::from(4 * multiprocessors), |l, is_middling| {
            offer(l, if is_middling { 3 * multiprocessors / 2 } else { 24 * multiprocessors }, 2)
        }),
    })
}
