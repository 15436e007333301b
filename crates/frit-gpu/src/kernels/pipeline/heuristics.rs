//! Chooses the tiles that are worth timing for a matmul, by estimating each.
//!
//! The estimate is in nanoseconds, with figures from an H200. It only has to rank tiles, and put the best near the top.

use frit_ir::{DType, Dim, Result};

use super::persistent::{Persistent, Schedule};
use super::{Tile, Tiled, Unit, terms};
use crate::Capabilities;
use crate::kernels::Lowering;
use crate::kernels::gemm::Gemm;
use crate::lang::LINE_BYTES;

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
        const TERMS: &[Tile] = &[Tile::new(64, 128, 3), Tile::new(64, 64, 4), Tile::new(64, 32, 4)];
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
            Self::WarpOnTerms => TERMS,
            Self::Warp => WARP,
            Self::Warpgroup => WARPGROUP,
        }
    }

    /// The time that an SM takes for each sum of a tile, at each step.
    fn time_per_sum(self, dtype: DType) -> f64 {
        match self {
            Self::Thread => 0.16,
            Self::WarpOnTerms => 0.13,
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
        let step = 1.5 * lines + self.unit.time_per_sum(self.factors[0]) * sums;
        let wait = if pipeline.overlap == 0 { 200.0 } else { 60.0 };
        let tiles = (groups * step).max(waves * (step + wait)) * steps + groups * 0.04 * sums + waves * 1200.0;
        let results = lengths.batch as f64 * lengths.rows as f64 * lengths.columns as f64;
        if self.split_k == 1 { tiles } else { tiles + 1200.0 + 0.002 * results * self.split_k as f64 }
    }

    /// This matmul with each tile that may be the fastest, the likeliest first.
    fn ranked(self, lengths: Lengths, device: &Capabilities) -> Vec<Self> {
        let mut estimated = Vec::new();
        // A thread has no room for two sets of more sums.
        for &tile in self.unit.tiles().iter().filter(|tile| tile.columns <= 128 || !self.gemm.is_fp8()) {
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
        let kernel = |tiled: &Self| {
            // Kernels on terms take long to compile, so each tile is offered once.
            let split_k = if self.unit == Unit::WarpOnTerms { 1 } else { tiled.split_k };
            (Tile { stages: tiled.pipeline(device).stages, ..tiled.tile }, split_k)
        };
        for (_, tiled) in estimated.into_iter().take_while(|&(time, _)| time <= bound) {
            if ranked.iter().all(|other| kernel(other) != kernel(&tiled)) {
                ranked.push(tiled);
            }
        }
        ranked
    }
}

/// Rows, columns, warpgroups and consumers. A thread has at most 160 sums, or 96 if there are three warpgroups.
const SCHEDULES: &[[usize; 4]] = &[
    [128, 256, 2, 1],
    [128, 192, 2, 1],
    [192, 192, 3, 1],
    [128, 160, 1, 2],
    [128, 128, 1, 2],
    [128, 96, 1, 2],
    [64, 256, 1, 2],
    [64, 192, 1, 2],
    [64, 128, 1, 3],
    [128, 64, 1, 3],
    [64, 64, 1, 3],
    [128, 32, 1, 3],
];

/// A matmul of terms or of 8-bit floats keeps two sets of sums.
const SCHEDULES_OF_TWO_SETS: &[[usize; 4]] =
    &[[128, 192, 2, 1], [128, 128, 2, 1], [256, 64, 2, 1], [128, 64, 2, 1], [128, 32, 2, 1]];

impl Persistent<'_> {
    fn estimate(&self, Schedule { rows, columns, consumers, .. }: Schedule, lengths: Lengths, l: &Lowering<'_>) -> f64 {
        let waves = (lengths.tiles(Tile::new(rows, columns, 0)) / l.capabilities.multiprocessors as f64).ceil();
        let (lines, sums) = ((rows + columns) as f64, (rows * columns) as f64);
        let step = (0.0177 * sums * self.used_bytes() as f64 / LINE_BYTES as f64).max(0.8 * lines + 37.0);
        // Consumers that take turns hide some of the time for storing.
        waves * (step * self.steps() as f64 + if consumers == 1 { 0.125 } else { 0.115 } * sums)
    }

    /// Those of the schedules that fit and may be the fastest, the likeliest first.
    fn ranked(&self, schedules: &[[usize; 4]], lengths: Lengths, l: &Lowering<'_>) -> Vec<Schedule> {
        let schedules = schedules.iter().map(|&[rows, columns, warpgroups, consumers]| Schedule {
            rows,
            columns,
            warpgroups,
            consumers,
        });
        let fitting = schedules.filter(|own| own.rows <= lengths.rows && own.columns <= lengths.columns);
        let mut estimated: Vec<_> = fitting.map(|own| (self.estimate(own, lengths, l), own)).collect();
        estimated.sort_by(|a, b| a.0.total_cmp(&b.0));
        estimated.iter().take_while(|(time, _)| *time <= HOPELESS * estimated[0].0).map(|&(_, own)| own).collect()
    }
}

