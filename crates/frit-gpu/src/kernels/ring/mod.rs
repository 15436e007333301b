//! Products and convolutions for GPUs that have tensor cores and copy in the background.
//!
//! A group takes a tile of the result. Tiles of both factors pass through a ring of slots in shared memory, so that
//! several are on their way while one is multiplied.

mod choice;
mod feed;
mod sums;

use frit_compiler::Home;
use frit_ir::{DType, Dim, Result};

use super::context::Context;
use super::product::Product;
use super::{Lowering, dividing};
use crate::Capabilities;
use crate::lang::{Value, WARP};
pub use choice::lower;
use feed::{Feed, LINE_BYTES, held_inside};
use sums::{Sums, Unit};

/// The part of the result that one group computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tile {
    /// 64 or 128.
    rows: usize,
    /// A multiple of 32 up to 256. It is a power of two, except for warpgroups.
    columns: usize,
    /// The most tiles of each factor in shared memory, which is at least 2.
    slots: usize,
}

impl Tile {
    const fn new(rows: usize, columns: usize, slots: usize) -> Self {
        Self { rows, columns, slots }
    }

    fn threads(self) -> usize {
        self.rows / 16 * WARP
    }

    fn slot_bytes(self) -> usize {
        (self.rows + self.columns) * LINE_BYTES
    }

    fn count(self, product: &Product) -> Dim {
        &product.batch * product.left.lines().div_ceil(self.rows) * product.right.lines().div_ceil(self.columns)
    }
}

/// A product in `dtype`, with each group taking a tile over one of `parts` of the depth.
#[derive(Clone, Copy)]
struct Tiled<'a> {
    product: &'a Product,
    dtype: DType,
    unit: Unit,
    tile: Tile,
    parts: usize,
}

/// How tiles pass through the ring.
#[derive(Clone, Copy)]
struct Pipeline {
    slots: usize,
    /// How many are on their way when one is needed.
    ahead: usize,
    /// How many products are still at work when the next is started.
    overlap: usize,
    /// Whether the ring is too small for the whole depth.
    is_refilled: bool,
}

