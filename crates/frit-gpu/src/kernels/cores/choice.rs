//! Chooses the tiles for a product on tensor cores.

use frit_ir::{DType, Dim, Result};

use super::feed::LINE_BYTES;
use super::{Tile, Tiled};
use crate::kernels::Lowering;
use crate::kernels::product::Product;

const LARGE: Tile = Tile { rows: 128, columns: 128, slots: 3 };
const MEDIUM: Tile = Tile { rows: 64, columns: 64, slots: 6 };
const SMALL: Tile = Tile { rows: 64, columns: 32, slots: 8 };

/// A part of the depth that a group takes by itself fills at least this many slots.
const LEAST_STEPS: usize = 8;

pub fn lower(l: &mut Lowering<'_>, product: &Product, dtype: DType) -> Result<()> {
    let widest = product.right.lines().as_usize().map_or(usize::MAX, |columns| columns.next_power_of_two().max(32));
    let [large, medium] = [LARGE, MEDIUM].map(|tile| Tile { columns: tile.columns.min(widest), ..tile });
    let tiled = |l: &mut Lowering<'_>, tile, parts: &Dim| Tiled { product, dtype, tile, parts }.lower(l);
    let processors = l.capabilities.processors;
    l.choose(&large.count(product), processors - 1, |l, leaves_some_idle| match leaves_some_idle {
        false => tiled(l, large, &Dim::ONE),
        true => l.choose(&medium.count(product), processors / 2, |l, leaves_most_idle| match leaves_most_idle {
            false => tiled(l, medium, &Dim::ONE),
            true => {
                let wanted = Dim::from(processors).div_floor(SMALL.count(product).maximum(1));
                let parts = wanted.minimum(product.depth.div_floor(LEAST_STEPS * LINE_BYTES / dtype.size()));
                l.choose(&parts, 1, |l, is_whole| tiled(l, SMALL, if is_whole { &Dim::ONE } else { &parts }))
            }
        }),
    })
}
