//! GEMM, and so convolutions as implicit GEMM: tiled where M and N are both long, and direct where one is short. A long K
//! is shared among workgroups, which is split-K.

use std::ops::Range;

use frit_compiler::View;
use frit_ir::{DType, Dim, Result};

use super::context::Context;
use super::operand::{Operand, Output};
use super::team::Teams;
use super::tile::{Factor, Share, Stage, multiply, pitch};
use super::{Lowering, THREADS, dividing, fp8, fragments, pipeline, stretched, wide};
use crate::lang::Value;

/// With this many rows or fewer, reading the right side is all the work, and tiles would only add to it.
const FEW_ROWS: usize = 4;

/// A part of K that a workgroup takes by itself is at least this long.
const LEAST_PART: usize = 128;

/// `result[batch, row, column]` is the sum over K of `left[batch, row, ..] * right[batch, column, ..]`.
pub struct Gemm {
    pub left: Factor,
    pub right: Factor,
    pub batch: Dim,
    pub depth: Dim,
    /// Whether the batches are a convolution's groups, which lie side by side in the result's last axis.
    pub is_grouped: bool,
}

/// The part of the result that one workgroup computes.
#[derive(Clone, Copy)]
struct Tile {
    /// Those of the tile, and those of each thread.
    rows: (usize, usize),
    columns: (usize, usize),
    /// What is multiplied between two barriers.
    depth: usize,
}

/// See [`Gemm::target`].
pub enum Target<'a, 'k> {
    Partial(Operand<'a, 'k>),
    Whole(&'a Gemm, &'a Context<'k>, Output<'a, 'k>),
}

impl<'k> Target<'_, 'k> {
    pub fn write(&self, [part, batch, row, column]: [Value<'k>; 4], sums: &[Value<'k>]) {
        match self {
            Self::Partial(partial) => partial.write(&[(0..1, part), (1..2, batch), (2..3, row), (3..4, column)], sums),
            Self::Whole(gemm, cx, output) => {
                output.write(&gemm.position(cx, [batch, row, column]), &narrowed(cx, sums));
            }
        }
    }
}

pub fn matmul(l: &mut Lowering<'_>) -> Result<()> {
    let (inputs, output) = (&l.step.inputs, &l.step.outputs[0]);
    let batch = &output.shape[..output.rank() - 2];
    let (left, right) =
        (Factor::rows_of(stretched(&inputs[0], batch)), Factor::columns_of(&stretched(&inputs[1], batch)));
    let depth = inputs[0].shape[output.rank() - 1].clone();
    Gemm { left, right, batch: Dim::product(batch), depth, is_grouped: false }.lower(l)
}

impl Gemm {
    pub fn lower(&self, l: &mut Lowering<'_>) -> Result<()> {
        let (rows, columns) = (self.left.lines(), self.right.lines());
        let has_tensor_cores = self.matrix_types(l).is_some();
        // A convolution reads each pixel many times, which tensor cores do faster even if most of their columns are idle.
        let is_narrow = columns.is_at_most(&FEW_ROWS.into()) && !(has_tensor_cores && self.left.window.is_some());
        if self.dtype().size() != 4 || is_narrow {
            return self.direct(l);
        }
        // In full f32, the pipeline only gains where it copies both sides as they are.
        let is_single = self.dtype() == DType::F32 && l.capabilities.has_matrix_units();
        let suits_pipeline = is_single && self.left.runs_along_depth() && self.right.runs_along_depth();
        l.choose(&rows, FEW_ROWS, |l, are_few| match (are_few, has_tensor_cores) {
            (true, _) => self.direct(l),
            (false, true) => pipeline::lower(l, self),
            (false, false) => l.candidates(3, |l, index| match index {
                0 if suits_pipeline => pipeline::lower(l, self),
                0 if l.uses_fragments() && self.dtype() == DType::F32 => fragments::lower(l, self),
                1 if !(suits_pipeline && l.capabilities.has_warpgroups()) => self.choose_tiles(l),
                2 if is_single => pipeline::lower_in_terms(l, self),
                _ => Ok(()),
            }),
        })
    }

    fn choose_tiles(&self, l: &mut Lowering<'_>) -> Result<()> {
        let (small, large) = match self.right.lines().as_usize().unwrap_or(usize::MAX) {
            ..=32 => (
                Tile { rows: (64, 4), columns: (32, 2), depth: 16 },
                Tile { rows: (128, 4), columns: (32, 4), depth: 8 },
            ),
            33..=64 => (
                Tile { rows: (64, 4), columns: (64, 4), depth: 16 },
                Tile { rows: (128, 8), columns: (64, 4), depth: 16 },
            ),
            _ => (
                Tile { rows: (64, 4), columns: (64, 4), depth: 16 },
                Tile { rows: (128, 8), columns: (128, 8), depth: 8 },
            ),
        };
        let multiprocessors = l.capabilities.multiprocessors;
        l.choose(&self.tiles(large), multiprocessors - 1, |l, leaves_some_idle| match leaves_some_idle {
            false => self.tiled(l, large, &Dim::ONE),
            true => {
                let wanted = Dim::from(2 * multiprocessors).div_floor(self.tiles(small).maximum(1));
                let split_k = wanted.minimum(self.depth.div_floor(LEAST_PART));
                l.choose(&split_k, 1, |l, is_whole| self.tiled(l, small, if is_whole { &Dim::ONE } else { &split_k }))
            }
        })
    }

