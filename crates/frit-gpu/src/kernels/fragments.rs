//! GEMM and implicit GEMM in `f16` on cooperative matrices.

use frit_compiler::View;
use frit_ir::{Dim, Result};

use super::context::Context;
use super::gemm::{Gemm, narrowed};
use super::padded::{CHUNK, Padded};
use super::pipeline::held_inside;
use super::tile::Factor;
use super::{Lowering, dividing};
use crate::lang::{FRAGMENT, Fragment, Lines, Value, WARP};

/// What is multiplied between two barriers.
const DEPTH: usize = 64;

/// The most fragments of sums that a warp has in a loop that is worth unrolling.
const MOST_UNROLLED: usize = 12;

/// The part of the result that one workgroup computes.
#[derive(Clone, Copy)]
struct Tile {
    /// Its rows and its columns.
    lines: [usize; 2],
    /// The warps that share each of those.
    warps: [usize; 2],
}

const TILES: [Tile; 6] = [
    Tile { lines: [128, 128], warps: [2, 4] },
    Tile { lines: [128, 128], warps: [2, 2] },
    Tile { lines: [128, 96], warps: [4, 1] },
    Tile { lines: [128, 64], warps: [4, 2] },
    Tile { lines: [64, 64], warps: [2, 2] },
    Tile { lines: [128, 32], warps: [4, 1] },
];