/// Whether a matmul is worth a persistent kernel. A small one gains more by starting while the launch before it ends,
/// which leaves no room for so many stages.
fn is_large(l: &Lowering<'_>, lengths: Lengths) -> bool {
    lengths.tiles(MEASURE) > l.capabilities.multiprocessors as f64
}

pub fn lower(l: &mut Lowering<'_>, gemm: &Gemm) -> Result<()> {
    let (factors, unit) = match gemm.matrix_types(l) {
        // Most other cards' tensor cores are not six times as fast as their plain arithmetic.
        None if l.capabilities.has_warpgroups() => ([DType::F32; 2], Unit::WarpOnTerms),
        None => ([DType::F32; 2], Unit::Thread),
        // Warpgroups would cut a TF32 factor short instead of rounding it.
        Some(factors) if factors[0] != DType::F32 && l.capabilities.has_warpgroups() => (factors, Unit::Warpgroup),
        Some(factors) => (factors, Unit::Warp),
    };
    let persistent = Persistent::new(l, gemm, factors).filter(|_| unit == Unit::Warpgroup);
    let fitting = if gemm.is_fp8() { SCHEDULES_OF_TWO_SETS } else { SCHEDULES };
    for_each_size(l, gemm, |l, lengths, most| {
        let persistent = persistent.as_ref().filter(|_| is_large(l, lengths));
        let mut schedules = persistent.map_or(Vec::new(), |persistent| persistent.ranked(fitting, lengths, l));
        let mut ranked = Tiled { gemm, factors, unit, tile: MEASURE, split_k: 1 }.ranked(lengths, l.capabilities);
        schedules.truncate((most - 1).max(2));
        ranked.truncate(most.saturating_sub(schedules.len()).max(1));
        l.candidates(ranked.len() + schedules.len(), |l, index| match persistent.zip(index.checked_sub(ranked.len())) {
            Some((persistent, index)) => persistent.lower(l, schedules[index]),
            None => ranked[index].lower(l),
        })
    })
}

/// Adds launches that multiply in full `f32` on tensor cores, for the sizes where those may gain.
pub fn lower_in_terms(l: &mut Lowering<'_>, gemm: &Gemm) -> Result<()> {
    let Some(terms) = terms::of(l, gemm) else { return Ok(()) };
    let Some(persistent) = Persistent::of_terms(l, &terms, gemm) else { return Ok(()) };
    for_each_size(l, gemm, |l, lengths, most| {
        let schedules =
            if is_large(l, lengths) { persistent.ranked(SCHEDULES_OF_TWO_SETS, lengths, l) } else { Vec::new() };
        l.candidates(schedules.len().min(most / 2), |l, index| persistent.lower(l, schedules[index]))
    })
}

/// Calls `offer` with the lengths to rank by, and the most candidates to make. Open sizes get two each for a small, a
/// middling and a large matmul.
fn for_each_size(
    l: &mut Lowering<'_>,
    gemm: &Gemm,
    offer: impl Fn(&mut Lowering<'_>, Lengths, usize) -> Result<()>,
) -> Result<()> {
    let (tiles, multiprocessors) = (MEASURE.count(gemm), l.capabilities.multiprocessors);
    if tiles.as_const().is_some() {
        return offer(l, Lengths::of(gemm, 0), MOST_CANDIDATES);
    }
    l.choose(&tiles, multiprocessors / 2, |l, is_small| match is_small {
        true => offer(l, Lengths::of(gemm, multiprocessors / 4), 2),
        false => l.choose(&tiles, Dim::from(4 * multiprocessors), |l, is_middling| {
            offer(l, Lengths::of(gemm, if is_middling { 3 * multiprocessors / 2 } else { 24 * multiprocessors }), 2)
        }),
    })
}