    /// The type of the sums.
    pub fn dtype(&self) -> DType {
        if self.left.view.dtype == DType::U8 { DType::I32 } else { wide(self.left.view.dtype) }
    }

    /// Whether its factors are 8-bit floats, whose sums must leave the tensor cores often, since those keep few bits of them.
    pub fn is_fp8(&self) -> bool {
        self.left.view.dtype.is_fp8()
    }

    /// The types that tensor cores multiply its factors in, if they can.
    pub fn matrix_types(&self, l: &Lowering<'_>) -> Option<[DType; 2]> {
        match [self.left.view.dtype, self.right.view.dtype] {
            floats if self.is_fp8() => Some(floats),
            bytes @ [DType::U8 | DType::I8, DType::U8 | DType::I8] => {
                l.capabilities.has_matrix_units().then_some(bytes)
            }
            _ => l.matrix_type().filter(|_| self.dtype() == DType::F32).map(|dtype| [dtype; 2]),
        }
    }

    fn tiles(&self, tile: Tile) -> Dim {
        &self.batch * self.left.lines().div_ceil(tile.rows.0) * self.right.lines().div_ceil(tile.columns.0)
    }

    /// Where an element is in the step's result.
    pub fn position<'k>(
        &self,
        cx: &Context<'k>,
        [batch, row, column]: [Value<'k>; 3],
    ) -> Vec<(Range<usize>, Value<'k>)> {
        let last = cx.lowering.step.outputs[0].rank() - 1;
        match self.is_grouped {
            true => vec![(0..last, row), (last..last + 1, batch * cx.size(&self.right.lines()) + column)],
            false => vec![(0..last - 1, batch), (last - 1..last, row), (last..last + 1, column)],
        }
    }

    /// Where sums go, `lanes` columns at a time: to `partial [parts, batch, rows, columns]`, or else to the step's result.
    pub fn target<'a, 'k>(&'a self, cx: &'a Context<'k>, partial: Option<&View>, lanes: usize) -> Target<'a, 'k> {
        match partial {
            Some(view) => Target::Partial(cx.operand(view, lanes)),
            None => Target::Whole(self, cx, cx.output(lanes)),
        }
    }

    /// Each workgroup takes a tile of the result over one of `parts` of K. While it multiplies what is in one half
    /// of its shared memory, the next tiles are on their way to the other.
    fn tiled(&self, l: &mut Lowering<'_>, tile: Tile, split_k: &Dim) -> Result<()> {
        let (rows, columns, dtype) = (self.left.lines(), self.right.lines(), self.dtype());
        let shape = [split_k.clone(), self.batch.clone(), rows.clone(), columns.clone()];
        let partial = (*split_k != 1).then(|| l.scratch(dtype, &shape));
        let grid = [split_k, &self.batch, &rows.div_ceil(tile.rows.0), &columns.div_ceil(tile.columns.0)];
        let part_depth = self.depth.div_ceil(tile.depth).div_ceil(split_k.maximum(1)) * tile.depth;
        let name = format!(
            "{} x {} tiles{}",
            tile.rows.0,
            tile.columns.0,
            if *split_k == 1 { "" } else { ", split in depth" }
        );

        l.launch(&name, THREADS, |cx| {
            let (k, [part, batch, tile_row, tile_column]) = (cx.k, cx.split(cx.k.group(), grid));
            let (shares, firsts) =
                (Share::both(k, [tile.rows, tile.columns]), [tile_row * tile.rows.0, tile_column * tile.columns.0]);
            let stages = [(&self.left, tile.rows.0), (&self.right, tile.columns.0)]
                .map(|(factor, lines)| Stage::new(cx, factor, lines, tile.depth));
            let halves = shares.map(|share| tile.depth * pitch(share.lines));
            let shared = halves.map(|half| k.shared(dtype, 2 * half));
            let start = part * cx.size(&part_depth);
            let end = (start + cx.size(&part_depth)).min(cx.size(&self.depth));
            let fetch = |depth| [0, 1].map(|side| stages[side].fetch([batch, firsts[side], depth], end));
            let put = |fetched: [_; 2], half| {
                fetched
                    .into_iter()
                    .enumerate()
                    .for_each(|(side, values)| stages[side].put(values, shared[side], k.index(halves[side]) * half));
                k.barrier();
            };

            let sums: Vec<_> = (0..tile.rows.1 * tile.columns.1).map(|_| k.variable(k.index(0).cast(dtype))).collect();
            let current = || sums.iter().map(|sum| sum.get()).collect::<Vec<_>>();
            put(fetch(start), k.index(0));
            k.repeat(start, end, tile.depth, |depth| {
                let (half, next, mut block) = ((depth - start) / tile.depth % 2, fetch(depth + tile.depth), current());
                multiply(&mut block, shares, [0, 1].map(|side| (shared[side], half * halves[side])), tile.depth);
                sums.iter().zip(block).for_each(|(sum, value)| sum.set(value));
                put(next, half ^ 1);
            });

            let lanes = dividing(&columns, shares[1].run());
            let target = self.target(cx, partial.as_ref(), lanes);
            for (at, values) in current().chunks(lanes).enumerate() {
                let row = firsts[0] + shares[0].line(at * lanes / tile.columns.1);
                let column = firsts[1] + shares[1].line(at * lanes % tile.columns.1);
                k.when(cx.is_inside(row, &rows, tile.rows.0) & cx.is_inside(column, &columns, tile.columns.0), || {
                    target.write([part, batch, row, column], values);
                });
            }
            Dim::product(grid)
        })?;
        partial.map_or(Ok(()), |partial| self.add_parts(l, &partial))
    }