/// One workgroup's work.
struct Workgroup<'a, 'k> {
    cx: &'a Context<'k>,
    gemm: &'a Gemm,
    tile: Tile,
    batch: Value<'k>,
    /// The tile's first row and column in the result.
    corner: [Value<'k>; 2],
    /// This warp's first row and column in the tile.
    first: [Value<'k>; 2],
    /// The neighboring columns that are written at once.
    lanes: usize,
    /// This warp's, row by row.
    sums: Vec<Vec<Fragment>>,
}

/// Offers the tiles whose width suits the matmul.
pub fn lower(l: &mut Lowering<'_>, gemm: &Gemm) -> Result<()> {
    let columns = gemm.right.lines().as_usize();
    let suits = |&Tile { lines: [_, own], .. }: &Tile| match columns {
        _ if !own.is_power_of_two() => columns.is_some_and(|columns| columns.is_multiple_of(own)),
        Some(columns) => (columns.min(128).next_multiple_of(32) / 2..columns.max(32) + 64).contains(&own),
        None => own >= 64,
    };
    let tiles: Vec<_> = TILES.into_iter().filter(suits).collect();
    l.candidates(tiles.len(), |l, index| launch(l, gemm, tiles[index]))
}

fn launch(l: &mut Lowering<'_>, gemm: &Gemm, tile @ Tile { lines, warps }: Tile) -> Result<()> {
    let grid = [&gemm.batch, &gemm.left.lines().div_ceil(lines[0]), &gemm.right.lines().div_ceil(lines[1])];
    let name =
        format!("{} x {} tiles on cooperative matrices, for {} subgroups", lines[0], lines[1], warps[0] * warps[1]);
    l.launch(&name, warps[0] * warps[1] * WARP, |cx| {
        let (k, [batch, down, across], warp) = (cx.k, cx.split(cx.k.group(), grid), cx.k.thread() / WARP);
        let (corner, own) = ([down * lines[0], across * lines[1]], [0, 1].map(|side| lines[side] / warps[side]));
        let first = [warp / warps[1] * own[0], warp % warps[1] * own[1]];
        let row = |_| Vec::from_iter((0..own[1] / FRAGMENT).map(|_| k.zero_fragment()));
        let (sums, lanes) = ((0..own[0] / FRAGMENT).map(row).collect(), dividing(&gemm.right.lines(), CHUNK));
        let group = Workgroup { cx, gemm, tile, batch, corner, first, lanes, sums };

        let shared = lines.map(|lines| Padded::new(cx, lines, DEPTH));
        group.multiply_all_but_last(shared);
        // The epilogue's operands take the place of further tiles in the registers.
        let write = group.writer();
        group.multiply(shared);
        write();
        Dim::product(grid)
    })
}

impl<'k> Workgroup<'_, 'k> {
    /// A factor's line for one of the tile's.
    fn line(&self, side: usize, at: Value<'k>) -> Value<'k> {
        let length = [&self.gemm.left, &self.gemm.right][side].lines();
        held_inside(self.cx, self.corner[side] + at, (&length, self.tile.lines[side]), [1, self.lanes][side])
    }

    /// Leaves the last tiles of the factors in `shared`. Each is on its way while the one before is multiplied.
    fn multiply_all_but_last(&self, shared: [Padded<'k>; 2]) {
        let (&Self { cx, gemm, batch, .. }, k) = (self, self.cx.k);
        let operand = |factor: &Factor| {
            let (axis, lanes) = factor.run(true, if factor.runs_along_depth() { CHUNK } else { 1 });
            cx.operand_along(&factor.view, axis, lanes)
        };
        let (factors, depth) = ([&gemm.left, &gemm.right], cx.size(&gemm.depth));
        // The first tiles are fetched even if there is no depth.
        let (operands, has_depth) = (factors.map(operand), depth.gt(0));
        let fetch = |start| {
            [0, 1].map(|side| {
                shared[side].fetch(&operands[side], |[own, at]| {
                    let (offset, is_real) =
                        factors[side].locate(cx, &operands[side], [batch, self.line(side, own), at + start]);
                    (offset, is_real & has_depth & cx.is_inside(at + start, &gemm.depth, DEPTH))
                })
            })
        };
        let put = |fetched: [_; 2]| {
            shared.iter().zip(fetched).for_each(|(shared, fetched)| shared.put(fetched));
            k.barrier();
        };
        put(fetch(k.index(0)));
        if !gemm.depth.is_at_most(&DEPTH.into()) {
            // Only a small tile gains when the driver unrolls this loop, and a loop of known length would be unrolled whole.
            if self.sums.concat().len() > MOST_UNROLLED {
                k.keep_loops_rolled();
            }
            k.repeat(DEPTH, cx.parameter(&gemm.depth), DEPTH, |start| {
                let next = fetch(start);
                self.multiply(shared);
                k.barrier();
                put(next);
            });
        }
    }

    fn multiply(&self, shared: [Padded<'k>; 2]) {
        let used = self.gemm.depth.as_usize().map_or(DEPTH, |depth| depth.min(DEPTH));
        for at in (0..used).step_by(FRAGMENT) {
            let fragments = |side: usize, count: usize, lines| {
                Vec::from_iter(
                    (0..count).map(|own| shared[side].fragment(self.first[side] + own * FRAGMENT, at, lines)),
                )
            };
            let rows = fragments(0, self.sums.len(), Lines::LeftRows);
            let columns = fragments(1, self.sums[0].len(), Lines::RightColumns);
            for (sums, &row) in self.sums.iter().zip(&rows) {
                sums.iter()
                    .zip(&columns)
                    .for_each(|(&sums, &column)| self.cx.k.multiply_fragments(sums, [row, column]));
            }
        }
    }

    /// Starts reading the epilogue's operands, and gives what writes the sums. Those cross the board a strip at a time.
    ///
    /// WGSL's buffers may alias, so no load would move above a store by itself.
    fn writer(&self) -> impl FnOnce() {
        let (&Self { cx, gemm, lanes, .. }, k) = (self, self.cx.k);
        let floats = |count: usize| k.threads() / WARP * FRAGMENT * (count * FRAGMENT + 4);
        let taken: usize = self.tile.lines.iter().map(|&lines| Padded::bytes(lines, DEPTH)).sum();
        let count = if taken + 4 * floats(2) <= cx.lowering.capabilities.shared_bytes { 2 } else { 1 };
        k.reserve_board(floats(count));
        let (width, pitch, lane) = (count * FRAGMENT, count * FRAGMENT + 4, k.thread() % WARP);
        let (board, column) = (k.thread() / WARP * (FRAGMENT * pitch), lane % (width / CHUNK) * CHUNK);

        // Each of this thread's accesses in a strip, as its row and its column.
        let rows = (0..count).map(|part| lane / (width / CHUNK) + part * FRAGMENT / count);
        let places = Vec::from_iter(rows.flat_map(|row| (0..CHUNK).step_by(lanes).map(move |at| [row, column + at])));
        let position = move |[band, strip]: [usize; 2], [row, column]: [Value<'k>; 2]| {
            let [row, column] = [self.first[0] + row + band * FRAGMENT, self.first[1] + column + strip * width];
            gemm.position(cx, [self.batch, self.line(0, row), self.line(1, column)])
        };
        let output = cx.output(lanes);
        let residual = output.residual().filter(|_| lanes == CHUNK).map(|(residual, _)| residual);
        let is_by_column = |view: &View| view.strides[..view.rank() - 1].iter().all(|stride| *stride == 0);
        let strips = Vec::from_iter((0..self.sums[0].len() / count).map(|strip| {
            let own = &places[..CHUNK / lanes];
            let by_column =
                Vec::from_iter(own.iter().map(|&place| output.read_ahead(&position([0, strip], place), is_by_column)));
            let fetch = |band, place| residual.map(|residual| output.fetch(residual, &position([band, strip], place)));
            let band = |band| Vec::from_iter(places.iter().map(|&place| fetch(band, place)));
            (by_column, Vec::from_iter((0..self.sums.len()).map(band)))
        }));

        move || {
            for (strip, (by_column, bands)) in strips.into_iter().enumerate() {
                for (band, fetched) in bands.into_iter().enumerate() {
                    let sums = &self.sums[band][strip * count..][..count];
                    sums.iter().enumerate().for_each(|(at, &sums)| k.post(sums, board + at * FRAGMENT, pitch));
                    k.barrier();
                    let read = |&[row, column]: &[Value<'k>; 2]| {
                        Vec::from_iter((0..lanes).map(|lane| k.read_board(board + row * pitch + column + lane)))
                    };
                    let values = Vec::from_iter(places.iter().map(read));
                    k.barrier();
                    for (at, (values, fetched)) in values.iter().zip(fetched).enumerate() {
                        let mut ahead = by_column[at % by_column.len()].clone();
                        for (own, widened) in ahead.iter_mut().zip(fetched.map_or(Vec::new(), |widen| widen())) {
                            *own = widened.or(own.take());
                        }
                        output.write_with(&position([band, strip], places[at]), &narrowed(cx, values), &ahead);
                    }
                }
            }
        }
    }
}