impl Tiled<'_> {
    /// The depth of a tile.
    fn step(&self) -> usize {
        LINE_BYTES / self.dtype.size()
    }

    /// The tiles in the depth of one part.
    fn steps(&self) -> Dim {
        self.product.depth.div_ceil(self.step()).div_ceil(self.parts)
    }

    fn pipeline(&self, capabilities: &Capabilities) -> Pipeline {
        let slots = self.tile.slots.min(capabilities.shared_bytes / self.tile.slot_bytes()).max(2);
        if let Some(steps) = self.steps().maximum(1).as_usize().filter(|&steps| steps <= slots) {
            return Pipeline { slots: steps, ahead: steps, overlap: 1, is_refilled: false };
        }
        let overlap = usize::from(self.unit == Unit::Warpgroup && slots > 3);
        Pipeline { slots, ahead: slots - 1 - overlap, overlap, is_refilled: true }
    }

    /// How many groups can share a processor. Besides its sums, a thread needs a few dozen of its 65,536 registers.
    fn resident(&self, capabilities: &Capabilities) -> usize {
        let registers = self.tile.columns / 2
            + match self.unit {
                Unit::Warpgroup => 48,
                Unit::Warp => 64,
                Unit::Thread => 96,
            };
        let shared_bytes = self.pipeline(capabilities).slots * self.tile.slot_bytes();
        ((1 << 16) / (self.tile.threads() * registers)).min(capabilities.shared_bytes / shared_bytes).max(1)
    }

    fn lower(&self, l: &mut Lowering<'_>) -> Result<()> {
        let &Self { product, tile, .. } = self;
        let (parts, rows, columns) = (&Dim::from(self.parts), product.left.lines(), product.right.lines());
        let shape = [parts.clone(), product.batch.clone(), rows.clone(), columns.clone()];
        let partial = (*parts != 1).then(|| l.scratch(DType::F32, &shape));
        let grid = [parts, &product.batch, &rows.div_ceil(tile.rows), &columns.div_ceil(tile.columns)];
        let run = (16 / l.storage(partial.as_ref().unwrap_or(&l.step.outputs[0])).size()).clamp(4, 8);
        let (lanes, split) = (dividing(&columns, run), if *parts == 1 { "" } else { ", split in depth" });

        let (slots, unit) =
            (self.pipeline(l.capabilities).slots, if self.unit == Unit::Thread { "" } else { ", on tensor cores" });
        l.launch(
            &format!("{} x {} tiles in a ring of {slots}{unit}{split}", tile.rows, tile.columns),
            tile.threads(),
            |cx| {
                cx.k.leave_room_for(self.resident(cx.lowering.capabilities));
                let [part, batch, tile_row, tile_column] = cx.split(cx.k.group(), grid);
                let row = |row| held_inside(cx, tile_row * tile.rows + row, (&rows, tile.rows), 1);
                let column = |at| held_inside(cx, tile_column * tile.columns + at, (&columns, tile.columns), lanes);
                let sums = self.multiply(cx, [part, batch], [&row, &|line| column(Sums::column_of(line, run))]);
                let target = product.target(cx, partial.as_ref(), lanes);
                for ([down, across], values) in sums.runs(run) {
                    for (at, values) in values.chunks(lanes).enumerate() {
                        target.write([part, batch, row(down), column(across + at * lanes)], values);
                    }
                }
                Dim::product(grid)
            },
        )?;
        partial.map_or(Ok(()), |partial| product.add_parts(l, &partial))
    }

    /// The sums of a group's tile. `sources` give the factors' lines for those of the tile.
    fn multiply<'k>(
        &self,
        cx: &Context<'k>,
        [part, batch]: [Value<'k>; 2],
        sources: [&dyn Fn(Value<'k>) -> Value<'k>; 2],
    ) -> Sums<'k> {
        let (k, Product { left, right, depth, .. }) = (cx.k, self.product);
        let Pipeline { slots, ahead, overlap, is_refilled } = self.pipeline(cx.lowering.capabilities);
        let feeds = [(left, self.tile.rows), (right, self.tile.columns)]
            .map(|(factor, lines)| Feed::new(cx, factor, self.dtype, lines, slots));
        let (steps, all_steps) = (cx.size(&self.steps()), cx.size(&depth.div_ceil(self.step())));
        let first = part * steps;
        let count = (first + steps).min(all_steps).max(first) - first;
        let fill = |at: Value<'k>, sides: &[usize]| {
            let place = [batch, (first + at) * self.step()];
            k.when(at.lt(count), || {
                sides.iter().for_each(|&side| feeds[side].fill(at % slots, place, depth, sources[side]))
            });
        };
        let fill_and_commit = |at, sides| {
            fill(at, sides);
            k.commit_copies();
        };

        // Weights are on their way while the launch before this one ends.
        let home = cx.lowering.program.buffers.get(right.view.buffer.0).map(|buffer| &buffer.home);
        let (early, late) = [1, 0].split_at(matches!(home, Some(Home::Weight(_))).into());
        k.repeat(0, ahead, 1, |at| fill(at, early));
        cx.await_earlier_launches();
        k.repeat(0, ahead, 1, |at| fill_and_commit(at, late));

        let sums = Sums::new(k, self.dtype, self.tile, self.unit);
        let refill = |at: Value<'k>| fill_and_commit(at + ahead, if is_refilled { &[0, 1] } else { &[] });
        k.repeat(0, count, 1, |at| {
            k.await_copies(ahead - 1);
            // Whichever of the product and the copies goes on in the background is started first.
            if self.unit == Unit::Warpgroup {
                k.publish_shared();
                k.barrier();
                sums.add(&feeds, at % slots);
                refill(at);
                sums.wait(overlap);
            } else {
                k.barrier();
                refill(at);
                sums.add(&feeds, at % slots);
            }
        });
        sums.wait(0);
        sums
    }
}