    /// Sums `partial [parts, batch, rows, columns]` over its parts, into the step's result.
    pub fn add_parts(&self, l: &mut Lowering<'_>, partial: &View) -> Result<()> {
        let (shape, lanes) = (&partial.shape, dividing(&partial.shape[3], 4));
        l.for_each("sum of split_k", (&Dim::product(&shape[1..]), lanes), |cx, at| {
            let (k, source) = (cx.k, cx.operand(partial, lanes));
            let sums: Vec<_> = (0..lanes).map(|_| k.variable(source.zero())).collect();
            k.repeat(0, cx.size(&shape[0]), 1, |part| {
                sums.iter()
                    .zip(source.read(&[(0..1, part), (1..4, at)]))
                    .for_each(|(sum, value)| sum.set(sum.get() + value));
            });
            let position = self.position(cx, cx.split(at, [&shape[1], &shape[2], &shape[3]]));
            cx.output(lanes).write(&position, &narrowed(cx, &sums.iter().map(|sum| sum.get()).collect::<Vec<_>>()));
        })
    }

    /// A team of threads takes each element of the result, or each few neighbors if the right side lies that way.
    fn direct(&self, l: &mut Lowering<'_>) -> Result<()> {
        let (along_depth, dtype) = (self.right.runs_along_depth(), self.dtype());
        let (axis, lanes) = self.right.run(along_depth, 16 / l.storage(&self.right.view).size().max(2));
        let (deep, broad) = if along_depth { (lanes, 1) } else { (1, lanes) };
        let grid = [&self.batch, &self.left.lines(), &self.right.lines().div_floor(broad)];
        let count = Dim::product(grid);
        let teams = Teams::new(&count, &self.depth.div_floor(deep), along_depth, l.capabilities.multiprocessors);
        l.launch(&format!("direct, {} threads for each sum", teams.size), THREADS, |cx| {
            let (k, team) = (cx.k, teams.join(cx, &count));
            let [batch, row, columns] = cx.split(team.row, grid);
            let (left, right) = (cx.operand(&self.left.view, deep), cx.operand_along(&self.right.view, axis, lanes));
            let sums: Vec<_> = (0..broad).map(|_| k.variable(k.index(0).cast(dtype))).collect();
            k.repeat(team.member * deep, cx.size(&self.depth), teams.size * deep, |depth| {
                let (offset, is_real) = self.left.locate(cx, &left, [batch, row, depth]);
                k.when(is_real, || {
                    let (a, b) = (
                        left.load(offset),
                        right.load(self.right.locate(cx, &right, [batch, columns * broad, depth]).0),
                    );
                    for (lane, b) in b.into_iter().enumerate() {
                        let [a, b] = [(a[lane % deep], &self.left), (b, &self.right)]
                            .map(|(held, factor)| fp8::cast(cx, held, factor.view.dtype, dtype));
                        sums[lane % broad].set(a.fma(b, sums[lane % broad].get()));
                    }
                });
            });
            let sums = team.exchange.reduce(sums.iter().map(|sum| sum.get()).collect(), |a, b| a + b);
            k.when(team.is_leader(), || {
                cx.output(broad).write(&self.position(cx, [batch, row, columns * broad]), &narrowed(cx, &sums));
            });
            teams.groups(&count)
        })
    }
}

/// Sums, in the type that the step gives them.
pub fn narrowed<'k>(cx: &Context<'k>, sums: &[Value<'k>]) -> Vec<Value<'k>> {
    sums.iter().map(|sum| sum.cast(cx.lowering.product_type())).collect()
}
